"""Hands work to the workers, oldest batch first, and takes their results back."""

import functools
import itertools
from time import monotonic
from typing import TYPE_CHECKING, Any

from asyncload._ipc.arena import Allocator, Block
from asyncload._ipc.messages import GONE, Collate, Failure, Lookup, Place, Task, Written
from asyncload._pipeline.budget import Budget, blend
from asyncload._pipeline.parking import levels, parked_chunk, samples_to_park
from asyncload._pipeline.pool import Member, Pool
from asyncload._pipeline.seating import Seating
from asyncload._pipeline.services import Services
from asyncload._pipeline.sizing import chunk_bounds
from asyncload._pipeline.work import Batch, Sample
from asyncload._report.meter import Meter

if TYPE_CHECKING:
    from asyncload._pipeline.scheduler import Scheduler

_TASKS_EACH = 2  # one running and one waiting, so that a worker never waits for a message
_LONG_SECONDS = 0.1
# A busy loop may not come round for this long, so quick tasks are queued to last that time.
_QUEUED_SECONDS = 0.05
_MOST_TASKS = 16
_LOOKUP_CHUNK = 64
_BUSY = 0.7  # the share of their time that workers decode, from which reads are not the limit
_ROOM_AHEAD = 2_000_000  # bytes of results that a worker with parked tasks has room for


class Assignment:
    """A task that a worker holds. It owns its blocks, even if the batch is dropped meanwhile."""

    def __init__(self, kind: str, batch: Batch, samples: list[Sample], whole: bool = False) -> None:
        self.kind = kind
        self.batch = batch
        self.samples = samples
        self.whole = whole
        self.out: Block | None = None
        self.place: Place | None = None  # what a task was first given
        self.parts: list[Block] = []
        self.seats: Block | None = None  # the batch's, which the worker writes or reads
        self.read = 0  # bytes that the worker asked for itself
        self.requests = 0
        self.waited = self.longest = 0.0  # seconds: of all its requests, and of the slowest


