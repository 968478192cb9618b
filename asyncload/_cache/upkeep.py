"""Counting, checking, emptying and filling cache folders. All are safe while jobs use them."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from xxhash import xxh3_64

from asyncload._cache import layout
from asyncload._cache.directory import CacheDir
from asyncload._cache.handles import Handle
from asyncload._cache.layout import CacheIndex, IndexEntry, file_key
from asyncload._cache.reader import CachedStorage
from asyncload._cache.store import Cache
from asyncload._cache.write_queue import MAX_ENTRIES
from asyncload._cache.writer import CacheWriter
from asyncload._storage.base import Read, StorageError
from asyncload._storage.router import Storage

_CHUNK = 8 << 20
_MAX_BYTES = 512 << 20  # being fetched at once, to fill a cache
_UNKNOWN_SIZE = 2 << 20


@dataclass
class CacheUsage:
    """What one cache folder holds."""

    entries: int = 0
    bytes: int = 0
    bytes_in_use: int = 0


def summarise(directory: CacheDir) -> CacheUsage:
    segments = directory.segments()
    live = {segment.number for segment in segments}
    index = directory.open_index()
    return CacheUsage(
        entries=sum(index_entry.segment in live for index_entry in index.entries()) if index else 0,
        bytes=directory.usage(segments),
        bytes_in_use=sum(segment.size for segment in segments if directory.in_use(segment.number)),
    )


def verify(writer: CacheWriter, progress: Callable[[int], object]) -> tuple[int, int]:
    """Count sound and damaged entries, and drop the damaged. A lost index is rebuilt first."""
    directory = writer.directory
    if not directory.open_index() and not directory.refusal:
        with writer.locked():
            pass
        writer.reindex()
    live = directory.numbers()
    listed = directory.index.entries() if directory.index else ()
    index_entries = [index_entry for index_entry in listed if index_entry.segment in live]
    index_entries.sort(key=lambda index_entry: (index_entry.segment, index_entry.offset))
    sound = damaged = 0
    file = None
    for index_entry in index_entries:
        path = directory.segment_path(index_entry.segment)
        try:
            file = file if file and file.path == path else Handle(path, os.O_RDONLY)
        except FileNotFoundError:
            continue  # evicted meanwhile
        if _whole(file, index_entry):
            sound += 1
            progress(index_entry.head_size + index_entry.size)
        else:
            damaged += 1
            writer.forget(index_entry)
    return sound, damaged


def clear(writer: CacheWriter, progress: Callable[[int], object]) -> None:
    """Remove every entry. The empty lock files stay, since running jobs hold them."""
    directory = writer.directory
    with writer.locked() as locks:
        CacheIndex.create(os.path.join(directory.path, "index"), directory.mode)
        for segment in directory.segments():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(directory.segment_path(segment.number))
            progress(segment.size)
        os.ftruncate(locks.fd, 0)  # the running total, which the next writer counts afresh


def _whole(file: Handle, index_entry: IndexEntry) -> bool:
    short, tag, _, offset, head, size = index_entry
    end = offset + head + size
    if not layout.ALIGNMENT <= head <= layout.LONGEST_HEAD or end > os.fstat(file.fd).st_size:
        return False
    hasher = xxh3_64()
    try:
        data = os.pread(file.fd, head, offset)
        for at in range(offset + head, end, _CHUNK):
            hasher.update(os.pread(file.fd, min(_CHUNK, end - at), at))
    except OSError:
        return False
    _, key, _, _ = layout.HEADER.unpack_from(data)
    version = layout.version_in(data, key, None)
    if version is None or (key[:8], layout.tag(version)) != (short, tag):
        return False
    return layout.checksum_holds(data, hasher.intdigest())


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
            elif read.buffer:
                outcome.fetched += 1
                outcome.fetched_bytes += len(read.buffer.view)
                self._fetched.append(key)
                self._count_not_kept(MAX_ENTRIES)
            if read.buffer:
                read.buffer.release()
                read.buffer = None
        self._progress()


async def _reap(running: dict[asyncio.Task[None], int]) -> None:
    done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        del running[task]
        task.result()
