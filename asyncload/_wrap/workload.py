"""A wrapped dataset as the training process sees it."""

import dis
import io
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle

from asyncload._loader.workload import Workload
from asyncload._workers.collate import default_collate
from asyncload._wrap import changes, shapes, spool
from asyncload._wrap.producer import DatasetProducer
from asyncload._wrap.routes import as_text, as_url

Prefixes = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None

_EPOCH_NUMBER = re.compile(r"(?<!per_)epoch(?!s|_len|_size)")  # as an attribute's name


class DatasetWorkload(Workload):
    """The user's dataset, watched for changes that the workers should see; or its factory."""

    producer: DatasetProducer
    goes_on_after_error = True  # as DataLoader's iterator does

    def __init__(
        self, dataset: Any, remote: Prefixes, overlap: bool, options: dict[str, Any]
    ) -> None:
        if not isinstance(overlap, bool):
            raise TypeError(f"overlap must be True or False, not {overlap!r}")
        sampled = options["sampler"] is not None or options["batch_sampler"] is not None
        factory = _factory_of(dataset, needs_length=not sampled)
        producer = DatasetProducer(
            None if factory else dataset, factory, _prefixes(remote), overlap
        )
        producer.batched = options["batch_size"] is not None or options["batch_sampler"] is not None
        producer.transform = options.get("transform")
        producer.needs_length = not sampled
        if options.get("seed") is not None:
            producer.worker_seed = options["seed"]
        self.producer = producer
        self.counts_itself = factory is None
        self._watch = None if factory else changes.ChangeWatcher(dataset)
        self._seen_size = 0 if factory else shapes.length(dataset)
        self._changed = False
        if options.get("num_workers") == 0:
            producer.watch = self._watch

    def adopt_collate_fn(self, collate_fn: Any) -> Any:
        """The workers' function, which must unwrap what `__getitems__` gives in one piece."""
        producer = self.producer
        whole = callable(collate_fn) if producer.factory else shapes.reads_batches(producer.dataset)
        producer.unwraps = producer.batched and whole
        return (
            shapes.CollateWhole(collate_fn or default_collate) if producer.unwraps else collate_fn
        )

    def mark_changed(self) -> None:
        """Have the next pass send the user's code again."""
        self._changed = True

    def count(self) -> int:
        return shapes.length(self.producer.dataset)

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


def _factory_of(dataset: Any, *, needs_length: bool) -> Callable[[], Any] | None:
    shapes.refuse_iterable_dataset(dataset)
    if shapes.is_map_style(dataset):
        if needs_length and not hasattr(dataset, "__len__"):
            raise TypeError(
                f"wrap() needs a sampler, or a dataset with __len__; {type(dataset)!r} has none"
            )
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
