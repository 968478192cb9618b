"""Reads Parquet, JSON Lines, CSV and TSV manifests with pyarrow, into columns of our own.

Import it only where such a table is read: pyarrow is optional, and no helper process loads it.
pyarrow reads a regular CSV file. The csv module reads the others, and finds lines for messages.
"""

import csv
import io
import logging
import os
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
from numpy.typing import NDArray

from asyncload._errors import show
from asyncload._sources.columns import (
    Blobs,
    Choices,
    Column,
    Lists,
    Nothing,
    Numbers,
    Records,
    Texts,
    fold,
)
from asyncload._sources.compact import column_of
from asyncload._sources.manifest.sheet import (
    SPACES,
    Data,
    Header,
    Malformed,
    ManifestRequest,
    NumberStyle,
    Sheet,
    Where,
    check_first_path,
    check_order,
    split_on_spaces,
)
from asyncload._sources.strings import Strings, offsets_of

_is = pa.types

_HEAD = 1 << 16
_BLOCK = 4 << 20  # what pyarrow parses at a time. A longer row is left to the csv module.
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)

_SAMPLE = 1000
_GAPS = ["", "-", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "\\N"]

_SIGN = r"[-+\x{2212}]?"
_WHOLE = r"(?:0|[1-9]\d*)"  # 007 is a name
_SPACES = r" '\x{a0}\x{202f}\x{2019}"


