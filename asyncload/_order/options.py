"""The arguments that decide the order, checked."""

import copy
import dataclasses
import sys
from typing import Any

import numpy as np

from asyncload._arguments import flag, whole
from asyncload._errors import AsyncloadError
from asyncload._order.lengths import LengthBatches
from asyncload._order.plan import BLOCK_SAMPLES, BlockPlan, Ints
from asyncload._order.ranks import RankInfo


@dataclasses.dataclass(kw_only=True)
class OrderOptions:
    """Making one checks the arguments, alone and together."""

    batch_size: int | None = 1
    shuffle: bool | str | None = False
    drop_last: bool = False
    sampler: Any = None
    batch_sampler: Any = None
    seed: int | None = None
    shard: bool | str | None = True
    rank: int | None = None
    world_size: int | None = None
    even_batches: bool = True
    any_key: bool = False  # a sampler may give whatever the dataset takes, not only indices
    shards_unasked: bool = False  # `shard=None` then shards, where otherwise it is an error

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            self.batch_size = whole("batch_size", self.batch_size)
        if self.seed is not None:
            self.seed = whole("seed", self.seed, least=None)
        if isinstance(self.shuffle, str):
            if self.shuffle != "node":
                raise ValueError(f"shuffle must be True, False or 'node', got {self.shuffle!r}")
        else:
            self.shuffle = self.shuffle is not None and flag("shuffle", self.shuffle)
        if isinstance(self.shard, str):
            self._check_split()
        elif self.shard is not None:
            self.shard = flag("shard", self.shard)
        self.drop_last = flag("drop_last", self.drop_last)
        self.even_batches = flag("even_batches", self.even_batches)
        self._check_ranks()
        self._check_samplers()

    @property
    def given(self) -> Any:
        """The user's own sampler or batch sampler, if there is one."""
        if isinstance(self.batch_sampler, LengthBatches):
            return None
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def splits_sampler(self) -> bool:
        """Whether every rank runs the same sampler, and takes its part of what that gives."""
        return self.shard == "sampler" and self.given is not None

    def _check_split(self) -> None:
        if self.shard != "sampler":
            raise TypeError(f"shard must be True, False or 'sampler', got {self.shard!r}")
        if self.sampler is None and self.batch_sampler is None:
            raise ValueError(
                "shard='sampler' needs a sampler or batch_sampler. Without one, pass shard=True"
            )

    def _check_ranks(self) -> None:
        if self.rank is None and self.world_size is None:
            return
        got = f"got rank={self.rank!r} and world_size={self.world_size!r}"
        if self.rank is None or self.world_size is None:
            raise ValueError(f"rank and world_size must be given together, {got}")
        self.rank = whole("rank", self.rank, least=0)
        self.world_size = whole("world_size", self.world_size)
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size, {got}")

    def _check_samplers(self) -> None:
        for name in ("sampler", "batch_sampler"):
            value = getattr(self, name)
            iterable = hasattr(value, "__iter__") or hasattr(value, "__getitem__")
            if value is not None and (not iterable or isinstance(value, str | bytes | type)):
                raise TypeError(f"{name} must be an iterable of indices, got {value!r:.80}")
        if isinstance(self.sampler, LengthBatches):
            raise ValueError(f"pass {self.sampler!r} as batch_sampler=, not as sampler=")
        if self.shuffle and self.given is not None:
            raise ValueError(
                f"shuffle={self.shuffle!r} cannot be used with a sampler or batch_sampler, "
                "which decides the order itself"
            )
        if self.batch_sampler is not None:
            for name, allowed in (("batch_size", 1), ("drop_last", False), ("sampler", None)):
                value = getattr(self, name)
                if value is not None and (allowed is None or value != allowed):
                    raise ValueError(
                        f"{name}={value!r:.80} cannot be used with batch_sampler, which forms "
                        "the batches itself"
                    )
        elif self.batch_size is None and self.drop_last:
            raise ValueError("drop_last=True needs batches, but batch_size=None yields samples")


# What can be known of a user's sampler without running it.


def is_torch(sampler: Any, name: str) -> bool:
    """Whether this is exactly torch's class. A subclass may have side effects."""
    return type(sampler) is getattr(sys.modules.get("torch.utils.data"), name, None)


