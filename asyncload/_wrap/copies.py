"""The local copies that one process is using, and a few that it may want again."""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from asyncload._errors import redact
from asyncload._wrap import global_state, spool
from asyncload._wrap.access import WHOLE_LIMIT, StorageAccess

_CHUNK = 16 * 2**20
_KEPT = 16  # of each size class; a sample often wants the file that the last one did
_DISK_SHARE = 0.5  # of the free space, for the large copies that nobody is using


class LocalCopies:
    """The local copies that one process is using. With `keep`, recent ones stay after their use.

    A file is downloaded once, however many samples ask at the same time.
    """

    def __init__(self, access: StorageAccess, *, keep: bool) -> None:
        self._access = access
        self._keep = keep
        self._held: dict[str, spool.LocalCopy] = {}  # least recently used first
        self._downloading: dict[str, list[Callable[[Any], None]]] = {}
        self._lock = threading.RLock()  # for threads that the dataset starts; never held to wait

    @contextlib.contextmanager
    def use(self, url: str, *, park: bool = True) -> Iterator[str]:
        copy = self._take(url, park)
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

    def _take(self, url: str, park: bool) -> spool.LocalCopy | None:
        if (sample := self._access.sample()) is not None:
            sample.check()  # it may never return, so it comes before others start to wait for us
            global_state.touch()
        while (
            park and url in self._downloading and self._access.wait(self._downloading[url].append)
        ):
            pass
        with self._lock:
            if url in self._held:
                return self._hold(url, self._held.pop(url))
        waiters: list[Callable[[Any], None]] = []
        first = self._access.is_hosted() and self._downloading.setdefault(url, waiters) is waiters
        try:
            copy = self._download(url, park)
        finally:
            if first:
                for wake in self._downloading.pop(url):
                    wake(None)
        if copy is None:
            return None
        with self._lock:
            if url in self._held:
                copy.release()
                copy = self._held.pop(url)
            return self._hold(url, copy)

    def _hold(self, url: str, copy: spool.LocalCopy) -> spool.LocalCopy:
        copy.users += 1
        self._held[url] = copy
        return copy

    def _download(self, url: str, park: bool) -> spool.LocalCopy | None:
        """None for a path that is no file, or too large to copy, and can be used where it is."""
        access = self._access
        if (reply := access.whole(url, park=park)) is None:
            return None
        data, size, version = reply
        length = len(data) if data is not None else size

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
            if error.errno == errno.ENOSPC and url[0] == "/":
                return None
            raise

    def _trim(self) -> None:
        idle = [(url, copy) for url, copy in self._held.items() if not copy.users]
        small = [entry for entry in idle if entry[1].size <= WHOLE_LIMIT]
        large = [entry for entry in idle if entry[1].size > WHOLE_LIMIT]
        dropped = small[:-_KEPT] if self._keep else idle
        while self._keep and len(large) > 1:
            total = sum(copy.size for _, copy in large)
            if len(large) <= _KEPT and total <= _DISK_SHARE * (total + _free_space()):
                break
            dropped.append(large.pop(0))
        for url, _ in dropped:
            self._held.pop(url).release()


def _free_space() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free
