"""`LengthBatches`, and the layout that it works out once for all epochs."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from asyncload._order.blocks import Ints

# A band is the lengths that share a float32's exponent and first five bits, so they are within
# 3.2% of each other. Items swap places only inside a band, which costs about 1% of padding.
_BAND_SHIFT = 18
_BANDS = 1 << (31 - _BAND_SHIFT)
# Working a piece at a time keeps the cost linear once the arrays outgrow the CPU's cache.
_PIECE = 1 << 16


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

    Args:
        lengths: One number for each item of the source, in any unit.
        max_total: The most that a batch's size times its greatest length may be.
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
