"""The records of many shards as items."""

import copy
import functools
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncload._errors import DecodeError
from asyncload._order.options import is_torch, layers
from asyncload._order.plan import Grouping, Groups
from asyncload._sources.compact import column_of
from asyncload._sources.listing import for_each
from asyncload._sources.reader import naming
from asyncload._sources.records.formats import (
    BadRecord,
    JsonLines,
    ShardFormat,
    StoredBlock,
    Tar,
    UserFormat,
    with_torch_seeded,
)
from asyncload._sources.records.index import (
    ESTIMATE_BOUND,
    BlockEntry,
    BlockIndex,
    RecordRef,
    is_near,
)
from asyncload._sources.records.shards import Partitions, values_at, with_partitions
from asyncload._sources.table import EpochKey, Span, SpanTable, Table, asking_options
from asyncload._sources.views import ConsecutiveGroups, Routed
from asyncload._storage.base import Backend, Read

OWN_FORMAT = "read="
_COLUMN_BYTES = 256_000_000  # stored bytes that `column` fetches at once


def format_of(
    name: str, columns: list[str] | None, read: Any = None, in_path: Collection[str] = ()
) -> ShardFormat:
    if name == OWN_FORMAT:
        if read is None:
            raise TypeError(
                "these records were made by read=, and a saved source holds no code. To use their "
                "counts, call records(pattern, read=..., counts=Source.load(url))"
            )
        return UserFormat(read)
    if name in ("jsonl", "tar"):
        return (Tar if name == "tar" else JsonLines)(columns, in_path)
    try:
        from asyncload._sources.records import arrow, parquet
    except ImportError as error:
        raise ImportError("Parquet and Arrow shards need pyarrow: pip install pyarrow") from error
    return (parquet.Parquet if name == "parquet" else arrow.ArrowIpc)(columns, in_path)


class RecordTable(Table):
    """The pipeline unpacks its blocks. `item` and `column` fetch what they need themselves."""

    kind = "records"

    def __init__(
        self,
        blocks: BlockIndex,
        format: str,
        columns: list[str] | None,
        read: Callable[[Any], Any] | None = None,
        partitions: Partitions | None = None,
        read_digest: str = "",
    ) -> None:
        """`read_digest` is taken before `read` has run, as that may change the objects it holds."""
        self.blocks, self.format, self.columns, self.read = blocks, format, columns, read
        self.partitions, self.read_digest = partitions or {}, read_digest
        self._latest: tuple[int, list[Any]] = -1, []  # a block's number and its records

    def state(self) -> dict[str, Any]:
        fields = {"blocks": self.blocks, "format": self.format, "columns": self.columns}
        return fields | {"partitions": self.partitions}

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.blocks, self.format, self.columns, self.read
        return RecordTable, (*fields, self.partitions, self.read_digest)

    def __len__(self) -> int:
        return int(self.blocks.starts[-1])

    def fingerprint(self) -> str:
        return self.blocks.fingerprint()

    def unlisted(self) -> Table:
        twin = copy.copy(self)
        twin.blocks = self.blocks.unlisted()
        return twin

    def is_estimated(self) -> bool:
        return self.blocks.any_estimated

    def span_table(self) -> SpanTable:
        return self.blocks

    def grouping(self) -> Grouping:
        return Grouping(functools.partial(_groups, self.blocks), self.blocks.window)

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        [(_, block, row)] = self.blocks.spans([index], epoch_key)
        number, held = self._latest
        if number != block:
            [held] = self._read_blocks([block], self.columns)
            if not held:
                [held] = self._read_blocks([self.blocks.stand_in(block)], self.columns)
                with naming(self.blocks.shard(block).url):
                    self.check_stand_in(block, len(held))
            self._latest = block, held
        with naming(self.blocks.shard(block).url):
            return usable(held[row % len(held)])

    def column(self, name: str) -> NDArray[Any]:
        if self.blocks.any_estimated:
            raise TypeError("estimated records have no columns, because they change each epoch")
        first = self.item(0, (0, 0))
        if name not in (names := list(first) if isinstance(first, Mapping) else []):
            raise ValueError(f"there is no column {name!r}; the columns are {names!r:.500}")
        turns = np.cumsum(self.blocks.stored) // _COLUMN_BYTES
        arrays = []
        for numbers in np.split(np.arange(len(turns)), np.flatnonzero(np.diff(turns)) + 1):
            blocks = numbers.tolist()
            for block, held in zip(blocks, self._read_blocks(blocks, [name]), strict=True):
                with naming(self.blocks.shard(block).url):
                    values = [_field(usable(record), name) for record in held]
                arrays.append(column_of(values).array(len(values)))
        return np.concatenate(arrays)

    def readers(self) -> list[Callable[[Any], Any]]:
        return [self.read] if self.read else []

    def contents(self) -> str:
        return self.blocks.contents()

    def read_digests(self) -> list[str]:
        return [self.read_digest]

    def check_usable(self, *, cache_decoded: str | None, sampler: Any) -> None:
        """Raise now what would otherwise fail every block of a dataset."""
        format_of(self.format, self.columns, self.read)
        if cache_decoded:
            raise ValueError(
                "cache_decoded cannot be used with records, which are fetched and cached by the "
                "block. Leave it out: cache_dir alone keeps the blocks"
            )
        blind = "BatchSampler", "SequentialSampler", "RandomSampler", "DistributedSampler"
        if self.is_estimated() and not all(
            any(is_torch(layer, name) for name in blind) for layer in layers(sampler)
        ):
            raise TypeError(
                "this sampler cannot be used with estimated records, because an index names "
                "another record each epoch. Use shuffle=True, or leave counts= out"
            )

    def unpack(
        self, block: int, data: bytes, progress: Callable[[int], None]
    ) -> Generator[Any, None, None]:
        """The records in a block's fetched bytes. A `DecodeError` says where it is in its shard."""
        form = format_of(self.format, self.columns, self.read, self.partitions)
        return self._unpack(form, block, self.blocks.entry(block), data, progress)

    def check_stand_in(self, block: int, held: int) -> None:
        """Refuse to fill the places of an empty block from one that has too few records."""
        promised = self.blocks.counts.item(block)
        if not held or (held < promised and not is_near(held, promised)):
            raise DecodeError(self._miscount(0, promised, estimated=True))

    def _unpack(
        self,
        form: ShardFormat,
        block: int,
        entry: BlockEntry,
        data: bytes,
        progress: Callable[[int], None] = lambda size: None,
    ) -> Generator[Any, None, None]:
        shard, held = self.blocks.shard(block), 0
        head, is_whole = self.blocks.heads[shard.head], len(data) == shard.size
        in_path = values_at(self.partitions, self.blocks.home(block))
        try:
            for record in form.unpack(
                StoredBlock(shard.url, entry, head, data, is_whole, progress)
            ):
                held += 1
                yield with_partitions(record, in_path, form.columns)
            if held != entry.records and not (
                shard.estimated and (not held or is_near(held, entry.records))
            ):
                raise DecodeError(self._miscount(held, entry.records, shard.estimated))
        except DecodeError as error:
            raise DecodeError(f"{form.where(entry)}: {error}") from error

    def _miscount(self, held: int, promised: int, estimated: bool) -> str:
        fix = "Correct counts= or the sidecar file that gave the count"
        if estimated:
            fix = (
                f"An estimate may be out by a factor of {ESTIMATE_BOUND} at most, since records "
                "are not streamed: each shard must fill the steps that were planned for it. Leave "
                "counts= out, so that every shard is counted, or use stream(), which counts nothing"
            )
        elif self.read:
            fix = (
                "read= must yield the same records every time. If it has changed, correct counts=, "
                "or count again with another cache_dir"
            )
        return f"it holds {held:,} records, where {promised:,} were expected. {fix}"

    def _read_blocks(self, blocks: list[int], columns: list[str] | None) -> Iterator[list[Any]]:
        """Fetch some blocks at once, outside any pipeline, and unpack them in turn."""
        from asyncload._storage import sync

        form, index = format_of(self.format, columns, self.read, self.partitions), self.blocks
        entries = [form.narrowed(index.entry(n), index.heads[index.shard(n).head]) for n in blocks]
        spans = [index.reads(n, entry.extents) for n, entry in zip(blocks, entries, strict=True)]
        fetched = sync.run(
            lambda storage: for_each(spans, functools.partial(fetch, storage)), asking_options.get()
        )
        for block, entry, data in zip(blocks, entries, fetched, strict=True):
            with naming(index.shard(block).url):
                held = with_torch_seeded(lambda: list(self._unpack(form, block, entry, data)))  # noqa: B023
            yield held


