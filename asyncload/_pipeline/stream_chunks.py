"""All that a pipeline knows of streams: it keeps this rank's lanes, and forms batches from them.

    Cutting (the worker that has the lane's reader) --> Processing (any worker) --> the lane
    lanes --a Taker, as the plan's turns say--> a step's samples --> the usual decoding

A lane's chunks are cut one after another, processed side by side, and counted in order. A lane
outlasts a run, so the next pass goes on with it. Asked for a sample that it has let go of, it
starts again from an anchor. Like the scheduler, this is plain synchronous code.
"""

import math
from collections import deque
from collections.abc import Container, Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from asyncload._errors import show
from asyncload._ipc.arena import Buffer
from asyncload._ipc.protocol import CallTask, Failure, Feed, ItemFailure, Region, TaskDone
from asyncload._order.lanes import Anchor, LaneTurns, Place, StreamNote, StreamPlan
from asyncload._order.permutation import derive
from asyncload._order.plan import BatchIndices
from asyncload._pipeline.batches import Assign, BatchFlow, Supplier
from asyncload._pipeline.sizing import blend
from asyncload._pipeline.state import READY, Batch, RunQueue, Sample, Suspect, Task, WorkerLoad
from asyncload._pipeline.tasks import least_loaded
from asyncload._sources.streams import StreamSpans
from asyncload._sources.streams.blocks import Wait
from asyncload._sources.streams.lanes import LaneSpec
from asyncload._sources.table import SpanTable
from asyncload._workers.chunks import (
    Cut,
    CutOrder,
    FailedAt,
    Processed,
    ProcessOrder,
    cut_chunk,
    load_with_lazy_files,
    process_chunk,
)
from asyncload._workers.packed import load_record

# A lane that gives no sample from so many chunks in a row, or from so many laps for each lane that
# there is, is an error.
MAX_EMPTY_CHUNKS, MAX_EMPTY_LAPS = 1000, 32

_BARREN_CHUNKS = 16  # after so many empty ones, only a lane that is waited for reads on
_STEPS_AHEAD = 8  # formed before the scheduler asks for them
_AHEAD_FOR_A_WORKER = 32_000_000  # bytes of chunks, if that is more than one for each lane
_BUCKET_BITS = 22  # a sample's position is its batch's, and then so many bits of its own
_READ_AGAIN = Failure("reading a stream", "its files have changed", tolerable=False)

LaneName = tuple[int, int]  # a source, and a lane


class Chunk:
    """One chunk, from when it has been cut until its lane and the steps formed from it let go."""

    most_crashes = 2  # as for a sample
    anchor: Anchor  # once it has been counted

    def __init__(self, number: int, start: Place, cut: Cut, records: Buffer, read_at: float):
        self.number, self.start, self.cut, self.read_at = number, start, cut, read_at
        self.buffer = records  # or once it is processed, its samples
        self.result: Processed | None = None
        self.failure: Failure | None = None
        self.in_task = False
        self.crashes = 0
        self.skipped = cut.skipped  # bad records in it, or in empty chunks just before it

    @property
    def is_done(self) -> bool:
        return bool(self.result or self.failure or not self.cut.records)

    @property
    def size(self) -> int:
        """In samples, or with `Buckets` in batches."""
        if not self.result:
            return 0
        return len(self.result.order) if self.result.edges is None else len(self.result.edges) - 1

    def rows(self, count: int) -> list[int]:
        """The samples that its lane gives after `count`."""
        assert self.result
        (order, edges, _), at = self.result, count - self.anchor.before
        return [order.item(at)] if edges is None else order[edges[at] : edges[at + 1]].tolist()

    def __str__(self) -> str:
        if not self.cut.records:
            return f"chunk {self.number:,}, which has no records"
        return f"the chunk that starts at {self.cut.describe(0)}"


