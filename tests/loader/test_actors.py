"""`decode_on`, with hosts on threads in place of a cluster. tests/frameworks has the real Ray."""

import collections
import contextlib
import os
import pickle
import re
import sys
import time
import types
from concurrent.futures import Future, ThreadPoolExecutor

import psutil
import pytest

import asyncload
from asyncload import AsyncloadError, _machine
from asyncload._ipc.protocol import Broken, Delivery, Failure, ItemFailure, Release
from asyncload._loader import host
from asyncload._loader.cluster import (
    Actor,
    Cluster,
    explain_failures,
    share_settings,
    version_warnings,
)
from asyncload._loader.options import split_options
from tests.loader.work import augmented, bits, dealer, eventually, is_gone, number, write_files


class ThreadActor(Actor):
    def __init__(self):
        self.host, self.threads, self.dead = host.PipelineHost(), ThreadPoolExecutor(8), False

    def call(self, method, *arguments):
        if self.dead:
            raise ConnectionError
        return self.threads.submit(getattr(self.host, method), *arguments)

    def kill(self):
        if not self.dead:
            self.dead = True
            eventually(lambda: hasattr(self.host, "_process"))
            self.host.close(0)
            self.threads.shutdown(wait=False)


class Unplaced(Actor):
    def call(self, method, *arguments):
        return Future()

    def kill(self):
        pass


class Threads(Cluster):
    def __init__(self, actors, *, local, room=99):
        self.actors, self.cpus_each, self.local, self.room = actors, 1, local, room
        self.started, self.puts = [], 0

    def put(self, value):
        self.puts += 1
        return value

    def start_actor(self):
        self.started.append(ThreadActor() if len(self.started) < self.room else Unplaced())
        return self.started[-1]

    def is_loss(self, error):
        return isinstance(error, ConnectionError)

    def describe_needs(self):
        return "It needs a thread."


def test_a_lost_actors_steps_do_not_wait_for_its_successor(make, paths, caplog):
    cluster, order = Threads(2, local=False, room=2), {"seed": 1, "sampler": [*range(40)] * 5}
    dataset = make(paths, augmented, decode_on=cluster, prefetch_bytes=20_000, **order)
    here, got = make(paths, augmented, num_workers=0, **order), []
    eventually(lambda: bits(dataset) == bits(here) and len(dealer(dataset).actors) == 2)
    for batch in dataset:
        got.append(batch)
        if len(got) == 5:
            cluster.started[0].kill()
    assert bits(got) == bits(here) and caplog.text.count("was lost") == 1
    assert (len(cluster.started), cluster.puts) == (3, 2)
    assert "actors     1 at work" in str(dataset.stats())


def test_a_host_closes_while_a_send_waits_for_its_frozen_io_process(make, paths):
    cluster = Threads(1, local=False)
    assert len(list(make(paths, decode_on=cluster))) == 10
    [actor] = cluster.started
    (frozen := psutil.Process(actor.host._process.pid)).suspend()
    sending = actor.call("send", [Release([0] * 10**6)])  # more than a socket holds
    eventually(lambda: actor.host._process.channel._outgoing)
    try:
        actor.call("close", 0.1).result(60)
        assert sending.result(60) is None and is_gone(frozen)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            frozen.kill()


def test_with_no_actor_placed_training_goes_on_here_or_ends_at_the_timeout(make, paths):
    assert len(list(make(paths, decode_on=Threads(2, local=True, room=0)))) == 10
    with pytest.raises(AsyncloadError, match=r"timeout=0.3 s.*local=False.*It needs a thread"):
        list(make(paths, decode_on=Threads(2, local=False, room=0), timeout=0.3))


def test_a_faster_machine_gets_more_steps(make, tmp_path):
    def decode(data):
        parent = os.getppid()
        time.sleep(0.02 if (tmp_path / str(parent)).exists() else 0.002)
        return number(data), parent

    paths = write_files(tmp_path / "files", 40)
    cluster = Threads(1, local=True)
    dataset = make(paths * 10, decode, batch_size=2, num_workers=1, decode_on=cluster)
    dataset.prefetch()
    (tmp_path / str(slow := dealer(dataset).fork_server.pid)).touch()
    eventually(lambda: list(dataset) and dealer(dataset).actors)
    makers = collections.Counter(batch[1][0].item() for batch in dataset)
    assert len(makers) <= 2 and makers[slow] < 60


