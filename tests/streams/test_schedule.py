"""Where a stream's passes start after peeks, loads and copies, and which anchors a state holds."""

import copy
import json
import pickle

import pytest

from asyncload import AsyncloadError, mix, stream
from asyncload._order import stream_schedule
from asyncload._order.state import DeferredState
from asyncload._order.stream_schedule import StreamCursor
from tests.streams.model import Rank


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    """Makes a rank over a mix whose chunks have a record or two."""
    sources = []
    for first in 0, 1000:
        path = tmp_path_factory.mktemp("shards") / "0.jsonl"
        path.write_text("".join(f"{n}\n" for n in range(first, first + 300)))
        sources.append(stream(str(path), chunk_bytes=8, lanes=2))

    def make(state=None, weights=(2, 1), strict=True, **options):
        source = mix(sources[: len(weights)], weights)
        made = Rank(source, **{"shuffle": True, "batch_size": 4, "steps": 5} | options)
        if state:
            made.schedule.load_state_dict(state, strict)
        return made

    return make


def after(made, steps):
    made.take(steps)
    return made.state()


def named(made, *request):
    made.schedule.set_epoch(*request)
    return list(made)


def anchors(state):
    return StreamCursor.read(state["source"].split()[-1]).anchors


@pytest.mark.parametrize("epoch", [0, 2])
def test_a_peek_does_not_move_a_named_pass(rank, epoch):
    peeked = rank()
    peeked.take(1)
    assert named(peeked, epoch) == named(rank(), epoch)


@pytest.mark.parametrize("taken", [1, 3])
def test_a_trainers_seed_counts_after_a_peek_but_not_once_the_stream_has_moved(rank, taken):
    made = rank(seed=None)
    made.take(taken)
    state = made.state()
    made.schedule.suggest_seed(7)
    expected = rank(seed=7).take(5) if taken == 1 else named(rank(state), 1)
    assert list(made) == expected
    assert list(rank(made.state())) == list(made)


def test_another_seed_drops_the_anchors_of_the_first(rank):
    made = rank(seed=None)
    assert anchors(after(made, 3))
    made.schedule.suggest_seed(7)
    made.schedule.set_epoch(1)
    list(made)
    assert named(made, 0) == list(rank(seed=7))
    assert made.state() == after(rank(seed=7), 5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("taken", [0, 1, 3, 5])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_copy_goes_on_as_the_original_does(rank, clone, taken, resumed):
    original, copied = rank(after(rank(), 5) if resumed else None), rank()
    original.schedule.set_epoch(int(resumed))
    original.take(taken)
    copied.schedule = clone(original.schedule)
    assert list(copied) == list(original)


def test_one_batch_of_a_named_pass_is_no_peek_if_the_next_pass_is_named(rank):
    whole = rank(steps=None).take(8)
    resumed = rank(after(rank(steps=None), 3), steps=None)
    resumed.schedule.set_epoch(0)
    first = resumed.take(1)
    resumed.schedule.set_epoch(1)
    assert first + resumed.take(4) == whole[3:]


@pytest.mark.parametrize(("request_", "skipped"), [((1, 2), 0), ((1, 4), 2), ((2, 1), 1)])
def test_start_batch_moves_on_from_a_loaded_state(rank, request_, skipped):
    first = rank()
    list(first)
    state = after(first, 2)
    expected = rank(state, (1, 3), steps=None).take(6)[skipped:]
    batches = named(rank(state, (1, 3)), *request_)
    assert batches == expected[: 5 - request_[1]]


def test_a_resumed_stream_does_not_guess_where_it_stood_earlier(rank):
    first = rank()
    list(first)
    resumed = rank(state := after(first, 2), (1, 3))
    list(resumed)
    for made, request in (resumed, (1,)), (rank(state), (1, 1)):
        with pytest.raises(AsyncloadError, match="load an earlier state_dict"):
            named(made, *request)


def test_states_of_different_seeds_are_not_joined(rank):
    with pytest.raises(ValueError, match="same run"):
        rank([after(rank(seed=seed), 3) for seed in (1, 2)])


def test_only_the_state_that_was_let_through_stays_so(rank):
    state, other = after(rank(), 3), after(rank(), 4)
    made = rank(state, (1,), strict=False)
    made.schedule.load_state_dict(state)
    with pytest.raises(ValueError, match="strict=False"):
        made.schedule.load_state_dict(other)


@pytest.mark.parametrize(("later", "replay"), [(0, 0), (1, 16), (10, 128), (40, 128)])
def test_a_state_that_is_read_late_has_its_own_place_and_recent_anchors(rank, later, replay):
    """A lane keeps every 8th and 64th of its anchors, and here a step passes two chunks at most."""
    made = rank(steps=None)
    batches = iter(made)
    for _ in range(150):
        next(batches)
    deferred, prompt = DeferredState(made.schedule.state_later()), made.state()
    following = [next(batches) for _ in range(later)]
    made.state()
    state = json.loads(json.dumps(copy.deepcopy(deferred)))
    assert rank(state, steps=None).take(later) == following
    for (*_, old), (*_, new) in zip(anchors(state), anchors(prompt), strict=True):
        assert old.number and new.number - old.number <= replay


def test_noting_a_state_works_nothing_out(rank, monkeypatch):
    made = rank()
    made.take(2)
    for name in "StreamCursor", "state", "ranks":
        monkeypatch.setattr(stream_schedule, name, None)
    later = made.schedule.state_later()
    monkeypatch.undo()
    assert later() == made.state()