class Lane:
    """One source's lane, from some anchor on."""

    most_crashes = 2

    def __init__(self, plan: StreamPlan, name: LaneName, anchor: Anchor | None, count: int) -> None:
        source, lane = name
        seed = derive(plan.seed, plan.salts[source])
        self.plan, self.spec = plan, LaneSpec(source, lane, plan.lanes, seed, plan.shuffle)
        self.expected = anchor  # until its chunk has been made again
        # The next chunk to cut.
        self.number, self.place = (
            (anchor.number, anchor.start) if anchor else (0, Place(plan.epoch))
        )
        self.coming: deque[Chunk] = deque()  # cut, and not yet counted
        self.open: deque[Chunk] = deque()  # counted, and not empty
        # Counts of samples: in all counted chunks; that steps have been formed of; and below which
        # none is wanted again.
        self.made, self.reached, self.floor = anchor.before if anchor else 0, count, count
        self.skipped: list[Failure] = []  # since the last chunk that had samples
        self.empty: tuple[int, int] = self.number, self.place.lap  # where those without began
        self.last_filled = ""  # the latest of them that had records
        self.failure: Failure | None = None  # that comes after `made`
        self.holder: WorkerLoad | None = None  # the worker that has its reader
        self.is_cutting = self.is_dropped = False
        self.awaited: list[int] = []  # the reads that its reader has paused for
        self.read_at, self.last_url = 0.0, ""  # of the latest such pause
        self.crashes = 0
        self.crashed: tuple[int, str] | None = None  # where and how, once it has too often
        self.cut_failure: Failure | None = None  # that comes after `coming`

    @property
    def is_cut(self) -> bool:
        """Whether there is nothing more to cut."""
        over = not self.plan.shuffle and self.place.lap > self.plan.epoch
        return over or bool(self.failure or self.cut_failure)

    @property
    def first(self) -> int:
        """The earliest count that it still has, or will have, a sample for."""
        return self.open[0].anchor.before if self.open else self.made

    def find(self, count: int) -> Chunk | None:
        if count >= self.made:
            return None
        return next(chunk for chunk in reversed(self.open) if chunk.anchor.before <= count)

    def let_go(self, count: int) -> None:
        self.floor = max(self.floor, count)
        while self.open and self.open[0].anchor.before + self.open[0].size <= self.floor:
            self.open.popleft().buffer.release()

    def drop(self) -> None:
        self.is_dropped = True
        for chunk in *self.open, *self.coming:
            chunk.buffer.release()
        self.open, self.coming = deque(), deque()


class ChunkTask(Task):
    size = 1

    def __init__(self, owner: "StreamChunks", lane: Lane) -> None:
        self._owner, self._lane = owner, lane
        self.output: Buffer | None = None
        self._crashed_at = 0  # the place that its worker last named

    def grow_output(self, size: int) -> Region:
        self.output = self._owner.allocator.allocate(size)
        return Region(self.output.offset, size)

    def _free(self) -> None:
        if self.output:
            self.output.release()


