"""The rate over HTTPS as cores are added, beside the best peer at its best setting.

The peers are swept once, and the sweep is kept with the results. A count of cores that has no
sweep of its own takes the workers for each core that won on the next larger one.
"""

import dataclasses
import math
import os

from benchmarks import data
from benchmarks.harness.bench import LINK, Bench, Entry
from benchmarks.harness.many_cores import slowdown_for
from benchmarks.suites.common import IMAGES, SMALL, rate

COUNTS = (2, 4, 8, 16)
_SWEPT = (4, 16)
_WORKERS_A_CORE = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8)
_CONTENDER = 0.85  # of the best rate; on many cores runs are long, so only these are tuned
_FULL_SERVER = 0.9
_LONG_BATCHES = ("volumes", "quarter-volumes")


@dataclasses.dataclass
class _Peer:
    loader: str
    first_try: float  # workers a core
    options: dict = dataclasses.field(default_factory=dict)


_GATHER, _DOWNLOADS = "dataloader-gather", {"max_concurrent_downloads": 64}
_SMALL_PEERS = {
    _GATHER: _Peer("gather", 3),
    "litdata": _Peer("litdata", 4, _DOWNLOADS),
    "grain": _Peer("grain", 2, {"threads": 64}),
}
_IMAGE_PEERS = {
    _GATHER: _Peer("gather", 1),
    "litdata": _Peer("litdata", 2, _DOWNLOADS),
    "grain": _Peer("grain", 1, {"threads": 16}),
}
# For large files: I/O processes, and reads in flight in all.
_BY_HAND = ((12, 144), (12, 72))


