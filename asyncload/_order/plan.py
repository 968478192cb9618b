"""Plans: which samples make up each batch of an epoch, as the I/O process is told.

It has what all plans share, the plan for plain files, and the groups by which a plan sees a source
of records or a mix.
"""

import bisect
import dataclasses
import functools
import operator
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple, Self

import cloudpickle
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from asyncload._errors import AsyncloadError
from asyncload._order.permutation import derive, permute, permute_within, scramble
from asyncload._order.ranks import RankInfo
from asyncload._order.state import Checkpoint

Ints = NDArray[np.int64]

# Enough samples that NumPy's cost a call vanishes, and few enough to take about a millisecond.
SAMPLES_AT_ONCE = 4096

# Machines' shares ignore the seed, so that a cache filled by one run serves the next.
_SHARES_KEY = derive(1)


class BatchIndices(NamedTuple):
    """Which samples make up a batch."""

    positions: list[int]  # in the epoch, over all ranks; with seed and epoch, each seeds its sample
    indices: list[int]  # in the source


class _Batches(NamedTuple):
    """Consecutive batches, end to end."""

    edges: list[int]  # where each begins, and then where the last ends
    positions: list[int]
    indices: list[int]


@dataclasses.dataclass(kw_only=True, eq=False)
class Plan(ABC):
    """The batches that one rank has left in one epoch, and the checkpoint before each step.

    It is a pure function, and computes many batches at once. Unpickling and using it runs no user
    code and imports no torch.

    `origin` is the cursor at step 0. It is 0 unless the epoch was begun with other batches, by a
    run with another batch size or world size. `begun` is where rank 0 of that run stood: the order
    of the rest of the epoch must stay the one that it started.
    """

    is_listed: ClassVar[bool] = True  # `batch` answers; or else a `Supplier` forms the batches

    seed: int
    epoch: int
    rank_info: RankInfo
    begun: RankInfo
    origin: int = 0
    first: int = 0  # the step to start from

    def __post_init__(self) -> None:
        self._computed: dict[int, _Batches] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_computed": {}}

    @property
    def key(self) -> Hashable:
        """Plans with equal keys give equal batches, so work read ahead for one serves the other."""
        named = (field.name for field in dataclasses.fields(self) if field.compare)
        return (type(self).__name__, *(getattr(self, name) for name in named))

    @property
    @abstractmethod
    def steps(self) -> int:
        """The steps that the busiest rank takes."""

    @property
    def stop(self) -> int:
        """One past this rank's last step. `batch` answers for each from 0, even before `first`."""
        return self.steps

    @functools.cached_property
    def stretch(self) -> int:
        """How many consecutive steps to deal to one pipeline, since they need the same bytes."""
        return 1

    @abstractmethod
    def cursor(self, step: int) -> int:
        """How far all ranks together have got before `step`, which is below `steps`."""

    @abstractmethod
    def _steps_at_once(self) -> int: ...

    @abstractmethod
    def _compute(self, steps: Ints) -> tuple[Ints, Ints, Ints]:
        """The size of each of these consecutive steps, and all their positions and indices."""

    def bind(self, shared: Any) -> None:  # noqa: B027 - most plans need no bulk arrays
        """Give an unpickled plan its schedule's `shared`, which holds the bulk arrays."""

    def batch(self, step: int) -> BatchIndices:
        span = self._steps_at_once()
        number, offset = divmod(step, span)
        batches = self._computed.get(number)
        if batches is None or offset + 1 >= len(batches.edges):
            if not 0 <= step < self.stop:
                raise IndexError(f"step {step} is not in range({self.stop})")
            steps = np.arange(number * span, min((number + 1) * span, self.stop))
            counts, positions, indices = self._compute(steps)
            edges = [0, *np.cumsum(counts).tolist()]
            batches = _Batches(edges, positions.tolist(), indices.tolist())
            # The ones before are kept, for a caller that looks back to replace a bad sample.
            self._computed = dict([*self._computed.items()][-1:]) | {number: batches}
        start, end = batches.edges[offset], batches.edges[offset + 1]
        return BatchIndices(batches.positions[start:end], batches.indices[start:end])

    def checkpoint(self, start: Checkpoint, step: int) -> Checkpoint:
        """Where a pass that began at `start` stands before `step`, which is below `steps`."""
        return dataclasses.replace(start, cursor=self.cursor(step))

    def count_samples(self) -> int:
        """How many samples this rank takes from step 0 on."""
        return sum(len(self.batch(step).indices) for step in range(self.stop))

    def from_step(self, step: int) -> Self:
        return dataclasses.replace(self, first=step)

    def from_cursor(self, cursor: int) -> Self:
        """The rest of the epoch: the very same steps if the cursor lies between two of them."""
        step = bisect.bisect_left(range(self.steps), cursor, key=self.cursor)
        if step < self.steps and self.cursor(step) == cursor:
            return self.from_step(step)
        return dataclasses.replace(self, origin=cursor)


