"""What the parsers of archives, arrays and shards share: readers, limits and kept indexes.

A parser is a coroutine over a `Reader`, so the same code serves storage and bytes in memory. It
raises `DecodeError` without the file's name, and `naming` adds that.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, Self, TypeVar

from asyncload._arguments import format_size
from asyncload._errors import DecodeError, redact, show
from asyncload._progress import Progress
from asyncload._sources.listing import for_each
from asyncload._storage.base import Backend, Info, Read

if TYPE_CHECKING:
    from asyncload._cache.store import Cache

T = TypeVar("T")

MAX_HEADER = 100_000_000  # safetensors' own limit, used for every array format
MAX_INFLATED = 2**32 - 1  # of what one file or member may grow to in memory; `inflate` needs it

_MIN_READ = 4096  # so that the fields of one header do not cost a round trip each

_CHUNK = 4 << 20
_AHEAD = 4
_PEEK = 64 << 10

# How a member of an archive is packed.
PLAIN = -1  # as in tar: the range is the contents. Zip's own methods follow.
STORED = 0
DEFLATED = 8


class ArchiveMember(NamedTuple):
    """A file in an archive. In a zip, the range begins at the member's local header."""

    name: str
    start: int
    length: int
    method: int = PLAIN
    packed: int = 0  # bytes of data in the range
    size: int = 0  # bytes once inflated
    crc: int = 0


class Reader(Protocol):
    """Random access to one file's bytes."""

    size: int

    async def read(self, start: int, length: int) -> bytes | memoryview:
        """Exactly these bytes, or a `DecodeError` if the file is shorter."""
        ...


class MemoryReader:
    """A `Reader` of bytes that are already in memory."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._view = memoryview(data)
        self.size = len(data)

    async def read(self, start: int, length: int) -> memoryview:
        check_range(self.size, start, length)
        return self._view[start : start + length]


class RemoteReader:
    """A `Reader` of one version of a file in storage.

    After a read, `encoding` is the `Content-Encoding` that the server gave, if any.
    """

    def __init__(self, storage: Backend, info: Info) -> None:
        self._storage = storage
        self.info = info
        self._last = (0, memoryview(b""))
        self.size = info.size
        self.encoding: str | None = None

    async def read(self, start: int, length: int) -> memoryview:
        check_range(self.size, start, length)
        first, view = self._last
        if not first <= start <= start + length <= first + len(view):
            first, view = self._last = start, await self.fetch(start, max(length, _MIN_READ))
        return view[start - first : start - first + length]

    async def fetch(self, start: int, max_length: int) -> memoryview:
        """Read in one request, stopping at the end of the file."""
        url, size, version, _ = self.info
        if start >= size:
            return memoryview(b"")
        read = Read(url, start, min(max_length, size - start), size, version, version)
        await self._storage.read(read)
        assert read.buffer is not None
        self.encoding = read.encoding
        return read.buffer.view


class ScanReader:
    """A `Reader` for ever later ranges, which fetches ahead while the gaps between them are short.

    After a gap of over `max_gap` bytes it fetches only a little, since a request is then cheaper
    than the bytes in between. Use it in `async with`.
    """

    def __init__(self, remote: RemoteReader, max_gap: int) -> None:
        self._remote = remote
        self._max_gap = max_gap
        self._start = 0
        self._view = memoryview(b"")
        self._position = 0
        self._ahead: dict[int, asyncio.Task[memoryview]] = {}  # by chunk number
        self._tasks: set[asyncio.Task[memoryview]] = set()
        self.size = remote.size

    async def read(self, start: int, length: int) -> bytes | memoryview:
        check_range(self.size, start, length)
        gap, self._position = start - self._position, start + length
        if not self._start <= start < self._start + len(self._view):
            await self._move(start, sparse=start == 0 or gap > self._max_gap)
        view = self._view[start - self._start : start - self._start + length]
        if len(view) == length:
            return view
        return bytes(view) + await self.read(start + len(view), length - len(view))

    async def _move(self, start: int, sparse: bool) -> None:
        chunk = start // _CHUNK
        for passed in [number for number in self._ahead if number < chunk]:
            self._ahead.pop(passed).cancel()
        if sparse and chunk not in self._ahead:
            self._start, self._view = start, await self._remote.fetch(start, _PEEK)
            return
        if not sparse:
            for number in range(chunk, min(chunk + _AHEAD, -(-self.size // _CHUNK))):
                if number not in self._ahead:
                    task = asyncio.create_task(self._remote.fetch(number * _CHUNK, _CHUNK))
                    self._ahead[number] = task
                    self._tasks.add(task)
                    task.add_done_callback(self._forget)
        self._start, self._view = chunk * _CHUNK, await self._ahead.pop(chunk)

    def _forget(self, task: asyncio.Task[memoryview]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # a chunk that was never needed may fail unheard

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class KeptIndexes(Generic[T]):
    """The index of each of a source's shards, recalled from the cache or made and kept there."""

    def __init__(
        self,
        cache: "Cache",
        caller: str,
        loads: Callable[[bytes], T | None],
        dumps: Callable[[T], bytes],
    ) -> None:
        """`caller` is the public function that takes the `cache_dir`."""
        self.by_url: dict[str, T] = {}
        self._cache, self._loads, self._dumps = cache, loads, dumps
        self._names: dict[str, str] = {}  # in the cache, by URL
        self._advice = "" if cache.directories else f"Give {caller}() a cache_dir to index once."

    def missing(self, shards: list[Info]) -> list[Info]:
        return [info for info in shards if info.url not in self.by_url]

    def recall(self, info: Info, name: str) -> None:
        """Take a shard's index from the cache, or else note the name to keep it under."""
        if info.version:  # without one, nothing could show a kept index to be out of date
            self._names[info.url] = name
            kept = self._cache.get(name, f"{info.size} {info.version}")
            if kept and (index := self._loads(kept)):
                self.by_url[info.url] = index

    def keep(self, info: Info, index: T) -> None:
        self.by_url[info.url] = index
        if name := self._names.get(info.url):
            self._cache.put(name, f"{info.size} {info.version}", self._dumps(index))

    async def make(
        self, shards: list[Info], index_of: Callable[[Info], Awaitable[T]], advice: str = ""
    ) -> None:
        """Index these shards, many at once."""

        async def make_one(info: Info) -> None:
            with naming(info.url):
                index = await index_of(info)
            self.keep(info, index)

        before = len(self.by_url)
        async with self.progress(shards, advice).following(lambda: len(self.by_url) - before):
            await for_each(shards, make_one)

    def progress(self, shards: list[Info], advice: str) -> Progress:
        what = f"Indexing {format_size(sum(info.size for info in shards))}"
        return Progress(what, "shards", len(shards), advice=(self._advice + advice).strip())


def finish(parsing: Coroutine[Any, Any, T]) -> T:
    """Run a parser over `MemoryReader`, which never waits and so needs no loop."""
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
