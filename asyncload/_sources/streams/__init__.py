"""`stream` and `pack`: sources that are read in lanes and chunks, with nothing counted.

lanes.py    which records a lane has in a lap, and cutting them into chunks
blocks.py   each format of shard, read a block at a time
"""

import bisect
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from asyncload._arguments import check_options, check_takes_one, flag, parse_size, whole
from asyncload._errors import DecodeError, redact, show
from asyncload._order.lanes import Buckets, StreamMixture, StreamSource
from asyncload._sources.listing import Options
from asyncload._sources.reader import RemoteReader
from asyncload._sources.records import Path, checked_arguments, find_shards_and_format
from asyncload._sources.records.counting import check_may_have_no_bytes
from asyncload._sources.records.formats import ShardFormat
from asyncload._sources.records.shards import Shard, typed
from asyncload._sources.records.table import format_of
from asyncload._sources.source import Source, as_source, shared_options, source_of, table_of
from asyncload._sources.streams.lanes import ChunkSize, Items, Shards
from asyncload._sources.strings import fingerprint_of
from asyncload._sources.table import EpochKey, Span, SpanTable, Table

if TYPE_CHECKING:
    from asyncload._storage.router import Storage

Process = Callable[[Iterator[Any]], Iterable[Any]]

# Saved states rely on these. A chunk of text is tokenised in a fraction of a second, and one of
# images still has enough of them to shuffle.
_AUTO = ChunkSize(least=500_000, records=128, most=16_000_000, smaller=3)
# Sorting leaves little padding only if a chunk fills a dozen batches or more.
_AUTO_FOR_BUCKETS = ChunkSize(least=16_000_000, records=2048, most=128_000_000)
_BYTES_FOR_EACH_PLACE = 256  # of a packed sequence: a chunk of text then fills about 64
_MAX_CHUNK = 1_000_000_000
_MAX_LANES = 1 << 16
_MAX_LENGTH = 1 << 26  # one such sequence nearly fills a chunk
_MAX_OPENED = 64  # shards, in looking for one that has rows
_IGNORED = -100  # the label that torch's and transformers' losses leave out


class StreamPart(NamedTuple):
    """One source of a stream."""

    records: Shards | Items
    process: Process | None
    chunk_bytes: int | None  # `None` for "auto"
    weight: Fraction = Fraction(1)


@dataclasses.dataclass(frozen=True, repr=False)
class Stream:
    """What `stream` gives, and `mix` of any list with one in it. It is for `AsyncDataset`."""

    parts: tuple[StreamPart, ...]
    lanes: int | None
    storage_options: Options

    def __repr__(self) -> str:
        return f"<asyncload stream of {', '.join(str(part.records) for part in self.parts)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (_unlisted(self.parts), self.lanes, self.storage_options)

    def __bool__(self) -> bool:
        return True

    def __len__(self, *_: Any) -> NoReturn:
        raise TypeError(
            "a stream has no length or index. Read it with AsyncDataset(stream), change its "
            "records in its process function, and join it to others with asyncload.mix"
        )

    __iter__ = __getitem__ = __add__ = __radd__ = __len__