class Cutting(ChunkTask):
    """Reads a lane's next records. Its outcome is a `Cut`, a `Wait` or a `Failure`."""

    name = "read a chunk"

    def message(self, task_id: int) -> CallTask:
        owner, lane = self._owner, self._lane
        chunk = lane.plan.lanes_key, lane.spec, lane.number, lane.place
        order = CutOrder(*chunk, owner.passes, owner.wanted, lane.crashed)
        return CallTask(task_id, cut_chunk, order)

    def finish(self, done: TaskDone) -> None:
        lane, outcome = self._lane, done.outcome
        lane.is_cutting = False
        if lane.is_dropped:
            self._free()
        elif isinstance(outcome, Wait):
            lane.awaited = outcome.tickets
        elif isinstance(outcome, Failure):
            lane.cut_failure = outcome._replace(tolerable=False)
        else:
            assert self.output
            lane.coming.append(Chunk(lane.number, lane.place, outcome, self.output, lane.read_at))
            lane.number, lane.place, lane.crashes = lane.number + 1, outcome.end, 0
        self._owner.count_chunks(lane)

    def suspects(self, place: int) -> Sequence[Suspect]:
        self._crashed_at = place
        return [self._lane]

    def retry(self, guilty: Sequence[Suspect], how: str) -> None:
        lane = self._lane
        lane.is_cutting = False
        self._free()
        if guilty and not lane.crashed:  # only a worker can say which shard that is
            lane.crashed = self._crashed_at, how
        elif guilty:
            reason = f"workers keep ending while reading {self._what()}; the last {how}"
            lane.cut_failure = Failure("reading a stream", reason, tolerable=False)
            self._owner.count_chunks(lane)

    def describe(self, place: int) -> str:
        return f"a worker that is reading {self._what()}"

    def _what(self) -> str:
        lane = self._lane
        near = f", in or after {show(lane.last_url)}" if lane.last_url else ""
        return f"chunk {lane.number:,} of lane {lane.spec.lane}{near}"


class Processing(ChunkTask):
    """Makes a chunk's records into samples. Its outcome is `Processed` or `FailedAt`."""

    name, is_long = "process", True

    def __init__(self, owner: "StreamChunks", lane: Lane, chunk: Chunk) -> None:
        super().__init__(owner, lane)
        self._chunk, self._input, self.size = chunk, chunk.buffer, chunk.cut.records
        self._input.retain()

    def message(self, task_id: int) -> CallTask:
        chunk, records = self._chunk, Region(self._input.offset, self._input.size)
        order = ProcessOrder(self._lane.spec, chunk.start.lap, chunk.number, chunk.cut.records)
        return CallTask(task_id, process_chunk, order, [records])

    def finish(self, done: TaskDone) -> None:
        chunk, outcome = self._chunk, done.outcome
        self._input.release()
        if self._lane.is_dropped:
            self._free()
        elif isinstance(outcome, FailedAt):
            self._fail(*outcome)
        else:
            chunk.result = outcome
            if self.output:
                chunk.buffer.release()
                chunk.buffer = self.output
        self._owner.count_chunks(self._lane)

    def suspects(self, place: int) -> Sequence[Suspect]:
        self._crashed_at = max(0, place)
        return [self._chunk]

    def retry(self, guilty: Sequence[Suspect], how: str) -> None:
        self._chunk.in_task = False
        self._input.release()
        self._free()
        if guilty:
            # A resume might not run out of memory or of time, and the lane would then shift.
            recurs = not ("SIGKILL" in how or "no progress" in how)
            reason = f"two workers ended; the second {how}"
            self._fail(Failure("process", reason, tolerable=recurs), self._crashed_at)
            self._owner.count_chunks(self._lane)

    def describe(self, place: int) -> str:
        return f"a worker that is processing {self._chunk}"

    def _fail(self, failure: Failure, record: int) -> None:
        url = self._chunk.cut.url(record)
        place = f"at {self._chunk.cut.describe(record)}" + f", in {self._chunk}" * bool(record)
        self._chunk.failure = failure._replace(
            summary=f"{failure.summary} ({place})",
            url=failure.url or (url and show(url)),
            shared=True,
        )


class Pick(NamedTuple):
    """One sample of a step."""

    chunk: Chunk
    row: int


