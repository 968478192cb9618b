"""Moves samples through the stages, oldest first and within the budget.

    runs --admit--> [look up] --> read --> decode --> collate --> trainer
                     (worker)   (Reading)    (Dispatcher)

Every event changes some state and calls `wake`. `_pump` then starts whatever can start, once in
that turn of the loop.
"""

import asyncio
import itertools
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from asyncload._ipc.arena import Allocator, Block
from asyncload._ipc.channel import Message
from asyncload._ipc.messages import Delivery, Failure, Settings
from asyncload._pipeline.budget import Budget
from asyncload._pipeline.dispatch import Dispatcher
from asyncload._pipeline.pool import Pool
from asyncload._pipeline.reading import Reading
from asyncload._pipeline.work import Batch, Run, Sample
from asyncload._report.meter import Meter
from asyncload._sources.table import SpanTable

_ADMITTED_AT_ONCE = 512  # more would keep the loop from its sockets
_HITS_TO_TRUST = 1024
# Shared memory that goes unused for both of these is left over from a peak.
_SWEEP_BATCHES = 4
_SWEEP_SECONDS = 4.0


class Scheduler:
    def __init__(
        self,
        settings: Settings,
        send: Callable[[Message], None],
        warn: Callable[[str], None],
        allocator: Allocator,
        budget: Budget,
        reading: Reading,
        dispatcher: Dispatcher,
        pool: Pool,
        meter: Meter,
    ) -> None:
        self.reads_itself = settings.reads_itself
        self.table: SpanTable | None = None
        self.runs: dict[int, Run] = {}
        self.batches: dict[tuple[int, int], Batch] = {}  # until handed over; oldest first
        self.warn = warn
        self._settings = settings
        self._send = send
        self._allocator = allocator
        self._budget = budget
        self._reading = reading
        self._concurrency = reading.fetcher.concurrency
        self._dispatcher = dispatcher
        self._pool = pool
        self._meter = meter
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._filling: Batch | None = None  # admitted in part
        self._hungry: list[Batch] = []  # their substitutes are yet to be fed
        self._lent: dict[int, Block] = {}  # batches that the trainer holds, by offset
        self._awake = False
        self._swept = 0, 0.0  # at which batch, and when
        reading.ready, reading.failed, reading.wake = self._ready, self.failed, self.wake
        dispatcher.scheduler = self

    # What the trainer says.

    def set_runs(self, runs: list[Run]) -> None:
        self.runs = {run.id: run for run in runs}
        for key in [key for key in self.batches if key[0] not in self.runs]:
            self._forget(key)

    def feed(self, number: int, step: int, draws: list[Any], ended: bool) -> None:
        self.runs[number].feed(step, draws, ended)
        hungry, self._hungry = self._hungry, []
        for batch in hungry:
            if not batch.over:
                self._substitute(batch)

    def taken(self, run: int, step: int) -> None:
        batch = self._forget((run, step))
        batch.run.taken(step)
        now, latency = monotonic(), self._concurrency.latency
        self._budget.handed_over(now, batch.size, latency, 3 * self._pool.sizing.wanted)
        number, swept_at = self._swept
        if batch.number - number >= _SWEEP_BATCHES and now - swept_at >= _SWEEP_SECONDS:
            self._swept = batch.number, now
            self._allocator.sweep()

    def release(self, offsets: list[int]) -> None:
        for offset in offsets:
            self._lent.pop(offset).release()

    # Starting work.

    def wake(self) -> None:
        if not self._awake:
            self._awake = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._awake = False
        budget, fetcher = self._budget, self._reading.fetcher
        if self.batches:
            budget.expect(next(iter(self.batches.values())).size)
        self._admit()
        backed_up, sated = fetcher.backed_up, self._sated()
        oldest = next(iter(self.batches.values())).number if self.batches else None
        # Sizes that were guessed may turn out far larger, and then the queued reads must wait.
        over = oldest is not None and budget.held > budget.limit * 1.1 and not self.reads_itself
        fetcher.horizon = oldest if over and oldest is not None else math.inf
        fetcher.fill()
        if backed_up and not fetcher.backed_up:
            self.wake()
        self._pool.grow()
        parked = fetcher.concurrency.limit * 3 // 2 if self.reads_itself else 0
        self._dispatcher.dispatch(oldest, parked)
        if sated and not self._sated():
            self.wake()
        self._meter.peak_held_bytes = max(self._meter.peak_held_bytes, budget.held)
        allocator = self._allocator
        if allocator.spare > budget.limit // 4:
            allocator.trim(max(budget.limit // 2, budget.limit * 5 // 4 - budget.held))

    def _admit(self) -> None:
        admitted = 0
        while admitted < _ADMITTED_AT_ONCE:
            room, batch = self._budget.room(), self._filling
            if batch is None or batch.over:
                if self.batches and (not room or self._reading.fetcher.backed_up or self._sated()):
                    return
                batch = self._filling = self._next_batch()
                if batch is None:
                    return
            start = len(batch.samples)
            oldest = batch is next(iter(self.batches.values()))
            stop = batch.size if oldest else min(batch.size, start + room)
            if stop == start:
                return
            if stop == batch.size:
                self._filling = None
            admitted += stop - start
            self._start(batch, batch.positions[start:stop], batch.indices[start:stop])
        self.wake()

    def _sated(self) -> bool:
        """Hits from memory have no wait to hide, and read far ahead they leave the CPU's caches."""
        return self._reading.hits_in_a_row > _HITS_TO_TRUST and len(self._dispatcher.waiting) > 1

    def _next_batch(self) -> Batch | None:
        for run in self.runs.values():
            if run.stop is None or run.next_step < run.stop:
                draw = run.draw(run.next_step)
                if draw is None:
                    return None
                batch = Batch(next(self._numbers), run, run.next_step, draw)
                self.batches[run.id, run.next_step] = batch
                run.next_step += 1
                return batch
        return None

    def _start(self, batch: Batch, positions: list[int], indices: list[int]) -> None:
        budget = self._budget
        charge = int(budget.raw_each or 0)
        drawn = enumerate(zip(positions, indices, strict=True), len(batch.samples))
        samples = [Sample(batch, seat, p, i, charge) for seat, (p, i) in drawn]
        batch.samples += samples
        budget.raw += charge * len(samples)
        budget.undecoded += len(samples)
        budget.samples += len(samples)
        if self.reads_itself:
            batch.ready += samples
            self._dispatcher.waiting[batch.number] = batch
        elif self.table is None or self._reading.keeps_decoded:
            batch.unknown += samples
            self._dispatcher.waiting[batch.number] = batch
        else:
            turn = batch.run.seed, batch.run.epoch
            for sample, spans in zip(samples, self.table.spans(indices, turn), strict=True):
                sample.spans = spans
            self._reading.start(batch, samples)

    # A sample's progress.

    def found(self, batch: Batch, samples: list[Sample], results: list[Any]) -> None:
        good = []
        for sample, result in zip(samples, results, strict=True):
            if type(result) is not Failure:
                sample.spans, sample.item = result
                good.append(sample)
            elif not batch.over:
                self.failed(sample, result)
        if not batch.over:
            self._reading.start(batch, good)

    def _ready(self, batch: Batch, samples: list[Sample]) -> None:
        batch.ready += samples
        if len(batch.ready) == batch.unsent:
            batch.read_at = monotonic()
            self._concurrency.read_ahead += batch.size - batch.read
            batch.read = batch.size
        self._dispatcher.waiting[batch.number] = batch
        if not self._awake:
            self.wake()

    def read_again(self, sample: Sample) -> None:
        """Its decoded entry went missing after all."""
        sample.batch.unsent += 1
        self._reading.fetch(sample.batch, [sample])

    def add_part(self, batch: Batch, part: Block, seated: int) -> None:
        batch.parts.append(part)
        batch.decoded += part.size + seated
        self._budget.decoded += part.size + seated

    def decoded(self, sample: Sample, slot: int) -> None:
        sample.part = len(sample.batch.parts) - 1, slot
        self._close_sample(sample)

    def failed(self, sample: Sample, failure: Failure) -> None:
        sample.failure = failure = failure._replace(url=failure.url or sample.url)
        sample.batch.unsent -= 1
        if self._settings.on_error == "raise" or not failure.tolerable:
            self.fail(sample.batch, sample.index, failure)
        else:
            self._close_sample(sample)
            self.wake()

    def _close_sample(self, sample: Sample) -> None:
        self._uncharge([sample])
        batch = sample.batch
        batch.open -= 1
        if batch.open:
            return
        good = [sample for sample in batch.samples if sample.part]
        if not good:
            self._substitute(batch)
            return
        if self._settings.on_error == "replace" and len(good) < batch.size:
            good = replace_bad([s if s.part else None for s in batch.samples])[: batch.size]
        batch.picks = good
        self._dispatcher.waiting[batch.number] = batch

    def _uncharge(self, samples: list[Sample]) -> None:
        charged = [sample for sample in samples if sample.charge is not None]
        self._budget.undecoded -= len(charged)
        for sample in charged:
            self._budget.raw -= sample.charge or 0
            sample.charge = None
        self._reading.release(charged)

    def _substitute(self, batch: Batch) -> None:
        """Nothing in the batch is good: try the next sample of this rank's order."""
        run, (step, slot) = batch.run, batch.spare
        draw, slot = run.draw(step), slot + 1
        if draw and slot >= len(draw[0]):
            step, slot = run.following(step), 0
            draw = run.draw(step)
        if draw is None and run.stop is None:
            self._hungry.append(batch)
            self._send(("hungry", run.id, batch.step, step))
        elif not draw or step == batch.step or len(batch.samples) > self._settings.max_errors:
            first = batch.samples[0]
            assert first.failure
            summary = f"{first.failure.summary} (and no good sample was found to stand in for it)"
            self.fail(batch, first.index, first.failure._replace(summary=summary))
        else:
            batch.spare = step, slot
            batch.open += 1
            batch.unsent += 1
            self._start(batch, draw[0][slot : slot + 1], draw[1][slot : slot + 1])

    # A batch's end.

    def deliver(self, batch: Batch, block: Block, samples: int) -> None:
        self._lent[block.offset] = block
        self._report(batch, block, samples, None)
        batch.decoded = block.size
        self._budget.decoded += block.size

    def fail(self, batch: Batch, index: int | None, failure: Failure) -> None:
        if index is None:
            summary = f"{failure.summary} (in the batch of items {_abridged(batch.indices)})"
            failure = failure._replace(summary=summary, url=failure.url or batch.samples[0].url)
        self._report(batch, None, 0, (index, failure))

    def _report(self, batch: Batch, block: Block | None, samples: int, failure: Any) -> None:
        errors = [(s.index, s.failure) for s in batch.samples[: batch.size] if s.failure]
        if self.reads_itself:  # its reads are inside its tasks, so idle workers are the sign
            batch.read_at = monotonic() if self._pool.sizing.use < 0.7 else 0.0
        delivery = Delivery(
            run=batch.run.id,
            step=batch.step,
            offset=block.offset if block else 0,
            size=block.size if block else 0,
            samples=samples,
            errors=errors,
            noted=batch.noted,
            failure=failure,
            began_at=batch.began_at,
            started_at=self._pool.started_at,
            read_at=batch.read_at,
        )
        self._send(("batch", delivery))
        self._end(batch)

    def _end(self, batch: Batch) -> None:
        self._budget.decoded -= batch.decoded
        batch.decoded = 0
        if batch.over:
            return
        batch.over = True
        self._reading.cancel(batch)
        self._dispatcher.withdraw(batch)
        self._uncharge(batch.samples)
        self._allocator.release(batch.parts)
        if batch.seats:
            batch.seats.block.release()
            batch.seats = None
        batch.admitted = len(batch.samples)
        # Samples refer to their batch, and a cycle would wait for the garbage collector.
        batch.samples, batch.ready, batch.unknown, batch.parts, batch.picks = [], [], [], [], None
        self.wake()

    def _forget(self, key: tuple[int, int]) -> Batch:
        batch = self.batches.pop(key)
        self._end(batch)
        self._budget.samples -= batch.admitted
        self._concurrency.read_ahead -= batch.read
        return batch


def replace_bad(samples: list[Any]) -> list[Any]:
    """Put in each `None`'s place the next good entry, going round at the end."""
    following = next(sample for sample in samples if sample is not None)
    result = []
    for sample in reversed(samples):
        following = following if sample is None else sample
        result.append(following)
    return result[::-1]


def _abridged(indices: list[int]) -> str:
    return ", ".join(map(str, indices[:8])) + (", ..." if len(indices) > 8 else "")
