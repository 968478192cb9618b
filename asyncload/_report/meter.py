"""What the I/O process counts and times, and the trace made of that. All of it is bounded."""

import heapq
import itertools
import json
import os
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add
from time import monotonic
from typing import Any, NamedTuple

from asyncload._errors import show
from asyncload._ipc.protocol import ReadLocally, Share
from asyncload._machine import seconds_worked

EVENTS_KEPT = 20_000  # of each kind
_GROUPS = ("training", "workers", "reads")  # of rows in a trace
_SLOWEST_KEPT = 5
_LATENCIES_SENT = 2000  # the latest, from each pipeline

# The figures that go on adding up when the helpers are closed and started again.
_TOTALS = (
    *("bytes_read", "bytes_decoded", "requests", "retries", "throttled", "hedges"),
    *("cache_hits", "cache_misses", "decoded_hits", "worker_restarts"),
    *("busy_seconds", "blocked_seconds", "worker_seconds", "io_seconds", "check_seconds"),
)


class Event(NamedTuple):
    """One slice of the trace."""

    group: str
    row: int | None  # `None` takes the first row that is free
    name: str
    began: float
    ended: float


def join_traces(traces: list[list[Event]]) -> list[Event]:
    """Join the traces of several pipelines, each of which numbers its workers from 0."""
    return [
        event if event.row is None else event._replace(row=event.row * len(traces) + number)
        for number, trace in enumerate(traces)
        for event in trace
    ]


def write_trace(path: str | os.PathLike[str], events: Iterable[Event]) -> None:
    """Write a timeline in the JSON format that Perfetto and chrome://tracing open."""
    entries: list[dict[str, Any]] = [
        {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
        for pid, name in enumerate(_GROUPS, 1)
    ]
    ordered = sorted(events, key=lambda event: event.began)
    origin = ordered[0].began if ordered else 0.0
    busy_rows: list[tuple[int, int]] = []  # when each is free again, and its number
    ends: dict[tuple[str, int], int] = {}
    for group, row, name, began, ended in ordered:
        start, stop = round((began - origin) * 1e6), round((ended - origin) * 1e6)
        if row is None:
            free = busy_rows and busy_rows[0][0] <= start
            row = heapq.heappop(busy_rows)[1] if free else len(busy_rows)
            heapq.heappush(busy_rows, (stop, row))
        start = max(start, ends.get((group, row), 0))  # a viewer drops slices that overlap
        ends[group, row] = stop = max(start, stop)
        place = {"pid": _GROUPS.index(group) + 1, "tid": row + 1}
        entries.append(
            {"ph": "X", "cat": group, "name": name, "ts": start, "dur": stop - start, **place}
        )
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"traceEvents": entries, "displayTimeUnit": "ms"}, file)


class _Clocks(NamedTuple):
    """Seconds, all read at one moment."""

    now: float
    loop: float  # that the loop has been running, or queueing for a core
    python: float  # of user time in all threads, which mostly take turns at the GIL
    workers: float

    def io_since(self, old: "_Clocks") -> float:
        """How long the I/O process has been unable to do more."""
        return min(self.now - old.now, max(self.loop - old.loop, self.python - old.python))


class Use(NamedTuple):
    """The cores that a pipeline kept busy over some seconds."""

    seconds: float
    io: float
    workers: float


@dataclass(slots=True)
class CacheUse:
    """Reads that the cache served, reads that it did not, and samples that needed no decoding."""

    hits: int = 0
    misses: int = 0
    decoded_hits: int = 0


