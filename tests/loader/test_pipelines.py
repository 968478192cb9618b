"""Several I/O processes behind one dataset."""

import os
import random
import resource
import time
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import get_worker_info

import asyncload
from asyncload import _machine
from asyncload._ipc.channel import wait
from asyncload._ipc.protocol import Share
from asyncload._loader import dealer as dealing
from asyncload._loader.dealer import Growth, MemberState
from asyncload._loader.pipelines import most_pipelines
from tests.loader.work import (
    augmented,
    bits,
    client,
    dealer,
    eventually,
    fork_server,
    ids,
    io_process,
    is_gone,
    number,
    ready,
    upload,
    write_files,
)


@pytest.fixture
def many(tmp_path):
    return write_files(tmp_path / "many", 240)


@pytest.fixture
def eager_growth(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "4")
    monkeypatch.setattr(dealing, "_WAITING", -1)
    monkeypatch.setattr(Growth, "to_add", lambda self, usages, _: int(len(usages) < 3))


def flat(batches):
    return [n for batch in ids(batches) for n in batch]


def with_a_kill(dataset, victim, after=7):
    batches = []
    for batch in dataset:
        batches.append(batch)
        if len(batches) == after:
            victim(dataset).kill()
    return batches


@pytest.mark.parametrize(
    "order", [{"shuffle": True}, {"sampler": random.Random(0).choices(range(240), k=700)}]
)
def test_the_same_bits_from_one_and_three_with_one_killed(make, many, order, caplog):
    one = make(many, augmented, seed=1, io_processes=1, **order)
    three = make(many, augmented, seed=1, io_processes=3, prefetch_bytes=30_000, **order)
    three.prefetch()
    before = [io_process(three, n).pid for n in range(3)], fork_server(three).pid
    assert bits(with_a_kill(three, lambda d: io_process(d, 1), 20)) == bits(one)
    assert bits(three) == bits(one)
    kept = [io_process(three, n).pid == pid for n, pid in enumerate(before[0])]
    assert kept == [True, False, True] and fork_server(three).pid == before[1]
    assert caplog.text.count("Starting it again") == 1 and three.stats().io_processes == 3


def test_losing_the_fork_server_restarts_them_all(make, many):
    dataset = make(many, io_processes=3, prefetch_bytes=1)
    assert flat(with_a_kill(dataset, fork_server)) == list(range(240))


def test_totals_are_shared_and_worker_ids_distinct(make, many):
    def who(data):
        return get_worker_info().id, get_worker_info().num_workers, os.getpid(), os.getppid()

    totals = {"num_workers": 4, "io_concurrency": 10, "prefetch_bytes": 1_000_000}
    dataset = make(many, who, collate_fn=list, io_processes=3, **totals)
    seen = set()
    eventually(lambda: seen.update(*dataset) or len(seen) >= 4)
    assert sorted(worker[:2] for worker in seen) == [(n, 4) for n in range(4)]
    assert {worker[3] for worker in seen} == {fork_server(dataset).pid}
    stats = dataset.stats()
    assert [stats.workers, stats.io_concurrency, stats.prefetch_bytes] == list(totals.values())


def test_resume_bad_samples_and_the_device(make, many):
    def decode(data):
        return 1 // (not 100 <= number(data) < 110) * number(data)

    expected = ids(make(many, decode, on_error="replace", io_processes=1))
    first = make(many, decode, on_error="replace", io_processes=2)
    batches = iter(first)
    head = [next(batches) for _ in range(11)]
    second = make(many, decode, on_error="replace", io_processes=3)
    second.load_state_dict(first.state_dict())
    assert ids([*head, *second]) == expected and len(second.errors) == 10
    on_device = make(many, io_processes=2, device="meta")
    assert [batch.device.type for batch in on_device] == ["meta"] * 60


def test_they_share_the_cache_and_read_across_epochs(make, s3, tmp_path):
    urls = upload(s3, 120)
    dataset = make(urls, io_processes=3, shuffle=True, cache_dir=tmp_path / "cache")
    for _ in range(3):
        assert sorted(flat(dataset)) == list(range(120))
        eventually(lambda: ready(dataset) >= 3)
    assert dataset.stats().bytes_read == 120 * 64


