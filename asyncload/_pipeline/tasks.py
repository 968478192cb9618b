"""The tasks that make a batch, and the choice of each one's size and worker.

    Lookup --> (the sample's reads) --> Decoding --> Collation

Each kind knows its message, its answer, and what to do if its worker dies: see `Task`. Any other
kind belongs to a `Supplier`. This is part of the scheduler: plain synchronous code.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from asyncload._errors import show
from asyncload._ipc import protocol
from asyncload._ipc.arena import WHOLE_TASK, Buffer
from asyncload._ipc.protocol import (
    ALL_SAMPLES,
    ENTRY_GONE,
    Answers,
    Failure,
    ItemFailure,
    Region,
    TaskDone,
    TaskTimes,
    Written,
)
from asyncload._pipeline.batches import BatchFlow
from asyncload._pipeline.commands import TellTrainer
from asyncload._pipeline.loans import errand_for
from asyncload._pipeline.scouting import Scouting
from asyncload._pipeline.sizing import BUSY, blend
from asyncload._pipeline.state import (
    COLLATING,
    DECODED,
    DECODING,
    DROPPED,
    LOOKING_UP,
    NEEDS_COLLATE,
    NEEDS_LOOKUP,
    READING,
    READY,
    Batch,
    Sample,
    SampleState,
    Suspect,
    Task,
    WorkerLoad,
)

_LOOKUP_SIZE = 64
_TASKS_EACH = 2  # one running and one waiting, so that a worker never waits for a message

# Seconds of decoding.
_MIN_TASK = 0.004  # a shorter task is mostly messaging
_MAX_TASK = 0.03  # a longer one keeps the oldest batch from idle workers
_WHOLE_BATCH = 0.01  # a quicker batch is not split, which saves a task and a copy to collate it
_SLOW_SAMPLE = 0.1  # behind one of these, a queued task could wait while another worker is idle
_QUEUED = 0.05  # a busy loop may not come round for this long, so quick tasks are queued to last
_QUEUED_AFAR = 0.25  # and a borrowed worker's, to last while its answer and the next task travel
_MAX_TASKS_EACH = 16

# The samples of a task that reads on demand all hold their memory until the last is done.
_MIN_PARKED_TASK = 4
_PARKED_TASK_BYTES = 4_000_000
_PARKED_TASK_SECONDS = 0.07
_LAZY_TASKS = 256  # after so many in a row have read no page, lazy files are not expected


class BatchTask(Task):
    """A task for some samples of one batch."""

    batch: Batch
    stage: str  # what a crash on one of its samples is reported as
    queued: SampleState  # where its samples wait for a worker,
    held: SampleState  # and their state while it has them

    def __init__(self, flow: BatchFlow, batch: Batch, samples: list[Sample]) -> None:
        self.flow = flow
        self.batch = batch
        self.samples = samples
        self.size = len(samples)
        self.output: Buffer | None = None

    def grow_output(self, size: int) -> Region:
        """Replace its output. Room to spare costs nothing, as untouched pages are not backed."""
        if self.output:
            self.output.release()
        self.output = self.flow.allocator.allocate(size + 4096)
        return Region(self.output.offset, self.output.capacity)

    def suspects(self, place: int) -> Sequence[Suspect]:
        if place == WHOLE_TASK:
            return [self.batch]
        return self.samples if place == ALL_SAMPLES else [self.samples[place]]

    def retry(self, guilty: Sequence[Suspect], how: str) -> None:
        if self.output:
            self.output.release()
        if self.batch in guilty and not self.batch.ended:
            reason = f"three workers ended on this batch; the last {how}"
            self.flow.fail_batch(self.batch, Failure("making a batch", reason))
        self._put_back(guilty, how)

    def describe(self, place: int) -> str:
        if place in (WHOLE_TASK, ALL_SAMPLES):
            return "a worker that is making a batch"
        sample = self.samples[place]
        return f"decode of item {sample.index} {show(sample.url or '')}".rstrip()

    def _put_back(self, guilty: Sequence[Suspect], how: str) -> None:
        failure = Failure(self.stage, f"two workers ended on this sample; the second {how}")
        failures = {at: failure for at, sample in enumerate(self.samples) if sample in guilty}
        if not self.batch.ended:
            self.flow.ledger.move_samples(self._good(failures), self.queued)
        self._settle(failures)

    def _good(self, failures: dict[int, Failure]) -> list[Sample]:
        if not failures:
            return self.samples
        return [sample for at, sample in enumerate(self.samples) if at not in failures]

    def _settle(self, failures: dict[int, Failure]) -> None:
        """Deal with the samples that it has not moved on, and then with its batch."""
        flow, batch = self.flow, self.batch
        for at, failure in sorted(failures.items()):
            if batch.ended:
                break
            if failure == ENTRY_GONE:
                flow.found_cold()
                flow.ledger.move_samples([self.samples[at]], READING)
                flow.read([self.samples[at]], refill=True)
            else:
                flow.fail_sample(self.samples[at], failure)
        if batch.ended:
            flow.ledger.move_samples([s for s in self.samples if s.state is self.held], DROPPED)
        else:
            flow.check_batch(batch)

    def _written(self, outcome: Written | Failure | None) -> Buffer | None:
        """Its output, if that is of use. If not, free it, and fail the batch if it is open."""
        output = self.output
        assert output
        if isinstance(outcome, Written) and not self.batch.ended:
            output.size = outcome.size
            return output
        output.release()
        if not self.batch.ended:
            assert isinstance(outcome, Failure)
            self.flow.fail_batch(self.batch, outcome)
        return None


class Lookup(BatchTask):
    """Finds the files of items that only user code can produce."""

    name, stage, queued, held = "lookup", "the source", NEEDS_LOOKUP, LOOKING_UP

    def __init__(self, flow: BatchFlow, batch: Batch) -> None:
        samples = flow.ledger.dequeue(batch, NEEDS_LOOKUP, _LOOKUP_SIZE, LOOKING_UP)
        super().__init__(flow, batch, samples)

    def message(self, task_id: int) -> protocol.LookupTask:
        run, samples = self.batch.run, self.samples
        positions, indices = [s.position for s in samples], [s.index for s in samples]
        return protocol.LookupTask(task_id, run.seed, run.epoch, positions, indices)

    def finish(self, done: TaskDone) -> None:
        failures = {}
        for at, (sample, item) in enumerate(zip(self.samples, done.outcome, strict=True)):
            if isinstance(item, Failure):
                failures[at] = item
            else:
                sample.spans, sample.packed_item = item
        if not self.batch.ended:
            good = self._good(failures)
            self.flow.ledger.move_samples(good, READING)
            self.flow.read(good)
        self._settle(failures)


class Decoding(BatchTask):
    """Decodes some READY samples. If they are a whole batch, it may collate them too."""

    name, stage, queued, held = "decode", "decode", READY, DECODING

    def __init__(
        self, flow: BatchFlow, batch: Batch, count: int, costs: "DecodeCosts", *, may_collate: bool
    ) -> None:
        samples = flow.ledger.dequeue(batch, READY, count, DECODING)
        whole = len(samples) == batch.size == len(batch.samples)
        # A whole batch goes in its own order, not that of its samples' arrival.
        super().__init__(flow, batch, list(batch.samples) if whole else samples)
        self.load = self.size
        self.read_pages = False
        self._costs = costs
        self._collates = whole and may_collate
        self._answers: Answers = {}

    def message(self, task_id: int) -> protocol.DecodeTask:
        run, samples = self.batch.run, self.samples
        buffers = [buffer for sample in samples for buffer in sample.inputs]
        return protocol.DecodeTask(
            id=task_id,
            seed=run.seed,
            epoch=run.epoch,
            positions=[sample.position for sample in samples],
            indices=[sample.index for sample in samples],
            inputs=protocol.Inputs(
                offsets=[buffer.offset for buffer in buffers],
                sizes=[buffer.size for buffer in buffers],
                ends=[0, *itertools.accumulate([len(sample.inputs) for sample in samples])],
            ),
            packed_items=[sample.packed_item for sample in samples],
            entries=[sample.entry for sample in samples],
            collate=self._collates,
            output=self.grow_output(self.flow.budget.guess_output(self.size)),
            run=run.id,
            answers=self._answers,
            local=[sample.local for sample in samples],
        )

    def hear(self, message: protocol.Message) -> None:
        if not isinstance(message, protocol.ReadLocally):
            protocol.unexpected(message)
        self.flow.meter.read_locally(self.batch.priority, message)
        if message.from_disk:
            self.flow.found_cold()

    def asked_for_pages(self) -> None:
        self.read_pages = self.batch.read_lazily = True
        self._costs.expect_lazy_files()

    def finish(self, done: TaskDone) -> None:
        flow, batch = self.flow, self.batch
        if isinstance(done.outcome, Written) and len(done.failures) < self.size:
            self._measure(done)
        if output := self._written(done.outcome):
            if not done.outcome.is_batch:
                number = flow.ledger.add_part(batch, output)
                for at, sample in enumerate(self.samples):
                    sample.part, sample.index_in_part = number, at
            flow.ledger.move_samples(self._good(done.failures), DECODED)
            if done.outcome.is_batch:
                flow.deliver(batch, output, self.size)
        self._settle(done.failures)

    def _measure(self, done: TaskDone) -> None:
        self.flow.budget.saw_decoded(done.outcome.size, self.size - len(done.failures))
        self._costs.learn(self, done.times.decoding)
        if self.flow.keeps_decoded:
            hits = sum(bool(s.entry and s.entry.exists) for s in self.samples)
            self.flow.meter.cache_use(self.batch.priority).decoded_hits += hits


class WrappedDecoding(Decoding):
    """Under `wrap`: runs the dataset on all of a batch's samples, with what the scouts fetched."""

    def __init__(
        self, flow: BatchFlow, batch: Batch, costs: "DecodeCosts", scouting: Scouting
    ) -> None:
        super().__init__(flow, batch, batch.count[READY], costs, may_collate=True)
        self._scouting = scouting
        self._answers, self._files = scouting.answers(batch)

    def more_answers(self) -> Answers:
        answers, files = self._scouting.answers(self.batch, only_new=True)
        self._files += files
        return answers

    def hear(self, message: protocol.Message) -> None:
        match message:
            case protocol.Opened():
                self._scouting.opened(self.batch, message)
            case protocol.Swallowed():
                index = self.samples[message.place_in_task].index
                self.batch.swallowed.append(ItemFailure(index, message.failure))
            case _:
                protocol.unexpected(message)

    def times(self, measured: TaskTimes) -> TaskTimes:
        """With no scouts its waits count as blocked, which more workers would hide."""
        waited = self.seconds_waited if self._scouting.no_scouts else 0.0
        return TaskTimes(measured.busy + waited, measured.blocked + waited, measured.decoding)

    def finish(self, done: TaskDone) -> None:
        self.flow.allocator.release(self._files)
        self._scouting.worked(done.times.decoding / self.size)
        read_at = self._scouting.close(self.batch)
        if not self.batch.ended:
            waited = self.seconds_waited > done.times.busy / 4
            self.flow.ledger.note_read(self.batch, self.flow.now if waited else read_at)
        super().finish(done)

    def retry(self, guilty: Sequence[Suspect], how: str) -> None:
        self.flow.allocator.release(self._files)
        super().retry(guilty, how)


