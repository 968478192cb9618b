"""Copies of a dataset that share its data and handles but not its working state.

`self.label = ...` before an `open` must still be there after it, though other samples ran in
between. So each sample in progress has its own copy of the dataset's plain objects and small
containers. Everything else is shared, which keeps a copy small and quick.
"""

import copy
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from asyncload._ipc.objects import ATOMS, attributes, by_type, slots_of

# The items that one attribute may hold, nested ones included, and still be small.
MAX_COPIED_ITEMS = 256
SMALL_ARRAY = 4096  # bytes
MAPPINGS = frozenset({dict, defaultdict, OrderedDict, Counter})
SEQUENCES = frozenset({list, tuple, deque})
CONTAINERS = MAPPINGS | SEQUENCES | {set}

_LIBRARIES = sys.stdlib_module_names | {
    *("asyncload", "botocore", "fsspec", "h5py", "numpy", "pandas", "pyarrow", "scipy", "zarr")
}
_NAMESPACES = ("SimpleNamespace", "Namespace")


@by_type
def is_dataset(kind: type) -> bool:
    return any(
        base.__name__ == "Dataset" and base.__module__.startswith("torch.") for base in kind.__mro__
    )


@by_type
def is_plain(kind: type) -> bool:
    """Whether instances are only their attributes, and own no file, lock or C state."""
    if is_dataset(kind) or kind.__name__ in _NAMESPACES:
        return True
    if any(hasattr(kind, name) for name in ("__del__", "__exit__", "close", "__torch_function__")):
        return False
    bases = [base for base in kind.__mro__[:-1] if base.__module__ not in ("abc", "typing")]
    return bool(bases) and not any(
        base.__module__.partition(".")[0] in _LIBRARIES and base.__module__ != "collections.abc"
        for base in bases
    )


def room_for_items(container: Any, room: int) -> int | None:
    """The room that each item gets, or None if the container is too large to look into."""
    if len(container) <= room:
        return room // max(len(container), 1)
    first = next(iter(container.values() if isinstance(container, dict) else container))
    return MAX_COPIED_ITEMS if is_dataset(type(first)) else None


@by_type
def _unfinalized(kind: type) -> set[int]:
    """Make the class's `__del__` pass over the instances whose ids are put in the returned set.

    A copy's would close the handles that it shares. Only workers make copies, so the class in the
    training process is left as it is.
    """
    ids: set[int] = set()
    finalize = kind.__del__  # type: ignore[attr-defined]

    def unless_copy(self: object) -> None:
        if id(self) in ids:
            ids.remove(id(self))
        else:
            finalize(self)

    kind.__del__ = unless_copy  # type: ignore[attr-defined]
    return ids


class Cloner:
    """Makes one copy."""

    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}  # by the original's id
        self.originals: list[Any] = []
        self.large: list[Any] = []  # the containers that were too large to copy

    def dataset(self, dataset: object) -> Any:
        return self._object(dataset, MAX_COPIED_ITEMS)

    def part(self, value: Any) -> Any:
        """A copy of something that the dataset holds."""
        return self._any(value, MAX_COPIED_ITEMS)

    def shared(self, value: Any) -> Any:
        """What the copy gets in place of something that is not copied."""
        return value

    def _any(self, value: Any, room: int) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if id(value) in self.copies:
            return self.copies[id(value)]
        if kind in SEQUENCES or kind in MAPPINGS:
            return self._container(value, room)
        if kind is MethodType:
            owner = self._any(value.__self__, room)
            return value if owner is value.__self__ else MethodType(value.__func__, owner)
        if kind is partial:
            keywords = self._any(value.keywords, MAX_COPIED_ITEMS)
            return partial(
                self._any(value.func, room), *self._any(value.args, MAX_COPIED_ITEMS), **keywords
            )
        if kind is FunctionType:
            return self._function(value)
        if kind is np.ndarray:
            small = value.nbytes <= SMALL_ARRAY and value.flags.writeable
            return self._keep(value, value.copy(order="K")) if small else self.shared(value)
        if kind in (set, bytearray):
            return self._keep(value, copy.copy(value)) if len(value) <= room else self._large(value)
        if is_dataset(kind):
            return self._object(value, MAX_COPIED_ITEMS)
        # An object with no attributes may be a sentinel, which only works as itself.
        if is_plain(kind) and attributes(value):
            return self._object(value, room)
        return self.shared(value)

    def _large(self, container: Any) -> Any:
        self.large.append(container)
        return self.shared(container)

    def _keep(self, value: object, twin: Any) -> Any:
        self.copies[id(value)] = twin
        self.originals.append(value)
        return twin

    def _container(self, value: Any, room: int) -> Any:
        each = room_for_items(value, room)
        if each is None:
            return self._large(value)
        if type(value) is tuple:
            return self._keep(value, tuple([self._any(item, each) for item in value]))
        twin = self._keep(value, value.copy())
        if isinstance(value, dict):  # a key that is hashed by identity must be the copy, too
            twin.clear()
            for key, item in value.items():
                twin[self._key(key)] = self._any(item, each)
        else:
            for at, item in enumerate(value):
                twin[at] = self._any(item, each)
        return twin

    def _key(self, key: Any) -> Any:
        hasher: object = type(key).__hash__
        return self._any(key, MAX_COPIED_ITEMS) if hasher is object.__hash__ else key

    def _object(self, value: object, room: int) -> Any:
        kind = type(value)
        try:
            twin = kind() if kind.__module__ == "types" else object.__new__(kind)
        except TypeError:  # it has a base written in C, whose state we cannot see
            return value
        self._keep(value, twin)
        if hasattr(kind, "__del__"):
            _unfinalized(kind).add(id(twin))
        slots = slots_of(kind)
        for name, item in attributes(value).items():
            if name in slots:
                slots[name].__set__(twin, self._any(item, room))
            else:
                object.__getattribute__(twin, "__dict__")[name] = self._any(item, room)
        return twin

    def _function(self, function: FunctionType) -> FunctionType:
        """A closure over `self` must see the copy."""
        old = function.__closure__ or ()
        cells = tuple(self._cell(cell) for cell in old)
        if all(a is b for a, b in zip(cells, old, strict=True)):
            return function
        twin = FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        return twin

    def _cell(self, cell: CellType) -> CellType:
        try:
            return CellType(self.copies[id(cell.cell_contents)])
        except (KeyError, ValueError):
            return cell
