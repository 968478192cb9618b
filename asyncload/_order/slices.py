"""Batches of a fixed size: each rank takes its slice of a window that moves along one order."""

import dataclasses

import numpy as np

from asyncload._order.blocks import BLOCK_SAMPLES, BlockPlan, Ints, runs
from asyncload._order.permutation import derive, permute, permute_within

# Machines' shares ignore the seed, so that a cache filled by one run serves the next.
_SHARES_KEY = derive(1)


@dataclasses.dataclass(kw_only=True, eq=False)
class SlicePlan(BlockPlan):
    """The cursor is a position in the order, so it holds at any batch size and world size."""

    size: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    even: bool

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.size - self.origin, self.batch_size * self.rank_info.world)
        return whole + (rest > 0 and not self.drop_last)

    @property
    def stop(self) -> int:
        steps = self.steps
        if self.even or not steps:
            return steps
        return steps - int(self._slices(np.array([steps - 1]))[1][0] == 0)

    def cursor(self, step: int) -> int:
        return int(self._edges(np.array([step]))[0])

    def count_samples(self) -> int:
        full = max(0, self.steps - 2)
        return full * self.batch_size + int(self._slices(np.arange(full, self.steps))[1].sum())

    def _block_steps(self) -> int:
        return BLOCK_SAMPLES // self.batch_size or 1

    def _compute(self, steps: Ints) -> tuple[Ints, Ints, Ints]:
        starts, counts = self._slices(steps)
        positions = runs(starts, counts, self.rank_info.nodes)
        return counts, positions, self._order(positions % self.size)

    def _edges(self, steps: Ints) -> Ints:
        """Where the windows of these steps begin. Positions past the size are repeats."""
        world, last = self.rank_info.world, self.steps - 1
        edges = self.origin + steps * (self.batch_size * world)
        if self.drop_last:
            return edges
        start = self.origin + last * self.batch_size * world
        if last > 0 and self.batch_size > 1:
            start = min(start, self.size - world)
        edges[steps == last] = start
        edges[steps > last] = max(self.size, start + world) if self.even else self.size
        return edges

    def _slices(self, steps: Ints) -> tuple[Ints, Ints]:
        """This rank's first position in each step, and how many it takes.

        Machine `k` of `n` owns the positions that leave `k` when divided by `n`. Its ranks take
        consecutive slices of those.
        """
        nodes = self.rank_info.nodes
        local = self.rank_info.world // nodes
        node, local_rank = divmod(self.rank_info.rank, local)
        low, high = self._edges(steps), self._edges(steps + 1)
        owned = low + (node - low) % nodes
        each, spare = np.divmod((high - owned + nodes - 1) // nodes, local)
        return owned + (local_rank * each + np.minimum(local_rank, spare)) * nodes, each + (
            local_rank < spare
        )

    def _order(self, positions: Ints) -> Ints:
        if not self.shuffle:
            return positions
        key, nodes = derive(self.seed, self.epoch), self.begun.nodes
        if nodes == 1:
            return permute(positions, self.size, key)
        ordinals, owners = np.divmod(positions, nodes)
        shares = (self.size - owners + nodes - 1) // nodes
        slots = permute_within(ordinals, shares, owners, key) * nodes + owners
        return permute(slots, self.size, _SHARES_KEY)
