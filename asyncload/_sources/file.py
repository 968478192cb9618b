"""`File` marks the parts of an item that are to be read, and `fill` puts their bytes in place."""

import copy
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from asyncload._arguments import flag
from asyncload._errors import redact

# The first six arguments of `Read`: url, start, length, size, listed, if_match. It is a plain
# tuple, since one is made for each file of each sample; unpack it to name its fields.
Span = tuple[str, int, int | None, int | None, str | None, str | None]

NO_FILE_ADVICE = (
    "the source's first item has no File in it, so there is nothing to read. Inside a tuple, list "
    "or dict a string is only text: mark each file, as in (asyncload.File(path), label). For a "
    "torch Dataset that opens its own files, use asyncload.wrap(dataset)"
)

_NESTS = (tuple, list, dict)


class File:
    """A file, or `length` bytes of one from `start`. `decode` gets its bytes in its place.

    `.size` is the whole file's size in bytes if a listing gave it, and otherwise `None`.

    Args:
        url: A URL or a path, which is never globbed or normalised.
        start: The offset of the first byte.
        length: The number of bytes. `None` reads to the end.
        lazy: Give `decode` a seekable binary file in place of the bytes, and fetch only what it
            reads. `decode` may then run several times for one sample.
    """

    __module__ = "asyncload"
    # `_pinned` is the span's `if_match`, under the name that pickles use.
    # `_lazy` is set only if true, so that other files pickle as they always have.
    __slots__ = ("_lazy", "_listed", "_pinned", "length", "size", "start", "url")

    def __init__(
        self,
        url: str | os.PathLike[str],
        start: int = 0,
        length: int | None = None,
        *,
        lazy: bool = False,
    ) -> None:
        self.url = url if type(url) is str and url else url_text("url", url)
        self.start = _byte_count("start", start)
        self.length = None if length is None else _byte_count("length", length)
        self.size: int | None = None
        self._listed: str | None = None
        self._pinned: str | None = None
        if lazy is not False and flag("lazy", lazy):
            self._lazy = True

    @property
    def lazy(self) -> bool:
        """Whether `decode` gets it as an open file."""
        return hasattr(self, "_lazy")

    def _set_span(self, span: Span) -> None:
        self.url, self.start, self.length, self.size, self._listed, self._pinned = span

    def _span(self) -> Span:
        return self.url, self.start, self.length, self.size, self._listed, self._pinned

    def _convert(self, data: bytes) -> Any:
        """What `decode` gets for these bytes."""
        return data

    def _convert_lazily(self, stream: Any) -> Any:
        """What `decode` gets for an open file of these bytes."""
        return stream

    def __getstate__(self) -> object:
        # A pickle can outlive the run, and a listed version is trusted without a request.
        state: Any = super().__getstate__()
        return state[0], state[1] | {"_listed": None}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, File):
            return NotImplemented
        alike = type(self) is type(other) and self.lazy == other.lazy
        return alike and (self.url, self.start, self.length) == (
            other.url,
            other.start,
            other.length,
        )

    def __hash__(self) -> int:
        return hash((self.url, self.start, self.length))

    def __repr__(self) -> str:
        whole = self.start == 0 and self.length is None
        part = "" if whole else f", start={self.start}, length={self.length}"
        return f"File({redact(self.url)!r}{part}{', lazy=True' * self.lazy})"


def file_of(span: Span) -> File:
    """The file for a span, which is trusted and not checked."""
    file = object.__new__(File)
    file._set_span(span)
    return file


def span_of(file: File) -> Span:
    """What to read for a file, with the versions that `File` keeps out of its public interface."""
    return file._span()


def contents_of(file: File, data: bytes) -> Any:
    """What `decode` gets for the bytes of a file's span: those, a zip's member, or an array."""
    return file._convert(data)


def as_lazy(file: File) -> File:
    """A lazy copy of a file."""
    twin = copy.copy(file)
    twin._lazy, twin._listed = True, file._listed
    return twin


def opened_as(file: File, stream: Any) -> Any:
    """As `contents_of`, for a lazy file whose span is open as `stream`."""
    return file._convert_lazily(stream)


def url_text(name: str, value: object) -> str:
    """Check an argument that names a file or folder."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, not {value!r:.200}")
    # A cloud path's __fspath__ may download the file, where its text is the URL.
    text = str(value) if "://" in str(value) else str(os.fsdecode(value))
    if not text:
        raise ValueError(f"{name} must name a file or folder, not {value!r}")
    return text


def _byte_count(name: str, value: Any) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number of bytes, not {value!r}") from None
    if not 0 <= count < 1 << 63:
        raise ValueError(f"{name} must be a number of bytes from 0 to 2**63 - 1, not {value!r}")
    return count


# Finding the files in an item, and putting their bytes in their place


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
