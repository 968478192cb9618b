"""`wrap`: an `AsyncDataset` over a map-style dataset, with DataLoader's surface."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from asyncload._loader.dataset import AsyncDataset
from asyncload._loader.epochs import Epochs
from asyncload._loader.options import LoaderOptions, check_function, split_options
from asyncload._machine import cpus
from asyncload._order.handles import GivenSampler
from asyncload._order.ranks import local_ranks
from asyncload._workers.collate import default_collate
from asyncload._wrap.shapes import CollateWhole
from asyncload._wrap.summary import DatasetView
from asyncload._wrap.workload import DatasetWorkload, Prefixes

# The attributes that DataLoader lets be assigned and acts on, and those that it does not let be.
_CODE = ("collate_fn", "worker_init_fn")
_SETTINGS = ("num_workers", "pin_memory", "timeout")
_FIXED = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset")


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

    In the workers, read-only `open`, `stat` and folder listings of remote files go through the I/O
    process, as do the reads of well-known C libraries. While one sample waits, the worker runs
    another: one at a time, so the dataset need not be thread-safe.

    Args:
        dataset: Anything with `__getitem__` and `__len__`, or a function that builds it. Use a
            function if the dataset holds an open file or lists a bucket in its constructor.
        batch_size: Samples in a batch. `None` yields single samples.
        shuffle: Whether each epoch has a new order.
        sampler: Yields the keys, of any kind that can be pickled, in place of `shuffle`.
        batch_sampler: Yields a list of keys for each batch.
        num_workers: Processes that run the dataset. `"auto"` adds them while training waits; 0
            runs it in this process, for debugging.
        collate_fn: Makes a batch from a list of samples. The default gives what torch's does.
        pin_memory: Put batches in pinned memory, on a thread of ours.
        drop_last: Leave out a last batch that is short.
        timeout: Seconds without progress after which a read or a worker is given up. 0 is 300.
        worker_init_fn: Runs in each new worker, with its id.
        generator: Its initial seed is the default for `seed`.
        multiprocessing_context, persistent_workers: Ignored. Workers always persist, and are never
            forks of this process.
        prefetch_factor: Ignored. `prefetch_bytes` bounds reading ahead.
        pin_memory_device, in_order: Ignored. Batches always come in order.
        remote: Folders to treat as remote, besides URLs and network filesystems.
        overlap: False runs nothing else until a sample has finished, for a dataset that holds a
            lock across an `open` or must run exactly once a sample. The cache still applies.
        **options: As for `AsyncDataset`. With several ranks and no sampler, `shard` is required.
    """
    if options.get("cache_decoded") is not None:
        raise ValueError(
            f"cache_decoded={options['cache_decoded']!r} needs AsyncDataset: wrap() cannot tell "
            "which files a sample depends on without running it"
        )
    if generator is not None:
        options.setdefault("seed", generator.initial_seed())
    options = {"shard": None, **options, "any_key": True}
    options.update(batch_size=batch_size, shuffle=shuffle, drop_last=drop_last)
    options.update(sampler=sampler, batch_sampler=batch_sampler, worker_init_fn=worker_init_fn)
    options.update(num_workers=num_workers, pin_memory=pin_memory, **_timeout(timeout))
    workload = DatasetWorkload(dataset, remote, overlap, options)
    options["collate_fn"] = workload.adopt_collate_fn(check_function("collate_fn", collate_fn))
    return WrappedDataset(
        Epochs(workload, *split_options(options)),
        workload,
        timeout=timeout,
        generator=generator,
        multiprocessing_context=multiprocessing_context,
        prefetch_factor=prefetch_factor,
        persistent_workers=persistent_workers,
        pin_memory_device=pin_memory_device,
        in_order=in_order,
    )


def _timeout(seconds: Any) -> dict[str, Any]:
    """DataLoader's 0 stands for our default."""
    return {} if seconds == 0 else {"timeout": seconds}


class WrappedDataset(AsyncDataset):
    """What `wrap` returns: an `AsyncDataset` with DataLoader's attributes."""

    def __init__(self, epochs: Epochs, workload: DatasetWorkload, **attributes: Any) -> None:
        self._epochs = epochs
        self._workload = workload
        vars(self).update(attributes)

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
        """The dataset. If a function builds it, a view of its length and plain attributes."""
        if self._workload.producer.factory is None:
            return self._workload.producer.dataset
        return DatasetView(self._epochs.summary)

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
        """The number given, or for `"auto"`, the cores that this rank has."""
        given = self._epochs.options.num_workers
        return cpus(local_ranks()) if given is None else given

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
