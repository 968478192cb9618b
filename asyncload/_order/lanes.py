"""The order of a stream: which lane and which source each sample comes from.

Each source has the same number of *lanes*, and each lane is a sequence of samples that depends only
on the seed. All ranks' samples together have *positions*: rank r of W takes r, r + W, and so on, in
turn from its lanes r, r + W, and so on. If W divides the lanes, position p is in lane p mod lanes
at any such W. With `Buckets`, read "batch" for "sample" throughout.

Only integers decide an order. Saved states depend on it: a change needs a new state version.
"""

import bisect
import dataclasses
import itertools
import math
import numbers
import sys
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from asyncload._arguments import check_takes_one, whole
from asyncload._order.plan import Ints, Plan

ENDLESS = sys.maxsize // 2  # as a plan's number of steps

_CIRCLE = 1 << 30  # weights are arcs of it; the product of two points on it fits an int64
_GOLDEN = Fraction(701408733, 1134903170)  # steps of this size cover a circle most evenly


class Place(NamedTuple):
    """Where a chunk begins or ends in its lane."""

    lap: int
    # For each shard that is read side by side: which of the lane's, the block, and the record. It
    # is empty at the start of a lap.
    strands: tuple[tuple[int, int, int], ...] = ()
    done: float = 0.0  # about how much of the lap lies before it, only for `stats()`


class Anchor(NamedTuple):
    """A chunk whose samples have been counted. A lane can be made again from any such."""

    number: int
    before: int  # the lane's samples in earlier chunks
    samples: int
    start: Place
    end: Place

    @classmethod
    def read(cls, fields: Sequence[Any]) -> "Anchor":
        """From what JSON makes of one. Raises `ValueError` or `TypeError` for anything else."""
        number, before, samples, *places = fields
        start, end = (
            Place(lap, tuple((a, b, c) for a, b, c in strands), float(done))
            for lap, strands, done in places
        )
        counts = [number, before, samples, start.lap, end.lap]
        counts += itertools.chain(*start.strands, *end.strands)
        if not all(type(count) is int and count >= 0 for count in counts):
            raise ValueError(f"not counts: {counts}")
        return cls(number, before, samples, start, end)

    def laps_at(self, count: int) -> float:
        """How far its lane has got after `count` samples."""
        start, end = (place.lap + place.done for place in (self.start, self.end))
        return start + (end - start) * min(1, (count - self.before) / max(1, self.samples))


class StreamNote(NamedTuple):
    """What a stream's delivery says besides its batch."""

    anchors: dict[tuple[int, int], Anchor]  # by source and lane, where the batch met a new chunk
    is_end: bool = False  # the step has no batch, since the rank's one pass is over


class StreamSource(NamedTuple):
    """What the order knows of one source."""

    weight: Fraction
    contents: str  # a digest of which records it has
    layout: str  # and one of all else but code that decides its chunks


class StreamMixture(NamedTuple):
    sources: list[StreamSource]
    lanes: int | None  # `None` for "auto"