class Step:
    """A step's samples, from when it is begun until its batch is closed."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.turns = 0  # the positions that it has taken
        self.picks: dict[int, Pick] = {}  # by the sample's position
        self.chunks: dict[Chunk, Buffer] = {}  # each is retained
        self.counts: dict[Lane, int] = {}  # after it
        self.note = StreamNote({})
        self.skipped: list[Failure] = []
        self.failure: Failure | None = None

    def release(self) -> None:
        for buffer in self.chunks.values():
            buffer.release()


class Taker:
    """Forms one run's steps from the lanes."""

    def __init__(self, run: RunQueue, plan: StreamPlan, first: int) -> None:
        self.run, self.plan, self.turns = run, plan, plan.turns
        (rank, world, _), cursor = plan.rank_info, plan.cursor(first)
        self.weights, self.skip = list(plan.weights), 0
        counts = plan.counts_at(first)
        if not plan.shuffle and sum(map(bool, self.weights)) > 1:
            # No state says where each of its sources ended, so it is replayed from the start.
            self.skip, cursor, counts = cursor // world, 0, counts * 0
        self.position = cursor + (rank - cursor) % world  # the next that this rank takes
        self.counts: dict[LaneName, int] = {
            (source, lane): counts.item(source, lane)
            for source, weight in enumerate(self.weights)
            for lane in range(rank, plan.lanes, world)
            if weight
        }
        positions = range(self.position, self.position + plan.each * world, world)
        self.first_lanes = {*map(self.turns.at, positions)}  # no others are read before a batch
        self.awaited: Lane | None = None  # the one that a step last had to wait for
        self.has_begun = False  # the lanes have been set to its counts
        self.step: Step | None = Step(first)  # the one being formed; `None` after the last
        self.formed: deque[Step] = deque()
        self.picks: dict[int, Pick] = {}  # of all those
        self.last_chunks: dict[LaneName, Chunk] = {}

    def anchor(self, name: LaneName) -> Anchor | None:
        """The plan's, unless it is of a later place or of another pass."""
        anchor, count = self.plan.anchors.get(name), self.counts[name]
        if not (anchor and count and anchor.before <= count):
            return None
        return anchor if self.plan.shuffle or anchor.start.lap == self.plan.epoch else None

    def pass_over(self, source: int) -> None:
        """That source's one lap has ended."""
        self.weights[source] = Fraction(0)
        if any(self.weights):
            self.turns = LaneTurns(self.plan.lanes, self.plan.rank_info.world, self.weights)

    def release(self) -> None:
        for step in *self.formed, *filter(None, [self.step]):
            step.release()


def _if_nothing_passed(taker: Taker, lane: Lane) -> Failure | None:
    """The error for one whole pass with no sample. One rank of several may well have none."""
    if any(taker.weights) or any(taker.counts.values()) or taker.plan.rank_info.world > 1:
        return None
    if lane.skipped:
        return lane.skipped[-1]._replace(tolerable=False)
    last = f", up to {lane.last_filled}" if lane.last_filled else ", which has no records"
    return Failure("process", f"there was no sample in the whole stream{last}", tolerable=False)


