import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncload._order.permutation import derive, permute, permute_one, permute_within

KEYS = st.integers(0, 2**64 - 1)


@given(st.integers(0, 3000), KEYS)
def test_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, key).tolist()) == list(range(size))


@given(st.integers(1, 2**62), KEYS, st.data())
def test_one_position_agrees_with_many(size, key, data):
    positions = data.draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=5))
    expected = [permute_one(position, size, key) for position in positions]
    assert permute(np.array(positions), size, key).tolist() == expected


@given(st.lists(st.integers(1, 70), min_size=1, max_size=6), KEYS)
def test_groups_are_permuted_apart(sizes, key):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    positions = np.concatenate([np.arange(size) for size in sizes])
    moved = permute_within(positions, np.repeat(sizes, sizes), groups, key)
    for group, size in enumerate(sizes):
        assert sorted(moved[groups == group].tolist()) == list(range(size))


@pytest.mark.parametrize("size", [7, 300])
def test_places_and_gaps_are_uniform(size):
    trials = 10 * size + 1000
    pairs = np.array([[permute_one(p, size, derive(n)) for p in (0, 1)] for n in range(trials)])
    for values, cells in ((pairs[:, 0], size), ((pairs[:, 1] - pairs[:, 0]) % size - 1, size - 1)):
        expected = trials / cells
        chi_square = ((np.bincount(values, minlength=cells) - expected) ** 2 / expected).sum()
        assert chi_square < cells + 4 * (2 * cells) ** 0.5


def test_a_batch_is_spread_over_a_source_sorted_by_class():
    order = permute(np.arange(100_000), 100_000, derive(0, 0))
    classes = [len(set(batch)) for batch in (order // 1000).reshape(-1, 100).tolist()]
    assert np.mean(classes) == pytest.approx(100 * (1 - 0.99**100), abs=0.5)


def test_keys_tell_integers_apart():
    arguments = [(0,), (0, 0), (1, 2), (2, 1), (-1,), (2**64 - 1,), (2**64,), (-(2**70),)]
    assert len({derive(*values) for values in arguments}) == len(arguments)


def test_a_position_outside_is_refused():
    with pytest.raises(IndexError):
        permute(np.array([1000]), 1000, 0)
    with pytest.raises(IndexError):
        permute_one(-1, 1000, 0)
