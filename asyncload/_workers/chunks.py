"""A worker's side of a stream: cutting a lane's next chunk, and running `process` on a chunk.

A lane's reader stays in the worker between tasks, with its decompressor and its read-ahead. That
only saves time: given a place at which it has no reader, a worker opens one there.
"""

import array
import functools
import itertools
import pickle
import time
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncload._arguments import format_size
from asyncload._errors import DecodeError, show
from asyncload._ipc.arena import WHOLE_TASK
from asyncload._ipc.protocol import CallTask, Failure, ReadFile
from asyncload._order.lanes import Place, bucket_key, bucketed
from asyncload._order.permutation import derive, permute
from asyncload._order.plan import Ints
from asyncload._sources.file import fill_marked
from asyncload._sources.records.formats import UserFault
from asyncload._sources.streams import StreamTable
from asyncload._sources.streams.blocks import BlockOrigin, Unskippable, Versions, Wait
from asyncload._sources.streams.lanes import MAX_BYTES, CutChunk, LaneReader, LaneSpec, Shards, Work
from asyncload._sources.table import Span
from asyncload._workers import seeding
from asyncload._workers.io_client import IOClient
from asyncload._workers.packed import load_record, pack_record, write_records
from asyncload._workers.source_producer import SourceProducer

MAX_SAMPLES = 2_000_000  # that `process` may make of one chunk

_STRANDS_FOR_BUCKETS = 8
_ONE_RECORD = (
    "process takes an iterator of records and yields samples. A function of one record belongs in "
    "decode, or in pack(encode, length)"
)
_TIME_SLICE = 0.1  # seconds, after which a cut lets the worker's other tasks have a turn


class CutOrder(NamedTuple):
    """Tells a worker which chunk to cut."""

    lanes: Hashable  # the `lanes_key` of its plan
    spec: LaneSpec
    number: int
    start: Place
    pass_number: int
    wanted: frozenset[Hashable]  # the readers of any other lanes are of no more use
    crashed: tuple[int, str] | None  # where and how workers have ended. Only name that place.


class Cut(NamedTuple):
    """A chunk whose records have been written to the task's output."""

    end: Place
    records: int
    origins: list[BlockOrigin]  # of its blocks
    places: Ints  # for each record, its block among those and its number in that
    versions: Versions
    read_in: int  # the earliest pass in which any of it was asked for
    skipped: list[Failure]
    has_lazy_files: bool

    def url(self, record: int) -> str | None:
        return self.origins[self.places.item(record, 0)].url

    def describe(self, record: int) -> str:
        origin = self.origins[self.places.item(record, 0)]
        place = origin.of(self.places.item(record, 1))
        return f"{place} of {show(origin.url)}" if origin.url else place


class ProcessOrder(NamedTuple):
    """Tells a worker which chunk to process. The task's one input has its records."""

    spec: LaneSpec
    lap: int
    number: int
    records: int


class Processed(NamedTuple):
    """A chunk's samples. They are in the task's output if it has one, or else are the records."""

    order: Ints  # the samples, as the lane gives them
    edges: Ints | None  # with `Buckets`: where each batch begins in `order`, and then the end
    records: Ints  # for each sample, the record that `process` had last taken


class FailedAt(NamedTuple):
    failure: Failure
    record: int


class _Reads:
    """Reads through the I/O process, and notes the pass in which each was asked for."""

    def __init__(self, client: IOClient, beat: Callable[[], None], pass_number: int) -> None:
        self.pass_number = self.latest = pass_number
        self.earliest = pass_number  # of those that the chunk in hand may have drawn on
        self._client, self._beat = client, beat
        self._asked_in: dict[int, int] = {}

    def ask(self, span: Span) -> int:
        url, start, length, size, listed, if_match = span
        ticket = self._client.ask(ReadFile(url, start, length, None, if_match, size, listed))
        self._asked_in[ticket] = self.pass_number
        return ticket

    def has_arrived(self, ticket: int) -> bool:
        return self._client.has_answer(ticket)

    def take(self, ticket: int) -> tuple[bytes, str | None]:
        self.latest = self._asked_in.pop(ticket)
        self.earliest = min(self.earliest, self.latest)
        self._beat()
        data, _, version = self._client.answer(ticket)
        return data, version

    def forget(self, ticket: int) -> None:
        del self._asked_in[ticket]
        self._client.forget(ticket)


