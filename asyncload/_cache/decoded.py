"""Decoded samples: a pickle, and its arrays laid out so that they can be mapped in place."""

import mmap
import os
import struct
from collections.abc import Callable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from asyncload._cache import layout
from asyncload._cache.handles import Buffer, Handle
from asyncload._cache.layout import CacheEntry, IndexEntry
from asyncload._cache.store import Cache
from asyncload._ipc.arena import map_file

_DIGEST_KIND = 0xC0D2  # the top bits of an entry's digest of `decode`; 0.1.0 kept all 64
_MAPPED = 256 << 10  # below this a copy is cheaper, and a process may have only 65,530 mappings
_REMEMBERED = 1 << 20  # from this size, a checksum is checked again only if the segment changes
_MAX_REMEMBERED = 1 << 21


class Checked:
    """The entries that were found whole, shared with the processes that are forked afterwards.

    Each is a digest of an index entry and its segment's modification time. One that is
    overwritten or torn only costs another checksum.
    """

    def __init__(self) -> None:
        self._digests = memoryview(mmap.mmap(-1, 8 * _MAX_REMEMBERED)).cast("Q")

    def __contains__(self, entry: tuple[IndexEntry, int]) -> bool:
        digest = _digest(*entry)
        return self._digests[digest % _MAX_REMEMBERED] == digest

    def add(self, index_entry: IndexEntry, changed: int) -> None:
        digest = _digest(index_entry, changed)
        self._digests[digest % _MAX_REMEMBERED] = digest


def _digest(index_entry: IndexEntry, changed: int) -> int:
    return xxh3_64_intdigest(layout.INDEX_ENTRY.pack(*index_entry), changed % 2**64)


class DecodedCache:
    """The decoded samples under one `cache_decoded` label, by item key and version."""

    def __init__(
        self,
        cache: Cache,
        label: str,
        code_digest: str,
        warn: Callable[[str], None],
        checked: Checked | None = None,
        old_digests: Sequence[str] = (),
    ) -> None:
        """An entry is a miss unless code with `code_digest`, or one of `old_digests`, made it."""
        self._cache = cache
        self._label = label
        codes = [xxh3_64_intdigest(layout.encode(text)) for text in (code_digest, *old_digests)]
        self._code = _DIGEST_KIND << 48 | codes[0] >> 16
        self._accepted = {*codes, *(_DIGEST_KIND << 48 | code >> 16 for code in codes)}
        self._warn = warn
        self._warned = False
        self._checked = checked or Checked()

    def contains(self, key: bytes, version: str | None) -> bool:
        """Whether `load` is likely to succeed. A hit is kept from eviction from now on."""
        key = layout.decoded_key(self._label, key)
        if self._cache.absent_now(key, version):
            return False
        return self._locate(key, version) is not None

    def load(self, key: bytes, version: str | None) -> tuple[memoryview, list[memoryview]] | None:
        """The pickle and its buffers. They are writable, and no write reaches the entry."""
        key = layout.decoded_key(self._label, key)
        located = self._locate(key, version)
        if located is None:
            return None
        try:
            payload, found = self._payload(key, *located)
        except OSError as error:
            self._cache.unreadable(key, error)
            return None
        if found is None or not layout.matches(version, found):
            return None
        code, count = struct.unpack_from("<QQ", payload)
        if code not in self._accepted:
            if not self._warned:
                self._warned = True
                self._warn(
                    "decode, or something that it uses, has changed since samples were cached as "
                    f"cache_decoded={self._label!r}, so they are decoded again. To keep the "
                    "results of two functions, give each a label of its own."
                )
            return None
        views, offset = [], layout.aligned(16 + 8 * count)
        for size in struct.unpack_from(f"<{count}Q", payload, 16):
            views.append(payload[offset : offset + size])
            offset += layout.aligned(size)
        return views[0], views[1:]

    def store(
        self, key: bytes, version: str | None, pickled: bytes, buffers: Sequence[memoryview]
    ) -> None:
        """Add a sample, unless the folder is full or other users could write to it."""
        key = layout.decoded_key(self._label, key)
        if not self._cache.directories or not self._private(key):
            return
        views: list[Buffer] = [pickled]
        views += [b.cast("B") if b.c_contiguous and b.nbytes else b.tobytes("A") for b in buffers]
        table = struct.pack(f"<QQ{len(views)}Q", self._code, len(views), *map(len, views))
        parts: list[Buffer] = []
        for part in (table, *views):
            parts += (part, bytes(-len(part) % layout.ALIGNMENT))
        self._cache.add([CacheEntry(key, version or "", parts, sum(map(len, parts)))])

    def _private(self, key: bytes, file: Handle | None = None) -> bool:
        """Whether only this user can write the key's folder, and `file`. Unpickling runs code."""
        directory = self._cache.directory(key)
        private = directory.private
        if file and private:
            status = os.fstat(file.fd)
            private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
        if not private and directory.locks:
            directory.warn("can be written by other users, so it is not used for cache_decoded")
        return private

    def _locate(self, key: bytes, version: str | None) -> tuple[Handle, IndexEntry] | None:
        located = self._cache.locate(key, version)
        return located if located and self._private(key, located[0]) else None

    def _payload(
        self, key: bytes, file: Handle, index_entry: IndexEntry
    ) -> tuple[memoryview, str | None]:
        """Read or map an entry. Gives its bytes, and its version or `None` if it is damaged."""
        offset, head, size = index_entry.offset, index_entry.head_size, index_entry.size
        if size < _MAPPED:
            view = _aligned_memory(size)
            return view, self._cache.read_into(view, key, file, index_entry)
        changed = os.fstat(file.fd).st_mtime_ns
        skip = offset % mmap.ALLOCATIONGRANULARITY
        record = map_file(file.fd, skip + head + size, offset=offset - skip, private=True)[skip:]
        payload = record[head:]
        known = size >= _REMEMBERED and (index_entry, changed) in self._checked
        version = layout.version_in(record[:head], key, None if known else payload)
        if version is None:
            self._cache.damaged(key, index_entry)
        elif size >= _REMEMBERED:
            self._checked.add(index_entry, changed)
        return payload, version


def _aligned_memory(size: int) -> memoryview:
    memory = np.empty(size + layout.ALIGNMENT, np.uint8)
    skip = -memory.ctypes.data % layout.ALIGNMENT
    return memory.data[skip : skip + size]
