"""Where a worker's time goes, which sizes the pool and the tasks."""

import contextlib
import time
from collections.abc import Iterator

from asyncload._ipc.protocol import TaskTimes
from asyncload._machine import thread_seconds
from asyncload._workers.io_client import IOClient

_PROBE_EVERY = 0.02  # asking the kernel costs too much to do for each quick task
_SLOW = 0.002


class Timing:
    """Counts from `begin` to `pause`, less the time spent waiting for the I/O process."""

    def __init__(self, client: IOClient) -> None:
        self._client = client
        self._busy = self._blocked = self._queued = self._writing = 0.0
        self._began = self._probed = 0.0
        self._probe: tuple[float, float] | None = None

    def begin(self) -> None:
        self._began, self._probe = self._now(), None
        if (now := time.monotonic()) - self._probed > _PROBE_EVERY:
            self._probed, self._probe = now, thread_seconds()

    def pause(self) -> None:
        now, old = self._now(), self._probe
        self._began, busy = now, max(0.0, now - self._began)
        self._busy += busy
        if old and busy > _SLOW and (new := thread_seconds()):
            queued = min(busy, new[1] - old[1])
            self._queued += queued
            self._blocked += max(0.0, busy - queued - (new[0] - old[0]))
            self._probe, self._probed = new, 0.0  # slow work is worth probing every time

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        began = self._now()
        yield
        self._writing += self._now() - began

    def take(self) -> TaskTimes:
        """The times since the last call."""
        self.pause()
        busy, blocked = self._busy, self._blocked
        decoding = max(0.0, busy - self._writing) * (1 - self._queued / busy) if busy else 0.0
        self._busy = self._blocked = self._queued = self._writing = 0.0
        return TaskTimes(busy, blocked, decoding)

    def _now(self) -> float:
        return time.monotonic() - self._client.waited
