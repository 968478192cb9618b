"""Finding the files in an item, and putting their bytes in their place."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from asyncload._sources.file import File, as_lazy, contents_of

NO_FILE_ADVICE = (
    "the source's first item has no File in it, so there is nothing to read. Inside a tuple, list "
    "or dict a string is only text: mark each file, as in (asyncload.File(path), label). For a "
    "torch Dataset that opens its own files, use asyncload.wrap(dataset)"
)

# Opens a lazy file, which has no payload. A worker sets it while it fills items.
opener: ContextVar[Callable[[File], Any]] = ContextVar("opener")


def files_in(item: Any) -> list[File]:
    """An item's files, in the order that `fill` takes the bytes of those that are not lazy."""
    if isinstance(item, str | os.PathLike):
        return [File(item)]
    return marked_in(item)


def fill(item: Any, payloads: Sequence[bytes]) -> Any:
    """The item with each file replaced by its bytes. The item itself is left as it is."""
    if isinstance(item, str | os.PathLike):
        return payloads[0]
    return fill_marked(item, iter(payloads))


def lazy_item(item: Any) -> Any:
    """The item with each file made lazy."""
    if isinstance(item, str | os.PathLike):
        return File(item, lazy=True)
    return _replaced(item, as_lazy)


def marked_in(part: Any) -> list[File]:
    """As `files_in`, for a part of an item, where a string is only text."""
    found: list[File] = []
    _collect(part, found)
    return found


def _collect(part: Any, found: list[File]) -> None:
    if isinstance(part, File):
        found.append(part)
    elif isinstance(part, _NESTS):
        for value in part.values() if isinstance(part, dict) else part:
            _collect(value, found)


def fill_marked(part: Any, payloads: Iterator[bytes]) -> Any:
    def contents(file: File) -> Any:
        return opener.get()(file) if file.lazy else contents_of(file, next(payloads))

    return _replaced(part, contents)


def _replaced(part: Any, replace: Callable[[File], Any]) -> Any:
    if isinstance(part, File):
        return replace(part)
    if not isinstance(part, _NESTS):
        return part
    if type(part) is tuple:
        return tuple([_replaced(value, replace) for value in part])
    if isinstance(part, tuple):
        if not marked_in(part):
            return part
        values = [_replaced(value, replace) for value in part]
        return getattr(part, "_make", type(part))(values)
    filled = copy.copy(part)
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        filled[key] = _replaced(value, replace)
    return filled


_NESTS = (tuple, list, dict)
