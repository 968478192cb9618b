import dataclasses
import json
import time

import pytest

import asyncload
from asyncload import Stats
from tests.loader.work import eventually, ids, upload


class SlowSampler:
    def __iter__(self):
        for index in range(40):
            time.sleep(0.05)
            yield index


def test_the_verdict_on_storage(make, s3):
    urls = upload(s3, 40)
    s3.set(latency_ms=300)
    dataset = make(urls, io_concurrency=4)
    ids(dataset)
    stats = dataset.stats()
    assert stats.bottleneck == "storage"
    assert "Raise io_concurrency" in str(stats) and "s3://data/" in str(stats)
    assert stats.samples == 40 and stats.bytes_read >= 40 * 64 and stats.requests >= 40
    assert stats.latency_p50 <= stats.latency_p90 <= stats.latency_p99 <= stats.slowest_files[0][1]


def test_the_verdict_on_decode(make, paths, monkeypatch):
    def spin(data):
        stop = time.process_time() + 0.03
        while time.process_time() < stop:
            pass
        return 0

    dataset = make(paths, spin, num_workers=1)
    ids(dataset)
    assert dataset.stats().bottleneck == "decode"
    for cores, advice in ("2", "Raise num_workers"), ("1", "more cores and workers"):
        monkeypatch.setenv("PYTHON_CPU_COUNT", cores)
        assert advice in str(dataset.stats())


def test_a_slow_read_is_blamed_and_not_the_size_of_batches(make, tmp_path):
    def tokenise(file):  # one worker works while the others have nothing to do
        time.sleep(2)
        return list(file)

    (tmp_path / "only.txt").write_text("line\n" * 20)
    source = asyncload.records(str(tmp_path / "*.txt"), read=tokenise, counts=20)
    dataset = make(source, len, batch_size=10, num_workers=4)
    list(dataset)
    report = str(dataset.stats())
    assert "move work from read to decode" in report and "larger batches" not in report


def test_blocked_workers_are_reported_and_more_are_added(make, paths):
    dataset = make(paths * 10, lambda data: time.sleep(0.05) or 0, batch_size=20)
    ids(dataset)
    stats = dataset.stats()
    assert stats.bottleneck == "decode" and "local_path" in str(stats)
    assert stats.workers > 4


def test_the_verdict_on_the_sampler(make, paths):
    dataset = make(paths, sampler=SlowSampler())
    ids(dataset)
    assert dataset.stats().bottleneck == "sampler"


def test_the_verdict_on_training(make, paths):
    dataset, passes = make(paths), []

    def keeps_up():  # on a busy machine, the first batch outweighs one short pass
        passes.append([time.sleep(0.3) for _ in dataset])
        return dataset.stats().bottleneck == "training"

    eventually(keeps_up)
    stats = dataset.stats()
    dataset.close()
    assert stats.bottleneck == "training" and "keeps up" in str(stats)
    assert dataset.stats().bytes_read == stats.bytes_read
    assert json.loads(json.dumps(stats.as_dict()))["batches"] == 10 * len(passes)


@pytest.mark.parametrize(
    ("figures", "advice"),
    [
        ({"throttled": 50}, "throttling"),
        ({}, "cache_dir"),
        ({"_fixed": {"cache_dir"}}, "cache_size"),
    ],
)
def test_the_advice_on_storage(figures, advice):
    stats = Stats(batches=1, seconds=2, storage_wait_seconds=1, requests=100, **figures)
    assert advice in str(stats)


def advice(**figures):
    return str(Stats(batches=1, seconds=2, io_processes=1, **figures)).rpartition("bottleneck ")[2]


@pytest.mark.parametrize(
    ("figures", "said", "unsaid"),
    [
        ({"_stages": ("decode",)}, "make decode cheaper, or keep what decode returns", "idle"),
        ({}, "more cores, or use a Ray cluster's cores with decode_on=", "cheaper"),
        ({"_fixed": {"decode_on"}, "_actors": 2}, "Give RayWorkers more actors.", "cores"),
        ({"_fixed": {"decode_on"}}, "No actor is at work", "more actors"),
        ({"_fixed": {"decode_on"}, "_actors": 2, "worker_use": 0.1}, "link", "more actors"),
        ({"_stages": ("decode",), "worker_use": 0.02}, "mostly idle", "cheaper"),
        (
            {"_stages": ("decode", "transform"), "decoded_hits": 9, "_fixed": {"cache_decoded"}},
            "make transform cheaper",
            "cache_decoded",
        ),
        ({"worker_use": 0.3, "_io_use": 0.95}, "storage. The I/O process is the limit", "decode"),
    ],
)
def test_the_advice_on_decoding_agrees_with_the_figures(figures, said, unsaid):
    text = advice(decode_wait_seconds=1, **{"worker_use": 0.95} | figures)
    assert said in text and unsaid not in text


