"""Which records a lane has in a lap, and the reader that cuts them into chunks.

Each lap, the shards are shuffled, laid end to end, and cut into equal bytes, a piece for each lane.
A `Source` is shuffled and cut by items. A lane reads its piece in one *strand*, or for `Buckets` in
several side by side. Saved states rely on all of this, and on `weight`.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncload._arguments import format_size
from asyncload._errors import DecodeError, ReadError, redact, show
from asyncload._order import generators
from asyncload._order.lanes import Place
from asyncload._order.permutation import derive, permute
from asyncload._order.plan import Ints, Pieces
from asyncload._sources.file import File, files_in, fill, opener, span_of
from asyncload._sources.records.formats import BLANK, BadRecord, UserFault
from asyncload._sources.records.index import BlockIndex, RecordRef, ShardFile
from asyncload._sources.records.shards import Partitions, values_at, with_partitions
from asyncload._sources.records.table import block_of, format_of
from asyncload._sources.streams.blocks import (
    Block,
    BlockOrigin,
    Footer,
    ReadAhead,
    Reads,
    ShardPiece,
    ShardReader,
    Unskippable,
    Versions,
    Wait,
    between,
)
from asyncload._sources.strings import Strings, fingerprint_of, offsets_of
from asyncload._sources.table import Span, Table
from asyncload._storage.base import Info

_TAG = 0x6C616E65  # keeps these keys apart from those of other orders
_SNAP = 20  # a cut moves to the nearest edge if that is within this part of a lane's bytes
_RUN = 256_000  # bytes that one strand adds to a chunk before the next has its turn
_RECORD_BYTES = 64  # added to each record's weight, so that a chunk of tiny ones is bounded too
_ITEMS_AT_ONCE, _ITEMS_AHEAD = 32, 256
_MAX_DEPTH = 4  # of objects within objects, for `weight`

MAX_BYTES = 2_000_000_000  # of one chunk's records, pickled, and of its samples


class ChunkSize(NamedTuple):
    """A chunk ends once it has `least` bytes and so many `records`, or else `most` bytes."""

    least: int
    records: int
    most: int
    smaller: int = 0  # so many first chunks of a lane are each half of the next, for a quick start

    def of_chunk(self, number: int) -> "ChunkSize":
        halvings = max(0, self.smaller - number)
        return ChunkSize(self.least >> halvings, self.records >> halvings, self.most >> halvings)

    def is_full(self, size: int, records: int) -> bool:
        return size >= (self.least if records >= self.records else self.most)


class LaneSpec(NamedTuple):
    """Names a lane of one source, and holds all that decides its records."""

    source: int
    lane: int
    lanes: int
    seed: int  # of the source
    shuffle: bool

    def lap_key(self, lap: int) -> int:
        return derive(_TAG, self.seed, lap) if self.shuffle else 0

    def edges(self, lap: int, total: int) -> tuple[int, int]:
        """Its piece of a lap. The pieces rotate, so that no lane has one shard's start for ever."""
        piece = (self.lane + self.lap_key(lap)) % self.lanes
        return total * piece // self.lanes, total * (piece + 1) // self.lanes


class Work(NamedTuple):
    """What a reader needs of its worker."""

    reads: Reads
    beat: Callable[[], None]
    working_on: Callable[[int], None]  # the shard or the item that a crash is to be put down to
    seed_item: Callable[[int, int], Any]  # by lap and index
    pack: Callable[[Any], Any]  # a record as bytes


class StrandPart(NamedTuple):
    """Part of a strand: a shard, or a `Source`'s items. `blocks` takes the first's number."""

    blocks: Callable[[int], Iterator[Block | Wait]]
    size: int
    url: str | None = None
    shard: int = -1


