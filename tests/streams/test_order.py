"""The order of a stream, its resume and its mixing, on the in-process model of a rank."""

import itertools
import json
import pathlib
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncload import AsyncloadError, Buckets, mix, pack, stream
from asyncload._order.lanes import Anchor, LaneTurns, Place
from asyncload._order.stream_schedule import StreamCursor
from tests.records.shards import id_of, write_shards
from tests.streams.model import Rank, run
from tests.streams.work import Keep, ids_and_draws, parity, speech_seconds, tokens_of

FIXTURES = pathlib.Path(__file__).with_name("fixtures")
ENDINGS = ["parquet", "jsonl", "jsonl.zst", "tar", "arrow"]
OTHER = 100_000  # added to the numbers of a second source

shard_sizes = st.lists(st.integers(1, 90), min_size=1, max_size=7).filter(lambda n: sum(n) > 40)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    made = {}

    def folder(ending, counts, size=0):
        if (key := (ending, *counts, size)) not in made:
            made[key] = write_shards(tmp_path_factory.mktemp("shards"), ending, counts, size)
        return made[key]

    return folder


def in_turn(steps):
    """The samples of all ranks, in the order of their positions."""
    return [sample for step in steps for row in zip(*step, strict=True) for sample in row]


def by_lane(source, steps):
    """The first samples of each lane."""
    samples = in_turn(run(source, 1, steps, batch_size=source.lanes)[0])
    return [samples[lane :: source.lanes] for lane in range(source.lanes)]


def first_lap(source, lane, **options):
    """One lane's batches up to the end of its first lap, as its anchors tell."""
    rank = Rank(source, rank=lane, world_size=source.lanes, shuffle=True, **options)
    batches = []
    for batch in rank:
        if rank.schedule._anchors.latest[0, lane].start.lap:
            return batches
        batches.append(batch)


def counts_in(state):
    return [source.counts for source in StreamCursor.read(state["source"].split(" ")[1]).sources]


@settings(max_examples=30)
@given(st.sampled_from(ENDINGS), shard_sizes, st.integers(1, 12), st.integers(1, 3), st.integers())
def test_a_lap_of_all_lanes_holds_each_record_once(shards, ending, counts, lanes, every, seed):
    source = stream(shards(ending, counts), Keep(every), chunk_bytes=700, lanes=lanes)
    seen = [n for lane in range(lanes) for [n] in first_lap(source, lane, seed=seed)]
    assert sorted(seen) == list(range(0, sum(counts), every))


@settings(max_examples=20)
@given(shard_sizes, st.integers(1, 4), st.integers(1, 50), st.booleans())
def test_every_kept_token_is_in_exactly_one_sequence(shards, counts, lanes, length, split):
    process = pack(tokens_of, length, pad=7, split=split)
    source = stream(shards("parquet", counts), process, chunk_bytes=900, lanes=lanes)
    rows = [row for lane in range(lanes) for [row] in first_lap(source, lane)]
    documents = [tokens_of({"id": n}) or [] for n in range(sum(counts))]
    found = [token for row in rows for token in row["input_ids"].tolist() if token != 7]
    assert sorted(found) == [token for tokens in documents for token in tokens]
    for row in rows:
        tokens, positions, labels = (row[name] for name in ("input_ids", "position_ids", "labels"))
        assert tokens.shape == positions.shape == labels.shape == (length,)
        goes_on = np.append(False, (np.diff(tokens) == 1))
        real = tokens != 7
        assert ((positions == 0) == ~goes_on)[real].all()
        assert (np.diff(positions) == 1)[goes_on[1:]].all()
        assert (labels == np.where(goes_on, tokens, -100)).all()
        if not split:  # a piece starts only where a whole sequence of its document has ended
            assert not (tokens[real & ~goes_on] % 1000 % length).any()


