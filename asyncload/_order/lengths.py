"""`LengthBatches`: its layout, which is worked out once, and the plan of each epoch."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from asyncload._order.permutation import derive, permute, permute_within
from asyncload._order.plan import SAMPLES_AT_ONCE, Ints, Plan, runs

# A band is the lengths that share a float32's exponent and first five bits, so they are within
# 3.2% of each other. Items swap places only inside a band, which costs about 1% of padding.
_BAND_SHIFT = 18
_BANDS = 1 << (31 - _BAND_SHIFT)
# Working a piece at a time keeps the cost linear once the arrays outgrow the CPU's cache.
_PIECE = 1 << 16

_SHARES_KEY = derive(2)


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Items in slots, longest band first, and the slots at which bands and batches begin."""

    items: NDArray[Any]
    bands: Ints
    edges: Ints
    widest: int
    digest: str

    @property
    def batches(self) -> int:
        return len(self.edges) - 1


class LengthBatches:
    """A `batch_sampler` whose batches hold items of like length, and fit a budget once padded.

    The dataset's `shuffle`, `seed` and sharding apply. Iterated by itself it gives one rank's
    unshuffled batches, longest first.

    Each shuffled epoch, items whose lengths are within about 3% swap places, and the steps are
    shuffled. With `shuffle="node"`, items swap only among the batches that one machine takes at one
    step. The number of steps never changes, and at each step the ranks get similar lengths.

    A mid-epoch state resumes at any world size, given the same `lengths` and `max_total`. At a new
    world size, the ranks' lengths are less alike until that epoch ends.

    Args:
        lengths: One number for each item of the source, in any unit.
        max_total: The most that a batch's size times its greatest length may be. A longer item is a
            `ValueError`.
    """

    __module__ = "asyncload"

    max_total: float
    _layout: Layout

    def __init__(self, lengths: ArrayLike, max_total: float) -> None:
        if isinstance(max_total, bool) or not isinstance(max_total, int | float | np.number):
            raise TypeError(f"max_total must be a number, got {max_total!r}")
        if not 0 < max_total < math.inf:
            raise ValueError(f"max_total must be positive and finite, got {max_total!r}")
        self.max_total = max_total
        self._layout = _lay_out(_checked(lengths, float(max_total)), float(max_total))

    def __len__(self) -> int:
        """The batches of all ranks together. `len(dataset)` gives the steps of one."""
        return self._layout.batches

    def __iter__(self) -> Iterator[list[int]]:
        items, edges = self._layout.items, self._layout.edges
        return (items[edges[n] : edges[n + 1]].tolist() for n in range(len(self)))

    def __repr__(self) -> str:
        return f"LengthBatches({len(self._layout.items)} lengths, max_total={self.max_total})"


def _checked(lengths: ArrayLike, max_total: float) -> NDArray[Any]:
    values = np.asarray(lengths)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"lengths must be numbers, got {lengths!r:.80} (dtype {values.dtype})")
    if values.ndim != 1 or not values.size:
        raise ValueError(f"lengths must hold one number for each item, got shape {values.shape}")
    if not values.min() >= 0:
        index = int(np.argmin(values >= 0))
        raise ValueError(f"lengths must be 0 or more, but item {index} has {values[index]}")
    if float(values.max()) > max_total:
        over = np.flatnonzero(values.astype(np.float64) > max_total)
        raise ValueError(
            f"item {over[0]} has length {values[over[0]]}, over max_total={max_total:.15g} "
            f"({over.size} of {values.size} items are; the longest has {values.max()}). Raise "
            "max_total, leave those out with source.subset(), or crop them in decode and clip "
            "their lengths."
        )
    return values


def _lay_out(lengths: NDArray[Any], max_total: float) -> Layout:
    bands = np.empty(lengths.size, np.uint16)
    counts = np.zeros(_BANDS, np.int64)
    longest = np.zeros(_BANDS, np.float64)
    for start in range(0, lengths.size, _PIECE):
        # Adding zero turns -0.0 into 0.0.
        piece = lengths[start : start + _PIECE].astype(np.float64) + 0.0
        band = _BANDS - 1 - (piece.astype(np.float32).view(np.int32) >> _BAND_SHIFT)
        bands[start : start + _PIECE] = band
        counts += np.bincount(band, minlength=_BANDS)
        np.maximum.at(longest, band, piece)
    ends = np.cumsum(counts)
    used = np.flatnonzero(counts)
    edges = _cut(ends[used].tolist(), longest[used].tolist(), max_total)
    digest = xxhash.xxh3_64(bands.astype("<u2", copy=False).data)
    digest.update(edges.astype("<i8", copy=False).data)
    return Layout(
        items=_sort(bands, ends - counts),
        bands=np.concatenate(([0], ends[used])),
        edges=edges,
        widest=int(np.diff(edges).max()),
        digest=digest.hexdigest(),
    )


def _sort(bands: NDArray[np.uint16], starts: Ints) -> NDArray[Any]:
    """A stable counting sort."""
    items = np.empty(bands.size, np.uint32 if bands.size <= 1 << 32 else np.int64)
    free = starts.copy()
    for start in range(0, bands.size, _PIECE):
        piece = bands[start : start + _PIECE]
        counts = np.bincount(piece, minlength=_BANDS)
        slots = np.repeat(free - (np.cumsum(counts) - counts), counts) + np.arange(piece.size)
        items[slots] = np.argsort(piece, kind="stable") + start
        free += counts
    return items


def _cut(ends: list[int], longest: list[float], max_total: float) -> Ints:
    """Size each batch for the longest item of the band that it starts in."""
    pieces = []
    slot, size = 0, ends[-1]
    shortest = min((length for length in longest if length), default=1.0)
    for end, length in zip(ends, longest, strict=True):
        room = max(1, int(min(size, max_total / (length or shortest))))
        room -= room * length > max_total
        pieces.append(np.arange(slot, end, room))
        slot += pieces[-1].size * room
    return np.concatenate([*pieces, [size]]).astype(np.int64)


def layout_of(batches: LengthBatches) -> Layout:
    return batches._layout


class _Part(NamedTuple):
    """Some consecutive samples of a batch."""

    turn: int  # the batch's, in the epoch
    skipped: int  # its samples before these
    size: int


@dataclasses.dataclass(kw_only=True, eq=False)
class LengthPlan(Plan):
    """An epoch of `LengthBatches`.

    The batches' slots never change, so neither does the step count. Each epoch shuffles the items
    of a band among its slots, and shuffles the steps. A step is a run of neighbouring batches, one
    for each rank, so that ranks work on like lengths at the same time.

    The cursor is the next batch's turn times the widest batch, plus the samples taken of it.
    """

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

    def _steps_at_once(self) -> int:
        return SAMPLES_AT_ONCE * self.batches // len(self.layout.items) or 1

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
        batches = list(map(_Part, ordinals.tolist(), skipped.tolist(), counts.tolist()))
        return whole, _split(batches, min(wanted, spare))


def _split(batches: list[_Part], extra: int) -> list[_Part]:
    """Make `extra` more parts, each time from the batch whose parts are largest."""
    ways = [1] * len(batches)
    largest = [(-float(batch.size), n) for n, batch in enumerate(batches)]
    heapq.heapify(largest)
    for _ in range(extra):
        n = largest[0][1]
        ways[n] += 1
        heapq.heapreplace(largest, (-batches[n].size / ways[n], n))
    return [
        _Part(turn, skipped + count * part // n, count * (part + 1) // n - count * part // n)
        for (turn, skipped, count), n in zip(batches, ways, strict=True)
        for part in range(n)
    ]
