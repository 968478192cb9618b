"""Reads made for a user's own client, such as boto3's, with its endpoint and credentials.

Such a read has a URL of the form `client+ID://...`, where the id stands for an `Account`. So what
one account was allowed to read says nothing of another, though they share the cache's entries.
Nothing here retries for long: after any failure, the user's library makes the request itself.
"""

import copy
import hashlib
import os
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from asyncload._storage.base import Backend, Info, Read, Skip, StorageError, without_secrets
from asyncload._storage.context import Context, Retry, Transient
from asyncload._storage.http.connection import Exchange
from asyncload._storage.http.origin import Endpoint, Verify
from asyncload._storage.http.pool import ConnectionPool
from asyncload._storage.http.web import header_lines
from asyncload._storage.s3.credentials import Signer
from asyncload._storage.s3.settings import Keys

PATIENCE = 10.0  # seconds without progress
_MAX_BODY = 32 << 20  # a library streams a larger one itself
_CREDENTIAL_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_", "HF_")
# They describe one connection or one visit, and are not kept.
_PASSING = (b"connection", b"keep-alive", b"transfer-encoding", b"set-cookie")


class HttpAccount(NamedTuple):
    """How a client of boto3, `requests` or `urllib` makes its requests."""

    headers: dict[str, str]
    verify: Verify
    region: str = ""
    keys: Keys | None = None  # with these, requests are signed for S3
    cache_scope: str = ""  # keeps its entries apart from those of other accounts


class FsspecAccount(NamedTuple):
    """How an fsspec filesystem was built."""

    options: dict[str, Any]
    variables: str  # what `credential_variables` gave in its process
    cache_scope: str = ""


Account = HttpAccount | FsspecAccount


def credential_variables() -> str:
    """A digest of the environment variables that may choose a store or an identity."""
    chosen = sorted(
        item for item in os.environ.items() if item[0].startswith(_CREDENTIAL_VARIABLES)
    )
    return hashlib.sha256(ascii(chosen).encode()).hexdigest()


def describe_request(method: str, url: str, byte_range: str, if_match: str) -> str:
    """What follows `client+ID://` for an `HttpAccount`."""
    return ";".join([method, quote(byte_range, "="), quote(if_match, ""), url])


class _Reply(Exchange):
    __slots__ = ("read", "version")

    def __init__(self, retry: Retry, method: str, read: Read) -> None:
        super().__init__(retry, method, _MAX_BODY)
        self.read = read

    def begin(self, length: int | None) -> None:
        # The time counts too, since S3 keeps an object's ETag when its metadata is replaced.
        etag, modified = self.header(b"etag"), self.header(b"last-modified")
        self.version = (
            f"{etag}\n{modified or ''}" if etag else modified and f"\n{modified} {length}"
        )
        if self.status not in (200, 206):
            self.version = ""
        if (length or 0) > _MAX_BODY or self.version == self.read.if_none_match:
            self.keep = 0

    def advanced(self, count: int) -> None:
        self.read.received += count


