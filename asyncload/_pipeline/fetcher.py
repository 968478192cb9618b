"""Runs reads, oldest batch first, within the concurrency limit, and races the late ones."""

import asyncio
import heapq
import itertools
import math
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

from asyncload._errors import scrub
from asyncload._pipeline.concurrency import Concurrency
from asyncload._pipeline.hedging import Hedging
from asyncload._report.meter import Meter
from asyncload._storage.base import Counters, Read, StorageError

# Reads beyond the most that have yet been in flight need new connections, and a TLS handshake costs
# the CPU of ten to thirty reads. Hundreds at once would keep the loop from replies for a second.
_NEW_LANES_A_TURN = 2


class Transfer:
    """One read from storage. Unless cancelled, it ends in `done(wants, read or error)`."""

    __slots__ = ("done", "error", "lanes", "priority", "read", "settled", "size", "wants")

    def __init__(
        self, read: Read, done: Callable[[Any, Read | StorageError], None], wants: Any
    ) -> None:
        self.read = read
        self.done = done
        self.wants = wants  # whom it is for
        self.priority = 0
        self.size: int | None = None  # set by the caller, if it turns out to be large
        self.settled = False
        self.error: StorageError | None = None  # the first that any of its lanes met
        self.lanes: list[_Lane] = []  # more than one while it is raced


class _Lane:
    """A task that runs one read after another, which is cheaper than a task for each."""

    __slots__ = ("began", "began_on_clock", "read", "seen", "task", "transfer")
    task: "asyncio.Task[None]"
    transfer: Transfer
    read: Read
    began: float
    began_on_clock: float  # by the clock that leaves out our own stalls
    seen: int  # bytes received when last looked at


