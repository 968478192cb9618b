"""What happens to a batch between its admission and its delivery, apart from its tasks.

It starts its samples' reads, deals with bad samples as `on_error` says, and is delivered once any
files that were read before its pass have been checked. This is part of the scheduler: plain
synchronous code, which leaves its commands in the outbox.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from typing import Any

from asyncload._ipc import protocol
from asyncload._ipc.arena import Allocator, Buffer
from asyncload._ipc.protocol import Delivery, Failure, ItemFailure, Region
from asyncload._order.plan import BatchIndices
from asyncload._pipeline.commands import (
    Answered,
    FindVersions,
    Outbox,
    ReadDone,
    ReadEvent,
    ReadFailed,
    ReadGrew,
    ReadRequest,
    ReadStatus,
    StartQuery,
    TellTrainer,
)
from asyncload._pipeline.scouting import Scouting
from asyncload._pipeline.sizing import BUSY, Budget, Sizing
from asyncload._pipeline.state import (
    CLOSED,
    DECODED,
    DECODING,
    FAILED,
    LOADING,
    NEEDS_COLLATE,
    NEEDS_INDICES,
    NEEDS_LOOKUP,
    READING,
    READY,
    SENT,
    Batch,
    BatchState,
    Ledger,
    RunQueue,
    Sample,
    Task,
    WorkerLoad,
)
from asyncload._pipeline.worker_requests import StorageCalls
from asyncload._report.meter import Meter
from asyncload._sources.table import Span, SpanTable
from asyncload._storage.versions import same_version

_MIN_LEAPS = 64  # that a search for a substitute takes to go round an epoch
_COLD_SECONDS = 2.0  # before workers try again to read local files themselves

Assign = Callable[[WorkerLoad, Task], None]  # gives a task to a worker


class Supplier(ABC):
    """Makes the inputs of samples that have no files of their own, by reads and tasks of its own.

    A subclass is built with the `BatchFlow`, and is named in `SUPPLIERS` in this package. A sample
    that it has claimed is READING until it moves it to READY or fails it.
    """

    @staticmethod
    @abstractmethod
    def is_needed(spans: SpanTable) -> bool:
        """Whether a source with this table has any samples for it."""

    @abstractmethod
    def want(self, runs: list[RunQueue]) -> None:
        """These are now the runs. The samples of any other have been dropped."""

    @abstractmethod
    def dealt(self, run: int, steps: Sequence[int]) -> None:
        """This pipeline is to make these steps too."""

    @abstractmethod
    def begin(self) -> dict[str, str | None]:
        """A pass begins. Return the files that it has read before now, with listed versions."""

    @abstractmethod
    def outdate(self, urls: Container[str]) -> None:
        """These files may have changed, so read again what an earlier pass read of them."""

    @abstractmethod
    def code_changed(self) -> None:
        """The user's code is being replaced, and what it made is of no use."""

    @abstractmethod
    def claim(self, batch: Batch, samples: list[Sample]) -> list[Sample]:
        """Take its own among some new samples, as their `spans` show, and return the others."""

    # Each `Scheduler.advance` calls these three, in this order.

    @abstractmethod
    def serve(self) -> None:
        """Move on the samples whose inputs it has."""

    @abstractmethod
    def dispatch(self, workers: list[WorkerLoad], assign: Assign) -> None:
        """Give out its tasks."""

    @abstractmethod
    def fetch(self) -> bool:
        """Start its reads, and say whether `serve` has more to do at once."""


