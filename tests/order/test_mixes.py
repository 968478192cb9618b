"""The order and the state of a shuffled mix, with no file or process."""

import collections
import copy
import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncload
from asyncload._order import ranks
from asyncload._order.schedule import Schedule
from asyncload._sources.records.index import RecordRef
from asyncload._sources.source import table_of
from tests.order.drive import draws, flat, saved, take
from tests.records.shards import imagined

FIXTURES = Path(__file__).parent / "fixtures"
# Some have so few records that each rank holds them all, and some have more.
KINDS = st.one_of(
    st.integers(1, 120),
    st.tuples(
        st.lists(st.integers(1, 40), min_size=1, max_size=9), st.sampled_from([1, 300, 9999])
    ),
)
LEGS = st.tuples(
    st.integers(1, 5),  # the world size
    st.integers(1, 9),  # the batch size
    st.integers(1, 25),  # steps, which may reach into the next epoch
    st.none() | st.lists(st.integers(0, 5), min_size=4, max_size=4).filter(lambda w: w[0]),
)


def source_of(kind, name):
    if isinstance(kind, int):
        return asyncload.Source([f"/{name}/{n}" for n in range(kind)])
    return imagined(*kind, name=str(name))


def make(mixed, **options):
    table, options = table_of(mixed), {"shuffle": True, "seed": 3} | options
    schedule = Schedule(
        table.__len__,
        lambda count: table.fingerprint(),
        grouping=table.grouping(),
        mixture=table.mixture(),
        **options,
    )
    schedule.marks = table.checkpoint_marks()
    return schedule


def make_ranks(mixed, world, state=None, **options):
    schedules = [make(mixed, rank=rank, world_size=world, **options) for rank in range(world)]
    for schedule in schedules if state else ():
        schedule.load_state_dict(state)
    return schedules


def named(mixed, indices, epoch=0):
    """The source and the item of each index."""
    return table_of(mixed).route.locate_many(indices, (3, epoch))


def global_batches(mixed, schedules, steps=None):
    """Those of one pass."""
    each = itertools.zip_longest(*(take(s, steps) for s in schedules), fillvalue=[])
    return [named(mixed, flat(list(batches))) for batches in each]


@settings(max_examples=60)
@given(
    st.lists(KINDS, min_size=1, max_size=4),
    st.integers(40, 200),
    st.lists(LEGS, min_size=1, max_size=4),
    st.booleans(),
)
def test_shares_hold_and_nothing_repeats_early_over_any_resumes(kinds, total, legs, drop_last):
    sources = [source_of(kind, name) for name, kind in enumerate(kinds)]
    seen, state, weights = [collections.Counter() for _ in sources], None, [1]
    for number, (world, size, steps, new_weights) in enumerate(legs):
        weights = (new_weights or weights)[: min(number + 2, len(sources))]  # a source is added
        weights += [1] * (len(state_sources(state)) - len(weights))
        mixed = asyncload.mix(sources[: len(weights)], weights, total)
        options = {"batch_size": size, "even_batches": False, "drop_last": drop_last}
        schedules = make_ranks(mixed, world, state, **options)
        batches = global_batches(mixed, schedules, steps)
        if len(batches) < steps:
            batches += global_batches(mixed, schedules, steps - len(batches))
        for batch in batches:
            for source, item in batch:
                seen[source][item] += 1
            for source, count in enumerate(table_of(mixed).counts):
                got = sum(of == source for of, _ in batch)
                # After a resume in mid-epoch, what was rounded off before is made up as well.
                slack = world + (number > 0) + (len(batch) < size * world)
                assert abs(got - len(batch) * count / total) <= slack
                times = [seen[source][item] for item in range(len(sources[source]))]
                assert max(times) - min(times) <= 1
        state = saved(schedules[0])
        assert [n for n, _ in schedules[0].drawn()] == [c.total() for c in seen[: len(weights)]]
        assert state["finished"] or all(saved(schedule) == state for schedule in schedules)


def state_sources(state):
    return json.loads(state["source"].split()[-1])["sources"] if state else []


@settings(max_examples=60)
@given(st.lists(KINDS, min_size=1, max_size=4), st.integers(1, 150), LEGS, LEGS, st.booleans())
def test_resuming_with_the_same_ranks_is_exact(kinds, total, first, second, even):
    mixed = asyncload.mix([source_of(kind, n) for n, kind in enumerate(kinds)], num_samples=total)
    take(earlier := make(mixed, rank=0, world_size=first[0], batch_size=first[1]), first[2])
    world, size, stop, _ = second
    options = {"rank": world - 1, "world_size": world, "batch_size": size, "even_batches": even}
    whole, broken, resumed = (make(mixed, **options) for _ in range(3))
    for schedule in whole, broken:
        schedule.load_state_dict(saved(earlier))
    expected = list(draws(whole))
    if len(take(broken, stop)) < len(expected):
        resumed.load_state_dict(saved(broken))
        assert list(draws(resumed)) == expected[stop:]
        twin, following = copy.copy(whole), list(draws(whole))
        twin.load_state_dict(saved(twin))
        assert list(draws(resumed)) == following == list(draws(twin))
        assert len(following) == len(whole)


