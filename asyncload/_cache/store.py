"""The cache as its users see it: checksummed entries by key, over one folder or several."""

import collections
import contextlib
import enum
import errno
import os
from collections.abc import Callable, Sequence
from typing import Final

from asyncload._cache import layout
from asyncload._cache.directory import DAMAGED, CacheDir
from asyncload._cache.handles import Handle
from asyncload._cache.layout import CacheEntry, IndexEntry
from asyncload._cache.writer import CacheWriter
from asyncload._storage.base import HeapBuffer, ReadBuffer
from asyncload._storage.local import disk_kind

SMALL = 512 << 10  # the most that is copied and summed without leaving the event loop


class NotFound(enum.Enum):
    """Why a look-up that may not wait has no entry to give."""

    ABSENT = enum.auto()  # it is certainly not in the cache
    UNSURE = enum.auto()  # only a look-up that may wait for the disk can tell


ABSENT: Final = NotFound.ABSENT
UNSURE: Final = NotFound.UNSURE


def cache_folders(cache_dir: object) -> list[str]:
    """Absolute folders, or `[]` for no cache. The variable separates folders as `$PATH` does."""
    if cache_dir is None:
        cache_dir = [p for p in os.environ.get("ASYNCLOAD_CACHE_DIR", "").split(os.pathsep) if p]
        if any(path.startswith("//") for path in cache_dir[1:]):  # a URL, cut at its colon
            cache_dir = os.environ["ASYNCLOAD_CACHE_DIR"]
    folders = []
    for given in cache_dir if isinstance(cache_dir, list | tuple) else [cache_dir]:
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"cache_dir must be a folder or a list of folders, got {cache_dir!r}")
        path = os.fsdecode(given)
        if not path or "\0" in path or "://" in path:
            raise ValueError(f"cache_dir must be a folder on a local disk, got {given!r}")
        folders.append(os.path.abspath(os.path.expanduser(path)))
    return list(dict.fromkeys(folders))


