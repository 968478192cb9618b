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


def slope(points: list[tuple[float, float]]) -> float:
    """The rate of a running total, from `(time, total)` pairs, by least squares.

    A burst at either end of the window hardly moves it, as it would the total over the time.
    """
    times, totals = np.array(points, float).T
    grid = np.linspace(times[0], times[-1], 1000)
    return float(np.polyfit(grid - grid[0], np.interp(grid, times, totals), 1)[0])


def window(
    loader: str,
    settings: dict,
    warm_up: int,
    seconds: float,
    count: Callable[[dict], list],
    supplied: Callable[[], float],
) -> tuple[dict, np.ndarray, float]:
    """Take `warm_up` batches, save the state for `resume`, and take batches for `seconds`.

    `count` gives a batch's samples, and whatever else is wanted. `supplied` is a running total of
    the loader's input. Returns the figures, and the rate of each count and of the input.
    """
    build = pkgutil.resolve_name(loader)(**settings)
    begun = time.perf_counter()
    batches, get_state = build(None)
    next(batches)
    first = time.perf_counter()
    for _ in itertools.islice(batches, warm_up - 1):
        pass
    _CHECKPOINT.write_bytes(pickle.dumps([get_state(), _digest(next(batches))]))
    cpu_before, times, counts = meter.cpu_seconds(), [time.perf_counter()], []
    with meter.sampled(lambda: (time.perf_counter(), supplied()), 0.2) as inputs:
        while times[-1] < times[0] + seconds:
            counts.append(count(next(batches)))
            times.append(time.perf_counter())
    cpu, sums = meter.cpu_seconds() - cpu_before, np.sum(counts, axis=0, dtype=float)
    rate = slope([*zip(times, np.cumsum([0, *(each[0] for each in counts)]), strict=True)])
    figures = {
        "rate": rate,
        "first_batch": first - begun,
        "longest_wait": float(np.diff(times).max()),
        "cores_used": cpu.total() / (times[-1] - times[0]),
        "pss_mb": meter.pss_mb(),
    }
    return figures, sums * rate / sums[0], slope(inputs)


def resume(loader: str, warm_up: int, seconds: float, **settings) -> dict:
    """Go on from the state that `window` saved last. It takes that trial's arguments."""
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
