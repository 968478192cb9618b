"""Reads and stats over HTTP: checking each reply, placing its bytes, and trying again.

Subclasses of `Client` address and authorise the requests.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from asyncload._machine import memory
from asyncload._storage.base import Info, Read, ReadBuffer, StorageError
from asyncload._storage.context import (
    Context,
    Retry,
    Transient,
    changed,
    check_size,
    out_of_range,
    wanted_length,
)
from asyncload._storage.http.connection import MAX_ERROR_BYTES, Exchange, version_of
from asyncload._storage.versions import same_version

# One stream gives about 80 MB/s, so parts pay for their extra round trip only on long reads.
PARTS_ABOVE = 32 << 20
PART_BYTES = 8 << 20
FIRST_PART_BYTES = 1 << 20

MEMORY = memory()
_CONTENT_RANGE = re.compile(rb"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)\s*")
_STRONG = re.compile(r"(?!W/)[!#-~]+")

REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
_PARTS_AT_ONCE = 8


class Replaced(Exception):
    """A later part came from another version than the first."""


def condition(name: str, version: str | None) -> str:
    """A header line, if the version is a strong ETag. Any other is compared in the reply."""
    return f'{name}: "{version}"\r\n' if version and _STRONG.fullmatch(version) else ""


def extent(reply: Exchange, length: int | None) -> tuple[int, int | None, int | None]:
    """Where in the file the body starts and stops, and the file's size, as far as they are told."""
    if reply.status == 200:
        return 0, length, length
    match = _CONTENT_RANGE.fullmatch(reply.headers.get(b"content-range", b""))
    if not match:
        raise Transient("the reply has no valid Content-Range")
    start, stop = int(match[1]), int(match[2]) + 1
    size = None if match[3] == b"*" else int(match[3])
    if stop <= start or length not in (None, stop - start) or (size is not None and stop > size):
        raise Transient("the reply's Content-Range does not agree with its length")
    return start, stop, size


class Download(Exchange):
    """The first request of a read, and for all but the longest the only one."""

    __slots__ = ("buffer", "expected", "got", "opening", "read", "unchanged", "version", "wanted")

    def __init__(self, retry: Retry, read: Read) -> None:
        self.retry, self.method, self.max_body, self.read = retry, "GET", MAX_ERROR_BYTES, read
        self.version_from = version_of
        self.buffer: ReadBuffer | None = None
        self.version: str | None = None
        self.unchanged = False
        self.opening = False  # it asks for the first part alone
        self.wanted = self.expected = self.got = 0  # bytes: of the read, of this reply, so far

    def request_headers(self, in_parts: bool) -> str:
        read, lines = self.read, ""
        length = read.length
        hint = (read.size or 0) - read.start if length is None else length
        if in_parts and hint > PARTS_ABOVE:
            length, self.opening = FIRST_PART_BYTES, True
        if length is not None:
            lines = f"Range: bytes={read.start}-{read.start + length - 1}\r\n"
        elif read.start:
            lines = f"Range: bytes={read.start}-\r\n"
        if read.if_match is not None:
            lines += condition("If-Match", read.if_match)
        if read.if_none_match is not None and read.if_match in (None, read.if_none_match):
            lines += condition("If-None-Match", read.if_none_match)
        return lines

    def begin(self, length: int | None) -> None:
        if self.status != 200 and self.status != 206:
            return
        if length == 0 and self._is_no_file():
            return
        read = self.read
        start, stop, size = (0, length, length) if self.status == 200 else extent(self, length)
        version = self.version = self.version_from(self, size)
        if read.if_match is not None and not same_version(read.if_match, version):
            raise changed(read.url)
        if size != read.size:
            check_size(read, size, version)
        if version is not None and version == read.if_none_match:
            self.unchanged, self.keep = True, 0
            return
        if (
            self.status == 200
            and length
            and read.length is None
            and not read.start
            and length <= PARTS_ABOVE
        ):
            buffer = self.buffer = read.allocate(length)  # a whole file needs no more checks
            self.view, self.wanted, self.expected = buffer.view, length, length
            return
        if start > read.start or (self.status == 206 and read.start >= (stop or 0)):
            raise Transient("the reply holds another range than was asked for")
        self.skip = read.start - start  # more than none if the server ignores Range
        if stop is None:
            self.keep = MEMORY // 4 if read.length is None else read.length
            return
        if size is None and self.opening and read.length is None:
            raise Transient("the server does not say how large it is", wait=0)
        if size is None:
            size = stop if read.length is None else read.start + read.length
        wanted = self.wanted = wanted_length(read, size)
        if wanted > MEMORY:
            raise too_large(read, wanted)
        self.expected = min(wanted, stop - read.start)
        if wanted > PARTS_ABOVE and self._can_split():
            self.expected = min(self.expected, FIRST_PART_BYTES)
        self.buffer = read.allocate(wanted)
        self.view = self.buffer.view[: self.expected]

    def advanced(self, count: int) -> None:
        if self.status < 300:
            self.read.received = self.got = self.got + count

    def _is_no_file(self) -> bool:
        """Whether a reply with no body stands for an error. If so, give it the usual status."""
        if self.status == 206:  # Azurite, for a range at the very end
            self.status = 416
        elif self.header(b"etag") == '""' or self.header(b"content-type") == "httpd/unix-directory":
            self.status = 404  # SeaweedFS, for a folder
        return self.status >= 400

    def _can_split(self) -> bool:
        asked_for_range = self.read.start or self.read.length or self.read.size
        offered = not asked_for_range and self.header(b"accept-ranges") == "bytes"
        return (self.status == 206 or offered) and bool(condition("If-Match", self.version))