def stream(
    source: Path | Sequence[Path] | Source,
    process: Process | None = None,
    *,
    columns: Sequence[str] | None = None,
    read: Callable[[BinaryIO], Iterable[Any]] | None = None,
    chunk_bytes: int | str = "auto",
    lanes: int | Literal["auto"] = "auto",
    storage_options: Options = None,
) -> Stream:
    """Records that may be filtered, split or packed as they are read. Nothing is counted.

    A stream has no length or index. With `shuffle=True` it is endless, and resumes exactly at
    another world size. Without, it is one pass, in the files' order on one rank, and a mix
    interleaves its sources by weight until each has ended.

    Args:
        source: Shards of Parquet, Arrow, JSON Lines or tar, named as for `records`; or a `Source`.
        process: Gets an iterator over one chunk's records, or items with their bytes, and yields
            any number of samples. It runs in a worker, seeded by the chunk and the lap, and must
            give the same samples every time. `decode` then gets each.
        columns: The columns, keys or extensions to keep. Of Parquet, no others are fetched.
        read: Yields the records of one shard, given it as a decompressed binary file.
        chunk_bytes: The size of a chunk's records in memory. Samples are shuffled, packed and
            bucketed within a chunk. `"auto"` takes at least 0.5 MB, or for `pack` 256 bytes for
            each token of `length`, and goes on to 128 records or 16 MB. A lane's first three chunks
            are smaller, to start sooner. With `Buckets` it takes at least 16 MB, and goes on to
            2,048 records or 128 MB.
        lanes: How many sequences of samples the ranks share, and so the most ranks that a run can
            have. `"auto"` is twice the world size, or the next multiple of the world size from 8
            on. A state keeps it. Without `shuffle`, each rank has one lane.
        storage_options: Credentials and settings, as fsspec spells them.
    """
    if process is pack:  # type: ignore[comparison-overlap]
        raise TypeError("call pack to make the process, as in stream(source, pack(encode, 4096))")
    if process is not None:
        check_takes_one("process", process, "an iterator")
    check_not_pack(read=read)
    size = None if chunk_bytes == "auto" else parse_size("chunk_bytes", chunk_bytes)
    if size and size > _MAX_CHUNK:
        raise ValueError(f"chunk_bytes must be at most 1 GB, got {chunk_bytes!r}")
    count = None if lanes == "auto" else whole("lanes", lanes)
    if count and count > _MAX_LANES:
        raise ValueError(f"lanes must be at most {_MAX_LANES:,}, got {lanes!r}")
    options = check_options(storage_options)
    if isinstance(source, Stream):
        raise TypeError("a stream cannot be streamed again. Do both steps in one process function")
    records: Shards | Items
    if isinstance(source, Source):
        if columns is not None or read is not None:
            raise ValueError("columns and read are for shards. Give stream() their pattern")
        items = as_source(source, options)
        records, options = _items(table_of(items)), shared_options([items])
    else:
        for part in source if isinstance(source, list | tuple) else [source]:
            if not isinstance(part, str | os.PathLike):
                raise TypeError(
                    f"stream takes patterns of shards or one Source, not {part!r:.100}. Join "
                    "sources or streams with asyncload.mix, and give items as Source(items)"
                )
        records = _shards(*checked_arguments(source, columns, read), read, options)
    return Stream((StreamPart(records, process, size),), count, options)


def _items(table: Table) -> Items:
    if not len(table):
        raise ValueError("the source has no items")
    if table.is_estimated():
        raise TypeError("estimated records cannot be streamed. Give stream() their pattern")
    table.check_usable(cache_decoded=None, sampler=None)
    return Items(table)


def _shards(patterns: list[str], columns: list[str] | None, read: Any, options: Options) -> Shards:
    from asyncload._storage import sync

    async def find(storage: "Storage") -> Any:
        shards, name, texts = await find_shards_and_format(
            storage, patterns, columns, own_format=bool(read)
        )
        form = format_of(name, columns, read, texts)  # a missing pyarrow shows now
        writer = await _writer(storage, form, shards) if texts and name == "parquet" else ""
        return shards, name, typed(texts, writer)

    shards, name, partitions = sync.run(find, options)
    for shard in shards:
        if not shard.info.size:
            check_may_have_no_bytes(shard.info)
        elif shard.info.size < 0:
            raise DecodeError(
                f"the size of {show(shard.info.url)} is not known, and a stream needs it. Serve it "
                "with a Content-Length",
                url=redact(shard.info.url),
            )
    if not any(shard.info.size for shard in shards):
        raise DecodeError(f"there are no records in {show(patterns[0])}", url=redact(patterns[0]))
    return Shards([shard.info for shard in shards], name, columns, read, partitions)


async def _writer(storage: "Storage", form: ShardFormat, shards: list[Shard]) -> str:
    """That of the first shard with rows, which decides the types of the columns in paths."""
    for shard in shards[:_MAX_OPENED]:
        with contextlib.suppress(DecodeError):  # it is reported when its turn comes
            if (found := await form.scan(RemoteReader(storage, shard.info), 0)) and found.records:
                return form.writer(found.head)
    return ""