class Dispatcher:
    scheduler: "Scheduler"

    def __init__(
        self, pool: Pool, allocator: Allocator, budget: Budget, services: Services, meter: Meter
    ) -> None:
        self.waiting: dict[int, Batch] = {}  # batches with something for a worker
        self.running = 0  # samples being decoded
        self._pool = pool
        self._allocator = allocator
        self._budget = budget
        self._services = services
        self._meter = meter
        self._seating = Seating(allocator)
        self._topping_up = True
        self._ids = itertools.count()
        self._seconds_each: float | None = None
        self._waited_each: float | None = None  # for storage, if the program reads for itself
        self._seconds_a_read = 0.0  # of work for each file that it asks for
        self._largest_each = 0.0  # decoded bytes a sample, recently

    def dispatch(self, oldest: int | None, parked: int) -> None:
        """Start what can start. A program that reads for itself may hold `parked` samples."""
        pool = self._pool
        if not pool.traits or not pool.workers:
            return
        batches = sorted(self.waiting.items())
        for _, batch in batches:
            if batch.picks is not None or batch.unknown:
                self._send_small_tasks(batch)
        for number, batch in batches:
            fewest, most = chunk_bounds(self._seconds_each, batch.size, len(pool.workers))
            if pool.traits.whole_batches:
                fewest = most = batch.size
            elif parked:
                each = (self._budget.raw_each or 0) + (self._budget.decoded_each or 0)
                chunk = parked_chunk(self._seconds_each, each, batch.size, len(pool.workers))
                most = max(fewest, chunk)
            low, high = self._levels(parked if pool.traits.overlap else 0, most, batch)
            while batch.ready and len(batch.ready) >= min(fewest, batch.unsent):
                worker = self._free_worker(low, high)
                if not worker or not (number == oldest or self._budget.may_decode(self.running)):
                    return
                count = most if len(batch.ready) - most >= fewest / 2 else len(batch.ready)
                samples, batch.ready = batch.ready[:count], batch.ready[count:]
                self._send_samples(worker, batch, samples)
            if not batch.ready and not batch.unknown:
                del self.waiting[number]

    def withdraw(self, batch: Batch) -> None:
        """Forget a batch that is over, and tell workers that have parked some of it."""
        self.waiting.pop(batch.number, None)
        if batch.open and self.scheduler.reads_itself:
            for worker in self._pool.workers:
                for number, held in worker.tasks.items():
                    if held.batch is batch:
                        worker.link.send(("cancel", number))

    def _levels(self, parked: int, chunk: int, batch: Batch) -> tuple[float, float]:
        """Workers that are kept busy gain nothing from more parked samples. At first none are."""
        enough = None
        if parked and batch.number and self._pool.sizing.use >= _BUSY:
            each = samples_to_park(self._seconds_each, self._waited_each, chunk)
            enough = each * len(self._pool.workers)
        return levels(parked, enough, self._seconds_each)

    def _free_worker(self, low: float, high: float) -> Member | None:
        workers = self._pool.workers
        worker = min(workers, key=_task_count)
        # Behind a long task, a sample could wait while another worker falls idle.
        each, tasks = self._seconds_each or _LONG_SECONDS, len(worker.tasks)
        if tasks < (_TASKS_EACH if each < _LONG_SECONDS else 1):
            return worker
        quick = tasks < _MOST_TASKS and worker.samples * each < _QUEUED_SECONDS
        if quick and not self.scheduler.reads_itself:
            return worker
        self._topping_up = self.running < (high if self._topping_up else low)
        return min(workers, key=_sample_count) if self._topping_up else None

    def _send_small_tasks(self, batch: Batch) -> None:
        """Collating and looking up unblock other work, so they may join a full worker's queue."""
        run = batch.run
        while batch.picks is not None or batch.unknown:
            worker = min(self._pool.workers, key=_task_count)
            number = next(self._ids)
            if batch.picks is not None:
                held = Assignment("collate", batch, batch.picks)
                task: Any = self._collation(number, held)
            elif len(worker.tasks) > 2 * _TASKS_EACH:
                return
            else:
                samples = batch.unknown[:_LOOKUP_CHUNK]
                del batch.unknown[:_LOOKUP_CHUNK]
                held = Assignment("lookup", batch, samples)
                task = Lookup(number, run.seed, run.epoch, *_addresses(samples))
            self._send(worker, held, task)

    def _collation(self, number: int, held: Assignment) -> Collate:
        batch, run, seats = held.batch, held.batch.run, held.batch.seats
        held.parts, batch.parts, batch.picks = batch.parts, [], None
        picks = [sample.part for sample in held.samples if sample.part]
        parts = [(part.offset, part.size) for part in held.parts]
        if seats:
            held.seats = seats.block
            held.seats.retain()
        if seats and _all_good(batch):
            held.out, room, seated = seats.block, seats.lead, seats.row * batch.size
            held.out.retain()
        else:
            size = batch.decoded * len(picks) // len(set(picks))
            held.out = self._allocator.allocate(size + 4096)
            room, seated = held.out.capacity, 0
        place = Place(held.out.offset, room)
        return Collate(number, run.seed, run.epoch, batch.positions[0], parts, picks, place, seated)

    def _send_samples(self, worker: Member, batch: Batch, samples: list[Sample]) -> None:
        traits, run = self._pool.traits, batch.run
        whole = bool(traits and traits.default_collate and len(samples) == batch.size)
        if whole := whole and len(batch.samples) == batch.size:
            samples = list(batch.samples)  # in their order, not that of their arrival
        batch.unsent -= len(samples)
        self.running += len(samples)
        worker.samples += len(samples)
        parks = self.scheduler.reads_itself and not self._pool.inline
        held = Assignment("task", batch, samples, whole)
        place = None if parks and _room_held(worker) >= _ROOM_AHEAD else self._place(held)
        inputs = [[found[1:] for found in sample.inputs] for sample in samples]
        items: Any = None
        if samples[0].item is not None:
            items = [(sample.item, sample.place) for sample in samples]
        positions, indices = _addresses(samples)
        task = Task(
            next(self._ids), run.seed, run.epoch, positions, indices, inputs, items, whole, place
        )
        held.parts = [block for sample in samples for block, _, _ in sample.inputs]
        self._allocator.retain(held.parts)  # the worker reads them until it answers
        self._send(worker, held, task)

    def _send(self, worker: Member, held: Assignment, task: Any) -> None:
        if not worker.tasks:
            worker.active_at = monotonic()
        worker.tasks[task.id] = held
        worker.link.send((held.kind, task))
        self._pool.watch()

    def _place(self, held: Assignment) -> Place:
        """A guess. Pages that go unwritten cost nothing, and a worker can ask for more."""
        batch, samples, budget, traits = held.batch, held.samples, self._budget, self._pool.traits
        first, batch.placed = not batch.placed and not batch.over, True
        if first and not held.whole and traits and traits.default_collate and _all_good(batch):
            batch.seats = self._seating.reserve(batch.size, budget.limit)
        row, offsets = 0, []
        if (seats := batch.seats) and all(sample.seat < batch.size for sample in samples):
            row, offsets = seats.row, [seats.offset(sample.seat) for sample in samples]
            held.seats = seats.block
            held.seats.retain()
        each = max(0, min(self._largest_each, 2 * (budget.decoded_each or 0)) - row)
        size = min(each * len(samples) * 1.05, budget.limit)
        held.out = out = self._allocator.allocate(int(size) + 4096)
        held.place = Place(out.offset, out.capacity, row, tuple(offsets))
        return held.place

    def _give_room(self, worker: Member) -> None:
        """Parked tasks get room as their turn nears: blocks are reused, so each costs its pages."""
        for number, held in worker.tasks.items():
            if held.kind == "task" and not held.out:
                if _room_held(worker) >= _ROOM_AHEAD:
                    return
                worker.link.send(("place", number, self._place(held)))

    def heard(self, member: Member, kind: str, *args: Any) -> None:
        if kind == "done":
            self._done(member, *args)
            if self.scheduler.reads_itself:
                self._give_room(member)
        elif kind == "request":
            self._request(member, *args)
        elif kind == "copied":
            self._allocator.release([member.lent.pop(token) for token in args])
        elif kind == "found":
            held = self._close(member, args[0])
            if not held.batch.over:
                self.scheduler.found(held.batch, held.samples, args[1])
        elif kind == "noted":
            if noted := member.tasks.get(args[0]):
                noted.batch.noted.append((noted.samples[args[1]].index, args[2]))
        elif kind == "warn":
            self.scheduler.warn(args[0])
        self.scheduler.wake()

    def _request(self, member: Member, token: int, op: str, args: Any, task: int | None) -> None:
        held: Assignment | None = None if task is None else member.tasks.get(task)
        served = functools.partial(_served, held, monotonic())
        if op == "place":
            assert held
            member.link.send(("reply", token, held.place or self._place(held), None))
        elif op == "room":
            assert held and held.out
            held.out.release()
            held.out = self._allocator.allocate(args[0])
            member.link.send(("reply", token, held.out.offset, None))
        elif op == "read":
            # A worker that blocks on a read must not wait behind the budget's horizon.
            priority = held.batch.number if held and self.scheduler.reads_itself else -1
            self._services.read(member, token, args, priority, served)
        else:
            self._services.query(member, token, op, args[0], served)

    def _close(self, member: Member, number: int) -> Assignment:
        held: Assignment = member.tasks.pop(number)
        if held.seats:
            held.seats.release()
        if held.kind == "task":
            self.running -= len(held.samples)
            member.samples -= len(held.samples)
            self._allocator.release(held.parts)
            held.parts = []
        return held

    def _done(
        self,
        member: Member,
        number: int,
        failures: dict[int, Failure],
        outcome: Any,
        times: tuple[float, float, float],
    ) -> None:
        held = self._close(member, number)
        batch, samples, out, scheduler = held.batch, held.samples, held.out, self.scheduler
        for part in held.parts:
            part.release()
        self._measure(member, held, len(samples) - len(failures), outcome, times)
        if batch.over or outcome is None or type(outcome) is Failure:
            if out:
                out.release()
            if not batch.over:
                scheduler.fail(batch, None, outcome)
            return
        assert out
        out.size = outcome.size
        if outcome.kind == "batch":
            offered = bool(batch.seats) and _all_good(batch)
            self._seating.collated(len(samples), outcome, offered)
            scheduler.deliver(batch, out, len(samples))
            return
        scheduler.add_part(batch, out, outcome.seated)
        for slot, sample in enumerate(samples):
            failure = failures.get(slot)
            if batch.over:
                break
            if failure == GONE:
                scheduler.read_again(sample)
            elif failure:
                batch.unsent += 1  # `failed` counts it off again
                scheduler.failed(sample, failure)
            else:
                scheduler.decoded(sample, slot)

    def _measure(
        self, member: Member, held: Assignment, good: int, outcome: Any, times: tuple[float, ...]
    ) -> None:
        busy, blocked, decoding = times
        now, count = monotonic(), len(held.samples)
        self._pool.sizing.record(now, busy, blocked)
        self._meter.worked(held.kind, member.number, count, busy, blocked, now)
        if type(outcome) is not Written or not good:
            return
        size = outcome.size + (outcome.seated if outcome.kind == "part" else 0)
        each = size / good
        self._largest_each = max(each, blend(self._largest_each, each, 0.1))
        if held.kind == "task":
            self._seconds_each = blend(self._seconds_each, decoding / count, 0.2)
            self._budget.saw_decoded(size, good)
            if self.scheduler.reads_itself:
                self._budget.saw_raw(held.read // count)
                waited = max(held.waited / count, held.longest)  # a task ends with its last sample
                self._seconds_a_read = decoding / max(count, held.requests)
                self._waited_each = blend(self._waited_each, waited, 0.2)
            elif held.samples[0].place:
                self._meter.decoded_hits += sum(bool(s.place and s.place[2]) for s in held.samples)

    def lost(self, member: Member, how: str, culprit: int, slot: int) -> None:
        """Run a dead worker's tasks again, but for what has now ended a worker twice."""
        for block in member.lent.values():
            block.release()
        for number in list(member.tasks):
            held = self._close(member, number)
            batch = held.batch
            if held.out:
                held.out.release()
            if batch.over:
                for part in held.parts:
                    part.release()
                continue
            self.waiting[batch.number] = batch
            if held.kind == "collate":
                batch.parts, batch.picks = held.parts, held.samples
            elif held.kind == "lookup":
                batch.unknown += held.samples
            else:
                batch.ready += held.samples
                batch.unsent += len(held.samples)
            if number == culprit and not member.retired:
                self._blame(held, slot, how)
        self.scheduler.wake()

    def _blame(self, held: Assignment, slot: int, how: str) -> None:
        batch = held.batch
        if slot < 0:
            batch.strikes += 1
            if batch.strikes > 2:
                reason = f"three workers ended on this batch; the last {how}"
                self.scheduler.fail(batch, None, Failure("collate_fn", reason))
            return
        sample = held.samples[slot]
        sample.strikes += 1
        if sample.strikes > 1:
            (batch.unknown if held.kind == "lookup" else batch.ready).remove(sample)
            reason = f"two workers ended on this sample; the second {how}"
            self.scheduler.failed(sample, Failure("decode", reason))


def _served(held: Assignment | None, asked_at: float, size: int) -> None:
    if held:
        held.read += size
        held.requests += 1
        seconds = monotonic() - asked_at
        held.waited += seconds
        held.longest = max(held.longest, seconds)


def _addresses(samples: list[Sample]) -> tuple[list[int], list[int]]:
    return [sample.position for sample in samples], [sample.index for sample in samples]


def _all_good(batch: Batch) -> bool:
    return not any(sample.failure for sample in batch.samples)


def _room_held(worker: Member) -> int:
    places = (held.place for held in worker.tasks.values() if held.place)
    return sum(place.room + place.row * len(place.seats) for place in places)


def _task_count(worker: Member) -> int:
    return len(worker.tasks)


def _sample_count(worker: Member) -> int:
    return worker.samples
