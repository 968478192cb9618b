"""One timer for every call in flight, in place of a timer each. It stops when there are none."""

import asyncio
import math
from typing import Protocol


class Watched(Protocol):
    def check(self, now: float) -> None: ...


class Watchdog:
    """Checks deadlines, on a clock that runs only while the loop is able to hear an answer.

    A tick that comes late shows that the process was suspended, starved of CPU or busy. That time
    is not the storage's fault, so the clock stands still from when a tick is due until it comes.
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
