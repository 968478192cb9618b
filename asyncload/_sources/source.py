"""`Source`, the sequence of items that a dataset reads, and the file that it is saved as."""

import importlib
import io
import json
import numbers
import operator
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PosixPath
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asyncload._arguments import check_options
from asyncload._errors import DecodeError, redact, show
from asyncload._sources.columns import Files
from asyncload._sources.compact import Compact, LazyTable, compact
from asyncload._sources.file import NO_FILE_ADVICE, files_in, url_text
from asyncload._sources.listing import Options, check_unchanged, find_names
from asyncload._sources.storable import KINDS, Storable
from asyncload._sources.table import Table, asking_options
from asyncload._sources.views import Chain, Lazy, Mapped, Routed, Subset

_FIRST_EPOCH = (0, 0)
_T = TypeVar("_T")

VERSION = 1  # of a saved source

_FORMAT = "asyncload source"
_HEAD = "source.json"
_PLAIN_DTYPES = "biufcmMSU"
# These define kinds, and may not be imported yet.
_KIND_MODULES = ("mix", "arrays", "archives", "records")


class Source(Sequence[Any]):
    """A sequence of items, held without a Python object for each.

    An item that is a string or a path is one file. Any other item is a `File`, or tuples, lists and
    dicts that hold some. Join sources with `+` or `sum`, and take part of one with a slice or
    `subset`.

    Files, text, bytes, numbers, `None` and NumPy arrays are copied into arrays that all workers
    share. Objects of other types work too, but each worker hands out the same object every epoch,
    so do not change them in place.

    Args:
        items: A list, tuple, array or pandas Series, which is copied; any other sequence, which is
            kept and asked for each item in a worker; or a pattern for `files`.
        storage_options: Credentials and settings, as fsspec spells them. A dataset uses its
            source's, unless it is given its own.
    """

    __module__ = "asyncload"

    _table: Table
    _storage_options: Options

    def __init__(self, items: Any, *, storage_options: Options = None) -> None:
        options = check_options(storage_options)
        if isinstance(items, Source):
            self._table = items._table
            self._storage_options = items._storage_options if options is None else options
        else:
            self._table = _table_for(items, options)
            self._storage_options = options

    @staticmethod
    def _of(table: Table, storage_options: Options) -> "Source":  # pickles call it by this name
        source = object.__new__(Source)
        source._table = table
        source._storage_options = check_options(storage_options)
        return source

    def __len__(self) -> int:
        return len(self._table)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "Source": ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        count = len(self)
        if isinstance(index, slice):
            return self.subset(np.arange(*index.indices(count)))
        if not hasattr(index, "__index__"):
            raise TypeError(
                f"a source's index is an integer or a slice, not {index!r:.100}. "
                "Use .subset(indices) for several items, or .column(name) for a column"
            )
        position = operator.index(index)
        if not -count <= position < count:
            raise IndexError(f"index {position} is outside a source of {count} items")
        return self._ask(self._table.item, position % count, _FIRST_EPOCH)

    def __iter__(self) -> Iterator[Any]:
        # Sequence's own would take an IndexError from a mapped function for the end.
        for index in range(len(self)):
            yield self._ask(self._table.item, index, _FIRST_EPOCH)

    def _ask(self, method: Callable[..., _T], *arguments: Any) -> _T:
        token = asking_options.set(self._storage_options)
        try:
            return method(*arguments)
        finally:
            asking_options.reset(token)

    def __add__(self, other: Sequence[Any]) -> "Source":
        if not isinstance(other, Source | list | tuple):
            return NotImplemented
        parts = [self, Source(other)]
        return Source._of(Chain(tables_of(parts)), shared_options(parts))

    def __radd__(self, other: Sequence[Any] | int) -> "Source":
        if type(other) is int and other == 0:  # where `sum` starts
            return self
        if not isinstance(other, list | tuple):
            return NotImplemented
        return Source(other) + self

    def __reduce__(self) -> tuple[Any, ...]:
        return Source._of, (self._table.unlisted(), self._storage_options)

    def __repr__(self) -> str:
        return f"<asyncload.Source of {len(self):,} items>"

    @property
    def classes(self) -> list[str]:
        """The class names of an `image_folder`, in the order of their indices."""
        names = self._table.class_names()
        if names is None:
            raise AttributeError("only a source made by image_folder has .classes")
        return list(names)

    @property
    def targets(self) -> list[int]:
        """The class index of each item of an `image_folder`, as in torchvision."""
        indices = self._table.class_indices()
        if indices is None:
            raise AttributeError("only a source made by image_folder, and not mixed, has .targets")
        return list(map(int, indices.tolist()))

    def column(self, name: str) -> NDArray[Any]:
        """The column `name` of a manifest or of records, as a NumPy array.

        A file column gives URLs, and numbers with gaps give floats with NaN.
        """
        return self._ask(self._table.column, name)

    def map(self, fn: Callable[[Any], Any]) -> "Source":
        """The items that `fn` makes of these ones.

        `.classes`, `.targets` and `.column` still describe the items before the map.

        Args:
            fn: A function from an item to a new one. It runs in a worker each epoch, before
                reading, under the sample's seed.
        """
        if not callable(fn):
            raise TypeError(f"map takes a function of one item, not {fn!r:.200}")
        if self._table.grouping():
            raise TypeError(
                "records cannot be mapped, because map runs before anything is read. Do the same "
                "in the dataset's decode=, or to filter or pack them, in stream(source, process)"
            )
        return Source._of(Mapped(self._table, fn), self._storage_options)

    def lazy(self) -> "Source":
        """The same items with every file lazy, as by `File(url, lazy=True)`."""
        if self._table.grouping():
            raise TypeError("records cannot be lazy, because they hold values and no files")
        return Source._of(LazyTable(self._table), self._storage_options)

    def subset(self, indices: ArrayLike) -> "Source":
        """The items at `indices`, in that order, or those where a boolean mask is true."""
        if self._table.is_estimated():
            raise TypeError(
                "estimated records have no subsets or slices, because an index names another "
                "record each epoch. Split them by shard, with a pattern each, or leave counts= out"
            )
        table = Subset([self._table], _checked_indices(indices, len(self)))
        return Source._of(table, self._storage_options)

    def save(self, url: str | os.PathLike[str], *, storage_options: Options = None) -> None:
        """Write the items to one versioned file, which holds no code and no `storage_options`.

        URLs are saved whole, presigned ones included. The versions that a listing saw are dropped,
        so a loaded source checks each cached file in its first pass too.

        Args:
            url: The path or URL to write.
            storage_options: Credentials and settings for writing. By default, the source's own.
        """
        from asyncload._storage import sync

        options = self._storage_options if storage_options is None else storage_options
        sync.write_bytes(url_text("url", url), dumps(self._table), check_options(options))

    @staticmethod
    def load(url: str | os.PathLike[str], *, storage_options: Options = None) -> "Source":
        """Read what `save` or `asyncload index` wrote.

        Args:
            url: The path or URL of the saved source.
            storage_options: Credentials and settings, for this file and for the items.
        """
        from asyncload._storage import sync

        url, options = url_text("url", url), check_options(storage_options)
        return Source._of(loads(sync.read_bytes(url, options), url), options)


