"""The order of records, with no file or process."""

import collections
import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncload
from asyncload._order import ranks
from asyncload._order.schedule import Schedule
from asyncload._sources.records.index import RecordRef
from asyncload._sources.source import table_of
from tests.order.drive import Fingerprint, draws, flat, saved, take
from tests.records.shards import imagined

FIXTURES = Path(__file__).parent / "fixtures"
COUNTS = st.lists(st.integers(1, 40), min_size=1, max_size=25)
WINDOWS = st.sampled_from([1, 150, 1000, 10**9])
BATCHES = st.integers(1, 9)
WORLDS = st.integers(1, 6)


def make(source, **options):
    table, options = table_of(source), {"shuffle": True, "seed": 3} | options
    return Schedule(table.__len__, Fingerprint(), grouping=table.grouping(), **options)


def make_ranks(source, world, **options):
    return [make(source, rank=rank, world_size=world, **options) for rank in range(world)]


def blocks_of(source, indices, epoch=0):
    found = table_of(source).span_table().spans(indices, (3, epoch))
    return [(id(ref.blocks), ref.block) for ref in found if type(ref) is RecordRef]


@st.composite
def sources(draw, depth=2):
    """Records, alone or in any nest of subsets, chains and mixes, with files among them."""
    kind = draw(st.sampled_from(["plain", "subset", "chain", "mix"] if depth else ["plain"]))
    if kind == "plain":
        return imagined(draw(COUNTS), draw(WINDOWS))
    base = draw(sources(depth - 1))
    if kind == "subset":
        return base.subset(draw(st.lists(st.integers(0, len(base) - 1), min_size=1, max_size=60)))
    files = st.integers(1, 150).map(lambda count: asyncload.Source([f"/{n}" for n in range(count)]))
    parts = draw(st.permutations([base, *draw(st.lists(files | sources(0), max_size=2))]))
    if kind == "chain":
        return sum(parts)
    weights = [draw(st.integers(part is base, 3)) for part in parts]
    return asyncload.mix(parts, weights, draw(st.integers(10, 300)))


@given(sources(), BATCHES, WORLDS, st.booleans(), st.booleans(), st.booleans())
def test_an_epoch_has_every_record_once_in_equal_steps(source, size, world, shuffle, even, drop):
    options = {"batch_size": size, "shuffle": shuffle, "even_batches": even, "drop_last": drop}
    schedules = make_ranks(source, world, **options)
    drawn = [list(draws(schedule)) for schedule in schedules]
    assert [len(batches) for batches in drawn] == [len(schedule) for schedule in schedules]
    if even or drop:
        assert len({len(batches) for batches in drawn}) == 1
    sizes = {len(batch.indices) for batches in drawn for batch in batches}
    assert sizes <= ({size} if drop else set(range(1, size + 1)))
    indices = [index for batches in drawn for batch in batches for index in batch.indices]
    positions = [position for batches in drawn for batch in batches for position in batch.positions]
    assert len(set(positions)) == len(positions)
    if drop:
        assert len(set(indices)) == len(indices) > len(source) - size * world
    else:
        assert set(indices) == set(range(len(source)))
        must_pad = even and (size == 1 or len(source) < world)
        assert len(indices) - len(source) == (-len(source) % world if must_pad else 0)
    if not shuffle and not even and not drop:
        assert indices == list(range(len(source)))


@given(
    sources(), st.booleans(), st.lists(st.tuples(WORLDS, BATCHES, st.integers(0, 12)), max_size=4)
)
def test_resuming_at_any_world_size_neither_loses_nor_repeats(source, shuffle, legs):
    state, seen = None, []
    for world, size, steps in [*legs, (2, 5, None)]:
        schedules = make_ranks(source, world, batch_size=size, shuffle=shuffle, even_batches=False)
        for schedule in schedules:
            if state:
                schedule.load_state_dict(state)
            seen += flat(take(schedule, steps))
        state = saved(schedules[0])
        if state["finished"]:
            break
        assert all(saved(schedule) == state for schedule in schedules)
        assert state["cursor"] == len(seen)
    assert sorted(seen) == list(range(len(source)))


