"""Tables that stand on other tables, or on a sequence of the user's."""

import functools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from asyncload._order.plan import Grouping, Groups, Ints, Mixture, Pieces
from asyncload._sources.strings import fingerprint_of, offsets_of
from asyncload._sources.table import EpochKey, Span, SpanTable, Table

_LOOSE_GROUP = 64  # items; few enough to spread evenly among blocks


# The `Groups` of each kind of table, for a source that holds records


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


# The tables


class Lazy(Table):
    """A sequence whose `__getitem__` is user code, so only workers call it."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items
        self.count = len(items)

    def __len__(self) -> int:
        return self.count

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        return self.items[index]

    def user_objects(self) -> list[Any]:
        return [self.items]

    def spend_listing(self) -> bool:
        """The items of a user's sequence may come from a listing of any age."""
        return False

    def fingerprint(self) -> str:
        plain = isinstance(self.items, range)
        return fingerprint_of(self.items if plain else type(self.items).__name__, self.count)

    def state(self) -> dict[str, Any]:
        raise TypeError(
            f"cannot save a source that makes its items on demand ({type(self.items).__name__}). "
            "To save the items it gives now, use Source(list(source)).save(url)"
        )


class View(Table):
    """The items of one table, each made into another."""

    def __init__(self, base: Table) -> None:
        self.base = base

    def __len__(self) -> int:
        return len(self.base)

    def bases(self) -> Sequence[Table]:
        return [self.base]

    def class_indices(self) -> NDArray[Any] | None:
        return self.base.class_indices()

    def column(self, name: str) -> NDArray[Any]:
        return self.base.column(name)


class Mapped(View):
    """The table of `Source.map`. It has no span table, because `fn` chooses the files."""

    def __init__(self, base: Table, fn: Callable[[Any], Any]) -> None:
        super().__init__(base)
        self.fn = fn

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        return self.fn(self.base.item(index, epoch_key))

    def fingerprint(self) -> str:
        return fingerprint_of("map", self.base.fingerprint())

    def mixture(self) -> Mixture | None:
        return self.base.mixture()

    def user_objects(self) -> list[Any]:
        return [self.fn, *self.base.user_objects()]

    def unlisted(self) -> Table:
        return Mapped(self.base.unlisted(), self.fn)

    def state(self) -> dict[str, Any]:
        raise TypeError(
            "cannot save a source after .map(), because a saved source holds no code. "
            "Save it before .map(), and map it again after Source.load()"
        )


class Route(Protocol):
    """Says which part of a `Routed` table holds an item, and where. It runs no user code."""

    def __len__(self) -> int: ...
    def locate(self, index: int, epoch_key: EpochKey) -> tuple[int, int]: ...
    def locate_many(self, indices: Sequence[int], epoch_key: EpochKey) -> list[tuple[int, int]]: ...
    def fingerprint(self) -> str: ...


class Routed(Table):
    """Items taken from other tables. Subclasses are built as `cls(parts, ...)`."""

    def __init__(self, parts: list[Table], route: Route) -> None:
        self.parts = parts
        self.route = route

    def __len__(self) -> int:
        return len(self.route)

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        part, inner = self.route.locate(index, epoch_key)
        return self.parts[part].item(inner, epoch_key)

    def filled(self, index: int, epoch_key: EpochKey, payloads: Sequence[bytes]) -> Any:
        part, inner = self.route.locate(index, epoch_key)
        return self.parts[part].filled(inner, epoch_key, payloads)

    def span_table(self) -> SpanTable | None:
        tables = [table for part in self.parts if (table := part.span_table()) is not None]
        return _RoutedSpans(tables, self.route) if len(tables) == len(self.parts) else None

    def fingerprint(self) -> str:
        return fingerprint_of(self.route.fingerprint(), [p.fingerprint() for p in self.parts])

    def unlisted(self) -> Table:
        state: dict[str, Any] = self.state() | {"parts": [part.unlisted() for part in self.parts]}
        return type(self)(**state)

    def bases(self) -> Sequence[Table]:
        return self.parts

    def contents(self) -> str:
        return fingerprint_of(self.route.fingerprint(), [part.contents() for part in self.parts])


