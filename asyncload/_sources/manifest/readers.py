"""Tells which format a manifest has, and reads those that need no parser of their own."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from asyncload._sources.file import File
from asyncload._sources.manifest.header import find_header
from asyncload._sources.manifest.sheet import Data, Malformed, Sheet, import_arrow
from asyncload._sources.manifest.text import as_utf8, inflated

_TABLE_NAME = re.compile(r"\.[ct]sv(\.(gz|bz2|xz))?\Z", re.IGNORECASE)
_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.(gz|bz2|xz))?\Z", re.IGNORECASE)
_JSON_START = re.compile(rb'\s*(?:(\{\s*")|\[\s*[{"\]])')
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip file or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def of_object(table: Any, wanted: list[str]) -> Sheet:
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        _check_distinct([str(name) for name in table.columns])
        return Sheet({str(name): _series(series) for name, series in table.items()})
    if hasattr(table, "to_arrow"):
        table = table.to_arrow()
    if type(table).__module__.startswith("pyarrow") and hasattr(table, "column_names"):
        return _of_arrow(table)
    if isinstance(table, list | tuple):
        return Sheet(_by_column(table, wanted))
    raise TypeError(
        "manifest takes a URL, a path, a DataFrame, an Arrow table or a list, "
        f"not a {type(table).__name__}"
    )


def _series(series: Any) -> Any:
    if series.dtype == "category":
        return series.astype(object).where(series.notna(), None).tolist()
    if hasattr(series.array, "__arrow_array__") or series.dtype.kind in "biufM":
        try:
            arrow = import_arrow()
        except ImportError:
            return series.tolist()
        # A copy, or a later change to the frame would change the source.
        return arrow.array(series.copy(), from_pandas=series.dtype.kind != "f")
    return series.tolist()


def _of_arrow(table: Any) -> Sheet:
    _check_distinct(table.column_names)
    columns = zip(table.column_names, table.columns, strict=True)
    return Sheet({name: cells for name, cells in columns if not name.startswith("__index_level_")})


def _check_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise Malformed(f"two columns are named {twice!r}. Rename one")


def _by_column(rows: Any, wanted: list[str]) -> dict[str, Any]:
    if len(wanted) == 1 and all(isinstance(row, str | os.PathLike | File) for row in rows):
        return {wanted[0]: list(rows)}
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise Malformed(
                f"row {number} (counting from 0) is a {type(row).__name__}. "
                "The rows must be all dicts, or all paths"
            )
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def of_bytes(data: Data, name: str, wanted: list[str]) -> Sheet:
    data = inflated(data)
    if data.startswith(b"PAR1"):
        import_arrow()
        from asyncload._sources.manifest.arrow import read_parquet

        return _of_arrow(read_parquet(data))
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise Malformed(f"it is {what}. Save it as CSV, or open it and pass the DataFrame")
    data = as_utf8(data)
    if not data or data.isspace():
        raise Malformed("it is empty")
    if match := _JSON_START.match(data):
        return _json_lines(data, wanted) if match[1] else _json_list(data, wanted)
    if _JSON_NAME.search(name):
        return _json_lines(data, wanted)
    header = find_header(data, wanted, is_table=bool(_TABLE_NAME.search(name)))
    if header is None:
        return _path_list(data, wanted[0])
    import_arrow()
    from asyncload._sources.manifest.delimited import read_delimited

    return read_delimited(data, header, wanted)


def _path_list(data: Data, name: str) -> Sheet:
    lines = re.split(r"\r\n?|\n", data.decode()) if b"\r" in data else data.decode().split("\n")
    return Sheet({name: [path for line in lines if (path := line.strip())]})


def _json_list(data: Data, wanted: list[str]) -> Sheet:
    return Sheet(_by_column(_parse_json(data, 1), wanted))


def _json_lines(data: Data, wanted: list[str]) -> Sheet:
    def lines() -> list[tuple[int, bytes]]:
        return [(n, line) for n, line in enumerate(bytes(data).splitlines(), 1) if line.strip()]

    def where(row: int) -> str:
        found = lines()
        return f"line {found[min(row, len(found) - 1)][0]}"

    try:
        from asyncload._sources.manifest.arrow import read_json_lines
    except ImportError:
        pass
    else:
        if (table := read_json_lines(data)) is not None:
            return Sheet(_of_arrow(table).columns, where)
    rows = []
    for number, line in lines():
        rows.append(_parse_json(line, number))
        if not isinstance(rows[-1], dict):
            raise Malformed(f"line {number} is not a JSON object")
    return Sheet(_by_column(rows, wanted), where)


def _parse_json(data: Data, first_line: int) -> Any:
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise Malformed(
            f"line {line} is not valid JSON ({error.msg}, at character {error.colno}). "
            "A manifest has one object on each line, or one list of objects"
        ) from None
    except (RecursionError, ValueError):
        raise Malformed(f"line {first_line} is nested too deeply, or has a huge number") from None
