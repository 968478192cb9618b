"""Tar shards. A plain one that is scanned is cut into blocks between samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncload._errors import DecodeError
from asyncload._sources.archives.index import ArchiveIndex, index_of
from asyncload._sources.archives.tar import BLOCK, tar_members
from asyncload._sources.reader import (
    ArchiveMember,
    MemoryReader,
    Reader,
    RemoteReader,
    ScanReader,
    check_range,
    finish,
)
from asyncload._sources.records.formats import ShardFormat, StoredBlock, endings_of, inflated
from asyncload._sources.records.index import BlockEntry, Extent, ShardIndex
from asyncload._sources.strings import offsets_of

_MAX_GAP = 8 << 20  # a larger member is stepped over, which is quicker than reading it


class Tar(ShardFormat):
    """A record is a sample as `archives` groups them, with its members' bytes by extension."""

    async def scan(self, reader: RemoteReader, block_size: int) -> ShardIndex | None:
        if endings_of(reader.info.url).codec:
            return None
        scan = ScanReader(reader, _MAX_GAP)
        try:
            members, samples = await _parse(scan, is_whole=True)
        finally:
            await scan.close()
        starts = np.array([member.start for member in members])
        if not samples.keys or (np.diff(starts) <= 0).any():  # a link is to any place
            return ShardIndex.single(reader.size, len(samples.keys))
        return ShardIndex(list(_blocks(samples, block_size)))

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        data = inflated(block)
        _, samples = finish(_parse(MemoryReader(data), is_whole=block.is_whole))
        members = iter(samples.records[["extension", "start", "length"]].tolist())
        for key, count in zip(samples.keys, samples.counts.tolist(), strict=True):
            record: dict[str, Any] = {"__key__": key}
            for _, (extension, start, length) in zip(range(count), members, strict=False):
                record[samples.extensions[extension]] = data[start : start + length]
            yield self._chosen(record, f"sample {key!r}", "__key__")


class _Ended:
    """A `Reader` of a tar and then a block of zeros. Some writers leave those out."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.size = reader.size + BLOCK * (reader.size % BLOCK == 0)

    async def read(self, start: int, length: int) -> bytes | memoryview:
        check_range(self.size, start, length)
        real = min(length, self._reader.size - start)
        data = await self._reader.read(start, real) if real > 0 else b""
        return data if real == length else bytes(data).ljust(length, b"\0")


async def _parse(reader: Reader, *, is_whole: bool) -> tuple[list[ArchiveMember], ArchiveIndex]:
    """A tar's members and samples. One with no end blocks must stop after a whole sample."""
    members = await tar_members(_Ended(reader))
    samples, end = index_of(members), max((m.start + m.length for m in members), default=0)
    check_range(reader.size, 0, end)
    is_open = is_whole and reader.size - end < BLOCK
    if is_open and len(samples.keys) > 1 and samples.counts[-1] < samples.counts[:-1].min():
        raise DecodeError(f"it is truncated: it stops within the sample {samples.keys[-1]!r}")
    return members, samples


def _blocks(samples: ArchiveIndex, block_size: int) -> Iterator[BlockEntry]:
    """Cut where every member so far belongs to an earlier sample than every member to come."""
    starts, lengths = samples.records["start"], samples.records["length"]
    firsts = offsets_of(samples.counts)[:-1]
    ends = np.maximum.accumulate(np.maximum.reduceat(starts + lengths + -lengths % BLOCK, firsts))
    clear = np.append(ends[:-1] < starts[firsts[1:]], False)
    start = before = 0
    for last in np.flatnonzero(clear).tolist():
        if (end := ends.item(last)) - start >= block_size:
            yield BlockEntry(last + 1 - before, before, [Extent(start, end - start)])
            start, before = end, last + 1
    yield BlockEntry(len(ends) - before, before, [Extent(start, ends.item(-1) - start)])
