"""No call waits for ever, and time in which we could not run is held against nobody."""

import contextlib
import itertools
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest

import asyncload
from asyncload import AsyncloadError
from tests.loader.work import eventually, fork_server, ids, io_process, script, upload

ALL = [list(range(at, at + 4)) for at in range(0, 40, 4)]


class Numbers:
    def __init__(self):
        self.classes = ["a"]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index


CALLS = {
    "classes": lambda train: train.dataset.classes,
    "set_epoch": lambda train: train.set_epoch(0),
    "prefetch": lambda train: train.prefetch(),
    "refresh": lambda train: train.refresh(),
    "len": len,
    "resume": lambda train: train.load_state_dict(train.state_dict()),
    "stats": lambda train: train.stats(),
    "peek": lambda train: next(iter(train), None),
    "close": lambda train: train.close(),
}


@pytest.mark.parametrize("first", ["classes", "prefetch", "set_epoch"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_factory_takes_calls_in_any_order(first, workers):
    """Every pair of the quick calls, and each of them straight after new code has been sent."""
    quick = [name for name in CALLS if name not in ("refresh", "close")]
    names = [first, "set_epoch", *itertools.chain(*itertools.product(quick, repeat=2))]
    if workers and first == "classes":
        names += itertools.chain(*itertools.product(["refresh"], CALLS))
    with asyncload.wrap(lambda: Numbers(), batch_size=4, num_workers=workers) as train:
        for name in [*names, "close", "prefetch"]:
            CALLS[name](train)
        train.set_epoch(5)
        assert ids(train) == ALL[:2]


def test_a_sampler_may_not_refresh_the_code_under_its_own_pass(make, paths):
    def refreshes():
        with pytest.raises(AsyncloadError, match="inside its own next"):
            dataset.refresh()
        yield from range(4)

    dataset = make(paths, sampler=refreshes())
    assert ids(dataset) == [[0, 1, 2, 3]]


def test_a_sampler_may_look_at_the_dataset_but_not_drive_it():
    class Looks:
        def __iter__(self):
            yield len(train.dataset.classes)
            train.set_epoch(3)
            train.stats()
            train.refresh()  # under `wrap` it only marks the next pass
            with pytest.raises(AsyncloadError, match="inside its own next"):
                next(iter(train))
            yield 2

    with asyncload.wrap(lambda: Numbers(), sampler=Looks(), num_workers=1) as train:
        assert ids(train) == [[1], [2]]


@contextlib.contextmanager
def stuck_in_next(dataset, started):
    """Yields a list, which gets the error that ends a `next()` on another thread."""
    errors = []

    def take():
        with pytest.raises(AsyncloadError) as caught:
            next(iter(dataset))
        errors.append(str(caught.value))

    thread = threading.Thread(target=take)
    thread.start()
    try:
        eventually(started.exists)
        yield errors
    finally:
        thread.join()


def test_other_threads_do_not_wait_for_ever_behind_a_next(make, paths, tmp_path):
    started, release = tmp_path / "started", threading.Event()

    def decode(data):  # in this process, where no deadline can end it
        started.touch()
        release.wait()

    dataset = make(paths, decode, num_workers=0, timeout=1)
    with stuck_in_next(dataset, started):
        try:
            dataset.set_epoch(1)
            dataset.prefetch()
            assert dataset.stats().batches == 0 and dataset.state_dict()["cursor"] == 0
            with pytest.raises(AsyncloadError, match="another thread"):
                dataset.refresh()
            dataset.close()
        finally:
            release.set()


def test_close_ends_a_next_on_another_thread(make, paths, tmp_path):
    started = tmp_path / "started"
    dataset = make(paths, lambda data: started.touch() or time.sleep(1000))
    with stuck_in_next(dataset, started) as errors:
        dataset.close()
    assert errors == ["the dataset was closed while a batch was awaited"]


def test_an_idle_worker_dies_while_the_fork_server_is_frozen(make, paths, caplog):
    dataset = make(paths, num_workers=1, timeout=2, sampler=range(40))
    assert ids(dataset) == ALL
    server = fork_server(dataset)
    server.suspend()
    server.children()[0].kill()
    assert ids(dataset) == ALL
    assert "Starting it again" in caplog.text


SUSPENDED = """
    import pathlib, time, asyncload

    def wait_for(name):
        pathlib.Path({folder!r}, name + " reached").touch()
        while not pathlib.Path({folder!r}, name + " over").exists():
            time.sleep(0.01)

    def decode(data):
        if data[0] == 17:
            wait_for("first")
            wait_for("second")
        return data[0]

    options = dict(batch_size=4, timeout=3, on_error="skip", sampler=range(40), num_workers=1)
    with asyncload.AsyncDataset({paths!r}, decode, **options) as train:
        print([batch.tolist() for batch in train], train.stats().worker_restarts)
"""


@pytest.mark.slow
def test_a_suspended_job_loses_no_worker_and_no_sample(tmp_path, paths):
    command = script(tmp_path, SUSPENDED.format(paths=paths, folder=str(tmp_path)))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as trainer:
        try:
            # The second is longer than the trainer gives the I/O process to answer.
            for name, seconds in (("first", 4), ("second", 11)):
                eventually((tmp_path / f"{name} reached").exists)
                job = [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(True)]
                for process in job:
                    process.suspend()
                time.sleep(seconds)
                for process in job:
                    process.resume()
                time.sleep(0.3)  # for every overdue timer to fire
                (tmp_path / f"{name} over").touch()
            assert trainer.communicate(timeout=60) == (f"{ALL} 0\n", "")
        finally:
            trainer.kill()


def test_a_starved_io_process_does_not_blame_the_server(make, s3):
    """Its turns come far less often than a request may be silent, and each takes a few of them."""
    urls = upload(s3, 40, 2_000_000)
    dataset = make(urls, sampler=range(40), timeout=2, io_concurrency=40)
    assert ids(dataset) == ALL
    before, over, pid = dataset.stats().retries, threading.Event(), io_process(dataset).pid
    s3.set(latency_ms=50, jitter=0)

    def starve():
        for _ in range(8):
            os.kill(pid, signal.SIGSTOP)
            over.wait(0.8)
            os.kill(pid, signal.SIGCONT)
            over.wait(0.004)

    thread = threading.Thread(target=starve)
    thread.start()
    try:
        assert ids(dataset) == ALL
    finally:
        over.set()
        thread.join()
    stats = dataset.stats()
    assert (stats.retries, stats.worker_restarts) == (before, 0)


def test_a_checkpoint_from_inside_the_sampler_loses_no_batch(make, paths):
    states = []

    class Interrupted:
        def __iter__(self):
            for index in range(40):
                if index == 2:
                    states.append(dataset.state_dict())
                yield index

    dataset = make(paths, sampler=Interrupted())
    assert ids(dataset) == [list(range(at, at + 4)) for at in range(0, 40, 4)]
    resumed = make(paths, sampler=range(40))
    resumed.load_state_dict(states[0])
    assert len(ids(resumed)) == 10