def _number(point: str, group: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+"
    digits = rf"(?:(?:{_WHOLE}|{grouped})(?:[{point}]\d*)?|[{point}]\d+)"
    return rf"^{_SIGN}(?:{digits}(?:[eE][-+]?\d+)?|(?i:inf))$"


_WITH_POINT = _number(".", "," + _SPACES)
_WITH_COMMA = _number(",", "." + _SPACES)
_THOUSANDS = r"^(?:[^.]*|-?[1-9]\d{0,2}\.\d{3})$"  # no point, or one as in 1.200
_THOUSANDS_OR_NOT = "a fraction or a number of thousands"
_ANY_NUMBER = f"{_WITH_POINT}|{_WITH_COMMA}"


# Parquet and JSON Lines


def read_parquet(data: Data) -> Any:
    import pyarrow.parquet as pq

    try:
        return pq.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Malformed(f"this Parquet file is cut short or damaged ({error})") from None


def read_json_lines(data: Data) -> Any:
    """A table, or None where pyarrow fails or would change a value."""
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


# From Arrow's arrays to our columns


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


# CSV and TSV


def read_delimited(data: Data, header: Header, request: ManifestRequest) -> Sheet:
    """Every column as text, for `type_columns`."""
    rows: Callable[[], Iterable[tuple[int, list[str]]]]
    if header.delimiter == SPACES:
        rows, cells = partial(split_on_spaces, data, header.names, request.file_columns), None
    else:
        quoted, regular = _quoting(data, header, request)
        rows = partial(_rows, data, header, quoted)
        cells = _read_regular(pa.py_buffer(data)[header.end :], header, quoted) if regular else None
    if cells is None:
        found = [row for _, row in rows()]
        width = len(header.names)
        cells = [pa.array([row[n] for row in found], pa.large_string()) for n in range(width)]

    def where(row: int) -> str:
        return f"line {next(islice(rows(), row, None))[0]}"

    columns = _named(header, cells) if header.line else dict(zip(header.names, cells, strict=True))
    for name in _path_columns(columns, request):
        _check_for_total(columns[name], where)
        if not header.line and len(columns[name]):
            check_first_path(columns[name][:10].to_pylist(), where(0))
    if not header.line:
        check_order({name: values[:10].to_pylist() for name, values in columns.items()}, request)
    folded = any(name and name not in columns for name in header.names)
    style = number_style(data[header.end : header.end + _HEAD], header.delimiter)
    return Sheet(columns, where, folded, style)


def type_columns(sheets: dict[str, Sheet], request: ManifestRequest) -> None:
    """Turn columns of text into numbers or bools in place, alike in the sheets of all URLs."""
    styles = [sheet.number_style for sheet in sheets.values() if sheet.number_style]
    style = NumberStyle(*map(any, zip(*styles, strict=True)))
    names = dict.fromkeys(name for sheet in sheets.values() for name in sheet.columns)
    for name in [name for name in names if name not in _path_columns(names, request)]:
        having = [(url, sheet) for url, sheet in sheets.items() if name in sheet.columns]
        starts = [0, *accumulate(sheet.row_count() for _, sheet in having)]
        cells = pa.chunked_array([c for _, sheet in having for c in chunks(sheet.columns[name])])
        values = typed(cells, name, style, partial(_where_among, having, starts))
        for (_, sheet), (start, stop) in zip(having, pairwise(starts), strict=True):
            sheet.columns[name] = values[start:stop]


def _where_among(sheets: list[tuple[str, Sheet]], starts: list[int], row: int) -> str:
    number = bisect_right(starts, row) - 1
    url, sheet = sheets[number]
    return sheet.where(row - starts[number]) + (f" of {show(url)}" if len(sheets) > 1 else "")


def _path_columns(names: Iterable[str], request: ManifestRequest) -> list[str]:
    return [name for name in names if fold(name) in map(fold, request.file_columns)]


def _quoting(data: Data, header: Header, request: ManifestRequest) -> tuple[bool, bool]:
    """Whether quotation marks quote, and whether pyarrow can be trusted to read the file so.

    Most files with tabs or bars are written with no quoting, so their marks may be text.
    """
    if data.find(b'"', header.end) < 0:
        return False, True
    body, delimiter = pa.py_buffer(data)[header.end :], header.delimiter
    if _well_quoted(body, delimiter, across_lines=False):
        return True, True
    if delimiter == "|" and _well_quoted(body, delimiter, across_lines=False, padded=True):
        return True, False
    regular = _well_quoted(body, delimiter, across_lines=True)
    # Two stray marks look like one quoted cell, which swallows the rows between them.
    if (regular or delimiter == "|") and _each_line_is_a_row(data, header):
        if delimiter in "\t|":
            return False, True
        _check_no_row_is_swallowed(data, header, request)
    return (False, True) if delimiter == "\t" and not regular else (True, regular)


def _check_no_row_is_swallowed(data: Data, header: Header, request: ManifestRequest) -> None:
    """Refuse a line inside quotes that has a path like its row's, as well as a row's width."""
    names = _path_columns(header.names, request)
    column, starts = header.names.index(names[0]) if names else 0, dict(_rows(data, header, True))
    ending = None
    for line, cells in _rows(data, header, quoted=False):
        if line in starts:
            ending = os.path.splitext(starts[line][column])[1].lower()
        elif os.path.splitext(cells[column])[1].lower() == ending and (
            ending or not re.search(r'[ "]', cells[column])
        ):
            raise Malformed(
                f"line {line} may be a row, or part of a quoted cell that starts above it. If the "
                'quotation marks are text, put those cells in quotes and write each mark as "". '
                "If not, open the file with pandas.read_csv and pass the DataFrame"
            )


def _each_line_is_a_row(data: Data, header: Header) -> bool:
    """Whether every line has as many cells as the header, if quotation marks are text."""
    try:
        deque(_rows(data, header, quoted=False), maxlen=0)
    except Malformed:
        return False
    return True


def _well_quoted(body: Any, delimiter: str, *, across_lines: bool, padded: bool = False) -> bool:
    """Whether every quote follows RFC 4180. pyarrow lets a stray one swallow the rows after it."""
    ends = re.escape(delimiter).replace("\\\t", r"\t") + r"\r\n"
    inside = '[^"]' if across_lines else r'[^"\r\n]'
    cell = rf'(?:{" *" * padded}"(?:{inside}|"")*"| *(?:[^" {ends}][^{ends}]*)?)'
    offsets = pa.array([0, body.size], pa.int64()).buffers()[1]
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, body])
    return bool(pc.match_substring_regex(whole, rf"\A{cell}(?:[{ends}]{cell})*\z")[0].as_py())


