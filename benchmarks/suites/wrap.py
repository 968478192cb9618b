"""One unchanged Dataset, under DataLoader and under `asyncload.wrap`."""

from benchmarks import data
from benchmarks.harness.bench import Bench
from benchmarks.mount import slow_mount
from benchmarks.suites.common import IMAGES, SMALL, rate, workers

PAIRS = {"bucket": "pairs", "decode": "pair", "group": 2}
TWO = [{"num_workers": 2}]


def _beside_dataloader(bench: Bench, job: dict, peer: str, options: dict | None = None) -> None:
    """In small batches, so that several rounds of DataLoader's workers fit in the time."""
    job = job | {"batch_size": 8}
    rows = bench.compare(
        rate(bench, "asyncload-wrap", job, "wrapped", options, sweep=TWO),
        rate(bench, "dataloader", job, peer, sweep=workers(2), peer=False),
        rate(bench, "dataloader-best", job, peer, sweep=workers(48, 24, 96), peer=False),
        turns=5,
    )
    bench.target("Rate / DataLoader", rows.ratio("asyncload-wrap", "dataloader"), ">=", 5)


def boto3(bench: Bench) -> None:
    _beside_dataloader(bench, IMAGES, "boto", {"boto": True})


def pairs(bench: Bench) -> None:
    data.ensure("pairs")
    with slow_mount(data.ROOT, 20) as root:
        _beside_dataloader(bench, PAIRS | {"root": str(root)}, "paths")


def s3(bench: Bench) -> None:
    """From S3, beside DataLoader on local copies."""
    jobs, entries = {"image": IMAGES, "pair": PAIRS}, []
    for name, job in jobs.items():
        copies = job | {"root": str(data.ROOT)}
        entries.append(rate(bench, f"asyncload-wrap-{name}", job, "wrapped", sweep=TWO))
        entries.append(rate(bench, f"dataloader-local-{name}", copies, "paths", sweep=workers(2)))
    rows = bench.compare(*entries, turns=5)
    for name in jobs:
        ratio = rows.ratio(f"asyncload-wrap-{name}", f"dataloader-local-{name}")
        bench.target(f"Rate / DataLoader's on local copies, {name}", ratio, ">=", 0.75)


def memory(bench: Bench) -> None:
    """With a list of ImageNet's length, and with files that are remote so that a scout runs."""
    listed, budget_mb = {"listed": 1_300_000}, 64
    options = listed | {"prefetch_bytes": budget_mb * 10**6}
    copies = IMAGES | {"root": str(data.ROOT)}
    rows = bench.compare(
        rate(bench, "asyncload-wrap", IMAGES, "wrapped", options, sweep=TWO),
        rate(bench, "dataloader-local", copies, "paths", listed, sweep=workers(2)),
    )
    ours, theirs = (rows.figure(name, "pss_mb") for name in ("asyncload-wrap", "dataloader-local"))
    bench.target("PSS less prefetch_bytes / DataLoader", (ours - budget_mb) / theirs, "<=", 2)


def local(bench: Bench) -> None:
    job = IMAGES | {"root": str(data.ROOT)}
    rows = bench.compare(
        rate(bench, "asyncload-wrap", job, "wrapped"),
        rate(bench, "dataloader", job, "paths", sweep=workers(2, 3)),
        turns=5,
    )
    bench.target("Rate / DataLoader", rows.ratio("asyncload-wrap", "dataloader"), ">=", 0.95)
    ours, theirs = (rows.figure(name, "first_batch") for name in ("asyncload-wrap", "dataloader"))
    bench.target("First batch, seconds after DataLoader's", ours - theirs, "<=", 0.5)


def local_small(bench: Bench) -> None:
    """With no latency to hide and nothing to decode, all that is left is a loader's own cost."""
    job = SMALL | {"root": str(data.ROOT)}
    rows = bench.compare(
        rate(bench, "asyncload", job),
        rate(bench, "asyncload-wrap", job, "wrapped"),
        rate(bench, "dataloader", job, "paths", sweep=workers(2, 0, 1, 3, 4)),
        turns=5,
    )
    for name in "asyncload", "asyncload-wrap":
        bench.target(f"{name} / DataLoader", rows.ratio(name, "dataloader"), ">=", 0.95)
        later = rows.figure(name, "first_batch") - rows.figure("dataloader", "first_batch")
        bench.target(f"{name}'s first batch, seconds after DataLoader's", later, "<=", 0.5)


def tensors(bench: Bench) -> None:
    job = SMALL | {"decode": "digit"}
    rows = bench.compare(
        rate(bench, "asyncload-wrap", job, "wrapped", {"in_memory": True}, sweep=TWO),
        rate(bench, "dataloader", job, "tensors", sweep=workers(2), peer=False),
        rate(bench, "dataloader-no-workers", job, "tensors", sweep=workers(0), peer=False),
        turns=5,
    )
    bench.target("Rate / DataLoader", rows.ratio("asyncload-wrap", "dataloader"), ">=", 0.8)
