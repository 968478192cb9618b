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
        self._watched: set[Watched] = set()
        self.discard = self._watched.discard

    def add(self, watched: Watched) -> None:
        self._watched.add(watched)
        if self._timer is None:
            self._timer = self._loop.call_later(self._interval, self._sweep)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _sweep(self) -> None:
        self._timer = self._loop.call_later(self._interval, self._sweep) if self._watched else None
        now = self._loop.time()
        for watched in tuple(self._watched):
            watched.check(now)
