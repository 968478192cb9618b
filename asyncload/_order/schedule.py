"""A dataset's way through its epochs: which comes next, where it starts, and what to save.

Three things can decide where the next pass starts, and they bind only in `begin`:

    set_epoch(n)        epoch n; from the loaded cursor if that is in epoch n
    load_state_dict()   the loaded cursor, or the epoch after it if it is finished
    neither             the epoch after the last pass, unless that was a first peek
"""

import copy
import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from asyncload._arguments import flag, whole
from asyncload._errors import AsyncloadError
from asyncload._migrations import is_before_mix_cursors
from asyncload._order import mix_state, ranks, state
from asyncload._order.options import (
    Order,
    OrderOptions,
    own_epoch,
    replicas,
    shards_itself,
    tell_epoch,
)
from asyncload._order.passes import Pass, PlannedPass, SampledPass, SplitPass
from asyncload._order.plan import BatchIndices, Grouping, Mixture, Plan
from asyncload._order.ranks import RankInfo
from asyncload._order.state import Checkpoint

_log = logging.getLogger("asyncload")

_COMPARED_PASSES = 3  # each leaves a key in the process group's store; the first may be a peek


def draw_seed(generator: Any = None) -> int:
    """Draw a seed from a torch generator, by default the global one, as DataLoader does."""
    if (torch := sys.modules.get("torch")) is None:
        return 0
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class _Request(NamedTuple):
    epoch: int
    start_batch: int | None = None


class Intent(NamedTuple):
    """What the caller has asked of the next pass."""

    request: _Request | None = None
    loaded: Checkpoint | None = None


class EpochPredictor:
    """Guesses the next pass's epoch. Callers count up, and may name each epoch several times."""

    def __init__(self) -> None:
        self._epoch = -1
        self._named = False
        self._repeats = 0  # passes in this epoch
        self._last_repeats = 1  # and in the one before

    def observe(self, epoch: int, *, named: bool) -> None:
        if epoch != self._epoch:
            self._last_repeats, self._repeats = self._repeats or self._last_repeats, 0
        self._epoch, self._named = epoch, named
        self._repeats += 1

    def next_epoch(self) -> int:
        again = self._named and self._repeats != self._last_repeats
        return self._epoch if again else self._epoch + 1


class _OpeningCheck:
    """Notices when another rank's sampler opens an epoch with the same indices as this one's."""

    def __init__(self) -> None:
        self._passes_left = _COMPARED_PASSES

    def watch(self, begun: Pass, order: Order, rank_info: RankInfo) -> None:
        if not self._passes_left or rank_info.world == 1 or not ranks.process_group():
            return
        # Ranks are meant to draw alike under tensor parallelism, or with fewer samples than ranks.
        parts = replicas(order.options.given)
        if parts == 1 or parts == rank_info.world <= order.size:
            self._passes_left -= 1
            about, refuse = (order.fingerprint, begun.epoch), order.options.shard is None
            begun.report_opening(functools.partial(self._compare, about, rank_info.rank, refuse))

    def _compare(self, about: object, rank: int, refuse: bool, indices: list[int]) -> None:
        if not indices or (other := ranks.first_to_draw([about, indices], rank)) == rank:
            return
        message = (
            f"ranks {min(rank, other)} and {max(rank, other)} are getting the same samples: their "
            'samplers give the same indices, and nothing splits them. Pass shard="sampler" to give '
            "each rank its own part, or shard=False if each is to follow its sampler as it is."
        )
        self._passes_left = _COMPARED_PASSES if refuse else 0
        if refuse:
            raise AsyncloadError(message)
        _log.warning("With shard=True, %s", message)


