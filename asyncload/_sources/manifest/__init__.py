"""`manifest`: a source from a table of rows."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from asyncload._arguments import check_options
from asyncload._errors import DecodeError, redact, show
from asyncload._ipc.mapping import unfilled
from asyncload._sources.columns import Column
from asyncload._sources.compact import Compact, column_of
from asyncload._sources.compression import CODEC_ENDING
from asyncload._sources.file import url_text
from asyncload._sources.listing import Options, find_shards, for_each, is_pattern, is_web
from asyncload._sources.manifest.paths import EMBEDDED, Root, files_of, is_embedded, nested_files_of
from asyncload._sources.manifest.readers import sheet_of_bytes, sheet_of_object
from asyncload._sources.manifest.sheet import Data, Malformed, ManifestRequest, Sheet
from asyncload._sources.nests import Records, column_name
from asyncload._sources.source import Source, source_of
from asyncload._sources.table import Table
from asyncload._sources.views import Chain
from asyncload._storage import sync
from asyncload._storage.base import Backend, HeapBlock, Read

_SHARD_NAME = re.compile(rf"\.([ct]sv|jsonl|ndjson|parquet){CODEC_ENDING}", re.IGNORECASE)


def manifest(
    url: Any,
    file_columns: str | Sequence[str] = "path",
    root: str | os.PathLike[str] | None = None,
    *,
    names: Sequence[str] | None = None,
    encoding: str | None = None,
    storage_options: Options = None,
) -> Source:
    """A dict for each row of a table, in which each of `file_columns` is a `File`.

    Args:
        url: A CSV, TSV, JSON Lines or Parquet file or a list of paths, compressed or not, or a
            pattern for several, which are joined. It may also be a DataFrame, an Arrow table, or
            a list whose members are the rows: paths, or dicts.
        file_columns: The column that holds paths, or a list of them. A dotted name such as
            `"audio.path"` reaches into nested objects.
        root: Where relative paths start. By default it is the manifest's folder, or else the
            working directory.
        names: The columns of a file that has no header, such as lines of `a.jpg 0`.
        encoding: The file's text encoding, as Python names it. By default it is UTF-8, or what
            a byte order mark says.
        storage_options: Credentials and settings, as fsspec spells them.
    """
    options = check_options(storage_options)
    wanted = _checked_names("file_columns", file_columns)
    request = ManifestRequest(wanted, _checked_header(names, wanted), _checked_encoding(encoding))
    base = None if root is None else Root(url_text("root", root))
    if isinstance(url, str | os.PathLike):
        return source_of(_from_storage(url_text("url", url), request, base, options), options)
    if names is not None or encoding is not None:
        raise ValueError(f"names= and encoding= are for a file, not a {type(url).__name__}")
    if isinstance(url, list | tuple) and url and all(map(_is_shard_name, url)):
        raise ValueError(
            "this list may be the rows themselves, each a path, or table files. To join the "
            "files' rows, give a pattern, as in manifest('train-*.parquet'), or use "
            "sum(manifest(url) for url in urls). To keep one row a file, pass dicts."
        )
    try:
        table = _table(sheet_of_object(url, wanted), wanted, base or Root("."))
    except Malformed as error:
        raise ValueError(f"cannot use this manifest: {error}") from None
    return source_of(table, options)


def _from_storage(
    pattern: str, request: ManifestRequest, root: Root | None, options: Options
) -> Table:
    """The rows of a file, or of all the files that match, with the same columns and types."""
    shards = sync.run(lambda storage: _read_shards(storage, pattern), options)
    sheets = {}
    for url, data in shards.items():
        if data or len(shards) == 1:
            with _naming(url):
                request.label = show(url)
                sheets[url] = sheet_of_bytes(data, _less_query(url), request)
    request.label = show(pattern)
    sheets = {url: sheet for url, sheet in sheets.items() if sheet.row_count()}
    with _naming(pattern):
        if not sheets:
            raise Malformed("it has no rows")
        if untyped := {url: sheet for url, sheet in sheets.items() if sheet.number_style}:
            from asyncload._sources.manifest.delimited import type_columns

            type_columns(untyped, request)
    columns = dict.fromkeys(name for sheet in sheets.values() for name in sheet.columns)
    tables: list[Table] = []
    for url, sheet in sheets.items():
        if missing := [name for name in columns if name not in sheet.columns]:
            request.warn(f"some files lack {missing!r:.200}, so their rows have None there.")
        blank = [None] * sheet.row_count() if missing else []
        sheet = sheet._replace(columns={name: sheet.columns.get(name, blank) for name in columns})
        name = _less_query(url)
        with _naming(url):
            folder = root or Root(name[: name.rfind("/") + 1] or ".")
            tables.append(_table(sheet, request.file_columns, folder))
    return tables[0] if len(tables) == 1 else Chain(tables)


class _UnfilledBlock(HeapBlock):
    """Memory that is neither zeroed first nor copied afterwards."""

    def __init__(self, size: int) -> None:
        self.view = memoryview(unfilled(size))


async def _read_shards(storage: Backend, pattern: str) -> dict[str, Data]:
    urls = [pattern]
    if is_pattern(pattern):
        urls = [info.url for info in await find_shards(storage, pattern)]
    shards: dict[str, Data] = dict.fromkeys(urls, b"")

    async def read_one(url: str) -> None:
        await storage.read(read := Read(url, allocate=_UnfilledBlock))
        assert read.block is not None
        view, whole = read.block.view, read.block.view.obj
        shards[url] = whole if type(whole) is bytearray and len(whole) == len(view) else bytes(view)

    await for_each(urls, read_one)
    return shards


def _less_query(url: str) -> str:
    return re.split("[?#]", url)[0] if is_web(url) else url


def _is_shard_name(row: object) -> bool:
    return isinstance(row, str | os.PathLike) and bool(_SHARD_NAME.search(_less_query(str(row))))


@contextlib.contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise DecodeError(f"cannot use {show(url)}: {error}", url=redact(url)) from None


def _checked_names(argument: str, value: Any) -> list[str]:
    names = [value] if isinstance(value, str) else value
    if isinstance(names, Mapping) or not isinstance(names, list | tuple):
        raise TypeError(f"{argument} must be a name or a list of names, not {value!r}")
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{argument} must name one or more columns, not {value!r}")
    return list(names)


def _checked_header(value: Any, wanted: list[str]) -> list[str] | None:
    if value is None:
        return None
    names = _checked_names("names", value)
    if len(set(names)) < len(names):
        raise ValueError(f"names must all differ, got {value!r}")
    for name in wanted:
        if column_name(name, names) is None:
            raise ValueError(
                f"names={value!r} lacks {name!r}. Say which holds the paths with file_columns="
            )
    return names


def _checked_encoding(encoding: Any) -> str | None:
    try:
        if encoding is not None:
            "".encode(encoding)
    except (LookupError, TypeError):
        raise ValueError(
            f"encoding must name a text encoding, such as 'cp1251' or 'gb18030', got {encoding!r}"
        ) from None
    return None if encoding is None else str(encoding)


def _table(sheet: Sheet, wanted: list[str], root: Root) -> Compact:
    if not sheet.row_count():
        raise Malformed("it has no rows")
    marked: dict[str, str] = {}  # file columns, and how the caller spells them
    nested: dict[str, list[list[str]]] = {}  # other columns, and the keys that lead to their files
    for name in wanted:
        first, *keys = name.split(".")
        if column := column_name(name, sheet.columns):
            marked[column] = name
        elif keys and (column := column_name(first, sheet.columns)):
            nested.setdefault(column, []).append(keys)
        else:
            for other, values in sheet.columns.items():
                if is_embedded(values[0] if isinstance(values, list) else values[0].as_py()):
                    raise Malformed(f"there is no column {name!r}, and {other!r} {EMBEDDED}")
            raise Malformed(
                f"there is no column {name!r}; the columns are {list(sheet.columns)!r:.500}. Name "
                "the one that holds paths with file_columns=, with dots if it is nested"
            )

    def field(name: str, values: Any) -> Column:
        def where(row: int) -> str:
            return f"{sheet.where(row)}, column {name!r}"

        if name in marked:
            return files_of(values, root, where)
        if name in nested:
            return nested_files_of(values, nested[name], root, where)
        if isinstance(values, list):
            return column_of(values)
        from asyncload._sources.manifest.arrow import column_from

        return column_from(values)

    fields = [field(name, values) for name, values in sheet.columns.items()]
    keys = [marked.get(name, name) for name in sheet.columns]
    return Compact(Records(fields, keys, sheet.folded), sheet.row_count())
