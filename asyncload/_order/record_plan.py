"""The plan for records: blocks are shuffled and divided, so that a rank fetches only its own.

Only integers decide an order, so it is the same on every machine. Saved states depend on it:
changing a constant of the order needs a new state version.
"""

import dataclasses
import functools
import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncload._arguments import format_size
from asyncload._order.permutation import derive, permute_within, scramble
from asyncload._order.plan import FixedSizePlan, Grouping, Groups, Ints, Mixture, Pieces, runs
from asyncload._order.state import Checkpoint, Division, write_divisions

# An epoch opens with this many blocks at once, or with an eighth of the window if that is less.
# With one, its first batches would hold one class. With all, the first would wait for a window.
_OPENING_BLOCKS = 8
_OPENING_DIVISOR = 8
_SEARCH_SLACK = 512  # records; to sort this many more costs less than another step of a search

_TAG = 0x726563  # keeps these keys apart from those of other orders
# Machines' shares ignore the seed, so that a cache filled by one run serves the next.
_MACHINES_KEY = derive(_TAG)
_MIN_OPEN_BLOCKS = 8  # with fewer, a batch of sorted data has little variety
# A longer stretch has fewer blocks that straddle its ends, but all its batches wait in memory.
_CHEAP_STRETCH = 64_000_000  # stored bytes

_log = logging.getLogger("asyncload")


class RankShare(ABC):
    """One rank's pieces, in the order in which it takes their items. A place counts from 0."""

    window = 0  # the stored bytes that it keeps open

    def __init__(self, groups: Groups, pieces: Pieces) -> None:
        self._groups = groups
        self._pieces = pieces

    @abstractmethod
    def indices(self, start: int, stop: int) -> Ints:
        """The source's indices at these places."""

    @abstractmethod
    def after(self, taken: int) -> Pieces:
        """What is left once so many have been taken."""

    @abstractmethod
    def uses(self) -> tuple[Ints, Ints, Ints]:
        """Groups, with a place before the first use of each and one after the last."""


class SequentialShare(RankShare):
    """Items in the source's order. Its pieces are ranges of indices, as if of one group."""

    def indices(self, start: int, stop: int) -> Ints:
        return self._pieces.locate(np.arange(start, stop))[1]

    def after(self, taken: int) -> Pieces:
        return self._pieces.cut(taken, int(self._pieces.edges[-1]))

    def uses(self) -> tuple[Ints, Ints, Ints]:
        lowest, highest = self._groups.bounds()
        first, end = self._places(lowest), self._places(highest + 1)
        used = np.flatnonzero(end > first)
        return used, first[used], end[used]

    def _places(self, indices: Ints) -> Ints:
        """How many of our items have a lower index."""
        pieces = self._pieces
        at = np.maximum(pieces.firsts.searchsorted(indices, "right") - 1, 0)
        places: Ints = pieces.edges[at] + np.clip(indices - pieces.firsts[at], 0, pieces.counts[at])
        return places


