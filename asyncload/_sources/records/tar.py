"""Tar shards. A plain one that is scanned is cut into blocks between samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncload._sources.archives.index import ArchiveIndex, index_of
from asyncload._sources.archives.tar import BLOCK, tar_members
from asyncload._sources.reader import MemoryReader, RemoteReader, ScanReader, finish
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
            members = await tar_members(scan)
        finally:
            await scan.close()
        samples = index_of(members)
        starts = np.array([member.start for member in members])
        if not samples.keys or (np.diff(starts) <= 0).any():  # a hard link looks back
            return ShardIndex.single(reader.size, len(samples.keys))
        return ShardIndex(list(_blocks(samples, block_size)))

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        data = inflated(block) if block.is_whole else block.data + bytes(BLOCK)
        if not data:
            return
        samples = index_of(finish(tar_members(MemoryReader(data))))
        members = iter(samples.records[["extension", "start", "length"]].tolist())
        for key, count in zip(samples.keys, samples.counts.tolist(), strict=True):
            record: dict[str, Any] = {"__key__": key}
            for _, (extension, start, length) in zip(range(count), members, strict=False):
                record[samples.extensions[extension]] = data[start : start + length]
            yield self._chosen(record, f"sample {key!r}", "__key__")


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
