"""The on-disk format, as docs/cache.md describes it: keys, records in segments, and the index."""

import contextlib
import errno
import functools
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128_digest

from asyncload._cache.handles import MAX_BUFFERS, Buffer, Handle
from asyncload._ipc.arena import anonymous_file, map_file
from asyncload._migrations import current_form, has_other_form
from asyncload._storage.versions import same_version

FORMAT = 1
ALIGNMENT = 64
HEADER = struct.Struct("<Q16sQI")  # checksum, key, payload size, version size
INDEX_ENTRY = struct.Struct("<8sIIIIQ")  # an `IndexEntry`
LONGEST_HEAD = 4096
LONGEST_VERSION = LONGEST_HEAD - HEADER.size
_TAG_BITS = 0xFFFFFFFF
SEGMENT_NAME = re.compile(r"[0-9a-f]{8}\.seg")

BUCKET = 32 * INDEX_ENTRY.size
BATCH = MAX_BUFFERS
_FIRST_BUCKETS = 4
_CHUNK = 4096 * BUCKET
_EMPTY = bytes(INDEX_ENTRY.size)
_TITLE = f"asyncload cache index {FORMAT}\n".encode().ljust(BUCKET, b"\0")


class IndexEntry(NamedTuple):
    """Where the index says that a key's record is."""

    short_key: bytes  # its first half
    tag: int  # of the record's version
    segment: int  # 0 in a place that is free
    offset: int
    head_size: int
    size: int  # of the payload


class CacheEntry(NamedTuple):
    """A value to be stored under a key."""

    key: bytes
    version: str
    parts: Sequence[Buffer]  # of single bytes; the payload is these, joined
    size: int


def home(folder: str) -> str:
    """The subfolder of `cache_dir` that holds the cache. Nothing outside it is touched."""
    return os.path.join(folder, f"asyncload-v{FORMAT}-{os.geteuid()}")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def file_key(identity: str, start: int, length: int | None) -> bytes:
    name = f"f{start}:{-1 if length is None else length}:{identity}"
    return xxh3_128_digest(name.encode("utf-8", "surrogatepass"))


def named_key(name: str) -> bytes:
    return xxh3_128_digest(b"n" + encode(name))


def decoded_key(label: str, item: bytes) -> bytes:
    return xxh3_128_digest(b"d" + xxh3_128_digest(encode(label)) + item)


def tag(version: str) -> int:
    """The short hash of a version that the index holds, so that most stale entries need no read."""
    return xxh3_64_intdigest(version.encode("utf-8", "surrogatepass")) & _TAG_BITS


def stored_version(version: str) -> bytes:
    """A version as a record holds it: its text, or a digest if the text does not fit the head."""
    text = encode(version)
    if len(text) <= LONGEST_VERSION:
        return text
    return b"\0digest " + xxh3_128_digest(encode(current_form(version))).hex().encode()


def matches(wanted: str | None, found: str) -> bool:
    """Whether a record's version is the one that is wanted. `None` wants any."""
    return wanted is None or same_version(wanted, found) or stored_version(wanted) == encode(found)


def may_have_other_tag(version: str) -> bool:
    """Whether a record can match this version although their tags differ."""
    return has_other_form(version) or len(encode(version)) > LONGEST_VERSION


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def record_sizes(entries: Sequence[CacheEntry], versions: Sequence[bytes]) -> list[int]:
    """The room that each takes in a segment, given their encoded versions."""
    spare, mask = ALIGNMENT - 1, -ALIGNMENT
    return [
        (HEADER.size + len(version) + spare & mask) + (entry.size + spare & mask)
        for entry, version in zip(entries, versions, strict=True)
    ]


def head_and_tag(entry: CacheEntry, version: bytes) -> tuple[bytes, int]:
    """Build the head that precedes the payload, and the index's tag for the version.

    The head's checksum binds the payload to the key and the version.
    """
    if len(entry.parts) == 1:
        digest = xxh3_64_intdigest(entry.parts[0])
    else:
        hasher = xxh3_64()
        for part in entry.parts:
            hasher.update(part)
        digest = hasher.intdigest()
    rest = HEADER.pack(0, entry.key, entry.size, len(version))[8:] + version
    rest += bytes(-(len(rest) + 8) % ALIGNMENT)
    head = xxh3_64_intdigest(rest, digest).to_bytes(8, "little") + rest
    return head, xxh3_64_intdigest(version) & _TAG_BITS


