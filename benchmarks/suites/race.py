"""asyncload at its defaults against every other loader at the best of a sweep."""

import contextlib
import math
from pathlib import Path

from asyncload._lab.slow_s3 import SlowS3
from benchmarks import data
from benchmarks.harness.bench import LINK, Bench, Entry
from benchmarks.suites.common import IMAGES, SMALL, limit, rate, scratch, workers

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
    "large": {
        BOTO_2: workers(2),
        GATHER: workers(2, 4),
        "spdl-threads": [{"reads": 12}],
        "litdata": workers(2),
        "grain": [{"threads": 12}],
        "s3-connector": workers(4, 8),
    },
}


def _everyone(bench: Bench, job: dict, **entry) -> list[Entry]:
    sweeps = _SWEEPS[job["bucket"]]
    if TAR in sweeps:
        data.ensure(f"{job['bucket']}-tar")
    peers = [rate(bench, n, job, _LOADERS[n], sweep=s, **entry) for n, s in sweeps.items()]
    return [rate(bench, "asyncload", job, **entry), *peers]


def _ranked(rows: dict) -> list[str]:
    """The peers that read loose files, fastest first."""
    names = [name for name in _LOADERS if name != TAR and "rate" in rows.get(name, {})]
    return sorted(names, key=lambda name: -rows[name]["rate"])


def _best(rows: dict) -> str:
    return next(iter(_ranked(rows)), "the best peer")


def leaders(bench: Bench, job: dict, count: int, suffix: str = "", **entry) -> list[Entry]:
    """The fastest peers of the plain race on this bucket, at the settings that won there."""
    rows = bench.results.get(job["bucket"], {}).get("rows", {})
    sweeps = {name: [rows[name]["settings"]] for name in _ranked(rows)[:count]}
    sweeps = sweeps or {GATHER: _SWEEPS[job["bucket"]][GATHER]}
    return [rate(bench, n + suffix, job, _LOADERS[n], sweep=s, **entry) for n, s in sweeps.items()]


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


def images_decoder(bench: Bench) -> None:
    job = IMAGES | {"decode": "turbo"}
    (pillow,) = leaders(bench, IMAGES, 1, ", Pillow")
    rows = bench.compare(
        rate(bench, "asyncload", job), pillow, *leaders(bench, job, 2), limit(bench, job)
    )
    bench.target(f"Rate / {pillow.name}", rows.ratio("asyncload", pillow.name), ">=", 1.8)


def large(bench: Bench) -> None:
    job = {"bucket": "large", "decode": "strided", "batch_size": 8}
    ours, *peers = _everyone(bench, job, link={"total_mbps": 400})
    for peer in peers:
        peer.once = True
    rows = bench.compare(ours, *peers, limit(bench, job, 400))
    for row in rows.values():
        if "rate" in row:
            row["megabytes_per_second"] = row["rate"] * data.FILES["large"].mean_size() / 1e6
    share = rows.figure("asyncload", "megabytes_per_second") / 400
    bench.target("Share of the link", share, ">=", 0.9)


def _elsewhere(bench: Bench, job: dict, env: dict) -> float:
    """Race the leading peers on another server, and return our rate over the best of theirs."""
    rows = bench.compare(rate(bench, "asyncload", job, env=env), *leaders(bench, job, 2, env=env))
    ratio = rows.ratio("asyncload", _best(rows))
    if math.isfinite(ratio):
        bench.notes.append(f"asyncload runs at {ratio:.2f} times the rate of {_best(rows)}.")
    return ratio


@contextlib.contextmanager
def _https():
    import trustme

    with scratch() as folder:
        authority, trusted, pem = trustme.CA(), f"{folder}/ca.pem", f"{folder}/server.pem"
        authority.cert_pem.write_to_path(trusted)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        env = {"AWS_CA_BUNDLE": trusted, "SSL_CERT_FILE": trusted}
        with SlowS3(data.ROOT, pem=Path(pem), **LINK) as server:
            yield env | {"AWS_ENDPOINT_URL": server.url}


def small_https(bench: Bench) -> None:
    with _https() as env:
        bench.target("Rate / best peer", _elsewhere(bench, SMALL, env), ">=", 1.5)


def images_https(bench: Bench) -> None:
    with _https() as env:
        _elsewhere(bench, IMAGES, env)


def _on_minio(bench: Bench, job: dict) -> None:
    from benchmarks.harness.minio import OBJECTS, minio_with

    with minio_with(data.ensure(job["bucket"])) as env:
        _elsewhere(bench, job | {"count": OBJECTS}, env)


def small_minio(bench: Bench) -> None:
    _on_minio(bench, SMALL)


def images_minio(bench: Bench) -> None:
    _on_minio(bench, IMAGES)
