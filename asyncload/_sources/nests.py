"""Columns made of other columns."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncload._sources.columns import Column, Nothing
from asyncload._sources.strings import Hasher, digest, scalars
from asyncload._sources.table import Span


def fold(name: object) -> str:
    """A column's name in lower case and with single spaces, since people vary those freely."""
    return " ".join(str(name).split()).lower()


def column_name(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that is `name`, or else differs from it only in letter case or spaces."""
    matches = [name] if name in names else [other for other in names if fold(other) == fold(name)]
    return matches[0] if len(matches) == 1 else None


class Row(dict[Any, Any]):
    """A row whose keys were folded. It still answers to the names as its file spells them."""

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

    def state(self) -> dict[str, Any]:
        return {"fields": self.fields, "keys": self.keys, "folded": self.folded}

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

    def state(self) -> dict[str, Any]:
        return {"values": self.values, "offsets": self.offsets, "tuples": self.tuples}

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

    def state(self) -> dict[str, Any]:
        return {"options": self.options, "tags": self.tags, "places": self.places}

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
