"""Runs, batches, samples and tasks, their states, and the `Ledger` that makes every change."""

import enum
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from asyncload._errors import redact
from asyncload._ipc.arena import Allocator, Buffer
from asyncload._ipc.protocol import (
    KEPT_BATCHES,
    Answers,
    DecodedEntry,
    Failure,
    Feed,
    ItemFailure,
    LocalFile,
    Message,
    PackedItem,
    RunSpec,
    TaskDone,
    TaskTimes,
    ToWorker,
    unexpected,
)
from asyncload._order.plan import BatchIndices, Plan
from asyncload._pipeline.commands import Requester
from asyncload._pipeline.sizing import Budget
from asyncload._sources.table import Span


class SampleState(enum.IntEnum):
    NEW = 0  # not yet started, as when the budget has room for only part of its batch
    NEEDS_LOOKUP = 1  # waiting for a worker to say which files it has
    LOOKING_UP = 2  # in a `LookupTask`
    READING = 3  # with the read service, or with a `Supplier`
    READY = 4  # waiting for a worker to decode it
    DECODING = 5  # in a `DecodeTask`
    DECODED = 6
    FAILED = 7
    DROPPED = 8  # its batch ended without it


NEW, NEEDS_LOOKUP, LOOKING_UP, READING, READY, DECODING, DECODED, FAILED, DROPPED = SampleState

SAMPLE_TRANSITIONS = {
    NEW: {NEEDS_LOOKUP, READING, READY},
    NEEDS_LOOKUP: {LOOKING_UP, DROPPED},
    LOOKING_UP: {READING, FAILED, DROPPED, NEEDS_LOOKUP},  # the last if its worker died
    READING: {READY, FAILED, DROPPED},
    READY: {DECODING, DROPPED},
    # Back to READY if its worker died, and to READING if its entry left the decoded cache.
    DECODING: {DECODED, FAILED, DROPPED, READY, READING},
    DECODED: set(),
    FAILED: set(),
    DROPPED: set(),
}


class BatchState(enum.Enum):
    LOADING = enum.auto()  # some sample is neither decoded nor failed
    NEEDS_INDICES = enum.auto()  # all failed, and the sampler has yet to name a substitute
    NEEDS_COLLATE = enum.auto()  # waiting for a worker to collate it
    COLLATING = enum.auto()  # in a `CollateTask`
    SENT = enum.auto()  # its `Delivery` is with the trainer
    CLOSED = enum.auto()  # handed to the user, or no longer wanted


LOADING, NEEDS_INDICES, NEEDS_COLLATE, COLLATING, SENT, CLOSED = BatchState

BATCH_TRANSITIONS = {
    LOADING: {NEEDS_INDICES, NEEDS_COLLATE, SENT, CLOSED},  # SENT if it failed, or one task made it
    NEEDS_INDICES: {LOADING, CLOSED},
    NEEDS_COLLATE: {COLLATING, CLOSED},
    COLLATING: {SENT, CLOSED, NEEDS_COLLATE},  # the last if its worker died
    SENT: {CLOSED},
    CLOSED: set(),
}


