"""What a worker is given: the user's code as a `SampleProducer`, and the trainer's settings."""

import contextlib
import importlib
import sys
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
)
from asyncload._workers.io_client import IOClient

# Module, name and default. Only a changed one is sent, since sending it imports its module.
_GLOBALS = (
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", False),
    ("PIL.Image", "MAX_IMAGE_PIXELS", 2**30 // 4 // 3),
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK", 2**20),
    ("PIL.PngImagePlugin", "MAX_TEXT_MEMORY", 64 * 2**20),
)
_COLLATE = "torch.utils.data._utils.collate"

_applied = contextlib.ExitStack()  # closing it undoes the last `apply`


class ProcessSettings(NamedTuple):
    """Process-wide settings that a script has changed, and that a fork would have inherited."""

    module_globals: list[tuple[str, str, Any]]
    default_dtype: Any
    collate_types: dict[Any, Any]  # what was added to torch's `default_collate_fn_map`

    @classmethod
    def current(cls) -> "ProcessSettings":
        changed = [
            (module, name, value)
            for module, name, default in _GLOBALS
            if (value := getattr(sys.modules.get(module), name, default)) != default
        ]
        torch = sys.modules.get("torch")
        dtype = torch.get_default_dtype() if torch else None
        known = getattr(sys.modules.get(_COLLATE), "default_collate_fn_map", {})
        added = {
            kind: collate
            for kind, collate in known.items()
            if getattr(collate, "__module__", None) != _COLLATE or not _is_torchs_own(kind)
        }
        return cls(changed, dtype if torch and dtype != torch.float32 else None, added)

    def apply(self) -> None:
        """Set these, and put back any that an earlier call set."""
        _applied.close()
        for name, attribute, value in self.module_globals:
            module = importlib.import_module(name)
            _applied.callback(setattr, module, attribute, getattr(module, attribute))
            setattr(module, attribute, value)
        if self.default_dtype is not None:
            torch = importlib.import_module("torch")
            _applied.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
        if self.collate_types:
            known = importlib.import_module(_COLLATE).default_collate_fn_map
            _applied.callback(known.update, dict(known))
            _applied.callback(known.clear)
            known.update(self.collate_types)


def _is_torchs_own(kind: Any) -> bool:
    """Whether torch itself registers this type, or tuple of types."""
    names = {each.__name__ for each in (kind if isinstance(kind, tuple) else (kind,))}
    return names <= {"Tensor", "ndarray", "bool", "bool_", "number", "object_"} | {
        *("float", "int", "str", "bytes")
    }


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
    local: bool = True  # all are on this machine


@dataclass
class WorkerConfig:
    """All that the fork server needs. One that is a fresh interpreter gets it as one pickle."""

    producer: SampleProducer
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], Any] | None
    batched: bool
    settings: Settings
    process: ProcessSettings = field(default_factory=ProcessSettings.current)
