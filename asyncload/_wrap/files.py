"""What a hooked `open` returns."""

import io
import os
from collections.abc import Callable
from typing import Any

from asyncload._workers.block_file import BlockFile, HeldBlocks
from asyncload._wrap import spool


class MemoryFile(io.BytesIO):
    """A whole file. It holds no descriptor until one is asked for."""

    name: Any
    mode = "rb"
    real: io.FileIO | None = None

    def fileno(self) -> int:
        real = io.FileIO(spool.anonymous_copy(self.getvalue()), "r")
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
