"""CSV and TSV. pyarrow reads a regular file; the csv module reads the rest, and finds lines."""

import csv
import io
import logging
import mimetypes
import os
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from asyncload._errors import show
from asyncload._sources.columns import column_name, fold
from asyncload._sources.manifest.sheet import (
    Data,
    Header,
    Malformed,
    ManifestRequest,
    NumberStyle,
    Sheet,
    Where,
    chunks,
    first_bytes,
)

# Decides whether a column of text holds numbers, truth values or text.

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


# Finds the header and delimiter of a text file, and reads the lists that have no header.

# Python's built-in table, which is the same on every machine, and the usual data files it lacks.
_KNOWN = {name[1:] for name in mimetypes.MimeTypes().types_map[True] if name[1:].isalnum()} | {
    *("avif", "dcm", "exr", "flac", "gz", "jp2", "m4a", "mat", "mkv", "nii", "npy", "npz", "ogg"),
    *("parquet", "pcd", "pkl", "ply", "pt", "pth", "safetensors", "sph", "webm", "webp"),
}
_EXTENSION = rf"\.(?i:{'|'.join(sorted(_KNOWN))})"
_FILE_NAME = re.compile(rf"{_EXTENSION}(?:[?#].*)?\Z")
# As in `a.jpg owl` or `id /data/a.wav`.
_PATH_AND_MORE = re.compile(rf"{_EXTENSION} +\S|\S +(?:/|\w+://)")
_NAME_AND_MORE = re.compile(rf"{_EXTENSION}[ ,;|]")
_SAMPLE_BYTES = 1 << 16

SPACES = " "  # as a delimiter: any run of white space

_MAX_HEADER_LINES = 100
_MAX_HEADER_BYTES = 1 << 20

_DELIMITERS = ",\t;|"
_PATH_AND_LABEL = re.compile(r"\S+\.\w+ +-?\d+")


def find_header(data: Data, wanted: list[str], *, is_table: bool) -> Header | None:
    """The first line that names all the file columns, or None for a plain list of paths."""
    lines = data[:_MAX_HEADER_BYTES].splitlines(keepends=True)[:_MAX_HEADER_LINES]
    texts = [line.decode(errors="ignore") for line in lines]
    needed = set(map(fold, wanted))
    found = []
    for at in range(len(lines)):
        splits = [(_cells(texts, at, delimiter), delimiter) for delimiter in _DELIMITERS]
        fits = [split for split in splits if needed <= {fold(_bare(n)) for n in split[0][0]}]
        if fits:
            (names, taken), delimiter = max(fits, key=lambda split: len(split[0][0]))
            end = sum(map(len, lines[: at + taken]))
            found.append(Header([_bare(name) for name in names], delimiter, at + taken, end))
            if sum(bool(name.strip()) for name in names) > 1:
                return found[-1]  # a line with the name alone may have been a title
    if found:
        return found[0]
    filled = [(number, text.strip()) for number, text in enumerate(texts, 1) if text.strip()]
    if len(wanted) == 1 and _is_list([text for _, text in filled], is_table):
        return None
    widths = [max(map(text.count, _DELIMITERS)) for _, text in filled]
    number, text = filled[widths.index(max(widths[:10]))] if filled else (1, "")
    raise Malformed(
        f"no header in its first {_MAX_HEADER_LINES} lines has "
        f"{' and '.join(map(repr, wanted))}; line {number} is '{show(text)[:300]}'. Name the "
        "column of paths with file_columns=. If the file has no header, name its columns, as in "
        "names=['path', 'label'], or add a header"
    )


def _bare(name: str) -> str:
    return name.removeprefix("# ").strip()  # as np.savetxt writes a header


def _cells(texts: list[str], at: int, delimiter: str) -> tuple[list[str], int]:
    """The cells of the row that starts on this line, and how many lines it takes."""
    reader = csv.reader(texts[at:], delimiter=delimiter, skipinitialspace=True)
    try:
        return next(reader, []), reader.line_num
    except csv.Error:
        return [], 1


