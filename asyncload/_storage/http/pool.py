"""Connections for every origin, within one limit on sockets; and hooks for aiohttp's own pool."""

import asyncio
import errno
import os
import socket
import ssl
from collections import deque
from functools import partial
from typing import Any

from asyncload._errors import printable
from asyncload._storage.base import Counters, StorageError
from asyncload._storage.context import Context, Retry, Shared, Transient
from asyncload._storage.http.connection import Connection, Exchange
from asyncload._storage.http.origin import Endpoint, Origin, ProxyRefused, Verify, tls_context
from asyncload._storage.threads import Stalled

_PUBLIC = {"accept", "accept-encoding", "if-match", "if-none-match", "range", "user-agent"}

# A reply that fits is taken in one system call and copied; the rest of a longer one is not copied.
_SCRATCH_BYTES = 128 * 1024
_IDLE_SECONDS = 30  # after that a firewall may have forgotten the connection, silently
_FIRST_CONTACT_SECONDS = 20  # a server that has never answered is most likely a typing mistake
_SPARE_DESCRIPTORS = 8
MAX_UNUSED_ORIGINS = 4096


class _Waiter:
    """A request queued for a socket. It is making progress for as long as other requests are."""

    def __init__(self, pool: "ConnectionPool", retry: Retry) -> None:
        self.pool, self.retry, self.seen = pool, retry, pool.progress
        self.future: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def check(self, now: float) -> None:
        if self.seen != (progress := self.pool.progress):
            self.seen, self.retry.deadline = progress, now + self.retry.timeout
        elif now >= self.retry.deadline and not self.future.done():
            self.future.set_exception(Transient("no connection became free"))


