"""Memory maps that hold no descriptor, which `mmap.mmap` would keep."""

import ctypes
import mmap
import os
import tempfile
import weakref

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FAILED = ctypes.c_void_p(-1).value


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
    """Or else glibc maps and unmaps each decoded sample, and every page of it faults again."""
    chosen = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if hasattr(_libc, "gnu_get_libc_version") and not chosen:
        for size in (1 << 26, 1 << 25):  # older versions refuse the first
            if _libc.mallopt(_M_MMAP_THRESHOLD, size):
                _libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)
                break


def unfilled(size: int) -> bytearray:
    """A buffer of arbitrary bytes on huge pages. A large one fills in under half the time."""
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
