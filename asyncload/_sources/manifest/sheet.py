"""What the readers of every manifest format are given, and what they give back."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
