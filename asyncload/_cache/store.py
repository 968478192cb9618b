"""The cache as its users see it: checksummed entries by key, over one folder or several."""

import collections
import contextlib
import errno
import os
from collections.abc import Callable, Sequence

from asyncload._cache import layout
from asyncload._cache.filler import Filler
from asyncload._cache.handles import Handle
from asyncload._cache.layout import Entry, Slot
from asyncload._cache.shelf import DAMAGED, Shelf
from asyncload._storage.base import Block, HeapBlock
from asyncload._storage.mounts import disk_kind

SMALL = 512 << 10  # the most that is copied and summed without leaving the event loop


class Cache:
    """Safe to share between threads and processes. A fault is a miss and one warning.

    Each folder is a cache of its own with an equal part of the limit, and the key picks the folder.
    """

    def __init__(
        self, folders: Sequence[str], size: int | None, warn: Callable[[str], None]
    ) -> None:
        self.shelves = [Shelf(path, warn) for path in sorted(set(map(os.path.realpath, folders)))]
        devices: dict[Shelf, int] = {}
        for shelf in self.shelves:
            try:
                shelf.open()
                devices[shelf] = os.stat(shelf.path).st_dev
            except OSError as error:
                shelf.warn("cannot be written, so new files are not cached", error)
        sharing = collections.Counter(devices.values())
        limit = None if size is None else size // max(len(self.shelves), 1)
        self.fillers = [Filler(s, limit, sharing[devices.get(s, -1)] or 1) for s in self.shelves]
        self.kinds = {shelf: disk_kind(shelf.folder) for shelf in self.shelves}
        for shelf, kind in self.kinds.items():
            if kind == "network":
                shelf.warn("is on a network filesystem; point cache_dir at a local SSD")
        self.local = bool(self.shelves) and "network" not in self.kinds.values()
        self._no_wait: int = getattr(os, "RWF_NOWAIT", 0)

    def get(self, name: str, version: str | None) -> bytes | None:
        """The bytes stored under a name. `None` takes any version."""
        found = self.load(layout.named_key(name), version, HeapBlock)
        return bytes(found[0].view) if found else None

    def put(self, name: str, version: str | None, data: bytes) -> None:
        self.add([Entry(layout.named_key(name), version or "", [data], len(data))])

    def close(self) -> None:
        for filler in self.fillers:
            filler.close()
            filler.shelf.close()

    def shelf(self, key: bytes) -> Shelf:
        return self.shelves[key[15] % len(self.shelves)]

    def accepts(self, key: bytes, size: int) -> bool:
        return bool(self.fillers) and self.fillers[key[15] % len(self.fillers)].accepts(size)

    def add(self, entries: Sequence[Entry]) -> None:
        count = len(self.fillers)
        if count == 1:
            return self.fillers[0].add(entries)
        for number, filler in enumerate(self.fillers):
            filler.add([entry for entry in entries if entry.key[15] % count == number])

    def locate(self, key: bytes, version: str | None) -> tuple[Handle, Slot] | None:
        if not self.shelves:
            return None
        try:
            return self.shelf(key).locate(key, version)
        except OSError as error:
            self.unreadable(key, error)
            return None

    def load(
        self, key: bytes, version: str | None, allocate: Callable[[int], Block]
    ) -> tuple[Block, str] | None:
        """An entry and its version."""
        place = self.locate(key, version)
        if place is None:
            return None
        block = allocate(place[1][5])
        found = self.read_into(block.view, key, *place)
        if found is None or version not in (None, found):
            block.release()
            return None
        return block, found

    def read_into(self, view: memoryview, key: bytes, file: Handle, slot: Slot) -> str | None:
        """Fill a view with a located entry and give its version, or `None` for a fault."""
        offset, head = slot[3:5]
        try:
            data = os.pread(file.fd, head, offset)
            if len(data) == head and len(view) == slot[5] and file.read_into(view, offset + head):
                version = layout.version_in(data, key, view)
                if version is not None:
                    return version
        except OSError as error:
            self.unreadable(key, error)
            return None
        self.damaged(key, slot)
        return None

    def absent_now(self, key: bytes, version: str | None) -> bool:
        """True only if the entry is certainly not here. Never waits for the disk."""
        return self.find_now(key, version) is False

    def find_now(self, key: bytes, version: str | None) -> Slot | bool:
        """The entry's slot; False if there is none; True if only `locate` can tell."""
        if not self.local:
            return True
        shelf = self.shelves[key[15] % len(self.shelves)]
        index = shelf.index
        if index is None:
            return shelf.locks is not None
        try:
            slot = index.find(key, self._no_wait)
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:  # as on tmpfs, where nothing waits anyway
                self._no_wait = 0
            return True
        if slot is None or (version is not None and slot[1] != layout.tag(version)):
            return False
        return slot

    def read_now(self, view: memoryview, key: bytes, slot: Slot) -> str | None:
        """As `read_into`, but only from memory. Faults are left for `read_into` to report."""
        _, _, number, offset, size, length = slot
        file = self.shelves[key[15] % len(self.shelves)].opened.get(number)
        if file is None or not layout.ALIGNMENT <= size <= layout.LONGEST_HEAD:
            return None
        head = bytearray(size)
        try:
            if os.preadv(file.fd, (head, view), offset, self._no_wait) != size + length:
                return None
        except OSError:
            return None
        return layout.version_in(head, key, view)

    def damaged(self, key: bytes, slot: Slot) -> None:
        filler = self.fillers[key[15] % len(self.fillers)]
        with contextlib.suppress(OSError):
            if filler.shelf.find(key) == slot:  # otherwise it was read while being replaced
                filler.shelf.warn(DAMAGED)
                filler.forget(slot)

    def unreadable(self, key: bytes, error: OSError) -> None:
        self.shelf(key).warn("cannot be read, so files come from storage", error)