class Shards:
    """The shards of a stream, as they were listed."""

    def __init__(
        self,
        infos: list[Info],
        format: str,
        columns: list[str] | None,
        read: Callable[[Any], Any] | None,
        partitions: Partitions,
        *,
        listed: bool = True,
    ) -> None:
        self.format, self.columns, self.read = format, columns, read
        self._partitions = partitions
        self._urls = Strings.of([info.url for info in infos])
        self._versions = Strings.of([info.version or "" for info in infos])
        self._sizes = np.array([info.size for info in infos], np.int64)
        self._listed = listed
        self._contents = fingerprint_of("shards", [redact(i.url) for i in infos], self._sizes)
        self._laps: dict[int, tuple[Ints, Ints]] = {}
        self._footers: dict[str, Footer] = {}
        self._pass = 0  # in which those were read

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_laps": {}, "_footers": {}}

    def __str__(self) -> str:
        more = f" and {len(self._sizes) - 1:,} more" * (len(self._sizes) > 1)
        return show(self._urls[0]) + more

    @property
    def runs_user_code(self) -> bool:
        return self.read is not None

    def contents(self) -> str:
        return self._contents

    def enter_pass(self, number: int) -> None:
        """A footer may hold rows too, which a later pass must not take for fresh."""
        if number != self._pass:
            self._pass = number
            self._footers.clear()

    def name(self, shard: int) -> tuple[str, str | None]:
        """For an error, with its URL."""
        return show(self._urls[shard]), redact(self._urls[shard])

    def unlisted(self) -> "Shards":
        twin = object.__new__(Shards)
        vars(twin).update(self.__getstate__(), _listed=False)
        return twin

    def strands(
        self, spec: LaneSpec, lap: int, aheads: list[ReadAhead], work: Work
    ) -> list[list[StrandPart]]:
        """A lane's piece of a lap, its shards dealt in turn to a strand for each of `aheads`."""
        shares = self._shares(spec, lap)
        return [self._strand(shares[n :: len(aheads)], ahead) for n, ahead in enumerate(aheads)]

    def _shares(self, spec: LaneSpec, lap: int) -> list[tuple[int, ShardPiece]]:
        key = spec.lap_key(lap)
        if key not in self._laps:
            order = np.flatnonzero(self._sizes)
            if spec.shuffle:
                order = order[permute(np.arange(len(order)), len(order), key)]
            made = order, offsets_of(self._sizes[order])
            self._laps = dict([*self._laps.items()][-1:]) | {key: made}
        order, edges = self._laps[key]
        reach = edges.item(-1) // spec.lanes // _SNAP

        def snapped(cut: int) -> int:
            at = int(edges.searchsorted(cut))
            nearest = min(edges[max(0, at - 1) : at + 1].tolist(), key=lambda edge: abs(edge - cut))
            return int(nearest) if abs(nearest - cut) <= reach else cut

        start, stop = map(snapped, spec.edges(lap, edges.item(-1)))
        shares = []
        for at in range(int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop))):
            number, first = order.item(at), edges.item(at)
            version = self._versions[number] or None
            listed, size = version if self._listed else None, self._sizes.item(number)
            shard = ShardFile(self._urls[number], size, listed, version, 0, False)
            own = max(0, start - first), min(size, stop - first)
            shares.append(
                (number, ShardPiece(shard, *own, 2 * reach, derive(key, number), spec.shuffle))
            )
        if spec.shuffle and shares and shares[0][1].start:  # a shared one costs more, so it waits
            shares.append(shares.pop(0))
        return shares

    def _strand(self, shares: list[tuple[int, ShardPiece]], ahead: ReadAhead) -> list[StrandPart]:
        form = format_of(self.format, self.columns, self.read, self._partitions)
        held = generators.HeldGenerators({"read": self.read})

        def reader(at: int) -> ShardReader:
            def following() -> Iterator[Span]:
                return (span for n in range(at + 1, len(shares)) for span in opening(n))

            return ShardReader(shares[at][1], form, ahead, following, self._footers, held)

        @functools.lru_cache(_ITEMS_AHEAD)
        def opening(at: int) -> list[Span]:
            return reader(at).opening()

        def blocks(at: int, start: int) -> Iterator[Block | Wait]:
            number, share = shares[at]
            versions = {share.shard.url: (share.shard.listed, share.shard.if_match)}
            for block in reader(at).blocks(start):
                if isinstance(block, Block):
                    block = self._with_partitions(block, number)._replace(versions=versions)
                yield block

        return [
            StrandPart(functools.partial(blocks, at), share.stop - share.start, share.shard.url, n)
            for at, (n, share) in enumerate(shares)
        ]

    def _with_partitions(self, block: Block, shard: int) -> Block:
        if not self._partitions:
            return block
        values, parse = values_at(self._partitions, shard), block.parse

        def parsed(raw: Any, place: str) -> Any:
            return with_partitions(parse(raw, place) if parse else raw, values, self.columns)

        return block._replace(parse=parsed)


