"""How user code reaches remote files: the hooks for `open`, `stat` and listings, and `local_path`.

patching.py puts the hooks in place.
"""

import atexit
import contextlib
import errno
import io
import os
import stat
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

from asyncload._errors import redact, show
from asyncload._storage.base import Info, as_folder
from asyncload._workers.io_client import FileData, current_client
from asyncload._workers.lazy_files import HeldPages
from asyncload._wrap import files, spool
from asyncload._wrap.access import StorageAccess
from asyncload._wrap.copies import LocalCopies
from asyncload._wrap.files import MemoryFile, RangeFile
from asyncload._wrap.routes import Routes, as_text, as_url, is_path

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
    "os_open": os.open,
}
# The calls that change a file without opening it, and how many of their arguments are names.
CHANGERS: dict[Any, int] = {
    **dict.fromkeys((os.remove, os.unlink, os.truncate, os.mkdir, os.rmdir), 1),
    **dict.fromkeys((os.rename, os.replace, os.link, os.symlink), 2),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READ_MODES = frozenset({"r", "rb", "br", "rt", "tr"})
_LONG_LISTING = 1000  # entries; it is not worth making twice
_real_open = open


def _is_pipe(file: Any) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return not isinstance(file, int) and stat.S_ISFIFO(REAL["stat"](file).st_mode)
    return False


class Hooks:
    """The state behind the hooks, and the hooks themselves.

    While `access` is None every hook is the real function, so a stray reference is harmless.
    They are bound methods because, like the built-ins, those can be stored in a class.
    """

    def __init__(self) -> None:
        self.access: StorageAccess | None = None
        self.copies: LocalCopies | None = None
        self._long_folders: set[str] = set()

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
            if not reading and opener is None and self._writes_nowhere(file):
                file = spool.anonymous_copy(b"")
            elif self.access and self.access.scouting and _is_pipe(file):
                file = os.devnull  # what it read would be gone for the worker
            return _real_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
        if "b" in mode:
            if encoding is not None or errors is not None or newline is not None:
                raise ValueError("binary mode doesn't take an encoding, errors or newline argument")
            return binary
        text = io.TextIOWrapper(binary, encoding, errors, newline)
        text.mode = mode  # type: ignore[misc]
        return text

    def hook_os_open(self, path: Any, flags: int, *args: Any, **options: Any) -> Any:
        if flags & _WRITING and self._writes_nowhere(path, options.get("dir_fd")):
            return spool.anonymous_copy(b"")
        return REAL["os_open"](path, flags, *args, **options)

    def hook_for(self, real: Any) -> MethodType:
        """The hook for one of `CHANGERS`."""
        return MethodType(self._change, real)

    def _change(self, real: Any, *args: Any, **options: Any) -> Any:
        starts = [options.get(name) for name in ("dir_fd", "src_dir_fd", "dst_dir_fd")]
        given = [*args, *(options[key] for key in ("path", "src", "dst") if key in options)]
        names = [as_text(name) or "" for name in given[: CHANGERS[real]]]
        for name in names:
            self.note_write(name, next(filter(None, starts), None))
        access = self.access
        moves_remote = access and len(names) == 2 and any(map(access.routes.resolve, names))
        if access and moves_remote and REAL["isdir"](names[0]):  # it takes its files along
            access.written.add_all()
        return real(*args, **options)

    def note_write(self, path: Any, folder: int | None = None) -> None:
        """Have every worker read this file from storage from now on."""
        if self.access is not None and (name := as_text(path)):
            if folder is not None:
                with contextlib.suppress(OSError):
                    name = os.path.join(os.readlink(f"/proc/self/fd/{folder}"), name)
            self.access.note_write(name)

    def _writes_nowhere(self, path: Any, folder: int | None = None) -> bool:
        """Note a write. A scout's goes to memory, so that it gets on to the reads that follow."""
        self.note_write(path, folder)
        return self.access is not None and self.access.scouting and as_text(path) is not None

    def hook_stat(self, path: Any, **options: Any) -> Any:
        url = self.route(path) if options.get("dir_fd") is None else None
        if url is not None and self.access is not None:
            if not is_path(url):
                return files.status(files.describe(self.access, url))
            # Times, owners and links come from the kernel, which has them ready after this.
            if self.access.sample is not None and options.get("follow_symlinks", True):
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
        return [files.DirEntry(os.fspath(path), info).name for info in infos]

    def hook_scandir(self, path: Any = None) -> Any:
        infos = self._list(path)
        if infos is None:
            return REAL["scandir"](path)
        return files.DirEntries([files.DirEntry(os.fspath(path), info) for info in infos])

    def route(self, path: Any) -> str | None:
        """The URL or path to ask for, or None to leave it to the OS."""
        access = self.access
        return None if access is None or (name := as_text(path)) is None else access.route(name)

    def _is_url(self, path: Any) -> bool:
        return self.access is not None and as_url(as_text(path) or "") is not None

    def _open_remote(self, name: Any, url: str) -> Any:
        """None leaves it to the OS."""
        access = self.access
        assert access is not None
        try:
            reply = access.whole(url)
        except OSError as error:
            if is_path(url):
                error.filename = name
            raise
        if reply is None:
            return None
        if reply.data is None:
            return io.BufferedReader(self._open_large(name, url, reply, access))
        file = MemoryFile(reply.data)
        file.name, file.path = name, url if is_path(url) else None
        return file

    def _open_large(self, name: Any, url: str, file: FileData, first: StorageAccess) -> RangeFile:
        pages = HeldPages(file.size)

        def fetch(numbers: range) -> None:
            # Looked up each time: a file that a factory opened is read in other processes later.
            pages.add(numbers.start, (self.access or first).pages(url, file, numbers))

        return RangeFile(name, pages, fetch, partial(self._real_file, url))

    def _real_file(self, url: str) -> io.FileIO:
        if is_path(url):
            return io.FileIO(url)
        if self.access is None or self.copies is None:
            raise io.UnsupportedOperation("fileno")
        self.access.warn(
            f"The dataset needs a descriptor for a large file ({show(url)}), so all of it is "
            "copied to a temporary folder. asyncload.arrays reads rows by range instead."
        )
        with self.copies.use(url) as path:
            return io.FileIO(path)

    def _describe(self, path: Any) -> Any:
        """An `Info`, False if there is nothing there, or None to ask the OS."""
        url = self.route(path)
        if url is None or self.access is None or (is_path(url) and not self.access.sample):
            return None
        try:
            info = files.describe(self.access, url)
        except FileNotFoundError:
            return False
        except OSError:
            return None if is_path(url) else False
        return info if not is_path(url) or info.size or info.is_folder else None  # it may be a pipe

    def _list(self, path: Any) -> list[Info] | None:
        url = self.route(path)
        if url is None or self.access is None:
            return None
        if is_path(url):
            return self._list_path(self.access, url)
        infos = self.access.list(as_folder(url))
        if not infos:
            files.describe(self.access, url)
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), redact(url))
        # Some tools mark a folder with an empty object of the same name.
        inner = {files.leaf(info) for info in infos if info.is_folder}
        kept = [i for i in infos if i.is_folder or i.size or files.leaf(i) not in inner]
        return sorted(kept, key=files.leaf)

    def _list_path(self, access: StorageAccess, path: str) -> list[Info] | None:
        """Only a scout takes our listing. A worker takes the kernel's, which is ready after it."""
        if access.sample is None or path in self._long_folders:
            return None
        try:
            infos = access.list(as_folder(path))
        except OSError:
            return None
        if len(infos) > _LONG_LISTING:
            self._long_folders.add(path)
        return infos if infos and access.scouting else None


