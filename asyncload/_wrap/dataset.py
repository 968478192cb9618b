"""`wrap`: an `AsyncDataset` over a map-style dataset, with DataLoader's surface."""

import copy
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from asyncload._arguments import flag
from asyncload._loader.dataset import AsyncDataset
from asyncload._loader.epochs import Epochs
from asyncload._loader.options import LoaderOptions, check_function, count, split_options
from asyncload._order.handles import GivenSampler
from asyncload._order.schedule import draw_seed
from asyncload._workers.collate import default_collate
from asyncload._workers.producer import DatasetWorkers
from asyncload._wrap import sandbox
from asyncload._wrap.shapes import CollateWhole
from asyncload._wrap.workload import DatasetWorkload, Prefixes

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

    Args:
        dataset: Anything with `__getitem__` and `__len__`, or a function that builds it. Use a
            function if the constructor lists or reads a bucket. It runs once, here.
        batch_size: Samples in a batch. `None` yields single samples.
        shuffle: Whether each epoch has a new order.
        sampler: Yields the keys, of any kind that can be pickled, in place of `shuffle`.
        batch_sampler: Yields a list of keys for each batch.
        num_workers: Processes that run the dataset. `"auto"` starts one for each core; 0 runs
            it in this process, for debugging.
        collate_fn: Makes a batch from a list of samples. The default gives what torch's does.
        pin_memory: Put batches in pinned memory, on a thread of ours.
        drop_last: Leave out a last batch that is short.
        timeout: Seconds without progress after which a read or a worker is given up. 0 is 300.
        worker_init_fn: Runs in each new worker, with its id.
        generator: The default for `seed` is drawn from it.
        multiprocessing_context: `"spawn"` or `"forkserver"` makes the workers fresh interpreters.
        prefetch_factor: How many batches each worker may be ahead; 2 by default. Reads go further,
            within `prefetch_bytes`.
        persistent_workers: Keep the workers, and their state, from pass to pass. They see changes
            made here only after `refresh()`.
        pin_memory_device, in_order: Ignored. Batches always come in order.
        remote: Folders to treat as remote, besides URLs and network filesystems; and the URL
            prefixes under which a GET by `requests` or `urllib` reads a file.
        overlap: False runs no scouts. The cache still applies.
        **options: As for `AsyncDataset`. With several ranks and no sampler, `shard` is required.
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
    return sys.platform == "linux" and method in (None, "fork")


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
