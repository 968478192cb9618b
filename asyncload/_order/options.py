"""The options that decide the order of samples, and the plan of any epoch that they give."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncload._arguments import flag, whole
from asyncload._errors import AsyncloadError
from asyncload._order import ranks
from asyncload._order.lanes import Buckets
from asyncload._order.lengths import LengthBatches, LengthPlan, layout_of
from asyncload._order.mix_plan import MixOrder
from asyncload._order.plan import SAMPLES_AT_ONCE, Grouping, Ints, Mixture, Plan, SlicePlan
from asyncload._order.ranks import RankInfo
from asyncload._order.record_plan import RecordPlan, warn_of_costs
from asyncload._order.state import MIX_ORDER, RECORD_ORDER, Checkpoint, Division

_MAX_STEPS = 10**12


@dataclasses.dataclass(kw_only=True)
class OrderOptions:
    """The arguments that decide the order. Making one checks them, alone and together."""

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
    steps: int | None = None
    any_key: bool = False  # a sampler may give whatever the dataset takes, not only indices
    shards_unasked: bool = False  # `shard=None` then shards, where otherwise it is an error

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            self.batch_size = whole("batch_size", self.batch_size)
        if self.steps is not None:
            self.steps = whole("steps", self.steps)
            if self.steps > _MAX_STEPS:
                raise ValueError(f"steps is over {_MAX_STEPS:,}. For an endless pass, leave it out")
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
        if isinstance(self.batch_sampler, LengthBatches | Buckets):
            return None
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def buckets(self) -> Buckets | None:
        return self.batch_sampler if isinstance(self.batch_sampler, Buckets) else None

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
            iterable |= isinstance(value, Buckets)
            if value is not None and (not iterable or isinstance(value, str | bytes | type)):
                raise TypeError(f"{name} must be an iterable of indices, got {value!r:.80}")
        if isinstance(self.sampler, LengthBatches | Buckets):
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


class Order:
    """Makes the plan of any epoch. It holds nothing that changes from one to the next."""

    grouping: Grouping | None = None  # set if the order is ours, and the source holds records
    is_stream = False
    is_shuffled_stream = False
    mix: MixOrder | None = None  # set if the order is ours and shuffled, and the source is a mix

    def __init__(
        self,
        count: Callable[[], int],
        fingerprint: Callable[[int], str],
        options: OrderOptions,
        grouping: Grouping | None = None,
        mixture: Mixture | None = None,
    ) -> None:
        """The functions are called late, since either may be slow. `fingerprint` gets the count."""
        if options.splits_sampler and shards_itself(options.given):
            raise ValueError(
                "shard='sampler' would split a sampler that already gives each rank its own part, "
                "and so lose most of the data. Leave shard out."
            )
        if not self.is_stream and (options.steps or options.buckets):
            instead = "mix's num_samples" if options.steps else "LengthBatches"
            raise ValueError(
                f"{'steps=' if options.steps else 'Buckets'} is for streams. Pass "
                f"asyncload.stream(source), or for a source with a length, use {instead}"
            )
        self.options = options
        self._count = count
        self._identify = fingerprint
        self._size: int | None = None
        self._fingerprint: str | None = None
        self._pure = PureSampler.of(options)
        lengths = options.batch_sampler
        self.layout = layout_of(lengths) if isinstance(lengths, LengthBatches) else None
        if mixture and options.shuffle and self.layout is None:
            size = options.batch_size or 1
            self.mix = MixOrder(mixture, size, options.drop_last, options.even_batches)
            self.grouping = grouping
            for source in mixture.sources:
                if source.grouping and source.count:
                    warn_of_costs(source.grouping, shuffle=True, sampled=False)
        elif grouping:
            sampled = options.given is not None or self.layout is not None
            self.grouping = None if sampled else grouping
            if not any(is_torch(layer, "SequentialSampler") for layer in layers(options.given)):
                warn_of_costs(grouping, shuffle=bool(options.shuffle), sampled=sampled)

    @property
    def size(self) -> int:
        """The number of items, as of the last `recount`."""
        return self.recount() if self._size is None else self._size

    @property
    def fingerprint(self) -> str:
        if self._fingerprint is None:
            self._fingerprint = self._identify(self.size)
        return self._fingerprint

    def recount(self) -> int:
        """Count the items again, as a wrapped dataset's length may change between epochs."""
        size = self._count()
        if size != self._size:
            self._check_lengths(size)
            self._size, self._fingerprint = size, None
        return size

    @property
    def planned(self) -> bool:
        """Whether an epoch can be worked out without side effects."""
        return self.options.given is None or self._pure is not None

    @property
    def name(self) -> str:
        """Orders with one name give the same meaning to a cursor."""
        return MIX_ORDER if self.mix else self.name_by_index

    @property
    def name_by_index(self) -> str:
        """That of the order which takes the source by its own indices, even if it is a mix."""
        options = self.options
        if self._pure:
            return self._pure.description
        if options.given is not None:
            kind = "sampler" if options.batch_sampler is None else "batch_sampler"
            return f"{kind}, shard='sampler'" if options.splits_sampler else kind
        shuffle = f"shuffle={bool(options.shuffle)}"
        if self.grouping:
            window = f", shuffle_bytes={self.grouping.window}" if options.shuffle else ""
            return f"{RECORD_ORDER}, {shuffle}{window}"
        return f"LengthBatches({self.layout.digest}), {shuffle}" if self.layout else shuffle

    def rank_info(self) -> RankInfo:
        options = self.options
        if options.shard is False:
            return RankInfo()
        if options.rank is not None and options.world_size is not None:
            rank_info = RankInfo(options.rank, options.world_size)
        else:
            rank_info = ranks.launched_rank()
            undecided = options.shard is None and not options.shards_unasked
            if undecided and options.given is None and rank_info.world > 1:
                raise ValueError(
                    f"there are {rank_info.world} ranks and no sampler, so say who splits the "
                    "data: pass shard=True to give each rank its own part, as DistributedSampler "
                    "or Lightning would, or shard=False for every rank to read all of it."
                )
        if options.shuffle == "node":
            return rank_info._replace(nodes=ranks.count_nodes(rank_info.world))
        return rank_info

    def steps(self, rank_info: RankInfo) -> int:
        """The length of a whole epoch. `TypeError` if the sampler has none."""
        options = self.options
        if options.given is None:
            if self.mix:  # as many as any source of its size has, however ranks are on machines
                rank_info = rank_info._replace(nodes=1)
            return self._whole(Checkpoint(seed=0, epoch=0, order=""), rank_info).stop
        if not hasattr(options.given, "__len__"):
            raise TypeError(f"the dataset has no len(), as its sampler has none: {options.given!r}")
        rank, world, _ = rank_info if options.splits_sampler else RankInfo()
        each = options.batch_size or 1  # 1 with a batch sampler, whose length counts batches
        whole, rest = divmod(len(options.given), each * world)
        return whole + (rest > (0 if options.even_batches else rank) and not options.drop_last)

    def repeats(self, rank_info: RankInfo) -> int:
        """The samples, or a batch sampler's batches, that an epoch repeats to keep ranks even."""
        options = self.options
        if rank_info.world == 1 or not options.even_batches or options.drop_last:
            return 0
        if options.given is None:
            return max(0, self.steps(rank_info) * rank_info.world - self.size)
        try:
            return -len(options.given) % rank_info.world if options.splits_sampler else 0
        except (TypeError, NotImplementedError):
            return 0

    def plan(self, checkpoint: Checkpoint, rank_info: RankInfo, start_batch: int | None) -> Plan:
        """What is left of the epoch after `checkpoint`, or after `start_batch` steps."""
        plan = self._whole(checkpoint, rank_info)
        if start_batch is not None:
            if start_batch > plan.steps:
                raise ValueError(
                    f"start_batch is {start_batch}, but the epoch has {plan.steps} batches"
                )
            return plan.from_step(start_batch)
        if checkpoint.finished:
            return plan.from_step(plan.steps)
        return plan.from_cursor(checkpoint.cursor) if checkpoint.cursor else plan

    def check_cursor(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.midway or not self.planned:
            return
        if self.layout:
            end = self.layout.batches * self.layout.widest
        else:
            end = self._pure.count if self._pure else self.size
        if checkpoint.cursor >= end:
            raise ValueError(
                f"the state is damaged: 'cursor' is {checkpoint.cursor}, past the epoch"
            )

    def _whole(self, checkpoint: Checkpoint, rank_info: RankInfo) -> Plan:
        """The checkpoint's epoch from its start, or for records from when these ranks took over."""
        options, size, seed, epoch = self.options, self.size, checkpoint.seed, checkpoint.epoch
        begun = RankInfo(0, checkpoint.world_size, checkpoint.nodes)
        if self.mix and checkpoint.mix:
            return self.mix.plan(checkpoint, rank_info)
        if self._pure:
            return self._pure.plan(size, seed, epoch, rank_info)
        if self.layout:
            return LengthPlan(
                seed=seed,
                epoch=epoch,
                rank_info=rank_info,
                begun=begun,
                layout=self.layout,
                digest=self.layout.digest,
                batches=self.layout.batches,
                widest=self.layout.widest,
                shuffle=bool(options.shuffle),
                even=options.even_batches,
            )
        kind: Callable[..., Plan] = SlicePlan
        if self.grouping:
            divisions = checkpoint.all_divisions() if checkpoint.midway else []
            ours = Division(checkpoint.cursor if divisions else 0, rank_info.world, rank_info.nodes)
            if not divisions or divisions[-1]._replace(cursor=ours.cursor) != ours:
                divisions.append(ours)
            kind = functools.partial(
                RecordPlan,
                grouping=self.grouping,
                divisions=tuple(divisions),
                origin=divisions[-1].cursor,
            )
        return kind(
            seed=seed,
            epoch=epoch,
            rank_info=rank_info,
            begun=begun,
            size=size,
            batch_size=options.batch_size or 1,
            shuffle=bool(options.shuffle),
            drop_last=options.drop_last,
            even=options.even_batches,
        )

    def _check_lengths(self, size: int) -> None:
        if self.layout and len(self.layout.items) != size:
            raise ValueError(
                f"LengthBatches has {len(self.layout.items)} lengths, but the source has {size} "
                "items. Give it one length for each item."
            )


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
    """Call `set_epoch` on the outermost layer that has it, which answers for those inside."""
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
class ListedPlan(Plan):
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

    def _steps_at_once(self) -> int:
        return SAMPLES_AT_ONCE // self.batch_size or 1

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
