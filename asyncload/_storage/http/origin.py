"""A server, and how to reach it: addresses, TLS and proxies."""

import asyncio
import base64
import errno
import ipaddress
import itertools
import os
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from asyncload._storage.base import Counters
from asyncload._storage.context import Context, Shared
from asyncload._storage.http.connection import MAX_HEAD_BYTES, Connection

_BYTES_A_TURN = 1 << 20  # from one connection, before the loop sees to the others

Verify = bool | str  # or the path of the certificates to trust

_ADDRESS_SECONDS = 10
_STAGGER_SECONDS = 0.25  # between attempts at different addresses, as RFC 8305 advises


class Endpoint(NamedTuple):
    """A server's scheme, host and port."""

    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "Endpoint":
        """Raises `ValueError` unless this is a usable http or https URL."""
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        if parts.scheme not in ("http", "https") or not host.isprintable() or " " in host:
            raise ValueError("not an http or https URL")
        if not host:
            raise ValueError("no host")
        return cls(parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80))

    @property
    def authority(self) -> str:
        """The value of the Host header."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        usual = 443 if self.scheme == "https" else 80
        return host if self.port == usual else f"{host}:{self.port}"

    @property
    def is_address(self) -> bool:
        try:
            ipaddress.ip_address(self.host)
        except ValueError:
            return False
        return True

    def proxy(self) -> str | None:
        """The URL of the proxy that the environment names for this server."""
        url = _proxy_variable(self.scheme)
        if not url:
            return None
        import urllib.request

        return None if urllib.request.proxy_bypass(self.authority) else url


class ProxyRefused(OSError):
    """A proxy answered CONNECT with this status, and opened no tunnel."""

    def __init__(self, status: int) -> None:
        super().__init__(errno.ECONNREFUSED, f"HTTP {status}")
        self.status = status


def has_unusual_proxy() -> bool:
    """Whether the environment names a proxy that the built-in client cannot use, such as SOCKS."""
    urls = [_proxy_variable(scheme) for scheme in ("http", "https")]
    unusual = any(url and not url.lower().startswith("http://") for url in urls)
    return unusual or bool(_proxy_variable("all") and not any(urls))


def _proxy_variable(scheme: str) -> str:
    url = os.environ.get(f"{scheme}_proxy") or os.environ.get(f"{scheme.upper()}_PROXY") or ""
    return f"http://{url}" if url and "://" not in url else url


def basic_credentials(header: str, url: str) -> str:
    """The header line for the user and password in a URL, if it has them."""
    parts = urlsplit(url)
    if parts.username is None:
        return ""
    pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    return f"{header}: Basic {base64.b64encode(pair.encode()).decode()}\r\n"


class Origin:
    """A server's idle connections, and the means of making more, directly or through a proxy."""

    def __init__(self, context: Context, endpoint: Endpoint, verify: Verify) -> None:
        """Raises `ValueError` if the proxy's URL is not valid."""
        self.endpoint, self.verify = endpoint, verify
        proxy = endpoint.proxy()
        self.peer = Endpoint.of(proxy) if proxy else endpoint  # what the socket connects to
        self._proxy_line = basic_credentials("Proxy-Authorization", proxy) if proxy else ""
        self._tunnelled = bool(proxy) and endpoint.scheme == "https"
        # A proxy relays plain HTTP itself, given the whole URL and its own password.
        relayed = bool(proxy) and not self._tunnelled
        self.path_prefix = f"http://{endpoint.authority}" * relayed
        self.extra_headers = self._proxy_line * relayed
        self.idle: dict[Connection, None] = {}  # the most recently used is last
        self.reached = False
        self.tls: ssl.SSLContext | None = None
        self._context = context
        self._found: list[str] = []
        self._addresses: list[str] = []  # those found, less those that have failed
        self._ipv6: bool | None = None  # which family answered first, where the host has both
        self._good_until = 0.0
        self._turn = 0
        self._lookup = Shared(self._resolve)

    async def connect(self, connection: Connection) -> None:
        """Connect to the host's next address, passing over those that fail."""
        if self._context.now() >= self._good_until:
            await self._lookup.join()
        while True:
            family = [a for a in self._addresses if (":" in a) == (":" in self._addresses[0])]
            self._turn += 1
            address = family[self._turn % len(family)]
            try:
                await self._connect_to(address, connection)
            except (OSError, asyncio.CancelledError) as error:
                if isinstance(error, ssl.SSLError | ProxyRefused):
                    raise
                self._ipv6 = None  # its route may have died, so the next lookup races again
                if family == [address] and len(self._addresses) > 1:
                    self._good_until = 0.0
                if self._addresses == [address]:
                    if isinstance(error, OSError):  # the others may have failed only in passing
                        self._addresses = self._found.copy()
                    raise
                if address in self._addresses:
                    self._addresses.remove(address)
                if isinstance(error, asyncio.CancelledError) or not connection.usable:
                    raise
            else:
                self.reached = True
                return

    async def close(self) -> None:
        await self._lookup.close()

    async def _connect_to(self, address: str, connection: Connection) -> None:
        loop = self._context.loop
        if self.tls is None:
            await loop.create_connection(lambda: connection, address, self.peer.port)
            return
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as sock:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await loop.sock_connect(sock, (address, self.peer.port))
            if self._tunnelled:
                await self._open_tunnel(sock)
            await start_tls(sock, self.tls, self.endpoint.host, connection, self._context.counters)

    async def _open_tunnel(self, sock: socket.socket) -> None:
        loop, (_, host, port) = self._context.loop, self.endpoint
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{self._proxy_line}\r\n"
        await loop.sock_sendall(sock, request.encode())
        head = b""
        while b"\r\n\r\n" not in head and len(head) <= MAX_HEAD_BYTES:
            if not (data := await loop.sock_recv(sock, MAX_HEAD_BYTES)):
                raise ProxyRefused(502)
            head += data
        status = int(head[9:12]) if head[9:12].isdigit() else 502
        if status // 100 != 2:
            raise ProxyRefused(status)

    async def _resolve(self) -> None:
        _, host, port = self.peer
        if self.peer.is_address:
            self._found, self._addresses, self._good_until = [host], [host], float("inf")
            return
        try:
            found = await self._context.threads.call(
                lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            )
            self._found = list(dict.fromkeys(str(entry[4][0]) for entry in found))
        except OSError:
            if not self._found:  # otherwise the old ones are better than none
                raise
        if self._ipv6 is None and len({":" in address for address in self._found}) > 1:
            self._ipv6 = ":" in await self._first_to_answer()
        self._addresses = sorted(self._found, key=lambda address: (":" in address) != self._ipv6)
        self._good_until = self._context.now() + _ADDRESS_SECONDS

    async def _first_to_answer(self) -> str:
        """Race the addresses, a family at a time in turn. A dead route is often silent."""

        async def probe(address: str) -> str:
            connecting = self._context.loop.create_connection
            (await connecting(asyncio.Protocol, address, self.peer.port))[0].close()
            return address

        first = [a for a in self._found if (":" in a) == (":" in self._found[0])]
        pairs = itertools.zip_longest(first, [a for a in self._found if a not in first])
        waiting = [address for pair in pairs for address in pair if address]
        probes: list[asyncio.Future[str]] = []
        try:
            while waiting or not all(task.done() for task in probes):
                if waiting:
                    probes.append(asyncio.ensure_future(probe(waiting.pop(0))))
                await asyncio.wait(
                    [task for task in probes if not task.done()],
                    timeout=_STAGGER_SECONDS if waiting else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in probes:
                    if task.done() and task.exception() is None:
                        return task.result()
            return probes[-1].result()  # all have failed, so this raises
        finally:
            for task in probes:
                task.cancel()
            await asyncio.gather(*probes, return_exceptions=True)


# TLS.


def tls_context(verify: Verify) -> ssl.SSLContext:
    """Load the certificates to trust. It is slow, so call it off the loop."""
    if isinstance(verify, str):
        if os.path.isdir(verify):
            return ssl.create_default_context(capath=verify)
        return ssl.create_default_context(cafile=verify)
    if not verify:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    context = ssl.create_default_context()
    if not context.cert_store_stats()["x509_ca"] and "SSL_CERT_FILE" not in os.environ:
        from botocore.httpsession import get_cert_path  # a slim image may have no certificates

        context.load_verify_locations(get_cert_path(True))
    return context


async def start_tls(
    plain: socket.socket,
    context: ssl.SSLContext,
    host: str,
    connection: Connection,
    counters: Counters,
) -> None:
    """Take over a connected socket, shake hands, and give `connection` its transport."""
    loop = asyncio.get_running_loop()
    sock = context.wrap_socket(plain, server_hostname=host, do_handshake_on_connect=False)
    try:
        while True:
            began = time.monotonic()
            try:
                sock.do_handshake()
                break
            except ssl.SSLWantReadError:
                ready = _ready(sock, loop.add_reader, loop.remove_reader)
            except ssl.SSLWantWriteError:
                ready = _ready(sock, loop.add_writer, loop.remove_writer)
            finally:
                counters.handshake_seconds += time.monotonic() - began
            await ready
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
    """TLS on a non-blocking socket, decrypted straight into the memory that a reply is meant for.

    The loop's own TLS passes every byte through two more buffers for each connection, and ends each
    read with an exception. This is only as much of a transport as a `Connection` uses.
    """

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
