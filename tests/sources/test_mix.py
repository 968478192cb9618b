from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncload import Source, mix
from tests.sources.test_source import assert_paths_agree


def named(letter, size):
    return [f"{letter}{number}" for number in range(size)]


def epoch_of(source, seed, epoch):
    return [source._table.item(index, (seed, epoch)) for index in range(len(source))]


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=5),
    st.integers(1, 120),
    st.integers(0, 2**64),
)
def test_shares_are_exact_and_even_and_sources_are_covered_before_repeats(parts, total, seed):
    sources = [named(letter, size) for letter, (size, _) in zip("abcde", parts, strict=False)]
    weights = [weight for _, weight in parts]
    mixed = mix(sources, weights, total)
    assert len(mixed) == total
    so_far = Counter()
    for epoch in range(4):
        drawn = epoch_of(mixed, seed, epoch)
        so_far.update(drawn)
        for items, weight in zip(sources, weights, strict=True):
            running = np.cumsum([item in items for item in drawn])
            assert abs(running[-1] - total * weight / sum(weights)) < 1
            assert np.abs(running - np.arange(1, total + 1) * running[-1] / total).max() <= 1.5
            for counts in Counter(drawn), so_far:
                assert np.ptp([counts[item] for item in items]) <= 1


def test_draws_follow_the_seed_and_the_epoch():
    mixed = mix([named("a", 1000), named("b", 300)], [0.1, 0.9], 800)
    assert epoch_of(mixed, 1, 2) == epoch_of(mixed, 1, 2)
    assert set(epoch_of(mixed, 1, 2)) != set(epoch_of(mixed, 1, 3))
    assert set(epoch_of(mixed, 1, 2)) != set(epoch_of(mixed, 2, 2))
    assert_paths_agree(mixed, (1, 2))
    assert_paths_agree(mix([mixed, ["c"]], num_samples=50)[10:], (3, 4))


def test_the_order_is_pinned():
    """Saved states resume into this order."""
    mixed = mix([named("a", 1000), named("b", 2)], [1, 1], 6)
    assert epoch_of(mixed, 7, 1) == ["a838", "b0", "a673", "b1", "a647", "b0"]


def test_defaults_and_zero_weights():
    assert Counter(item[0] for item in mix([named("a", 9), ["b"]])) == {"a": 5, "b": 5}
    assert sorted(mix([named("a", 3), [], ["c"]], np.array([2, 0, 0]))) == named("a", 3)
    assert mix([Source(["a"]).map(str.upper), ["b"]])._table.span_table() is None


def test_weights_are_in_the_fingerprint():
    marks = {mix([["a"], ["b"]], w, 12)._table.fingerprint() for w in ([1, 2], [2, 4], [2, 1])}
    assert len(marks) == 2


def test_a_source_that_is_never_drawn_is_reported(caplog):
    mix([["a"], ["b"]], [1000, 1], 10)
    assert "Source 1 of the mix is never drawn" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([],), ValueError, "at least one"),
        ((Source(["a"]),), TypeError, "list of sources"),
        (([["a"]], [1, 2]), ValueError, r"\[1, 2\]"),
        (([["a"]], [-1]), ValueError, r"\[-1\]"),
        (([["a"]], [0]), ValueError, "not all 0"),
        (([["a"]], [float("nan")]), ValueError, "nan"),
        (([["a"]], ["1"]), TypeError, "numbers"),
        (([["a"]], [1], 0), ValueError, "got 0"),
        (([["a"]], [1], 2.5), TypeError, "2.5"),
        (([["a"], []],), ValueError, "source 1 .* empty"),
    ],
)
def test_mistakes_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        mix(*arguments)
