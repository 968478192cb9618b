"""What the cache costs to fill, and what it gives back."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import numpy as np

from benchmarks import data, work
from benchmarks.harness.bench import Bench, Entry
from benchmarks.job import Job
from benchmarks.suites.common import SMALL, rate, run_cached, scratch, workers

POINTS_LINK = 110  # MB/s


def fill(bench: Bench) -> None:
    part = SMALL | {"count": 2_000 if bench.quick else 20_000}
    filling = rate(bench, "asyncload, filling", SMALL)
    warm = rate(bench, "asyncload, warm", part, options={"skip_epochs": 1})
    unchecked = {"skip_epochs": 1, "cache_validate": "run"}
    once = rate(bench, 'asyncload, warm, cache_validate="run"', part, options=unchecked)
    filling.function = warm.function = once.function = run_cached
    local = SMALL | {"root": str(data.ROOT)}
    rows = bench.compare(
        rate(bench, "asyncload, no cache", SMALL),
        filling,
        warm,
        once,
        rate(bench, "dataloader, local disk", local, "paths", sweep=workers(2, 0, 4)),
        turns=5,
    )
    bench.target("Filling / no cache", rows.ratio(filling.name, "asyncload, no cache"), ">=", 0.7)
    bench.target("Warm / local disk", rows.ratio(warm.name, "dataloader, local disk"), ">=", 0.75)


class _Scans:
    def __init__(self, count: int) -> None:
        from benchmarks.loaders import Boto3Objects

        self.parts = [Boto3Objects(Job(name, "raw", count=count)) for name in ("images", "points")]

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, index: int):
        return work.draw_points(work.scan(([p.fetch(index)[0] for p in self.parts], index)))


def _fill_server(count: int) -> None:
    """Have it load the files. Later, its disk is the cache's, and a read would stop the link."""
    with ThreadPoolExecutor(16) as pool:
        for files in (data.FILES["images"], data.FILES["points"]):
            bucket = f"{os.environ['AWS_ENDPOINT_URL']}/{files.bucket}/"
            urls = [bucket + files.key(index) for index in range(min(count, files.distinct))]
            list(pool.map(lambda url: urlopen(Request(url, method="HEAD")).close(), urls))


def _scan_epochs(loader, count: int, epochs: int) -> dict:
    from benchmarks.trials import timed

    _fill_server(count)
    files, seconds, waits, batches = data.FILES["points"], [], [], []
    for _ in range(epochs):
        start = time.perf_counter()
        for batch, wait in timed(loader):
            waits.append(wait)
            batches.append([np.array(part) for part in batch[:3]])
        seconds.append(time.perf_counter() - start)
    points, indices, chosen = map(np.concatenate, zip(*batches, strict=True))
    assert sorted(indices) == sorted([*range(count)] * epochs), "samples lost or repeated"
    for kind in range(files.distinct):
        mine = indices % files.distinct == kind
        cloud = np.load(files.path(kind))["points"]
        assert np.array_equal(points[mine], cloud[chosen[mine]]), "wrong points"
    size = files.mean_size() + data.FILES["images"].mean_size()
    result = {
        "rate": count / seconds[0],
        "megabytes_per_second": count * size / seconds[0] / 1e6,
        "first_batch": waits[0],
        "longest_wait": max(waits[1:], default=0),
    }
    return result | ({"later_rate": count * (epochs - 1) / sum(seconds[1:])} if epochs > 1 else {})


def run_points(count: int, cached: bool, decode: str = "scan") -> dict:
    import asyncload

    images, clouds = (asyncload.files(f"s3://{name}") for name in ("images", "points"))
    items = [((images[index], clouds[index]), index) for index in range(count)]
    with scratch() as folder:
        options = {"cache_dir": folder, "cache_decoded": "v1"} if cached else {}
        options |= {"transform": work.draw_points, "batch_size": 32, "shuffle": True}
        with asyncload.AsyncDataset(items, getattr(work, decode), **options) as dataset:
            return _scan_epochs(dataset, count, 5 if cached else 1)


def run_points_boto(count: int, workers: int) -> dict:
    from torch.utils.data import DataLoader

    return _scan_epochs(DataLoader(_Scans(count), 32, shuffle=True, num_workers=workers), count, 1)


def points(bench: Bench) -> None:
    data.ensure("images")
    files = data.ensure("points")
    count = {"count": 8 if bench.quick else files.count}
    shared = {"link": {"total_mbps": POINTS_LINK}, "once": True}
    by_numpy = {"cached": False, "decode": "scan_numpy"}
    cold, cached = "asyncload, no cache", "asyncload, cache_decoded"
    rows = bench.compare(
        Entry(cold, run_points, count | {"cached": False}, **shared),
        Entry(cached, run_points, count | {"cached": True}, link=shared["link"]),
        Entry("asyncload, no cache, np.load", run_points, count | by_numpy, **shared),
        Entry("dataloader-boto3", run_points_boto, count, workers(5), peer=True, **shared),
    )
    for name, goal in ((cold, 0.9), (cached, 0.85)):
        share = rows.figure(name, "megabytes_per_second") / POINTS_LINK
        bench.target(f"{name}: first epoch's share of the link", share, ">=", goal)
    bench.target("Later / first", rows.figure(cached, "later_rate") / rows.figure(cached), ">=", 20)
