"""Under `wrap`: has scouts name the files of coming samples, and holds those for the workers.

    batch admitted --> ScoutTask --> Scouted --> Fetch --> with the batch's task, or on request

A worker gets only the answer to a call that it makes itself, so a wrong name costs only time. This
is part of the scheduler: plain synchronous code, which leaves its commands in the outbox.
"""

import heapq
import itertools
import math
from collections import deque
from typing import Any

from asyncload._ipc import protocol
from asyncload._ipc.arena import Buffer
from asyncload._ipc.protocol import Answers, CallKey, ScoutedSample, StorageCall
from asyncload._pipeline.commands import AddAccount, CheckFile, StartQuery
from asyncload._pipeline.sizing import Budget, blend
from asyncload._pipeline.state import Batch, Sample
from asyncload._pipeline.worker_requests import StorageCalls, StorageRequest, WorkerRequest
from asyncload._storage.base import StorageError

_TASK_SAMPLES = 16
_TASKS_EACH = 2  # so that a scout never waits for a message
_MAX_ROUNDS = 64  # of one sample; each names what the answers so far lead to
_FIRST_FETCHES = 64  # before any size is known
_JUDGED_CALLS = 32  # the fewest by which scouts are judged
_MANY_MISSES, _USELESS = 0.25, 0.9  # as shares of those calls
_MAX_STRIKES = 3  # in a pass, of either kind: missing, or ending