def mixed(sources: Sequence[Any], weights: list[Fraction], storage_options: Options) -> Stream:
    """The stream for a `mix` with one in it. A mix within it shares its own weight."""
    streams = [
        s if isinstance(s, Stream) else stream(Source(s, storage_options=storage_options))
        for s in sources
    ]
    parts = [
        part._replace(weight=part.weight * weight / sum(weights))
        for each, weight in zip(streams, weights, strict=True)
        for part in each.parts
    ]
    if len(lanes := {each.lanes for each in streams if each.lanes}) > 1:
        raise ValueError(f"a mix has one number of lanes, and these streams have {sorted(lanes)}")
    table = StreamTable(tuple(parts), None, None)
    options = check_options(storage_options) or shared_options(
        [source_of(table, each.storage_options) for each in streams]
    )
    return Stream(tuple(parts), max(lanes, default=None), options)


def _unlisted(parts: Sequence[StreamPart]) -> tuple[StreamPart, ...]:
    return tuple(part._replace(records=part.records.unlisted()) for part in parts)


class StreamSpans:
    """The span table of a stream, whose samples have no files of their own."""

    def spans(self, indices: Sequence[int], epoch_key: EpochKey) -> list[Sequence[Span]]:
        return [()] * len(indices)


class StreamTable(Table):
    """A stream as a dataset and its workers hold it. It has no items to look up."""

    def __init__(
        self, parts: tuple[StreamPart, ...], lanes: int | None, buckets: Buckets | None
    ) -> None:
        self.parts, self.lanes, self.buckets = parts, lanes, buckets

    def __len__(self) -> int:
        return 0

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        raise TypeError("a stream has no indices")

    def fingerprint(self) -> str:
        return fingerprint_of([part.records.contents() for part in self.parts])

    def chunk_size(self, part: StreamPart) -> ChunkSize:
        if part.chunk_bytes:
            return ChunkSize(part.chunk_bytes, 0, part.chunk_bytes)
        size = _AUTO_FOR_BUCKETS if self.buckets else _AUTO
        if isinstance(part.process, _Pack):  # each chunk's last sequence is padded
            least = min(_MAX_CHUNK, max(size.least, part.process.length * _BYTES_FOR_EACH_PLACE))
            return size._replace(least=least, most=max(least, size.most))
        return size

    def sources(self) -> StreamMixture:
        sources = []
        for part in self.parts:
            packing = repr(part.process) if isinstance(part.process, _Pack) else ""
            columns = part.records.columns if isinstance(part.records, Shards) else None
            layout = fingerprint_of(repr((*self.chunk_size(part), packing, columns, self.buckets)))
            sources.append(StreamSource(part.weight, part.records.contents(), layout))
        return StreamMixture(sources, self.lanes)

    def span_table(self) -> SpanTable:
        return StreamSpans()

    def bases(self) -> Sequence[Table]:
        return [part.records.table for part in self.parts if isinstance(part.records, Items)]

    def readers(self) -> list[Callable[[Any], Any]]:
        own: list[Any] = [self.buckets and self.buckets.key, *(part.process for part in self.parts)]
        own += [part.records.read for part in self.parts if isinstance(part.records, Shards)]
        return [*filter(None, own), *super().readers(), *super().user_objects()]

    def unlisted(self) -> Table:
        return StreamTable(_unlisted(self.parts), self.lanes, self.buckets)

    def check_usable(self, *, cache_decoded: str | None, sampler: Any) -> None:
        if cache_decoded:
            raise ValueError(
                "cache_decoded cannot be used with a stream, whose samples have no identity to be "
                "kept under. Leave it out: cache_dir alone keeps the shards"
            )

    def checkpoint_marks(self) -> str:
        return ""


