"""What the training process gets to see of a dataset that a factory built in another process."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

_MAX_ITEMS = 100_000  # a longer list would delay the first batch
_DATA_MODULES = ("builtins", "collections", "numpy", "pathlib")


class _DataPickler(pickle.Pickler):
    """Refuses the user's own classes, which the training process would get a second copy of."""

    def reducer_override(self, value: Any) -> Any:
        owner = value if callable(value) else type(value)
        if str(getattr(owner, "__module__", "")).partition(".")[0] not in _DATA_MODULES:
            raise pickle.PicklingError
        return NotImplemented


class _Pieces(list[bytes]):
    def write(self, data: bytes) -> None:
        self.append(bytes(data))


class DatasetSummary(int):
    """The dataset's length, carrying its small public attributes of plain data, each pickled."""

    fields: dict[str, bytes]

    @classmethod
    def of(cls, size: int, attributes: dict[str, Any]) -> "DatasetSummary":
        summary = cls(size)
        summary.fields = {}
        for name, value in attributes.items():
            with contextlib.suppress(Exception):
                items = len(value) if isinstance(value, list | tuple | dict | set | bytes) else 0
                if not name.startswith("_") and getattr(value, "size", items) <= _MAX_ITEMS:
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
        fields = {} if name.startswith("_") else getattr(self._summary(), "fields", {})
        if name not in fields:
            raise AttributeError(
                f"{name!r} is not available here: the factory builds the dataset in the workers, "
                "which send back only its length and its small attributes of plain data"
            )
        return pickle.loads(fields[name])
