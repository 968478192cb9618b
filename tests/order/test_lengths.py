import pickle

import numpy as np
import pytest

from asyncload import LengthBatches
from tests.order.drive import flat, make, make_ranks, take


def clips(count):
    return np.random.default_rng(0).lognormal(6, 0.6, count).clip(20, 3000).astype(np.int32)


@pytest.mark.parametrize("lengths", [clips(3180), clips(150_000), clips(3180) / 100.0])
def test_little_padding_full_batches_and_like_lengths_across_ranks(lengths):
    budget = float(lengths.mean() * 16)
    ranks = make_ranks(len(lengths), 8, batch_sampler=LengthBatches(lengths, budget), shuffle=True)
    epoch = [take(rank) for rank in ranks]
    longest = np.array([[lengths[batch].max() for batch in rank] for rank in epoch])
    padded = longest * np.array([[len(batch) for batch in rank] for rank in epoch])
    assert sorted(flat(epoch)) == list(range(len(lengths)))
    assert padded.max() <= budget
    assert padded.mean() > 0.9 * budget
    assert lengths.sum() > 0.95 * padded.sum()
    assert np.median(longest.max(axis=0) / longest.min(axis=0)) < 1.1
    assert abs(np.corrcoef(longest[0], np.arange(len(longest[0])))[0, 1]) < 0.6


def test_batches_have_other_members_each_epoch_and_seed():
    sampler = LengthBatches(clips(3180), 8000)
    schedule = make(3180, batch_sampler=sampler, shuffle=True, seed=0)
    other = make(3180, batch_sampler=sampler, shuffle=True, seed=1)
    first, *rest = ({frozenset(batch) for batch in take(s)} for s in (schedule, schedule, other))
    assert all(len(first & batches) < 0.1 * len(first) for batches in rest)


def test_unshuffled_it_repeats_and_starts_with_the_longest():
    sampler = LengthBatches([2, 9, 3, 3, 8], 18)
    schedule = make(5, batch_sampler=sampler)
    assert take(schedule) == take(schedule) == list(sampler) == [[1, 4], [2, 3, 0]]
    assert len(sampler) == 2


def test_machines_keep_their_shares(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    ranks = make_ranks(3180, 4, batch_sampler=LengthBatches(clips(3180), 8000), shuffle="node")
    before, after = (flat([take(rank) for rank in ranks[:2]]) for _ in range(2))
    assert before != after
    assert len(set(before) & set(after)) > 0.97 * len(before)


def test_a_plan_travels_without_the_arrays():
    schedule = make(150_000, batch_sampler=LengthBatches(clips(150_000), 8000), shuffle=True)
    plan = schedule.begin().plan
    plan.batch(0)
    assert len(pickle.dumps(plan)) < 1000


@pytest.mark.parametrize(
    ("lengths", "budget", "error", "text"),
    [
        ([3, 12, 11], 10, ValueError, r"item 1 has length 12, over max_total=10 \(2 of 3"),
        ([3, -1], 10, ValueError, "item 1 has -1"),
        ([3, np.nan], 10, ValueError, "item 1 has nan"),
        ([], 10, ValueError, "shape"),
        ([[1, 2]], 10, ValueError, "shape"),
        (["3"], 10, TypeError, "must be numbers"),
        ([3], 0, ValueError, "got 0"),
        ([3], "10", TypeError, "got '10'"),
    ],
)
def test_bad_lengths_are_reported(lengths, budget, error, text):
    with pytest.raises(error, match=text):
        LengthBatches(lengths, budget)
