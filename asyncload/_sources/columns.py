"""One part of every item, held in arrays. A tree of columns has the shape of the items."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from asyncload._sources.file import file_of, fill_marked
from asyncload._sources.storable import Rebuilt
from asyncload._sources.strings import Hasher, Strings, digest, scalars
from asyncload._sources.table import Span
from asyncload._storage.base import Info


class Column(Rebuilt, ABC):
    """One part of every item, such as its label, held without a Python object for each."""

    @abstractmethod
    def get(self, index: int) -> Any:
        """The value for one item."""

    @abstractmethod
    def digest(self, hasher: Hasher) -> None:
        """Add the values to a table's fingerprint."""

    def fill(self, index: int, payloads: Iterator[bytes]) -> Any:
        """As `get`, with the next payload in place of each file."""
        return self.get(index)

    def files_only(self) -> "Column | None":
        """A column that answers `spans` and holds nothing of the user's, or None if no files."""
        return None

    def spans(self, indices: Sequence[int]) -> list[Sequence[Span]]:
        """The files in each of these values. Call it on the result of `files_only`."""
        return [()] * len(indices)

    def unlisted(self) -> "Column":
        """The same values without listed versions, as for `Table.unlisted`."""
        return self

    def array(self, count: int) -> NDArray[Any]:
        """All `count` values, as `Source.column` gives them."""
        return np.fromiter(map(self.get, range(count)), object, count)


class Nothing(Column):
    """A column in which every value is `None`."""

    kind = "column.nothing"

    def get(self, index: int) -> None:
        return None

    def digest(self, hasher: Hasher) -> None:
        digest(hasher, None)


class Texts(Column):
    """A column of strings."""

    kind = "column.texts"

    def __init__(self, texts: Strings) -> None:
        self.texts = texts

    def get(self, index: int) -> str:
        return self.texts[index]

    def fill(self, index: int, payloads: Iterator[bytes]) -> str:
        return self.texts[index]

    def digest(self, hasher: Hasher) -> None:
        self.texts.digest(hasher)


class Blobs(Column):
    """A column of bytes: value `i` is `data[offsets[i]:offsets[i + 1]]`."""

    kind = "column.blobs"

    def __init__(self, data: NDArray[np.uint8], offsets: NDArray[Any]) -> None:
        self.data = data
        self.offsets = offsets

    def get(self, index: int) -> bytes:
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def digest(self, hasher: Hasher) -> None:
        digest(hasher, self.offsets, self.data)


class Arrays(Column):
    """NumPy scalars, or arrays of one shape, stacked."""

    kind = "column.arrays"

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = values

    def get(self, index: int) -> Any:
        return self.values[index].copy()

    def digest(self, hasher: Hasher) -> None:
        digest(hasher, self.values)

    def array(self, count: int) -> NDArray[Any]:
        return self.values.copy()


class Numbers(Arrays):
    """Python ints, floats or bools."""

    kind = "column.numbers"

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = values
        self._values = scalars(values)

    def get(self, index: int) -> Any:
        return self._values[index]

    def fill(self, index: int, payloads: Iterator[bytes]) -> Any:
        return self._values[index]


