"""Reads a lane's part of one shard a block at a time, with the parsers that `records` uses.

Parquet and plain JSON Lines are read by range, in shuffled blocks. The rest are read from start to
end, as they arrive. A reader is a generator, which yields a `Wait` where it would have to block for
storage, so that its worker can do other work meanwhile. Saved states rely on where blocks end.
"""

import functools
import io
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple, Protocol

import numpy as np

from asyncload._errors import DecodeError, show
from asyncload._order.generators import HeldGenerators
from asyncload._order.permutation import derive, permute
from asyncload._sources.archives.index import part_of_sample
from asyncload._sources.archives.tar import BrokenLink, raw_members
from asyncload._sources.compression import Codec, inflate_file
from asyncload._sources.records import index
from asyncload._sources.records.formats import (
    JsonLines,
    ShardFormat,
    StoredBlock,
    Tar,
    UserFormat,
    check_text,
    endings_of,
    seed_read,
    stops_within,
    too_large,
)
from asyncload._sources.records.index import BlockEntry, Extent, ShardFile, ShardIndex, spans_of
from asyncload._sources.table import Span

_BLOCK = 1 << 20  # bytes, where the format leaves the choice
_PAGE = 2 << 20  # the unit in which a shard is fetched and cached, if it is read from start to end
_PAGES_KEPT = 3  # for a `read` that seeks back
_MAX_RETURNS = 4  # to bytes that were let go of; such a `read` then has them all kept
_LINE_SLACK = 16 << 10  # read past a block of lines, for the end of its last
_FOOTER = 64 << 10  # enough for most
_KEYS_KEPT = 100_000  # of a tar, to notice a sample whose members lie apart
_MAX_HELD = 32 << 20  # of a tar that looks unsorted, before any of it is given out
_MAX_AHEAD, _MAX_READS_AHEAD = 16 << 20, 256  # for one strand of one lane
_GOLDEN = 0x9E3779B97F4A7C15  # of 2**64

Versions = dict[str, tuple[str | None, str | None]]  # by URL: as listed, and as read


class Reads(Protocol):
    """A worker's way to storage. Each ticket ends in one `take` or `forget`."""

    def ask(self, span: Span) -> int: ...
    def has_arrived(self, ticket: int) -> bool: ...
    def take(self, ticket: int) -> tuple[bytes, str | None]: ...
    def forget(self, ticket: int) -> None: ...


class Wait(NamedTuple):
    """The reader needs these reads next."""

    tickets: list[int]


class BlockOrigin(NamedTuple):
    """Says where each record of a block is, for an error."""

    url: str | None
    noun: str
    first: int
    within: str = ""

    def of(self, record: int) -> str:
        return f"{self.noun} {self.first + record:,}{self.within}"


class Block(NamedTuple):
    """Some records, which are read from the first. A lane's place names a block and a record."""

    number: int
    records: Iterable[Any]
    origin: BlockOrigin
    done: Callable[[int], float]  # how much of the lane's part of the shard so many records reach
    is_own: Callable[[int], bool] | None = None  # of each record, if other lanes share the block
    parse: Callable[[Any, str], Any] | None = None  # makes a record, or `BLANK`, given its place
    versions: Versions | None = None  # of its files
    has_lazy_files: bool = False


class Unskippable(DecodeError):
    """A fault that a resume might not meet, so that to pass over it could shift the lane."""


