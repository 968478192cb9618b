"""A wrapped dataset as the training process sees it."""

import copy
import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import cloudpickle

from asyncload._ipc import code_transfer
from asyncload._ipc.code_transfer import PackedCode
from asyncload._ipc.objects import attributes
from asyncload._loader.workload import Workload
from asyncload._workers.collate import default_collate
from asyncload._workers.producer import DatasetWorkers, WorkerConfig
from asyncload._wrap import shapes, spool
from asyncload._wrap.producer import DatasetProducer
from asyncload._wrap.routes import as_text, as_url

Prefixes = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


class DatasetWorkload(Workload):
    """The user's dataset. Workers see it as it is when they start, so nothing here watches it."""

    producer: DatasetProducer
    workers: DatasetWorkers
    goes_on_after_error = True  # as DataLoader's iterator does

    def __init__(
        self, dataset: Any, remote: Prefixes, workers: DatasetWorkers, options: dict[str, Any]
    ) -> None:
        self.workers = workers
        self.epochs_set = []
        self.producer = producer = DatasetProducer(
            _prefixes(remote), options.get("storage_options")
        )
        producer.batched = options["batch_size"] is not None or options["batch_sampler"] is not None
        producer.transform = options.get("transform")
        shapes.refuse_iterable_dataset(dataset)
        builds = callable(dataset) and not shapes.is_map_style(dataset)
        self._factory = dataset if builds else None
        producer.dataset = producer.build(dataset) if builds else dataset
        sampled = options["sampler"] is not None or options["batch_sampler"] is not None
        _check(producer.dataset, needs_length=not sampled, built=builds)
        self._changed = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"producer": self._portable_producer()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.producer.dataset is None:
            self.producer.dataset = self.producer.build(self._factory)  # type: ignore[arg-type]

    def twin(self) -> "DatasetWorkload":
        """A copy for another loader, which shares the dataset."""
        twin = object.__new__(DatasetWorkload)
        vars(twin).update(vars(self), producer=copy.copy(self.producer), epochs_set=[])
        return twin

    def _portable_producer(self) -> DatasetProducer:
        """A factory's dataset that cannot be pickled is built again where it is needed."""
        if self._factory is None or _can_pickle(self.producer.dataset):
            return self.producer
        producer = copy.copy(self.producer)
        producer.dataset, producer.factory, producer.length = None, self._factory, self.count()
        return producer

    def adopt_collate_fn(self, collate_fn: Any) -> Any:
        """The workers' function, which must unwrap what `__getitems__` gives in one piece."""
        producer = self.producer
        producer.unwraps = producer.batched and shapes.reads_batches(producer.dataset)
        return (
            shapes.CollateWhole(collate_fn or default_collate) if producer.unwraps else collate_fn
        )

    def set_epoch(self, epoch: int) -> None:
        """Call the dataset's own, here and then in any workers that persist."""
        self.producer.set_epoch(epoch)
        self.epochs_set.append(epoch)

    def mark_changed(self) -> None:
        """Have the next pass start new workers."""
        self._changed = True

    def has_changed(self) -> bool:
        return self._changed

    def pack(self, config: WorkerConfig) -> PackedCode | WorkerConfig:
        """Only fresh interpreters need a pickle."""
        self._changed = False
        if self.workers.forked or config.settings.num_workers == 0:
            return config
        return code_transfer.pack(dataclasses.replace(config, producer=self._portable_producer()))

    def count(self) -> int:
        return shapes.length(self.producer.dataset)

    def fingerprint(self, count: int) -> str:
        """Nothing but the length can be known of the samples without reading them."""
        return f"a wrapped dataset of {count} samples"

    def explain_unpicklable(self, error: Exception) -> str:
        dataset = self.producer.dataset
        parts = (item for layer in shapes.layers(dataset) for item in attributes(layer).items())
        found = [
            f"{name} (a {type(part).__name__})" for name, part in parts if not _can_pickle(part)
        ]
        if not found:
            return super().explain_unpicklable(error)
        return (
            f"the dataset's {found[-1]} cannot be pickled, so it cannot reach workers that are not "
            f"forked. Have them build the dataset: wrap(lambda: {type(dataset).__name__}(...)). "
            f"{error}"
        )

    def clean_up(self) -> None:
        spool.sweep()


def _check(dataset: Any, *, needs_length: bool, built: bool) -> None:
    shapes.refuse_iterable_dataset(dataset)
    sized = hasattr(dataset, "__len__") or not needs_length
    if built and not (shapes.is_map_style(dataset) and sized):
        raise TypeError(
            "the function given to wrap() must return a dataset with __getitem__ and __len__, "
            f"not a {type(dataset).__name__}"
        )
    if not shapes.is_map_style(dataset):
        raise TypeError(
            "wrap() takes a map-style dataset, with __getitem__ and __len__, or a function that "
            f"builds one, not {type(dataset)!r}. For a list of files, use AsyncDataset."
        )
    if not sized:
        raise TypeError(
            f"wrap() needs a sampler, or a dataset with __len__; {type(dataset)!r} has none"
        )


def _prefixes(remote: Prefixes) -> list[str]:
    if remote is None:
        return []
    single = isinstance(remote, str | bytes | os.PathLike) or not isinstance(remote, Iterable)
    names = [as_text(name) for name in ([remote] if single else remote)]  # type: ignore[union-attr]
    if not all(names):
        raise TypeError(f"remote must be a folder or a URL, or a list of them, not {remote!r}")
    return [n if as_url(n) else os.path.abspath(os.path.expanduser(n)) for n in names if n]


def _can_pickle(value: Any) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:
            cloudpickle.dump(value, nowhere, protocol=5, buffer_callback=lambda buffer: None)
    except Exception:
        return False
    return True
