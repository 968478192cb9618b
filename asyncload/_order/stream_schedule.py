"""A dataset's way through a stream: where each pass starts, and the state that says so.

A state holds each lane's count for each source, which any rank can compute, and an anchor for it,
which only the rank that takes from the lane can know. So ranks post their anchors to the process
group's store. An old anchor, or none, gives the same samples after more replay.
"""

import contextlib
import copy
import dataclasses
import functools
import json
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from asyncload._arguments import flag
from asyncload._errors import AsyncloadError
from asyncload._ipc.protocol import Delivery
from asyncload._order import ranks, state
from asyncload._order.lanes import (
    ENDLESS,
    Anchor,
    StreamMixture,
    StreamNote,
    StreamPlan,
    auto_lanes,
)
from asyncload._order.options import Order, OrderOptions
from asyncload._order.passes import Pass, PlannedPass, Run
from asyncload._order.plan import BatchIndices, Plan
from asyncload._order.ranks import RankInfo
from asyncload._order.schedule import Intent, Schedule
from asyncload._order.state import Checkpoint

_log = logging.getLogger("asyncload")

# A lane keeps its two latest anchors, and the two latest of every 8th and of every 64th. A rank may
# be a whole round of gradient accumulation ahead of the one that saves.
_STRIDES = (1, 8, 64)
# If every rank saves at every step, the store answers world * world requests each time.
_STORE_REQUESTS_A_SECOND = 4096
_LONG_REPLAY = 10_000  # samples of one lane

_NO_WAY_BACK = (
    "A resumed stream cannot tell where it stood earlier. Name a later pass to go on, or load an "
    "earlier state_dict() to go back."
)

Lane = tuple[int, int]  # a source's place in the state, and a lane


class SourceCounts(NamedTuple):
    """Where one source stands."""

    name: str
    salt: int
    layout: str
    counts: list[int]  # by lane
    kept: bool = False  # it is no longer in the mix, and the user has agreed to that


