"""CSV and TSV. pyarrow reads a regular file; the csv module reads the rest, and finds lines."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from asyncload._sources.manifest.cells import Habits, typed
from asyncload._sources.manifest.header import Header
from asyncload._sources.manifest.sheet import Data, Malformed, Sheet
from asyncload._sources.nests import fold

_HEAD = 1 << 16
_BLOCK = 4 << 20  # what pyarrow parses at a time. A longer row is left to the csv module.
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def read_delimited(data: Data, header: Header, wanted: list[str]) -> Sheet:
    body = pa.py_buffer(data)[header.end :]
    folded = set(map(fold, wanted))
    habits = Habits.of(data[header.end : header.end + _HEAD], header.delimiter)

    quoted = data.find(b'"', header.end) >= 0
    regular = not quoted or _well_quoted(body, header.delimiter)
    if not regular and header.delimiter == "\t":  # most TSV writers know no quoting
        quoted, regular = False, True

    def where(row: int) -> str:
        return f"line {next(islice(_rows(data, header, quoted), row, None))[0]}"

    cells = _read_regular(body, header, quoted) if regular else None
    if cells is None:
        rows = [row for _, row in _rows(data, header, quoted)]
        width = len(header.names)
        cells = [pa.array([row[n] for row in rows], pa.large_string()) for n in range(width)]
    columns = {}
    for name, values in _named(header, cells).items():
        if fold(name) in folded:
            _check_for_total(values, where)
        else:
            values = typed(values, name, habits, where)
        columns[name] = values
    return Sheet(columns, where, any(name and name not in columns for name in header.names))


def _well_quoted(body: Any, delimiter: str) -> bool:
    """Whether every quote follows RFC 4180. pyarrow lets a stray one swallow the rows after it."""
    ends = re.escape(delimiter).replace("\\\t", r"\t") + r"\r\n"
    cell = rf'(?:"(?:[^"]|"")*"| *(?:[^" {ends}][^{ends}]*)?)'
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


def _check_for_total(paths: Any, where: Callable[[int], str]) -> None:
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
    line = header.line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells != header.names:
                if len(cells) < named or any(cells[width:]):
                    raise Malformed(
                        f"line {line} has {len(cells)} cell(s) where the header, on line "
                        f"{header.line}, has {named}. Complete or remove the line, and put quotes "
                        f"round any cell that holds {header.delimiter!r}"
                    )
                yield line, cells[:width] + [""] * (width - len(cells))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise Malformed(
            f"line {line} has a quotation mark that is not closed at the end of its cell "
            f'({error}). Inside a quoted cell, write one as ""'
        ) from None


def _named(header: Header, cells: list[Any]) -> dict[str, Any]:
    """Names are folded, unless that would make two the same. Empty nameless columns go."""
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
