"""What our plans have in common: batches computed a block at a time, and a cursor."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from asyncload._order.plan import BatchIndices
from asyncload._order.ranks import RankInfo
from asyncload._order.state import Checkpoint

Ints = NDArray[np.int64]

# Enough samples that NumPy's cost a call vanishes, and few enough to take about a millisecond.
BLOCK_SAMPLES = 4096


@dataclasses.dataclass(kw_only=True, eq=False)
class BlockPlan(ABC):
    """A `Plan` that also says where a checkpoint stands before each step.

    `origin` is the cursor at step 0. It is 0 unless the epoch was begun with other batches, by a
    run with another batch size or world size. `begun` is where rank 0 of that run stood: the order
    of the rest of the epoch must stay the one that it started.
    """

    seed: int
    epoch: int
    rank_info: RankInfo
    begun: RankInfo
    origin: int = 0
    first: int = 0

    def __post_init__(self) -> None:
        self._blocks: dict[int, tuple[list[int], list[int], list[int]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_blocks": {}}

    @property
    def key(self) -> Hashable:
        named = (field.name for field in dataclasses.fields(self) if field.compare)
        return (type(self).__name__, *(getattr(self, name) for name in named))

    @property
    @abstractmethod
    def steps(self) -> int:
        """The steps that the busiest rank takes."""

    @property
    def stop(self) -> int:
        return self.steps

    @abstractmethod
    def cursor(self, step: int) -> int:
        """How far all ranks together have got before `step`, which is below `steps`."""

    @abstractmethod
    def _block_steps(self) -> int: ...

    @abstractmethod
    def _compute(self, steps: Ints) -> tuple[Ints, Ints, Ints]:
        """The size of each of these consecutive steps, and all their positions and indices."""

    def bind(self, shared: Any) -> None:  # noqa: B027 - most plans need no bulk arrays
        pass

    def batch(self, step: int) -> BatchIndices:
        span = self._block_steps()
        number, offset = divmod(step, span)
        block = self._blocks.get(number)
        if block is None or offset + 1 >= len(block[0]):
            if not 0 <= step < self.stop:
                raise IndexError(f"step {step} is not in range({self.stop})")
            steps = np.arange(number * span, min((number + 1) * span, self.stop))
            counts, positions, indices = self._compute(steps)
            block = [0, *np.cumsum(counts).tolist()], positions.tolist(), indices.tolist()
            # The block before is kept, for a caller that looks back to replace a bad sample.
            self._blocks = dict([*self._blocks.items()][-1:]) | {number: block}
        start, end = block[0][offset], block[0][offset + 1]
        return BatchIndices(block[1][start:end], block[2][start:end])

    def checkpoint(self, start: Checkpoint, step: int) -> Checkpoint:
        """Where a pass that began at `start` stands before `step`, which is below `steps`."""
        return dataclasses.replace(start, cursor=self.cursor(step))

    def count_samples(self) -> int:
        """How many samples this rank takes from step 0 on."""
        return sum(len(self.batch(step)[1]) for step in range(self.stop))

    def from_step(self, step: int) -> Self:
        return dataclasses.replace(self, first=step)

    def from_cursor(self, cursor: int) -> Self:
        """The rest of the epoch: the very same steps if the cursor lies between two of them."""
        low, high = 0, self.steps
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.cursor(middle) < cursor else (low, middle)
        if low < self.steps and self.cursor(low) == cursor:
            return self.from_step(low)
        return dataclasses.replace(self, origin=cursor)


def runs(starts: Ints, counts: Ints, stride: int = 1) -> Ints:
    """The ranges that begin at `starts` and have `counts` members, end to end."""
    before = np.cumsum(counts) - counts
    members: Ints = np.repeat(starts - before * stride, counts) + np.arange(counts.sum()) * stride
    return members
