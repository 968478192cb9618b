"""Serving a range of a file from the cache's copy of all of it."""

import asyncio
import os

from xxhash import xxh3_64

from asyncload._cache import layout
from asyncload._cache.handles import Handle
from asyncload._cache.layout import IndexEntry
from asyncload._cache.store import Cache
from asyncload._storage.base import Read, ReadBuffer
from asyncload._storage.threads import Call, Stalled, Threads

_CHUNK = 4 << 20
_MAX_THREADS = 8
_MAX_REMEMBERED = 100_000


class WholeFiles:
    """One checksum covers a whole entry, so each is read through once a run, and then trusted."""

    def __init__(self, cache: Cache, threads: Threads) -> None:
        self._cache = cache
        self._threads = threads
        self._turns = asyncio.Semaphore(_MAX_THREADS)
        self._sound: set[bytes] = set()  # the heads of entries, which hold their checksums
        self._busy: dict[bytes, asyncio.Event] = {}  # by key
        self._stalled = False

    async def load(
        self, read: Read, key: bytes, version: str | None
    ) -> tuple[ReadBuffer, str] | None:
        """The read's bytes and their version, if the entry with this key has them."""
        read.waiting = True
        try:
            while key in self._busy:  # or each would check the same entry
                await self._busy[key].wait()
            self._busy[key] = asyncio.Event()
            try:
                async with self._turns:
                    call = _LoadRange(self._cache, read, key, version, self._sound)
                    return None if self._stalled else await self._threads.run(call)
            finally:
                self._busy.pop(key).set()
        except Stalled:
            self._stalled = True
            return None
        finally:
            read.waiting = False


class _LoadRange(Call[tuple[ReadBuffer, str] | None]):
    """The loading of one range, on a thread."""

    __slots__ = ("cache", "key", "read", "sound", "version")

    def __init__(
        self, cache: Cache, read: Read, key: bytes, version: str | None, sound: set[bytes]
    ) -> None:
        super().__init__()
        self.cache, self.read, self.key, self.version, self.sound = cache, read, key, version, sound

    def run(self) -> tuple[ReadBuffer, str] | None:
        located = self.cache.locate(self.key, self.version)
        try:
            return located and self._load(*located)
        except OSError as error:
            self.cache.unreadable(self.key, error)
            return None

    def _load(self, file: Handle, index_entry: IndexEntry) -> tuple[ReadBuffer, str] | None:
        read, (_, _, _, offset, head_size, size) = self.read, index_entry
        head = os.pread(file.fd, head_size, offset)
        version = layout.version_in(head, self.key, None) if len(head) == head_size else None
        if version is None or not layout.matches(self.version, version):
            return None
        if read.length is None or read.start + read.length > size:
            return None  # storage will say what is wrong
        payload = offset + head_size
        if head not in self.sound:
            if not layout.checksum_holds(head, self._digest(file, payload, size)):
                self.cache.damaged(self.key, index_entry)
                return None
            if len(self.sound) >= _MAX_REMEMBERED:
                self.sound.clear()
            self.sound.add(head)
        block, filled = read.allocate(read.length), False
        try:
            filled = file.read_into(block.view, payload + read.start)
        finally:
            if not filled:
                block.release()
        return (block, version) if filled else None

    def _digest(self, file: Handle, start: int, size: int) -> int:
        hasher = xxh3_64()
        for at in range(0, size, _CHUNK):
            hasher.update(os.pread(file.fd, min(_CHUNK, size - at), start + at))
            self.progress += 1
        return hasher.intdigest()

    def discard(self, result: tuple[ReadBuffer, str] | None) -> None:
        if result:
            result[0].release()
