"""From a dataset's arguments to its place among the ranks, and to the plan of any epoch."""

import functools
from collections.abc import Callable

from asyncload._order import ranks
from asyncload._order.lengths import LengthBatches, LengthPlan, layout_of
from asyncload._order.options import OrderOptions, PureSampler, is_torch, layers, shards_itself
from asyncload._order.plan import BlockPlan, Grouping, SlicePlan
from asyncload._order.ranks import RankInfo
from asyncload._order.record_plan import RecordPlan, warn_of_costs
from asyncload._order.state import RECORD_ORDER, Checkpoint, Division


class Order:
    """Makes the plan of any epoch. It holds nothing that changes from one to the next."""

    grouping: Grouping | None = None  # set if the order is ours, and the source holds records

    def __init__(
        self,
        count: Callable[[], int],
        fingerprint: Callable[[int], str],
        options: OrderOptions,
        grouping: Grouping | None = None,
    ) -> None:
        """The functions are called late, since either may be slow. `fingerprint` gets the count."""
        if options.splits_sampler and shards_itself(options.given):
            raise ValueError(
                "shard='sampler' would split a sampler that already gives each rank its own part, "
                "and so lose most of the data. Leave shard out."
            )
        self.options = options
        self._count = count
        self._identify = fingerprint
        self._size: int | None = None
        self._fingerprint: str | None = None
        self._pure = PureSampler.of(options)
        lengths = options.batch_sampler
        self.layout = layout_of(lengths) if isinstance(lengths, LengthBatches) else None
        if grouping:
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

    def plan(
        self, checkpoint: Checkpoint, rank_info: RankInfo, start_batch: int | None
    ) -> BlockPlan:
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

    def _whole(self, checkpoint: Checkpoint, rank_info: RankInfo) -> BlockPlan:
        """The checkpoint's epoch from its start, or for records from when these ranks took over."""
        options, size, seed, epoch = self.options, self.size, checkpoint.seed, checkpoint.epoch
        begun = RankInfo(0, checkpoint.world_size, checkpoint.nodes)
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
        kind: Callable[..., BlockPlan] = SlicePlan
        if self.grouping:
            divisions = checkpoint.all_divisions() if checkpoint.midway else []
            ours = Division(checkpoint.cursor if divisions else 0, rank_info.world, rank_info.nodes)
            if not divisions or (divisions[-1].world, divisions[-1].nodes) != (
                ours.world,
                ours.nodes,
            ):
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
