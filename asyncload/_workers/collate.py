"""torch's default collation, without importing torch for the usual kinds of sample."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncload._ipc.serialization import Stack, dtype_name, is_plain_tensor, tensor_bytes
from asyncload.decoders._torchvision import ChannelsFirst

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 "
    "complex64 complex128"
)
_DTYPES = {np.dtype(name): name for name in _NAMES.split()}
_SCALARS = {bool: "bool", int: "int64", float: "float64"} | {d.type: n for d, n in _DTYPES.items()}


def default_collate(samples: Sequence[Any]) -> Any:
    from torch.utils.data import default_collate

    return default_collate(samples)  # type: ignore[arg-type]


def deferred_collate(samples: Sequence[Any], path: str = "") -> Any:
    """What `default_collate` gives, once it has been serialized.

    Anything irregular is left to torch itself, so promotions and errors are torch's. An error
    names the `path` of the part of a sample that is at fault.
    """
    kinds = {*map(type, samples)}
    if ChannelsFirst in kinds and kinds <= {ChannelsFirst, np.ndarray}:
        return deferred_collate([*map(np.asarray, samples)], path)
    first = samples[0]
    kind = type(first)
    if kinds != {kind}:
        return _left_to_torch(samples, path)
    if kind is np.ndarray:
        if first.dtype in _DTYPES and _alike(samples):
            return Stack(samples, _DTYPES[first.dtype], first.shape)
    elif kind in _SCALARS:
        return Stack(np.array(samples, _SCALARS[kind]), _SCALARS[kind], ())  # type: ignore[arg-type]
    elif kind is str or kind is bytes or kind is np.str_ or kind is np.bytes_:
        return samples
    elif issubclass(kind, dict) and _is_plain_dict(kind):
        batch = copy.copy(first)
        for key in first:
            part = f"{path}[{key!r}]"
            batch[key] = deferred_collate(_column(samples, key, part), part)
        return batch
    elif kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        if {*map(len, samples)} == {len(first)}:
            columns = enumerate(zip(*samples, strict=True))
            parts = [deferred_collate(column, f"{path}[{at}]") for at, column in columns]
            return parts if kind is tuple or kind is list else kind(*parts)
    elif all(is_plain_tensor(s) and s.is_contiguous() for s in samples) and _alike(samples):
        return Stack([tensor_bytes(s) for s in samples], dtype_name(first), tuple(first.shape))
    return _left_to_torch(samples, path)


def _is_plain_dict(kind: type[dict[Any, Any]]) -> bool:
    """Whether it only stores what it is given. A `Counter`, for one, computes with it."""
    base = OrderedDict if issubclass(kind, OrderedDict) else dict
    return kind.__setitem__ is base.__setitem__ and kind.update is base.update


def _column(samples: Sequence[Any], key: Any, path: str) -> list[Any]:
    try:
        return [sample[key] for sample in samples]
    except KeyError:
        raise KeyError(f"only some samples have sample{path}") from None


def _left_to_torch(samples: Sequence[Any], path: str) -> Any:
    try:
        return default_collate(samples)
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        if path:
            kinds = " and ".join(sorted({type(sample).__name__ for sample in samples}))
            advice = "Drop or convert it in decode, or pass a collate_fn"
            error.args = (f"cannot collate sample{path}, which is {kinds}: {error}. {advice}",)
        raise


def _alike(arrays: Sequence[Any]) -> bool:
    forms = [(array.shape, array.dtype) for array in arrays]
    return forms.count(forms[0]) == len(forms)