HOOKS = Hooks()


# For `local_path` in the workers of an `AsyncDataset`, which have no hooks. By process.
_native: dict[int, tuple[StorageAccess, LocalCopies]] = {}

atexit.register(spool.sweep)  # workers keep recent copies, and may be killed holding them


@contextlib.contextmanager
def local_path(
    url: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None
) -> Iterator[str]:
    """The name of a local, read-only copy of a remote file, valid until the block ends.

    Use it in a `with` statement, for a library that opens files in C, where `wrap` cannot see the
    reads. It also works in `decode`, and outside any loader. The copy is made in `TMPDIR` and keeps
    the file's extension. A file on a local disk is named as it is. In a worker the read goes
    through the loader's cache.

    Args:
        url: A URL or a path. A missing file raises `FileNotFoundError`.
        storage_options: For use outside a loader. In a worker, the loader's own apply.
    """
    name = as_text(url)
    if name is None:
        raise TypeError(f"url must be a string or a path, not {url!r}")
    access, copies = _reader(storage_options)
    target = access.route(name)
    if target is None:
        os.stat(name)
        yield name
    else:
        with contextlib.ExitStack() as stack:
            try:
                path = stack.enter_context(copies.use(target))
            finally:
                if access is not HOOKS.access:
                    access.close()
            yield path


def _reader(options: dict[str, Any] | None) -> tuple[StorageAccess, LocalCopies]:
    if HOOKS.access is not None and HOOKS.copies is not None:
        return HOOKS.access, HOOKS.copies
    client = current_client()
    if client is None:
        access = StorageAccess(None, Routes(), options)
        return access, LocalCopies(access, keep=False)
    if os.getpid() not in _native:
        spool.sweep()
        access = StorageAccess(client, Routes())
        _native[os.getpid()] = access, LocalCopies(access, keep=True)
    return _native[os.getpid()]