class Cache:
    """Entries by key, over one folder or several. A fault is a miss and one warning.

    It is safe to share between threads and processes. Each folder is a cache of its own with an
    equal part of the limit, and the key picks the folder.
    """

    def __init__(
        self, folders: Sequence[str], size: int | None, warn: Callable[[str], None]
    ) -> None:
        self.directories = [
            CacheDir(path, warn) for path in sorted(set(map(os.path.realpath, folders)))
        ]
        devices: dict[CacheDir, int] = {}
        for directory in self.directories:
            try:
                directory.open()
                devices[directory] = os.stat(directory.path).st_dev
            except OSError as error:
                directory.warn("cannot be written, so new files are not cached", error)
        sharing = collections.Counter(devices.values())
        limit = None if size is None else size // max(len(self.directories), 1)
        self.writers = [
            CacheWriter(s, limit, sharing[devices.get(s, -1)] or 1) for s in self.directories
        ]
        self.kinds = {directory: disk_kind(directory.folder) for directory in self.directories}
        for directory, kind in self.kinds.items():
            if kind == "network":
                directory.warn("is on a network filesystem; point cache_dir at a local SSD")
        self.local = bool(self.directories) and "network" not in self.kinds.values()
        self._no_wait: int = getattr(os, "RWF_NOWAIT", 0)
        self._ask_first = False  # whether bytes are in memory, where that flag cannot be used
        if not self._no_wait:  # conda-forge's builds of Python lack it, and so does macOS
            self._do_without_flag()

    def get(self, name: str, version: str | None) -> bytes | None:
        """The bytes stored under a name. `None` takes any version."""
        found = self.load(layout.named_key(name), version, HeapBuffer)
        return bytes(found[0].view) if found else None

    def put(self, name: str, version: str | None, data: bytes) -> None:
        self.add([CacheEntry(layout.named_key(name), version or "", [data], len(data))])

    def close(self) -> None:
        for writer in self.writers:
            writer.close()
            writer.directory.close()

    def directory(self, key: bytes) -> CacheDir:
        return self.directories[key[15] % len(self.directories)]

    def accepts(self, key: bytes, size: int) -> bool:
        return bool(self.writers) and self.writers[key[15] % len(self.writers)].accepts(size)

    def add(self, entries: Sequence[CacheEntry]) -> None:
        count = len(self.writers)
        if count == 1:
            return self.writers[0].add(entries)
        for number, writer in enumerate(self.writers):
            writer.add([entry for entry in entries if entry.key[15] % count == number])

    def locate(self, key: bytes, version: str | None) -> tuple[Handle, IndexEntry] | None:
        """The segment and index entry of a key at this version. It may wait for the disk."""
        if not self.directories:
            return None
        try:
            return self.directory(key).locate(key, version)
        except OSError as error:
            self.unreadable(key, error)
            return None

    def load(
        self, key: bytes, version: str | None, allocate: Callable[[int], ReadBuffer]
    ) -> tuple[ReadBuffer, str] | None:
        """Read an entry into new memory, and give that and its version. It may block."""
        located = self.locate(key, version)
        if located is None:
            return None
        file, index_entry = located
        buffer = allocate(index_entry.size)
        found = self.read_into(buffer.view, key, file, index_entry)
        if found is None or not layout.matches(version, found):
            buffer.release()
            return None
        return buffer, found

    def read_into(
        self, view: memoryview, key: bytes, file: Handle, index_entry: IndexEntry
    ) -> str | None:
        """Fill a view with a located entry and give its version, or `None` for a fault."""
        offset, head = index_entry.offset, index_entry.head_size
        try:
            data = os.pread(file.fd, head, offset)
            if (
                len(data) == head
                and len(view) == index_entry.size
                and file.read_into(view, offset + head)
            ):
                version = layout.version_in(data, key, view)
                if version is not None:
                    return version
        except OSError as error:
            self.unreadable(key, error)
            return None
        self.damaged(key, index_entry)
        return None

    def absent_now(self, key: bytes, version: str | None) -> bool:
        """True only if the entry is certainly not here. Never waits for the disk."""
        return self.find_now(key, version) is ABSENT

    def find_now(self, key: bytes, version: str | None) -> IndexEntry | NotFound:
        """Where the key's record may be, as far as can be told without waiting for the disk."""
        if not self.local:
            return UNSURE
        directory = self.directories[key[15] % len(self.directories)]
        index = directory.index
        if index is None:
            return ABSENT if directory.locks is None else UNSURE
        try:
            if self._ask_first and not index.in_memory(key):
                return UNSURE
            index_entry = index.find(key, self._no_wait)
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:  # as on overlayfs, and tmpfs, where nothing waits
                self._do_without_flag()
            return UNSURE
        if index_entry is None:
            return ABSENT
        if version is None or index_entry.tag == layout.tag(version):
            return index_entry
        return index_entry if layout.may_have_other_tag(version) else ABSENT

    def _do_without_flag(self) -> None:
        self._no_wait = 0
        self._ask_first = not all(d.locks and d.locks.on_tmpfs() for d in self.directories)

    def read_now(self, view: memoryview, key: bytes, index_entry: IndexEntry) -> str | None:
        """As `read_into`, but only from memory. Faults are left for `read_into` to report."""
        offset, head_size, size = index_entry.offset, index_entry.head_size, index_entry.size
        file = self.directories[key[15] % len(self.directories)].opened.get(index_entry.segment)
        if file is None or not layout.ALIGNMENT <= head_size <= layout.LONGEST_HEAD:
            return None
        head = bytearray(head_size)
        try:
            if self._ask_first and not file.in_memory(offset, head_size + size):
                return None
            if os.preadv(file.fd, (head, view), offset, self._no_wait) != head_size + size:
                return None
        except OSError:
            return None
        return layout.version_in(head, key, view)

    def damaged(self, key: bytes, index_entry: IndexEntry) -> None:
        """Warn of an entry that failed its checksum, and take it out of the index."""
        writer = self.writers[key[15] % len(self.writers)]
        with contextlib.suppress(OSError):
            if writer.directory.find(key) == index_entry:  # or it was read while being replaced
                writer.directory.warn(DAMAGED)
                writer.forget(index_entry)

    def unreadable(self, key: bytes, error: OSError) -> None:
        self.directory(key).warn("cannot be read, so files come from storage", error)
