"""One iterator's way through one epoch: its cursor, its checkpoint, and running its sampler."""

import contextlib
import dataclasses
import itertools
import logging
import operator
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from asyncload._errors import AsyncloadError
from asyncload._ipc.protocol import KEPT_BATCHES, Delivery, Feed, RunSpec
from asyncload._order import generators
from asyncload._order.options import OrderOptions, is_torch, layers
from asyncload._order.plan import BatchIndices, Plan, as_index
from asyncload._order.ranks import RankInfo
from asyncload._order.state import Checkpoint

_log = logging.getLogger("asyncload")

_OPENING = 32  # indices: too many for two ranks to draw alike by chance
# A sampler gets ahead gradually, so that a slow one does not delay the start.
_FIRST_DRAWS = 8
_DRAWS_A_STEP = 4
_SAMPLES_AHEAD = 4096  # at most, unless the workers need more
_RECENT_STEPS = 16
_SHORT_READ = 0.005  # seconds; the batches that the workers need anyway hide this much
_TORCHS_SAMPLERS = (
    *("BatchSampler", "DistributedSampler", "RandomSampler", "SequentialSampler"),
    *("SubsetRandomSampler", "WeightedRandomSampler"),
)

_ids = itertools.count()


class _Drawn(NamedTuple):
    """One step's use of a sampler."""

    batch: BatchIndices  # this rank's
    indices: list[int]  # all that the sampler gave for it
    yielded: int  # how far that moves a checkpoint


class Run:
    """The cursor of a pass: the next step, and the batches that a sampler has given beyond it.

    The iterator, the checkpoint and the dealer all read this one, and only `Pass.advance` moves
    it. A guess at the next pass is a run that no pass has taken up yet. It refers to no user code,
    since the dealer holds it, and must not keep a dropped dataset alive through its sampler.
    """

    def __init__(self, seed: int, epoch: int, plan: Plan | None) -> None:
        self.id = next(_ids)
        self.seed = seed
        self.epoch = epoch
        self.plan = plan
        self.first = self.step = plan.first if plan else 0  # `step` is the next to hand over
        self.begun_at: float | None = None  # when an iterator took it up; `None` for a guess
        self.trusts_listing = False  # it is the first pass since its source was listed
        self.drawn: deque[_Drawn] = deque()  # from a sampler, and not yet handed over
        self.earliest: list[BatchIndices] = []  # the first that were handed over
        self.is_under_way = False  # its iterator has neither ended nor been dropped
        self.ends_at: int | None = None  # if that has proved to be before its plan's end
        self.end_is_known = plan is not None  # or else the sampler has ended

    @property
    def known_to(self) -> int:
        """The first step whose indices are not known yet, or that does not exist."""
        return (self.ends_at or self.plan.stop) if self.plan else self.step + len(self.drawn)

    @property
    def finished(self) -> bool:
        return self.end_is_known and self.step >= self.known_to

    def renew(self) -> None:
        """Take a new id, under which the pipelines start over from `step`."""
        self.id = next(_ids)

    def spec(self) -> RunSpec:
        return RunSpec(self.id, self.seed, self.epoch, self.plan)

    def feeds(self) -> list[Feed]:
        """What the sampler has given, for a pipeline that has not heard of this run."""
        if self.plan or not (self.drawn or self.end_is_known):
            return []
        rest = Feed(self.id, self.step, [drawn.batch for drawn in self.drawn], self.end_is_known)
        return [Feed(self.id, 0, list(self.earliest), False), rest]


