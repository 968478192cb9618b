"""What each kind of shard must supply, and what they share."""

import contextlib
import io
import random
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from asyncload._arguments import format_size
from asyncload._errors import DecodeError, redact, show
from asyncload._order import generators
from asyncload._sources.compression import CODECS, inflate
from asyncload._sources.reader import RemoteReader
from asyncload._sources.records import index
from asyncload._sources.records.index import BlockEntry, ShardIndex

_T = TypeVar("_T")


class StoredBlock(NamedTuple):
    """A block that has been fetched, in the order of its extents."""

    url: str
    entry: BlockEntry
    head: str
    data: bytes
    is_whole: bool  # it is the whole shard
    progress: Callable[[int], None]  # is given the bytes that it has been inflated to so far


class BadRecord(NamedTuple):
    """Takes the place of one record that cannot be used, in a block that otherwise can."""

    reason: str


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


class UserFormat(ShardFormat):
    """Shards that the user's `read` makes records of."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        super().__init__(None)
        self._read = read

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        file, given = io.BytesIO(inflated(block)), 0
        file.name = show(block.url)
        try:
            with _seeded(self._read, block.url):
                made = self._read(file)
                if made is None or isinstance(made, str | bytes | Mapping):
                    raise TypeError(f"it must yield records, and returned {type(made).__name__}")
                for record in made:
                    yield record
                    given += 1
        except Exception as error:
            raise DecodeError(
                f"read= failed at record {given:,}: {type(error).__name__}: {error}"
            ) from error


@contextlib.contextmanager
def _seeded(read: Callable[[Any], Any], url: str) -> Iterator[None]:
    """Seed every generator by the shard's name, and afterwards put them back as they were.

    So a shard gives the same records when it is counted, indexed and loaded, in any process.
    """
    name = xxh3_64_intdigest(ascii(url.partition("?")[0].rpartition("/")[2]).encode())
    key = xxh3_64_intdigest(struct.pack("<4Q", 0, 0, name, 4))  # saved states rely on this
    held = generators.HeldGenerators({"read": read})
    saved = [*generators.save_generators(generators.global_generators()), *held.save()]
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)
    held.seed(key)
    try:
        yield
    finally:
        generators.restore_generators(saved)


def with_torch_seeded(unpack: Callable[[], _T]) -> _T:
    """Unpack a block, and again if `read` imported torch, which was not there to be seeded."""
    had_torch, result = "torch" in sys.modules, unpack()
    return result if had_torch or "torch" not in sys.modules else unpack()


_SHORT_FORMS = {"tgz": "tar.gz", "tzst": "tar.zst", "tbz2": "tar.bz2", "txz": "tar.xz"}


class Endings(NamedTuple):
    """What a shard's name says of it, such as "jsonl" and "gz"."""

    kind: str
    codec: str | None


def endings_of(url: str) -> Endings:
    stem, _, last = redact(url).rpartition("/")[2].lower().rpartition(".")
    parts = f"{stem}.{_SHORT_FORMS.get(last, last)}".split(".")
    return Endings(parts[-2], parts[-1]) if parts[-1] in CODECS else Endings(parts[-1], None)


def pieces(block: StoredBlock, *, lines: bool = False) -> Iterator[bytes]:
    """A block's bytes, decompressed as its shard's name says. `lines` is how errors count."""
    if not (codec := endings_of(block.url).codec):
        yield block.data
        return
    size = breaks = 0

    def reached() -> str:
        return f"line {breaks + 1:,}" if lines else f"byte {size:,} of its contents"

    try:
        for piece in inflate(block.data, CODECS[codec]):
            size, breaks = size + len(piece), breaks + (piece.count(b"\n") if lines else 0)
            if size > index.MAX_BLOCK:
                raise too_large(f"inflated as far as {reached()}")
            block.progress(size)
            yield piece
    except ValueError as error:
        raise DecodeError(f"it is truncated or corrupt at {reached()}: {error}") from error


def inflated(block: StoredBlock) -> bytes:
    """All of `pieces`."""
    if not endings_of(block.url).codec:
        return block.data
    out = io.BytesIO()
    out.writelines(pieces(block))
    return out.getvalue()


def too_large(how: str) -> DecodeError:
    return DecodeError(
        f"{how}, it is over the limit of {format_size(index.MAX_BLOCK)} for one block. Write "
        "smaller shards or row groups, or choose fewer columns"
    )
