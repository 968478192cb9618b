"""The training process's record of what it waited for."""

import time
from collections import deque
from typing import Any

from asyncload._ipc.protocol import Delivery
from asyncload._report.trace import EVENTS_KEPT, Event


class Waits:
    """Totals of the time inside `next()`, by cause, and the latest waits for the trace."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self._causes = dict.fromkeys(("startup", "storage", "decode", "sampler"), 0.0)
        self._samples = self._batches = 0
        self._seconds = self._first = self._longest = self._last = 0.0

    def record(self, delivery: Delivery, first: bool, began: float, sampler: float) -> None:
        """Note a `next()` that has just ended, and spent `sampler` seconds in the user's sampler.

        The rest is split at the moments when the workers were up and when the batch was read.
        """
        ended = time.monotonic()
        start = min(ended, began + sampler)
        up = min(max(start, delivery.workers_ready_at), ended)
        read = min(max(up, delivery.read_at), ended)
        shares = {
            "sampler": start - began,
            "startup": up - start,
            "storage": read - up,
            "decode": ended - read,
        }
        for cause, seconds in shares.items():
            self._causes[cause] += seconds
        cause = max(shares, key=shares.__getitem__)
        name = f"wait for {cause}" if ended - began > 0.001 else "next"
        self.events.append(Event("training", 0, name, began, ended))
        self._samples += delivery.samples
        self._batches += 1
        self._seconds += ended - (began if first else self._last)
        self._last = ended
        self._longest = max(self._longest, ended - began)
        if first:
            self._first = ended - began

    def figures(self) -> dict[str, Any]:
        return {
            "samples": self._samples,
            "batches": self._batches,
            "seconds": self._seconds,
            "wait_seconds": sum(self._causes.values()),
            "first_batch_seconds": self._first,
            "longest_wait_seconds": self._longest,
            **{f"{cause}_wait_seconds": seconds for cause, seconds in self._causes.items()},
        }
