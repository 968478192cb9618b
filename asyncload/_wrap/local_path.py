"""`local_path`: a file name for libraries that open files in C."""

import atexit
import contextlib
import os
from collections.abc import Iterator
from typing import Any

from asyncload._workers.io_client import current_client
from asyncload._wrap import spool
from asyncload._wrap.access import StorageAccess
from asyncload._wrap.copies import LocalCopies
from asyncload._wrap.hooks import HOOKS
from asyncload._wrap.routes import Routes, as_text

_native: dict[
    int, tuple[StorageAccess, LocalCopies]
] = {}  # by process, in an AsyncDataset's workers

atexit.register(spool.sweep)  # workers keep recent copies, and may be killed holding them


@contextlib.contextmanager
def local_path(
    url: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None
) -> Iterator[str]:
    """The name of a local, read-only copy of a remote file, valid until the block ends.

    It is for libraries such as soundfile, safetensors, OpenCV and h5py, whose reads `wrap` cannot
    see. The copy keeps the file's extension. A file on a local disk is named as it is. In a worker
    the read goes through the loader's cache.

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
