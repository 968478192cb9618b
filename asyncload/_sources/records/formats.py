"""What each kind of shard must supply, and what they share."""

import bz2
import gzip
import io
import lzma
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from asyncload._errors import DecodeError, redact
from asyncload._sources.reader import RemoteReader
from asyncload._sources.records import index
from asyncload._sources.records.index import BlockEntry, ShardIndex
from asyncload._units import format_size

_INFLATE_STEP = 1 << 20


class StoredBlock(NamedTuple):
    """A block that has been fetched, in the order of its extents."""

    url: str
    entry: BlockEntry
    head: str
    data: bytes
    is_whole: bool  # it is the whole shard
    progress: Callable[[], None]  # shows that a long step is not frozen


class BadRecord(NamedTuple):
    """Takes the place of one record that cannot be used, in a block that otherwise can."""

    reason: str


class ShardFormat(ABC):
    """A kind of shard. Its errors are `DecodeError`s that leave it to the caller to name it."""

    has_metadata = False  # its shards say where their blocks are, so `scan` is quick

    def __init__(self, columns: list[str] | None) -> None:
        self.columns = columns

    async def scan(self, reader: RemoteReader, block_size: int) -> ShardIndex | None:
        """Find a shard's blocks, of about this size if there is a choice. `None` if it is one."""
        return None

    @abstractmethod
    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        """A block's records."""

    def count(self, block: StoredBlock) -> int:
        return sum(1 for _ in self.unpack(block))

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
        if lacking := [name for name in self.columns if name not in held]:
            return BadRecord(f"{where} has no {lacking[0]!r}; it has {held!r:.200}")
        return {name: record[name] for name in (*always, *self.columns)}


class UserFormat(ShardFormat):
    """Shards that the user's `read` makes records of."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        super().__init__(None)
        self._read = read

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        file, given = io.BytesIO(inflated(block)), 0
        file.name = redact(block.url)
        try:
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


def _open_zstd(file: Any) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Text dumps are often made with `--long=31`, which the default limit refuses.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


_CODECS: dict[str, Callable[[Any], Any]] = {
    "gz": gzip.open,
    "gzip": gzip.open,
    "zst": _open_zstd,
    "zstd": _open_zstd,
    "bz2": bz2.open,
    "xz": lzma.open,
}
_SHORT_FORMS = {"tgz": "tar.gz", "tzst": "tar.zst", "tbz2": "tar.bz2", "txz": "tar.xz"}


class Endings(NamedTuple):
    """What a shard's name says of it, such as "jsonl" and "gz"."""

    kind: str
    codec: str | None


def endings_of(url: str) -> Endings:
    stem, _, last = redact(url).rpartition("/")[2].lower().rpartition(".")
    parts = f"{stem}.{_SHORT_FORMS.get(last, last)}".split(".")
    return Endings(parts[-2], parts[-1]) if parts[-1] in _CODECS else Endings(parts[-1], None)


def inflated(block: StoredBlock, *, lines: bool = False) -> bytes:
    """A block's bytes, decompressed as its shard's name says. `lines` is how errors count."""
    if not (codec := endings_of(block.url).codec):
        return block.data
    out = io.BytesIO()

    def reached() -> str:
        breaks = out.getvalue().count(b"\n") if lines else 0
        return f"line {breaks + 1:,}" if lines else f"byte {out.tell():,} of its contents"

    with _CODECS[codec](io.BytesIO(block.data)) as file:
        try:
            while out.tell() <= index.MAX_BLOCK and (piece := file.read1(_INFLATE_STEP)):
                out.write(piece)
                block.progress()
        except Exception as error:  # each codec has errors of its own
            raise DecodeError(f"it is truncated or corrupt at {reached()}: {error}") from error
    if out.tell() > index.MAX_BLOCK:
        raise too_large(f"inflated as far as {reached()}")
    return out.getvalue()


def too_large(how: str) -> DecodeError:
    return DecodeError(
        f"{how}, it is over the limit of {format_size(index.MAX_BLOCK)} for one block. Write "
        "smaller shards or row groups, or choose fewer columns"
    )