class Meter:
    """Counters, and the latest reads and tasks for latencies and the trace."""

    def __init__(self, workers: Callable[[], int] = lambda: 1) -> None:
        """`workers` gives their number in this pipeline."""
        self.hedges = self.local_reads = 0
        # Figures that a kind of task keeps under names of its own: sums, and present values.
        self.totals: dict[str, float] = {}
        self.levels: dict[str, float] = {}
        self.peak_held_bytes = 0
        self.check_seconds = 0.0  # in which some read was waiting to hear of a file's version
        self._cache_use = CacheUse()
        self._in_progress: dict[int, CacheUse] = {}  # of batches, by priority
        self._bytes = 0
        self._busy = 0.0
        self._blocked = 0.0
        self._workers = workers
        self._pipelines = 1
        # Our part of the time that the average worker, and the average I/O process, has been busy.
        self._worker_seconds = self._io_seconds = 0.0
        self._period: _Clocks | None = None  # at its start
        self._reads: deque[tuple[str, float, float]] = deque(maxlen=EVENTS_KEPT)
        self._tasks: deque[tuple[str, int, int, float, float]] = deque(maxlen=EVENTS_KEPT)
        self._slowest: list[tuple[float, str]] = [(0.0, "")] * _SLOWEST_KEPT

    def batch_admitted(self, priority: int) -> None:
        self._in_progress[priority] = CacheUse()

    def cache_use(self, priority: int) -> CacheUse:
        """Where to count for this batch. A read that belongs to none counts at once."""
        return self._in_progress.get(priority) or self._cache_use

    def batch_closed(self, priority: int, handed_over: bool) -> None:
        """Only now does it count, or reading ahead into the next epoch would show as hits."""
        use, total = self._in_progress.pop(priority), self._cache_use
        if handed_over:
            total.hits += use.hits
            total.misses += use.misses
            total.decoded_hits += use.decoded_hits

    def fetched(self, url: str, size: int, began: float, ended: float) -> None:
        self._bytes += size
        self._reads.append((url, began, ended))
        if ended - began > self._slowest[0][0]:
            heapq.heapreplace(self._slowest, (ended - began, url))

    def read_locally(self, priority: int, read: ReadLocally) -> None:
        """Count what a worker has read itself."""
        self._bytes += read.size
        self.local_reads += read.files
        self.cache_use(priority).misses += read.files
        self.cache_use(priority).hits += read.entries

    def worked(
        self, kind: str, worker: int, samples: int, busy: float, blocked: float, ended: float
    ) -> None:
        self._busy += busy
        self._blocked += blocked
        self._worker_seconds += busy / max(1, self._workers()) / self._pipelines
        self._tasks.append((kind, worker, samples, ended - busy, ended))

    def set_share(self, share: Share) -> None:
        self._pipelines = share.pipelines

    def recent_use(self, now: float, seconds: float) -> Use | None:
        """That of the period, if it has lasted this long. The first leaves out start-up."""
        old = self._period
        if old and now - old.now < seconds:
            return None
        new = self._period = self._clocks(now)
        if not old:
            return None
        seconds, io = now - old.now, new.io_since(old)
        self._io_seconds += io / self._pipelines
        return Use(seconds, io / seconds, (new.workers - old.workers) / seconds)

    def _clocks(self, now: float) -> _Clocks:
        return _Clocks(now, seconds_worked(), os.times().user, self._busy - self._blocked)

    def figures(self) -> dict[str, Any]:
        """For `add_figures`."""
        latest = itertools.islice(reversed(self._reads), _LATENCIES_SENT)
        io = self._clocks(monotonic()).io_since(self._period) if self._period else 0.0
        return {
            **self.totals,
            **self.levels,
            "more_totals": list(self.totals),
            "bytes_read": self._bytes,
            "hedges": self.hedges,
            "check_seconds": self.check_seconds,
            "cache_hits": self._cache_use.hits,
            "cache_misses": self._cache_use.misses,
            "decoded_hits": self._cache_use.decoded_hits,
            "peak_held_bytes": self.peak_held_bytes,
            "busy_seconds": self._busy,
            "blocked_seconds": self._blocked,
            "worker_seconds": self._worker_seconds,
            "io_seconds": self._io_seconds + io / self._pipelines,
            "slowest_files": [(show(url), seconds) for seconds, url in self._slowest if url],
            "latencies": [ended - began for _, began, ended in latest],
        }

    def trace(self) -> list[Event]:
        events = [Event("reads", None, show(url), *times) for url, *times in self._reads]
        for kind, worker, samples, began, ended in self._tasks:
            name = f"{kind} {samples} samples"
            events.append(Event("workers", worker, name, began, ended))
        return events


def add_figures(past: dict[str, Any], pipelines: list[dict[str, Any]]) -> dict[str, Any]:
    """Join the figures of the running pipelines to those of earlier ones, if any."""
    if not pipelines:
        return past
    now = {name: reduce(add, (each[name] for each in pipelines)) for name in pipelines[0]}
    ranked = sorted(now.pop("latencies")) or [0.0]
    now |= {f"latency_p{p}": ranked[len(ranked) * p // 100] for p in (50, 90, 99)}
    slowest = heapq.nlargest(_SLOWEST_KEPT, now["slowest_files"], key=lambda file: file[1])
    names = {*_TOTALS, *now.pop("more_totals")}
    totals = {name: past.get(name, 0) + now[name] for name in names}
    return now | totals | {"slowest_files": tuple(slowest)}
