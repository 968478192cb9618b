"""The dealer alone, against model pipelines that join, stall and die at random."""

import collections
import itertools
import random
from collections import deque

import pytest

from asyncload._ipc import protocol
from asyncload._ipc.protocol import Delivery, Failure, Region
from asyncload._loader import dealer as dealing
from asyncload._loader.dealer import Dealer, Growth
from asyncload._order.passes import Run
from asyncload._order.schedule import Schedule

SIZE, BATCH = 120, 2
STEPS = SIZE // BATCH
# A step that is out on loan. It comes back with the generation of the code that made it.
Errand = collections.namedtuple("Errand", "loan key code", defaults=[None])


def delivery(run, step, **fields):
    return Delivery(run, step, Region(0, 1), BATCH, None, [], [], 0, 0, 0)._replace(**fields)


class Pipeline:
    """Follows the protocol as a scheduler does, and has memory for `budget` batches.

    Messages wait in both directions, so each side often acts on old news.
    """

    def __init__(self, world):
        self.world, self.rng = world, world.rng
        self.budget, self.busy = self.rng.choice([1, 2, 5, 40]), self.rng.choice([0.001, 0.01, 1])
        self.inbox, self.outbox = deque(), deque()
        self.stalled = False
        self.share = self.code = self.loading = None
        self.runs, self.dealt, self.fed = {}, {}, {}
        self.admitted = {}  # by run and step, until taken: whether it has been delivered
        self.loans, self.errands = {}, []  # the steps out on each loan; others' steps that are here

    def handle(self, message):
        match message:
            case protocol.Want():
                specs = [self.runs[r] if isinstance(r, int) else r for r in message.runs]
                self.runs = {spec.id: spec for spec in specs}
                self.dealt = {run: self.dealt.get(run, deque()) for run in self.runs}
                self.admitted = {k: v for k, v in self.admitted.items() if k[0] in self.runs}
            case protocol.Deal():
                self.dealt[message.run].append(message.steps)
                assert (
                    self.world.makers.setdefault(message.run, self) is self or not self.world.lends
                )
            case protocol.Borrow():
                assert message.loan not in self.loans
                self.loans[message.loan] = set()
            case protocol.EndLoan():
                del self.loans[message.loan]
            case Errand(code=None):
                self.errands.append(message)
            case Errand():
                if message.loan in self.loans and message.key in self.admitted:
                    self.loans[message.loan].remove(message.key)
                    self.world.seen[Errand] += 1
                    self.deliver(message.key, message.code)
            case protocol.Recall():
                self.outbox.append(protocol.Recalled(message.run, self.dealt[message.run].pop()[0]))
            case protocol.Feed():
                for step, batch in enumerate(message.batches, message.first_step):
                    self.fed[self.runs[message.run].id, step] = batch
            case protocol.Taken():
                assert self.admitted.pop((message.run, message.step))
            case protocol.LoadCode():
                self.code, self.loading = None, message.generation
            case protocol.Retire():
                self.code = self.loading = None
                self.outbox.append(protocol.Retired(1))
            case protocol.Share():
                self.share = message
            case _:
                assert isinstance(message, protocol.Begin) and message.run in self.runs

    def batch(self, run, step):
        if plan := self.runs[run].plan:
            return plan.batch(step) if step < plan.stop else None
        return self.fed.get((run, step))

    def admit(self):
        """In the order dealt, so a step that came after a later one would never find room."""
        for run, hands in self.dealt.items():
            if hands and self.batch(run, step := hands[0][0]) and len(self.admitted) < self.budget:
                if rest := hands.popleft()[1:]:
                    hands.appendleft(rest)
                assert (run, step) not in self.world.begun, "two pipelines made one step"
                self.world.begun.add((run, step))
                self.admitted[run, step] = False
                return

    def work(self):
        for _ in range(self.rng.randint(0, len(self.inbox))):
            self.handle(self.inbox.popleft())
        if self.loading and self.rng.random() < 0.2:
            self.code, self.loading = self.loading, None
            self.outbox.append(protocol.Loaded(self.code, None))
        for _ in range(self.rng.randrange(4)):
            self.admit()
        waiting = [key for key, delivered in self.admitted.items() if not delivered]
        waiting = [key for key in waiting if not any(key in out for out in self.loans.values())]
        if waiting and self.code and self.share:
            key = self.rng.choice(waiting)
            if self.loans and self.rng.random() < 0.7:
                self.loans[loan := self.rng.choice([*self.loans])].add(key)
                self.world.relay(self, Errand(loan, key))
            else:
                self.deliver(key, self.code)
        if self.errands and self.code:
            self.world.relay(self, self.errands.pop()._replace(code=self.code))

    def deliver(self, key, code):
        self.admitted[key], offset = True, next(self.world.offsets)
        self.world.made[offset] = self.batch(*key).indices, code, self.share
        self.outbox.append(delivery(*key, batch=Region(offset, 1), busy=self.busy))
        self.outbox.append(protocol.Usage(1, 0.1, None, self.budget // 2))


class Eager(Growth):
    """Adds pipelines at random."""

    def __init__(self, rng):
        self.rng = rng

    def to_add(self, usages, step_seconds):
        return self.rng.randint(1, 2) if len(usages) < 4 and self.rng.random() < 0.1 else 0


class World:
    """Stands where `Epochs` and `Pipelines` do."""

    def __init__(self, seed, local, actors, *, grows=False, workers=0, sampled=False, lends=0):
        self.rng = rng = random.Random(seed)
        order = {"sampler": rng.sample(range(SIZE), SIZE)} if sampled else {"shuffle": True}
        self.schedule = Schedule(lambda: SIZE, str, batch_size=BATCH, seed=seed, **order)
        self.pipelines, self.made, self.begun, self.offsets = {}, {}, set(), itertools.count()
        self.in_trainer = {}  # by offset: the member of each batch that has come and not yet gone
        self.seen, self.generation = collections.Counter(), 1
        self.lends, self.makers, self.routes = lends, {}, {}
        self.dealer = Dealer(prefetch_factor=2, lent_workers=lends)
        self.dealer.workers = workers
        self.dealer.load_code()
        self.dealer.start(local, actors, Eager(rng) if grows else None)
        self.advance()

    def relay(self, sender, errand):
        if sender in (ends := self.routes.get(errand.loan, ())):
            ends[ends[0] is sender].inbox.append(errand)

    def advance(self):
        for command in self.dealer.advance():
            self.seen[type(command)] += 1
            match command:
                case dealing.StartPipeline(member):
                    self.pipelines[member] = Pipeline(self)
                case dealing.StopPipeline(member):
                    del self.pipelines[member]
                case dealing.SendCode(members, generation):
                    load = protocol.LoadCode(generation, 0, [], [])
                    for member in members:
                        self.pipelines[member].inbox.append(load)
                case dealing.TellPipeline(member, messages):
                    self.pipelines[member].inbox += messages
                    self.seen.update(map(type, messages))
                case dealing.RouteLoans(keeper, lenders):
                    ends = self.pipelines
                    self.routes = {loan: (ends[keeper], ends[m]) for loan, m in lenders.items()}
                case dealing.DropBatch(member, dropped):
                    assert self.in_trainer.pop(dropped.batch.offset) is member
        assert self.pipelines.keys() == set(self.dealer.members)
        assert all(end in self.pipelines.values() for ends in self.routes.values() for end in ends)
        if self.lends and self.dealer.local:
            assert [self.dealer.keeper] == self.dealer.local
        for member, count in collections.Counter(self.in_trainer.values()).items():
            assert count <= self.pipelines[member].budget
        shares = [m for m in self.dealer.local if m.joined]
        for number, member in enumerate(shares):
            pipeline = self.pipelines[member]
            told = [pipeline.share, *(m for m in pipeline.inbox if isinstance(m, protocol.Share))]
            assert told[-1][:2] == (number, len(shares))

    def tick(self, faults):
        rng, dealer = self.rng, self.dealer
        member, pipeline = rng.choice([*self.pipelines.items()])
        if rng.random() < 0.02:
            pipeline.stalled = faults and not pipeline.stalled
        if faults and rng.random() < 0.003 and dealer.losses < 2:
            self.seen["deaths"] += 1
            if member.is_extra and rng.random() < 0.5:
                dealer.hear(member, protocol.Broken(Failure("decode", "no memory")))
            else:
                shared = member.local and (dealer.workers or rng.random() < 0.3)
                dealer.lose(member, with_fork_server=bool(shared))
        else:
            if not pipeline.stalled:
                pipeline.work()
            for _ in range(rng.randint(0, len(pipeline.outbox))):
                if isinstance(message := pipeline.outbox.popleft(), Delivery):
                    self.in_trainer[message.batch.offset] = member
                dealer.hear(member, message)
        assert not dealer.failure and not dealer.has_given_up
        self.advance()

    def one_pass(self, steps):
        """Take this many steps. Each must be the right one, and made with the newest code."""
        dealer, rng, begun = self.dealer, self.rng, self.schedule.begin()
        run, guess = begun.take_up(dealer.runs), self.schedule.guess()
        run.begun_at = 0.0
        dealer.want([run, Run(guess.seed, guess.epoch, guess)] if guess else [run])
        for step in range(steps):
            if not run.plan and (feed := begun.draw_ahead()):
                dealer.feed(feed)
            if not dealer.workers and rng.random() < 0.01:
                dealer.reload_code()
                self.generation += 1
            self.advance()
            for ticks in itertools.count():
                assert ticks < 20_000, "it is stuck"
                if (arrived := dealer.delivery(run)) and rng.random() < 0.5:
                    break
                self.tick(faults=ticks < 300)
            assert dealer.take(run, 0.0, 1.0) is self.in_trainer.pop(arrived.batch.offset)
            self.advance()
            begun.advance()
            indices, generation, share = self.made.pop(arrived.batch.offset)
            assert (arrived.step, indices) == (step, begun.latest().indices)
            if dealer.workers:
                assert share.number == step % dealer.workers % share.pipelines
            else:
                assert generation == self.generation
        dealer.want(dealer.runs[1:])
        if dealer.workers:
            dealer.retire()
            self.advance()
            while any(member.retiring for member in dealer.members):
                self.tick(faults=True)
            dealer.load_code()
        self.advance()


SHAPES = {
    "one": {"local": 1, "actors": 0},
    "three": {"local": 3, "actors": 0},
    "growing": {"local": 1, "actors": 0, "grows": True},
    "one actor": {"local": 0, "actors": 1},
    "only actors": {"local": 0, "actors": 3},
    "both kinds": {"local": 1, "actors": 2, "grows": True},
    "wrapped": {"local": 3, "actors": 0, "workers": 4},
    "lent to this machine": {"local": 1, "actors": 2, "lends": 2},
    "lent to an actor": {"local": 0, "actors": 3, "lends": 2},
}


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_step_comes_once_in_order_and_within_the_budget(shape, sampled):
    seen = collections.Counter()
    for seed in range(4):
        world = World(seed, sampled=sampled, **shape)
        for steps in (STEPS, world.rng.randrange(2, STEPS), STEPS):
            world.one_pass(steps)
        world.dealer.want([])
        world.advance()
        assert not world.in_trainer
        seen += world.seen
    assert seen["deaths"] and seen[dealing.DropBatch]
    assert bool(seen[protocol.Recall]) == (shape == SHAPES["growing"])
    assert bool(seen[Errand] and seen[protocol.EndLoan]) == ("lends" in shape)


def planned_run(epoch=0, size=10_000):
    schedule = Schedule(lambda: size, str, seed=0)
    schedule.set_epoch(epoch)
    return Run(0, epoch, schedule.upcoming())


def running(local, actors, growth=None):
    dealer = Dealer(prefetch_factor=2)
    dealer.load_code()
    dealer.start(local, actors, growth)
    for member in dealer.members:
        dealer.hear(member, protocol.Loaded(1, None))
    dealer.advance()
    return dealer


def deals(dealer):
    told = [c for c in dealer.advance() if isinstance(c, dealing.TellPipeline)]
    return [(c.member, m) for c in told for m in c.messages if isinstance(m, protocol.Deal)]


@pytest.mark.parametrize(("local", "actors"), [(1, 0), (0, 1)])
def test_a_member_with_no_peer_is_dealt_this_epoch_and_the_next_at_once(local, actors):
    dealer, runs = running(local, actors), [planned_run(0), planned_run(1)]
    dealer.want(runs)
    dealt = [deal for _, deal in deals(dealer)]
    assert [deal.run for deal in dealt] == [run.id for run in runs]
    assert all(0 in deal.steps and 9_999 in deal.steps for deal in dealt)


def test_a_recalled_run_is_shared_out_before_the_next_is_dealt(monkeypatch):
    monkeypatch.setattr(Growth, "to_add", lambda *_: 1)
    dealer, run = running(1, 0, Growth(2, 16, 1e9)), planned_run()
    [first] = dealer.members
    dealer.want([run])
    dealer.advance()
    dealer.hear(first, protocol.Usage(1, 0.1, None, 2))
    for step in range(2):
        dealer.hear(first, delivery(run.id, step))
        dealer.take(run, 0.0, 1.0)
        run.step += 1
    dealer.hear(second := dealer.members[1], protocol.Loaded(1, None))
    dealer.want([run, planned_run(1)])
    assert deals(dealer) == []
    dealer.hear(first, protocol.Recalled(run.id, 4))
    hands = {member: (deal.run, list(deal.steps)) for member, deal in deals(dealer)}
    assert hands == {first: (run.id, [6, 8]), second: (run.id, [4, 5, 7, 9])}


def takes(dealer, waits, steps):
    """What the makers are told of training steps of these lengths, each after such a wait."""
    dealer.want([run := planned_run()])
    told, now = [], 0.0
    for waited, seconds in zip(waits, steps, strict=True):
        dealer.advance()
        dealer.hear(dealer.maker(run), delivery(run.id, run.step))
        dealer.take(run, now := now + seconds + waited, waited)
        run.step += 1
        messages = [message for command in dealer.advance() for message in command.messages]
        told += [message for message in messages if isinstance(message, protocol.Taken)]
    return told


def test_every_member_hears_once_that_training_has_waited_for_another():
    told = takes(running(2, 0), [0, 0, 1, 0, 0, 0], [1] * 6)
    assert [taken.waited for taken in told] == [False, False, True, True, False, False]


def test_one_long_step_does_not_pass_for_a_slow_trainer_but_regular_ones_do():
    assert takes(running(2, 0), [0] * 8, [1, 1, 1, 60, 1, 1, 1, 1])[-1].step_seconds == 1
    assert takes(running(2, 0), [0] * 17, [1, 1, 1, 61] * 4 + [1])[-1].step_seconds == 13


def timed(member, *busy, workers=1):
    for seconds in busy:
        member.pace.record(delivery(0, 0, busy=seconds, workers=workers))


def test_steps_go_to_whichever_would_finish_first():
    slow, fast = (dealer := running(0, 2)).members
    timed(slow, 1, 1), timed(fast, 30, 1, 1, workers=8)
    dealer.want([planned_run()])
    hands = {member: list(deal.steps) for member, deal in deals(dealer)}
    assert hands[slow] == [7, 16, 25, 34] and len(hands[fast]) == 31
    assert fast.pace.speed.steps_ahead == 16


def test_a_member_that_has_made_nothing_is_taken_to_be_like_the_others():
    fast, new = (dealer := running(0, 2)).members
    timed(fast, 30, 1, 1, workers=8)
    dealer.want([planned_run()])
    hands = {member: list(deal.steps) for member, deal in deals(dealer)}
    assert hands == {fast: [0, 2, 4, 6], new: [1, 3, 5, 7]}


def test_training_never_waits_on_an_actor_that_has_not_loaded():
    dealer = Dealer(prefetch_factor=2)
    dealer.load_code()
    dealer.start(1, 2)
    dealer.want([planned_run()])
    assert {member for member, _ in deals(dealer)} == set(dealer.local)


def test_the_first_actor_to_load_keeps_a_stream_and_only_its_loss_starts_that_over():
    dealer, run = Dealer(prefetch_factor=2, lent_workers=2), planned_run()
    dealer.load_code()
    dealer.start(0, 3)
    dealer.want([run])
    *lenders, keeper = dealer.members
    for member in keeper, *lenders:
        dealer.hear(member, protocol.Loaded(1, None))
        assert [maker for maker, _ in deals(dealer)] == [keeper] * (member is keeper)
    assert [*dealer.lenders.values()] == lenders
    first_id = run.id
    dealer.lose(lenders[0])
    assert (deals(dealer), run.id) == ([], first_id)
    dealer.lose(keeper)
    assert [maker for maker, _ in deals(dealer)] == lenders[1:] and run.id != first_id


def test_it_gives_up_after_losses_with_no_batch_between():
    dealer = running(2, 0)
    for _ in range(4):
        dealer.lose(dealer.members[0])
        assert not dealer.has_given_up
    dealer.advance()
    dealer.lose(dealer.members[0])
    assert dealer.has_given_up and dealer.advance() == []
