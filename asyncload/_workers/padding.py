"""Collation for samples whose arrays differ in size."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from asyncload._workers.collate import default_collate, deferred_collate


def pad_collate(samples: Sequence[Any], *, value: float = 0, dim: int = 0) -> tuple[Any, Any]:
    """Collate as torch does, but pad arrays at their ends. Returns `(batch, lengths)`.

    Every array, tensor and list of numbers in the samples is padded with `value` to the largest
    size in each dimension. `lengths` is nested like `batch`: it holds each array's unpadded sizes
    along `dim`, and `None` for anything else. Set the options with `functools.partial`.
    """
    return _Padder(value, dim, deferred=False)(samples)


def without_torch(collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For `pad_collate`, a twin that needs no torch and gives the same once serialized."""
    if collate_fn is pad_collate:
        return _Padder()
    if isinstance(collate_fn, functools.partial) and collate_fn.func is pad_collate:
        options = collate_fn.keywords
        if not collate_fn.args and options.keys() <= {"value", "dim"}:
            return _Padder(**options)
    return collate_fn


@dataclasses.dataclass(frozen=True)
class _Padder:
    value: float = 0
    dim: int = 0
    deferred: bool = True

    def __call__(self, samples: Sequence[Any]) -> tuple[Any, Any]:
        if not len(samples):
            raise ValueError("pad_collate needs at least one sample")
        return self._collate(samples, "sample")

    def _collate(self, column: Sequence[Any], where: str) -> tuple[Any, Any]:
        first = column[0]
        if isinstance(first, Mapping):
            if any(not isinstance(x, Mapping) or x.keys() != first.keys() for x in column):
                raise ValueError(f"cannot collate {where}: not all have the keys {list(first)}")
            pairs = {k: self._collate([x[k] for x in column], f"{where}[{k!r}]") for k in first}
            return {k: v[0] for k, v in pairs.items()}, {k: v[1] for k, v in pairs.items()}
        if all(map(_is_array, column)):
            return self._pad(column, where)
        if isinstance(first, tuple | list):
            if any(not isinstance(x, tuple | list) or len(x) != len(first) for x in column):
                raise ValueError(
                    f"cannot collate {where}: not every sample has {len(first)} parts there. Only "
                    "arrays and lists of numbers are padded, so stack the parts into an array."
                )
            columns = enumerate(zip(*column, strict=True))
            parts = [self._collate(part, f"{where}[{n}]") for n, part in columns]
            batch, lengths = [part[0] for part in parts], [part[1] for part in parts]
            if hasattr(first, "_fields"):
                return type(first)(*batch), type(first)(*lengths)
            return batch, lengths
        return self._plain(column), None

    def _plain(self, column: Sequence[Any]) -> Any:
        return deferred_collate(column) if self.deferred else default_collate(column)

    def _pad(self, column: Sequence[Any], where: str) -> tuple[Any, Any]:
        shapes = [(len(x),) if isinstance(x, list) else tuple(x.shape) for x in column]
        rank = len(shapes[0])
        if any(len(shape) != rank for shape in shapes):
            raise ValueError(
                f"cannot pad {where}: the number of dimensions varies, in {sorted(set(shapes))}"
            )
        full = tuple(max(sizes) for sizes in zip(*shapes, strict=True))
        native = all(isinstance(x, list | np.ndarray) for x in column)
        rows, batch = (_numpy_rows if native else _torch_rows)(column, (len(column), *full))
        if any(shape != full for shape in shapes):
            _fill(batch, self.value, where)
        for n, (row, shape) in enumerate(zip(rows, shapes, strict=True)):
            batch[(n, *map(slice, shape))] = row
        if native and self.deferred:
            batch = deferred_collate(batch)
        elif native:
            import torch

            batch = torch.from_numpy(batch)
        measured = -rank <= self.dim < rank
        return batch, self._plain([shape[self.dim] for shape in shapes]) if measured else None


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, list):
        return all(isinstance(member, numbers.Real) for member in leaf)
    return getattr(leaf, "ndim", 0) > 0


def _numpy_rows(column: Sequence[Any], shape: tuple[int, ...]) -> tuple[list[Any], Any]:
    rows = [np.asarray(x) for x in column]
    # An empty list says nothing of its type.
    dtypes = {row.dtype for row, x in zip(rows, column, strict=True) if row.size or row is x}
    return rows, np.empty(shape, np.result_type(*dtypes or [np.int64]).newbyteorder("="))


def _torch_rows(column: Sequence[Any], shape: tuple[int, ...]) -> tuple[list[Any], Any]:
    import torch

    # Arrays are copied because torch takes neither read-only ones nor negative strides.
    rows = [x.detach() if torch.is_tensor(x) else torch.from_numpy(np.array(x)) for x in column]
    dtypes = {row.dtype for row in rows if row.numel()} or {rows[0].dtype}
    return rows, torch.empty(shape, dtype=functools.reduce(torch.promote_types, dtypes))


def _fill(batch: Any, value: float, where: str) -> None:
    """NumPy and torch would both wrap or truncate a value that an integer type cannot hold."""
    name = str(batch.dtype).removeprefix("torch.")
    if name == "bool" or name.startswith(("int", "uint")):
        low, high = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
        if not low <= value <= high or value != int(value):
            raise ValueError(f"cannot pad {where} with value={value!r}: it does not fit {name}")
    batch[...] = value