def test_a_factory_runs_once_and_new_code_reaches_all(s3, no_leaks, tmp_path):
    urls, log, scale = upload(s3, 80), tmp_path / "built", [1]

    class Files:
        def __init__(self):
            with open(urls[3], "rb") as first, open(log, "a") as built:
                built.write(str(number(first.read())))

        def __len__(self):
            return len(urls)

        def __getitem__(self, index):
            with open(urls[index], "rb") as file:
                return scale[0] * number(file.read())

    with asyncload.wrap(lambda: Files(), 4, io_processes=3) as loader:
        assert flat(loader) == list(range(80)) and log.read_text() == "3"
        scale[0] = 2
        assert flat(loader) == list(range(0, 160, 2)) and log.read_text() == "3"


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": list(range(240))}])
def test_pipelines_join_in_mid_epoch_and_nothing_is_read_twice(make, s3, eager_growth, order):
    urls = upload(s3, 240)
    expected = make(urls, augmented, seed=1, io_processes=1, **order)
    dataset = make(urls, augmented, seed=1, num_workers=3, prefetch_bytes=20_000, **order)
    epochs = 0
    while dataset.stats().io_processes < 3 or not dealer(dataset).clients[2].member.usage:
        assert bits(time.sleep(0.01) or batch for batch in dataset) == bits(expected)
        epochs += 1
    stats = dataset.stats()
    assert (stats.workers, stats.worker_restarts, stats.prefetch_bytes) == (3, 0, 20_000)
    assert stats.bytes_read <= (epochs * 240 + 32) * 64  # and what is read ahead
    eventually(lambda: len(fork_server(dataset).children()) == 3)


def test_a_newcomer_forks_nothing_until_it_joins_and_may_die(make, many, eager_growth, caplog):
    dataset = make(many, num_workers=3, prefetch_bytes=1)
    batches, head = iter(dataset), []
    while not head or len(dealer(dataset).clients) < 2:
        head.append(next(batches))
    first, newcomer = io_process(dataset), client(dataset, 1)
    eventually(lambda: newcomer.receive_all() or newcomer.member.state is MemberState.RUNNING)
    assert "workers to start" in newcomer.ask("status", 10)
    eventually(lambda: len(fork_server(dataset).children()) == 3)
    io_process(dataset, 1).kill()
    assert wait(newcomer.channels, 60)
    assert flat([*head, *batches]) == list(range(240))
    assert io_process(dataset) == first and len(dealer(dataset).clients) == 1
    assert not caplog.text


@pytest.mark.parametrize("victim", ["pipeline", "zygote"])
def test_added_pipelines_come_from_the_zygote_and_either_may_die(
    make, many, eager_growth, caplog, victim
):
    dataset = make(many, num_workers=3, prefetch_bytes=1)
    while dataset.stats().io_processes < 3:
        assert flat(dataset) == list(range(240))
    added, zygote = io_process(dataset, 2), io_process(dataset, 1).parent()
    assert added.parent() == zygote and zygote.ppid() == io_process(dataset).ppid() == os.getpid()
    batches = with_a_kill(dataset, lambda _: added if victim == "pipeline" else zygote)
    assert flat(batches) == flat(dataset) == list(range(240))
    assert "was killed by SIGKILL" in caplog.text and is_gone(added)
    assert dataset.stats().io_processes == 3


def test_a_frozen_one_is_replaced_while_the_others_still_talk(make, many, monkeypatch):
    monkeypatch.setattr("asyncload._loader.processes._MIN_TIMEOUT", 2)
    dataset = make(many * 50, lambda d: time.sleep(0.02) or number(d), io_processes=2, timeout=2)
    batches = iter(dataset)
    head = [next(batches) for _ in range(8)]
    (frozen := io_process(dataset, 1)).suspend()
    while io_process(dataset, 1) == frozen:
        head.append(next(batches))
    assert ready(dataset) < 2000 and flat(head) == [n % 240 for n in range(4 * len(head))]


def test_a_slow_step_or_two_cores_keep_one_pipeline(make, many, monkeypatch):
    for cores, step in (("64", 0.02), ("2", 0)):
        monkeypatch.setenv("PYTHON_CPU_COUNT", cores)
        dataset = make(many if step else many * 100)
        for _ in dataset:
            time.sleep(step)
        assert len(dealer(dataset).clients) == dataset.stats().io_processes == 1


def test_growth_stops_at_what_can_be_shared(monkeypatch):
    auto = types.SimpleNamespace(num_workers=None, io_concurrency=None)
    assert [most_pipelines(auto, cores) for cores in (1, 2, 4, 16, 256)] == [1, 1, 3, 12, 16]
    for workers, most in ((0, 1), (2, 2)):
        assert (
            most_pipelines(types.SimpleNamespace(num_workers=workers, io_concurrency=9), 16) == most
        )
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**33, 2**33))
    assert most_pipelines(auto, 16) == 1


@given(st.integers(1, 32), st.integers(0, 10**9))
def test_shares_add_up(pipelines, more):
    total = pipelines + more
    assert sum(Share(n, pipelines).of(total) for n in range(pipelines)) == total


def test_pythons_own_override_replaces_the_cores(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "48")
    assert (_machine.cpus(), _machine.cpus(8)) == (48, 6)


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 0}, {"io_concurrency": 2}])
def test_more_pipelines_than_can_be_served_is_refused(make, paths, options):
    with pytest.raises(ValueError, match=f"io_processes=3 needs {next(iter(options))}"):
        make(paths, io_processes=3, **options)