def _entry(bench: Bench, who: str, job: dict, cores: int, loader="ours", **options) -> Entry:
    slowdown = slowdown_for(cores)
    windows = [5, 2, 0] if job["bucket"] in _LONG_BATCHES else [3, 3, 1]
    options |= {"windows": [1 / slowdown] * 3 if bench.quick else windows, "cores": cores}
    link = {"latency_ms": LINK["latency_ms"] * slowdown, "stream_mbps": 80 / slowdown}
    link["processes"] = max(1, min(cores, len(os.sched_getaffinity(0)) // 2))
    shared = {"link": link, "https": True, "env": {"PYTHON_CPU_COUNT": str(cores)}, "timeout": 450}
    entry = rate(bench, f"{who}, {cores} cores", job, loader, options, **shared)
    entry.function = "benchmarks.trials:race"
    del entry.arguments["seconds"]
    return entry


def _peer(bench: Bench, name: str, peer: _Peer, job: dict, cores: int, a_core: float) -> Entry:
    entry = _entry(bench, name, job, cores, peer.loader)
    entry.sweep = [{"workers": math.ceil(a_core * cores), **peer.options}]
    return entry


def _best_try(tries: list[dict]) -> dict:
    return max(tries, key=lambda attempt: attempt["rate"])


def _sweep(bench: Bench, job: dict, peers: dict[str, _Peer], cores: int) -> None:
    """Step each peer's workers up or down, until its best count has a slower one on each side."""
    fewer = [int(count) for count in bench.sweeps if int(count) < cores]
    earlier, tries = bench.sweeps[str(max(fewer))] if fewer else [], []

    def run(name: str, a_core: float) -> None:
        entry = _peer(bench, name, peers[name], job, cores, a_core)
        entry.arguments["windows"] = [each / 3 for each in entry.arguments["windows"][:2]] + [0]
        result = {"rate": 0} | bench.run(entry, entry.sweep[0])
        kept = {key: result[key] for key in ("rate", "error", "server_use") if key in result}
        tries.append({"peer": name, "workers_a_core": a_core, **kept})

    def untried(name: str) -> list[float]:
        own = [attempt for attempt in tries if attempt["peer"] == name]
        best = _best_try(own)
        if cores > _SWEPT[0] and best["rate"] < _CONTENDER * _best_try(tries)["rate"]:
            return []
        at = _WORKERS_A_CORE.index(best["workers_a_core"])
        near = {*_WORKERS_A_CORE[max(0, at - 1) : at + 2]}
        return sorted(near - {attempt["workers_a_core"] for attempt in own})

    for name, peer in peers.items():
        known = [attempt for attempt in earlier if attempt["peer"] == name]
        run(name, _best_try(known)["workers_a_core"] if known else peer.first_try)
    for name in () if bench.quick else peers:
        while waiting := untried(name):
            run(name, waiting[-1])
    bench.sweeps[str(cores)] = tries


def _race(bench: Bench, job: dict, peers: dict[str, _Peer], counts: tuple) -> dict[int, float]:
    """Our rate over the best peer's, for each count of cores. Rows of other counts are kept."""
    for cores in (count for count in counts if count in bench.cores):
        if bench.sweep_only:
            _sweep(bench, job, peers, cores)
            continue
        entries = [_entry(bench, "asyncload", job, cores)]
        if not any(int(count) >= cores for count in bench.sweeps):
            _sweep(bench, job, peers, min(count for count in _SWEPT if count >= cores))
        swept = min(int(count) for count in bench.sweeps if int(count) >= cores)
        best = _best_try(bench.sweeps[str(swept)])
        name = best["peer"]
        entries.append(_peer(bench, name, peers[name], job, cores, best["workers_a_core"]))
        bench.compare(*entries, turns=5)
    fresh = {row.get("cores") for row in bench.rows.values()}
    kept = {n: r for n, r in bench.earlier.items() if "cores" in r and r["cores"] not in fresh}
    rows = sorted((kept | bench.rows).items(), key=lambda item: item[1].get("cores", 0))
    bench.rows.clear()
    bench.rows.update(rows)
    return {
        row["cores"]: bench.rows.ratio(f"asyncload, {row['cores']} cores", name)
        for name, row in rows
        if "cores" in row and not name.startswith("asyncload")
    }


def _judge(bench: Bench, ratios: dict[int, float], on_most: float, at_first: float = 0) -> None:
    if at_first and 16 in ratios:
        ours, peer = (name for name, row in bench.rows.items() if row.get("cores") == 16)
        ratio = bench.rows.ratio(ours, peer, "first_rate")
        bench.target("First seconds / best peer, 16 cores", ratio, ">=", at_first)
    for cores, ratio in ratios.items():
        bench.target(f"Rate / best peer, {cores} cores", ratio, ">=", on_most if cores == 16 else 1)
    uses = [row["server_use"] for row in bench.rows.values() if "server_use" in row]
    bench.target("The server's use of its cores", max(uses, default=math.nan), "<", _FULL_SERVER)
    if known := [f"{ratio:.2f} on {n}" for n, ratio in ratios.items() if math.isfinite(ratio)]:
        emulated = [n for n in ratios if bench.rows[f"asyncload, {n} cores"]["slowdown_factor"] > 1]
        kind = "emulated cores" if emulated else "cores"
        bench.notes.append(f"asyncload's rate over the best peer's: {', '.join(known)} {kind}.")
    if tries := bench.sweeps.get("16"):
        shares = {t["peer"]: t["rate"] for t in sorted(tries, key=lambda t: t["rate"])}
        best = _best_try(tries)
        others = [f"{n} {r / best['rate']:.2f}" for n, r in shares.items() if n != best["peer"]]
        bench.notes.append(
            f"The other peers' share of the best one's rate, in the sweep on 16 cores: "
            f"{', '.join(others)}."
        )


def small(bench: Bench) -> None:
    _judge(bench, _race(bench, SMALL, _SMALL_PEERS, COUNTS), 2, 1.2)


def images(bench: Bench) -> None:
    job = IMAGES | {"decode": "turbo"}
    ratios = _race(bench, job, _IMAGE_PEERS, COUNTS)
    _judge(bench, ratios, 1.15, 1)
    if 16 in ratios:
        limit = Entry("limit", "benchmarks.trials:limit", {"job": job, "seconds": 1})
        a_core = bench.run(limit, {})["rate"] / len(os.sched_getaffinity(0))
        share = bench.rows.figure("asyncload, 16 cores") / (16 * a_core)
        bench.target("Rate / decoding limit, 16 cores", share, ">=", 0.9)


def large(bench: Bench) -> None:
    # Slowed fourteenfold, a round of whole volumes takes half a minute and 16 GB for each peer.
    bucket = "volumes" if slowdown_for(16) == 1 else "quarter-volumes"
    job = {"bucket": bucket, "decode": "patch", "batch_size": 7}
    auto, fixed = (_entry(bench, who, job, 16) for who in ("asyncload", "fixed by hand"))
    fixed.sweep = [
        {"io_processes": count, "io_concurrency": reads, "num_workers": 15, "prefetch_bytes": "3GB"}
        for count, reads in _BY_HAND
    ]
    rows, size = bench.compare(auto, fixed, turns=5), data.FILES[bucket].mean_size()
    for row in rows.values():
        if "rate" in row:
            row["megabytes_per_second"] = row["rate"] * size / 1e6
    bench.target("Rate / with settings fixed by hand", rows.ratio(auto.name, fixed.name), ">=", 0.9)
