"""What the backends of one `Storage` share: retries, deadlines, credentials and range checks."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from asyncload._storage.base import Counters, Read, StorageError
from asyncload._storage.threads import Threads, Watchdog
from asyncload._storage.versions import same_version

# A private generator: the global one belongs to the user.
_jitter = random.Random()

# Fewer bytes than this in an attempt's whole timeout is a trickle, not progress.
PROGRESS_BYTES = 16 * 1024

T = TypeVar("T")

# The libraries hand out credentials that are good for five minutes at least, where they can.
_RENEW_SECONDS = 60
_TRUST_SECONDS = 240


class Transient(Exception):
    """An attempt failed in a way that the next one may not. The text holds no secret."""

    def __init__(self, reason: str, *, throttled: bool = False, wait: float | None = None) -> None:
        super().__init__(reason)
        self.throttled = throttled
        self.wait = wait  # what the server asked for, or 0 to go again at once


class Retry:
    """When to try a request again, and when to give up: after `timeout` seconds without progress.

    The caller supplies the time.
    """

    __slots__ = ("best", "cause", "deadline", "failures", "silences", "timeout")

    def __init__(self, timeout: float, now: float) -> None:
        self.timeout = timeout
        self.deadline = now + timeout
        self.failures = 0
        self.silences = 0
        self.best = 0
        self.cause: Transient | None = None

    def attempt_timeout(self) -> float:
        """How long an attempt may be silent. It doubles, so a server that is only slow succeeds."""
        return min(self.timeout / 4, 10.0) * (1 << min(self.silences, 20))

    def advance(self, received: int, now: float) -> None:
        """Put off the deadline if this attempt has got further than every earlier one.

        The same bytes again do not count, so retries cannot go on for ever.
        """
        if received >= self.best + PROGRESS_BYTES:
            self.best = received
            self.deadline = now + self.timeout

    def pause(self, url: str, failure: Transient, now: float) -> float:
        """Seconds to wait before the next attempt. Raises if there is no time for one."""
        self.failures += 1
        left = self.deadline - now
        if left <= 0.005:
            attempts = f"{self.failures} attempt{'s' * (self.failures > 1)}"
            raise StorageError(
                "unavailable",
                url,
                f"no progress in {self.timeout:g} s ({attempts}): {self.cause or failure}. "
                "Check the storage and the network, or raise timeout=",
            ) from None
        # An attempt as brief as the next can only time out, which would hide the cause.
        self.cause = (self.cause or failure) if left <= 0.4 else None
        if failure.wait == 0 and self.failures < 4:
            return 0.0
        first = 0.1 if failure.throttled else 0.02
        ceiling = min(first * (1 << min(self.failures - 1, 20)), 5.0, self.timeout / 8)
        return min(max(_jitter.uniform(0, ceiling), failure.wait or 0), left * 0.75)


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
        """A context that raises `TimeoutError` once `now` has advanced this far."""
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


class RenewedCredentials(Generic[T]):
    """Credentials from a vendor's library, renewed off the loop. One renewal serves every request.

    Args:
        build: Makes the library's provider of credentials. It may block, for `build_timeout`.
        ask: Gets the current credentials from that provider. It may block.
    """

    def __init__(
        self,
        context: Context,
        build: Callable[[], Any],
        ask: Callable[[Any], T],
        build_timeout: float | None = None,
    ) -> None:
        self._context = context
        self._build, self._ask, self._build_timeout = build, ask, build_timeout
        self._provider: Any = None
        self.latest: T | None = None  # however old
        self._built_at = self._loaded_at = self._tried_at = -math.inf
        self._loading = Shared(self._load)

    def current(self) -> T | None:
        """The credentials, if they are recent enough to use. It starts a renewal that is due."""
        now = self._context.now()
        if now - self._loaded_at > _TRUST_SECONDS:
            return None
        if now - self._tried_at > _RENEW_SECONDS:
            self._loading.start()
        return self.latest

    async def get(self, refused: T | None = None, min_age: float = 0) -> T:
        """The credentials, after any wait. Raises `Stalled`, or whatever the library does.

        If the server has `refused` the latest, a provider that is `min_age` seconds old is built
        afresh, as it may think them good for a while yet.
        """
        now = self._context.now()
        if refused is not None and refused == self.latest and now - self._built_at >= min_age:
            self._provider, self._built_at, self._loaded_at = None, now, -math.inf
        found = self.current() or await self._loading.join()
        if found == refused and self._provider is None:  # that renewal was already under way
            found = await self._loading.join()
        return found

    async def close(self) -> None:
        await self._loading.close()

    async def _load(self) -> T:
        threads, now = self._context.threads, self._context.now
        self._tried_at = now()
        if self._provider is None:
            self._provider = await threads.call(self._build, self._build_timeout)
            self._built_at = now()
        self.latest = await threads.call(partial(self._ask, self._provider))
        self._loaded_at = now()
        return self.latest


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