def source_of(table: Table, storage_options: Options) -> Source:
    """The source that stands on a table."""
    return Source._of(table, storage_options)


def table_of(source: Source) -> Table:
    """The table behind a source, which `Source` keeps out of its public interface."""
    return source._table


def storage_options_of(source: Source) -> Options:
    """The options that a source's files are to be read with."""
    return source._storage_options


def as_source(items: Any, storage_options: Options) -> Source:
    """The source for a dataset, checked as far as is possible without running user code."""
    source = Source(items, storage_options=storage_options)
    spans = source._table.span_table()
    if spans is None and source._table.grouping():
        raise TypeError(
            "records cannot be joined or mixed with a source that makes its items on demand, as "
            "after .map(). Make those items first, with Source(list(source)), or in decode="
        )
    first = 0
    if source._table.grouping() and (mixture := source._table.mixture()):
        first = next(part.first for part in mixture.sources if part.count)  # 0 would draw an epoch
    if spans is not None and len(source) and not spans.spans([first], _FIRST_EPOCH)[0]:
        item = source._ask(source._table.item, first, _FIRST_EPOCH)
        if not files_in(item):  # a lazy file has no span
            raise ValueError(f"{NO_FILE_ADVICE}. The item is {_outline(item)}")
    if held := source._table.held_files():
        from asyncload._storage import sync

        sync.run(lambda storage: check_unchanged(storage, held), source._storage_options, 10)
    return source


