"""Looking into the user's objects without running any of their code."""

import random
import sys
from collections.abc import Callable
from functools import cache
from types import MemberDescriptorType
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


def by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    """`cache`, typed so that mypy lets a class be the key."""
    return cache(function)


@by_type
def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def attributes(value: object) -> dict[str, Any]:
    """An object's own attributes, slots included."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        found = {}
    for name, member in slots_of(type(value)).items():
        try:
            found[name] = member.__get__(value)
        except AttributeError:
            continue
    return found


def is_generator(kind: type) -> bool:
    """Whether it is a random generator with a state."""
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    theirs = getattr(sys.modules.get("torch"), "Generator", random.Random)
    return issubclass(kind, (np.random.RandomState, np.random.BitGenerator, theirs))


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def state_bytes(generator: Any) -> bytes:
    """Its state, in a form that can be compared."""
    return as_bytes(state_of(generator))


def as_bytes(state: Any) -> bytes:
    """What `state_of` gave, in a form that can be compared."""
    if isinstance(state, dict):
        return b",".join(map(as_bytes, state.values()))
    state = state.numpy() if hasattr(state, "numpy") else state
    return state.tobytes() if isinstance(state, np.ndarray) else repr(state).encode()
