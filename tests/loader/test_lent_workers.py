"""A stream with `decode_on`, with hosts on threads. tests/frameworks has the real Ray."""

import os
import time
from pathlib import Path

import psutil
import pytest

import asyncload
from asyncload import DecodeError
from asyncload._ipc.protocol import Broken, ErrandDone, Failure, TaskDone
from asyncload._loader.cluster import explain_failures
from asyncload._workers.chunks import FailedAt
from tests.loader.stream_work import Marked, lend
from tests.loader.test_actors import Threads
from tests.loader.work import (
    bits,
    contents,
    dealer,
    eventually,
    first_time,
    io_process,
    number,
    write_files,
)

ORDER = {"seed": 1, "shuffle": True, "steps": 40}


@pytest.fixture
def work(tmp_path):
    return Marked(tmp_path)


@pytest.fixture
def lent(make):
    """Builds a dataset with one worker here and one in an actor, which has joined."""

    def build(source, decode, **options):
        cluster = Threads(1, local=True)
        dataset = make(source, decode, num_workers=1, decode_on=cluster, **ORDER | options)
        lend(dataset, 1)
        return dataset

    return build


def in_actor(tmp_path):
    """A test for workers to make, which holds in any but the first fork server to make it."""

    def check():
        if first_time(tmp_path / "asked"):
            (tmp_path / f"home-{os.getppid()}").touch()
        return not (tmp_path / f"home-{os.getppid()}").exists()

    return check


def test_the_same_bits_through_a_lost_lender_new_code_and_a_lost_keeper(make, lent, work, caplog):
    here = make(work.stream(), work.decode, num_workers=0, **ORDER)
    expected = [bits(here) for _ in range(3)]
    dataset = lent(work.stream(), work.decode, prefetch_bytes=4_000_000)
    work.forget()
    assert bits(dataset) == expected[0]
    assert (work.places("process"), work.places("decode")) == (2, 2)

    got = [next(batches := iter(dataset))]
    dataset._epochs.options.decode_on.started[0].kill()
    got += [next(batches) for _ in range(20)]
    lend(dataset, 1)
    dataset.refresh()
    assert bits([*got, *batches]) == expected[1] and caplog.text.count("was lost") == 1

    lend(dataset, 1)
    got = [next(batches := iter(dataset))]
    io_process(dataset).kill()
    assert bits([*got, *batches]) == expected[2]


def test_actors_work_while_the_trainer_is_away(lent, work, tmp_path):
    def decode(sample):
        eventually((tmp_path / "go").exists)
        return work.decode(sample)

    dataset = lent(work.stream(), decode)
    (tmp_path / "go").touch()
    eventually(lambda: dealer(dataset).figures(10)[0]["bytes_decoded"] > 40 * 4 * 160_000)
    assert work.places("decode") == 2


@pytest.mark.slow
def test_losing_actors_is_no_crash_of_what_they_held(make, lent, work, tmp_path):
    """The worker here is kept busy, so the same chunk goes to one actor after another."""
    remote = in_actor(tmp_path)

    def process(records):
        if remote():
            (tmp_path / "held").touch()
            time.sleep(60)
        eventually((tmp_path / "go").exists)
        return work.process(records)

    (tmp_path / "go").touch()
    expected = bits(make(work.stream(), work.decode, num_workers=0, **ORDER))
    (tmp_path / "go").unlink()
    cluster = Threads(1, local=True, room=3)
    dataset = make(work.stream(process), work.decode, num_workers=1, decode_on=cluster, **ORDER)
    dataset.prefetch()
    eventually((tmp_path / "asked").exists)
    for loss in range(3):
        lend(dataset, 1)
        eventually((tmp_path / "held").exists)
        (tmp_path / "held").unlink()
        cluster.started[loss].kill()
        lend(dataset, 0)
    (tmp_path / "go").touch()
    assert bits(dataset) == expected


