"""Runs reads, oldest batch first, within the concurrency limit, and hedges the late ones."""

import asyncio
import copy
import heapq
import itertools
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

from asyncload._errors import scrub
from asyncload._ipc.protocol import Share
from asyncload._pipeline.sizing import READS_AT_FIRST
from asyncload._report.meter import Meter
from asyncload._storage.base import Counters, Read, StorageError

# How many reads to keep in flight.
_MIN_READS = 4
_BYTES_AT_FIRST = 64_000_000  # a few large files fill a link
# Reads beyond the most that have yet been in flight need new connections, and a TLS handshake costs
# the CPU of ten to thirty reads. Hundreds at once would keep the loop from replies for a second.
_NEW_LANES_A_TURN = 2
_OWN_PLACES = 8  # that a fetcher never lends, so that its next transfer is never far from starting

# When to hedge a late read: to send it again, and take whichever ends first.
_SHARE = 0.04  # of finished reads: what hedging may add
_CALM_SECONDS = 2.0  # no hedging this soon after a throttling reply
_MIN_LATE = 0.02  # below this, lateness is the scheduler's noise
_MAX_LANES = 4  # of one read, its hedges included


class Concurrency:
    """The limit on reads in flight: as many as are `wanted`, unless storage has no room for them.

    Rising latency is how a full link shows itself. More reads would then add no bytes a second,
    and would take them from the batch that is needed first.
    """

    def __init__(self, fixed: int | None, ceiling: int) -> None:
        self._fixed = fixed
        self._ceiling = self._room = min(fixed or ceiling, ceiling)
        self.limit = self._ceiling if fixed else min(READS_AT_FIRST, ceiling)
        self.latency = 0.0  # the median of the last round
        self.best = 0.0  # and what it is with no queue
        self.sized = False  # whether `expect` has been called
        self.reads = 0  # in all
        self._wanted = READS_AT_FIRST
        self._round: list[float] = []
        self._round_began: float | None = None
        self._round_size = 0
        self._before = Counters()  # as they were when the round began
        self._was_throttled = False

    def set_share(self, share: Share) -> None:
        """A fixed limit is for all pipelines together."""
        if self._fixed:
            self.limit = min(self._ceiling, share.of(self._fixed))

    def want(self, reads: int) -> None:
        self._wanted = reads
        if not self._fixed:
            self.limit = min(reads, self._room, self._ceiling)

    def expect(self, size: int) -> None:
        """Start lower for large files."""
        if not self.sized:
            self.sized, self._room = True, max(_MIN_READS, _BYTES_AT_FIRST // max(1, size))
            self.want(self._wanted)

    def record(self, now: float, latency: float, size: int, counters: Counters) -> None:
        """Note a finished read, and at the end of a round of them, move the limit."""
        if self._round_began is None:
            self._round_began = now - latency
        self._round.append(latency)
        self.reads, self._round_size = self.reads + 1, self._round_size + size
        count, seconds = len(self._round), now - self._round_began
        if count < min(256, max(_MIN_READS, self.limit // 2)) or seconds < latency:
            return
        refused = counters.throttled - self._before.throttled
        # Replies that waited for our own handshakes say nothing of the storage.
        if refused or counters.handshake_seconds - self._before.handshake_seconds <= seconds / 3:
            self.latency = max(1e-9, statistics.median(self._round))
            self.best = min(self.best or math.inf, self.latency)
            self._room = self._next_room(refused / (refused + count), self._round_size // count)
            self.want(self._wanted)
        self._round, self._round_began, self._round_size = [], now, 0
        self._before = copy.copy(counters)

    def _next_room(self, refused_share: float, size: int) -> int:
        limit, swelling = self.limit, self.latency / self.best
        if refused_share:
            # In proportion, so that a rare refusal that has nothing to do with load costs little.
            self._was_throttled = True
            return max(2, int(limit * (1 - min(0.5, refused_share))) + (refused_share < 0.1) * 4)
        if swelling > 2:  # so many of them only wait
            floor = min(32, max(_MIN_READS, _BYTES_AT_FIRST // 2 // max(1, size)))
            if limit <= floor:
                self.best = self.latency / 1.2  # it is the storage that has become slower
            return max(min(limit, floor), limit // 2, int(1.6 * limit / swelling))
        if limit < self._room:
            return self._room
        if swelling > 1.25:  # the link may be full, or the storage slower than it was
            is_held_back = self._was_throttled or limit < READS_AT_FIRST
            return limit + (1 + limit // 16) * is_held_back
        return limit + 1 + limit // 4 if self._was_throttled else 2 * limit


class _Latencies:
    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=256)
        self.count = 0
        self.late_after: float | None = None


def _size_class(size: int) -> int:
    return (size >> 18).bit_length()


class Hedging:
    """Learns the usual latency for each size of read, and rations the hedges."""

    def __init__(self) -> None:
        self._classes: defaultdict[int, _Latencies] = defaultdict(_Latencies)
        self._tokens = 4.0
        self._refilled: float | None = None
        self._throttled = 0
        self._calm_at = float("-inf")

    def record(self, size: int, latency: float) -> None:
        """Note a finished read, and its size."""
        self._tokens = min(64.0, self._tokens + _SHARE)
        known = self._classes[_size_class(size)]
        known.recent.append(latency)
        known.count += 1
        if known.count % (8 if known.count <= 64 else 64) == 0:
            ranked = sorted(known.recent)
            middle, high = ranked[len(ranked) // 2], ranked[len(ranked) * 9 // 10]
            known.late_after = max(_MIN_LATE, 2.5 * middle, min(1.5 * high, 10 * middle))

    def late_after(self, size: int | None) -> float:
        """Seconds after which a read of this size is late.

        One whose size is unknown has had no answer yet, and an answer starts as soon for any size.
        """
        if size is None:
            return self.soonest_late()
        return self._classes[_size_class(size)].late_after or 1 + size / 4e6

    def soonest_late(self) -> float:
        return min((c.late_after for c in self._classes.values() if c.late_after), default=1.0)

    def is_late(self, size: int | None, age: float, moving: bool, lanes: int) -> bool:
        """`age` is that of the newest try. One whose bytes are arriving gets much longer."""
        return lanes < _MAX_LANES and age > self.late_after(size) * (8 if moving else 1)

    def allow(self, now: float, throttled: int) -> bool:
        """Spend from the budget, if there is any. `throttled` is the total of such replies."""
        self.observe(now, throttled)
        if self._refilled is not None and self._tokens < 1:
            # A stalled pipeline finishes no reads and so earns nothing. Time pays a little.
            self._tokens = min(1.0, self._tokens + (now - self._refilled))
        self._refilled = now
        if now < self._calm_at or self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    def observe(self, now: float, throttled: int) -> None:
        if throttled != self._throttled:
            self._throttled, self._calm_at = throttled, now + _CALM_SECONDS


class Transfer:
    """One read from storage. Unless cancelled, it ends in `done(wants, read or error)`."""

    __slots__ = ("done", "error", "lanes", "priority", "read", "settled", "size", "unless", "wants")

    def __init__(
        self, read: Read, done: Callable[[Any, Read | StorageError], None], wants: Any
    ) -> None:
        self.read = read
        self.unless = read.if_none_match  # for its hedges; the cache changes that of `read`
        self.done = done
        self.wants = wants  # whom it is for
        self.priority = 0
        self.size: int | None = None  # set by the caller, if it turns out to be large
        self.settled = False
        self.error: StorageError | None = None  # the first that any of its lanes met
        self.lanes: list[_Lane] = []  # more than one while it is hedged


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
        max_hedges: int,
    ) -> None:
        """`max_hedges` is how many hedges may run beyond the limit."""
        self.concurrency = concurrency
        self.horizon: float = math.inf  # transfers with a later priority wait, and are not hedged
        self._lent: Callable[[], int] | None = None  # how many of its places another one has
        self._sharers = [self]  # of its connections
        self._read = read
        self._counters = counters
        self._meter = meter
        self._max_hedges = max_hedges
        self._hedging = Hedging()
        self._loop = asyncio.get_running_loop()
        self._queue: list[tuple[int, int, Transfer]] = []  # a heap: priority, then order of arrival
        self._order = itertools.count()
        self._running: dict[_Lane, None] = {}  # oldest first
        self._most_lanes = 0  # that have been running at once, with any sharer's
        self._sweep_due: float | None = None
        self._stalled = 0.0  # seconds by which sweeps have come late, in all

    def share_with(self, urgent: "Fetcher") -> None:
        """Hand places to a more urgent fetcher as they come free, to save new connections."""
        self._lent = lambda: len(urgent._running) + len(urgent._queue)
        urgent._lent = self._running.__len__
        self._sharers = urgent._sharers = [self, urgent]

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
        others = sum(len(each._running) for each in self._sharers if each is not self)
        allowed = max(each._most_lanes for each in self._sharers) + _NEW_LANES_A_TURN - others
        while len(self._running) < allowed and (transfer := self._next()):
            self._launch(transfer, transfer.read)
        self._most_lanes = max(self._most_lanes, len(self._running) + others)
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
        queue, limit = self._queue, self.concurrency.limit
        if self._lent and (lent := self._lent()):
            limit = max(limit - lent, min(limit, _OWN_PLACES))
        while queue:
            priority, _, transfer = queue[0]
            is_held = priority > self.horizon or len(self._running) >= limit
            if is_held and not transfer.settled:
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
                if read.buffer:
                    read.buffer.release()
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
        if transfer.lanes:  # it beat the others
            began = min(began, transfer.lanes[0].began)
            self.cancel(transfer)
        if isinstance(outcome, Read) and outcome.buffer:
            size = outcome.buffer.size  # type: ignore[attr-defined]
            if outcome.cached:
                self._meter.cache_use(transfer.priority).hits += 1
            else:
                self._meter.cache_use(transfer.priority).misses += 1
                self._meter.fetched(outcome.url, size, began, now)
                self._hedging.record(size, now - lane.began)
            if not self.concurrency.sized:
                self.concurrency.expect(size)
            self.concurrency.record(now, now - lane.began, size, self._counters)
        elif isinstance(outcome, Read):  # a check, which has no body
            self._hedging.record(0, now - lane.began)
        transfer.done(transfer.wants, outcome)

    def _sweep_in(self, seconds: float) -> None:
        self._sweep_due = monotonic() + seconds
        self._loop.call_later(seconds, self._sweep)

    def _sweep(self) -> None:
        """Hedge the reads that are late. Time in which we could not have heard is not lateness."""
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
                crowded = len(self._running) >= self.concurrency.limit + self._max_hedges
                if crowded or not hedging.allow(now, self._counters.throttled):
                    break
                self._meter.hedges += 1
                self._launch(transfer, _twin(read, transfer.unless))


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


def _twin(read: Read, if_none_match: str | None) -> Read:
    twin = Read(read.url, read.start, read.length, read.size, read.listed, read.if_match)
    twin.allocate, twin.pieces, twin.is_hedge = read.allocate, read.pieces, True
    twin.if_none_match = if_none_match
    return twin
