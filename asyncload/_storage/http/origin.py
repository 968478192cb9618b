"""A server, and how to reach it: addresses, TLS and proxies."""

import asyncio
import ipaddress
import os
import socket
import ssl
from typing import NamedTuple
from urllib.parse import urlsplit

from asyncload._storage.context import Context, Shared
from asyncload._storage.http.connection import Connection

Verify = bool | str  # or the path of the certificates to trust

_ADDRESS_SECONDS = 10


class Endpoint(NamedTuple):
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

    def is_proxied(self) -> bool:
        name = f"{self.scheme}_proxy"
        if not os.environ.get(name) and not os.environ.get(name.upper()):
            return False
        import urllib.request

        return not urllib.request.proxy_bypass(self.authority)


def tls_context(verify: Verify) -> ssl.SSLContext:
    """Slow: call it off the loop."""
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


class Origin:
    def __init__(self, context: Context, endpoint: Endpoint, verify: Verify) -> None:
        self.endpoint, self.verify = endpoint, verify
        self.idle: dict[Connection, None] = {}  # the most recently used is last
        self.reached = False
        self.tls: ssl.SSLContext | None = None
        self._context = context
        self._found: list[str] = []
        self._addresses: list[str] = []  # those found, less those that have failed
        self._good_until = 0.0
        self._turn = 0
        self._lookup = Shared(self._resolve)

    async def connect(self, connection: Connection) -> None:
        """Takes the host's addresses in turn, passing over those that fail."""
        if self._context.now() >= self._good_until:
            await self._lookup.join()
        while True:
            family = [a for a in self._addresses if (":" in a) == (":" in self._addresses[0])]
            self._turn += 1
            address = family[self._turn % len(family)]
            try:
                await self._context.loop.create_connection(
                    lambda: connection,
                    address,
                    self.endpoint.port,
                    ssl=self.tls,
                    server_hostname=self.endpoint.host if self.tls else None,
                )
            except (OSError, asyncio.CancelledError) as error:
                if isinstance(error, ssl.SSLError):
                    raise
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

    async def _resolve(self) -> None:
        _, host, port = self.endpoint
        if self.endpoint.is_address:
            self._found, self._addresses, self._good_until = [host], [host], float("inf")
            return
        try:
            found = await self._context.threads.call(
                lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            )
            self._found = list(dict.fromkeys(str(entry[4][0]) for entry in found))
            self._addresses = self._found.copy()
        except OSError:
            if not self._addresses:  # otherwise the old ones are better than none
                raise
        self._good_until = self._context.now() + _ADDRESS_SECONDS
