"""Trials of loaders that have no epochs: a window after a warm-up, and a resume in a new process.

A contestant is named as `module:function`. The function imports what it needs, and returns one that
takes a state or `None`, builds the loader, and gives its batches and a function to get its state.
"""

import itertools
import pickle
import pkgutil
import time
from collections.abc import Callable

import numpy as np
import xxhash

from benchmarks import data
from benchmarks.harness import meter

_CHECKPOINT = data.ROOT.parent / "checkpoint.pickle"


def _digest(batch: dict) -> str:
    first = batch["input_ids" if "input_ids" in batch else "audio"]
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(first))


def window(
    loader: str,
    settings: dict,
    warm_up: int,
    seconds: float,
    count: Callable[[dict], list],
    supplied: Callable[[], float],
) -> tuple[dict, np.ndarray, float]:
    """Take `warm_up` batches, save the state for `resume`, and take batches for `seconds`.

    Returns the figures, the sums of `count(batch)` in the window, and how far `supplied()` rose
    in it. The first of the counts is the batch's samples.
    """
    build = pkgutil.resolve_name(loader)(**settings)
    begun = time.perf_counter()
    batches, get_state = build(None)
    next(batches)
    first = time.perf_counter()
    for _ in itertools.islice(batches, warm_up - 1):
        pass
    _CHECKPOINT.write_bytes(pickle.dumps([get_state(), _digest(next(batches))]))
    # DataLoader's workers answer in bursts, a batch each, so the window is of whole rounds.
    burst, counts = max(1, settings.get("workers", 1)), []
    cpu_before, before, start = meter.cpu_seconds(), supplied(), time.perf_counter()
    while time.perf_counter() < start + seconds:
        counts += map(count, itertools.islice(batches, burst))
    end, after, cpu = time.perf_counter(), supplied(), meter.cpu_seconds() - cpu_before
    sums = np.sum(counts, axis=0, dtype=float)
    figures = {
        "rate": float(sums[0] / (end - start)),
        "first_batch": first - begun,
        "cpu_us": float(cpu.total() / sums[0] * 1e6),
        "pss_mb": meter.pss_mb(),
    }
    return figures, sums, after - before


def resume(loader: str, warm_up: int, seconds: float, **settings) -> dict:
    """Go on from the state that `window` saved last."""
    state, expected = pickle.loads(_CHECKPOINT.read_bytes())
    _CHECKPOINT.unlink()
    build = pkgutil.resolve_name(loader)(**settings)
    begun = time.perf_counter()
    batches, _ = build(state)
    batch = next(batches)
    return {"resume": time.perf_counter() - begun, "same_batch": _digest(batch) == expected}


def resumable(loader, state: dict | None) -> tuple:
    """For a loader with `state_dict` and `load_state_dict`."""
    if state:
        loader.load_state_dict(state)
    return iter(loader), loader.state_dict