class HttpReplies:
    """A backend whose files are whole HTTP replies, so that the user's library can parse them."""

    def __init__(self, context: Context, pool: ConnectionPool, account: HttpAccount) -> None:
        self._context = context
        self._pool = pool
        self._account = account
        self._signers: dict[str, Signer] = {}  # by host
        headers = account.headers.items()
        self._signed = {name: value for name, value in headers if name.startswith("x-amz-")}
        self._plain = {n: v for n, v in headers if not (account.keys and n in self._signed)}
        varying = sorted(item for item in headers if item[0].startswith(("accept", "x-amz-check")))
        self._variant = ascii([varying, account.cache_scope])

    async def read(self, read: Read) -> None:
        etag, _, modified = (read.if_none_match or "").partition("\n")
        if etag and self._account.keys:  # not every S3 server takes a condition, and all take this
            if (await self._send(read, "", "HEAD")).version == read.if_none_match:
                read.version = read.if_none_match
                return
            etag = ""
        reply = await self._send(read, etag)
        if reply.status == 304 and reply.header(b"last-modified") not in ("", modified):
            reply = await self._send(read, "")
        if reply.version == read.if_none_match or (reply.status == 304 and etag):
            read.version = read.if_none_match
            return
        if reply.status not in (200, 206) or not reply.whole or not reply.keep:
            self._context.counters.throttled += reply.status in (429, 503)
            raise StorageError("other", read.url, f"HTTP {reply.status}, or too long a body")
        headers = {name: value for name, value in reply.headers.items() if name not in _PASSING}
        headers.setdefault(b"content-length", b"%d" % len(reply.body))
        status = b"HTTP/1.1 200 OK" if reply.status == 200 else b"HTTP/1.1 206 Partial Content"
        head = b"\r\n".join([status, *map(b": ".join, headers.items()), b"", b""])
        read.buffer = read.allocate(len(head) + len(reply.body))
        read.version = reply.version or None
        read.buffer.view[: len(head)] = head
        read.buffer.view[len(head) :] = reply.body

    async def stat(self, url: str) -> Info:
        raise StorageError("other", url, "a reply has no size until it is read")

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        raise StorageError("other", url, "a reply is not a folder")

    def identity(self, url: str) -> str:
        *request, address = url.partition("://")[2].split(";", 3)
        return f"reply to {request} {self._variant} {without_secrets(address)}"

    async def close(self) -> None:
        pass

    async def _send(self, read: Read, if_none_match: str, method: str = "") -> _Reply:
        asked, byte_range, if_match, address = read.url.partition("://")[2].split(";", 3)
        account, endpoint, parts = self._account, Endpoint.of(address), urlsplit(address)
        method = method or asked
        if endpoint.proxy():
            raise StorageError("other", read.url, "the environment names a proxy")
        host, path = endpoint.authority, parts.path or "/"
        lines = f"Host: {host}\r\n"
        if account.keys:
            if host not in self._signers:
                self._signers[host] = Signer(account.keys, host, account.region, also=self._signed)
            lines = self._signers[host].headers(method, path, parts.query, time.time())
        own = {"Range": unquote(byte_range), "If-Match": unquote(if_match)}
        own["If-None-Match"] = if_none_match
        lines += header_lines(self._plain | {name: value for name, value in own.items() if value})
        request = f"{method} {path}{'?' * bool(parts.query)}{parts.query} HTTP/1.1\r\n{lines}\r\n"
        reply = _Reply(Retry(self._context.timeout, self._context.now()), method, read)
        origin = self._pool.origin(endpoint, account.verify)
        try:
            await self._pool.send(read.url, origin, request.encode(), reply)
        except Transient as error:
            raise StorageError("unavailable", read.url, str(error)) from None
        return reply


class FsspecFiles:
    """A backend for the files of one fsspec filesystem, through a storage with its options."""

    def __init__(self, account: FsspecAccount, connect: Callable[[Any], Backend]) -> None:
        self._storage = connect(account.options)
        self._scope = account.cache_scope
        self._same_identity = account.variables == credential_variables()

    async def read(self, read: Read) -> None:
        inner = copy.copy(read)
        inner.url = self._address(read.url)
        await self._storage.read(inner)
        if inner.buffer and inner.encoding:  # some filesystems would inflate it
            inner.buffer.release()
            raise StorageError("other", read.url, "it is stored with a Content-Encoding")
        read.buffer, read.version = inner.buffer, inner.version

    async def stat(self, url: str) -> Info:
        return (await self._storage.stat(self._address(url)))._replace(url=url)

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        raise StorageError("other", url, "the filesystem lists its own folders")

    def identity(self, url: str) -> str:
        return self._scope + self._storage.identity(self._address(url))

    async def close(self) -> None:
        await self._storage.close()

    def _address(self, url: str) -> str:
        if not self._same_identity:
            raise StorageError("denied", url, "its process has other credentials than this one")
        return url.partition("://")[2]
