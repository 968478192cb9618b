"""`wrap`: an `AsyncDataset` over a map-style dataset."""

import dis
import io
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from asyncload._loader.dataset import AsyncDataset
from asyncload._loader.epochs import Epochs
from asyncload._loader.options import split_options
from asyncload._loader.workload import Workload
from asyncload._workers.collate import default_collate
from asyncload._wrap import changes, shapes, spool
from asyncload._wrap.producer import DatasetProducer
from asyncload._wrap.routes import as_text, as_url
from asyncload._wrap.summary import DatasetView

Prefixes = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None

# DataLoader's, and moot here: workers always persist, are never forks of the training process, and
# read ahead by bytes; batches always come in order.
_IGNORED = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "in_order")
_EPOCH_NUMBER = re.compile(r"(?<!per_)epoch(?!s|_len|_size)")  # as an attribute's name


def wrap(
    dataset: Any, *, remote: Prefixes = None, overlap: bool = True, **options: Any
) -> "WrappedDataset":
    """Load a map-style dataset as DataLoader would, with concurrent reads and the cache.

    In the workers, read-only `open`, `stat` and folder listings of remote files go through the I/O
    process. While one sample waits, the worker runs another: one at a time, so the dataset need
    not be thread-safe.

    Args:
        dataset: Anything with `__getitem__` and `__len__`, or a function that builds it. Use a
            function if the dataset holds an open file or lists a bucket in its constructor.
        remote: Folders to treat as remote, besides URLs and network filesystems.
        overlap: False finishes each sample before starting the next, for a dataset that holds a
            lock or uses a module global across an `open`. The cache still applies.
        **options: As for `AsyncDataset`. With several ranks and no sampler, `shard` is required.
    """
    options = _translate(options)
    workload = DatasetWorkload(dataset, remote, overlap, options)
    return WrappedDataset(Epochs(workload, *split_options(options)), workload.producer)


class WrappedDataset(AsyncDataset):
    """What `wrap` returns. It adds two of DataLoader's attributes, and changes no behaviour."""

    def __init__(self, epochs: Epochs, producer: DatasetProducer) -> None:
        self._epochs = epochs
        self._producer = producer

    @property
    def dataset(self) -> Any:
        """The dataset. If a function builds it, a view of its length and plain attributes."""
        if self._producer.factory is None:
            return self._producer.dataset
        return DatasetView(self._epochs.summary)

    @property
    def collate_fn(self) -> Callable[[Any], Any] | None:
        """The function that makes batches, as a DataLoader would show it."""
        collate_fn = self._epochs.options.collate_fn
        if isinstance(collate_fn, shapes.CollateWhole):
            collate_fn = collate_fn.collate_fn
        if collate_fn in (None, default_collate) and self._producer.batched:
            import torch.utils.data

            return torch.utils.data.default_collate
        return collate_fn


class DatasetWorkload(Workload):
    """The user's dataset, watched for changes that the workers should see; or its factory."""

    producer: DatasetProducer

    def __init__(
        self, dataset: Any, remote: Prefixes, overlap: bool, options: dict[str, Any]
    ) -> None:
        """It may put another `collate_fn` in `options`."""
        if not isinstance(overlap, bool):
            raise TypeError(f"overlap must be True or False, not {overlap!r}")
        factory = _factory_of(dataset)
        producer = DatasetProducer(
            None if factory else dataset, factory, _prefixes(remote), overlap
        )
        producer.batched = (
            options.get("batch_size", 1) is not None or options.get("batch_sampler") is not None
        )
        producer.transformed = options.get("transform") is not None
        collate_fn = options.get("collate_fn")
        if producer.batched and (
            callable(collate_fn) if factory else shapes.reads_batches(dataset)
        ):
            options["collate_fn"] = shapes.CollateWhole(collate_fn or default_collate)
            producer.unwraps = True
        self.producer = producer
        self.counts_itself = factory is None
        self._watch = None if factory else changes.ChangeWatcher(dataset)
        self._seen_size = 0 if factory else len(dataset)
        self._changed = False
        if options.get("num_workers") == 0:
            producer.watch = self._watch

    def count(self) -> int:
        return len(self.producer.dataset)

    def fingerprint(self, count: int) -> str:
        """Nothing but the length can be known of the samples without reading them."""
        return f"a wrapped dataset of {count} samples"

    def has_changed(self) -> bool:
        if self._watch is not None:
            size, self._seen_size = self._seen_size, self.count()
            changed = self._watch.take()
            if changed or size != self._seen_size:
                if _is_work_of_set_epoch(self.producer.dataset, changed):
                    self.producer.sets_epoch = False
                self._changed = True
        return self._changed

    def sent(self) -> None:
        self._changed = False

    def explain_unpicklable(self, error: Exception) -> str:
        found = changes.find_unpicklable(self.producer.dataset, _try_pickle)
        if found is None:
            return super().explain_unpicklable(error)
        path, value = found
        name = type(self.producer.dataset).__name__
        return (
            f"{changes.spell(path)} (a {type(value).__name__}) cannot be pickled, so it cannot "
            f"reach the workers. Have them build the dataset: wrap(lambda: {name}(...)). {error}"
        )

    def clean_up(self) -> None:
        spool.sweep()


def _factory_of(dataset: Any) -> Callable[[], Any] | None:
    if shapes.is_map_style(dataset):
        if not hasattr(dataset, "__len__"):
            raise TypeError(f"wrap() needs a dataset with __len__; {type(dataset)!r} has none")
        return None
    if callable(dataset):
        factory: Callable[[], Any] = dataset
        return factory
    raise TypeError(
        "wrap() takes a map-style dataset, with __getitem__ and __len__, or a function that builds "
        f"one, not {type(dataset)!r}. For a list of files, use AsyncDataset."
    )


def _prefixes(remote: Prefixes) -> list[str]:
    if remote is None:
        return []
    single = isinstance(remote, str | bytes | os.PathLike) or not isinstance(remote, Iterable)
    names = [as_text(name) for name in ([remote] if single else remote)]  # type: ignore[union-attr]
    if not all(names):
        raise TypeError(f"remote must be a folder or a list of folders, not {remote!r}")
    return [os.path.abspath(os.path.expanduser(n)) for n in names if n and not as_url(n)]


def _translate(options: dict[str, Any]) -> dict[str, Any]:
    """DataLoader's arguments as ours."""
    options = {name: value for name, value in options.items() if name not in _IGNORED}
    if options.get("cache_decoded") is not None:
        raise ValueError(
            f"cache_decoded={options['cache_decoded']!r} needs AsyncDataset: wrap() cannot tell "
            "which files a sample depends on without running it"
        )
    if (generator := options.pop("generator", None)) is not None:
        options.setdefault("seed", generator.initial_seed())
    if options.get("timeout") == 0:  # DataLoader's default
        del options["timeout"]
    options.setdefault("shard", None)
    return options


def _is_work_of_set_epoch(dataset: Any, changed: changes.Changes) -> bool:
    """If the user calls the dataset's `set_epoch`, the workers must not overrule the number."""
    codes = [getattr(setter, "__code__", None) for setter in shapes.epoch_setters(dataset)]
    steps = [step for code in codes if code is not None for step in dis.get_instructions(code)]
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    used = {step.argval for step in steps if step.opcode in dis.hasname}
    return any(
        _EPOCH_NUMBER.search(name) or name in (stored if rebound else used)
        for path, rebound in changed.items()
        for name in path[-1:]
        if isinstance(name, str)
    )


def _try_pickle(value: Any) -> None:
    cloudpickle.dump(value, io.BytesIO(), protocol=5, buffer_callback=lambda buffer: None)
