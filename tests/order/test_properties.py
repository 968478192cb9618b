"""Coverage, equal steps and exact resume, over sizes, batches, ranks and stopping points."""

import os
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncload import LengthBatches
from tests.order.drive import draws, flat, make_ranks, saved, take

SIZES = st.integers(1, 90) | st.integers(250, 400)
BATCHES = st.integers(1, 9)
WORLDS = st.integers(1, 6)
LENGTHS = st.lists(st.integers(0, 40), min_size=1, max_size=80)


@given(SIZES, BATCHES, WORLDS, st.booleans(), st.booleans(), st.booleans())
@settings(max_examples=300)
def test_an_epoch_covers_the_source(size, batch, world, shuffle, drop_last, even):
    options = {"shuffle": shuffle, "drop_last": drop_last, "even_batches": even}
    ranks = make_ranks(size, world, batch_size=batch, **options)
    epoch = [take(rank) for rank in ranks]
    seen = flat(epoch)
    assert [len(rank) for rank in ranks] == [len(batches) for batches in epoch]
    assert [len(rank.sampler) for rank in ranks] == [len(flat(batches)) for batches in epoch]
    assert all(1 <= len(indices) <= batch for batches in epoch for indices in batches)
    assert all(saved(rank) == saved(ranks[0]) for rank in ranks)
    if even or drop_last:
        assert len({len(batches) for batches in epoch}) == 1
    if drop_last:
        assert len(seen) == len(set(seen)) == size - size % (batch * world)
    else:
        assert set(seen) == set(range(size))
        assert len(seen) == (max(size, len(epoch[0]) * world) if even else size)


@given(SIZES, BATCHES, WORLDS)
def test_ranks_take_consecutive_slices_of_one_order(size, batch, world):
    (alone,) = make_ranks(size, 1, batch_size=7, shuffle=True, seed=3)
    epoch = [take(r) for r in make_ranks(size, world, batch_size=batch, shuffle=True, seed=3)]
    assert flat([list(step) for step in zip(*epoch, strict=True)])[:size] == flat(take(alone))


def check_same_resume(build, stop):
    whole, broken, resumed = build(), build(), build()
    for one, other, again in zip(whole, broken, resumed, strict=True):
        take(one), take(other)
        expected = list(draws(one)), list(draws(one))
        done = stop % (min(map(len, whole)) + 1)
        other.set_epoch(1)
        take(other, done)
        again.load_state_dict(saved(broken[0]))
        again.set_epoch(1)
        assert (list(draws(again)), list(draws(again))) == (expected[0][done:], expected[1])
        assert saved(other) == saved(broken[0])


@given(SIZES, BATCHES, WORLDS, st.booleans(), st.booleans(), st.integers(0, 99))
@settings(max_examples=200)
def test_a_resumed_run_equals_an_uninterrupted_one(size, batch, world, drop_last, even, stop):
    options = {"shuffle": True, "seed": 0, "drop_last": drop_last, "even_batches": even}
    check_same_resume(lambda: make_ranks(size, world, batch_size=batch, **options), stop)


def run_in_legs(builders, stops):
    """One epoch by several runs, each going on from rank 0 of the one before."""
    pairs, state = [], None
    for build, stop in zip(builders, [*stops, None], strict=False):
        ranks = build()
        for rank in ranks:
            if state:
                rank.load_state_dict(state)
            rank.set_epoch(0)
            for _, (positions, indices) in zip(range(stop or 10**6), draws(rank), strict=False):
                pairs += zip(positions, indices, strict=True)
        state = saved(ranks[0])
    return pairs


SHAPES = st.lists(st.tuples(BATCHES, st.integers(1, 3), st.integers(1, 3)), min_size=3, max_size=3)
STOPS = st.lists(st.integers(1, 12), min_size=2, max_size=2)


def on_machines(size, nodes, local, **options):
    """Sets what a launcher would. The caller restores the environment."""
    os.environ["LOCAL_WORLD_SIZE"] = str(local)
    return make_ranks(size, nodes * local, seed=1, **options)


@given(SIZES, SHAPES, STOPS, st.sampled_from([False, True, "node"]))
@settings(max_examples=200)
def test_resume_at_any_shape_sees_each_sample_once(size, shapes, stops, shuffle):
    options = {"shuffle": shuffle, "even_batches": False}
    builders = [lambda s=s: on_machines(size, *s[1:], batch_size=s[0], **options) for s in shapes]
    with mock.patch.dict(os.environ):
        assert sorted(run_in_legs(builders, stops)) == sorted(run_in_legs(builders[:1], []))
        assert sorted(index for _, index in run_in_legs(builders, stops)) == list(range(size))


@given(SIZES, BATCHES, st.integers(2, 3), st.integers(1, 3))
def test_each_machine_keeps_its_share(size, batch, nodes, local):
    size += 2 * nodes * local
    with mock.patch.dict(os.environ):
        ranks = on_machines(size, nodes, local, batch_size=batch + 1, shuffle="node")
        epochs = [[take(rank) for rank in ranks] for _ in range(2)]
    assert sorted(flat(epochs[0])) == list(range(size))
    assert len({len(batches) for batches in epochs[0]}) == 1
    for node in range(0, nodes * local, local):
        before, after = (flat(epoch[node : node + local]) for epoch in epochs)
        assert sorted(before) == sorted(after)
        assert before != after or len(before) < 8


@given(LENGTHS, st.integers(40, 200), WORLDS, st.booleans(), st.booleans())
@settings(max_examples=200)
def test_length_batches_fit_and_cover(lengths, budget, world, shuffle, even):
    sampler, size = LengthBatches(lengths, budget), len(lengths)
    ranks = make_ranks(size, world, batch_sampler=sampler, shuffle=shuffle, even_batches=even)
    for _ in range(2):
        epoch = [take(rank) for rank in ranks]
        seen = flat(epoch)
        assert [len(rank) for rank in ranks] == [len(batches) for batches in epoch]
        assert all(len(b) * np.take(lengths, b).max() <= budget for rank in epoch for b in rank)
        assert set(seen) == set(range(size))
        assert len(seen) == (max(size, len(epoch[0]) * world) if even else size)
        assert len({len(batches) for batches in epoch}) == 1 or not even


@given(LENGTHS, st.integers(40, 200), WORLDS, st.integers(0, 99))
def test_length_batches_resume_exactly(lengths, budget, world, stop):
    options = {"batch_sampler": LengthBatches(lengths, budget), "shuffle": True}
    check_same_resume(lambda: make_ranks(len(lengths), world, seed=0, **options), stop)


@given(LENGTHS, st.integers(40, 200), SHAPES, STOPS, st.sampled_from([False, True, "node"]))
@settings(max_examples=150)
def test_length_batches_resume_at_any_world_size(lengths, budget, shapes, stops, shuffle):
    sampler, size = LengthBatches(lengths, budget), len(lengths)
    options = {"batch_sampler": sampler, "shuffle": shuffle, "even_batches": False}
    builders = [lambda s=s: on_machines(size, *s[1:], **options) for s in shapes]
    with mock.patch.dict(os.environ):
        pairs = run_in_legs(builders, [stop // 3 + 1 for stop in stops])
        assert sorted(pairs) == sorted(run_in_legs(builders[:1], []))
    assert sorted(index for _, index in pairs) == list(range(size))
