"""What the hooks return in place of the OS's own objects: files, `stat` results and entries."""

import contextlib
import errno
import io
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any, Self

from asyncload._errors import redact
from asyncload._storage.base import Info, as_folder
from asyncload._workers.lazy_files import HeldPages, PagedFile
from asyncload._wrap import spool
from asyncload._wrap.access import StorageAccess
from asyncload._wrap.routes import is_path

_NEEDS_THE_FILE = frozenset({"mmap", "flock", "lockf", "fstat"})


class MemoryFile(io.BytesIO):
    """A whole file. It holds no descriptor until one is asked for."""

    name: Any
    path: str | None = None  # if it is on a mount
    mode = "rb"
    real: io.FileIO | None = None

    def fileno(self) -> int:
        """A caller that maps, locks or describes a file on a mount needs the file itself."""
        if self.path and not _NEEDS_THE_FILE.isdisjoint(sys._getframe(1).f_code.co_names):
            real = io.FileIO(self.path)
        else:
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

    writelines = truncate = write  # type: ignore[assignment]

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


class RangeFile(PagedFile):
    """A large file, read in pages until it is asked for a descriptor, which `reopen()` gives."""

    real: io.FileIO | None = None

    def __init__(
        self,
        name: Any,
        pages: HeldPages,
        fetch: Callable[[range], None],
        reopen: Callable[[], io.FileIO],
    ) -> None:
        super().__init__(name, pages, fetch)
        self._reopen = reopen

    def fileno(self) -> int:
        self._check_open()
        if self.real is None:
            real = self._reopen()
            real.seek(self.tell())
            self.real = real
            self._pages.clear()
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
        self._pages.clear()
        super().close()


# Folders, for storage that has only keys and sizes.


def describe(access: StorageAccess, url: str) -> Info:
    """A file, or a folder. In an object store, a folder is a prefix that some key has."""
    if is_path(url):
        return access.stat(url)
    folder = Info(as_folder(url), 0, None, is_folder=True)
    if url in access.seen.folders and url not in access.written:
        return folder
    if not url.endswith("/") and "/" in url.partition("://")[2]:
        with contextlib.suppress(FileNotFoundError):
            return access.stat(url)
    if url.startswith(("http:", "https:")) or not access.list(as_folder(url)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), redact(url))
    access.seen.folders.add(url)
    return folder


def leaf(info: Info) -> str:
    return info.url.rstrip("/").rpartition("/")[2]


def status(info: Info) -> os.stat_result:
    """Times are zero. The inode number only tells one URL from another, for `samefile`."""
    mode = stat.S_IFDIR | 0o555 if info.is_folder else stat.S_IFREG | 0o444
    inode = zlib.crc32(os.fsencode(info.url))
    times = {f"st_{kind}time{unit}": 0 for kind in "amc" for unit in ("", "_ns")}
    fields = (mode, inode, 0, 1, os.getuid(), os.getgid(), info.size, 0, 0, 0)
    return os.stat_result(fields, times)


class DirEntry:
    """As `os.DirEntry`. For a path, what a listing leaves out comes from the kernel."""

    def __init__(self, folder: Any, info: Info) -> None:
        self.name = os.fsencode(leaf(info)) if isinstance(folder, bytes) else leaf(info)
        self.path = os.path.join(folder, self.name)
        self._info = info
        self._is_path = is_path(info.url)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._info.is_folder and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return not self._info.is_folder and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return self._is_path and os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if self._is_path:
            return os.stat(self.path, follow_symlinks=follow_symlinks)
        return status(self._info)

    def inode(self) -> int:
        return self.stat().st_ino

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"


class DirEntries:
    """As the iterator that `os.scandir` returns."""

    def __init__(self, entries: Iterable[DirEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
