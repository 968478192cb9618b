"""Decides what the pipeline does next: events in, commands out.

    admit --> [look up] --> read --> decode --> collate --> deliver
              (a worker)   (ReadService)  (workers)         (trainer)

It is plain synchronous code, with no socket, loop or clock. An event only changes state. `advance`
then starts whatever can start, oldest batch first and within the budget, and returns the commands.
The states and their transitions are in state.py, and those of blocks of records in
record_blocks.py.
"""

import enum
import itertools
import math
from collections.abc import Sequence
from typing import Any

from asyncload._errors import show
from asyncload._ipc import protocol
from asyncload._ipc.arena import WHOLE_TASK, Allocator, Block, Heartbeat
from asyncload._ipc.protocol import ALL_SAMPLES, ENTRY_GONE, Failure, ItemFailure, Region, Written
from asyncload._pipeline.commands import (
    AdvanceAgain,
    Answered,
    Command,
    ForgetVersions,
    Outbox,
    PaceReads,
    ReadDone,
    ReadEvent,
    ReadFailed,
    ReadGrew,
    ReadRequest,
    ReadStatus,
    ReleaseClaims,
    Tables,
    TellTrainer,
)
from asyncload._pipeline.dispatch import (
    BUSY,
    TASKS_EACH,
    DispatchPolicy,
    ReadAhead,
    ReadOnDemand,
    least_loaded,
)
from asyncload._pipeline.record_blocks import ExtentRead, RecordBlocks
from asyncload._pipeline.scouting import Scouting
from asyncload._pipeline.sizing import Budget, Sizing
from asyncload._pipeline.state import (
    CLOSED,
    COLLATING,
    DECODED,
    DECODING,
    DROPPED,
    FAILED,
    LOADING,
    LOOKING_UP,
    NEEDS_COLLATE,
    NEEDS_INDICES,
    NEEDS_LOOKUP,
    NEW,
    READING,
    READY,
    SENT,
    Batch,
    BatchState,
    Ledger,
    RunQueue,
    Sample,
    Task,
    TaskKind,
    WorkerLoad,
)
from asyncload._pipeline.unchecked import BatchCheck, UncheckedBatches
from asyncload._pipeline.worker_requests import (
    BlockReads,
    FileSizes,
    SharedRead,
    StorageRequest,
    WorkerRequest,
)
from asyncload._report.meter import Meter
from asyncload._sources.table import Span

# The slot of the trainer, when there are no workers and it acts as one.
HOST_SLOT = -1

