"""One timer for every call in flight, in place of a timer each. It stops when there are none."""

import asyncio
from typing import Protocol


class Watched(Protocol):
    def check(self, now: float) -> None: ...


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._interval = min(0.25, timeout / 20)
        self._timer: asyncio.TimerHandle | None = None
        self._due = self._lost = 0.0
        self._watched: set[Watched] = set()
        self.discard = self._watched.discard

    def now(self) -> float:
        """Seconds, less those for which the process was suspended: they are not storage's fault."""
        return self._loop.time() - self._lost

    def add(self, watched: Watched) -> None:
        self._watched.add(watched)
        if self._timer is None:
            self._wind()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _wind(self) -> None:
        self._due = self._loop.time() + self._interval
        self._timer = self._loop.call_later(self._interval, self._sweep)

    def _sweep(self) -> None:
        self._lost += max(0.0, self._loop.time() - self._due - 1)
        self._timer = None
        if self._watched:
            self._wind()
        now = self.now()
        for watched in tuple(self._watched):
            watched.check(now)
