"""Filling a cache ahead of training."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from asyncload._cache.layout import file_key
from asyncload._cache.reader import CachedStorage
from asyncload._cache.store import Cache
from asyncload._cache.write_queue import MAX_ENTRIES
from asyncload._storage.base import Read, StorageError
from asyncload._storage.router import Storage

_MAX_BYTES = 512 << 20
_UNKNOWN_SIZE = 2 << 20


@dataclass
class Outcome:
    """How many files or ranges met each fate."""

    fetched: int = 0
    fetched_bytes: int = 0
    already_cached: int = 0
    local: int = 0
    not_kept: int = 0
    errors: list[str] = field(default_factory=list)


class Warmer:
    """Fetches files into a cache, and counts what became of each."""

    def __init__(
        self, cache: Cache, warn: Callable[[str], None], progress: Callable[[], object]
    ) -> None:
        self._cache, self._warn, self._progress = cache, warn, progress
        self._outcome = Outcome()
        self._fetched = deque[bytes]()  # the keys that may still be waiting to be written

    async def run(self, storage: Storage, reads: Iterable[Read], concurrency: int) -> Outcome:
        """Fetch `reads`. Missing files are reported, and an outage or a refusal ends the run."""
        cached = CachedStorage(storage, self._cache, validate=True, warn=self._warn)
        running: dict[asyncio.Task[None], int] = {}
        seconds = 1.0
        try:
            for read in reads:
                size = read.length or read.size or _UNKNOWN_SIZE
                while running and (
                    len(running) >= concurrency or sum(running.values()) + size > _MAX_BYTES
                ):
                    await _reap(running)
                await cached.write_queue.catch_up()
                running[asyncio.create_task(self._warm(cached, read))] = size
            while running:
                await _reap(running)
            seconds = 600
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
            await cached.close(seconds)
        self._count_not_kept(0)
        return self._outcome

    def _count_not_kept(self, newest: int) -> None:
        """Look up all that was fetched but the `newest` few, and count what is not there."""
        while len(self._fetched) > newest:
            self._outcome.not_kept += not self._cache.locate(self._fetched.popleft(), None)

    async def _warm(self, cached: CachedStorage, read: Read) -> None:
        outcome, cache = self._outcome, self._cache
        key = file_key(cached.identity(read.url), read.start, read.length)
        if not await cached.covers(read.url):
            outcome.local += 1
        elif not cache.accepts(key, read.length or read.size or 0) and not cache.locate(key, None):
            outcome.not_kept += 1
        else:
            try:
                await cached.read(read)
            except StorageError as error:
                if error.kind in ("denied", "unavailable"):
                    raise
                outcome.errors.append(str(error))
            if read.cached:
                outcome.already_cached += 1
            elif read.block:
                outcome.fetched += 1
                outcome.fetched_bytes += len(read.block.view)
                self._fetched.append(key)
                self._count_not_kept(MAX_ENTRIES)
            if read.block:
                read.block.release()
                read.block = None
        self._progress()


async def _reap(running: dict[asyncio.Task[None], int]) -> None:
    done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        del running[task]
        task.result()
