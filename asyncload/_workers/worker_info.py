"""What `torch.utils.data.get_worker_info()` says in a worker, whenever torch is imported."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from asyncload._workers.import_hook import ImportHook

_MODULE = "torch.utils.data._utils.worker"

_fields: dict[str, Any] = {}  # empty outside a worker
_info: Any = None
_hidden = False


def describe(worker_id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Make this process a worker in torch's eyes, with `seed` as its `torch.initial_seed()`."""
    _fields.update(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)
    if module := sys.modules.get(_MODULE):
        _tell(module)
    else:
        ImportHook([_MODULE], _tell).install()


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """In what it takes for its own worker, torch collates into `/dev/shm`, which may be tiny."""
    _hide(True)
    try:
        yield
    finally:
        _hide(False)


def _tell(module: Any) -> None:
    global _info
    sys.modules["torch"].default_generator.manual_seed(_fields["seed"])
    _info = module.WorkerInfo(**_fields)
    _hide(_hidden)


def _hide(hide: bool) -> None:
    global _hidden
    _hidden = hide
    if _info is not None:
        vars(sys.modules[_MODULE])["_worker_info"] = None if hide else _info