def version_in(head: Buffer, key: bytes, payload: Buffer | None) -> str | None:
    """The record's version, or `None` unless it is this key's, and whole if `payload` is given."""
    _, found, _, length = HEADER.unpack_from(head)
    if found != key:
        return None
    if payload is not None and not checksum_holds(head, xxh3_64_intdigest(payload)):
        return None
    try:
        return str(head[HEADER.size : HEADER.size + length], "utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return None


@functools.lru_cache(32)
def kept_segment(path: str) -> Handle:
    """Keep the latest segments open. Their names are random, so a path never means another."""
    return Handle(path, os.O_RDONLY)


def read_entry(
    path: str, offset: int, size: int, version: str | None, key: bytes, head_size: int
) -> bytes | None:
    """The payload of a record in a segment, or `None` unless it is whole and of this version."""
    if not ALIGNMENT <= head_size <= LONGEST_HEAD:
        return None
    try:
        record = os.pread(kept_segment(path).fd, head_size + size, offset)
    except OSError:
        return None
    head, payload = record[:head_size], record[head_size:]
    found = version_in(head, key, payload) if len(head) == head_size else None
    return payload if found is not None and (version == found or matches(version, found)) else None


def checksum_holds(head: Buffer, payload_digest: int) -> bool:
    return int.from_bytes(head[:8], "little") == xxh3_64_intdigest(head[8:], payload_digest)


def index_entries_in(fd: int, segment: int) -> Iterator[IndexEntry]:
    """Walk a segment's headers, up to the first that is unwritten or makes no sense."""
    offset, end = 0, os.fstat(fd).st_size
    while offset < 2**32 and len(data := os.pread(fd, LONGEST_HEAD, offset)) >= ALIGNMENT:
        _, key, size, length = HEADER.unpack_from(data)
        head = aligned(HEADER.size + length)
        version = version_in(data, key, None)
        if version is None or not any(key) or head > len(data) or offset + head + size > end:
            return
        yield IndexEntry(key[:8], tag(version), segment, offset, head, size)
        offset += head + aligned(size)


# The index


class StaleIndex(OSError):
    """The file was replaced, cut or never whole."""


class CacheIndex:
    """An open index file: buckets of entries that say where each key's record is.

    It is only a hint: records vouch for themselves. Readers take no lock, and writers hold the
    folder's. An index that has been replaced is cut to nothing, so a short read is how every other
    process learns to open the new one.
    """

    def __init__(self, path: str, flags: int) -> None:
        self.file = Handle(path, flags)
        self.size = os.fstat(self.file.fd).st_size
        buckets = self.size // BUCKET - 1
        if self.size % BUCKET or buckets < _FIRST_BUCKETS or buckets & (buckets - 1):
            raise StaleIndex
        self._mask = buckets - 1
        self._view: memoryview | None = None

    @staticmethod
    def create(path: str, mode: int) -> None:
        with _replacing(path, mode) as file:
            file.write([bytes(_FIRST_BUCKETS * BUCKET)], BUCKET)

    def current(self) -> bool:
        """Whether this is still the folder's index, at its full size."""
        return self.file.in_place() and os.fstat(self.file.fd).st_size == self.size

    def find(self, key: bytes, flags: int = 0) -> IndexEntry | None:
        """The key's entry, if it has one. `flags` are for `preadv`."""
        short = key[:8]
        bucket = bytearray(BUCKET)
        offset = ((int.from_bytes(short, "little") & self._mask) + 1) * BUCKET
        if os.preadv(self.file.fd, (bucket,), offset, flags) != BUCKET:
            raise StaleIndex
        at = bucket.find(short)
        if at % INDEX_ENTRY.size:
            return None
        # Every cache hit comes here, and this takes half the time of the class's own constructor.
        return tuple.__new__(IndexEntry, INDEX_ENTRY.unpack_from(bucket, at))

    def in_memory(self, key: bytes) -> bool:
        """Whether `find` would not wait for the disk."""
        bucket = int.from_bytes(key[:8], "little") & self._mask
        return self.file.in_memory((bucket + 1) * BUCKET, BUCKET)

    def entries(self) -> Iterator[IndexEntry]:
        for offset in range(BUCKET, self.size, _CHUNK):
            data = os.pread(self.file.fd, _CHUNK, offset)
            found = map(IndexEntry._make, INDEX_ENTRY.iter_unpack(data))
            yield from (entry for entry in found if entry.segment)

    def insert(
        self, index_entries: Sequence[IndexEntry], live: Callable[[], set[int]]
    ) -> list[IndexEntry]:
        """Add at most `BATCH` entries, and return those whose buckets are full of live ones.

        The buckets move through a mapping in a few system calls, where a call for each would pass
        the GIL to and fro. Only the kernel touches the mapping, so a file that is cut short or a
        disk that is full gives an error rather than SIGBUS.
        """
        if self._view is None:
            self._view = map_file(self.file.fd, self.size, private=False)
        numbers = [
            int.from_bytes(index_entry.short_key, "little") & self._mask
            for index_entry in index_entries
        ]
        starts = {number: i * BUCKET for i, number in enumerate(set(numbers))}
        views = [self._view[(n + 1) * BUCKET : (n + 2) * BUCKET] for n in starts]
        size = len(views) * BUCKET
        left = []
        with _scratch() as scratch:
            _expect(os.pwritev(scratch, views, 0), size)
            data = bytearray(os.pread(scratch, size, 0))
            for index_entry, number in zip(index_entries, numbers, strict=True):
                start = starts[number]
                at = data.find(index_entry.short_key, start, start + BUCKET)
                if at % INDEX_ENTRY.size:
                    at = _free_offset(data, start, live)
                if at < 0:
                    left.append(index_entry)
                else:
                    INDEX_ENTRY.pack_into(data, at, *index_entry)
            _expect(os.pwrite(scratch, data, 0), size)
            _expect(os.preadv(scratch, views, 0), size)
        return left

    def double(self, live: set[int], mode: int) -> None:
        """Replace the file with one that has twice the buckets, and no dead entries."""
        table = self.size - BUCKET
        segments = np.fromiter(live, "<u4", len(live))
        with _replacing(self.file.path, mode) as file:
            for offset in range(0, table, _CHUNK):
                data = os.pread(self.file.fd, _CHUNK, BUCKET + offset)
                _expect(len(data), min(_CHUNK, table - offset))
                rows = np.frombuffer(data, "<u8").reshape(-1, INDEX_ENTRY.size // 8)
                alive = np.isin(np.frombuffer(data, "<u4")[3 :: INDEX_ENTRY.size // 4], segments)
                upper = (rows[:, 0] & np.uint64(self._mask + 1)) != 0
                for half, kept in enumerate((alive & ~upper, alive & upper)):
                    split = np.where(kept[:, None], rows, np.uint64(0)).astype("<u8", copy=False)
                    file.write([split.tobytes()], BUCKET + half * table + offset)


def _free_offset(data: bytearray, start: int, live: Callable[[], set[int]]) -> int:
    """Where in the bucket at `start` an entry fits, after dropping dead ones; -1 if nowhere."""
    at = data.find(_EMPTY, start, start + BUCKET)
    at += -at % INDEX_ENTRY.size  # the zeros may have begun at the end of the entry before
    if start <= at < start + BUCKET and data.startswith(_EMPTY, at):
        return at
    segments, free = live(), -1
    for at in range(start, start + BUCKET, INDEX_ENTRY.size):
        if IndexEntry._make(INDEX_ENTRY.unpack_from(data, at)).segment not in segments:
            data[at : at + INDEX_ENTRY.size], free = _EMPTY, at
    return free


def _expect(count: int, size: int) -> None:
    if count != size:
        raise OSError(errno.EIO, "the index was cut short, or the disk is full")


@contextlib.contextmanager
def _scratch() -> Iterator[int]:
    fd = anonymous_file("asyncload-index")
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def _replacing(path: str, mode: int) -> Iterator[Handle]:
    file = Handle(path + ".new", os.O_RDWR | os.O_CREAT | os.O_TRUNC, mode)
    try:
        file.write([_TITLE], 0)
        yield file
        try:
            old = Handle(path, os.O_RDWR)
        except OSError:
            old = None
        os.replace(file.path, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(file.path)
        raise
    if old:
        os.ftruncate(old.fd, 0)
