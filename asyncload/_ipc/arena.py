"""One sparse shared file that holds every payload, so that an offset is an address everywhere.

All processes map it once. Only the I/O process allocates. Pages cost nothing until touched, and a
fresh one must be faulted in by every process that uses it. So a freed buffer waits, with its pages,
for the next request of its size class, and gives them up when too many are waiting. Free buffers
are merged only if the address space runs out, as it can under `ulimit -v`.
"""

import ctypes
import functools
import heapq
import math
import mmap
import os
import resource
import struct
import tempfile
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# Maps are made through libc, since `mmap.mmap` would keep a descriptor for each.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FAILED = ctypes.c_void_p(-1).value

MAX_WORKERS = 1024
NO_TASK = -1
WHOLE_TASK = -1
_HEARTBEAT = struct.Struct("qqd")
_HEARTBEAT_STRIDE = 64  # a cache line each
_MAX_REFUSED = 2**24  # bytes; merging more often would cost more than it saves


class Owner:
    """Stands behind a view of raw memory, and lives exactly as long as anything made from it."""

    def __init__(self, address: int, size: int, keep: object = None) -> None:
        self.keep = keep
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }

    def view(self) -> memoryview:
        return np.asarray(self).data


def map_file(fd: int, size: int, *, offset: int = 0, private: bool) -> memoryview:
    """Map a file for reading and writing until the last view goes. Private is copy-on-write."""
    if not size:
        return memoryview(bytearray())
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), f"mmap: {os.strerror(ctypes.get_errno())}")
    owner = Owner(address, size)
    weakref.finalize(owner, _libc.munmap, address, size).atexit = False
    return owner.view()