class _RoutedSpans:
    """The span table of a `Routed`, which asks each part once for a batch of indices."""

    def __init__(self, parts: list[SpanTable], route: Route) -> None:
        self.parts = parts
        self.route = route

    def spans(self, indices: Sequence[int], epoch_key: EpochKey) -> list[Sequence[Span]]:
        located = self.route.locate_many(indices, epoch_key)
        wanted: dict[int, list[int]] = {}
        for part, inner in located:
            wanted.setdefault(part, []).append(inner)
        found = {part: iter(self.parts[part].spans(at, epoch_key)) for part, at in wanted.items()}
        return [next(found[part]) for part, _ in located]


class Subset(Routed):
    """The items of one table at `indices`, in that order."""

    kind = "subset"

    def __init__(self, parts: list[Table], indices: NDArray[np.int64]) -> None:
        super().__init__(parts, _Picked(indices))
        self.indices = indices

    def grouping(self) -> Grouping | None:
        base = self.parts[0].grouping()
        return base and joint_grouping([base], functools.partial(PickedGroups, base, self.indices))

    def class_indices(self) -> NDArray[Any] | None:
        found = self.parts[0].class_indices()
        return None if found is None else found[self.indices]

    def column(self, name: str) -> NDArray[Any]:
        return self.parts[0].column(name)[self.indices]


class _Picked:
    """The route of a `Subset`."""

    def __init__(self, indices: NDArray[np.int64]) -> None:
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def locate(self, index: int, epoch_key: EpochKey) -> tuple[int, int]:
        return 0, self.indices.item(index)

    def locate_many(self, indices: Sequence[int], epoch_key: EpochKey) -> list[tuple[int, int]]:
        return [(0, inner) for inner in self.indices.take(np.array(indices, np.int64)).tolist()]

    def fingerprint(self) -> str:
        return fingerprint_of(self.indices)


class Chain(Routed):
    """Tables joined end to end."""

    kind = "chain"

    def __init__(self, parts: list[Table]) -> None:
        parts = [p for part in parts for p in (part.parts if isinstance(part, Chain) else [part])]
        super().__init__(parts, _EndToEnd([len(part) for part in parts]))

    def grouping(self) -> Grouping | None:
        parts, sizes = [part.grouping() for part in self.parts], [len(part) for part in self.parts]
        return joint_grouping(parts, functools.partial(_chained_groups, parts, sizes))

    def class_indices(self) -> NDArray[Any] | None:
        found = [indices for part in self.parts if (indices := part.class_indices()) is not None]
        return np.concatenate(found) if len(found) == len(self.parts) else None

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate([part.column(name) for part in self.parts])


def _chained_groups(parts: list[Grouping | None], sizes: list[int], epoch_key: EpochKey) -> Groups:
    groups = [p.at(epoch_key) if p else LooseGroups(n) for p, n in zip(parts, sizes, strict=True)]
    return WovenGroups(groups, _EndToEnd(sizes))


class _EndToEnd:
    """The route of a `Chain`."""

    def __init__(self, sizes: list[int]) -> None:
        self.starts = [0, *accumulate(sizes)]

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, index: int, epoch_key: EpochKey) -> tuple[int, int]:
        part = bisect_right(self.starts, index) - 1
        return part, index - self.starts[part]

    def locate_many(self, indices: Sequence[int], epoch_key: EpochKey) -> list[tuple[int, int]]:
        return [self.locate(index, epoch_key) for index in indices]

    def fingerprint(self) -> str:
        return fingerprint_of(self.starts)

    def merge(self, part: int, numbers: Ints) -> Ints:
        return numbers + self.starts[part]

    def split(self, indices: Ints) -> tuple[Ints, Ints]:
        parts = np.searchsorted(self.starts, indices, "right") - 1
        return parts, indices - np.take(self.starts, parts)
