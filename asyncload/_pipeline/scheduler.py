"""Decides what the pipeline does next: events in, commands out.

    admit --> [look up] --> read --> decode --> collate --> deliver
              (a worker)   (ReadService)  (workers)         (trainer)

It is plain synchronous code, with no socket, loop or clock. An event only changes state. `advance`
then starts whatever can start, oldest batch first and within the budget, and returns the commands.
A worker's answer goes to its `Task`, and a read's result to its `Requester`, whatever their kinds.
"""

import enum
import itertools
import math
import operator
import pkgutil
from collections import deque

from asyncload._ipc import protocol
from asyncload._ipc.arena import WHOLE_TASK, Allocator, Heartbeat
from asyncload._pipeline import SUPPLIERS
from asyncload._pipeline.batches import BatchFlow
from asyncload._pipeline.commands import (
    AdvanceAgain,
    Command,
    ForgetVersions,
    PaceReads,
    ReadEvent,
    ReadStatus,
    ReleaseClaims,
    Tables,
    TellTrainer,
)
from asyncload._pipeline.loans import Borrowed, settle
from asyncload._pipeline.sizing import Budget, Sizing
from asyncload._pipeline.state import (
    NEW,
    READING,
    Batch,
    RunQueue,
    Sample,
    Task,
    WorkerLoad,
)
from asyncload._pipeline.tasks import Dispatcher, least_loaded
from asyncload._pipeline.worker_requests import WorkerRequest
from asyncload._report.meter import Meter

# The slot of the trainer, when there are no workers and it acts as one.
HOST_SLOT = -1

_MAX_ADMITTED = 512  # in one `advance`; more would keep the loop from its sockets
# Shared memory that goes unused for both of these is left over from a peak.
_SWEEP_BATCHES = 4
_SWEEP_SECONDS = 4.0
_EARLY_BATCHES, _SMALL_SAMPLE = 2, 100_000  # see `_has_enough_early`
_IMPORT_SECONDS = 1.0  # a first task that takes longer is taken to be slow in itself

_requester_of = operator.attrgetter("key.requester")


class Activity(enum.Enum):
    """What a worker is expected to be doing, which says what its silence means."""

    IDLE = enum.auto()
    WORKING = enum.auto()
    AWAITING_STORAGE = enum.auto()


