"""The user's code as a worker sees it, and what the worker offers in return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from asyncload._ipc.messages import Failure, Settings, Task

__all__ = ["Failure", "Host", "Program", "Recipe", "Task", "current_host"]


class Host(Protocol):
    """The way to the I/O process, and through it to the cache and the storage.

    Operations:
        read (url, start, length, limit, pinned) -> (data, size, version). A whole file that is
            larger than `limit` gives its size and no data.
        stat (url,) -> Info
        list (url,) -> list[Info]
    """

    inline: bool  # this is the training process
    pid: int  # a process that user code forks inherits the host, and must not use it
    settings: Settings
    classes: list[Any]  # those that came from the training process

    @property
    def storage_options(self) -> dict[str, Any] | None: ...

    def request(
        self,
        op: str,
        args: tuple[Any, ...],
        callback: Callable[[Any], None],
        task: Task | None = None,
    ) -> None:
        """Return at once. The worker's loop later passes the value or the exception on."""

    def call(self, op: str, args: tuple[Any, ...], task: Task | None = None) -> Any:
        """Block, then return the value or raise."""

    def mark(self, task: Any, slot: int) -> None:
        """Name the sample that is running, in case it crashes or freezes the worker."""

    def payloads(self, task: Task, slot: int) -> list[bytes]:
        """The files that were read for a sample."""

    def warn(self, text: str) -> None: ...

    def note_error(self, task: Task, slot: int, error: BaseException) -> None:
        """Record a read error that user code caught."""


class Program:
    """Turns indices into samples. It is loaded once, and each worker forks with a copy."""

    reads_itself = True  # it asks the host for files as it runs
    transforms_itself = False
    whole_batches = False  # each task must be a whole batch
    overlap = True  # it may be given more tasks while some are parked
    dataset: Any = None  # for `get_worker_info()`
    stall_advice = ""  # added to the error when a worker freezes
    blocked_advice = (
        "Workers spend their time blocked, perhaps opening files themselves: put those files in "
        "the item as File objects, or open them through asyncload.local_path."
    )

    def load(self, host: Host) -> int | None:
        """Runs before the fork. It may return the number of samples."""
        return None

    def start(self, host: Host) -> None:
        """Runs in each worker, before `worker_init_fn`."""

    def stop(self) -> None:
        """Undoes `start` in the training process. Workers just exit."""

    def run(self, task: Task, done: Callable[[list[Any]], None]) -> None:
        """Start the task. Now or later, give `done` a sample or a `Failure` for each index."""
        raise NotImplementedError

    def cancel(self, task: Task) -> None:
        """Give up a task that is parked, without calling its `done`."""


@dataclass
class Recipe:
    program: Program
    transform: Callable[[Any], Any] | None
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], Any] | None
    batched: bool
    settings: Settings


_host: Host | None = None


def current_host() -> Host | None:
    """The host of this process if it is a helper, else `None`."""
    return _host


def set_host(host: Host) -> None:
    global _host
    _host = host