class _OpenLane:
    """A lane's reader, and the chunk that it has begun."""

    def __init__(self, producer: SourceProducer, client: IOClient, order: CutOrder) -> None:
        table = _table(producer)
        part, spec = table.parts[order.spec.source], order.spec
        self._size, self._skips = table.chunk_size(part), client.settings.on_error != "raise"
        self._client, self._reads = client, _Reads(client, self._beat, order.pass_number)
        self._records, self._task, self._place = part.records, 0, WHOLE_TASK
        self._cutting: Generator[Wait, None, CutChunk] | None = None
        pack: Any = functools.partial(pickle.dumps, protocol=5)  # our formats give plain values
        if part.records.runs_user_code:
            pack = functools.partial(pack_record, names=producer.class_names, giver="the source")
        work = Work(
            reads=self._reads,
            beat=self._beat,
            working_on=self._working_on,
            seed_item=lambda lap, item: seeding.seed_sample(spec.seed, lap, item, seeding.LOOKUP),
            pack=pack,
        )
        strands = _STRANDS_FOR_BUCKETS if table.buckets and spec.shuffle else 1
        self.reader = LaneReader(part.records, spec, order.start, strands, work)

    def _beat(self) -> None:
        self._client.beat(self._task, self._place)

    def _working_on(self, place: int) -> None:
        self._place = place
        self._beat()

    def advance(self, task: CallTask) -> CutChunk | Wait:
        self._task, self._reads.pass_number = task.id, task.arguments.pass_number
        if isinstance(self._records, Shards):
            self._records.enter_pass(self._reads.pass_number)
        if not self._cutting:
            self._reads.earliest = self._reads.latest
            self._cutting = self.reader.cut(
                self._size.of_chunk(task.arguments.number), skips=self._skips
            )
        deadline = time.monotonic() + _TIME_SLICE
        try:
            while not (wait := next(self._cutting)).tickets and time.monotonic() < deadline:
                self._client.flush()
        except StopIteration as stop:
            self._cutting = None
            chunk: CutChunk = stop.value
            return chunk
        return wait

    def report(self, chunk: CutChunk) -> Cut:
        return Cut(
            end=chunk.end,
            records=len(chunk.records),
            origins=chunk.origins,
            places=np.array(chunk.places, np.int64),
            versions=chunk.versions,
            read_in=self._reads.earliest,
            skipped=[_read_failure(error)._replace(shared=True) for error in chunk.skipped],
            has_lazy_files=chunk.has_lazy_files,
        )


def cut_chunk(producer: SourceProducer, client: IOClient, task: CallTask) -> Cut | Wait | Failure:
    """Cut a chunk, or as much of it as can be without waiting for storage."""
    order: CutOrder = task.arguments
    lanes: dict[tuple[Hashable, LaneSpec], _OpenLane] = producer.kept
    key = order.lanes, order.spec
    for other in [other for other in lanes if other[0] not in order.wanted]:
        lanes.pop(other).reader.close()
    if order.crashed:
        return _crash_failure(_table(producer), order.spec, *order.crashed)
    attempts = itertools.count()

    def cut(task: CallTask, place: int) -> CutChunk | Wait:
        if key in lanes and (next(attempts) or lanes[key].reader.start[:2] != order.start[:2]):
            lanes.pop(key).reader.close()
        if key not in lanes:
            lanes[key] = _OpenLane(producer, client, order)
            next(attempts)
        try:
            return lanes[key].advance(task)
        except BaseException:  # Ctrl-C too, after which the training process may go on
            lanes.pop(key).reader.close()
            raise

    outcome: CutChunk | Wait | Failure = client.run_user_code(cut, _read_failure, task, WHOLE_TASK)
    if isinstance(outcome, CutChunk):
        write_records(client, task, outcome.records)
        return lanes[key].report(outcome)
    return outcome


def _crash_failure(table: StreamTable, spec: LaneSpec, place: int, how: str) -> Failure:
    records = table.parts[spec.source].records
    name, url = (str(records), None) if place == WHOLE_TASK else records.name(place)
    summary = f"two workers ended while reading {name}; the second {how}"
    return Failure("reading a stream", summary, url, tolerable=False)


def _read_failure(error: BaseException) -> Failure:
    failure = Failure.of(error, getattr(error, "url", None), "reading a stream")
    if not isinstance(error, DecodeError):
        return failure
    trace = Failure.of(error.__cause__ or error).trace if type(error) is UserFault else ""
    summary = failure.summary.removeprefix(f"{type(error).__name__}: ")
    return failure._replace(summary=summary, trace=trace, tolerable=type(error) is not Unskippable)


