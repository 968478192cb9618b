"""The life of blocks of records: each is fetched and unpacked once, and serves many batches.

    QUEUED --> FETCHING --> NEEDS_UNPACK <--> UNPACKING --> OPEN      any --> FREED
                  '--> UNUSABLE <----------------'

A sample that is a record waits here as READING, and gets a copy of its bytes when its block is
OPEN. So no sample keeps a block alive. What does is a *hold*, which a plan takes some time before
its first use of the block and gives up after its last. Without a plan, the blocks that were used
last stay, up to the window.

Like the scheduler that calls it, this is plain synchronous code.
"""

import bisect
import enum
import errno
import heapq
import itertools
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import IO, Any, NamedTuple

from asyncload._errors import redact, show
from asyncload._ipc import protocol
from asyncload._ipc.arena import Allocator, Block, Heartbeat, map_file
from asyncload._ipc.protocol import Failure, Region
from asyncload._order.record_plan import BlockUses, RecordPlan
from asyncload._pipeline.commands import Outbox, ReadDone, ReadEvent, ReadFailed, ReadRequest
from asyncload._pipeline.dispatch import least_loaded
from asyncload._pipeline.sizing import Budget
from asyncload._pipeline.state import (
    NEW,
    READING,
    READY,
    Batch,
    Ledger,
    RunQueue,
    Sample,
    WorkerLoad,
)
from asyncload._report.meter import Meter
from asyncload._sources.records.index import BlockIndex, RecordRef, actual_row
from asyncload._sources.table import SpanTable

# A place on local disk for an unpacked block that memory has no room for.

_DESCRIPTORS = "/proc/{}/fd"  # through which a worker can open our files. macOS has none.