@pytest.mark.parametrize(
    ("figures", "said"),
    [
        ({"_io_use": 0.9}, "give the job more cores"),
        ({"_io_use": 0.9, "_fixed": {"io_processes"}}, "raise io_processes"),
        ({"_io_use": 0.9, "_fixed": {"num_workers"}, "workers": 1}, "raise num_workers"),
        ({"cache_hits": 99, "cache_misses": 1, "_fixed": {"cache_dir"}}, "its disk is the limit"),
        ({"_fixed": {"prefetch_bytes"}, "prefetch_bytes": 100, "peak_held_bytes": 9}, "cache_dir"),
    ],
)
def test_the_advice_on_reading_agrees_with_the_figures(figures, said):
    assert said in advice(storage_wait_seconds=1, **figures)


@pytest.mark.parametrize(
    ("figures", "unsaid"),
    [
        ({"throttled": 1, "_fixed": {"cache_dir"}}, "cache_dir"),
        ({"_fixed": {"cache_dir"}}, "node"),
        ({"_reads_a_fast_disk": True}, "cache_dir"),
        ({"_reads_blocks": True, "bytes_read": 99, "_bytes_decoded": 1}, "part that"),
        ({"_reads_blocks": True, "_io_use": 0.9}, "more cores"),
    ],
)
def test_no_advice_on_reading_is_given_that_could_not_help(figures, unsaid):
    assert unsaid not in advice(storage_wait_seconds=1, **figures)


@pytest.mark.parametrize(("local_ranks", "shuffle"), [(1, True), (2, True), (1, False)])
def test_shuffling_by_node_is_advised_only_on_several_machines(
    make, s3, tmp_path, monkeypatch, local_ranks, shuffle
):
    for name, value in {"WORLD_SIZE": 2, "RANK": 0, "LOCAL_WORLD_SIZE": local_ranks}.items():
        monkeypatch.setenv(name, str(value))
    stats = make(upload(s3, 2), shuffle=shuffle, cache_dir=tmp_path / "cache").stats()
    waited = dataclasses.replace(stats, batches=1, seconds=2, storage_wait_seconds=1)
    assert ('shuffle="node"' in str(waited)) == (local_ranks == 1 and shuffle)


def test_a_wrapped_dataset_is_not_advised_to_cache_decoded(no_leaks):
    class Spinning:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            stop = time.process_time() + 0.02
            while time.process_time() < stop:
                pass
            return index

    with asyncload.wrap(Spinning(), 4, num_workers=1) as loader:
        list(loader)
        report = str(loader.stats())
    assert "__getitem__ cheaper" in report and "cache_decoded" not in report


def test_fetching_far_more_than_is_used_is_reported(make, s3):
    urls = upload(s3, 20, 100_000)
    s3.set(latency_ms=200)
    part, whole = (make(urls, decode, io_concurrency=4) for decode in (lambda d: d[:99], bytes))
    list(part), list(whole)
    assert "times the bytes of the samples" in str(part.stats())
    assert "goes unused" in str(part.stats()) and "fetched" not in str(whole.stats())


def test_one_warning_names_what_a_long_wait_is_for(make, s3, caplog, monkeypatch):
    dataset = make(upload(s3, 8), sampler=range(8), io_concurrency=4)
    ids(dataset)
    monkeypatch.setattr("asyncload._loader.pipelines.LONG_WAIT", 0.3)
    s3.set(latency_ms=1200, jitter=0)
    ids(dataset)
    [record] = caplog.records
    assert "Waiting for storage" in record.message and "s3://data/0000" in record.message


def test_the_trace_has_every_stage_and_no_overlap_in_a_row(make, s3, tmp_path):
    paths = upload(s3, 40)  # a local file may be read within a worker's task
    dataset = make(paths)
    ids(dataset)
    dataset.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert {event["cat"] for event in slices} == {"training", "workers", "reads"}
    assert {event["name"] for event in slices} >= set(paths)
    ends = {}
    for event in slices:
        assert event["ts"] >= ends.get((event["pid"], event["tid"]), 0)
        ends[event["pid"], event["tid"]] = event["ts"] + event["dur"]


@pytest.mark.filterwarnings("ignore::UserWarning")  # the profiler's advice on its own use
def test_the_profiler_shows_each_wait_as_a_data_loaders(make, paths):
    from torch.profiler import profile

    with profile() as profiler:
        batches = ids(make(paths))
    labels = [event.name for event in profiler.events() if "DataLoader" in event.name]
    assert labels == ["enumerate(DataLoader)#asyncload.__next__"] * (len(batches) + 1)
