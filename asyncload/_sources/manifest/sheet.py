"""What every manifest format is read into."""

from collections.abc import Callable
from typing import Any, NamedTuple

Data = bytes | bytearray


class Malformed(Exception):
    """Says where in a manifest the fault is, and what to do. The caller adds which manifest."""


def numbered(row: int) -> str:
    return f"row {row} (counting from 0)"


class Sheet(NamedTuple):
    columns: dict[str, Any]  # each a list, or an Arrow array
    where: Callable[[int], str] = numbered  # names a row in a message; it may be slow
    folded: bool = False  # some names differ from the file's in letter case or spaces


def import_arrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError(
            "reading a CSV, TSV or Parquet manifest needs pyarrow: pip install pyarrow"
        ) from error
    return pyarrow