@settings(max_examples=60)
@given(st.lists(KINDS, min_size=1, max_size=4), st.integers(1, 900), LEGS, LEGS)
def test_a_plan_holds_each_block_for_as_long_as_it_uses_it(kinds, total, first, second):
    mixed = asyncload.mix([source_of(kind, n) for n, kind in enumerate(kinds)], num_samples=total)
    take(earlier := make(mixed, rank=0, world_size=first[0], batch_size=first[1]), first[2])
    plan = make_ranks(mixed, second[0], saved(earlier), batch_size=second[1])[-1].begin().plan

    def blocks(indices):
        found = table_of(mixed).span_table().spans(indices, (3, plan.epoch))
        return [(id(ref.blocks), ref.block) for ref in found if type(ref) is RecordRef]

    held, uses = collections.defaultdict(set), list(plan.block_uses().blocks)
    for first_step, last_step, index in uses:
        held[blocks([index])[0]].update(range(first_step, last_step + 1))
    # A short last row may take a record of another rank's, which is fetched when it is wanted.
    for step in range(plan.first, plan.stop - 1):
        assert all(step in held[block] for block in blocks(plan.batch(step).indices))


@pytest.mark.parametrize("size", [1, 7, 32])
def test_every_batch_has_each_of_many_shares_rounded_up_or_down(size):
    weights = [1, 2, 3, 5, 8, 13, 21, 34, 55]
    mixed = asyncload.mix([source_of(50, n) for n in range(9)], weights, 7 * sum(weights))
    batches = global_batches(mixed, [make(mixed, batch_size=size)])
    for source, weight in enumerate(weights):
        counts = [sum(of == source for of, _ in batch) for batch in batches]
        assert sum(counts) == 7 * weight
        shares = [len(batch) * weight / sum(weights) for batch in batches]
        assert all(abs(count - share) < 1 for count, share in zip(counts, shares, strict=True))


def test_without_records_the_global_batches_are_the_same_at_any_world_size():
    mixed = asyncload.mix([source_of(n, n) for n in (90, 30, 7)], [5, 2, 1], 120)
    whole = global_batches(mixed, [make(mixed, batch_size=12)])
    before = global_batches(mixed, stopped := make_ranks(mixed, 4, batch_size=3), 3)
    state = saved(stopped[0])
    assert before + global_batches(mixed, make_ranks(mixed, 2, state, batch_size=6)) == whole
    rest = global_batches(mixed, make_ranks(mixed, 5, state, batch_size=2, even_batches=False))
    assert sorted(flat(before + rest)) == sorted(flat(whole))


