"""Parquet. A block is the wanted column chunks of one row group.

To unpack one, they are given a footer of their own, and pyarrow reads that as a small file.
"""

import asyncio
import base64
import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from asyncload._errors import DecodeError
from asyncload._sources.reader import RemoteReader, check_range
from asyncload._sources.records import index
from asyncload._sources.records.arrow import (
    Columnar,
    as_corrupt,
    rows_at_once,
    with_only_media_features,
)
from asyncload._sources.records.formats import StoredBlock, too_large
from asyncload._sources.records.index import BlockEntry, Extent, ShardIndex

_MAGIC = b"PAR1"
_ARROW_SCHEMA = b"ARROW:schema"
_NO_COLUMNS = [Extent(0, len(_MAGIC), leaf=-1)]  # a block must have something to fetch
_DICTIONARY_PAGE = 2
# pyarrow's names, in the order of their numbers in parquet.thrift.
_TYPES = ("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY")
_CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "LZO", "BROTLI", "UNKNOWN", "ZSTD", "LZ4")

I32, I64, BINARY, LIST, STRUCT = 5, 6, 8, 9, 12
_TRUE, _FALSE, _BYTE, _I16, _DOUBLE, _SET = 1, 2, 3, 4, 7, 10


class ParquetHead(NamedTuple):
    """What a footer says that holds for every row group."""

    schema: str  # as it is in the footer, in hex
    arrow_schema: str | None  # restores time zones, dictionaries and the like
    writer: str  # pyarrow works round the faults of some
    types: list[int]  # of each leaf of the schema
    owners: list[str]  # the column that each leaf is part of


class Parquet(Columnar):
    async def scan(self, reader: RemoteReader, block_size: int) -> ShardIndex:
        check_range(reader.size, 0, 12)
        length = self.footer_length(bytes(await reader.read(reader.size - 8, 8)), reader.size)
        footer = bytes(await reader.read(reader.size - length, length))
        return await asyncio.to_thread(self.index, footer, reader.size)

    def footer_length(self, tail: bytes, size: int) -> int:
        """Given the last bytes of a shard of this size."""
        check_range(size, 0, 12)
        if tail[-4:] != _MAGIC:
            raise DecodeError(
                f"it is truncated, encrypted or not Parquet: it ends in {tail[-4:]!r}"
            )
        length = int.from_bytes(tail[-8:-4], "little") + 8
        check_range(size, size - length, length)
        return length

    @as_corrupt()
    def index(self, footer: bytes, size: int) -> ShardIndex:
        file = pq.ParquetFile(pa.BufferReader(footer))
        names, metadata = file.schema_arrow.names, file.metadata
        self._check_columns(names)
        head = _head(file, footer)
        blocks, rows, leaves = [], 0, self._leaves(head)
        if locked := _encrypted_leaves(footer) & {*leaves}:  # pyarrow would abort the process
            raise DecodeError(
                f"its column {head.owners[min(locked)]!r} is encrypted. Leave it out with columns="
            )
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            chunks = {leaf: group.column(leaf) for leaf in leaves if group.num_rows}
            extents = [_extent(*pair) for pair in chunks.items()]
            entry = BlockEntry(group.num_rows, rows, extents if leaves else _NO_COLUMNS)
            for extent in entry.extents:
                check_range(size, extent.start, extent.length)
            if sum(chunk.total_uncompressed_size for chunk in chunks.values()) > index.MAX_BLOCK:
                raise too_large(f"with {self.where(entry)} inflated")
            blocks.append(entry)
            rows += group.num_rows
        return ShardIndex(blocks, json.dumps(head), names)

    def _leaves(self, head: ParquetHead) -> list[int]:
        return [n for n, name in enumerate(head.owners) if name in (self.columns or head.owners)]

    def writer(self, head: str) -> str:
        return ParquetHead(*json.loads(head)).writer

    def narrowed(self, entry: BlockEntry, head: str) -> BlockEntry:
        leaves = self._leaves(ParquetHead(*json.loads(head)))
        return entry._replace(extents=[e for e in entry.extents if e.leaf in leaves] or _NO_COLUMNS)

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        head = ParquetHead(*json.loads(block.head))
        if not (leaves := self._leaves(head)):
            yield from ({} for _ in range(block.entry.records))
            return
        footer = _footer(head, block.entry)
        tail = pa.BufferReader(footer + len(footer).to_bytes(4, "little") + _MAGIC)
        with as_corrupt():
            file = pq.ParquetFile(
                pa.BufferReader(block.data),
                metadata=pq.read_metadata(tail),
                pre_buffer=False,
                page_checksum_verification=True,
            )
            # By leaf, since to `file.iter_batches` the name "a.b" is also a field of a struct "a".
            rows = rows_at_once(_largest_dictionary(head, block))
            batches = file.reader.iter_batches(rows, [0], leaves, use_threads=False)
            features = file.schema_arrow.metadata  # which pyarrow leaves off the batches
            yield from self._rows(batch.replace_schema_metadata(features) for batch in batches)


