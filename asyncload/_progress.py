"""How long work shows its progress: a bar on a terminal, and log lines anywhere else."""

import asyncio
import contextlib
import logging
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

_QUIET_SECONDS = 2.0  # before a bar appears
_LOG_SECONDS = 10.0  # before the first line, and between lines

_log = logging.getLogger("asyncload")


class Progress(contextlib.AbstractContextManager["Progress"]):
    """A count of work done, which is shown only if the work proves slow.

    `advice` says how to avoid the work, and is logged once. With `at_once` a bar does not wait.
    """

    def __init__(
        self,
        what: str,
        unit: str,
        total: int | None = None,
        *,
        advice: str = "",
        at_once: bool = False,
    ) -> None:
        self.total, self.done = total, 0
        self._what, self._unit, self._advice = what, unit, advice
        self._bar: Any = None
        self._began = self._logged = time.monotonic()
        self._quiet = 0.0 if at_once else _QUIET_SECONDS
        self._is_terminal = bool(sys.stderr and sys.stderr.isatty())
        self.add(0)

    def add(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        if now >= self._logged + _LOG_SECONDS:
            self._logged = now
            if not self._is_terminal:
                of = "" if self.total is None else f" of {self.total:,}"
                _log.warning("%s: %s%s %s", self._what, f"{self.done:,}", of, self._unit)
            if self._advice:
                self.make_room()
                _log.warning("%s", self._advice)
                self._advice = ""
        if self._is_terminal and now >= self._began + self._quiet:
            bar = self._bar = self._new_bar() if self._bar is None else self._bar
            bar.total = self.total
            bar.update(self.done - bar.n)

    def make_room(self) -> None:
        """Clear the bar's line for other output. It comes back at the next `add`."""
        if self._bar is not None:
            self._bar.clear()

    @contextlib.asynccontextmanager
    async def following(self, count: Callable[[], int]) -> AsyncIterator[None]:
        """Keep up with a count while the block runs, so that one slow step is not silent either."""

        async def follow() -> None:
            while True:
                await asyncio.sleep(0.2)
                self.add(count() - self.done)

        with self:
            task = asyncio.create_task(follow())
            try:
                yield
            finally:
                task.cancel()
                self.done = count()
                await asyncio.wait([task])

    def __exit__(self, *exc_info: object) -> None:
        if self._bar is not None:
            self._bar.n = self.done
            self._bar.close()

    def _new_bar(self) -> Any:
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # or tqdm leaves a thread behind

        Bar.set_lock(threading.RLock())  # its own lock would start a resource tracker
        is_bytes = self._unit == "bytes"
        return Bar(
            desc=self._what,
            total=self.total,
            initial=self.done,
            unit="B" if is_bytes else f" {self._unit}",
            unit_scale=is_bytes,
            miniters=0,
        )