def pack(
    encode: Callable[[Any], Sequence[int] | None], length: int, *, pad: int = 0, split: bool = True
) -> Process:
    """A `process` for `stream` that packs documents into sequences of one length.

    Each sample has `input_ids`, `position_ids` and `labels`. Positions restart at each document,
    and at each piece of one that is cut. Labels are the tokens, unshifted as `transformers`
    expects, with -100 at each restart and on padding. A chunk's last sequence is padded, so no
    token is lost.

    Args:
        encode: Gives a record's token ids, with any end-of-text token, or `None` to leave it out.
        length: The tokens in a sequence.
        pad: The token id to pad with.
        split: `False` keeps documents whole, by best fit, and cuts only those that are too long.
    """
    check_takes_one("encode", encode, "one record")
    if whole("length", length) > _MAX_LENGTH:  # as a tokenizer's `model_max_length` often is
        raise ValueError(f"length must be at most {_MAX_LENGTH:,} tokens, got {length!r}")
    if whole("pad", pad, least=0) >= 1 << 63:
        raise ValueError(f"pad must be a token id, got {pad!r}")
    return _Pack(encode, int(length), int(pad), flag("split", split))


def check_not_pack(**functions: Any) -> None:
    for name, function in functions.items():
        if isinstance(function, _Pack):
            raise TypeError(f"pack cannot be {name}. Pass it as in stream(source, pack(...))")


Tokens = NDArray[np.int64]


class _Pack:
    def __init__(self, encode: Callable[[Any], Any], length: int, pad: int, split: bool) -> None:
        self.encode, self.length, self.pad, self.split = encode, length, pad, split

    def __repr__(self) -> str:
        return f"pack(length={self.length}, split={self.split})"

    def __call__(self, records: Iterable[Any]) -> Iterator[dict[str, Tokens]]:
        documents = (_tokens(ids) for ids in map(self.encode, records) if ids is not None)
        rows = self._end_to_end(documents) if self.split else self._by_best_fit(documents)
        return map(self._sequence, rows)

    def _end_to_end(self, documents: Iterable[Tokens]) -> Iterator[list[Tokens]]:
        row, room = [], self.length
        for tokens in documents:
            while len(tokens):
                row.append(tokens[:room])
                tokens, room = tokens[room:], room - len(row[-1])
                if not room:
                    yield row
                    row, room = [], self.length
        if row:
            yield row

    def _by_best_fit(self, documents: Iterable[Tokens]) -> list[list[Tokens]]:
        """Put each piece, longest first, in the fullest row that has room."""
        step = self.length
        pieces = [doc[at : at + step] for doc in documents for at in range(0, len(doc), step)]
        rows: list[list[Tokens]] = []
        rooms: list[tuple[int, int]] = []  # sorted: the room in a row, and its number
        for piece in sorted(pieces, key=len, reverse=True):
            if (at := bisect.bisect_left(rooms, (len(piece), 0))) < len(rooms):
                room, number = rooms.pop(at)
            else:
                room, number = self.length, len(rows)
                rows.append([])
            rows[number].append(piece)
            bisect.insort(rooms, (room - len(piece), number))
        return rows

    def _sequence(self, row: list[Tokens]) -> dict[str, Tokens]:
        """The padding has positions of its own, as one more document."""
        used = sum(map(len, row))
        pieces = [*row, np.full(self.length - used, self.pad, np.int64)]
        tokens = np.concatenate(pieces)
        positions = np.concatenate([np.arange(len(piece), dtype=np.int64) for piece in pieces])
        labels = np.where(positions == 0, _IGNORED, tokens)
        labels[used:] = _IGNORED
        return {"input_ids": tokens, "position_ids": positions, "labels": labels}


def _tokens(ids: Any) -> Tokens:
    is_flat = not (isinstance(ids, str) or hasattr(ids, "keys") or hasattr(ids, "ids"))
    tokens = np.array(list(ids) if isinstance(ids, bytes) else ids) if is_flat else None
    if tokens is None or tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(
            f"encode must give one flat list of token ids, or None, and gave {ids!r:.80}. With a "
            'Hugging Face tokenizer, give its ["input_ids"] or .ids'
        )
    return tokens.astype(np.int64, copy=False)
