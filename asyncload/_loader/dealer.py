"""Decides which pipeline makes which step, and when pipelines are added, joined and replaced.

The dealer is a state machine, as the scheduler is. Each event is a method, and `advance` returns
the commands that follow from the events so far. It has no sockets, processes or clocks: those are
in `pipelines.py`, which runs the commands.

A member is one pipeline, on this machine or in an actor:

    started --its code has loaded--> joined: it hears of the runs, and is dealt steps --> lost

The first local members, and their successors, join at once, so that they read while code loads.
Steps are dealt in order. So a member's steps only ever rise, and its oldest batch is the one that
the trainer needs first, which its scheduler makes whatever the budget says.

A stream's steps all go to one member, the keeper of its lanes. The others lend it their workers.
"""

import enum
import itertools
import math
import sys
from collections import deque
from collections.abc import Container, Iterator, Sequence
from statistics import median_low
from typing import NamedTuple

from asyncload._ipc import protocol
from asyncload._ipc.protocol import Costs, Delivery, Failure, Usage
from asyncload._order.passes import Run
from asyncload._pipeline.sizing import tune

_ENDLESS = sys.maxsize  # as the end of a deal: all that the run has, or will have
_FIRST_STEPS = 4  # dealt to a member that has yet to make one
_SPARE_STEPS = 2  # so that it has one to start on while the next is on its way
_MAX_LOSSES = 3  # with no batch in between, and one more for each further member

_STEPS_TIMED = 8  # their median is not moved by a first step that had to import a library
_SECONDS_AHEAD = 1.0  # covers a training step, during which nothing is dealt, and the network
_MIN_SECONDS = 1e-4  # no pipeline makes steps faster, however cheap its samples

_WAITING = 0.1  # of a step, that training must wait for pipelines to be added
_BUSY_IO = 0.6  # less, and it is the storage or the trainer that sets the rate
_MIN_SPARE_CORES = 0.75
_STEPS_AVERAGED = 16


class Speed(NamedTuple):
    """How fast one pipeline works."""

    seconds: float  # for each step, when all its workers are busy
    steps_ahead: int  # enough to keep them so


class Pace:
    """Estimates the speed of a machine's pipelines, which are alike, from their latest steps.

    It goes by the workers' own time, since the rate of deliveries would only show what was dealt.
    """

    def __init__(self) -> None:
        self._steps: deque[Delivery] = deque(maxlen=_STEPS_TIMED)
        self._speed: Speed | None = None  # worked out only when it is asked for

    def record(self, delivery: Delivery) -> None:
        self._steps.append(delivery)
        self._speed = None

    @property
    def speed(self) -> Speed | None:
        """`None` until a step has been made."""
        if self._speed is None and (steps := self._steps):
            seconds = max(_MIN_SECONDS, median_low(s.busy / max(1, s.workers) for s in steps))
            latency = median_low(2 * max(0.0, s.read_at - s.admitted_at) + s.busy for s in steps)
            self._speed = Speed(seconds, math.ceil((_SECONDS_AHEAD + latency) / seconds))
        return self._speed


class MemberState(enum.Enum):
    LOADING = enum.auto()  # its processes are starting, or the user's code is being loaded
    RUNNING = enum.auto()
    BROKEN = enum.auto()  # it has reported a failure


