"""What the training process gets to see of a dataset that a factory built in another process."""

import contextlib
import numbers
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncload._ipc.serialization import is_plain_tensor

# More would delay the first batch by over half a second. Numbers, such as labels, pickle quickly.
_MAX_ITEMS = 100_000
_MAX_NUMBERS = 20_000_000
_DATA_MODULES = ("builtins", "collections", "numpy", "pathlib")


class _DataPickler(pickle.Pickler):
    """Refuses the user's own classes, which the training process would get a second copy of."""

    def reducer_override(self, value: Any) -> Any:
        if is_plain_tensor(value):
            return _as_tensor, (value.numpy(),)
        if value is _as_tensor:
            return NotImplemented
        owner = value if callable(value) else type(value)
        if str(getattr(owner, "__module__", "")).partition(".")[0] not in _DATA_MODULES:
            raise pickle.PicklingError
        return NotImplemented


def _as_tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


def _is_small(value: Any) -> bool:
    if isinstance(value, np.ndarray) or is_plain_tensor(value):
        numeric = value.ndim < 3 and str(value.dtype) != "object" and value.itemsize <= 8
        return bool(value.nbytes // value.itemsize <= (_MAX_NUMBERS if numeric else _MAX_ITEMS))
    if isinstance(value, list | tuple) and value and isinstance(value[0], numbers.Number):
        return len(value) <= _MAX_NUMBERS
    return not isinstance(value, list | tuple | dict | set | bytes) or len(value) <= _MAX_ITEMS


class _Pieces(list[bytes]):
    def write(self, data: bytes) -> None:
        self.append(bytes(data))


class DatasetSummary(int):
    """The dataset's length, carrying its small public attributes of plain data, each pickled."""

    fields: dict[str, bytes]
    loaded: dict[str, Any]  # those that have been asked for

    @classmethod
    def of(cls, size: int, attributes: dict[str, Any]) -> "DatasetSummary":
        summary = cls(size)
        summary.fields, summary.loaded = {}, {}
        for name, value in attributes.items():
            with contextlib.suppress(Exception):
                if not name.startswith("_") and _is_small(value):
                    pieces = _Pieces()
                    _DataPickler(pieces, protocol=4).dump(value)
                    summary.fields[name] = b"".join(pieces)
        return summary


class DatasetView:
    """Stands for that dataset: its length, and attributes such as `classes`. It is read-only."""

    __slots__ = ("_summary",)

    def __init__(self, summary: Callable[[], int]) -> None:
        self._summary = summary

    def __len__(self) -> int:
        return int(self._summary())

    def __getattr__(self, name: str) -> Any:
        summary: Any = None if name.startswith("_") else self._summary()
        if name not in getattr(summary, "fields", ()):
            raise AttributeError(
                f"{name!r} is not available here: the factory builds the dataset in the workers, "
                f"which send back only its length and its attributes of plain data, of up to "
                f"{_MAX_NUMBERS:,} numbers or {_MAX_ITEMS:,} other items"
            )
        if name not in summary.loaded:
            summary.loaded[name] = pickle.loads(summary.fields[name])
        return summary.loaded[name]
