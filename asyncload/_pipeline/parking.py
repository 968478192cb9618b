"""How many samples to start in workers whose program reads for itself and waits meanwhile.

Python that runs between two decodes finds the CPU's caches cold, and costs several times as much.
So samples start in bursts, and their requests, reads and replies travel together.
"""

import math

from asyncload._pipeline.sizing import power_of_two

_FIRST_CHUNK = 4
_TASK_BYTES = 4_000_000
_TASK_SECONDS = 0.07
_LEAST_BURST = 12
_MOST_BURST = 48
_BURST_SECONDS = 0.2


def parked_chunk(seconds_each: float | None, bytes_each: float, batch: int, workers: int) -> int:
    """The samples in a task. They all hold their memory until the last of them is done."""
    if seconds_each is None:
        return _FIRST_CHUNK
    fit = max(_FIRST_CHUNK, power_of_two(_TASK_BYTES / (bytes_each + 1)))
    brief = power_of_two(_TASK_SECONDS / max(seconds_each, 1e-7))
    return min(fit, brief, math.ceil(batch / max(1, workers)))


def samples_to_park(seconds_each: float | None, waited_each: float | None, chunk: int) -> float:
    """How many keep one worker busy, even if storage becomes twice as slow."""
    if seconds_each is None or waited_each is None:
        return 4 * chunk
    return chunk + 2 * waited_each / max(seconds_each, 1e-6)


def levels(allowed: int, enough: float | None, seconds_each: float | None) -> tuple[float, float]:
    """Below how many samples in progress to start more, and up to how many.

    `allowed` keeps the reads in flight at their limit. `enough` keeps workers busy, if they are.
    """
    low = max(allowed - _LEAST_BURST, allowed / 2)
    if enough is None or not seconds_each or not allowed:
        return low, allowed
    low = min(low, enough)
    return low, low + min(_MOST_BURST, allowed, max(_LEAST_BURST, _BURST_SECONDS / seconds_each))