@settings(max_examples=15)
@given(st.sampled_from(ENDINGS), shard_sizes, st.integers(0, 3), st.data())
def test_world_sizes_that_divide_the_lanes_give_the_same_batches(
    shards, ending, counts, more, data
):
    one = stream(shards(ending, counts), ids_and_draws, chunk_bytes=500, lanes=6)
    other = stream(shards("jsonl", [50, 9]), Keep(2, 3, OTHER), chunk_bytes=300)
    source, size = mix([one, other], [1, more]), data.draw(st.sampled_from([6, 12]))
    stops = data.draw(st.lists(st.integers(0, 9), min_size=2, max_size=3))
    whole, seen, states = run(source, 1, sum(stops), batch_size=size)[0], [], None
    for steps in stops:
        world = data.draw(st.sampled_from([1, 2, 3, 6]))
        # One rank's state lacks the others' anchors, which only costs time.
        state = states and data.draw(st.sampled_from([states, states[-1]]))
        batches, states = run(source, world, steps, state, batch_size=size // world)
        seen += batches
    assert in_turn(seen) == in_turn(whole)


@settings(max_examples=15)
@given(st.sampled_from(ENDINGS), shard_sizes, st.integers(3, 7), st.data())
def test_any_other_world_size_loses_and_repeats_nothing(shards, ending, counts, lanes, data):
    source = stream(shards(ending, counts), ids_and_draws, chunk_bytes=500, lanes=lanes)
    seen, states = [], None
    for _ in range(3):
        world, size, steps = (data.draw(st.integers(1, most)) for most in (lanes, 4, 5))
        batches, states = run(source, world, steps, states, batch_size=size)
        seen += in_turn(batches)
        assert len({str(counts_in(state)) for state in states}) == 1
    [taken] = counts_in(states[0])
    starts = [lane[:n] for lane, n in zip(by_lane(source, max(taken)), taken, strict=True)]
    assert Counter(seen) == Counter(itertools.chain(*starts))


def test_a_resume_at_the_same_odd_world_size_is_exact(shards):
    source = stream(shards("tar", [70, 30]), ids_and_draws, chunk_bytes=500, lanes=8)
    first, states = run(source, 3, 5, batch_size=2)
    assert first + run(source, 3, 6, states, batch_size=2)[0] == run(source, 3, 11, batch_size=2)[0]


weights = st.lists(st.integers(0, 1000), min_size=1, max_size=6).filter(any)


@given(weights, st.integers(1, 300), st.integers(0, 10**13))
def test_each_whole_turn_has_the_shares(weights, lanes, turn):
    turns = LaneTurns(lanes, 1, [*map(Fraction, weights)])
    drawn = Counter(turns.at(position)[0] for position in range(turn * lanes, (turn + 1) * lanes))
    for source, weight in enumerate(weights):
        assert abs(drawn[source] - lanes * weight / sum(weights)) <= bool(weight) + 1e-6


@given(weights, st.integers(1, 20), st.integers(0, 10**13), st.integers(0, 200), st.data())
def test_any_rank_can_compute_all_counts(weights, lanes, start, length, data):
    turns = LaneTurns(lanes, data.draw(st.integers(1, lanes)), [*map(Fraction, weights)])
    counts = np.zeros((len(weights), lanes), int)
    for position in range(start, start + length):
        counts[turns.at(position)] += 1
    assert (turns.counts(start, start + length) == counts).all()


@pytest.mark.parametrize("lanes", [1, 8, 13, 1024])
def test_one_lane_and_the_whole_run_keep_to_the_shares(lanes):
    counts = LaneTurns(lanes, 1, [Fraction(7), Fraction(2), Fraction(1)]).counts(0, 10_000 * lanes)
    assert np.abs(counts - np.array([[7000], [2000], [1000]])).max() < 30
    assert np.abs(counts.sum(1) - np.array([7000, 2000, 1000]) * lanes).max() < 10


def two_sources(shards, **options):
    one = stream(shards("parquet", [90, 60, 80]), Keep(), chunk_bytes=700, **options)
    return one, stream(shards("jsonl.zst", [70, 90]), Keep(1, 1, OTHER), chunk_bytes=700, **options)


def test_each_source_goes_on_under_other_weights_and_with_one_added(shards):
    one, other = two_sources(shards, lanes=4)
    third = stream(shards("tar", [50]), Keep(1, 1, 2 * OTHER))
    before, states = run(mix([one, other], [3, 1]), 2, 6, batch_size=4)
    after, states = run(mix([third, other, one], [1, 2, 1]), 4, 8, states, batch_size=1)
    for steps, shares in (before, [3, 1]), (after, [1, 2, 1]):
        for turn in np.reshape(in_turn(steps), (-1, 4)):
            assert np.bincount(turn // OTHER).tolist() == shares
    samples = in_turn(before) + in_turn(after)
    for number, alone in enumerate([mix([one, other], [1, 0]), mix([one, other], [0, 1])]):
        for lane, expected in enumerate(by_lane(alone, 20)):
            drawn = [n for n in samples[lane::4] if n // OTHER == number]
            assert drawn == expected[: len(drawn)]


def test_a_missing_source_is_refused_or_keeps_its_place(shards):
    one, other = two_sources(shards)
    _, [state] = run(mix([one, other]), 1, 4, batch_size=8)
    with pytest.raises(ValueError, match=r"lacks source 1.*strict=False"):
        run(one, 1, 1, state, batch_size=8)
    _, [later] = run(one, 1, 2, state, strict=False, batch_size=8)
    _, [later] = run(one, 1, 1, later, batch_size=8)
    only_other = mix([one, other], [0, 1])
    assert run(only_other, 1, 3, later)[0] == run(only_other, 1, 3, state)[0]


def test_a_changed_process_goes_on_from_the_next_chunk_only_if_asked(shards):
    folder = shards("parquet", [200])
    before, [state] = run(stream(folder, Keep(), chunk_bytes=700, lanes=2), 1, 13, batch_size=2)
    changed = stream(folder, Keep(2), chunk_bytes=700, lanes=2)
    with pytest.raises(AssertionError, match=r"row \d+ of .*000.parquet gave 10 samples before"):
        run(changed, 1, 1, state, batch_size=2)
    after, [state] = run(changed, 1, 10, state, strict=False, batch_size=2)
    last, _ = run(changed, 1, 10, state, batch_size=2)
    assert len({*in_turn(before + after + last)}) == 2 * 33
    assert after + last == run(changed, 1, 30, batch_size=2)[0][10:]


@settings(max_examples=12)
@given(st.sampled_from(ENDINGS), st.integers(1, 5), st.integers(), st.booleans())
def test_workers_and_their_deaths_change_no_bit(shards, ending, workers, chance, bucketed):
    folder = shards(ending, [80, 5, 60])
    source = mix([stream(folder, chunk_bytes=900), stream(shards("jsonl", [40]), chunk_bytes=300)])
    options = {"batch_sampler": Buckets(parity, batch_size=3)} if bucketed else {"batch_size": 5}
    plain = Rank(source, shuffle=True, steps=25, workers=1, **options)
    rank = Rank(
        source, shuffle=True, steps=25, workers=workers, chance=chance, deaths=0.1, **options
    )
    assert rank.take(7) + list(rank) + list(rank) == plain.take(7) + list(plain) + list(plain)
    assert rank.leaked() == 0


def test_passes_go_on_from_one_another_without_reading_again(shards):
    source = stream(shards("jsonl.zst", [400] * 8), ids_and_draws, chunk_bytes=700)
    endless, rank = (
        Rank(source, shuffle=True, batch_size=4),
        Rank(source, shuffle=True, batch_size=4, steps=10),
    )
    passes = [list(rank), rank.take(4), list(rank)]
    assert [*map(len, passes)] == [10, 4, 10]
    assert [*itertools.chain(*passes)] == endless.take(24)
    assert len({read.url for read in rank.reads}) == len(rank.reads)


@settings(max_examples=20)
@given(st.sampled_from(ENDINGS), shard_sizes, st.integers(1, 4), st.integers(1, 7), st.data())
def test_one_pass_gives_each_sample_once_and_resumes(shards, ending, counts, world, size, data):
    one = stream(shards(ending, counts), Keep(2), chunk_bytes=600)
    mixed = data.draw(st.booleans())
    source = mix([one, stream(shards("tar", [9]), Keep(1, 1, OTHER))], [1, 3]) if mixed else one
    options = {"world_size": world, "batch_size": size, "even_batches": False}
    ranks = [list(Rank(source, rank=n, **options)) for n in range(world)]
    samples = [n for batches in ranks for batch in batches for n in batch]
    expected = [*range(0, sum(counts), 2), *range(OTHER, OTHER + 9 * mixed)]
    assert (samples if world == 1 and not mixed else sorted(samples)) == expected
    assert all(len(batch) == size for batches in ranks for batch in batches[:-1])

    stop, first = data.draw(st.integers(0, len(ranks[0]))), Rank(source, rank=0, **options)
    first.take(stop)
    resumed = Rank(source, rank=world - 1, **options)
    resumed.schedule.load_state_dict(first.state())
    assert list(resumed) == ranks[-1][stop:]


def test_more_ranks_than_lanes_names_the_option(shards):
    one, _ = two_sources(shards, lanes=2)
    with pytest.raises(AsyncloadError, match="Pass lanes=9"):
        run(one, 3, 1)


@pytest.mark.parametrize(("world", "lanes"), [(1, 8), (3, 9), (4, 8), (5, 10), (512, 1024)])
def test_auto_lanes(shards, world, lanes):
    rank = Rank(two_sources(shards)[0], shuffle=True, rank=0, world_size=world)
    assert len(counts_in(rank.state())[0]) == lanes


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "tar", "arrow"])
def test_a_resume_costs_the_same_at_any_step(shards, ending):
    """The state at step one million is made by moving a real one on by whole laps."""
    source = stream(shards(ending, [300, 200], 9000), Keep(), chunk_bytes=100_000, lanes=1)
    _, [early] = run(source, 1, 420)
    cursor = StreamCursor.read(early["source"].split(" ")[1])
    [(_, _, anchor)], [counts], laps = cursor.anchors, cursor.sources, 2000
    anchor = anchor._replace(number=anchor.number + 50 * laps, before=anchor.before + 500 * laps)
    moved = [counts._replace(counts=[420 + 500 * laps])]
    late = StreamCursor(cursor.position + 500 * laps, moved, [(0, 0, anchor)])
    costs = []
    for state in early, early | {"source": f"stream {late.write()}", "cursor": 1_000_420}:
        rank = Rank(source, shuffle=True)
        rank.schedule.load_state_dict(state)
        rank.take(1)
        costs.append(sum(read.length for read in rank.reads))
    assert costs[0] == costs[1] < 4_300_000


def test_buckets_of_equal_keys(shards):
    source = stream(shards("tar", [50, 41, 30]), lanes=2, chunk_bytes=2000)
    sampler = Buckets(parity, batch_size=4)
    batches = [b for lane in range(2) for b in first_lap(source, lane, batch_sampler=sampler)]
    assert sorted(id_of(sample) for batch in batches for sample in batch) == list(range(121))
    assert all(len({*map(parity, batch)}) == 1 and len(batch) <= 4 for batch in batches)
    assert sum(len(batch) == 4 for batch in batches) > len(batches) / 2


def test_buckets_leave_little_padding_and_draw_on_several_shards(shards):
    source = stream(shards("parquet", [400] * 16), lanes=2, columns=["id"])
    batches = first_lap(source, 0, batch_sampler=Buckets(speech_seconds, max_total=400))
    lengths = [[*map(speech_seconds, batch)] for batch in batches]
    padded = [len(row) * max(row) for row in lengths]
    assert max(padded) <= 400
    assert sum(map(sum, lengths)) > 0.9 * sum(padded)
    assert all(len({id_of(sample) // 400 for sample in b}) > 2 for b in batches if len(b) > 9)
    assert [*map(max, lengths)] != sorted(map(max, lengths), reverse=True)


def golden_stream(folder):
    """Its shards have the same sizes with any library, as lanes are cut by bytes."""
    lines = write_shards(folder / "lines", "jsonl", [120, 7, 64, 90], 30_000)
    tars = write_shards(folder / "tars", "tar", [70, 45], 20_000)
    sources = stream(lines, Keep(3, 2), chunk_bytes="200kB"), stream(tars, Keep(1, 1, OTHER))
    return mix(sources, [2, 1])


def test_golden_order_and_the_state_of_version_5(tmp_path):
    saved, source = json.loads((FIXTURES / "stream-v5.json").read_text()), golden_stream(tmp_path)
    steps, _ = run(source, 2, 40, batch_size=3, seed=11)
    assert in_turn(steps) == saved["samples"]
    # A source is known by its shards' paths, so the saved names give way to this folder's.
    names, state = Rank(source).schedule.order.names, saved["state"]
    for old, new in zip(saved["names"], names, strict=True):
        state["source"] = state["source"].replace(old, new)
    rest, _ = run(source, 1, 40 - state["cursor"], state, batch_size=6)
    assert in_turn(rest) == saved["samples"][6 * state["cursor"] :]

    sampler = Buckets(speech_seconds, max_total=60)
    batches = Rank(stream(tmp_path / "tars"), shuffle=True, batch_sampler=sampler).take(12)
    assert [[*map(id_of, batch)] for batch in batches] == saved["buckets"]


def test_a_state_with_the_anchors_of_512_ranks_is_small(shards):
    rank = Rank(mix(two_sources(shards)), shuffle=True, rank=0, world_size=512)
    place = Place(12, ((345, 1_987_654_321, 12_345),), 0.1234)
    anchor = Anchor(123_456, 0, 1234, place, place)
    rank.schedule.begin().anchors.note(
        dict.fromkeys(itertools.product(range(2), range(1024)), anchor)
    )
    assert 100_000 < len(json.dumps(rank.state())) < 500_000
