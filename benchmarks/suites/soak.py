"""A million samples while a fifth of all requests fail and workers are killed."""

import contextlib
import random
import statistics
import time

import numpy as np
import psutil

from benchmarks import data
from benchmarks.harness import meter
from benchmarks.harness.bench import Bench, Entry
from benchmarks.job import Job
from benchmarks.suites.common import SMALL

FAULTS = {"latency_ms": 2, "throttle_rate": 0.02, "reset_rate": 0.1, "cut_rate": 0.1}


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


def run_soak(count: int, epochs: int) -> dict:
    from benchmarks import loaders

    job = Job(**SMALL, count=count)
    contents = np.stack([job.sample(index) for index in range(job.files.distinct)])
    wrong = miscounted = samples = 0
    with loaders.ours(job)() as dataset:
        start = time.perf_counter()
        with meter.sampled(
            lambda: (meter.pss_mb(), meter.descriptors(), _kill_a_worker()), 3
        ) as log:
            for _ in range(epochs):
                seen = np.zeros(count, int)
                for arrays, indices in dataset:
                    np.add.at(seen, indices := indices.numpy(), 1)
                    wrong += (arrays.numpy() != contents[indices % len(contents)]).any(1).sum()
                miscounted += (seen != 1).sum()
                samples += seen.sum()
        seconds, stats = time.perf_counter() - start, dataset.stats()
    memory, descriptors, kills = zip(*log, strict=True)
    return {
        "rate": float(samples / seconds),
        "seconds": seconds,
        "samples": int(samples),
        "faults": int(wrong + miscounted),
        "retries": stats.retries,
        "kills": sum(kills[:-1]),
        "pss_mb": max(memory),
        "descriptors": max(descriptors),
        "memory_growth": _growth(memory),
        "descriptor_growth": _growth(descriptors),
    }


def soak(bench: Bench) -> None:
    data.ensure("small")
    size = {"count": 4_000, "epochs": 3} if bench.quick else {"count": 50_000, "epochs": 20}
    timeout = 120 if bench.quick else 3600
    rows = bench.compare(
        Entry("asyncload", run_soak, size, link=FAULTS, once=True, timeout=timeout)
    )
    bench.target("Samples lost, repeated or wrong", rows.figure("asyncload", "faults"), "<=", 0)
    for what, key in (("PSS", "memory_growth"), ("Descriptors", "descriptor_growth")):
        bench.target(f"{what}, last quarter / second", rows.figure("asyncload", key), "<=", 1.1)
