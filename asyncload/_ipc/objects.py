"""Looking into the user's objects and bytecode without running any of their code."""

import contextlib
import dis
import importlib.util
import os
import random
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

import numpy as np

ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
SITE_FOLDER = re.compile(r".*/(site|dist)-packages(?=/)")  # matches the start of a path in one

_LIBRARIES = tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib"))
_NO_EFFECT = frozenset({"EXTENDED_ARG", "NOT_TAKEN", "PUSH_NULL", "TO_BOOL"})


@cache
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
    for name, member in slots_of(type(value)).items():  # type: ignore[arg-type]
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


# What a function refers to


def cells_of(function: FunctionType) -> dict[str, Any]:
    """The variables of its closure that have been assigned."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Code, and that of its comprehensions, lambdas and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def names_in(code: CodeType) -> set[str]:
    """Every global and attribute that code or its inner code names."""
    return {name for inner in codes_in(code) for name in inner.co_names}


def steps_of(code: CodeType) -> list[dis.Instruction]:
    """Its instructions, less those that only some versions of Python put between the others."""
    return [step for step in dis.get_instructions(code) if step.opname not in _NO_EFFECT]


def imports_in(steps: list[dis.Instruction]) -> Iterator[str]:
    """Each module that is imported, and each name from one that could be a module too."""
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield (module := "." * steps[at - 2].argval + step.argval)
            dot = "." if step.argval else ""
            yield from (module + dot + name for name in steps[at - 1].argval or ())


# Which code is the user's own


def is_installed(file: str) -> bool:
    """Whether a file is in the standard library or in an installed package."""
    return file.startswith(_LIBRARIES) or SITE_FOLDER.match(file) is not None


def is_library(module: str | None) -> bool:
    """Whether the module of this name is ours or installed. It is not imported to find out."""
    top = (module or "__main__").partition(".")[0]
    if top == "asyncload" or top in sys.stdlib_module_names:
        return True
    return top != "__main__" and is_installed(module_file(module or "") or module_file(top))


def module_file(module: str) -> str:
    """Where a module is, or a package would be imported from."""
    if loaded := sys.modules.get(module):
        return attributes(loaded).get("__file__") or ""
    with contextlib.suppress(ImportError, ValueError):
        if "." not in module and (spec := importlib.util.find_spec(module)):
            return spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return ""
