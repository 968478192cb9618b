"""`manifest`: a source from a table of rows."""

import contextlib
import logging
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from asyncload._arguments import check_options
from asyncload._errors import DecodeError, redact, show
from asyncload._ipc.arena import unfilled
from asyncload._sources.columns import Column, Files, Lists, Records, column_name
from asyncload._sources.compact import Compact, column_of
from asyncload._sources.compression import CODEC_ENDING
from asyncload._sources.file import File, marked_in, url_text
from asyncload._sources.listing import (
    Options,
    absolute,
    find_shards,
    for_each_file,
    is_pattern,
    is_web,
)
from asyncload._sources.manifest.readers import sheet_of_bytes, sheet_of_object
from asyncload._sources.manifest.sheet import Data, Malformed, ManifestRequest, Sheet, Where
from asyncload._sources.source import Source, source_of
from asyncload._sources.strings import Strings, offsets_of
from asyncload._sources.table import Table
from asyncload._sources.views import Chain
from asyncload._storage import sync
from asyncload._storage.base import Backend, HeapBuffer, Read, as_folder

EMBEDDED = "holds the data itself. Read such a table with asyncload.records()"
_SHARD_NAME = re.compile(rf"\.([ct]sv|jsonl|ndjson|parquet){CODEC_ENDING}", re.IGNORECASE)


class Root:
    """The folder that relative paths start from."""

    def __init__(self, url: str) -> None:
        self.is_web = is_web(url)
        folder, mark, query = url.partition("?") if self.is_web else (absolute(url), "", "")
        self.folder = as_folder(folder)
        self.query = mark + query
        self.is_url = "://" in self.folder

    def resolve(self, path: str) -> str:
        if path.startswith("/") or "://" in path:
            return path
        folder, path = self.folder, path.removeprefix("./")
        # An object store takes `..` as part of the key.
        while self.is_url and path.startswith("../") and folder.count("/") > 3:
            folder, path = re.sub(r"[^/]*/\Z", "", folder), path[3:]
        return folder + (
            quote(path, errors="surrogateescape") + self.query if self.is_web else path
        )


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

    The whole table is read into memory. CSV, TSV, Parquet and `names` need pyarrow. A text file may
    be compressed with gzip, zstd, bzip2 or xz. It may inflate to 256 MiB or 500 times its size,
    whichever is more, and to 32 GiB at most.

    When a pattern joins several files, a CSV column has one type in all of them. A column that some
    files lack is `None` in their rows, with a warning. A file whose name is the pattern itself,
    such as `m[1].csv`, is read alone.

    Args:
        url: A CSV, TSV, JSON, JSON Lines or Parquet file, a file with a path on each line, or a
            pattern for several. It may also be a DataFrame, an Arrow table, or a list whose members
            are the rows: paths, or dicts.
        file_columns: The column that holds paths, or a list of them. Paths stay text, so `007` is
            not 7. In JSON, Parquet and DataFrames, a cell may be a list of paths. A dotted name
            such as `"audio.path"` reaches into nested objects and lists.
        root: Where relative paths start. By default it is the manifest's folder, or else the
            working directory. Under an HTTP root, paths are percent-encoded.
        names: The columns of a file that has no header, such as lines of `a.jpg 0`. The delimiter
            is the first of tab, `|`, semicolon and comma that most lines have, or else white space.
            With white space, the last column takes the rest of the line, and a path may hold spaces
            if it is quoted or ends in a usual extension. `["path"]` takes each line whole.
        encoding: The file's text encoding, such as `"cp1252"`. By default it is UTF-8, or what a
            byte order mark says.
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
            from asyncload._sources.manifest.arrow import type_columns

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


class _UnfilledBlock(HeapBuffer):
    """Memory that is neither zeroed first nor copied afterwards."""

    def __init__(self, size: int) -> None:
        self.view = memoryview(unfilled(size))


async def _read_shards(storage: Backend, pattern: str) -> dict[str, Data]:
    urls = [pattern]
    if is_pattern(pattern):
        urls = [info.url for info in await find_shards(storage, pattern)]

    async def read_one(url: str) -> Data:
        await storage.read(read := Read(url, allocate=_UnfilledBlock))
        assert read.buffer is not None
        view, whole = read.buffer.view, read.buffer.view.obj
        return whole if type(whole) is bytearray and len(whole) == len(view) else bytes(view)

    return dict(zip(urls, await for_each_file("Reading a manifest", urls, read_one), strict=True))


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


# From a column of paths to files


def files_of(values: Any, root: Root, where: Where) -> Column:
    """A column of paths, or of lists of paths, as files."""
    if isinstance(values, list):
        return _from_list(values, root, where)
    return _from_arrow(values, root, where)


