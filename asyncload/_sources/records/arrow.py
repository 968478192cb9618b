"""Arrow IPC, as a stream or a file. A block is a run of record batches."""

import contextlib
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from asyncload._errors import DecodeError
from asyncload._sources.reader import RemoteReader, check_range
from asyncload._sources.records import index
from asyncload._sources.records.features import media_features, with_cells
from asyncload._sources.records.formats import ShardFormat, StoredBlock, too_large
from asyncload._sources.records.index import BlockEntry, Extent, ShardIndex

ROWS_AT_ONCE = 256  # as Python objects, which take several times the memory

_FILE_MAGIC, _CONTINUATION = b"ARROW1", b"\xff" * 4
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3


class Columnar(ShardFormat):
    """What Arrow and Parquet share. A record is a dict, as `to_pylist` gives it."""

    has_metadata = True

    def where(self, entry: BlockEntry) -> str:
        return f"rows {entry.before:,} to {entry.before + entry.records - 1:,}"

    def _check_columns(self, names: list[str]) -> None:
        for name in names if self.columns is None else self.columns:
            if name not in names:
                raise DecodeError(f"there is no column {name!r}; the columns are {names!r:.500}")
            if names.count(name) > 1:
                raise DecodeError(f"it has two columns named {name!r}. Choose others with columns=")

    def _rows(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            features = media_features(batch.schema)
            batch = batch if self.columns is None else batch.select(self.columns)
            if batch.nbytes > index.MAX_BLOCK:
                raise too_large("inflated")
            batch.validate(full=True)  # bad offsets would crash the worker
            for at in range(0, batch.num_rows, ROWS_AT_ONCE):
                yield from with_cells(batch.slice(at, ROWS_AT_ONCE).to_pylist(), features)


@contextlib.contextmanager
def as_corrupt() -> Iterator[None]:
    """Translate what pyarrow raises on bytes in memory."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise DecodeError(f"it is truncated or corrupt: {error}") from error


class ArrowIpc(Columnar):
    """A stream has no footer, so `scan` steps from each message's header to the next."""

    async def scan(self, reader: RemoteReader, block_size: int) -> ShardIndex:
        is_file = await reader.read(0, len(_FILE_MAGIC)) == _FILE_MAGIC
        at, head, rows = 8 * is_file, b"", 0
        dictionaries: list[Extent] = []
        runs: list[BlockEntry] = []
        while at < reader.size and (header := await _header(reader, at, rows)):
            with as_corrupt():
                kind, count, body = _describe(header[8:])
            message = Extent(at, len(header) + body)
            check_range(reader.size, at, message.length)
            if kind == _SCHEMA:
                head = header
            elif kind == _DICTIONARY:
                dictionaries.append(message)
            elif kind == _BATCH:
                _add_batch(runs, BlockEntry(count, rows, [*dictionaries, message]), block_size)
                rows += count
            at += message.length
        if is_file:  # whose dictionaries hold for every batch, wherever they are
            runs = [run._replace(extents=[*dictionaries, run.extents[-1]]) for run in runs]
        with as_corrupt():
            names = pa.ipc.open_stream(head).schema.names
        self._check_columns(names)
        return ShardIndex(runs, head.hex(), names)

    def unpack(self, block: StoredBlock) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        with as_corrupt():
            stream = bytes.fromhex(block.head) + block.data
            yield from self._rows(pa.ipc.open_stream(stream, options=options))


async def _header(reader: RemoteReader, at: int, rows: int) -> bytes | None:
    """The message that starts here, less its body. `None` at the end of the stream."""
    mark, length = struct.unpack("<4sI", await reader.read(at, 8))
    if mark != _CONTINUATION:
        raise DecodeError(
            f"it is corrupt at row {rows:,}, or is not Arrow: byte {at:,} is {mark!r}"
        )
    return bytes(await reader.read(at, 8 + length)) if length else None


def _add_batch(runs: list[BlockEntry], batch: BlockEntry, block_size: int) -> None:
    """Join a batch to the last run, if that is short and no dictionary has come between them."""
    if runs and runs[-1].extents[:-1] == batch.extents[:-1]:
        records, before, (*dictionaries, run) = runs[-1]
        if run.length < block_size:
            longer = Extent(run.start, run.length + batch.extents[-1].length)
            runs[-1] = BlockEntry(records + batch.records, before, [*dictionaries, longer])
            return
    runs.append(batch)


def _describe(flatbuffer: bytes) -> tuple[int, int, int]:
    """A message's type, its rows and the size of its body. pyarrow would need the body to say."""

    def number(code: str, at: int | None) -> int:
        return 0 if at is None else int(struct.unpack_from(code, flatbuffer, at)[0])

    def field(table: int, position: int) -> int | None:
        fields, at = table - number("<i", table), 4 + 2 * position
        offset = number("<H", fields + at) if at < number("<H", fields) else 0
        return table + offset if offset else None

    message = number("<I", 0)
    kind, pointer = number("<B", field(message, 1)), field(message, 2) or 0
    rows = number("<Q", field(pointer + number("<I", pointer), 0)) if kind == _BATCH else 0
    return kind, rows, number("<Q", field(message, 3))