def test_times_from_another_machine_are_put_on_our_clock(make, paths, monkeypatch):
    """The host's reading of its clock is made a day early, so its batches' times seem late."""
    behind = types.SimpleNamespace(monotonic=lambda: time.monotonic() - 86_400)
    monkeypatch.setattr(host, "time", behind)
    next(batches := iter(dataset := make(paths, decode_on=Threads(1, local=False))))
    [client] = dealer(dataset).clients
    eventually(lambda: client.receive_all() or client.member.arrived)
    arrived, events = next(iter(client.member.arrived.values())), client.ask("trace", 10)
    for moment in arrived.admitted_at, arrived.read_at, arrived.workers_ready_at, events[0].began:
        assert moment - time.monotonic() == pytest.approx(86_400, abs=100)
    assert len(list(batches)) == 9


def delivery(**fields):
    return Delivery(0, 0, None, 4, None, [], [], 0.0, 0.0, 0.0)._replace(**fields)


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        (Failure("read", "no such file", __file__), "cannot read /.*test_actors.py, which this"),
        (
            Failure("decode", f"FileNotFoundError: [Errno 2] No such file: {__file__!r}"),
            "same path",
        ),
        (Failure("decode", "ModuleNotFoundError: No module named 'pytest'"), "import pytest"),
        (Failure("decode", "ImportError: pip it", trace="No module named 'numpy'"), "import numpy"),
        (Failure("read", "no such file", "/not/here/either"), None),
        (Failure("read", "no such key", "s3://data/0"), None),
        (Failure("decode", "KeyError: '.'"), None),
        (Failure("decode", "ModuleNotFoundError: No module named 'on_no_machine'"), None),
    ],
)
def test_what_only_the_actor_lacks_is_not_passed_over(failure, said):
    messages = [delivery(passed_over=[ItemFailure(0, failure)])]
    [explained] = explain_failures(messages, "node 7", lambda paths: paths)
    if said:
        assert isinstance(explained, Broken) and explained.failure.stage == "the actor on node 7"
        assert re.search(said, explained.failure.summary)
    else:
        assert explained == messages[0]


def test_another_version_on_an_actor_is_a_warning():
    assert version_warnings(host.package_versions()) == []
    [warning] = version_warnings(host.package_versions() | {"numpy": "1.0"})
    assert "has numpy 1.0 (here " in warning.text


def test_bad_arguments(make, paths, monkeypatch):
    with pytest.raises(TypeError, match=r"decode_on must be an .*RayWorkers, got 'ray'"):
        make(paths, decode_on="ray")
    with pytest.raises(ValueError, match=r"num_workers=0 .* local=False"):
        asyncload.wrap(paths, num_workers=0, decode_on=Threads(1, local=True))
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "asyncload.integrations._ray", raising=False)
    with pytest.raises(ImportError, match="RayWorkers needs ray: pip install ray"):
        asyncload.integrations.RayWorkers(1)


def test_ray_workers_are_checked_and_pickled_without_a_cluster(make, paths):
    ray = pytest.importorskip("ray")
    workers = asyncload.integrations.RayWorkers
    for options, error, said in [
        ({"actors": 0}, ValueError, "actors must be at least 1"),
        ({"cpus_each": 0.5}, TypeError, "cpus_each must be an integer"),
        ({"local": "no"}, TypeError, "local must be True or False"),
        ({"num_cpus": 2}, ValueError, "use cpus_each"),
        ({"lifetime": "detached"}, ValueError, "end with their dataset"),
        ({"resource": {}}, ValueError, "resource"),
    ]:
        with pytest.raises(error, match=said):
            workers(**{"actors": 1} | options)
    copy = pickle.loads(pickle.dumps(make(paths, decode_on=workers(2, memory=10**9))))
    with pytest.raises(AsyncloadError, match=r"call ray\.init\(\)"):
        list(copy)
    assert not ray.is_initialized()


def test_the_actors_and_this_machine_share_one_ranks_memory():
    cluster = types.SimpleNamespace(actors=3, local=True, cpus_each=2)
    local, actor = share_settings(split_options({})[0].settings(False, True), cluster)
    assert local.trainer_memory == actor.trainer_memory == _machine.memory() // 4