class Member:
    """What the dealer knows of one pipeline."""

    def __init__(self, pace: Pace, *, local: bool, joined: bool) -> None:
        self.pace = pace
        self.local = local  # it shares this machine's workers, reads and memory
        self.joined = joined
        self.state = MemberState.LOADING
        self.generation = 0  # of the code that it was last sent
        self.failure: Failure | None = None
        self.code_failed = False  # the failure is of this generation's code, not of the pipeline
        self.retiring = False  # it has been sent `Retire`, and has yet to answer
        self.workers_wanted = 0  # by its last answer
        self.usage: Usage | None = None  # the latest
        self.deliveries = 0
        self.waits_told = 0  # how many of the trainer's waits it has been told of
        self.held: dict[int, int] = {}  # by run: how many steps were dealt to it and not yet taken
        self.arrived: dict[tuple[int, int], Delivery] = {}  # of those, by run and step

    @property
    def is_extra(self) -> bool:
        """Whether it was added only for speed and has not joined, so training can do without it."""
        return self.local and not self.joined

    @property
    def unfinished(self) -> int:
        """How many of its steps it has yet to deliver."""
        return sum(self.held.values()) - len(self.arrived)

    @property
    def steps_wanted(self) -> int:
        """How many unfinished steps keep it at work.

        That starts low, and grows by one with each batch: many steps dealt at once would have to
        be awaited from this member alone.
        """
        wanted = _FIRST_STEPS + self.deliveries
        if self.usage:
            wanted = min(wanted, self.usage.steps_wanted + _SPARE_STEPS)
        if speed := self.pace.speed:  # any more, and newcomers would find none left
            wanted = min(wanted, speed.steps_ahead + _SPARE_STEPS)
        return wanted

    def outdate(self) -> None:
        """The code is about to be replaced, so a failure of the old no longer matters."""
        if self.state is MemberState.RUNNING or (self.failure and self.code_failed):
            self.state, self.failure = MemberState.LOADING, None
        self.generation = 0


# Commands.


class StartPipeline(NamedTuple):
    member: Member


class StopPipeline(NamedTuple):
    member: Member


class SendCode(NamedTuple):
    """Have these members replace their workers by ones with the current code."""

    members: list[Member]
    generation: int


class TellPipeline(NamedTuple):
    member: Member
    messages: list[protocol.ToPipeline]


class DropBatch(NamedTuple):
    """Free a batch that will never be taken."""

    member: Member
    delivery: Delivery


class RouteLoans(NamedTuple):
    """From now on, carry errands between the keeper and these, and drop those of any other loan."""

    keeper: Member
    lenders: dict[int, Member]  # by loan


DealerCommand = StartPipeline | StopPipeline | SendCode | TellPipeline | DropBatch | RouteLoans


class Growth:
    """Says how many pipelines `io_processes="auto"` adds."""

    workers = 0  # in all: the most that any addition has called for

    def __init__(self, most: int, cores: int, memory: float) -> None:
        """`memory` is what they may read ahead together. Each needs room for a batch."""
        self._most, self._cores, self._memory = most, cores, memory

    def to_add(self, usages: Sequence[Usage], step_seconds: float) -> int:
        count, io = len(usages), sum(usage.io for usage in usages)
        spare = self._cores - io - sum(usage.workers for usage in usages)
        known = [usage.costs for usage in usages if usage.costs and usage.costs.io]
        if len(known) < count or io < _BUSY_IO * count or spare < _MIN_SPARE_CORES:
            return 0
        costs = Costs(*map(median_low, zip(*known, strict=True)))
        most = min(self._most, int(self._memory / (costs.size * costs.batch)))
        allowed = range(count, max(count, most) + 1)
        tuning = tune(costs, self._cores, allowed, costs.batch / step_seconds)
        if tuning.pipelines > count:
            self.workers = max(self.workers, tuning.workers)
        return tuning.pipelines - count


class _Stretch(NamedTuple):
    """Consecutive steps that were dealt to one member. They start where the last stretch stops."""

    member: Member
    stop: int


class _Dealt:
    """Who has each step of one run, from the next to be taken up to `stop`."""

    def __init__(self, run: Run) -> None:
        self.stretches: deque[_Stretch] = deque()
        self.stop = run.step
        self.recalled = False  # the member with the endless stretch has yet to answer `Recall`
        self.needs_indices: dict[int, int] = {}  # by step: the one that its maker wants drawn