class Files(Column):
    """A column of files. `form` is how the user wrote them: as a `File`, a string or a path.

    `ranges` has each one's start and length. A length or size of -1, or a version of "", is None.
    `pinned` has each span's `if_match`, under the name that the saved format uses.
    """

    kind = "column.files"

    def __init__(
        self,
        urls: Strings,
        ranges: NDArray[np.int64] | None = None,
        sizes: NDArray[np.int64] | None = None,
        listed: Strings | None = None,
        pinned: Strings | None = None,
        form: Literal["file", "str", "path"] = "file",
    ) -> None:
        self.urls = urls
        self.ranges = ranges
        self.sizes = sizes
        self.listed = listed
        self.pinned = pinned
        self.form = form
        self._ranges = None if ranges is None else scalars(ranges.reshape(-1))
        self._sizes = None if sizes is None else scalars(sizes)

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Files":
        ranges = sizes = listed = pinned = None
        if any(start or length is not None for _, start, length, _, _, _ in spans):
            pairs = [(start, -1 if length is None else length) for _, start, length, *_ in spans]
            ranges = np.array(pairs, np.int64)
        if any(size is not None for _, _, _, size, _, _ in spans):
            sizes = np.array([-1 if n is None else n for _, _, _, n, _, _ in spans], np.int64)
        if any(version for _, _, _, _, version, _ in spans):
            listed = Strings.of([version or "" for _, _, _, _, version, _ in spans])
        if any(if_match for _, _, _, _, _, if_match in spans):
            pinned = Strings.of([if_match or "" for _, _, _, _, _, if_match in spans])
        urls = Strings.of([url for url, _, _, _, _, _ in spans])
        return cls(urls, ranges, sizes, listed, pinned)

    @classmethod
    def listed_as(cls, found: Sequence[Info]) -> "Files":
        """Whole files, with the sizes and versions that a listing gave."""
        return cls(
            Strings.of([info.url for info in found]),
            sizes=np.array([info.size for info in found], np.int64),
            listed=Strings.of([info.version or "" for info in found]),
        )

    def get(self, index: int) -> Any:
        if self.form == "file":
            return file_of(self.spans([index])[0][0])
        return self.urls[index] if self.form == "str" else Path(self.urls[index])

    def fill(self, index: int, payloads: Iterator[bytes]) -> bytes:
        return next(payloads)

    def files_only(self) -> Column:
        return self

    def spans(self, indices: Sequence[int]) -> list[Sequence[Span]]:
        urls = self.urls.take(indices)
        blank: list[Any] = [None] * len(urls)
        starts, lengths, sizes, listed, if_match = [0] * len(urls), blank, blank, blank, blank
        if (ranges := self._ranges) is not None:
            starts = [ranges[2 * i] for i in indices]
            lengths = [None if (n := ranges[2 * i + 1]) < 0 else n for i in indices]
        if (known := self._sizes) is not None:
            sizes = [None if (n := known[i]) < 0 else n for i in indices]
        if self.listed is not None:
            listed = [version or None for version in self.listed.take(indices)]
        if self.pinned is not None:
            if_match = [version or None for version in self.pinned.take(indices)]
        return [(s,) for s in zip(urls, starts, lengths, sizes, listed, if_match, strict=True)]

    def digest(self, hasher: Hasher) -> None:
        self.urls.digest_urls(hasher)
        digest(hasher, self.ranges)

    def unlisted(self) -> Column:
        column: Column = self.replace(listed=None)
        return column

    def array(self, count: int) -> NDArray[Any]:
        return np.fromiter(self.urls, object, count)


class ObjectColumn(Column):
    """Values that arrays cannot hold, kept as they are. `files` has each one's spans."""

    kind = "column.objects"

    def __init__(self, values: list[Any], files: Column | None) -> None:
        self.values = values
        self.files = files

    def get(self, index: int) -> Any:
        value = self.values[index]
        return value.copy() if type(value) is np.ndarray else value

    def fill(self, index: int, payloads: Iterator[bytes]) -> Any:
        return fill_marked(self.get(index), payloads)

    def files_only(self) -> Column | None:
        return self.files

    def digest(self, hasher: Hasher) -> None:
        # Neither the repr nor the pickle of an arbitrary object is the same in every run.
        digest(hasher, len(self.values))
        if self.files is not None:
            self.files.digest(hasher)

    def unlisted(self) -> Column:
        return ObjectColumn(self.values, self.files and self.files.unlisted())


Objects = ObjectColumn  # its name in pickles from version 0.1.0


# Columns made of other columns


def fold(name: object) -> str:
    """A column's name in lower case and with single spaces, since people vary those freely."""
    return " ".join(str(name).split()).lower()


