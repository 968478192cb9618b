"""A hash and a copy of a sample's contents, for comparing it with another run's."""

import contextlib
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from asyncload._ipc.objects import ATOMS, attributes
from asyncload._ipc.serialization import Packer, unpack
from asyncload._wrap.clones import is_plain

_MAX_DEPTH = 16


def snapshot(sample: Any) -> Any:
    """A copy, or else the sample. `deepcopy` would copy all the storage behind a tensor's row."""
    classes: list[Any] = []
    try:
        packer = Packer({}, classes).pack(sample)
        view = memoryview(bytearray(packer.size))
        packer.write(view)
        return unpack(view, classes)
    except Exception:
        return sample


def digest(sample: object) -> int:
    state = xxhash.xxh3_64()
    _feed(state, sample, _MAX_DEPTH)
    return state.intdigest()


def _feed(state: xxhash.xxh3_64, value: Any, depth: int) -> None:
    kind = type(value)
    state.update(kind.__name__.encode())
    if not depth:
        return
    if isinstance(value, Mapping):
        value = list(value.items())
    elif kind not in ATOMS and is_plain(kind) and (fields := attributes(value)):
        value = list(fields.items())
    if isinstance(value, list | tuple):
        for item in value:
            _feed(state, item, depth - 1)
        return
    # What cannot be read counts as equal: this check must never be the thing that fails.
    with contextlib.suppress(Exception):
        if hasattr(kind, "__torch_function__"):  # a pickled tensor holds its address
            value = (value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            state.update(repr(value.shape).encode() + value.tobytes())
        else:
            state.update(pickle.dumps(value))