class RunQueue:
    """The steps of one run that are still to be admitted, and the indices of any of its steps."""

    def __init__(self, spec: RunSpec, *, early: bool = False) -> None:
        self.id = spec.id
        self.begun = False  # until then it is only a guess
        self.early = early  # what is read for it now must be checked once it has begun
        self.seed = spec.seed
        self.epoch = spec.epoch
        self.spec = spec
        self.plan: Plan | None = spec.plan if spec.plan and spec.plan.is_listed else None
        self._dealt: deque[Sequence[int]] = deque()
        self.stop = spec.plan.stop if spec.plan else None  # unknown until a sampler ends
        self._fed: dict[int, BatchIndices] = {}
        self.admitted = 0  # steps
        self.admitted_to = 0  # one past the last of them
        # Its order goes on past `stop`, so a substitute comes from there and not from its start.
        self.goes_on = bool(spec.plan and not self.plan)

    @property
    def next_step(self) -> int | None:
        """The first that is dealt and not admitted."""
        step = self._dealt[0][0] if self._dealt else None
        return None if step is None or (self.stop is not None and step >= self.stop) else step

    def deal(self, steps: Sequence[int]) -> None:
        if steps:
            self._dealt.append(steps)

    def admit(self) -> None:
        """Move on from `next_step`."""
        self.admitted, self.admitted_to = self.admitted + 1, self._dealt[0][0] + 1
        if rest := self._dealt.popleft()[1:]:
            self._dealt.appendleft(rest)

    def recall(self) -> int:
        """Give up the rest of a run that was dealt whole, and say where that starts."""
        return self._dealt.pop()[0]

    def feed(self, message: Feed) -> None:
        self._fed.update(enumerate(message.batches, message.first_step))
        if message.ended:
            self.stop = min(self.stop or math.inf, message.first_step + len(message.batches))
            self.goes_on = False

    def indices(self, step: int) -> BatchIndices | None:
        """`None` if the step has not been fed, or has been forgotten."""
        return self.plan.batch(step) if self.plan else self._fed.get(step)

    def forget(self, step: int) -> None:
        """This step is over, and so are those before it that other pipelines made."""
        while step >= KEPT_BATCHES and step in self._fed:
            del self._fed[step]
            step -= 1

    def following(self, step: int) -> int:
        """The step after this one, going round at the end."""
        return 0 if step + 1 == self.stop and not self.goes_on else step + 1


@dataclass(slots=True, eq=False, repr=False)
class Sample:
    """One item of one batch, on its way from an index to a decoded value."""

    most_crashes = 2  # one may be chance, such as the kernel killing for memory

    batch: "Batch"
    position: int  # in the epoch; it seeds the sample
    index: int  # in the source
    state: SampleState = NEW
    spans: Sequence[Span] = ()
    early: bool = False  # its files were asked for while its run was `early`
    local: Sequence[LocalFile] = ()  # its files, if its worker reads them
    packed_item: PackedItem = None
    inputs: Sequence[Buffer] = ()  # its files, from READY until it leaves DECODING
    entry: DecodedEntry | None = None
    claim: bytes | None = None  # tells other ranks that we are making that entry
    charge: int = 0  # what it adds to `Budget.raw`
    crashes: int = 0  # workers that died or froze on it
    failure: Failure | None = None
    requester: Requester = field(init=False)  # once it is a key of the read service
    # Once it is DECODED: which of its batch's `parts` holds it, and where within that.
    part: int = field(init=False)
    index_in_part: int = field(init=False)

    @property
    def url(self) -> str | None:
        """That of its first file, fit to show."""
        return next((redact(url) for url, *_ in self.spans), None)


class Batch:
    """One step of one run, from its admission until the trainer takes it."""

    most_crashes = 3

    def __init__(
        self, priority: int, run: RunQueue, step: int, indices: BatchIndices, now: float
    ) -> None:
        self.priority = priority  # lower is needed sooner
        self.run = run
        self.step = step
        self.turn = run.admitted - 1  # among its run's batches here; under `wrap` it picks a worker
        self.state = LOADING
        # Its own samples, then any that were tried as substitutes.
        self.samples = [Sample(self, *pair) for pair in zip(*indices, strict=True)]
        self.size = len(self.samples)
        self.count = [self.size] + [0] * (len(SampleState) - 1)  # of samples, by state
        self.queues: dict[SampleState, list[Sample]] = {NEEDS_LOOKUP: [], READY: []}
        self.parts: list[Buffer] = []  # the outputs of its decode tasks
        self.charge = 0  # what it adds to `Budget.decoded`
        self.crashes = 0  # workers that died or froze on it, outside any one sample
        self.swallowed: list[ItemFailure] = []
        # From a supplier: what it left out on the way to this batch, and a note for the pass.
        self.passed_over: list[ItemFailure] = []
        self.note: Any = None
        self.last_substitute = step, self.size - 1  # a step, and an index within that
        self.busy = 0.0  # seconds that workers have spent on it
        self.steps_searched = 0  # for a substitute, by leaps over samples that share a failure
        self.admitted_at = now
        self.read_at: float | None = None  # when all of its own samples had been read
        self.read_lazily = False  # its tasks read pages, so `read_at` is not all of its reading
        self.early = run.early
        # Files that were read before its pass began, by URL: the versions as listed and as read.
        self.early_files: dict[str, tuple[str | None, str | None]] = {}

    def note_early(self, spans: Sequence[Span], versions: Sequence[str | None]) -> None:
        """These were read before its pass began. A file that had two versions counts as changed."""
        for (url, _, length, _, listed, _), version in zip(spans, versions, strict=True):
            if length != 0:
                listed, before = self.early_files.get(url) or (listed, version)
                self.early_files[url] = listed, version if version == before else None

    def listed_versions(self) -> dict[str, str | None]:
        return {url: listed for url, (listed, _) in self.early_files.items()}

    @property
    def ended(self) -> bool:
        """Whether any work still being done for it is of no use."""
        return self.state is SENT or self.state is CLOSED

    @property
    def unread(self) -> int:
        return sum(self.count[:READY])

    @property
    def unfinished(self) -> int:
        return sum(self.count[:DECODED])


