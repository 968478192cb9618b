"""Reads and stats over HTTP. Subclasses address and authorise the requests."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from asyncload._storage.base import Info, Read, StorageError
from asyncload._storage.context import Context, changed, check_size, out_of_range, wanted_length
from asyncload._storage.http import download
from asyncload._storage.http.connection import Exchange
from asyncload._storage.http.download import Download, Part, Replaced, extent
from asyncload._storage.retry import Retry, Transient
from asyncload._storage.versions import same_version

REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
_PARTS_AT_ONCE = 8


def failure(url: str, status: int, code: str = "", retry_after: str = "") -> Exception:
    """What an unwelcome status means. The server's own prose may echo a secret, so none is used."""
    said = f"HTTP {status} {code}".rstrip()
    if status in (408, 429, 500, 502, 503, 504) or 520 <= status < 530:
        wait = float(retry_after) if retry_after.isdecimal() else None
        throttled = status in (429, 503)
        what = "is throttling or overloaded" if throttled else "failed"
        return Transient(f"the server {what} ({said})", throttled=throttled, wait=wait or None)
    if status in (404, 410):
        return StorageError("missing", url, f"no such file ({said})")
    if status in (401, 403, 407):
        reason = f"access denied ({said}); check the credentials, and that a signed URL is in date"
        return StorageError("denied", url, reason)
    return StorageError("other", url, f"the server refused the request ({said})")


class Client(ABC):
    """The retries, version checks and splitting of long reads that all HTTP backends share."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @abstractmethod
    async def _send(self, url: str, headers: str, exchange: Exchange) -> None:
        """Make the request and follow redirects."""

    @abstractmethod
    def _failure(self, url: str, reply: Exchange) -> Exception:
        """The error for an unwelcome reply: `Transient` if another attempt may succeed."""

    async def read(self, read: Read) -> None:
        if read.length == 0:  # no Range header can ask for this
            read.block, read.version = read.allocate(0), read.if_match or read.listed
            return
        context = self._context
        retry = Retry(context.timeout, context.now())
        in_parts = True
        while True:
            first = Download(retry, read)
            read.received = 0
            try:
                await self._send(read.url, first.request_headers(in_parts), first)
                if first.block is None:
                    await self._without_block(first)
                elif first.got < first.expected:
                    raise Transient("the reply is shorter than its Content-Range")
                elif first.got < first.wanted:
                    if not download.condition("If-Match", first.version):
                        # Nothing would show that the parts belong together.
                        raise Transient("the server sent only part of the range", wait=0)
                    await self._remaining_parts(first, first.block.view)
                read.block, first.block = first.block, None
                read.version = first.version
                if b"content-encoding" in first.headers:
                    read.encoding = first.header(b"content-encoding")
                return
            except Transient as error:
                problem = error.with_traceback(None)
                if first.opening and first.status == 206:
                    in_parts = False  # the next reply's head may still start them
            finally:
                if first.block is not None:
                    first.block.release()
            await context.back_off(read.url, retry, problem)

    async def stat(self, url: str) -> Info:
        return await self._context.retrying(url, partial(self._stat, url))

    async def _stat(self, url: str, retry: Retry) -> Info:
        # A GET follows where HEAD fails: a presigned URL allows only GET, and only the reply to a
        # GET says why it was refused. An empty file has no first byte.
        for method, headers in (("HEAD", ""), ("GET", "Range: bytes=0-0\r\n"), ("GET", "")):
            reply = Exchange(retry, method)
            await self._send(url, headers, reply)
            if reply.status in (200, 206):
                stated = reply.header(b"content-length")
                size = extent(reply, int(stated) if stated else None)[2]
                if size is None and method == "GET" and reply.status == 200 and reply.keep:
                    size = len(reply.body)
                if size is not None:
                    return Info(url, size, reply.version_from(reply, size if stated else None))
            elif reply.status not in ((400, 401, 403, 405, 501) if method == "HEAD" else (416,)):
                raise self._failure(url, reply)
        raise StorageError("other", url, "the server does not say how large it is")

    async def _without_block(self, first: Download) -> None:
        """Finish a read whose reply was not a body of known length: an error, a 304 or a stream."""
        read = first.read
        if first.unchanged:
            return
        if first.status == 304 and read.if_none_match is not None:
            first.version = read.if_none_match
        elif first.status == 200:
            if read.length is None and not first.keep:
                raise download.too_large(read, len(first.body))
            if read.length is None or len(first.body) < read.length:
                await self._check_whole(first)
            if first.skip or len(first.body) < (read.length or 0):
                raise out_of_range(read, None)
            first.block = read.allocate(len(first.body))
            first.block.view[:] = first.body
        elif first.status == 412 and read.if_match is not None:
            raise changed(read.url)
        elif first.status == 416:
            info = await self._stat(read.url, first.retry)
            if read.if_match is not None and not same_version(read.if_match, info.version):
                raise changed(read.url)
            if wanted_length(read, info.size):
                raise Transient("the server refused a range that the file holds")
            first.block, first.version = read.allocate(0), info.version
        else:
            raise self._failure(read.url, first)

    async def _check_whole(self, first: Download) -> None:
        """Make sure that a reply with no stated length ended where the file does.

        One that ends with its connection looks the same when it is cut, so unless it has the
        size that we know, the server is asked.
        """
        read = first.read
        size = read.start - first.skip + len(first.body)
        if size == read.size or (read.size is None and b"transfer-encoding" in first.headers):
            return
        head = Exchange(first.retry, "HEAD")
        await self._send(read.url, "", head)
        stated = head.header(b"content-length") if head.status == 200 else ""
        expected = int(stated) if stated else size
        if not stated and read.size is not None:  # it has told the size before, to a GET
            expected = (await self._stat(read.url, first.retry)).size
        if size != expected:
            raise Transient(f"the reply ended after {size} of the file's {expected} bytes")
        check_size(read, size, first.version)

    async def _remaining_parts(self, first: Download, view: memoryview) -> None:
        """Fetch the rest of a long read in parallel parts, all of the first part's version."""
        read, step = first.read, download.PART_BYTES
        edges = [first.got, *range(first.got // step * step + step, len(view), step), len(view)]
        spans = pairwise(edges)

        async def fetch(start: int, stop: int, retry: Retry) -> None:
            part = Part(retry, read, first.version, read.start + start, view[start:stop])
            try:
                await self._send(read.url, part.request_headers(), part)
                if part.status not in (200, 206):
                    raise self._failure(read.url, part)
                if part.got < stop - start:
                    raise Transient("the server sent only part of the range")
            except Transient:
                read.received -= part.got
                raise

        async def work(shared: Iterator[tuple[int, int]]) -> None:
            for start, stop in shared:
                await self._context.retrying(read.url, partial(fetch, start, stop))

        workers = [asyncio.ensure_future(work(spans)) for _ in edges[1 : _PARTS_AT_ONCE + 1]]
        try:
            await asyncio.gather(*workers)
        except Replaced:
            if read.if_match is not None:
                raise changed(read.url) from None
            first.retry.advance(read.received, self._context.now())
            raise Transient("it keeps being replaced while it is read", wait=0) from None
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
