"""CSV and TSV. pyarrow reads a regular file; the csv module reads the rest, and finds lines."""

import csv
import io
import os
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from asyncload._errors import show
from asyncload._sources.manifest.arrow import chunks
from asyncload._sources.manifest.cells import number_style, typed
from asyncload._sources.manifest.header import (
    SPACES,
    check_first_path,
    check_order,
    split_on_spaces,
)
from asyncload._sources.manifest.sheet import (
    Data,
    Header,
    Malformed,
    ManifestRequest,
    NumberStyle,
    Sheet,
    Where,
)
from asyncload._sources.nests import fold

_HEAD = 1 << 16
_BLOCK = 4 << 20  # what pyarrow parses at a time. A longer row is left to the csv module.
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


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
