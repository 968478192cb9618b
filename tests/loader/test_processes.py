import ctypes
import faulthandler
import os
import resource
import signal
import time

import psutil
import pytest

import asyncload
from asyncload import AsyncloadError, DecodeError, ReadError
from asyncload._ipc import channel, protocol
from tests.loader.work import (
    augmented,
    bits,
    client,
    dealer,
    eventually,
    first_time,
    fork_server,
    ids,
    io_process,
    is_gone,
    number,
    ready,
    upload,
    write_files,
)

ALL = [list(range(at, at + 4)) for at in range(0, 40, 4)]


def accident(kind):
    def happen():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if kind == "segfault":
            ctypes.string_at(0)
        elif kind == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000)

    return happen


@pytest.mark.parametrize("kind", ["segfault", "killed", "frozen"])
def test_a_lost_worker_is_replaced_and_its_samples_run_again(make, paths, tmp_path, kind):
    happen, marker = accident(kind), str(tmp_path / "once")

    def decode(data):
        if number(data) == 17 and first_time(marker):
            happen()
        return number(data)

    dataset = make(paths, decode, timeout=2, num_workers=2)
    assert ids(dataset) == ALL
    assert dataset.stats().worker_restarts == 1


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("segfault", "Segmentation fault"), ("killed", "memory"), ("frozen", "no progress for 1 s")],
)
def test_a_sample_that_ends_two_workers_is_named(make, paths, kind, cause):
    happen = accident(kind)
    dataset = make(paths, lambda d: happen() if number(d) == 17 else number(d), timeout=1)
    with pytest.raises(DecodeError, match=cause) as caught:
        list(dataset)
    assert (caught.value.index, caught.value.url) == (17, paths[17])
    assert next(iter(dataset)).tolist() == ALL[0]


def test_such_a_sample_can_be_skipped(make, paths):
    happen = accident("segfault")
    dataset = make(paths, lambda d: happen() if number(d) == 17 else number(d), on_error="skip")
    assert ids(dataset)[4] == [16, 18, 19]


def test_crashes_outside_any_sample_end_in_an_error(make, paths):
    happen = accident("segfault")
    with pytest.raises(DecodeError, match="three workers ended on this batch"):
        list(make(paths, collate_fn=lambda samples: happen()))
    with pytest.raises(AsyncloadError, match="starting a worker"):
        list(make(paths, worker_init_fn=lambda worker: happen()))


def test_a_worker_stopped_while_idle_is_replaced(make, paths):
    dataset = make(paths, num_workers=1, timeout=1, sampler=range(40))
    assert ids(dataset) == ALL
    fork_server(dataset).children()[0].suspend()
    assert ids(dataset) == ALL


@pytest.mark.parametrize(
    ("victim", "options"),
    [
        (io_process, {"shuffle": True}),
        (io_process, {"sampler": range(39, -1, -1)}),
        (io_process, {"num_workers": 0}),
        (fork_server, {}),
    ],
)
def test_the_pipeline_restarts_from_the_cursor(make, paths, victim, options, caplog):
    expected = bits(make(paths, augmented, seed=1, **options))
    dataset = make(paths, augmented, seed=1, prefetch_bytes=1, **options)
    batches = []
    for batch in dataset:
        batches.append(batch)
        if len(batches) == 3:
            victim(dataset).kill()
    assert bits(batches) == expected
    assert "Starting it again" in caplog.text


def test_a_message_that_comes_after_shutdown_is_no_failure(make, paths):
    """An actor's messages come from several threads, so one may be overtaken."""
    dataset = make(paths)
    assert ids(dataset) == ALL
    process = io_process(dataset)
    client(dataset).send(protocol.Shutdown(1), protocol.Taken(-1, 0, False, 0.0))
    eventually(lambda: client(dataset).receive_all() or is_gone(process))
    client(dataset).receive_all()
    assert dealer(dataset).dealer.failure is None


def test_a_frozen_io_process_is_replaced(make, paths, monkeypatch):
    monkeypatch.setattr("asyncload._loader.processes._MIN_TIMEOUT", 3)
    dataset = make(paths, prefetch_bytes=1, timeout=3)
    batches = iter(dataset)
    first = next(batches)
    io_process(dataset).suspend()
    assert ids([first, *batches]) == ALL


