"""What the readers of a manifest share: the sheet that each gives, and the header of a text file.

Nothing here needs pyarrow, so a list of paths or JSON Lines can be read without it.
"""

import csv
import logging
import mimetypes
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncload._errors import show
from asyncload._sources.columns import column_name, fold

Data = bytes | bytearray
Where = Callable[[int], str]  # names a row in a message; it may be slow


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
    if _most([_PATH_AND_MORE.search(line) for line in lines]):
        return False
    if any(all(mark in line for line in lines[len(lines) // 2 :]) for mark in _DELIMITERS):
        return not is_table and all("://" in line and "\t" not in line for line in lines)
    # A first line unlike the paths below it is a header by another name.
    pathlike = [bool(re.search(r"[./]", line)) for line in lines]
    return pathlike[0] or not (is_table or (len(lines) > 1 and all(pathlike[1:])))


def lines_of(data: Data) -> list[str]:
    text = data.decode(errors="ignore")  # a sample may end inside a character
    return re.split(r"\r\n?|\n", text) if "\r" in text else text.split("\n")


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
