"""Checks of the kinds of argument that several public names take."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np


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


def check_options(storage_options: object) -> dict[str, Any] | None:
    if storage_options is None:
        return None
    if not isinstance(storage_options, Mapping):  # not quoted: it may be a secret
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    return dict(storage_options)
