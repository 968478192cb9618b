"""Authorising requests to S3: keys from the user or botocore, and Signature Version 4."""

import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from asyncload._errors import printable
from asyncload._storage.base import StorageError
from asyncload._storage.context import BadSettings, Context, RenewedCredentials, Transient
from asyncload._storage.s3.settings import Keys, S3Settings
from asyncload._storage.threads import Stalled

_NO_BODY = hashlib.sha256().hexdigest()
_is_plain = re.compile(r"[\w./~-]*", re.ASCII).fullmatch

# Other errors may quote what a credential process or service printed.
_QUOTABLE = {"ProfileNotFound", "PartialCredentialsError", "UnauthorizedSSOTokenError"}

NO_CREDENTIALS = (
    "no AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
    "AWS_PROFILE; for a public bucket, pass storage_options={'anon': True}"
)


def encode_key(key: str) -> str:
    return key if _is_plain(key) else quote(key, errors="surrogateescape")


def encode_query(query: Mapping[str, str]) -> str:
    return "&".join(
        f"{name}={quote(value, safe='', errors='surrogateescape')}"
        for name, value in sorted(query.items())
    )


class Signer:
    """Signs requests with no body, for one host.

    All that does not depend on the path is worked out once a second.
    """

    def __init__(
        self,
        keys: Keys,
        host: str,
        region: str,
        requester_pays: bool = False,
        also: Mapping[str, str] | None = None,
    ) -> None:
        """`also` holds more headers to send and sign, with their names in lower case."""
        self.keys, self._also = keys, dict(also or {})
        self._host, self._region, self._requester_pays = host, region, requester_pays
        self._second = -1

    def headers(self, method: str, path: str, query: str, now: float) -> str:
        """Header lines, Host among them. `path` and `query` are already encoded."""
        if int(now) != self._second:
            self._prepare(int(now))
        request = f"{method}\n{path}\n{query}\n{self._canonical}"
        inner, outer = self._inner.copy(), self._outer.copy()
        inner.update(hashlib.sha256(request.encode()).hexdigest().encode())
        outer.update(inner.digest())
        return f"{self._lines}{outer.hexdigest()}\r\n"

    def _prepare(self, second: int) -> None:
        self._second = second
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
        scope = f"{stamp[:8]}/{self._region}/s3/aws4_request"
        key = f"AWS4{self.keys.secret}".encode()
        for part in scope.split("/"):
            key = hmac.digest(key, part.encode(), "sha256")
        # The two halves of an HMAC (RFC 2104), which are quicker to copy than an `hmac` object.
        self._inner, self._outer = (
            hashlib.sha256(bytes(byte ^ pad for byte in key.ljust(64, b"\0")))
            for pad in b"\x36\x5c"
        )
        self._inner.update(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n".encode())

        signed = {"host": self._host, "x-amz-content-sha256": _NO_BODY, "x-amz-date": stamp}
        if self._requester_pays:
            signed["x-amz-request-payer"] = "requester"
        if self.keys.token:
            signed["x-amz-security-token"] = self.keys.token
        signed = dict(sorted((signed | self._also).items()))
        names = ";".join(signed)
        self._canonical = (
            "".join(f"{k}:{v}\n" for k, v in signed.items()) + f"\n{names}\n{_NO_BODY}"
        )
        self._lines = "".join(f"{k}: {v}\r\n" for k, v in signed.items()) + (
            f"Authorization: AWS4-HMAC-SHA256 Credential={self.keys.access}/{scope}, "
            f"SignedHeaders={names}, Signature="
        )


def explain(error: Exception) -> str:
    name = type(error).__name__
    if name == "NoCredentialsError":
        return NO_CREDENTIALS
    detail = printable(str(error)) if name in _QUOTABLE else name
    return f"getting AWS credentials failed ({detail}); try `aws sts get-caller-identity`"


class Credentials:
    """The current AWS keys: the user's fixed ones, or those that botocore finds."""

    def __init__(self, context: Context, settings: S3Settings) -> None:
        self._settings = settings
        self._fixed: Keys | None = None  # the user's, once they have been checked
        self._found = RenewedCredentials(context, self._find_provider, _ask_botocore)

    def current(self) -> Keys | None:
        """The keys, if they can be had without waiting."""
        return self._fixed or self._found.current()

    async def get(self, url: str, refused: Keys | None = None) -> Keys:
        """The keys, after any wait. If the server has `refused` some, it looks for others."""
        try:
            if self._settings.keys is None:
                return await self._found.get(refused)
            self._fixed = _checked(self._settings.keys)
            return self._fixed
        except BadSettings as error:
            raise StorageError("denied", url, str(error)) from None
        except Stalled:
            raise Transient("the source of AWS credentials did not answer") from None
        except Exception as error:
            if self._found.latest is not None:  # it has worked before
                raise Transient(explain(error)) from None
            raise StorageError("denied", url, explain(error)) from None

    async def close(self) -> None:
        await self._found.close()

    def _find_provider(self) -> Any:
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        if (provider := Session(profile=self._settings.profile).get_credentials()) is None:
            raise NoCredentialsError
        return provider


def _ask_botocore(provider: Any) -> Keys:
    frozen = provider.get_frozen_credentials()
    return _checked(Keys(frozen.access_key, frozen.secret_key, frozen.token))


def _checked(keys: Keys) -> Keys:
    if not all(part.isascii() and part.isprintable() for part in keys if part):
        raise BadSettings("the AWS credentials hold a line break or another stray character")
    return keys
