"""The hash table that says where entries are. It is only a hint: records vouch for themselves.

Readers take no lock. Writers hold the folder's lock. A table that has been replaced is cut to
nothing, so a short read is how every other process learns to open the new one.
"""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from asyncload._cache.handles import MAX_BUFFERS, Handle
from asyncload._cache.layout import FORMAT, INDEX_ENTRY, IndexEntry
from asyncload._ipc.mapping import anonymous_file, map_file

BUCKET = 32 * INDEX_ENTRY.size
BATCH = MAX_BUFFERS
_FIRST_BUCKETS = 4
_CHUNK = 4096 * BUCKET
_EMPTY = bytes(INDEX_ENTRY.size)
_TITLE = f"asyncload cache index {FORMAT}\n".encode().ljust(BUCKET, b"\0")


class StaleIndex(OSError):
    """The file was replaced, cut or never whole."""


class CacheIndex:
    """An open index file: buckets of entries that say where each key's record is."""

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
        return None if at % INDEX_ENTRY.size else INDEX_ENTRY.unpack_from(bucket, at)

    def in_memory(self, key: bytes) -> bool:
        """Whether `find` would not wait for the disk."""
        bucket = int.from_bytes(key[:8], "little") & self._mask
        return self.file.in_memory((bucket + 1) * BUCKET, BUCKET)

    def entries(self) -> Iterator[IndexEntry]:
        for offset in range(BUCKET, self.size, _CHUNK):
            data = os.pread(self.file.fd, _CHUNK, offset)
            yield from (
                index_entry for index_entry in INDEX_ENTRY.iter_unpack(data) if index_entry[2]
            )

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
            int.from_bytes(index_entry[0], "little") & self._mask for index_entry in index_entries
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
                at = data.find(index_entry[0], start, start + BUCKET)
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
        if INDEX_ENTRY.unpack_from(data, at)[2] not in segments:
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
