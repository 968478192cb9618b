"""Noticing that the dataset in the training process is no longer the one the workers have."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from asyncload._ipc.objects import ATOMS, attributes
from asyncload._wrap.clones import (
    MAPPINGS,
    MAX_COPIED_ITEMS,
    SEQUENCES,
    is_dataset,
    is_plain,
    room_for_items,
)

_PROBES = 64  # items looked at in a large list or array: enough to see that it was shuffled

Path = tuple[Any, ...]  # attribute names, and keys as 1-tuples
Changes = dict[Path, bool]  # whether each was rebound, rather than changed in place


def walk(dataset: object) -> Iterator[tuple[Path, Any]]:
    """The dataset's parts, each before its own, as far down as a worker's copies go."""
    seen: set[int] = set()
    stack: list[tuple[Path, Any, int]] = [((), dataset, MAX_COPIED_ITEMS)]
    while stack:
        path, value, room = stack.pop()
        yield path, value
        kind = type(value)
        if kind in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if kind in SEQUENCES or kind in MAPPINGS:
            each = room_for_items(value, room)
            if each is not None:
                items = value.items() if kind in MAPPINGS else enumerate(value)
                stack += [((*path, (key,)), item, each) for key, item in items]
        elif not path or is_plain(kind):
            room = MAX_COPIED_ITEMS if is_dataset(kind) else room
            stack += [((*path, name), item, room) for name, item in attributes(value).items()]


def spell(path: Path) -> str:
    steps = (f"[{step[0]!r}]" if isinstance(step, tuple) else f".{step}" for step in path)
    return "dataset" + "".join(steps)


class ChangeWatcher:
    """Tells which of a dataset's attributes have changed.

    It keeps what each was bound to alive, so that comparing identities is sound.
    """

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self._parts = self._look()
        self._changed: Changes = {}

    def take(self) -> Changes:
        """What has changed since the last call."""
        self._compare()
        changed, self._changed = self._changed, {}
        return changed

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """What the dataset does to itself, when it runs in this process, is not a change."""
        self._compare()
        try:
            yield
        finally:
            self._parts = self._look()

    def __getstate__(self) -> dict[str, Any]:
        return {"_dataset": self._dataset, "_changed": {}, "_parts": None}

    def _look(self) -> dict[Path, tuple[Any, object]]:
        return {path: (value, _snapshot(value)) for path, value in walk(self._dataset)}

    def _compare(self) -> None:
        new = self._look()
        old, self._parts = self._parts or new, new
        self._changed |= dict.fromkeys(old.keys() ^ new.keys(), True)
        for path in old.keys() & new.keys():
            (a, seen_a), (b, seen_b) = old[path], new[path]
            equal = a is b or (type(a) is type(b) and type(a) in ATOMS and a == b)
            if not equal or seen_a != seen_b:
                self._changed[path] = not equal


def _snapshot(value: Any) -> object:
    """A cheap look inside, which catches most changes made in place."""
    kind = type(value)
    if kind is list:
        return len(value), [id(item) for item in value[:: len(value) // _PROBES + 1]]
    if kind in MAPPINGS or kind is set:
        return len(value)
    if kind is np.ndarray:
        return value.shape, value.flat[:: value.size // _PROBES + 1].tobytes()
    if hasattr(kind, "__torch_function__") and hasattr(kind, "is_inference"):
        return None if value.is_inference() else value._version
    return None


def find_unpicklable(dataset: object, dump: Callable[[Any], object]) -> tuple[Path, Any] | None:
    """The innermost part that `dump` refuses."""
    found = None
    for path, value in walk(dataset):
        inside = found is None or path[: len(found[0])] == found[0]
        if path and inside and type(value) not in ATOMS and not isinstance(value, np.ndarray):
            try:
                dump(value)
            except Exception:
                found = path, value
    return found
