"""Runs a map-style dataset in a worker as DataLoader does: each sample once, alone, in order."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from asyncload._ipc.objects import attributes
from asyncload._ipc.protocol import ALL_SAMPLES, DecodeTask, Failure, NamedCalls, Opened, ScoutTask
from asyncload._order.plan import as_key
from asyncload._storage import local
from asyncload._workers import seeding
from asyncload._workers.io_client import IOClient
from asyncload._workers.producer import SampleProducer
from asyncload._workers.seeding import DECODE, TRANSFORM, seed_sample
from asyncload._wrap import sandbox, spool
from asyncload._wrap.access import SampleReads, StorageAccess, WrittenFiles, run_user_code
from asyncload._wrap.copies import LocalCopies
from asyncload._wrap.hooks import HOOKS
from asyncload._wrap.patching import Patch
from asyncload._wrap.routes import Routes, as_text, as_url
from asyncload._wrap.scout import Scout, ScoutAccess

# What a map-style dataset offers, seen through `Subset` and its like.


def is_map_style(value: object) -> bool:
    indexed = hasattr(type(value), "__getitem__") and not isinstance(value, type)
    return indexed and not _is_iterable_dataset(value)


def refuse_iterable_dataset(value: object) -> None:
    if _is_iterable_dataset(value):
        raise TypeError(
            f"wrap() takes a map-style dataset, and {type(value).__name__} is an IterableDataset. "
            "Move the code that reads one shard into a function, and pass that to "
            "asyncload.records(pattern, read=...), or to count nothing, to asyncload.stream."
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


_SEARCHES = 2  # first samples, after which a worker looks again for libraries' generators
_LOCAL_PATH = (
    "If a library was given a URL that it cannot open, give it a name from asyncload.local_path: "
    "`with asyncload.local_path(url) as path: ...`"
)


class DatasetProducer(SampleProducer):
    """Makes samples by calling the user's dataset, with its reads hooked."""

    reads_on_demand = True
    blocked_advice = (
        "Workers spend their time blocked where asyncload cannot see. If a library opens files in "
        "C, give it a name from asyncload.local_path."
    )

    def __init__(self, remote: list[str], storage_options: Any) -> None:
        self.remote = remote
        self.storage_options = storage_options  # for a factory's reads
        self.factory: Callable[[], Any] | None = None  # to run again, if `dataset` cannot be sent
        self.length = 0  # that the factory must then give
        self.batched = True
        self.unwraps = False  # collate_fn is a `CollateWhole`
        self.transform: Callable[[Any], Any] | None = None
        self._written = WrittenFiles()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name[0] != "_"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _written=WrittenFiles())

    def user_code(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "transform": self.transform}

    def build(self, factory: Callable[[], Any]) -> Any:
        """Run a factory with the hooks in place, so that it can list and read a bucket."""
        access = StorageAccess(None, Routes(self.remote), self.storage_options)
        copies = LocalCopies(access, keep=True)
        hooked = _hooked(Patch([factory]), access, copies)
        with contextlib.closing(access), contextlib.closing(copies), hooked:
            return factory()

    def load(self, client: IOClient) -> None:
        if self.dataset is None and self.factory:
            self.dataset = self.build(self.factory)
            if (built := length(self.dataset)) != self.length:
                raise ValueError(
                    f"your function built a dataset of {built} samples here, and of {self.length} "
                    "in the training process. Every node must see the same files: mount them at "
                    "the same path, or read them from a URL such as s3://."
                )
        local.forget()  # the mounts may have changed since the trainer last looked
        self._whole_batches = self.batched and reads_batches(self.dataset)
        self._patch = Patch([*layers(self.dataset), self.transform])
        if not client.inline:
            self._patch.apply()
            if client.settings.cache_validate is True:  # this pass's checks see earlier writes
                self._written = WrittenFiles()

    def start(self, client: IOClient) -> None:
        self._client = client
        self._searches, self._first_sample = _SEARCHES, True
        self._access = StorageAccess(client, Routes(self.remote), written=self._written)
        self._copies = LocalCopies(self._access, keep=not client.inline)
        if not client.inline:
            spool.sweep()
            HOOKS.access, HOOKS.copies = self._access, self._copies

    def start_scout(self, client: IOClient, init: Callable[[], Any] | None) -> None:
        access = ScoutAccess(client, Routes(self.remote), written=self._written)
        sandbox.confine(keep=client.channel.fileno())
        HOOKS.access, HOOKS.copies = access, LocalCopies(access, keep=False)
        self._scout = Scout(self.dataset, self._whole_batches, access, init)

    def stop(self) -> None:
        if access := vars(self).pop("_access", None):
            access.close()

    def set_epoch(self, epoch: int) -> None:
        for setter in epoch_setters(self.dataset):
            setter(epoch)

    def scout(self, task: ScoutTask) -> list[NamedCalls]:
        return self._scout.run(task)

    def run(self, task: DecodeTask, done: Callable[[list[Any]], None]) -> None:
        """After a sample that ends its batch in an error, the rest are not run."""
        inline, raises = self._client.inline, self._client.settings.on_error == "raise"
        self._calls: list[int] = []
        with (
            _hooked(self._patch, self._access, self._copies) if inline else contextlib.nullcontext()
        ):
            if self._whole_batches:
                samples = self._split(self._make(task, ALL_SAMPLES), task)
                samples = [self._transform(task, *each) for each in enumerate(samples)]
            else:
                samples = []
                for place in range(len(task.indices)):
                    samples.append(last := self._transform(task, place, self._make(task, place)))
                    if type(last) is Failure and (raises or not last.tolerable):
                        break
        self._report_calls(task)
        done(samples)

    def _make(self, task: DecodeTask, place: int) -> Any:
        """A sample, or with `ALL_SAMPLES` what `__getitems__` gives; or else a `Failure`."""
        client, first = self._client, max(0, place)
        reads = self._access.sample = SampleReads(task.id, place, task.answers)

        def describe(error: BaseException) -> Failure:
            self._access.sample = None
            return _failure(reads, error)

        run = functools.partial(client.run_user_code, self._call, describe, task, place, once=True)
        [(result, interrupt)] = run_user_code(run)
        self._access.sample = None
        if interrupt:
            raise interrupt
        self._calls.append(reads.calls)
        for _, cause in reads.raised:
            client.note_swallowed(task.id, first, cause)
        if self._searches:
            self._searches -= 1
            seeding.held.search_again()
        return Failure.of(reads.fatal) if reads.fatal else result

    def _call(self, task: DecodeTask, place: int) -> Any:
        seed_sample(task.seed, task.epoch, task.positions[max(0, place)], DECODE)
        if place == ALL_SAMPLES:
            return self.dataset.__getitems__(list(map(as_key, task.indices)))
        return self.dataset[as_key(task.indices[place])]

    def _report_calls(self, task: DecodeTask) -> None:
        """Tell the scouts how far to go. A first sample may read what no other does."""
        calls, total = self._calls[self._first_sample :], sum(self._calls)
        if self._whole_batches:
            calls = [total // len(task.indices)]
        self._first_sample = False
        if total:
            self._client.post(Opened(task.id, max(calls, default=0), total))

    def _transform(self, task: DecodeTask, place: int, sample: Any) -> Any:
        if type(sample) is Failure or not (transform := self.transform):
            return sample

        def work(task: DecodeTask, place: int) -> Any:
            seed_sample(task.seed, task.epoch, task.positions[place], TRANSFORM, twins=False)
            return transform(sample)

        describe = functools.partial(Failure.of, stage="transform")
        return self._client.run_user_code(work, describe, task, place, once=True)

    def _split(self, batch: Any, task: DecodeTask) -> list[Any]:
        """What `__getitems__` gave, as one entry for each sample."""
        count = len(task.indices)
        if type(batch) is list and len(batch) == count:
            return batch
        if type(batch) is Failure:
            return [batch] * count
        if self.transform:
            fix = "transform takes one sample at a time, so do its work in collate_fn"
        elif self.unwraps:
            return [WholeBatch(batch), *(WholeBatch() for _ in range(count - 1))]
        else:
            fix = "If that is a finished batch, pass collate_fn=lambda batch: batch"
        given = type(batch).__name__
        error = TypeError(f"__getitems__ gave a {given}, not a list of {count} samples. {fix}.")
        return [Failure.of(error)._replace(tolerable=False)] * count


@contextlib.contextmanager
def _hooked(patch: Patch, access: StorageAccess, copies: LocalCopies) -> Iterator[None]:
    """For the training process, which is patched only while the user's dataset runs."""
    outer = HOOKS.access, HOOKS.copies
    HOOKS.access, HOOKS.copies = access, copies
    patch.apply()
    try:
        yield
    finally:
        HOOKS.access, HOOKS.copies = outer
        if HOOKS.access is None:
            patch.undo()


def _failure(reads: SampleReads, error: BaseException) -> Failure:
    """A read error that reaches us was not swallowed, and is reported as what it is."""
    for entry in reads.raised:
        if entry[0] is error:
            reads.raised.remove(entry)
            return Failure.of(entry[1])
    whole = reads.place_in_task == ALL_SAMPLES
    stage = "__getitems__, for a whole batch," if whole else "__getitem__"
    failure = Failure.of(error, reads.url, stage=stage)
    if not reads.raised and _had_unopened_url(error, reads.url):
        return failure._replace(summary=f"{failure.summary.rstrip()}\n{_LOCAL_PATH}")
    return failure


def _had_unopened_url(error: BaseException, opened: str | None) -> bool:
    """Whether the failing code had a URL in hand, other than the one that we last `opened`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][2:]  # less our own
    values = [*error.args, *(value for frame in frames for value in frame.f_locals.values())]
    if opened is None:  # the URL may have had no name but `self.paths[index]`
        parts = [
            part for frame in frames for part in attributes(frame.f_locals.get("self")).values()
        ]
        values += [part[0] if type(part) is list and part else part for part in parts]
    values += [item for value in values if type(value) is tuple for item in value[:8]]
    urls = {as_url(word.strip("'\"")) for v in values for word in (as_text(v) or "")[:4096].split()}
    return any(url and not (opened and url.startswith(opened)) for url in urls)
