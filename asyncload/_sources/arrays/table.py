"""Rows as items. Nothing is kept for each row: its offset follows from its index."""

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from asyncload._errors import redact
from asyncload._sources.arrays.layout import ArrayLayout, Element, torch_element
from asyncload._sources.arrays.npy import check_dtype
from asyncload._sources.file import File
from asyncload._sources.storable import Rebuilt
from asyncload._sources.strings import fingerprint_of
from asyncload._sources.table import EpochKey, Span, SpanTable, Table


class _Row(File):
    """The byte range of one row, which `decode` gets as an array."""

    __slots__ = ("_layout",)

    def __init__(self, span: Span, layout: ArrayLayout) -> None:
        self._set_span(span)
        self._layout = layout

    def _convert(self, data: bytes) -> Any:
        return self._layout.build(data)

    def _convert_lazily(self, stream: Any) -> Any:
        return self._convert(stream.read())


class Rows(Rebuilt):
    """One array's rows: the first at `start` in the file, and the others `step` bytes apart.

    `held` has the bytes from `start` on, for an array that is too narrow to be worth requests.
    `pinned` is each span's `if_match`, under the name that the saved format uses.
    """

    kind = "arrays.rows"

    def __init__(
        self,
        url: str,
        size: int,
        listed: str | None,
        pinned: str | None,
        start: int,
        step: int,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        held: NDArray[np.uint8] | None = None,
    ) -> None:
        self.url, self.size, self.listed, self.pinned = url, size, listed, pinned
        self.start, self.step, self.dtype, self.held = start, step, dtype, held
        self.layout = ArrayLayout(_element(dtype), shape, strides)

    def state(self) -> dict[str, Any]:
        names = ("url", "size", "listed", "pinned", "start", "step", "dtype", "held")
        fields = {name: getattr(self, name) for name in names}
        return fields | {"shape": self.layout.shape, "strides": self.layout.strides}

    def span(self, index: int) -> Span:
        start = self.start + index * self.step
        return self.url, start, self.layout.extent, self.size, self.listed, self.pinned

    def part(self, index: int) -> Any:
        if self.held is None:
            return _Row(self.span(index), self.layout)
        start = index * self.step
        return self.layout.build(self.held.data[start : start + self.layout.extent])


def element_text(element: Element) -> str:
    return element.torch_name or repr(dtype_to_descr(element.dtype))


def _element(text: str) -> Element:
    element = torch_element(text) or Element(descr_to_dtype(ast.literal_eval(text)))
    check_dtype(element.dtype)
    return element


class ArrayTable(Rebuilt, Table):
    """The rows of one or more arrays, side by side.

    `nest` is an item's shape: "one", "tuple" or "dict". `names` are a dict's keys.
    """

    kind = "arrays"

    def __init__(self, columns: list[Rows], count: int, nest: str, names: list[Any]) -> None:
        self._columns, self._count, self._nest, self._names = columns, count, nest, names
        self._ranged = [column for column in columns if column.held is None]

    def state(self) -> dict[str, Any]:
        return {
            "columns": self._columns,
            "count": self._count,
            "nest": self._nest,
            "names": self._names,
        }

    def __len__(self) -> int:
        return self._count

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        return self._shaped([column.part(index) for column in self._columns])

    def filled(self, index: int, epoch_key: EpochKey, payloads: Sequence[bytes]) -> Any:
        data = iter(payloads)
        return self._shaped(
            [c.layout.build(next(data)) if c.held is None else c.part(index) for c in self._columns]
        )

    def _shaped(self, parts: list[Any]) -> Any:
        if self._nest == "dict":
            return dict(zip(self._names, parts, strict=True))
        return parts[0] if self._nest == "one" else tuple(parts)

    def span_table(self) -> SpanTable:
        return self

    def spans(self, indices: Sequence[int], epoch_key: EpochKey) -> list[Sequence[Span]]:
        return [[column.span(index) for column in self._ranged] for index in map(int, indices)]

    def held_files(self) -> dict[str, str]:
        ranged = {column.url for column in self._ranged}
        return {c.url: c.pinned for c in self._columns if c.pinned and c.url not in ranged}

    def fingerprint(self) -> str:
        columns = [(redact(c.url), c.start, c.step, c.dtype, c.layout.shape) for c in self._columns]
        return fingerprint_of(self.kind, self._count, self._names, columns)

    def unlisted(self) -> Table:
        table: Table = self.replace(columns=[rows.replace(listed=None) for rows in self._columns])
        return table
