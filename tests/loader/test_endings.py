import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from asyncload import AsyncDataset
from tests.loader.work import eventually, is_gone, number, run, script
from tests.support.leaks import descriptors, processes

STUCK = """
    import signal, time, asyncload
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    decode = lambda data: time.sleep(1000) if data[0] > 3 else data[0]
    for batch in asyncload.AsyncDataset({paths!r}, decode, batch_size=4, prefetch_bytes=1):
        print("running", flush=True)
"""


@contextlib.contextmanager
def trainer(tmp_path, source):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
    with subprocess.Popen(script(tmp_path, source), text=True, process_group=0, **pipes) as process:
        try:
            assert process.stdout.readline() == "running\n", process.stderr.read()
            helpers = psutil.Process(process.pid).children(recursive=True)
            assert len(helpers) >= 3
            yield process, helpers
            eventually(lambda: all(map(is_gone, helpers)), 5)
        finally:
            process.kill()


def test_ctrl_c_gives_one_traceback(tmp_path, paths):
    with trainer(tmp_path, STUCK.format(paths=paths[:5])) as (process, _):
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=30)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")


def test_no_helper_survives_a_killed_trainer(tmp_path, paths):
    with trainer(tmp_path, STUCK.format(paths=paths[:5])) as (process, _):
        process.kill()
        assert process.communicate(timeout=30) == ("", "")


def test_a_trainer_that_handles_signals_goes_on_and_checkpoints(tmp_path, paths):
    source = f"""
        import signal, asyncload
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: dataset.state_dict())
        dataset = asyncload.AsyncDataset({paths!r}, len, batch_size=4, prefetch_bytes=1)
        batches = iter(dataset)
        next(batches)
        print("running", flush=True)
        input()
        print(len(list(batches)), dataset.stats().worker_restarts, bool(dataset.state_dict()))
    """
    with trainer(tmp_path, source) as (process, helpers):
        for sent in (signal.SIGTERM, signal.SIGUSR1):
            os.killpg(process.pid, sent)
            for helper in helpers:  # as a scheduler does, to the whole job
                helper.send_signal(sent)
        assert process.communicate("\n", timeout=60) == ("9 0 True\n", "")


@pytest.mark.parametrize("workers", [0, 2])
def test_dropping_a_dataset_ends_everything_without_a_collection(paths, workers):
    before = processes(), descriptors()
    for batch in AsyncDataset(paths, number, batch_size=4, num_workers=workers):
        assert batch.tolist() == [0, 1, 2, 3] and processes() != before[0]
        break
    assert (processes(), descriptors()) == before


def test_an_iterator_left_in_a_global_prints_nothing_at_exit(tmp_path, paths):
    source = f"""
        import sys, asyncload
        batches = iter(asyncload.AsyncDataset({paths!r}, len, batch_size=4))
        sys.kept = sys.modules["asyncload._loader.epochs"].kept = batches  # outlives the modules
        print(len(next(batches)))
    """
    assert run(script(tmp_path, source)) == "4\n"
