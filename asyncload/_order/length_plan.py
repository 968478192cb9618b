"""An epoch of `LengthBatches`.

The batches' slots never change, so neither does the step count. Each epoch deals the items of a
band into its slots afresh, and shuffles the steps. A step is a run of neighbouring batches, one
for each rank, so that ranks work on like lengths at the same time.
"""

import dataclasses
import functools
import heapq
from typing import Any

import numpy as np

from asyncload._order.blocks import BLOCK_SAMPLES, BlockPlan, Ints, runs
from asyncload._order.lengths import Layout
from asyncload._order.permutation import derive, permute, permute_within

_SHARES_KEY = derive(2)

# A part of a batch: the batch's turn in the epoch, the samples before the part, and those in it.
_Part = tuple[int, int, int]


@dataclasses.dataclass(kw_only=True, eq=False)
class LengthPlan(BlockPlan):
    """The cursor is the next batch's turn times the widest batch, plus the samples taken of it."""

    layout: Layout = dataclasses.field(compare=False, repr=False)
    digest: str
    batches: int
    widest: int
    shuffle: bool
    even: bool

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "layout": None}

    def bind(self, shared: Any) -> None:
        self.layout = shared

    @property
    def steps(self) -> int:
        return -(-(self.batches - self.origin // self.widest) // self.rank_info.world)

    @functools.cached_property
    def stop(self) -> int:
        if self.even:
            return self.steps
        whole, parts = self._ending
        return whole + len(parts[self.rank_info.rank :: self.rank_info.world])

    def __post_init__(self) -> None:
        super().__post_init__()
        # Worked out now, while the layout is at hand: a plan travels without it.
        _ = self.stop

    def cursor(self, step: int) -> int:
        whole, parts = self._ending
        if step < whole:
            turn = self.origin // self.widest + step * self.rank_info.world
            return max(self.origin, turn * self.widest)
        turn, skipped, _ = parts[(step - whole) * self.rank_info.world]
        return turn * self.widest + skipped

    def _block_steps(self) -> int:
        return BLOCK_SAMPLES * self.batches // len(self.layout.items) or 1

    def _compute(self, steps: Ints) -> tuple[Ints, Ints, Ints]:
        rank, world, _ = self.rank_info
        whole, parts = self._ending
        ordinals = self.origin // self.widest + steps * world + rank
        early = ordinals[steps < whole]
        skipped, counts = self._remains(early)
        repeats = np.zeros(steps.size, np.int64)
        if early.size < steps.size:
            laps, late = np.divmod((steps[early.size :] - whole) * world + rank, len(parts))
            chosen = np.array([parts[n] for n in late]).T
            ordinals = np.concatenate((early, chosen[0]))
            skipped = np.concatenate((skipped, chosen[1]))
            counts = np.concatenate((counts, chosen[2]))
            repeats[early.size :] = laps
        batches = self._batches(ordinals)
        slots = runs(self.layout.edges[batches] + skipped, counts)
        indices = self.layout.items[self._deal(slots, np.repeat(batches, counts))]
        return counts, slots + np.repeat(repeats, counts) * len(self.layout.items), indices

    def _remains(self, ordinals: Ints) -> tuple[Ints, Ints]:
        """The samples of each batch that lie before the origin, and those after it."""
        batches, edges = self._batches(ordinals), self.layout.edges
        skipped = np.maximum(0, self.origin - ordinals * self.widest)
        return skipped, edges[batches + 1] - edges[batches] - skipped

    def _batches(self, ordinals: Ints) -> Ints:
        """Which batch comes at each turn. Those that the ending splits stay at the end."""
        if not self.shuffle:
            return ordinals
        world, edges = self.begun.world, self.layout.edges
        moving, rest = divmod(self.batches, world)
        if rest and moving and edges[-1] - edges[moving * world] < world:
            moving -= 1
        steps, seats = np.divmod(ordinals, world)
        moves = steps < moving
        steps[moves] = permute(steps[moves], moving, derive(self.seed, self.epoch, 0))
        batches: Ints = steps * world + seats
        return batches

    def _deal(self, slots: Ints, batches: Ints) -> Ints:
        """Whose item each slot holds this epoch."""
        if not self.shuffle:
            return slots
        bands, edges = self.layout.bands, self.layout.edges
        band = np.searchsorted(bands, slots, side="right") - 1
        low, high = bands[band], bands[band + 1]
        key = derive(self.seed, self.epoch, 1)
        if self.begun.nodes > 1:
            # A machine's items move only among the batches that its ranks take at one step.
            local = self.begun.world // self.begun.nodes
            leading = batches - batches % local
            start = np.maximum(low, edges[leading])
            end = np.minimum(high, edges[np.minimum(leading + local, self.batches)])
            slots = start + permute_within(slots - start, end - start, start, key)
            key = _SHARES_KEY
        dealt: Ints = low + permute_within(slots - low, high - low, low, key)
        return dealt

    @functools.cached_property
    def _ending(self) -> tuple[int, list[_Part]]:
        """The steps of whole batches, then the last batches split so that each rank has a part."""
        world, start = self.rank_info.world, self.origin // self.widest
        wanted = self.steps * world - (self.batches - start)
        if not wanted:
            return self.steps, []
        reach = 1
        while True:
            whole = max(0, self.steps - reach)
            ordinals = np.arange(start + whole * world, self.batches)
            skipped, counts = self._remains(ordinals)
            if (spare := int(counts.sum()) - ordinals.size) >= wanted or not whole:
                break
            reach *= 2
        if not spare:
            # Every batch is a single sample: only the last step differs.
            unsplit = (self.steps - 1 - whole) * world
            whole = self.steps - 1
            ordinals, skipped, counts = ordinals[unsplit:], skipped[unsplit:], counts[unsplit:]
        batches = list(zip(ordinals.tolist(), skipped.tolist(), counts.tolist(), strict=True))
        return whole, _split(batches, min(wanted, spare))


def _split(batches: list[_Part], extra: int) -> list[_Part]:
    """Make `extra` more parts, each time from the batch whose parts are largest."""
    ways = [1] * len(batches)
    largest = [(-float(count), n) for n, (_, _, count) in enumerate(batches)]
    heapq.heapify(largest)
    for _ in range(extra):
        n = largest[0][1]
        ways[n] += 1
        heapq.heapreplace(largest, (-batches[n][2] / ways[n], n))
    return [
        (turn, skipped + count * part // n, count * (part + 1) // n - count * part // n)
        for (turn, skipped, count), n in zip(batches, ways, strict=True)
        for part in range(n)
    ]
