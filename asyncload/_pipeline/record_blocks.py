"""All that a pipeline knows of records. A block is fetched and unpacked once, for many batches.

    QUEUED --> FETCHING --> NEEDS_UNPACK <--> UNPACKING --> OPEN      any --> FREED
                  '--> UNUSABLE <----------------'

A sample that is a record waits here as READING, and gets a copy of its bytes when its block is
OPEN. So no sample keeps a block alive. What does is a *hold*, which a plan takes some time before
its first use of the block and gives up after its last. Without a plan, the blocks that were used
last stay, up to the window.

`RecordBlocks` is part of the scheduler, and like it is plain synchronous code. `unpack_block`, at
the end, runs in the workers.
"""

import bisect
import contextlib
import enum
import errno
import functools
import heapq
import itertools
import os
import pickle
import shutil
import tempfile
from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from asyncload._errors import redact, show
from asyncload._ipc.arena import WHOLE_TASK, Buffer, map_file
from asyncload._ipc.protocol import CallTask, Failure, Region, TaskDone
from asyncload._order.mix_plan import MixPlan
from asyncload._order.record_plan import BlockUses, RecordPlan
from asyncload._pipeline.batches import Assign, BatchFlow, Supplier
from asyncload._pipeline.commands import ReadDone, ReadEvent, ReadFailed, ReadRequest
from asyncload._pipeline.state import (
    NEW,
    READING,
    READY,
    Batch,
    RunQueue,
    Sample,
    Suspect,
    Task,
    WorkerLoad,
)
from asyncload._pipeline.tasks import least_loaded
from asyncload._sources.records import index
from asyncload._sources.records.formats import too_large
from asyncload._sources.records.index import BlockIndex, RecordRef, actual_row
from asyncload._sources.records.table import RecordTable, block_of
from asyncload._sources.table import EpochKey, SpanTable
from asyncload._workers.io_client import IOClient
from asyncload._workers.packed import load_record, pack_record, write_records

if TYPE_CHECKING:
    from asyncload._workers.source_producer import SourceProducer

_DESCRIPTORS = "/proc/{}/fd"  # through which a worker can open our files. macOS has none.
# Ahead of any batch's own reads, and of the horizon: a block that no batch needs yet will not be
# asked for again when the oldest does.
_PRIORITY = -1
_HOLDS_A_BLOCK = 4  # each lap of a mix holds its blocks anew, and it may have any number of laps


class BlockState(enum.Enum):
    QUEUED = enum.auto()  # wanted, and waiting for its turn to be fetched
    FETCHING = enum.auto()  # with the read service
    NEEDS_UNPACK = enum.auto()  # waiting for a worker
    UNPACKING = enum.auto()  # in an `Unpacking`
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


class SpillFile:
    """Room on local disk for a block that does not fit in memory. A worker writes it at `path`.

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


class BlockOrder(NamedTuple):
    """Tells a worker which block to unpack."""

    item_index: int  # of any of its records
    epoch_key: EpochKey
    stand_in: bool  # it has proved empty, and the bytes are those of the block that fills in


class RecordBlock:
    """One block, from when it is first wanted until it is freed."""

    most_crashes = 2  # as for a sample
    records: memoryview  # while OPEN, laid out as `write_records` says
    offsets: memoryview

    def __init__(self, ref: RecordRef, run: RunQueue, item_index: int) -> None:
        self.index, self.number = ref.blocks, ref.block
        self.found_by = item_index, (run.seed, run.epoch)
        self.use_stand_in(False)
        self.stored: int = ref.blocks.stored.item(ref.block)
        self.promised: int = ref.blocks.counts.item(ref.block)
        self.state = QUEUED
        self.holds = 0
        self.waiting: list[tuple[Sample, int]] = []  # each with its row
        self.inputs: dict[int, Buffer] = {}  # what has been fetched, by span
        self.fetched_at = 0.0
        self.fetched_in = 0  # the pass in which its reads began
        self.version: str | None = None  # of its shard, as they found it
        self.output: Buffer | SpillFile | None = None
        self.outdated = False  # it is being unpacked by code that has been replaced
        self.crashes = 0
        self.failure: Failure | None = None

    def use_stand_in(self, wanted: bool) -> None:
        """Choose what to fetch: an estimated block with no records is filled from another."""
        self.stands_in = wanted
        self.spans = self.index.reads(self.index.stand_in(self.number) if wanted else self.number)

    @property
    def url(self) -> str:
        return redact(self.index.shard(self.number).url)


class ExtentRead(NamedTuple):
    """The key of one of a block's reads. As one request, the gaps between them would be read."""

    requester: "RecordBlocks"
    block: RecordBlock
    span: int