class Part(Exchange):
    """A later piece of a long read. `start` is its offset in the file."""

    __slots__ = ("destination", "got", "read", "start", "version")

    def __init__(
        self, retry: Retry, read: Read, version: str | None, start: int, destination: memoryview
    ) -> None:
        super().__init__(retry)
        self.read, self.version, self.start, self.destination = read, version, start, destination
        self.got = 0

    def request_headers(self) -> str:
        last = self.start + len(self.destination) - 1
        return f"Range: bytes={self.start}-{last}\r\n" + condition("If-Match", self.version)

    def begin(self, length: int | None) -> None:
        if self.status in (404, 412, 416):
            raise Replaced
        if self.status in (200, 206):
            start, stop, size = extent(self, length)
            if self.version_from(self, size) != self.version:
                raise Replaced
            if start > self.start:
                raise Transient("the reply holds another range than was asked for")
            if stop is not None and stop < self.start + len(self.destination):
                raise Transient("the server sent only part of the range")
            self.skip, self.view = self.start - start, self.destination

    def advanced(self, count: int) -> None:
        if self.status < 300:
            self.got += count
            self.read.received += count


def too_large(read: Read, size: int) -> StorageError:
    reason = f"its {size} bytes or more do not fit in memory; read ranges with File(url, start, n)"
    return StorageError("other", read.url, reason)


def failure(url: str, status: int, code: str = "", retry_after: str = "") -> Exception:
    """The error for an unwelcome status. It omits the server's text, which may echo a secret."""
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

    def _failure(self, url: str, reply: Exchange) -> Exception:
        """The error for an unwelcome reply: `Transient` if another attempt may succeed."""
        return failure(url, reply.status, "", reply.header(b"retry-after"))

    async def read(self, read: Read) -> None:
        if read.length == 0:  # no Range header can ask for this
            read.buffer, read.version = read.allocate(0), read.if_match or read.listed
            return
        context = self._context
        retry = Retry(context.timeout, context.now())
        in_parts = True
        while True:
            first = Download(retry, read)
            read.received = 0
            try:
                await self._send(read.url, first.request_headers(in_parts), first)
                if first.buffer is None:
                    await self._without_buffer(first)
                elif first.got < first.expected:
                    raise Transient("the reply is shorter than its Content-Range")
                elif first.got < first.wanted:
                    if not condition("If-Match", first.version):
                        # Nothing would show that the parts belong together.
                        raise Transient("the server sent only part of the range", wait=0)
                    await self._remaining_parts(first, first.buffer.view)
                read.buffer, first.buffer = first.buffer, None
                read.version = first.version
                if b"content-encoding" in first.headers:
                    read.encoding = first.header(b"content-encoding")
                return
            except Transient as error:
                problem = error.with_traceback(None)
                if first.opening and first.status == 206:
                    in_parts = False  # the next reply's head may still start them
            finally:
                if first.buffer is not None:
                    first.buffer.release()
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

    async def _without_buffer(self, first: Download) -> None:
        """Finish a read whose reply was not a body of known length: an error, a 304 or a stream."""
        read = first.read
        if first.unchanged:
            return
        if first.status == 304 and read.if_none_match is not None:
            first.version = read.if_none_match
        elif first.status == 200:
            if read.length is None and not first.keep:
                raise too_large(read, len(first.body))
            if read.length is None or len(first.body) < read.length:
                await self._check_whole(first)
            if first.skip or len(first.body) < (read.length or 0):
                raise out_of_range(read, None)
            first.buffer = read.allocate(len(first.body))
            first.buffer.view[:] = first.body
        elif first.status == 412 and read.if_match is not None:
            raise changed(read.url)
        elif first.status == 416:
            info = await self._stat(read.url, first.retry)
            if read.if_match is not None and not same_version(read.if_match, info.version):
                raise changed(read.url)
            if wanted_length(read, info.size):
                raise Transient("the server refused a range that the file holds")
            first.buffer, first.version = read.allocate(0), info.version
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
        read, step = first.read, PART_BYTES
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
