"""`decode_on=RayWorkers(...)` on one real cluster: a head with no CPUs, and two nodes."""

import collections
import contextlib
import gc
import itertools
import os
import re
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import asyncload
from asyncload import AsyncloadError, DecodeError, ReadError, integrations
from asyncload._order.schedule import Schedule
from benchmarks.harness.ray_cluster import LoopbackCluster
from tests.frameworks.launch import EVERY_ID, ROOT, launch, reports, write_samples
from tests.loader.stream_work import Marked, lend
from tests.loader.work import (
    augmented,
    bits,
    dealer,
    eventually,
    is_gone,
    number,
    picture,
    upload,
    write_files,
)
from tests.records.shards import id_and_draw, write_shards

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),
    pytest.mark.filterwarnings("ignore::ResourceWarning:ray", "ignore::FutureWarning:ray"),
]
SECRET = "a-secret-for-the-actors"


@pytest.fixture(scope="module")
def cluster():
    import ray

    with LoopbackCluster() as cluster, pytest.MonkeyPatch.context() as patch:
        for name in "a", "b":
            cluster.add_node(num_cpus=4, resources={name: 1})
        for name, value in cluster.env.items():
            patch.setenv(name, value)
        handler = signal.getsignal(signal.SIGTERM)
        ray.init(address="auto", log_to_driver=False)
        yield cluster
        ray.shutdown()
        signal.signal(signal.SIGTERM, handler)
        assert not cluster.tried_the_web()


def ours():
    """Actors and helpers. The cluster's own process adopts orphans, so they are found too."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if re.search(r"ray::AsyncloadPipeline|from asyncload\._", " ".join(process.cmdline())):
                found.append(process)
    return found


def actors():
    return [process for process in ours() if process.cmdline()[0].startswith("ray::")]


@pytest.fixture(autouse=True)
def no_leaks(cluster):
    """In place of the usual check, since Ray keeps idle workers and connections."""
    yield
    gc.collect()
    eventually(lambda: not ours())


@pytest.fixture
def make(no_leaks):
    with contextlib.ExitStack() as stack:

        def build(source, decode=number, actors=1, ray=(), **options):
            workers = actors and integrations.RayWorkers(actors, **{"local": False} | dict(ray))
            options = {"batch_size": 4, "seed": 1, "decode_on": workers or None} | options
            return stack.enter_context(asyncload.AsyncDataset(source, decode, **options))

        yield build


@pytest.fixture
def s3(s3, monkeypatch):
    """The nodes were started with another endpoint."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    return s3


def flat(batches):
    return [n for batch in batches for n in batch.tolist()]


def join(dataset, count):
    """Wait until this many actors are at work, without taking a batch."""
    dataset.prefetch()

    def joined():
        dealer(dataset)._wait(time.monotonic(), None, block=False)
        return len(dealer(dataset).actors) == count

    eventually(joined)


def test_the_same_bits_through_a_kill_a_lost_node_and_a_resume(make, cluster, s3, caplog):
    urls, order = upload(s3, 400), {"shuffle": True, "prefetch_bytes": 60_000}
    here = make(urls, augmented, 0, **order)
    expected = [bits(here) for _ in range(3)]
    doomed = cluster.add_node(num_cpus=4)
    first = make(urls, augmented, 3, **order)
    join(first, 3)
    on_doomed = set(psutil.Process(doomed["raylet"]).children()) & set(actors())
    assert len(on_doomed) == 1

    batches = iter(first)
    got = [next(batches) for _ in range(10)]
    (set(actors()) - on_doomed).pop().kill()
    got += [next(batches) for _ in range(40)]
    cluster.remove_node(doomed)
    assert bits([*got, *batches]) == expected[0]
    eventually(lambda: join(first, 3) or caplog.text.count("was lost") >= 2)
    join(first, 3)
    batches = iter(first)
    got = [next(batches) for _ in range(33)]
    state, stats = first.state_dict(), first.stats()
    first.close()
    assert (stats.io_processes, stats.workers) == (3, 3) and "actors     3 at work" in str(stats)

    second = make(urls, augmented, 1, {"local": True, "cpus_each": 2}, **order)
    second.load_state_dict(state)
    join(second, 1)
    assert [bits([*got, *second]), bits(second)] == expected[1:]


