"""A digest of what a function does, to tell its results in the cache from another one's."""

import contextlib
import functools
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from asyncload._ipc.serialization import is_plain_tensor, tensor_bytes

_LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
_MAX_ARRAY_BYTES = 2**26  # a larger array, perhaps a mapped file, counts by its shape and type


def code_digest(function: Any) -> str:
    """Changes with the function's code, and with the values and helpers that it refers to.

    A library's functions and classes count by name, so that an upgrade does not change it.
    """
    digest = xxh3_64()
    with contextlib.suppress(RecursionError):  # what came before a very deep value still counts
        for part in _describe(function, frozenset(), {}):
            digest.update(ascii(part).encode())
    return digest.hexdigest()


def _describe(value: Any, names: frozenset[str], seen: dict[int, Any]) -> Iterator[Any]:
    """Plain values that stand for `value`. `names` are the attributes that the code may read."""
    if isinstance(
        value, str | bytes | int | float | complex | range | np.generic | np.dtype | None
    ):
        yield value
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # kept, so that its id is not reused
    if isinstance(value, types.FunctionType) and not _is_library(value.__module__):
        names = frozenset(_names_in(value.__code__))
    for part in _parts(value, names):
        yield from _describe(part, names, seen)


def _parts(value: Any, names: frozenset[str]) -> list[Any]:
    if isinstance(value, tuple | list):
        return [len(value), *value]
    if isinstance(value, set | frozenset):  # their order differs between processes
        return sorted(ascii(list(_describe(member, names, {}))) for member in value)
    if isinstance(value, dict | types.MappingProxyType):
        return [*value, *value.values()]
    if isinstance(value, np.ndarray):
        return [value.shape, value.dtype, _contents(value)]
    if is_plain_tensor(value):
        return [tuple(value.shape), str(value.dtype), tensor_bytes(value)]
    if isinstance(value, os.PathLike | re.Pattern | slice):
        return [repr(value)]
    if isinstance(value, types.CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, types.FunctionType):
        return _function_parts(value, names)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__, _attributes(value.__self__)]
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, types.ModuleType) and _is_library(value.__name__):
        return []
    attributes = _attributes(value)
    if callable(value):
        return [type(value), attributes]
    # Of a configuration, only what the code reads matters: the rest may change with every run.
    return [{name: attributes[name] for name in sorted(names & attributes.keys())}]


def _function_parts(function: types.FunctionType, names: frozenset[str]) -> list[Any]:
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            cells.append(cell.cell_contents)
    settings = [function.__defaults__, function.__kwdefaults__, *cells]
    if _is_library(function.__module__):
        return [function.__name__, *settings]
    used = [function.__globals__.get(name) for name in sorted(names)]
    return [function.__code__, *settings, *used]


def _class_parts(kind: type) -> list[Any]:
    if _is_library(kind.__module__):
        return [kind.__name__]
    members = sorted(vars(kind).items())
    own = [m for name, m in members if name[0] != "_" or isinstance(m, types.FunctionType)]
    return [*kind.__bases__, *(getattr(member, "__func__", member) for member in own)]


def _attributes(value: Any) -> dict[str, Any]:
    with contextlib.suppress(Exception):
        if isinstance(found := vars(value), Mapping):
            return dict(found)
    return {}


def _contents(array: np.ndarray) -> Any:
    if array.nbytes > _MAX_ARRAY_BYTES:
        return None
    return array.tolist() if array.dtype.hasobject else xxh3_64_hexdigest(array.tobytes())


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that code uses, in its comprehensions and lambdas too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package == "asyncload" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return package != "__main__" and file.startswith(_LIBRARIES)