class Unpacking(Task):
    """Turns a block's stored bytes into records. Its outcome is their number, or a `Failure`."""

    name, is_long = "unpack", True

    def __init__(self, owner: "RecordBlocks", block: RecordBlock) -> None:
        self._owner, self._block, self.size = owner, block, block.promised

    def message(self, task_id: int) -> CallTask:
        block = self._block
        inputs = [Region(part.offset, part.size) for _, part in sorted(block.inputs.items())]
        return CallTask(task_id, unpack_block, BlockOrder(*block.found_by, block.stands_in), inputs)

    def grow_output(self, size: int) -> Region | str | OSError:
        return self._owner.place(self._block, size)

    def finish(self, done: TaskDone) -> None:
        self._owner.unpacked(self._block, done)

    def suspects(self, place: int) -> Sequence[Suspect]:
        return [self._block]

    def retry(self, guilty: Sequence[Suspect], how: str) -> None:
        reason = f"two workers ended while unpacking its block; the second {how}"
        self._owner.put_back(self._block, Failure("unpacking", reason) if guilty else None)

    def describe(self, place: int) -> str:
        return f"a worker that is unpacking {show(self._block.url)}"


class Holds:
    """The blocks that one run's plan has yet to use, and those that it holds."""

    def __init__(self, run: RunQueue, plan: RecordPlan | MixPlan, uses: BlockUses) -> None:
        self.run = run
        self.plan = plan
        self.window = uses.window
        self.passed = -1  # the last step whose samples have all been admitted
        self.taken: list[tuple[int, int, RecordBlock]] = []  # a heap, by last step
        self._uses = enumerate(uses.blocks)
        self._next = next(self._uses, None)
        # The steps that are ours, in order. Those that are dealt singly need every block anyway.
        self.dealt: deque[Sequence[int]] = deque([range(plan.stop)] * (plan.stretch == 1))

    def upcoming(self) -> tuple[int, int] | None:
        """Our first step with the next block to hold, and the index of one of its records."""
        while self._next:
            use = self._next[1]
            earliest = max(use.first_step, self.passed + 1)
            while self.dealt and self.dealt[0][-1] < earliest:
                self.dealt.popleft()
            if not self.dealt:
                break
            step = self.dealt[0][bisect.bisect_left(self.dealt[0], earliest)]
            if step <= use.last_step:
                return step, use.item_index
            self._next = next(self._uses, None)
        return None

    def take(self, block: RecordBlock) -> None:
        assert self._next
        number, use = self._next
        block.holds += 1
        heapq.heappush(self.taken, (use.last_step, number, block))
        self._next = next(self._uses, None)

    def give_up(self, *, everything: bool = False) -> Iterator[RecordBlock]:
        while self.taken and (everything or self.taken[0][0] <= self.passed):
            block = heapq.heappop(self.taken)[2]
            block.holds -= 1
            yield block


