"""What a hooked `open` returns."""

import errno
import io
import os
import tempfile
from collections.abc import Callable
from typing import Any

from asyncload._errors import redact
from asyncload._workers.block_file import BlockFile, HeldBlocks
from asyncload._workers.io_client import FileData
from asyncload._wrap import global_state
from asyncload._wrap.access import WHOLE_LIMIT, StorageAccess


def _anonymous_file(data: bytes) -> io.FileIO:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("asyncload-file")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    file = io.FileIO(descriptor, "r")
    view = memoryview(data)
    written = 0
    while written < len(view):
        written += os.pwrite(descriptor, view[written:], written)
    return file


def detach(descriptor: int) -> None:
    """After a fork, stop sharing this read-only descriptor's position with other processes."""
    try:
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        fresh = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    except OSError:  # a pipe, or no /proc: it stays shared, as it would under DataLoader
        return
    os.lseek(fresh, position, os.SEEK_SET)
    os.dup2(fresh, descriptor, inheritable=False)
    os.close(fresh)


class MemoryFile(io.BytesIO):
    """A whole file. It holds no descriptor until one is asked for: parked samples may be many."""

    name: Any
    mode = "rb"
    real: io.FileIO | None = None

    def fileno(self) -> int:
        real = _anonymous_file(self.getvalue())
        real.seek(self.tell())
        self.real = real
        self.__class__ = _DescriptorFile
        return real.fileno()

    def peek(self, size: int = 0, /) -> bytes:
        data = self.read(max(size, io.DEFAULT_BUFFER_SIZE))
        self.seek(-len(data), os.SEEK_CUR)
        return data

    def writable(self) -> bool:
        return False

    def write(self, *args: Any) -> int:
        raise io.UnsupportedOperation("write")

    def writelines(self, *args: Any) -> None:
        raise io.UnsupportedOperation("write")

    def truncate(self, *args: Any) -> int:
        raise io.UnsupportedOperation("truncate")

    def __repr__(self) -> str:
        return f"<asyncload file name={self.name!r}>"


class _DescriptorFile(MemoryFile):
    """A `MemoryFile` whose position now lives in its descriptor, where C code can move it too."""

    real: io.FileIO

    def fileno(self) -> int:
        return self.real.fileno()

    def tell(self) -> int:
        return self.real.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return self.real.seek(offset, whence)

    def close(self) -> None:
        self.real.close()
        super().close()

    def __del__(self) -> None:
        self.close()


def _in_step(name: str) -> Callable[..., Any]:
    method = getattr(io.BytesIO, name)

    def read(self: _DescriptorFile, *args: Any) -> Any:
        io.BytesIO.seek(self, self.real.tell())
        result = method(self, *args)
        self.real.seek(io.BytesIO.tell(self))
        return result

    return read


for _name in ("read", "read1", "readinto", "readline", "readlines", "__next__"):
    setattr(_DescriptorFile, _name, _in_step(_name))


class RangeFile(BlockFile):
    """A large file, read in blocks until it is asked for a descriptor, which `reopen()` gives."""

    real: io.FileIO | None = None
    on_close: Callable[["RangeFile"], None] | None = None

    def __init__(
        self,
        name: Any,
        blocks: HeldBlocks,
        fetch: Callable[[range], None],
        reopen: Callable[[], io.FileIO],
    ) -> None:
        super().__init__(name, blocks, fetch)
        self._reopen = reopen

    def fileno(self) -> int:
        self._check_open()
        if self.real is None:
            real = self._reopen()
            real.seek(self.tell())
            self.real = real
            self._blocks.clear()
        return self.real.fileno()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return self.real.seek(offset, whence) if self.real else super().seek(offset, whence)

    def read(self, size: int | None = -1, /) -> bytes:
        return self.real.read(size) if self.real else super().read(size)

    def readinto(self, buffer: Any, /) -> int:
        return self.real.readinto(buffer) if self.real else super().readinto(buffer)

    def close(self) -> None:
        if self.real is not None:
            self.real.close()
        self._blocks.clear()
        super().close()
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close(self)


def open_large(
    name: Any,
    url: str,
    described: FileData,
    current_access: Callable[[], StorageAccess | None],
    reopen: Callable[[], io.FileIO],
) -> RangeFile:
    """Open a large file, whose reads park the sample that opens it where that is safe."""
    first_access, blocks = current_access(), HeldBlocks(described.size)
    assert first_access is not None
    opener, handles = first_access.sample(), first_access.handles

    def fetch(numbers: range) -> None:
        if (access := current_access()) is None:
            raise OSError(errno.EBADF, "only the loader can read this file", redact(url))
        park = False
        if opener is not None and opener is access.sample():
            global_state.touch()
            park = blocks.fetched < WHOLE_LIMIT and handles.may_park()  # many hold that much
        blocks.add(numbers.start, access.blocks(url, described, numbers, park=park))

    if opener is not None:  # nothing else has the file yet, so it can always park for its header
        blocks.add(0, first_access.blocks(url, described, range(1), park=True))
        opener.check()
    file = RangeFile(name, blocks, fetch, reopen)
    file.on_close = lambda closed: handles.closed(closed, opener, first_access.sample())
    handles.opened(file, opener)
    return file