class _Item(NamedTuple):
    """An item whose files are known."""

    number: int
    value: Any
    spans: list[Span]  # of those that are not lazy
    url: str | None
    has_lazy_files: bool = False


class _Unpacked(NamedTuple):
    """The records that some reads gave, or why they gave none."""

    block: int | None
    records: list[Any] | Exception
    versions: Versions

    def at(self, row: int) -> Iterator[Any]:
        if isinstance(self.records, Exception):
            raise self.records.with_traceback(None)
        yield self.records[row]


@dataclasses.dataclass
class Items:
    """A `Source` as a stream. Each item is a block of one record."""

    table: Table
    runs_user_code = True

    def __str__(self) -> str:
        return f"{len(self.table):,} items"

    def contents(self) -> str:
        return self.table.fingerprint()

    def name(self, item: int) -> tuple[str, str | None]:
        """For an error, with its URL if that takes no user code to find."""
        spans = self.table.span_table()
        [found] = spans.spans([item], (0, 0)) if spans and not self.table.mixture() else [()]
        reads = found.blocks.reads(found.block) if isinstance(found, RecordRef) else found
        if not reads:
            return f"item {item:,}", None
        return f"item {item:,} of {show(reads[0][0])}", redact(reads[0][0])

    def unlisted(self) -> "Items":
        return Items(self.table.unlisted())

    def strands(
        self, spec: LaneSpec, lap: int, aheads: list[ReadAhead], work: Work
    ) -> list[list[StrandPart]]:
        """One is enough, as the items are shuffled already."""
        start, stop = spec.edges(lap, len(self.table))

        def blocks(first: int) -> Iterator[Block | Wait]:
            items = self._items(spec, lap, range(start + first, stop), work)
            number = first
            for found in self._filled(items, (spec.seed, lap), aheads[0], work):
                if isinstance(found, Wait):
                    yield found
                    continue
                item, unpacked = found
                is_record = isinstance(item.value, RecordRef)
                records = unpacked.at(item.value.row if is_record else 0)
                origin = BlockOrigin(item.url, "item", item.number)
                done = between(number, number + 1, stop - start, 1)
                versions, is_lazy = unpacked.versions, item.has_lazy_files
                yield Block(number, records, origin, done, None, None, versions, is_lazy)
                number += 1

        return [[StrandPart(blocks, 1)]]

    def _items(self, spec: LaneSpec, lap: int, places: range, work: Work) -> Iterator[_Item]:
        """Look up these places of a lap. Records stay with their blocks, which are shuffled."""
        table, key, epoch_key = self.table, spec.lap_key(lap), (spec.seed, lap)
        spans, grouping = table.span_table(), table.grouping()
        groups = grouping.at(epoch_key) if grouping and spec.shuffle else None
        row = groups and Pieces.whole(groups.counts).shuffled(key)
        for at in range(places.start, places.stop, _ITEMS_AHEAD):
            numbers = np.arange(at, min(at + _ITEMS_AHEAD, places.stop))
            if groups and row:
                numbers = groups.indices(*row.locate(numbers))
            elif spec.shuffle:
                numbers = permute(numbers, len(table), key)
            for number in numbers.tolist():
                work.working_on(number)
                [found] = spans.spans([number], epoch_key) if spans and grouping else [None]
                if isinstance(found, RecordRef):
                    reads = found.blocks.reads(found.block)
                    yield _Item(number, found, reads, found.blocks.shard(found.block).url)
                    continue
                if not spans:
                    work.seed_item(lap, number)
                try:
                    item = table.item(number, epoch_key)
                    files = files_in(item)
                except Exception as error:
                    fault = f"the source failed on item {number:,}: {type(error).__name__}: {error}"
                    item, files = UserFault(fault), []
                    item.__cause__ = error
                reads, url = [span_of(f) for f in files if not f.lazy], files and files[0].url
                yield _Item(number, item, reads, url or None, len(reads) < len(files))

    def _filled(
        self, items: Iterator[_Item], epoch_key: tuple[int, int], ahead: ReadAhead, work: Work
    ) -> Iterator[Wait | tuple[_Item, _Unpacked]]:
        """Each item, with its bytes or with the block that has its record."""
        coming = deque[_Item]()
        latest: dict[BlockIndex, _Unpacked] = {}  # for each source of records

        def reads_of_coming() -> Iterator[list[Span]]:
            blocks = {index: unpacked.block for index, unpacked in latest.items()}
            for _, value, spans, *_ in coming:
                if isinstance(value, RecordRef):
                    spans = spans * (blocks.get(value.blocks) != value.block)
                    blocks[value.blocks] = value.block
                yield spans

        while True:
            coming.extend(itertools.islice(items, _ITEMS_AHEAD + _ITEMS_AT_ONCE - len(coming)))
            if not (spans := list(reads_of_coming())):
                return
            count = ahead.at_once(spans[:_ITEMS_AT_ONCE])
            later = dict.fromkeys(itertools.chain(*spans[count:]))
            yield from ahead.expect(itertools.chain(*spans[:count]), later)
            for reads in spans[:count]:
                work.working_on((item := coming.popleft()).number)
                if not isinstance(item.value, RecordRef):
                    yield item, self._unpack(item, epoch_key, ahead, work)
                    continue
                if reads:
                    latest[item.value.blocks] = self._unpack(item, epoch_key, ahead, work)
                yield item, latest[item.value.blocks]

    def _unpack(
        self, item: _Item, epoch_key: tuple[int, int], ahead: ReadAhead, work: Work
    ) -> _Unpacked:
        if isinstance(item.value, UserFault):
            return _Unpacked(None, item.value, {})
        read = [ahead.take(span) for span in item.spans]
        pairs = zip(item.spans, read, strict=True)
        versions = {url: (listed, got) for (url, *_, listed, _), (_, got) in pairs}
        payloads, block, records = [data for data, _ in read], None, []
        token = opener.set(lambda file: file)  # a lazy file is opened only for `decode`
        try:
            if not isinstance(item.value, RecordRef):
                return _Unpacked(None, [fill(item.value, payloads)], versions)
            table, block = block_of(self.table, item.number, epoch_key)
            for record in table.unpack(block, b"".join(payloads), lambda _: work.beat()):
                records.append(record)
                work.beat()
            return _Unpacked(block, records, versions)
        except Exception as error:
            if block is None:
                return _Unpacked(None, error, versions)
            # Placed by the block and not by each of its records, so that it counts once.
            fault = _Placed(str(error))
            fault.__cause__ = _root_of(error)
            return _Unpacked(block, fault, versions)
        finally:
            opener.reset(token)


