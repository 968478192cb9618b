"""Checking a reply against the read that it answers, and choosing where its bytes go."""

import re

from asyncload._machine import memory
from asyncload._storage.base import Read, ReadBuffer, StorageError
from asyncload._storage.context import changed, check_size, wanted_length
from asyncload._storage.http.connection import MAX_ERROR_BYTES, Exchange, version_of
from asyncload._storage.retry import Retry, Transient
from asyncload._storage.versions import same_version

# One stream gives about 80 MB/s, so parts pay for their extra round trip only on long reads.
PARTS_ABOVE = 32 << 20
PART_BYTES = 8 << 20
FIRST_PART_BYTES = 1 << 20

MEMORY = memory()
_CONTENT_RANGE = re.compile(rb"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)\s*")
_STRONG = re.compile(r"(?!W/)[!#-~]+")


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

    __slots__ = ("block", "expected", "got", "opening", "read", "unchanged", "version", "wanted")

    def __init__(self, retry: Retry, read: Read) -> None:
        self.retry, self.method, self.max_body, self.read = retry, "GET", MAX_ERROR_BYTES, read
        self.version_from = version_of
        self.block: ReadBuffer | None = None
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
            block = self.block = read.allocate(length)  # a whole file needs no more checks
            self.view, self.wanted, self.expected = block.view, length, length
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
        self.block = read.allocate(wanted)
        self.view = self.block.view[: self.expected]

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