def test_finished_batches_do_not_each_wait_for_a_frozen_io_process(make, paths, monkeypatch):
    """The trainer reports each batch that it takes, and a socket holds only so many reports."""
    dataset, timed_out = make(paths * 25, batch_size=1), []
    first = next(batches := iter(dataset))
    eventually(lambda: ready(dataset) >= 999)
    frozen, process = io_process(dataset), client(dataset).process
    process.timeout = 1
    frozen.suspend()

    def wait(files, *rest, real=channel.wait):
        if not (found := real(files, *rest)):
            timed_out.append(files)
            assert len(timed_out) == 1
        return found

    monkeypatch.setattr(channel, "wait", wait)
    expected = [[n % 40] for n in range(1000)]
    assert ids([first, *batches]) == expected and timed_out == [[process.channel]]
    assert ids(dataset) == expected and is_gone(frozen)


@pytest.mark.mount
def test_a_dead_mount_gives_an_error_and_does_not_block_close(make, mount):
    write_files(mount.root, 40)
    dataset = make(str(mount.path), prefetch_bytes=1, timeout=2)
    batches = iter(dataset)
    next(batches)
    os.kill(mount.pid, signal.SIGSTOP)
    try:
        with pytest.raises(ReadError, match=str(mount.path)):
            list(batches)
        dataset.close()
    finally:
        os.kill(mount.pid, signal.SIGCONT)


@pytest.mark.slow
def test_a_frozen_io_process_does_not_hang_a_read_in_the_trainer(s3, no_leaks, monkeypatch):
    monkeypatch.setattr("asyncload._loader.processes._MIN_TIMEOUT", 1)
    urls, frozen = upload(s3, 8), []

    class Files:
        def __len__(self):
            return len(urls)

        def __getitem__(self, index):
            if index == 4 and not frozen:
                frozen.append(io_process(loader).suspend())
            with open(urls[index], "rb") as file:
                return number(file.read())

    with asyncload.wrap(Files(), 4, num_workers=0, timeout=1, overlap=False) as loader:
        assert ids(loader) == ALL[:2] and frozen


def test_a_pipeline_that_freezes_between_passes_is_replaced(no_leaks, monkeypatch):
    """Under `wrap`, a pass first waits for every pipeline to say that its old workers are gone."""
    monkeypatch.setattr("asyncload._loader.pipelines.LONG_WAIT", 0.3)
    options = {"num_workers": 2, "io_processes": 2, "persistent_workers": True}
    with asyncload.wrap(list(range(40)), 4, **options) as loader:
        assert ids(loader) == ALL
        client(loader, 1).process.timeout = 1
        (frozen := io_process(loader, 1)).suspend()
        dealer(loader).retire()
        assert ids(loader) == ALL and is_gone(frozen)


def test_a_crash_between_samples_ends_in_an_error(no_leaks):
    happen, trainer = accident("segfault"), os.getpid()

    class Fragile(list):
        def set_epoch(self, epoch):
            if os.getpid() != trainer:
                faulthandler.disable()  # pytest's, which would print the crash
                happen()

    with asyncload.wrap(Fragile(range(8)), 4, persistent_workers=True) as loader:
        assert ids(loader) == ALL[:2]
        loader.set_epoch(1)
        with pytest.raises(DecodeError, match="three"):
            list(loader)


def test_a_restart_does_not_run_the_factory_again(no_leaks, tmp_path):
    marker = str(tmp_path / "once")

    def build():
        return list(range(40 if first_time(marker) else 36))

    with asyncload.wrap(build, 4, prefetch_bytes=1) as loader:
        batches = iter(loader)
        first = next(batches)
        io_process(loader).kill()
        assert ids([first, *batches]) == ids(loader) == ALL


def test_ctrl_c_during_the_trainers_fork_leaves_no_process(no_leaks, monkeypatch):
    fork, forked = os.fork, []

    def interrupted_fork():
        if pid := fork():
            forked.append(pid)
            signal.raise_signal(signal.SIGINT)  # held back until the mask is restored
        return pid

    with asyncload.wrap(list(range(8)), 4) as loader:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "fork", interrupted_fork)
            list(loader)
        assert not psutil.pid_exists(*forked)
        assert ids(loader) == ALL[:2]
