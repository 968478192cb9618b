"""Decoding in Ray actors: how the rate follows their number, and what receiving costs."""

import importlib.util
import time

import psutil

from benchmarks import data, work
from benchmarks.harness.bench import Bench, Entry
from benchmarks.harness.ray_cluster import LoopbackCluster
from benchmarks.job import Job, Receipt

WORKERS_EACH = 4
ONE, FOUR, LARGE = "1 actor, sleeping", "4 actors, sleeping", "1 actor, 9.6 MB batches"
_SETTLE = 1.0  # seconds, from when the last actor has joined


def run(decode: str, batch_size: int, actors: int, cpus_each: int, seconds: float, raylet: int):
    """`raylet` is the process of the trainer's node that takes batches off the network."""
    import ray

    import asyncload

    ray.init(address="auto", logging_level="ERROR")
    job = Job("small", decode, batch_size)
    items = [(asyncload.File(url), index) for index, url in enumerate(job.urls())]
    workers = asyncload.integrations.RayWorkers(actors, cpus_each, local=False)
    with asyncload.AsyncDataset(
        items, job.function, batch_size=batch_size, shuffle=True, decode_on=workers
    ) as dataset:

        def endless():
            while True:
                yield from dataset

        def clocks() -> list[float]:
            node = sum(psutil.Process(raylet).cpu_times()[:2])
            return [time.monotonic(), time.process_time(), node]

        batches, receipt, size = endless(), Receipt(job), 0
        while dataset.stats().io_processes < actors:
            next(batches)
        opens = time.monotonic() + _SETTLE
        while time.monotonic() < opens:
            next(batches)
        before = clocks()
        while time.monotonic() < before[0] + seconds:
            receipt.add(batch := next(batches))
            size += batch[0].nbytes / 1e6
        took, trainer, node = (now - then for now, then in zip(clocks(), before, strict=True))
    ray.shutdown()
    receipt.check()
    figures = {"rate": len(receipt) / took}
    if decode == work.picture_sized.__name__:
        figures["megabytes_per_second"] = size / took
        figures["trainer_ms_per_mb"] = 1e3 * trainer / size
        figures["raylet_ms_per_mb"] = 1e3 * node / size
    return figures


def ray_actors(bench: Bench) -> None:
    if not importlib.util.find_spec("ray"):
        bench.notes.append("Not measured: it needs the `ray` extra.")
        return
    data.ensure("small")
    with LoopbackCluster() as cluster:
        for _ in range(2):
            cluster.add_node(num_cpus=2 * WORKERS_EACH, object_store_memory=500_000_000)

        def entry(name: str, decode: str, batch_size: int, actors: int, cpus_each: int) -> Entry:
            arguments = {"decode": decode, "batch_size": batch_size, "actors": actors}
            arguments |= {"cpus_each": cpus_each, "seconds": bench.seconds}
            return Entry(name, run, arguments | {"raylet": cluster.head_raylet}, env=cluster.env)

        rows = bench.compare(
            entry(ONE, "sleeping", 16, 1, WORKERS_EACH),
            entry(FOUR, "sleeping", 16, 4, WORKERS_EACH),
            entry(LARGE, "picture_sized", 64, 1, 1),
            turns=5,
        )
        assert not cluster.tried_the_web()
    bench.target("Rate of 4 actors / 1", rows.ratio(FOUR, ONE), ">=", 3.2)
    costs = [rows.figure(LARGE, f"{part}_ms_per_mb") for part in ("trainer", "raylet")]
    if min(costs) > 0:
        ceiling = 1e3 / sum(costs)
        bench.notes.append(
            f"Estimate, not measured: one core of the training machine receives {ceiling:,.0f} "
            f"MB/s, which is {ceiling * 1e6 / work.PICTURE_BYTES:,.0f} images a second at "
            "224 × 224 × 3 bytes."  # noqa: RUF001
        )
