"""Counting, checking and emptying cache folders. All are safe while jobs are using them."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from xxhash import xxh3_64, xxh3_64_intdigest

from asyncload._cache import layout
from asyncload._cache.filler import Filler
from asyncload._cache.handles import Handle
from asyncload._cache.index import Index
from asyncload._cache.layout import Slot
from asyncload._cache.shelf import Shelf

_CHUNK = 8 << 20


@dataclass
class Summary:
    entries: int = 0
    bytes: int = 0
    bytes_in_use: int = 0


def summarise(shelf: Shelf) -> Summary:
    segments = shelf.segments()
    live = {segment.number for segment in segments}
    index = shelf.open_index()
    return Summary(
        entries=sum(slot[2] in live for slot in index.slots()) if index else 0,
        bytes=sum(segment.size for segment in segments) + (index.size if index else 0),
        bytes_in_use=sum(segment.size for segment in segments if shelf.in_use(segment.number)),
    )


def verify(filler: Filler, progress: Callable[[int], object]) -> tuple[int, int]:
    """Count sound and damaged entries, and drop the damaged. A lost index is rebuilt first."""
    shelf = filler.shelf
    if not shelf.open_index() and not shelf.refusal:
        with filler.locked():
            pass
        filler.reindex()
    live = shelf.numbers()
    slots = [slot for slot in shelf.index.slots() if slot[2] in live] if shelf.index else []
    slots.sort(key=lambda slot: slot[2:4])
    sound = damaged = 0
    file = None
    for slot in slots:
        path = shelf.segment_path(slot[2])
        try:
            file = file if file and file.path == path else Handle(path, os.O_RDONLY)
        except FileNotFoundError:
            continue  # evicted meanwhile
        if _whole(file, slot):
            sound += 1
            progress(slot[4] + slot[5])
        else:
            damaged += 1
            filler.forget(slot)
    return sound, damaged


def clear(filler: Filler, progress: Callable[[int], object]) -> None:
    """Remove every entry. The empty lock files stay, since running jobs hold them."""
    shelf = filler.shelf
    with filler.locked() as locks:
        Index.create(os.path.join(shelf.path, "index"), shelf.mode)
        for segment in shelf.segments():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(shelf.segment_path(segment.number))
            progress(segment.size)
        os.ftruncate(locks.fd, 0)  # the running total, which the next writer counts afresh


def _whole(file: Handle, slot: Slot) -> bool:
    short, tag, _, offset, head, size = slot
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