def tables_of(sources: Sequence[Source]) -> list[Table]:
    """The tables of sources that are to be read as one."""
    tables = [source._table for source in sources]
    check_classes(tables)
    return tables


def shared_options(sources: Sequence[Source]) -> Options:
    given = [source._storage_options for source in sources if source._storage_options]
    for other in given[1:]:
        if names := [key for key in given[0] | other if given[0].get(key) != other.get(key)]:
            raise ValueError(
                f"these sources have different storage_options ({', '.join(map(repr, names))}), "
                "and a dataset reads with one set. Give them the same, as in "
                "Source(source, storage_options=...)"
            )
    return given[0] if given else None


def _outline(item: Any) -> str:
    """An item's shape without its values, which may be presigned URLs."""
    if isinstance(item, dict):
        return f"a dict with the keys {list(item)!r:.200}"
    if isinstance(item, tuple | list):
        return f"({', '.join(type(value).__name__ for value in item[:10])})"
    return f"of type {type(item).__name__}"


def _table_for(items: Any, options: Options) -> Table:
    if isinstance(items, str | os.PathLike):
        from asyncload._storage import sync

        pattern = url_text("pattern", items)
        found = sync.run(lambda storage: find_names(storage, pattern), options)
        return Compact(Files.listed_as(found), len(found))
    kind = type(items)
    if kind in (list, tuple):
        return compact(items).unlisted()  # its files may come from a listing of any age
    if kind.__name__ == "DataFrame":
        raise TypeError("a DataFrame is not a source: use asyncload.manifest(frame, 'path_column')")
    if hasattr(items, "iloc") or (kind is np.ndarray and items.ndim and items.dtype.kind in "OUT"):
        return compact(items.tolist()).unlisted()
    indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    if not indexed or isinstance(items, Mapping | bytes | bytearray):
        raise TypeError(
            f"a source is a pattern or a sequence of items, not a {kind.__name__}. "
            "Make a list of the items, in an order that is the same in every run"
        )
    return Lazy(items)


def _checked_indices(indices: Any, count: int) -> NDArray[np.int64]:
    if isinstance(indices, range):
        indices = np.arange(indices.start, indices.stop, indices.step)
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise TypeError(f"subset takes a list of integers or a boolean mask, not {indices!r:.100}")
    if array.dtype.kind == "b":
        if len(array) != count:
            raise ValueError(f"the mask has {len(array)} entries, and the source {count} items")
        return np.flatnonzero(array).astype(np.int64)
    for position in (int(array.min()), int(array.max())) if array.size else ():
        if not -count <= position < count:
            raise ValueError(f"index {position} is outside a source of {count} items")
    positions = array.astype(np.int64)
    positions[positions < 0] += count
    return positions


# Whether the class indices of sources that are to be read as one mean the same in each


def check_classes(tables: Sequence[Table]) -> None:
    """Refuse image folders that number their classes differently, unless `map` renumbers them."""
    folders = [(folder, names) for table in tables for folder, names in _folders_in(table)]
    if len({tuple(names) for _, names in folders}) < 2:
        return
    by_index: dict[int, str] = {}
    by_name: dict[str, int] = {}
    for folder, names in folders:
        for index in _kept_indices(folder, len(names)):
            name = names[index]
            if (other := by_index.setdefault(index, name)) != name:
                problem = f"label {index} is {other!r} in one and {name!r} in another"
            elif (number := by_name.setdefault(name, index)) != index:
                problem = f"{name!r} is label {number} in one and {index} in another"
            else:
                continue
            raise ValueError(
                f"these image folders have different classes: {problem}. Give each the same class "
                "folders, or renumber them first, as in b.map(lambda item: (item[0], "
                "a.classes.index(b.classes[item[1]])))"
            )


def _folders_in(table: Table) -> Iterator[tuple[Table, list[str]]]:
    if names := table.class_names():
        yield table, names
    elif isinstance(table, Routed):
        for part in table.parts:
            yield from _folders_in(part)