def address_of(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


def advise(address: int, size: int, advice: str) -> bool:
    """`madvise`. False if the platform does not know this advice, or refuses it."""
    return hasattr(mmap, advice) and not _libc.madvise(address, size, getattr(mmap, advice))


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory, or it unmaps each decoded sample and faults it in again."""
    chosen = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if hasattr(_libc, "gnu_get_libc_version") and not chosen:
        for size in (1 << 26, 1 << 25):  # older versions refuse the first
            if _libc.mallopt(_M_MMAP_THRESHOLD, size):
                _libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)
                break


def unfilled(size: int) -> bytearray:
    """Uninitialized memory on huge pages. A large one fills in under half the time."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)
    data: bytearray = make(("PyByteArray_FromStringAndSize", ctypes.pythonapi))(None, size)
    if size >= 1 << 22:
        address = address_of(memoryview(data))
        advise(address - address % mmap.PAGESIZE, size, "MADV_HUGEPAGE")
    return data


def anonymous_file(name: str) -> int:
    """A descriptor for memory that has no path, so neither `/dev/shm` nor a crash matters."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    if hasattr(_libc, "memfd_create") and (fd := _libc.memfd_create(name.encode(), 1)) >= 0:
        return int(fd)  # some builds of Python lack the wrapper
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Heartbeat(NamedTuple):
    """What a worker last said that it was doing.

    It is kept at the start of the arena and so outlives the worker, which is how a crash gets
    the name of a sample.
    """

    task: int  # or NO_TASK
    place_in_task: int  # within the task, or WHOLE_TASK
    at: float


def create() -> int:
    """A descriptor for a new arena: as large as could be of use, or as the limits allow."""
    size = max(2**36, 4 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    for kind, share in ((resource.RLIMIT_AS, 8), (resource.RLIMIT_FSIZE, 1)):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            size = min(size, limit // share)
    fd = anonymous_file("asyncload")
    os.ftruncate(fd, size - size % mmap.PAGESIZE)
    return fd


class Arena:
    """One process's mapping of the shared file."""

    def __init__(self, fd: int) -> None:
        self.view = map_file(fd, os.fstat(fd).st_size, private=False)
        self.address = address_of(self.view)
        advise(self.address, len(self.view), "MADV_DONTDUMP")  # a core dump would fill it in

    def beat(self, slot: int, task: int, place_in_task: int) -> None:
        """Write a worker's `Heartbeat`."""
        at = slot * _HEARTBEAT_STRIDE
        _HEARTBEAT.pack_into(self.view, at, task, place_in_task, time.monotonic())

    def heartbeat(self, slot: int) -> Heartbeat:
        return Heartbeat(*_HEARTBEAT.unpack_from(self.view, slot * _HEARTBEAT_STRIDE))

    def discard(self, offset: int, size: int) -> bool:
        """Give the whole pages in this range back to the system. False if it refuses them."""
        start = offset + -offset % mmap.PAGESIZE
        stop = (offset + size) // mmap.PAGESIZE * mmap.PAGESIZE
        return start >= stop or advise(self.address + start, stop - start, "MADV_REMOVE")


class Buffer:
    """Memory in the arena, with a count of references that starts at one."""

    __slots__ = ("allocator", "capacity", "offset", "references", "size", "whole")

    def __init__(self, allocator: "Allocator", offset: int, capacity: int, size: int) -> None:
        self.allocator = allocator
        self.offset = offset
        self.capacity = capacity
        self.size = size
        self.references = 1
        self.whole: Buffer | None = None  # the buffer that this is a slice of

    @property
    def view(self) -> memoryview:
        return self.allocator.arena.view[self.offset : self.offset + self.size]

    def slice(self, start: int, size: int) -> "Buffer":
        """Part of this buffer, which keeps the whole alive until it is released."""
        self.retain()
        part = Buffer(self.allocator, self.offset + start, 0, size)
        part.whole = self
        return part

    def retain(self) -> None:
        with self.allocator.lock:
            self.references += 1

    def release(self) -> None:
        self.allocator.release((self,))


@functools.lru_cache(4096)
def capacity_for(size: int) -> int:
    """Four classes to a doubling. From a page up, all are whole pages."""
    if size <= mmap.PAGESIZE:
        return 1 << max(6, (size - 1).bit_length())
    step = max(mmap.PAGESIZE, 1 << ((size - 1).bit_length() - 3))
    return size + -size % step


class Allocator:
    """Hands out the arena in buffers. Any thread may use it."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.lock = threading.RLock()
        self.used = 0
        self.idle = 0  # free, but still backed by pages
        # By capacity, the offsets of free buffers, each with the count of releases at the time.
        self._warm: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._release_count = self._swept = 0
        self._refused = 0  # bytes in cold buffers that kept their pages, as they do under gVisor
        self._cold: defaultdict[int, list[int]] = defaultdict(list)  # free, with no pages
        self._unused = [range(MAX_WORKERS * _HEARTBEAT_STRIDE, len(arena.view))]  # in no class

    def allocate(self, size: int) -> Buffer:
        capacity = capacity_for(size)
        with self.lock:
            if warm := self._warm[capacity]:
                offset = warm.pop()[1]
                self.idle -= capacity
            elif cold := self._cold[capacity]:
                offset = cold.pop()
            else:
                if self._refused > _MAX_REFUSED:  # reuse those pages before touching new ones
                    self._merge()
                offset = self._cut(capacity) or self._cut_after_merging(capacity)
            self.used += capacity
        return Buffer(self, offset, capacity, size)

    def release(self, buffers: Iterable[Buffer]) -> None:
        with self.lock:
            release = self._release_count = self._release_count + 1
            for buffer in buffers:
                buffer.references -= 1
                if buffer.references:
                    continue
                if buffer.whole:
                    buffer.whole.release()
                else:
                    self.used -= buffer.capacity
                    self.idle += buffer.capacity
                    self._warm[buffer.capacity].append((release, buffer.offset))

    def sweep(self) -> None:
        """Drop the pages of the buffers that have been free since the last sweep."""
        with self.lock:
            swept, self._swept = self._swept, self._release_count
            self.trim(0, swept)

    def trim(self, keep: int, freed_by: float = math.inf) -> None:
        """Drop the pages of free buffers beyond `keep` bytes, longest unused first.

        Every process must fault a dropped page in again, so a size in steady use is the last to go.
        """
        with self.lock:
            oldest = [(f[0][0], c) for c, f in self._warm.items() if f and c >= mmap.PAGESIZE]
            heapq.heapify(oldest)
            while oldest and self.idle > keep and oldest[0][0] <= freed_by:
                capacity = heapq.heappop(oldest)[1]
                free = self._warm[capacity]
                offset = free.popleft()[1]
                if not self.arena.discard(offset, capacity):
                    self._refused += capacity
                self._cold[capacity].append(offset)
                self.idle -= capacity
                if free:
                    heapq.heappush(oldest, (free[0][0], capacity))

    def _cut(self, capacity: int) -> int | None:
        """Take a buffer from the first unused range that can hold it."""
        for number, space in enumerate(self._unused):
            offset = space.start + -space.start % min(capacity, mmap.PAGESIZE)
            if offset + capacity <= space.stop:
                self._unused[number] = range(offset + capacity, space.stop)
                return offset
        return None

    def _cut_after_merging(self, capacity: int) -> int:
        """Sizes that are no longer asked for may be holding the address space."""
        self.trim(0)
        self._merge()
        if offset := self._cut(capacity):
            return offset
        raise MemoryError(
            f"no room in shared memory for {capacity} more bytes; read large files by range, or "
            "lift `ulimit -v` and `ulimit -f`"
        )

    def _merge(self) -> None:
        """Take the cold buffers out of their classes, joining neighbours."""
        spaces = [range(at, at + size) for size, free in self._cold.items() for at in free]
        merged: list[range] = []
        for space in sorted([*spaces, *filter(None, self._unused)], key=lambda space: space.start):
            if merged and merged[-1].stop == space.start:
                space = range(merged.pop().start, space.stop)
            merged.append(space)
        self._cold.clear()
        self._unused, self._refused = merged, 0
