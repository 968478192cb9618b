"""Arrow IPC, as a stream or a file, and what Parquet shares with it.

A block is a run of record batches.
"""

import contextlib
import copy
import copyreg
import io
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from asyncload._errors import DecodeError
from asyncload._sources.listing import for_each
from asyncload._sources.reader import Reader, RemoteReader, ScanReader, check_range
from asyncload._sources.records import index
from asyncload._sources.records.formats import ShardFormat, StoredBlock, too_large
from asyncload._sources.records.index import BlockEntry, Extent, ShardIndex

_ROWS_AT_ONCE = 256  # as Python objects, which take several times the memory
_BYTES_AT_ONCE = 256_000_000  # that so many rows could grow to, by repeating a dictionary's value
_MAX_GAP = 512 << 10  # a larger batch is stepped over, which is quicker than reading it
_TAIL = 64 << 10  # enough for most footers

_FILE_MAGIC, _CONTINUATION = b"ARROW1", b"\xff" * 4
_NO_FOOTER = "it is truncated: it has no footer, as when its writer was not closed"
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)

_KEY = b"huggingface"
_MEDIA = ("Audio", "Image", "Video")

Features = dict[str, Any]  # one feature, which has a `_type`, or a dict of them by name


def _interval(*parts: int) -> Any:
    return pa.MonthDayNano(parts)


copyreg.pickle(pa.MonthDayNano, lambda value: (_interval, tuple(value)))  # pyarrow's does not


def rows_at_once(shared: int) -> int:
    """How many rows to expand together, if each may hold a copy of a value of `shared` bytes."""
    return max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // max(1, shared)))


class Columnar(ShardFormat):
    """What Arrow and Parquet share. A record is a dict, as `to_pylist` gives it."""

    has_metadata = True

    def where(self, entry: BlockEntry) -> str:
        return f"rows {entry.before:,} to {entry.before + entry.records - 1:,}"

    def _check_columns(self, names: list[str]) -> None:
        for name in names if self.columns is None else self.columns:
            if name not in names and name not in self._in_path:
                raise DecodeError(f"there is no column {name!r}; the columns are {names!r:.500}")
            if names.count(name) > 1:
                raise DecodeError(f"it has two columns named {name!r}. Choose others with columns=")

    def _rows(self, batches: Iterable[Any]) -> Iterator[Any]:
        features = None
        for batch in batches:
            if not batch.num_rows:  # pyarrow crashes on measuring an empty union
                continue
            features = media_features(batch.schema) if features is None else features
            if self.columns is not None:
                batch = batch.select([name for name in self.columns if name in batch.schema.names])
            batch.validate(full=True)  # bad offsets would crash the worker
            if batch.get_total_buffer_size() > index.MAX_BLOCK:
                raise too_large("inflated")
            step = rows_at_once(max(map(_longest_shared, batch.columns), default=0))
            for at in range(0, batch.num_rows, step):
                yield from with_cells(batch.slice(at, step).to_pylist(), features)


def _longest_shared(array: Any) -> int:
    """The size of the largest value that is stored once, for any number of rows."""
    if isinstance(array, pa.DictionaryArray | pa.RunEndEncodedArray):
        values = array.dictionary if isinstance(array, pa.DictionaryArray) else array.values
        if (size := values.get_total_buffer_size()) > _BYTES_AT_ONCE // _ROWS_AT_ONCE:
            with contextlib.suppress(pa.ArrowNotImplementedError):  # they are not text
                size = pc.max(pc.binary_length(values)).as_py() or 0
        return int(size)
    if isinstance(array, pa.StructArray):
        return max(map(_longest_shared, map(array.field, range(array.type.num_fields))), default=0)
    inner = getattr(array, "storage", getattr(array, "values", None))
    return 0 if inner is None else _longest_shared(inner)