def _kept_indices(folder: Table, count: int) -> list[int]:
    """The class indices in use, or none if its items no longer hold them. Asks for an item each."""
    indices = folder.class_indices()
    if indices is None:  # a mix
        parts = folder.parts if isinstance(folder, Routed) else None
        return [i for p in parts for i in _kept_indices(p, count)] if parts else list(range(count))
    used, firsts = (array.tolist() for array in np.unique(indices, return_index=True))
    kept = all(_holds(folder.item(at, (0, 0)), i) for i, at in zip(used, firsts, strict=True))
    return used if kept else []


def _holds(item: Any, index: int) -> bool:
    if isinstance(item, dict | list | tuple):
        return any(_holds(v, index) for v in (item.values() if isinstance(item, dict) else item))
    is_number = isinstance(item, numbers.Real) or getattr(item, "ndim", None) == 0
    return is_number and bool(item == index)


# The file that `Source.save` writes
#
# It is an uncompressed zip. `source.json` holds the format's version and a tree of values, and each
# array's bytes are a member of their own. In the tree, a JSON object has one key, which names a
# type. Loading builds only the classes in `KINDS`, and nothing is unpickled.


def dumps(table: Table) -> bytes:
    arrays: list[NDArray[Any]] = []
    head = {"format": _FORMAT, "version": VERSION, "table": _encode(table.unlisted(), arrays)}
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEAD), json.dumps(head))
        for number, array in enumerate(arrays):
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            archive.writestr(zipfile.ZipInfo(str(number)), data)
    return out.getvalue()


def loads(data: bytes, url: str) -> Table:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            head = json.loads(_member(archive, _HEAD))
            if head["format"] != _FORMAT:
                raise ValueError("it has another format")
            if head["version"] > VERSION:
                raise DecodeError(
                    f"{show(url)} is a saved source of version {head['version']}, and this "
                    f"asyncload reads up to version {VERSION}. Upgrade, or save it again",
                    url=redact(url),
                )
            table = _decode(head["table"], archive)
        if not isinstance(table, Table):
            raise ValueError("it holds no items")
    except (DecodeError, MemoryError):
        raise
    except Exception as error:  # zipfile, json and each constructor have errors of their own
        raise DecodeError(
            f"{show(url)} is damaged, or is not a file from Source.save or `asyncload index` "
            f"({error!r:.200}). For a CSV, Parquet or list of paths, use asyncload.manifest",
            url=redact(url),
        ) from error
    return table


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise ValueError("it has been compressed")
    return archive.read(name)


def _encode(value: Any, arrays: list[NDArray[Any]]) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_encode(part, arrays) for part in value]
    if kind is tuple:
        return {"tuple": _encode(list(value), arrays)}
    if kind is dict:
        return {"dict": _encode([list(pair) for pair in value.items()], arrays)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is PosixPath:
        return {"path": str(value)}
    if kind is np.ndarray and value.dtype.kind in _PLAIN_DTYPES:
        arrays.append(value)
        return {"array": [len(arrays) - 1, value.dtype.str, value.shape]}
    if isinstance(value, Storable):
        state = {name: _encode(part, arrays) for name, part in value.state().items()}
        return {"object": [value.kind, state]}
    raise TypeError(
        f"cannot save items that hold a {kind.__name__}, because a saved source holds no code. "
        "Use Files, text, bytes, numbers, None and NumPy arrays, in plain tuples, lists and dicts"
    )


def _decode(node: Any, archive: zipfile.ZipFile) -> Any:
    match node:
        case list():
            return [_decode(part, archive) for part in node]
        case {"tuple": parts}:
            return tuple(_decode(parts, archive))
        case {"dict": pairs}:
            return dict(_decode(pairs, archive))
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"path": text}:
            return Path(text)
        case {"array": [number, str(dtype), shape]} if np.dtype(dtype).kind in _PLAIN_DTYPES:
            return np.frombuffer(_member(archive, str(number)), dtype).reshape(shape)
        case {"object": [kind, state]}:
            if (module := kind.partition(".")[0]) in _KIND_MODULES:
                importlib.import_module(f"asyncload._sources.{module}")
            return KINDS[kind](**{name: _decode(part, archive) for name, part in state.items()})
        case dict():
            raise ValueError("it holds a value of an unknown type")
    return node