def test_each_rank_keeps_to_its_blocks_and_each_machine_does_in_every_lap(monkeypatch):
    monkeypatch.setattr(ranks, "count_nodes", lambda world: 2)
    mixed = asyncload.mix([imagined([10] * 40, 500), source_of(9, "b")], [1, 1], 800)
    schedules = make_ranks(mixed, 4, batch_size=5, shuffle="node")

    def blocks():
        items = [named(mixed, flat(take(schedule))) for schedule in schedules]
        return [{item // 10 for source, item in own if not source} for own in items]

    one, other = blocks(), blocks()
    assert [*map(len, one)] == [10] * 4
    assert one[0] != other[0] and one[0] | one[1] == other[0] | other[1]


def test_a_source_too_rare_for_one_row_an_epoch_still_gets_its_share():
    mixed = asyncload.mix([imagined([10] * 40, 500), source_of(9, "b")], [63, 1], 64)
    schedules = make_ranks(mixed, 8, batch_size=4)
    for _ in range(8):
        global_batches(mixed, schedules)
    assert [samples for samples, _ in schedules[0].drawn()] == [504, 8]


def test_an_epoch_is_the_same_however_it_is_reached_and_whatever_its_length():
    sources = [imagined([10] * 80, 500), source_of(70, "b")]
    stepped, named_outright = (make(asyncload.mix(sources, [2, 1], 50)) for _ in range(2))
    named_outright.set_epoch(2)
    assert [take(stepped) for _ in range(3)][2] == take(named_outright)
    endless = make(mixed := asyncload.mix(sources, [3, 1], 10**15), batch_size=8)
    endless.set_epoch(1, start_batch=10**13)
    assert [source for source, _ in named(mixed, flat(take(endless, 2)))].count(1) == 4
    assert next(endless.upcoming().block_uses().blocks)


def test_a_missing_source_is_refused_or_kept_for_later():
    a, b = source_of(40, "a"), source_of(40, "b")
    first = global_batches(both := asyncload.mix([a, b]), [begun := make(both, batch_size=10)], 3)
    alone = make(asyncload.mix([b], num_samples=20), batch_size=10)
    with pytest.raises(ValueError, match=r"lacks source 0.*strict=False"):
        alone.load_state_dict(saved(begun))
    alone.load_state_dict(saved(begun), strict=False)
    second = named(asyncload.mix([b], num_samples=20), flat(take(alone)))
    alone.load_state_dict(state := saved(alone))  # it need not be asked twice
    again = asyncload.mix([b, a], [5, 25], 30)
    third = flat(global_batches(again, make_ranks(again, 1, state)))
    items = [*flat(first), *((1, item) for _, item in second), *((1 - s, n) for s, n in third)]
    assert sorted(items) == [(source, item) for source in (0, 1) for item in range(40)]


def test_a_source_may_be_back_before_anything_was_drawn_without_it():
    a, b = source_of(20, "a"), source_of(20, "b")
    first = global_batches(both := asyncload.mix([a, b]), [begun := make(both, batch_size=4)], 3)
    (alone := make(asyncload.mix([b], num_samples=40))).load_state_dict(saved(begun), strict=False)
    rest = global_batches(both, make_ranks(both, 1, saved(alone), batch_size=4))
    assert len(flat(first + rest)) == len(set(flat(first + rest))) == 40


def test_equal_sources_each_have_a_cursor():
    a = source_of(40, "a")
    take(schedule := make(asyncload.mix([a, a], [3, 1], 40), batch_size=4), 5)
    (later := make(asyncload.mix([a, a, a]))).load_state_dict(saved(schedule))
    assert later.drawn() == [(15, 0.375), (5, 0.125), (0, 0)]


def test_another_window_is_refused_partway_through_a_source_or_starts_its_next_lap():
    take(schedule := make(asyncload.mix([imagined([10] * 40, 500)], num_samples=30)))
    later = make(mixed := asyncload.mix([imagined([10] * 40, 900)]))
    with pytest.raises(ValueError, match=r"shuffle_bytes of that run.*strict=False"):
        later.load_state_dict(saved(schedule))
    later.load_state_dict(saved(schedule), strict=False)
    assert sorted(named(mixed, flat(take(later)))) == [(0, item) for item in range(400)]


def test_a_state_fits_another_order_only_between_epochs():
    mixed = asyncload.mix([source_of(8, "a"), source_of(8, "b")])
    take(shuffled := make(mixed), 3)
    with pytest.raises(ValueError, match="ordered by 'mix, shuffle=True'"):
        make(mixed, shuffle=False).load_state_dict(saved(shuffled))
    take(shuffled)
    (plain := make(mixed, shuffle=False)).load_state_dict(saved(shuffled))
    plain.load_state_dict(saved(plain))
    assert flat(take(plain)) == list(range(16))


@pytest.mark.parametrize(
    "change",
    [("}]", ""), ('"drawn":', '"drawn":-'), ('"due"', '"owed"'), ("[[0,1,1]]", "[[0,0,1]]")],
)
def test_a_damaged_cursor_is_refused(change):
    take(schedule := make(asyncload.mix([imagined([10] * 4, 500)])), 3)
    state = saved(schedule)
    with pytest.raises(ValueError, match="damaged"):
        schedule.load_state_dict(state | {"source": state["source"].replace(*change)})


def pinned_mix(kind, weights=(3, 2, 1)):
    blocks = ([9, 30, 14, 25] * 4, 900), ([4, 4], 120)
    kinds = (*blocks, 5) if kind == "records" else (300, 8, 5)
    return asyncload.mix([source_of(kind, n) for n, kind in enumerate(kinds)], weights, 60)


def golden(kind):
    first, second = pinned_mix(kind), pinned_mix(kind, (1, 0, 1))
    before = global_batches(first, stopped := make_ranks(first, 3, batch_size=2), 4)
    resumed = make_ranks(second, 2, state := saved(stopped[0]), batch_size=5)
    after = [global_batches(second, resumed) for _ in range(2)]
    return json.loads(json.dumps({"before": before, "state": state, "after": after}))


@pytest.mark.parametrize("kind", ["files", "records"])
def test_the_order_and_the_state_are_those_of_version_4(kind):
    assert golden(kind) == json.loads((FIXTURES / "mixes-v4.json").read_text())[kind]


@pytest.mark.parametrize("kind", ["files", "records"])
def test_a_state_of_the_second_release_ends_its_epoch_in_the_old_order(kind):
    """That release made the fixture from `pinned_mix`: rank 1 of 2, after 3 batches of 4."""
    pinned, mixed = json.loads((FIXTURES / "mixes-v2.json").read_text())[kind], pinned_mix(kind)
    old, again, new = (make(mixed, rank=1, world_size=2, batch_size=4) for _ in range(3))
    old.load_state_dict(pinned["state"])
    rest = take(old, 2)
    again.load_state_dict(saved(old))
    rest += take(again)
    assert [list(pair) for pair in named(mixed, flat(rest), epoch=1)] == pinned["rest"]
    new.set_epoch(2)
    assert take(again) == take(new)
    assert saved(again)["version"] == 4 and saved(again).keys() == pinned["state"].keys()