def auto_lanes(world: int) -> int:
    return world * max(2, -(-8 // world))


class LaneTurns:
    """Says which lane, and which source of it, each position takes from.

    The weights are arcs of a circle. A turn of all the lanes is a set of evenly spaced points on
    it, so each source gets its share of the turn to within one. The set rotates from turn to turn.
    """

    def __init__(self, lanes: int, world: int, weights: Sequence[Fraction]) -> None:
        self.lanes, self._ranks = lanes, world
        ends = itertools.accumulate(weights)
        self._ends = [int(end * _CIRCLE / sum(weights)) for end in ends]
        # Neighbouring lanes are far apart, so that part of a turn has about the right shares too.
        stride = next(n for n in itertools.count(int(lanes * _GOLDEN)) if math.gcd(n, lanes) == 1)
        self._points = np.arange(lanes) * stride % lanes * _CIRCLE // lanes
        self._rotation = int((int(lanes * _GOLDEN) + _GOLDEN) * _CIRCLE / lanes) | 1

    def at(self, position: int) -> tuple[int, int]:
        """The source and the lane."""
        taken, rank = divmod(position, self._ranks)
        turn, own = divmod(taken, len(range(rank, self.lanes, self._ranks)))
        lane = rank + own * self._ranks
        point = (self._points.item(lane) + turn * self._rotation) % _CIRCLE
        return bisect.bisect_right(self._ends, point), lane

    def counts(self, start: int, stop: int) -> Ints:
        """How many of these positions take from each source, by source and lane."""
        return self._before(stop) - self._before(start)

    def _before(self, position: int) -> Ints:
        own, ranks = np.divmod(np.arange(self.lanes), self._ranks)
        taken = -((ranks - position) // self._ranks)
        turns = -((own - taken) // -((ranks - self.lanes) // self._ranks))
        rounds, rest = np.divmod(turns, _CIRCLE)  # in each round it meets every point once
        edges = np.array([0, *self._ends])[:, None]
        # A point is before an edge if going back by that much crosses the circle's start.
        crossings = _floor_sum(rest, self._rotation, self._points + _CIRCLE - edges)
        counts: Ints = rounds * np.diff(edges, axis=0) - np.diff(crossings, axis=0)
        return counts


def _floor_sum(terms: Ints, step: int, offsets: Ints) -> Ints:
    """The sum of `(offset + n * step) // _CIRCLE` over n in `range(terms)`, by Euclid's method."""
    total, divisor = np.zeros_like(offsets), _CIRCLE
    while divisor:
        total += terms * (terms - 1) // 2 * (step // divisor) + terms * (offsets // divisor)
        step %= divisor
        terms, offsets = np.divmod(step * terms + offsets % divisor, divisor)
        step, divisor = divisor, step
    return total


@dataclasses.dataclass(kw_only=True, eq=False)
class StreamPlan(Plan):
    """A pass over a stream. It lists no indices: the pipeline takes from the lanes as `turns` says.

    Without `shuffle` each rank has one lane, which ends after one lap, and a source that has ended
    is passed over.
    """

    is_listed = False

    lanes: int
    weights: tuple[Fraction, ...]
    salts: tuple[int, ...]  # each source's, which seeds its laps whatever its place in the mix
    shuffle: bool
    drop_last: bool
    each: int  # positions that a rank takes a step
    length: int
    position: int  # at step `first`
    counts: tuple[tuple[int, ...], ...]  # there too, by source and lane
    loads: int  # of states; the lanes of one may be counted differently from those of another
    strict: bool  # or else a lane whose anchor proves wrong goes on from its next chunk
    # Of this rank's lanes. The trainer keeps them up to date, for a pipeline that has to restart.
    anchors: dict[tuple[int, int], Anchor] = dataclasses.field(compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.turns = LaneTurns(self.lanes, self.rank_info.world, self.weights)

    def __getstate__(self) -> dict[str, Any]:
        """It is pickled for an actor on another thread, while the trainer may note an anchor."""
        return super().__getstate__() | {"anchors": self.anchors.copy()}

    @property
    def steps(self) -> int:
        return self.length

    @property
    def lanes_key(self) -> Hashable:
        """Plans with equal keys take from the same lanes, so one can go on with another's."""
        return self.seed, self.epoch, self.lanes, self.salts, self.loads

    def cursor(self, step: int) -> int:
        """The first position that no rank has taken before this step."""
        return self.position + (step - self.first) * self.each * self.rank_info.world

    def counts_at(self, step: int) -> Ints:
        counts = np.array(self.counts, np.int64)
        return counts + self.turns.counts(self.position, self.cursor(step))

    def _steps_at_once(self) -> int:
        raise TypeError("a stream has no indices")

    def _compute(self, steps: Ints) -> tuple[Ints, Ints, Ints]:
        raise TypeError("a stream has no indices")


class Buckets:
    """A `batch_sampler` for a stream, whose batches hold samples that are alike.

    Batches are formed within a chunk, which draws on up to eight shards, and what is left over goes
    out as short batches. Lanes, weights and `stats().drawn` then count batches.

    Args:
        key: A function of a sample, as `process` gives it and before `decode`.
        batch_size: Put this many samples of equal key in a batch.
        max_total: Take the key as a length. A batch's size times its greatest length is at most
            this.
    """

    __module__ = "asyncload"

    def __init__(
        self,
        key: Callable[[Any], Any],
        *,
        batch_size: int | None = None,
        max_total: float | None = None,
    ) -> None:
        check_takes_one("key", key, "a sample")
        if (batch_size is None) == (max_total is None):
            raise ValueError(
                "Buckets needs batch_size, for samples of equal key, or max_total, for a key that "
                "is a length, and not both"
            )
        if isinstance(max_total, bool) or not isinstance(max_total, numbers.Real | None):
            raise TypeError(f"max_total must be a number, got {max_total!r}")
        if max_total is not None and not 0 < float(max_total) < math.inf:
            raise ValueError(f"max_total must be positive and finite, got {max_total!r}")
        self.key, self.max_total = key, max_total
        self.batch_size = None if batch_size is None else whole("batch_size", batch_size)

    def __repr__(self) -> str:
        name = "max_total" if self.batch_size is None else "batch_size"
        return f"Buckets({name}={getattr(self, name)})"


def bucket_key(buckets: Buckets, sample: Any) -> Any:
    """A sample's key, checked. A tensor or array becomes its value, as it hashes by identity."""
    key = _plain(buckets.key(sample))
    if buckets.max_total is None:
        hash(key)
    elif not isinstance(key, numbers.Real) or not 0 <= float(key) <= buckets.max_total:
        raise ValueError(
            f"with max_total={buckets.max_total}, the key must be a length from 0 to that, and is "
            f"{key!r:.80}. Raise max_total, or leave out or cut such samples in process"
        )
    return key


def _plain(key: Any) -> Any:
    key = key.tolist() if hasattr(key, "tolist") else key
    return tuple(map(_plain, key)) if isinstance(key, tuple | list) else key


def bucketed(buckets: Buckets, keys: dict[int, Any]) -> list[list[int]]:
    """The samples of each batch, given each sample's key. Those that tie keep their order."""
    if size := buckets.batch_size:
        alike: dict[Any, list[int]] = {}
        for sample, key in keys.items():
            alike.setdefault(key, []).append(sample)
        return [row[at : at + size] for row in alike.values() for at in range(0, len(row), size)]
    batches: list[list[int]] = []
    for sample in sorted(keys, key=keys.__getitem__, reverse=True):
        if batches and (len(batches[-1]) + 1) * keys[batches[-1][0]] <= buckets.max_total:
            batches[-1].append(sample)
        else:
            batches.append([sample])
    return batches