class Schedule:
    """The cursor of one dataset. It does no I/O, and takes no lock."""

    last_round = -1  # the number that `guards` gave the latest of Lightning's training passes
    # Gives the loader that Accelerate prepared, if that began the latest pass and is still alive.
    prepared_loader: Callable[[], Any] | None = None
    _suggested_seed: int | None = None
    marks = ""  # what a state holds of a source with records, besides its fingerprint
    _anchor: Checkpoint | None = None  # the loaded state, from which a mix's sources go on

    def __init__(
        self,
        count: Callable[[], int],
        fingerprint: Callable[[int], str],
        *,
        grouping: Grouping | None = None,
        mixture: Mixture | None = None,
        **order: Any,
    ) -> None:
        """`order` holds fields of `OrderOptions`."""
        self._set_up(Order(count, fingerprint, OrderOptions(**order), grouping, mixture))

    def _set_up(self, order: Order) -> None:
        self.order = order
        self.options = options = order.options
        self.batched = options.batch_size is not None or options.batch_sampler is not None
        self.shared = order.mix.mixture if order.mix else order.layout or order.grouping
        # Set where a wrapper splits our samples among ranks, which then need one order.
        self.split_outside = False
        self._seed = self.options.seed
        self._torch_seed = draw_seed() if options.seed is None else 0
        self._name = "" if options.shard is False else ranks.name_dataset()
        self._intent = Intent()
        self._pass: Pass | None = None
        # What the very first pass was begun with, until it is known not to have been a peek.
        self._first: Intent | None = None
        self._predictor = EpochPredictor()
        self._loads = 0
        self._compared: int | None = None
        self._announced: RankInfo | None = None
        self._sampler_epoch: int | None = 0
        self._sampler_leads = False
        self._openings = _OpeningCheck()

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle goes on from the next epoch, with a cursor of its own."""
        kept = vars(self) | {
            "_predictor": copy.copy(self._predictor),
            "_openings": copy.copy(self._openings),
            "prepared_loader": None,
        }
        if self._pass is None:
            return kept
        intent, start = self._pending(), self._pass.start
        if self._seed is None and start.seed != self._torch_seed and not self._peeked():
            kept["_seed"] = start.seed  # another process has no count of earlier datasets
        intent = intent._replace(loaded=intent.loaded or self._following(self._pass))
        return kept | {"_pass": None, "_first": None, "_intent": intent}

    def _following(self, begun: Pass) -> Checkpoint:
        start = Checkpoint(seed=begun.seed, epoch=begun.epoch + 1, order=self.order.name)
        return self._with_cursors(start, self._announced or RankInfo())

    def __len__(self) -> int:
        return self.order.steps(self.order.rank_info())

    @property
    def sampler(self) -> Any:
        given = self.options.sampler
        return OwnSampler(self) if given is None else GivenSampler(self, given)

    @property
    def batch_sampler(self) -> Any:
        given = self.options.batch_sampler
        return None if given is None else GivenSampler(self, given)

    @property
    def started(self) -> bool:
        """Whether any pass but a first peek has begun, since any state was loaded."""
        return self._pass is not None and not self._intent.loaded and not self._peeked()

    @property
    def requested(self) -> int | None:
        """The epoch that `set_epoch` has named for the next pass."""
        return self._intent.request.epoch if self._intent.request else None

    @property
    def loaded(self) -> Checkpoint | None:
        """The state that the next pass may go on from."""
        return self._pending().loaded

    @property
    def resume_point(self) -> Checkpoint | None:
        """As `loaded`, but `None` for the very start of an epoch."""
        loaded = self.loaded
        return loaded if loaded and (loaded.midway or loaded.finished) else None

    def cancel_request(self, epoch: int) -> bool:
        """Undo a plain `set_epoch(epoch)`. Returns whether the next pass is now unnamed."""
        if self._intent.request == _Request(epoch):
            self._intent = self._intent._replace(request=None)
        return self._intent.request is None and self._sampler_request() is None

    def suggest_seed(self, seed: int) -> None:
        """Take a trainer's seed in place of the default. The user's, or a state's, still wins."""
        if seed != self._suggested_seed:
            self._suggested_seed = seed
            self._loads += 1  # so that a peek under the old seed is not held against a rank

    def latest_batch(self) -> BatchIndices:
        """The samples of the batch that was handed over last."""
        assert self._pass is not None
        return self._pass.latest()

    def began_at(self, saved: Mapping[str, Any]) -> bool:
        """Whether the latest pass started from this state."""
        return self._pass is not None and self._pass.start.is_in(saved)

    def set_epoch(self, n: int, start_batch: int | None = None) -> None:
        request = _Request(whole("the epoch", n, least=0))
        earlier = self._intent.request
        if start_batch is not None:
            request = request._replace(start_batch=whole("start_batch", start_batch, least=0))
        elif earlier and earlier.epoch == request.epoch:
            # Frameworks name the epoch again after the user has said where in it to start.
            request = earlier
        self._intent = self._intent._replace(request=request)
        self._sampler_epoch = own_epoch(self.options.given)

    def state_dict(self) -> dict[str, Any]:
        return state.write(self._checkpoint(), self.order.size, self.order.fingerprint, self.marks)

    def _checkpoint(self) -> Checkpoint:
        checkpoint = self._pass.checkpoint() if self._pass and not self._intent.loaded else None
        if checkpoint is None or (checkpoint.finished and self._intent.request):
            checkpoint = self._next_checkpoint()
        return checkpoint

    def drawn(self) -> list[tuple[int, float]]:
        """The samples that all ranks have taken from each source of a mix, and its laps."""
        if not self.order.mix:
            return []
        checkpoint = self._intent.loaded or (self._pass.checkpoint() if self._pass else None)
        return self.order.mix.drawn(checkpoint)

    def load_state_dict(self, saved: Mapping[str, Any], strict: bool = True) -> None:
        order, strict = self.order, flag("strict", strict)
        name = order.name_by_index if is_before_mix_cursors(saved) else order.name
        checkpoint = state.read(
            saved, order.size, order.fingerprint, name, self.marks, strict=strict
        )
        if order.mix and checkpoint.mix:
            checkpoint = mix_state.fit_to(order.mix.sources, checkpoint, strict=strict)
        self.order.check_cursor(checkpoint)
        self._anchor = checkpoint if checkpoint.mix else None
        self._load(checkpoint)

    def _load(self, checkpoint: Checkpoint) -> None:
        self._seed = checkpoint.seed
        self._intent = self._intent._replace(loaded=checkpoint)
        self._first, self._sampler_leads = None, False
        self._loads += 1

    def begin(self) -> Pass:
        rank_info, intent = self.order.rank_info(), self._pending()
        start, start_batch = self._start(intent, rank_info)
        self._warn_of_override(intent)
        self._announce(rank_info)
        self._compare(rank_info, start.seed)
        self._sampler_leads = not self._intent.request and self._sampler_request() is not None
        tell_epoch(self.options.given, start.epoch)
        self._sampler_epoch = own_epoch(self.options.given)
        begun = self._open(start, start_batch, rank_info)
        if self.options.given is not None and not self.options.splits_sampler:
            self._openings.watch(begun, self.order, rank_info)
        self._count_for_later_seeds(begun, rank_info)
        if self._peeked():
            self._predictor = EpochPredictor()
        self._predictor.observe(start.epoch, named=intent.request is not None)
        self._first = intent if self._pass is None else None
        self._intent, self._pass = Intent(), begun
        return begun

    def upcoming(self) -> Plan | None:
        """The plan that `begin` would give now. `None` with a sampler that has to be run."""
        return self._plan(self._pending())

    def steps_left(self) -> int | None:
        """The batches that `begin` would give now, if that can be known without a sampler's run."""
        if plan := self.upcoming():
            return max(0, plan.stop - plan.first)
        start, start_batch = self._start(self._pending(), self.order.rank_info())
        if start.finished:
            return 0
        return None if start.midway else len(self) - (start_batch or 0)

    def guess(self) -> Plan | None:
        """The plan that the next `begin` most likely gives. It changes nothing and never raises."""
        try:
            if not self.order.planned:
                return None
            # A first pass that has yet to hand anything over is more likely an epoch than a peek.
            intent = self._pending() if self._pass is None or self._pass.taken else self._intent
            moved = own_epoch(self.options.given) != self._sampler_epoch
            asked = self._intent.request or intent.loaded or moved
            if self._pass and not asked and not (self._pass.taken and self._peeked()):
                intent = Intent(_Request(self._predictor.next_epoch()))
            return self._plan(intent)
        except Exception:
            return None

    def _peeked(self) -> bool:
        if self._first is None or self._pass is None or self._pass.taken > 1:
            return False
        return not self._pass.checkpoint().finished

    def _pending(self) -> Intent:
        request, loaded = self._intent
        request = request or self._sampler_request()
        if self._first is not None and self._pass is not None and self._peeked():
            request, loaded = request or self._first.request, self._first.loaded
            if request is None and loaded is None:
                loaded = self._pass.start
        return Intent(request, loaded)

    def _sampler_request(self) -> _Request | None:
        """The epoch that the loop gave to the sampler's own `set_epoch`, as with DataLoader."""
        epoch = own_epoch(self.options.given)
        if epoch is None or (epoch == self._sampler_epoch and not self._sampler_leads):
            return None
        return _Request(epoch)

    def _start(self, intent: Intent, rank_info: RankInfo) -> tuple[Checkpoint, int | None]:
        request, loaded = intent
        if request is None:
            if loaded is None:
                request = _Request(self._pass.epoch + 1 if self._pass else 0)
            else:
                request = _Request(loaded.epoch + loaded.finished)
        same = loaded is not None and loaded.epoch == request.epoch and request.start_batch is None
        if loaded is not None and same and loaded.midway:
            mix = self.order.mix
            return mix.resumed(loaded, rank_info) if mix and loaded.mix else loaded, None
        finished = loaded is not None and same and loaded.finished
        if loaded is not None and finished and loaded.mix:
            return loaded, None
        start = dataclasses.replace(self._fresh(request.epoch, rank_info), finished=finished)
        return start, request.start_batch

    def _fresh(self, epoch: int, rank_info: RankInfo) -> Checkpoint:
        seed, name = self._seed_on(rank_info), self.order.name
        start = Checkpoint(
            seed=seed, epoch=epoch, order=name, world_size=rank_info.world, nodes=rank_info.nodes
        )
        return self._with_cursors(start, rank_info)

    def _with_cursors(self, start: Checkpoint, rank_info: RankInfo) -> Checkpoint:
        mix = self.order.mix
        return mix.opened(start, self._anchor, rank_info) if mix else start

    def _seed_on(self, rank_info: RankInfo) -> int:
        """The seed: a state's, the user's or a trainer's; else the ranks' common one, or drawn."""
        for seed in self._seed, self._suggested_seed:
            if seed is not None:
                return seed
        keys = self._count_keys(rank_info)
        return ranks.common_seed(*keys) if keys else self._torch_seed

    def _count_keys(self, rank_info: RankInfo) -> tuple[Hashable, Hashable] | None:
        """Name our shard and this dataset, if ranks need one seed. A copy has the same names."""
        if rank_info.world == 1 and not self.split_outside:
            return None
        shard = self.order.fingerprint, rank_info.rank, rank_info.world
        return shard, (self._name, self._torch_seed)

    def _count_for_later_seeds(self, begun: Pass, rank_info: RankInfo) -> None:
        """Count this dataset once it is past a first peek, which one rank may take alone."""
        if keys := self._count_keys(rank_info):
            # A loaded seed is the count from before the checkpoint, and counting goes on from it.
            counted = self.options.seed is None and self._suggested_seed is None
            count = begun.seed if counted else ranks.common_seed(*keys)
            note = functools.partial(ranks.count_dataset, *keys, count)
            if self._pass is None:
                begun.on_under_way = note
                begun.notify_if_under_way()
            else:
                note()

    def _next_checkpoint(self) -> Checkpoint:
        intent, rank_info = self._pending(), self.order.rank_info()
        if intent.loaded and not intent.request:
            return dataclasses.replace(intent.loaded, seed=self._seed_on(rank_info))
        start, start_batch = self._start(intent, rank_info)
        if not start_batch:
            return start
        if not self.order.planned:
            raise AsyncloadError(
                "with a sampler, state_dict() cannot describe set_epoch(n, start_batch) until the "
                "first batch has been taken"
            )
        return self._planned_checkpoint(start, start_batch, rank_info)

    def _planned_checkpoint(self, start: Checkpoint, step: int, rank_info: RankInfo) -> Checkpoint:
        return PlannedPass(start, self.order.plan(start, rank_info, step)).checkpoint()

    def _plan(self, intent: Intent) -> Plan | None:
        if not self.order.planned:
            return None
        rank_info = self.order.rank_info()
        start, start_batch = self._start(intent, rank_info)
        return self.order.plan(start, rank_info, start_batch)

    def _open(self, start: Checkpoint, start_batch: int | None, rank_info: RankInfo) -> Pass:
        if self.order.planned:
            return PlannedPass(start, self.order.plan(start, rank_info, start_batch))
        split = self.options.splits_sampler
        if start.midway and start.world_size != rank_info.world and not split:
            raise AsyncloadError(
                f"cannot resume epoch {start.epoch}: with a sampler the world size must stay the "
                f"same, but it was {start.world_size} and is now {rank_info.world}. Call "
                f"set_epoch({start.epoch + 1}) to start the next epoch."
            )
        sampled = (SplitPass if split else SampledPass)(
            start, self.options, self.order.size, rank_info
        )
        if start.midway:
            sampled.replay()
        sampled.skip(start_batch or 0)
        return sampled

    def _warn_of_override(self, intent: Intent) -> None:
        request, loaded = intent
        if request and loaded and request.epoch < loaded.epoch:
            _log.warning(
                "set_epoch(%d) overrides the loaded state, which is in epoch %d. To resume, start "
                "the loop at state['epoch'].",
                request.epoch,
                loaded.epoch,
            )

    def _announce(self, rank_info: RankInfo) -> None:
        if rank_info == self._announced or self.options.shard is False:
            return
        if rank_info.world == 1:
            self._check_unranked()
        elif self.options.given is None:
            what = f"{self.order.size} items" if self.order.size else "a stream"
            _log.info("Sharding %s: rank %d of %d.", what, rank_info.rank, rank_info.world)
        if repeats := self.order.repeats(rank_info):
            _log.warning(
                "To give all %d ranks the same number of steps, each epoch repeats %d of its %s. "
                "For evaluation, pass even_batches=False, which gives each sample once.",
                rank_info.world,
                repeats,
                "samples" if self.options.given is self.options.sampler else "batches",
            )
        self._announced = rank_info

    def _check_unranked(self) -> None:
        """Refuse or warn of several tasks with no rank: they may be one job's, or a sweep."""
        if self.options.rank is not None or shards_itself(self.options.given):
            return
        started = ranks.unranked_tasks()
        if (tasks := max(started, ranks.unranked_slurm_slots())) == 1:
            return
        message = (
            f"{'srun or mpirun' if started > 1 else 'SLURM'} started {tasks} tasks, but there is "
            "no process group, RANK or WORLD_SIZE, so this process would read all the data. Use "
            "the dataset after init_process_group() (under Lightning, once fit() has begun), pass "
            "rank= and world_size=, or pass shard=False to read it all."
        )
        if started > 1 and self.options.shard is None:
            raise AsyncloadError(message)
        _log.warning("%s", message)

    def _compare(self, rank_info: RankInfo, seed: int) -> None:
        options = self.options
        ours = options.given is None or options.splits_sampler
        if not ours or not ranks.can_compare(rank_info):
            return
        facts = {
            "seed": seed,
            "source's size": self.order.size,
            "source's fingerprint": self.order.fingerprint,
            "order": self.order.name,
            "batch_size": options.batch_size,
            "drop_last": options.drop_last,
            "even_batches": options.even_batches,
            "number of machines": rank_info.nodes,
        }
        first, self._compared = self._compared != self._loads, self._loads
        # A loaded state brings its own seed, so a peek from before it is not held against a rank.
        ranks.compare(f"{self._name}/{self._loads}", rank_info, facts, first=first)


