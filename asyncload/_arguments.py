"""Checks of the kinds of argument that several public names take, and byte counts as text."""

import inspect
import numbers
import operator
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i)?)?b?\s*", re.IGNORECASE)


def whole(name: str, value: Any, *, least: int | None = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r:.80}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r:.80}")
    return bool(value)


def check_takes_one(name: str, value: Any, argument: str) -> None:
    """Refuse what cannot be called with one argument, for an answer at once."""
    advice = f"{name} must be a function of {argument}"
    if not callable(value):
        raise TypeError(f"{advice}, got {value!r:.100}")
    if inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value):
        raise TypeError(f"{advice}, and not an async one")
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):  # some built-in ones have none
        return
    try:
        signature.bind(None)
    except TypeError as error:
        raise TypeError(f"{advice}, and {value!r:.100} is not: {error}") from None


def check_options(storage_options: object) -> dict[str, Any] | None:
    if storage_options is None:
        return None
    if not isinstance(storage_options, Mapping):  # not quoted: it may be a secret
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    return dict(storage_options)


def parse_size(name: str, value: object) -> int:
    """Bytes from a number or a string. `GB` is 10**9 and `GiB` is 2**30."""
    advice = f"{name} must be a positive number of bytes or a string such as '200GB', got {value!r}"
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(advice)
    if isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if not match:
            raise ValueError(advice)
        power = " kmgtp".index((match[2] or " ").lower())
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
    else:
        size = float(value)
    if not 1 <= size < 2**63:
        raise ValueError(advice)
    return int(size + 0.5)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