class SpillFile:
    """A file that a worker writes at `path`, with its room set aside.

    On Linux it has no name in any folder, so nothing is left behind however the processes end.
    Elsewhere it has one until it is written.
    """

    _file: IO[bytes]

    def __init__(self, folders: list[str], size: int) -> None:
        """Use the first place with room: the cache's `folders`, then the temporary ones."""
        self._size, faults = size, []
        for folder in [*folders, None, "/var/tmp"]:
            try:
                self._open(folder)
            except OSError as error:
                faults.append(error)
            else:
                return
        raise next((error for error in faults if error.errno == errno.ENOSPC), faults[0])

    def _open(self, folder: str | None) -> None:
        descriptors = _DESCRIPTORS.format(os.getpid())
        if os.path.isdir(descriptors):
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            self.path = f"{descriptors}/{self._file.fileno()}"
        else:
            self._file = tempfile.NamedTemporaryFile(dir=folder, buffering=0, prefix="asyncload-")  # noqa: SIM115
            self.path = str(self._file.name)
        try:
            if shutil.disk_usage(folder or tempfile.gettempdir()).free < self._size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if hasattr(os, "posix_fallocate"):  # or the cache could take the room meanwhile
                os.posix_fallocate(self._file.fileno(), 0, self._size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # as on ZFS
                self._file.close()
                raise

    def finish(self) -> memoryview:
        """What has been written. The file lasts as long as this view."""
        with self._file:
            return map_file(self._file.fileno(), self._size, private=True)

    def release(self) -> None:
        self._file.close()


_CRASHES = 2  # workers that must end on a block before it is blamed, as for a sample
# Ahead of any batch's own reads, and of the horizon: a block that no batch needs yet will not be
# asked for again when the oldest does.
_PRIORITY = -1


class BlockState(enum.Enum):
    QUEUED = enum.auto()  # wanted, and waiting for its turn to be fetched
    FETCHING = enum.auto()  # with the read service
    NEEDS_UNPACK = enum.auto()  # waiting for a worker
    UNPACKING = enum.auto()  # in an `UnpackTask`
    OPEN = enum.auto()  # its records are at hand
    UNUSABLE = enum.auto()  # each of its records fails
    FREED = enum.auto()


QUEUED, FETCHING, NEEDS_UNPACK, UNPACKING, OPEN, UNUSABLE, FREED = BlockState

BLOCK_TRANSITIONS = {
    QUEUED: {FETCHING, FREED},
    FETCHING: {NEEDS_UNPACK, UNUSABLE, FREED},
    NEEDS_UNPACK: {UNPACKING, FREED},
    # NEEDS_UNPACK if its worker died or the code changed, and QUEUED to fetch a stand-in.
    UNPACKING: {OPEN, UNUSABLE, NEEDS_UNPACK, QUEUED},
    OPEN: {FREED, QUEUED},  # the last if the code changed
    UNUSABLE: {FREED, QUEUED},
    FREED: set(),
}
_IN_FLIGHT = (FETCHING, NEEDS_UNPACK, UNPACKING)


class RecordBlock:
    """One block, from when it is first wanted until it is freed."""

    records: memoryview  # while OPEN, laid out as `UnpackDone` says
    offsets: memoryview

    def __init__(self, ref: RecordRef, run: RunQueue, item_index: int) -> None:
        self.index, self.number = ref.blocks, ref.block
        self._found_by = run.seed, run.epoch, item_index
        self.use_stand_in(False)
        self.stored: int = ref.blocks.stored.item(ref.block)
        self.promised: int = ref.blocks.counts.item(ref.block)
        self.state = QUEUED
        self.holds = 0
        self.waiting: list[tuple[Sample, int]] = []  # each with its row
        self.inputs: dict[int, Block] = {}  # what has been fetched, by span
        self.fetched_at = 0.0
        self.fetched_in = 0  # the pass in which its reads began
        self.version: str | None = None  # of its shard, as they found it
        self.output: Block | SpillFile | None = None
        self.outdated = False  # it is being unpacked by code that has been replaced
        self.crashes = 0
        self.failure: Failure | None = None

    def use_stand_in(self, wanted: bool) -> None:
        """Choose what to fetch: an estimated block with no records is filled from another."""
        seed, epoch, item_index = self._found_by
        self.lookup = seed, epoch, ~item_index if wanted else item_index  # for a worker
        self.spans = self.index.reads(self.index.stand_in(self.number) if wanted else self.number)

    @property
    def url(self) -> str:
        return redact(self.index.shard(self.number).url)


class ExtentRead(NamedTuple):
    """The key of one of a block's reads. As one request, the gaps between them would be read."""

    block: RecordBlock
    span: int


class Holds:
    """The blocks that one run's plan has yet to use, and those that it holds."""

    def __init__(self, run: RunQueue, plan: RecordPlan, uses: BlockUses) -> None:
        self.run = run
        self.plan = plan
        self.window = uses.window
        self.passed = -1  # the last step whose samples have all been admitted
        self.taken: list[tuple[int, int, RecordBlock]] = []  # a heap, by last step
        self._uses = uses
        self._at = 0
        # The steps that are ours, in order. Those that are dealt singly need every block anyway.
        self.dealt: deque[Sequence[int]] = deque([range(plan.stop)] * (plan.stretch == 1))

    def upcoming(self) -> tuple[int, int] | None:
        """Our first step with the next block to hold, and the index of one of its records."""
        indices, first_steps, last_steps, _ = self._uses
        while self._at < len(indices):
            earliest = max(first_steps.item(self._at), self.passed + 1)
            while self.dealt and self.dealt[0][-1] < earliest:
                self.dealt.popleft()
            if not self.dealt:
                break
            step = self.dealt[0][bisect.bisect_left(self.dealt[0], earliest)]
            if step <= last_steps[self._at]:
                return step, indices.item(self._at)
            self._at += 1
        return None

    def take(self, block: RecordBlock) -> None:
        block.holds += 1
        heapq.heappush(self.taken, (self._uses.last_steps.item(self._at), self._at, block))
        self._at += 1

    def give_up(self, *, everything: bool = False) -> Iterator[RecordBlock]:
        while self.taken and (everything or self.taken[0][0] <= self.passed):
            block = heapq.heappop(self.taken)[2]
            block.holds -= 1
            yield block


class RecordBlocks:
    """The blocks of one pipeline. `_move` makes every change of state, and does the accounting."""

    def __init__(
        self,
        spans: SpanTable,
        ledger: Ledger,
        budget: Budget,
        allocator: Allocator,
        outbox: Outbox,
        meter: Meter,
        spill_folders: list[str],
    ) -> None:
        self._spans, self._ledger, self._budget = spans, ledger, budget
        self._allocator, self._outbox, self._meter = allocator, outbox, meter
        self._spill_folders = spill_folders
        self._blocks: dict[tuple[BlockIndex, int], RecordBlock] = {}
        # Dicts of `None` are sets that keep their order.
        self._in_state: dict[BlockState, dict[RecordBlock, None]] = {s: {} for s in BlockState}
        self._awaited: dict[RecordBlock, None] = {}  # by samples, oldest first
        self._urgent: dict[RecordBlock, None] = {}  # those of them that are QUEUED
        self._servable: dict[RecordBlock, None] = {}  # and those that are OPEN or UNUSABLE
        self._unheld: dict[RecordBlock, None] = {}  # perhaps of no more use, longest unused first
        self._holds: dict[int, Holds | None] = {}  # by run; `None` if it cannot say what it needs
        self._tasks: dict[int, RecordBlock] = {}
        self._stored = dict.fromkeys(BlockState, 0)  # bytes, by state
        self._in_memory = 0  # unpacked bytes
        self._workers = 1
        self._pass = 0

    # Events.

    def want(self, runs: list[RunQueue]) -> None:
        """These are now the runs. The samples of any other have been dropped."""
        old, self._holds = self._holds, {}
        for run in runs:
            self._holds[run.id] = old.pop(run.id) if run.id in old else _holds_of(run)
        for holds in filter(None, old.values()):
            self._unheld |= dict.fromkeys(holds.give_up(everything=True))
        for block in list(self._awaited):
            block.waiting = [pair for pair in block.waiting if pair[0].state is READING]
            if not block.waiting:
                self._stop_awaiting(block)
        for block in list(self._in_state[UNUSABLE]):  # a new run should try again
            if old and not block.waiting:
                self._move(block, QUEUED if block.holds else FREED)

    def dealt(self, run: int, steps: Sequence[int]) -> None:
        """Pipelines work side by side only if each has room for all the batches of a stretch."""
        if (holds := self._holds[run]) and holds.plan.stretch > 1 and steps:
            holds.dealt.append(steps)
            if steps[-1] < holds.plan.stop:  # or else it was dealt whole, to a lone pipeline
                self._budget.reserve(min(len(steps), holds.plan.stretch) * holds.plan.batch_size)

    def begin(self) -> list[RecordBlock]:
        """A pass begins. Returns the blocks that were read before it, and may be out of date."""
        self._pass += 1
        return [block for block in self._blocks.values() if block.state is not QUEUED]

    def outdate(self, urls: Container[str]) -> None:
        """These shards may have changed, so read again what an earlier pass read of them."""
        for block in [*self._in_state[OPEN], *self._in_state[UNUSABLE]]:
            if block.fetched_in < self._pass and any(span[0] in urls for span in block.spans):
                self._move(block, QUEUED if block.holds or block.waiting else FREED)

    def code_changed(self) -> None:
        """What the old `read=` made is of no use."""
        for block in [*self._in_state[OPEN], *self._in_state[UNUSABLE]]:
            self._move(block, QUEUED if block.holds or block.waiting else FREED)
            block.use_stand_in(False)
        for block in self._in_state[UNPACKING]:
            block.outdated = True

    def admitted(self, samples: list[Sample], found: list[Any]) -> list[Sample]:
        """Take the records among some new samples, by their spans, and return the others."""
        batch, others = samples[0].batch, []
        for sample, ref in zip(samples, found, strict=True):
            if type(ref) is RecordRef:
                block = self._block(ref, batch.run, sample.index)
                sample.spans, sample.packed_item = block.spans, protocol.RECORD
                if not block.waiting:
                    self._awaited[block] = None
                    self._classify(block)
                block.waiting.append((sample, ref.row))
            else:
                sample.spans = ref
                others.append(sample)
        for holds in filter(None, self._holds.values()):
            if holds.run is batch.run:
                holds.passed = max(holds.passed, batch.step - (batch.count[NEW] > 0))
                break
            if holds.passed >= 0 and holds.run.next_step is None:
                # Any steps that are left of this earlier run went to other pipelines.
                self._unheld |= dict.fromkeys(holds.give_up(everything=True))
        return others

    def read_ended(self, event: ReadEvent, now: float) -> None:
        block, span = event.key
        if block.state is not FETCHING:  # freed since, or another of its reads has failed
            self._allocator.release(event.blocks if type(event) is ReadDone else ())
        elif type(event) is ReadFailed:
            self._fail(block, Failure.of(event.error))
        elif type(event) is ReadDone:
            agree = not block.inputs or block.version == event.version
            block.version = event.version if agree else None
            [block.inputs[span]] = event.blocks
            if len(block.inputs) == len(block.spans):
                block.fetched_at = now
                self._move(block, NEEDS_UNPACK)

    def place(self, worker: WorkerLoad, size: int) -> Region | str | OSError:
        """Answer `PlaceRecords`. Records stay in memory while they take about what was stored."""
        assert worker.unpacking is not None
        block = self._tasks[worker.unpacking]
        room = min(block.index.window + self._slack(block.stored), self._budget.memory // 4)
        if self._in_memory + size <= room:
            block.output = self._allocator.allocate(size)
            self._in_memory += size
            return Region(block.output.offset, size)
        try:
            block.output = SpillFile(self._spill_folders, size)
        except OSError as error:
            return error
        return block.output.path

    def unpacked(self, worker: WorkerLoad, done: protocol.UnpackDone) -> int:
        """Returns the number of records that the block was to have."""
        block, worker.unpacking = self._tasks.pop(done.task), None
        stands_in = block.lookup[2] < 0
        if block.outdated and not stands_in:
            self._move(block, NEEDS_UNPACK)
        elif block.outdated or done.outcome == 0:
            block.use_stand_in(not block.outdated)
            self._move(block, QUEUED)
        elif isinstance(done.outcome, Failure):
            self._fail(block, done.outcome)
        else:
            output = block.output
            assert output
            block.records = output.view if isinstance(output, Block) else output.finish()
            block.offsets = block.records[: 8 * (done.outcome + 1)].cast("q")
            self._meter.unpacked(block.promised, 0 if stands_in else done.outcome)
            self._move(block, OPEN)
        return block.promised

    def worker_exited(self, worker: WorkerLoad, last: Heartbeat | None, how: str) -> None:
        """Its block still has its stored bytes, so another worker can unpack it."""
        if worker.unpacking is not None:
            block = self._tasks.pop(worker.unpacking)
            block.crashes += bool(last and (last.task == worker.unpacking or not worker.tasks))
            if block.crashes < _CRASHES:
                self._move(block, NEEDS_UNPACK)
            else:
                reason = f"two workers ended while unpacking its block; the second {how}"
                self._fail(block, Failure("unpacking", reason))

    # Starting work, in the order in which the scheduler calls these.

    def serve(self) -> list[tuple[Sample, Failure]]:
        """Make READY the samples whose blocks are open. Returns those that are to fail."""
        failed, arrived, size = [], dict[Batch, list[Sample]](), 0
        fetched_at = max((block.fetched_at for block in self._servable), default=0.0)
        for block in list(self._servable):
            old = block.fetched_in < self._pass
            for sample, row in block.waiting:
                if sample.state is READING and (old or sample.batch.run.early):
                    sample.batch.note_early(block.spans[:1], [block.version])
                if sample.state is READING and block.failure:
                    failed.append((sample, block.failure))
                elif sample.state is READING:
                    size += self._copy_record(block, row, sample)
                    arrived.setdefault(sample.batch, []).append(sample)
            self._stop_awaiting(block)
        if count := sum(map(len, arrived.values())):
            self._budget.saw_raw(size // count, count)
        for batch, samples in arrived.items():
            self._ledger.move_samples(samples, READY)
            # A wait for unpacking is a wait for the workers, and not for storage.
            self._ledger.note_read(batch, max(fetched_at, batch.admitted_at))
        return failed

    def dispatch(self, workers: list[WorkerLoad], task_ids: Iterator[int]) -> None:
        """Unpacking may take long, so one worker is kept for decoding while there is any to do."""
        queue = self._in_state[NEEDS_UNPACK]
        while queue and (free := [worker for worker in workers if worker.unpacking is None]):
            block = next(filter(queue.__contains__, self._awaited), None)
            starved = self._awaited and not self._ledger.dispatchable
            if len(free) == 1 < len(workers) and not starved:
                return
            block, worker = block or next(iter(queue)), least_loaded(free)
            self._move(block, UNPACKING)
            self._tasks[task := next(task_ids)] = block
            worker.unpacking = task
            inputs = [Region(part.offset, part.size) for _, part in sorted(block.inputs.items())]
            self._outbox.tell_worker(worker.slot, protocol.UnpackTask(task, *block.lookup, inputs))

    def fetch(self, oldest: Batch | None, workers: int, capacity: int) -> None:
        """Free what is done with, and fetch what is wanted. `capacity` is the read service's."""
        self._workers = max(1, workers)
        self._take_holds(ahead=False)
        self._free_unheld()
        self._take_holds(ahead=True)
        self._meter.block_bytes = self._kept() - self._stored[QUEUED]
        while block := next(itertools.chain(self._urgent, self._in_state[QUEUED]), None):
            flying = sum(len(self._in_state[state]) for state in _IN_FLIGHT)
            size = block.stored + sum(self._stored[state] for state in _IN_FLIGHT)
            if flying and (size > self._slack(block.stored) or capacity <= 0):
                return
            # At the start, the first batch has the link to itself, but for a block a worker.
            if self._budget.decoded_each is None and oldest:
                first = bool(block.waiting) and block.waiting[0][0].batch is oldest
                stuck = not flying and oldest.count[READING] > 0
                if not (first or stuck or flying + len(self._in_state[OPEN]) < self._workers):
                    return
            self._move(block, FETCHING)
            block.fetched_in, block.version = self._pass, None
            for number, span in enumerate(block.spans):
                self._outbox.reads.append(ReadRequest(ExtentRead(block, number), _PRIORITY, [span]))
            capacity -= len(block.spans)

    # Questions, which change nothing.

    @property
    def can_serve(self) -> bool:
        return bool(self._servable)

    def describe_work(self, task: int) -> str:
        """For the warning about a long wait."""
        return f"a worker that is unpacking {show(self._tasks[task].url)}"

    # The rest.

    def _block(self, ref: RecordRef, run: RunQueue, item_index: int) -> RecordBlock:
        if not (block := self._blocks.get((ref.blocks, ref.block))):
            block = self._blocks[ref.blocks, ref.block] = RecordBlock(ref, run, item_index)
            self._in_state[QUEUED][block] = None
            self._stored[QUEUED] += block.stored
        return block

    def _slack(self, size: int) -> int:
        """The stored bytes to fetch ahead: with large blocks, one for each worker and one more."""
        one_each = min((self._workers + 1) * size, self._budget.memory // 8)
        return max(self._budget.limit, size, one_each)

    def _take_holds(self, *, ahead: bool) -> None:
        """Hold the blocks that are in use, or with `ahead` also the next, as far as they fit."""
        for holds in filter(None, self._holds.values()):
            for block in holds.give_up():
                self._unheld[block] = None
            run = holds.run
            while upcoming := holds.upcoming():
                first_step, item_index = upcoming
                in_use = holds.passed >= 0 and first_step <= holds.passed + 1
                if not (in_use or ahead):
                    break
                [ref] = self._spans.spans([item_index], (run.seed, run.epoch))
                assert isinstance(ref, RecordRef)
                size = ref.blocks.stored.item(ref.block)
                fits = self._kept() + size <= holds.window + self._slack(size)
                if not (in_use or fits or (ref.blocks, ref.block) in self._blocks):
                    return
                holds.take(self._block(ref, run, item_index))

    def _kept(self) -> int:
        return sum(self._stored.values()) - self._stored[UNUSABLE]

    def _free_unheld(self) -> None:
        """One that is UNUSABLE stays, as it costs nothing and substitutes may ask for it again."""
        unplanned = None in self._holds.values()
        for block in list(self._unheld):
            if block.holds or block.waiting or block.state is UNUSABLE:
                del self._unheld[block]
            elif block.state is UNPACKING:
                continue
            elif unplanned and block.state is OPEN and self._stored[OPEN] <= block.index.window:
                return
            else:
                self._move(block, FREED)

    def _copy_record(self, block: RecordBlock, row: int, sample: Sample) -> int:
        offsets = block.offsets
        row = actual_row(row, block.promised, len(offsets) - 1, sample.batch.run.epoch)
        record = block.records[offsets[row] : offsets[row + 1]]
        copy = self._allocator.allocate(len(record))
        copy.view[:] = record
        sample.inputs = [copy]
        self._ledger.charge_sample(sample, copy.size)
        return copy.size

    def _fail(self, block: RecordBlock, failure: Failure) -> None:
        self._move(block, UNUSABLE)
        block.failure = failure._replace(url=failure.url or block.url, shared=True)

    def _classify(self, block: RecordBlock) -> None:
        """Put a block that samples wait for in the queue that suits its state."""
        if block.state is QUEUED:
            self._urgent[block] = None
        elif block.state in (OPEN, UNUSABLE):
            self._servable[block] = None

    def _stop_awaiting(self, block: RecordBlock) -> None:
        block.waiting = []
        for blocks in (self._awaited, self._urgent, self._servable, self._unheld):
            blocks.pop(block, None)
        if not block.holds:
            self._unheld[block] = None

    def _move(self, block: RecordBlock, state: BlockState) -> None:
        old = block.state
        if state not in BLOCK_TRANSITIONS[old]:
            raise AssertionError(f"a block cannot go from {old.name} to {state.name}")
        block.state, block.outdated, block.failure = state, False, None
        del self._in_state[old][block]
        self._stored[old] -= block.stored
        self._urgent.pop(block, None)
        self._servable.pop(block, None)
        if state is FREED:
            del self._blocks[block.index, block.number]
            self._unheld.pop(block, None)
        else:
            self._in_state[state][block] = None
            self._stored[state] += block.stored
            if block.waiting:
                self._classify(block)
        if old is FETCHING and state is not NEEDS_UNPACK:
            self._outbox.cancel_reads([ExtentRead(block, n) for n in range(len(block.spans))])
        if state not in _IN_FLIGHT:
            self._allocator.release(block.inputs.values())
            block.inputs = {}
        if block.output and state is not OPEN:
            self._in_memory -= block.output.size if isinstance(block.output, Block) else 0
            block.output.release()
            block.output, block.records, block.offsets = None, memoryview(b""), memoryview(b"")


def _holds_of(run: RunQueue) -> Holds | None:
    if not isinstance(run.plan, RecordPlan) or not (uses := run.plan.block_uses()):
        return None
    return Holds(run, run.plan, uses)
