"""`os.stat` and `os.scandir` results for storage that has only keys and sizes."""

import contextlib
import errno
import os
import stat
import zlib
from collections.abc import Iterable
from typing import Any, Self

from asyncload._errors import redact
from asyncload._storage.base import Info
from asyncload._storage.urls import as_folder
from asyncload._wrap.access import StorageAccess


def describe(access: StorageAccess, url: str) -> Info:
    """A file, or a folder. In an object store, a folder is a prefix that some key has."""
    if url[0] == "/":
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
        self._is_path = info.url[0] == "/"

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
