"""One pass as the training process tracks it, whether begun or only guessed."""

import itertools
import time
from collections import deque

from asyncload._ipc.protocol import KEPT_BATCHES, Delivery, Feed, RunSpec
from asyncload._order.generators import SamplerStreams
from asyncload._order.options import is_torch, layers
from asyncload._order.passes import Pass
from asyncload._order.plan import BatchIndices, Plan
from asyncload._order.record_plan import RecordPlan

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


class Run:
    """The steps that are still wanted of a plan, or else of batches drawn from a sampler."""

    def __init__(self, seed: int, epoch: int, plan: Plan | None) -> None:
        self.id = next(_ids)
        self.seed = seed
        self.epoch = epoch
        self.plan = plan
        self.step = plan.first if plan else 0  # the next to hand over
        self.dealt_to: int | None = self.step  # the next to deal; `None` if one pipeline has all
        self.begun_at: float | None = None  # when an iterator took it up; `None` for a guess
        self.trusts_listing = False  # it is the first pass since its source was listed
        self._drawn: deque[BatchIndices] = deque()  # from a sampler, and not yet handed over
        self._early: list[BatchIndices] = []  # the first that were handed over
        self._samples_drawn = 0  # in `_drawn`
        self._ended = False
        self._error: Exception | None = None  # the sampler's, held back until its turn is near
        self._lead = _Lead()
        self._streams: SamplerStreams | None = None  # `None` where the lead is fixed
        self._hears_feedback = False  # the sampler is the user's own

    @property
    def finished(self) -> bool:
        return self.step >= self.plan.stop if self.plan else self._ended and not self._drawn

    @property
    def next_to_draw(self) -> int:
        return self.step + len(self._drawn)

    @property
    def known_to(self) -> int:
        """The first step that cannot be dealt yet, or ever."""
        return self.plan.stop if self.plan else self.next_to_draw

    @property
    def end_is_known(self) -> bool:
        return bool(self.plan) or self._ended

    def stretch(self, pipelines: int) -> int:
        """How many consecutive steps to deal at a time, among this many."""
        if not isinstance(self.plan, RecordPlan):
            return 1
        return max(1, min(self.plan.stretch, -(-self.plan.stop // pipelines)))

    def renew(self) -> None:
        """Take a new id, under which the pipelines start over from our step."""
        self.id, self.dealt_to = next(_ids), self.step

    def spec(self) -> RunSpec:
        return RunSpec(self.id, self.seed, self.epoch, self.plan)

    def feeds(self) -> list[Feed]:
        """What the sampler has given, for an I/O process that has not heard of this run."""
        if not self._drawn and not self._ended:
            return []
        rest = Feed(self.id, self.step, list(self._drawn), self._ended)
        return [Feed(self.id, 0, list(self._early), False), rest]

    def draw(self, source: Pass, *, force: bool = False) -> Feed | None:
        """Run the sampler a little further; with `force`, by one batch however far ahead it is."""
        first, ended = self.next_to_draw, self._ended
        if not first and (sampler := source.free_sampler) is not None:
            self._hears_feedback = not all(map(_is_torchs_own, layers(sampler)))
            if not self._hears_feedback:  # no need to search its dataset
                sampler = [getattr(layer, "generator", None) for layer in layers(sampler)]
            self._streams = SamplerStreams(sampler, uses_globals=self._hears_feedback)
        new: list[BatchIndices] = []
        for _ in range(1 if force else _DRAWS_A_STEP if self.step else _FIRST_DRAWS):
            if self._ended or self._error or (self._is_far_enough() and not force):
                break
            try:
                batch = self._streams.draw(source.draw) if self._streams else source.draw()
            except Exception as error:
                self._error = error
                break
            if batch:
                new.append(batch)
                self._drawn.append(batch)
                self._samples_drawn += len(batch.indices)
            else:
                self._ended = True
        if self._error and (force or len(self._drawn) < 2):
            raise self._error
        return Feed(self.id, first, new, self._ended) if new or self._ended != ended else None

    def _is_far_enough(self) -> bool:
        ahead = len(self._drawn)
        if self._streams and ahead < self._lead.least:
            return False
        if self._hears_feedback and ahead >= self._lead.enough:
            return True
        return self._samples_drawn >= _SAMPLES_AHEAD and ahead >= _FIRST_DRAWS

    def advance(self, delivery: Delivery) -> None:
        """One step is over."""
        self.step += 1
        if self._drawn:
            batch = self._drawn.popleft()
            self._samples_drawn -= len(batch.indices)
            if len(self._early) < KEPT_BATCHES:
                self._early.append(batch)
        if self._streams:
            self._lead.record(delivery, time.monotonic())
            self._streams.reach(self.step)
            if self.finished:
                self._streams.finish()


def _is_torchs_own(sampler: object) -> bool:
    """These take no feedback during a pass, and use the global generator only at its start."""
    return any(is_torch(sampler, name) for name in _TORCHS_SAMPLERS)
