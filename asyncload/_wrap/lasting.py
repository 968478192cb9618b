"""Noticing that a sample has changed its dataset."""

import functools
import gc
from typing import Any

import numpy as np

from asyncload._ipc.objects import by_type
from asyncload._wrap.clones import CONTAINERS, Cloner

_LRU_CACHE = type(functools.lru_cache(len))
_BUFFERS = (np.ndarray, bytearray)


class StateWatch:
    """Tells whether any of some objects has changed. It takes about a microsecond for a few."""

    def __init__(self, parts: list[Any], large: list[Any]) -> None:
        """`parts` are the objects that a `Cloner` copies, and `large` the containers it shares."""
        self._buffers = [part for part in parts if type(part) in _BUFFERS]
        self._holders = [part for part in parts if type(part) not in _BUFFERS]
        self._holders += [vars(part) for part in self._holders if type(part).__dictoffset__]
        # Lengths also show an item that has moved from one small container to the next.
        self._sized = large + [part for part in parts if type(part) in CONTAINERS]
        # Such a cache is keyed by `self`, so it would start empty for each copy.
        kinds = set(map(type, parts))
        self._caches = [cache for kind in kinds for cache in method_caches(kind).values()]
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
def method_caches(kind: type) -> dict[tuple[type, str], Any]:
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
