"""Looking into the user's objects without running any of their code."""

from collections.abc import Callable
from functools import cache
from types import MemberDescriptorType
from typing import Any, TypeVar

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