class BatchFlow:
    """The open batches of one pipeline, and the parts that its tasks and suppliers work with.

    It is the `Requester` of the samples' own files.
    """

    def __init__(
        self,
        settings: protocol.Settings,
        spans: SpanTable | None,
        allocator: Allocator,
        budget: Budget,
        sizing: Sizing,
        meter: Meter,
    ) -> None:
        self.settings = settings
        self.spans = spans
        self.allocator = allocator
        self.budget = budget
        self.sizing = sizing
        self.meter = meter
        self.ledger = Ledger(budget, allocator)
        self.outbox = Outbox()
        self.calls = StorageCalls(
            allocator, self.outbox, may_ask_sizes=bool(settings.cache_validate)
        )
        self.unchecked = UncheckedBatches(self)
        self.suppliers: list[Supplier] = []
        self.scouting: Scouting | None = None  # under `wrap`, and only there
        self.keeps_decoded = settings.cache_decoded is not None
        self._first_state = NEEDS_LOOKUP if spans is None or self.keeps_decoded else READING
        if settings.reads_on_demand:
            no_scouts = settings.no_scouts if sizing.wanted else "num_workers is 0"
            self.scouting, self._first_state = Scouting(no_scouts, self.calls, budget), READY

        self.reads_locally = False  # the workers read all the files of the latest samples
        self._cold_until = 0.0

        self.batches: dict[tuple[int, int], Batch] = {}  # by run and step, oldest first
        self.lacking_substitutes: list[Batch] = []  # those in NEEDS_INDICES
        self.delivered: dict[int, Buffer] = {}  # batches that the trainer holds, by offset
        # The scheduler keeps the rest up to date.
        self.workers: dict[int, WorkerLoad] = {}  # by slot, until reaped
        self.workers_ready_at = 0.0
        self.reads = ReadStatus(0, 0, False)
        self.now = 0.0  # when the event in hand happened

    @property
    def oldest(self) -> Batch | None:
        """The batch that the trainer needs first. It proceeds whatever the budget says."""
        return next(iter(self.batches.values()), None)

    # A batch's start, and its reads.

    def open(self, priority: int, run: RunQueue, step: int, indices: BatchIndices) -> Batch:
        batch = self.batches[run.id, step] = Batch(priority, run, step, indices, self.now)
        self.meter.batch_admitted(priority)
        return batch

    def start(self, samples: list[Sample]) -> None:
        """Set some NEW samples of one batch on their way."""
        batch = samples[0].batch
        self.ledger.move_samples(samples, self._first_state)
        if self._first_state is READING:
            assert self.spans
            found = self.spans.spans([s.index for s in samples], (batch.run.seed, batch.run.epoch))
            for sample, spans in zip(samples, found, strict=True):
                sample.spans = spans
            for supplier in self.suppliers:
                samples = supplier.claim(batch, samples)
            self.read(samples)

    def read(self, samples: list[Sample], refill: bool = False) -> None:
        """Ask for the files of samples that have just entered READING."""
        budget, requests = self.budget, self.outbox.reads
        if samples and not refill:
            samples = self._leave_to_workers(samples)
        for sample in samples:
            sample.requester, sample.early, sample.local = self, sample.batch.run.early, ()
            if self.keeps_decoded:  # the files may not be needed, so the estimate stands
                assert isinstance(sample.packed_item, bytes)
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

    def _leave_to_workers(self, samples: list[Sample]) -> list[Sample]:
        """Make READY those whose files are small and on a local SSD, and return the others.

        From the page cache, a worker reads a file in a tenth of the time of a trip to a thread. It
        may not if an early read must note its version, or if it may be on another machine.
        """
        batch, find = samples[0].batch, self.reads.find_local
        self.reads_locally = False
        if not find or batch.run.early or self.keeps_decoded or self.suppliers:
            return samples
        if self.now < self._cold_until:
            return samples
        local, others = [], []
        for sample in samples:
            files: list[Any] = [*map(find, sample.spans)]
            if files and None not in files:
                sample.local = files
                local.append(sample)
            else:
                others.append(sample)
        if local:
            self.reads_locally = not others
            self.ledger.move_samples(local, READY)
            self.ledger.note_read(batch, self.now)
        return others

    def found_cold(self) -> None:
        """A worker had to wait for a disk, or gave a file back. Threads do those side by side."""
        self._cold_until = self.now + _COLD_SECONDS

    def reads_ended(self, events: list[ReadEvent], now: float) -> None:
        arrived: dict[Batch, list[Sample]] = {}
        sizes = []
        for event in events:
            sample = event.key
            if sample.state is not READING:  # dropped since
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
                self.fail_sample(sample, Failure.of(event.error))
            elif type(event) is ReadGrew:
                self.ledger.charge_sample(sample, max(sample.charge, event.size))
            else:
                protocol.unexpected(event)
        if sizes:
            self.budget.saw_raw(sum(sizes) // len(sizes), len(sizes))
        for batch, samples in arrived.items():
            if not batch.ended:  # a later event in the list may have failed it
                self.ledger.move_samples(samples, READY)
                self.ledger.note_read(batch, now)

    def _discard(self, event: ReadEvent) -> None:
        if isinstance(event, ReadDone):
            self.allocator.release(event.buffers)
            if event.claim:
                self.ledger.finished_claims.append(event.claim)

    # Bad samples.

    def fail_sample(self, sample: Sample, failure: Failure) -> None:
        """Fail a sample, and its batch too unless `on_error` may pass over it."""
        sample.failure = failure = failure._replace(url=failure.url or sample.url)
        self.ledger.move_samples([sample], FAILED)
        if self.settings.on_error == "raise" or not failure.tolerable:
            self.deliver(sample.batch, error=ItemFailure(sample.index, failure))
        else:
            self.check_batch(sample.batch)

    def fail_batch(self, batch: Batch, failure: Failure) -> None:
        """Report a failure that belongs to no one sample."""
        items = ", ".join(str(sample.index) for sample in batch.samples[: min(8, batch.size)])
        summary = f"{failure.summary} (in the batch of items {items}{', ...' * (batch.size > 8)})"
        failure = failure._replace(summary=summary, url=failure.url or batch.samples[0].url)
        self.deliver(batch, error=ItemFailure(None, failure))

    def check_batch(self, batch: Batch) -> None:
        """Move a batch on if the last of its samples has just finished."""
        if batch.state is not LOADING or batch.unfinished:
            return
        if batch.count[DECODED]:
            self.move(batch, NEEDS_COLLATE)
        elif self.settings.omit_bad_batches:
            self.deliver(batch)
        else:
            self.substitute(batch)

    def feed(self, run: RunQueue, message: protocol.Feed) -> None:
        """Take more of a run's steps, among which a bad batch may find its substitute."""
        run.feed(message)
        for batch in self.lacking_substitutes.copy():
            self.move(batch, LOADING)
            self.substitute(batch)

    def substitute(self, batch: Batch) -> None:
        """Nothing in the batch is good, so try the next sample of this rank's order."""
        run, (step, at) = batch.run, batch.last_substitute
        found, at = run.indices(step), at + 1
        failures = [sample.failure for sample in batch.samples]
        if run.plan and failures[-1] and failures[-1].shared:
            # Its neighbours are likely to share the failure, and there may be millions of them.
            leap = max(1, min(batch.steps_searched, run.plan.stop // _MIN_LEAPS))
            batch.steps_searched = min(run.plan.stop, batch.steps_searched + leap)
            step, at = (batch.step + batch.steps_searched) % run.plan.stop, 0
            found = run.indices(step)
        elif found and at >= len(found.indices):
            step, at = run.following(step), 0
            found = run.indices(step)
            batch.steps_searched += 1
        tried = sum(not (failure and failure.shared) for failure in failures)
        if found is None and (run.stop is None or run.goes_on):
            self.move(batch, NEEDS_INDICES)
            if not run.goes_on:  # or else a supplier feeds it
                self.outbox.add(TellTrainer(protocol.NeedIndices(run.id, batch.step, step)))
        elif not found or step == batch.step or tried > self.settings.max_errors:
            first = batch.samples[0]
            assert first.failure
            summary = f"{first.failure.summary} (and no good sample was found to stand in for it)"
            failure = first.failure._replace(summary=summary)
            self.deliver(batch, error=ItemFailure(first.index, failure))
        else:
            batch.last_substitute = step, at
            self.start([self.ledger.add_substitute(batch, found.positions[at], found.indices[at])])

    # A batch's end.

    def deliver(
        self,
        batch: Batch,
        buffer: Buffer | None = None,
        samples: int = 0,
        error: ItemFailure | None = None,
    ) -> None:
        """End a batch with its result, or an error, or with neither to leave it out."""
        own = batch.samples[: batch.size] if batch.count[FAILED] else []
        bad = [ItemFailure(sample.index, sample.failure) for sample in own if sample.failure]
        read_at = batch.read_at or 0.0
        if batch.read_lazily:  # its reads are inside its tasks, so go by idle workers
            read_at = self.now if self.sizing.use < BUSY else 0.0
        delivery = protocol.Delivery(
            run=batch.run.id,
            step=batch.step,
            batch=Region(buffer.offset, buffer.size) if buffer else None,
            samples=samples,
            error=error,
            passed_over=batch.passed_over + bad,
            swallowed=batch.swallowed,
            admitted_at=batch.admitted_at,
            workers_ready_at=self.workers_ready_at,
            read_at=read_at,
            busy=batch.busy,
            workers=self.sizing.wanted,
            note=batch.note,
        )
        self.unchecked.deliver(batch, delivery)
        self.move(batch, SENT)
        if buffer:
            self.delivered[buffer.offset] = buffer
            self.ledger.charge_batch(batch, buffer.size)

    def remake(self, old: Batch) -> None:
        """Make a batch again, in the same place, as what was read ahead for it is in doubt."""
        self._retire(old, handed_over=False)
        indices = old.run.indices(old.step)
        assert indices
        self.start(self.open(old.priority, old.run, old.step, indices).samples.copy())

    def close(self, batch: Batch, handed_over: bool = False) -> None:
        del self.batches[batch.run.id, batch.step]
        self._retire(batch, handed_over)

    def _retire(self, batch: Batch, handed_over: bool) -> None:
        self.meter.batch_closed(batch.priority, handed_over)
        if (held := self.unchecked.drop(batch)) and held.batch:
            self.delivered.pop(held.batch.offset).release()
        self.move(batch, CLOSED)

    def move(self, batch: Batch, state: BatchState) -> None:
        """Change a batch's state. If that ends it, call off what is still being done for it."""
        had_ended = batch.ended
        if state is NEEDS_INDICES:
            self.lacking_substitutes.append(batch)
        elif batch.state is NEEDS_INDICES:
            self.lacking_substitutes.remove(batch)
        if dropped := self.ledger.move_batch(batch, state):
            self.outbox.cancel_reads(dropped)
        if batch.ended and self.scouting:
            self.scouting.close(batch)
        if batch.ended and not had_ended and batch.count[DECODING]:
            for worker in self.workers.values():
                for task_id, task in worker.tasks.items():
                    if task.batch is batch:
                        self.outbox.tell_worker(worker.slot, protocol.Cancel(task_id))


class BatchCheck:
    """A read service's key. With no batch, the answers only have to be known for later."""

    def __init__(
        self, requester: "UncheckedBatches", batch: Batch | None, *, at_begin: bool
    ) -> None:
        self.requester = requester
        self.batch = batch
        self.at_begin = at_begin  # any later one finds its answers waiting


class UncheckedBatches:
    """Holds back the batches that were read before their pass began, until their files are checked.

    The trainer may have rewritten a file in between.
    """

    def __init__(self, flow: BatchFlow) -> None:
        self._flow = flow
        self._outbox = flow.outbox
        self._held: dict[Batch, Delivery] = {}
        self._checks: dict[Batch, BatchCheck] = {}

    def __len__(self) -> int:
        return len(self._held)

    def deliver(self, batch: Batch, delivery: Delivery) -> None:
        """Pass a finished batch on, now or after its check."""
        if not batch.early_files and not _failed_early(batch, delivery):
            self._outbox.add(TellTrainer(delivery))
            return
        self._held[batch] = delivery
        if not batch.run.early:
            self._check(batch, at_begin=False)

    def begin(self) -> None:
        """Check every batch, oldest first. Unfinished ones will then find the answers waiting."""
        for supplier in self._flow.suppliers:
            self._prepare(supplier.begin())
        for batch in self._flow.batches.values():
            if batch.run.early or batch in self._checks:
                continue
            if batch in self._held:
                self._check(batch, at_begin=True)
            else:
                reading = [s for s in batch.samples if s.early and s.state is READING]
                files = {url: listed for s in reading for url, _, _, _, listed, _ in s.spans}
                self._prepare(files | batch.listed_versions())

    def reads_ended(self, events: list[ReadEvent], now: float) -> None:
        for event in events:
            self._finish(event.key, event.value if type(event) is Answered else {}, now)

    def _finish(self, check: BatchCheck, versions: dict[str, str], now: float) -> None:
        """Deliver the batch if it is sound, or else have it made again."""
        if not (batch := check.batch) or self._checks.pop(batch, None) is None:
            return
        delivery = self._held[batch]
        changed = {
            url
            for url, (_, version) in batch.early_files.items()
            if not same_version(version, versions.get(url))
        }
        if changed or _failed_early(batch, delivery):  # the cause may have been fixed since
            for supplier in self._flow.suppliers:
                supplier.outdate(changed)
            self._flow.remake(batch)
            return
        del self._held[batch]
        self._outbox.add(
            TellTrainer(delivery._replace(read_at=now) if check.at_begin else delivery)
        )

    def drop(self, batch: Batch) -> Delivery | None:
        """Forget a batch, and give its delivery if that was held."""
        if check := self._checks.pop(batch, None):
            self._outbox.cancel_reads([check])
        return self._held.pop(batch, None)

    def _check(self, batch: Batch, *, at_begin: bool) -> None:
        check = self._checks[batch] = BatchCheck(self, batch, at_begin=at_begin)
        files = {} if _failed_early(batch, self._held[batch]) else batch.listed_versions()
        self._outbox.add(StartQuery(check, FindVersions(files)))

    def _prepare(self, files: dict[str, str | None]) -> None:
        if files:
            self._outbox.add(StartQuery(BatchCheck(self, None, at_begin=True), FindVersions(files)))


def _failed_early(batch: Batch, delivery: Delivery) -> bool:
    return batch.early and bool(delivery.error or delivery.passed_over or delivery.swallowed)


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
