"""The digests of `decode` that earlier releases stored with their decoded entries.

They overlook the state of objects, so they are compared only for a function that refers to none.
"""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from asyncload._ipc.objects import cells_of, codes_in, is_library


class _Overlooked(Exception):
    """The release would have passed over part of this function."""


def old_digests(function: Any) -> list[str]:
    """Those that 0.1.0 and the release after it gave, where they covered the whole function."""
    digests = []
    with contextlib.suppress(_Overlooked):
        digests.append(ascii(list(_describe(function, {}, first=True))))
    with contextlib.suppress(_Overlooked):
        digests.append("".join(map(ascii, _describe(function, {}, first=False))))
    return [xxh3_64_hexdigest(text.encode()) for text in digests]


def _describe(value: Any, seen: dict[int, Any], *, first: bool) -> Iterator[Any]:
    if isinstance(value, str | bytes | int | float | None) or (
        isinstance(value, np.dtype) and not first
    ):
        yield value
    elif id(value) not in seen:
        seen[id(value)] = value
        for part in _first_parts(value) if first else _second_parts(value):
            yield from _describe(part, seen, first=first)


def _first_parts(value: Any) -> list[Any]:
    if isinstance(value, tuple) and len(value) < 1000:
        return list(value)
    if isinstance(value, types.FunctionType):
        code = value.__code__
        inner = {name for part in codes_in(code) for name in part.co_names} - {*code.co_names}
        parts = [code, value.__defaults__, value.__kwdefaults__, *cells_of(value).values()]
        for used in map(value.__globals__.get, code.co_names):
            if isinstance(used, types.ModuleType):
                continue
            if getattr(used, "__module__", value.__module__) == value.__module__:
                if isinstance(used, dict):
                    raise _Overlooked
                parts.append(used)
            elif not is_library(used.__module__):
                raise _Overlooked
        if inner & value.__globals__.keys():
            raise _Overlooked
        return parts
    if isinstance(value, type):
        members = {name: m for name, m in sorted(vars(value).items()) if name[:2] != "__"}
        if value.__bases__ != (object,) or not all(map(_is_function, members.values())):
            raise _Overlooked
        return [m for _, m in sorted(vars(value).items()) if _is_function(m)]
    return _common_parts(value)


def _second_parts(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [len(value), *value]
    if isinstance(value, np.ndarray) and value.nbytes <= 2**26 and not value.dtype.hasobject:
        return [value.shape, value.dtype, xxh3_64_hexdigest(value.tobytes())]
    if isinstance(value, types.FunctionType):
        settings = [value.__defaults__, value.__kwdefaults__, *cells_of(value).values()]
        if is_library(value.__module__):
            return [value.__name__, *settings]
        names = {name for part in codes_in(value.__code__) for name in part.co_names}
        return [value.__code__, *settings, *map(value.__globals__.get, sorted(names))]
    if isinstance(value, type):
        if is_library(value.__module__):
            return [value.__name__]
        own = [m for name, m in sorted(vars(value).items()) if name[0] != "_" or _is_function(m)]
        return [*value.__bases__, *(getattr(member, "__func__", member) for member in own)]
    return _common_parts(value)


def _common_parts(value: Any) -> list[Any]:
    if isinstance(value, dict) and len(value) < 1000:
        return [*value, *value.values()]
    if isinstance(value, types.CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.ModuleType):
        return []
    raise _Overlooked


def _is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType)