class _Placed(DecodeError):
    """A fault that says where it is in its shard."""


def _root_of(error: BaseException) -> BaseException:
    """The first exception beneath our own."""
    while isinstance(error, DecodeError) and error.__cause__:
        error = error.__cause__
    return error


@dataclasses.dataclass
class CutChunk:
    """A chunk's records as bytes, and where they came from."""

    start: Place
    end: Place
    records: list[Any] = dataclasses.field(default_factory=list)
    origins: list[BlockOrigin] = dataclasses.field(default_factory=list)  # of its blocks
    places: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # in those, by record
    versions: Versions = dataclasses.field(default_factory=dict)
    skipped: list[DecodeError] = dataclasses.field(default_factory=list)
    size: int = 0  # by `weight`
    packed: int = 0  # bytes
    has_lazy_files: bool = False


class _Record(NamedTuple):
    block: Block
    number: int
    packed: Any
    weight: int


class _Strand:
    """Goes through some segments. `at` is the place after the latest record or fault."""

    def __init__(
        self, segments: list[StrandPart], at: tuple[int, int, int], ahead: ReadAhead, work: Work
    ) -> None:
        self.at = at
        self.shard = -1  # the one in hand
        self._segments, self._ahead, self._work = segments, ahead, work
        self._block: Block | None = None  # the one that `at` is in
        self.generators: list[tuple[Any, Any]] = []  # as the user's `read` has left them
        self.events = self._events()

    @property
    def done(self) -> float:
        """How far it has got, in the units of the segments' sizes."""
        number, _, record = self.at
        within = self._segments[number].size * self._block.done(record) if self._block else 0
        return sum(segment.size for segment in self._segments[:number]) + within

    def _events(self) -> Iterator[Wait | DecodeError | _Record | None]:
        """Each record, each fault, and `None` as a sign of progress."""
        first, start, skip = self.at
        for number, segment in enumerate(self._segments[first:], first):
            self.shard, fault = segment.shard, None
            self._work.working_on(self.shard)
            try:
                for block in segment.blocks(start):
                    if isinstance(block, Wait):
                        yield block
                        continue
                    yield from self._records(number, block, skip * (block.number == start))
            except Exception as error:
                fault = self._named(error, segment.url)
            self._ahead.forget(segment.url)
            self.at, self._block, start, skip = (number + 1, 0, 0), None, 0, 0
            yield fault

    def _records(
        self, segment: int, block: Block, skip: int
    ) -> Iterator[DecodeError | _Record | None]:
        is_own, parse, origin, number = block.is_own, block.parse, block.origin, -1
        try:
            for number, record in enumerate(block.records):
                if number < skip or (is_own and not is_own(number)):
                    if not number % 64:
                        yield None
                    continue
                self.at, self._block = (segment, block.number, number + 1), block
                record = parse(record, origin.of(number)) if parse else record
                if type(record) is BadRecord:
                    yield self._named(DecodeError(record.reason), origin.url)
                elif record is not BLANK:
                    yield self._packed(block, number, record)
        except Exception as error:
            fault = self._named(error, origin.url, origin.of(number + 1))
            if number + 1 >= skip:  # it has a place of its own, as a record does
                self.at, self._block = (segment, block.number, number + 2), block
                yield fault

    def _packed(self, block: Block, number: int, record: Any) -> _Record | DecodeError:
        try:
            return _Record(block, number, self._work.pack(record), weight(record))
        except Exception as error:
            return self._named(error, block.origin.url, block.origin.of(number))

    def _named(self, error: Exception, url: str | None, place: str = "") -> DecodeError:
        """The fault with its shard's name. A failed read is the real one, and is raised."""
        root = _root_of(error)
        if failed_read := self._ahead.error or (isinstance(root, ReadError) and root):
            raise failed_read
        place = "" if isinstance(error, UserFault | _Placed) else place
        if name := " at ".join(filter(None, [url and show(url), place])):
            name = f"cannot use {name}: "
        text = str(error) if isinstance(error, DecodeError) else f"{type(error).__name__}: {error}"
        kind = UserFault if isinstance(error, UserFault) else DecodeError
        if isinstance(error, Unskippable) or type(root) is MemoryError:
            kind = Unskippable
        named = kind(name + text, None, url and redact(url))
        named.__cause__ = root if kind is UserFault else None
        return named


