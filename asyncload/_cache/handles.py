"""Descriptors that threads can share, and locks that the kernel drops when their owner dies."""

import ctypes
import fcntl
import mmap
import os
import struct
from collections.abc import Callable, Sequence

from asyncload._ipc.arena import address_of, map_file

Buffer = bytes | bytearray | memoryview
MAX_BUFFERS = 1024  # IOV_MAX
_mincore = ctypes.PyDLL(None).mincore  # it never waits, so it may keep the GIL
_mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
_FLOCK = struct.Struct("hhqqi4x")
_OPEN_FILE_LOCKS = os.uname().sysname == "Linux"
_GET_SEALS = 1034  # Linux's F_GET_SEALS, a name that some builds of Python lack
_LOCKF = {
    fcntl.F_RDLCK: fcntl.LOCK_SH | fcntl.LOCK_NB,
    fcntl.F_WRLCK: fcntl.LOCK_EX | fcntl.LOCK_NB,
    fcntl.F_UNLCK: fcntl.LOCK_UN,
}


class Handle:
    """A file that closes with its last reference, so never under a thread that is using it."""

    fd = -1
    _mapped = memoryview(b"")  # for `in_memory` alone; its pages are never touched
    _address = 0

    def __init__(self, path: str, flags: int, mode: int = 0o600) -> None:
        self.path = path
        self.fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
        self._status = os.fstat(self.fd)
        if flags & os.O_CREAT and mode != 0o600 and self._status.st_uid == os.geteuid():
            os.fchmod(self.fd, mode)  # a shared folder's permissions win over the umask

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)

    def in_place(self) -> bool:
        """Whether its path still leads to this file."""
        try:
            return os.path.samestat(self._status, os.stat(self.path))
        except OSError:
            return False

    def on_tmpfs(self) -> bool:
        """Whether the file lives in memory. Only such files know of seals."""
        try:
            fcntl.fcntl(self.fd, _GET_SEALS)
        except OSError:
            return False
        return True

    def in_memory(self, offset: int, size: int) -> bool:
        """Whether these bytes can be read without waiting for the disk. For one thread."""
        start, end = offset - offset % mmap.PAGESIZE, offset + size
        if end > len(self._mapped):
            length = os.fstat(self.fd).st_size
            if end > length:
                return False
            self._mapped = map_file(self.fd, 2 * length, private=True)  # with room to grow
            self._address = address_of(self._mapped)
        pages = ctypes.create_string_buffer(-((start - end) // mmap.PAGESIZE))
        return not _mincore(self._address + start, end - start, pages) and 0 not in pages.raw

    def write(self, parts: Sequence[Buffer], offset: int) -> None:
        for first in range(0, len(parts), MAX_BUFFERS):
            group = parts[first : first + MAX_BUFFERS]
            size = sum(map(len, group))
            reached = offset + os.pwritev(self.fd, group, offset)
            if reached == offset + size:
                offset = reached
                continue
            for part in group:  # over 2 GB, or the disk is full and the next call will say so
                while reached < offset + len(part):
                    reached += os.pwrite(self.fd, memoryview(part)[reached - offset :], reached)
                offset += len(part)

    def read_into(self, view: memoryview, offset: int) -> bool:
        """Fill the view. False if the file ends first."""
        while view:
            count = os.preadv(self.fd, [view], offset)
            if not count:
                return False
            view, offset = view[count:], offset + count
        return True

    def lock(self, byte: int, kind: int = fcntl.F_WRLCK) -> bool:
        """Lock one byte without waiting. False if somebody else is in the way."""
        try:
            if _OPEN_FILE_LOCKS:
                fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, 0, byte, 1, 0))
            else:  # these belong to the process, so two loaders in one do not see each other
                fcntl.lockf(self.fd, _LOCKF[kind], 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def share(self, byte: int) -> bool:
        return self.lock(byte, fcntl.F_RDLCK)

    def unlock(self, byte: int) -> None:
        self.lock(byte, fcntl.F_UNLCK)

    def held_by_others(self, byte: int) -> bool:
        """Whether another open file has locked this byte. Only for bytes that are held shared."""
        if _OPEN_FILE_LOCKS:
            reply = fcntl.fcntl(
                self.fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0)
            )
            return bool(_FLOCK.unpack(reply)[0] != fcntl.F_UNLCK)
        if not self.lock(byte):
            return True
        self.unlock(byte)
        return False
