"""When `io_processes="auto"` adds pipelines."""

import math
import resource
from collections.abc import Sequence

from asyncload import _machine
from asyncload._ipc.protocol import Settings, Usage
from asyncload._report.stats import IO_BUSY

_PERIOD = 1.0  # seconds between decisions: two reports from each pipeline
_WAITING = 0.1  # the share of its time that training must be losing
_MIN_SPARE_CORES = 0.75
_MAX_PIPELINES = 16  # with more, the training process itself is the limit


def most_pipelines(settings: Settings, cores: int) -> int:
    """Each needs a core, a worker, a read, and address space for its arena."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return 1
    totals = [
        total for total in (settings.num_workers, settings.io_concurrency) if total is not None
    ]
    return max(1, min(_MAX_PIPELINES, cores * 3 // 4, *totals))


class Growth:
    """Adds pipelines while the I/O processes are busy, training waits, and cores are spare."""

    def __init__(self, most: int, cores: int) -> None:
        self._most = most
        self._cores = cores
        self._began: float | None = None
        self._waited = 0.0

    @classmethod
    def for_this_rank(cls, settings: Settings) -> "Growth":
        cores = _machine.cpus(settings.local_ranks)
        return cls(most_pipelines(settings, cores), cores)

    def start_over(self) -> None:
        """The next wait is for a start, which says nothing about the rate."""
        self._began = None

    def record(self, now: float, waited: float) -> bool:
        """Note the wait for a batch. True if a period has ended in which training lost time."""
        if self._began is None:
            self._began, self._waited = now, 0.0
            return False
        self._waited += waited
        if now - self._began < _PERIOD:
            return False
        share, self._began, self._waited = self._waited / (now - self._began), now, 0.0
        return share > _WAITING

    def to_add(self, usages: Sequence[Usage]) -> int:
        """How many more would help: at most as many again, each with memory for a batch."""
        count = len(usages)
        used = sum(usage.io + usage.workers for usage in usages)
        spare = self._cores - 1 - used  # one is training's
        if sum(usage.io for usage in usages) < IO_BUSY * count or spare < _MIN_SPARE_CORES:
            return 0
        fit = int(sum(usage.batches_allowed for usage in usages))
        return max(0, min(count, math.ceil(spare * count / used), min(self._most, fit) - count))