def _read_regular(body: Any, header: Header, quoted: bool) -> list[Any] | None:
    """Every column as trimmed text, or None if the rows differ in width."""
    keys = [str(number) for number in range(len(header.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=keys, block_size=_BLOCK),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, quote_char=quoted and '"', newlines_in_values=quoted
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.large_string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
    for filler in [""] * len(keys), header.names:  # blank rows, and the header again
        same = pc.equal(columns[0], filler[0])
        for column, text in zip(columns[1:], filler[1:], strict=True):
            if pc.any(same).as_py():
                same = pc.and_(same, pc.equal(column, text))
        if pc.any(same).as_py():
            columns = [column.filter(pc.invert(same)) for column in columns]
    return columns


def _check_for_total(paths: Any, where: Where) -> None:
    if len(paths) > 1 and _TOTAL.fullmatch(paths[-1].as_py()) and "." in paths[0].as_py():
        raise Malformed(f"{where(len(paths) - 1)} is a total, and names no file. Remove it")


def _rows(data: Data, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row, as wide as the header, and the line that it starts on."""
    stream = io.BytesIO(data)
    stream.seek(header.end)
    reader = csv.reader(
        io.TextIOWrapper(stream, "utf-8", newline=""),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    width = len(header.names)
    named = max(number for number, name in enumerate(header.names, 1) if name)
    origin = f"the header, on line {header.line}," if header.line else "names="
    line = header.line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells != header.names:
                if len(cells) < named or any(cells[width:]):
                    raise Malformed(
                        f"line {line} has {len(cells)} cell(s) where {origin} has {named}. "
                        "Complete or remove the line, and put quotes round any cell that holds "
                        f"{header.delimiter!r}"
                    )
                yield line, cells[:width] + [""] * (width - len(cells))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise Malformed(
            f"line {line} has a quotation mark that is not closed at the end of its cell "
            f'({error}). Inside a quoted cell, write one as ""'
        ) from None


def _named(header: Header, cells: list[Any]) -> dict[str, Any]:
    """The columns by folded name, unless that makes two the same, less empty nameless ones."""
    folded = [fold(name) for name in header.names]
    columns = {}
    for number, (name, values) in enumerate(zip(header.names, cells, strict=True)):
        if not name and not pc.max(pc.binary_length(values)).as_py():
            continue
        key = name if folded.count(folded[number]) > 1 else folded[number]
        key = key or f"column {number + 1}"
        if key in columns:
            raise Malformed(f"line {header.line} has two columns named {name!r}. Rename one")
        columns[key] = values
    return columns


# Whether a column of text holds numbers, truth values or text


def number_style(head: Data, delimiter: str) -> NumberStyle:
    """What the first rows of a file say about its numbers."""
    commas = delimiter != "," and re.search(rb"[;\t|]-?\d+,\d+[;\t|\r\n]", head)
    return NumberStyle(delimiter == ";", bool(commas))


def typed(cells: Any, name: str, style: NumberStyle, where: Where) -> Any:
    """The column as integers, floats or bools, with nulls for gaps, if every cell is one."""
    sample = _less_gaps(cells[:_SAMPLE]).drop_null()
    if len(sample) and pc.mean(_match(sample, f"{_ANY_NUMBER}|^(?i:true|false)$")).as_py() < 0.5:
        return cells
    like_thousands = _all(sample, _WITH_COMMA) and _first(_match(sample, r"\.")) >= 0
    doubtful = like_thousands and any(style)
    if like_thousands and not doubtful and _all(cells, _THOUSANDS) and not _all(sample, r"\."):
        row = _first(_match(cells, r"\."))
        raise _two_readings(name, cells[row].as_py(), where(row), _THOUSANDS_OR_NOT)
    if not doubtful and (plain := plain_numbers(cells)) is not None:
        return plain
    values = _less_gaps(cells)
    if values.null_count == len(values):
        return cells
    if _all(values, "^(?i:true|false)$"):
        return pc.equal(pc.utf8_lower(values), "true")
    if values.null_count and not doubtful and (plain := plain_numbers(values)) is not None:
        return plain
    point, comma = _all(values, _WITH_POINT), _all(values, _WITH_COMMA)
    if not (point or comma):
        _warn_if_nearly_numbers(values, name, where)
        return cells
    if _may_be_lists(values, name, where):
        return cells
    if point and comma and (row := _first(_match(values, "[.,]"))) >= 0:
        point = _first(_match(values, ",")) < 0
        if point:  # 1.200 among whole numbers, or beside 1,5, is likely to be thousands
            doubtful &= style.decimal_commas or not _all(values, r"\.")
        else:
            doubtful = not style.semicolons
        if doubtful:
            raise _two_readings(name, cells[row].as_py(), where(row), _THOUSANDS_OR_NOT)
    values = pc.replace_substring_regex(values, rf"^\+|[{',' if point else '.'}{_SPACES}]", "")
    values = pc.replace_substring(pc.replace_substring(values, ",", "."), "\u2212", "-")
    numbers = plain_numbers(values)
    return cells if numbers is None else numbers


def _may_be_lists(values: Any, name: str, where: Where) -> bool:
    """Whether cells such as `640 480` are to stay text. Beside plain numbers they are refused.

    Real thousands vary in their number of groups, or have a fraction somewhere.
    """
    triples = _all(values, r"^\d{3}([.,]\d{3}){2,}$") and not _all(values, r"\.\d*,|,\d*\.")
    spaced = _first(_match(values, " ")) >= 0 and _first(_match(values, "[.,]")) < 0
    if not (triples or spaced):
        return False
    row = _first(_match(values, "[ .,]"))
    if not (triples or _all(values, " ")):
        raise _two_readings(name, values[row].as_py(), where(row), "one number or a list of them")
    logging.getLogger("asyncload").warning(
        "The manifest's column %r is kept as text, though %r on %s may be one number. To read it "
        "so, open the file with pandas.read_csv, with thousands=, and pass the DataFrame.",
        *(name, values[row].as_py(), where(row)),
    )
    return True


def _two_readings(name: str, cell: str, line: str, readings: str) -> Malformed:
    return Malformed(
        f"{line}, column {name!r}: {cell!r} may be {readings}. To choose, open the file with "
        "pandas.read_csv, with thousands=, decimal= or dtype=, and pass the DataFrame"
    )


def plain_numbers(cells: Any) -> Any:
    """Cast the cells to numbers, or give None if that fails or loses anything.

    This is the usual case, and needs no regular expression.
    """
    for kind in pa.int64(), pa.float64():
        try:
            cells[:_SAMPLE].cast(kind)
            numbers = cells.cast(kind)
        except pa.ArrowInvalid:
            continue
        signed = False
        for first, after_zero in first_bytes(cells.drop_null()):
            if after_zero.translate(None, b".eE"):
                return None  # 007 or 0x1f
            signed |= b"+" in first
        if kind == pa.int64():
            return numbers
        if signed or pc.any(pc.is_nan(numbers)).as_py():
            return None
        if all(abs(end or 0) < 2.0**53 for end in pc.min_max(numbers).as_py().values()):
            return numbers
        # Ids that only look like floats: too many digits, or hexadecimal such as 12e4567.
        huge = cells.filter(pc.greater_equal(pc.abs(numbers), 2.0**53))
        return None if _first(_match(huge, r"^-?\d+([eE]\d+)?$")) >= 0 else numbers
    return None


def _warn_if_nearly_numbers(values: Any, name: str, where: Where) -> None:
    numeric = pc.or_(_match(values, _ANY_NUMBER), _match(values, r"^\d+$"))
    if pc.mean(numeric).as_py() >= 0.5 and (row := _first(pc.invert(numeric))) >= 0:
        logging.getLogger("asyncload").warning(
            "The manifest's column %r is read as text, because %s is not a number.",
            name,
            f"its cell on {where(row)}",
        )


def _less_gaps(cells: Any) -> Any:
    gaps = pc.is_in(cells, pa.array(_GAPS, cells.type))
    return pc.if_else(gaps, pa.scalar(None, cells.type), cells)


def _match(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern)


def _all(cells: Any, pattern: str) -> bool:
    parts = cells[:_SAMPLE], cells
    return all(pc.all(_match(part, pattern), min_count=0).as_py() for part in parts)


def _first(mask: Any) -> int:
    return int(pc.index(mask, True).as_py()) if len(mask) else -1
