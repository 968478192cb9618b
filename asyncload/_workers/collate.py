"""Makes batches of samples, as torch does or with padding. The usual kinds need no torch."""

import copy
import dataclasses
import functools
import numbers
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from asyncload._ipc.serialization import Stack, dtype_name, is_plain_tensor, tensor_bytes

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 "
    "complex64 complex128"
)
_DTYPES = {np.dtype(name): name for name in _NAMES.split()}
_SCALARS = {bool: "bool", int: "int64", float: "float64"} | {d.type: n for d, n in _DTYPES.items()}

Padding = float | Mapping[Any, float]
Axes = int | Mapping[Any, int] | None
Keys = tuple[Any, ...]  # the keys and positions that lead to a part of a sample


def default_collate(samples: Sequence[Any]) -> Any:
    from torch.utils.data import default_collate

    return default_collate(samples)  # type: ignore[arg-type]


def deferred_collate(samples: Sequence[Any], path: str = "") -> Any:
    """What `default_collate` gives, once it has been serialized.

    Anything irregular is left to torch itself, so promotions and errors are torch's. An error
    names the `path` of the part of a sample that is at fault.
    """
    kinds = {*map(type, samples)}
    checks = sys.modules.get("asyncload.decoders._checks")  # importing it would delay every start
    if checks and checks.ChannelsFirst in kinds and kinds <= {checks.ChannelsFirst, np.ndarray}:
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


def pad_collate(samples: Sequence[Any], *, value: Padding = 0, dim: Axes = None) -> tuple[Any, Any]:
    """Collate as torch does, but pad arrays at their ends. Returns `(batch, lengths)`.

    Every array, tensor and list of numbers is padded to the largest size in each dimension.
    `lengths` is nested like `batch`: it holds each array's unpadded sizes, and `None` for anything
    else. Set the options with `functools.partial`.

    Args:
        samples: The samples of one batch.
        value: What to pad with. A dict such as `{"labels": -100}` gives it for the parts under
            each key or tuple position, at any depth, and leaves 0 for the others.
        dim: The axis of each sample's array that `lengths` measures, or a dict of them as for
            `value`. `None` is 0. If arrays differ only along other axes it is an error, unless
            the axis was given for that very array.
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
    """`pad_collate` with its options. If `deferred`, tensors are made when a batch is unpickled."""

    value: Padding = 0
    dim: Axes = None
    deferred: bool = True

    def __call__(self, samples: Sequence[Any]) -> tuple[Any, Any]:
        if not len(samples):
            raise ValueError("pad_collate needs at least one sample")
        for name, option in ("value", self.value), ("dim", self.dim):
            for key, number in option.items() if isinstance(option, Mapping) else ():
                if not isinstance(number, numbers.Number):
                    raise TypeError(f"{name} must give a number for each key, got {option!r:.200}")
                if not _has_key(samples[0], key):
                    raise ValueError(
                        f"pad_collate has a {name}= for {key!r}, which the samples lack. Correct "
                        "the key, or leave it out"
                    )
        return self._collate(samples, ())

    def _collate(self, column: Sequence[Any], keys: Keys) -> tuple[Any, Any]:
        first = column[0]
        if isinstance(first, Mapping):
            if any(not isinstance(x, Mapping) or x.keys() != first.keys() for x in column):
                raise ValueError(
                    f"cannot collate {_name(keys)}: not all have the keys {list(first)}"
                )
            pairs = {k: self._collate([x[k] for x in column], (*keys, k)) for k in first}
            return {k: v[0] for k, v in pairs.items()}, {k: v[1] for k, v in pairs.items()}
        if all(map(_is_array, column)):
            return self._pad(column, keys)
        if isinstance(first, tuple | list):
            if any(not isinstance(x, tuple | list) or len(x) != len(first) for x in column):
                raise ValueError(
                    f"cannot collate {_name(keys)}: not every sample has {len(first)} parts there. "
                    "Only arrays and lists of numbers are padded, so stack the parts into an array."
                )
            names = getattr(first, "_fields", range(len(first)))
            columns = zip(names, zip(*column, strict=True), strict=True)
            parts = [self._collate(part, (*keys, n)) for n, part in columns]
            batch, lengths = [part[0] for part in parts], [part[1] for part in parts]
            if hasattr(first, "_fields"):
                return type(first)(*batch), type(first)(*lengths)
            return batch, lengths
        return self._plain(column), None

    def _plain(self, column: Sequence[Any]) -> Any:
        return deferred_collate(column) if self.deferred else default_collate(column)

    def _pad(self, column: Sequence[Any], keys: Keys) -> tuple[Any, Any]:
        where = _name(keys)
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
            _fill(batch, self._value_for(keys), where)
        for n, (row, shape) in enumerate(zip(rows, shapes, strict=True)):
            batch[(n, *map(slice, shape))] = row
        if native and self.deferred:
            batch = deferred_collate(batch)
        elif native:
            import torch

            batch = torch.from_numpy(batch)
        ragged = [axis for axis in range(rank) if any(s[axis] != full[axis] for s in shapes)]
        axis = self._axis_for(keys, rank, ragged)
        return batch, None if axis is None else self._plain([shape[axis] for shape in shapes])

    def _axis_for(self, keys: Keys, rank: int, ragged: list[int]) -> int | None:
        """The axis to measure, if the arrays have it. They differ along those that are `ragged`."""
        if isinstance(self.dim, Mapping):
            axis = _under(keys, self.dim)
            is_chosen = axis is not None
        else:
            axis, is_chosen = self.dim, self.dim is not None and not keys
        axis = axis or 0
        if not -rank <= axis < rank:
            return None
        if ragged and axis % rank not in ragged and not is_chosen:
            choice = {keys[-1]: ragged[-1]} if keys else ragged[-1]
            raise ValueError(
                f"cannot give the lengths of {_name(keys)}: the arrays differ along axis "
                f"{ragged[-1]}, and not along axis {axis}. Say which to measure, as in "
                f"functools.partial(pad_collate, dim={choice!r})"
            )
        return axis

    def _value_for(self, keys: Keys) -> float:
        return (_under(keys, self.value) or 0) if isinstance(self.value, Mapping) else self.value


def _under(keys: Keys, option: Mapping[Any, Any]) -> Any:
    """What an option gives for the innermost of these keys that it has, or `None`."""
    return next((option[key] for key in reversed(keys) if key in option), None)


def _name(keys: Keys) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in keys)


def _has_key(part: Any, key: Any) -> bool:
    """Whether a sample has this key, field or position at any depth."""
    if isinstance(part, tuple | list) and not _is_array(part):
        part = dict(zip(getattr(part, "_fields", range(len(part))), part, strict=True))
    if not isinstance(part, Mapping):
        return False
    return key in list(part) or any(_has_key(inner, key) for inner in part.values())


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, list):
        return all(isinstance(member, numbers.Real) for member in leaf)
    return getattr(leaf, "ndim", 0) > 0


def _numpy_rows(column: Sequence[Any], shape: tuple[int, ...]) -> tuple[list[Any], Any]:
    rows = [np.asarray(x) for x in column]
    # An empty array says little of its type, as `np.array([])` is of floats, and a list nothing.
    dtypes = {row.dtype for row in rows if row.size}
    dtypes = dtypes or {x.dtype for x in column if isinstance(x, np.ndarray)} or {np.dtype("i8")}
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(each.kind in "biu" for each in dtypes):
        raise ValueError("cannot pad uint64 beside signed integers: convert them to one type")
    return rows, np.empty(shape, dtype.newbyteorder("="))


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