# The `.sampler` and `.batch_sampler` that frameworks look for.


class OwnSampler:
    """The `.sampler` where none was given. It lists this rank's indices for the coming pass."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def set_epoch(self, epoch: int) -> None:
        self._schedule.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        plan = self._plan()
        return (index for step in range(plan.stop) for index in plan.batch(step).indices)

    def __len__(self) -> int:
        return self._plan().count_samples()

    def _plan(self) -> Plan:
        if (plan := self._schedule.upcoming()) is None:
            raise TypeError("the indices come from the batch_sampler: use that")
        if not plan.is_listed:
            raise TypeError("a stream has no indices")
        return plan

    def __bool__(self) -> bool:
        return True


class GivenSampler:
    """The user's sampler in all but identity, with a `set_epoch` that the dataset hears too."""

    def __init__(self, schedule: Schedule, sampler: Any) -> None:
        vars(self).update(_schedule=schedule, _sampler=sampler)

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(self._sampler, epoch)
        self._schedule.set_epoch(epoch)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The sampler's class, as loops often call `set_epoch` only on a `DistributedSampler`."""
        return type(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._sampler, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _same, (self._sampler,)

    def __iter__(self) -> Iterator[Any]:
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return self._sampler is (other._sampler if type(other) is GivenSampler else other)

    def __hash__(self) -> int:
        return id(self._sampler)

    def __repr__(self) -> str:
        return repr(self._sampler)


def _same(sampler: Any) -> Any:
    return sampler