class Suspect(Protocol):
    """What a worker's death can be charged to. It fails when `crashes` reaches `most_crashes`."""

    crashes: int
    most_crashes: int


class Task(ABC):
    """Work that one worker holds. Its memory stays put until the worker answers or is reaped.

    This is all that the scheduler knows of a task. Each ends in `finish` or in `retry`.
    """

    name: str  # of its kind, in the trace
    size: int  # how many samples it is for
    batch: Batch | None = None  # the one that it is for, if only one
    load = 0  # what it adds to `WorkerLoad.samples`
    is_long = False  # no other task is to queue behind it
    # What its user code has asked of storage.
    bytes_read = 0
    seconds_waited = 0.0
    longest_wait = 0.0

    @abstractmethod
    def message(self, task_id: int) -> ToWorker:
        """What its worker is sent. This is called once."""

    @abstractmethod
    def finish(self, done: TaskDone) -> None:
        """Take its worker's answer."""

    @abstractmethod
    def suspects(self, place: int) -> Sequence[Suspect]:
        """What to charge if its worker died with a heartbeat at this place."""

    @abstractmethod
    def retry(self, guilty: Sequence[Suspect], how: str) -> None:
        """Its worker has died. Fail the `guilty` suspects, and queue the rest of its work again."""

    @abstractmethod
    def describe(self, place: int) -> str:
        """What its worker is doing at this place, for the warning about a long wait."""

    def grow_output(self, size: int) -> Any:
        """Answer `GrowOutput`."""
        raise NotImplementedError

    def more_answers(self) -> Answers | None:
        """What to send with a reply to its user code, so that it need not ask for that too."""
        return None

    def hear(self, message: Message) -> None:
        """Take any other message about it."""
        unexpected(message)

    def asked_for_pages(self) -> None:  # noqa: B027
        """Its user code is reading a lazy file."""

    def times(self, measured: TaskTimes) -> TaskTimes:
        """What it counts for in sizing the pool."""
        return measured


class WorkerLoad:
    """What a worker has been given and has asked for."""

    def __init__(self, slot: int, turn: int = 0, *, loan: int | None = None) -> None:
        self.slot = slot
        self.loan = loan  # if it is another pipeline's; it then keeps nothing between tasks
        self.turn = turn  # under `wrap`, its place among this pipeline's workers
        self.tasks: dict[int, Task] = {}
        self.samples = 0  # in its decode tasks
        self.has_worked = False  # a first task also imports what the user's code needs
        self.requests: set[Any] = set()  # the keys of those with the read service
        self.files_to_copy: dict[int, Buffer] = {}  # by token

    @property
    def has_long_task(self) -> bool:
        return any(task.is_long for task in self.tasks.values())