def nested_files_of(values: Any, paths: list[list[str]], root: Root, where: Where) -> Column:
    """A column of objects, with a file at the end of each of these paths of keys.

    A path goes through every member of a list, and passes over those that lack its key.
    """

    def mark(value: Any, keys: list[str], row: int, optional: bool) -> Any:
        if _is_list(value):
            return [mark(member, keys, row, bool(keys)) for member in value]
        if not keys:
            return _file(value, root, where, row)
        if isinstance(value, Mapping) and value.get(keys[0]) is not None:
            return {**value, keys[0]: mark(value[keys[0]], keys[1:], row, optional)}
        if not optional:
            raise Malformed(f"{where(row)} has no path under {'.'.join(keys)!r}")
        return value

    rows = values if isinstance(values, list) else values.to_pylist()
    if ["path"] in paths and is_embedded(rows[0]):
        if not rows[0].get("path"):
            raise Malformed(f"{where(0)} {EMBEDDED}")
        logging.getLogger("asyncload").warning("%s %s.", where(0), EMBEDDED)
    for keys in paths:
        marked = [mark(value, keys, row, False) for row, value in enumerate(rows)]
        if sum(map(len, map(marked_in, marked))) == sum(map(len, map(marked_in, rows))):
            raise Malformed(f"{where(0)} has no path under {'.'.join(keys)!r}, nor has any other")
        rows = marked
    return column_of(rows)


def is_embedded(value: Any) -> bool:
    """Whether a cell holds a file's contents, bare or as the Hugging Face Hub has them."""
    return isinstance(value.get("bytes") if isinstance(value, Mapping) else value, bytes)


def _is_list(value: Any) -> bool:
    """Whether a cell has several values. pandas holds a list as an array."""
    dimensions: int = getattr(value, "ndim", 0)
    return isinstance(value, list | tuple) or dimensions > 0


def _from_list(values: list[Any], root: Root, where: Where) -> Column:
    if all(type(value) is str and value for value in values):
        return Files(Strings.of(list(map(root.resolve, values))))
    if all(map(_is_list, values)):
        offsets = offsets_of(list(map(len, values)))
        paths = [path for value in values for path in value]
        return Lists(_from_list(paths, root, _within(where, offsets)), offsets)
    return column_of([_file(value, root, where, row) for row, value in enumerate(values)])


def _file(value: Any, root: Root, where: Where, row: int) -> File:
    if isinstance(value, File):
        return value
    if is_embedded(value):
        raise Malformed(f"{where(row)} {EMBEDDED}")
    if type(value) is int:
        value = str(value)
    if not isinstance(value, str | os.PathLike) or not value:
        missing = value is None or (
            isinstance(value, str | float) and (value != value or not value)
        )
        fault = "has no path" if missing else f"has a {type(value).__name__} for a path"
        raise Malformed(f"{where(row)} {fault}. Fill it in, or remove the row")
    return File(root.resolve(url_text("path", value)))


def _within(where: Where, offsets: Any) -> Where:
    return lambda position: where(bisect_right(offsets, position) - 1)


def _from_arrow(values: Any, root: Root, where: Where) -> Column:
    import pyarrow as pa
    import pyarrow.compute as pc

    from asyncload._sources.manifest import arrow

    paths = arrow.plain(values)
    if arrow.is_list(paths.type) and not paths.null_count:
        offsets = arrow.list_offsets(paths)
        return Lists(_from_arrow(paths.flatten(), root, _within(where, offsets)), offsets)
    if not arrow.is_text(paths.type) or paths.null_count:
        return _from_list(paths.to_pylist(), root, where)
    strings = arrow.strings_from(paths, root.folder)
    if not len(strings) or (strings.offsets[1:] == strings.offsets[:-1]).any():
        return _from_list(paths.to_pylist(), root, where)
    first = strings.data.take(strings.offsets[:-1])
    if (first == ord("/")).all():
        return Files(strings.replace(prefix=""))
    colons = strings.replace(prefix="").holds_any(":")
    if not (root.is_web or colons or (first == ord("/")).any() or (first == ord(".")).any()):
        return Files(strings)
    complete = pc.starts_with(paths, "/")
    if colons:
        scheme = "".join(paths[0].as_py().partition("://")[:2])
        if "://" in scheme and pc.all(pc.starts_with(paths, scheme)).as_py():
            return Files(strings.replace(prefix=""))
        complete = pc.or_(complete, pc.match_substring(paths, "://"))
    if pc.all(complete).as_py():
        return Files(strings.replace(prefix=""))
    if root.is_web or (root.is_url and pc.any(pc.starts_with(paths, "../")).as_py()):
        return _from_list(paths.to_pylist(), root, where)
    if pc.any(dotted := pc.starts_with(paths, "./")).as_py():
        paths = pc.if_else(dotted, pc.utf8_replace_slice(paths, 0, 2, ""), paths)
    if not pc.any(complete).as_py():
        return Files(arrow.strings_from(paths, root.folder))
    nothing, folder = (pa.scalar(text, paths.type) for text in ("", root.folder))
    joined = pc.binary_join_element_wise(pc.if_else(complete, nothing, folder), paths, nothing)
    return Files(arrow.strings_from(joined))
