"""What the readers of every manifest format are given, and what they give back."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from asyncload._sources.columns import (
    Blobs,
    Choices,
    Column,
    Lists,
    Nothing,
    Numbers,
    Records,
    Texts,
)
from asyncload._sources.compact import column_of
from asyncload._sources.strings import Strings, offsets_of

Data = bytes | bytearray
Where = Callable[[int], str]  # names a row in a message; it may be slow


class Malformed(Exception):
    """Says where in a manifest the fault is, and what to do. The caller adds which manifest."""


@dataclass
class ManifestRequest:
    """The caller's checked arguments, and the name of the file that is being read with them."""

    file_columns: list[str]
    names: list[str] | None
    encoding: str | None
    label: str = "manifest"
    _warned: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        """Log a warning once, however many of a pattern's files give it."""
        if message not in self._warned:
            self._warned.add(message)
            logging.getLogger("asyncload").warning("%s: %s", self.label, message)


class Header(NamedTuple):
    """The columns of a delimited file, and where its rows begin."""

    names: list[str]
    delimiter: str
    line: int  # from 1, or 0 if the caller gave the names
    end: int  # the offset of the line after it


class NumberStyle(NamedTuple):
    """What a delimited file as a whole says about how its numbers are written."""

    semicolons: bool
    decimal_commas: bool


def numbered(row: int) -> str:
    return f"row {row} (counting from 0)"


class Sheet(NamedTuple):
    """One file's rows, by column."""

    columns: dict[str, Any]  # each a list, or an Arrow array
    where: Where = numbered
    folded: bool = False  # some names differ from the file's in letter case or spaces
    number_style: NumberStyle | None = None  # set if the columns are text that is yet to be typed

    def row_count(self) -> int:
        return len(next(iter(self.columns.values()), ()))


def import_arrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError(
            "reading a CSV, TSV or Parquet manifest needs pyarrow: pip install pyarrow"
        ) from error
    return pyarrow


# From Arrow's arrays to ours, so that helpers need no pyarrow.

_is = pa.types


def read_parquet(data: Data) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Malformed(f"this Parquet file is cut short or damaged ({error})") from None


def read_json_lines(data: Data) -> Any:
    """A table, or None where pyarrow fails or would change a value."""
    import pyarrow.json

    try:
        table = pyarrow.json.read_json(pa.BufferReader(data))
        schema = pa.schema([(field.name, _without_dates(field.type)) for field in table.schema])
        if schema != table.schema:
            options = pyarrow.json.ParseOptions(explicit_schema=schema)
            table = pyarrow.json.read_json(pa.BufferReader(data), parse_options=options)
        table.validate(full=True)
    except pa.ArrowException:
        return None
    return None if any(map(_may_be_rounded, table.columns)) else table


def _may_be_rounded(values: Any) -> bool:
    """Whether any float, at any depth, is large enough to be an integer that lost digits."""
    if _is.is_list(values.type):
        return _may_be_rounded(pc.list_flatten(values))
    if _is.is_struct(values.type):
        return any(map(_may_be_rounded, values.flatten()))
    return _is.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53


def may_have_gained_keys(values: Any) -> bool:
    """Whether an object at any depth has a null, which pyarrow also gives for a key it lacked."""
    if _is.is_list(values.type):
        return may_have_gained_keys(pc.list_flatten(values))
    if _is.is_struct(values.type):
        fields = values.flatten()
        return any(f.null_count > values.null_count or may_have_gained_keys(f) for f in fields)
    return False


def _without_dates(kind: Any) -> Any:
    if _is.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    if _is.is_struct(kind):
        return pa.struct([(field.name, _without_dates(field.type)) for field in kind])
    return pa.string() if _is.is_timestamp(kind) else kind


def is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def is_list(kind: Any) -> bool:
    return bool(_is.is_list(kind) or _is.is_large_list(kind) or _is.is_fixed_size_list(kind))


def plain(values: Any) -> Any:
    """The values in one of the few layouts that we read."""
    if _is.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if str(values.type) == "string_view" or _is.is_temporal(values.type):
        return values.cast(pa.large_string())
    if isinstance(values, pa.ChunkedArray) and not _is_bytes(values.type):
        return values.combine_chunks()
    return values


def _is_bytes(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "binary", "large_binary")


def chunks(values: Any) -> list[Any]:
    return list(values.chunks) if isinstance(values, pa.ChunkedArray) else [values]


def column_from(values: Any) -> Column:
    values = plain(values)
    kind = values.type
    if values.null_count == len(values):
        return Nothing()
    if values.null_count:
        valid = plain(values.is_valid()).to_numpy(zero_copy_only=False)
        options = [Nothing(), column_from(values.drop_null())]
        return Choices(options, valid.astype(np.uint8), np.cumsum(valid) - 1)
    if is_text(kind):
        return Texts(strings_from(values))
    if _is_bytes(kind):
        return Blobs(*_joined(values))
    if _is.is_float16(kind) or _is.is_decimal(kind):
        return Numbers(np.array(values.to_numpy(zero_copy_only=False), np.float64))
    if _is.is_integer(kind) or _is.is_floating(kind) or _is.is_boolean(kind):
        return Numbers(values.to_numpy(zero_copy_only=False))
    if is_list(kind):
        return Lists(column_from(values.flatten()), list_offsets(values))
    if _is.is_struct(kind):
        return Records([column_from(field) for field in values.flatten()], [f.name for f in kind])
    return column_of(values.to_pylist())


def list_offsets(lists: Any) -> NDArray[np.int64]:
    return offsets_of(pc.list_value_length(lists).to_numpy())


def strings_from(texts: Any, prefix: str = "") -> Strings:
    return Strings(*_joined(texts), prefix)


def buffers(chunk: Any) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """The bytes of an array of text, and where in them each value starts and ends."""
    if not len(chunk):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    _, ends, data = chunk.buffers()
    width = np.dtype(np.int64 if str(chunk.type).startswith("large") else np.int32)
    offsets = np.frombuffer(ends, width, len(chunk) + 1, chunk.offset * width.itemsize)
    used = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return used, offsets - offsets[0] if offsets[0] else offsets


def first_bytes(texts: Any) -> Iterator[tuple[bytes, bytes]]:
    """A chunk at a time: each text's first byte, and the second of those that start with a 0.

    No text may be empty.
    """
    for data, offsets in map(buffers, chunks(texts)):
        first = data[offsets[:-1]]
        zeros = np.flatnonzero(first == ord("0"))
        seconds = offsets[zeros] + 1
        yield first.tobytes(), data[seconds[seconds < offsets[zeros + 1]]].tobytes()


def _joined(values: Any) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    parts = [buffers(chunk) for chunk in chunks(values)]
    if len(parts) == 1:
        return parts[0][0], parts[0][1].astype(np.int64, copy=False)
    offsets = np.zeros(len(values) + 1, np.int64)
    row = 0
    for _, ends in parts:
        np.add(ends, offsets[row], out=offsets[row : row + len(ends)], dtype=np.int64)
        row += len(ends) - 1
    return np.concatenate([np.empty(0, np.uint8), *(data for data, _ in parts)]), offsets
