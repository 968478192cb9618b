"""Finds the header of a delimited file, and with it the delimiter."""

import csv
import re

from asyncload._errors import show
from asyncload._sources.manifest.headerless import holds_more_than_paths
from asyncload._sources.manifest.sheet import Data, Header, Malformed
from asyncload._sources.nests import fold

MOST_LINES = 100
MOST_BYTES = 1 << 20

_DELIMITERS = ",\t;|"
_PATH_AND_LABEL = re.compile(r"\S+\.\w+ +-?\d+")


def find_header(data: Data, wanted: list[str], *, is_table: bool) -> Header | None:
    """The first line that names all the file columns, or None for a plain list of paths."""
    lines = data[:MOST_BYTES].splitlines(keepends=True)[:MOST_LINES]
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
        f"no header in its first {MOST_LINES} lines has {' and '.join(map(repr, wanted))}; line "
        f"{number} is '{show(text)[:300]}'. Name the column of paths with file_columns=. If the "
        "file has no header, name its columns, as in names=['path', 'label'], or add a header"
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