class ConnectionPool:
    """Sends requests on idle connections where it can, and opens or awaits others."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._scratch = memoryview(bytearray(_SCRATCH_BYTES))
        self._origins: dict[tuple[Endpoint, Verify], Origin] = {}
        self._open: dict[Connection, Origin] = {}  # connecting, busy, idle or closing
        self._waiters: deque[_Waiter] = deque()
        self._tls: dict[Verify, ssl.SSLContext] = {}
        self._tls_loaders: dict[Verify, Shared[ssl.SSLContext]] = {}
        self._short_until = 0.0  # descriptors ran out, so `_short_limit` applies for a while
        self._short_limit = 0
        self.progress = 0
        self._unsent: list[Connection] = []

    def origin(self, endpoint: Endpoint, verify: Verify) -> Origin:
        if (endpoint, verify) not in self._origins:
            if len(self._origins) >= len(self._open) + MAX_UNUSED_ORIGINS:
                self._origins = {(o.endpoint, o.verify): o for o in self._open.values()}
            self._origins[endpoint, verify] = Origin(self._context, endpoint, verify)
        return self._origins[endpoint, verify]

    async def send(self, url: str, origin: Origin, request: bytes, exchange: Exchange) -> None:
        """Make one attempt at a request. An error or a cancellation closes its connection."""
        context, retry = self._context, exchange.retry
        now = context.now()
        connection = self._reuse(origin, now)
        if connection is None:
            connection = await self._acquire(url, origin, retry)
            now = context.now()
        exchange.reset()
        exchange.future = context.loop.create_future()
        exchange.stalls_at = min(now + retry.attempt_timeout(), retry.deadline)
        context.counters.requests += 1
        context.watchdog.add(exchange)
        try:
            connection.start(exchange, request)
            if not self._unsent:
                context.loop.call_soon(self._flush)
            self._unsent.append(connection)
            await exchange.future
        except BaseException:
            connection.abort()
            raise
        finally:
            context.watchdog.discard(exchange)
            exchange.view = None
        self.progress += exchange.status < 429
        if connection.usable and len(self._open) > context.max_connections:
            connection.abort()
        elif connection.usable:
            connection.idle_since = context.now()
            origin.idle[connection] = None
            if self._waiters:
                self._wake()

    async def close(self) -> None:
        for connection in list(self._open):
            connection.fail(asyncio.CancelledError())
        for resource in [*self._origins.values()]:
            await resource.close()
        for loader in [*self._tls_loaders.values()]:
            await loader.close()
        for _ in range(100):  # a transport closes its socket on a later turn of the loop
            await asyncio.sleep(0)
            if not self._open:
                break

    def _flush(self) -> None:
        """Send this turn's requests together, as scattered system calls spoil the CPU's caches."""
        unsent, self._unsent = self._unsent, []
        for connection in unsent:
            connection.flush()

    def _reuse(self, origin: Origin, now: float) -> Connection | None:
        while origin.idle:
            connection, _ = origin.idle.popitem()
            if connection.usable and now - connection.idle_since < _IDLE_SECONDS:
                return connection
            connection.abort()
        return None

    async def _acquire(self, url: str, origin: Origin, retry: Retry) -> Connection:
        context = self._context
        woken = False
        while len(self._open) >= self._limit():
            self._close_one_idle()
            await self._wait(retry, first=woken)
            woken = True
            if connection := self._reuse(origin, context.now()):
                return connection
        connection = Connection(self._scratch, self._forget)
        self._open[connection] = origin
        try:
            async with context.within(min(retry.attempt_timeout(), retry.deadline - context.now())):
                if origin.endpoint.scheme == "https" and origin.tls is None:
                    origin.tls = await self._load_tls(url, origin.verify)
                await origin.connect(connection)
            if not connection.usable:
                raise ConnectionResetError(errno.ECONNRESET, "reset")
        except BaseException as error:
            connection.abort()
            self._forget(connection)
            if isinstance(error, OSError | Stalled):
                raise self._explain(url, origin, retry, error) from None
            raise
        return connection

    def _limit(self) -> int:
        if self._context.now() < self._short_until:
            return min(self._short_limit, self._context.max_connections)
        return self._context.max_connections

    async def _wait(self, retry: Retry, first: bool) -> None:
        waiter = _Waiter(self, retry)
        (self._waiters.appendleft if first else self._waiters.append)(waiter)
        self._context.watchdog.add(waiter)
        try:
            await waiter.future
        except asyncio.CancelledError:
            if waiter.future.done() and not waiter.future.cancelled():
                self._wake()  # pass on the turn that it was given
            raise
        finally:
            self._context.watchdog.discard(waiter)

    def _wake(self) -> None:
        while self._waiters:
            future = self._waiters.popleft().future
            if not future.done():
                return future.set_result(None)

    def _forget(self, connection: Connection) -> None:
        if (origin := self._open.pop(connection, None)) is not None:
            origin.idle.pop(connection, None)
            self._wake()

    def _close_one_idle(self) -> None:
        for origin in self._open.values():
            if origin.idle:
                oldest = next(iter(origin.idle))
                del origin.idle[oldest]
                return oldest.abort()

    async def _load_tls(self, url: str, verify: Verify) -> ssl.SSLContext:
        if verify not in self._tls:
            load = partial(self._context.threads.call, partial(tls_context, verify))
            try:
                self._tls[verify] = await self._tls_loaders.setdefault(verify, Shared(load)).join()
            except (FileNotFoundError, PermissionError, ssl.SSLError) as error:
                reason = f"cannot load the certificates in {verify!r}: {error.strerror}"
                raise StorageError("denied", url, reason) from None
        return self._tls[verify]

    def _explain(self, url: str, origin: Origin, retry: Retry, error: Exception) -> Exception:
        """The error for a failure to connect: `Transient` if another attempt may succeed."""
        server, now = origin.endpoint.authority, self._context.now()
        if isinstance(error, ssl.SSLCertVerificationError):
            return StorageError(
                "denied",
                url,
                f"the certificate of {server} is not trusted ({printable(error.verify_message)}). "
                "For a private authority, set AWS_CA_BUNDLE or SSL_CERT_FILE to its certificate",
            )
        if isinstance(error, ProxyRefused):
            reason = f"the proxy opened no tunnel to {server} ({error.strerror})"
            if error.status in (401, 403, 407):
                return StorageError("denied", url, f"{reason}; check https_proxy and its password")
            return Transient(reason)
        if origin.peer != origin.endpoint and not isinstance(error, ssl.SSLError):
            server = f"the proxy {origin.peer.authority}"
        if not isinstance(error, OSError) or isinstance(error, TimeoutError):
            retry.silences += 1
            return Transient(f"connecting to {server} timed out", wait=0)
        if isinstance(error, ssl.SSLError):
            reason = f"TLS with {server} failed ({error.reason})"
            if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                return StorageError("unavailable", url, f"{reason}; should the URL be http://?")
        elif isinstance(error, socket.gaierror):
            reason = f"cannot find the host {origin.peer.host} ({error.strerror})"
        else:
            reason = f"cannot connect to {server} ({os.strerror(error.errno or errno.ECONNRESET)})"
            if error.errno in (errno.EMFILE, errno.ENFILE):
                if now >= self._short_until:
                    self._short_limit = len(self._open)
                spare = max(1, len(self._open) - _SPARE_DESCRIPTORS)
                self._short_limit = max(1, min(self._short_limit, spare))
                self._short_until = now + 5
                return Transient(reason)
        if not origin.reached and now - (retry.deadline - retry.timeout) > _FIRST_CONTACT_SECONDS:
            return StorageError("unavailable", url, f"{reason}; check the address and the network")
        return Transient(reason)


def trace_config(counters: Counters) -> Any:
    """Hooks for the aiohttp sessions inside s3fs and fsspec's HTTP client.

    They count each request that is sent, and keep private headers from following a redirect. By
    itself, aiohttp holds back only `Authorization` from another origin.
    """
    import aiohttp
    from yarl import URL

    async def sent(session: Any, context: Any, request: Any) -> None:
        counters.requests += 1

    async def redirected(session: Any, context: Any, request: Any) -> None:
        reply = request.response
        location = reply.headers.get("Location") or reply.headers.get("URI") or ""
        try:
            same = reply.url.join(URL(location)).origin() == reply.url.origin()
        except ValueError:
            same = False
        if not same:
            for name in {name.lower() for name in request.headers} - _PUBLIC:
                del request.headers[name]

    config: Any = aiohttp.TraceConfig()
    config.on_request_headers_sent.append(sent)
    config.on_request_redirect.append(redirected)
    config.freeze()
    return config
