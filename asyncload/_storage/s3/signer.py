"""AWS Signature Version 4 for requests with no body."""

import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from urllib.parse import quote

from asyncload._storage.s3.settings import Keys

_NO_BODY = hashlib.sha256().hexdigest()
_is_plain = re.compile(r"[\w./~-]*", re.ASCII).fullmatch


def encode_key(key: str) -> str:
    return key if _is_plain(key) else quote(key, errors="surrogateescape")


def encode_query(query: Mapping[str, str]) -> str:
    return "&".join(
        f"{name}={quote(value, safe='', errors='surrogateescape')}"
        for name, value in sorted(query.items())
    )


class Signer:
    """Signs for one host. All that does not depend on the path is worked out once a second."""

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
