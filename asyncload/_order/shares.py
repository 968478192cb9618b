"""The order in which one rank takes its share of an epoch's records.

Only integers decide an order, so it is the same on every machine. Saved states depend on it:
changing a constant here needs a new state version.
"""

from abc import ABC, abstractmethod

import numpy as np

from asyncload._order.blocks import Ints, runs
from asyncload._order.groups import Groups, Pieces
from asyncload._order.permutation import permute_within, scramble

# An epoch opens with this many blocks at once, or with an eighth of the window if that is less.
# With one, its first batches would hold one class. With all, the first would wait for a window.
_OPENING_BLOCKS = 8
_OPENING_SHARE = 8
_SEARCH_SLACK = 512  # records; to sort this many more costs less than another step of a search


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
        opening = min(int(offsets[:_OPENING_BLOCKS][-1]), window * scale // _OPENING_SHARE)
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
        """Goes by each piece's mean rate, with a margin of six standard deviations of the noise."""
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
