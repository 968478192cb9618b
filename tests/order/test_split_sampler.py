"""`shard="sampler"`: every rank runs the sampler under one seed, and takes its part."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from asyncload import AsyncDataset, AsyncloadError, wrap
from tests.order.drive import draws, flat, make, make_ranks, saved, take


class Mixed:
    """Draws as it goes, from all the global generators and one of its own."""

    def __init__(self):
        self.own = np.random.default_rng()

    def __len__(self):
        return 96

    def __iter__(self):
        left = torch.randperm(96).tolist()
        while left:
            pick = random.randrange(96) + np.random.randint(96) + self.own.integers(96)
            yield left.pop(pick % len(left))


def weighted(**options):
    return WeightedRandomSampler([1.0] * 192, 96, replacement=False, **options)


def ranks(build, world, name="sampler", **options):
    options = {"shard": "sampler", "world_size": world, **options}
    return [make(192, rank=rank, **{name: build()}, **options) for rank in range(world)]


@pytest.mark.parametrize(
    "build",
    [
        weighted,
        Mixed,
        lambda: weighted(generator=torch.Generator().manual_seed(random.getrandbits(9))),
    ],
)
def test_ranks_share_one_draw_which_is_new_each_epoch(build):
    schedules = ranks(build, 2, batch_size=8)
    before = torch.get_rng_state(), random.getstate()
    epochs = [[flat(take(schedule)) for schedule in schedules] for _ in range(2)]
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert epochs[0] != epochs[1]
    for shares in epochs:
        assert [len(share) for share in shares] == [48, 48] and len(set(flat(shares))) == 96


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 4), *[st.booleans()] * 3)
def test_steps_are_equal_and_as_many_as_len_says(count, size, world, drop_last, even, batched):
    options = {"sampler": range(count), "batch_size": size, "drop_last": drop_last}
    if batched:
        options = {"batch_sampler": BatchSampler(range(count), size, False)}
    schedules = make_ranks(40, world, shard="sampler", even_batches=even, **options)
    steps = [list(draws(schedule)) for schedule in schedules]
    assert list(map(len, steps)) == list(map(len, schedules))
    positions, indices = ([x for own in steps for step in own for x in step[n]] for n in (0, 1))
    assert len(set(positions)) == len(positions)
    if drop_last and not batched:
        assert sorted(indices) == list(range(count - count % (size * world)))
    elif even:
        assert len(set(map(len, steps))) == 1 and set(indices) == set(range(count))
    else:
        assert sorted(indices) == list(range(count))


@pytest.mark.parametrize("world", [1, 2, 3])
def test_it_resumes_at_any_world_size(world):
    whole = flat([take(schedule) for schedule in ranks(Mixed, 2, batch_size=4)])
    stopped = ranks(Mixed, 2, batch_size=4)
    seen = flat([take(schedule, 3) for schedule in stopped])
    assert saved(stopped[0]) == saved(stopped[1])
    for schedule in ranks(Mixed, world, batch_size=4):
        schedule.load_state_dict(saved(stopped[1]))
        seen += flat(take(schedule))
    assert sorted(seen) == sorted(whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "sampler"}, "needs a sampler"),
        ({"shard": "samplers", "sampler": [0]}, "True, False or 'sampler'"),
        ({"shard": "sampler", "sampler": DistributedSampler(range(8), 2, 0)}, "Leave shard out"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(8, **options)


@pytest.fixture
def on_two_ranks(monkeypatch):
    """Runs a pass on each rank, one after the other, so neither can be waiting for its peer."""
    store = torch.distributed.HashStore()
    monkeypatch.setattr("asyncload._order.ranks._store", lambda: store)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr("asyncload._order.ranks._WAIT_SECONDS", 0)

    def run(action):
        for rank in range(2):
            monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
            action(rank)

    return run


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    "sampler",
    [range(30), SequentialSampler(range(30)), DistributedSampler(range(30), 2, 0)],
    ids=["drawn", "planned", "the same rank"],
)
def test_ranks_that_draw_alike_are_refused(on_two_ranks, paths, sampler, wrapped):
    def epoch(rank):
        build, source = (wrap, range(30)) if wrapped else (AsyncDataset, paths)
        with build(source, sampler=sampler, batch_size=8, num_workers=0) as train:
            if rank == 0:
                assert len(list(train)) == len(train)
                return
            with pytest.raises(AsyncloadError, match=r'ranks 0 and 1 .* shard="sampler"'):
                list(train)

    on_two_ranks(epoch)


@pytest.mark.parametrize(
    ("size", "build", "shard"),
    [
        (96, lambda rank: range(96), True),
        (96, lambda rank: range(96), "sampler"),
        (96, lambda rank: range(96), False),
        (96, lambda rank: DistributedSampler(range(96), 2, rank), None),
        (96, lambda rank: DistributedSampler(range(96), 4, 0), None),
        (1, lambda rank: DistributedSampler(range(1), 2, rank), None),
    ],
    ids=["told", "split", "meant", "distributed", "tensor parallel", "one sample"],
)
def test_ranks_that_were_told_what_to_draw_go_on(on_two_ranks, size, build, shard, caplog):
    on_two_ranks(lambda rank: take(make(size, sampler=build(rank), batch_size=8, shard=shard)))
    assert caplog.text.count("are getting the same samples") == (shard is True)
