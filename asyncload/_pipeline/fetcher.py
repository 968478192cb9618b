"""Runs reads, oldest batch first, within the concurrency limit, and races the late ones."""

import asyncio
import heapq
import itertools
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from asyncload._errors import scrub
from asyncload._pipeline.concurrency import Concurrency
from asyncload._pipeline.hedging import Hedging
from asyncload._report.meter import Meter
from asyncload._storage.base import Counters, Read, StorageError


class Job:
    """One wanted read. `done(job, read or error)` is called once, unless it is cancelled."""

    __slots__ = ("about", "done", "read", "settled", "size", "tries")

    def __init__(
        self, read: Read, done: Callable[["Job", Read | StorageError], None], about: Any
    ) -> None:
        self.read = read
        self.done = done
        self.about = about
        self.size = read.length if read.length is not None else read.size
        self.settled = False
        self.tries: list[_Lane] = []


class _Lane:
    """A task that runs one read after another, which is cheaper than a task for each."""

    __slots__ = ("began", "job", "read", "seen", "task")
    task: "asyncio.Task[None]"
    job: Job
    read: Read
    began: float
    seen: int  # bytes received when last looked at


class Fetcher:
    def __init__(
        self,
        read: Callable[[Read], Awaitable[None]],
        counters: Counters,
        concurrency: Concurrency,
        meter: Meter,
        spare: int,
    ) -> None:
        """`spare` is how many racing reads may run beyond the limit."""
        self.concurrency = concurrency
        self.horizon: float = math.inf  # reads with a later priority wait
        self._read = read
        self._counters = counters
        self._meter = meter
        self._spare = spare
        self._hedging = Hedging()
        self._loop = asyncio.get_running_loop()
        self._queue: list[tuple[int, int, Job]] = []
        self._order = itertools.count()
        self._running: dict[_Lane, None] = {}  # oldest first
        self._sweeping = False

    def submit(self, job: Job, priority: int) -> None:
        """Queue a job. It starts at the next `fill`."""
        heapq.heappush(self._queue, (priority, next(self._order), job))

    @property
    def backed_up(self) -> bool:
        """Whether enough is queued. A longer queue would only spoil the CPU's caches."""
        return len(self._queue) > 64 + self.concurrency.limit // 2

    def fill(self) -> None:
        while job := self._next():
            self._launch(job, job.read)

    def cancel(self, job: Job) -> None:
        job.settled = True
        for lane in job.tries:
            del self._running[lane]
            lane.task.cancel()
        job.tries.clear()

    def oldest(self) -> tuple[str, float] | None:
        """The read that has been running longest, and for how long."""
        lane = next(iter(self._running), None)
        return (lane.read.url, monotonic() - lane.began) if lane else None

    def _next(self) -> Job | None:
        queue = self._queue
        while queue and queue[0][0] <= self.horizon:
            if not queue[0][2].settled and len(self._running) >= self.concurrency.limit:
                self.concurrency.starved = True
                break
            job = heapq.heappop(queue)[2]
            if not job.settled:
                return job
        return None

    def _launch(self, job: Job, read: Read) -> None:
        lane = _Lane()
        self._assign(lane, job, read)
        lane.task = self._loop.create_task(self._run(lane))
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(0.02, self._sweep)

    def _assign(self, lane: _Lane, job: Job, read: Read) -> None:
        lane.job, lane.read, lane.began, lane.seen = job, read, monotonic(), 0
        job.tries.append(lane)
        self._running[lane] = None

    async def _run(self, lane: _Lane) -> None:
        while True:
            job, read = lane.job, lane.read
            outcome: Read | StorageError = read
            try:
                await self._read(read)
            except StorageError as error:
                outcome = error
            except Exception as error:
                outcome = StorageError("other", read.url, scrub(f"{type(error).__name__}: {error}"))
            if job.settled:  # cancelled, and the backend finished regardless
                if read.block:
                    read.block.release()
                return
            del self._running[lane]
            job.tries.remove(lane)
            self._settle(job, lane, outcome)
            following = self._next()
            if following is None:
                return
            self._assign(lane, following, following.read)

    def _settle(self, job: Job, lane: _Lane, outcome: Read | StorageError) -> None:
        now = monotonic()
        began, job.settled = lane.began, True
        if job.tries:  # it won a race
            began = min(began, job.tries[0].began)
            self.cancel(job)
        if isinstance(outcome, Read) and outcome.block:
            size = outcome.block.size  # type: ignore[attr-defined]
            if outcome.cached:
                self._meter.cache_hits += 1
            else:
                self._meter.fetched(outcome.url, size, began, now)
                self._hedging.record(job.size, now - lane.began)
            self.concurrency.record(now, now - lane.began, size, self._counters.throttled)
        job.done(job, outcome)

    def _sweep(self) -> None:
        self._sweeping = bool(self._running)
        if not self._sweeping:
            return
        now, hedging = monotonic(), self._hedging
        hedging.observe(now, self._counters.throttled)
        soonest = hedging.shortest_patience()
        old = list(itertools.takewhile(lambda lane: now - lane.began > soonest, self._running))
        for lane in old:
            job, read = lane.job, lane.read
            moving, lane.seen = read.received != lane.seen, read.received
            if lane is not job.tries[-1] or read.waiting:
                continue
            if hedging.is_late(job.size, now - lane.began, moving, len(job.tries)):
                crowded = len(self._running) >= self.concurrency.limit + self._spare
                if crowded or not hedging.allow(now, self._counters.throttled):
                    break
                self._meter.hedges += 1
                self._launch(job, _twin(read))
        self._loop.call_later(min(0.05, max(0.01, soonest / 4)), self._sweep)


def _twin(read: Read) -> Read:
    twin = Read(read.url, read.start, read.length, read.size, read.listed, read.if_match)
    twin.allocate, twin.pieces, twin.racing = read.allocate, read.pieces, True
    return twin
