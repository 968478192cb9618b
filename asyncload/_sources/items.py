"""Finding the files in an item, and putting their bytes in their place."""

import copy
import os
from collections.abc import Iterator, Sequence
from typing import Any

from asyncload._sources.file import File, contents_of

NO_FILE_ADVICE = (
    "the source's first item has no File in it, so there is nothing to read. Inside a tuple, list "
    "or dict a string is only text: mark each file, as in (asyncload.File(path), label). For a "
    "torch Dataset that opens its own files, use asyncload.wrap(dataset)"
)


def files_in(item: Any) -> list[File]:
    """An item's files, in the order that `fill` takes their bytes."""
    if isinstance(item, str | os.PathLike):
        return [File(item)]
    return marked_in(item)


def fill(item: Any, payloads: Sequence[bytes]) -> Any:
    """The item with each file replaced by its bytes. The item itself is left as it is."""
    if isinstance(item, str | os.PathLike):
        return payloads[0]
    return fill_marked(item, iter(payloads))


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
    if isinstance(part, File):
        return contents_of(part, next(payloads))
    if not isinstance(part, _NESTS):
        return part
    if type(part) is tuple:
        return tuple([fill_marked(value, payloads) for value in part])
    if isinstance(part, tuple):
        if not marked_in(part):
            return part
        values = [fill_marked(value, payloads) for value in part]
        return getattr(part, "_make", type(part))(values)
    filled = copy.copy(part)
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        filled[key] = fill_marked(value, payloads)
    return filled


_NESTS = (tuple, list, dict)
