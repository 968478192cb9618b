"""Big arrays, tar shards, listings, manifests and the image decoder."""

import io
import os
import time

import numpy as np

from benchmarks import data, work
from benchmarks.harness import meter
from benchmarks.harness.bench import Bench, Entry
from benchmarks.suites.common import IMAGES, rate


def run_rows(bucket: str, count: int) -> dict:
    """Read `count` shuffled rows. A list as the sampler stops reads at the epoch's end."""
    import torch
    from xxhash import xxh3_64_intdigest as digest

    import asyncload

    source = asyncload.arrays((f"s3://{bucket}/x.pt", f"s3://{bucket}/y.npy"))
    order, seen = np.random.default_rng(0).permutation(len(source))[:count].tolist(), []
    start = time.perf_counter()
    with (
        asyncload.AsyncDataset(source, batch_size=500, sampler=order) as dataset,
        meter.sampled(meter.pss_mb, 0.2) as memory,
    ):
        for rows, labels in dataset:
            seen += zip(labels.tolist(), map(digest, rows.numpy()), strict=True)
        seconds = time.perf_counter() - start
    whole = torch.load(data.ROOT / bucket / "x.pt", mmap=True).numpy()
    assert seen == [(row, digest(whole[row])) for row in order], "rows differ from torch.load's"
    return {"rate": count / seconds, "seconds": seconds, "pss_mb": max(memory)}


def rows(bench: Bench) -> None:
    count = 200 if bench.quick else 3577
    one, ten = data.feature_rows(count), data.feature_rows(10 * count, sparse=True)
    counted = {"link": {"latency_ms": 30}, "once": True}
    table = bench.compare(
        Entry("asyncload", run_rows, {"bucket": one, "count": count}, **counted),
        Entry("asyncload, file x10", run_rows, {"bucket": ten, "count": count}, **counted),
    )
    size = sum(path.stat().st_size for path in (data.ROOT / one).iterdir())
    bench.target(
        "Bytes fetched / file", table.figure("asyncload", "served_bytes") / size, "<=", 1.02
    )
    change = abs(table.ratio("asyncload, file x10", "asyncload", "pss_mb") - 1)
    bench.target("Change in peak PSS on the larger file", change, "<=", 0.2)


def tar(bench: Bench) -> None:
    data.ensure("images-tar")
    table = bench.compare(
        rate(bench, "asyncload, loose", IMAGES),
        rate(bench, "asyncload, tar", IMAGES, options={"tar": True}),
        turns=11,
    )
    bench.target("Tar / loose", table.ratio("asyncload, tar", "asyncload, loose"), ">=", 0.9)


def _seconds(function, expected: int) -> dict:
    start = time.perf_counter()
    found = len(function())
    seconds = time.perf_counter() - start
    assert found == expected, f"found {found} of {expected}"
    return {"seconds": seconds}


def run_listing(ours: bool, bucket: str) -> dict:
    import s3fs

    from asyncload import files

    endpoint = os.environ["AWS_ENDPOINT_URL"]
    find = files if ours else s3fs.S3FileSystem(endpoint_url=endpoint).find
    return _seconds(lambda: find(f"s3://{bucket}"), data.FILES[bucket].count)


def listing(bench: Bench) -> None:
    bucket = {"bucket": data.ensure("audio" if bench.quick else "small").bucket}
    table = bench.compare(
        Entry("asyncload", run_listing, bucket | {"ours": True}),
        Entry("s3fs.find", run_listing, bucket | {"ours": False}),
    )
    bench.target("Speed / s3fs.find", table.ratio("s3fs.find", "asyncload", "seconds"), ">=", 5)


def run_manifest(ours: bool, path: str, count: int) -> dict:
    import pandas
    import pyarrow.csv  # noqa: F401

    from asyncload import manifest

    return _seconds(lambda: (manifest if ours else pandas.read_csv)(path), count)


def manifest(bench: Bench) -> None:
    count = 31_800 if bench.quick else 3_180_000
    for kind in ("distinct", "repeated"):
        path = data.clip_manifest(count, ".csv", kind == "distinct")
        shared = {"path": str(path), "count": count}
        ours, theirs = f"asyncload, {kind} paths", f"pandas.read_csv, {kind} paths"
        table = bench.compare(
            Entry(ours, run_manifest, shared | {"ours": True}),
            Entry(theirs, run_manifest, shared | {"ours": False}),
        )
        ratio = table.ratio(ours, theirs, "seconds")
        bench.target(f"Time / pandas.read_csv, {kind} paths", ratio, "<=", 1.5)


def run_decoder(name: str, rounds: int) -> dict:
    files, decode = data.FILES["images"], getattr(work, name)
    items = [(files.path(index).read_bytes(), index) for index in range(files.distinct)]
    images = [np.asarray(decode(item)[0]) for item in items]
    start = time.process_time()
    for item in items * rounds:
        decode(item)
    result = {"decode_ms": (time.process_time() - start) / len(items) / rounds * 1e3}
    if name == "turbo":
        pillow = np.stack([work.load_image(io.BytesIO(item[0])) for item in items])
        result["difference"] = np.abs(np.stack(images).transpose(0, 2, 3, 1) - 1.0 * pillow).mean()
    return result


def decoder(bench: Bench) -> None:
    data.ensure("images")
    rounds = {"rounds": 1 if bench.quick else 3}
    table = bench.compare(
        Entry("asyncload", run_decoder, rounds | {"name": "turbo"}),
        Entry("pillow", run_decoder, rounds | {"name": "pillow"}),
    )
    bench.target("Time / Pillow", table.ratio("asyncload", "pillow", "decode_ms"), "<=", 0.7)
    bench.target("Mean difference, levels", table.figure("asyncload", "difference"), "<", 3)