class _Processing:
    """One run of `process` and of the buckets' `key` over a chunk."""

    def __init__(self, producer: SourceProducer, client: IOClient, task: CallTask) -> None:
        self._order: ProcessOrder = task.arguments
        self._producer, self._client, self._task = producer, client, task
        self._table = _table(producer)
        self.stage, self.taken, self._is_misused = "process", 0, False

    def run(self, task: CallTask, place: int) -> tuple[Processed, list[Any] | None]:
        spec, lap, number, count = self._order
        key = derive(spec.seed, spec.lane, lap, number)
        seeding.seed_sample(key, 0, 0, seeding.PROCESS)
        process, buckets = self._table.parts[spec.source].process, self._table.buckets
        packed: list[Any] | None = None
        keys, records = [], array.array("q", range(0 if process else count))
        if process:
            packed, size = [], 0
            for sample in self._samples(process(self._records())):
                packed.append(pack_record(sample, self._producer.class_names, "process"))
                records.append(max(0, self.taken - 1))
                if (size := size + len(packed[-1])) > MAX_BYTES or len(packed) > MAX_SAMPLES:
                    raise DecodeError(
                        f"it has made {len(packed):,} samples and {format_size(size)} of one "
                        f"chunk, and the limit is {MAX_SAMPLES:,} or {format_size(MAX_BYTES)}. "
                        "Lower chunk_bytes, or leave what grows a sample to decode"
                    )
                if buckets:
                    keys.append(self._key(sample))
                self._client.beat(task.id, records[-1])
        elif buckets:
            keys = [*map(self._key, self._records())]
        order, edges = _shuffled(len(records), key, spec.shuffle), None
        if buckets:
            batches = bucketed(buckets, {at: keys[at] for at in order.tolist()})
            batches = [batches[at] for at in _shuffled(len(batches), derive(key), spec.shuffle)]
            order = np.fromiter(itertools.chain(*batches), np.int64)
            edges = np.cumsum([0, *map(len, batches)])
        return Processed(order, edges, np.array(records, np.int64)), packed

    def _records(self) -> Iterator[Any]:
        [region], count = self._task.inputs, self._order.records
        view = self._client.arena.view[region.offset : region.offset + region.size]
        offsets = view[: 8 * (count + 1)].cast("q").tolist()
        for self.taken, (start, end) in enumerate(itertools.pairwise(offsets), 1):
            self._client.beat(self._task.id, self.taken - 1)
            yield load_record(bytes(view[start:end]), self._producer.classes)

    def _samples(self, made: Any) -> Iterable[Any]:
        if not isinstance(made, Iterable) or isinstance(made, str | bytes | Mapping):
            self._is_misused = True
            raise TypeError(f"it returned {type(made).__name__}. {_ONE_RECORD}")
        return made

    def _key(self, sample: Any) -> Any:
        assert self._table.buckets
        self.stage = "the key of Buckets"
        key = bucket_key(self._table.buckets, sample)
        self.stage = "process"
        return key

    def describe(self, error: BaseException) -> FailedAt:
        failure = Failure.of(error, stage=self.stage)
        if not self.taken and "'generator'" in failure.summary:
            failure = failure._replace(summary=f"{failure.summary}. {_ONE_RECORD}", tolerable=False)
        # What a resume might not meet is never passed over, as that would shift the lane.
        if failure.stage == "read" or isinstance(error, MemoryError) or self._is_misused:
            failure = failure._replace(tolerable=False)
        return FailedAt(failure, max(0, self.taken - 1))


def process_chunk(producer: SourceProducer, client: IOClient, task: CallTask) -> Any:
    """Make a chunk's records into samples, and say in which order the lane gives them."""
    processing = _Processing(producer, client, task)
    result = client.run_user_code(processing.run, processing.describe, task, WHOLE_TASK)
    if isinstance(result, FailedAt):
        return result
    processed, packed = result
    if packed:
        write_records(client, task, packed)
    return processed


def load_with_lazy_files(data: bytes, classes: dict[str, Any]) -> Any:
    """As `load_record`, with each lazy file in it opened."""
    return fill_marked(load_record(data, classes), iter(()))


def _shuffled(count: int, key: int, shuffle: bool) -> Ints:
    return permute(np.arange(count), count, key) if shuffle else np.arange(count)


def _table(producer: SourceProducer) -> StreamTable:
    assert isinstance(producer.table, StreamTable)
    return producer.table