def _groups(blocks: BlockIndex, epoch_key: EpochKey) -> Groups:
    return ConsecutiveGroups(blocks.counts, blocks.stored)


def usable(record: Any) -> Any:
    """The record, or the error that it stands for."""
    if type(record) is BadRecord:
        raise DecodeError(record.reason)
    return record


def _field(record: Any, name: str) -> Any:
    if not isinstance(record, Mapping) or name not in record:
        raise DecodeError(f"a record that read= gave is not a dict with the key {name!r}")
    return record[name]


async def fetch(storage: Backend, spans: Sequence[Span]) -> bytes:
    """The bytes of some spans, end to end."""
    reads = [Read(*span) for span in spans]
    await for_each(reads, storage.read)
    return b"".join(read.buffer.view for read in reads if read.buffer)


def record_tables(table: Table) -> list[RecordTable]:
    """Those that a table stands on."""
    below = [found for base in table.bases() for found in record_tables(base)]
    return [table] if isinstance(table, RecordTable) else below


def reads_of(table: Table) -> Iterator[Span]:
    """Every range that an epoch of a source with records reads, each block's once."""
    grouping, spans, seen = table.grouping(), table.span_table(), set[tuple[BlockIndex, int]]()
    assert grouping and spans
    groups = grouping.at((0, 0))
    for group, (count, stored) in enumerate(zip(groups.counts, groups.stored, strict=True)):
        members = np.arange(1 if stored else count)
        for found in spans.spans(groups.indices(members * 0 + group, members).tolist(), (0, 0)):
            if not isinstance(found, RecordRef):
                yield from found
            elif (key := (found.blocks, found.block)) not in seen:
                seen.add(key)
                yield from found.blocks.reads(found.block)


def block_of(table: Table, index: int, epoch_key: EpochKey) -> tuple[RecordTable, int]:
    """The table and the block that hold a record."""
    while isinstance(table, Routed):
        part, index = table.route.locate(index, epoch_key)
        table = table.parts[part]
    assert isinstance(table, RecordTable)
    return table, table.blocks.spans([index], epoch_key)[0].block
