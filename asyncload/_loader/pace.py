"""How fast a pipeline works, for dealing among machines that differ."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low

from asyncload._ipc.protocol import Delivery

_STEPS_KEPT = 8  # their median is not moved by a first step that had to import a library
_SECONDS_AHEAD = 1.0  # covers a training step, during which nothing is dealt, and the network
_MIN_SECONDS = 1e-4  # no pipeline makes steps faster, however cheap its samples


class Pace:
    """Goes by the workers' own time. The rate of deliveries would only show what was dealt."""

    def __init__(self) -> None:
        self.seconds: float | None = None  # for each step, when all its workers are busy
        self.steps_ahead: int | None = None  # enough to keep them so
        self._seconds: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._latencies: deque[float] = deque(maxlen=_STEPS_KEPT)

    def record(self, delivery: Delivery) -> None:
        reading = max(0.0, delivery.read_at - delivery.admitted_at)
        self._seconds.append(max(_MIN_SECONDS, delivery.busy / max(1, delivery.workers)))
        self._latencies.append(2 * reading + delivery.busy)
        self.seconds = median_low(self._seconds)
        ahead = _SECONDS_AHEAD + median_low(self._latencies)
        self.steps_ahead = math.ceil(ahead / self.seconds)


def seconds_a_step(paces: Sequence[Pace | None]) -> list[float]:
    """Each one's own figure. One that has none yet is taken to be like the others."""
    known = [pace.seconds if pace else None for pace in paces]
    usual = median_low([*filter(None, known)] or [1.0])
    return [seconds or usual for seconds in known]