def test_records_are_dealt_so_that_few_actors_fetch_each_block(make, s3, monkeypatch):
    monkeypatch.setattr(Schedule, "guess", lambda self: None)
    write_shards(s3.root / "data", "parquet", [400] * 6, size=1000)
    source = asyncload.records("s3://data/", columns=["id", "data"], shuffle_bytes="100kB")
    expected = bits(make(source, id_and_draw, 0, shuffle=True))
    s3.reset()
    join(dataset := make(source, id_and_draw, 4, shuffle=True), 4)
    assert bits(dataset) == expected
    assert s3.stats()["bytes"] <= 1.5 * 2400 * 1008


def actor_of(member, dataset):
    [client] = [client for client in dealer(dataset).clients if client.member is member]
    pid = client.process._actor.call("__ray_call__", lambda _: os.getpid()).result(60)
    return psutil.Process(pid)


def test_a_stream_has_the_same_bits_through_two_kills_and_a_resume(make, tmp_path, caplog):
    work, order = Marked(tmp_path), {"shuffle": True, "steps": 60, "prefetch_bytes": 6_000_000}
    with make(work.stream(), work.decode, 0, **order) as here:
        expected = [bits(here) for _ in range(4)]
    lend(first := make(work.stream(), work.decode, 3, **order), 2)
    work.forget()
    assert bits(first) == expected[0]
    assert work.places("process") >= 2 and work.places("decode") == 3

    batches, deals = iter(first), dealer(first).dealer
    got = [next(batches) for _ in range(5)]
    actor_of(next(iter(deals.lenders.values())), first).kill()
    got += [next(batches) for _ in range(25)]
    actor_of(deals.keeper, first).kill()
    assert bits([*got, *batches]) == expected[1] and caplog.text.count("was lost") == 2
    got = [*itertools.islice(first, 17)]
    state = first.state_dict()
    first.close()

    second = make(work.stream(), work.decode, 1, {"local": True, "cpus_each": 2}, **order)
    second.load_state_dict(state)
    lend(second, 1)
    work.forget()
    assert [bits([*got, *second]), bits(second)] == expected[2:]
    assert (work.places("process"), work.places("decode")) == (2, 2)


@pytest.mark.parametrize("actors", [1, 2])
def test_a_stream_in_buckets_with_its_own_collation(make, tmp_path, actors):
    def collate(samples):
        return [*torch.utils.data.default_collate(samples), torch.rand(2)]

    work, buckets = Marked(tmp_path), asyncload.Buckets(lambda s: s[0] % 2, batch_size=5)
    options = {"batch_sampler": buckets, "batch_size": 1, "collate_fn": collate}
    with make(work.stream(), work.decode, 0, **options) as here:
        expected = bits(here)
    dataset = make(work.stream(), work.decode, actors, prefetch_bytes=4_000_000, **options)
    lend(dataset, actors - 1)
    work.forget()
    assert bits(dataset) == expected and work.places("decode") == actors


def test_a_chunk_that_fails_or_ends_workers_in_an_actor_names_its_shard(make, tmp_path):
    def process(records):
        if (tmp_path / "home").exists() and (tmp_path / "home").read_text() != str(os.getppid()):
            return os._exit(9) if (tmp_path / "crash").exists() else 1 / 0
        time.sleep(0.5)  # so that a chunk goes back to the actor
        return work.process(records)

    work, options = Marked(tmp_path), {"shuffle": True, "steps": 5000, "num_workers": 1}
    dataset = make(work.stream(process), work.decode, 1, {"local": True}, **options)
    dataset.prefetch()
    (tmp_path / "home").write_text(str(dealer(dataset).fork_server.pid))
    with pytest.raises(DecodeError, match=r"ZeroDivisionError.*shards/00\d.jsonl"):
        collections.deque(dataset, 0)
    (tmp_path / "crash").touch()
    with pytest.raises(DecodeError, match=r"two workers ended.*on Ray node.*shards/00\d.jsonl"):
        collections.deque(dataset, 0)


