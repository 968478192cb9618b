"""What a map-style dataset offers, seen through the datasets that wrap it."""

from collections.abc import Callable, Iterator
from typing import Any

from asyncload._ipc.objects import attributes


def is_map_style(value: object) -> bool:
    indexed = hasattr(type(value), "__getitem__") and not isinstance(value, type)
    return indexed and not _is_iterable_dataset(value)


def refuse_iterable_dataset(value: object) -> None:
    if _is_iterable_dataset(value):
        raise TypeError(
            f"wrap() takes a map-style dataset, and {type(value).__name__} is an IterableDataset. "
            "Move the code that reads one shard into a function, and pass that to "
            "asyncload.records(pattern, read=...)."
        )


def length(dataset: Any) -> int:
    """0 for a dataset without one, which only a sampler can give keys to."""
    return len(dataset) if hasattr(dataset, "__len__") else 0


def _is_iterable_dataset(value: object) -> bool:
    return any(base.__name__ == "IterableDataset" for base in type(value).__mro__)


def layers(dataset: Any) -> Iterator[Any]:
    """The dataset, and those inside it if it is a `Subset`, a `ConcatDataset` or their like."""
    yield dataset
    for inner in _inner(dataset):
        yield from layers(inner)


def epoch_setters(dataset: Any) -> list[Callable[[int], object]]:
    """A wrapper that has its own `set_epoch` is trusted to pass it on."""
    if callable(setter := getattr(dataset, "set_epoch", None)):
        return [setter]
    found = [setter for inner in _inner(dataset) for setter in epoch_setters(inner)]
    return list(dict.fromkeys(found))


def reads_batches(dataset: Any) -> bool:
    """torch's own `__getitems__` methods only pass the call on, or else loop."""
    method = getattr(dataset, "__getitems__", None)
    if not callable(method):
        return False
    if getattr(method, "__module__", None) == "torch.utils.data.dataset":
        return any(reads_batches(inner) for inner in _inner(dataset))
    return True


def _inner(dataset: Any) -> list[Any]:
    fields = attributes(dataset)
    parts = fields.get("datasets", ())
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    found = [fields.get("dataset"), *(parts if isinstance(parts, list | tuple) else ())]
    return [part for part in found if part is not dataset and is_map_style(part)]


class WholeBatch:
    """Takes a sample's place when `__getitems__` returns the batch in one piece."""

    def __init__(self, batch: Any = None) -> None:
        self.batch = batch


class CollateWhole:
    """Gives `collate_fn` exactly what `__getitems__` returned."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.collate_fn = collate_fn

    def __call__(self, samples: list[Any]) -> Any:
        return self.collate_fn(samples[0].batch if type(samples[0]) is WholeBatch else samples)
