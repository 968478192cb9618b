"""From Arrow's arrays to ours, so that helpers need no pyarrow."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from asyncload._sources.columns import Blobs, Column, Nothing, Numbers, Texts
from asyncload._sources.compact import column_of
from asyncload._sources.manifest.sheet import Malformed
from asyncload._sources.nests import Choices, Lists, Records
from asyncload._sources.strings import Strings, offsets_of

_is = pa.types


def read_parquet(data: bytes) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Malformed(f"this Parquet file is cut short or damaged ({error})") from None


def read_json_lines(data: bytes) -> Any:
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
    floats = (column for column in table.columns if _is.is_floating(column.type))
    return None if any((pc.max(pc.abs(c)).as_py() or 0) >= 2**53 for c in floats) else table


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


def whole(values: Any) -> Any:
    """One array, with text in the one layout that we read."""
    if _is.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if is_text(values.type) or _is.is_temporal(values.type):
        values = values.cast(pa.large_string())
    elif _is.is_binary(values.type):
        values = values.cast(pa.large_binary())
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def column_from(values: Any) -> Column:
    values = whole(values)
    kind = values.type
    if values.null_count == len(values):
        return Nothing()
    if values.null_count:
        valid = values.is_valid().to_numpy(zero_copy_only=False)
        options = [Nothing(), column_from(values.drop_null())]
        return Choices(options, valid.astype(np.uint8), np.cumsum(valid) - 1)
    if is_text(kind):
        return Texts(strings_from(values))
    if _is.is_large_binary(kind):
        return Blobs(*_buffers(values))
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
    return Strings(*_buffers(whole(texts)), prefix)


def _buffers(values: Any) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    _, ends, data = values.buffers()
    offsets = np.frombuffer(ends, np.int64, len(values) + 1, values.offset * 8)
    used = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return used, offsets - offsets[0] if offsets[0] else offsets