class RecordBlocks(Supplier):
    """The blocks of one pipeline. `_move` makes every change of state, and does the accounting."""

    @staticmethod
    def is_needed(spans: SpanTable) -> bool:
        parts = getattr(spans, "parts", ())  # of a subset, a concatenation or a mix
        return isinstance(spans, BlockIndex) or any(map(RecordBlocks.is_needed, parts))

    def __init__(self, flow: BatchFlow) -> None:
        assert flow.spans
        self._flow, self._spans = flow, flow.spans
        self._ledger, self._budget = flow.ledger, flow.budget
        self._allocator, self._outbox, self._meter = flow.allocator, flow.outbox, flow.meter
        # For `stats()`: records as counted, and those left out or repeated for an estimate.
        self._meter.totals.update(records=0, misjudged=0, unpack_seconds=0.0)
        self._meter.levels.update(block_bytes=0)  # stored, of blocks being fetched or kept
        self._blocks: dict[tuple[BlockIndex, int], RecordBlock] = {}
        # Dicts of `None` are sets that keep their order.
        self._in_state: dict[BlockState, dict[RecordBlock, None]] = {s: {} for s in BlockState}
        self._awaited: dict[RecordBlock, None] = {}  # by samples, oldest first
        self._urgent: dict[RecordBlock, None] = {}  # those of them that are QUEUED
        self._servable: dict[RecordBlock, None] = {}  # and those that are OPEN or UNUSABLE
        self._unheld: dict[RecordBlock, None] = {}  # perhaps of no more use, longest unused first
        self._holds: dict[int, Holds | None] = {}  # by run; `None` if it cannot say what it needs
        self._stored = dict.fromkeys(BlockState, 0)  # bytes, by state
        self._in_memory = 0  # unpacked bytes
        self._workers = 1
        self._pass = 0

    # Events.

    def want(self, runs: list[RunQueue]) -> None:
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
        """Make room for all the batches of a stretch, or pipelines could only work in turns."""
        if (holds := self._holds[run]) and holds.plan.stretch > 1 and steps:
            holds.dealt.append(steps)
            if steps[-1] < holds.plan.stop:  # or else it was dealt whole, to a lone pipeline
                self._budget.reserve(min(len(steps), holds.plan.stretch) * holds.plan.batch_size)

    def begin(self) -> dict[str, str | None]:
        self._pass += 1
        blocks = [block for block in self._blocks.values() if block.state is not QUEUED]
        return {url: listed for block in blocks for url, _, _, _, listed, _ in block.spans[:1]}

    def outdate(self, urls: Container[str]) -> None:
        for block in [*self._in_state[OPEN], *self._in_state[UNUSABLE]]:
            if block.fetched_in < self._pass and any(span[0] in urls for span in block.spans):
                self._move(block, QUEUED if block.holds or block.waiting else FREED)

    def code_changed(self) -> None:
        for block in [*self._in_state[OPEN], *self._in_state[UNUSABLE]]:
            self._move(block, QUEUED if block.holds or block.waiting else FREED)
            block.use_stand_in(False)
        for block in self._in_state[UNPACKING]:
            block.outdated = True

    def claim(self, batch: Batch, samples: list[Sample]) -> list[Sample]:
        others = []
        for sample in samples:
            ref: Any = sample.spans
            if type(ref) is RecordRef:
                block = self._block(ref, batch.run, sample.index)
                sample.spans, sample.packed_item = block.spans, load_record
                if not block.waiting:
                    self._awaited[block] = None
                    self._classify(block)
                block.waiting.append((sample, ref.row))
            else:
                others.append(sample)
        for holds in filter(None, self._holds.values()):
            if holds.run is batch.run:
                holds.passed = max(holds.passed, batch.step - (batch.count[NEW] > 0))
                break
            if holds.passed >= 0 and holds.run.next_step is None:
                # Any steps that are left of this earlier run went to other pipelines.
                self._unheld |= dict.fromkeys(holds.give_up(everything=True))
        return others

    def reads_ended(self, events: list[ReadEvent], now: float) -> None:
        for event in events:
            self._read_ended(event, now)

    def _read_ended(self, event: ReadEvent, now: float) -> None:
        _, block, span = event.key
        if block.state is not FETCHING:  # freed since, or another of its reads has failed
            self._allocator.release(event.buffers if type(event) is ReadDone else ())
        elif type(event) is ReadFailed:
            self._fail(block, Failure.of(event.error))
        elif type(event) is ReadDone:
            agree = not block.inputs or block.version == event.version
            block.version = event.version if agree else None
            [block.inputs[span]] = event.buffers
            if len(block.inputs) == len(block.spans):
                block.fetched_at = now
                self._move(block, NEEDS_UNPACK)

    def place(self, block: RecordBlock, size: int) -> Region | str | OSError:
        """Where a block's records go: memory while they take about what was stored, or a file."""
        window = max([block.index.window, *(h.window for h in self._holds.values() if h)])
        room = min(window + self._slack(block.stored), self._budget.memory // 4)
        if self._in_memory + size <= room:
            block.output = self._allocator.allocate(size)
            self._in_memory += size
            return Region(block.output.offset, size)
        try:
            block.output = SpillFile(self._flow.settings.cache_folders, size)
        except OSError as error:
            return error
        return block.output.path

    def unpacked(self, block: RecordBlock, done: TaskDone) -> None:
        totals, stands_in = self._meter.totals, block.stands_in
        totals["unpack_seconds"] += done.times.busy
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
            block.records = output.view if isinstance(output, Buffer) else output.finish()
            block.offsets = block.records[: 8 * (done.outcome + 1)].cast("q")
            totals["records"] += block.promised
            totals["misjudged"] += abs((0 if stands_in else done.outcome) - block.promised)
            self._move(block, OPEN)

    def put_back(self, block: RecordBlock, failure: Failure | None) -> None:
        """Its worker died. Fail it, or have another unpack the stored bytes that it still has."""
        if failure:
            self._fail(block, failure)
        else:
            self._move(block, NEEDS_UNPACK)

    # Starting work.

    def serve(self) -> None:
        """Make READY the samples whose blocks are open, and fail those whose blocks are bad."""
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
        for sample, failure in failed:
            if sample.state is READING:  # an earlier failure may have ended its batch
                self._flow.fail_sample(sample, failure)

    def dispatch(self, workers: list[WorkerLoad], assign: Assign) -> None:
        """Give out blocks to unpack. That may take long, so one worker is kept for any decoding."""
        queue = self._in_state[NEEDS_UNPACK]
        while queue and (free := [worker for worker in workers if not worker.has_long_task]):
            block = next(filter(queue.__contains__, self._awaited), None)
            starved = self._awaited and not self._ledger.dispatchable
            if len(free) == 1 < len(workers) and not starved:
                return
            block = block or next(iter(queue))
            self._move(block, UNPACKING)
            assign(least_loaded(free), Unpacking(self, block))

    def fetch(self) -> bool:
        """Free what is done with, and fetch what is wanted."""
        self._workers = max(1, self._flow.sizing.wanted)
        self._take_holds(ahead=False)
        self._free_unheld()
        self._take_holds(ahead=True)
        self._meter.levels["block_bytes"] = self._kept() - self._stored[QUEUED]
        self._start_reads(self._flow.oldest, self._flow.reads.capacity)
        return bool(self._servable)

    def _start_reads(self, oldest: Batch | None, capacity: int) -> None:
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
                key = ExtentRead(self, block, number)
                self._outbox.reads.append(ReadRequest(key, _PRIORITY, [span]))
            capacity -= len(block.spans)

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
                is_far_ahead = len(holds.taken) > _HOLDS_A_BLOCK * len(self._blocks)
                if not in_use and (is_far_ahead or not ahead):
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
        """Free unused blocks. An UNUSABLE one costs nothing, and stays for substitutes to ask."""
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
            self._outbox.cancel_reads([ExtentRead(self, block, n) for n in range(len(block.spans))])
        if state not in _IN_FLIGHT:
            self._allocator.release(block.inputs.values())
            block.inputs = {}
        if block.output and state is not OPEN:
            self._in_memory -= block.output.size if isinstance(block.output, Buffer) else 0
            block.output.release()
            block.output, block.records, block.offsets = None, memoryview(b""), memoryview(b"")


def _holds_of(run: RunQueue) -> Holds | None:
    if not isinstance(run.plan, RecordPlan | MixPlan) or not (uses := run.plan.block_uses()):
        return None
    return Holds(run, run.plan, uses)


# In a worker.


def unpack_block(producer: "SourceProducer", client: IOClient, task: CallTask) -> int | Failure:
    """Write a block's records where any worker can load them, and say how many there are."""
    order: BlockOrder = task.arguments
    table, own = block_of(producer.table, order.item_index, order.epoch_key)

    def serialize(task: CallTask, place: int) -> list[Any]:
        block = table.blocks.stand_in(own) if order.stand_in else own
        records = _serialize(client, task, table, block, producer.class_names)
        if order.stand_in:
            table.check_stand_in(own, len(records))
        return records

    describe = functools.partial(Failure.of, stage="unpacking")
    records = client.run_user_code(serialize, describe, task, WHOLE_TASK)
    if isinstance(records, Failure):
        return records
    try:
        write_records(client, task, records)
    except OSError as error:
        summary = (
            f"its records do not fit in memory, and cannot be kept on disk ({error.strerror}). "
            "Make room in the cache's folder or in $TMPDIR, or lower shuffle_bytes"
        )
        return Failure("unpacking", summary, tolerable=False)
    return len(records)


def _serialize(
    client: IOClient, task: CallTask, table: RecordTable, block: int, names: dict[int, str]
) -> list[Any]:
    """A block's records as bytes. One that looks like passing the limit is measured first.

    Our own formats give plain values, which are pickled. Those of `read=` need a `Packer`.
    """
    beat = functools.partial(client.beat, task.id, WHOLE_TASK)
    view, promised = client.arena.view, table.blocks.counts.item(block)
    data = b"".join(view[at : at + length] for at, length in task.inputs)
    records: list[Any] = []
    for may_measure in True, False:
        size, kept = 0, True
        with contextlib.closing(table.unpack(block, data, lambda _: beat())) as made:
            for count, record in enumerate(made, 1):
                records.append(
                    pack_record(record, names, "read=") if table.read else pickle.dumps(record, 5)
                )
                size += len(records[-1])
                if size > index.MAX_BLOCK:
                    raise too_large(f"unpacked as far as its record {count:,}")
                if may_measure and size > index.MAX_BLOCK // 8:
                    kept &= size * promised <= index.MAX_BLOCK * count
                    if not kept:
                        records.clear()
                beat()
        if kept:
            break
    return records