@contextlib.contextmanager
def as_corrupt() -> Iterator[None]:
    """Translate what pyarrow raises on bytes in memory."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, LookupError, struct.error) as error:
        raise DecodeError(f"it is truncated or corrupt: {error}") from error


class ArrowIpc(Columnar):
    """Only a batch's own header says how many rows it has, so `scan` reads every one."""

    async def scan(self, reader: RemoteReader, block_size: int) -> ShardIndex:
        async with ScanReader(reader, _MAX_GAP) as scan:
            is_file = await reader.read(0, min(reader.size, len(_FILE_MAGIC))) == _FILE_MAGIC
            head, messages = await (_read_file(reader, scan) if is_file else _read_stream(scan))
        with as_corrupt():
            names = pa.ipc.open_stream(head).schema.names
        self._check_columns(names)
        return ShardIndex(_runs(messages, block_size), head.hex(), names)

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        with as_corrupt():
            stream = bytes.fromhex(block.head) + block.data
            yield from self._rows(pa.ipc.open_stream(stream, options=_ONE_THREAD))

    # For a stream, which needs no counts and so no index.

    @as_corrupt()
    def open_file(self, file: IO[bytes]) -> tuple[int, Callable[[int], Iterator[Any]]] | None:
        """The number of batches, and a function for one's rows. `None` if it has no footer."""
        is_file = file.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        if not is_file:
            file.seek(0)
            return None
        file.seek(-len(_FILE_MAGIC), io.SEEK_END)
        if file.read() != _FILE_MAGIC:
            raise DecodeError(_NO_FOOTER)
        reader = pa.ipc.open_file(file, options=_ONE_THREAD)
        self._check_columns(reader.schema.names)
        return reader.num_record_batches, lambda n: self._checked_rows(map(reader.get_batch, [n]))

    def walk_stream(self, file: IO[bytes], start: int) -> Iterator[tuple[int, int, Any]]:
        """The offset, the size and the rows of each batch from the one at `start` on."""
        at = 0
        try:
            with as_corrupt():
                reader = pa.ipc.open_stream(file, options=_ONE_THREAD)
                self._check_columns(reader.schema.names)
                if not any(map(_has_dictionary, reader.schema.types)):  # which may be anywhere
                    file.seek(max(start, file.tell()))
                at = file.tell()
                for batch in reader:
                    if at >= start:
                        yield at, batch.num_rows, self._checked_rows([batch])
                    at = file.tell()
            if file.read(1):
                raise DecodeError(
                    "its stream ends, and more follows. Keep each in a file of its own"
                )
        except DecodeError as error:
            raise DecodeError(f"at byte {at:,}: {error}") from error

    def _checked_rows(self, batches: Iterable[Any]) -> Iterator[Any]:
        with as_corrupt():
            yield from self._rows(batches)


def _has_dictionary(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, inner))


class _IpcMessage(NamedTuple):
    """What a message's header says. pyarrow would need the body too."""

    kind: int
    extent: Extent
    number: int  # a batch's rows, or a dictionary's id
    is_delta: bool  # it adds to that dictionary, and does not replace it


class _FlatTable(NamedTuple):
    """A table in a FlatBuffer, whose fields go by their position in Arrow's .fbs files."""

    data: bytes
    at: int

    @classmethod
    def root(cls, data: bytes) -> "_FlatTable":
        return cls(data, struct.unpack_from("<I", data)[0])

    def number(self, position: int, code: str) -> int:
        at = self._field(position)
        return int(struct.unpack_from(code, self.data, at)[0]) if at else 0

    def child(self, position: int) -> "_FlatTable":
        """The table or vector that a field points to."""
        return self._replace(at=self._field(position) + self.number(position, "<I"))

    def blocks(self, position: int) -> slice:
        """Where a footer's vector of `Block`s is."""
        at = self.child(position).at
        return slice(at + 4, at + 4 + 24 * (at and struct.unpack_from("<I", self.data, at)[0]))

    def _field(self, position: int) -> int:
        fields, at = self.at - struct.unpack_from("<i", self.data, self.at)[0], 4 + 2 * position
        if at >= struct.unpack_from("<H", self.data, fields)[0]:
            return 0
        offset: int = struct.unpack_from("<H", self.data, fields + at)[0]
        return offset and self.at + offset


async def _read_stream(scan: ScanReader) -> tuple[bytes, list[_IpcMessage]]:
    """A stream's schema and other messages. It has no footer, so each leads to the next."""
    head, at, rows = b"", 0, 0
    messages: list[_IpcMessage] = []
    while at < scan.size:
        header, message = await _message_at(scan, at, rows)
        if message is None:
            if at + len(header) < scan.size:
                raise DecodeError(
                    f"its stream ends at row {rows:,}, and more follows. Keep each stream in a "
                    "file of its own"
                )
            break
        if (message.kind == _SCHEMA) == bool(head):
            raise DecodeError(f"it is corrupt at row {rows:,}: its schema is out of place")
        head, at = head or header, at + message.extent.length
        rows += message.number * (message.kind == _BATCH)
        messages.append(message)
    return head, messages


async def _read_file(reader: RemoteReader, scan: ScanReader) -> tuple[bytes, list[_IpcMessage]]:
    """A file's schema and messages, as its footer lists them."""
    tail = bytes(await reader.read(max(0, reader.size - _TAIL), min(reader.size, _TAIL)))
    if len(tail) < 18 or not tail.endswith(_FILE_MAGIC):
        raise DecodeError(_NO_FOOTER)
    length = int.from_bytes(tail[-10:-6], "little") + 10
    tail = bytes(await reader.read(reader.size - length, length))
    with as_corrupt():
        pa.ipc.open_file(_FILE_MAGIC + bytes(2) + tail)  # which verifies the footer
        footer = _FlatTable.root(tail[:-10])
        lists = [footer.blocks(2), footer.blocks(3)]  # dictionaries hold for every batch
        places = [at for part in lists for at, _ in struct.iter_unpack("<q16s", footer.data[part])]
    found: dict[int, _IpcMessage | None] = {}

    async def read_header(at: int, through: Reader | None = None) -> None:
        _, found[at] = await _message_at(through or copy.copy(reader), at, 0)

    if reader.size > _MAX_GAP * len(places):  # large batches: many small reads, all at once
        await for_each(places, read_header)
    else:
        for at in sorted(places):
            await read_header(at, scan)
    if not all(message and message.kind != _SCHEMA for message in found.values()):
        raise DecodeError("it is corrupt: its footer lists a batch that is not there")
    return _schema_message(footer, lists), [m for at in places if (m := found[at])]


