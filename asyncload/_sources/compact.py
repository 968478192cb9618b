"""Items held as columns, the turning of a list of items into them, and their lazy forms."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import PosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncload._order.plan import Mixture
from asyncload._sources.columns import (
    Arrays,
    Blobs,
    Choices,
    Column,
    Files,
    Lists,
    Nothing,
    Numbers,
    ObjectColumn,
    Records,
    Texts,
    column_name,
)
from asyncload._sources.file import File, as_lazy, lazy_item, marked_in, opener, span_of, url_text
from asyncload._sources.strings import Hasher, Strings, digest, offsets_of
from asyncload._sources.table import EpochKey, Span, SpanTable, Table
from asyncload._sources.views import View

# Past these, a column for each field or for each shape costs more than it saves.
_MAX_FIELDS = 64
_MAX_SHAPES = 256


class Compact(Table):
    """A table whose items are held in a tree of columns, which helpers share without copying."""

    kind = "compact"

    def __init__(self, items: Column, count: int, classes: list[str] | None = None) -> None:
        self.items = items
        self.count = count
        self.classes = classes

    def __len__(self) -> int:
        return self.count

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        return self.items.get(index)

    def filled(self, index: int, epoch_key: EpochKey, payloads: Sequence[bytes]) -> Any:
        return self.items.fill(index, iter(payloads))

    def span_table(self) -> SpanTable:
        return _ColumnSpans(self.items.files_only() or Nothing())

    def fingerprint(self) -> str:
        hasher = Hasher()
        digest(hasher, self.count)
        self.items.digest(hasher)
        return hasher.hexdigest()

    def unlisted(self) -> Table:
        return Compact(self.items.unlisted(), self.count, self.classes)

    def class_names(self) -> list[str] | None:
        return self.classes

    def class_indices(self) -> NDArray[Any] | None:
        if self.classes is None or not isinstance(self.items, Records):
            return None
        return self.items.fields[1].array(self.count)

    def column(self, name: str) -> NDArray[Any]:
        if not isinstance(self.items, Records) or self.items.keys is None:
            return super().column(name)
        keys = self.items.keys
        if (key := column_name(name, keys)) is None:
            raise ValueError(f"there is no column {name!r}; the columns are {keys!r:.500}")
        return self.items.fields[keys.index(key)].array(self.count)


class _ColumnSpans:
    """The span table of a `Compact`: its file columns, without the user's other values."""

    def __init__(self, files: Column) -> None:
        self.files = files

    def spans(self, indices: Sequence[int], epoch_key: EpochKey) -> list[Sequence[Span]]:
        return self.files.spans(indices)


def compact(items: Sequence[Any]) -> Compact:
    return Compact(column_of(items, whole=True), len(items))


def column_of(values: Sequence[Any], *, whole: bool = False) -> Column:
    """A column that gives back equal values of the same types. `whole` values are whole items."""
    types = set(map(type, values))
    if not types:
        return Nothing()
    if len(types) == 1 and not types & {dict, np.ndarray}:
        return _alike(values, whole)
    tags: dict[object, int] = {}
    tagged = np.array([tags.setdefault(_shape(value), len(tags)) for value in values])
    if len(tags) == 1:
        return _alike(values, whole)
    if len(tags) > _MAX_SHAPES:
        if not whole or not any(issubclass(kind, str | os.PathLike) for kind in types):
            return _objects(values)
        return _objects([File(v) if isinstance(v, str | os.PathLike) else v for v in values])
    options = []
    places = np.empty(len(values), np.int64)
    for tag in range(len(tags)):
        members = np.flatnonzero(tagged == tag)
        places[members] = np.arange(len(members))
        options.append(_alike([values[i] for i in members.tolist()], whole))
    return Choices(options, tagged.astype(np.uint8), places)


def _shape(value: Any) -> object:
    if type(value) is dict:
        return dict, *value
    if type(value) is np.ndarray:
        return np.ndarray, value.dtype, value.shape
    return type(value)