class ShuffledShare(RankShare):
    """Gives each record a time, and takes them in the order of their times.

        piece 0  |--------------|
        piece 1  |------------------|              time is measured in stored bytes
        piece 2        |----------------|
        piece 3            |------------|

    A piece opens when those before it have been stored, and stays open for one window. That time
    is cut into a slot for each of its records, and noise places the record within its slot. So
    what a piece has given by any time is a prefix of it, which can be counted without listing it.
    """

    def __init__(
        self, groups: Groups, pieces: Pieces, window: int, epoch_key: int, own_key: int
    ) -> None:
        """`epoch_key` shuffles each group's members, so all that share a group must agree on it."""
        super().__init__(groups, pieces)
        self._epoch_key, self._own_key = epoch_key, own_key
        stored = groups.stored[pieces.groups]
        total = max(1, int(stored.sum()))
        self.window = min(window, total)
        scale = 2**60 // total
        offsets, width = (np.cumsum(stored) - stored) * scale, self.window * scale
        opening = min(int(offsets[:_OPENING_BLOCKS][-1]), window * scale // _OPENING_DIVISOR)
        self._opens = np.maximum(offsets, opening)
        # The last half window closes together, or an epoch would end on one class as well.
        closes = np.clip(offsets + width, opening + width // 2, offsets[-1] + width // 2)
        self._slots = np.maximum(1, (closes - self._opens) // pieces.counts)
        self._closes = self._opens + self._slots * pieces.counts
        self._all_closed = np.maximum.accumulate(self._closes)

    def indices(self, start: int, stop: int) -> Ints:
        pieces, numbers = self._records(start, stop)
        groups = self._pieces.groups[pieces]
        members = self._pieces.firsts[pieces] + numbers
        members = permute_within(members, self._groups.counts[groups], groups, self._epoch_key)
        return self._groups.indices(groups, members)

    def after(self, taken: int) -> Pieces:
        pieces, time = self._pieces, self._times_around(taken)[0]
        given = self._given(time, np.arange(len(pieces.counts)))
        given += np.bincount(self._records(int(given.sum()), taken)[0], minlength=len(given))
        return Pieces(pieces.groups, pieces.firsts + given, pieces.counts - given)

    def uses(self) -> tuple[Ints, Ints, Ints]:
        """Estimate from each piece's mean rate, with a margin of six standard deviations."""
        count = len(self._opens)
        times = np.concatenate([self._opens, self._closes])
        order = np.argsort(times, kind="stable")
        signs = np.repeat([1, -1], count)[order]
        rates = np.cumsum(signs / np.tile(self._slots, 2)[order])
        places = np.concatenate([[0], np.cumsum(rates[:-1] * np.diff(times[order]))])
        bounds = np.empty(2 * count, np.int64)
        bounds[order] = places - signs * (2 + 3 * np.sqrt(np.cumsum(signs)))
        return self._pieces.groups, bounds[:count], bounds[count:]

    def _records(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """The piece at each of these places, and which of its records it is."""
        early, late = self._times_around(start)[0], self._times_around(stop)[1]
        active = self._open_between(early, late)
        before = self._given(early, active)
        counts = self._given(late, active) - before
        pieces, numbers = np.repeat(active, counts), runs(before, counts)
        skipped = start - self._count(early)
        order = np.argsort(self._time(pieces, numbers), kind="stable")[skipped:][: stop - start]
        return pieces[order], numbers[order]

    def _times_around(self, place: int) -> tuple[int, int]:
        """A time by which at most `place` records are given, and one by which at least that."""
        early, late = 0, int(self._all_closed[-1])
        fewer, more = 0, int(self._pieces.edges[-1])
        while more - fewer > _SEARCH_SLACK and late - early > 1:
            middle = (early + late) // 2
            if (count := self._count(middle)) <= place:
                early, fewer = middle, count
            else:
                late, more = middle, count
        return early, late

    def _count(self, time: int) -> int:
        closed = self._all_closed.searchsorted(time, "right")
        given = self._given(time, self._open_between(time, time))
        return int(self._pieces.edges[closed] + given.sum())

    def _open_between(self, early: int, late: int) -> Ints:
        first = self._all_closed.searchsorted(early, "right")
        return np.arange(first, self._opens.searchsorted(late))

    def _given(self, time: int, pieces: Ints) -> Ints:
        """How many records of each of these pieces come before this time."""
        counts = self._pieces.counts[pieces]
        whole = np.clip((time - self._opens[pieces]) // self._slots[pieces], 0, counts - 1)
        given: Ints = whole + (self._time(pieces, whole) < time)
        return given

    def _time(self, pieces: Ints, numbers: Ints) -> Ints:
        slots = self._slots[pieces]
        noise = scramble(self._pieces.edges[pieces] + numbers, self._own_key) >> np.uint64(1)
        times: Ints = self._opens[pieces] + numbers * slots + noise.astype(np.int64) % slots
        return times


class BlockUse(NamedTuple):
    """The steps within which a plan needs a block."""

    first_step: int
    last_step: int
    item_index: int  # of one of its records


class BlockUses(NamedTuple):
    """The blocks that a plan needs, in the order in which it first does."""

    blocks: Iterator[BlockUse]
    window: int  # the stored bytes that are open at once


def uses_in_order(first_steps: Ints, last_steps: Ints, indices: Ints) -> Iterator[BlockUse]:
    for at in np.argsort(first_steps, kind="stable"):
        yield BlockUse(first_steps.item(at), last_steps.item(at), indices.item(at))


@dataclasses.dataclass(kw_only=True, eq=False)
class RecordPlan(FixedSizePlan):
    """Ranks get shares that differ by one record at most, and take them in step.

    The cursor counts the records that all ranks have taken. If the ranks change within an epoch,
    what is left is dealt afresh, and `divisions` says when and among whom. Ours is the last.
    """

    grouping: Grouping = dataclasses.field(compare=False, repr=False)
    divisions: tuple[Division, ...]

    def __getstate__(self) -> dict[str, Any]:
        bulk = ("grouping", "_share", "_dealt")
        return {k: v for k, v in super().__getstate__().items() if k not in bulk}

    def bind(self, shared: Any) -> None:
        grouping = shared.grouping if isinstance(shared, Mixture) else shared
        assert grouping
        self.grouping = grouping

    @property
    def stop(self) -> int:
        steps = self.steps
        return steps - (steps > 0 and self._edge(steps) == self._edge(steps - 1))

    def cursor(self, step: int) -> int:
        return self.divisions[-1].cursor + self._edge(step) * self.rank_info.world

    def checkpoint(self, start: Checkpoint, step: int) -> Checkpoint:
        cursor = self.cursor(step)
        later = [division for division in self.divisions[1:] if division.cursor < cursor]
        return dataclasses.replace(start, cursor=cursor, divisions=write_divisions(later))

    def count_samples(self) -> int:
        return self._edge(self.steps) - self._edge(0)

    def block_uses(self) -> BlockUses | None:
        """When each block is needed. `None` if the order jumps between more than could be kept."""
        if not self._own or not (self.shuffle or keeps_to_blocks(self.grouping)):
            return None
        groups = self.grouping.at((self.seed, self.epoch))
        used, first, last = self._share.uses()
        first, last = ((places - self._edge(0)) // self.batch_size for places in (first, last))
        last = np.minimum(last, self.stop - 1)
        wanted = np.flatnonzero(
            (groups.stored[used] > 0) & (first < self.stop) & (last >= self.first)
        )
        indices = groups.indices(used[wanted], np.zeros_like(wanted))
        return BlockUses(uses_in_order(first[wanted], last[wanted], indices), self._share.window)

    @functools.cached_property
    def stretch(self) -> int:
        stored = self.grouping.at((self.seed, self.epoch)).stored
        step = max(1, int(stored.sum())) * self.batch_size / self.size  # stored bytes
        span = int(stored.max()) + self.grouping.window * self.shuffle  # that a block stays open
        return stretch_for(span, step, self.steps)

    @property
    def _own(self) -> int:
        """How many records this rank was dealt."""
        rank, world, _ = self.rank_info
        each, spare = divmod(self.size - self.divisions[-1].cursor, world)
        return each + (rank < spare)

    def _edge(self, step: int) -> int:
        """The place in our share at which a step begins. One past the share is a repeat."""
        world, begun, last = self.rank_info.world, self.divisions[-1].cursor, self.steps - 1
        edge = (self.origin - begun) // world + step * self.batch_size
        if self.drop_last or step < last:
            return edge
        if step > last:
            return max(self._own, self._edge(last) + self.even)
        if last > 0 and self.batch_size > 1:  # leave the last step a record on every rank
            return min(edge, (self.size - begun) // world - 1)
        return edge

    def _compute(self, steps: Ints) -> tuple[Ints, Ints, Ints]:
        edges = np.array([self._edge(step) for step in range(steps[0], steps[-1] + 2)])
        places = np.arange(edges[0], edges[-1])
        real = np.minimum(places, max(0, self._own - 1))
        indices = self._share.indices(int(real[0]), int(real[-1]) + 1)[real - real[0]]
        positions = self.divisions[-1].cursor + places * self.rank_info.world + self.rank_info.rank
        return np.diff(edges), positions, indices

    @functools.cached_property
    def _share(self) -> RankShare:
        """This rank's share. With fewer records than ranks, some repeat another's."""
        rank = self.rank_info.rank % (self.size - self.divisions[-1].cursor)
        return self._share_of(self._dealt, len(self.divisions) - 1, rank)

    @functools.cached_property
    def _dealt(self) -> Pieces:
        """The shares of our division, end to end."""
        groups = self.grouping.at((self.seed, self.epoch))
        row = self._arranged(Pieces.whole(groups.counts if self.shuffle else np.array([self.size])))
        for number, (division, following) in enumerate(itertools.pairwise(self.divisions)):
            taken = (following.cursor - division.cursor) // division.world
            rests = [
                self._share_of(row, number, rank).after(taken) for rank in range(division.world)
            ]
            row = self._arranged(Pieces.joined(rests), number + 1)
        return row

    def _arranged(self, pieces: Pieces, number: int = 0) -> Pieces:
        """Shuffle the pieces for a division. With several machines, each keeps to its own."""
        if not self.shuffle:
            return pieces
        division, key = self.divisions[number], derive(_TAG, self.seed, self.epoch, number)
        firsts = range(0, division.world + 1, division.world // division.nodes)
        return shuffled_by_machine(pieces, [self._share_start(division, r) for r in firsts], key)

    def _share_start(self, division: Division, rank: int) -> int:
        each, spare = divmod(self.size - division.cursor, division.world)
        return rank * each + min(rank, spare)

    def _share_of(self, row: Pieces, number: int, rank: int) -> RankShare:
        division, groups = self.divisions[number], self.grouping.at((self.seed, self.epoch))
        pieces = row.cut(self._share_start(division, rank), self._share_start(division, rank + 1))
        if not self.shuffle:
            return SequentialShare(groups, pieces)
        key = derive(_TAG, self.seed, self.epoch)
        return ShuffledShare(groups, pieces, self.grouping.window, key, derive(key, number, rank))


def shuffled_by_machine(pieces: Pieces, edges: Sequence[int], key: int) -> Pieces:
    """Shuffle so that the items between two `edges`, a machine's, do not depend on the key."""
    if len(edges) == 2:
        return pieces.shuffled(key)
    fixed, pairs = pieces.shuffled(_MACHINES_KEY), itertools.pairwise(edges)
    return Pieces.joined([fixed.cut(*pair).shuffled(derive(key, *pair)) for pair in pairs])


def stretch_for(span: int, step: float, steps: int) -> int:
    """How many consecutive steps to deal to one pipeline, so that two at most fetch a block.

    A block stays open for `span` stored bytes, and a step takes `step` of them. It is 1 if blocks
    serve the whole epoch, as then no way of dealing could keep them apart.
    """
    if span >= step * steps:
        return 1
    return math.ceil(max(span, min(8 * span, _CHEAP_STRETCH)) / step)


def keeps_to_blocks(grouping: Grouping) -> bool:
    """Whether the source's own order is done with each block before too many more are open."""
    groups = grouping.at((0, 0))
    lowest, highest = groups.bounds()
    order = np.argsort(np.concatenate([2 * lowest, 2 * highest + 1]))
    peak = np.cumsum(np.concatenate([groups.stored, -groups.stored])[order]).max()
    return bool(peak <= grouping.window + _MIN_OPEN_BLOCKS * int(groups.stored.max()))


def warn_of_costs(grouping: Grouping, *, shuffle: bool, sampled: bool) -> None:
    """Say so if the order will mix poorly, or fetch blocks many times."""
    stored = grouping.at((0, 0)).stored
    total, window = int(stored.sum()), grouping.window
    each = total / max(1, int(np.count_nonzero(stored)))
    cost = (
        f"reads records at random. Each may cost its whole block, about {format_size(each)}, as "
        f"only shuffle_bytes ({format_size(window)}) of the {format_size(total)} are kept."
    )
    if total <= window:  # every block is kept
        return
    if sampled:
        _log.warning(
            "A sampler %s For reads that keep to blocks use shuffle=True, with mix or subset, or "
            "to batch by length, stream() with Buckets.",
            cost,
        )
    elif not shuffle and not keeps_to_blocks(grouping):
        _log.warning("This subset's order %s Sort its indices, or pass shuffle=True.", cost)
    elif shuffle and window < min(total, _MIN_OPEN_BLOCKS * each):
        _log.warning(
            "shuffle_bytes (%s) holds only %.1f blocks of about %s, so a batch draws on few parts "
            "of the data. Unless the shards were shuffled when written, give records() a "
            "shuffle_bytes of at least %s.",
            *(format_size(window), window / each, format_size(each)),
            format_size(1.01 * min(total, _MIN_OPEN_BLOCKS * each)),
        )