@given(sources(), BATCHES, WORLDS, WORLDS, st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_resuming_at_the_same_world_size_is_exact(
    source, size, before, world, first, stop, shuffle
):
    options = {"batch_size": size, "shuffle": shuffle, "rank": world - 1, "world_size": world}
    take(earlier := make(source, **options | {"rank": 0, "world_size": before}), first)
    whole, broken, resumed = (make(source, **options) for _ in range(3))
    for schedule in (whole, broken):
        schedule.load_state_dict(saved(earlier))
    expected = list(draws(whole))
    if len(take(broken, stop)) < len(expected):
        resumed.load_state_dict(saved(broken))
        assert list(draws(resumed)) == expected[stop:]
        assert list(draws(resumed)) == list(draws(whole))


@settings(max_examples=60)
@given(sources(), BATCHES, WORLDS, st.booleans(), st.integers(0, 5))
def test_a_plan_holds_each_block_for_as_long_as_it_uses_it(source, size, world, shuffle, stop):
    take(earlier := make(source, batch_size=3, shuffle=shuffle), stop)
    schedule = make(source, batch_size=size, shuffle=shuffle, rank=0, world_size=world)
    schedule.load_state_dict(saved(earlier))
    plan = schedule.begin().plan
    if uses := plan.block_uses():
        held = collections.defaultdict(set)
        for first, last, index in uses.blocks:
            [block] = blocks_of(source, [index], plan.epoch)
            held[block].update(range(first, last + 1))
        for step in range(plan.first, plan.stop):
            used = blocks_of(source, plan.batch(step).indices, plan.epoch)
            assert all(step in held[block] for block in used)


def test_a_long_epoch_is_exact_across_searches_and_three_world_sizes():
    source = imagined(np.random.default_rng(0).integers(1, 400, 300).tolist(), 50_000)
    state, seen = None, []
    for world, steps in [(3, 40), (8, 11), (2, None)]:
        for schedule in make_ranks(source, world, batch_size=128):
            if state:
                schedule.load_state_dict(state)
            seen += flat(take(schedule, steps))
        state = saved(schedule)
    assert sorted(seen) == list(range(len(source)))


def test_no_more_than_the_window_is_open_and_the_first_batch_needs_little_of_it():
    source = imagined([100] * 1000, window=100_000)
    batches = [np.array(batch) // 100 for batch in take(make(source, batch_size=64))]
    first, last = np.full(1000, len(batches)), np.zeros(1000, int)
    for step, blocks in enumerate(batches):
        first[blocks], last[blocks] = np.minimum(first[blocks], step), step
    assert 95 <= max(((first <= n) & (n <= last)).sum() for n in range(len(batches))) <= 102
    assert 8 <= len(set(batches[0])) <= 20 and len(set(batches[-2])) >= 40


def test_batches_of_sorted_rows_have_most_of_a_full_shuffles_classes():
    source = imagined([100] * 1280, window=300 * 1000)
    shuffled = np.random.default_rng(0).permutation(len(source)).reshape(-1, 128)

    def classes(batches):
        return np.mean([len({index // 128 for index in batch}) for batch in batches])

    assert classes(take(make(source, batch_size=128))) >= 0.75 * classes(shuffled)


def test_each_epoch_and_seed_has_its_own_order():
    schedule = make(source := imagined([20] * 20, 1000), batch_size=400)
    assert len({str(take(s)) for s in (schedule, schedule, make(source, seed=4))}) == 3


def test_a_machine_keeps_its_blocks_in_every_epoch(monkeypatch):
    monkeypatch.setattr(ranks, "count_nodes", lambda world: 2)
    source = imagined([10] * 41, 500)

    def shares(seed, epoch):
        schedules = make_ranks(source, 4, batch_size=5, shuffle="node", seed=seed)
        for schedule in schedules:
            schedule.set_epoch(epoch)
        return [flat(take(schedule)) for schedule in schedules]

    one, other = shares(0, 0), shares(1, 5)
    assert sorted(flat(one)) == sorted(flat(other)) == list(range(410))
    assert {n // 10 for n in one[0]} != {n // 10 for n in other[0]}
    assert {n // 10 for n in flat(one[:2])} == {n // 10 for n in flat(other[:2])}


def test_a_mix_keeps_its_weights_and_draws_a_block_at_a_time():
    large, small = imagined([10] * 100, 500, name="large"), imagined([10] * 3, 500)
    mixed = asyncload.mix([large, small], [2, 1], 300)
    route, seen = table_of(mixed).route, collections.Counter()
    for epoch in range(5):
        drawn = route.locate_many(range(300), (3, epoch))
        assert drawn[:20] == [route.locate(index, (3, epoch)) for index in range(20)]
        assert [part for part, _ in drawn[:30]].count(1) == 10
        assert len(set(blocks_of(mixed, range(300), epoch))) == 20 + 3
        seen.update(drawn)
    assert {seen[0, n] for n in range(1000)} == {1}
    assert {seen[1, n] for n in range(30)} == {16, 17}


@pytest.mark.parametrize(
    ("window", "picks", "options", "expected"),
    [
        (700, None, {}, "holds only 7.0 blocks.*at least 808 B"),
        (800, None, {}, None),
        (700, None, {"shuffle": False}, None),
        (800, None, {"shuffle": False, "sampler": [3, 1]}, "A sampler reads records at random"),
        (800, np.arange(500).reshape(50, 10).T.ravel(), {"shuffle": False}, "Sort its indices"),
        (800, np.arange(500)[::-1], {"shuffle": False}, None),
    ],
)
def test_a_costly_or_weak_order_gets_one_warning(window, picks, options, expected, caplog):
    source = imagined([10] * 50, window)
    with caplog.at_level(logging.WARNING, "asyncload"):
        schedule = make(source if picks is None else source.subset(picks), **options)
        take(schedule), take(schedule)
    assert [bool(re.search(expected, text)) for text in caplog.messages] == [True] * bool(expected)


def golden():
    source = imagined([3, 5, 4, 6, 2, 7, 5, 4], 120)
    mixed = asyncload.mix([source, imagined([4, 4], 120), ["/a", "/b"]], [2, 3, 1], 24)
    take(earlier := make(source, batch_size=2, rank=0, world_size=3), 2)
    (later := make(source, batch_size=2, rank=0, world_size=2)).load_state_dict(saved(earlier))
    take(later, 2)
    later.load_state_dict(state := saved(later))
    drawn = table_of(mixed).route.locate_many(flat(take(make(mixed))), (3, 0))
    return source, {
        "alone": flat(take(make(source))),
        "rank 1 of 2": flat(take(make(source, rank=1, world_size=2))),
        "mix": [list(pair) for pair in drawn],
        "state": state,
        "after the state": flat(take(later)),
    }


def test_the_order_and_the_state_are_those_of_version_2():
    pinned = json.loads((FIXTURES / "order-v2.json").read_text())
    source, now = golden()
    assert now == pinned
    (schedule := make(source, rank=0, world_size=2)).load_state_dict(pinned["state"])
    assert flat(take(schedule)) == pinned["after the state"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"divisions": "12:0:1"}, "damaged"),
        ({"divisions": "13:2:1"}, "damaged"),
        ({"cursor": 21}, "damaged"),
        (
            {"order": "records, shuffle=True, shuffle_bytes=99"},
            "shuffle_bytes=99.*lost or repeated",
        ),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    source, now = golden()
    with pytest.raises(ValueError, match=message):
        make(source).load_state_dict(now["state"] | change)