class Scheduler:
    """The state machine of one pipeline. Its public methods are its events, then `advance`."""

    def __init__(
        self,
        settings: protocol.Settings,
        tables: Tables,
        allocator: Allocator,
        budget: Budget,
        sizing: Sizing,
        meter: Meter,
    ) -> None:
        self._flow = flow = BatchFlow(settings, tables.spans, allocator, budget, sizing, meter)
        for kind in map(pkgutil.resolve_name, SUPPLIERS) if tables.spans else ():
            if kind.is_needed(tables.spans):
                flow.suppliers.append(kind(flow))
        self.ledger, self.scouting = flow.ledger, flow.scouting
        self._settings = settings
        self._for_plans = tables.for_plans
        self._allocator = allocator
        self._budget = budget
        self._sizing = sizing
        self._meter = meter
        self._outbox = flow.outbox
        self._dispatcher = Dispatcher(flow)
        self._producer: protocol.ProducerInfo | None = None  # `None` while code is loading

        self._runs: dict[int, RunQueue] = {}
        self._batches = flow.batches
        self._newest: Batch | None = None  # the only one that may have NEW samples
        self._priorities = itertools.count()
        self._workers = flow.workers
        self._workers[HOST_SLOT] = WorkerLoad(HOST_SLOT)
        self._available: list[WorkerLoad] = []  # those of our own that can take a task
        self._borrowed: list[WorkerLoad] = []  # and those of other pipelines
        self._borrowed_slots = itertools.count(HOST_SLOT - 1, -1)
        self._errands: deque[Borrowed] = deque()  # another pipeline's tasks, waiting for a worker

        self._epochs_set: list[int] = []  # that the workers have been told since the last load
        self._epochs_to_set: list[int] = []  # at the next `Begin`
        self._demanded = False  # the trainer is waiting for the oldest batch
        self._validates = bool(settings.cache_validate)  # at the next `Begin`
        self._forgetting = False  # `ForgetVersions` is in the outbox
        self._pace = PaceReads(math.inf)
        self._swept_batch, self._swept_at = 0, 0.0

    # Events from the trainer.

    def want(self, message: protocol.Want) -> None:
        runs = [self._runs[r] if isinstance(r, int) else self._new_run(r) for r in message.runs]
        self._runs = {run.id: run for run in runs}
        for batch in [b for b in self._batches.values() if b.run.id not in self._runs]:
            self._flow.close(batch)
        for supplier in self._flow.suppliers:
            supplier.want(runs)

    def begin(self, message: protocol.Begin) -> None:
        run = self._runs[message.run]
        run.begun, run.early, self._demanded = True, False, False
        if self._validates:
            self._check_files(run, message.trusts_listing)
        # Only now, so that the dataset's `set_epoch` reads the files of this pass.
        for epoch, worker in itertools.product(self._epochs_to_set, self._available):
            self._outbox.tell_worker(worker.slot, protocol.SetEpoch(epoch))
        self._epochs_set += self._epochs_to_set
        self._epochs_to_set = []

    def _check_files(self, run: RunQueue, trusts_listing: bool) -> None:
        """Have all that was read or cached before this pass checked before it is used."""
        if self._settings.cache_validate == "run":
            self._validates = False
            for later in self._runs.values():
                later.early = False
        self._outbox.add(self._plan_checks(run, trusts_listing))
        self._flow.reads, self._forgetting = self._flow.reads._replace(find_local=None), True
        self._flow.calls.pages.begin()
        if self.scouting:
            self.scouting.check_all(self._flow.now)
        self._flow.unchecked.begin()

    def _plan_checks(self, run: RunQueue, trusts_listing: bool) -> ForgetVersions:
        """Say about how many files a pass will check, if that is known."""
        if self._settings.reads_on_demand or not (run.plan and run.plan.stop):
            return ForgetVersions(trusts_listing, 0, None, may_list=True)
        size, first = len(run.plan.batch(0).indices), self._flow.oldest
        first_files = max(size, len(first.early_files) if first else 0)
        if self._flow.suppliers:
            return ForgetVersions(trusts_listing, 0, first_files, may_list=True)
        if self._settings.cache_folders:
            return ForgetVersions(trusts_listing, run.plan.stop * size, first_files, may_list=True)
        # Only what was read ahead is checked, and a listing has at least the whole pass's files.
        is_most = 2 * len(self._batches) >= run.plan.stop
        return ForgetVersions(trusts_listing, 0, first_files, may_list=is_most)

    def deal(self, message: protocol.Deal) -> None:
        self._runs[message.run].deal(message.steps)
        for supplier in self._flow.suppliers:
            supplier.dealt(message.run, message.steps)

    def recall(self, message: protocol.Recall) -> None:
        step = self._runs[message.run].recall()
        self._outbox.add(TellTrainer(protocol.Recalled(message.run, step)))

    def feed(self, message: protocol.Feed) -> None:
        self._flow.feed(self._runs[message.run], message)

    def taken(self, message: protocol.Taken, now: float) -> None:
        batch = self._batches[message.run, message.step]
        self._flow.close(batch, handed_over=True)
        batch.run.forget(batch.step)
        self._sizing.trainer_waited |= message.waited
        self._sizing.step_seconds, self._demanded = message.step_seconds, False
        workers = self._sizing.wanted + len(self._borrowed)
        busy = (self._window + 2) * batch.size if self.scouting else 3 * workers
        self._budget.fit(batch.size, busy)
        since = batch.priority - self._swept_batch
        if since >= _SWEEP_BATCHES and now - self._swept_at >= _SWEEP_SECONDS:
            self._swept_batch, self._swept_at = batch.priority, now
            self._allocator.sweep()

    def release(self, message: protocol.Release) -> None:
        self._allocator.release([self._flow.delivered.pop(offset) for offset in message.offsets])

    def trainer_waiting(self) -> None:
        self._sizing.trainer_waited = self._demanded = True

    def set_epoch(self, message: protocol.SetEpoch) -> None:
        """Tell the workers when the pass begins, and any successor before its first task."""
        self._epochs_to_set.append(message.epoch)

    # Events of loans.

    def borrow(self, message: protocol.Borrow) -> None:
        for slot in itertools.islice(self._borrowed_slots, message.workers):
            self._workers[slot] = WorkerLoad(slot, loan=message.loan)
            self._borrowed.append(self._workers[slot])

    def end_loan(self, message: protocol.EndLoan) -> None:
        for worker in [worker for worker in self._borrowed if worker.loan == message.loan]:
            self._borrowed.remove(worker)
            self.worker_exited(worker.slot, None, "was lost")

    def errand(self, message: protocol.Errand) -> None:
        self._errands.append(Borrowed(self._flow, message))

    def errand_done(self, message: protocol.ErrandDone, now: float) -> None:
        """The lender has counted the time in its own figures."""
        if not (worker := self._workers.get(message.slot)):  # its loan has ended since
            return
        task, end, self._flow.now = worker.tasks.pop(message.task), message.end, now
        worker.samples -= task.load
        if isinstance(end, protocol.Crash):
            _retry(task, *end)
        else:
            settle(self._flow, task, message)
            task.finish(end)

    # Events from the pool.

    def code_changed(self, producer: protocol.ProducerInfo | None) -> None:
        """The user's code has been loaded, or with `None`, is being replaced."""
        self._producer = producer
        if producer and self.scouting:
            self.scouting.start_pass(max(1, self._sizing.wanted))
        if producer is None:
            self._flow.workers_ready_at, self._epochs_set, self._epochs_to_set = 0.0, [], []
            for supplier in self._flow.suppliers:
                supplier.code_changed()

    def worker_forked(self, slot: int, worker_id: int | None = None) -> None:
        turn = 0 if worker_id is None else self._sizing.ids.index(worker_id)
        self._workers[slot] = WorkerLoad(slot, turn)

    def worker_ready(self, slot: int, now: float) -> None:
        self._available.append(self._workers[slot])
        self._flow.workers_ready_at = self._flow.workers_ready_at or now
        for epoch in self._epochs_set:
            self._outbox.tell_worker(slot, protocol.SetEpoch(epoch))

    def worker_leaving(self, slot: int) -> None:
        """Give it no more tasks. It may still be writing, so what it holds stays until its exit."""
        self._available = [worker for worker in self._available if worker.slot != slot]

    def worker_exited(self, slot: int, last: Heartbeat | None, how: str) -> None:
        """Run its tasks again, but for a sample or batch that has ended too many workers.

        `last` names what it was doing, and is `None` if we ended it because it was not wanted.
        """
        self.worker_leaving(slot)
        worker = self._workers.pop(slot)
        self._allocator.release(worker.files_to_copy.values())
        self._outbox.cancel_reads(list(worker.requests))
        worker.requests.clear()
        # A crash between samples is charged too, or it could recur for ever.
        if last and last.task not in worker.tasks:
            last = Heartbeat(next(iter(worker.tasks), last.task), WHOLE_TASK, last.at)
        for task_id, task in worker.tasks.items():
            _retry(task, last.place_in_task if last and last.task == task_id else None, how)

    # Events from a worker.

    def from_worker(self, slot: int, message: protocol.Message, now: float) -> None:
        worker, self._flow.now = self._workers[slot], now
        match message:
            case protocol.Request():
                self._requested(worker, message, now)
            case protocol.Copied():
                self._allocator.release(
                    [worker.files_to_copy.pop(token) for token in message.tokens]
                )
            case protocol.TaskDone():
                self._task_done(worker, message, now)
            case protocol.Opened() | protocol.Swallowed() | protocol.ReadLocally():
                if task := worker.tasks.get(message.task):
                    task.hear(message)
            case protocol.UseAccount() if self.scouting:
                self.scouting.use_account(worker.turn, message, now)
            case _:
                protocol.unexpected(message)

    def _task_done(self, worker: WorkerLoad, done: protocol.TaskDone, now: float) -> None:
        task = worker.tasks.pop(done.task)
        worker.samples -= task.load
        busy, blocked, _ = task.times(done.times)
        is_typical, worker.has_worked = worker.has_worked or busy > _IMPORT_SECONDS, True
        self._sizing.record(now, busy, blocked, task.load if is_typical else None)
        self._meter.worked(task.name, worker.slot, task.size, busy, blocked, now)
        if task.batch:
            task.batch.busy += busy
        task.finish(done)

    def _requested(self, worker: WorkerLoad, request: protocol.Request, now: float) -> None:
        token, task_id, call = request
        if isinstance(call, protocol.GrowOutput):
            assert task_id is not None
            place = worker.tasks[task_id].grow_output(call.size)
            self._outbox.tell_worker(worker.slot, protocol.Reply(token, place))
        elif self.scouting:
            self.scouting.request(WorkerRequest(self._flow.calls, worker, request, now), now)
        else:
            WorkerRequest(self._flow.calls, worker, request, now).start(now)

    # Events from the read service.

    def from_reads(self, events: list[ReadEvent], now: float) -> None:
        self._flow.now = now
        for requester, its_own in itertools.groupby(events, _requester_of):
            requester.reads_ended(list(its_own), now)

    # Starting work.

    def advance(self, reads: ReadStatus, now: float) -> list[Command]:
        """Start what can start, and return all the commands since the last call."""
        flow, budget, outbox = self._flow, self._budget, self._outbox
        if self._forgetting:  # the read service still goes by the last pass's versions
            reads, self._forgetting = reads._replace(find_local=None), False
        flow.reads, flow.now = reads, now
        for supplier in flow.suppliers:
            supplier.serve()
        self._dispatch()
        more = self._admit() > 0
        for supplier in flow.suppliers:
            more |= supplier.fetch()
        if self.scouting:
            self.scouting.advance(reads.capacity)
        if more:
            outbox.add(AdvanceAgain())
        if claims := self.ledger.finished_claims:
            outbox.add(ReleaseClaims(claims.copy()))
            claims.clear()
        if (pace := self._next_pace()) != self._pace:
            self._pace = pace
            outbox.add(pace)
        self._meter.peak_held_bytes = max(self._meter.peak_held_bytes, budget.held)
        # A read is charged long before its reply takes a buffer, and is to find one with pages.
        in_use = min(budget.held, self._allocator.used)
        # Chunks and blocks are outside the budget, and one that is freed must not evict all else.
        outside = self._allocator.used - in_use
        keep = max(budget.limit // 2, budget.limit * 5 // 4 - in_use, outside // 4)
        if self._allocator.idle > keep:
            self._allocator.trim(keep)
        return outbox.take()

    def _dispatch(self) -> None:
        if self.scouting:
            if self._sizing.wanted or self._demanded:  # or else, as DataLoader, run nothing ahead
                self._dispatcher.in_turn(self._available, self._window, self.scouting)
        elif self._producer:
            while self._errands and (free := [w for w in self._available if not w.has_long_task]):
                self._dispatcher.assign(least_loaded(free), self._errands.popleft())
            workers = self._available + self._borrowed  # so that ties go to our own
            self._dispatcher.spread(workers, self._producer)
            for supplier in self._flow.suppliers:
                supplier.dispatch(workers, self._dispatcher.assign)

    def _next_pace(self) -> PaceReads:
        """Hold back later batches' reads if sizes that were guessed have turned out far larger.

        None is held back while workers may be waiting for some, which could be any batch's.
        """
        if self.scouting or self._dispatcher.costs.lazy or self._flow.calls.pages.is_reading:
            return PaceReads(math.inf)
        oldest = self._budget.held > 1.1 * self._budget.limit and self._flow.oldest
        return PaceReads(oldest.priority if oldest else math.inf)

    @property
    def _window(self) -> int:
        """Under `wrap`, how many batches may be with the workers, or made and not yet taken."""
        return self._settings.prefetch_factor * self._sizing.wanted or 1

    def _new_run(self, spec: protocol.RunSpec) -> RunQueue:
        if spec.plan is not None:
            spec.plan.bind(self._for_plans)
        return RunQueue(spec, early=self._validates and not self._settings.reads_on_demand)

    def _admit(self) -> int:
        """Take NEW samples into the pipeline, and say how many."""
        admitted = 0
        while batch := self._batch_to_admit(admitted):
            waiting = batch.count[NEW]
            whole = self.scouting or batch is self._flow.oldest
            count = waiting if whole else min(waiting, self._budget.room())
            if not count:
                break
            first = batch.size - waiting
            self._flow.start(batch.samples[first : first + count])
            admitted += count
        return admitted

    def _batch_to_admit(self, admitted: int) -> Batch | None:
        if newest := self._newest:
            self._budget.expect(newest.size)
            if newest.count[NEW] and not newest.ended:
                return newest
        if self._batches and not self._wants_another_batch(admitted):
            return None
        run = next((run for run in self._runs.values() if run.next_step is not None), None)
        if not run or (step := run.next_step) is None or (indices := run.indices(step)) is None:
            return None
        if run.early and self._has_enough_early(run):
            return None
        run.admit()
        batch = self._newest = self._flow.open(next(self._priorities), run, step, indices)
        if self.scouting:
            self.scouting.admitted(batch)
        return batch

    def _has_enough_early(self, run: RunQueue) -> bool:
        """Whether to read no more of the next pass until this one's batches have been taken.

        What is read early must be checked when its pass begins, and the check of a small file
        costs as much as its read. Unless decoding is the larger cost, that would slow a trainer
        that goes straight on. One that pauses leaves time to read the rest.
        """
        costs, oldest = self._sizing.costs, self._flow.oldest
        if not costs or not oldest or oldest.run is run:
            return False
        if self._flow.suppliers or self._dispatcher.costs.lazy:
            return False
        is_cheap = costs.size < _SMALL_SAMPLE and costs.decode + costs.blocked < 4 * costs.io
        latest = itertools.islice(reversed(self._batches.values()), _EARLY_BATCHES)
        return is_cheap and all(batch.run is run for batch in latest)

    def _wants_another_batch(self, admitted: int) -> bool:
        """Whether to read further ahead. With a hot cache that would only spoil the CPU's own."""
        if self.scouting:
            wanted = self.scouting.wants_more and self._budget.room() > 0
            return len(self._batches) < self._window or (wanted and admitted < _MAX_ADMITTED)
        is_hot = self._flow.reads.cache_is_hot or self._flow.reads_locally
        if is_hot and (admitted or len(self.ledger.dispatchable) > 1):
            return False
        return admitted < min(_MAX_ADMITTED, self._flow.reads.capacity) and self._budget.room() > 0

    # Questions, which change nothing.

    def activity(self, slot: int) -> Activity:
        worker = self._workers[slot]
        if worker.requests:
            return Activity.AWAITING_STORAGE
        return Activity.WORKING if worker.tasks else Activity.IDLE

    def unchecked(self) -> int:
        """How many batches are finished, and held back until their files have been checked."""
        return len(self._flow.unchecked)

    def unread(self) -> list[Sample]:
        """The samples of the oldest batch that are with the read service."""
        oldest = self._flow.oldest
        return [s for s in oldest.samples if s.state is READING] if oldest else []

    def describe_work(self, slot: int, heartbeat: Heartbeat) -> str | None:
        """What a worker is computing, for the warning about a long wait."""
        worker = self._workers[slot]
        task = None if worker.requests else worker.tasks.get(heartbeat.task)
        return task.describe(heartbeat.place_in_task) if task else None

    def describe_errand(self) -> str | None:
        """Likewise, the oldest task that is with a borrowed worker."""
        tasks = {key: task for worker in self._borrowed for key, task in worker.tasks.items()}
        return f"{tasks[min(tasks)].describe(WHOLE_TASK)}, in an actor" if tasks else None


def _retry(task: Task, place: int | None, how: str) -> None:
    """A task's worker has ended. Charge what it was doing at `place`, if that was this task."""
    suspects = () if place is None else task.suspects(place)
    for suspect in suspects:
        suspect.crashes += 1
    task.retry([each for each in suspects if each.crashes >= each.most_crashes], how)
