"""Waits that a training loop feels: slow reads, epoch starts, validation, and a shared GIL."""

import itertools
import statistics
import time

from benchmarks import data
from benchmarks.harness.bench import Bench, Entry
from benchmarks.job import Job, Receipt
from benchmarks.suites.common import IMAGES, SMALL, rate, workers
from benchmarks.suites.race import GATHER

STEP = 0.5  # seconds: long enough for two cores to decode a batch of `clips` or `audio`


def tail(bench: Bench) -> None:
    late, longer = {"tail_rate": 0.01}, {"seconds": bench.seconds * 4 / 3}
    for job, goal, count in ((SMALL, 0.7, 8), (IMAGES, 0.9, 4)):
        bucket = job["bucket"]
        clean, slow = f"asyncload, {bucket}, clean", f"asyncload, {bucket}, tail"
        peer = {"link": late, "sweep": workers(count), "once": True}
        rows = bench.compare(
            rate(bench, clean, job, link={"tail_rate": 0}),
            rate(bench, slow, job, options=longer, link=late),
            rate(bench, f"{GATHER}, {bucket}, tail", job, "gather", longer, **peer),
        )
        bench.target(f"`{bucket}`: rate / clean rate", rows.ratio(slow, clean), ">=", goal)
        bench.target(f"`{bucket}`: extra requests", rows.figure(slow, "extra_requests"), "<=", 0.05)


def _steps(batches, receipt: Receipt) -> list[float]:
    from benchmarks.trials import timed

    waits = []
    for batch, wait in timed(batches):
        waits.append(wait)
        receipt.add(batch)
        time.sleep(STEP)
    return waits


def run_epochs(job: dict, loader: str, count: int, **settings) -> dict:
    from benchmarks import loaders

    job = Job(**job)
    dataset, receipt = getattr(loaders, loader)(job, **settings)(), Receipt(job)
    epochs = [_steps(dataset, receipt) for _ in range(count - 1)]
    epochs.append(_steps(itertools.islice(dataset, 2), receipt))  # only its start matters
    receipt.check()
    waits = [wait for epoch in epochs for wait in epoch]
    return {
        "first_batch": waits[0],
        "later_first_batch": max(epoch[0] for epoch in epochs[1:]),
        "longest_wait": max(waits[1:]),
        "waits": [round(wait, 4) for wait in waits],
    }


def clips(bench: Bench) -> None:
    data.ensure("frames")
    job = {"bucket": "frames", "decode": "clip", "batch_size": 16, "group": 32}
    job |= {"root": bench.mount(), "count": 48 if bench.quick else 0}
    shared = {"job": job, "count": 2 if bench.quick else 3}
    torch = shared | {"loader": "paths", "epochs": True}
    rows = bench.compare(
        Entry("asyncload", run_epochs, shared | {"loader": "ours"}, once=True),
        Entry("asyncload-wrap", run_epochs, shared | {"loader": "wrapped"}, once=True),
        Entry("dataloader", run_epochs, torch, workers(11), once=True),  # a worker for each batch
    )
    for name in ("asyncload", "asyncload-wrap"):
        share = rows.figure(name, "later_first_batch") / STEP
        bench.target(f"{name}: wait at a later epoch's start / step", share, "<=", 0.05)


def run_validation(loader: str, training_steps: int, batches: int, **settings) -> dict:
    from benchmarks import loaders
    from benchmarks.trials import endless

    jobs = [Job("audio", "audio", 32, count=count, group=2) for count in (0, 32 * batches)]
    train, validation = (getattr(loaders, loader)(job, **settings)() for job in jobs)
    receipts, stream, waits, passes = [Receipt(job) for job in jobs], endless(train), [], []
    if loader == "ours":
        validation.prefetch()
    for _ in range(2):
        waits += _steps(itertools.islice(stream, training_steps), receipts[0])
        passes.append(_steps(validation, receipts[1]))
        waits += passes[-1]
    for receipt in receipts:
        receipt.check()
    gaps = [STEP + wait for one in passes for wait in one[1:]]
    return {
        "first_batch": waits[0],
        "later_first_batch": max(one[0] for one in passes),
        "gap_ratio": max(gaps) / statistics.mean(gaps),
        "waits": [round(wait, 4) for wait in waits],
    }


def audio(bench: Bench) -> None:
    data.ensure("audio")
    shared = {"training_steps": 2, "batches": 2}
    if not bench.quick:
        shared = {"training_steps": 20, "batches": 12}
    torch = shared | {"loader": "boto", "epochs": True}
    rows = bench.compare(
        Entry("asyncload", run_validation, shared | {"loader": "ours"}, once=True),
        Entry("dataloader", run_validation, torch, workers(8), peer=True, once=True),
    )
    bench.target("Longest validation gap / mean", rows.figure("asyncload", "gap_ratio"), "<=", 1.5)
    share = rows.figure("asyncload", "later_first_batch") / STEP
    bench.target("Wait for the first validation batch / step", share, "<=", 0.05)


def run_steps(loader: str, seconds: float, **settings) -> dict:
    """Time a step of small operations, started every 32 ms, alone and with its batch by turns."""
    import torch

    from benchmarks import loaders

    torch.set_num_threads(1)
    job, values = Job(**SMALL), torch.ones(64, 64)
    build, receipt = getattr(loaders, loader)(job, **settings), Receipt(job)

    def paced(batches) -> float:
        spent, start = [], time.perf_counter()
        for step in range(10):
            time.sleep(max(0, start + step * 0.032 - (time.perf_counter())))
            begun, batch = time.perf_counter(), next(batches)
            for _ in range(2000):
                (values + 1).relu()
            spent.append(time.perf_counter() - begun)
            if batch is not None:
                receipt.add(batch)
        return statistics.mean(spent[3:])  # by then the loader has stopped, or got going

    batches = iter(build())
    receipt.add(next(batches))
    time.sleep(seconds / 3)  # filling the queue at full speed is start-up, not the steady load
    # A core's speed drifts, so the two take turns. With its queue full, a loader is idle.
    turns = [(paced(itertools.repeat(None)), paced(batches)) for _ in range(round(seconds * 3))]
    alone, fed = map(statistics.mean, zip(*turns, strict=True))
    receipt.check()
    return {"slowdown": fed / alone, "step_ms": fed * 1e3}


def interference(bench: Bench) -> None:
    data.ensure("small")
    shared, peer = {"seconds": bench.seconds * 2 / 3}, {"peer": True, "once": True}
    rows = bench.compare(
        Entry("asyncload", run_steps, shared | {"loader": "ours"}),
        Entry(GATHER, run_steps, shared | {"loader": "gather"}, workers(8), **peer),
        Entry("spdl-threads", run_steps, shared | {"loader": "spdl"}, [{"gathers": 4}], **peer),
        turns=9,
    )
    bench.target("Step / step alone", rows.figure("asyncload", "slowdown"), "<=", 1.1)
