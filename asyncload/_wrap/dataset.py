"""The trainer's side of `wrap`: the dataset as a workload, behind DataLoader's surface."""

import copy
import dataclasses
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import cloudpickle
import torch
from torch.utils.data import BatchSampler, SequentialSampler

from asyncload._arguments import flag
from asyncload._ipc import code_transfer
from asyncload._ipc.code_transfer import PackedCode
from asyncload._ipc.objects import attributes
from asyncload._loader.dataset import AsyncDataset
from asyncload._loader.epochs import Epochs
from asyncload._loader.options import LoaderOptions, check_function, count, split_options
from asyncload._loader.workload import Workload
from asyncload._order.schedule import GivenSampler, draw_seed
from asyncload._workers.collate import default_collate
from asyncload._workers.producer import DatasetWorkers, WorkerConfig
from asyncload._wrap import sandbox, spool
from asyncload._wrap.producer import (
    CollateWhole,
    DatasetProducer,
    is_map_style,
    layers,
    length,
    reads_batches,
    refuse_iterable_dataset,
)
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
        refuse_iterable_dataset(dataset)
        builds = callable(dataset) and not is_map_style(dataset)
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
        producer.unwraps = producer.batched and reads_batches(producer.dataset)
        return CollateWhole(collate_fn or default_collate) if producer.unwraps else collate_fn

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
        portable = dataclasses.replace(config, producer=self._portable_producer())
        return code_transfer.pack(portable, shares_memory=self.workers.local)

    def count(self) -> int:
        return length(self.producer.dataset)

    def fingerprint(self, count: int) -> str:
        """Nothing but the length can be known of the samples without reading them."""
        return f"a wrapped dataset of {count} samples"

    def explain_unpicklable(self, error: Exception) -> str:
        dataset = self.producer.dataset
        parts = (item for layer in layers(dataset) for item in attributes(layer).items())
        found = [
            f"{name} (a {type(part).__name__})" for name, part in parts if not _can_pickle(part)
        ]
        if not found:
            return super().explain_unpicklable(error)
        return (
            f"the dataset's {found[-1]} cannot be pickled, so it cannot reach workers that are not "
            f"forked. Have them build the dataset: wrap(lambda: {type(dataset).__name__}(...)). "
            f'To share it with them, pass multiprocessing_context="fork". {error}'
        )

    def clean_up(self) -> None:
        spool.sweep()


def _check(dataset: Any, *, needs_length: bool, built: bool) -> None:
    refuse_iterable_dataset(dataset)
    sized = hasattr(dataset, "__len__") or not needs_length
    if built and not (is_map_style(dataset) and sized):
        raise TypeError(
            "the function given to wrap() must return a dataset with __getitem__ and __len__, "
            f"not a {type(dataset).__name__}"
        )
    if not is_map_style(dataset):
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


# The attributes that DataLoader lets be assigned and acts on, and those that it does not let be.
_CODE = ("collate_fn", "worker_init_fn")
_SETTINGS = ("num_workers", "pin_memory", "timeout")
_FIXED = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers")