def _alike(values: Sequence[Any], whole: bool) -> Column:
    """The column for values of one `_shape`."""
    first = values[0]
    kind = type(first)
    if whole and isinstance(first, str | os.PathLike):
        plain = kind is str and all(values)
        urls = Strings.of(values if plain else [url_text("an item", value) for value in values])
        return Files(urls, form="path" if kind is PosixPath else "str")
    if kind is File:
        return column_of_files(values)
    if first is None:
        return Nothing()
    if kind in (str, np.str_):
        return Texts(Strings.of(values if kind is str else list(map(str, values))))
    if kind is bytes:
        return Blobs(np.frombuffer(b"".join(values), np.uint8), offsets_of(list(map(len, values))))
    if kind in (bool, float) or (kind is int and -(2**63) <= min(values) <= max(values) < 2**63):
        return Numbers(np.array(values, kind))
    if isinstance(first, np.number | np.bool_):
        return Arrays(np.array(values))
    if kind is np.ndarray and first.ndim and first.dtype.kind in "biufc":
        return Arrays(np.stack(values))
    if kind is dict and all(type(key) in (str, int) for key in first):
        return Records([column_of([value[key] for value in values]) for key in first], list(first))
    if kind in (tuple, list):
        lengths = list(map(len, values))
        if kind is tuple and min(lengths) == max(lengths) <= _MAX_FIELDS:
            return Records([column_of([value[i] for value in values]) for i in range(len(first))])
        inner = column_of(list(chain.from_iterable(values)))
        return Lists(inner, offsets_of(lengths), tuples=kind is tuple)
    return _objects(values)


def _objects(values: Sequence[Any]) -> Column:
    found = [[file for file in marked_in(value) if not file.lazy] for value in values]
    files = Files.of([span_of(file) for files in found for file in files])
    spans = Lists(files, offsets_of(list(map(len, found)))) if any(found) else None
    return ObjectColumn(list(values), spans)


# Items whose files are lazy: they have no spans to read ahead, and `decode` gets them open


class LazyFiles(Column):
    """A column of lazy files."""

    kind = "lazy.files"

    def __init__(self, files: Column) -> None:
        self.files = files

    def get(self, index: int) -> File:
        return as_lazy(self.files.get(index))

    def fill(self, index: int, payloads: Iterator[bytes]) -> Any:
        return opener.get()(self.get(index))

    def digest(self, hasher: Hasher) -> None:
        self.files.digest(hasher)

    def unlisted(self) -> Column:
        return LazyFiles(self.files.unlisted())

    def array(self, count: int) -> NDArray[Any]:
        return self.files.array(count)


def column_of_files(files: Sequence[File]) -> Column:
    """The column for files of which none, some or all are lazy."""
    lazy = Files.of([span_of(file) for file in files if file.lazy])
    if len(lazy.urls) == len(files):
        return LazyFiles(lazy)
    ordinary = Files.of([span_of(file) for file in files if not file.lazy])
    if not len(lazy.urls):
        return ordinary
    tags = np.array([file.lazy for file in files], np.uint8)
    places = np.where(tags, np.cumsum(tags == 1), np.cumsum(tags == 0)) - 1
    return Choices([ordinary, LazyFiles(lazy)], tags, places)


class LazyTable(View):
    """The table of `Source.lazy`. It has the same items, so it has the same fingerprint."""

    kind = "lazy.table"

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        return lazy_item(self.base.item(index, epoch_key))

    def span_table(self) -> SpanTable | None:
        """Without one, the items come from user code, which must run in a look-up as ever."""
        return None if self.base.span_table() is None else _ColumnSpans(Nothing())

    def fingerprint(self) -> str:
        return self.base.fingerprint()

    def mixture(self) -> Mixture | None:
        return self.base.mixture()

    def unlisted(self) -> Table:
        return LazyTable(self.base.unlisted())
