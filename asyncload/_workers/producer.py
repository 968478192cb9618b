"""The user's code as a worker sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncload._ipc.protocol import (
    DecodeTask,
    Failure,
    LookedUpItem,
    LookupTask,
    NamedCalls,
    ScoutTask,
    Settings,
    UnpackTask,
)
from asyncload._workers.io_client import IOClient
from asyncload._workers.process_settings import ProcessSettings


class SampleProducer:
    """Turns indices into samples. It is loaded once, and each worker forks with a copy."""

    reads_on_demand = False  # it asks the `IOClient` for all its files, as under `wrap`
    dataset: Any = None  # for `get_worker_info()`
    blocked_advice = (
        "Workers spend their time blocked, perhaps opening files themselves: put those files in "
        "the item as File objects, or open them through asyncload.local_path."
    )

    def load(self, client: IOClient) -> None:
        """Runs once, before the fork."""

    def user_code(self) -> dict[str, Any]:
        """The user's objects by name, to be searched for random generators."""
        return {}

    def start(self, client: IOClient) -> None:
        """Runs in each worker, before `worker_init_fn`."""

    def start_scout(self, client: IOClient, init: Callable[[], Any] | None) -> None:
        """Runs in each scout, and confines it or raises. `init` is its `worker_init_fn`."""
        raise NotImplementedError

    def scout(self, task: ScoutTask) -> list[NamedCalls]:
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Pass on a call that the user made to the loader."""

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


class DatasetWorkers(NamedTuple):
    """How `wrap` is to run its workers."""

    forked: bool  # from the training process; or else they are fresh interpreters
    persistent: bool
    prefetch_factor: int
    no_scouts: str  # why there can be none, if so


@dataclass
class WorkerConfig:
    """All that the fork server needs. One that is a fresh interpreter gets it as one pickle."""

    producer: SampleProducer
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], Any] | None
    batched: bool
    settings: Settings
    process: ProcessSettings = field(default_factory=ProcessSettings.current)
