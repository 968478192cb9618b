"""Entries that several suites use."""

import tempfile
from collections.abc import Callable
from dataclasses import replace

from benchmarks import data
from benchmarks.harness.bench import Bench, Entry, Rows

SMALL = {"bucket": "small", "decode": "raw"}
IMAGES = {"bucket": "images", "decode": "pillow"}
HUGGING_FACE = {
    "HF_ENDPOINT": "http://127.0.0.1:9",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HOME": str(data.ROOT.parent / "hugging-face"),
    "TOKENIZERS_PARALLELISM": "false",
}


def rate(bench: Bench, name: str, job: dict, loader="ours", options=None, **entry) -> Entry:
    """An entry that measures the steady rate of one of `benchmarks.loaders`."""
    data.ensure(job["bucket"])
    arguments = {"job": job, "loader": loader, "seconds": bench.seconds, **(options or {})}
    entry.setdefault("peer", loader not in ("ours", "wrapped", "paths"))
    return Entry(name, "benchmarks.trials:throughput", arguments, **entry)


def limit(bench: Bench, job: dict) -> Entry:
    arguments = {"job": job, "seconds": bench.seconds / 3}
    return Entry("limit", "benchmarks.trials:limit", arguments)


def workers(*counts: int) -> list[dict]:
    return [{"workers": count} for count in counts]


def scratch() -> tempfile.TemporaryDirectory:
    """A temporary folder on the checkout's disk, since /tmp may be memory."""
    return tempfile.TemporaryDirectory(prefix="scratch-", dir=data.ROOT.parent)


def run_cached(**arguments) -> dict:
    from benchmarks import trials

    with scratch() as folder:
        return trials.throughput(cache_dir=folder, **arguments)


def stream_race(
    bench: Bench, measure: Callable, ours: Callable, peers: dict, *more: Entry, env: dict, **timing
) -> Rows:
    """Five turns of `measure` and a resume. `peers` gives a name's function and its sweep.

    A peer is swept once, with half the window, and the sweep is kept with the results.
    """

    def entry(name: str, loader: Callable, **changes) -> Entry:
        arguments = {"loader": f"{loader.__module__}:{loader.__name__}", **timing, **changes}
        timeout = 120 + timing["seconds"]
        return Entry(name, measure, arguments, peer=loader is not ours, env=env, timeout=timeout)

    entries = [entry("asyncload", ours)]
    for name, (loader, sweep) in peers.items():
        if bench.sweep_only or not (name in bench.sweeps or bench.quick or bench.only):
            short = entry(name, loader, seconds=timing["seconds"] / 2)
            bench.sweeps[name] = [[bench.run(short, each).get("rate", 0), each] for each in sweep]
        _, best = max(bench.sweeps.get(name, [[0, sweep[0]]]), key=lambda tried: tried[0])
        entries.append(replace(entry(name, loader), sweep=[best]))
    if bench.sweep_only:
        bench.rows.update(bench.earlier)
    else:
        resumed = [replace(each, then="benchmarks.stream_trials:resume") for each in entries]
        bench.compare(*resumed, *more, turns=5)
    best = max(peers, key=lambda name: bench.rows.get(name, {}).get("rate", 0))
    bench.target(f"Rate / best peer ({best})", bench.rows.ratio("asyncload", best), ">=", 1)
    return bench.rows