class Pass(ABC):
    """Says which batches a run has, and what a checkpoint holds at its step.

    With a `plan` the batches are known ahead. Without one they come from `draw_ahead`.
    """

    on_under_way: Callable[[], None] | None = None

    def __init__(self, start: Checkpoint, plan: Plan | None) -> None:
        self.start = start
        self.seed = start.seed
        self.epoch = start.epoch
        self.plan = plan
        self.run = Run(start.seed, plan.epoch if plan else start.epoch, plan)

    @property
    def taken(self) -> int:
        """How many batches have been handed over."""
        return self.run.step - self.run.first

    def take_up(self, runs: Iterable[Run]) -> Run:
        """Make the guess that was right, if any was, our run, so that its read-ahead is kept."""
        self.run = guess_of(self.plan, runs) or self.run
        return self.run

    def advance(self) -> None:
        """One batch was handed over."""
        self._move_on()
        self.notify_if_under_way()

    def _move_on(self) -> None:
        self.run.step += 1

    def notify_if_under_way(self) -> None:
        """Call `on_under_way` once this rank has had two batches, or all that it is to get."""
        if (notify := self.on_under_way) and (self.taken > 1 or self._is_used_up()):
            self.on_under_way = None
            notify()

    @abstractmethod
    def _is_used_up(self) -> bool:
        """Whether this rank has been handed its last batch."""

    def finish(self) -> None:  # noqa: B027 - only a plan can leave one rank a step short
        """The caller asked for a batch and there was none."""

    @abstractmethod
    def report_opening(self, report: Callable[[list[int]], None]) -> None:
        """Give `report` the first few indices, now or once they have been drawn."""

    @abstractmethod
    def latest(self) -> BatchIndices:
        """The batch that was handed over last."""

    def draw_ahead(self, *, force: bool = False) -> Feed | None:
        """Run the sampler a little further; with `force`, by one batch however far ahead it is."""
        raise NotImplementedError("a pass with a plan draws nothing")

    def note_delivery(self, delivery: Delivery, now: float) -> None:  # noqa: B027
        """Learn from a step's times how far ahead a sampler must run."""

    @abstractmethod
    def checkpoint(self) -> Checkpoint:
        """What has been handed over."""


def guess_of(plan: Plan | None, runs: Iterable[Run]) -> Run | None:
    """The run among these that has been reading ahead for this plan, if any."""
    guesses = (run for run in runs if run.begun_at is None)
    return next((run for run in guesses if plan and run.plan and run.plan.key == plan.key), None)


class PlannedPass(Pass):
    """Follows a plan, which gives any step's batch and checkpoint without running user code."""

    def __init__(self, start: Checkpoint, plan: Plan) -> None:
        super().__init__(start, plan)
        self._plan = plan
        self._over = False

    def finish(self) -> None:
        self._over = self._is_used_up()

    def _is_used_up(self) -> bool:
        return self.run.finished

    def report_opening(self, report: Callable[[list[int]], None]) -> None:
        batches = (self._plan.batch(step).indices for step in range(self._plan.stop))
        report(list(itertools.islice(itertools.chain.from_iterable(batches), _OPENING)))

    def latest(self) -> BatchIndices:
        return self._plan.batch(self.run.step - 1)

    def checkpoint(self) -> Checkpoint:
        step = self.run.step
        if self._over or step >= self._plan.steps:
            return dataclasses.replace(self.start, cursor=0, finished=True, divisions="")
        return self._plan.checkpoint(self.start, step)


class _Lead:
    """How many batches must be under way for none to be late, judging by the latest steps."""

    def __init__(self) -> None:
        self.least = 2  # so the next batch, or the end, is always known
        self.enough: float = _FIRST_DRAWS
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=_RECENT_STEPS)

    def record(self, delivery: Delivery, now: float) -> None:
        """Allow twice what is in use: if the lead is what holds training back, it then grows."""
        reading = delivery.read_at - max(delivery.admitted_at, delivery.workers_ready_at)
        self._recent.append((now, reading if reading > _SHORT_READ else 0.0, delivery.busy))
        times, reads, busy = zip(*self._recent, strict=True)
        seconds = times[-1] - times[0]
        rate = (len(times) - 1) / seconds if seconds else 0.0  # steps a second
        at_work = max(delivery.workers, rate * min(busy), 1)  # other pipelines' workers too
        self.least = 2 * max(delivery.workers, 1) + 2
        self.enough = 2 * (at_work + rate * max(reads)) + 2


