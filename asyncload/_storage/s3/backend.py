"""S3 on the fast path: GET, HEAD and ListObjectsV2."""

import asyncio
import re
import time
from collections.abc import Coroutine, Mapping
from typing import Any

from asyncload._storage.base import Backend, Fallback, Read, StorageError
from asyncload._storage.context import Context, Retry, Transient
from asyncload._storage.http.client import REDIRECTS
from asyncload._storage.http.connection import Exchange
from asyncload._storage.http.pool import ConnectionPool
from asyncload._storage.http.web import AGENT, follow, redirected
from asyncload._storage.key_listing import MAX_PAGE_BYTES, ListingPage, Piece
from asyncload._storage.s3 import listing
from asyncload._storage.s3.credentials import Credentials, Signer, encode_key, encode_query
from asyncload._storage.s3.listing import STALE_KEYS, S3Client, field, s3_failure
from asyncload._storage.s3.settings import Keys, S3Settings, resolve

_MAX_CORRECTIONS = 4  # of region or keys, in one attempt
# Errors that a wrong region can cause. The reply to a HEAD has no code.
_REGION_ERRORS = (
    *("", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException"),
    *("PermanentRedirect", "TemporaryRedirect"),
)
_REGION = re.compile(r"[\w-]{1,64}", re.ASCII)


def s3_backend(context: Context, pool: ConnectionPool, options: Mapping[str, Any]) -> Fallback:
    settings = resolve(options)

    def fallback() -> Backend:
        from asyncload._storage.s3.s3fs_backend import S3fsBackend

        return S3fsBackend(context, settings)

    fast = S3Backend(context, pool, settings)
    return Fallback(fast, fallback, lambda url: settings.is_fast(listing.split_url(url)[0]))


class _Bucket:
    """How to address a bucket, given the region that it is believed to be in."""

    def __init__(self, pool: ConnectionPool, settings: S3Settings, name: str, region: str) -> None:
        endpoint, self.path = settings.address(name, region)
        self.region = region
        self.origin = pool.origin(endpoint, settings.verify)
        self.host = endpoint.authority
        self._signer: Signer | None = None
        self.true_region: str | None = None  # once HeadBucket has been asked; empty if untold
        self.asking = asyncio.Lock()
        self._requester_pays = settings.requester_pays

    def headers(self, keys: Keys | None, method: str, path: str, query: str) -> str:
        """The header lines that address and sign a request."""
        if keys is None:
            return f"Host: {self.host}\r\n"
        if self._signer is None or self._signer.keys is not keys:
            self._signer = Signer(keys, self.host, self.region, self._requester_pays)
        return self._signer.headers(method, path, query, time.time())


class S3Backend(S3Client):
    """S3 through the built-in client: it addresses and signs requests, and learns regions."""

    def __init__(self, context: Context, pool: ConnectionPool, settings: S3Settings) -> None:
        super().__init__(context, settings)
        self._pool = pool
        self._aws_keys = Credentials(context, settings)
        self._buckets: dict[str, _Bucket] = {}

    def read(self, read: Read) -> Coroutine[Any, Any, None]:
        """Fill in the read's outcome. It is no coroutine itself, which saves a frame."""
        return super().read(read) if read.if_none_match is None else self._read_if_changed(read)

    async def _read_if_changed(self, read: Read) -> None:
        """Ask by HEAD, which needs the same permission: some servers ignore If-None-Match."""
        version = (await self.stat(read.url)).version
        if version == read.if_none_match and read.if_match in (None, version):
            read.version = version
        else:
            await super().read(read)

    async def close(self) -> None:
        await self._aws_keys.close()

    async def _list_page(self, url: str, piece: Piece, retry: Retry) -> ListingPage:
        query = {"list-type": "2", "encoding-type": "url", **listing.query(piece)}
        reply = Exchange(retry, max_body=MAX_PAGE_BYTES)
        await self._send(url, "", reply, encode_query(query))
        if reply.status != 200:
            raise self._failure(url, reply)
        ordered = listing.in_byte_order(url, self._settings.on_aws, reply.header(b"server"))
        return listing.parse_page(reply.body)._replace(byte_order=ordered)

    async def _send(self, url: str, headers: str, exchange: Exchange, query: str = "") -> None:
        settings = self._settings
        name, _, key = url.partition("://")[2].partition("/")
        if not key and not query:
            raise StorageError("missing", url, "it is a bucket, not a file")
        for _ in range(_MAX_CORRECTIONS):
            bucket = self._buckets.get(name) or self._locate(name, settings.region)
            path = (bucket.path or "/") if query else f"{bucket.path}/{encode_key(key)}"
            target = f"{path}?{query}" if query else path
            keys = None
            if not settings.anonymous:
                keys = self._aws_keys.current() or await self._aws_keys.get(url)
            signed = bucket.headers(keys, exchange.method, path, query)
            request = f"{exchange.method} {target} HTTP/1.1\r\n{signed}{headers}{AGENT}\r\n"
            await self._pool.send(url, bucket.origin, request.encode(), exchange)
            if exchange.status < 300 or not await self._correct(url, name, bucket, keys, exchange):
                break
        if exchange.status in REDIRECTS and exchange.header(b"location"):
            scheme = bucket.origin.endpoint.scheme
            at = redirected(f"{scheme}://{bucket.host}{target}", exchange)
            if scheme == "https" and at.lower().startswith("http:"):
                raise StorageError("denied", url, "it redirects from https to http")
            await follow(self._pool, url, at, headers, "", settings.verify, exchange)

    async def _correct(
        self, url: str, name: str, bucket: _Bucket, keys: Keys | None, reply: Exchange
    ) -> bool:
        """Learn the right region or get newer keys, if that is what the reply calls for."""
        if reply.status not in (301, 302, 307, 400, 403):
            return False
        region = reply.header(b"x-amz-bucket-region") or field(reply.body, b"Region")
        code = field(reply.body, b"Code")
        unexplained = reply.status != 403 and code in _REGION_ERRORS
        if unexplained and not (region or reply.header(b"location")):
            region = await self._ask_region(url, bucket, keys, reply.retry)
        if region != bucket.region and _REGION.fullmatch(region):
            self._locate(name, region)
            return True
        if keys is not None and code in STALE_KEYS:
            return await self._aws_keys.get(url, refused=keys) != keys
        return False

    async def _ask_region(self, url: str, bucket: _Bucket, keys: Keys | None, retry: Retry) -> str:
        """The region that HeadBucket gives, which it does even without permission. Asked once."""
        async with bucket.asking:
            if bucket.true_region is None:
                path, reply = bucket.path or "/", Exchange(retry, "HEAD")
                signed = bucket.headers(keys, "HEAD", path, "")
                request = f"HEAD {path} HTTP/1.1\r\n{signed}{AGENT}\r\n"
                await self._pool.send(url, bucket.origin, request.encode(), reply)
                if isinstance(error := self._failure(url, reply), Transient):
                    raise error
                bucket.true_region = reply.header(b"x-amz-bucket-region")
        return bucket.true_region

    def _locate(self, name: str, region: str) -> _Bucket:
        bucket = self._buckets[name] = _Bucket(self._pool, self._settings, name, region)
        return bucket

    def _failure(self, url: str, reply: Exchange) -> Exception:
        code = field(reply.body, b"Code")
        return s3_failure(url, reply.status, code, reply.header(b"retry-after"))
