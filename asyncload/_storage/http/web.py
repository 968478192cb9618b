"""http:// and https:// URLs."""

import functools
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any
from urllib.parse import quote, urljoin

from asyncload._storage.base import Backend, Fallback, Info, Skip, StorageError, without_secrets
from asyncload._storage.context import Context
from asyncload._storage.http.client import MAX_REDIRECTS, REDIRECTS, Client
from asyncload._storage.http.connection import Exchange
from asyncload._storage.http.origin import Endpoint, Verify, basic_credentials
from asyncload._storage.http.pool import ConnectionPool, trace_config
from asyncload._storage.s3.settings import S3_CLIENT_KWARGS, S3_OPTIONS

AGENT = "User-Agent: asyncload\r\n"
_AS_STORED = "Accept-Encoding: identity\r\n"
_URL = re.compile(r"([^/]*//[^/?#]*)([^#]*)", re.DOTALL)
_UNSAFE = re.compile(r"[^!#-;=?-\[\]_a-z~]|%(?![0-9a-fA-F]{2})")
_HEADER = re.compile(r"[!#-'*+.0-9A-Z^-z|~-]+: [\t -~]*")


def web_backend(
    context: Context, pool: ConnectionPool, options: Mapping[str, Any]
) -> Backend | Fallback:
    """The built-in client, or fsspec's for an option or a kind of proxy that only it knows."""
    own = {k: v for k, v in options.items() if k not in S3_OPTIONS}
    given = options.get("client_kwargs") or {}
    client = {k: v for k, v in given.items() if k not in S3_CLIENT_KWARGS}
    headers = {**client.pop("headers", {}), **(own.pop("headers", None) or {})}
    client.pop("trust_env", None)

    def fallback() -> Backend:
        return _through_fsspec(context, own, client, headers)

    if own or client:
        return fallback()
    fast = WebBackend(context, pool, headers, as_verify(given.get("verify")))
    return Fallback(fast, fallback, _can_reach)


def _through_fsspec(
    context: Context, own: dict[str, Any], client: dict[str, Any], headers: dict[str, str]
) -> Backend:
    """fsspec's client, made to treat URLs, headers and bodies as the built-in one does."""
    from asyncload._storage.fsspec_backend import FsspecBackend

    async def get_client(**arguments: Any) -> Any:
        import aiohttp

        if "connector" not in arguments:
            arguments["connector"] = aiohttp.TCPConnector(limit=context.max_connections)
        hooks = [*arguments.pop("trace_configs", ()), trace_config(context.counters)]
        defaults: dict[str, Any] = {"auto_decompress": False, "requote_redirect_url": False}
        return aiohttp.ClientSession(**defaults | arguments, trace_configs=hooks)

    options = {"encoded": True, "get_client": get_client, **own, "asynchronous": True}
    if "get_client" not in own:
        headers = {"Accept-Encoding": "identity", **headers}
    if "auth" in client:  # a session's own would follow every redirect
        options.setdefault("auth", client.pop("auth"))
    options |= {"headers": headers, "client_kwargs": client | {"trust_env": True}}
    escape = (lambda url: "".join(_split(url))) if options["encoded"] else str
    return FsspecBackend(context, options, escape, counts_itself="get_client" not in own)


def header_lines(headers: Mapping[str, str]) -> str:
    """Headers as request lines. `ValueError` names any that is not one line of ASCII."""
    for name, value in headers.items():
        if not _HEADER.fullmatch(f"{name}: {value}"):
            raise ValueError(name)
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items())


def as_verify(value: Any) -> Verify:
    return True if value is None else value if isinstance(value, bool) else os.fspath(value)


def _can_reach(url: str) -> bool:
    try:
        return (Endpoint.of(url).proxy() or "http://").lower().startswith("http://")
    except ValueError:
        return True  # the built-in client says what is wrong with it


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
    return Endpoint.of(site), basic_credentials("Authorization", site)


async def follow(
    pool: ConnectionPool,
    url: str,
    at: str,
    headers: str,
    private: str,
    verify: Verify,
    exchange: Exchange,
    on_redirect: Callable[[str], bool] | None = None,
) -> None:
    """Request `at` on behalf of `url`. The `private` header lines go to its own origin only.

    `on_redirect` hears of each safe redirect, and says whether to stop there.
    """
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
        try:
            origin = pool.origin(endpoint, verify)
        except ValueError:
            reason = f"{endpoint.scheme}_proxy must be a URL such as http://host:port"
            raise StorageError("denied", url, reason) from None
        lines = headers + origin.extra_headers + (private if endpoint == home else "")
        agent = "" if "user-agent:" in lines.lower() else AGENT
        request = (
            f"{exchange.method} {origin.path_prefix}{target} HTTP/1.1\r\n"
            f"Host: {endpoint.authority}\r\n{lines}{agent}"
            f"{'' if 'accept-encoding:' in headers.lower() else _AS_STORED}\r\n"
        )
        await pool.send(url, origin, request.encode(), exchange)
        if exchange.status not in REDIRECTS or not exchange.header(b"location"):
            return
        at = redirected(at, exchange)
        safe = not (home.scheme == "https" and at.lower().startswith("http:"))
        if safe and on_redirect and on_redirect(at):
            return
    raise StorageError("other", url, f"it redirects more than {MAX_REDIRECTS} times")


def redirected(at: str, reply: Exchange) -> str:
    try:
        return urljoin(at, reply.headers[b"location"].strip().decode("utf-8", "surrogateescape"))
    except ValueError:
        return ""


class WebBackend(Client):
    """Files on any web server, through the built-in client."""

    def __init__(
        self, context: Context, pool: ConnectionPool, headers: Mapping[str, str], verify: Verify
    ) -> None:
        super().__init__(context)
        self._pool = pool
        self._verify = verify
        self._headers = self._invalid = ""
        try:
            self._headers = header_lines(headers)
        except ValueError as error:
            self._invalid = repr(error.args[0])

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
            reason = f"the header {self._invalid} in storage_options is not one line of ASCII"
            raise StorageError("denied", url, reason)
        await follow(self._pool, url, url, headers, self._headers, self._verify, exchange)
