"""Checking the arguments of `arrays`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncload._arguments import whole
from asyncload._sources.arrays.layout import Element, torch_element
from asyncload._sources.file import url_text


class Wanted(NamedTuple):
    url: str
    key: str | None
    raw: Element | None
    offset: int


def wanted_arrays(
    url: Any, key: Any, dtype: Any, offset: Any
) -> tuple[str, list[Any], list[Wanted]]:
    """The kind of nest that an item is, its keys, and the array for each."""
    nest, names = _nest_of(url if _is_nest(url) else key)
    given = {"url": url, "key": key, "dtype": dtype, "offset": offset}
    columns = zip(*(_spread(name, v, nest, names) for name, v in given.items()), strict=True)
    return nest, names, [_checked(*column) for column in columns]


def _is_nest(value: object) -> bool:
    return isinstance(value, tuple | list | Mapping)


def _nest_of(value: Any) -> tuple[str, list[Any]]:
    if not _is_nest(value):
        return "one", [0]
    if not value:
        raise ValueError(f"arrays needs at least one array, got {value!r}")
    if isinstance(value, Mapping):
        return "dict", list(value)
    return "tuple", list(range(len(value)))


def _spread(name: str, value: Any, nest: str, names: list[Any]) -> list[Any]:
    """An argument's value for each array."""
    if not _is_nest(value):
        return [value] * len(names)
    if nest == "dict" and isinstance(value, Mapping) and set(value) <= set(names):
        return [value.get(part) for part in names]
    if nest == "tuple" and not isinstance(value, Mapping) and len(value) == len(names):
        return list(value)
    raise ValueError(f"{name} must be one value, or have the same shape as url, got {value!r}")


def _checked(url: object, key: object, dtype: Any, offset: Any) -> Wanted:
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be the name of an array, as a string, got {key!r}")
    if key is not None and dtype is not None:
        raise ValueError(f"dtype is for raw files, which have no names, but key is {key!r}")
    start = 0 if offset is None else whole("offset", offset, least=0)
    if start and dtype is None:
        raise ValueError(f"offset={offset!r} is for a raw file, and needs a dtype")
    return Wanted(url_text("url", url), key, None if dtype is None else _element(dtype), start)


def _element(dtype: Any) -> Element:
    if element := torch_element(str(dtype).removeprefix("torch.")):
        return element
    advice = f"dtype must be a type of fixed size, such as 'uint16', got {dtype!r}"
    try:
        parsed = np.dtype(dtype)
    except TypeError:
        raise TypeError(advice) from None
    if parsed.hasobject or parsed.subdtype or not parsed.itemsize:
        raise ValueError(advice)
    return Element(parsed)
