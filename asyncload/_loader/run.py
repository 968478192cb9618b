"""One pass as the training process tracks it, whether begun or only guessed."""

import itertools
from collections import deque

from asyncload._ipc.protocol import KEPT_BATCHES, Feed, RunSpec
from asyncload._order.passes import Pass
from asyncload._order.plan import BatchIndices, Plan
from asyncload._order.record_plan import RecordPlan

# How far a sampler is run ahead depends on no timing, since it may share the global generators
# with the training step. It gets there gradually, so that a slow one does not delay the start.
_FIRST_DRAWS = 8
_DRAWS_A_STEP = 4
_SAMPLES_AHEAD = 4096

_ids = itertools.count()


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
        self._drawn: deque[BatchIndices] = deque()  # from a sampler, and not yet handed over
        self._early: list[BatchIndices] = []  # the first that were handed over
        self._samples_drawn = 0  # in `_drawn`
        self._ended = False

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
        new: list[BatchIndices] = []
        for _ in range(1 if force else _DRAWS_A_STEP if self.step else _FIRST_DRAWS):
            full = self._samples_drawn >= _SAMPLES_AHEAD and len(self._drawn) >= _FIRST_DRAWS
            if self._ended or (full and not force):
                break
            if batch := source.draw():
                new.append(batch)
                self._drawn.append(batch)
                self._samples_drawn += len(batch.indices)
            else:
                self._ended = True
        return Feed(self.id, first, new, self._ended) if new or self._ended != ended else None

    def advance(self) -> None:
        """One step is over."""
        self.step += 1
        if self._drawn:
            batch = self._drawn.popleft()
            self._samples_drawn -= len(batch.indices)
            if len(self._early) < KEPT_BATCHES:
                self._early.append(batch)
