"""From a dataset's arguments to its place among the ranks, and to the plan of any epoch."""

from collections.abc import Callable

from asyncload._order import ranks
from asyncload._order.blocks import BlockPlan
from asyncload._order.length_plan import LengthPlan
from asyncload._order.lengths import LengthBatches, layout_of
from asyncload._order.options import Options
from asyncload._order.ranks import RankInfo
from asyncload._order.samplers import PureSampler
from asyncload._order.slices import SlicePlan
from asyncload._order.state import Checkpoint


class Order:
    """Holds nothing that changes from epoch to epoch."""

    def __init__(
        self, count: Callable[[], int], fingerprint: Callable[[int], str], options: Options
    ) -> None:
        """The functions are called late, since either may be slow. `fingerprint` gets the count."""
        self.options = options
        self._count = count
        self._identify = fingerprint
        self._size: int | None = None
        self._fingerprint: str | None = None
        self._pure = PureSampler.of(options)
        lengths = options.batch_sampler
        self.layout = layout_of(lengths) if isinstance(lengths, LengthBatches) else None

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
            return self._pure.recipe
        if options.given is not None:
            return "sampler" if options.batch_sampler is None else "batch_sampler"
        shuffle = f"shuffle={bool(options.shuffle)}"
        return f"LengthBatches({self.layout.digest}), {shuffle}" if self.layout else shuffle

    def place(self) -> RankInfo:
        options = self.options
        if options.shard is False:
            return RankInfo()
        if options.rank is not None and options.world_size is not None:
            place = RankInfo(options.rank, options.world_size)
        else:
            place = ranks.launched_place()
            if options.shard is None and options.given is None and place.world > 1:
                raise ValueError(
                    f"there are {place.world} ranks and no sampler, so say who splits the data: "
                    "pass shard=True to give each rank its own part, as DistributedSampler or "
                    "Lightning would, or shard=False for every rank to read all of it."
                )
        if options.shuffle == "node":
            return place._replace(nodes=ranks.count_nodes(place.world))
        return place

    def steps(self, place: RankInfo) -> int:
        """The length of a whole epoch. `TypeError` if the sampler has none."""
        options = self.options
        if options.given is None:
            return self._whole(0, 0, place, place).stop
        if not hasattr(options.given, "__len__"):
            raise TypeError(f"the dataset has no len(), as its sampler has none: {options.given!r}")
        if options.batch_sampler is not None:
            return len(options.batch_sampler)
        whole, rest = divmod(len(options.sampler), options.batch_size or 1)
        return whole + (rest > 0 and not options.drop_last)

    def plan(self, mark: Checkpoint, place: RankInfo, start_batch: int | None) -> BlockPlan:
        """What is left of the epoch after `mark`, or after `start_batch` steps."""
        plan = self._whole(mark.seed, mark.epoch, place, RankInfo(0, mark.world_size, mark.nodes))
        if start_batch is not None:
            if start_batch > plan.steps:
                raise ValueError(
                    f"start_batch is {start_batch}, but the epoch has {plan.steps} batches"
                )
            return plan.from_step(start_batch)
        if mark.finished:
            return plan.from_step(plan.steps)
        return plan.from_cursor(mark.cursor) if mark.cursor else plan

    def check_cursor(self, mark: Checkpoint) -> None:
        if not mark.midway or not self.planned:
            return
        if self.layout:
            end = self.layout.batches * self.layout.widest
        else:
            end = self._pure.count if self._pure else self.size
        if mark.cursor >= end:
            raise ValueError(f"the state is damaged: 'cursor' is {mark.cursor}, past the epoch")

    def _whole(self, seed: int, epoch: int, place: RankInfo, begun: RankInfo) -> BlockPlan:
        options, size = self.options, self.size
        if self._pure:
            return self._pure.plan(size, seed, epoch, place)
        if self.layout:
            return LengthPlan(
                seed=seed,
                epoch=epoch,
                place=place,
                begun=begun,
                layout=self.layout,
                digest=self.layout.digest,
                batches=self.layout.batches,
                widest=self.layout.widest,
                shuffle=bool(options.shuffle),
                even=options.even_batches,
            )
        return SlicePlan(
            seed=seed,
            epoch=epoch,
            place=place,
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
