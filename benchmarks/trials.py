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

_ROLES = "training", "io", "workers"


def endless(loader: Iterable) -> Iterator:
    while True:
        yield from loader


def timed(batches: Iterable) -> Iterator[tuple[object, float]]:
    """Each batch with the seconds spent waiting for it."""
    asked = time.perf_counter()
    for batch in batches:
        yield batch, time.perf_counter() - asked
        asked = time.perf_counter()


class _Consumer:
    """Builds a loader, and does nothing but take its batches and check them."""

    def __init__(self, job: dict, loader: str, settings: dict) -> None:
        self.job, self._is_ours = Job(**job), loader in ("ours", "wrapped")
        self._build = getattr(loaders, loader)(self.job, **settings)
        self.receipt, self.waits = Receipt(self.job), []
        # DataLoader's workers answer in bursts, a batch each, so all is timed in whole rounds.
        self.burst = max(1, settings.get("workers", 1))

    def start(self) -> float:
        """Returns the seconds to the first batch."""
        self.begun = time.perf_counter()
        self._dataset = self._build()
        self._batches = timed(endless(self._dataset))
        self.take(1)
        return time.perf_counter() - self.begun

    def take(self, count: int, step: float = 0) -> None:
        for batch, wait in itertools.islice(self._batches, count):
            self.receipt.add(batch)
            self.waits.append(wait)
            if step:
                time.sleep(step)

    def window(self, seconds: float, step: float = 0) -> dict:
        """Take whole rounds for at least this long, with a training step of `step` after each."""
        start, skipped, waited = time.perf_counter(), len(self.receipt), len(self.waits)
        cpu_before, served = meter.cpu_seconds(), -meter.server_seconds()
        while time.perf_counter() < start + seconds or len(self.receipt) == skipped:
            self.take(self.burst, step)
        seconds, samples = time.perf_counter() - start, len(self.receipt) - skipped
        cpu, served = meter.cpu_seconds() - cpu_before, served + meter.server_seconds()
        return {
            "rate": samples / seconds,
            "waiting": sum(self.waits[waited:]) / seconds,
            "cores_used": cpu.total() / seconds,
            "server_use": served / seconds,
            "cpu_us": cpu.total() / samples * 1e6,
            **{f"cpu_{role}_us": cpu[role] / samples * 1e6 for role in _ROLES},
        }

    def finish(self) -> dict:
        result = {}
        if self._is_ours:
            stats = self._dataset.stats()
            self._dataset.close()
            extra = stats.hedges + stats.retries
            result["extra_requests"] = extra / max(1, stats.requests - extra)
            for name in ("workers", "worker_use", "io_concurrency", "io_processes"):
                result[f"stats_{name}"] = getattr(stats, name, 1)
        self.receipt.check()
        return result


def throughput(
    job: dict, loader: str, seconds: float, skip_epochs: int = 0, settle: float = 1 / 6, **settings
) -> dict:
    """The steady rate, from `settle` times `seconds` after the first batch."""
    consumer = _Consumer(job, loader, settings)
    first_batch = consumer.start()
    settled = time.perf_counter() + seconds * settle
    consumer.take(consumer.burst - 1)
    while len(consumer.receipt) < skip_epochs * consumer.job.count or time.perf_counter() < settled:
        consumer.take(consumer.burst)
    steady = consumer.window(seconds)
    result = {name: steady[name] for name in steady if name.startswith(("rate", "cpu_"))} | {
        "rate_from_start": len(consumer.receipt) / (time.perf_counter() - consumer.begun),
        "first_batch": first_batch,
        "longest_wait": max(consumer.waits[1:]),
        "pss_mb": meter.pss_mb(),
    }
    return result | consumer.finish()


def race(job: dict, loader: str, cores: int, windows: list[float], **settings) -> dict:
    """A loader on so many cores: real ones if there are enough, or else emulated from its start.

    The three `windows` follow its first batch: the first seconds, the steady rate, and training
    steps that ask for 80% of that. They and the results are in the time of full-speed cores.
    """
    slowdown = many_cores.slowdown_for(cores)
    if slowdown == 1:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    consumer, result = _Consumer(job, loader, settings), {}
    opening, steady, loaded = (seconds * slowdown for seconds in windows)
    with many_cores.throttled(cores, slowdown) if slowdown > 1 else contextlib.nullcontext():
        result["first_batch"] = consumer.start() / slowdown
        result["first_rate"] = consumer.window(opening)["rate"] * slowdown
        result |= consumer.window(steady)
        del result["waiting"]
        if loaded:
            step = consumer.job.batch_size / (0.8 * result["rate"])
            result["waiting"] = consumer.window(loaded, step)["waiting"]
    result |= {name: result[name] * slowdown for name in ("rate", "cores_used")}
    return result | {"cores": cores, "slowdown_factor": slowdown} | consumer.finish()


def _decode_rate(job: dict, seconds: float) -> float:
    job = Job(**job)
    contents = [job.files.path(index).read_bytes() for index in range(job.files.distinct)]
    job.function((contents[0], 0))
    start = time.perf_counter()
    for done, content in enumerate(itertools.cycle(contents), 1):
        job.function((content, 0))
        if (elapsed := time.perf_counter() - start) > seconds:
            return done / elapsed


def limit(job: dict, seconds: float) -> dict:
    """The rate of decoding bytes in memory on every core."""
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        rate = sum(pool.starmap(_decode_rate, [(job, seconds)] * cores, chunksize=1))
    return {"rate": rate}
