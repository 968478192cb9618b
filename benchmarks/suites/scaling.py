"""Whether the defaults need tuning, and what would limit a machine with more cores."""

import math
import time

import numpy as np

from benchmarks import data
from benchmarks.harness.bench import Bench, Entry
from benchmarks.job import Job
from benchmarks.suites.common import IMAGES, SMALL, rate, workers
from benchmarks.suites.race import GATHER

SLEEPERS = 32
_BY_HAND = {
    2: [(64, 1), (256, 1), (64, 2)],
    30: [(512, 1), (1024, 1), (512, 2)],
    150: [(2048, 1), (1024, 1), (2048, 2)],
}


def auto(bench: Bench) -> None:
    for latency, settings in _BY_HAND.items():
        sweep = [{"io_concurrency": reads, "num_workers": count} for reads, count in settings]
        # The read-ahead holds a second of samples, so its filling or draining skews a short window.
        # A fixed limit opens its connections before the first batch, the defaults soon after it.
        options = {"seconds": bench.seconds * 2, "settle": 0.5}
        shared = {"link": {"latency_ms": latency}, "options": options}
        peer = {"link": shared["link"], "sweep": workers(8), "once": True}
        default, tuned = f"asyncload, {latency} ms", f"by hand, {latency} ms"
        rows = bench.compare(
            rate(bench, default, SMALL, **shared),
            rate(bench, tuned, SMALL, sweep=sweep, **shared),
            rate(bench, f"{GATHER}, {latency} ms", SMALL, "gather", **peer),
            turns=5,
        )
        bench.target(f"Defaults / best, {latency} ms", rows.ratio(default, tuned), ">=", 0.9)


def run_sleepers(seconds: float) -> dict:
    """Add up the time spent inside the decode function, as the workers' own clocks saw it."""
    from benchmarks import loaders

    job, spans = Job("small", "sleeping"), []
    with loaders.ours(job, num_workers=SLEEPERS)() as dataset:
        for _, _, starts, ends in dataset:
            if not spans:
                opens = time.monotonic() + 1
            spans.append(np.array([starts.numpy(), ends.numpy()]))
            if time.monotonic() > opens + seconds + 1:
                break
    starts, ends = np.concatenate(spans, axis=1).clip(opens, opens + seconds)
    return {
        "rate": float((ends > starts).sum() / seconds),
        "busy": (ends - starts).sum() / seconds / SLEEPERS,
    }


def scaling(bench: Bench) -> None:
    sleepers = "asyncload, 32 sleeping workers"
    rows = bench.compare(
        Entry(sleepers, run_sleepers, {"seconds": bench.seconds * 2 / 3}),
        rate(bench, "asyncload, small", SMALL, once=True),
        rate(bench, "asyncload, images", IMAGES, once=True),
    )
    busy = rows.figure(sleepers, "busy")
    bench.target("Share of their time that 32 workers decode", busy, ">=", 0.9)
    for bucket in ("small", "images"):
        io, training = (
            rows.figure(f"asyncload, {bucket}", f"cpu_{role}_us") for role in ("io", "training")
        )
        if math.isfinite(io) and io:
            rank, link = 1e6 / max(io, training), 12.5e9 / data.FILES[bucket].mean_size()
            bench.notes.append(
                f"Estimate, not measured, for `{bucket}` over plain HTTP with cores to spare for "
                f"decoding: one rank's busiest single process allows {rank:,.0f} samples/s, and "
                f"8 ranks {8 * rank:,.0f}. A 100 Gb/s link carries {link:,.0f}."
            )