class Dealer:
    """Deals the wanted runs' steps among the members, and keeps their batches until taken."""

    def __init__(self, prefetch_factor: int, lent_workers: int = 0) -> None:
        """With `lent_workers`, one member makes every step, and each other lends it so many."""
        self.members: list[Member] = []
        self.keeper: Member | None = None
        self.lenders: dict[int, Member] = {}  # by loan
        self._lent_workers = lent_workers
        self._loans = itertools.count()
        self.runs: list[Run] = []
        self.workers = 0  # under `wrap`, how many the local members have between them
        self.losses = 0  # since the last batch
        self._growth: Growth | None = None
        self._steps: deque[float] = deque(maxlen=_STEPS_AVERAGED)  # the trainer's, in seconds
        self._taken_at: float | None = None
        self._waits = 0  # steps for which training has waited
        self._prefetch_factor = prefetch_factor
        self._local_pace = Pace()
        self._dealt: dict[int, _Dealt] = {}  # by run
        self._begun: int | None = None  # the run that the members were last told has begun
        self._generation = 0  # counts versions of the code
        self._has_code = False
        self._commands: list[DealerCommand] = []

    @property
    def local(self) -> list[Member]:
        return [member for member in self.members if member.local]

    @property
    def failure(self) -> Failure | None:
        """A member's report that training cannot go on."""
        return next((m.failure for m in self.members if m.failure and not m.is_extra), None)

    @property
    def has_given_up(self) -> bool:
        """Whether so many were lost, with no batch in between, that the last was not replaced."""
        return self.losses >= _MAX_LOSSES + len(self.members)

    def maker(self, run: Run) -> Member | None:
        """The member that has the run's next step, if that has been dealt."""
        stretches = self._dealt[run.id].stretches
        while stretches and stretches[0].stop <= run.step:
            stretches.popleft()
        return stretches[0].member if stretches else None

    def delivery(self, run: Run) -> Delivery | None:
        """The end of the run's next step, if that has arrived."""
        maker = self.maker(run)
        return maker.arrived.get((run.id, run.step)) if maker else None

    def needs_indices(self, run: Run) -> bool:
        """Whether the next step waits for one more batch of the sampler. It says so once."""
        return self._dealt[run.id].needs_indices.pop(run.step, -1) >= run.known_to

    # Events from the trainer.

    def start(self, local: int, actors: int, growth: Growth | None = None) -> None:
        """Start this many members of each kind. With `growth`, more local ones may follow."""
        self._growth = growth
        self.members = [self._new_member(local=n < local) for n in range(local + actors)]
        self._start(self.members)

    def load_code(self) -> None:
        """There is new code for the workers. Under `wrap`, the old ones must have retired."""
        self._generation, self._has_code = self._generation + 1, True
        self._set_lenders({})
        for member in self.members:
            member.outdate()
        self._send_code()

    def reload_code(self) -> None:
        """There is new code, and what was made with the old is to be made again."""
        runs = self.runs
        self.want([])
        self.load_code()
        self.runs = runs
        self.start_over()

    def retire(self) -> None:
        """Under `wrap`: have the workers exit. What scouts have fetched is kept."""
        self._has_code = False
        for member in self.members:
            member.outdate()
            member.retiring = member.local
            self._tell(member, protocol.Retire())

    def want(self, runs: list[Run]) -> None:
        """Work on these, in this order, and drop what was read for any other."""
        known, self.runs = self._dealt, runs
        self._dealt = {run.id: known.get(run.id) or _Dealt(run) for run in runs}
        # The keeper hears last, so that a lender knows of a new pass before its first errand.
        for member in sorted(self.members, key=lambda member: member is self.keeper):
            for key in [key for key in member.arrived if key[0] not in self._dealt]:
                self._commands.append(DropBatch(member, member.arrived.pop(key)))
            if member.joined:
                self._tell_runs(member, known)
        self._begun = next((run.id for run in runs if run.begun_at is not None), None)

    def start_over(self) -> None:
        """Drop all that was dealt, and deal the runs afresh from their next steps."""
        for run in self.runs:
            run.renew()
        self.want(self.runs)

    def feed(self, feed: protocol.Feed) -> None:
        """Pass on a sampler's batches to all, since a substitute may come from any step."""
        for member in self.members:
            if member.joined:
                self._tell(member, feed)

    def take(self, run: Run, now: float, waited: float) -> Member:
        """The run's next step, which has arrived, is being handed over. Returns its maker."""
        member = self.maker(run)
        assert member
        del member.arrived[run.id, run.step]
        member.held[run.id] -= 1
        self.losses = 0
        if self._taken_at is not None and run.step > run.first:
            self._steps.append(max(1e-6, now - waited - self._taken_at))
        self._taken_at = now
        usual = sorted(self._steps)[:-1] or self._steps  # one may have saved a checkpoint
        step = sum(usual) / len(usual) if usual else 0.0
        # A wait for any member tells on all, or a slow one would hear only once it is the last.
        self._waits += waited > 0.001
        has_waited, member.waits_told = self._waits > member.waits_told, self._waits
        self._tell(member, protocol.Taken(run.id, run.step, has_waited, step))
        if self._growth and step and waited > _WAITING * step:
            self._grow(self._growth, step)
        return member

    # Events from the members.

    def hear(self, member: Member, message: protocol.Message) -> None:
        match message:
            case Delivery():
                member.deliveries += 1
                if message.run not in self._dealt:
                    self._commands.append(DropBatch(member, message))
                    return
                member.arrived[message.run, message.step] = message
                if message.batch:
                    member.pace.record(message)
            case Usage():
                member.usage = message
            case protocol.NeedIndices():
                if dealt := self._dealt.get(message.run):
                    dealt.needs_indices[message.step] = message.wanted_step
            case protocol.Recalled():
                if dealt := self._dealt.get(message.run):
                    member.held[message.run] -= _ENDLESS - message.step
                    dealt.stretches[-1] = _Stretch(member, message.step)
                    dealt.stop, dealt.recalled = message.step, False
            case protocol.Retired():
                member.retiring, member.workers_wanted = False, message.workers_wanted
            case protocol.Loaded():
                if message.generation == member.generation and member.state is MemberState.LOADING:
                    member.state = MemberState.RUNNING
            case protocol.Broken():
                current = message.generation in (None, member.generation)
                if current and member.state is not MemberState.BROKEN:
                    member.state, member.failure = MemberState.BROKEN, message.failure
                    member.code_failed = message.generation is not None
            case _:
                protocol.unexpected(message)

    def lose(self, lost: Member, *, with_fork_server: bool = False) -> None:
        """A member has died or frozen. `with_fork_server`, all the local ones have been stopped.

        Each gets a successor. That may be long in coming, so if any steps were lost, the runs
        start over among whoever is there.
        """
        if lost.is_extra:
            self._stop_growing()
            return
        self.losses += 1
        if self.has_given_up:
            return
        gone = self.local if with_fork_server else [lost]
        places = [self.members.index(member) for member in gone if not member.is_extra]
        for member in gone:
            self._remove(member)
        if any(count for member in gone for count in member.held.values()):
            self.start_over()
        successors = [self._new_member(local=lost.local) for _ in places]
        for place, successor in zip(places, successors, strict=True):
            self.members.insert(place, successor)
        self._start(successors)

    # Commands.

    def advance(self) -> list[DealerCommand]:
        """Let those join that can, deal what can be dealt, and return the commands so far."""
        if starting := [member for member in self.members if not member.joined]:
            self._admit(starting)
        if self._lent_workers:
            self._lend()
        for run in self.runs:
            if not self._deal(run, self._dealt[run.id]):
                break
        commands, self._commands = self._commands, []
        return commands

    def _tell(self, member: Member, *messages: protocol.ToPipeline) -> None:
        last = self._commands[-1] if self._commands else None
        if type(last) is TellPipeline and last.member is member:
            last.messages.extend(messages)  # so that they go in one write
        else:
            self._commands.append(TellPipeline(member, list(messages)))

    def _tell_runs(self, member: Member, known: Container[int]) -> None:
        """Tell it the wanted runs. It has heard of those in `known`."""
        specs = [run.id if run.id in known else run.spec() for run in self.runs]
        self._tell(member, protocol.Want(specs))
        for run in self.runs:
            if run.begun_at is not None and (run.id != self._begun or run.id not in known):
                self._tell(member, protocol.Begin(run.id, run.trusts_listing))
            if run.id not in known:
                self._tell(member, *run.feeds())
        member.held = {run.id: member.held.get(run.id, 0) for run in self.runs}

    # Dealing.

    @property
    def _shares_steps(self) -> bool:
        return len(self.members) > 1 and not self._lent_workers

    @property
    def _able(self) -> list[Member]:
        """Those that can be given work now. An actor that is loading new code may take a while."""
        return [m for m in self.members if m.joined and (m.local or m.state is MemberState.RUNNING)]

    def _deal(self, run: Run, dealt: _Dealt) -> bool:
        """Deal as much of a run as is wanted now. Returns whether all of it is dealt.

        Steps are held back only so that another member may get them. With no other, the one
        stretch is endless, and its member reads ahead with no word from the trainer.
        """
        shared = self._shares_steps
        stop = run.known_to if shared else _ENDLESS
        if dealt.stop < stop:
            length = _stretch(run, len(self.members)) if shared else _ENDLESS
            hands: dict[Member, list[range]] = {}
            for member in self._turns(dealt.stop, length, eager=not shared):
                steps = range(dealt.stop, min(stop, dealt.stop + length))
                hands.setdefault(member, []).append(steps)
                member.held[run.id] += len(steps)
                dealt.stretches.append(_Stretch(member, steps.stop))
                dealt.stop = steps.stop
                if dealt.stop == stop:
                    break
            for member, hand in hands.items():
                joined = hand[0] if len(hand) == 1 else [*itertools.chain(*hand)]
                self._tell(member, protocol.Deal(run.id, joined))
        return dealt.stop == stop and run.end_is_known

    def _turns(self, step: int, length: int, *, eager: bool) -> Iterator[Member]:
        """The member for each stretch from `step` on, until none has room, or for ever if `eager`.

        A stretch goes to whichever of those that may make it would finish it first, even if that
        one has no room. Batches leave in order, so a slow member must be given steps far ahead, or
        the fast ones would fill their memory and stand idle behind it. A step that is dealt and
        not begun costs nothing.
        """
        able = [member for member in self._able if not self._lent_workers or member is self.keeper]
        # Under `wrap`, step k belongs to worker k mod W, unless some workers are in actors.
        workers = self.workers if all(member.local for member in self.members) else 0
        least = (self._prefetch_factor + 1) * (workers // len(able) + 1) if workers else 0
        loads = {member: member.unfinished for member in able}
        wanted = {member: math.inf if eager else max(least, member.steps_wanted) for member in able}
        seconds: dict[Member, float] = {}
        while any(loads[member] < wanted[member] for member in able):
            seconds = seconds or _seconds_a_step(able)
            allowed = [able[step % workers % len(able)]] if workers else able
            member = min(allowed, key=lambda m: (loads[m] + length) * seconds[m])
            loads[member] += length
            step += length
            yield member

    # Loans.

    def _lend(self) -> None:
        """The first that is able becomes the keeper until it is lost, and later ones lend to it."""
        able = self._able
        self.keeper = self.keeper or next(iter(able), None)
        placed = {self.keeper, *self.lenders.values()}
        self._set_lenders(self.lenders | {next(self._loans): m for m in able if m not in placed})

    def _set_lenders(self, lenders: dict[int, Member]) -> None:
        old, self.lenders = self.lenders, lenders
        if (keeper := self.keeper) and lenders != old:
            self._commands.append(RouteLoans(keeper, lenders))
            ended = [protocol.EndLoan(loan) for loan in old if loan not in lenders]
            begun = [protocol.Borrow(n, self._lent_workers) for n in lenders if n not in old]
            self._tell(keeper, *ended, *begun)

    # Membership.

    def _new_member(self, *, local: bool, extra: bool = False) -> Member:
        pace = self._local_pace if local else Pace()
        return Member(pace, local=local, joined=local and not extra)

    def _start(self, members: list[Member]) -> None:
        for member in members:
            self._commands.append(StartPipeline(member))
            if not member.local:
                self._tell(member, protocol.Share(0, 1))
        joined = [member for member in members if member.joined]
        if joined:
            self._send_shares()
        self._send_code()
        for member in joined:
            self._tell_runs(member, ())

    def _send_code(self) -> None:
        """Send the user's code to each member that lacks it."""
        lacking = [member for member in self.members if member.generation != self._generation]
        if self._has_code and lacking:
            for member in lacking:
                member.generation = self._generation
            self._commands.append(SendCode(lacking, self._generation))

    def _send_shares(self) -> None:
        """Tell all at once, as one's new workers may need ids that another must give up."""
        sharers = [member for member in self.local if member.joined]
        workers = self._growth.workers if self._growth else 0
        for number, member in enumerate(sharers):
            self._tell(member, protocol.Share(number, len(sharers), workers))

    def _admit(self, starting: list[Member]) -> None:
        """Let those that are running join, once every local member is.

        So new local members take their shares together, an error in the code is reported from
        this machine, and training never waits on an actor that the cluster may never place.
        """
        if any(member.is_extra and member.failure for member in starting):
            self._stop_growing()
            return
        ready = [member for member in starting if member.state is MemberState.RUNNING]
        if not ready or any(member.state is not MemberState.RUNNING for member in self.local):
            return
        for member in ready:
            member.joined = True
            self._tell_runs(member, ())
        for run_id, dealt in self._dealt.items():
            if dealt.stop == _ENDLESS and not dealt.recalled and self._shares_steps:
                dealt.recalled = True
                self._tell(dealt.stretches[-1].member, protocol.Recall(run_id))
        if any(member.local for member in ready):
            self._send_shares()

    def _grow(self, growth: Growth, step_seconds: float) -> None:
        """Start more local members, if they would help."""
        local = self.local
        usages = [member.usage for member in local if member.usage]
        if len(usages) == len(local) and (count := growth.to_add(usages, step_seconds)):
            extras = [self._new_member(local=True, extra=True) for _ in range(count)]
            self.members = self.members + extras
            self._start(extras)

    def _stop_growing(self) -> None:
        """An extra member could not start, perhaps for lack of memory."""
        self._growth = None
        for member in [member for member in self.members if member.is_extra]:
            self._remove(member)

    def _remove(self, member: Member) -> None:
        self.members = [other for other in self.members if other is not member]
        self._set_lenders({n: m for n, m in self.lenders.items() if member not in (m, self.keeper)})
        self.keeper = None if member is self.keeper else self.keeper
        self._commands += [DropBatch(member, delivery) for delivery in member.arrived.values()]
        self._commands.append(StopPipeline(member))


def _stretch(run: Run, members: int) -> int:
    """How many consecutive steps to deal at a time, among this many members."""
    return max(1, min(run.plan.stretch, -(-run.plan.stop // members))) if run.plan else 1


def _seconds_a_step(members: list[Member]) -> dict[Member, float]:
    """Each one's own figure. One that has none yet is taken to be like the others."""
    known = {member: speed.seconds for member in members if (speed := member.pace.speed)}
    usual = median_low(known.values() or [1.0])
    return {member: known.get(member, usual) for member in members}