class StreamCursor(NamedTuple):
    """What a checkpoint's `mix` holds for a stream. Only a saved one has anchors."""

    position: int
    sources: list[SourceCounts]  # the stream's in their order, then any that are kept for later
    anchors: list[tuple[int, int, Anchor]]

    @property
    def lanes(self) -> int:
        return len(self.sources[0].counts)

    def write(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def read(cls, text: str) -> "StreamCursor":
        try:
            position, sources, anchors = json.loads(text)
            cursor = cls(
                position,
                [SourceCounts(*source) for source in sources],
                [(source, lane, Anchor.read(anchor)) for source, lane, anchor in anchors],
            )
            counts = [position, *(n for s in cursor.sources for n in (s.salt, *s.counts))]
            sound = all(type(count) is int and 0 <= count < ENDLESS for count in counts)
            sound &= all(len(source.counts) == cursor.lanes > 0 for source in cursor.sources)
            sound &= all(a.before <= cursor.sources[s].counts[n] for s, n, a in cursor.anchors)
            if not (sound and cursor.lanes):
                raise ValueError("its counts do not add up")
        except (ValueError, TypeError, LookupError) as error:
            raise ValueError(f"the state is damaged: 'source' holds {text!r:.80}") from error
        return cursor


class Anchors:
    """What this rank knows of one set of lanes: a few anchors of each, its own and other ranks'."""

    def __init__(self, key: Hashable = None, loaded: Iterable[tuple[int, int, Anchor]] = ()):
        self.key = key  # as `_lanes_of` gives it. They are of no use to any other lanes.
        self.latest: dict[Lane, Anchor] = {}  # of its own lanes, as its plans hold them
        self._first = {(source, lane): anchor for source, lane, anchor in sorted(loaded)}
        self._met: dict[Lane, dict[int, Anchor]] = {}  # numbered in the order of meeting them
        self._heard: dict[Lane, list[Anchor]] = {}
        self._heard_at = -math.inf
        self._post: tuple[str, RankInfo, list[Lane]] | None = None

    def begin(self, cursor: StreamCursor, rank_info: RankInfo) -> None:
        """A pass starts here."""
        self._first |= self.at(cursor)
        self.latest.clear()
        self.latest |= self.own(cursor, rank_info)

    def share(self, name: str, rank_info: RankInfo, lanes: list[Lane]) -> None:
        """Exchange them under this name, which all ranks give to the same lanes and no others."""
        rank, world, _ = rank_info
        if world > 1 and ranks.process_group() and self._post != (name, rank_info, lanes):
            self._post = name, rank_info, lanes
            self._tell(lane for lane in lanes if lane[1] % world == rank)
            ranks.post({f"{name}/{rank}": "all its lanes have an entry"})

    def note(self, met: dict[Lane, Anchor]) -> None:
        """A batch that was handed over took from these chunks."""
        for lane, anchor in met.items():
            earlier = self._met.get(lane, {})
            now = max(earlier, default=-1) + 1
            self._met[lane] = {
                n: each
                for n, each in (earlier | {now: anchor}).items()
                if any(n % stride == 0 and now - n < 2 * stride for stride in _STRIDES)
            }
        self.latest |= met
        self._tell(met)

    def at(self, cursor: StreamCursor) -> dict[Lane, Anchor]:
        """Each lane's latest that is not past its count."""
        found = {}
        for lane in list(self._first | self._met | self._heard):
            known = [*self._met.get(lane, {}).values(), *self._heard.get(lane, ())]
            known += filter(None, [self._first.get(lane)])
            count = cursor.sources[lane[0]].counts[lane[1]]
            if usable := [anchor for anchor in known if anchor.before <= count]:
                found[lane] = max(usable)
        return found

    def own(self, cursor: StreamCursor, rank_info: RankInfo) -> dict[Lane, Anchor]:
        found = self.at(cursor).items()
        return {lane: a for lane, a in found if lane[1] % rank_info.world == rank_info.rank}

    def listen(self) -> None:
        """Take what the other ranks have posted. It never waits."""
        if not self._post:
            return
        name, (own, world, _), lanes = self._post
        if time.monotonic() - self._heard_at < (world * world - 256) / _STORE_REQUESTS_A_SECOND:
            return
        self._heard_at = time.monotonic()
        begun = ranks.posted([f"{name}/{rank}" for rank in range(world) if rank != own])
        theirs = {f"{name}/{s}/{n}": (s, n) for s, n in lanes if f"{name}/{n % world}" in begun}
        for key, text in ranks.posted([*theirs]).items():
            self._heard[theirs[key]] = [*map(Anchor.read, json.loads(text))]

    def _tell(self, lanes: Iterable[Lane]) -> None:
        if self._post:
            known = ((lane, [*self._met.get(lane, {}).values()]) for lane in lanes)
            ranks.post({f"{self._post[0]}/{s}/{n}": json.dumps(met) for (s, n), met in known})


def _lanes_of(start: Checkpoint, cursor: StreamCursor, shuffle: object) -> Hashable:
    """All that decides a checkpoint's lanes, but for the code."""
    sources = tuple((source.name, source.salt) for source in cursor.sources)
    return start.seed, 0 if shuffle else start.epoch, cursor.lanes, sources


class StreamOrder(Order):
    """Checks the options of a dataset over a stream, and gives its length."""

    is_stream = True

    def __init__(self, stream: StreamMixture, options: OrderOptions) -> None:
        if options.given is not None or (options.batch_sampler and not options.buckets):
            raise ValueError(
                "a stream has no indices, so it takes no sampler. Use shuffle=True, and to batch "
                "by length, batch_sampler=asyncload.Buckets(...)"
            )
        if options.shuffle == "node":
            raise ValueError("shuffle='node' is not for streams. Use shuffle=True")
        if options.steps and not options.shuffle:
            raise ValueError(
                "steps= needs shuffle=True. Without it a stream is one pass, which ends by itself"
            )
        seen, self.names = Counter[str](), []
        for source in stream.sources:  # equal ones are told apart by their order
            self.names.append(f"{source.contents}-{seen[source.contents]}")
            seen[source.contents] += 1
        self.stream, self.is_shuffled_stream = stream, bool(options.shuffle)
        super().__init__(int, str, options)  # it counts no items

    @property
    def fingerprint(self) -> str:
        sources = [(str(s.weight), s.contents, s.layout) for s in self.stream.sources]
        return ranks.digest([sources, self.stream.lanes, self.options.steps])

    @property
    def name(self) -> str:
        return f"{state.STREAM_ORDER}, shuffle={self.options.shuffle}"

    def steps(self, rank_info: RankInfo) -> int:
        if not self.options.steps:
            advice = " Pass steps= to give each pass a length." if self.options.shuffle else ""
            raise TypeError(f"a stream has no len(), since nothing is counted.{advice}")
        return self.options.steps

    def repeats(self, rank_info: RankInfo) -> int:
        return 0


class StreamPass(PlannedPass):
    """Hears from each delivery of new anchors, and without `shuffle`, of its own end."""

    def __init__(self, start: Checkpoint, plan: StreamPlan, anchors: Anchors) -> None:
        super().__init__(start, plan)
        self._lanes, self.anchors = plan, anchors
        self._cursor = StreamCursor.read(start.mix)
        self._handed = self._last = 0  # samples: before the latest batch, and in it

    def take_up(self, runs: Iterable[Run]) -> Run:
        run = super().take_up(runs)
        assert isinstance(run.plan, StreamPlan)
        run.plan.anchors = self.anchors.latest  # a guess at other lanes had none
        return run

    def note_delivery(self, delivery: Delivery, now: float) -> None:
        note: StreamNote = delivery.note
        self.anchors.note(note.anchors)
        self._handed, self._last = self._handed + self._last, delivery.samples
        if note.is_end:
            self.run.ends_at = delivery.step + 1

    def latest(self) -> BatchIndices:
        """A stream has no indices. These put its samples in order, one rank's after another's."""
        first = (self._lanes.rank_info.rank << 40) + self._handed
        numbers = list(range(first, first + self._last))
        return BatchIndices(numbers, numbers)

    def checkpoint(self) -> Checkpoint:
        return self.checkpoint_later()()

    def checkpoint_later(self) -> Callable[[], Checkpoint]:
        run = self.run
        return functools.partial(
            _moved, self.start, self._cursor, self._lanes, run.step, run.finished
        )


def _moved(
    start: Checkpoint, cursor: StreamCursor, plan: StreamPlan, step: int, finished: bool
) -> Checkpoint:
    """Where a pass that began at `start` stands before `step`."""
    counts = plan.counts_at(step).tolist()
    moved = [s._replace(counts=row) for s, row in zip(cursor.sources, counts, strict=False)]
    cursor = StreamCursor(plan.cursor(step), moved + cursor.sources[len(moved) :], [])
    done = 0 if finished else step
    return dataclasses.replace(start, cursor=done, finished=finished, mix=cursor.write())


def _written(checkpoint_of: Callable[[], Checkpoint], anchors: Anchors, shuffle: object) -> Any:
    """The state for a checkpoint, with the best anchors that are known by now."""
    checkpoint = checkpoint_of()
    cursor = StreamCursor.read(checkpoint.mix)
    if anchors.key == _lanes_of(checkpoint, cursor, shuffle):
        anchors.listen()
        cursor = cursor._replace(anchors=[(*n, a) for n, a in sorted(anchors.at(cursor).items())])
    return state.write(dataclasses.replace(checkpoint, mix=cursor.write()), 0, "stream")


class StreamSchedule(Schedule):
    """With `shuffle`, each pass goes on where the last stopped, and an epoch is only its name.

    A checkpoint's `cursor` counts the steps of its pass.
    """

    order: StreamOrder
    _pass: StreamPass | None

    def __init__(self, stream: StreamMixture, **order: Any) -> None:
        self._set_up(StreamOrder(stream, OrderOptions(**order)))
        self._anchors = Anchors()
        self._strict = True
        self._loaded_lanes: int | None = None
        self._loaded_place = ""  # a digest of the latest state's counts
        self._states_loaded = 0

    def __getstate__(self) -> dict[str, Any]:
        kept = super().__getstate__() | {"_anchors": copy.deepcopy(self._anchors)}
        return kept | {"_intent": self._pending()} if self._peeked() else kept

    def state_dict(self) -> dict[str, Any]:
        return self.state_later()()

    def state_later(self) -> Callable[[], dict[str, Any]]:
        """Fix what `state_dict` would give now, and leave the work of it until it is asked for."""
        begun, (request, loaded) = self._pass, self._intent
        if begun and not loaded and not (request and begun.run.finished):
            checkpoint_of = begun.checkpoint_later()
        else:
            checkpoint_of = functools.partial(copy.copy, self._next_checkpoint())
        return functools.partial(_written, checkpoint_of, self._anchors, self.options.shuffle)

    def load_state_dict(self, saved: Any, strict: bool = True) -> None:
        states = saved if isinstance(saved, list | tuple) and saved else [saved]
        checkpoints = [state.read(each, 0, "stream", self.order.name) for each in states]
        cursors = [StreamCursor.read(checkpoint.mix) for checkpoint in checkpoints]
        places = {
            ranks.digest([checkpoint.seed, cursor[:2]])
            for checkpoint, cursor in zip(checkpoints, cursors, strict=True)
        }
        if len(places) > 1 or len({checkpoint.epoch for checkpoint in checkpoints}) > 1:
            raise ValueError("these states were not saved at the same step of the same run")
        cursor = cursors[0]._replace(anchors=[each for one in cursors for each in one.anchors])
        checkpoint, place = checkpoints[0], places.pop()
        # A trainer has no way to pass `strict`, so the user may load its state first.
        is_again = bool(self._intent.loaded or self._peeked()) and place == self._loaded_place
        strict = flag("strict", strict) and (self._strict or not is_again)
        if self.options.shuffle or checkpoint.midway:
            cursor = self._fitted(cursor, strict)
        else:
            cursor = self._first_cursor(cursor.lanes)
        checkpoint = dataclasses.replace(checkpoint, mix=cursor._replace(anchors=[]).write())
        if checkpoint.cursor >= (self.options.steps or ENDLESS):  # our passes are shorter
            checkpoint = dataclasses.replace(checkpoint, cursor=0, finished=True)
        self._anchors = Anchors(_lanes_of(checkpoint, cursor, self.options.shuffle), cursor.anchors)
        self._strict, self._loaded_lanes, self._loaded_place = strict, cursor.lanes, place
        self._states_loaded += 1
        self._load(checkpoint)

    def began_at(self, saved: Mapping[str, Any]) -> bool:
        with contextlib.suppress(ValueError):
            theirs = state.read(saved, 0, "stream", self.order.name)
            text = StreamCursor.read(theirs.mix)._replace(anchors=[]).write()
            return bool(self._pass and self._pass.start == dataclasses.replace(theirs, mix=text))
        return False

    def drawn(self) -> list[tuple[int, float]]:
        """The laps are the mean of the lanes whose place is known."""
        if not self.options.shuffle:
            return []
        checkpoint = self._intent.loaded or (self._pass.checkpoint() if self._pass else None)
        cursor = StreamCursor.read(checkpoint.mix) if checkpoint else self._first_cursor(1)
        anchors, drawn = self._anchors.at(cursor) if checkpoint else {}, []
        for number, source in enumerate(cursor.sources[: len(self.order.names)]):
            known = [(anchors.get((number, lane)), n) for lane, n in enumerate(source.counts)]
            current = [(a, n) for a, n in known if n <= (a.before + a.samples if a else 0)]
            laps = [a.laps_at(n) if a else 0.0 for a, n in current or known]
            drawn.append((sum(source.counts), sum(laps) / len(laps)))
        return drawn

    def steps_left(self) -> int | None:
        return super().steps_left() if self.options.steps else None

    def guess(self) -> Plan | None:
        """While a pass is under way, the next is expected to start where that one is to end."""
        begun = self._pass
        if not (self.options.shuffle and begun and begun.run.is_under_way):
            return super().guess()
        if not self.options.steps or self._intent.loaded:
            return None
        plan = begun.plan
        assert isinstance(plan, StreamPlan)
        end = _moved(begun.start, StreamCursor.read(begun.start.mix), plan, plan.stop, False)
        return self._plan_from(dataclasses.replace(end, cursor=0), None, plan.rank_info)

    # Where a pass starts.

    def _start(self, intent: Intent, rank_info: RankInfo) -> tuple[Checkpoint, int | None]:
        """The checkpoint to start from, and the step to move on to if it is a later one."""
        request, loaded = intent
        begun = None if loaded or self._peeked() else self._pass
        if request:
            epoch, step = request
        elif loaded:
            epoch, step = loaded.epoch + loaded.finished, None
        else:
            epoch, step = begun.epoch + 1 if begun else 0, None
        is_loaded_pass = loaded is not None and loaded.epoch == epoch
        if not self.options.shuffle:
            if loaded and is_loaded_pass and step is None and (loaded.midway or loaded.finished):
                return loaded, None
            return self._fresh(epoch, rank_info), step
        if loaded and is_loaded_pass:
            if step is not None and (loaded.finished or step < loaded.cursor):
                raise AsyncloadError(f"the loaded state is past batch {step}. {_NO_WAY_BACK}")
            return loaded, step
        if last := loaded or (begun.checkpoint() if begun and epoch > begun.epoch else None):
            fresh = self._fresh(epoch, rank_info)
            return dataclasses.replace(fresh, seed=last.seed, mix=last.mix), step
        if begun and epoch == begun.epoch and not begun.start.cursor:
            return begun.start, step
        return self._after_whole_passes(epoch, rank_info), step

    def _after_whole_passes(self, epoch: int, rank_info: RankInfo) -> Checkpoint:
        """Where an epoch starts in a run that had these options from its first sample."""
        fresh = self._fresh(epoch, rank_info)
        if not epoch:
            return fresh
        if self._states_loaded:
            raise AsyncloadError(f"set_epoch({epoch}) names a pass that has begun. {_NO_WAY_BACK}")
        if not self.options.steps:
            raise AsyncloadError(
                f"set_epoch({epoch}) names no place in an endless stream, which would start again "
                "from its first sample. Load a state_dict() to go on, or pass steps= to give each "
                "pass a length."
            )
        plan = self._plan_from(fresh, None, rank_info)
        start = _moved(fresh, StreamCursor.read(fresh.mix), plan, epoch * plan.stop, False)
        return dataclasses.replace(start, cursor=0)

    def _peeked(self) -> bool:
        """A loop that names each pass has used the batch, if it goes on to name a later one."""
        first, now = self._first and self._first.request, self._intent.request
        return not (first and now and now.epoch > first.epoch) and super()._peeked()

    def _pending(self) -> Intent:
        """After a peek, a stream starts as if there had been none: its seed or ranks may change."""
        request, loaded = super()._pending()
        is_peek = self._first and not self._first.loaded and self._peeked()
        return Intent(request, None if is_peek else loaded)

    def _count_for_later_seeds(self, begun: Pass, rank_info: RankInfo) -> None:
        """One pass is not counted: what is a peek on one rank may be all that another gets."""
        if self.options.shuffle:
            super()._count_for_later_seeds(begun, rank_info)

    def _with_cursors(self, start: Checkpoint, rank_info: RankInfo) -> Checkpoint:
        lanes = self._loaded_lanes or self.order.stream.lanes or auto_lanes(rank_info.world)
        cursor = self._first_cursor(lanes if self.options.shuffle else rank_info.world)
        return dataclasses.replace(start, mix=cursor.write())

    def _following(self, begun: Pass) -> Checkpoint:
        following = super()._following(begun)
        mix = begun.checkpoint().mix if self.options.shuffle else following.mix
        return dataclasses.replace(following, mix=mix)

    def _first_cursor(self, lanes: int) -> StreamCursor:
        named = enumerate(zip(self.order.names, self.order.stream.sources, strict=True))
        sources = [SourceCounts(name, n, s.layout, [0] * lanes) for n, (name, s) in named]
        return StreamCursor(0, sources, [])

    def _fitted(self, saved: StreamCursor, strict: bool) -> StreamCursor:
        """A loaded cursor, with counts for each of our sources, in their order."""
        if self.options.shuffle and (lanes := self.order.stream.lanes) not in (None, saved.lanes):
            raise ValueError(
                f"the state was saved with lanes={saved.lanes}, and this stream has lanes={lanes}. "
                "Leave lanes out: the state's are then used."
            )
        unmatched = {old.name: (number, old) for number, old in enumerate(saved.sources)}
        unused = 1 + max(old.salt for old in saved.sources)
        sources, places = [], {}
        for new in self._first_cursor(saved.lanes).sources:
            if new.name not in unmatched:
                sources.append(new._replace(salt=unused + new.salt))
                continue
            number, old = unmatched.pop(new.name)
            if strict and old.layout != new.layout and any(old.counts):
                raise ValueError(
                    f"the state was saved when source {new.salt} of the stream was cut into other "
                    "chunks. Give it the columns, chunk_bytes, packed length and Buckets of that "
                    "run, or use load_state_dict(state, strict=False) to go on from each lane's "
                    "next chunk."
                )
            places[number] = len(sources)
            sources.append(old._replace(layout=new.layout, kept=False))
        if strict and (lacking := [n for n, old in unmatched.values() if not old.kept]):
            raise ValueError(
                f"the state is from a different source: this stream lacks source {lacking[0]} of "
                "that one, or its shards have changed or moved. To go on without it, and keep its "
                "place for later, use load_state_dict(state, strict=False)."
            )
        if not self.options.shuffle and [*places.items()] != [(n, n) for n in range(len(sources))]:
            raise ValueError("the state was saved partway through one pass over other sources")
        for number, old in unmatched.values():
            places[number] = len(sources)
            sources.append(old._replace(kept=True))
        anchors = [(places[source], lane, anchor) for source, lane, anchor in saved.anchors]
        return StreamCursor(saved.position, sources, anchors)

    # Plans.

    def _plan(self, intent: Intent) -> Plan:
        rank_info = self.order.rank_info()
        return self._plan_from(*self._start(intent, rank_info), rank_info)

    def _planned_checkpoint(self, start: Checkpoint, step: int, rank_info: RankInfo) -> Checkpoint:
        plan = self._plan_from(start, None, rank_info)
        return _moved(start, StreamCursor.read(start.mix), plan, step, step >= plan.stop)

    def _open(self, start: Checkpoint, start_batch: int | None, rank_info: RankInfo) -> Pass:
        options = self.options
        if not options.shuffle and options.even_batches and rank_info.world > 1:
            raise AsyncloadError(
                "without shuffle a stream is one pass, which ends at a different step on each "
                "rank. For evaluation pass even_batches=False, and gather nothing at each step "
                "unless the ranks agree on the end. For training pass shuffle=True."
            )
        if start_batch:
            start = self._planned_checkpoint(start, start_batch, rank_info)
        plan, cursor = self._plan_from(start, None, rank_info), StreamCursor.read(start.mix)
        if self._anchors.key != (key := _lanes_of(start, cursor, options.shuffle)):
            self._anchors = Anchors(key)
        self._anchors.begin(cursor, rank_info)
        if options.shuffle:
            # Lanes that go on from different states may be counted differently, without `strict`.
            name = [self._name, self.order.fingerprint, key, self._loaded_place, rank_info.world]
            lanes = [(s, lane) for s in range(len(plan.weights)) for lane in range(plan.lanes)]
            self._anchors.share(f"anchors/{ranks.digest(name)}", rank_info, lanes)
        if self._intent.loaded and options.shuffle:
            _warn_of_replay(cursor, self._anchors.latest, rank_info)
        return StreamPass(start, plan, self._anchors)

    def _plan_from(
        self, start: Checkpoint, start_batch: int | None, rank_info: RankInfo
    ) -> StreamPlan:
        options, weights = self.options, tuple(s.weight for s in self.order.stream.sources)
        length = options.steps or ENDLESS
        if start_batch:
            if start_batch > length:
                raise ValueError(f"start_batch is {start_batch}, but a pass has {length} batches")
            start = self._planned_checkpoint(start, start_batch, rank_info)
        cursor = StreamCursor.read(start.mix)
        self._check_lanes(start, cursor.lanes, rank_info.world)
        is_known = self._anchors.key == _lanes_of(start, cursor, options.shuffle)
        if is_known and self._intent.loaded:
            self._anchors.latest |= self._anchors.own(cursor, rank_info)
        return StreamPlan(
            seed=start.seed,
            # So a shuffled stream's batches do not depend on how it is cut into passes.
            epoch=0 if options.shuffle else start.epoch,
            rank_info=rank_info,
            begun=RankInfo(),
            first=length if start.finished else start.cursor,
            lanes=cursor.lanes,
            weights=weights,
            salts=tuple(source.salt for source in cursor.sources[: len(weights)]),
            shuffle=bool(options.shuffle),
            drop_last=options.drop_last,
            each=options.batch_size or 1,
            length=length,
            position=cursor.position,
            counts=tuple(tuple(source.counts) for source in cursor.sources[: len(weights)]),
            loads=self._states_loaded,
            strict=self._strict,
            anchors=self._anchors.latest if is_known else {},
        )

    def _check_lanes(self, start: Checkpoint, lanes: int, world: int) -> None:
        if self.options.shuffle and world > lanes:
            fix = f"Pass lanes={auto_lanes(world)} to stream()."
            if self._loaded_lanes:
                fix = "A state keeps its lanes: resume on fewer ranks, and give stream() a larger "
                fix += "lanes= at the start of a run that is to grow."
            raise AsyncloadError(
                f"the stream has {lanes} lanes, and each of the {world} ranks needs one. {fix}"
            )
        if not self.options.shuffle and start.midway and world != lanes:
            raise AsyncloadError(
                f"the state was saved partway through one pass of a stream on {lanes} ranks, and "
                f"there are now {world}. Call set_epoch({start.epoch + 1}) to start the pass "
                "again. With shuffle=True a stream resumes at any world size."
            )

    def _warn_of_override(self, intent: Intent) -> None:
        """A loaded stream goes on where it stood, whichever epoch is named."""


def _warn_of_replay(cursor: StreamCursor, own: dict[Lane, Anchor], rank_info: RankInfo) -> None:
    lanes: Sequence[int] = range(rank_info.rank, cursor.lanes, rank_info.world)
    counts = (
        s.counts[n] for at, s in enumerate(cursor.sources) for n in lanes if (at, n) not in own
    )
    if (longest := max(counts, default=0)) > _LONG_REPLAY:
        _log.warning(
            "The state does not say where this rank's lanes stand in their shards, so %d samples "
            "are made again to find that. Without a process group, save each rank's state, and "
            "give load_state_dict the list of them.",
            longest,
        )