def _encrypted_leaves(footer: bytes) -> set[int]:
    """Those whose `ColumnChunk` has `crypto_metadata`, which is alike in all row groups."""
    for group in structs_at(footer, start_of(footer, 4)):
        chunks = enumerate(structs_at(footer, start_of(footer, 1, group)))
        return {leaf for leaf, at in chunks if 8 in dict(fields(footer, at))}
    return set()


def _largest_dictionary(head: ParquetHead, block: StoredBlock) -> int:
    """The bytes in the largest dictionary page of text, all of which any row could repeat."""
    largest = at = 0
    for extent in block.entry.extents:
        with contextlib.suppress(LookupError, ValueError, RecursionError):  # pyarrow will report it
            if head.types[extent.leaf] >= _TYPES.index("BYTE_ARRAY"):
                starts = (start_of(block.data, field, at) for field in (1, 2))
                kind, size = (integer_at(block.data, start) for start in starts)
                largest = max(largest, size if kind == _DICTIONARY_PAGE else 0)
        at += extent.length
    return largest


def _head(file: Any, footer: bytes) -> ParquetHead:
    arrow_schema = (file.metadata.metadata or {}).get(_ARROW_SCHEMA)
    if arrow_schema:  # pandas' own notes differ from shard to shard, and are not needed
        stored = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(arrow_schema)))
        arrow_schema = base64.b64encode(with_only_media_features(stored).serialize()).decode()
    paths = file.reader.column_paths
    kinds = [file.schema.column(leaf).physical_type for leaf in range(len(paths))]
    types = [_TYPES.index(kind) if kind in _TYPES else len(_TYPES) for kind in kinds]
    writer, owners = file.metadata.created_by or "", [path[0] for path in paths]
    schema = list_at(footer, start_of(footer, 2))
    return ParquetHead(schema.hex(), arrow_schema, writer, types, owners)


def _extent(leaf: int, chunk: Any) -> Extent:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    codec = _CODECS.index(chunk.compression.removesuffix("_RAW"))
    return Extent(start, chunk.total_compressed_size, leaf, chunk.num_values, codec)


def _footer(head: ParquetHead, entry: BlockEntry) -> bytes:
    """A `FileMetaData` for the entry's chunks, end to end. Any other column is empty."""
    placed, size = {}, 0
    for extent in entry.extents:
        placed[extent.leaf] = extent._replace(start=size)
        size += extent.length
    chunks = [_chunk(kind, placed.get(n, Extent(0, 0))) for n, kind in enumerate(head.types)]
    rows = integer(I64, entry.records)
    group = struct({1: listed(STRUCT, chunks), 2: integer(I64, size), 3: rows})
    notes = []
    if head.arrow_schema:
        pair = {1: binary(_ARROW_SCHEMA), 2: binary(head.arrow_schema.encode())}
        notes.append(struct(pair))
    fields = {
        1: integer(I32, 2),
        2: Encoded(LIST, bytes.fromhex(head.schema)),
        3: rows,
        4: listed(STRUCT, [group]),
        5: listed(STRUCT, notes),
        6: binary(head.writer.encode()),
    }
    return struct(fields).data


