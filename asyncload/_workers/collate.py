"""torch's default collation, without importing torch for the usual kinds of sample."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncload._ipc.serialization import Stack, dtype_name, is_plain_tensor, tensor_bytes

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_DTYPES = {np.dtype(name): name for name in _NAMES.split()}
_SCALARS = {bool: "bool", int: "int64", float: "float64"} | {d.type: n for d, n in _DTYPES.items()}


def default_collate(samples: Sequence[Any]) -> Any:
    from torch.utils.data import default_collate

    return default_collate(samples)  # type: ignore[arg-type]


def deferred_collate(samples: Sequence[Any]) -> Any:
    """What `default_collate` gives, once it has been serialized.

    Anything irregular is left to torch itself, so promotions and errors are torch's.
    """
    first = samples[0]
    kind = type(first)
    if any(type(sample) is not kind for sample in samples):
        return default_collate(samples)
    if kind is np.ndarray:
        if first.dtype in _DTYPES and _alike(samples):
            return Stack(samples, _DTYPES[first.dtype], first.shape)
    elif kind in _SCALARS:
        return Stack(np.array(samples, _SCALARS[kind]), _SCALARS[kind], ())  # type: ignore[arg-type]
    elif kind is str or kind is bytes:
        return samples
    elif kind is dict or (issubclass(kind, dict) and kind.__setitem__ is dict.__setitem__):
        batch = copy.copy(first)
        batch.update({key: deferred_collate([sample[key] for sample in samples]) for key in first})
        return batch
    elif kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        if all(len(sample) == len(first) for sample in samples):
            columns = [deferred_collate(column) for column in zip(*samples, strict=True)]
            return columns if kind is tuple or kind is list else kind(*columns)
    elif all(is_plain_tensor(s) and s.is_contiguous() for s in samples) and _alike(samples):
        return Stack([tensor_bytes(s) for s in samples], dtype_name(first), tuple(first.shape))
    return default_collate(samples)


def _alike(arrays: Sequence[Any]) -> bool:
    shape, dtype = arrays[0].shape, arrays[0].dtype
    return all(array.shape == shape and array.dtype == dtype for array in arrays)