def _is_list(lines: list[str], is_table: bool) -> bool:
    if not lines or all(_PATH_AND_LABEL.fullmatch(line) for line in lines):
        return False
    if holds_more_than_paths(lines):
        return False
    if any(all(mark in line for line in lines[len(lines) // 2 :]) for mark in _DELIMITERS):
        return not is_table and all("://" in line and "\t" not in line for line in lines)
    # A first line unlike the paths below it is a header by another name.
    pathlike = [bool(re.search(r"[./]", line)) for line in lines]
    return pathlike[0] or not (is_table or (len(lines) > 1 and all(pathlike[1:])))


def lines_of(data: Data) -> list[str]:
    text = data.decode(errors="ignore")  # a sample may end inside a character
    return re.split(r"\r\n?|\n", text) if "\r" in text else text.split("\n")


def holds_more_than_paths(lines: list[str]) -> bool:
    return _most([_PATH_AND_MORE.search(line) for line in lines])


def path_list(data: Data, request: ManifestRequest) -> list[str]:
    """The path on each line that is not blank."""
    paths = [path for line in lines_of(data) if (path := line.strip())]
    if request.names is None and all(" " in p and not _FILE_NAME.search(p) for p in paths[:100]):
        raise Malformed(
            "each line may be one path with spaces, or several columns. If it is columns, name "
            "them, as in names=['path', 'label']; if not, say so with names=['path']"
        )
    return paths


def header_for(data: Data, names: list[str], wanted: list[str]) -> Header:
    """Stand in for the header that the file lacks, with the delimiter that most lines have."""
    lines = _sample(data)
    at = min(names.index(column_name(name, names) or name) for name in wanted)
    for delimiter in "\t|;,":
        rows = [row for line in lines if len(row := _split(line, delimiter)) > 1]
        if len(rows) <= len(lines) / 2:
            continue
        # In `a.wav Hello, world` or `a.jpg 1,5` the comma belongs to a cell.
        prose = delimiter in ";," and _most(
            [" " in row[0].strip() and row[1][:1] == " " and not _ends_file(row[0]) for row in rows]
        )
        cut_late = _most([_NAME_AND_MORE.search("".join(row[at : at + 1]).strip()) for row in rows])
        if delimiter == "\t" or not (prose or cut_late):
            return Header(names, delimiter, 0, 0)
    return Header(names, SPACES, 0, 0)


def split_on_spaces(data: Data, names: list[str], wanted: list[str]) -> list[tuple[int, list[str]]]:
    """Each row and its line. The last cell, and a path with a known extension, may hold spaces."""
    paths = {column_name(name, names) for name in wanted}
    forms = [
        [rf'("[^"]+"|{path})' if name in paths else r"(\S+)" for name in names[:-1]]
        for path in (rf"\S.*?{_EXTENSION}", r"\S+")
    ]
    spaced, plain = (re.compile(r"\s+".join([*form, "(.+)"])) for form in forms)
    first = spaced if _most([spaced.fullmatch(line) for line in _sample(data)]) else plain
    rows = []
    for number, line in enumerate(map(str.strip, lines_of(data)), 1):
        if not line:
            continue
        if not (match := first.fullmatch(line) or plain.fullmatch(line)):
            raise Malformed(
                f"line {number} has {len(line.split())} cell(s) where names= has {len(names)}. "
                "Complete or remove the line"
            )
        cells = zip(names, match.groups(), strict=True)
        rows.append((number, [cell.strip('"') if name in paths else cell for name, cell in cells]))
    return rows


def check_first_path(paths: list[str], line: str) -> None:
    """Refuse a header or title that would otherwise become a row. `paths` are the first few."""
    if len(paths) > 1 and not re.search(r"[./]", paths[0]) and all(map(_ends_file, paths[1:])):
        raise Malformed(
            f"{line} has {paths[0]!r:.80} for a path, and looks like a header or title. Remove it, "
            "or leave names= out and give the header's name for the paths as file_columns="
        )


def check_order(columns: dict[str, list[str]], request: ManifestRequest) -> None:
    """Warn if the file names are in another column than the paths. Each has its first few cells."""
    named = [name for name, cells in columns.items() if cells and all(map(_ends_file, cells))]
    if named and not any(column_name(name, named) for name in request.file_columns):
        request.warn(
            f"the file names seem to be in the column {named[0]!r}, which is not one of "
            "file_columns=. Check the order of names=."
        )


def _sample(data: Data) -> list[str]:
    return [text for line in lines_of(data[:_SAMPLE_BYTES]) if (text := line.strip(" "))][:100]


def _split(line: str, delimiter: str) -> list[str]:
    quoting = csv.QUOTE_MINIMAL if delimiter in ";," else csv.QUOTE_NONE
    return next(csv.reader([line], delimiter=delimiter, quoting=quoting))  # type: ignore[arg-type]


def _ends_file(cell: str) -> bool:
    return _FILE_NAME.search(cell.strip()) is not None


def _most(marks: Sequence[object]) -> bool:
    return sum(map(bool, marks)) > len(marks) / 2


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
