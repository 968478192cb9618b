"""Which epoch a pass takes, where it starts, and what is guessed before it."""

import logging
import pickle

import pytest

from asyncload._order.schedule import Schedule
from tests.order.drive import Fingerprint, make, saved, take


def shuffled(**options):
    return make(20, **{"batch_size": 4, "shuffle": True, "seed": 1, **options})


def epoch(n, **options):
    schedule = shuffled(**options)
    schedule.set_epoch(n)
    return take(schedule)


def stopped_in_second_epoch(steps, **options):
    schedule = shuffled(**options)
    take(schedule)
    take(schedule, steps)
    return saved(schedule)


def test_each_pass_takes_the_next_epoch():
    schedule = shuffled()
    assert take(schedule, 2) == epoch(0)[:2]
    assert take(schedule, 1) == epoch(1)[:1]
    assert take(schedule) == epoch(2) != epoch(1)


def test_only_the_first_peek_is_forgiven():
    schedule = shuffled()
    take(schedule, 1)
    assert take(schedule, 1) == epoch(0)[:1]
    assert take(schedule) == epoch(1)


def test_an_epoch_of_one_batch_is_not_a_peek():
    schedule = shuffled(batch_size=20)
    assert take(schedule, 1) != take(schedule, 1)


def test_a_peek_keeps_the_named_epoch_and_the_loaded_cursor():
    named, loaded, both = shuffled(), shuffled(), shuffled()
    named.set_epoch(5)
    loaded.load_state_dict(stopped_in_second_epoch(2))
    both.load_state_dict(stopped_in_second_epoch(2))
    for schedule in (named, loaded, both):
        take(schedule, 1)
    both.set_epoch(1)
    assert take(named) == epoch(5)
    assert take(loaded) == take(both) == epoch(1)[2:]


def test_set_epoch_leaves_a_running_pass_alone():
    schedule = shuffled()
    running = schedule.begin()
    schedule.set_epoch(7)
    running.advance(), running.advance()
    assert (saved(schedule)["epoch"], saved(schedule)["cursor"]) == (0, 8)
    assert take(schedule) == epoch(7)


@pytest.mark.parametrize("load_first", [True, False])
@pytest.mark.parametrize(("steps", "named"), [(2, 1), (2, 2), (5, 1), (5, 2)])
def test_set_epoch_keeps_the_cursor_only_in_the_loaded_epoch(load_first, steps, named):
    schedule, state = shuffled(), stopped_in_second_epoch(steps)
    calls = [lambda: schedule.load_state_dict(state), lambda: schedule.set_epoch(named)]
    for call in calls if load_first else calls[::-1]:
        call()
    assert take(schedule) == (epoch(1)[steps:] if named == 1 else epoch(2))


def test_a_finished_state_leads_to_the_next_epoch():
    schedule, state = shuffled(), stopped_in_second_epoch(5)
    schedule.load_state_dict(state)
    schedule.load_state_dict(state)
    assert saved(schedule) == state
    assert take(schedule) == epoch(2)


def test_going_back_from_a_loaded_state_warns(caplog):
    schedule = shuffled()
    schedule.load_state_dict(stopped_in_second_epoch(2))
    schedule.set_epoch(0)
    assert take(schedule) == epoch(0)
    assert "overrides the loaded state" in caplog.text


def test_start_batch_survives_the_epoch_being_named_again():
    schedule, resumed = shuffled(), shuffled()
    schedule.set_epoch(3, start_batch=2)
    schedule.sampler.set_epoch(3)
    resumed.load_state_dict(saved(schedule))
    assert take(schedule) == take(resumed) == epoch(3)[2:]
    assert len(schedule) == 5
    schedule.set_epoch(3, start_batch=6)
    with pytest.raises(ValueError, match="start_batch is 6, but the epoch has 5"):
        schedule.begin()


def test_a_loaded_seed_wins_for_later_epochs_too():
    schedule = shuffled(seed=9)
    schedule.load_state_dict(stopped_in_second_epoch(2))
    assert (take(schedule), take(schedule)) == (epoch(1)[2:], epoch(2))


def test_a_pickled_schedule_goes_on_alike():
    schedule = shuffled(seed=None)
    for _ in range(2):
        assert take(pickle.loads(pickle.dumps(schedule))) == take(schedule)


def test_the_source_is_consulted_late_and_once():
    calls = []
    schedule = Schedule(lambda: calls.append("size") or 8, lambda _: calls.append("print") or "x")
    assert calls == []
    take(schedule), take(schedule)
    assert calls == ["size"]
    saved(schedule), saved(schedule)
    assert calls == ["size", "print"]


@pytest.mark.parametrize(
    ("named", "misses"),
    [
        ([None] * 4, []),
        ([0, 1, 2, 3], []),
        ([0, 0, 0, 0], [1]),
        ([0, 0, 0, 1, 1, 1, 2, 2, 2, 3], [1, 3]),
        ([0, 5, 10, 11, 12], [1, 2]),
    ],
)
def test_the_guess_follows_the_callers_habit(named, misses):
    schedule, wrong = shuffled(), []
    for turn, n in enumerate(named):
        guess = schedule.guess()
        if n is not None:
            schedule.set_epoch(n)
            assert schedule.guess().epoch == n
        begun = schedule.begin()
        wrong += [turn] * (guess.key != begun.plan.key)
        at_begin = schedule.guess()
        for _ in range(5):
            begun.advance()
        assert schedule.guess().key == at_begin.key
    assert wrong == misses


def test_the_guess_knows_of_peeks_and_loaded_states():
    schedule = shuffled()
    take(schedule, 1)
    assert schedule.guess().key == schedule.begin().plan.key
    schedule.load_state_dict(stopped_in_second_epoch(2))
    assert schedule.guess().key == schedule.begin().plan.key


def test_the_guess_never_raises(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert shuffled().guess() is None


def test_sharding_logs_one_line(caplog):
    schedule = shuffled(rank=1, world_size=2)
    with caplog.at_level(logging.INFO, "asyncload"):
        take(schedule), take(schedule)
    assert caplog.messages == ["Sharding 20 items: rank 1 of 2."]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda: make(21, shuffle=True), "had 20 items and this has 21"),
        (lambda: Schedule(lambda: 20, Fingerprint("other"), shuffle=True), "not the same ones"),
        (lambda: make(20), "ordered by 'shuffle=True'"),
    ],
)
def test_another_datasets_state_is_refused(other, reason):
    with pytest.raises(ValueError, match=reason):
        other().load_state_dict(stopped_in_second_epoch(2))


@pytest.mark.parametrize(
    "damage",
    [{"version": 2}, {"cursor": -1}, {"cursor": 20}, {"epoch": "1"}, {"nodes": 0}, {"seed": None}],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage):
    schedule = shuffled()
    with pytest.raises(ValueError, match=next(iter(damage))):
        schedule.load_state_dict(stopped_in_second_epoch(2) | damage)
    assert take(schedule) == epoch(0)
