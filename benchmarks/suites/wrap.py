"""One unchanged Dataset, under DataLoader and under `asyncload.wrap`."""

from benchmarks import data
from benchmarks.harness.bench import Bench
from benchmarks.mount import slow_mount
from benchmarks.suites.common import IMAGES, limit, rate, workers


def npy(bench: Bench) -> None:
    job = {"bucket": "npy", "decode": "npy", "root": bench.mount()}
    rows = bench.compare(
        rate(bench, "asyncload-wrap", job, "wrapped", sweep=[{"num_workers": 2}]),
        rate(bench, "dataloader", job, "paths", sweep=workers(2)),
    )
    bench.target("Rate / DataLoader", rows.ratio("asyncload-wrap", "dataloader"), ">=", 8)


def images(bench: Bench) -> None:
    job = IMAGES | {"root": bench.mount()}
    long = {"seconds": 3 * bench.seconds}  # one round of DataLoader's workers outlasts the usual
    rows = bench.compare(
        rate(bench, "asyncload-wrap", job, "wrapped", long),
        rate(bench, "asyncload", job, "ours", long),
        rate(bench, "dataloader", job, "paths", long, sweep=workers(24, 16, 32, 48)),
        limit(bench, job),
        turns=7,
    )
    bench.target("Rate / DataLoader", rows.ratio("asyncload-wrap", "dataloader"), ">=", 1.1)
    bench.target("PSS / DataLoader", rows.ratio("asyncload-wrap", "dataloader", "pss_mb"), "<", 0.5)


def opencv(bench: Bench) -> None:
    with slow_mount(data.ROOT, 20) as root:
        # Small batches, so that several rounds of DataLoader's workers fit in the time.
        job = IMAGES | {"decode": "opencv", "root": str(root), "batch_size": 8}
        rows = bench.compare(
            rate(bench, "asyncload-wrap", job, "wrapped", sweep=[{"num_workers": 2}]),
            rate(bench, "dataloader", job, "paths", sweep=workers(2)),
            rate(bench, "dataloader-best", job, "paths", sweep=workers(48, 24, 96)),
            turns=5,
        )
    bench.target("Rate / DataLoader", rows.ratio("asyncload-wrap", "dataloader"), ">=", 5)


def local(bench: Bench) -> None:
    job = IMAGES | {"root": str(data.ROOT)}
    rows = bench.compare(
        rate(bench, "asyncload-wrap", job, "wrapped"),
        rate(bench, "dataloader", job, "paths", sweep=workers(2, 3)),
        turns=7,
    )
    bench.target("Rate / DataLoader", rows.ratio("asyncload-wrap", "dataloader"), ">=", 0.95)
