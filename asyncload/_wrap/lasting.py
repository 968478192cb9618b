"""Noticing that a sample has changed its dataset, and copies that a scout cannot harm."""

import functools
import gc
from collections.abc import Iterator
from types import MethodType
from typing import Any

import numpy as np

from asyncload._ipc.objects import by_type
from asyncload._wrap.clones import MAPPINGS, MAX_COPIED_ITEMS, SEQUENCES, Cloner

_LRU_CACHE = type(functools.lru_cache(len))
_CONTAINERS = MAPPINGS | SEQUENCES | {set}
_BUFFERS = (np.ndarray, bytearray)
_MUTATORS = frozenset({"add", "append", "appendleft", "extend", "move_to_end", "update"})


class StateWatch:
    """Tells whether any of some objects has changed. It takes about a microsecond for a few."""

    def __init__(self, parts: list[Any], large: list[Any]) -> None:
        """`parts` are the objects that a `Cloner` copies, and `large` the containers it shares."""
        self._buffers = [part for part in parts if type(part) in _BUFFERS]
        self._holders = [part for part in parts if type(part) not in _BUFFERS]
        self._holders += [vars(part) for part in self._holders if type(part).__dictoffset__]
        # Lengths also show an item that has moved from one small container to the next.
        self._sized = large + [part for part in parts if type(part) in _CONTAINERS]
        # Such a cache is keyed by `self`, so it would start empty for each copy.
        kinds = set(map(type, parts))
        self._caches = [cache for kind in kinds for cache in _method_caches(kind).values()]
        self._seen = self._look()

    def changed(self) -> bool:
        try:
            return self._look() != self._seen  # identical items are not compared further
        except Exception:  # a new array, say, which has no plain `==`
            return True

    def _look(self) -> list[Any]:
        state = gc.get_referents(*self._holders)
        state += map(len, self._sized)
        if self._buffers:
            state += [bytes(b) if type(b) is bytearray else b.tobytes() for b in self._buffers]
        if self._caches:
            state += [cache.cache_info().misses for cache in self._caches]
        return state


@by_type
def _method_caches(kind: type) -> dict[tuple[type, str], Any]:
    members = {(base, name): m for base in kind.__mro__ for name, m in vars(base).items()}
    return {where: member for where, member in members.items() if type(member) is _LRU_CACHE}


def watched_copy(dataset: Any) -> tuple[Any, StateWatch]:
    cloner = Cloner()
    twin = cloner.dataset(dataset)
    return twin, StateWatch(list(cloner.copies.values()), cloner.large)


def watch(dataset: Any) -> StateWatch:
    """Watch the parts of the dataset itself that a copy would have had its own of."""
    cloner = Cloner()
    cloner.dataset(dataset)
    return StateWatch(cloner.originals, cloner.large)


class ScoutCloner(Cloner):
    """Makes a copy for a scout, which must leave even the shared parts as they are.

    Where that makes the scout fail, its sample only has to wait for its own files.
    """

    def _object(self, value: object, room: int) -> Any:
        """A cached method stays bound to the original, or each scout would add its own entries."""
        twin = super()._object(value, room)
        if twin is not value and type(twin).__dictoffset__:
            for (_, name), cache in _method_caches(type(value)).items():
                if getattr(type(value), name) is cache:  # not overridden
                    vars(twin).setdefault(name, MethodType(cache, value))
        return twin

    def shared(self, value: Any) -> Any:
        kind = type(value)
        if kind in _CONTAINERS:
            return _Overlay(value, self)
        if isinstance(value, np.ndarray):
            view = value.view()
            view.flags.writeable = False
            return view
        if hasattr(kind, "__torch_function__") and hasattr(kind, "is_inference"):
            return value.clone() if value.numel() <= MAX_COPIED_ITEMS else _Overlay(value, self)
        if kind is bytearray:
            return _Overlay(value, self)
        return object() if hasattr(kind, "__next__") else value  # an iterator, or an open file


class _Overlay:
    """Shows a large container, gives copies of its items, and forgets what is written to it."""

    def __init__(self, container: Any, cloner: Cloner) -> None:
        self._container = container
        self._cloner = cloner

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
        pass

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self._container else default

    setdefault = get

    def values(self) -> Iterator[Any]:
        return map(self._cloner.part, self._container.values())

    def items(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._container.keys(), self.values(), strict=True)

    def __getattr__(self, name: str) -> Any:
        if name in _MUTATORS:
            return lambda *args, **keywords: None
        if name in ("keys", "index", "shape"):
            return getattr(self._container, name)
        raise AttributeError(name)