class Collation(BatchTask):
    """Makes a batch from the parts that its decode tasks wrote."""

    name = "collate"

    def __init__(self, flow: BatchFlow, batch: Batch) -> None:
        flow.move(batch, COLLATING)
        samples = [sample for sample in batch.samples if sample.state is DECODED]
        if flow.settings.on_error == "replace" and len(samples) < batch.size:
            gaps = [sample if sample.state is DECODED else None for sample in batch.samples]
            samples = replace_bad(gaps)[: batch.size]
        super().__init__(flow, batch, samples)

    def message(self, task_id: int) -> protocol.CollateTask:
        batch = self.batch
        return protocol.CollateTask(
            id=task_id,
            seed=batch.run.seed,
            epoch=batch.run.epoch,
            position=batch.samples[0].position,
            parts=[Region(part.offset, part.size) for part in batch.parts],
            part_of=[sample.part for sample in self.samples],
            index_in_part=[sample.index_in_part for sample in self.samples],
            output=self.grow_output(batch.charge * self.size // batch.count[DECODED]),
        )

    def finish(self, done: TaskDone) -> None:
        if output := self._written(done.outcome):
            self.flow.deliver(self.batch, output, self.size)
        self.flow.ledger.free_parts(self.batch)

    def _put_back(self, guilty: Sequence[Suspect], how: str) -> None:
        if self.batch.ended:
            self.flow.ledger.free_parts(self.batch)
        else:
            self.flow.move(self.batch, NEEDS_COLLATE)


def replace_bad(samples: list[Any]) -> list[Any]:
    """Put in each `None`'s place the next good entry, going round at the end."""
    following = next(sample for sample in samples if sample is not None)
    result = []
    for sample in reversed(samples):
        following = following if sample is None else sample
        result.append(following)
    return result[::-1]


# How large a decode task is, and who gets it.


class TaskSizes(NamedTuple):
    """The fewest samples worth a task, and the most that leave some for the other workers."""

    fewest: int
    most: int


def task_sizes(seconds_each: float | None, batch: int, workers: int) -> TaskSizes:
    if seconds_each is None:
        return TaskSizes(1, 1)
    if batch * seconds_each < _WHOLE_BATCH:
        return TaskSizes(batch, batch)
    seconds_each = max(seconds_each, 1e-7)
    fewest = max(1, int(_MIN_TASK / seconds_each))
    most = min(math.ceil(batch / max(1, workers)), _power_of_two(_MAX_TASK / seconds_each))
    return TaskSizes(fewest, max(fewest, most))


def parked_task_size(
    seconds_each: float | None, bytes_each: float, batch: int, workers: int
) -> int:
    """The most samples in a task whose samples park while they wait for their files."""
    if seconds_each is None:
        return _MIN_PARKED_TASK
    small = max(_MIN_PARKED_TASK, _power_of_two(_PARKED_TASK_BYTES / (bytes_each + 1)))
    brief = _power_of_two(_PARKED_TASK_SECONDS / max(seconds_each, 1e-7))
    return min(small, brief, math.ceil(batch / max(1, workers)))


def samples_to_park(seconds_each: float | None, waited_each: float | None, task: int) -> float:
    """How many samples in progress keep one worker busy, even if storage becomes twice as slow."""
    if seconds_each is None or waited_each is None:
        return 4 * task
    return task + 2 * waited_each / max(seconds_each, 1e-6)


def _power_of_two(count: float) -> int:
    """The nearest. Tasks of a few sizes give results of a few sizes, whose memory is reused."""
    return 1 << max(0, round(math.log2(count)))


class DecodeCosts:
    """Learns from recent decode tasks what a sample costs, and so sizes and places the next.

    While they read lazy files, a worker is given many samples, so that those reads overlap.
    """

    def __init__(self, flow: BatchFlow) -> None:
        self._budget = flow.budget
        self._sizing = flow.sizing
        self._seconds_each: float | None = None
        self._waited_each: float | None = None
        self._plain_tasks = _LAZY_TASKS  # finished in a row, with no page read

    @property
    def lazy(self) -> bool:
        """Whether recent tasks have read lazy files."""
        return self._plain_tasks < _LAZY_TASKS

    def is_quick(self, batch: int) -> bool:
        """Whether a batch of this size is too little work to split."""
        return self._seconds_each is not None and batch * self._seconds_each < _WHOLE_BATCH

    def expect_lazy_files(self) -> None:
        self._plain_tasks = 0

    def learn(self, task: Decoding, seconds: float) -> None:
        """Note a finished task, which took this long to decode."""
        self._seconds_each = blend(self._seconds_each, seconds / task.size, 0.2)
        self._plain_tasks = 0 if task.read_pages else self._plain_tasks + 1
        if self.lazy:
            self._budget.saw_raw(task.bytes_read // task.size)
            # A task ends with its last sample.
            waited = max(task.seconds_waited / task.size, task.longest_wait)
            self._waited_each = blend(self._waited_each, waited, 0.2)

    def task_sizes(self, batch: int, workers: int) -> TaskSizes:
        sizes = task_sizes(self._seconds_each, batch, workers)
        if not self.lazy:
            return sizes
        bytes_each = (self._budget.raw_each or 0) + (self._budget.decoded_each or 0)
        most = parked_task_size(self._seconds_each, bytes_each, batch, workers)
        return TaskSizes(sizes.fewest, max(sizes.fewest, most))

    def choose_worker(self, workers: list[WorkerLoad], task: int, reads: int) -> WorkerLoad | None:
        """The one that should get `task` more samples, if any, with `reads` allowed at once."""
        worker = least_loaded(workers)
        slow = self._seconds_each is None or self._seconds_each >= _SLOW_SAMPLE
        if len(worker.tasks) < (1 if slow else _TASKS_EACH):  # it is about to run out
            return worker
        if not self.lazy:
            roomy = [
                w for w in workers if (w is worker or w.loan is not None) and self._has_room(w)
            ]
            return least_loaded(roomy) if roomy else None
        wanted = 1.5 * reads  # enough to keep the reads in flight at their limit
        if self._waited_each is not None and self._sizing.use >= BUSY:  # more would only use memory
            each = samples_to_park(self._seconds_each, self._waited_each, task)
            wanted = min(wanted, each * len(workers))
        if sum(worker.samples for worker in workers) >= wanted:
            return None
        return min(workers, key=lambda worker: worker.samples)

    def _has_room(self, worker: WorkerLoad) -> bool:
        queued = worker.samples * (self._seconds_each or _QUEUED_AFAR)
        most = _QUEUED if worker.loan is None else _QUEUED_AFAR
        return len(worker.tasks) < _MAX_TASKS_EACH and queued < most


class Dispatcher:
    """Gives the batches' work to the workers, oldest batch first."""

    def __init__(self, flow: BatchFlow) -> None:
        self.costs = DecodeCosts(flow)
        self._flow = flow
        self._task_ids = itertools.count()

    def assign(self, worker: WorkerLoad, task: Task) -> None:
        task_id = next(self._task_ids)
        worker.tasks[task_id] = task
        worker.samples += task.load
        flow, message = self._flow, task.message(task_id)
        if worker.loan is None:
            flow.outbox.tell_worker(worker.slot, message)
        else:
            flow.outbox.add(TellTrainer(errand_for(flow, worker, task, message)))

    def spread(self, workers: list[WorkerLoad], producer: protocol.ProducerInfo) -> None:
        """Split each batch among whichever workers have room."""
        flow = self._flow
        if not flow.ledger.dispatchable:
            return
        if flow.suppliers:  # only they have long tasks
            workers = [worker for worker in workers if not worker.has_long_task]
        if not workers:
            return
        batches = [batch for _, batch in sorted(flow.ledger.dispatchable.items())]
        if flow.settings.num_workers == 0:  # the trainer may change its code before the next pass
            batches = [batch for batch in batches if batch.run.begun]
        # Work that is mostly copying goes to another machine only if it would have to wait here.
        near = [worker for worker in workers if worker.loan is None] or workers
        for batch in batches:  # these unblock other work, so they may join a full worker's queue
            if batch.state is NEEDS_COLLATE:
                self.assign(least_loaded(near), Collation(flow, batch))
            while batch.count[NEEDS_LOOKUP]:
                if len((worker := least_loaded(workers)).tasks) > 2 * _TASKS_EACH:
                    break
                self.assign(worker, Lookup(flow, batch))
        for batch in batches:
            able = near if self.costs.is_quick(batch.size) else workers
            if batch.count[READY] and not self._decode(batch, able, producer.default_collate):
                return

    def in_turn(self, workers: list[WorkerLoad], window: int, scouting: Scouting) -> None:
        """Under `wrap`: batch k is made whole by worker k mod W, and only once its pass has begun.

        Where a bad sample may call for more tasks, a worker gets its next batch only after those,
        so that the order of its work does not depend on timing.
        """
        flow, free = self._flow, {worker.turn: worker for worker in workers}
        turns, raises = max(1, flow.sizing.wanted), flow.settings.on_error == "raise"
        for batch in itertools.islice(flow.batches.values(), window):
            if batch.ended or not batch.run.begun or not (worker := free.get(batch.turn % turns)):
                continue
            if batch.state is NEEDS_COLLATE:
                self.assign(worker, Collation(flow, batch))
            elif batch.count[READY]:
                self.assign(worker, WrappedDecoding(flow, batch, self.costs, scouting))
            if not raises:
                del free[worker.turn]

    def _decode(self, batch: Batch, workers: list[WorkerLoad], may_collate: bool) -> bool:
        """Give out a batch's READY samples, and say whether later batches may have a turn."""
        flow, costs = self._flow, self.costs
        fewest, most = costs.task_sizes(batch.size, len(workers))
        while (ready := batch.count[READY]) and (ready >= fewest or not batch.unread):
            if not (worker := costs.choose_worker(workers, most, flow.reads.concurrency)):
                return False
            if batch is not flow.oldest and not flow.budget.may_decode(flow.ledger.count[DECODING]):
                return False
            count = most if ready - most >= fewest / 2 else ready  # leave no scrap behind
            self.assign(worker, Decoding(flow, batch, count, costs, may_collate=may_collate))
        return True


def least_loaded(workers: list[WorkerLoad]) -> WorkerLoad:
    return min(workers, key=lambda worker: len(worker.tasks))
