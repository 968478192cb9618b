"""Entries that several suites use."""

import tempfile

from benchmarks import data
from benchmarks.harness.bench import Bench, Entry

SMALL = {"bucket": "small", "decode": "raw"}
IMAGES = {"bucket": "images", "decode": "pillow"}


def rate(bench: Bench, name: str, job: dict, loader="ours", options=None, **entry) -> Entry:
    """An entry that measures the steady rate of one of `benchmarks.loaders`."""
    data.ensure(job["bucket"])
    arguments = {"job": job, "loader": loader, "seconds": bench.seconds, **(options or {})}
    entry.setdefault("peer", loader not in ("ours", "wrapped", "paths"))
    return Entry(name, "benchmarks.trials:throughput", arguments, **entry)


def limit(bench: Bench, job: dict, link_mbps: float = 0) -> Entry:
    arguments = {"job": job, "seconds": bench.seconds / 3, "link_mbps": link_mbps}
    return Entry("limit", "benchmarks.trials:limit", arguments)


def workers(*counts: int) -> list[dict]:
    return [{"workers": count} for count in counts]


def scratch() -> tempfile.TemporaryDirectory:
    """A temporary folder on the checkout's disk, since /tmp may be memory."""
    return tempfile.TemporaryDirectory(prefix="scratch-", dir=data.ROOT.parent)


def run_cached(**arguments) -> dict:
    from benchmarks.trials import throughput

    with scratch() as folder:
        return throughput(cache_dir=folder, **arguments)