def column_name(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that is `name`, or else differs from it only in letter case or spaces."""
    matches = [name] if name in names else [other for other in names if fold(other) == fold(name)]
    return matches[0] if len(matches) == 1 else None


class Row(dict[Any, Any]):
    """A row whose keys were folded. It still answers to the names as its file spells them."""

    __module__ = "asyncload._sources.nests"  # in the keys of decoded entries: see `_migrations`
    __slots__ = ()

    def __missing__(self, key: Any) -> Any:
        if not super().__contains__(fold(key)):
            raise KeyError(key)
        return self[fold(key)]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or super().__contains__(fold(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(fold(key) if key in self and key not in iter(self) else key, *default)


class Records(Column):
    """Tuples of one length, or with `keys`, dicts that all have those keys in that order."""

    kind = "column.records"

    def __init__(
        self, fields: list[Column], keys: list[Any] | None = None, folded: bool = False
    ) -> None:
        self.fields = fields
        self.keys = keys
        self.folded = folded
        self._dict = Row if folded else dict
        self._fills = [(key, field.fill) for key, field in zip(keys or (), fields, strict=False)]

    def get(self, index: int) -> Any:
        values = [field.get(index) for field in self.fields]
        return (
            tuple(values) if self.keys is None else self._dict(zip(self.keys, values, strict=True))
        )

    def fill(self, index: int, payloads: Iterator[bytes]) -> Any:
        if self.keys is None:
            return tuple([field.fill(index, payloads) for field in self.fields])
        row = {key: fill(index, payloads) for key, fill in self._fills}
        return Row(row) if self.folded else row

    def files_only(self) -> Column | None:
        fields = [files for field in self.fields if (files := field.files_only())]
        if len(fields) > 1:
            return Records(fields)
        return fields[0] if fields else None

    def spans(self, indices: Sequence[int]) -> list[Sequence[Span]]:
        by_item = zip(*(field.spans(indices) for field in self.fields), strict=True)
        return [[span for spans in parts for span in spans] for parts in by_item]

    def digest(self, hasher: Hasher) -> None:
        digest(hasher, self.keys, len(self.fields))
        for field in self.fields:
            field.digest(hasher)

    def unlisted(self) -> Column:
        return Records([field.unlisted() for field in self.fields], self.keys, self.folded)


class Lists(Column):
    """Lists, or tuples, of any length: number `i` is `values[offsets[i]:offsets[i + 1]]`."""

    kind = "column.lists"

    def __init__(self, values: Column, offsets: NDArray[Any], tuples: bool = False) -> None:
        self.values = values
        self.offsets = offsets
        self.tuples = tuples
        self._offsets = scalars(offsets)

    def _members(self, index: int) -> range:
        return range(self._offsets[index], self._offsets[index + 1])

    def get(self, index: int) -> Any:
        values = list(map(self.values.get, self._members(index)))
        return tuple(values) if self.tuples else values

    def fill(self, index: int, payloads: Iterator[bytes]) -> Any:
        values = [self.values.fill(member, payloads) for member in self._members(index)]
        return tuple(values) if self.tuples else values

    def files_only(self) -> Column | None:
        files = self.values.files_only()
        return files and Lists(files, self.offsets)

    def spans(self, indices: Sequence[int]) -> list[Sequence[Span]]:
        return [
            [s for spans in self.values.spans(self._members(i)) for s in spans] for i in indices
        ]

    def digest(self, hasher: Hasher) -> None:
        digest(hasher, self.offsets)
        self.values.digest(hasher)

    def unlisted(self) -> Column:
        return Lists(self.values.unlisted(), self.offsets, self.tuples)


class Choices(Column):
    """Values of several types: number `i` is in column `options[tags[i]]`, at `places[i]`."""

    kind = "column.choices"

    def __init__(self, options: list[Column], tags: NDArray[Any], places: NDArray[Any]) -> None:
        self.options = options
        self.tags = tags
        self.places = places
        self._tags = scalars(tags)
        self._places = scalars(places)

    def get(self, index: int) -> Any:
        return self.options[self._tags[index]].get(self._places[index])

    def fill(self, index: int, payloads: Iterator[bytes]) -> Any:
        return self.options[self._tags[index]].fill(self._places[index], payloads)

    def files_only(self) -> Column | None:
        options = [option.files_only() for option in self.options]
        if not any(options):
            return None
        return Choices([option or Nothing() for option in options], self.tags, self.places)

    def spans(self, indices: Sequence[int]) -> list[Sequence[Span]]:
        return [self.options[self._tags[i]].spans([self._places[i]])[0] for i in indices]

    def digest(self, hasher: Hasher) -> None:
        digest(hasher, self.tags)
        for option in self.options:
            option.digest(hasher)

    def unlisted(self) -> Column:
        return Choices([option.unlisted() for option in self.options], self.tags, self.places)

    def array(self, count: int) -> NDArray[Any]:
        """All the values. Numbers with gaps become floats with NaN."""
        values = super().array(count)
        numeric = {int, float, type(None)}.issuperset(map(type, values))
        return values.astype(np.float64) if numeric else values
