"""Filling a `Read` from the cache: on the loop when the bytes are in memory, else on a thread."""

import asyncio

from asyncload._cache.layout import matches
from asyncload._cache.store import SMALL, Cache
from asyncload._storage.base import Read, ReadBuffer
from asyncload._storage.threads import Call, Stalled, Threads

Found = tuple[ReadBuffer, str]  # with the version

_MAX_THREADS = 32


class Loader:
    """A joined read hits only if all its pieces do, at one version. Its gaps are left unfilled."""

    def __init__(self, cache: Cache, threads: Threads) -> None:
        self._cache = cache
        self._threads = threads
        self._turns = asyncio.Semaphore(_MAX_THREADS)
        self._stalled = False

    def load_now(self, read: Read, keys: list[bytes], version: str | None) -> Found | None:
        cache = self._cache
        block = None
        for number, key in enumerate(keys):
            index_entry = cache.find_now(key, version)
            if isinstance(index_entry, bool):
                break
            if block is None:
                size = _size(read) if read.pieces else index_entry[5]
                if size > SMALL:
                    break
                block = read.allocate(size)
            found = cache.read_now(_destination(read, block, number), key, index_entry)
            if found is None or not (version == found or matches(version, found)):
                break
            version = found
        else:
            assert block is not None and version is not None
            return block, version
        if block is not None:
            block.release()
        return None

    async def load(self, read: Read, keys: list[bytes], version: str | None) -> Found | None:
        found = self.load_now(read, keys, version)
        if found or any(self._cache.absent_now(key, version) for key in keys):
            return found
        async with self._turns:
            if self._stalled:
                return None
            # Reads that queued behind the one that opened their segment need no thread.
            found = self.load_now(read, keys, version)
            try:
                return found or await self._threads.run(_Load(self._cache, read, keys, version))
            except Stalled:
                self._stalled = True
                self._cache.directory(keys[0]).warn("stopped answering, so files come from storage")
                return None


class _Load(Call[Found | None]):
    __slots__ = ("cache", "keys", "read", "version")

    def __init__(self, cache: Cache, read: Read, keys: list[bytes], version: str | None) -> None:
        super().__init__()
        self.cache, self.read, self.keys, self.version = cache, read, keys, version

    def run(self) -> Found | None:
        cache, read, version = self.cache, self.read, self.version
        if not read.pieces:
            return cache.load(self.keys[0], version, read.allocate)
        block = read.allocate(_size(read))
        for number, key in enumerate(self.keys):
            located = cache.locate(key, version)
            found = (
                cache.read_into(_destination(read, block, number), key, *located)
                if located
                else None
            )
            if found is None or not matches(version, found):
                block.release()
                return None
            version = found
            self.progress += 1
        assert version is not None
        return block, version

    def discard(self, result: Found | None) -> None:
        if result:
            result[0].release()


def _size(read: Read) -> int:
    return read.length or max(start + size for start, size in read.pieces or ()) - read.start


def _destination(read: Read, block: ReadBuffer, number: int) -> memoryview:
    if not read.pieces:
        return block.view
    start, size = read.pieces[number]
    return block.view[start - read.start : start - read.start + size]
