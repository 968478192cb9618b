"""What the cache costs to fill, and what it gives back."""

from benchmarks import data
from benchmarks.harness.bench import Bench
from benchmarks.suites.common import SMALL, rate, run_cached, workers


def fill(bench: Bench) -> None:
    part = SMALL | {"count": 2_000 if bench.quick else 20_000}
    filling = rate(bench, "asyncload, filling", SMALL)
    warm = rate(bench, "asyncload, warm", part, options={"skip_epochs": 1})
    unchecked = {"skip_epochs": 1, "cache_validate": "run"}
    once = rate(bench, 'asyncload, warm, cache_validate="run"', part, options=unchecked)
    filling.function = warm.function = once.function = run_cached
    local = SMALL | {"root": str(data.ROOT)}
    rows = bench.compare(
        rate(bench, "asyncload, no cache", SMALL),
        filling,
        warm,
        once,
        rate(bench, "dataloader, local disk", local, "paths", sweep=workers(2, 0, 4)),
        turns=5,
    )
    bench.target("Filling / no cache", rows.ratio(filling.name, "asyncload, no cache"), ">=", 0.7)
    bench.target("Warm / local disk", rows.ratio(warm.name, "dataloader, local disk"), ">=", 0.75)