@pytest.mark.slow
def test_a_frozen_lender_is_replaced(make, lent, work, monkeypatch, caplog):
    expected = bits(make(work.stream(), work.decode, num_workers=0, **ORDER))
    dataset = lent(work.stream(), work.decode, prefetch_bytes=4_000_000)
    monkeypatch.setattr("asyncload._loader.pipelines.LONG_WAIT", 0.3)
    [lender] = dealer(dataset).actors
    lender.process.timeout = 1.5
    psutil.Process(dataset._epochs.options.decode_on.started[0].host._process.pid).suspend()
    assert bits(dataset) == expected and "was lost: it stopped answering" in caplog.text


@pytest.mark.slow
def test_a_lent_workers_first_crash_is_retried(make, lent, work, tmp_path):
    def crash_once(stage):
        if stage in (tmp_path / "armed").read_text().split():
            is_lent = not (tmp_path / f"home-{os.getppid()}").exists()
            if is_lent and first_time(tmp_path / stage):
                os._exit(9)

    def process(records):
        crash_once("process")
        return work.process(records)

    def decode(sample):
        crash_once("decode")
        return work.decode(sample)

    (tmp_path / "armed").write_text("")
    expected = bits(make(work.stream(), work.decode, num_workers=0, **ORDER))
    dataset = lent(work.stream(process), decode, prefetch_bytes=4_000_000)
    (tmp_path / f"home-{dealer(dataset).fork_server.pid}").touch()
    (tmp_path / "armed").write_text("process decode")
    assert bits(dataset) == expected and dataset.stats().worker_restarts == 2


@pytest.mark.parametrize(
    ("stage", "said"),
    [
        ("process", r"ZeroDivisionError.* of .*shards/00\d.jsonl"),
        ("decode", r"shards/00\d.jsonl.*ZeroDivisionError"),
    ],
)
def test_a_failure_in_an_actor_names_the_shard(make, work, tmp_path, stage, said):
    remote = in_actor(tmp_path)

    def failing(value):
        return 1 / 0 if remote() else getattr(work, stage)(value)

    steps = {"process": work.process, "decode": work.decode, stage: failing}
    options = ORDER | {"steps": 5000, "num_workers": 1, "decode_on": Threads(1, local=True)}
    dataset = make(work.stream(steps["process"]), steps["decode"], **options)
    with pytest.raises(DecodeError, match=said):
        for _ in dataset:
            pass


def test_a_lazy_file_that_an_actor_read_before_the_pass_is_checked(lent, tmp_path):
    def decode(file):
        time.sleep(0.02)
        data = file.read()
        (tmp_path / f"read-{os.getppid()}-{number(data)}").touch()
        return number(data), len(data)

    paths = write_files(tmp_path / "files", 40)
    source = asyncload.stream(asyncload.Source(paths).lazy(), lanes=1)
    dataset = lent(source, decode, batch_size=1, steps=10)
    seen = {batch[0].item() for batch in dataset}
    eventually(lambda: dealer(dataset).figures(10)[0]["unchecked_batches"] == 10)
    marks = [mark.name.split("-") for mark in tmp_path.glob("read-*")]
    changed = {int(n) for _, pid, n in marks if int(pid) != dealer(dataset).fork_server.pid} - seen
    for n in changed:
        Path(paths[n]).write_bytes(contents(n, 100))
    assert changed and {n.item() for n, size in dataset if size == 100} == changed


@pytest.mark.parametrize("place", ["sample", "batch", "chunk"])
def test_what_only_a_lender_lacks_is_not_passed_over(place):
    failure = Failure("decode", "ModuleNotFoundError: No module named 'pytest'")
    outcome = {"sample": None, "batch": failure, "chunk": FailedAt(failure, 0)}[place]
    done = TaskDone(0, {} if outcome else {0: failure}, outcome, None)
    [explained] = explain_failures([ErrandDone(0, -2, 0, done, None, None)], "node 7", list)
    assert isinstance(explained, Broken) and "cannot import pytest" in explained.failure.summary