class Fetcher:
    """The queue of transfers, and those in flight."""

    def __init__(
        self,
        read: Callable[[Read], Awaitable[None]],
        counters: Counters,
        concurrency: Concurrency,
        meter: Meter,
        max_races: int,
    ) -> None:
        """`max_races` is how many racing reads may run beyond the limit."""
        self.concurrency = concurrency
        self.horizon: float = math.inf  # transfers with a later priority wait, and are not raced
        self._read = read
        self._counters = counters
        self._meter = meter
        self._max_races = max_races
        self._hedging = Hedging()
        self._loop = asyncio.get_running_loop()
        self._queue: list[tuple[int, int, Transfer]] = []  # a heap: priority, then order of arrival
        self._order = itertools.count()
        self._running: dict[_Lane, None] = {}  # oldest first
        self._most_running = 0
        self._sweep_due: float | None = None
        self._stalled = 0.0  # seconds by which sweeps have come late, in all

    def submit(self, transfer: Transfer, priority: int) -> None:
        """Queue a transfer. It starts at the next `fill`."""
        transfer.priority = priority
        heapq.heappush(self._queue, (priority, next(self._order), transfer))

    @property
    def capacity(self) -> int:
        """How many more transfers to queue. A longer queue would only spoil the CPU's caches."""
        return 65 + self.concurrency.limit // 2 - len(self._queue)

    def fill(self) -> bool:
        """Start queued transfers, up to the limit. True if more could start on the next turn."""
        allowed = self._most_running + _NEW_LANES_A_TURN
        while len(self._running) < allowed and (transfer := self._next()):
            self._launch(transfer, transfer.read)
        self._most_running = max(self._most_running, len(self._running))
        return len(self._running) >= allowed

    def cancel(self, transfer: Transfer) -> None:
        transfer.settled = True
        self._end_lanes(transfer, None)

    def _end_lanes(self, transfer: Transfer, kept: _Lane | None) -> None:
        for lane in transfer.lanes:
            if lane is not kept:
                del self._running[lane]
                lane.task.cancel()
        transfer.lanes[:] = [kept] if kept else []

    def oldest_url(self) -> str | None:
        """That of the read that has been running longest."""
        return next((lane.read.url for lane in self._running), None)

    def _next(self) -> Transfer | None:
        queue = self._queue
        while queue:
            priority, _, transfer = queue[0]
            if not transfer.settled:
                if priority > self.horizon:
                    break
                if len(self._running) >= self.concurrency.limit:
                    self.concurrency.at_limit = True
                    break
            heapq.heappop(queue)
            if not transfer.settled:
                return transfer
        return None

    def _launch(self, transfer: Transfer, read: Read) -> None:
        if not self.concurrency.sized and (size := _size_of(read)) is not None:
            self.concurrency.expect(size)
        lane = _Lane()
        self._assign(lane, transfer, read)
        lane.task = spawn(self._loop, self._run(lane))
        if self._sweep_due is None:
            self._sweep_in(0.02)

    def _assign(self, lane: _Lane, transfer: Transfer, read: Read) -> None:
        lane.transfer, lane.read, lane.seen = transfer, read, 0
        lane.began = now = monotonic()
        lane.began_on_clock = now - self._stalled
        transfer.lanes.append(lane)
        self._running[lane] = None

    async def _run(self, lane: _Lane) -> None:
        while True:
            transfer, read = lane.transfer, lane.read
            outcome: Read | StorageError = read
            try:
                await self._read(read)
            except (Exception, asyncio.CancelledError) as error:
                if isinstance(error, asyncio.CancelledError) and lane.task.cancelling():
                    raise  # any other leaked from a library, and is a failure like the rest
                outcome = transfer.error = transfer.error or as_storage_error(error, read.url)
            if lane not in self._running:  # cancelled, and the backend finished regardless
                if read.block:
                    read.block.release()
                return
            del self._running[lane]
            transfer.lanes.remove(lane)
            if outcome is read or not transfer.lanes:  # or else its twin may yet succeed
                self._settle(transfer, lane, outcome)
            following = self._next()
            if following is None:
                return
            self._assign(lane, following, following.read)

    def _settle(self, transfer: Transfer, lane: _Lane, outcome: Read | StorageError) -> None:
        now = monotonic()
        began, transfer.settled = lane.began, True
        if transfer.lanes:  # it won a race
            began = min(began, transfer.lanes[0].began)
            self.cancel(transfer)
        if isinstance(outcome, Read) and outcome.block:
            size = outcome.block.size  # type: ignore[attr-defined]
            if outcome.cached:
                self._meter.cache_use(transfer.priority).hits += 1
            else:
                self._meter.cache_use(transfer.priority).misses += 1
                self._meter.fetched(outcome.url, size, began, now)
                self._hedging.record(size, now - lane.began)
            if not self.concurrency.sized:
                self.concurrency.expect(size)
            self.concurrency.record(now, now - lane.began, size, self._counters.throttled)
        elif isinstance(outcome, Read):  # a check, which has no body
            self._hedging.record(0, now - lane.began)
        transfer.done(transfer.wants, outcome)

    def _sweep_in(self, seconds: float) -> None:
        self._sweep_due = monotonic() + seconds
        self._loop.call_later(seconds, self._sweep)

    def _sweep(self) -> None:
        """Race the reads that are late. Time in which we could not have heard is not lateness."""
        assert self._sweep_due is not None
        now, hedging = monotonic(), self._hedging
        self._stalled += max(0.0, now - self._sweep_due)
        self._sweep_due, clock = None, now - self._stalled
        if not self._running:
            return
        hedging.observe(now, self._counters.throttled)
        soonest = hedging.soonest_late()
        self._sweep_in(min(0.05, max(0.01, soonest / 4)))
        old = itertools.takewhile(lambda x: clock - x.began_on_clock > soonest, self._running)
        for lane in list(old):
            transfer, read = lane.transfer, lane.read
            moving, lane.seen = read.received != lane.seen, read.received
            size = transfer.size or _size_of(read) or read.received or None
            age = clock - lane.began_on_clock
            leads = moving and lane is max(transfer.lanes, key=lambda x: x.read.received)
            if leads and age < hedging.late_after(size):  # large, and only its answer was late
                self._end_lanes(transfer, lane)
            if lane is not transfer.lanes[-1] or read.waiting or transfer.priority > self.horizon:
                continue
            if transfer.error:  # each new try would put off the deadline
                continue
            if hedging.is_late(size, age, moving, len(transfer.lanes)):
                crowded = len(self._running) >= self.concurrency.limit + self._max_races
                if crowded or not hedging.allow(now, self._counters.throttled):
                    break
                self._meter.hedges += 1
                self._launch(transfer, _twin(read))


def spawn(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    """Start a task that nobody awaits. A bug in it goes to the loop's exception handler at once.

    Left to asyncio, that would wait for the garbage collector, and training would hang meanwhile.
    """
    task = loop.create_task(work)
    task.add_done_callback(_report_bug)
    return task


def _report_bug(task: "asyncio.Task[None]") -> None:
    if not task.cancelled() and (error := task.exception()):
        task.get_loop().call_exception_handler({"message": "a read failed", "exception": error})


def as_storage_error(error: BaseException, url: str) -> StorageError:
    """Backends translate the faults that they know. This names the file for any other."""
    if isinstance(error, StorageError):
        return error
    return StorageError("other", url, scrub(f"{type(error).__name__}: {error}"))


def _size_of(read: Read) -> int | None:
    return read.length if read.length is not None else read.size


def _twin(read: Read) -> Read:
    twin = Read(read.url, read.start, read.length, read.size, read.listed, read.if_match)
    twin.allocate, twin.pieces, twin.racing = read.allocate, read.pieces, True
    return twin