class LaneReader:
    """Cuts a lane's records into chunks, from any place on. A chunk ends with its lap."""

    def __init__(
        self, source: Shards | Items, spec: LaneSpec, start: Place, strands: int, work: Work
    ) -> None:
        self.start = start  # of the chunk in hand, or of the next
        self._source, self._spec, self._work, self._width = source, spec, work, strands
        most = max(strands, len(start.strands))
        self._aheads = [ReadAhead(work.reads, most) for _ in range(most)]
        self._strands: list[_Strand] = []
        self._size = 1
        self._held = generators.HeldGenerators({"read": getattr(source, "read", None)})

    def close(self) -> None:
        for ahead in self._aheads:
            ahead.forget()

    def cut(self, size: ChunkSize, *, skips: bool) -> Generator[Wait, None, CutChunk]:
        """Make the next chunk. It pauses often, with no tickets if it need not wait.

        With `skips`, a bad record or block is noted and passed over. Otherwise it is raised.
        """
        if not self._strands:
            self._open_lap()
        chunk, live = CutChunk(self.start, self.start), deque(self._strands)
        blocks: dict[_Strand, tuple[Block, int]] = {}  # each one's latest, and its origin's number
        while live and not size.is_full(chunk.size, len(chunk.records)):
            strand, goal = live[0], chunk.size + min(_RUN, size.least // 16 + 1)
            while chunk.size < goal and not size.is_full(chunk.size, len(chunk.records)):
                with self._own_generators(strand):
                    wait = self._add(strand, chunk, blocks, size, goal, skips)
                if wait is None:
                    live.popleft()
                    break
                yield wait
            else:
                live.rotate(-1)
        if error := next((ahead.error for ahead in self._aheads if ahead.error), None):
            raise error
        if live:
            done = round(sum(strand.done for strand in self._strands) / self._size, 4)
            self.start = Place(self.start.lap, tuple(s.at for s in self._strands), done)
        else:
            self.start, self._strands = Place(self.start.lap + 1), []
        chunk.end = self.start
        return chunk

    def _add(
        self,
        strand: _Strand,
        chunk: CutChunk,
        blocks: dict[_Strand, tuple[Block, int]],
        size: ChunkSize,
        goal: int,
        skips: bool,
    ) -> Wait | None:
        """Add records until the chunk reaches `goal` or the strand must wait. `None` at its end."""
        work = self._work
        work.working_on(strand.shard)
        for event in strand.events:
            work.beat()
            if isinstance(event, Wait):
                return event
            if isinstance(event, DecodeError):
                if not skips or isinstance(event, Unskippable):
                    raise event
                chunk.skipped.append(event)
                chunk.size += 16 * _RECORD_BYTES
            elif event:
                block, number, packed, weighs = event
                if strand not in blocks or blocks[strand][0] is not block:
                    blocks[strand] = block, len(chunk.origins)
                    chunk.origins.append(block.origin)
                    chunk.versions |= block.versions or {}
                    chunk.has_lazy_files |= block.has_lazy_files
                chunk.records.append(packed)
                chunk.places.append((blocks[strand][1], number))
                chunk.size += _RECORD_BYTES + weighs
                chunk.packed += len(packed)
                if chunk.packed > MAX_BYTES:
                    raise _too_heavy(block.origin, number)
            if chunk.size >= goal or size.is_full(chunk.size, len(chunk.records)):
                return Wait([])
        return None

    def _open_lap(self) -> None:
        lap, places, _ = self.start
        aheads = self._aheads[: len(places) or self._width]
        strands = self._source.strands(self._spec, lap, aheads, self._work)
        self._size = sum(segment.size for segments in strands for segment in segments) or 1
        starts = places or [(0, 0, 0)] * len(strands)
        self._strands = [*map(_Strand, strands, starts, aheads, itertools.repeat(self._work))]

    @contextlib.contextmanager
    def _own_generators(self, strand: _Strand) -> Iterator[None]:
        """A paused `read` must find the generators as it left them, and other code must not."""
        if not self._source.runs_user_code:
            yield
            return
        outer = self._held.save()
        generators.restore_generators(strand.generators)
        try:
            yield
            strand.generators = generators.save_generators(generators.global_generators())
            strand.generators += self._held.save()
        finally:
            generators.restore_generators(outer)


def _too_heavy(origin: BlockOrigin, record: int) -> Unskippable:
    shard = f" of {show(origin.url)}" if origin.url else ""
    return Unskippable(
        f"with {origin.of(record)}{shard}, a chunk is over the limit of {format_size(MAX_BYTES)}. "
        "Lower chunk_bytes, or make a large file lazy",
        None,
        origin.url and redact(origin.url),
    )


def weight(value: Any, depth: int = 0) -> int:
    """About the bytes in a record. Unlike a pickle's size, it depends only on the value."""
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if value is None or type(value) in (int, float, bool):
        return 8
    if isinstance(value, Mapping):
        return sum([weight(part, depth) for part in value.values()])
    if isinstance(value, list | tuple):
        is_numbers = len(value) > 16 and isinstance(value[0], int | float)
        return 8 * len(value) if is_numbers else sum([weight(part, depth) for part in value])
    if isinstance(value, set | frozenset):
        return sum([weight(part, depth) for part in value])
    if isinstance(size := getattr(value, "nbytes", None), int):
        return size
    if depth >= _MAX_DEPTH or isinstance(value, File) or callable(value):  # a URL may be signed
        return 8
    with contextlib.suppress(TypeError):  # it is pickled in some other way
        return 8 + weight(value.__getstate__() or (), depth + 1)
    return 8
