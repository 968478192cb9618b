"""Millions of clips, batched by total length, as one rank of eight."""

import itertools
import time

import numpy as np

from benchmarks import data, work
from benchmarks.harness import meter
from benchmarks.harness.bench import Bench, Entry

STEP = 0.1
MAX_TOTAL = 8_000


def run_index(manifest: str) -> dict:
    import asyncload
    from asyncload import AsyncDataset, LengthBatches
    from benchmarks.trials import timed

    begun = time.perf_counter()
    source = asyncload.manifest(manifest, root="s3://index")
    opened = time.perf_counter()
    dataset = AsyncDataset(
        source,
        work.features,
        batch_sampler=LengthBatches(source.column("length"), MAX_TOTAL),
        collate_fn=asyncload.pad_collate,
        shuffle=True,
        rank=3,
        world_size=8,
    )
    padded = real = 0

    def steps(count: int) -> list[float]:
        nonlocal padded, real
        waits = []
        for (clips, lengths), wait in timed(itertools.islice(dataset, count)):
            waits.append(wait)
            expected = [data.clip_length(int(clip)) for clip in clips[:, 0, 0]]
            assert np.array_equal(lengths, expected), "wrong clips"
            padded, real = padded + clips.shape[0] * clips.shape[1], real + sum(expected)
            time.sleep(STEP)
        return waits

    with dataset:
        built = time.perf_counter()
        first = built - opened + steps(8)[0]
        dataset.set_epoch(1, start_batch=max(0, len(dataset) - 10))  # skip to that epoch's end
        steps(11)
        return {
            "seconds": opened - begun + first,
            "first_batch": first,
            "later_first_batch": steps(3)[0],
            "padding": 1 - real / padded,
            "pss_mb": meter.pss_mb(),
            "worker_private_mb": max(map(_anonymous_mb, meter.decode_workers())),
        }


def _anonymous_mb(worker) -> float:
    """USS would also count pages of the shared table that no other process happened to read."""
    return sum(region.anonymous for region in worker.memory_maps()) / 1e6


def index(bench: Bench) -> None:
    sizes = (3_180, 31_800, 318_000) if bench.quick else (3_180, 3_180_000, 31_800_000)
    few, many, most = names = [f"asyncload, {size:,} items" for size in sizes]
    rows = bench.compare(
        *(
            Entry(name, run_index, {"manifest": str(data.clip_manifest(size, ".parquet"))})
            for name, size in zip(names, sizes, strict=True)
        )
    )
    bench.notes.append("Seconds include opening the Parquet manifest; the first batch does not.")
    bench.target(
        "First batch, 1,000 times the items", rows.ratio(many, few, "first_batch"), "<=", 4
    )
    bench.target("Later start / step", rows.figure(many, "later_first_batch") / STEP, "<=", 0.05)
    bench.target("Padding", rows.figure(many, "padding"), "<", 0.05)
    growth = rows.ratio(many, few, "worker_private_mb")
    bench.target("Worker's own memory, 1,000 times the items", growth, "<=", 1.1)
    bench.target("Seconds, ten times more again", rows.ratio(most, many, "seconds"), "<=", 12)
    bench.target("PSS, ten times more again", rows.ratio(most, many, "pss_mb"), "<=", 12)
