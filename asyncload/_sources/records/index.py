"""Where the records are: the blocks of one shard, and those of a whole source."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncload._errors import redact
from asyncload._sources.storable import Rebuilt
from asyncload._sources.strings import fingerprint_of, offsets_of, scalars
from asyncload._sources.table import EpochKey, Span
from asyncload._storage.base import Info

VERSION = 1  # of a shard's index in the cache
_SAVED_VERSION = 2  # of records in a saved source. The second has Hive's partitions.

MAX_BLOCK = 4_000_000_000  # bytes, stored or unpacked; a worker holds a whole block at once
ESTIMATE_BOUND = 1.5  # the factor by which a shard's count may differ from its estimate
_MAX_READ = 8_000_000  # a longer range is fetched over several connections


class Extent(NamedTuple):
    """Some bytes of a shard. The last three fields describe a column chunk of Parquet."""

    start: int
    length: int
    leaf: int = 0
    values: int = 0
    codec: int = 0


class BlockEntry(NamedTuple):
    """One block of a shard."""

    records: int
    before: int  # the rows or lines that come before it in the shard
    extents: list[Extent]


class ShardIndex(NamedTuple):
    """The blocks of one shard."""

    blocks: list[BlockEntry]
    head: str = ""  # what its format needs to read any block, such as the schema
    columns: list[str] | None = None  # all that it has, if its format says
    estimated: bool = False

    @classmethod
    def single(cls, size: int, records: int, *, estimated: bool = False) -> "ShardIndex":
        """A shard that is all one block."""
        return cls([BlockEntry(records, 0, [Extent(0, size)])], estimated=estimated)

    @property
    def records(self) -> int:
        return sum(block.records for block in self.blocks)

    def dumps(self) -> bytes:
        return json.dumps([VERSION, self.blocks, self.head, self.columns]).encode()

    @classmethod
    def loads(cls, data: bytes) -> "ShardIndex | None":
        """Read what `dumps` wrote. Anything else gives `None`, and the shard is counted again."""
        try:
            version, blocks, head, columns = json.loads(data)
            entries = [
                BlockEntry(n, at, [Extent(*e) for e in extents]) for n, at, extents in blocks
            ]
        except (ValueError, TypeError):
            return None
        return cls(entries, head, columns) if version == VERSION else None


class ShardFile(NamedTuple):
    url: str
    size: int
    listed: str | None
    if_match: str | None
    head: int  # its place in `BlockIndex.heads`
    estimated: bool


class RecordRef(NamedTuple):
    """Stands for a record in a `SpanTable`."""

    blocks: "BlockIndex"
    block: int
    row: int


class BlockIndex(Rebuilt):
    """The blocks of all shards, which is a record source's span table.

    Block `n` is in `shards[homes[n]]`, and is made of `extents[firsts[n]:firsts[n + 1]]`.
    """

    kind = "records.blocks"

    def __init__(
        self,
        shards: list[tuple[Any, ...]],
        heads: list[str],
        arrays: dict[str, NDArray[np.int64]],
        window: int,
        version: int = _SAVED_VERSION,
    ) -> None:
        if version > _SAVED_VERSION:
            raise ValueError(f"its records are of version {version}: upgrade asyncload")
        self._shards, self.heads, self._arrays, self.window = shards, heads, arrays, window
        self.counts, self.starts, self.stored = arrays["counts"], arrays["starts"], arrays["stored"]
        self._homes, self._firsts = scalars(arrays["homes"]), scalars(arrays["firsts"])

    @classmethod
    def of(cls, infos: list[Info], indexes: list[ShardIndex], window: int) -> "BlockIndex":
        heads: dict[str, int] = {}
        shards: list[tuple[Any, ...]] = []
        rows, extents = [], []
        for number, (info, index) in enumerate(zip(infos, indexes, strict=True)):
            head = heads.setdefault(index.head, len(heads))
            shards.append((info.url, info.size, info.version, info.version, head, index.estimated))
            for count, before, parts in index.blocks:
                if count:
                    rows.append((number, count, before, len(parts), sum(p.length for p in parts)))
                    extents += parts
        homes, counts, before, lengths, stored = np.array(rows, np.int64).T.copy()
        arrays = {"homes": homes, "counts": counts, "before": before, "stored": stored}
        arrays |= {"starts": offsets_of(counts), "firsts": offsets_of(lengths)}
        return cls(shards, list(heads), arrays | {"extents": np.array(extents, np.int64)}, window)

    def state(self) -> dict[str, Any]:
        fields = {"shards": self._shards, "heads": self.heads, "arrays": self._arrays}
        return fields | {"window": self.window, "version": _SAVED_VERSION}

    def unlisted(self) -> "BlockIndex":
        shards = [(url, size, None, *rest) for url, size, _, *rest in self._shards]
        index: BlockIndex = self.replace(shards=shards)
        return index

    def fingerprint(self) -> str:
        urls = [redact(url) for url, *_ in self._shards]
        return fingerprint_of("records", urls, self._arrays["homes"], self.counts, self.stored)

    def contents(self) -> str:
        """A fingerprint that is the same however the shards are cut into blocks."""
        shards = [(redact(url), size) for url, size, *_ in self._shards]
        return fingerprint_of("records", shards, self._totals())

    def spans(self, indices: Sequence[int], epoch_key: EpochKey) -> list[Any]:
        wanted = np.array(indices, np.int64)
        blocks = self.starts.searchsorted(wanted, "right") - 1
        pairs = zip(blocks.tolist(), (wanted - self.starts[blocks]).tolist(), strict=True)
        return [RecordRef(self, block, row) for block, row in pairs]

    def shard(self, block: int) -> ShardFile:
        return ShardFile(*self._shards[self._homes[block]])

    def home(self, block: int) -> int:
        """The number of a block's shard."""
        return int(self._homes[block])

    def stand_in(self, block: int) -> int:
        """The block that fills the places of an estimated one that proves to have no records.

        It is the next that is expected to have enough.
        """
        following = np.roll(np.arange(len(self.counts)), -block)[1:]
        enough = following[self.counts[following] * ESTIMATE_BOUND >= self.counts[block]]
        return int([*enough[:1], *following[:1], block][0])

    def entry(self, block: int) -> BlockEntry:
        extents = self._arrays["extents"][self._firsts[block] : self._firsts[block + 1]].tolist()
        before = self._arrays["before"].item(block)
        return BlockEntry(self.counts.item(block), before, [Extent(*e) for e in extents])

    def reads(self, block: int, extents: list[Extent] | None = None) -> list[Span]:
        """The ranges to fetch for a block, or for only some of its extents."""
        url, size, listed, if_match, *_ = self.shard(block)
        return spans_of(url, size, listed, if_match, extents or self.entry(block).extents)

    def counts_by_url(self) -> dict[str, tuple[int, bool]]:
        """Each shard's count, and whether that is an estimate."""
        shards = zip((ShardFile(*s) for s in self._shards), self._totals().tolist(), strict=True)
        return {redact(shard.url): (total, shard.estimated) for shard, total in shards}

    def _totals(self) -> NDArray[np.int64]:
        totals = np.zeros(len(self._shards), np.int64)
        np.add.at(totals, self._arrays["homes"], self.counts)
        return totals

    @property
    def any_estimated(self) -> bool:
        return any(ShardFile(*shard).estimated for shard in self._shards)


def spans_of(
    url: str, size: int, listed: str | None, if_match: str | None, extents: list[Extent]
) -> list[Span]:
    return [
        (url, at, min(_MAX_READ, start + length - at), size, listed, if_match)
        for start, length, *_ in extents
        for at in range(start, start + length, _MAX_READ)
    ]


def is_near(count: int, estimate: int) -> bool:
    """Whether an estimate is within its bound. Being out by one record always is."""
    low, high = sorted((count, estimate))
    return high <= max(low + 1, low * ESTIMATE_BOUND)


def actual_row(row: int, promised: int, held: int, epoch: int) -> int:
    """Which of a block's `held` records serves as this one of the `promised`.

    They differ if the count was estimated. Each epoch then goes on from where the last stopped,
    so that other records are left out or repeated.
    """
    return (epoch * promised + row) % held
