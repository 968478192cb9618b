"""The training process's record of what it waited for."""

from collections import deque
from typing import Any

from asyncload._report.trace import EVENTS_KEPT, Event


class Waits:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self._causes = dict.fromkeys(("startup", "storage", "decode", "sampler"), 0.0)
        self._samples = self._batches = 0
        self._seconds = self._first = self._longest = self._last = 0.0

    def record(
        self,
        samples: int,
        first: bool,
        began: float,
        ended: float,
        sampler: float,
        started_at: float,
        read_at: float,
    ) -> None:
        """Split one `next()` at the moments when the workers were up and the batch was read."""
        start = min(ended, began + sampler)
        up = min(max(start, started_at), ended)
        read = min(max(up, read_at), ended)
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
        self._samples += samples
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