class StreamChunks(Supplier):
    """The lanes of one pipeline, and a `Taker` for each of its runs."""

    @staticmethod
    def is_needed(spans: SpanTable) -> bool:
        return isinstance(spans, StreamSpans)

    def __init__(self, flow: BatchFlow) -> None:
        self._flow, self.allocator = flow, flow.allocator
        self.passes = 0
        self.wanted: frozenset[Hashable] = frozenset()  # the `lanes_key`s of the runs
        self._lanes: dict[Hashable, dict[LaneName, Lane]] = {}
        self._takers: dict[int, Taker | None] = {}  # by run; `None` until it is dealt steps
        self._runs: dict[int, RunQueue] = {}
        self._active: Taker | None = None  # the one that the lanes are working for
        self._has_formed = self._is_outdated = False
        # Of a source's recent chunks.
        self._samples_each: dict[int, float] = {}
        self._bytes_each: dict[int, float] = {}
        flow.meter.levels.update(block_bytes=0)

    # Events.

    def want(self, runs: list[RunQueue]) -> None:
        old, self._runs = self._takers, {run.id: run for run in runs}
        self._takers = {run.id: old.pop(run.id, None) for run in runs}
        for taker in filter(None, old.values()):
            taker.release()
            self._active = None if taker is self._active else self._active
        self.wanted = frozenset(run.spec.plan.lanes_key for run in runs)
        for key in [key for key in self._lanes if self._is_outdated or key not in self.wanted]:
            self._drop(key)
        self._is_outdated &= not old

    def dealt(self, run: int, steps: Sequence[int]) -> None:
        """One pipeline makes all the steps, since it alone has the lanes."""
        if not self._takers[run] and steps and steps[0] < (plan := self._runs[run].spec.plan).stop:
            self._takers[run] = Taker(self._runs[run], plan, steps[0])

    def begin(self) -> dict[str, str | None]:
        self.passes += 1
        return {}

    def outdate(self, urls: Container[str]) -> None:
        """A changed chunk would move all that follow, so the trainer is to start the run over."""
        self._is_outdated = True

    def code_changed(self) -> None:
        for key in list(self._lanes):
            self._drop(key)

    def claim(self, batch: Batch, samples: list[Sample]) -> list[Sample]:
        flow, taker = self._flow, self._takers[batch.run.id]
        assert taker
        step = taker.formed[batch.step - taker.formed[0].number]
        batch.note, batch.passed_over = step.note, [ItemFailure(None, f) for f in step.skipped]
        if self._is_outdated:
            batch.admitted_at = -math.inf  # an error from before the pass has the run made again
        if failure := _READ_AGAIN if self._is_outdated else step.failure:
            flow.deliver(batch, error=ItemFailure(None, failure))
        elif not step.picks:
            flow.deliver(batch)
        else:
            self._supply(batch, samples, taker, step)
        return []

    def _supply(self, batch: Batch, samples: list[Sample], taker: Taker, step: Step) -> None:
        flow, size = self._flow, 0
        for sample in samples:
            chunk, row = taker.picks[sample.position]
            buffer, result = step.chunks.get(chunk, chunk.buffer), chunk.result
            assert result
            start, end = buffer.view[8 * row : 8 * row + 16].cast("q")
            sample.inputs = [buffer.slice(start, end - start)]
            sample.packed_item = load_with_lazy_files if chunk.cut.has_lazy_files else load_record
            if url := chunk.cut.url(result.records.item(row)):
                sample.spans = [(url, 0, None, None, None, None)]  # to name it in an error
            flow.ledger.charge_sample(sample, end - start)
            size += end - start
        for chunk in step.chunks:
            if batch.run.early or chunk.cut.read_in < self.passes:
                batch.early_files |= chunk.cut.versions
        flow.budget.saw_raw(size // len(samples), len(samples))
        flow.ledger.move_samples(samples, READY)
        # A wait for `process` is a wait for the workers, and not for storage.
        flow.ledger.note_read(batch, max(chunk.read_at for chunk in step.chunks))

    def count_chunks(self, lane: Lane) -> None:
        """Count, in order, those of a lane's chunks that are done."""
        while lane.coming and lane.coming[0].is_done and not lane.failure:
            chunk = lane.coming.popleft()
            chunk.anchor = Anchor(chunk.number, lane.made, chunk.size, chunk.start, chunk.cut.end)
            lane.open.append(chunk)
            self._count(lane, chunk)
            if not chunk.size and not lane.is_dropped:
                lane.open.pop().buffer.release()
            lane.let_go(0)
        if not lane.coming:
            lane.failure = lane.failure or lane.cut_failure

    def _count(self, lane: Lane, chunk: Chunk) -> None:
        settings, source, expected = self._flow.settings, lane.spec.source, lane.expected
        lane.expected = None
        if chunk.failure and (settings.on_error == "raise" or not chunk.failure.tolerable):
            lane.failure = chunk.failure
            return
        if expected and (expected.samples, expected.end[:2]) != (chunk.size, chunk.cut.end[:2]):
            self._miscounted(lane, chunk, expected)
            return
        self._samples_each[source] = blend(self._samples_each.get(source), chunk.size, 0.2)
        self._bytes_each[source] = blend(self._bytes_each.get(source), chunk.buffer.size, 0.2)
        lane.made += chunk.size
        lane.skipped = [
            *dict.fromkeys(filter(None, [*lane.skipped, *chunk.skipped, chunk.failure]))
        ]
        if chunk.size:
            chunk.skipped, lane.skipped = lane.skipped, []
            lane.empty = chunk.number + 1, chunk.cut.end.lap
            return
        chunks, laps = chunk.number + 1 - lane.empty[0], chunk.cut.end.lap - lane.empty[1]
        is_barren = chunks >= MAX_EMPTY_CHUNKS or laps >= MAX_EMPTY_LAPS * lane.plan.lanes
        if len(lane.skipped) > settings.max_errors or (is_barren and lane.skipped):
            last = lane.skipped[-1]
            summary = f"{last.summary} (errors since the lane's last sample: {len(lane.skipped):,})"
            lane.failure = last._replace(summary=summary, tolerable=False)
        elif is_barren and lane.plan.shuffle:
            summary = (
                f"lane {lane.spec.lane} has had no sample from {chunks:,} chunks in a row, the "
                f"last being {lane.last_filled or chunk}. If it is meant to pass so few records, "
                "raise chunk_bytes, or for a tiny source lower lanes"
            )
            lane.failure = Failure("process", summary, tolerable=False)
        if chunk.cut.records:
            lane.last_filled = str(chunk)

    def _miscounted(self, lane: Lane, chunk: Chunk, expected: Anchor) -> None:
        """An anchor's chunk has come out differently. Fail, or go on from the next."""
        if lane.plan.strict:
            same = expected.samples == chunk.size
            how = "ends elsewhere" if same else f"gives {chunk.size:,} samples"
            summary = (
                f"{chunk} gave {expected.samples:,} samples before, and {how} now, so the stream "
                "cannot go on where it was. process and read= must give the same samples for the "
                "same records every time. If you have changed them, use load_state_dict(state, "
                "strict=False) to go on from each lane's next chunk"
            )
            url = chunk.cut.url(0) if chunk.cut.records else None
            lane.failure = Failure("process", summary, url and show(url), tolerable=False)
            return
        before = min(lane.floor, expected.before + expected.samples)
        following = Anchor(expected.number + 1, before, 0, expected.end, expected.end)
        name = lane.spec.source, lane.spec.lane
        self._restart(lane.plan, name, following, lane.floor).expected = None

    # Forming steps.

    def serve(self) -> None:
        for taker in self._takers.values():
            if not taker:
                continue
            self._retire(taker)
            while taker.step and self._needs_step(taker):
                self._activate(taker)
                if not self._form(taker, taker.step):
                    return
            if taker.step and taker.step.number < taker.plan.stop:
                return

    def _retire(self, taker: Taker) -> None:
        """Let go of the steps that have been handed over."""
        run, formed = taker.run, taker.formed
        while formed and (step := formed[0]).number < run.admitted_to:
            if (run.id, step.number) in self._flow.batches:
                return
            formed.popleft().release()
            for position in step.picks:
                del taker.picks[position]
            for lane, count in step.counts.items():
                lane.let_go(count)

    def _needs_step(self, taker: Taker) -> bool:
        """Whether the scheduler is about to admit it, or a bad batch needs a substitute."""
        assert taker.step
        soon = max(taker.run.admitted_to, taker.run.next_step or 0) + _STEPS_AHEAD
        if taker.step.number < min(taker.plan.stop, soon):
            return True
        return any(batch.run is taker.run for batch in self._flow.lacking_substitutes)

    def _activate(self, taker: Taker) -> None:
        """Set the lanes to a run's first counts, keeping what they have from there on."""
        self._active = taker
        if taker.has_begun:
            return
        taker.has_begun = True
        for name, count in taker.counts.items():
            lane, anchor = self._lane(taker, name), taker.anchor(name)
            if lane.failure or (anchor and anchor.number > lane.number):
                lane = self._restart(taker.plan, name, anchor, count)
            lane.reached = lane.floor = count

    def _lane(self, taker: Taker, name: LaneName) -> Lane:
        lane, count = self._lanes.get(taker.plan.lanes_key, {}).get(name), taker.counts[name]
        if lane and lane.first <= count:
            return lane
        return self._restart(taker.plan, name, taker.anchor(name), count)

    def _restart(self, plan: StreamPlan, name: LaneName, anchor: Anchor | None, count: int) -> Lane:
        lanes, lane = self._lanes.setdefault(plan.lanes_key, {}), Lane(plan, name, anchor, count)
        if old := lanes.get(name):
            old.drop()
            lane.holder = old.holder
        lanes[name] = lane
        return lane

    def _drop(self, key: Hashable) -> None:
        for lane in self._lanes.pop(key).values():
            lane.drop()

    def _form(self, taker: Taker, step: Step) -> bool:
        """Take what the lanes have for a step. If that completes it, feed it to the scheduler."""
        plan = taker.plan
        while step.turns < plan.each and any(taker.weights) and not step.failure:
            name = taker.turns.at(taker.position)
            lane, count = self._lane(taker, name), taker.counts[name]
            if chunk := lane.find(count):
                self._take(taker, step, name, lane, chunk)
            elif lane.failure:
                step.failure = lane.failure
            elif lane.is_cut and not lane.coming:
                step.skipped += lane.skipped
                taker.pass_over(name[0])
                step.failure = _if_nothing_passed(taker, lane)
            else:
                taker.first_lanes.add(name)
                taker.awaited = lane
                return False
        if plan.drop_last and step.turns < plan.each:
            step.picks = {}
        step.note = step.note._replace(is_end=not step.picks)
        taker.formed.append(step)
        taker.picks |= step.picks
        taker.step = Step(step.number + 1) if step.picks and not step.failure else None
        positions = [*step.picks] or [taker.position]  # a batch cannot be empty
        batches, self._has_formed = [BatchIndices(positions, positions)], True
        self._flow.feed(taker.run, Feed(taker.run.id, step.number, batches, not taker.step))
        return True

    def _take(self, taker: Taker, step: Step, name: LaneName, lane: Lane, chunk: Chunk) -> None:
        count, position = taker.counts[name], taker.position
        taker.position += taker.plan.rank_info.world
        taker.counts[name] = lane.reached = count + 1
        if taker.skip:
            taker.skip -= 1
            lane.let_go(count)
            return
        step.turns, step.counts[lane] = step.turns + 1, count + 1
        if chunk not in step.chunks:
            step.chunks[chunk] = chunk.buffer
            chunk.buffer.retain()
        if taker.last_chunks.get(name) is not chunk:
            taker.last_chunks[name], step.note.anchors[name] = chunk, chunk.anchor
        if count == chunk.anchor.before:
            step.skipped += chunk.skipped
        assert chunk.result
        first = position if chunk.result.edges is None else position << _BUCKET_BITS
        for position, row in enumerate(chunk.rows(count), first):
            step.picks[position] = Pick(chunk, row)

    # Starting work.

    def dispatch(self, workers: list[WorkerLoad], assign: Assign) -> None:
        """Cut and process chunks, first for the lanes that will run dry first."""
        if not (taker := self._active) or not any(not w.has_long_task for w in workers):
            return
        lanes = self._lanes.get(taker.plan.lanes_key, {})
        names = [n for n in taker.counts if self._has_formed or n in taker.first_lanes]
        in_use = [lanes[n] for n in names if n in lanes and taker.weights[n[0]]]
        # Of a source that has had no sample, the lane that is waited for goes alone to its error.
        fertile = {n.spec.source for n in in_use if n.made}
        in_use = [
            n
            for n in in_use
            if n.spec.source in fertile or n.number < _BARREN_CHUNKS or n is taker.awaited
        ]
        total = sum(taker.weights) or 1
        shares = [float(weight / total) for weight in taker.weights]
        self._cut(taker, in_use, shares, workers, assign)
        queue = [
            (self._turns_left(lane, ahead, shares), lane, chunk)
            for lane in in_use
            for ahead, chunk in enumerate(lane.coming)
            if not (chunk.in_task or chunk.is_done)
        ]
        for _, lane, chunk in sorted(queue, key=lambda entry: entry[0]):
            # A worker that is decoding is left to that, while more waits to be decoded.
            decoding = bool(self._flow.ledger.dispatchable)
            free = [w for w in workers if not (w.has_long_task or decoding * w.samples)]
            if workers[-1].loan is not None:  # our own cut for the borrowed ones, which comes first
                free = [w for w in free if w.loan is not None or not w.tasks]
            if not free:
                return
            holders = {each.holder for each in in_use}
            chunk.in_task = True
            worker = least_loaded([w for w in free if w not in holders] or free)
            assign(worker, Processing(self, lane, chunk))

    def _turns_left(self, lane: Lane, chunks: int, shares: list[float]) -> float:
        """How many turns of the lanes a lane lasts for, with so many more chunks."""
        source = lane.spec.source
        expected = chunks * max(0.25, self._samples_each.get(source, math.inf)) if chunks else 0
        return (lane.made - lane.reached + expected) / shares[source]

    def _cut(
        self,
        taker: Taker,
        lanes: list[Lane],
        shares: list[float],
        workers: list[WorkerLoad],
        assign: Assign,
    ) -> None:
        """Keep a chunk ready for each lane, and besides enough for all workers, if they fit."""
        flow, sizes = self._flow, self._bytes_each
        rate = sum(shares[source] / max(0.25, n) for source, n in self._samples_each.items())
        chunks_each = max(1, 2 * len(workers) * len(shares) / max(1, len(taker.counts)))
        horizon = chunks_each / rate if rate else 0.0
        ahead = sum(
            sizes.get(lane.spec.source, 0) * (len(lane.coming) + max(0, len(lane.open) - 1))
            for lane in lanes
        )
        in_use = sum(sizes.get(lane.spec.source, 0) for lane in lanes)
        room = min(flow.budget.ceiling, max(1.25 * in_use, _AHEAD_FOR_A_WORKER * len(workers)))
        flow.meter.levels["block_bytes"] = ahead + in_use
        own = [worker for worker in workers if worker.loan is None]
        waiting = [(self._turns_left(n, len(n.coming), shares), n) for n in lanes if not n.is_cut]
        for left, lane in sorted(waiting, key=lambda entry: entry[0]):
            is_dry = lane.made <= lane.reached and not lane.coming
            ahead += sizes.get(lane.spec.source, 0) * (left < horizon)
            fits = ahead <= room and len(lane.coming) <= 2 * len(workers)
            if lane.is_cutting or not (is_dry or (left < horizon and fits)):
                continue
            if worker := self._reader_of(lane, lanes, own):
                lane.is_cutting = True
                assign(worker, Cutting(self, lane))

    def _reader_of(
        self, lane: Lane, lanes: list[Lane], workers: list[WorkerLoad]
    ) -> WorkerLoad | None:
        """The worker that is to cut a lane, if it can now."""
        if lane.holder not in workers:
            if len(workers) < self._flow.sizing.wanted:  # or the first to start would get them all
                return None
            holders = [each.holder for each in lanes]
            lane.holder, lane.awaited = min(workers, key=holders.count), []
        assert lane.holder
        if lane.awaited:
            lane.read_at = self._flow.now
            for request in lane.holder.requests:
                if request.token in lane.awaited:
                    lane.last_url = request.call.url
                    return None
            lane.awaited = []
        return None if lane.holder.has_long_task else lane.holder

    def fetch(self) -> bool:
        return False  # each reader asks for its own bytes
