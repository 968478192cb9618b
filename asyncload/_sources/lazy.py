"""Items whose files are lazy: they have no spans to read ahead, and `decode` gets them open."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncload._sources.columns import Column, Files, Nothing
from asyncload._sources.file import File, as_lazy, span_of
from asyncload._sources.items import lazy_item, opener
from asyncload._sources.nests import Choices
from asyncload._sources.strings import Hasher
from asyncload._sources.table import EpochKey, Span, SpanTable, Table


class LazyFiles(Column):
    """A column of lazy files."""

    kind = "lazy.files"

    def __init__(self, files: Column) -> None:
        self.files = files

    def state(self) -> dict[str, Any]:
        return {"files": self.files}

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


class LazyTable(Table):
    """The table of `Source.lazy`. It has the same items, so it has the same fingerprint."""

    kind = "lazy.table"

    def __init__(self, base: Table) -> None:
        self.base = base

    def state(self) -> dict[str, Any]:
        return {"base": self.base}

    def __len__(self) -> int:
        return len(self.base)

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        return lazy_item(self.base.item(index, epoch_key))

    def span_table(self) -> SpanTable | None:
        """Without one, the items come from user code, which must run in a look-up as ever."""
        return None if self.base.span_table() is None else _NoSpans()

    def fingerprint(self) -> str:
        return self.base.fingerprint()

    def unlisted(self) -> Table:
        return LazyTable(self.base.unlisted())

    def held_files(self) -> dict[str, str]:
        return self.base.held_files()

    def class_names(self) -> list[str] | None:
        return self.base.class_names()

    def class_indices(self) -> NDArray[Any] | None:
        return self.base.class_indices()

    def column(self, name: str) -> NDArray[Any]:
        return self.base.column(name)


class _NoSpans:
    def spans(self, indices: Sequence[int], epoch_key: EpochKey) -> list[Sequence[Span]]:
        return Nothing().spans(indices)