def layers(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, as `BatchSampler` does."""
    found: list[Any] = []
    while sampler is not None and not any(sampler is seen for seen in found) and len(found) < 8:
        found.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return found


def tell_epoch(sampler: Any, epoch: int) -> None:
    """The outermost layer with `set_epoch` answers for those inside it."""
    if (layer := _epoch_layer(sampler)) is not None:
        layer.set_epoch(epoch)


def own_epoch(sampler: Any) -> int | None:
    """The number that the sampler was last given, if it keeps it where torch's does."""
    epoch = getattr(_epoch_layer(sampler), "epoch", None)
    return int(epoch) if isinstance(epoch, int | np.integer) and epoch >= 0 else None


def replicas(sampler: Any) -> int:
    """How many parts it cuts the data into, as `DistributedSampler` does; else 1."""
    counts = (getattr(layer, "num_replicas", 1) for layer in layers(sampler))
    return next((count for count in counts if count != 1), 1)


def shards_itself(sampler: Any) -> bool:
    """Whether it gives each rank a part."""
    return replicas(sampler) != 1


def _epoch_layer(sampler: Any) -> Any:
    return next((x for x in layers(sampler) if callable(getattr(x, "set_epoch", None))), None)


@dataclasses.dataclass(kw_only=True, eq=False)
class ListedPlan(BlockPlan):
    """One rank's indices, in order. The cursor counts them. With no array, they count from 0."""

    indices: Ints | None = dataclasses.field(compare=False, repr=False)
    description: str
    count: int
    batch_size: int
    drop_last: bool

    @property
    def steps(self) -> int:
        whole, rest = divmod(self.count - self.origin, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def cursor(self, step: int) -> int:
        return self.origin + step * self.batch_size

    def _block_steps(self) -> int:
        return BLOCK_SAMPLES // self.batch_size or 1

    def _compute(self, steps: Ints) -> tuple[Ints, Ints, Ints]:
        starts = self.origin + steps * self.batch_size
        counts = np.minimum(self.batch_size, self.count - starts)
        ordinals = np.arange(starts[0], starts[-1] + counts[-1])
        indices = ordinals if self.indices is None else self.indices[ordinals]
        return counts, ordinals * self.rank_info.world + self.rank_info.rank, indices


class PureSampler:
    """torch's `SequentialSampler` or `DistributedSampler`, bare or in a `BatchSampler`."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self._sampler = sampler
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._listed: dict[tuple[str, int], Ints] = {}

    @classmethod
    def of(cls, options: OrderOptions) -> "PureSampler | None":
        if options.splits_sampler:
            return None
        sampler, size, drop_last = options.sampler, options.batch_size or 1, options.drop_last
        if is_torch(outer := options.batch_sampler, "BatchSampler"):
            sampler, size, drop_last = outer.sampler, outer.batch_size, outer.drop_last
        if is_torch(sampler, "SequentialSampler") or is_torch(sampler, "DistributedSampler"):
            return cls(sampler, size, drop_last)
        return None

    @property
    def count(self) -> int:
        return len(self._sampler)

    @property
    def description(self) -> str:
        """All that decides the indices, but for the rank and the epoch."""
        s = self._sampler
        if is_torch(s, "SequentialSampler"):
            return f"SequentialSampler({len(s)})"
        return (
            f"DistributedSampler({len(s.dataset)}, num_replicas={s.num_replicas}, "
            f"shuffle={s.shuffle}, seed={s.seed}, drop_last={s.drop_last})"
        )

    def plan(self, size: int, seed: int, epoch: int, rank_info: RankInfo) -> ListedPlan:
        sampler, indices = self._sampler, None
        if is_torch(sampler, "DistributedSampler"):
            rank_info, indices = RankInfo(sampler.rank, sampler.num_replicas), self._list(epoch)
        reach = len(sampler) if indices is None else len(sampler.dataset)
        if reach > size > 0:  # a wrapped dataset need not have a length
            raise AsyncloadError(
                f"the sampler was built over {reach} items, but the source has only {size}"
            )
        return ListedPlan(
            seed=seed,
            epoch=epoch,
            rank_info=rank_info,
            begun=RankInfo(0, rank_info.world),
            indices=indices,
            description=self.description,
            count=self.count,
            batch_size=self._batch_size,
            drop_last=self._drop_last,
        )

    def _list(self, epoch: int) -> Ints:
        key = self.description, epoch if self._sampler.shuffle else 0
        if key not in self._listed:
            twin = copy.copy(self._sampler)
            twin.set_epoch(epoch)
            kept = dict([*self._listed.items()][-1:])
            self._listed = kept | {key: np.fromiter(twin, np.int64)}
        return self._listed[key]
