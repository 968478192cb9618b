"""Tells which format a manifest has, and reads those that need no parser of their own."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from asyncload._sources.columns import column_name
from asyncload._sources.compression import CODEC_ENDING, codec_of, inflate
from asyncload._sources.file import File
from asyncload._sources.manifest.sheet import (
    Data,
    Malformed,
    ManifestRequest,
    Sheet,
    check_first_path,
    find_header,
    header_for,
    import_arrow,
    path_list,
)

# Lists of numbered names shrink about 10 times under gzip, and a few hundred times under xz.
MAX_MANIFEST_BYTES = 32 << 30
MAX_RATIO = 500
_ALWAYS_ALLOWED = 256 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TABLE_NAME = re.compile(rf"\.[ct]sv{CODEC_ENDING}", re.IGNORECASE)
_JSON_NAME = re.compile(rf"\.(jsonl?|ndjson){CODEC_ENDING}", re.IGNORECASE)
_JSON_START = re.compile(rb'\s*(?:(\{\s*")|\[\s*[{"\]])')
_JSON_LINES_NAME = re.compile(rf"\.(jsonl|ndjson){CODEC_ENDING}", re.IGNORECASE)
_PATH_KEY = re.compile("file|path", re.IGNORECASE)
_JSON_VALUE = re.compile(r"[^ \t\r\n]")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip file or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
}


def sheet_of_object(table: Any, wanted: list[str]) -> Sheet:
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


def sheet_of_bytes(data: Data, name: str, request: ManifestRequest) -> Sheet:
    """Read a file of any format, which is known by its contents and failing that by its name."""
    data = inflated(data)
    if data.startswith(b"PAR1"):
        _refuse_names(request, "Parquet")
        import_arrow()
        from asyncload._sources.manifest.arrow import read_parquet

        return _of_arrow(read_parquet(data))
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise Malformed(f"it is {what}. Save it as CSV, or open it and pass the DataFrame")
    data = as_utf8(data, request)
    if not data or data.isspace():
        raise Malformed("it is empty")
    wanted = request.file_columns
    if (match := _JSON_START.match(data)) or _JSON_NAME.search(name):
        _refuse_names(request, "JSON")
        if match and not match[1]:
            return _json_list(data, wanted)
        sheet = _json_lines(data, wanted)
        if sheet.row_count() == 1:
            _refuse_document(data, wanted, is_lines=bool(_JSON_LINES_NAME.search(name)))
        return sheet
    if request.names is None:
        header = find_header(data, wanted, is_table=bool(_TABLE_NAME.search(name)))
    else:
        header = header_for(data, request.names, wanted) if len(request.names) > 1 else None
    if header is None:
        paths = path_list(data, request)
        if request.names:
            check_first_path(paths[:10], "its first line")
        return Sheet({wanted[0]: paths})
    import_arrow()
    from asyncload._sources.manifest.arrow import read_delimited

    return read_delimited(data, header, request)


def _refuse_names(request: ManifestRequest, form: str) -> None:
    if request.names is not None:
        raise Malformed(f"it is {form}, which names its own columns. Leave names= out")


def _refuse_document(data: Data, wanted: list[str], is_lines: bool) -> None:
    """Refuse one object whose rows are in a list inside it, as in COCO, and say how to read it."""
    document = next(_json_values(data))[1]
    first = wanted[0].partition(".")[0]
    if column_name(wanted[0], document) or (is_lines and column_name(first, document)):
        return
    found = [
        (column != wanted[0].rpartition(".")[2], not _PATH_KEY.search(column), key, column)
        for key, rows in document.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict)
        for column, value in rows[0].items()
        if isinstance(value, str)
    ]
    if found and not isinstance(document.get(first), dict):
        *_, key, column = min(found, key=lambda entry: entry[:2])
        raise Malformed(
            f"it is one JSON object, as COCO's are, with its rows under {key!r}. Read them with:\n"
            f"    rows = json.load(open(path))[{key!r}]\n"
            f"    source = asyncload.manifest(rows, {column!r}, root=folder_of_the_files)"
        )


def _json_list(data: Data, wanted: list[str]) -> Sheet:
    (_, rows), *others = _json_values(data)
    if others:
        raise Malformed(f"line {others[0][0]} is not valid JSON: it follows the end of the list")
    return Sheet(_by_column(rows, wanted))


def _json_lines(data: Data, wanted: list[str]) -> Sheet:
    def where(row: int) -> str:
        return f"line {next(islice(_json_values(data), row, None))[0]}"

    def exact_columns() -> dict[str, Any]:
        rows = []
        for line, row in _json_values(data):
            if not isinstance(row, dict):
                raise Malformed(f"line {line} is not a JSON object")
            rows.append(row)
        return _by_column(rows, wanted)

    try:
        from asyncload._sources.manifest.arrow import may_have_gained_keys, read_json_lines
    except ImportError:
        return Sheet(exact_columns(), where)
    if (table := read_json_lines(data)) is None:
        return Sheet(exact_columns(), where)
    columns = _of_arrow(table).columns
    if inexact := [name for name, values in columns.items() if may_have_gained_keys(values)]:
        exact = exact_columns()
        columns |= {name: exact[name] for name in inexact}
    return Sheet(columns, where)


def _json_values(data: Data) -> Iterator[tuple[int, Any]]:
    """Each top-level value, and the line that it starts on."""
    text, decoder = data.decode(), json.JSONDecoder()
    newline = "\n" if "\n" in text else "\r"
    line, start, end = 1, 0, 0
    while match := _JSON_VALUE.search(text, end):
        line, start = line + text.count(newline, start, match.start()), match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that is cut short is only found out at the start of the next.
            at_fault = error.lineno if error.colno > 1 or match[0] == "[" else line
            raise Malformed(
                f"line {at_fault} is not valid JSON ({error.msg}, at character {error.colno}). "
                "A manifest has one object on each line, or one list of objects"
            ) from None
        except (RecursionError, ValueError):
            raise Malformed(f"line {line} is nested too deeply, or has a huge number") from None
        yield line, value


# From a file's bytes to UTF-8


def inflated(data: Data) -> Data:
    if not ((codec := codec_of(data)) and codec.pieces):
        return data
    limit = min(MAX_MANIFEST_BYTES, max(_ALWAYS_ALLOWED, MAX_RATIO * len(data)))
    out = io.BytesIO()
    try:
        for piece in inflate(data, codec):
            out.write(piece)
            if out.tell() > limit:
                raise Malformed(f"it inflates to over {limit:,} bytes. Decompress it first")
    except ValueError as error:
        raise Malformed(f"its compressed data is cut short or damaged ({error})") from None
    return out.getvalue()


def as_utf8(data: Data, request: ManifestRequest) -> Data:
    """UTF-8 with no byte order mark, from the encoding that the caller or such a mark states."""
    marked = (name for mark, name in _MARKS if data.startswith(mark))
    encoding = request.encoding or next(marked, "utf-8")
    if encoding != "utf-8" or not data.isascii():
        try:
            data = data.decode(encoding).encode()
        except UnicodeError as error:
            fault = f"cut short, or not in {encoding}"
            if encoding == "utf-8" and not request.encoding:
                fault = "not UTF-8, so the file is not text, or is in another encoding"
            raise Malformed(
                f"line {line_at(data, getattr(error, 'start', 0))} is {fault}. Give the file's "
                "encoding, as in encoding='cp1252' or 'gb18030'"
            ) from None
        data = data.replace(codecs.BOM_UTF8, b"")  # files joined end to end have several
    if (at := data.find(b"\0")) >= 0:
        raise Malformed(
            f"line {line_at(data, at)} holds a zero byte, so this is not text in {encoding}. Save "
            "it as CSV, TSV, JSON Lines or Parquet, or give its encoding, as in "
            "encoding='utf-16-le'"
        )
    return data[:-1] if data.endswith(b"\x1a") else data  # how some Windows tools end a file


def line_at(data: Data, offset: int) -> int:
    return 1 + max(data.count(b"\n", 0, offset), data.count(b"\r", 0, offset))
