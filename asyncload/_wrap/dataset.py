"""`wrap`: an `AsyncDataset` over a map-style dataset."""

import dis
import io
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from asyncload._ipc.code_transfer import Shipment
from asyncload._loader.dataset import AsyncDataset
from asyncload._workers.collate import default_collate
from asyncload._workers.recipe import Recipe
from asyncload._wrap import changes, shapes, spool
from asyncload._wrap.program import DatasetProgram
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
    return WrappedDataset(dataset, remote, overlap, options)


class WrappedDataset(AsyncDataset):
    """What `wrap` returns."""

    def __init__(
        self, dataset: Any, remote: Prefixes, overlap: bool, options: dict[str, Any]
    ) -> None:
        if not isinstance(overlap, bool):
            raise TypeError(f"overlap must be True or False, not {overlap!r}")
        factory = _factory_of(dataset)
        options = _translate(options)
        program = DatasetProgram(None if factory else dataset, factory, _prefixes(remote), overlap)
        program.batched = (
            options.get("batch_size", 1) is not None or options.get("batch_sampler") is not None
        )
        program.transformed = options.get("transform") is not None
        collate_fn = options.get("collate_fn")
        if program.batched and (callable(collate_fn) if factory else shapes.reads_batches(dataset)):
            options["collate_fn"] = shapes.CollateWhole(collate_fn or default_collate)
            program.unwraps = True
        self._wrapped = program
        self._watch = None if factory else changes.Watch(dataset)
        self._seen_size = 0 if factory else len(dataset)
        self._unsent = False  # it has changed since it was last packed for the workers
        if options.get("num_workers") == 0:
            program.watch = self._watch
        self._setup(program, self._count, self._identify, **options)

    @property
    def dataset(self) -> Any:
        """The dataset. If a function builds it, a view of its length and plain attributes."""
        if self._wrapped.factory is None:
            return self._wrapped.dataset
        return DatasetView(self._loaded_size)

    @property
    def collate_fn(self) -> Callable[[Any], Any] | None:
        collate_fn = self._options.collate_fn
        if isinstance(collate_fn, shapes.CollateWhole):
            collate_fn = collate_fn.collate_fn
        if collate_fn in (None, default_collate) and self._wrapped.batched:
            import torch.utils.data

            return torch.utils.data.default_collate
        return collate_fn

    def __len__(self) -> int:
        if self._watch:
            self._recount()
        return super().__len__()

    def refresh(self) -> None:
        super().refresh()
        self._recount()

    def close(self) -> None:
        super().close()
        spool.sweep()

    def _count(self) -> int:
        return len(self.dataset)

    def _recount(self) -> None:
        """The order remembers the length, and a dataset's may change between epochs."""
        remembered = vars(self._schedule.order)
        if "size" in remembered and remembered["size"] != self._count():
            del remembered["size"]
            remembered.pop("fingerprint", None)

    def _identify(self) -> str:
        """Nothing but the length can be known of the samples without reading them."""
        return f"a wrapped dataset of {self._count()} samples"

    def _before_pass(self) -> None:
        self._notice_changes()
        if self._unsent:
            self.refresh()

    def _pack_code(self) -> Shipment | Recipe:
        self._notice_changes()
        code = super()._pack_code()
        self._unsent = False
        return code

    def _notice_changes(self) -> None:
        if self._watch is None:
            return
        size, self._seen_size = self._seen_size, self._count()
        changed = self._watch.take()
        if changed or size != self._seen_size:
            if _is_work_of_set_epoch(self._wrapped.dataset, changed):
                self._wrapped.sets_epoch = False
            self._unsent = True
            self._recount()

    def _explain_unpicklable(self, error: Exception) -> str:
        found = changes.find_unpicklable(self._wrapped.dataset, _try_pickle)
        if found is None:
            return super()._explain_unpicklable(error)
        path, value = found
        name = type(self._wrapped.dataset).__name__
        return (
            f"{changes.spell(path)} (a {type(value).__name__}) cannot be pickled, so it cannot "
            f"reach the workers. Have them build the dataset: wrap(lambda: {name}(...)). {error}"
        )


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
