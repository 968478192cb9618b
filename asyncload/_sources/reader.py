"""How the parsers of archives and arrays see a file, and the limits that they share.

A parser is a coroutine over a `Reader`, so the same code serves storage and bytes in memory. It
raises `DecodeError` without the file's name, and `naming` adds that.
"""

import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any, Protocol, TypeVar

from asyncload._errors import DecodeError, redact, show
from asyncload._storage.base import Backend, Info, Read
from asyncload._units import format_size

T = TypeVar("T")

MAX_HEADER = 100_000_000  # safetensors' own limit, used for every array format
MAX_INFLATED = 2**32 - 1  # of what one file or member may grow to in memory; `inflate` needs it

_LEAST_READ = 4096  # so that the fields of one header do not cost a round trip each


class Reader(Protocol):
    size: int

    async def read(self, start: int, length: int) -> bytes | memoryview:
        """Exactly these bytes, or a `DecodeError` if the file is shorter."""
        ...


class Memory:
    def __init__(self, data: bytes | memoryview) -> None:
        self._view = memoryview(data)
        self.size = len(data)

    async def read(self, start: int, length: int) -> memoryview:
        check_range(self.size, start, length)
        return self._view[start : start + length]


class Remote:
    """One version of a file in storage."""

    def __init__(self, storage: Backend, info: Info) -> None:
        self._storage = storage
        self.info = info
        self._last = (0, memoryview(b""))
        self.size = info.size

    async def read(self, start: int, length: int) -> memoryview:
        check_range(self.size, start, length)
        first, view = self._last
        if not first <= start <= start + length <= first + len(view):
            first, view = self._last = start, await self.fetch(start, max(length, _LEAST_READ))
        return view[start - first : start - first + length]

    async def fetch(self, start: int, most: int) -> memoryview:
        """One request, cut short at the end of the file."""
        url, size, version, _ = self.info
        if start >= size:
            return memoryview(b"")
        read = Read(url, start, min(most, size - start), size, version, version)
        await self._storage.read(read)
        assert read.block is not None
        return read.block.view


def finish(parsing: Coroutine[Any, Any, T]) -> T:
    """Run a parser over `Memory`, which never waits and so needs no loop."""
    try:
        parsing.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a parser waited on bytes in memory")


@contextlib.contextmanager
def naming(url: str) -> Iterator[None]:
    try:
        yield
    except DecodeError as error:
        raise DecodeError(f"cannot use {show(url)}: {error}", None, redact(url)) from error


def check_range(size: int, start: int, length: int) -> None:
    if start < 0 or length < 0 or start + length > size:
        raise DecodeError(
            f"it is truncated or malformed: it has {size:,} bytes, and needs bytes {start:,} to "
            f"{start + length:,}"
        )


def check_limit(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise DecodeError(f"{what} takes {size:,} bytes, over the limit of {format_size(limit)}")


def check_inflated(what: str, size: int) -> None:
    check_limit(f"{what} in memory", size, MAX_INFLATED)