def _schema_message(footer: _FlatTable, unused: list[slice]) -> bytes:
    """A `Message` that points to the schema inside a copy of the footer.

    Not every writer's file starts with one, and pyarrow's own would renumber the dictionaries.
    """
    body = bytearray(footer.data) + bytes(-len(footer.data) % 8)
    for part in unused:  # so that the shards of one dataset share their head
        body[part] = bytes(len(body[part]))
    fields = struct.pack("<I5H2x", 16, 10, 12, 4, 6, 8)
    table = struct.pack("<ihBxI4x", 12, footer.number(0, "<h"), _SCHEMA, 8 + footer.child(1).at)
    return _CONTINUATION + struct.pack("<I", 32 + len(body)) + fields + table + body


async def _message_at(scan: Reader, at: int, rows: int) -> tuple[bytes, _IpcMessage | None]:
    """The header that starts here, and what it says. That is `None` at the end of a stream."""
    prefix = bytes(await scan.read(at, 4))
    if prefix == _CONTINUATION:  # which Arrow has written since 0.15
        prefix += await scan.read(at + 4, 4)
    length = int.from_bytes(prefix[-4:], "little")
    if not length:
        return prefix, None
    if len(prefix) == 4 and (length % 4 or at + length > scan.size):
        raise DecodeError(
            f"it is corrupt at row {rows:,}, or is not Arrow: byte {at:,} is {prefix!r}"
        )
    flat = bytes(await scan.read(at + len(prefix), length))
    with as_corrupt():
        message = _FlatTable.root(flat)
        kind, inner = message.number(1, "<B"), message.child(2)
        number = inner.number(0, "<Q") if kind in (_DICTIONARY, _BATCH) else 0
        is_delta = kind == _DICTIONARY and bool(inner.number(2, "<B"))
        extent = Extent(at, len(prefix) + length + message.number(3, "<Q"))
    check_range(scan.size, at, extent.length)
    return prefix + flat, _IpcMessage(kind, extent, number, is_delta)


def _runs(messages: list[_IpcMessage], block_size: int) -> list[BlockEntry]:
    """Join adjacent batches into blocks, each with the dictionaries that are then in force."""
    dictionaries: list[_IpcMessage] = []
    runs: list[BlockEntry] = []
    rows = 0
    for message in messages:
        kind, extent, number, is_delta = message
        if kind == _DICTIONARY:
            dictionaries = [d for d in dictionaries if is_delta or d.number != number] + [message]
        elif kind == _BATCH:
            run = BlockEntry(number, rows, [*(d.extent for d in dictionaries), extent])
            if runs and runs[-1].extents[:-1] == run.extents[:-1]:
                start, length, *_ = runs[-1].extents[-1]
                if length < block_size and start + length == extent.start:
                    last, joined = runs.pop(), Extent(start, length + extent.length)
                    run = BlockEntry(
                        last.records + number, last.before, [*run.extents[:-1], joined]
                    )
            runs.append(run)
            rows += number
    return runs


# The features that Hugging Face `datasets` keeps in an Arrow schema, carried on to `decode`
#
# Only a column's feature says whether an .mp4 is there for its sound or its pictures, and at what
# rate the sound is wanted. So each cell of such a column takes its feature with it.


class Cell(dict[str, Any]):
    """A `{bytes, path}` cell. It equals the plain dict, and knows its column's feature."""

    feature: Features


def media_features(schema: Any) -> Features:
    """The features of the schema's columns that hold media, at any depth."""
    try:
        return _media_in(json.loads((schema.metadata or {})[_KEY])["info"]["features"])
    except (KeyError, TypeError, ValueError, RecursionError):  # some other tool wrote it
        return {}


def with_only_media_features(schema: Any) -> Any:
    """The schema without its other metadata, which may differ from shard to shard."""
    if features := media_features(schema):
        return schema.with_metadata({_KEY: json.dumps({"info": {"features": features}})})
    return schema.remove_metadata()


def with_cells(value: Any, features: Features) -> Any:
    """Rows, or any part of one, in which each cell of media has been made a `Cell`."""
    if features and isinstance(value, list):
        return [with_cells(member, features) for member in value]
    if features and isinstance(value, dict):
        if _is_feature(features):
            value = Cell(value)
            value.feature = features
        else:
            for name in features.keys() & value.keys():
                value[name] = with_cells(value[name], features[name])
    return value


def _media_in(features: Any) -> Features:
    """Leave out all other features, and the levels that only stand for lists."""
    if isinstance(features, list) and features:
        return _media_in(features[0])
    if not isinstance(features, dict):
        return {}
    if _is_feature(features):
        return features if features["_type"] in _MEDIA else _media_in(features.get("feature"))
    return {name: found for name, inner in features.items() if (found := _media_in(inner))}


def _is_feature(features: Features) -> bool:
    return isinstance(features.get("_type"), str)
