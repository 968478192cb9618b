"""What the backends of one `Storage` share."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar

from asyncload._storage.base import Counters, Read, StorageError
from asyncload._storage.retry import Retry, Transient
from asyncload._storage.threads import Threads
from asyncload._storage.versions import same_version
from asyncload._storage.watchdog import Watchdog

T = TypeVar("T")


class BadSettings(Exception):
    """The options, variables or configuration files cannot work. The text holds no secret."""


class Deadline:
    """`asyncio.timeout` on the watchdog's clock, which leaves out time that the process lost."""

    def __init__(self, watchdog: Watchdog, seconds: float) -> None:
        self._watchdog = watchdog
        self._timer = asyncio.timeout(None)
        self.at = watchdog.now() + seconds  # it may be moved

    async def __aenter__(self) -> Self:
        await self._timer.__aenter__()
        self._watchdog.add(self)
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        self._watchdog.discard(self)
        await self._timer.__aexit__(*exc_info)

    def check(self, now: float) -> None:
        if now >= self.at and self._timer.when() is None:
            self._timer.reschedule(0)


class Context:
    """The loop, clock, threads, counters and limits of one `Storage`."""

    def __init__(self, timeout: float, counters: Counters) -> None:
        self.loop = asyncio.get_running_loop()
        self.timeout = timeout
        self.counters = counters
        self.watchdog = Watchdog(timeout)
        self.now = self.watchdog.now
        self.threads = Threads(self.watchdog, timeout)
        self.max_connections = 4096

    def within(self, seconds: float) -> Deadline:
        """A block that raises `TimeoutError` once `now` has advanced this far."""
        return Deadline(self.watchdog, seconds)

    async def sleep(self, seconds: float) -> None:
        """Sleep with the watchdog running, so that `now` leaves out a stop during the sleep."""
        async with self.within(math.inf):
            await asyncio.sleep(seconds)

    async def back_off(self, url: str, retry: Retry, failure: Transient) -> None:
        """Wait for the next attempt's turn, or raise if time has run out."""
        self.counters.throttled += failure.throttled
        pause = retry.pause(url, failure, self.now())
        self.counters.retries += 1
        await self.sleep(pause)

    async def retrying(self, url: str, attempt: Callable[[Retry], Awaitable[T]]) -> T:
        retry = Retry(self.timeout, self.now())
        while True:
            try:
                return await attempt(retry)
            except Transient as failure:
                await self.back_off(url, retry, failure)

    def close(self) -> None:
        self.threads.close()
        self.watchdog.close()


class Shared(Generic[T]):
    """Work that many callers wait for together, and that goes on if some are cancelled."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self._running: asyncio.Future[T] | None = None

    def start(self) -> "asyncio.Future[T]":
        if self._running is None or self._running.done():
            self._running = asyncio.ensure_future(self._work())
            self._running.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._running

    async def join(self) -> T:
        return await asyncio.shield(self.start())

    async def close(self) -> None:
        if self._running is not None:
            self._running.cancel()
            await asyncio.wait([self._running])


def changed(url: str) -> StorageError:
    return StorageError(
        "changed", url, "it has changed since its offsets were read; build the source again"
    )


def check_size(read: Read, size: int | None, version: str | None) -> None:
    """Raise if a reply gives the file another size than it is known to have.

    Without a version, the size alone can show that a range's offsets no longer hold.
    """
    if size is None or read.size is None or read.size < 0 or size == read.size:
        return
    if read.if_match is not None or (version is None and read.length is not None):
        raise changed(read.url)
    if same_version(version, read.listed):
        raise Transient(f"the reply gives {size} bytes for a file that was listed with {read.size}")


def wanted_length(read: Read, size: int) -> int:
    """How many bytes `read` asks of a file of this size. Raises if they are not all there."""
    if read.start + (read.length or 0) > size:
        raise out_of_range(read, size)
    return size - read.start if read.length is None else read.length


def out_of_range(read: Read, size: int | None) -> StorageError:
    asked = f"{'the rest' if read.length is None else f'{read.length} bytes'} from {read.start}"
    has = "is shorter" if size is None else f"has only {size} bytes"
    return StorageError("range", read.url, f"asked for {asked}, but the file {has}")
