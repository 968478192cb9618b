"""The user's code as a worker sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from asyncload._ipc.protocol import (
    DecodeTask,
    Failure,
    LookedUpItem,
    LookupTask,
    Settings,
    UnpackTask,
)
from asyncload._workers.io_client import IOClient
from asyncload._workers.process_settings import ProcessSettings


class SampleProducer:
    """Turns indices into samples. It is loaded once, and each worker forks with a copy."""

    reads_on_demand = True  # it asks the `IOClient` for files as it runs
    whole_batches = False  # each task must be a whole batch
    overlap = True  # it may be given more tasks while some are waiting for files
    dataset: Any = None  # for `get_worker_info()`
    worker_seed: int | None = None  # behind `get_worker_info().seed`, in place of torch's seed
    stall_advice = ""  # added to the error when a worker freezes
    blocked_advice = (
        "Workers spend their time blocked, perhaps opening files themselves: put those files in "
        "the item as File objects, or open them through asyncload.local_path."
    )

    def load(self, client: IOClient) -> Any:
        """Runs once, before the fork. What it returns is pickled for the trainer."""

    def user_code(self) -> dict[str, Any]:
        """The user's objects by name, to be searched for random generators."""
        return {}

    def start(self, client: IOClient) -> None:
        """Runs in each worker, before `worker_init_fn`."""

    def stop(self) -> None:
        """Undoes `start` in the training process. Workers just exit."""

    def look_up(self, task: LookupTask) -> list[LookedUpItem | Failure]:
        """Find each item's files. Not needed with `reads_on_demand`."""
        raise NotImplementedError

    def unpack(self, task: UnpackTask) -> int | Failure:
        """Write a block's records, and say how many there are. Only a source can have any."""
        raise NotImplementedError

    def run(self, task: DecodeTask, done: Callable[[list[Any]], None]) -> None:
        """Start the task. Now or later, give `done` a sample or a `Failure` for each index."""
        raise NotImplementedError

    def cancel(self, task: DecodeTask) -> None:
        """Give up a task that is waiting for files, without calling its `done`."""


@dataclass
class WorkerConfig:
    """All that the trainer sends to the fork server, as one pickle."""

    producer: SampleProducer
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], Any] | None
    batched: bool
    settings: Settings
    process: ProcessSettings = field(default_factory=ProcessSettings.current)