class Ledger:
    """Changes states, and keeps counts, the budget and memory in step with them.

    A sample is charged from when it leaves NEW until it is DECODED, FAILED or DROPPED, and then
    its files are freed. A batch is charged for its parts, and then for its result until CLOSED.
    """

    def __init__(self, budget: Budget, allocator: Allocator) -> None:
        self.count = [0] * len(SampleState)  # of samples in progress, by state
        self.samples_read = 0  # in all
        self.dispatchable: dict[int, Batch] = {}  # those with work for a worker, by priority
        self.finished_claims: list[bytes] = []  # for the scheduler to pass on, and clear
        self._budget = budget
        self._allocator = allocator

    def move_samples(self, samples: list[Sample], state: SampleState) -> None:
        """Move samples that share a batch and a state. They leave a queue only by `dequeue`."""
        if not samples:
            return
        batch, old, count = samples[0].batch, samples[0].state, len(samples)
        if state not in SAMPLE_TRANSITIONS[old]:
            raise AssertionError(f"a sample cannot go from {old.name} to {state.name}")
        for sample in samples:
            assert sample.state is old
            sample.state = state
        batch.count[old] -= count
        batch.count[state] += count
        if old is not NEW:
            self.count[old] -= count
        if state < DECODED:
            self.count[state] += count
        if state is READY:
            self.samples_read += count
        if old is NEW:
            self._start_charging(samples)
        elif state >= DECODED:
            self._stop_charging(samples)
        if state in batch.queues:
            batch.queues[state] += samples
            self.dispatchable[batch.priority] = batch

    def dequeue(self, batch: Batch, old: SampleState, count: int, new: SampleState) -> list[Sample]:
        """Move on the first `count` samples that wait for a worker in state `old`."""
        queue = batch.queues[old]
        samples, queue[:count] = queue[:count], []
        self.move_samples(samples, new)
        if not any(batch.queues.values()):
            self.dispatchable.pop(batch.priority, None)
        return samples

    def add_substitute(self, batch: Batch, position: int, index: int) -> Sample:
        batch.samples.append(Sample(batch, position, index))
        batch.count[NEW] += 1
        return batch.samples[-1]

    def charge_sample(self, sample: Sample, size: int) -> None:
        """Replace the estimate of its files' size."""
        self._budget.raw += size - sample.charge
        sample.charge = size

    def add_part(self, batch: Batch, part: Buffer) -> int:
        """Give the batch a decode task's output. Returns its number among the parts."""
        batch.parts.append(part)
        self.charge_batch(batch, batch.charge + part.size)
        return len(batch.parts) - 1

    def charge_batch(self, batch: Batch, size: int) -> None:
        self._budget.decoded += size - batch.charge
        batch.charge = size

    def note_read(self, batch: Batch, now: float) -> None:
        """Note the moment at which the last of a batch's samples has been read."""
        if batch.read_at is None and not batch.unread:
            batch.read_at = now

    def move_batch(self, batch: Batch, state: BatchState) -> list[Sample]:
        """Move a batch, and return the samples whose reads should now be cancelled."""
        old, reading = batch.state, []
        if state not in BATCH_TRANSITIONS[old]:
            raise AssertionError(f"a batch cannot go from {old.name} to {state.name}")
        batch.state = state
        if state is NEEDS_COLLATE:
            self.dispatchable[batch.priority] = batch
        elif old is NEEDS_COLLATE:
            del self.dispatchable[batch.priority]
        if batch.ended and old is not SENT:
            reading = self._drop_samples(batch)
            self.charge_batch(batch, 0)
            if old is not COLLATING:  # or else a worker may be reading them
                self.free_parts(batch)
        if state is CLOSED:
            self.charge_batch(batch, 0)
            self._budget.samples -= sum(batch.count) - batch.count[NEW]
        return reading

    def free_parts(self, batch: Batch) -> None:
        self._allocator.release(batch.parts)
        batch.parts = []

    def _drop_samples(self, batch: Batch) -> list[Sample]:
        """Drop an ended batch's samples. Any in a worker's hands wait for their task's end."""
        reading = []
        if batch.unfinished:
            for state in batch.queues:
                self.dequeue(batch, state, batch.count[state], DROPPED)
            reading = [sample for sample in batch.samples if sample.state is READING]
            self.move_samples(reading, DROPPED)
        batch.samples = []  # they refer to their batch, and a cycle would wait for the collector
        return reading

    def _start_charging(self, samples: list[Sample]) -> None:
        budget = self._budget
        estimate = int(budget.raw_each or 0)
        for sample in samples:
            sample.charge = estimate
        budget.raw += estimate * len(samples)
        budget.undecoded += len(samples)
        budget.samples += len(samples)

    def _stop_charging(self, samples: list[Sample]) -> None:
        buffers: list[Buffer] = []
        charged = 0
        for sample in samples:
            charged += sample.charge
            buffers += sample.inputs
            sample.inputs = ()
            if sample.claim:
                self.finished_claims.append(sample.claim)
        self._budget.raw -= charged
        self._budget.undecoded -= len(samples)
        self._allocator.release(buffers)
