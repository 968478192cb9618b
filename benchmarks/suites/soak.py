"""A million samples, by each way in, while a fifth of all requests fail and workers are killed."""

import contextlib
import gc
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import psutil

from benchmarks import data, work
from benchmarks.harness import meter
from benchmarks.harness.bench import Bench, Entry
from benchmarks.job import Job
from benchmarks.suites.common import SMALL

FAULTS = {"latency_ms": 2, "throttle_rate": 0.02, "reset_rate": 0.1, "cut_rate": 0.1}
BUCKET, SHARDS, ROWS = "small-parquet", 20, 20_000


def _ensure_shards() -> None:
    """The small objects as rows, in groups of 25, so that a pass takes many requests."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = data.ensure("small")
    if not (data.ROOT / BUCKET).exists():
        with data.whole(data.ROOT / BUCKET) as folder:
            folder.mkdir()
            for shard, ids in enumerate(np.split(np.arange(ROWS), SHARDS)):
                table = pa.table({"data": [files.path(n).read_bytes() for n in ids], "id": ids})
                pq.write_table(table, folder / f"{shard:02d}.parquet", row_group_size=25)


def decode_row(row: dict) -> tuple:
    return work.raw((row["data"], row["id"]))


def _builder(way: str, job: Job) -> Callable:
    import asyncload
    from benchmarks import loaders

    if way == "ours":
        return loaders.ours(job)
    if way == "wrapped":  # "auto" adds workers once scouts are killed, which would hide a leak
        return loaders.wrapped(job, num_workers=2)
    window = {"shuffle_bytes": "50MB"} if way == "records" else {}  # or it would keep every row
    source = getattr(asyncload, way)(f"s3://{BUCKET}/*.parquet", **window)
    # A shuffled stream has no end, so no pass whose samples could be counted.
    options = {"batch_size": job.batch_size, "shuffle": way == "records"}
    return lambda: asyncload.AsyncDataset(source, decode_row, **options)


def _kill_a_worker() -> bool:
    with contextlib.suppress(IndexError, psutil.NoSuchProcess):
        random.choice(meter.decode_workers()).kill()
        return True
    return False


def _growth(values: list[float]) -> float:
    """The last quarter over the second; the first is the warm-up."""
    quarter = max(1, len(values) // 4)
    early = values[quarter : 2 * quarter] or values
    return statistics.median(values[-quarter:]) / statistics.median(early)


def _belongings() -> set:
    """The processes, descriptors and temporary files that there are now."""
    gc.collect()
    found = {*psutil.Process().children(recursive=True), *os.listdir("/dev/shm")}
    found.update(os.listdir(tempfile.gettempdir()))
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return found


def _epochs(build: Callable, job: Job, epochs: int) -> dict:
    contents = np.stack([job.sample(index) for index in range(job.files.distinct)])
    wrong = miscounted = samples = 0
    with build() as dataset:
        start = time.perf_counter()
        with meter.sampled(
            lambda: (meter.pss_mb(), meter.descriptors(), _kill_a_worker()), 3
        ) as log:
            for _ in range(epochs):
                seen = np.zeros(job.count, int)
                for arrays, indices in dataset:
                    np.add.at(seen, indices := indices.numpy(), 1)
                    wrong += (arrays.numpy() != contents[indices % len(contents)]).any(1).sum()
                miscounted += (seen != 1).sum()
                samples += seen.sum()
        seconds, stats = time.perf_counter() - start, dataset.stats()
    memory, descriptors, kills = zip(*log, strict=True)
    return {
        "seconds": seconds,
        "samples": int(samples),
        "faults": int(wrong + miscounted),
        "retries": stats.retries,
        "kills": sum(kills[:-1]),
        "pss_mb": max(memory),
        "memory_growth": _growth(memory),
        "descriptor_growth": _growth(descriptors),
    }


def run_soak(way: str, epochs: int) -> dict:
    import uvloop

    uvloop.new_event_loop().close()  # libuv opens a pipe for the life of the process
    job = Job(**SMALL, count=ROWS)
    build, before = _builder(way, job), _belongings()
    result = _epochs(build, job, epochs)
    if left := _belongings() - before:
        print(f"Left behind: {left}")
    return result | {"left": len(left)}


def soak(bench: Bench) -> None:
    _ensure_shards()
    ways = {"files": ("ours", 15), "wrap": ("wrapped", 5)}
    ways |= {"records": ("records", 15), "stream": ("stream", 15)}
    entries = [
        Entry(name, run_soak, {"way": way, "epochs": 1 if bench.quick else epochs}, link=FAULTS)
        for name, (way, epochs) in ways.items()
    ]
    for entry in entries:
        entry.once, entry.timeout = True, 900
    rows = bench.compare(*entries)
    for name in ways:
        bench.target(f"{name}: lost, repeated or wrong", rows.figure(name, "faults"), "<=", 0)
        bench.target(f"{name}: left behind", rows.figure(name, "left"), "<=", 0)
        for what, key in (("PSS", "memory_growth"), ("descriptors", "descriptor_growth")):
            growth = rows.figure(name, key)
            bench.target(f"{name}: {what}, last quarter / second", growth, "<=", 1.1)
