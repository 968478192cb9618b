"""Temporary copies of remote files, shared by every process of one user on the machine.

Whoever uses a copy holds a shared `flock` on it, and a copy is removed only under an exclusive
one. So the last user removes it, and what a killed process leaves goes at the next `sweep`.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable

from asyncload._errors import AsyncloadError, redact
from asyncload._ipc.arena import anonymous_file

_SUFFIX = re.compile(r"(\.[A-Za-z0-9]{1,12}){1,2}$")  # two, for .nii.gz and .tar.gz
_OURS = re.compile(r"[0-9a-f]{32}(\.[A-Za-z0-9]+)*")
_POLL = 0.02  # seconds; flock cannot wait and report progress at once


def folder() -> str:
    return os.path.join(tempfile.gettempdir(), f"asyncload-files-{os.getuid()}")


class LocalCopy:
    """A finished copy, which stays until `release`."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self.size = os.fstat(descriptor).st_size
        self.users = 0
        self._descriptor = descriptor

    def release(self) -> None:
        os.close(self._descriptor)
        if self.path.startswith(folder()):
            _remove_if_unused(self.path)


def anonymous_copy(data: bytes) -> int:
    """The descriptor of a file in memory that has these contents, and no name."""
    descriptor, view, written = anonymous_file("asyncload-file"), memoryview(data), 0
    while written < len(view):
        written += os.pwrite(descriptor, view[written:], written)
    return descriptor


def in_memory(data: bytes) -> LocalCopy:
    """A copy for a scout, which may make no file. Its name lacks the extension."""
    descriptor = anonymous_copy(data)
    return LocalCopy(f"/proc/self/fd/{descriptor}", descriptor)


def acquire(
    url: str, key: object, chunks: Callable[[], Iterable[bytes]], waiting: Callable[[], None]
) -> LocalCopy:
    """The copy named by `key`, written from `chunks()` unless another process has begun it."""
    suffix = _SUFFIX.search(redact(url))
    name = hashlib.sha256(ascii((url, key)).encode()).hexdigest()[:32]
    path = os.path.join(folder(), name + (suffix[0] if suffix else ""))
    while True:
        _make_folder()
        descriptor = _lock(path, os.O_RDONLY, fcntl.LOCK_SH)
        if descriptor is None:
            descriptor = _write(path, chunks)
        if descriptor is not None:
            return LocalCopy(path, descriptor)
        waiting()
        time.sleep(_POLL)


def sweep() -> None:
    """Remove the copies that nobody is using."""
    root = folder()
    with contextlib.suppress(OSError):
        if _is_private(root):
            for name in filter(_OURS.fullmatch, os.listdir(root)):
                _remove_if_unused(os.path.join(root, name))
            os.rmdir(root)


def _is_private(root: str) -> bool:
    status = os.lstat(root)
    return status.st_uid == os.getuid() and status.st_mode & 0o170077 == 0o040000


def _make_folder() -> None:
    root = folder()
    with contextlib.suppress(FileExistsError):
        os.mkdir(root, 0o700)
    with contextlib.suppress(FileNotFoundError):  # swept just now; the caller comes round again
        if not _is_private(root):
            raise AsyncloadError(
                f"{root} is not a folder that only this user can write to. Remove it, or set "
                "TMPDIR to another place for local copies."
            )


def _lock(path: str, flags: int, kind: int) -> int | None:
    """A locked descriptor of the file that has this name, or None."""
    try:
        descriptor = os.open(path, flags, 0o600)
    except FileNotFoundError:
        return None
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            return descriptor
    os.close(descriptor)
    return None


def _write(path: str, chunks: Callable[[], Iterable[bytes]]) -> int | None:
    part = path + ".part"
    descriptor = _lock(part, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX)
    if descriptor is None:
        return None
    try:
        if not os.path.exists(path):
            os.ftruncate(descriptor, 0)
            for chunk in chunks():
                view = memoryview(chunk)
                while view:
                    view = view[os.write(descriptor, view) :]
            os.rename(part, path)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:  # changing a lock can let a sweep in
                return os.dup(descriptor)
        else:
            os.unlink(part)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(part)
        raise
    finally:
        os.close(descriptor)
    return None


def _remove_if_unused(path: str) -> None:
    descriptor = _lock(path, os.O_RDONLY, fcntl.LOCK_EX)
    if descriptor is not None:
        os.unlink(path)
        os.close(descriptor)
