"""`manifest`: a source from a table of rows."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from asyncload._arguments import check_options
from asyncload._errors import DecodeError, redact, show
from asyncload._ipc.mapping import unfilled
from asyncload._sources.columns import Column
from asyncload._sources.compact import Compact, column_of, find_column
from asyncload._sources.file import url_text
from asyncload._sources.listing import Options, is_web
from asyncload._sources.manifest import readers
from asyncload._sources.manifest.paths import Root, files_of
from asyncload._sources.manifest.sheet import Data, Malformed, Sheet
from asyncload._sources.nests import Records
from asyncload._sources.source import Source
from asyncload._storage import sync
from asyncload._storage.base import HeapBlock, Read


def manifest(
    url: Any,
    file_columns: str | Sequence[str] = "path",
    root: str | os.PathLike[str] | None = None,
    *,
    storage_options: Options = None,
) -> Source:
    """A dict for each row of a table, in which each of `file_columns` is a `File`.

    `url` names a CSV, TSV, JSON Lines or Parquet file or a list of paths, gzipped or not. It may
    also be a DataFrame, an Arrow table, or a list of paths or of dicts. Relative paths start from
    `root`, or else from the manifest's folder, or else from the working directory.
    """
    options = check_options(storage_options)
    wanted = _checked_columns(file_columns)
    base = None if root is None else Root(url_text("root", root))
    if not isinstance(url, str | os.PathLike):
        try:
            return Source._of(
                _table(readers.of_object(url, wanted), wanted, base or Root(".")), options
            )
        except Malformed as error:
            raise ValueError(f"cannot use this manifest: {error}") from None
    text = url_text("url", url)
    name = re.split("[?#]", text)[0] if is_web(text) else text
    try:
        sheet = readers.of_bytes(_read(text, options), name, wanted)
        table = _table(sheet, wanted, base or Root(name[: name.rfind("/") + 1] or "."))
    except Malformed as error:
        raise DecodeError(f"cannot use {show(text)}: {error}", url=redact(text)) from None
    return Source._of(table, options)


class _Buffer(HeapBlock):
    def __init__(self, size: int) -> None:
        self.view = memoryview(unfilled(size))


def _read(url: str, options: Options) -> Data:
    """As `sync.read_bytes`, without its copy, which is a tenth of the time on a large file."""
    read = Read(url, allocate=_Buffer)
    sync.run(lambda storage: storage.read(read), options)
    assert read.block is not None
    view = read.block.view
    return view.obj if type(view.obj) is bytearray and len(view.obj) == len(view) else bytes(view)


def _checked_columns(file_columns: Any) -> list[str]:
    names = [file_columns] if isinstance(file_columns, str) else file_columns
    if isinstance(names, Mapping) or not isinstance(names, list | tuple):
        raise TypeError(f"file_columns must be a name or a list of names, not {file_columns!r}")
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"file_columns must name one or more columns, not {file_columns!r}")
    return list(names)


def _table(sheet: Sheet, wanted: list[str], root: Root) -> Compact:
    count = len(next(iter(sheet.columns.values()), ()))
    if not count:
        raise Malformed("it has no rows")
    try:
        marked = {find_column(name, list(sheet.columns)): name for name in wanted}
    except ValueError as error:
        raise Malformed(f"{error}. Name the one that holds paths with file_columns=") from None
    fields = [
        files_of(values, root, lambda row, name=name: f"{sheet.where(row)}, column {name!r}")  # type: ignore[misc]
        if name in marked
        else _column(values)
        for name, values in sheet.columns.items()
    ]
    keys = [marked.get(name, name) for name in sheet.columns]
    return Compact(Records(fields, keys, sheet.folded), count)


def _column(values: Any) -> Column:
    if isinstance(values, list):
        return column_of(values)
    from asyncload._sources.manifest.arrow import column_from

    return column_from(values)
