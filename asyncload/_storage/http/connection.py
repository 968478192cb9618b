"""One keep-alive connection, and one request and reply on it.

Nothing is written to an exchange's memory once its future is done. Cancelling a task cancels the
future that it awaits at once, so the memory may be freed straight after.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import httptools

from asyncload._storage.context import PROGRESS_BYTES, Retry, Transient

MAX_HEAD_BYTES = 64 * 1024
MAX_ERROR_BYTES = 64 * 1024
_MAX_INTERIM_REPLIES = 16


@dataclass(slots=True, init=False, eq=False, repr=False)
class Exchange:
    """A reply, collected in `body`. Subclasses send it elsewhere by overriding `begin`."""

    retry: Retry
    method: str
    max_body: int
    connection: "Connection"
    future: "asyncio.Future[None]"
    stalls_at: float
    status: int
    received: int
    marked: int
    whole: bool
    headers: dict[bytes, bytes]
    body: bytearray
    version_from: "Callable[[Exchange, int | None], str | None]"  # given the file's size too
    view: memoryview | None  # the part of the destination that is still to be filled
    skip: int  # bytes to drop before any is kept
    keep: int  # bytes still to be added to `body`; the rest of the reply is then abandoned

    def __init__(self, retry: Retry, method: str = "GET", max_body: int = MAX_ERROR_BYTES) -> None:
        self.retry, self.method, self.max_body = retry, method, max_body
        self.version_from = version_of

    def reset(self) -> None:
        self.status = self.received = self.marked = self.skip = 0
        self.headers = {}
        self.body = bytearray()
        self.view = None
        self.keep = self.max_body
        self.whole = False

    def begin(self, length: int | None) -> None:
        """The head has come. May set `view`, `skip` and `keep`, or raise to end the exchange."""

    def advanced(self, count: int) -> None:
        """This many more bytes have been kept."""

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1").strip()

    def take(self, data: memoryview) -> bool:
        """Keep what is wanted of the next bytes of the body. True if no more is wanted."""
        if self.skip:
            dropped = min(self.skip, len(data))
            self.skip -= dropped
            data = data[dropped:]
        view = self.view
        if view is None:
            count = min(self.keep, len(data))
            self.body += data[:count]
            self.keep -= count
            self.advanced(count)
            return count < len(data)
        count = min(len(view), len(data))
        view[:count] = data[:count]
        return self.filled(count)

    def filled(self, count: int) -> bool:
        assert self.view is not None
        self.view = self.view[count:]
        self.advanced(count)
        return not self.view

    def check(self, now: float) -> None:
        retry = self.retry
        if self.received >= self.marked + PROGRESS_BYTES:
            self.marked = self.received
            retry.advance(self.received, now)
            self.stalls_at = now + min(retry.attempt_timeout(), retry.timeout)
        elif now >= self.stalls_at and not self.future.done():
            retry.silences += 1
            what = "the reply slowed to a trickle" if self.status else "the server did not answer"
            self.connection.fail(Transient(what, wait=0))

    # Called by httptools.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_body(self, data: bytes) -> None:
        self.connection.framing = 0
        self.connection.satisfied |= self.take(memoryview(data))

    def on_message_complete(self) -> None:
        self.whole = True


def version_of(reply: Exchange, size: int | None) -> str | None:
    """The version that plain HTTP gives: the ETag, or else the time and the file's size."""
    if etag := reply.headers.get(b"etag", b"").decode("latin-1").strip():
        return etag.strip('"') if etag[0] == '"' else etag
    modified = reply.header(b"last-modified")
    return f"{modified} {size}" if modified and size is not None else None


