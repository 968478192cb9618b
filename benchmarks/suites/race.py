"""asyncload at its defaults against every other loader at the best of a sweep."""

from benchmarks import data
from benchmarks.harness.bench import Bench, Entry
from benchmarks.suites.common import IMAGES, SMALL, limit, rate, workers

BOTO_2, BOTO_32, GATHER = "dataloader-boto3-2", "dataloader-boto3-32", "dataloader-gather"
TAR = "webdataset (tar)"
_LOADERS = {
    BOTO_2: "boto",
    BOTO_32: "boto",
    GATHER: "gather",
    "spdl-threads": "spdl",
    "spdl-subprocess": "spdl",
    "litdata": "litdata",
    "grain": "grain",
    "s3-connector": "connector",
    TAR: "webdataset",
}
_SWEEPS = {
    "small": {
        BOTO_2: workers(2),
        BOTO_32: workers(32),
        GATHER: workers(8, 4, 16),
        "spdl-threads": [{"gathers": 6, "threads": 1}, {"reads": 128, "threads": 1}],
        "spdl-subprocess": [{"gathers": n, "threads": 1, "subprocess": True} for n in (6, 12)],
        "litdata": [{"workers": n, "max_concurrent_downloads": 64} for n in (8, 4)],
        "grain": [{"threads": 128}, {"threads": 64, "workers": 2}],
        "s3-connector": workers(32, 16),
        TAR: workers(2, 4),
    },
    "images": {
        BOTO_2: workers(2),
        BOTO_32: workers(32),
        GATHER: workers(4, 3, 2),
        "spdl-threads": [{"gathers": 2, "threads": 3}, {"reads": 32, "threads": 2}],
        "spdl-subprocess": [{"gathers": 2, "threads": n, "subprocess": True} for n in (2, 4)],
        "litdata": [{"workers": n, "max_concurrent_downloads": 64} for n in (4, 2)],
        "grain": [{"threads": 32}, {"threads": 16, "workers": 2}],
        "s3-connector": workers(24, 16),
        TAR: workers(2, 3),
    },
}


def _everyone(bench: Bench, job: dict, **entry) -> list[Entry]:
    sweeps = _SWEEPS[job["bucket"]]
    data.ensure(f"{job['bucket']}-tar")
    peers = [rate(bench, n, job, _LOADERS[n], sweep=s, **entry) for n, s in sweeps.items()]
    return [rate(bench, "asyncload", job, **entry), *peers]


def _ranked(rows: dict) -> list[str]:
    """The peers that read loose files, fastest first."""
    names = [name for name in _LOADERS if name != TAR and "rate" in rows.get(name, {})]
    return sorted(names, key=lambda name: -rows[name]["rate"])


def _best(rows: dict) -> str:
    return next(iter(_ranked(rows)), "the best peer")


def small(bench: Bench) -> None:
    rows = bench.compare(*_everyone(bench, SMALL), limit(bench, SMALL))
    best = _best(rows)
    bench.target(f"Rate / {GATHER}", rows.ratio("asyncload", GATHER), ">=", 1.5)
    bench.target(f"Rate / best peer ({best})", rows.ratio("asyncload", best), ">=", 2.2)
    bench.target("CPU a sample / that peer's", rows.ratio("asyncload", best, "cpu_us"), "<=", 1 / 3)


def images(bench: Bench) -> None:
    rows = bench.compare(*_everyone(bench, IMAGES), limit(bench, IMAGES))
    best = _best(rows)
    bench.target(f"Rate / {GATHER}", rows.ratio("asyncload", GATHER), ">=", 1)
    bench.target(f"Rate / {BOTO_2}", rows.ratio("asyncload", BOTO_2), ">=", 8)
    bench.target(f"Rate / best peer ({best})", rows.ratio("asyncload", best), ">=", 1.2)
    bench.target("Rate / limit", rows.ratio("asyncload", "limit"), ">=", 0.88)
    for peer in (BOTO_2, BOTO_32):
        bench.target(f"First batch / {peer}", rows.ratio("asyncload", peer, "first_batch"), "<", 1)
    bench.target(f"PSS / best peer ({best})", rows.ratio("asyncload", best, "pss_mb"), "<=", 1)
