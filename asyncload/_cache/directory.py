"""One cache folder, open for reading, and the rules for which of its segments are evicted.

Nothing here waits for another process.
"""

import contextlib
import errno
import os
import resource
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from asyncload._cache import layout
from asyncload._cache.handles import Handle
from asyncload._cache.layout import CacheIndex, IndexEntry, StaleIndex
from asyncload._errors import printable

WRITER = 0  # the byte of the lock file that writers take; byte N marks segment N as in use
DAMAGED = "was damaged or deleted; what was lost will be read from storage again"


class Segment(NamedTuple):
    """A segment file, as eviction sees it. They sort from the longest unused."""

    used_at: float
    number: int
    size: int


def segment_size(limit: int) -> int:
    """The size at which a writer starts a new segment.

    It is small enough to evict a little at a time, and large enough that few descriptors cover a
    disk.
    """
    return min(max(limit // 64, 64 << 10), 1 << 30)


def victims(
    segments: Iterable[Segment], needed: int, in_use: Callable[[int], bool]
) -> list[Segment]:
    """The longest unused segments that free `needed` bytes, or all unused ones if none do.

    Data in use never goes. A shuffled epoch reads everything once, so replacing one file with
    another gains nothing, and LRU would drop each file shortly before its turn.
    """
    chosen = []
    for segment in sorted(segments):
        if needed <= 0:
            break
        if not in_use(segment.number):
            chosen.append(segment)
            needed -= segment.size
    return chosen


class EvictionGrace:
    """Puts off eviction while a job is still finding its own data among what earlier ones left.

    Until then that data looks unused. The search is taken to be over when many misses in a row
    have turned up no more, or when a miss comes round again, as it does in the next epoch.
    """

    MISSES = 64

    def __init__(self) -> None:
        self._found = 0
        self._missed: set[bytes] | None = None

    def holds(self, found: int, keys: Sequence[bytes]) -> bool:
        """Whether to turn these entries away, now that `found` older segments have had hits."""
        if found != self._found:
            self._found, self._missed = found, set()
        if self._missed is None or len(self._missed) >= self.MISSES or self._missed & set(keys):
            self._missed = None
            return False
        self._missed.update(keys)
        return True


def claim_timeout(size: int | None) -> float:
    """Seconds to wait for another process's fetch, which may be stopped, before making our own."""
    return min(5 + (size or 0) / 5e6, 60)


class CacheDir:
    """One cache folder's lock file, index and open segments.

    Methods raise `OSError` for a fault, and may be called from any thread.
    """

    def __init__(self, folder: str, warn: Callable[[str], None]) -> None:
        self.folder = folder
        self.path = layout.home(folder)
        self.mode = 0o600
        self.private = False  # whether no other user can write here
        self.refusal: OSError | None = None  # why it is read-only
        self.locks: Handle | None = None
        self.index: CacheIndex | None = None
        self.opened: dict[int, Handle] = {}
        self.used: set[int] = set()
        self._gone: set[int] = set()
        self._closed = False
        self._warn = warn
        self._warned: set[str] = set()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_open = min(max(descriptors // 16, 8), 4096)

    def open(self) -> Handle:
        """Start afresh, making the folder if need be. Returns the lock file."""
        if self._closed:
            raise OSError(errno.EBADF, "it is closed")
        self.locks, self.index, self.opened, self.used = None, None, {}, set()
        os.makedirs(self.folder, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        if os.lstat(self.path).st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, f"another user owns {os.path.basename(self.path)}")
        status = os.stat(self.path)
        self.private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
        self.mode = 0o660 if status.st_mode & 0o020 else 0o600
        path = os.path.join(self.path, "lock")
        try:
            locks, self.refusal = Handle(path, os.O_RDWR | os.O_CREAT, self.mode), None
        except OSError as error:
            if not os.path.exists(path):
                raise
            locks, self.refusal = Handle(path, os.O_RDONLY), error
        self.locks = locks
        self.open_index()
        return locks

    def open_index(self) -> CacheIndex | None:
        index = None
        for _ in range(2):  # it may be replaced, and so cut, just as it is opened
            if index is None and self.locks:
                with contextlib.suppress(FileNotFoundError, StaleIndex):
                    flags = os.O_RDONLY if self.refusal else os.O_RDWR
                    index = CacheIndex(os.path.join(self.path, "index"), flags)
        self.index = index
        return index

    def close(self) -> None:
        self._closed = True
        self.locks, self.index, self.opened = None, None, {}

    def warn(self, problem: str, error: OSError | None = None) -> None:
        """Report a problem with this folder, once."""
        if problem not in self._warned and not self._closed:
            self._warned.add(problem)
            reason = f" ({error.strerror or 'I/O error'})" if error else ""
            self._warn(printable(f"the cache in {self.folder} {problem}{reason}"))

    def find(self, key: bytes) -> IndexEntry | None:
        for index in (self.index, None):
            index = index or self.open_index()
            if index is None:
                break
            with contextlib.suppress(StaleIndex):
                return index.find(key)
        return None

    def segment_path(self, number: int) -> str:
        return os.path.join(self.path, f"{number:08x}.seg")

    def segment(self, number: int) -> Handle | None:
        """Open a segment, and keep it from eviction until `close`. `None` if it has gone."""
        handle, locks = self.opened.get(number), self.locks
        if handle or not locks or not number or number in self._gone:
            return handle
        try:
            handle = Handle(self.segment_path(number), os.O_RDONLY)
        except FileNotFoundError:
            self._gone.add(number)  # numbers are random, so it will not come back
            return None
        if number not in self.used:
            # On some systems asking needs write access, and would drop a lock of our own.
            first = self.refusal is None and not locks.held_by_others(number)
            locks.share(number)
            if not handle.in_place():  # evicted before the lock was ours
                return None
            self.used.add(number)
            if first:  # a new time would make its other users checksum their entries again
                with contextlib.suppress(OSError):
                    os.utime(handle.fd)
        if len(self.opened) >= self._max_open:
            with contextlib.suppress(KeyError):
                self.opened.popitem()  # the newest: as with entries, LRU would never hit
        self.opened[number] = handle
        return handle

    def locate(self, key: bytes, version: str | None) -> tuple[Handle, IndexEntry] | None:
        """Where the entry should be. The sizes are safe to allocate."""
        index_entry = self.find(key)
        if index_entry is None:
            return None
        unsure = version is not None and index_entry.tag != layout.tag(version)
        if unsure and not layout.may_have_other_tag(version or ""):
            return None
        offset, head, size = index_entry.offset, index_entry.head_size, index_entry.size
        handle = self.segment(index_entry.segment)
        if handle is None:
            return None
        sane = layout.ALIGNMENT <= head <= layout.LONGEST_HEAD
        if not sane or offset + head + size > os.fstat(handle.fd).st_size:
            self.warn(DAMAGED)
            return None
        if unsure:
            data = os.pread(handle.fd, head, offset)
            found = layout.version_in(data, key, None) if len(data) == head else None
            if found is None or not layout.matches(version, found):
                return None
        return handle, index_entry

    def segments(self) -> list[Segment]:
        found = []
        for number in self.numbers():
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self.segment_path(number))
                found.append(Segment(status.st_mtime, number, status.st_size))
        return found

    def usage(self, segments: Iterable[Segment]) -> int:
        """The bytes in these segments and in the index."""
        index = self.index
        return sum(segment.size for segment in segments) + (index.size if index else 0)

    def numbers(self) -> set[int]:
        names = os.listdir(self.path)
        return {int(name[:8], 16) for name in names if layout.SEGMENT_NAME.fullmatch(name)}

    def in_use(self, number: int) -> bool:
        locks = self.locks
        return number in self.used or not locks or locks.held_by_others(number)