class Connection(asyncio.BufferedProtocol):
    """Sends one request at a time, and parses its reply into an `Exchange`.

    `scratch` is shared by a pool's connections: each is done with it before the next reads.
    """

    def __init__(self, scratch: memoryview, lost: Callable[["Connection"], None]) -> None:
        self._scratch, self._lost = scratch, lost
        self._transport: asyncio.Transport | None = None
        self._exchange: Exchange | None = None
        self._parser: httptools.HttpResponseParser | None = None  # only for a chunked body
        self._request = self._head = b""
        self._interim = 0
        self._left: int | None = None  # bytes of the body still to come, if its length is known
        self._keep_alive = False
        self.direct = False  # whether the last buffer that it gave out was the reply's own memory
        self.framing = 0  # bytes of a chunked reply since the last of its body
        self.satisfied = False
        self.usable = True
        self.idle_since = 0.0  # zero until it has served a request

    @property
    def busy(self) -> bool:
        return self._exchange is not None

    def start(self, exchange: Exchange, request: bytes) -> None:
        """Take on an exchange. Its request leaves at `flush`."""
        self._exchange, exchange.connection = exchange, self
        self._request = request
        self._interim = self.framing = 0
        self.satisfied = False

    def flush(self) -> None:
        request, self._request = self._request, b""
        if self._transport is None or self._transport.is_closing():
            self.fail(Transient("the server closed the connection", wait=0))
        else:
            self._transport.write(request)

    def abort(self) -> None:
        self.usable = False
        self._exchange = self._parser = None
        if self._transport is not None:
            self._transport.abort()

    def fail(self, error: BaseException) -> None:
        exchange = self._exchange
        self.abort()
        if exchange is not None and not exchange.future.done():
            exchange.future.set_exception(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        exchange, self._transport = self._exchange, None
        self.usable = False
        if exchange is not None and not exchange.future.done():
            if not exchange.status:
                wait = 0 if self.idle_since else None  # most likely it had just timed out
                self.fail(Transient("the server closed the connection unanswered", wait=wait))
            elif exc is None and self._left is None and self._parser is None:
                exchange.whole = True  # a body with no stated length ends with its connection
                self._finish(exchange)
            else:
                self.fail(Transient("the connection was cut in the middle of the reply"))
        self._lost(self)

    def eof_received(self) -> None:
        self.usable = False

    def get_buffer(self, sizehint: int) -> memoryview:
        exchange = self._exchange
        self.direct = False
        if exchange is None or not exchange.view or exchange.skip or self._left is None:
            return self._scratch
        if exchange.future.done():
            return self._scratch
        self.direct = True
        return exchange.view

    def buffer_updated(self, nbytes: int) -> None:
        exchange = self._exchange
        if not nbytes:
            return
        if exchange is None or exchange.future.done():
            return self.abort()  # bytes that nobody asked for
        if self._request:
            return self.fail(Transient("the server spoke before it was asked", wait=0))
        exchange.received += nbytes
        try:
            if self.direct:
                self.satisfied = exchange.filled(nbytes)
                self._count(exchange, nbytes)
            elif exchange.status:
                self._body(exchange, self._scratch[:nbytes])
            else:
                self._start_of_reply(exchange, self._scratch[:nbytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(Transient("the reply is not valid HTTP"))
        except Exception as error:
            self.fail(error)

    def _start_of_reply(self, exchange: Exchange, data: memoryview) -> None:
        if self._head:
            data = memoryview(self._head + data)
        end = cast(bytes, data.obj).find(b"\r\n\r\n", 0, min(len(data), MAX_HEAD_BYTES)) + 4
        if end < 4:
            if len(data) >= MAX_HEAD_BYTES:
                raise Transient(f"the reply's headers are over {MAX_HEAD_BYTES} bytes")
            self._head = bytes(data)
            if not self._head.startswith(b"HTTP/"[: len(data)]):
                raise httptools.HttpParserError
            return
        self._head = b""
        parser = httptools.HttpResponseParser(exchange)
        parser.feed_data(data[:end])
        status, headers = parser.get_status_code(), exchange.headers
        if status < 200:  # an interim reply, such as 103 Early Hints
            self._interim += 1
            if self._interim > _MAX_INTERIM_REPLIES:
                raise Transient("the server sends interim replies without end")
            headers.clear()
            return self._start_of_reply(exchange, memoryview(bytes(data[end:])))
        exchange.status, exchange.whole = status, False
        self._keep_alive = (
            data[7] == 49 and b"close" not in headers.get(b"connection", b"").lower()  # HTTP/1.1
        )
        if exchange.method == "HEAD" or status in (204, 304):
            self._left = 0
        elif b"transfer-encoding" in headers:
            if headers[b"transfer-encoding"].strip().lower() != b"chunked":
                raise httptools.HttpParserError
            self._left, self._parser = None, parser
        else:
            stated = headers.get(b"content-length")
            self._left = None if stated is None else int(stated)
        exchange.begin(self._left)
        body, view = data[end:], exchange.view
        if body and exchange.method == "HEAD":  # simple servers answer it as they would a GET
            body, self._keep_alive = body[:0], False
        if view and len(view) == len(body) == self._left and not exchange.skip:
            view[:] = body  # a small file, whole in one piece
            exchange.advanced(len(body))
            exchange.whole = True
            return self._finish(exchange)
        self._body(exchange, body)

    def _body(self, exchange: Exchange, data: memoryview) -> None:
        if self._parser is not None:
            self.framing += len(data)
            self._parser.feed_data(data)
            if self.framing > MAX_HEAD_BYTES:
                raise Transient(f"the reply's trailers or extensions pass {MAX_HEAD_BYTES} bytes")
        elif self._left is not None and len(data) > self._left:
            raise Transient("the reply is longer than its Content-Length")
        else:
            self.satisfied = exchange.take(data)
        self._count(exchange, len(data))

    def _count(self, exchange: Exchange, nbytes: int) -> None:
        if self._left is not None:
            self._left -= nbytes
            exchange.whole = self._left == 0
        if exchange.whole or self.satisfied:
            self._finish(exchange)

    def _finish(self, exchange: Exchange) -> None:
        self._exchange = self._parser = None
        if not (exchange.whole and self._keep_alive):
            self.abort()
        exchange.future.set_result(None)
