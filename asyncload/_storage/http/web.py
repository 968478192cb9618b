"""http:// and https:// URLs."""

import base64
import functools
import os
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from asyncload._storage.base import Backend, Info, Skip, StorageError
from asyncload._storage.context import Context
from asyncload._storage.fallback import Fallback
from asyncload._storage.http.client import MAX_REDIRECTS, REDIRECTS, Client, failure
from asyncload._storage.http.connection import Exchange
from asyncload._storage.http.origin import Endpoint, Verify
from asyncload._storage.http.pool import ConnectionPool
from asyncload._storage.s3.settings import S3_CLIENT_KWARGS, S3_OPTIONS
from asyncload._storage.urls import without_secrets

AGENT = "User-Agent: asyncload\r\n"
_URL = re.compile(r"([^/]*//[^/?#]*)([^#]*)", re.DOTALL)
_UNSAFE = re.compile(r"[^!#-;=?-\[\]_a-z~]|%(?![0-9a-fA-F]{2})")
_HEADER = re.compile(r"[!#-'*+.0-9A-Z^-z|~-]+: [\t -~]*")


def web_backend(context: Context, pool: ConnectionPool, options: Mapping[str, Any]) -> Backend:
    """The fast path, or fsspec's client for a proxy or an option that only it knows."""
    own = {k: v for k, v in options.items() if k not in S3_OPTIONS}
    given = options.get("client_kwargs") or {}
    client = {k: v for k, v in given.items() if k not in S3_CLIENT_KWARGS}
    headers = {**client.pop("headers", {}), **(own.pop("headers", None) or {})}
    client.pop("trust_env", None)

    def fallback() -> Backend:
        from asyncload._storage.fsspec_backend import FsspecBackend

        more = {"headers": headers, "client_kwargs": client | {"trust_env": True}}
        return FsspecBackend(context, own | more)

    if own or client:
        return fallback()
    fast = WebBackend(context, pool, headers, as_verify(given.get("verify")))
    return Fallback(fast, fallback, lambda url: not _is_proxied(url))


def as_verify(value: Any) -> Verify:
    return True if value is None else value if isinstance(value, bool) else os.fspath(value)


def _is_proxied(url: str) -> bool:
    try:
        return Endpoint.of(url).is_proxied()
    except ValueError:
        return False  # the fast path says what is wrong with it


def _split(url: str) -> tuple[str, str]:
    """The scheme and authority, and the request target with whatever needs escaping escaped."""
    match = _URL.match(url)
    if not match:
        raise ValueError("not a URL")
    target = _UNSAFE.sub(lambda found: quote(found[0], errors="surrogateescape"), match[2])
    return match[1], target if target.startswith("/") else "/" + target


@functools.lru_cache(maxsize=1024)
def _site(site: str) -> tuple[Endpoint, str]:
    """Where it is, and the header line for the password in it."""
    parts, line = urlsplit(site), ""
    if parts.username is not None:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        line = f"Authorization: Basic {base64.b64encode(pair.encode()).decode()}\r\n"
    return Endpoint.of(site), line


async def follow(
    pool: ConnectionPool,
    url: str,
    at: str,
    headers: str,
    private: str,
    verify: Verify,
    exchange: Exchange,
) -> None:
    """Request `at` on behalf of `url`. The `private` header lines go to its own origin only."""
    home = None
    for _ in range(MAX_REDIRECTS + 1):
        try:
            site, target = _split(at)
            endpoint, password = _site(site)
        except ValueError:
            what = "it is not" if at is url else "it redirects to something that is not"
            raise StorageError("other", url, f"{what} a valid http or https URL") from None
        if home is None:
            home, private = endpoint, password + private
        if home.scheme == "https" and endpoint.scheme == "http":
            raise StorageError("denied", url, "it redirects from https to http, which is not safe")
        own = private if endpoint == home else ""
        request = (
            f"{exchange.method} {target} HTTP/1.1\r\nHost: {endpoint.authority}\r\n{headers}{own}"
            f"{'' if 'user-agent:' in own.lower() else AGENT}Accept-Encoding: identity\r\n\r\n"
        )
        await pool.send(url, pool.origin(endpoint, verify), request.encode(), exchange)
        if exchange.status not in REDIRECTS or not exchange.header(b"location"):
            return
        at = redirected(at, exchange)
    raise StorageError("other", url, f"it redirects more than {MAX_REDIRECTS} times")


def redirected(at: str, reply: Exchange) -> str:
    try:
        return urljoin(at, reply.headers[b"location"].strip().decode("utf-8", "surrogateescape"))
    except ValueError:
        return ""


class WebBackend(Client):
    def __init__(
        self, context: Context, pool: ConnectionPool, headers: Mapping[str, str], verify: Verify
    ) -> None:
        super().__init__(context)
        self._pool = pool
        self._verify = verify
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._invalid = [k for k, v in headers.items() if not _HEADER.fullmatch(f"{k}: {v}")]

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        raise StorageError(
            "other",
            url,
            "a web server cannot be listed; name the files in a list or a manifest, "
            "or with a range such as {000..123}",
        )

    def identity(self, url: str) -> str:
        return without_secrets(url)

    async def close(self) -> None:
        pass

    async def _send(self, url: str, headers: str, exchange: Exchange) -> None:
        if self._invalid:
            reason = f"the header {self._invalid[0]!r} in storage_options is not one line of ASCII"
            raise StorageError("denied", url, reason)
        await follow(self._pool, url, url, headers, self._headers, self._verify, exchange)

    def _failure(self, url: str, reply: Exchange) -> Exception:
        return failure(url, reply.status, "", reply.header(b"retry-after"))
