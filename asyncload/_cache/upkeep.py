"""Counting, checking and emptying cache folders. All are safe while jobs are using them."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from xxhash import xxh3_64, xxh3_64_intdigest

from asyncload._cache import layout
from asyncload._cache.directory import CacheDir
from asyncload._cache.handles import Handle
from asyncload._cache.index import CacheIndex
from asyncload._cache.layout import IndexEntry
from asyncload._cache.writer import CacheWriter

_CHUNK = 8 << 20


@dataclass
class CacheUsage:
    """What one cache folder holds."""

    entries: int = 0
    bytes: int = 0
    bytes_in_use: int = 0


def summarise(directory: CacheDir) -> CacheUsage:
    segments = directory.segments()
    live = {segment.number for segment in segments}
    index = directory.open_index()
    return CacheUsage(
        entries=sum(index_entry[2] in live for index_entry in index.entries()) if index else 0,
        bytes=sum(segment.size for segment in segments) + (index.size if index else 0),
        bytes_in_use=sum(segment.size for segment in segments if directory.in_use(segment.number)),
    )


def verify(writer: CacheWriter, progress: Callable[[int], object]) -> tuple[int, int]:
    """Count sound and damaged entries, and drop the damaged. A lost index is rebuilt first."""
    directory = writer.directory
    if not directory.open_index() and not directory.refusal:
        with writer.locked():
            pass
        writer.reindex()
    live = directory.numbers()
    index_entries = (
        [index_entry for index_entry in directory.index.entries() if index_entry[2] in live]
        if directory.index
        else []
    )
    index_entries.sort(key=lambda index_entry: index_entry[2:4])
    sound = damaged = 0
    file = None
    for index_entry in index_entries:
        path = directory.segment_path(index_entry[2])
        try:
            file = file if file and file.path == path else Handle(path, os.O_RDONLY)
        except FileNotFoundError:
            continue  # evicted meanwhile
        if _whole(file, index_entry):
            sound += 1
            progress(index_entry[4] + index_entry[5])
        else:
            damaged += 1
            writer.forget(index_entry)
    return sound, damaged


def clear(writer: CacheWriter, progress: Callable[[int], object]) -> None:
    """Remove every entry. The empty lock files stay, since running jobs hold them."""
    directory = writer.directory
    with writer.locked() as locks:
        CacheIndex.create(os.path.join(directory.path, "index"), directory.mode)
        for segment in directory.segments():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(directory.segment_path(segment.number))
            progress(segment.size)
        os.ftruncate(locks.fd, 0)  # the running total, which the next writer counts afresh


def _whole(file: Handle, index_entry: IndexEntry) -> bool:
    short, tag, _, offset, head, size = index_entry
    end = offset + head + size
    if not layout.ALIGNMENT <= head <= layout.LONGEST_HEAD or end > os.fstat(file.fd).st_size:
        return False
    hasher = xxh3_64()
    try:
        data = os.pread(file.fd, head, offset)
        for at in range(offset + head, end, _CHUNK):
            hasher.update(os.pread(file.fd, min(_CHUNK, end - at), at))
    except OSError:
        return False
    checksum, key, _, _ = layout.HEADER.unpack_from(data)
    version = layout.version_in(data, key, None)
    if version is None or (key[:8], layout.tag(version)) != (short, tag):
        return False
    return bool(checksum == xxh3_64_intdigest(data[8:], hasher.intdigest()))
