"""Which state a new sample enters, which worker gets the next task, and how large that is.

`ReadAhead` is for sources, whose files are known beforehand. `ReadOnDemand` takes over from it at a
source's first lazy file. `wrap` uses neither, since each of its batches belongs to one worker.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from asyncload._pipeline.sizing import Budget, Sizing, blend
from asyncload._pipeline.state import NEEDS_LOOKUP, READING, SampleState, Task, WorkerLoad

TASKS_EACH = 2  # one running and one waiting, so that a worker never waits for a message

# Seconds of decoding.
_MIN_TASK = 0.004  # a shorter task is mostly messaging
_MAX_TASK = 0.03  # a longer one keeps the oldest batch from idle workers
_WHOLE_BATCH = 0.01  # a quicker batch is not split, which saves a task and a copy to collate it
_SLOW_SAMPLE = 0.1  # behind one of these, a queued task could wait while another worker is idle
_QUEUED = 0.05  # a busy loop may not come round for this long, so quick tasks are queued to last
_MAX_TASKS_EACH = 16

# The samples of a task that reads on demand all hold their memory until the last is done.
_MIN_PARKED_TASK = 4
_PARKED_TASK_BYTES = 4_000_000
_PARKED_TASK_SECONDS = 0.07

BUSY = 0.7  # workers that decode for this share of their time are not held up by reads


class TaskSizes(NamedTuple):
    """The fewest samples worth a task, and the most that leave some for the other workers."""

    fewest: int
    most: int


def task_sizes(seconds_each: float | None, batch: int, workers: int) -> TaskSizes:
    if seconds_each is None:
        return TaskSizes(1, 1)
    if batch * seconds_each < _WHOLE_BATCH:
        return TaskSizes(batch, batch)
    seconds_each = max(seconds_each, 1e-7)
    fewest = max(1, int(_MIN_TASK / seconds_each))
    most = min(math.ceil(batch / max(1, workers)), _power_of_two(_MAX_TASK / seconds_each))
    return TaskSizes(fewest, max(fewest, most))


def parked_task_size(
    seconds_each: float | None, bytes_each: float, batch: int, workers: int
) -> int:
    """The most samples in a task whose samples park while they wait for their files."""
    if seconds_each is None:
        return _MIN_PARKED_TASK
    small = max(_MIN_PARKED_TASK, _power_of_two(_PARKED_TASK_BYTES / (bytes_each + 1)))
    brief = _power_of_two(_PARKED_TASK_SECONDS / max(seconds_each, 1e-7))
    return min(small, brief, math.ceil(batch / max(1, workers)))


def samples_to_park(seconds_each: float | None, waited_each: float | None, task: int) -> float:
    """How many samples in progress keep one worker busy, even if storage becomes twice as slow."""
    if seconds_each is None or waited_each is None:
        return 4 * task
    return task + 2 * waited_each / max(seconds_each, 1e-6)


def _power_of_two(count: float) -> int:
    """The nearest. Tasks of a few sizes give results of a few sizes, whose memory is reused."""
    return 1 << max(0, round(math.log2(count)))


class DispatchPolicy(ABC):
    """What the two policies share: the cost of a sample, learnt from finished tasks."""

    first_state: SampleState  # where a sample goes from NEW
    on_demand: bool

    def __init__(self) -> None:
        self._seconds_each: float | None = None

    def record(self, task: Task, decoding: float) -> None:
        """Learn from a decode task that took this many seconds."""
        self._seconds_each = blend(self._seconds_each, decoding / len(task.samples), 0.2)

    def task_sizes(self, batch: int, workers: int) -> TaskSizes:
        return task_sizes(self._seconds_each, batch, workers)

    def idle_worker(self, workers: list[WorkerLoad]) -> WorkerLoad | None:
        """A worker that is about to run out of tasks."""
        worker = least_loaded(workers)
        slow = self._seconds_each is None or self._seconds_each >= _SLOW_SAMPLE
        return worker if len(worker.tasks) < (1 if slow else TASKS_EACH) else None

    @abstractmethod
    def worker_with_room(
        self, workers: list[WorkerLoad], task: int, reads: int
    ) -> WorkerLoad | None:
        """A busy worker that should still get `task` more samples, with `reads` allowed at once."""


class ReadAhead(DispatchPolicy):
    """A sample goes to a worker once its files are in memory."""

    on_demand = False

    def __init__(self, *, needs_lookup: bool) -> None:
        super().__init__()
        self.first_state = NEEDS_LOOKUP if needs_lookup else READING

    def worker_with_room(
        self, workers: list[WorkerLoad], task: int, reads: int
    ) -> WorkerLoad | None:
        worker = least_loaded(workers)
        queued = worker.samples * (self._seconds_each or _SLOW_SAMPLE)
        return worker if len(worker.tasks) < _MAX_TASKS_EACH and queued < _QUEUED else None


class ReadOnDemand(DispatchPolicy):
    """A worker holds many samples, so that the reads of their lazy files overlap."""

    on_demand = True

    def __init__(self, budget: Budget, sizing: Sizing, first_state: SampleState) -> None:
        super().__init__()
        self.first_state = first_state
        self._budget = budget
        self._sizing = sizing
        self._waited_each: float | None = None

    def record(self, task: Task, decoding: float) -> None:
        super().record(task, decoding)
        count = len(task.samples)
        self._budget.saw_raw(task.bytes_read // count)
        waited = max(task.seconds_waited / count, task.longest_wait)  # it ends with its last sample
        self._waited_each = blend(self._waited_each, waited, 0.2)

    def task_sizes(self, batch: int, workers: int) -> TaskSizes:
        fewest = super().task_sizes(batch, workers).fewest
        bytes_each = (self._budget.raw_each or 0) + (self._budget.decoded_each or 0)
        most = parked_task_size(self._seconds_each, bytes_each, batch, workers)
        return TaskSizes(fewest, max(fewest, most))

    def worker_with_room(
        self, workers: list[WorkerLoad], task: int, reads: int
    ) -> WorkerLoad | None:
        wanted = 1.5 * reads  # enough to keep the reads in flight at their limit
        if self._waited_each is not None and self._sizing.use >= BUSY:  # more would only use memory
            each = samples_to_park(self._seconds_each, self._waited_each, task)
            wanted = min(wanted, each * len(workers))
        if sum(worker.samples for worker in workers) >= wanted:
            return None
        return min(workers, key=lambda worker: worker.samples)


def least_loaded(workers: list[WorkerLoad]) -> WorkerLoad:
    return min(workers, key=lambda worker: len(worker.tasks))