def test_a_frozen_actor_is_replaced(make, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("asyncload._loader.cluster._MIN_TIMEOUT", 0)
    dataset = make(write_files(tmp_path, 200), actors=2, timeout=5, prefetch_bytes=20_000)
    join(dataset, 2)
    (frozen := actors()[0]).suspend()
    assert flat(dataset) == list(range(200))
    assert "was lost: it stopped answering" in caplog.text
    eventually(lambda: is_gone(frozen))
    join(dataset, 2)


def test_batches_are_writable_bounded_and_read_through_the_nodes_cache(make, s3, tmp_path):
    options = {"storage_options": {"key": "a-key", "secret": SECRET}, "prefetch_bytes": 4_000_000}
    urls, cache = upload(s3, 320), tmp_path / "cache"
    dataset = make(urls, lambda d: picture(number(d)), 2, cache_dir=cache, **options)
    join(dataset, 2)
    batches = iter(dataset)
    kept = [next(batches)]
    time.sleep(1)
    join(dataset, 2)
    waiting = [d.batch.size for c in dealer(dataset).clients for d in c.member.arrived.values()]
    assert 0 < sum(waiting) <= 4_000_000 + 2 * kept[0].nbytes
    assert not [process for process in psutil.Process().children() if process in ours()]

    kept += batches
    list(dataset)
    stats = dataset.stats()
    assert (stats.bytes_read, stats.prefetch_bytes) == (320 * 64, 4_000_000) and stats.cache_hits
    assert 0 < stats.worker_use <= 1
    dataset.save_trace(tmp_path / "trace.json")
    shown = [repr(dataset._epochs.options.decode_on), (tmp_path / "trace.json").read_text()]
    assert "decode 4 samples" in shown[1]
    shown += [f"{process.cmdline()} {process.environ()}" for process in ours()]
    dataset.close()
    logs = Path(os.environ["RAY_TMPDIR"], "ray", "session_latest", "logs").rglob("*.*")
    shown += [path.read_text(errors="replace") for path in logs if path.is_file()]
    assert len(shown) > 20 and not [text for text in shown if SECRET in text]
    for step, batch in enumerate(kept):
        assert np.array_equal(batch.add_(1), [picture(4 * step + n) + 1 for n in range(4)])


def test_a_sample_that_ends_workers_is_named_and_the_device_applies(make, tmp_path):
    def decode(data):
        return os._exit(9) if number(data) == 13 else number(data)

    batches = iter(make(write_files(tmp_path, 20), decode, device="meta"))
    assert [next(batches).device.type for _ in range(3)] == ["meta"] * 3
    with pytest.raises(DecodeError, match=r"item 13 .*00013.bin.*two workers ended.*on Ray node"):
        next(batches)


def test_wrap_with_a_factory_a_sampler_and_new_code(s3):
    urls, scale = upload(s3, 40), [1]

    class Files:
        def __len__(self):
            return len(urls)

        def __getitem__(self, index):
            with open(urls[index], "rb") as file:
                return scale[0] * number(file.read()), np.random.rand()

    options = {"batch_size": 4, "sampler": [*range(39, -1, -1)] * 2, "seed": 3}
    workers = integrations.RayWorkers(1, 2, local=False)
    with (
        asyncload.wrap(lambda: Files(), **options) as here,
        asyncload.wrap(lambda: Files(), decode_on=workers, **options) as there,
    ):
        assert len(there.dataset) == 40 and bits(there) == bits(here)
        scale[0] = 2
        for loader in here, there:
            loader.refresh()
        assert next(iter(there))[0].tolist() == next(iter(here))[0].tolist() == [78, 76, 74, 72]
        assert bits(there) == bits(here)


def test_no_room_in_the_cluster(make, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("asyncload._loader.cluster._SLOW_TO_PLACE", 0.2)
    paths, needs = write_files(tmp_path, 40), {"cpus_each": 64, "resources": {"fpga": 1}}
    said = "needs 64 CPUs on one node, resources={'fpga': 1}; the cluster has 8 CPUs"
    dataset = make(paths, ray=needs | {"local": True})
    eventually(lambda: flat(dataset) == list(range(40)) and said in caplog.text)
    with pytest.raises(AsyncloadError, match="no actor has started in timeout=1 s") as caught:
        list(make(paths, ray=needs, timeout=1))
    assert said in str(caught.value)


@pytest.fixture
def private_folder(tmp_path):
    """A path that leads to the files in this process only."""
    write_files(tmp_path, 8)
    opened = os.open(tmp_path, os.O_RDONLY)
    yield f"/proc/self/fd/{os.dup2(opened, 900)}"
    os.close(opened)
    os.close(900)


def test_a_path_that_an_actor_cannot_see_is_no_bad_sample(make, private_folder):
    dataset = make([f"{private_folder}/{n:05}.bin" for n in range(8)], on_error="skip")
    with pytest.raises(AsyncloadError, match=r"cannot read /proc/.*bin, which this .* same path"):
        list(dataset)


def test_a_module_that_an_actor_lacks(make, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    exec("def decode(data): return len(data)", vars(module))
    with pytest.raises(AsyncloadError, match=r"cannot import only_here, .*py_modules"):
        list(make(write_files(tmp_path, 8), module.decode))


def test_a_node_without_asyncload_or_credentials(make, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['asyncload'] = None")
    broken = {"runtime_env": {"env_vars": {"PYTHONPATH": str(tmp_path)}}}
    with pytest.raises(AsyncloadError, match=r"cannot import asyncload.* Install it on every node"):
        list(make(["s3://data/00000.bin"], ray=broken))
    empty = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "")
    with pytest.raises(ReadError, match="only storage_options and its own machine's credentials"):
        list(make(["s3://data/00000.bin"], ray={"runtime_env": {"env_vars": empty}}, timeout=20))


@pytest.mark.parametrize(("launcher", "ranks"), [("torchrun", 2), ("ray_train", None)])
def test_each_rank_has_its_own_actors(launcher, ranks, tmp_path):
    write_samples(tmp_path / "samples")
    said = launch("on_actors", tmp_path, launcher, ranks=ranks)
    assert "/asyncload/_" not in said  # in a traceback; Ray Train prints one of its own as it ends
    first, second = reports(tmp_path, "actors")
    assert sorted(first["ids"] + second["ids"]) == EVERY_ID
    assert len({*first["parents"], *second["parents"]}) == 2


def test_actors_end_when_the_trainer_is_killed(tmp_path):
    write_samples(tmp_path / "samples")
    command = [sys.executable, "-m", "tests.frameworks.jobs.on_actors", "stuck"]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"JOB_FOLDER": str(tmp_path)}) as job:
        try:
            eventually((tmp_path / "stuck").exists, 120)
            assert len(ours()) == 4  # the actor, its I/O process, its fork server and its worker
        finally:
            job.kill()
    eventually(lambda: not ours())


def test_the_example_runs(tmp_path):
    command = [sys.executable, ROOT / "examples" / "cluster.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "epoch 2: loss 0." in done.stdout, done.stderr


def test_the_cluster_listens_on_loopback_only(cluster):
    processes = cluster.process.children(recursive=True)
    sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_shutting_ray_down_first_is_an_error_and_starts_no_cluster(make, tmp_path):
    import ray

    dataset = make(write_files(tmp_path, 200), prefetch_bytes=10_000)
    next(batches := iter(dataset))
    ray.shutdown()
    try:
        with pytest.raises(AsyncloadError, match="Ray was shut down"):
            list(batches)
        with pytest.raises(AsyncloadError, match=r"call ray\.init\(\)"):
            list(dataset)
        assert not ray.is_initialized()
    finally:
        ray.init(address="auto", log_to_driver=False)
    assert len(list(dataset)) == 50
