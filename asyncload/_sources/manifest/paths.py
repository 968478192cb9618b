"""Turns a manifest's paths into files."""

import logging
import os
import re
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from asyncload._sources.columns import Column, Files
from asyncload._sources.compact import column_of
from asyncload._sources.file import File, url_text
from asyncload._sources.items import marked_in
from asyncload._sources.listing import absolute, is_web
from asyncload._sources.manifest.sheet import Malformed, Where
from asyncload._sources.nests import Lists
from asyncload._sources.strings import Strings, offsets_of
from asyncload._storage.urls import as_folder

EMBEDDED = "holds the data itself. Read such a table with asyncload.records()"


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
