"""Runs a map-style dataset in a worker, many samples at a time."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from asyncload._ipc.arena import WHOLE_TASK
from asyncload._ipc.objects import attributes
from asyncload._ipc.protocol import DecodeTask, Failure
from asyncload._order.keys import as_key
from asyncload._workers import seeding
from asyncload._workers.io_client import IOClient, current_client
from asyncload._workers.producer import SampleProducer
from asyncload._workers.seeding import DECODE, TRANSFORM, seed_sample
from asyncload._wrap import advice, shapes, spool
from asyncload._wrap.access import StorageAccess
from asyncload._wrap.changes import ChangeWatcher
from asyncload._wrap.copies import LocalCopies
from asyncload._wrap.digest import digest, snapshot
from asyncload._wrap.fibers import FiberScheduler, SampleCall, StopSample
from asyncload._wrap.hooks import HOOKS
from asyncload._wrap.patching import Patch, hook_for_good
from asyncload._wrap.routes import Routes
from asyncload._wrap.summary import DatasetSummary

_CHECKS = 3  # overlapped samples that each worker runs again, alone
_SEARCHES = 2  # first samples, after which each worker looks again for generators

_MISMATCH = (
    "The dataset keeps state across an open() in a module global, a class attribute or a large "
    "buffer, so its samples now run one at a time. Copies of it still run ahead to find their "
    "files: if that state counts or accumulates, pass overlap=False to wrap()."
)


class DatasetProducer(SampleProducer):
    """Makes samples by calling the user's dataset, with its file calls hooked."""

    blocked_advice = (
        "Workers spend their time blocked where asyncload cannot see. If a library opens files in "
        "C, give it a name from asyncload.local_path."
    )

    def __init__(
        self, dataset: Any, factory: Callable[[], Any] | None, remote: list[str], overlap: bool
    ) -> None:
        self.dataset = dataset
        self.factory = factory
        self.remote = remote
        self.overlap = overlap
        self.batched = True
        self.watch: ChangeWatcher | None = None  # only with `num_workers=0`
        self.unwraps = False  # collate_fn is a `CollateWhole`
        self.transform: Callable[[Any], Any] | None = None
        self.needs_length = True  # False if a sampler gives the keys
        self.sets_epoch = True  # False once the user has been seen to do it
        if overlap:
            self.stall_advice = (
                "If the dataset holds a lock while it opens a file, pass overlap=False to wrap()."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return _blank_producer, (), state if self.factory is None else state | {"dataset": None}

    def user_code(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "transform": self.transform}

    def load(self, client: IOClient) -> int | None:
        size = None
        if self.factory is not None:
            size = self._build(client, self.factory)
        self.whole_batches = self.batched and shapes.reads_batches(self.dataset)
        self._patch = Patch(type(layer) for layer in shapes.layers(self.dataset))
        return size

    def _build(self, client: IOClient, factory: Callable[[], Any]) -> int:
        access = StorageAccess(client, Routes(self.remote))
        copies = LocalCopies(access, keep=True)
        HOOKS.opened = None if client.inline else weakref.WeakSet()
        with contextlib.closing(copies), _hooked(Patch([factory]), access, copies):
            self.dataset = factory()
            shapes.refuse_iterable_dataset(self.dataset)
            sized = hasattr(self.dataset, "__len__") or not self.needs_length
            if not shapes.is_map_style(self.dataset) or not sized:
                raise TypeError(
                    "the function given to wrap() must return a dataset with __getitem__ and "
                    f"__len__, not a {type(self.dataset).__name__}"
                )
            return DatasetSummary.of(shapes.length(self.dataset), attributes(self.dataset))

    def start(self, client: IOClient) -> None:
        self._runner = _DatasetRunner(self, client, self._patch)

    def stop(self) -> None:
        vars(self).pop("_runner", None)

    def run(self, task: DecodeTask, done: Callable[[list[Any]], None]) -> None:
        self._runner.run(task, done)

    def cancel(self, task: DecodeTask) -> None:
        self._runner.cancel(task)


def _blank_producer() -> DatasetProducer:
    """The first thing that the fork server unpickles, and so ahead of any of the user's imports."""
    if current_client() is not None:
        hook_for_good()
    return DatasetProducer.__new__(DatasetProducer)


@contextlib.contextmanager
def _hooked(patch: Patch, access: StorageAccess, copies: LocalCopies) -> Iterator[None]:
    access.adopt()
    outer = HOOKS.access, HOOKS.copies
    HOOKS.access, HOOKS.copies = access, copies
    patch.apply()
    try:
        yield
    finally:
        HOOKS.access, HOOKS.copies = outer
        if HOOKS.access is None:
            patch.undo()


@dataclass(slots=True)
class _Job:
    samples: list[SampleCall]
    done: Callable[[list[Any]], None]
    left: int


class _DatasetRunner:
    """The producer's state in one process, and the scheduler's `Runner`."""

    def __init__(self, producer: DatasetProducer, client: IOClient, patch: Patch) -> None:
        self._producer = producer
        self._client = client
        self._patch = patch
        self._access = StorageAccess(client, Routes(producer.remote))
        self._copies = LocalCopies(self._access, keep=not client.inline)
        self._setters = shapes.epoch_setters(producer.dataset) if producer.sets_epoch else []
        self._epoch: int | None = None
        self._epoch_failure: Failure | None = None
        self._jobs: dict[int, _Job] = {}
        self._checks = _CHECKS if producer.overlap and not client.inline else 0
        self._searches = _SEARCHES
        if not client.inline:
            self._access.scheduler = FiberScheduler(
                self, producer.dataset, overlap=producer.overlap, drains=bool(self._setters)
            )
            sys.unraisablehook = functools.partial(self._on_unraisable, sys.unraisablehook)
            spool.sweep()
            HOOKS.detach_inherited()
            HOOKS.access, HOOKS.copies = self._access, self._copies
            patch.apply()

    def run(self, task: DecodeTask, done: Callable[[list[Any]], None]) -> None:
        places = [WHOLE_TASK] if self._producer.whole_batches else range(len(task.indices))
        samples = [SampleCall(task, place_in_task) for place_in_task in places]
        if self._access.scheduler is not None:
            self._jobs[task.id] = _Job(samples, done, len(samples))
            self._access.scheduler.submit(samples)
            return
        watch = self._producer.watch
        ignored = watch.ignoring() if watch else contextlib.nullcontext()
        with ignored, _hooked(self._patch, self._access, self._copies):
            if task.epoch != self._epoch:
                self.enter_epoch(task.epoch)
            for sample in samples:
                self._run_alone(sample, self._producer.dataset)
                self._settle(sample)
        done(self._results(samples))

    def cancel(self, task: DecodeTask) -> None:
        job = self._jobs.pop(task.id, None)
        if job is not None and self._access.scheduler is not None:
            self._access.scheduler.cancel(job.samples)

    def enter_epoch(self, epoch: int) -> None:
        self._epoch, self._epoch_failure = epoch, None
        try:
            for setter in self._setters:
                seed_sample(0, epoch, 0, DECODE)  # a shuffle must be the same in every worker
                setter(epoch)
            if self._setters:
                seeding.held.search_again()
        except Exception as error:
            self._epoch_failure = Failure.of(error, stage="set_epoch")._replace(tolerable=False)

    def start_over(self) -> None:
        scheduler, void, fresh = self._access.scheduler, [], []
        assert scheduler is not None
        for job in self._jobs.values():
            for at, sample in enumerate(job.samples):
                if not sample.settled:
                    job.samples[at] = SampleCall(sample.task, sample.place_in_task)
                    void.append(sample)
                    fresh.append(job.samples[at])
        self._checks = 0
        scheduler.cancel(void)
        scheduler.go_serial(fresh)

    def warn(self, text: str) -> None:
        self._client.warn(text)

    def resuming(self, sample: SampleCall) -> None:
        self._client.beat(sample.task.id, sample.place_in_task)

    def compute(self, sample: SampleCall, dataset: Any) -> Any:
        if self._epoch_failure is not None:
            return self._epoch_failure
        task, place_in_task = sample.task, sample.place_in_task
        if self._checks and sample.replies is None:
            sample.replies = {}
        self._client.beat(task.id, place_in_task)
        seed_sample(task.seed, task.epoch, task.positions[sample.first], DECODE)
        had_torch = "torch" in sys.modules
        try:
            if self._producer.whole_batches:
                result = dataset.__getitems__(list(map(as_key, task.indices)))
            else:
                result = dataset[as_key(task.indices[place_in_task])]
        except BaseException as error:
            if self._client.inline and isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            # A traceback looks at source files, which may be remote, so it too can be stopped.
            with contextlib.suppress(StopSample):
                if not sample.cancelled and sample.max_calls is None:
                    return _failure(sample, error, dataset)
            return None
        unseeded = not had_torch and "torch" in sys.modules
        if self._searches and sample.max_calls is None:
            self._searches -= 1
            unseeded |= seeding.held.search_again()
        if not unseeded:
            return result
        sample.raised.clear()
        return self.compute(sample, dataset)  # it imported torch, or made a generator of its own

    def finish(self, sample: SampleCall, dataset: Any) -> None:
        if sample.cancelled:
            return
        if self._checks and sample.overlapped and sample.fatal is None:
            self._checks -= 1
            if not self._is_same_alone(sample, dataset):
                self.warn(_MISMATCH)
                self.start_over()
                return
        self._settle(sample)
        job = self._jobs.get(sample.task.id)
        if job is not None:
            job.left -= 1
            if not job.left:
                del self._jobs[sample.task.id]
                job.done(self._results(job.samples))

    def _on_unraisable(self, report: Callable[[Any], object], unraisable: Any) -> None:
        """A sample that we stop may leave an object half built, whose `__del__` then fails."""
        sample = self._access.sample()
        if sample is None or not sample.stops:
            report(unraisable)

    def _settle(self, sample: SampleCall) -> None:
        """Make the result final, before another sample can reuse a buffer that it is in."""
        sample.settled = True
        if sample.fatal is not None:
            sample.result = Failure.of(sample.fatal)
        if self._producer.transform:
            task, result = sample.task, sample.result
            if not self._producer.whole_batches:
                sample.result = self._transform(task, sample.place_in_task, result)
            elif type(result) is list and len(result) == len(task.indices):
                sample.result = [self._transform(task, *each) for each in enumerate(result)]
        for _, cause in sample.raised:
            self._client.note_swallowed(sample.task.id, sample.first, cause)
        sample.raised.clear()
        sample.last = sample.replies = None

    def _transform(self, task: DecodeTask, place_in_task: int, result: Any) -> Any:
        if type(result) is Failure or not self._producer.transform:
            return result
        self._client.beat(task.id, place_in_task)
        seed_sample(task.seed, task.epoch, task.positions[place_in_task], TRANSFORM)
        try:
            return self._producer.transform(result)
        except BaseException as error:
            if self._client.inline and isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            return Failure.of(error, stage="transform")

    def _run_alone(self, sample: SampleCall, dataset: Any) -> None:
        self._access.serial = sample
        try:
            sample.result = self.compute(sample, dataset)
        finally:
            self._access.serial = None

    def _is_same_alone(self, sample: SampleCall, dataset: Any) -> bool:
        """Overlap is to blame only if two runs alone agree with each other. No file is reread."""

        def alone() -> int:
            again = SampleCall(sample.task, sample.place_in_task)
            again.replies = sample.replies
            self._run_alone(again, dataset)
            return _outcome(again.result)

        overlapped, spare = _outcome(sample.result), snapshot(sample.result)
        if overlapped != (serial := alone()) and serial == alone():
            return False
        if overlapped != _outcome(sample.result):  # it is a record that the dataset edits in place
            sample.result = spare
        return True

    def _results(self, samples: list[SampleCall]) -> list[Any]:
        if not self._producer.whole_batches:
            return [sample.result for sample in samples]
        batch, count = samples[0].result, len(samples[0].task.indices)
        if type(batch) is list and len(batch) == count:
            return batch
        if type(batch) is Failure:
            return [batch] * count
        if self._producer.transform:
            fix = "transform takes one sample at a time, so do its work in collate_fn"
        elif self._producer.unwraps:
            return [shapes.WholeBatch(batch), *(shapes.WholeBatch() for _ in range(count - 1))]
        else:
            fix = "If that is a finished batch, pass collate_fn=lambda batch: batch"
        given = type(batch).__name__
        error = TypeError(f"__getitems__ gave a {given}, not a list of {count} samples. {fix}.")
        return [Failure.of(error)._replace(tolerable=False)] * count


def _failure(sample: SampleCall, error: BaseException, dataset: Any) -> Failure:
    """A read error that reaches us was not swallowed, and is reported as what it is."""
    for entry in sample.raised:
        if entry[0] is error:
            sample.raised.remove(entry)
            return Failure.of(entry[1])
    stage = (
        "__getitems__, for a whole batch," if sample.place_in_task == WHOLE_TASK else "__getitem__"
    )
    failure = Failure.of(error, sample.url, stage=stage)
    if not sample.raised and advice.may_be_unopened_url(error, dataset, sample.url):
        return failure._replace(summary=f"{failure.summary.rstrip()}\n{advice.LOCAL_PATH}")
    return failure


def _outcome(result: Any) -> int:
    return digest(result.summary if type(result) is Failure else result)