class _Coming:
    """One sample, until the scouts have named all that they can of it."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.fetches: dict[CallKey, Fetch] = {}  # by the call as the scout made it
        self.unplaced: list[StorageCall] = []  # named for a client that no worker has used yet
        self.awaited = 0  # fetches
        self.again = False  # it has more to name, once those have ended
        self.rounds = 0


class _Plan:
    """What is fetched for one batch."""

    def __init__(self) -> None:
        self.fetches: dict[CallKey, Fetch] = {}
        self.unsent: set[Fetch] = set()  # those that have ended since its worker was last told
        self.coming: set[_Coming] = set()
        self.misses = 0  # calls that its worker made after the scouts had finished, unforeseen
        self.judged = True  # false if the scouts were late, or have been replaced since


class Fetch(StorageRequest):
    """One call and its answer, for as long as a batch may need it or a worker waits for it."""

    def __init__(self, owner: "Scouting", call: StorageCall, priority: int, now: float) -> None:
        super().__init__(owner.calls, call, priority, now)
        self.owner = owner
        self.key: CallKey = type(call), call
        self.value: Any = None  # `None` while it is being read or checked
        self.unchecked: Any = None  # an answer from before the pass began
        self.buffer: Buffer | None = None
        self.outdated = False  # the read in progress was started before the pass began
        self.ahead = False  # no worker had asked for it when it was started
        self.ended_at = 0.0
        self.plans: set[_Plan] = set()
        self.workers: list[WorkerRequest] = []
        self.scouted: list[_Coming] = []

    @property
    def wanted(self) -> bool:
        return bool(self.plans or self.workers)

    @property
    def is_usable(self) -> bool:
        """A worker is never told "not found" because a scout was: the file may be there by now."""
        return bool(self.value) and not isinstance(self.value, StorageError)

    def reply(self, value: Any, buffer: Buffer | None, now: float) -> None:
        self.owner.fetched(self, value, buffer, now)


class Scouting:
    """The scouts of one pipeline, and all the storage calls of its workers."""

    def __init__(self, no_scouts: str, calls: StorageCalls, budget: Budget) -> None:
        """`no_scouts` says why there can be none, if so."""
        self.no_scouts = self._never = no_scouts
        self.generation = 0  # a scout forked in an earlier one is to be replaced
        self.calls = calls
        self._outbox = calls.outbox
        self._budget = budget
        self._workers = 1
        self._fetches: dict[CallKey, Fetch] = {}
        self._plans: dict[Batch, _Plan] = {}
        self._queue: list[tuple[int, int, _Coming]] = []  # a heap of samples that want a scout
        self._order = itertools.count()
        self._tasks: dict[int, deque[list[_Coming]]] = {}  # by the slot of each ready scout
        self._unplaced: list[_Coming] = []
        self._accounts: dict[tuple[int, str], str] = {}  # ids, by a worker's turn and the name
        self.reads_remotely = False
        self._depths: deque[int] = deque(maxlen=8)  # the most calls a sample, in recent batches
        self._stand_ins = True
        self._calls = self._misses = self._strikes = 0
        self._held = self._reading = 0  # bytes; and fetches in progress
        self._size_each: float | None = None
        self._scout_seconds: float | None = None  # a sample
        self._worker_seconds: float | None = None

    # Passes and batches.

    def start_pass(self, workers: int) -> None:
        """New workers have a new dataset, of which earlier scouts knew nothing."""
        self._workers, self._strikes, self.no_scouts = workers, 0, self._never
        self._scout_again()

    def check_all(self, now: float) -> None:
        """A pass begins, and the trainer may have rewritten what was fetched before."""
        for fetch in list(self._fetches.values()):
            if fetch.value is None:
                fetch.outdated = True
            elif fetch.is_usable:
                self._reading += 1
                self._check(fetch, fetch.value, now)

    def admitted(self, batch: Batch) -> None:
        self._plans[batch] = _Plan()
        if self._is_active:
            self._scout(batch)

    def answers(self, batch: Batch, *, only_new: bool = False) -> tuple[Answers, list[Buffer]]:
        """What is ready for a batch's task, and the buffers behind that, retained for it.

        A task may leave before its files have come or been checked, as a pass's first does. Each
        reply to it then brings all that is new, since a round trip for each would take seconds.
        """
        plan = self._plans.get(batch) or _Plan()
        fetches, plan.unsent = plan.unsent if only_new else plan.fetches.values(), set()
        ready = {fetch.key: fetch for fetch in fetches if fetch.is_usable and plan in fetch.plans}
        buffers = [fetch.buffer for fetch in ready.values() if fetch.buffer]
        for buffer in buffers:
            buffer.retain()
        return {key: fetch.value for key, fetch in ready.items()}, buffers

    def close(self, batch: Batch) -> float:
        """Let go of a batch's files. Returns when the last that was fetched ahead arrived."""
        plan = self._plans.pop(batch, None) or _Plan()
        plan.coming.clear()
        for fetch in plan.fetches.values():
            fetch.plans.discard(plan)
            self._drop_if_unwanted(fetch)
        return max((fetch.ended_at for fetch in plan.fetches.values() if fetch.ahead), default=0.0)

    # Workers.

    def request(self, asked: WorkerRequest, now: float) -> None:
        """Answer from what is held, join a fetch in progress, or start one."""
        if not self.reads_remotely:
            self.reads_remotely = True
            self._scout_again()
        key, batch = (type(asked.call), asked.call), asked.batch
        plan, fetch = self._plans.get(batch) if batch else None, self._fetches.get(key)
        if plan and not fetch:
            plan.misses += 1
            plan.judged &= not plan.coming
        is_new = not fetch or not (fetch.value is None or fetch.is_usable)
        if is_new or not fetch:
            priority = batch.priority if batch else asked.priority
            fetch = self._fetches[key] = Fetch(self, asked.call, priority, now)
        # Held on, it is not fetched again when a scout that is behind names it. This comes first,
        # since pages that are in memory end a fetch at once, and one that nobody holds is freed.
        if plan and plan.coming and self._held < self._budget.limit:
            self._hold(plan, fetch)
        if fetch.value is None:
            fetch.workers.append(asked)
        else:
            self._give(fetch, asked, now)
        if is_new:
            self._start(fetch, now)

    def use_account(self, turn: int, message: protocol.UseAccount, now: float) -> None:
        """A worker has a client with these credentials, for which scouts may have named calls."""
        self._outbox.add(AddAccount(message.id, message.account))
        old, self._accounts[turn, message.name] = (
            self._accounts.get((turn, message.name)),
            message.id,
        )
        if old not in (None, message.id):
            self._scout_again()
        waiting, self._unplaced = self._unplaced, []
        for coming in waiting:
            self._fetch_named(coming, coming.unplaced, now)

    def opened(self, batch: Batch, message: protocol.Opened) -> None:
        """Learn how far scouts must go, and whether they are of any use."""
        if message.most:
            self._depths.append(message.most)
        plan = self._plans.get(batch)
        if not plan or not plan.judged or plan.coming or not self._is_active:
            return
        self._calls, self._misses = self._calls + message.total, self._misses + plan.misses
        if self._calls >= _JUDGED_CALLS:
            share, self._calls, self._misses = self._misses / self._calls, 0, 0
            if share > (_USELESS if self._strikes else _MANY_MISSES):
                self._stand_ins = False
                self._strike("they kept naming other files than the workers opened")

    def worked(self, seconds_each: float) -> None:
        self._worker_seconds = blend(self._worker_seconds, seconds_each, 0.2)

    # Scouts.

    @property
    def scouts_wanted(self) -> int:
        """Enough to go twice as fast as the workers."""
        if not self._is_active:
            return 0
        cost = (self._scout_seconds or 0) / max(self._worker_seconds or math.inf, 1e-6)
        return max(1, min(self._workers, math.ceil(2 * cost * self._workers)))

    @property
    def wants_more(self) -> bool:
        """Whether the scouts are about to run out of samples."""
        return len(self._queue) < _TASK_SAMPLES * len(self._tasks) and self._has_room()

    def scout_ready(self, slot: int) -> None:
        self._tasks[slot] = deque()

    def is_busy(self, slot: int) -> bool:
        return bool(self._tasks.get(slot))

    def scout_left(self, slot: int, how: str | None) -> None:
        """`how` is `None` if we ended it for no fault of its own."""
        self._tasks.pop(slot, None)
        if how:
            self._strike(f"they kept ending; the last {how}")

    def give_up(self, reason: str) -> None:
        self.no_scouts = self._never = reason

    def scouted(self, slot: int, message: protocol.Scouted, now: float) -> None:
        if not self._tasks.get(slot):
            return
        samples = self._tasks[slot].popleft()
        if message.seconds is not None:
            fresh = max(1, sum(coming.rounds == 1 for coming in samples))
            self._scout_seconds = blend(self._scout_seconds, message.seconds / fresh, 0.05)
        for coming, named in zip(samples, message.samples, strict=True):
            coming.again = named.again and coming.rounds < _MAX_ROUNDS
            self._fetch_named(coming, named.calls, now)

    def advance(self, read_capacity: int) -> None:
        """Give the scouts the oldest samples, while there is room for their files."""
        for slot, tasks in self._tasks.items():
            while self._queue and len(tasks) < _TASKS_EACH and read_capacity > 0:
                if not (samples := self._next_samples()):
                    break
                tasks.append(samples)
                read_capacity -= len(samples)
                self._outbox.tell_worker(slot, self._task(samples))

    @property
    def _is_active(self) -> bool:
        return self.reads_remotely and not self.no_scouts

    def _has_room(self) -> bool:
        if self._size_each is None:
            return self._reading < _FIRST_FETCHES
        return self._held + self._reading * self._size_each < self._budget.limit

    def _strike(self, reason: str) -> None:
        self._strikes += 1
        if self._strikes >= _MAX_STRIKES:
            self.no_scouts = reason
        self.generation += 1
        self._tasks.clear()
        self._scout_again()

    def _scout_again(self) -> None:
        """Start over with every open batch. What has been fetched for them stays."""
        self._queue, self._unplaced, self._calls, self._misses = [], [], 0, 0
        for batch, plan in self._plans.items():
            plan.coming, plan.judged = set(), not plan.misses
            if self._is_active:
                self._scout(batch)

    def _scout(self, batch: Batch) -> None:
        for sample in batch.samples:
            self._plans[batch].coming.add(coming := _Coming(sample))
            self._enqueue(coming)

    def _enqueue(self, coming: _Coming) -> None:
        heapq.heappush(self._queue, (coming.sample.batch.priority, next(self._order), coming))

    def _plan_of(self, coming: _Coming) -> _Plan | None:
        """`None` once its batch has closed, or is being scouted afresh."""
        plan = self._plans.get(coming.sample.batch)
        return plan if plan and coming in plan.coming else None

    def _next_samples(self) -> list[_Coming]:
        """The oldest batch proceeds whatever the budget says. A task has one run's samples."""
        samples: list[_Coming] = []
        while self._queue and len(samples) < _TASK_SAMPLES:
            coming = self._queue[0][2]
            if self._plan_of(coming):
                batch = coming.sample.batch
                if samples and batch.run is not samples[0].sample.batch.run:
                    break
                if not self._has_room() and batch is not next(iter(self._plans)):
                    break
                coming.rounds += 1
                samples.append(coming)
            heapq.heappop(self._queue)
        return samples

    def _task(self, samples: list[_Coming]) -> protocol.ScoutTask:
        """A buffer that is freed before the scout has read it can only mislead the scout."""
        run, scouted = samples[0].sample.batch.run, []
        for coming in samples:
            answers = {key: fetch.value for key, fetch in coming.fetches.items()}
            scouted.append(ScoutedSample(coming.sample.position, coming.sample.index, answers))
        depth = max(self._depths, default=0)
        return protocol.ScoutTask(run.seed, run.epoch, scouted, depth, self._stand_ins)

    def _fetch_named(self, coming: _Coming, calls: list[StorageCall], now: float) -> None:
        if not (plan := self._plan_of(coming)):
            return
        batch, coming.unplaced = coming.sample.batch, []
        for named in calls:
            if not (call := self._with_account(named, batch)):
                coming.unplaced.append(named)
                continue
            if not (fetch := self._fetches.get((type(call), call))):
                fetch = self._fetches[type(call), call] = Fetch(self, call, batch.priority, now)
                fetch.ahead = True
                self._hold(plan, fetch)
                self._start(fetch, now)
            self._hold(plan, fetch)
            coming.fetches[type(named), named] = fetch
            if fetch.value is None and coming.again:
                fetch.scouted.append(coming)
                coming.awaited += 1
        if coming.unplaced:
            self._unplaced.append(coming)
        self._go_on(coming)

    def _go_on(self, coming: _Coming) -> None:
        if (plan := self._plan_of(coming)) and not coming.awaited and not coming.unplaced:
            self._enqueue(coming) if coming.again else plan.coming.remove(coming)

    def _with_account(self, call: StorageCall, batch: Batch) -> StorageCall | None:
        """A scout knows a client by name. The call is made as that client of the batch's worker."""
        if not call.url.startswith("client+"):
            return call
        name, _, rest = call.url.removeprefix("client+").partition("://")
        if not (account := self._accounts.get((batch.turn % self._workers, name))):
            return None
        url = f"client+{account}://{rest}"
        if isinstance(call, protocol.ReadPages):
            return call._replace(span=(url, *call.span[1:]))
        return call._replace(url=url)

    # Fetches.

    def fetched(self, fetch: Fetch, value: Any, buffer: Buffer | None, now: float) -> None:
        """Take the end of a fetch's read, or of its check."""
        if fetch.unchecked is not None:
            current, value, fetch.unchecked = value is True, fetch.unchecked, None
            if not current:
                self._restart(fetch, now)
                return
        elif buffer:
            fetch.buffer, self._held = buffer, self._held + buffer.size
            self._size_each = blend(self._size_each, buffer.size, 0.05)
            self._budget.saw_raw(buffer.size * max(self._depths, default=1))
        elif self._budget.raw_each is None:  # or else the budget would let no batch in
            self._budget.saw_raw(0)
        if fetch.outdated:
            self._check(fetch, value, now)
            return
        fetch.value, fetch.ended_at = value, now
        outage = isinstance(value, StorageError) and value.kind == "unavailable"
        if fetch.ahead and fetch.workers and not fetch.is_usable and not outage:
            fetch.ahead, fetch.value = False, None
            self._restart(fetch, now)
            return
        self._reading -= 1
        for plan in fetch.plans:
            plan.unsent.add(fetch)
        workers, scouted, fetch.workers, fetch.scouted = fetch.workers, fetch.scouted, [], []
        for asked in workers:
            self._give(fetch, asked, now)
        for coming in scouted:
            coming.awaited -= 1
            self._go_on(coming)
        self._drop_if_unwanted(fetch)

    def _start(self, fetch: Fetch, now: float) -> None:
        self._reading += 1
        fetch.start(now)

    def _restart(self, fetch: Fetch, now: float) -> None:
        self._free(fetch)
        self._reading, fetch.outdated = self._reading - 1, False
        self._start(fetch, now)

    def _check(self, fetch: Fetch, value: Any, now: float) -> None:
        """Keep a file that still has its version. Ask anything else again."""
        fetch.value, fetch.outdated = None, False
        if getattr(value, "version", None):
            fetch.unchecked = value
            self._outbox.add(StartQuery(fetch, CheckFile(fetch.call.url, value.version)))
        else:
            self._restart(fetch, now)

    def _give(self, fetch: Fetch, asked: WorkerRequest, now: float) -> None:
        if asked.wanted:
            if fetch.buffer:
                fetch.buffer.retain()
            asked.reply(fetch.value, fetch.buffer, now)

    def _hold(self, plan: _Plan, fetch: Fetch) -> None:
        if (old := plan.fetches.get(fetch.key)) is fetch:
            return
        if old:
            old.plans.discard(plan)
            self._drop_if_unwanted(old)
        if fetch.is_usable:
            plan.unsent.add(fetch)
        plan.fetches[fetch.key] = fetch
        fetch.plans.add(plan)

    def _drop_if_unwanted(self, fetch: Fetch) -> None:
        if fetch.wanted:
            return
        if self._fetches.get(fetch.key) is fetch:
            del self._fetches[fetch.key]
        if fetch.value is None:
            self._reading -= 1
            self._outbox.cancel_reads([fetch])
        self._free(fetch)

    def _free(self, fetch: Fetch) -> None:
        if buffer := fetch.buffer:
            fetch.buffer, self._held = None, self._held - buffer.size
            buffer.release()