class ReadAhead:
    """Fetches what one reader says that it will need. How far ahead grows with what it has used."""

    def __init__(self, reads: Reads, strands: int = 1) -> None:
        """Several `strands` of one lane have twice the room of one between them."""
        self._most = 2 * _MAX_AHEAD // max(2, strands)
        self.error: Exception | None = None  # kept, as a library or `read` may catch it
        self._reads = reads
        self._asked: dict[Span, int] = {}
        self._bytes = self._count = 0  # taken

    def expect(self, needed: Iterable[Span], later: Iterable[Span] = ()) -> Iterator[Wait]:
        """Ask for these, and pause until the `needed` have arrived, if only for a moment."""
        tickets = [self._ask(span) for span in needed]
        self.ask_ahead(later)
        yield Wait([ticket for ticket in tickets if not self._reads.has_arrived(ticket)])

    def at_once(self, spans: Iterable[list[Span]]) -> int:
        """How many of these items to wait for together: one, and as many more as are small."""
        totals = itertools.accumulate(sum(map(self._size_of, each)) for each in spans)
        return max(1, sum(total <= _MAX_AHEAD for total in totals))

    def ask_ahead(self, later: Iterable[Span]) -> None:
        room = min(self._most, self._bytes)
        for span in itertools.islice(later, min(_MAX_READS_AHEAD, 2 * self._count)):
            if (room := room - self._size_of(span)) < 0:
                return
            self._ask(span)

    def take(self, span: Span) -> tuple[bytes, str | None]:
        """The bytes and their version. It blocks if they have not arrived."""
        self._ask(span)
        try:
            data, version = self._reads.take(self._asked.pop(span))
        except Exception as error:
            self.error = error
            raise
        self._bytes, self._count = self._bytes + len(data), self._count + 1
        return data, version

    def forget(self, url: str | None = None, but: range = range(0)) -> None:
        """Drop what was asked for of one file, or of all, unless it starts in `but`."""
        for span in list(self._asked):
            if url in (None, span[0]) and span[1] not in but:
                self._reads.forget(self._asked.pop(span))

    def _size_of(self, span: Span) -> int:
        _, _, length, size, _, _ = span
        return length or size or self._bytes // max(1, self._count)

    def _ask(self, span: Span) -> int:
        if span not in self._asked:
            self._asked[span] = self._reads.ask(span)
        return self._asked[span]


class ShardPiece(NamedTuple):
    """The bytes of one shard that fall to one lane in one lap."""

    shard: ShardFile
    start: int
    stop: int
    small: int  # a block up to this size goes whole to the lane that has its middle
    key: int  # the same for all the lanes that share the shard in this lap
    shuffle: bool

    def meets(self, start: int, stop: int) -> bool:
        """Whether the lane has any records of the block that stands for these bytes."""
        if stop - start <= self.small:
            return self.start <= (start + stop) // 2 < self.stop
        return start < self.stop and self.start < stop

    def picker(self, block: int, start: int, stop: int) -> Callable[[int], bool] | None:
        """Which records of a block that it meets are the lane's: all, or some evenly spaced."""
        if stop - start <= self.small or self.start <= start < stop <= self.stop:
            return None
        phase, low, high = derive(self.key, block), self.start - start, self.stop - start
        return lambda n: low <= (phase + n * _GOLDEN) % 2**64 * (stop - start) >> 64 < high

    def in_order(self, blocks: list[int]) -> list[int]:
        if not self.shuffle:
            return blocks
        key = derive(self.key, self.start)
        return [blocks[at] for at in permute(np.arange(len(blocks)), len(blocks), key).tolist()]

    def spans(self, start: int, stop: int) -> list[Span]:
        url, size, listed, if_match, *_ = self.shard
        return spans_of(url, size, listed, if_match, [Extent(start, min(stop, size) - start)])


class Footer(NamedTuple):
    groups: ShardIndex
    tail: bytes  # the end of the shard, which may hold some of its last row group too


