"""Adding entries to one cache folder, within its size limit.

A batch reserves space under the folder's lock, is written to this writer's own segment with no
lock, and only then enters the index. A writer killed at any point leaves at most unindexed bytes,
which count against the limit and go when their segment does.
"""

import contextlib
import functools
import itertools
import math
import os
import shutil
import threading
import time
from collections.abc import Iterator, Sequence

from asyncload._arguments import format_size
from asyncload._cache import layout
from asyncload._cache.directory import (
    DAMAGED,
    WRITER,
    CacheDir,
    EvictionGrace,
    Segment,
    segment_size,
    victims,
)
from asyncload._cache.handles import Buffer, Handle
from asyncload._cache.layout import BATCH, CacheEntry, CacheIndex, IndexEntry

LOCK_SECONDS = 10.0
RETRY_SECONDS = 2.0
_PADDING = bytes(layout.ALIGNMENT)


class Busy(OSError):
    """Another process has held the folder's lock for too long."""


class CacheWriter:
    """Appends records to one cache folder, and evicts to make room. Any thread may call it."""

    def __init__(self, directory: CacheDir, limit: int | None, sharing: int = 1) -> None:
        """With no limit, take half of the disk's free space, split between `sharing` folders."""
        self.directory = directory
        self.limit = limit
        self._sharing = sharing
        self._mutex = threading.RLock()
        self._tail: tuple[Handle, int] | None = None
        self._end = 0
        self._stuck = False
        self._lost_index = False
        self._inherited: set[int] | None = None  # the segments that were there at the first write
        self._grace = EvictionGrace()
        self._refused = (0.0, 0)  # until when entries of what size are not worth offering

    def close(self) -> None:
        self._tail = None
        self._refused = (math.inf, 0)

    def accepts(self, size: int) -> bool:
        """Whether `add` is likely to keep an entry of this size. It makes no system call."""
        if self.limit is not None and size > self.limit:
            self.directory.warn(
                f"is limited to {format_size(self.limit)}, less than some files, which are not"
                " cached; raise cache_size to keep them"
            )
            return False
        until, smallest = self._refused
        return size < smallest or time.monotonic() >= until

    def add(self, entries: Sequence[CacheEntry]) -> None:
        """Store as many of these entries as fit. A fault gives a warning, and never raises."""
        with self._mutex:
            try:
                waiting = list(entries)
                if not self.accepts(max((entry.size for entry in entries), default=0)):
                    waiting = [entry for entry in entries if self.accepts(entry.size)]
                while waiting and (count := self._append(waiting[:BATCH])):
                    del waiting[:count]
                if self._lost_index:
                    self.reindex()
            except OSError as error:
                self._refused = (time.monotonic() + RETRY_SECONDS, 0)
                if isinstance(error, Busy):
                    self.directory.warn(
                        "is locked by a stopped or stuck process, so nothing is added"
                    )
                elif isinstance(error, FileNotFoundError):
                    self.directory.warn(DAMAGED)
                else:
                    self.directory.warn("cannot be written, so new files are not cached", error)

    def forget(self, index_entry: IndexEntry) -> None:
        """Take a damaged entry out of the index, if that needs no waiting."""
        if self._mutex.acquire(blocking=False):
            try:
                with contextlib.suppress(OSError), self.locked(0):
                    if self.directory.find(index_entry.short_key) == index_entry:
                        self.publish([IndexEntry(index_entry.short_key, 0, 0, 0, 0, 0)])
            finally:
                self._mutex.release()

    def reindex(self) -> None:
        """Fill the index from the segments' own headers, later records over earlier ones."""
        self._lost_index = False
        for segment in sorted(self.directory.segments()):
            with contextlib.suppress(FileNotFoundError):
                file = Handle(self.directory.segment_path(segment.number), os.O_RDONLY)
                index_entries = layout.index_entries_in(file.fd, segment.number)
                while batch := list(itertools.islice(index_entries, BATCH)):
                    with self.locked():
                        self.publish([e for e in batch if not self._known(e, segment)])

    def _known(self, index_entry: IndexEntry, segment: Segment) -> bool:
        """Whether this process has since stored the entry anew."""
        found = self.directory.find(index_entry.short_key)
        return bool(found and self._tail and found.segment == self._tail[1] != segment.number)

    @contextlib.contextmanager
    def locked(self, seconds: float | None = None) -> Iterator[Handle]:
        """Hold the folder's lock, with the folder and its index in working order."""
        directory = self.directory
        locks = directory.locks
        if locks is None or not locks.in_place():
            if locks:
                directory.warn(DAMAGED)
            self._tail = None
            locks = directory.open()
        if directory.refusal:
            raise OSError(*directory.refusal.args)
        wait = (0.02 if self._stuck else LOCK_SECONDS) if seconds is None else seconds
        pause = 0.0002
        while not locks.lock(WRITER):
            if wait <= 0:
                self._stuck |= seconds is None
                raise Busy(0, "another process holds its lock")
            time.sleep(pause := min(pause * 1.5, 0.01))
            wait -= pause  # not the clock, which also runs while this process is stopped
        self._stuck = False
        try:
            if not (directory.index and directory.index.current()):
                self._renew_index()
            yield locks
        finally:
            locks.unlock(WRITER)

    def _renew_index(self) -> None:
        directory = self.directory
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(directory.path, "index.new"))  # left by a writer that was killed
        if not directory.open_index():
            if directory.numbers():
                directory.warn(DAMAGED)
                self._lost_index = True
            CacheIndex.create(os.path.join(directory.path, "index"), directory.mode)
            directory.open_index()

    def _append(self, entries: Sequence[CacheEntry]) -> int:
        """Write the first few entries to one segment, and say how many were dealt with."""
        versions = [layout.stored_version(entry.version) for entry in entries]
        sizes = layout.record_sizes(entries, versions)
        with self.locked() as locks:
            if self.limit is None:
                free = shutil.disk_usage(self.directory.path).free
                used = self.directory.usage(self.directory.segments())
                self.limit = (free // self._sharing + used) // 2
            if self._inherited is None:
                self._inherited = self.directory.numbers()
            if self._too_soon_to_evict(locks, entries, sizes):
                return len(entries)
            count = self._reserve(locks, sizes)
        if not count or not self._tail:
            return 0 if count or sizes[0] <= segment_size(self.limit or 0) else 1
        (file, number), start = self._tail, self._end
        parts: list[Buffer] = []
        index_entries = []
        offset = start
        for entry, version, size in zip(entries[:count], versions, sizes, strict=False):
            head, tag = layout.head_and_tag(entry, version)
            parts += (head, *entry.parts, _PADDING[: -entry.size % layout.ALIGNMENT])
            index_entries.append(
                IndexEntry(entry.key[:8], tag, number, offset, len(head), entry.size)
            )
            offset += size
        try:
            file.write(parts, start)
        except OSError:
            os.ftruncate(file.fd, start)
            raise
        self._end = offset
        with self.locked():
            self.publish(index_entries)
        return count

    def _too_soon_to_evict(
        self, locks: Handle, entries: Sequence[CacheEntry], sizes: list[int]
    ) -> bool:
        usage, inherited = _read_usage(locks) or 0, self._inherited or set()
        if self.limit is None or not usage <= self.limit < usage + sum(sizes):
            return False
        found = len(inherited & self.directory.used)
        return found < len(inherited) and self._grace.holds(found, [e.key for e in entries])

    def _reserve(self, locks: Handle, sizes: list[int]) -> int:
        """Make room in the tail segment for the first few records, and say how many."""
        directory = self.directory
        assert self.limit is not None
        capacity = segment_size(self.limit)
        tail = self._tail
        if tail and not (tail[0].in_place() and os.fstat(tail[0].fd).st_size == self._end):
            tail = None
        if tail and self._end and self._end + sizes[0] > capacity:
            tail = None
        end = self._end if tail else 0
        totals = list(itertools.accumulate(sizes))
        totals = [total for total in totals if end + total <= capacity] or totals[:1]

        usage = _read_usage(locks) if tail else None
        if usage is None or usage + totals[-1] > self.limit:
            usage = self._make_room(totals[-1], totals[0])
        totals = [total for total in totals if usage + total <= self.limit]
        _write_usage(locks, usage + (totals[-1] if totals else 0))
        if not totals:
            small = sizes[0] <= capacity
            self._refused = (time.monotonic() + RETRY_SECONDS, 0 if small else capacity)
            directory.warn(
                f"is full at {format_size(self.limit)}; it keeps what it has of the data in use,"
                " and the rest is read from storage each time"
            )
            return 0
        self._tail, self._end = tail or self._new_segment(locks), end
        os.ftruncate(self._tail[0].fd, end + totals[-1])  # now a listing counts these bytes too
        return len(totals)

    def _new_segment(self, locks: Handle) -> tuple[Handle, int]:
        directory = self.directory
        while True:
            number = int.from_bytes(os.urandom(4), "little") or 1
            with contextlib.suppress(FileExistsError):
                flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
                file = Handle(directory.segment_path(number), flags, directory.mode)
                locks.share(number)
                directory.used.add(number)
                directory.segment(number)
                return file, number

    def _make_room(self, wanted: int, needed: int) -> int:
        """Evict for `wanted` more bytes, unless not even `needed` would fit. Returns the usage."""
        directory, limit = self.directory, self.limit or 0
        segments = directory.segments()
        for number in directory.opened.copy().keys() - {segment.number for segment in segments}:
            directory.opened.pop(number, None)  # a deleted file takes up room while it is open
        usage = directory.usage(segments)
        evicted = victims(segments, usage + wanted - limit, directory.in_use)
        if usage - sum(victim.size for victim in evicted) + needed > limit:
            evicted = victims(evicted, usage - limit, directory.in_use)
        for victim in evicted:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(directory.segment_path(victim.number))
            usage -= victim.size
        return usage

    def publish(self, index_entries: Sequence[IndexEntry]) -> None:
        """Put at most `BATCH` entries in the index. The caller holds the lock."""
        directory = self.directory
        live = functools.cache(directory.numbers)
        while (
            index_entries
            and (index := directory.index)
            and (index_entries := index.insert(index_entries, live))
        ):
            if self.limit is not None:
                usage = self._make_room(index.size, index.size) + index.size
                if usage > self.limit or not directory.locks:
                    return
                _write_usage(directory.locks, usage)
            live.cache_clear()
            index.double(live(), directory.mode)
            directory.open_index()


def _read_usage(locks: Handle) -> int | None:
    """The running total saves a listing for each batch. It is stored twice to show damage."""
    data = os.pread(locks.fd, 16, 0)
    whole = len(data) == 16 and data[:8] == data[8:]
    return int.from_bytes(data[:8], "little") or None if whole else None


def _write_usage(locks: Handle, usage: int) -> None:
    os.pwrite(locks.fd, usage.to_bytes(8, "little") * 2, 0)
