"""`asyncload demo`: one epoch of JPEGs from a slow endpoint on loopback, loaded three ways."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import asyncload
from asyncload._cli import demo_images
from asyncload._cli.arguments import format_table
from asyncload._errors import AsyncloadError
from asyncload._lab.slow_s3 import SlowS3, no_account
from asyncload._progress import Progress

_BATCH = 32
_TORCH_WORKERS = 8
_LATENCY_MS = 30
_LINK_MBPS = 25


class _Epoch(NamedTuple):
    name: str
    seconds: float
    first_batch: float
    fetched: int
    checksums: list[int]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", type=int, default=2048, metavar="N", help="default 2048")


def run(args: argparse.Namespace) -> int:
    if args.images < 1:
        raise ValueError(f"--images must be at least 1, got {args.images}")
    print(
        f"Serving {args.images:,} JPEGs from an S3 endpoint on this machine, slowed to "
        f"{_LATENCY_MS} ms a request and {_LINK_MBPS} MB/s.",
        flush=True,
    )
    with tempfile.TemporaryDirectory(prefix="asyncload-demo-") as folder, no_account():
        epochs = list(_run_loaders(Path(folder), args.images))
    if any(epoch.checksums != epochs[0].checksums for epoch in epochs):
        raise AsyncloadError("the loaders delivered different images")
    rows = [
        [
            epoch.name,
            f"{epoch.seconds:.1f} s",
            f"{epoch.first_batch:.2f} s",
            f"{args.images / epoch.seconds:,.0f}",
            f"{epochs[0].seconds / epoch.seconds:.1f}x",
            f"{epoch.fetched:,}",
        ]
        for epoch in epochs
    ]
    head = ["", "epoch", "first batch", "images/s", "speed", "requests"]
    print(f"\n{format_table([head, *rows])}\n")
    print("All three delivered the same images. Times include starting the loader.")
    print("To measure your own storage: asyncload bench URL")
    return 0


def _run_loaders(folder: Path, count: int) -> Iterator[_Epoch]:
    from torch.utils.data import DataLoader

    keys = demo_images.generate(folder / "s3", count)
    with SlowS3(folder / "s3", latency_ms=_LATENCY_MS, total_mbps=_LINK_MBPS) as server:
        with warnings.catch_warnings():
            # More workers than cores is how DataLoader hides latency, but it warns of that.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            objects: Any = demo_images.Objects(server.url, keys)
            loader = DataLoader(objects, _BATCH, shuffle=True, num_workers=_TORCH_WORKERS)
            epoch = _epoch(f"DataLoader, {_TORCH_WORKERS} workers", loader, server, count)
        yield epoch
        for name in ("asyncload, cold", "asyncload, cached"):
            with asyncload.AsyncDataset(
                f"s3://{demo_images.BUCKET}/*.jpg",
                demo_images.decode,
                batch_size=_BATCH,
                shuffle=True,
                shard=False,
                cache_dir=folder / "cache",
                storage_options=server.storage_options,
            ) as dataset:
                yield _epoch(name, dataset, server, count)


def _epoch(name: str, batches: Iterable[Any], server: SlowS3, count: int) -> _Epoch:
    server.reset()
    start, first = time.perf_counter(), 0.0
    checksums: list[int] = []
    with Progress(f"{name:<21}", "images", count, at_once=True) as bar:
        for batch in batches:
            first = first or time.perf_counter() - start
            checksums += batch.numpy().sum(axis=(1, 2, 3)).tolist()
            bar.add(len(batch))
    seconds = time.perf_counter() - start
    return _Epoch(name, seconds, first, server.stats()["get"], sorted(checksums))
