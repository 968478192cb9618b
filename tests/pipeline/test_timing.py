from types import SimpleNamespace

import pytest

from asyncload._workers import worker


@pytest.fixture
def machine(monkeypatch):
    machine = SimpleNamespace(now=100.0, ran=0.0, queued=0.0, waited=0.0)
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(worker, "thread_seconds", lambda: (machine.ran, machine.queued))
    return machine


def spend(machine, blocked=0, **seconds):
    machine.now += blocked + sum(seconds.values())
    for name, more in seconds.items():
        setattr(machine, name, getattr(machine, name) + more)


def test_waiting_for_room_while_writing_is_not_taken_from_decoding(machine):
    clock = worker.Timing(machine)
    clock.begin()
    spend(machine, ran=1)
    with clock.writing():
        spend(machine, ran=2, waited=50)
    assert clock.take() == pytest.approx((3, 0, 1))


def test_queueing_for_a_core_is_neither_blocking_nor_decoding(machine):
    clock = worker.Timing(machine)
    clock.begin()
    spend(machine, ran=1, queued=4, blocked=2)
    assert clock.take() == pytest.approx((7, 2, 3))


def test_blocking_is_seen_in_tasks_that_closely_follow_a_quick_message(machine):
    clock = worker.Timing(machine)
    clock.begin()
    spend(machine, ran=0.0001)
    clock.pause()
    clock.begin()
    for _ in range(2):
        spend(machine, ran=1, blocked=9)
        assert clock.take() == pytest.approx((10, 9, 10), abs=0.001)