class ShardReader:
    """Reads one `ShardPiece`, from a given block on."""

    def __init__(
        self,
        share: ShardPiece,
        form: ShardFormat,
        ahead: ReadAhead,
        following: Callable[[], Iterator[Span]],
        footers: dict[str, Footer],
        held: HeldGenerators,
    ) -> None:
        """`following` gives the first reads of later shards. `footers` keeps the latest few."""
        self._share, self._form, self._ahead, self._following = share, form, ahead, following
        self._footers, self._held = footers, held
        self._url, self._size = share.shard.url, share.shard.size
        self._codec = endings_of(self._url).codec

    def opening(self) -> list[Span]:
        """Its first reads, as far as the listing tells."""
        if hasattr(self._form, "footer_length"):
            return self._share.spans(self._tail_start, self._size)
        if isinstance(self._form, JsonLines) and not self._codec:
            spans = [span for first in self._line_blocks()[:1] for span in self._line_spans(first)]
            return [*self._lead(), *spans] if spans else []
        return self._share.spans(0, _PAGE)

    def blocks(self, start: int) -> Iterator[Block | Wait]:
        form = self._form
        if isinstance(form, UserFormat):
            return self._user_blocks(form)
        if isinstance(form, JsonLines):
            return (self._inflated_lines if self._codec else self._plain_lines)(form, start)
        if isinstance(form, Tar):
            return self._tar_blocks(start)
        return (self._row_groups if hasattr(form, "footer_length") else self._batches)(form, start)

    def _bytes(self, spans: Sequence[Span]) -> bytes:
        return b"".join([self._ahead.take(span)[0] for span in spans])

    def _by_range(
        self, order: list[int], start: int, spans: Callable[[int], list[Span]]
    ) -> Iterator[int | Wait]:
        """Each place in `order` from `start` on, once its block has arrived."""
        for at in range(start, len(order)):
            later = (span for n in range(at + 1, len(order)) for span in spans(order[n]))
            later_shards = itertools.chain(later, self._following())
            yield from self._ahead.expect(spans(order[at]), later_shards)
            yield at

    # Parquet

    @property
    def _tail_start(self) -> int:
        return max(0, self._size - min(_FOOTER, max(4096, self._size // 64)))

    def _read_footer(self, form: Any) -> Generator[Wait, None, Footer]:
        """Another lane in this worker may get there first."""
        share, footers, end = self._share, self._footers, self._tail_start
        yield from self._ahead.expect(self.opening())
        tail = self._bytes(self.opening())
        first = self._size - form.footer_length(tail, self._size)
        yield from self._ahead.expect(rest := share.spans(first, end))
        tail = self._bytes(rest) + tail
        if self._url not in footers:
            for url in list(footers)[:-3]:
                del footers[url]
            footers[self._url] = Footer(form.index(tail[first - self._size :], self._size), tail)
        return footers[self._url]

    def _row_groups(self, form: Any, start: int) -> Iterator[Block | Wait]:
        share = self._share
        if not (footer := self._footers.get(self._url)):
            footer = yield from self._read_footer(form)
        found, tail = footer
        end = self._size - len(tail)
        groups = [entry for entry in found.blocks if entry.records]
        ends = [*itertools.accumulate(sum(e.length for e in g.extents) + 1 for g in groups)]
        edges = [0, *(stored * self._size // ends[-1] for stored in ends)]
        order = share.in_order([n for n in range(len(groups)) if share.meets(*edges[n : n + 2])])

        def spans(group: int) -> list[Span]:
            return [
                s for a, b in _joined(groups[group].extents) for s in share.spans(a, min(b, end))
            ]

        for at in self._by_range(order, start, spans):
            if isinstance(at, Wait):
                yield at
                continue
            entry, data = groups[group := order[at]], list[bytes]()
            for a, b in _joined(entry.extents):
                data += (
                    self._bytes(share.spans(a, min(b, end))),
                    tail[max(0, a - end) : max(0, b - end)],
                )
            stored, data = self._stored(b"".join(data), entry, found.head), []
            records = _counted(form.unpack(stored), entry.records)
            origin = BlockOrigin(self._url, "row", entry.before)
            picker = share.picker(group, *edges[group : group + 2])
            yield Block(at, records, origin, between(at, at + 1, len(order), entry.records), picker)

    # JSON Lines

    def _line_blocks(self) -> list[int]:
        share = self._share
        starts = range(share.start - share.start % _BLOCK, share.stop, _BLOCK)
        return share.in_order(
            [at for at in starts if share.meets(at, min(self._size, at + _BLOCK))]
        )

    def _line_spans(self, first: int) -> list[Span]:
        return self._share.spans(max(0, first - 1), first + _BLOCK + _LINE_SLACK)

    def _lead(self) -> list[Span]:
        """The shard's first bytes, unless the lane begins with the block that has them."""
        return self._share.spans(0, _LINE_SLACK) if any(self._line_blocks()[:1]) else []

    def _plain_lines(self, form: JsonLines, start: int) -> Iterator[Block | Wait]:
        """A block has the lines that begin in it."""
        order = self._line_blocks()
        if lead := self._lead():
            yield from self._ahead.expect(lead if start else self.opening())
            check_text(self._bytes(lead), self._url, is_all=False)
        for at in self._by_range(order, start, self._line_spans):
            if isinstance(at, Wait):
                yield at
                continue
            first, stop = order[at], min(self._size, order[at] + _BLOCK)
            base, data = max(0, first - 1), self._bytes(self._line_spans(first))
            begin = first and (data.find(b"\n", 0, stop - base - 1) + 1 or len(data))
            while begin < len(data) and (end := data.find(b"\n", stop - base - 1) + 1) == 0:
                if (end := len(data)) + base == self._size:
                    break
                if len(data) > index.MAX_BLOCK:
                    raise too_large(f"with the line at byte {base + begin:,}")
                data += self._bytes(self._share.spans(base + len(data), base + 2 * len(data)))
            text = data[begin:end] if begin < len(data) else b""
            if not first:
                check_text(text, self._url, is_all=len(text) == self._size)
            origin = BlockOrigin(self._url, "line", 1, _counting_from(first and base + begin))
            picker = self._share.picker(first, first, stop)
            done = between(at, at + 1, len(order), text.count(b"\n"))
            yield Block(at, io.BytesIO(text), origin, done, picker, form.parse)

    def _inflated_lines(self, form: JsonLines, start: int) -> Iterator[Block | Wait]:
        pages, at, lines = self._pages(), 0, 0
        file = self._inflated(pages)
        while True:
            yield from pages.wait()
            stored = pages.tell()
            try:
                text = file.read(_BLOCK) + file.readline(index.MAX_BLOCK)
                is_all = not (at or file.peek(1))
            except ValueError as error:
                raise _corrupt(f"line {lines + 1:,}", error) from error
            if len(text) > index.MAX_BLOCK:
                raise too_large(f"with a line after line {lines:,}")
            if not text:
                return
            if not at:
                check_text(text, self._url, is_all=is_all)
            count = text.count(b"\n")
            if at >= start:
                origin = BlockOrigin(self._url, "line", lines + 1)
                done = between(stored, pages.tell(), self._size, count)
                yield Block(at, io.BytesIO(text), origin, done, self._picker(at), form.parse)
            at, lines = at + len(text), lines + count

    # Tar

    def _tar_blocks(self, start: int) -> Iterator[Block | Wait]:
        """A tar that looks unsorted is held back, so its refusal comes before half a sample."""
        samples, held = _TarSamples(), list[Block]()
        try:
            for block in self._cut_tar(start, samples):
                if isinstance(block, Wait):
                    yield block
                    continue
                held.append(block)
                if not samples.looks_unsorted or block.number >= _MAX_HELD:
                    yield from held
                    held = []
        except DecodeError as error:
            if not isinstance(error, Unskippable):
                yield from held
            raise
        yield from held

    def _cut_tar(self, start: int, samples: "_TarSamples") -> Iterator[Block | Wait]:
        """A block is cut between samples, and so parsed as a tar of its own."""
        pages = self._pages()
        file, at = self._inflated(pages), 0 if self._codec else start
        file.seek(at)
        parts: list[bytes] = []
        size, count, stored, is_open = 0, 0, pages.tell(), False
        yield from pages.wait()
        try:
            for name, raw in itertools.chain(raw_members(file, at), [(None, b"")]):
                is_new = samples.add(name) if raw else samples.end()
                if not raw or (is_new and size >= _BLOCK):
                    is_whole = not (at or raw)
                    if samples.apart and not is_whole:
                        raise _out_of_order(
                            f"member {samples.apart!r} lies apart from the rest of its sample",
                            "tar --sort=name",
                        )
                    if is_open and not (raw or is_whole):
                        samples.check_last(file if start and not self._codec else None)
                    if at >= start:
                        block = self._stored(b"".join(parts), is_whole=is_whole)
                        origin = BlockOrigin(self._url, "sample", 0, _counting_from(at))
                        done = between(stored, pages.tell(), self._size, count)
                        yield Block(at, self._samples(block), origin, done, self._picker(at))
                    at, size, parts, count, stored = at + size, 0, [], 0, pages.tell()
                    yield from pages.wait()
                parts.append(raw)
                count, size, is_open = count + is_new, size + len(raw), name is not None
                if size > index.MAX_BLOCK:
                    raise too_large(f"with member {name!r}")
        except ValueError as error:
            raise _corrupt(f"byte {at + size:,} of its contents", error) from error

    def _samples(self, block: StoredBlock) -> Iterator[Any]:
        try:
            yield from self._form.unpack(block)
        except BrokenLink as error:
            if block.is_whole:
                raise
            fault = f"member {error.member!r} links to one that is far from it, or missing"
            raise _out_of_order(fault, "tar -h --hard-dereference") from error

    # Arrow

    def _batches(self, form: Any, start: int) -> Iterator[Block | Wait]:
        pages = self._pages()
        yield from pages.wait()
        file = _Buffered(pages)
        if not (found := form.open_file(file)):
            for at, count, rows in form.walk_stream(file, start):
                origin = BlockOrigin(self._url, "row", 0, f" of the batch at byte {at:,}")
                done = between(at, file.tell(), self._size, count)
                yield Block(at, rows, origin, done, self._picker(at))
                yield from pages.wait()
            return
        count, rows_of = found
        for number in range(start, count):
            edges = number * self._size // count, (number + 1) * self._size // count
            if self._share.meets(*edges):
                origin = BlockOrigin(self._url, "row", 0, f" of batch {number:,}")
                picker = self._share.picker(number, *edges)
                yield Block(number, rows_of(number), origin, between(*edges, self._size, 0), picker)
                yield from pages.wait()

    # The user's `read`

    def _user_blocks(self, form: UserFormat) -> Iterator[Block | Wait]:
        pages = self._pages()
        yield from pages.wait()
        seed_read(self._held, self._url)
        records = _read_through(form, _Inflated(pages, self._codec) if self._codec else pages)
        origin = BlockOrigin(self._url, "record", 0)
        yield Block(0, records, origin, lambda _: pages.tell() / self._size, self._picker(0))

    # For all that are read from start to end

    def _pages(self) -> "_Pages":
        return _Pages(self._share, self._ahead, self._following)

    def _inflated(self, pages: "_Pages") -> "_Buffered":
        return _Buffered(_Inflated(pages, self._codec) if self._codec else pages)

    def _picker(self, block: int) -> Callable[[int], bool] | None:
        """Every lane that has any of such a shard reads all of it, and takes its share."""
        return self._share._replace(small=0).picker(block, 0, self._size)

    def _stored(
        self, data: bytes, entry: BlockEntry | None = None, head: str = "", is_whole: bool = False
    ) -> StoredBlock:
        entry = entry or BlockEntry(0, 0, [])
        return StoredBlock(self._url, entry, head, data, is_whole, lambda _: None, is_inflated=True)


def between(start: int, stop: int, total: int, records: int) -> Callable[[int], float]:
    """The `done` of a block that has so many records, and is this part of a whole."""
    return lambda taken: (start + (stop - start) * min(1, taken / max(1, records))) / total


def _joined(extents: list[Extent]) -> list[tuple[int, int]]:
    """The start and stop of each run of extents that touch."""
    runs: list[tuple[int, int]] = []
    for start, length, *_ in extents:
        runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, start + length))
    return runs


def _corrupt(place: str, error: ValueError) -> DecodeError:
    return DecodeError(f"it is truncated or corrupt at or after {place}: {error}")


def _counting_from(byte: int) -> str:
    return f" (counting from byte {byte:,})" if byte else ""


def _counted(rows: Iterator[Any], promised: int) -> Iterator[Any]:
    held = 0
    for held, row in enumerate(rows, 1):  # noqa: B007
        yield row
    if held != promised:
        raise DecodeError(f"it is corrupt: a row group holds {held:,} of its {promised:,} rows")


def _read_through(form: UserFormat, file: "_File") -> Iterator[Any]:
    """What `read` gives. Bad compression shows though `read` catches it, or stops before it."""
    try:
        yield from form.records_in(_Buffered(file))
    except DecodeError:
        if not file.fault:
            raise
    try:
        file.size()
    except ValueError as error:
        raise DecodeError(f"it is truncated or corrupt: {error}") from error


def _out_of_order(fault: str, command: str) -> Unskippable:
    return Unskippable(
        f"{fault}, and a stream reads a tar in order. Pack it with `{command}`, or pass "
        "stream(records(pattern))"
    )


class _TarSamples:
    """Follows a tar's members, for the faults that no one block shows."""

    def __init__(self) -> None:
        self.apart: str | None = None  # a member that `records` would join to an earlier sample
        self.looks_unsorted = False  # two neighbours have no extension in common
        self._key = self._first = ""  # of the latest sample, and its first member
        self._extensions, self._previous = set[str](), set[str]()
        self._fewest = math.inf  # members in any before it
        self._seen: dict[str, set[str]] = {}  # the extensions of early and of recent samples

    def add(self, name: str | None) -> bool:
        """Returns whether the member begins a sample."""
        if not (name and (part := part_of_sample(name))):
            return False
        if is_new := part[0] != self._key:
            self.end()
            self._fewest = min(self._fewest, len(self._extensions) or math.inf)
            self._key, self._first, self._extensions = part[0], name, set()
        self._extensions.add(part[1])
        return is_new

    def end(self) -> bool:
        """The latest sample has all its members."""
        if (earlier := self._seen.get(self._key)) and earlier.isdisjoint(self._extensions):
            self.apart = self._first
        self.looks_unsorted |= bool(self._previous) and self._previous.isdisjoint(self._extensions)
        self._previous = self._extensions
        if len(self._seen) > _KEYS_KEPT:
            self._seen = dict(itertools.islice(self._seen.items(), _KEYS_KEPT // 2))
        self._seen[self._key] = self._extensions
        return False

    def check_last(self, unseen: IO[bytes] | None) -> None:
        """A tar with no end blocks must stop after a whole sample. Give it if it was begun late."""
        if len(self._extensions) >= self._fewest:
            return
        if not unseen:
            raise stops_within(self._key)
        unseen.seek(0)
        samples = _TarSamples()
        for name, _ in raw_members(unseen, 0):
            samples.add(name)
        samples.check_last(None)


class _Buffered(io.BufferedReader):
    """As `BytesIO` does, it makes room only for the bytes that are there. A size may be corrupt."""

    def __init__(self, raw: "_File") -> None:
        super().__init__(raw, 1 << 16)

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and 0 <= size <= _MAX_AHEAD:
            return super().read(size)
        out, left = io.BytesIO(), math.inf if size is None or size < 0 else size
        while piece := super().read(int(min(_MAX_AHEAD, left - out.tell()))):
            out.write(piece)
        return out.getvalue()


class _File(io.RawIOBase):
    """A file to read and seek in."""

    name: str
    fault: Exception | None = None  # in its compression, which every later read raises again
    _at = _returns = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset < 0 and whence == io.SEEK_SET:
            raise ValueError(f"negative seek value {offset}")
        self._at = max(0, offset + (self.size() if whence == io.SEEK_END else self._at * whence))
        return self._at

    def readinto(self, into: Any) -> int:
        data = self._rest()[: len(into)]
        into[: len(data)] = data
        self._at += len(data)
        return len(data)

    def size(self) -> int:
        raise NotImplementedError

    def _rest(self) -> memoryview:
        """Some bytes from the present position on, and none only at the end."""
        raise NotImplementedError


class _Pages(_File):
    """A shard's stored bytes, fetched a page at a time and ahead of their use."""

    def __init__(
        self, share: ShardPiece, ahead: ReadAhead, following: Callable[[], Iterator[Span]]
    ) -> None:
        self.name = show(share.shard.url)
        self._share, self._ahead, self._following = share, ahead, following
        self._kept: dict[int, bytes] = {}
        self._dropped: set[int] = set()

    def wait(self) -> Iterator[Wait]:
        """Until the next block has likely arrived."""
        stop = min(self.size(), self._at + _BLOCK)
        return self._ahead.expect(self._lacking(self._at, stop), self._later())

    def _lacking(self, start: int, stop: int) -> Iterator[Span]:
        for at in range(start - start % _PAGE, stop if start < stop else 0, _PAGE):
            if at not in self._kept:
                yield from self._share.spans(at, at + _PAGE)

    def _later(self) -> Iterator[Span]:
        return itertools.chain(self._lacking(self._at, self.size()), self._following())

    def size(self) -> int:
        return self._share.shard.size

    def _rest(self) -> memoryview:
        if self._at >= self.size():
            return memoryview(b"")
        first = self._at - self._at % _PAGE
        if first not in self._kept:
            self._fetch(first)
        return memoryview(self._kept[first])[self._at - first :]

    def _fetch(self, first: int) -> None:
        [span], kept = self._share.spans(first, first + _PAGE), self._kept
        is_next = first - _PAGE in kept
        self._returns += first in self._dropped and not is_next
        for at in list(kept)[: 1 - self._most_kept]:
            if at + _PAGE < self.size():  # the last may hold a footer, and is read again
                del kept[at]
                self._dropped.add(at)
        kept[first] = self._ahead.take(span)[0]
        if is_next:
            self._ahead.ask_ahead(self._later())
        else:
            self._ahead.forget(span[0], but=range(first, first + _PAGE + _MAX_AHEAD))

    @property
    def _most_kept(self) -> int:
        return _PAGES_KEPT if self._returns < _MAX_RETURNS else index.MAX_BLOCK // _PAGE


class _Inflated(_File):
    """The contents of a compressed shard. To seek back is to inflate it again from the start."""

    def __init__(self, pages: _Pages, codec: Codec) -> None:
        self.name = pages.name
        self._pages, self._inflate = pages, functools.partial(inflate_file, pages, codec)
        self._rewind()

    def _rewind(self) -> None:
        self._pages.seek(0)
        self._pieces, self._piece, self._first = self._inflate(), bytearray(), 0

    def size(self) -> int:
        while self._next():
            pass
        return self._first + len(self._piece)

    def _next(self) -> bool:
        if self.fault:
            raise self.fault
        try:
            piece = next(self._pieces, None)
        except (ValueError, MemoryError) as error:
            self.fault = error
            raise
        if piece is None:
            return False
        if self._returns < _MAX_RETURNS or len(self._piece) > index.MAX_BLOCK:
            self._piece, self._first = bytearray(), self._first + len(self._piece)
        self._piece += piece
        return True

    def _rest(self) -> memoryview:
        if self._at < self._first:
            self._returns += self._first > _PAGE  # nearer the start, it costs little
            self._rewind()
        while self._at >= self._first + len(self._piece) and self._next():
            pass
        return memoryview(self._piece)[self._at - self._first :]