def runs(starts: Ints, counts: Ints, stride: int = 1) -> Ints:
    """The ranges that begin at `starts` and have `counts` members, end to end."""
    before = np.cumsum(counts) - counts
    members: Ints = np.repeat(starts - before * stride, counts) + np.arange(counts.sum()) * stride
    return members


@dataclasses.dataclass(kw_only=True, eq=False)
class FixedSizePlan(Plan):
    """A plan in which all ranks together take `size` items, each `batch_size` at a time."""

    size: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    even: bool

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.size - self.origin, self.batch_size * self.rank_info.world)
        return whole + (rest > 0 and not self.drop_last)

    def _steps_at_once(self) -> int:
        return SAMPLES_AT_ONCE // self.batch_size or 1


@dataclasses.dataclass(kw_only=True, eq=False)
class SlicePlan(FixedSizePlan):
    """Each rank takes its slice of a window that moves along one order.

    The cursor is a position in the order, so it holds at any batch size and world size.
    """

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
        starts = owned + (local_rank * each + np.minimum(local_rank, spare)) * nodes
        return starts, each + (local_rank < spare)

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


# What a plan knows of a source of records: which items are fetched together, and the cost.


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


@dataclasses.dataclass(frozen=True)
class MixedSource:
    """What a plan knows of one source of a mix. Its item `n` has the index `first + n * stride`."""

    size: int
    count: int  # its share of an epoch
    first: int
    stride: int
    contents: str  # a digest of which items it has
    grouping: Grouping | None = None
    blocks: str = ""  # with records: a digest of all else that decides their order
    read: str = ""  # and one of `read=`


class Mixture(NamedTuple):
    """The sources of a mix. `grouping` is that of its own indices, as for any other source."""

    sources: list[MixedSource]
    grouping: Grouping | None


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


# A sampler's keys that are not plain indices, such as strings, tuples and lists.


class SamplerKey(int):
    """Takes an index's place on the way to a worker. Its value is a hash, and it prints as the key.

    The key itself stays pickled, so that the I/O process runs none of the user's code.
    """

    pickled: bytes
    text: str

    def __repr__(self) -> str:
        return self.text


def as_index(key: Any, *, batched: bool) -> int:
    """A sampler's key as an index, or else as a `SamplerKey`.

    Unless samples are `batched`, an array is a list of indices even if it has only one.
    """
    try:
        if (batched or not getattr(key, "ndim", 0)) and abs(index := operator.index(key)) < 2**63:
            return index
    except TypeError:
        pass
    try:
        pickled = cloudpickle.dumps(key)
    except Exception as error:
        raise AsyncloadError(
            f"the sampler gave {key!r:.80}, which cannot be pickled for the workers: {error}"
        ) from error
    packed = SamplerKey(xxh3_64_intdigest(pickled) >> 1)
    packed.pickled, packed.text = pickled, f"{key!r:.80}"
    return packed


def as_key(index: Any) -> Any:
    """The key that the sampler gave for this index."""
    return pickle.loads(index.pickled) if type(index) is SamplerKey else index
