"""The replacements for `open`, `stat` and folder listings. patching.py puts them in place."""

import contextlib
import errno
import io
import os
import weakref
from functools import partial
from typing import Any

from asyncload._errors import redact, show
from asyncload._storage.base import Info
from asyncload._storage.urls import as_folder
from asyncload._wrap import folders, global_state
from asyncload._wrap.access import StorageAccess
from asyncload._wrap.copies import LocalCopies
from asyncload._wrap.files import MemoryFile, RangeFile, detach, open_large
from asyncload._wrap.routes import as_text, as_url

REAL: dict[str, Any] = {
    "open": open,
    "stat": os.stat,
    "lstat": os.lstat,
    "listdir": os.listdir,
    "scandir": os.scandir,
    "access": os.access,
    "exists": os.path.exists,
    "isfile": os.path.isfile,
    "isdir": os.path.isdir,
    "getsize": os.path.getsize,
}
_READ_MODES = frozenset({"r", "rb", "br", "rt", "tr"})
_ORDERED_LISTING = 900  # a longer one comes in pieces, and so not in the kernel's order
_real_open = open


class Hooks:
    """The state behind the hooks, and the hooks themselves.

    While `access` is None every hook is the real function, so a stray reference is harmless.
    They are bound methods because, like the built-ins, those can be stored in a class.
    """

    def __init__(self) -> None:
        self.access: StorageAccess | None = None
        self.copies: LocalCopies | None = None
        # While a factory runs, the files that it opens. The workers will inherit them.
        self.opened: weakref.WeakSet[Any] | None = None
        self._long_folders: set[str] = set()

    def detach_inherited(self) -> None:
        """In a new worker, give each file that the factory left open a position of its own."""
        for file in self.opened or ():
            real = getattr(file, "real", file)
            with contextlib.suppress(ValueError):  # closed, or detached from its buffer
                if real is not None:
                    detach(real.fileno())
        self.opened = None

    def hook_open(
        self,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        reading = mode in _READ_MODES
        url = self.route(file) if reading and opener is None and closefd else None
        binary = None if url is None else self._open_remote(os.fspath(file), url)
        if binary is None:
            if not reading and self.access is not None and (name := as_text(file)):
                self.access.routes.note_write(name)
            real = _real_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
            if reading and self.opened is not None:
                self.opened.add(real)
            return real
        if "b" in mode:
            if encoding is not None or errors is not None or newline is not None:
                raise ValueError("binary mode doesn't take an encoding, errors or newline argument")
            return binary
        text = io.TextIOWrapper(binary, encoding, errors, newline)
        text.mode = mode  # type: ignore[misc]
        return text

    def hook_stat(self, path: Any, **options: Any) -> Any:
        url = self.route(path) if options.get("dir_fd") is None else None
        if url is not None and self.access is not None:
            if url[0] != "/":
                return folders.status(folders.describe(self.access, url))
            # Times, owners and links come from the kernel, which has them ready after this.
            if self.access.sample() is not None and options.get("follow_symlinks", True):
                with contextlib.suppress(OSError):
                    self.access.stat(url)
        return REAL["stat"](path, **options)

    def hook_lstat(self, path: Any, **options: Any) -> Any:
        return self.hook_stat(path) if self._is_url(path) else REAL["lstat"](path, **options)

    def hook_access(self, path: Any, mode: int, **options: Any) -> Any:
        if self._is_url(path):
            return not mode & os.W_OK and self.hook_exists(path)
        return REAL["access"](path, mode, **options)

    def hook_exists(self, path: Any) -> Any:
        info = self._describe(path)
        return REAL["exists"](path) if info is None else info is not False

    def hook_isfile(self, path: Any) -> Any:
        info = self._describe(path)
        return REAL["isfile"](path) if info is None else bool(info and not info.is_folder)

    def hook_isdir(self, s: Any) -> Any:
        info = self._describe(s)
        return REAL["isdir"](s) if info is None else bool(info and info.is_folder)

    def hook_getsize(self, filename: Any) -> Any:
        info = self._describe(filename)
        return info.size if info and not info.is_folder else REAL["getsize"](filename)

    def hook_listdir(self, path: Any = None) -> Any:
        infos = self._list(path)
        if infos is None:
            return REAL["listdir"](path)
        return [folders.DirEntry(os.fspath(path), info).name for info in infos]

    def hook_scandir(self, path: Any = None) -> Any:
        infos = self._list(path)
        if infos is None:
            return REAL["scandir"](path)
        return folders.DirEntries([folders.DirEntry(os.fspath(path), info) for info in infos])

    def route(self, path: Any) -> str | None:
        """The URL or path to ask for. Other threads cannot ask, and leave paths to the OS."""
        access = self.access
        if access is None or (name := as_text(path)) is None:
            return None
        url = access.routes.resolve(name)
        return url if url is None or url[0] != "/" or access.is_hosted() else None

    def _is_url(self, path: Any) -> bool:
        return self.access is not None and as_url(as_text(path) or "") is not None

    def _open_remote(self, name: Any, url: str) -> Any:
        """None leaves it to the OS."""
        access = self.access
        assert access is not None
        try:
            reply = access.whole(url)
        except OSError as error:
            if url[0] == "/":
                error.filename = name
            raise
        if reply is None:
            return None
        file: MemoryFile | RangeFile
        if reply.data is not None:
            file = MemoryFile(reply.data)
            file.name = name
        else:
            # Looked up each time: a file that the factory opened is read in other processes later.
            file = open_large(name, url, reply, lambda: self.access, partial(self._real_file, url))
        if self.opened is not None:
            self.opened.add(file)
        return file if isinstance(file, MemoryFile) else io.BufferedReader(file)

    def _real_file(self, url: str) -> io.FileIO:
        if url[0] == "/":
            return io.FileIO(url)
        if self.access is None or self.copies is None:
            raise io.UnsupportedOperation("fileno")
        self.access.warn(
            f"The dataset needs a descriptor for a large file ({show(url)}), so all of it is "
            "copied to a temporary folder. asyncload.arrays reads rows by range instead."
        )
        with self.copies.use(url, park=False) as path:
            return io.FileIO(path)

    def _describe(self, path: Any) -> Any:
        """An `Info`, False if there is nothing there, or None to ask the OS."""
        url = self.route(path)
        if url is None or self.access is None or (url[0] == "/" and not self.access.sample()):
            return None
        try:
            return folders.describe(self.access, url)
        except FileNotFoundError:
            return False
        except OSError:
            return None if url[0] == "/" else False

    def _list(self, path: Any) -> list[Info] | None:
        url = self.route(path)
        if url is None or self.access is None:
            return None
        if url[0] == "/":
            return self._list_path(self.access, url)
        infos = self.access.list(as_folder(url))
        if not infos:
            folders.describe(self.access, url)
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), redact(url))
        return sorted(infos, key=folders.leaf)

    def _list_path(self, access: StorageAccess, path: str) -> list[Info] | None:
        """Outside a sample there is nothing to overlap with, and the kernel alone is quicker."""
        if access.sample() is None:
            return None
        if path in self._long_folders:
            global_state.touch()
            return None
        try:
            infos = access.list(as_folder(path))
        except OSError:
            return None
        if len(infos) > _ORDERED_LISTING:
            self._long_folders.add(path)
            return None
        return infos or None


HOOKS = Hooks()
