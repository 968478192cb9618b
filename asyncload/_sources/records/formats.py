"""What a format of shard must supply, and those that need no pyarrow: JSON Lines, tar, `read=`."""

import io
import itertools
import json
import random
import re
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from asyncload._arguments import format_size
from asyncload._errors import DecodeError, redact, show
from asyncload._order import generators
from asyncload._sources.archives.index import ArchiveIndex, index_of
from asyncload._sources.archives.tar import BLOCK, tar_members
from asyncload._sources.compression import BY_ENDING, CODECS, Codec, codec_of, inflate
from asyncload._sources.reader import (
    ArchiveMember,
    MemoryReader,
    Reader,
    RemoteReader,
    ScanReader,
    check_range,
    finish,
)
from asyncload._sources.records import index
from asyncload._sources.records.index import BlockEntry, Extent, ShardIndex
from asyncload._sources.strings import offsets_of

_T = TypeVar("_T")

BLANK = object()  # what a line with no record is parsed as
_BLANK = b" \t\r\n\xef\xbb\xbf"  # the last three are UTF-8's byte order mark
_DOCUMENT = "it is one JSON document, and not a value on each line. Pass read=json.load for a list"
_LIST_OF_OBJECTS = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*\{[^\n]*(\n\s*(\S)?)?")
_NOT_LINES = {
    rb"\xff\xfe|\xfe\xff": "it is in UTF-16. Save it as UTF-8",
    rb"(\xef\xbb\xbf)?\s*[\[{]\s*\n": _DOCUMENT,
    rb"[^\r\n]*\r[^\r\n]": "its lines end in carriage returns alone. Save it with line feeds",
}

_MAX_GAP = 8 << 20  # a larger member of a tar is stepped over, which is quicker than reading it


class StoredBlock(NamedTuple):
    """A block that has been fetched, in the order of its extents."""

    url: str
    entry: BlockEntry
    head: str
    data: bytes
    is_whole: bool  # it is the whole shard
    progress: Callable[[int], None]  # is given the bytes that it has been inflated to so far
    is_inflated: bool = False  # already, whatever its shard's name says

    @property
    def codec(self) -> Codec | None:
        return None if self.is_inflated else endings_of(self.url).codec


class BadRecord(NamedTuple):
    """Takes the place of one record that cannot be used, in a block that otherwise can."""

    reason: str


class UserFault(DecodeError):
    """The user's code failed. It says where, and its cause has a traceback worth showing."""


class ShardFormat(ABC):
    """A kind of shard. Its errors are `DecodeError`s that leave it to the caller to name it."""

    has_metadata = False  # its shards say where their blocks are, so `scan` is quick
    counts_in_memory = True  # `count` holds all of a shard, inflated

    def __init__(self, columns: list[str] | None, in_path: Collection[str] = ()) -> None:
        """`in_path` are the columns that a shard may lack, since its folder's name gives them."""
        self.columns, self._in_path = columns, in_path

    async def scan(self, reader: RemoteReader, block_size: int) -> ShardIndex | None:
        """Find a shard's blocks, of about this size if there is a choice. `None` if it is one."""
        return None

    @abstractmethod
    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        """A block's records."""

    def count(self, block: StoredBlock) -> int:
        return sum(1 for _ in self.unpack(block))

    def writer(self, head: str) -> str:
        """The program that wrote a shard, if the shard says."""
        return ""

    def narrowed(self, entry: BlockEntry, head: str) -> BlockEntry:
        """The part of a block that holds our columns, if it was indexed with more."""
        return entry

    def where(self, entry: BlockEntry) -> str:
        """A block's place in its shard, for an error."""
        return f"records {entry.before:,} to {entry.before + entry.records - 1:,}"

    def _chosen(self, record: Any, where: str, *always: str) -> Any:
        """Our columns of one record, for formats in which each has its own."""
        if self.columns is None:
            return record
        held = list(record) if isinstance(record, Mapping) else []
        if lacking := [n for n in self.columns if n not in held and n not in self._in_path]:
            return BadRecord(f"{where} has no {lacking[0]!r}; it has {held!r:.200}")
        return {name: record[name] for name in (*always, *self.columns) if name in held}


class Endings(NamedTuple):
    """What a shard's name says of it, such as "jsonl" and gzip."""

    kind: str
    codec: Codec | None


def endings_of(url: str) -> Endings:
    stem, _, last = redact(url).rpartition("/")[2].lower().rpartition(".")
    if codec := BY_ENDING.get(last):
        return Endings(stem.rpartition(".")[2], codec)
    tars = (Endings("tar", codec) for codec in CODECS if codec.tar_ending == last)
    return next(tars, Endings(last, None))


def pieces(block: StoredBlock, *, lines: bool = False) -> Iterator[bytes]:
    """A block's bytes, decompressed as its shard's name says. `lines` is how errors count."""
    if not (codec := block.codec):
        yield block.data
        return
    size = breaks = 0

    def reached() -> str:
        return f"line {breaks + 1:,}" if lines else f"byte {size:,} of its contents"

    try:
        for piece in inflate(block.data, codec):
            size, breaks = size + len(piece), breaks + (piece.count(b"\n") if lines else 0)
            if size > index.MAX_BLOCK:
                raise too_large(f"inflated as far as {reached()}")
            block.progress(size)
            yield piece
    except ValueError as error:
        raise DecodeError(f"it is truncated or corrupt at {reached()}: {error}") from error


def inflated(block: StoredBlock) -> bytes:
    """All of `pieces`."""
    if not block.codec:
        return block.data
    out = io.BytesIO()
    out.writelines(pieces(block))
    return out.getvalue()


def too_large(how: str) -> DecodeError:
    return DecodeError(
        f"{how}, it is over the limit of {format_size(index.MAX_BLOCK)} for one block. Write "
        "smaller shards or row groups, or choose fewer columns"
    )


# JSON Lines


class JsonLines(ShardFormat):
    """A record is a parsed line, less blank ones. A plain shard is cut into blocks at line ends."""

    counts_in_memory = False

    async def scan(self, reader: RemoteReader, block_size: int) -> ShardIndex | None:
        if endings_of(reader.info.url).codec:
            return None
        blocks, pending, start, lines = [], bytearray(), 0, 0
        async with ScanReader(reader, reader.size) as scan:
            for at in range(0, reader.size, block_size):
                pending += await scan.read(at, min(block_size, reader.size - at))
                if not at:
                    _check_start(bytes(pending[:4096]))
                if len(pending) > index.MAX_BLOCK:
                    raise too_large(f"with line {lines + 1:,}")
                last = at + block_size >= reader.size
                if end := len(pending) if last else pending.rfind(b"\n", at - start) + 1:
                    text = bytes(pending[:end])
                    if not start:
                        _check_first_line(text, reader.info.url, is_all=last)
                    blocks.append(BlockEntry(_count(text), lines, [Extent(start, end)]))
                    start, lines = start + end, lines + text.count(b"\n")
                    del pending[:end]
        return ShardIndex(blocks)

    def count(self, block: StoredBlock) -> int:
        return sum(map(_count, _texts(block)))

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        lines = itertools.chain.from_iterable(map(io.BytesIO, _texts(block)))
        for number, line in enumerate(lines, block.entry.before + 1):
            if (record := self.parse(line, f"line {number:,}")) is not BLANK:
                yield record

    def parse(self, line: bytes, where: str) -> Any:
        if not line.strip(_BLANK):
            return BLANK
        try:
            record = json.loads(line.decode("utf-8-sig").rstrip("\r\n"))
        except (ValueError, RecursionError) as error:
            fault = str(error).replace("line 1 column", "column")
            return BadRecord(f"{where} is not JSON in UTF-8: {fault}")
        return self._chosen(record, where)

    def where(self, entry: BlockEntry) -> str:
        return f"the {entry.records:,} records from line {entry.before + 1:,} on"


def _texts(block: StoredBlock) -> Iterator[bytes]:
    """A block's text in runs of whole lines, so that it is never all inflated at once."""
    pending, is_first = bytearray(), block.is_whole
    if not (is_first or block.codec):
        yield block.data
        return
    for piece in itertools.chain(pieces(block, lines=True), [None]):
        pending += piece or b""
        cut = pending.rfind(b"\n", len(pending) - len(piece or b"")) + 1
        if end := len(pending) if piece is None else cut:
            text = bytes(memoryview(pending)[:end])
            del pending[:end]
            if is_first:
                check_text(text, block.url, is_all=not pending)
            is_first = False
            yield text


def check_text(text: bytes, url: str, *, is_all: bool) -> None:
    """Refuse a shard whose first bytes show that it is not JSON Lines."""
    _check_start(text[:4096])
    if is_all or b"\n" in text.lstrip(_BLANK):
        _check_first_line(text, url, is_all=is_all)


def _check_first_line(text: bytes, url: str, *, is_all: bool) -> None:
    """Tell a list of records from lines that are each a list, as a chat's messages are."""
    if found := _LIST_OF_OBJECTS.match(text):
        ended, followed = found[1], found[2] or not is_all
        closed = text[: found.start(1) if ended else None].rstrip().endswith(b"]")
        if not (closed and ended and (followed or endings_of(url).kind != "json")):
            raise DecodeError(_DOCUMENT)


def _check_start(lead: bytes) -> None:
    """Refuse a file of which every line would be bad."""
    if (codec := codec_of(lead)) and codec.endings:
        raise DecodeError(f"it is compressed. End its name with .{codec.endings[0]} to say so")
    for pattern, reason in _NOT_LINES.items():
        if re.match(pattern, lead):
            raise DecodeError(reason)


def _count(text: bytes) -> int:
    return sum(1 for line in io.BytesIO(text) if line.strip(_BLANK))


# Tar


class Tar(ShardFormat):
    """A record is a sample as `archives` groups them, with its members' bytes by extension.

    A plain shard that is scanned is cut into blocks between samples.
    """

    async def scan(self, reader: RemoteReader, block_size: int) -> ShardIndex | None:
        if endings_of(reader.info.url).codec:
            return None
        async with ScanReader(reader, _MAX_GAP) as scan:
            members, samples = await _parse(scan, is_whole=True)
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
        raise stops_within(samples.keys[-1])
    return members, samples


def stops_within(key: str) -> DecodeError:
    return DecodeError(f"it is truncated: it stops within the sample {key!r}")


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


# The user's `read`


class UserFormat(ShardFormat):
    """Shards that the user's `read` makes records of."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        super().__init__(None)
        self.read = read

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        file, held = io.BytesIO(inflated(block)), generators.HeldGenerators({"read": self.read})
        file.name = show(block.url)
        saved = [*generators.save_generators(generators.global_generators()), *held.save()]
        seed_read(held, block.url)
        try:
            yield from self.records_in(file)
        finally:
            generators.restore_generators(saved)

    def records_in(self, file: IO[bytes]) -> Iterator[Any]:
        given = 0
        try:
            made = self.read(file)
            if made is None or isinstance(made, str | bytes | Mapping):
                raise TypeError(f"it must yield records, and returned {type(made).__name__}")
            for record in made:
                yield record
                given += 1
        except Exception as error:
            raise UserFault(
                f"read= failed at record {given:,}: {type(error).__name__}: {error}"
            ) from error


def seed_read(held: generators.HeldGenerators, url: str) -> None:
    """Seed the global generators, and those that `read` holds, by a shard's name.

    So a shard gives the same records when it is counted, indexed and loaded, in any process.
    """
    name = xxh3_64_intdigest(ascii(url.partition("?")[0].rpartition("/")[2]).encode())
    key = xxh3_64_intdigest(struct.pack("<4Q", 0, 0, name, 4))  # saved states rely on this
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)
    held.seed(key)


def with_torch_seeded(unpack: Callable[[], _T]) -> _T:
    """Unpack a block, and again if `read` imported torch, which was not there to be seeded."""
    had_torch, result = "torch" in sys.modules, unpack()
    return result if had_torch or "torch" not in sys.modules else unpack()
