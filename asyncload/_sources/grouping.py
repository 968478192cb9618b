"""The `Groups` of each kind of table, for a source that holds records."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from asyncload._order.blocks import Ints
from asyncload._order.groups import Grouping, Groups, Pieces
from asyncload._sources.strings import offsets_of
from asyncload._sources.table import EpochKey

_LOOSE_GROUP = 64  # items; few enough to spread evenly among blocks


class ConsecutiveGroups(Groups):
    """Each group is a range of indices."""

    def __init__(self, counts: Ints, stored: Ints) -> None:
        self.counts, self.stored = counts, stored
        self._starts = offsets_of(counts)

    def indices(self, groups: Ints, members: Ints) -> Ints:
        return self._starts[groups] + members

    def groups_of(self, indices: Ints) -> Ints:
        return self._starts.searchsorted(indices, "right") - 1


class LooseGroups(Groups):
    """Items that are not records. A group takes every so many, as neighbours are often alike."""

    def __init__(self, size: int) -> None:
        self._stride = stride = -(-size // _LOOSE_GROUP)
        self.counts = (size - np.arange(stride) + stride - 1) // max(1, stride)
        self.stored = np.zeros(stride, np.int64)

    def indices(self, groups: Ints, members: Ints) -> Ints:
        return groups + members * self._stride

    def groups_of(self, indices: Ints) -> Ints:
        return indices % self._stride


class PickedGroups(Groups):
    """Those of a subset."""

    def __init__(self, base: Grouping, picked: Ints, epoch_key: EpochKey) -> None:
        self._base, self._picked = base.at(epoch_key), picked
        homes = self._base.groups_of(picked)
        self._by_group = np.argsort(homes, kind="stable")
        self._used, self.counts = np.unique(homes, return_counts=True)
        self._starts = offsets_of(self.counts)
        self.stored = self._base.stored[self._used]

    def indices(self, groups: Ints, members: Ints) -> Ints:
        indices: Ints = self._by_group[self._starts[groups] + members]
        return indices

    def groups_of(self, indices: Ints) -> Ints:
        groups: Ints = self._used.searchsorted(self._base.groups_of(self._picked[indices]))
        return groups


class DrawnGroups(ConsecutiveGroups):
    """What a mix draws from one source in an epoch, by the number of the draw."""

    def __init__(self, base: Groups, pieces: Pieces) -> None:
        super().__init__(pieces.counts, base.stored[pieces.groups])
        self._base, self._pieces = base, pieces

    def items(self, draws: Ints) -> Ints:
        """The source's index for each draw."""
        return self._base.indices(*self._pieces.locate(draws))


class Weave(Protocol):
    """How the items of several parts are numbered as one. Each part's keep their order."""

    def merge(self, part: int, numbers: Ints) -> Ints:
        """The index of each of these items of a part."""

    def split(self, indices: Ints) -> tuple[Ints, Ints]:
        """The part of each index, and its number there."""


class WovenGroups(Groups):
    """Those of several parts, as in a chain or a mix."""

    def __init__(self, parts: Sequence[Groups], weave: Weave) -> None:
        self._parts, self._weave = parts, weave
        self.counts = np.concatenate([part.counts for part in parts])
        self.stored = np.concatenate([part.stored for part in parts])
        self._firsts = offsets_of([len(part.counts) for part in parts])

    def indices(self, groups: Ints, members: Ints) -> Ints:
        homes, found = self._firsts.searchsorted(groups, "right") - 1, np.empty_like(groups)
        for part in np.unique(homes).tolist():
            own = homes == part
            numbers = self._parts[part].indices(groups[own] - self._firsts[part], members[own])
            found[own] = self._weave.merge(part, numbers)
        return found

    def groups_of(self, indices: Ints) -> Ints:
        (homes, numbers), found = self._weave.split(indices), np.empty_like(indices)
        for part in np.unique(homes).tolist():
            own = homes == part
            found[own] = self._firsts[part] + self._parts[part].groups_of(numbers[own])
        return found


def joint_grouping(
    parts: Sequence[Grouping | None], make: Callable[[EpochKey], Groups], *, varies: bool = False
) -> Grouping | None:
    """That of a table which stands on these parts, with the largest of their windows."""
    if not (found := [part for part in parts if part]):
        return None
    varies = varies or any(part.varies for part in found)
    return Grouping(make, max(part.window for part in found), varies=varies)