class SampledPass(Pass):
    """Follows a sampler of the user's. A checkpoint counts what it yields: indices or batches."""

    _sets_own_lead = True  # this rank may choose how far ahead to run the sampler

    def __init__(
        self, start: Checkpoint, options: OrderOptions, size: int, rank_info: RankInfo
    ) -> None:
        super().__init__(start, None)
        self._options = options
        self._size = size
        self._rank_info = rank_info
        self._name = "sampler" if options.batch_sampler is None else "batch_sampler"
        self._saving_rank = rank_info.rank
        self._stream = iter(()) if start.finished else self._open()
        self._ended = start.finished
        self._yielded = 0
        self._read = 0
        self._handed = 0
        self._latest = BatchIndices([], [])
        self._digest = xxhash.xxh3_64()
        self._peeked: _Drawn | Exception | None = None
        self._drawing = threading.Lock()
        self._opening: list[int] = []
        self._report: Callable[[list[int]], None] | None = None
        self._samples_ahead = 0  # drawn, and not yet handed over
        self._error: Exception | None = None  # the sampler's, held back until its turn is near
        self._lead = _Lead()
        self._streams: generators.SamplerStreams | None = None  # `None` where the lead is fixed
        self._hears_feedback = False  # the sampler is the user's own

    def report_opening(self, report: Callable[[list[int]], None]) -> None:
        self._report = report

    def replay(self) -> None:
        """Skip what the state says was handed over, and check that it was the same."""
        cursor = self.start.cursor
        while self._handed < cursor and (batch := self._next(min(1024, cursor - self._handed))):
            self._count(batch, len(batch) if self._options.batch_sampler is None else 1)
        # Only the rank that saved the state can know.
        same = self.start.rank != self._saving_rank or self._digest.hexdigest() == self.start.drawn
        if not same or self._handed != cursor:
            raise AsyncloadError(
                f"cannot resume epoch {self.epoch}: replayed, the {self._name} gave indices that "
                "differ from those before the checkpoint, so samples would be lost or repeated. "
                "Make its order depend only on a seed and on set_epoch(), as shard='sampler' does, "
                "or call "
                f"set_epoch({self.epoch + 1}) to start the next epoch."
            )

    def skip(self, batches: int) -> None:
        for done in range(batches):
            if self.draw() is None:
                raise ValueError(f"start_batch is {batches}, but the epoch has {done} batches")
            self._hand_over()

    def draw(self) -> BatchIndices | None:
        """The sampler's next batch, or `None` at its end. It may run ahead of `advance`."""
        with self._drawing:
            found, self._peeked = self._peeked or self._draw(), None
            if isinstance(found, Exception):
                raise found
            if found is None:
                self.run.end_is_known = True
                return None
            self.run.drawn.append(found)
            self._samples_ahead += len(found.batch.indices)
            return found.batch

    def draw_ahead(self, *, force: bool = False) -> Feed | None:
        run = self.run
        first, ended = run.known_to, run.end_is_known
        if not first and self._sets_own_lead and not self.start.finished:
            self._separate_streams()
        new: list[BatchIndices] = []
        for _ in range(1 if force else _DRAWS_A_STEP if run.step else _FIRST_DRAWS):
            if run.end_is_known or self._error or (self._is_far_enough() and not force):
                break
            try:
                batch = self._streams.draw(self.draw) if self._streams else self.draw()
            except Exception as error:
                self._error = error
                break
            if batch:
                new.append(batch)
        if self._error and (force or len(run.drawn) < 2):
            raise self._error
        if not new and run.end_is_known == ended:
            return None
        return Feed(run.id, first, new, run.end_is_known)

    def note_delivery(self, delivery: Delivery, now: float) -> None:
        if self._streams:
            self._lead.record(delivery, now)

    def _separate_streams(self) -> None:
        """Give the sampler generators of its own, so that its lead changes no one's draws."""
        sampler = self._options.given
        self._hears_feedback = not all(map(_is_torchs_own, layers(sampler)))
        if not self._hears_feedback:  # no need to search its dataset
            sampler = [getattr(layer, "generator", None) for layer in layers(sampler)]
        self._streams = generators.SamplerStreams(sampler, uses_globals=self._hears_feedback)

    def _is_far_enough(self) -> bool:
        ahead = len(self.run.drawn)
        if self._streams and ahead < self._lead.least:
            return False
        if self._hears_feedback and ahead >= self._lead.enough:
            return True
        return self._samples_ahead >= _SAMPLES_AHEAD and ahead >= _FIRST_DRAWS

    def _move_on(self) -> None:
        run = self.run
        self._hand_over()
        run.step += 1
        if len(run.earliest) < KEPT_BATCHES:
            run.earliest.append(self._latest)
        if self._streams:
            self._streams.reach(run.step)
            if run.finished:
                self._streams.finish()

    def latest(self) -> BatchIndices:
        return self._latest

    def checkpoint(self) -> Checkpoint:
        if self._is_used_up():
            return dataclasses.replace(self.start, cursor=0, finished=True, drawn="", rank=0)
        drawn, rank = self._digest.hexdigest(), self._saving_rank
        return dataclasses.replace(self.start, cursor=self._handed, drawn=drawn, rank=rank)

    def _is_used_up(self) -> bool:
        """Look one batch ahead, as the answer must not depend on how far the caller has drawn."""
        if not self._drawing.acquire(blocking=False):  # we have interrupted a draw
            return False
        try:
            if not self.run.drawn and self._peeked is None:
                self._peeked = self._draw()
        except Exception as error:
            self._peeked = error
        finally:
            self._drawing.release()
        return not self.run.drawn and self._peeked is None

    def _open(self) -> Iterator[Any]:
        given: Iterable[Any] = self._options.given
        return iter(given)

    def _hand_over(self) -> None:
        drawn = self.run.drawn.popleft()
        self._samples_ahead -= len(drawn.batch.indices)
        self._latest = drawn.batch
        self._count(drawn.indices, drawn.yielded)

    def _count(self, indices: list[int], yielded: int) -> None:
        self._digest.update(np.array(indices, "<i8").data)
        self._handed += yielded

    def _draw(self) -> _Drawn | None:
        wanted = self._options.batch_size or 1
        batch = self._next(wanted)
        if not batch or (self._options.drop_last and len(batch) < wanted):
            return None
        rank, world, _ = self._rank_info
        end = self._read * world + rank
        positions = list(range(end - len(batch) * world, end, world))
        yielded = len(batch) if self._options.batch_sampler is None else 1
        return _Drawn(BatchIndices(positions, batch), batch, yielded)

    def _next(self, wanted: int) -> list[int]:
        """One batch of a batch sampler, or up to `wanted` indices of a sampler."""
        if self._ended:
            return []
        batched = self._options.batch_sampler is not None
        values = list(itertools.islice(self._stream, 1 if batched else wanted))
        self._yielded += len(values)
        if len(values) < (1 if batched else wanted):
            self._ended = True
            self._check_length()
        batch = self._indices(self._members(values[0]) if batched and values else values)
        self._read += len(batch)
        if report := self._report:
            self._opening += batch
            if self._ended or len(self._opening) >= _OPENING:
                self._report = None
                report(self._opening[:_OPENING])
        return batch

    def _members(self, batch: Any) -> list[Any]:
        try:
            members = list(batch.tolist() if hasattr(batch, "tolist") else batch)
        except TypeError:
            raise AsyncloadError(
                f"the batch_sampler gave {batch!r:.80}, not a list of indices. Pass a sampler of "
                "single indices as sampler=."
            ) from None
        if not members:
            raise AsyncloadError(
                f"the batch_sampler gave an empty batch at step {self._yielded - 1} of epoch "
                f"{self.epoch}"
            )
        return members

    def _indices(self, values: list[Any]) -> list[int]:
        if self._options.any_key:
            batched = self._options.batch_size is not None
            return [
                v if type(v) is int and 0 <= v < self._size else as_index(v, batched=batched)
                for v in values
            ]
        try:
            indices = [operator.index(value) for value in values]
        except TypeError:
            raise AsyncloadError(
                f"the {self._name} gave {values!r:.80}, but indices must be integers. A sampler "
                "that yields lists goes in batch_sampler=."
            ) from None
        if indices and not 0 <= min(indices) <= max(indices) < self._size:
            wrong = next(index for index in indices if not 0 <= index < self._size)
            raise AsyncloadError(
                f"the {self._name} gave index {wrong}, but the source has {self._size} items"
            )
        return indices

    def _check_length(self) -> None:
        if not self._yielded and self._stream is self._options.given:
            _log.warning(
                "Epoch %d is empty: the %s is an iterator, and is used up. Pass an object whose "
                "__iter__ starts again.",
                self.epoch,
                self._name,
            )
        try:
            promised = len(self._options.given)
        except (TypeError, NotImplementedError):
            return
        if promised != self._yielded:
            _log.warning(
                "The %s's len() is %d but it yielded %d, so len(dataset) is wrong too. Frameworks "
                "that trust it may cut the epoch short or hang.",
                self._name,
                promised,
                self._yielded,
            )


