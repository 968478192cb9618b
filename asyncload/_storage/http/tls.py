"""TLS on a non-blocking socket, decrypted straight into the memory that a reply is meant for.

The loop's own TLS passes every byte through two more buffers for each connection, and ends each
read with an exception.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import Any

from asyncload._storage.http.connection import Connection

_BYTES_A_TURN = 1 << 20  # from one connection, before the loop sees to the others


async def start_tls(
    plain: socket.socket, context: ssl.SSLContext, host: str, connection: Connection
) -> None:
    """Take over a connected socket, shake hands, and give `connection` its transport."""
    loop = asyncio.get_running_loop()
    sock = context.wrap_socket(plain, server_hostname=host, do_handshake_on_connect=False)
    try:
        while True:
            try:
                sock.do_handshake()
                break
            except ssl.SSLWantReadError:
                await _ready(sock, loop.add_reader, loop.remove_reader)
            except ssl.SSLWantWriteError:
                await _ready(sock, loop.add_writer, loop.remove_writer)
    except BaseException as error:
        sock.close()
        if isinstance(error, ssl.SSLEOFError):  # it hung up, which says nothing about its TLS
            raise ConnectionResetError from None
        raise
    connection.connection_made(TlsTransport(loop, sock, connection))


async def _ready(
    sock: socket.socket, watch: Callable[..., object], unwatch: Callable[[int], object]
) -> None:
    ready = asyncio.Event()
    watch(sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(sock.fileno())


class TlsTransport(asyncio.Transport):
    """As much of a transport as a `Connection` uses."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, sock: ssl.SSLSocket, connection: Connection
    ) -> None:
        super().__init__()
        self._loop = loop
        self._socket = sock
        self._connection = connection
        self._closed = False
        self._unsent = b""
        loop.add_reader(sock.fileno(), self._receive)

    def is_closing(self) -> bool:
        return self._closed

    def abort(self) -> None:
        self._close(None)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._unsent:
            self._unsent += data
            return
        try:
            sent = self._socket.send(data)
        except (ssl.SSLWantWriteError, ssl.SSLWantReadError):
            sent = 0
        except OSError as error:
            return self._close(error)
        if sent < len(data):
            self._unsent = bytes(data[sent:])
            self._loop.add_writer(self._socket.fileno(), self._write_rest)

    def _write_rest(self) -> None:
        self._loop.remove_writer(self._socket.fileno())
        rest, self._unsent = self._unsent, b""
        self.write(rest)

    def _receive(self) -> None:
        """Decrypt what has come, a record at a time, until the connection has its reply.

        OpenSSL takes one record at a time from the socket, so the loop calls again for any that
        are left. It cannot see the rest of a record that was only partly read.
        """
        connection = self._connection
        read: Any = self._socket.read  # given a buffer, it returns a count
        allowance, more = _BYTES_A_TURN, True
        while more:
            buffer = connection.get_buffer(-1)
            size = len(buffer)
            wanted = min(size, allowance) if connection.direct else 1
            filled, error = 0, None
            try:
                count = filled = read(size, buffer)
                while count and filled < wanted:
                    filled += (count := read(size - filled, buffer[filled:]))
                ended = not count
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                ended = more = False
            except OSError as caught:
                ended, error = True, caught.with_traceback(None)
            connection.buffer_updated(filled)
            if ended or self._closed:
                return self._close(error)
            allowance -= filled
            more = more and ((connection.busy and allowance > 0) or self._socket.pending() > 0)

    def _close(self, error: Exception | None) -> None:
        if not self._closed:
            self._closed, self._connection.usable = True, False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._loop.call_soon(self._connection.connection_lost, error)
