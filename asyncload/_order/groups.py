"""What the order knows of a source of records: which items are fetched together, and the cost."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from asyncload._order.blocks import Ints
from asyncload._order.permutation import scramble


class Groups(ABC):
    """A source's items in one epoch, in groups. A group's items are records of one block.

    Items that are not records are in groups that store nothing. No group is empty.
    """

    counts: Ints  # of items
    stored: Ints  # the bytes of each group's block

    @abstractmethod
    def indices(self, groups: Ints, members: Ints) -> Ints:
        """The source's index for member `members[n]` of group `groups[n]`. It rises with that."""

    @abstractmethod
    def groups_of(self, indices: Ints) -> Ints: ...

    def bounds(self) -> tuple[Ints, Ints]:
        """The lowest and the highest index in each group."""
        groups = np.arange(len(self.counts))
        return self.indices(groups, groups * 0), self.indices(groups, self.counts - 1)


class Grouping:
    """Makes the `Groups` of any seed and epoch. Like a plan, it runs no user code."""

    def __init__(
        self, make: Callable[[tuple[int, int]], Groups], window: int, *, varies: bool = False
    ) -> None:
        self.window = window  # `shuffle_bytes`
        self.varies = varies  # from epoch to epoch, as in a mix
        self._make = make
        self._made: dict[tuple[int, int], Groups] = {}

    def at(self, epoch_key: tuple[int, int]) -> Groups:
        key = epoch_key if self.varies else (0, 0)
        if key not in self._made:  # two epochs are at work around an epoch's end
            self._made = dict([*self._made.items()][-1:]) | {key: self._make(key)}
        return self._made[key]


class Pieces:
    """Items in a row. Piece `n` is `counts[n]` members of `groups[n]`, from `firsts[n]` on."""

    def __init__(self, groups: Ints, firsts: Ints, counts: Ints) -> None:
        kept = counts > 0
        self.groups, self.firsts, self.counts = groups[kept], firsts[kept], counts[kept]

    @classmethod
    def whole(cls, counts: Ints) -> Self:
        return cls(np.arange(len(counts)), np.zeros_like(counts), counts)

    @classmethod
    def joined(cls, parts: list["Pieces"]) -> Self:
        columns = zip(*((part.groups, part.firsts, part.counts) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    @functools.cached_property
    def edges(self) -> Ints:
        """How many items come before each piece, and then how many there are."""
        return np.concatenate([[0], np.cumsum(self.counts)]).astype(np.int64)

    def picked(self, numbers: Any) -> "Pieces":
        return Pieces(self.groups[numbers], self.firsts[numbers], self.counts[numbers])

    def shuffled(self, key: int) -> "Pieces":
        return self.picked(np.argsort(scramble(np.arange(len(self.counts)), key), kind="stable"))

    def cut(self, start: int, stop: int) -> "Pieces":
        """The items from `start` up to `stop`."""
        edges = self.edges
        span = slice(max(0, int(edges.searchsorted(start)) - 1), int(edges.searchsorted(stop)))
        low, high = edges[:-1][span], edges[1:][span]
        skipped = np.maximum(low, start) - low
        counts = np.minimum(high, stop) - low - skipped
        return Pieces(self.groups[span], self.firsts[span] + skipped, counts)

    def locate(self, places: Ints) -> tuple[Ints, Ints]:
        """The group and the member at each of these places in the row."""
        pieces = self.edges.searchsorted(places, "right") - 1
        return self.groups[pieces], self.firsts[pieces] + places - self.edges[pieces]