def _chunk(kind: int, extent: Extent) -> "Encoded":
    """A `ColumnChunk`. The reader learns of encodings and a dictionary from the pages."""
    fields = {
        1: integer(I32, kind),
        2: listed(I32, []),
        3: listed(BINARY, []),
        4: integer(I32, extent.codec),
        5: integer(I64, extent.values),
        6: integer(I64, extent.length),
        7: integer(I64, extent.length),
        9: integer(I64, extent.start),
    }
    return struct({2: integer(I64, 0), 3: struct(fields)})


# Just enough of Thrift's compact protocol to give one row group a Parquet footer of its own
#
# pyarrow cannot do that. A shard's whole footer describes every column of every row group, so to
# keep or fetch it for each block can cost as much as the block.


class Encoded(NamedTuple):
    """A value, and the code of its type."""

    kind: int
    data: bytes


def integer(kind: int, value: int) -> Encoded:
    """Encode a non-negative integer."""
    return Encoded(kind, _varint(value << 1))


def binary(value: bytes) -> Encoded:
    return Encoded(BINARY, _varint(len(value)) + value)


def listed(kind: int, values: list[Encoded]) -> Encoded:
    size = len(values)
    head = bytes([size << 4 | kind]) if size < 15 else bytes([0xF0 | kind]) + _varint(size)
    return Encoded(LIST, head + b"".join(value.data for value in values))


def struct(members: dict[int, Encoded]) -> Encoded:
    """Field numbers must rise, by 15 at most."""
    parts: list[bytes] = []
    previous = 0
    for number, (kind, data) in members.items():
        parts += bytes([number - previous << 4 | kind]), data
        previous = number
    return Encoded(STRUCT, b"".join(parts) + b"\0")


def fields(data: bytes | memoryview, at: int = 0) -> Iterator[tuple[int, int]]:
    """The number of each field of the struct that starts here, and where its value starts."""
    number = 0
    while data[at]:
        kind, number, at = _field_head(data, at, number)
        yield number, at
        at = _skip(data, at, kind)


def start_of(data: bytes | memoryview, wanted: int, at: int = 0) -> int:
    """Where the value of one field starts, in the struct that starts at `at`."""
    for number, start in fields(data, at):
        if number == wanted:
            return start
    raise ValueError(f"a Thrift struct lacks its field {wanted}")


def list_at(data: bytes, at: int) -> bytes:
    """The bytes of the list that starts here."""
    return data[at : _skip(data, at, LIST)]


def structs_at(data: bytes, at: int) -> Iterator[int]:
    """Where each member starts, in the list of structs that starts here."""
    size, _, at = _list_head(data, at)
    for _ in range(size):
        yield at
        at = _skip(data, at, STRUCT)


def integer_at(data: bytes | memoryview, at: int) -> int:
    """Decode a non-negative integer."""
    return _read_varint(data, at)[0] >> 1


def _list_head(data: bytes | memoryview, at: int) -> tuple[int, int, int]:
    """A list's size, the type of its members, and where the first starts."""
    size, member = divmod(data[at], 16)
    size, at = _read_varint(data, at + 1) if size == 15 else (size, at + 1)
    return size, member, at


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def _read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return value, at


def _field_head(data: bytes | memoryview, at: int, previous: int) -> tuple[int, int, int]:
    """A field's type, its number, and where its value starts."""
    step, kind = divmod(data[at], 16)
    if step:
        return kind, previous + step, at + 1
    number, at = _read_varint(data, at + 1)
    return kind, number >> 1, at


def _skip(data: bytes | memoryview, at: int, kind: int) -> int:
    """Where the value that starts here ends."""
    if kind in (_I16, I32, I64, BINARY):
        value, at = _read_varint(data, at)
        return at + value * (kind == BINARY)
    if kind in (LIST, _SET):
        size, member, at = _list_head(data, at)
        for _ in range(size):
            at = _skip(data, at, _BYTE if member in (_TRUE, _FALSE) else member)
        return at
    if kind == STRUCT:
        while data[at]:
            member, _, at = _field_head(data, at, 0)
            at = _skip(data, at, member)
        return at + 1
    return at + {_TRUE: 0, _FALSE: 0, _BYTE: 1, _DOUBLE: 8}[kind]