_MAX_ADMITTED = 512  # in one `advance`; more would keep the loop from its sockets
_LOOKUP_SIZE = 64
# Workers that must end on a sample, or on a batch outside any sample, before it is blamed. Once
# may be chance, such as the kernel killing for memory.
_SAMPLE_CRASHES = 2
_BATCH_CRASHES = 3
_MIN_LEAPS = 64  # that a search for a substitute takes to go round an epoch
# Shared memory that goes unused for both of these is left over from a peak.
_SWEEP_BATCHES = 4
_SWEEP_SECONDS = 4.0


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
        self.ledger = Ledger(budget, allocator)
        self._settings = settings
        self._tables = tables
        self._allocator = allocator
        self._budget = budget
        self._sizing = sizing
        self._meter = meter
        self._keeps_decoded = settings.cache_decoded is not None
        needs_lookup = tables.spans is None or self._keeps_decoded
        self._policy: DispatchPolicy = ReadAhead(needs_lookup=needs_lookup)
        self._producer: protocol.ProducerInfo | None = None  # `None` while code is loading

        self._runs: dict[int, RunQueue] = {}
        self._batches: dict[tuple[int, int], Batch] = {}  # by run and step, oldest first
        self._newest: Batch | None = None  # the only one that may have NEW samples
        self._delivered: dict[int, Block] = {}  # batches that the trainer holds, by offset
        self._workers = {HOST_SLOT: WorkerLoad(HOST_SLOT)}  # by slot, until reaped
        self._available: list[WorkerLoad] = []  # those that can take a task
        self._priorities = itertools.count()
        self._task_ids = itertools.count()

        self._outbox = Outbox()
        self._blocks = BlockReads(allocator, self._outbox)
        self._sizes = FileSizes(may_ask=bool(settings.cache_validate))
        self.scouting: Scouting | None = None  # under `wrap`, and only there
        if settings.reads_on_demand:
            no_scouts = settings.no_scouts if sizing.wanted else "num_workers is 0"
            self.scouting = Scouting(no_scouts, self._outbox, self._blocks, self._sizes, budget)
        self._epochs_set: list[int] = []  # since the code was loaded
        self._demanded = False  # the trainer is waiting for the oldest batch
        self._validates = bool(settings.cache_validate)  # at the next `Begin`
        self._pace = PaceReads(math.inf, 0)
        self._reads = ReadStatus(0, 0, 0.0, False)
        self._records: RecordBlocks | None = None
        if tables.has_records and tables.spans:
            shared = self.ledger, budget, allocator, self._outbox, meter
            self._records = RecordBlocks(tables.spans, *shared, settings.cache_folders)
        self._unchecked = UncheckedBatches(self._outbox, self._records)
        self._may_start_work = False  # false while the only events are a worker's own reads
        self._now = 0.0  # when the event in hand happened
        self._swept_batch, self._swept_at = 0, 0.0
        self.workers_ready_at = 0.0

    # Events from the trainer.

    def want(self, message: protocol.Want) -> None:
        self._may_start_work = True
        runs = [self._runs[r] if isinstance(r, int) else self._new_run(r) for r in message.runs]
        self._runs = {run.id: run for run in runs}
        for batch in [b for b in self._batches.values() if b.run.id not in self._runs]:
            self._close(batch)
        if self._records:
            self._records.want(runs)

    def begin(self, message: protocol.Begin) -> None:
        self._may_start_work = True
        run = self._runs[message.run]
        run.begun, run.early, self._demanded = True, False, False
        if not self._validates:
            return
        if self._settings.cache_validate == "run":
            self._validates = False
            for later in self._runs.values():
                later.early = False
        self._outbox.add(ForgetVersions(message.trusts_listing, *self._files_ahead(run)))
        self._blocks.begin()
        if self.scouting:
            self.scouting.check_all(self._now)
        self._unchecked.begin(self._batches.values())

    def _files_ahead(self, run: RunQueue) -> tuple[int, int | None]:
        """About how many cached files a pass has, and how many its first batch has, if known."""
        if self._settings.reads_on_demand or not (run.plan and run.plan.stop):
            return 0, None
        size, first = len(run.plan.batch(0).indices), self._oldest()
        samples = run.plan.stop * size if self._settings.cache_folders and not self._records else 0
        return samples, max(size, len(first.early_files) if first else 0)

    def deal(self, message: protocol.Deal) -> None:
        self._may_start_work = True
        self._runs[message.run].deal(message.steps)
        if self._records:
            self._records.dealt(message.run, message.steps)

    def recall(self, message: protocol.Recall) -> None:
        step = self._runs[message.run].recall()
        self._outbox.add(TellTrainer(protocol.Recalled(message.run, step)))

    def feed(self, message: protocol.Feed) -> None:
        self._may_start_work = True
        self._runs[message.run].feed(message)
        for batch in self._batches.values():
            if batch.state is NEEDS_INDICES:
                self._move(batch, LOADING)
                self._substitute(batch)

    def taken(self, message: protocol.Taken, now: float) -> None:
        self._may_start_work = True
        batch = self._batches[message.run, message.step]
        self._close(batch, handed_over=True)
        batch.run.forget(batch.step)
        self._sizing.trainer_waited, self._demanded = message.waited, False
        busy = (self._window + 2) * batch.size if self.scouting else 3 * self._sizing.wanted
        self._budget.handed_over(now, batch.size, self._reads.latency, busy)
        since = batch.priority - self._swept_batch
        if since >= _SWEEP_BATCHES and now - self._swept_at >= _SWEEP_SECONDS:
            self._swept_batch, self._swept_at = batch.priority, now
            self._allocator.sweep()

    def release(self, message: protocol.Release) -> None:
        self._allocator.release([self._delivered.pop(offset) for offset in message.offsets])

    def trainer_waiting(self) -> None:
        self._may_start_work = self._sizing.trainer_waited = self._demanded = True

    def set_epoch(self, message: protocol.SetEpoch) -> None:
        """Tell the workers now, and any successor before its first task."""
        self._epochs_set.append(message.epoch)
        for worker in self._available:
            self._outbox.tell_worker(worker.slot, message)

    # Events from the pool.

    def code_changed(self, producer: protocol.ProducerInfo | None) -> None:
        """The user's code has been loaded, or with `None`, is being replaced."""
        self._may_start_work = True
        self._producer = producer
        if producer and self.scouting:
            self.scouting.start_pass(max(1, self._sizing.wanted))
        if producer is None:
            self.workers_ready_at, self._epochs_set = 0.0, []
            if self._records:
                self._records.code_changed()

    def worker_forked(self, slot: int, worker_id: int | None = None) -> None:
        turn = 0 if worker_id is None else self._sizing.ids.index(worker_id)
        self._workers[slot] = WorkerLoad(slot, turn)

    def worker_ready(self, slot: int, now: float) -> None:
        self._may_start_work = True
        self._available.append(self._workers[slot])
        self.workers_ready_at = self.workers_ready_at or now
        for epoch in self._epochs_set:
            self._outbox.tell_worker(slot, protocol.SetEpoch(epoch))

    def worker_leaving(self, slot: int) -> None:
        """It gets no more tasks. It may still be writing, so what it holds stays until its exit."""
        self._available = [worker for worker in self._available if worker.slot != slot]

    def worker_exited(self, slot: int, last: Heartbeat | None, how: str) -> None:
        """Run its tasks again, but for a sample or batch that has ended too many workers.

        `last` names what it was doing, and is `None` if we ended it because it was not wanted.
        """
        self._may_start_work = True
        self.worker_leaving(slot)
        worker = self._workers.pop(slot)
        self._allocator.release(worker.files_to_copy.values())
        self._outbox.cancel_reads(list(worker.requests))
        worker.requests.clear()
        if self._records:
            self._records.worker_exited(worker, last, how)
        # A crash between samples is charged too, or it could recur for ever.
        if last and last.task not in (*worker.tasks, worker.unpacking):
            last = Heartbeat(next(iter(worker.tasks), last.task), WHOLE_TASK, last.at)
        for task_id, task in worker.tasks.items():
            self._allocator.release(task.files)
            if task.output:
                task.output.release()
            culprit = last.place_in_task if last and last.task == task_id else None
            self._retry(task, culprit, how)

    # Events from a worker.

    def from_worker(self, slot: int, message: protocol.Message, now: float) -> None:
        worker, self._now = self._workers[slot], now
        match message:
            case protocol.Request():
                self._requested(worker, message)
            case protocol.Copied():
                self._allocator.release(
                    [worker.files_to_copy.pop(token) for token in message.tokens]
                )
            case protocol.TaskDone():
                self._task_done(worker, message)
            case protocol.LookedUp():
                self._looked_up(worker.tasks.pop(message.task), message.items)
            case protocol.UnpackDone() if self._records:
                self._may_start_work = True
                busy, blocked, _ = message.times
                self._sizing.record(now, busy, blocked)
                self._meter.worked(
                    "unpack", slot, self._records.unpacked(worker, message), busy, blocked, now
                )
            case protocol.Opened() if self.scouting:
                self.scouting.opened(worker.tasks[message.task].batch, message)
            case protocol.UseAccount() if self.scouting:
                self.scouting.use_account(worker.turn, message, now)
            case protocol.Swallowed():
                if task := worker.tasks.get(message.task):
                    index = task.samples[message.place_in_task].index
                    task.batch.swallowed.append(ItemFailure(index, message.failure))
            case _:
                protocol.unexpected(message)

    # Events from the read service.

    def from_reads(self, events: list[ReadEvent], now: float) -> None:
        self._now = now
        arrived: dict[Batch, list[Sample]] = {}
        sizes = []
        for event in events:
            sample = event.key
            if isinstance(sample, StorageRequest):
                if sample.wanted and not isinstance(event, ReadGrew):
                    sample.finish(event, now, self._outbox)
                else:
                    self._discard(event)
            elif type(sample) is SharedRead:
                self._blocks.finish(event, now)
            elif type(sample) is BatchCheck:
                self._checked(sample, event.value if type(event) is Answered else {})
            elif self._records and type(sample) is ExtentRead:
                self._may_start_work = True
                self._records.read_ended(event, now)
            elif sample.state is not READING:  # dropped since
                self._discard(event)
            elif type(event) is ReadDone:
                _, sample.inputs, size, version, sample.entry, claim, versions = event
                if sample.early:
                    sample.batch.note_early(sample.spans, versions or [version] * len(sample.spans))
                sample.claim = claim or sample.claim
                if size != sample.charge:
                    self.ledger.charge_sample(sample, size)
                sizes.append(size)
                arrived.setdefault(sample.batch, []).append(sample)
            elif type(event) is ReadFailed:
                self._fail_sample(sample, Failure.of(event.error))
            elif type(event) is ReadGrew:
                self.ledger.charge_sample(sample, max(sample.charge, event.size))
            else:
                protocol.unexpected(event)
        if sizes:
            self._may_start_work = True
            self._budget.saw_raw(sum(sizes) // len(sizes), len(sizes))
        for batch, samples in arrived.items():
            if not batch.ended:  # a later event in the list may have failed it
                self.ledger.move_samples(samples, READY)
                self.ledger.note_read(batch, now)

    # Starting work.

    def advance(self, reads: ReadStatus, now: float) -> list[Command]:
        """Start what can start, and return all the commands since the last call."""
        self._reads, self._now = reads, now
        budget, outbox = self._budget, self._outbox
        if self._policy.on_demand and not self._may_start_work:  # most turns, with lazy files
            return outbox.take()
        if self.scouting:
            more = self._admit() > 0
            if self._may_start_work or more:
                self._dispatch_in_turn()
            self.scouting.advance(reads.capacity)
            self._may_start_work = more
        elif self._records:
            self._may_start_work = self._advance_with_records(self._records)
        else:
            self._dispatch(self._available)
            self._may_start_work = self._admit() > 0
        if self._may_start_work:
            outbox.add(AdvanceAgain())
        if claims := self.ledger.finished_claims:
            outbox.add(ReleaseClaims(claims.copy()))
            claims.clear()
        read = 0 if self._reads_on_demand else self.ledger.samples_read
        if (pace := PaceReads(self._horizon(), read)) != self._pace:
            self._pace = pace
            outbox.add(pace)
        self._meter.peak_held_bytes = max(self._meter.peak_held_bytes, budget.held)
        # A read is charged long before its reply takes a block, and is to find one with pages.
        in_use = min(budget.held, self._allocator.used)
        keep = max(budget.limit // 2, budget.limit * 5 // 4 - in_use)
        if self._allocator.idle > keep:
            self._allocator.trim(keep)
        return outbox.take()

    def _advance_with_records(self, records: RecordBlocks) -> bool:
        """Returns whether there may be more to start."""
        for sample, failure in records.serve():
            if sample.state is READING:  # an earlier failure may have ended its batch
                self._fail_sample(sample, failure)
        self._dispatch([worker for worker in self._available if worker.unpacking is None])
        if self._producer:
            records.dispatch(self._available, self._task_ids)
        admitted = self._admit()
        records.fetch(self._oldest(), self._sizing.wanted, self._reads.capacity)
        return admitted > 0 or records.can_serve

    @property
    def _reads_on_demand(self) -> bool:
        """Whether a worker may be waiting for a read, which must then never be held back."""
        return self._policy.on_demand or self.scouting is not None

    @property
    def _window(self) -> int:
        """Under `wrap`, how many batches may be with the workers, or made and not yet taken."""
        return self._settings.prefetch_factor * self._sizing.wanted or 1

    def _oldest(self) -> Batch | None:
        """The batch that the trainer needs first. It proceeds whatever the budget says."""
        return next(iter(self._batches.values()), None)

    def _horizon(self) -> float:
        """Sizes that were guessed may turn out far larger, and then later reads must wait."""
        overdrawn = self._budget.held > 1.1 * self._budget.limit and not self._reads_on_demand
        return oldest.priority if overdrawn and (oldest := self._oldest()) else math.inf

    def _new_run(self, spec: protocol.RunSpec) -> RunQueue:
        if spec.plan is not None:
            spec.plan.bind(self._tables.for_plans)
        return RunQueue(spec, early=self._validates and not self._settings.reads_on_demand)

    def _admit(self) -> int:
        """Take NEW samples into the pipeline, and say how many."""
        admitted = 0
        while batch := self._batch_to_admit(admitted):
            waiting = batch.count[NEW]
            whole = self.scouting or batch is self._oldest()
            count = waiting if whole else min(waiting, self._budget.room())
            if not count:
                break
            first = batch.size - waiting
            self._start(batch.samples[first : first + count])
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
        run.admit()
        batch = self._newest = Batch(next(self._priorities), run, step, indices, self._now)
        self._batches[run.id, step] = batch
        self._meter.batch_admitted(batch.priority)
        if self.scouting:
            self.scouting.admitted(batch)
        return batch

    def _wants_another_batch(self, admitted: int) -> bool:
        """A hot cache has no wait to hide. Reading far ahead would only spoil the CPU's caches."""
        if self.scouting:
            wanted = self.scouting.wants_more and self._budget.room() > 0
            return len(self._batches) < self._window or (wanted and admitted < _MAX_ADMITTED)
        if self._reads.cache_is_hot and (admitted or len(self.ledger.dispatchable) > 1):
            return False
        return admitted < min(_MAX_ADMITTED, self._reads.capacity) and self._budget.room() > 0

    def _start(self, samples: list[Sample]) -> None:
        state, run = READY if self.scouting else self._policy.first_state, samples[0].batch.run
        self.ledger.move_samples(samples, state)
        if state is READING:
            assert self._tables.spans
            found = self._tables.spans.spans([s.index for s in samples], (run.seed, run.epoch))
            if self._records:
                samples = self._records.admitted(samples, found)
            else:
                for sample, spans in zip(samples, found, strict=True):
                    sample.spans = spans
            self._read(samples)

    def _read(self, samples: list[Sample], refill: bool = False) -> None:
        """Ask for the files of samples that have just entered READING."""
        budget, requests = self._budget, self._outbox.reads
        for sample in samples:
            sample.early = sample.batch.run.early
            if self._keeps_decoded:  # the files may not be needed, so the estimate stands
                request = ReadRequest(
                    sample, sample.batch.priority, sample.spans, sample.packed_item, refill
                )
            else:
                request = ReadRequest(sample, sample.batch.priority, sample.spans)
                size = _stated_size(sample.spans)
                if size is not None and size != sample.charge:
                    self.ledger.charge_sample(sample, size)
                    if budget.raw_each is None:
                        budget.saw_raw(size)
            requests.append(request)

    # Giving tasks to workers.

    def _dispatch(self, workers: list[WorkerLoad]) -> None:
        if not (self._producer and workers and self.ledger.dispatchable):
            return
        batches = [batch for _, batch in sorted(self.ledger.dispatchable.items())]
        if self._settings.num_workers == 0:  # the trainer may change its code before the next pass
            batches = [batch for batch in batches if batch.run.begun]
        for batch in batches:  # these unblock other work, so they may join a full worker's queue
            if batch.state is NEEDS_COLLATE:
                self._send_collate(least_loaded(workers), batch)
            while batch.count[NEEDS_LOOKUP]:
                if len((worker := least_loaded(workers)).tasks) > 2 * TASKS_EACH:
                    break
                self._send_lookup(worker, batch)
        for batch in batches:
            if batch.count[READY] and not self._dispatch_decodes(batch, self._producer, workers):
                return

    def _dispatch_in_turn(self) -> None:
        """Under `wrap`: batch k is made whole by worker k mod W, and only once its pass has begun.

        Where a bad sample may call for more tasks, a worker gets its next batch only after those,
        so that the order of its work does not depend on timing.
        """
        if not self._sizing.wanted and not self._demanded:  # as DataLoader, run nothing ahead
            return
        free = {worker.turn: worker for worker in self._available}
        for batch in itertools.islice(self._batches.values(), self._window):
            turn = batch.turn % max(1, self._sizing.wanted)
            if batch.ended or not batch.run.begun or not (worker := free.get(turn)):
                continue
            if batch.state is NEEDS_COLLATE:
                self._send_collate(worker, batch)
            elif batch.count[READY]:
                self._send_decode(worker, batch, batch.count[READY], True)
            if self._settings.on_error != "raise":
                del free[turn]

    def _dispatch_decodes(
        self, batch: Batch, producer: protocol.ProducerInfo, workers: list[WorkerLoad]
    ) -> bool:
        """Returns whether later batches may have a turn."""
        policy = self._policy
        fewest, most = policy.task_sizes(batch.size, len(workers))
        while (ready := batch.count[READY]) and (ready >= fewest or not batch.unread):
            worker = policy.idle_worker(workers)
            worker = worker or policy.worker_with_room(workers, most, self._reads.concurrency)
            if not worker:
                return False
            decoding = self.ledger.count[DECODING]
            if batch is not self._oldest() and not self._budget.may_decode(decoding):
                return False
            count = most if ready - most >= fewest / 2 else ready  # leave no scrap behind
            self._send_decode(worker, batch, count, producer.default_collate)
        return True

    def _send_lookup(self, worker: WorkerLoad, batch: Batch) -> None:
        samples = self.ledger.dequeue(batch, NEEDS_LOOKUP, _LOOKUP_SIZE, LOOKING_UP)
        task_id, run = self._assign(worker, Task(TaskKind.LOOKUP, batch, samples)), batch.run
        positions, indices = [s.position for s in samples], [s.index for s in samples]
        self._outbox.tell_worker(
            worker.slot, protocol.LookupTask(task_id, run.seed, run.epoch, positions, indices)
        )

    def _send_decode(self, worker: WorkerLoad, batch: Batch, count: int, may_collate: bool) -> None:
        samples = self.ledger.dequeue(batch, READY, count, DECODING)
        whole = len(samples) == batch.size == len(batch.samples)
        if whole:
            samples = list(batch.samples)  # in their order, not that of their arrival
        task = Task(TaskKind.DECODE, batch, samples)
        worker.samples += len(samples)
        blocks = [block for sample in samples for block in sample.inputs]
        answers, task.files = self.scouting.answers(batch) if self.scouting else ({}, [])
        message = protocol.DecodeTask(
            id=self._assign(worker, task),
            seed=batch.run.seed,
            epoch=batch.run.epoch,
            positions=[sample.position for sample in samples],
            indices=[sample.index for sample in samples],
            inputs=protocol.Inputs(
                offsets=[block.offset for block in blocks],
                sizes=[block.size for block in blocks],
                ends=[0, *itertools.accumulate([len(sample.inputs) for sample in samples])],
            ),
            packed_items=[sample.packed_item for sample in samples],
            entries=[sample.entry for sample in samples],
            collate=whole and may_collate,
            output=self._allocate_output(task, self._budget.guess_output(len(samples))),
            run=batch.run.id,
            answers=answers,
        )
        self._outbox.tell_worker(worker.slot, message)

    def _send_collate(self, worker: WorkerLoad, batch: Batch) -> None:
        self._move(batch, COLLATING)
        samples = good = [sample for sample in batch.samples if sample.state is DECODED]
        if self._settings.on_error == "replace" and len(good) < batch.size:
            gaps = [sample if sample.state is DECODED else None for sample in batch.samples]
            samples = replace_bad(gaps)[: batch.size]
        task = Task(TaskKind.COLLATE, batch, samples)
        message = protocol.CollateTask(
            id=self._assign(worker, task),
            seed=batch.run.seed,
            epoch=batch.run.epoch,
            position=batch.samples[0].position,
            parts=[Region(part.offset, part.size) for part in batch.parts],
            part_of=[sample.part for sample in samples],
            index_in_part=[sample.index_in_part for sample in samples],
            output=self._allocate_output(task, batch.charge * len(samples) // len(good)),
        )
        self._outbox.tell_worker(worker.slot, message)

    def _assign(self, worker: WorkerLoad, task: Task) -> int:
        task_id = next(self._task_ids)
        worker.tasks[task_id] = task
        return task_id

    def _allocate_output(self, task: Task, size: int) -> Region:
        """Too large costs nothing, as untouched pages are not backed. Too small, it is regrown."""
        task.output = self._allocator.allocate(size + 4096)
        return Region(task.output.offset, task.output.capacity)

    # A task's end.

    def _looked_up(self, task: Task, items: list[protocol.LookedUpItem | Failure]) -> None:
        self._may_start_work = True
        failures = {}
        for index, (sample, item) in enumerate(zip(task.samples, items, strict=True)):
            if isinstance(item, Failure):
                failures[index] = item
            else:
                sample.spans, sample.packed_item = item
        if not task.batch.ended:
            good = [sample for index, sample in enumerate(task.samples) if index not in failures]
            self.ledger.move_samples(good, READING)
            self._read(good)
        self._settle_rest(task, failures)

    def _task_done(self, worker: WorkerLoad, done: protocol.TaskDone) -> None:
        self._may_start_work = True
        task = worker.tasks.pop(done.task)
        batch, output, outcome = task.batch, task.output, done.outcome
        assert output
        if task.kind is TaskKind.DECODE:
            worker.samples -= len(task.samples)
        if self.scouting and task.kind is TaskKind.DECODE:
            done = self._wrapped_task_done(self.scouting, task, done)
        self._measure(worker, task, done)
        if batch.ended or not isinstance(outcome, Written):
            output.release()
            if not batch.ended:
                assert isinstance(outcome, Failure)
                self._fail_batch(batch, outcome)
        else:
            output.size = outcome.size
            if task.kind is TaskKind.DECODE:
                self._keep_decoded(task, done.failures, None if outcome.is_batch else output)
            if outcome.is_batch:
                self._deliver(batch, output, len(task.samples))
        if task.kind is TaskKind.COLLATE:
            self.ledger.free_parts(batch)
        else:
            self._settle_rest(task, done.failures)

    def _wrapped_task_done(
        self, scouting: Scouting, task: Task, done: protocol.TaskDone
    ) -> protocol.TaskDone:
        """Free its files. With no scouts its waits count as blocked, which more workers hide."""
        busy, blocked, decoding = done.times
        self._allocator.release(task.files)
        scouting.worked(decoding / len(task.samples))
        read_at, waited = scouting.close(task.batch), task.seconds_waited
        if not task.batch.ended:
            self.ledger.note_read(task.batch, self._now if waited > busy / 4 else read_at)
        if not scouting.no_scouts:
            return done
        return done._replace(times=protocol.TaskTimes(busy + waited, blocked + waited, decoding))

    def _keep_decoded(self, task: Task, failures: dict[int, Failure], part: Block | None) -> None:
        good = task.samples
        if part:
            number = self.ledger.add_part(task.batch, part)
            for index, sample in enumerate(good):
                sample.part, sample.index_in_part = number, index
        if failures:
            good = [sample for index, sample in enumerate(good) if index not in failures]
        self.ledger.move_samples(good, DECODED)

    def _settle_rest(self, task: Task, failures: dict[int, Failure]) -> None:
        """Deal with the samples that an answered task has not moved on, and then its batch."""
        batch = task.batch
        for index, failure in sorted(failures.items()):
            if batch.ended:
                break
            if failure == ENTRY_GONE:
                self.ledger.move_samples([task.samples[index]], READING)
                self._read([task.samples[index]], refill=True)
            else:
                self._fail_sample(task.samples[index], failure)
        if batch.ended:
            held = LOOKING_UP if task.kind is TaskKind.LOOKUP else DECODING
            self.ledger.move_samples([s for s in task.samples if s.state is held], DROPPED)
        else:
            self._check_batch(batch)

    def _retry(self, task: Task, culprit: int | None, how: str) -> None:
        """Put back the task of a dead worker, which was on sample `culprit` of it, if on any."""
        batch = task.batch
        if culprit == WHOLE_TASK and not batch.ended:
            batch.crashes += 1
            if batch.crashes == _BATCH_CRASHES:
                reason = f"three workers ended on this batch; the last {how}"
                self._fail_batch(batch, Failure("making a batch", reason))
        if task.kind is TaskKind.COLLATE:
            if batch.ended:
                self.ledger.free_parts(batch)
            else:
                self._move(batch, NEEDS_COLLATE)
            return
        failures = {}
        blamed = [] if culprit in (None, WHOLE_TASK) else [culprit or 0]
        for place in range(len(task.samples)) if culprit == ALL_SAMPLES else blamed:
            task.samples[place].crashes += 1
            if task.samples[place].crashes == _SAMPLE_CRASHES:
                reason = f"two workers ended on this sample; the second {how}"
                stage = "the source" if task.kind is TaskKind.LOOKUP else "decode"
                failures[place] = Failure(stage, reason)
        if not batch.ended:
            again = [sample for index, sample in enumerate(task.samples) if index not in failures]
            self.ledger.move_samples(again, NEEDS_LOOKUP if task.kind is TaskKind.LOOKUP else READY)
        self._settle_rest(task, failures)

    def _measure(self, worker: WorkerLoad, task: Task, done: protocol.TaskDone) -> None:
        busy, blocked, decoding = done.times
        count = len(task.samples)
        task.batch.busy += busy
        self._sizing.record(self._now, busy, blocked)
        self._meter.worked(task.kind.value, worker.slot, count, busy, blocked, self._now)
        good = count - len(done.failures)
        if task.kind is TaskKind.DECODE and isinstance(done.outcome, Written) and good:
            self._budget.saw_decoded(done.outcome.size, good)
            self._policy.record(task, decoding)
            if self._keeps_decoded:
                hits = sum(bool(s.entry and s.entry.exists) for s in task.samples)
                self._meter.cache_use(task.batch.priority).decoded_hits += hits

    # Bad samples.

    def _fail_sample(self, sample: Sample, failure: Failure) -> None:
        self._may_start_work = True
        sample.failure = failure = failure._replace(url=failure.url or sample.url)
        self.ledger.move_samples([sample], FAILED)
        if self._settings.on_error == "raise" or not failure.tolerable:
            self._deliver(sample.batch, error=ItemFailure(sample.index, failure))
        else:
            self._check_batch(sample.batch)

    def _fail_batch(self, batch: Batch, failure: Failure) -> None:
        """Report a failure that belongs to no one sample."""
        items = ", ".join(str(sample.index) for sample in batch.samples[: min(8, batch.size)])
        summary = f"{failure.summary} (in the batch of items {items}{', ...' * (batch.size > 8)})"
        failure = failure._replace(summary=summary, url=failure.url or batch.samples[0].url)
        self._deliver(batch, error=ItemFailure(None, failure))

    def _check_batch(self, batch: Batch) -> None:
        """Move a batch on if the last of its samples has just finished."""
        if batch.state is not LOADING or batch.unfinished:
            return
        if batch.count[DECODED]:
            self._move(batch, NEEDS_COLLATE)
        elif self._settings.omit_bad_batches:
            self._deliver(batch)
        else:
            self._substitute(batch)

    def _substitute(self, batch: Batch) -> None:
        """Nothing in the batch is good, so try the next sample of this rank's order."""
        run, (step, at) = batch.run, batch.last_substitute
        found, at = run.indices(step), at + 1
        failures = [sample.failure for sample in batch.samples]
        if run.plan and failures[-1] and failures[-1].shared:
            # Its neighbours are likely in the same bad block, which may have millions.
            leap = max(1, min(batch.steps_searched, run.plan.stop // _MIN_LEAPS))
            batch.steps_searched = min(run.plan.stop, batch.steps_searched + leap)
            step, at = (batch.step + batch.steps_searched) % run.plan.stop, 0
            found = run.indices(step)
        elif found and at >= len(found.indices):
            step, at = run.following(step), 0
            found = run.indices(step)
            batch.steps_searched += 1
        tried = sum(not (failure and failure.shared) for failure in failures)
        if found is None and run.stop is None:
            self._move(batch, NEEDS_INDICES)
            self._outbox.add(TellTrainer(protocol.NeedIndices(run.id, batch.step, step)))
        elif not found or step == batch.step or tried > self._settings.max_errors:
            first = batch.samples[0]
            assert first.failure
            summary = f"{first.failure.summary} (and no good sample was found to stand in for it)"
            failure = first.failure._replace(summary=summary)
            self._deliver(batch, error=ItemFailure(first.index, failure))
        else:
            batch.last_substitute = step, at
            self._start([self.ledger.add_substitute(batch, found.positions[at], found.indices[at])])

    # A batch's end.

    def _deliver(
        self,
        batch: Batch,
        block: Block | None = None,
        samples: int = 0,
        error: ItemFailure | None = None,
    ) -> None:
        own = batch.samples[: batch.size] if batch.count[FAILED] else []
        read_at = batch.read_at or 0.0
        if self._policy.on_demand:  # its reads are inside its tasks, so go by idle workers
            read_at = self._now if self._sizing.use < BUSY else 0.0
        delivery = protocol.Delivery(
            run=batch.run.id,
            step=batch.step,
            batch=Region(block.offset, block.size) if block else None,
            samples=samples,
            error=error,
            passed_over=[ItemFailure(s.index, s.failure) for s in own if s.failure],
            swallowed=batch.swallowed,
            admitted_at=batch.admitted_at,
            workers_ready_at=self.workers_ready_at,
            read_at=read_at,
            busy=batch.busy,
            workers=self._sizing.wanted,
        )
        self._unchecked.deliver(batch, delivery)
        self._move(batch, SENT)
        if block:
            self._delivered[block.offset] = block
            self.ledger.charge_batch(batch, block.size)

    def _checked(self, check: BatchCheck, versions: dict[str, str]) -> None:
        """If what was read ahead for a batch is in doubt, make it again, in the same place."""
        if not (old := self._unchecked.finish(check, versions, self._now)):
            return
        self._may_start_work = True
        self._retire(old, handed_over=False)
        indices = old.run.indices(old.step)
        assert indices
        batch = Batch(old.priority, old.run, old.step, indices, self._now)
        self._batches[old.run.id, old.step] = batch
        self._meter.batch_admitted(batch.priority)
        self._start(batch.samples.copy())

    def _close(self, batch: Batch, handed_over: bool = False) -> None:
        del self._batches[batch.run.id, batch.step]
        self._retire(batch, handed_over)

    def _retire(self, batch: Batch, handed_over: bool) -> None:
        self._meter.batch_closed(batch.priority, handed_over)
        if (held := self._unchecked.drop(batch)) and held.batch:
            self._delivered.pop(held.batch.offset).release()
        self._move(batch, CLOSED)

    def _move(self, batch: Batch, state: BatchState) -> None:
        """Change a batch's state. If that ends it, call off what is still being done for it."""
        had_ended = batch.ended
        if dropped := self.ledger.move_batch(batch, state):
            self._outbox.cancel_reads(dropped)
        if batch.ended and self.scouting:
            self.scouting.close(batch)
        if batch.ended and not had_ended and batch.count[DECODING] and self._policy.on_demand:
            for worker in self._workers.values():
                for task_id, task in worker.tasks.items():
                    if task.batch is batch:
                        self._outbox.tell_worker(worker.slot, protocol.Cancel(task_id))

    # What workers ask for.

    def _requested(self, worker: WorkerLoad, request: protocol.Request) -> None:
        token, task_id, call = request
        task = None if task_id is None else worker.tasks.get(task_id)
        if isinstance(call, protocol.GrowOutput):
            assert task and task.output
            task.output.release()
            self._outbox.tell_worker(
                worker.slot, protocol.Reply(token, self._allocate_output(task, call.size))
            )
            return
        if type(call) is protocol.ReadBlocks and not self._reads_on_demand:
            self._policy = ReadOnDemand(self._budget, self._sizing, self._policy.first_state)
            self._may_start_work = True
        if isinstance(call, protocol.PlaceRecords):
            assert self._records
            place = self._records.place(worker, call.size)
            self._outbox.tell_worker(worker.slot, protocol.Reply(token, place))
            return
        # A worker that blocks on a read must not wait behind the horizon.
        priority = task.batch.priority if task and self._reads_on_demand else -1
        asked = WorkerRequest(worker, request, priority, self._now)
        if self.scouting:
            self.scouting.request(asked, self._now)
        elif type(call) is protocol.ReadBlocks:
            self._blocks.start(asked, call, priority, self._now)
        else:
            asked.start(self._sizes, self._outbox)

    def _discard(self, event: ReadEvent) -> None:
        if isinstance(event, ReadDone):
            self._allocator.release(event.blocks)
            if event.claim:
                self.ledger.finished_claims.append(event.claim)

    # Questions, which change nothing.

    def activity(self, slot: int) -> Activity:
        worker = self._workers[slot]
        if worker.requests:
            return Activity.AWAITING_STORAGE
        return Activity.WORKING if worker.tasks or worker.unpacking is not None else Activity.IDLE

    def unchecked(self) -> int:
        """How many batches are finished, and held back until their files have been checked."""
        return len(self._unchecked)

    def unread(self) -> list[Sample]:
        """The samples of the oldest batch that are with the read service."""
        oldest = self._oldest()
        return [s for s in oldest.samples if s.state is READING] if oldest else []

    def describe_work(self, slot: int, heartbeat: Heartbeat) -> str | None:
        """What a worker is computing, for the warning about a long wait."""
        worker = self._workers[slot]
        if self._records and heartbeat.task == worker.unpacking:
            return self._records.describe_work(heartbeat.task)
        if worker.requests or not (task := worker.tasks.get(heartbeat.task)):
            return None
        if heartbeat.place_in_task in (WHOLE_TASK, ALL_SAMPLES):
            return "a worker that is making a batch"
        sample = task.samples[heartbeat.place_in_task]
        return f"decode of item {sample.index} {show(sample.url or '')}".rstrip()


def _stated_size(spans: Sequence[Span]) -> int | None:
    """The bytes in these spans, if the source says."""
    total = 0
    for _, start, length, size, _, _ in spans:
        if length is None:
            if size is None:
                return None
            length = max(0, size - start)
        total += length
    return total


def replace_bad(samples: list[Any]) -> list[Any]:
    """Put in each `None`'s place the next good entry, going round at the end."""
    following = next(sample for sample in samples if sample is not None)
    result = []
    for sample in reversed(samples):
        following = following if sample is None else sample
        result.append(following)
    return result[::-1]
