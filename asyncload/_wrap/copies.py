"""The local copies that one process is using, and a few that it may want again."""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator

from asyncload._errors import redact
from asyncload._workers.io_client import FileData
from asyncload._wrap import spool
from asyncload._wrap.access import WHOLE_LIMIT, StorageAccess
from asyncload._wrap.routes import is_path

_CHUNK = 16 * 2**20
_KEPT = 16  # of each size class; a sample often wants the file that the last one did
_DISK_SHARE = 0.5  # of the free space, for the large copies that nobody is using


class LocalCopies:
    """The local copies that one process is using. With `keep`, recent ones stay after their use.

    Only the run that made a copy uses it again, since the file may change between passes.
    """

    def __init__(self, access: StorageAccess, *, keep: bool) -> None:
        self._access = access
        self._keep = keep
        self._held: dict[object, spool.LocalCopy] = {}  # least recently used first
        self._lock = threading.RLock()  # for threads that the dataset starts; never held to wait

    @contextlib.contextmanager
    def use(self, url: str, file: FileData | None = None) -> Iterator[str]:
        """`file` is what `StorageAccess.whole` has just said of it, if anything."""
        copy = self._take(url, file)
        if copy is None:
            yield url
            return
        try:
            yield copy.path
        finally:
            with self._lock:
                copy.users -= 1
                self._trim()

    def close(self) -> None:
        with self._lock:
            self._keep = False
            self._trim()

    def _take(self, url: str, file: FileData | None) -> spool.LocalCopy | None:
        access = self._access
        if is_path(url) and not (file := file or access.whole(url)):
            return None  # it is no file, or has just been rewritten
        run, version = access.client and access.client.run, file and file.version
        key = object() if url in access.written else (url, run, version)
        with self._lock:
            if key in self._held:
                return self._hold(key, self._held.pop(key))
        if (copy := self._download(url, file)) is None:
            return None
        with self._lock:
            if key in self._held:  # another thread was quicker
                copy.release()
                copy = self._held.pop(key)
            return self._hold(key, copy)

    def _hold(self, key: object, copy: spool.LocalCopy) -> spool.LocalCopy:
        copy.users += 1
        self._held[key] = copy
        return copy

    def _download(self, url: str, file: FileData | None) -> spool.LocalCopy | None:
        """None for a path that is no file, or too large to copy, and can be used where it is."""
        access = self._access
        if (reply := file or access.whole(url)) is None:
            return None
        data, size, version = reply
        length = len(data) if data is not None else size
        if access.scouting:
            return spool.in_memory(data) if data is not None else None

        def chunks() -> Iterator[bytes]:
            if data is not None:
                yield data
                return
            if length > _free_space():
                raise OSError(
                    errno.ENOSPC,
                    f"no room for a local copy of {length:,} bytes in {tempfile.gettempdir()}; "
                    "set TMPDIR to a larger disk",
                    redact(url),
                )
            for start in range(0, length, _CHUNK):
                yield access.part(url, start, min(_CHUNK, length - start), version)

        endpoint = access.options, os.environ.get("AWS_ENDPOINT_URL")
        key = endpoint, length, version or uuid.uuid4()
        try:
            return spool.acquire(url, key, chunks, access.progress)
        except OSError as error:
            if error.errno == errno.ENOSPC and is_path(url):
                return None
            raise

    def _trim(self) -> None:
        idle = [(key, copy) for key, copy in self._held.items() if not copy.users]
        small = [entry for entry in idle if entry[1].size <= WHOLE_LIMIT]
        large = [entry for entry in idle if entry[1].size > WHOLE_LIMIT]
        dropped = small[:-_KEPT] if self._keep else idle
        while self._keep and len(large) > 1:
            total = sum(copy.size for _, copy in large)
            if len(large) <= _KEPT and total <= _DISK_SHARE * (total + _free_space()):
                break
            dropped.append(large.pop(0))
        for key, _ in dropped:
            self._held.pop(key).release()


def _free_space() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free
