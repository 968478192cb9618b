"""What opening a cache and looking up an entry cost as it grows.

python -m benchmarks.cache_index
"""

import json
import random
import statistics
import tempfile
import time

from asyncload._cache.layout import CacheEntry, named_key
from asyncload._cache.store import Cache

LIMIT = 64 * 10**9
PAYLOAD = bytes(64)
LOOKUPS = 2000


def fail(text):
    raise RuntimeError(text)


def fill(folder, count):
    cache = Cache([folder], LIMIT, fail)
    for first in range(0, count, 10_000):
        names = range(first, min(first + 10_000, count))
        cache.add([CacheEntry(named_key(str(n)), "v", [PAYLOAD], len(PAYLOAD)) for n in names])
    cache.close()


def trial(folder, count, rng):
    """Microseconds to open and get one entry, for each further hit, and for each miss."""
    present = [str(rng.randrange(count)) for _ in range(LOOKUPS)]
    absent = [f"no {name}" for name in present]
    started = time.perf_counter()
    cache = Cache([folder], LIMIT, fail)
    first = cache.get(present[0], "v")
    opened = time.perf_counter()
    hits = [cache.get(name, "v") for name in present]
    hit = time.perf_counter()
    misses = [cache.get(name, "v") for name in absent]
    missed = time.perf_counter()
    cache.close()
    if {first, *hits} != {PAYLOAD} or any(misses):
        fail("the cache gave a wrong answer")
    return {
        "open_us": (opened - started) * 1e6,
        "lookup_us": (hit - opened) * 1e6 / LOOKUPS,
        "miss_us": (missed - hit) * 1e6 / LOOKUPS,
    }


def measure(counts=(100_000, 1_000_000), trials=21) -> dict:
    """Medians of alternating trials, with the files in the page cache."""
    rng = random.Random(0)
    results = {count: [] for count in counts}
    with tempfile.TemporaryDirectory() as root:
        for count in counts:
            fill(f"{root}/{count}", count)
        for _ in range(trials):
            for count in counts:
                results[count].append(trial(f"{root}/{count}", count, rng))
    medians = {
        str(count): {name: statistics.median(row[name] for row in rows) for name in rows[0]}
        for count, rows in results.items()
    }
    small, large = medians[str(counts[0])], medians[str(counts[-1])]
    ratios = {name.replace("_us", "_ratio"): large[name] / small[name] for name in small}
    return {"entries": medians, **ratios}


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
