"""`asyncload bench URL`: read the user's own files at several levels of concurrency."""

import argparse
import contextlib
import importlib
import importlib.util
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import asyncload
from asyncload._arguments import format_size
from asyncload._cli.arguments import add_source, format_table, open_source
from asyncload._errors import printable, show
from asyncload._machine import cpus
from asyncload._progress import Progress
from asyncload._report.stats import Stats, cache_could_help
from asyncload._sources.records.table import record_tables
from asyncload._sources.source import table_of

_LEVELS = "1,4,16,64,256,1024"
_ENOUGH = 0.9  # of the best rate: more reads in flight than this needs only load the server
_ITEMS = 100_000
_TO_ADD_PIPELINES = 3.0  # seconds in which "auto" decides on more, and they start


class Level(NamedTuple):
    reads: int
    files_per_second: float
    bytes_per_second: float
    stats: Stats


def _levels(text: str) -> list[int]:
    parts = text.split(",")
    if not all(part.strip().isdecimal() and int(part) for part in parts):
        raise argparse.ArgumentTypeError(f"expected positive numbers such as 4,64, got {text!r}")
    return sorted(set(map(int, parts)))


def configure(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add = parser.add_argument
    add("--decode", metavar="MODULE:FUNCTION", help="also measure this item -> sample function")
    add(
        "--plot",
        nargs="?",
        const="asyncload-bench.png",
        metavar="FILE",
        help="draw the table (default: asyncload-bench.png)",
    )
    add("--levels", type=_levels, default=_LEVELS, help=f"reads in flight (default: {_LEVELS})")
    add("--seconds", type=float, default=2.0, help="time to measure each level for (default: 2)")


def run(args: argparse.Namespace) -> int:
    if not 0 < args.seconds < math.inf:
        raise ValueError(f"--seconds must be a positive number, got {args.seconds}")
    if args.plot:
        _check_plot(args.plot)
    decode = _function(args.decode) if args.decode else None
    source = open_source(args)
    unit = "items" if args.saved or args.archives else "files"
    print(f"{len(source):,} {unit} in {show(args.url)}", flush=True)
    runs = len(args.levels) + bool(decode)
    with _no_cache(), Progress("Measuring", "runs", runs, at_once=True) as bar:
        levels = []
        for reads in args.levels:
            levels.append(_measure(source, reads, args.seconds))
            bar.add()
        chosen, decoded = choose(levels), None
        if decode:
            decoded = _measure(source, chosen.reads, args.seconds, decode)
            bar.add()
    print(f"\n{_table(levels, unit)}\n\n{advice(levels, decoded, unit)}")
    if sum(level.stats.samples for level in levels) > len(source):
        print("Files were read more than once, so a cache on the way may flatter these figures.")
    if args.plot:
        _plot(levels, args.plot, unit)
        print(f"Wrote {printable(args.plot)}")
    return 0


def _function(name: str) -> Callable[[bytes], Any]:
    module, _, path = name.partition(":")
    if not module or not path or module.startswith("."):
        raise ValueError(f"--decode takes module:function, such as train:decode, got {name!r}")
    sys.path.insert(0, os.getcwd())  # as `python -m` does, but an installed command does not
    found: Any = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise ValueError(f"--decode: module {module!r} has no function {path!r}")
    return found  # type: ignore[no-any-return]


@contextlib.contextmanager
def _no_cache() -> Iterator[None]:
    folder = os.environ.pop("ASYNCLOAD_CACHE_DIR", None)
    try:
        yield
    finally:
        if folder is not None:
            os.environ["ASYNCLOAD_CACHE_DIR"] = folder


def _measure(
    source: "asyncload.Source",
    reads: int,
    seconds: float,
    decode: Callable[[bytes], Any] | None = None,
) -> Level:
    def byte_count(part: Any) -> int:  # nested, so that workers need not import this module
        if isinstance(part, dict | tuple | list):
            return sum(map(byte_count, part.values() if isinstance(part, dict) else part))
        return len(part) if isinstance(part, bytes) else int(getattr(part, "nbytes", 0))

    def size(item: Any) -> int:
        count = byte_count(item)
        if decode:
            decode(item)
        return count

    # Each run draws its own files, so that it does not find the last run's in a page cache.
    # Records are shuffled as in training, since at random each would cost a whole block.
    random, has_records = np.random.default_rng(), bool(record_tables(table_of(source)))
    if not has_records:
        source = source.subset(np.resize(random.permutation(len(source)), _ITEMS))
    with asyncload.AsyncDataset(
        source,
        size,
        batch_size=min(reads, 32),
        shuffle=has_records,
        seed=int(random.integers(2**63)),
        collate_fn=list,
        io_concurrency=reads,
        shard=False,
    ) as dataset:

        def endless() -> Iterator[list[int]]:
            while True:
                yield from dataset

        batches = endless()
        next(batches)
        _take(batches, seconds / 4)  # what was read while the workers started
        growing = reads > 1 and cpus() > 2 and not has_records
        while growing:
            before = dataset.stats().io_processes
            _take(batches, _TO_ADD_PIPELINES)
            growing = dataset.stats().io_processes > before
        sizes, elapsed = _take(batches, seconds)
        return Level(reads, len(sizes) / elapsed, sum(sizes) / elapsed, dataset.stats())


def _take(batches: Iterator[list[int]], seconds: float) -> tuple[list[int], float]:
    start = time.perf_counter()
    sizes = next(batches)
    while (elapsed := time.perf_counter() - start) < seconds:
        sizes += next(batches)
    return sizes, elapsed


def choose(levels: Sequence[Level]) -> Level:
    """The fewest reads in flight that come near the best rate."""
    best = max(level.files_per_second for level in levels)
    return next(level for level in levels if level.files_per_second >= _ENOUGH * best)


def _table(levels: Sequence[Level], unit: str) -> str:
    rows = [["in flight", f"{unit}/s", "bytes/s", "median read", "99th percentile"]]
    rows[0] += ["retries", "I/O processes"]
    for reads, files, size, stats in levels:
        latencies = (
            f"{seconds * 1e3:,.1f} ms" for seconds in (stats.latency_p50, stats.latency_p99)
        )
        counts = map(str, (stats.retries, stats.io_processes))
        rows.append([str(reads), f"{files:,.1f}", format_size(size), *latencies, *counts])
    return format_table(rows)


def advice(levels: Sequence[Level], decoded: Level | None, unit: str = "files") -> str:
    chosen, settings = choose(levels), ""
    lines = [
        f"Reading gives {chosen.files_per_second:,.0f} {unit}/s with {chosen.reads} in flight."
    ]
    if chosen is levels[-1]:
        lines.append("That was the highest level tried: a higher one in --levels may give more.")
    if throttled := [level.reads for level in levels if level.stats.throttled]:
        lines.append(f"The storage throttled requests from {throttled[0]} in flight.")
    if (pipelines := (decoded or chosen).stats.io_processes) > 1:
        settings = f", io_processes={pipelines}"
    if decoded:
        settings += f", num_workers={decoded.stats.workers}"
        lines.append(f"With decoding it gives {decoded.files_per_second:,.0f} {unit}/s.")
        lines.append(_limit(decoded.stats))
    lines.append(f"Settings: io_concurrency={chosen.reads}{settings}")
    lines.append('Left at "auto", these adapt as training runs. Set them to fix the load instead.')
    return "\n".join(lines)


def _limit(stats: Stats) -> str:
    """What holds a run with decoding back, and the changes that are open to its source."""
    if stats.bottleneck == "decode":
        cache = ", or cache_decoded" if cache_could_help(stats) else ""
        return f"Decoding is the limit: use more cores or a faster decoder{cache}."
    if not cache_could_help(stats):
        return "Storage is the limit, and no cache would beat a local SSD."
    return "Storage is the limit: cache_dir would speed up every epoch but the first."


def _check_plot(path: str) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise ImportError("--plot needs matplotlib: pip install matplotlib")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise ValueError(f"--plot: there is no folder {folder!r}")


def _plot(levels: Sequence[Level], path: str, unit: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.5), layout="constrained")
    rate, latency = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    reads = [level.reads for level in levels]
    rate.plot(reads, [level.files_per_second for level in levels], "o-")
    rate.axvline(choose(levels).reads, color="grey", linestyle=":")
    for name, label in (("latency_p50", "median"), ("latency_p99", "99th percentile")):
        times = [getattr(level.stats, name) * 1e3 for level in levels]
        latency.plot(reads, times, "o-", label=label)
    latency.legend()
    for panel, label in ((rate, f"{unit}/s"), (latency, "ms a read")):
        panel.set(xscale="log", xlabel="reads in flight", ylabel=label, ylim=(0, None))
        panel.set_xticks(reads, list(map(str, reads)))
        panel.minorticks_off()
    figure.savefig(path)
