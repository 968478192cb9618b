"""Daemon threads for calls that may block for ever, and the watchdog that times calls out.

`ThreadPoolExecutor` joins its threads at exit, so one call stuck on a dead NFS mount would hang the
interpreter. It also wakes the loop once for each result.
"""

import asyncio
import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")

_MAX_THREADS = 4096


class Watched(Protocol):
    def check(self, now: float) -> None: ...


class Watchdog:
    """Checks deadlines, on a clock that runs only while the loop is able to hear an answer.

    One timer serves every call in flight, and stops when there are none. A tick that comes late
    shows that the process was suspended, starved of CPU or busy. That time is not the storage's
    fault, so the clock stands still from when a tick is due until it comes.
    """

    def __init__(self, timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._interval = min(0.25, timeout / 20)
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf
        self._lost = 0.0
        self._watched: set[Watched] = set()
        self.discard = self._watched.discard

    def now(self) -> float:
        """Seconds on that clock."""
        now = self._loop.time()
        return (now if now < self._due else self._due) - self._lost

    def add(self, watched: Watched) -> None:
        """Call its `check` at every tick, until it is given to `discard`."""
        self._watched.add(watched)
        if self._timer is None:
            self._schedule()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer, self._due = None, math.inf

    def _schedule(self) -> None:
        self._due = self._loop.time() + self._interval
        self._timer = self._loop.call_later(self._interval, self._tick)

    def _tick(self) -> None:
        self._lost += max(0.0, self._loop.time() - self._due)
        self._timer, self._due = None, math.inf
        if self._watched:
            self._schedule()
        now = self.now()
        for watched in tuple(self._watched):
            watched.check(now)


class Stalled(Exception):
    """A call made no progress in time. Its thread is left behind."""


@dataclass(slots=True, eq=False, repr=False)
class Call(Generic[T]):
    """Work for a thread. Subclasses give `run`."""

    future: "asyncio.Future[None]" = field(init=False)
    deadline: float = field(init=False)
    timeout: float = field(init=False)
    result: T = field(init=False)
    abandoned: bool = False
    error: BaseException | None = None
    progress: int = 0  # `run` changes it to put off the deadline
    seen: int = 0  # its value at the last `check`

    def run(self) -> T:
        raise NotImplementedError

    def discard(self, result: T) -> None:
        """Free a result that nobody waits for any longer."""

    def check(self, now: float) -> None:
        if self.progress != self.seen:
            self.seen, self.deadline = self.progress, now + self.timeout
        elif now >= self.deadline and not self.future.done():
            self.future.set_exception(Stalled())


class FunctionCall(Call[T]):
    __slots__ = ("function",)

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self.function = function

    def run(self) -> T:
        return self.function()


class Threads:
    """Runs blocking calls for the loop, with deadlines.

    It starts a thread whenever all are busy, so a blocked call never holds up another.
    """

    def __init__(self, watchdog: Watchdog, timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._watchdog, self._timeout = watchdog, timeout
        self._calls: queue.SimpleQueue[Call[Any] | None] = queue.SimpleQueue()
        self._finished: deque[Call[Any]] = deque()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._woken = False

    async def call(self, function: Callable[[], T], timeout: float | None = None) -> T:
        return await self.run(FunctionCall(function), timeout)

    async def run(self, call: Call[T], timeout: float | None = None) -> T:
        """Run a call on a thread. Raises `Stalled` after `timeout` seconds without progress.

        After that or a cancellation the call may run on, and its result is discarded.
        """
        if self._unfinished >= len(self._threads):
            self._grow()
        call.future = self._loop.create_future()
        call.timeout = self._timeout if timeout is None else timeout
        call.deadline = self._watchdog.now() + call.timeout
        self._unfinished += 1
        self._watchdog.add(call)
        self._calls.put(call)
        try:
            await call.future
        except BaseException:
            self._abandon(call)
            raise
        finally:
            self._watchdog.discard(call)
        if call.error is not None:
            raise call.error
        return call.result

    def close(self) -> None:
        """End the idle threads. A stuck one ends by itself if its call ever returns."""
        threads, self._threads = self._threads, []
        for _ in threads:
            self._calls.put(None)
        deadline = time.monotonic() + (0.2 if self._unfinished else 5)
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._deliver()

    def _abandon(self, call: Call[Any]) -> None:
        call.abandoned = True
        future = call.future
        if future.done() and not future.cancelled() and not future.exception() and not call.error:
            call.discard(call.result)  # cancelled between its delivery and its task's turn

    def _grow(self) -> None:
        if len(self._threads) >= _MAX_THREADS:
            return
        thread = threading.Thread(target=self._work, name="asyncload-storage", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # a limit on tasks: make do with those there are
            if not self._threads:
                raise
        else:
            self._threads.append(thread)

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            try:
                if call.abandoned:
                    raise Stalled
                call.result = call.run()
            except BaseException as error:
                call.error = error
            self._finished.append(call)
            del call
            if not self._woken:
                self._woken = True
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        while self._finished:
            call = self._finished.popleft()
            self._unfinished -= 1
            if not call.future.done():
                call.future.set_result(None)
            elif call.error is None:
                call.discard(call.result)
