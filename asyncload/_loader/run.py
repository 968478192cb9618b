"""One pass as the training process tracks it, whether begun or only guessed."""

import itertools
from collections import deque

from asyncload._ipc.messages import KEPT_DRAWS
from asyncload._order.plan import BatchIndices, Plan
from asyncload._order.schedule import Pass

# How far a sampler is run ahead depends on no timing, since it may share the global generators
# with the training step. It gets there gradually, so that a slow one does not delay the start.
_FIRST_DRAWS = 8
_DRAWS_A_STEP = 4
_SAMPLES_AHEAD = 4096

_ids = itertools.count()


class Run:
    def __init__(self, seed: int, epoch: int, plan: Plan | None) -> None:
        self.id = next(_ids)
        self.seed = seed
        self.epoch = epoch
        self.plan = plan
        self.step = plan.first if plan else 0  # the next to hand over
        self.draws: deque[BatchIndices] = deque()  # from a sampler, and not yet handed over
        self.early: list[BatchIndices] = []  # the first that were handed over
        self.ended = False
        self.begun_at: float | None = None  # when an iterator took it up
        self._ahead = 0

    @property
    def finished(self) -> bool:
        return self.step >= self.plan.stop if self.plan else self.ended and not self.draws

    @property
    def drawn(self) -> int:
        return self.step + len(self.draws)

    def renew(self) -> None:
        """Take a new id, under which the I/O process starts over from our step."""
        self.id = next(_ids)

    def top_up(self, source: Pass, *, force: bool = False) -> list[BatchIndices]:
        """Run the sampler a little further. Returns the new batches."""
        new: list[BatchIndices] = []
        for _ in range(1 if force else _DRAWS_A_STEP if self.step else _FIRST_DRAWS):
            full = self._ahead >= _SAMPLES_AHEAD and len(self.draws) >= _FIRST_DRAWS
            if self.ended or (full and not force):
                break
            if draw := source.draw():
                new.append(draw)
                self.draws.append(draw)
                self._ahead += len(draw[0])
            else:
                self.ended = True
        return new

    def advance(self) -> None:
        self.step += 1
        if self.draws:
            draw = self.draws.popleft()
            self._ahead -= len(draw[0])
            if len(self.early) < KEPT_DRAWS:
                self.early.append(draw)
