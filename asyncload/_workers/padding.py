"""Collation for samples whose arrays differ in size."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncload._workers.collate import default_collate


def pad_collate(samples: Sequence[Any], *, value: float = 0, dim: int = 0) -> tuple[Any, Any]:
    """Collate as torch does, but pad arrays at their ends. Returns `(batch, lengths)`.

    Every array, tensor and list of numbers in the samples is padded with `value` to the largest
    size in each dimension. `lengths` is nested like `batch`: it holds each array's unpadded sizes
    along `dim`, and `None` for anything else. Set the options with `functools.partial`.
    """
    if not len(samples):
        raise ValueError("pad_collate needs at least one sample")
    return _collate(samples, value, dim, "sample")


def _collate(column: Sequence[Any], value: float, dim: int, where: str) -> tuple[Any, Any]:
    first = column[0]
    if isinstance(first, Mapping):
        if any(not isinstance(other, Mapping) or other.keys() != first.keys() for other in column):
            raise ValueError(f"cannot collate {where}: not every sample has the keys {list(first)}")
        pairs = {
            key: _collate([each[key] for each in column], value, dim, f"{where}[{key!r}]")
            for key in first
        }
        return {k: pair[0] for k, pair in pairs.items()}, {k: pair[1] for k, pair in pairs.items()}
    if all(map(_is_array, column)):
        return _pad(column, value, dim, where)
    if isinstance(first, tuple | list):
        if any(not isinstance(other, tuple | list) or len(other) != len(first) for other in column):
            raise ValueError(
                f"cannot collate {where}: not every sample has {len(first)} parts there. Only "
                "arrays and lists of numbers are padded, so stack the parts into an array."
            )
        parts = [
            _collate(part, value, dim, f"{where}[{n}]")
            for n, part in enumerate(zip(*column, strict=True))
        ]
        batch, lengths = [part[0] for part in parts], [part[1] for part in parts]
        if hasattr(first, "_fields"):
            return type(first)(*batch), type(first)(*lengths)
        return batch, lengths
    return default_collate(column), None


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, list):
        return all(isinstance(member, numbers.Real) for member in leaf)
    return getattr(leaf, "ndim", 0) > 0


def _pad(column: Sequence[Any], value: float, dim: int, where: str) -> tuple[Any, Any]:
    import torch

    # Arrays are copied because torch takes neither read-only ones nor negative strides.
    tensors = [x if torch.is_tensor(x) else torch.from_numpy(np.array(x)) for x in column]
    rank = tensors[0].ndim
    if any(tensor.ndim != rank for tensor in tensors):
        shapes = sorted({tuple(tensor.shape) for tensor in tensors})
        raise ValueError(f"cannot pad {where}: the number of dimensions varies, in {shapes}")
    # An empty list says nothing of its type.
    dtypes = {t.dtype for t, x in zip(tensors, column, strict=True) if len(x) or t is x} or {
        torch.int64 if isinstance(column[0], list) else tensors[0].dtype
    }
    dtype = dtypes.pop()
    for other in dtypes:
        dtype = torch.promote_types(dtype, other)
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    batch = torch.empty((len(tensors), *shape), dtype=dtype)
    if any(list(tensor.shape) != shape for tensor in tensors):
        _check_value(value, dtype, where)
        batch.fill_(value)
    for row, tensor in zip(batch, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor.detach()
    if not -rank <= dim < rank:
        return batch, None
    return batch, torch.tensor([tensor.shape[dim] for tensor in tensors])


def _check_value(value: float, dtype: Any, where: str) -> None:
    import torch

    if dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not low <= value <= high or value != int(value):
        raise ValueError(f"cannot pad {where} with value={value!r}: it does not fit {dtype}")
