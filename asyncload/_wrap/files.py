"""What a hooked `open` returns."""

import io
import os
import tempfile
from collections import deque
from collections.abc import Callable
from typing import Any

_BLOCK = 256 * 2**10  # ranges start and end on multiples of this, so that the cache sees them again
_MAX_AHEAD = 8 * 2**20
_WINDOWS = 4  # enough for an index at one end of a file and data at the other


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


class RangeFile(io.RawIOBase):
    """A large file, read by range. `fetch(start, length)` reads; `reopen()` gives a real file."""

    mode = "rb"

    def __init__(
        self,
        name: Any,
        size: int,
        fetch: Callable[[int, int], bytes],
        reopen: Callable[[], io.FileIO],
    ) -> None:
        self.name = name
        self.real: io.FileIO | None = None
        self._size = size
        self._fetch = fetch
        self._reopen = reopen
        self._position = 0
        self._windows: deque[tuple[int, bytes]] = deque(maxlen=_WINDOWS)
        self._ahead = _BLOCK
        self._fetched_to = -1

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if self.real is None:
            self.real = self._reopen()
            self.real.seek(self._position)
            self._windows.clear()
        return self.real.fileno()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if self.real is not None:
            return self.real.seek(offset, whence)
        position = offset + {os.SEEK_CUR: self._position, os.SEEK_END: self._size}.get(whence, 0)
        if position < 0:
            raise OSError(22, os.strerror(22))
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        if self.real is not None:
            return self.real.readinto(buffer) or 0
        view = memoryview(buffer).cast("B")
        filled = 0
        while filled < len(view) and self._position < self._size:
            start, data = self._window(len(view) - filled)
            piece = memoryview(data)[self._position - start :][: len(view) - filled]
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
            self._position += len(piece)
        return filled

    def readall(self) -> bytes:
        if self.real is not None:
            return self.real.readall()
        return self.read(max(self._size - self._position, 0)) or b""

    def close(self) -> None:
        if self.real is not None:
            self.real.close()
        self._windows.clear()
        super().close()

    def _window(self, wanted: int) -> tuple[int, bytes]:
        for start, data in self._windows:
            if start <= self._position < start + len(data):
                return start, data
        start = self._position // _BLOCK * _BLOCK
        self._ahead = min(self._ahead * 2, _MAX_AHEAD) if start == self._fetched_to else _BLOCK
        needed = -(-(self._position + wanted - start) // _BLOCK) * _BLOCK
        length = min(max(needed, self._ahead), _MAX_AHEAD, self._size - start)
        data = self._fetch(start, length)
        self._fetched_to = start + length
        self._windows.appendleft((start, data))
        return start, data