def wrap(
    dataset: Any,
    batch_size: int | None = 1,
    shuffle: bool | Literal["node"] | None = None,
    sampler: Iterable[Any] | None = None,
    batch_sampler: Iterable[Sequence[Any]] | None = None,
    num_workers: int | Literal["auto"] = "auto",
    collate_fn: Callable[[Any], Any] | None = None,
    pin_memory: bool = False,
    drop_last: bool = False,
    timeout: float = 0,
    worker_init_fn: Callable[[int], Any] | None = None,
    multiprocessing_context: Any = None,
    generator: torch.Generator | None = None,
    *,
    prefetch_factor: int | None = None,
    persistent_workers: bool = False,
    pin_memory_device: str = "",
    in_order: bool = True,
    remote: Prefixes = None,
    overlap: bool = True,
    **options: Any,
) -> "WrappedDataset":
    """Load a map-style dataset as DataLoader would, with concurrent reads and the cache.

    Workers are forks of this process, and run each sample once, as DataLoader's do. Sandboxed
    scouts run ahead of them to learn which remote files the samples open, so that those are
    fetched many at a time.

    It returns an `AsyncDataset` that also has DataLoader's attributes, such as `dataset`.
    Assigning its `collate_fn` or `worker_init_fn` applies from the next pass. Assigning
    `num_workers`, `pin_memory` or `timeout` also ends the pass in progress. Its `set_epoch` also
    calls the dataset's, inside a `Subset` or `ConcatDataset` too, here and in workers that persist.

    Args:
        dataset: Anything with `__getitem__` and `__len__`, or a function that builds it. Use a
            function if the constructor lists or reads a bucket. It runs once, here. Workers
            that are not forked call it again if its dataset cannot be pickled.
        batch_size: Samples in a batch. `None` yields single samples.
        shuffle: Whether each epoch has a new order.
        sampler: Yields the keys, of any kind that can be pickled, in place of `shuffle`.
        batch_sampler: Yields a list of keys for each batch.
        num_workers: Processes that run the dataset. `"auto"` starts one for each core, and more
            in the next pass if they were mostly blocked. Without a sandbox for scouts it starts
            four for each core, up to 32. 0 runs the dataset in this process, for debugging, with
            no scouts; the process is then hooked only while a sample runs.
        collate_fn: Makes a batch from a list of samples. The default gives what torch's does.
        pin_memory: Put batches in pinned memory, on a background thread.
        drop_last: Leave out a last batch that is short.
        timeout: Seconds without progress after which a read or a worker is given up. 0 is 300.
        worker_init_fn: Runs in each new worker, with its id. There `torch.initial_seed()` is that
            id plus a base that is new at each pass. In `__getitem__` it is the sample's own seed.
        generator: The default for `seed` is drawn from it.
        multiprocessing_context: `"spawn"` or `"forkserver"` makes the workers fresh interpreters.
        prefetch_factor: How many batches each worker may be ahead; 2 by default. Reads go further,
            within `prefetch_bytes`.
        persistent_workers: Keep the workers, and their state, from pass to pass. They see changes
            made here only after `refresh()`.
        pin_memory_device: Ignored.
        in_order: Ignored. Batches always come in order.
        remote: Folders to treat as remote, besides URLs and network filesystems; and the URL
            prefixes under which a GET by `requests`, `urllib` or fsspec reads a file.
        overlap: False runs no scouts. The cache still applies.
        **options: Those of `AsyncDataset`, except `cache_decoded`. With several ranks and no
            sampler, `shard` is required. `transform` cannot be used with a `__getitems__` that
            returns a finished batch, and `on_error="replace"` gives a batch of one for a bad one.
    """
    if options.get("cache_decoded") is not None:
        raise ValueError(
            f"cache_decoded={options['cache_decoded']!r} needs AsyncDataset: wrap() cannot tell "
            "which files a sample depends on without running it"
        )
    if generator is not None and options.get("seed") is None:
        options["seed"] = draw_seed(generator)
    options = {"shard": None, **options, "any_key": True}
    options.update(batch_size=batch_size, shuffle=shuffle, drop_last=drop_last)
    options.update(sampler=sampler, batch_sampler=batch_sampler, worker_init_fn=worker_init_fn)
    options.update(num_workers=num_workers, pin_memory=pin_memory, **_timeout(timeout))
    checked, order = split_options(options)  # before a factory, which may take minutes
    workers = DatasetWorkers(
        forked=_forks(multiprocessing_context) and not checked.decode_on,
        persistent=bool(persistent_workers),
        prefetch_factor=count(
            "prefetch_factor", 2 if prefetch_factor is None else prefetch_factor, 1
        ),
        no_scouts=_why_no_scouts(flag("overlap", overlap)),
        local=not checked.decode_on,
    )
    workload = DatasetWorkload(dataset, remote, workers, options)
    checked.collate_fn = workload.adopt_collate_fn(check_function("collate_fn", collate_fn))
    return WrappedDataset(
        Epochs(workload, checked, order),
        timeout=timeout,
        generator=generator,
        multiprocessing_context=multiprocessing_context,
        prefetch_factor=prefetch_factor,
        persistent_workers=persistent_workers,
        pin_memory_device=pin_memory_device,
        in_order=in_order,
    )


def _forks(context: Any) -> bool:
    """Whether workers are forks of the training process."""
    method = context.get_start_method() if hasattr(context, "get_start_method") else context
    if method not in (None, "fork", "spawn", "forkserver"):
        raise ValueError(
            "multiprocessing_context must be 'fork', 'spawn', 'forkserver' or a context, "
            f"got {context!r}"
        )
    return method == "fork" or (method is None and sys.platform == "linux")


def _why_no_scouts(overlap: bool) -> str:
    if not overlap:
        return "overlap is False"
    return "" if sandbox.available() else "this system has no sandbox for them"


def _timeout(seconds: Any) -> dict[str, Any]:
    """DataLoader's 0 stands for our default."""
    return {} if seconds == 0 else {"timeout": seconds}


