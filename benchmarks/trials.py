"""Measurements that several suites share. Each runs in a process of its own."""

import contextlib
import itertools
import multiprocessing
import os
import time
from collections.abc import Iterable, Iterator

from benchmarks import loaders
from benchmarks.harness import many_cores, meter
from benchmarks.job import Job, Receipt


def endless(loader: Iterable) -> Iterator:
    while True:
        yield from loader


def timed(batches: Iterable) -> Iterator[tuple[object, float]]:
    """Each batch with the seconds spent waiting for it."""
    asked = time.perf_counter()
    for batch in batches:
        yield batch, time.perf_counter() - asked
        asked = time.perf_counter()


def throughput(
    job: dict,
    loader: str,
    seconds: float,
    skip_epochs: int = 0,
    settle: float = 1 / 6,
    cores: int = 0,
    **settings,
) -> dict:
    """The steady rate of a consumer that does nothing but take batches.

    DataLoader's workers answer in bursts, a batch each. So the clock starts after the first such
    round and runs for whole rounds: a shorter window would see only a burst or only a gap.
    It also starts no sooner than `settle` times `seconds` after the first batch.

    With `cores` it runs on that many: real ones if there are enough, or else emulated from the end
    of the first round or the skipped epochs. Rates are then scaled back to full-speed cores.
    """
    slowdown = many_cores.slowdown_for(cores)
    if cores and slowdown == 1:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    job = Job(**job)
    build, receipt = getattr(loaders, loader)(job, **settings), Receipt(job)
    burst = max(1, settings.get("workers", 1))
    begun = time.perf_counter()
    dataset = build()
    batches, waits = timed(endless(dataset)), []

    def take(count: int) -> None:
        for batch, wait in itertools.islice(batches, count):
            receipt.add(batch)
            waits.append(wait)

    take(1)
    first = time.perf_counter()
    take(burst - 1)
    while len(receipt) < skip_epochs * job.count:
        take(burst)
    with contextlib.ExitStack() as stack:
        settled = first + seconds * settle
        if slowdown > 1:
            stack.enter_context(many_cores.throttled(cores, slowdown, seconds * settle * 0.8))
            settled = time.perf_counter() + seconds * settle
        while time.perf_counter() < settled:
            take(burst)
        start, skipped, cpu_before = time.perf_counter(), len(receipt), meter.cpu_seconds()
        served = -meter.server_seconds()
        while time.perf_counter() < start + seconds or len(receipt) == skipped:
            take(burst)
        end, samples, cpu = time.perf_counter(), len(receipt) - skipped, meter.cpu_seconds()
        served += meter.server_seconds()
    cpu -= cpu_before
    result = {
        "rate": samples / (end - start),
        "rate_from_start": len(receipt) / (end - begun),
        "first_batch": first - begun,
        "longest_wait": max(waits[1:]),
        "cpu_us": cpu.total() / samples * 1e6,
        **{f"cpu_{role}_us": cpu[role] / samples * 1e6 for role in ("training", "io", "workers")},
        "pss_mb": meter.pss_mb(),
    }
    if cores:  # the other figures are not scaled
        result = {
            "rate": result["rate"] * slowdown,
            "cores": cores,
            "slowdown_factor": slowdown,
            "cores_used": cpu.total() / (end - start) * slowdown,
            "server_use": served / (end - start),
            **{key: value for key, value in result.items() if key.startswith("cpu_")},
        }
    if loader in ("ours", "wrapped"):
        stats = dataset.stats()
        dataset.close()
        extra = stats.hedges + stats.retries
        result["extra_requests"] = extra / max(1, stats.requests - extra)
        for name in ("workers", "worker_use", "io_concurrency", "io_processes"):
            result[f"stats_{name}"] = getattr(stats, name, 1)
    receipt.check()
    return result


def _decode_rate(job: dict, seconds: float) -> float:
    job = Job(**job)
    contents = [job.files.path(index).read_bytes() for index in range(job.files.distinct)]
    job.function((contents[0], 0))
    start = time.perf_counter()
    for done, content in enumerate(itertools.cycle(contents), 1):
        job.function((content, 0))
        if (elapsed := time.perf_counter() - start) > seconds:
            return done / elapsed


def limit(job: dict, seconds: float, link_mbps: float = 0) -> dict:
    """The lower of the link's rate and that of decoding bytes in memory on every core."""
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        rate = sum(pool.starmap(_decode_rate, [(job, seconds)] * cores, chunksize=1))
    if link_mbps:
        rate = min(rate, link_mbps * 1e6 / Job(**job).files.mean_size())
    return {"rate": rate}
