"""How far a sampler runs ahead, and that nothing else depends on it."""

import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

from asyncload._ipc.protocol import Delivery
from asyncload._order.schedule import Schedule
from tests.loader.work import upload

SIZE = 1000
DRAWS = {
    "random": lambda: random.randrange(SIZE),
    "numpy": lambda: np.random.randint(SIZE),
    "torch": lambda: int(torch.randint(SIZE, ())),
}


class Lazy:
    """Draws each index when it is asked for it."""

    def __init__(self, draw, count=400):
        self.draw, self.count, self.drawn = draw, count, 0

    def __iter__(self):
        for _ in range(self.count):
            self.drawn += 1
            yield self.draw()


def seed_all():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


@pytest.fixture
def steps():
    """Gives one pass's batches, on a clock that only each step's 50 ms moves."""
    clock = SimpleNamespace(now=0.0)

    def one_pass(sampler, latency, *, workers=2, batch_size=4, **options):
        schedule = Schedule(
            lambda: SIZE, str, sampler=sampler, batch_size=batch_size, seed=0, **options
        )
        cursor, fed = schedule.begin(), []
        run = cursor.run
        while not run.finished:
            fed += feed.batches if (feed := cursor.draw_ahead()) else []
            clock.now += 0.05
            step, read_at = run.step, clock.now + latency
            delivery = Delivery(0, step, None, 4, None, [], [], clock.now, 0, read_at, 0, workers)
            cursor.note_delivery(delivery, clock.now)
            cursor.advance()
            yield fed[step].indices

    return one_pass


@pytest.mark.parametrize(
    ("latency", "workers", "batch_size", "lead"),
    [(0.001, 2, 4, 6), (0.49, 2, 4, 26), (0, 16, 1024, 34), (1000, 2, 64, 64)],
)
def test_the_lead_follows_the_latency_and_the_workers(steps, latency, workers, batch_size, lead):
    sampler = Lazy(int, 10**9)
    batches = steps(sampler, latency, workers=workers, batch_size=batch_size)
    assert len(list(itertools.islice(batches, 40))) == 40
    assert sampler.drawn // batch_size - 39 == lead


def test_a_sampler_that_ranks_share_has_one_lead_at_any_latency(steps):
    samplers = {latency: Lazy(int, 10**9) for latency in (0, 0.5)}
    for latency, sampler in samplers.items():
        list(itertools.islice(steps(sampler, latency, shard="sampler", rank=0, world_size=2), 20))
    assert samplers[0].drawn == samplers[0.5].drawn


@pytest.mark.parametrize("kind", [*DRAWS, "held"])
@pytest.mark.parametrize("stop", [None, 20])
def test_the_lead_changes_neither_the_indices_nor_the_trainers_draws(steps, kind, stop):
    def train(latency):
        seed_all()
        held = np.random.default_rng(0)
        draw = DRAWS.get(kind, lambda: held.integers(SIZE))
        sampler, indices, draws = Lazy(draw), [], []
        for _ in range(3):
            for batch in itertools.islice(steps(sampler, latency), stop):
                indices += batch
                draws += [draw() for _ in batch]
        return indices, draws

    indices, draws = train(0)
    assert (indices, draws) == train(5)
    triples = [t for each in (indices, draws) for t in zip(each, each[1:], each[2:], strict=False)]
    assert len(set(triples)) == len(triples)  # no stretch of numbers is used twice
    assert torch.initial_seed() == 0


SAMPLERS = {
    **{name: lambda draw=draw: Lazy(draw) for name, draw in DRAWS.items()},
    "held": lambda: Lazy(np.random.default_rng(0).poisson),
    "RandomSampler": lambda: data.RandomSampler(range(100)),
    "with a generator": lambda: data.RandomSampler(range(100), generator=torch.Generator()),
    "with replacement": lambda: data.RandomSampler(range(100), True, generator=torch.Generator()),
    "Weighted": lambda: data.WeightedRandomSampler(torch.ones(100), 100),
    "Subset": lambda: data.SubsetRandomSampler(range(100)),
}


@pytest.mark.parametrize("build", SAMPLERS.values(), ids=SAMPLERS)
def test_a_sampler_gives_what_it_gives_alone(steps, build):
    seed_all()
    sampler = build()
    expected = [*sampler, *sampler, *(draw() for draw in DRAWS.values())]
    seed_all()
    sampler = build()
    indices = [index for latency in (0, 5) for batch in steps(sampler, latency) for index in batch]
    assert [*indices, *(draw() for draw in DRAWS.values())] == expected


def test_two_samplers_side_by_side_do_not_echo_each_other(steps):
    pairs = list(zip(*(steps(Lazy(DRAWS["numpy"]), 0) for _ in range(2)), strict=True))
    assert len({tuple(batch) for pair in pairs for batch in pair}) == 200


@pytest.mark.parametrize("latency", [0, 5])
def test_a_samplers_error_comes_at_the_same_step_at_any_latency(steps, latency):
    seen = []
    with pytest.raises(ZeroDivisionError):
        for batch in steps((1 // (n - 200) % 2 for n in range(400)), latency):
            seen.append(batch)
    assert len(seen) == 49


def test_a_sampler_hears_feedback_within_a_few_batches(make, paths):
    level = 0
    sampler = Lazy(lambda: level + np.random.randint(20), 6000)
    for step, batch in enumerate(make(paths, sampler=sampler, batch_size=8, num_workers=2)):
        time.sleep(0.05 if step < 30 else 0)  # training
        level = 20 * (step >= 30)
        if batch[0] >= 20:
            break
    assert 0 < step - 30 < 20


def test_slow_storage_still_has_hundreds_of_reads_in_flight(make, s3):
    urls, order = upload(s3, 3000), itertools.count()
    s3.set(latency_ms=400)  # so that even a busy machine's rate calls for hundreds
    dataset = make(urls, sampler=Lazy(order.__next__, 3000), batch_size=8, num_workers=1)
    assert torch.cat(list(dataset)).tolist() == list(range(3000))
    assert s3.stats()["peak_in_flight"] >= 200