def _is_torchs_own(sampler: object) -> bool:
    """These take no feedback during a pass, and use the global generator only at its start."""
    return any(is_torch(sampler, name) for name in _TORCHS_SAMPLERS)


class SplitPass(SampledPass):
    """Runs the same sampler on every rank, and takes this rank's part of each step.

    The count and the digest cover all ranks' parts, so a checkpoint suits any world size.
    """

    _sets_own_lead = False  # all ranks must hear feedback at one step

    def _open(self) -> Iterator[Any]:
        self._saving_rank = 0
        held = generators.HeldGenerators({"sampler": self._options.given})
        self._generators = [*generators.global_generators(), *held.found.values()]
        key = xxhash.xxh3_64_intdigest(f"sampler {self.seed} {self.epoch}".encode())
        outer = generators.save_generators(self._generators)
        for place, generator in enumerate(generators.global_generators()):
            generators.seed_generator(generator, key ^ place)
        for place, generator in held.found.items():  # twins on one rank may not be on another
            generators.seed_generator(generator, key ^ place)
        self._states = generators.save_generators(self._generators)
        generators.restore_generators(outer)
        with self._own_generators():
            given: Iterable[Any] = self._options.given
            return iter(given)

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """The sampler draws from streams of its own, which the training step cannot move."""
        outer = generators.save_generators(self._generators)
        generators.restore_generators(self._states)
        try:
            yield
        finally:
            self._states = generators.save_generators(self._generators)
            generators.restore_generators(outer)

    def replay(self) -> None:
        with self._own_generators():
            super().replay()

    def _draw(self) -> _Drawn | None:
        if self._ended:
            return None
        options, (rank, world, _), first = self._options, self._rank_info, self._read
        wanted = (options.batch_size or 1) * world
        with self._own_generators():
            if options.batch_sampler is None:
                parts = [[index] for index in self._next(wanted)]
            else:
                parts = [batch for _ in range(world) if (batch := self._next(1))]
        yielded, indices = len(parts), list(itertools.chain.from_iterable(parts))
        if options.drop_last and yielded < wanted:
            return None
        if options.even_batches:  # a short last step is filled by repeating its own start
            parts += itertools.islice(itertools.cycle(parts.copy()), -yielded % world)
        starts = list(itertools.accumulate(map(len, parts), initial=first))
        own = range(rank, len(parts), world)
        positions = [position for at in own for position in range(starts[at], starts[at + 1])]
        share = BatchIndices(positions, [index for at in own for index in parts[at]])
        return _Drawn(share, indices, yielded) if own else None
