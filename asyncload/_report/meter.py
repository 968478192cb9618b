"""What the I/O process counts and times. All of it is bounded in size."""

import heapq
from collections import deque
from time import monotonic
from typing import Any

from asyncload._errors import show
from asyncload._report.trace import EVENTS_KEPT, Event

_SLOWEST_KEPT = 5


class Meter:
    """Counters, and the latest reads and tasks for latencies and the trace."""

    def __init__(self) -> None:
        self.hedges = 0
        self.cache_hits = 0
        self.decoded_hits = 0
        self.peak_held_bytes = 0
        self._fetches = 0
        self._bytes = 0
        self._busy = 0.0
        self._blocked = 0.0
        self._reads: deque[tuple[str, float, float]] = deque(maxlen=EVENTS_KEPT)
        self._tasks: deque[tuple[str, int, int, float, float]] = deque(maxlen=EVENTS_KEPT)
        self._slowest: list[tuple[float, str]] = [(0.0, "")] * _SLOWEST_KEPT

    def fetched(self, url: str, size: int, began: float, ended: float) -> None:
        self._fetches += 1
        self._bytes += size
        self._reads.append((url, began, ended))
        if ended - began > self._slowest[0][0]:
            heapq.heapreplace(self._slowest, (ended - began, url))

    def worked(
        self, kind: str, worker: int, samples: int, busy: float, blocked: float, ended: float
    ) -> None:
        self._busy += busy
        self._blocked += blocked
        self._tasks.append((kind, worker, samples, ended - busy, ended))

    def worker_use(self, since: float, workers: int) -> float:
        return min(1.0, self._busy / (monotonic() - since) / workers) if since else 0.0

    def figures(self) -> dict[str, Any]:
        ranked = sorted(ended - began for _, began, ended in self._reads) or [0.0]
        slowest = sorted(self._slowest, reverse=True)
        return {
            "bytes_read": self._bytes,
            "hedges": self.hedges,
            "cache_hits": self.cache_hits,
            "cache_misses": self._fetches,
            "decoded_hits": self.decoded_hits,
            "peak_held_bytes": self.peak_held_bytes,
            "worker_blocked": self._blocked / self._busy if self._busy else 0.0,
            "slowest_files": tuple((show(url), seconds) for seconds, url in slowest if url),
            **{f"latency_p{p}": ranked[len(ranked) * p // 100] for p in (50, 90, 99)},
        }

    def trace(self) -> list[Event]:
        events = [Event("reads", None, show(url), *times) for url, *times in self._reads]
        for kind, worker, samples, began, ended in self._tasks:
            name = f"{kind} {samples} samples"
            events.append(Event("workers", worker, name, began, ended))
        return events