class WrappedDataset(AsyncDataset):
    """What `wrap` returns: an `AsyncDataset` with DataLoader's attributes."""

    def __init__(self, epochs: Epochs, **attributes: Any) -> None:
        self._epochs = epochs
        vars(self).update(attributes)

    def __copy__(self) -> Self:
        """A copy has workers and a cursor of its own, and the same dataset."""
        twin = super().__copy__()
        twin._epochs.workload = self._workload.twin()
        return twin

    @property
    def _workload(self) -> DatasetWorkload:
        assert isinstance(self._epochs.workload, DatasetWorkload)
        return self._epochs.workload

    def set_epoch(self, n: int, start_batch: int | None = None) -> None:
        """As for `AsyncDataset`. It also calls the dataset's `set_epoch`, if that has one."""
        if isinstance(n, numbers.Integral) and n >= 0:  # first, since it may change the length
            self._workload.set_epoch(int(n))
        super().set_epoch(n, start_batch)

    def refresh(self) -> None:
        """Have the next pass start new workers, though `persistent_workers` is set."""
        self._workload.mark_changed()

    def __iter__(self) -> Iterator[Any]:
        return _SizedIterator(super().__iter__(), self._epochs.steps)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CODE or name in _SETTINGS:
            self._assign(name, value)
        elif name not in _FIXED:
            super().__setattr__(name, value)
        elif (old := getattr(self, name)) is not value and old != value:
            raise ValueError(f"{name} cannot be changed, as on a DataLoader: call wrap() again")

    def _assign(self, name: str, value: Any) -> None:
        """New code waits for the next pass. A new setting needs new helpers, so ends this one."""
        given = _timeout(value) if name == "timeout" else {name: value}
        checked = getattr(LoaderOptions(**given), name)
        if name == "collate_fn":
            checked = self._workload.adopt_collate_fn(checked)
        if name == "timeout":
            vars(self)[name] = value
        if checked == getattr(self._epochs.options, name):
            return
        options = copy.copy(self._epochs.options)  # a copy of the loader shares them
        setattr(options, name, checked)
        options.check_shares()
        if name in _SETTINGS:
            self.close()
        self._epochs.options = options
        self._workload.mark_changed()

    @property
    def dataset(self) -> Any:
        """The dataset, or the one that your function built."""
        return self._workload.producer.dataset

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """The function that makes batches, as a DataLoader would show it."""
        collate_fn = self._epochs.options.collate_fn
        if isinstance(collate_fn, CollateWhole):
            collate_fn = collate_fn.collate_fn
        if collate_fn is not None and collate_fn is not default_collate:
            return collate_fn
        data = torch.utils.data
        return data.default_collate if self._epochs.schedule.batched else data.default_convert

    @property
    def batch_size(self) -> int | None:
        """`None` with a batch sampler, or for single samples."""
        order = self._epochs.schedule.options
        return order.batch_size if order.batch_sampler is None else None

    @property
    def sampler(self) -> Any:
        """As for `AsyncDataset`. Beside a batch sampler it is an unused one, as in torch."""
        schedule = self._epochs.schedule
        if schedule.options.batch_sampler is None or schedule.options.given is None:
            return super().sampler
        return GivenSampler(schedule, SequentialSampler(self.dataset))

    @property
    def batch_sampler(self) -> Any:
        """Your batch sampler, or one that batches `sampler`. `None` for single samples."""
        if self.batch_size is None:
            return super().batch_sampler
        return _OwnBatchSampler(self.sampler, self.batch_size, self.drop_last, self._epochs.steps)

    @property
    def drop_last(self) -> bool:
        """Whether a short last batch is left out."""
        return self._epochs.schedule.options.drop_last

    @property
    def num_workers(self) -> int:
        """The number given, or for `"auto"`, the number that the next pass would start."""
        return self._epochs.worker_count()

    @property
    def pin_memory(self) -> bool:
        """Whether batches are pinned."""
        return self._epochs.options.pin_memory

    @property
    def worker_init_fn(self) -> Callable[[int], Any] | None:
        """The function that runs in each new worker."""
        return self._epochs.options.worker_init_fn


class _OwnBatchSampler(BatchSampler):
    """Its length is the loader's, which may be one rank's part of the sampler's."""

    def __init__(self, sampler: Any, size: int, drop_last: bool, steps: Callable[[], int]) -> None:
        super().__init__(sampler, size, drop_last)
        self._steps = steps

    def __len__(self) -> int:
        return self._steps()


class _SizedIterator(Iterator[Any]):
    """A pass with a `len`, which is that of a whole epoch however many batches are left."""

    def __init__(self, batches: Iterator[Any], steps: Callable[[], int]) -> None:
        self._batches = batches
        self._steps = steps

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return self._steps()

    def __bool__(self) -> bool:
        return True
