"""Copies of a dataset through which a scout cannot change even the parts that are shared.

Where that makes the scout fail, its sample only has to wait for its own files.
"""

import copy
from collections.abc import Iterator
from types import MethodType
from typing import Any

import numpy as np

from asyncload._ipc.objects import ATOMS
from asyncload._wrap.clones import CONTAINERS, MAX_COPIED_ITEMS, Cloner
from asyncload._wrap.lasting import method_caches

_MAX_RECORDS = 16  # a container of more is data, of which a sample wants little
_MAX_WRITABLE = 10_000  # items, which take about 50 µs to copy

_READERS = frozenset({"count", "dtype", "index", "keys", "shape", "size"})
_WRITERS = frozenset({"add", "append", "appendleft", "extend", "move_to_end", "update"})


class ScoutCloner(Cloner):
    """Makes one copy. Each sample needs a new one, so data is copied only as it is used."""

    def shared(self, value: Any) -> Any:
        kind = type(value)
        if kind in CONTAINERS or kind is bytearray:
            return _Overlay(value, self)
        if isinstance(value, np.ndarray):
            view = value.view()
            view.flags.writeable = False
            return view
        if hasattr(kind, "__torch_function__") and hasattr(kind, "is_inference"):
            return value.clone() if value.numel() <= MAX_COPIED_ITEMS else _Overlay(value, self)
        return object() if hasattr(kind, "__next__") else value  # an iterator, or an open file

    def _container(self, value: Any, room: int) -> Any:
        """Each item gets all the room, so that a record comes out as a real dict or list."""
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        if len(value) > (MAX_COPIED_ITEMS if type(first) in ATOMS else _MAX_RECORDS):
            return self.shared(value)
        return super()._container(value, MAX_COPIED_ITEMS * len(value))

    def _object(self, value: object, room: int) -> Any:
        """A cached method stays bound to the original, or each scout would add its own entries."""
        twin = super()._object(value, room)
        if twin is not value and type(twin).__dictoffset__:
            for (_, name), cache in method_caches(type(value)).items():
                if getattr(type(value), name) is cache:  # not overridden
                    vars(twin).setdefault(name, MethodType(cache, value))
        return twin


class _Overlay:
    """Shows a container and gives copies of its items.

    The first write goes to a copy of the container. If it is too large for that, writes are lost.
    """

    def __init__(self, container: Any, cloner: Cloner) -> None:
        self._container = container
        self._cloner = cloner
        self._copied = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._container)

    def __len__(self) -> int:
        return len(self._container)

    def __contains__(self, key: Any) -> bool:
        return key in self._container

    def __iter__(self) -> Iterator[Any]:
        return map(self._cloner.part, self._container)

    def __getitem__(self, key: Any) -> Any:
        make = getattr(self._container, "default_factory", None)
        absent = make is not None and key not in self._container
        return make() if make and absent else self._cloner.part(self._container[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._make_writable():
            self._container[key] = value

    def __delitem__(self, key: Any) -> None:
        if self._make_writable():
            del self._container[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._container, memo)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self._container else default

    setdefault = get

    def values(self) -> Iterator[Any]:
        return map(self._cloner.part, self._container.values())

    def items(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._container.keys(), self.values(), strict=True)

    def __getattr__(self, name: str) -> Any:
        if name in _READERS:
            return getattr(self._container, name)
        method = name[0] != "_" and callable(getattr(self._container, name))
        if method and self._make_writable():
            call = getattr(self._container, name)
            return lambda *args, **keywords: self._cloner.part(call(*args, **keywords))
        if name in _WRITERS:
            return lambda *args, **keywords: None
        raise AttributeError(name)

    def _make_writable(self) -> bool:
        if not self._copied and type(self._container) in CONTAINERS and len(self) <= _MAX_WRITABLE:
            self._container, self._copied = copy.copy(self._container), True
        return self._copied
