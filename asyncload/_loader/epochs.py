"""The training process's way through the epochs: its iterators, its look-ahead and its one lock."""

import contextlib
import dataclasses
import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from asyncload._errors import AsyncloadError, DecodeError, ReadError, SampleError, show
from asyncload._ipc.channel import acquire
from asyncload._ipc.code_transfer import PackedCode
from asyncload._ipc.protocol import Delivery, Failure, SetEpoch, Settings
from asyncload._loader.options import LoaderOptions
from asyncload._loader.pipelines import Pipelines, with_trace
from asyncload._loader.staging import Stager
from asyncload._loader.workload import Workload
from asyncload._machine import cpus
from asyncload._order.guards import EndCheck
from asyncload._order.passes import Pass, Run, guess_of
from asyncload._order.plan import Plan, as_key
from asyncload._order.ranks import local_ranks
from asyncload._pipeline.commands import Tables
from asyncload._pipeline.sizing import cores_for_workers, workers_when_blocked
from asyncload._report.meter import Event, add_figures, join_traces
from asyncload._report.stats import Stats, Waits, make_stats
from asyncload._workers.producer import WorkerConfig

_log = logging.getLogger("asyncload")

_ERRORS_KEPT = 10_000
_CLOSE_WAIT = 1.0  # seconds for another thread's `next()` to notice a close
_ABANDONED_WAIT = 1.0  # and for the workers of a pass that was given up, perhaps by Ctrl-C
_WORKERS_A_PIPELINE = 8  # under `wrap`; one I/O process reads about as fast as these decode
_LASTING = ("workload", "options", "schedule")  # the attributes that a pickle or a copy keeps


class ReentryError(AsyncloadError):
    """A call came from inside another. Raised by a signal handler, it can surface anywhere."""


@dataclasses.dataclass
class _Tally:
    """What one iterator has met, for `max_errors` and the report. Its place is in its `Run`."""

    started: bool = False  # it has given a batch
    failed: bool = False  # its step's error has been raised, and the caller may go on
    bad_samples: int = 0
    shared_failures: set[Failure] = dataclasses.field(default_factory=set)  # each counts once
    sampler_seconds: float = 0.0  # within the current `next()`


class BoxedBatch(NamedTuple):
    """A batch, boxed, since the batch itself may be `None`."""

    batch: Any


class Epochs:
    """Begins passes, takes their batches, and keeps the pipeline working on what comes next.

    The lock is held while talking to the pipeline. A signal handler, a finalizer or the user's
    sampler can call in on the thread that holds it, so every method does one of three things: it
    needs no lock, it skips a look-ahead that can wait, or it raises `ReentryError`.
    """

    def __init__(self, workload: Workload, options: LoaderOptions, order: dict[str, Any]) -> None:
        self.workload = workload
        self.options = options
        # The schedule does not refer back to us: a cycle would delay the close.
        self.schedule = workload.schedule(order)
        self._reset()

    def _reset(self) -> None:
        self.errors: list[SampleError] = []
        self._lock = threading.Lock()
        self._lock_holder: int | None = None  # a thread's id
        self._pid = os.getpid()
        self._pipelines: Pipelines | None = None
        self._finalizer: weakref.finalize[Any, Any] | None = None
        self._current: Run | None = None  # that of the newest iterator, until that ends
        self._workers_wanted = 0  # under `wrap`, by the last pass
        self._waits = Waits()
        self._bad_samples = 0
        self._past_figures: dict[str, Any] = {}  # of pipelines that have closed
        self._past_events: list[Event] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _LASTING}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    # Between passes.

    def steps(self) -> int:
        """The length of a whole epoch."""
        self.schedule.order.recount()
        return len(self.schedule)

    def set_epoch(self, n: int, start_batch: int | None) -> None:
        self.schedule.set_epoch(n, start_batch)
        self._look_ahead_if_free()

    def load_state_dict(self, state: Any, strict: bool) -> None:
        self.schedule.load_state_dict(state, strict)
        self._look_ahead_if_free()

    def prefetch(self) -> None:
        if not self._live():
            with self._locked():
                self._running()
        self._look_ahead_if_free()

    def refresh(self) -> None:
        """Send the user's code again."""
        with self._locked(guard=False):
            if pipelines := self._live():
                code = self._pack_code()
                try:
                    if isinstance(code, PackedCode):
                        pipelines.reload(code)
                    else:
                        self._close_pipelines()
                        self._running().want([self._current] if self._current else [])
                except BaseException as error:
                    self._close_if_interrupted(error)
                    raise
        self.schedule.order.recount()
        self._look_ahead_if_free()

    def worker_count(self) -> int:
        """Under `wrap`, the number for the next pass. It stays the same all through that."""
        if self.options.num_workers is not None:
            return self.options.num_workers
        cores, pipelines = cores_for_workers(cpus(local_ranks())), self._pipeline_count() or 1
        blocked = self.workload.workers and self.workload.workers.no_scouts
        count = max(workers_when_blocked(cores, 0.25 if blocked else 1), self._workers_wanted)
        return -(-count // pipelines) * pipelines  # so a step's pipeline does not depend on it

    def close(self) -> None:
        """Stop the helpers, and with them any `next()` that is waiting."""
        self._current = None
        if pipelines := self._live():
            self._keep_figures(pipelines)
            pipelines.interrupt()
        locked = not self._inside() and acquire(self._lock, _CLOSE_WAIT)
        try:
            self._close_pipelines()
        finally:
            if locked:
                self._lock.release()
        self.workload.clean_up()

    # A pass.

    def begin(self) -> Pass:
        """Bind the next pass to its epoch. Any older iterator is no longer valid."""
        self._refuse_reentry()
        if not self._hires and self.workload.has_changed():
            self.refresh()
        if not self._live():
            with self._locked():
                self._running()
        self.schedule.order.recount()
        begun = self.schedule.begin()
        begun.run.is_under_way = True
        guess = self.schedule.guess()
        with self._locked():
            pipelines = self._running()
            run = begun.take_up(pipelines.runs)
            run.begun_at, run.is_under_way = time.monotonic(), True
            run.trusts_listing = self.workload.spend_listing()
            self._current = run
            if self._hires and (self._ends_workers or self.workload.has_changed()):
                pipelines.retire()
            for epoch in self._take_epochs_set() if pipelines.has_workers and self._hires else ():
                pipelines.tell_all(SetEpoch(epoch))
            self._look_ahead(pipelines, guess, begins=True)
            if not pipelines.has_workers:
                self._hire(pipelines, run)
        return begun

    @property
    def _hires(self) -> bool:
        """Whether workers start only when a pass does, as those of `wrap` do."""
        return self.workload.workers is not None and self.options.num_workers != 0

    @property
    def _ends_workers(self) -> bool:
        return self._hires and not (self.workload.workers and self.workload.workers.persistent)

    def _take_epochs_set(self) -> list[int]:
        epochs, self.workload.epochs_set = self.workload.epochs_set, []
        return epochs

    def _hire(self, pipelines: Pipelines, run: Run) -> None:
        """Start workers that see this process as it is now, with seeds of this pass's own."""
        self._await_retired(pipelines, math.inf)
        self._take_epochs_set()  # the dataset here has had them
        try:
            code = self._pack_code()
        except BaseException:
            self._current = None
            raise
        pipelines.hire(code, self.worker_count(), hash((run.seed, run.epoch)))

    def _await_retired(self, pipelines: Pipelines, seconds: float) -> None:
        self._workers_wanted = pipelines.await_retired(seconds) or self._workers_wanted

    def await_workers(self, seconds: float) -> None:
        """After a pass, wait for its workers' exit, so that what they leave behind is complete."""
        if self._ends_workers and self._live() and not self._current and not self._inside():
            with self._locked(wait=False) as locked:
                if locked and (pipelines := self._live()):
                    self._await_retired(pipelines, seconds)

    def next(self, begun: Pass, tally: _Tally, began: float) -> BoxedBatch | None:
        """The pass's next batch, or `None` at its end. An error ends it, but under `wrap`."""
        run, step = begun.run, None
        if not run.finished:
            if run is not self._current:
                raise RuntimeError(
                    "this iterator is no longer valid: it failed, the dataset was closed, or a "
                    "newer iterator has started. Iterate the dataset again; for two passes at "
                    "once, make two."
                )
            self._refuse_reentry()  # before the pass that we are inside of comes to harm
        try:
            while step is None and not run.finished:
                step = self._take(begun, tally, began)
        except BaseException:
            if not tally.failed:
                self.end(run)
            raise
        if step is None:
            begun.finish()
        if run.finished:  # some frameworks count batches and never ask for the end
            self.end(run)
        return step

    def end(self, run: Run) -> None:
        """Drop a run's work, and turn to the next pass."""
        run.is_under_way = False
        if self._current is run:
            self._current = None
            self._look_ahead_if_free()

    def _take(self, begun: Pass, tally: _Tally, began: float) -> BoxedBatch | None:
        """Do one step. `None` if it is left out, or if the sampler turns out to have ended."""
        run, past_error, tally.failed = begun.run, tally.failed, False
        with self._locked():
            if not (pipelines := self._live()) or run not in pipelines.runs:
                raise AsyncloadError("this iterator's helpers are gone: iterate the dataset again")
            if run.plan is None:
                _draw(pipelines, begun, tally, force=False)
            if run.finished:
                return None
            delivery, batch = pipelines.take(
                run, lambda: _draw(pipelines, begun, tally, force=True), past_error=past_error
            )
            if not delivery.error:
                self._note_errors(tally, delivery)
            if past_error or not delivery.error:
                begun.note_delivery(delivery, time.monotonic())
                begun.advance()
        if delivery.error and not past_error:
            tally.failed = self.workload.goes_on_after_error
            raise _sample_error(*delivery.error)
        if not delivery.batch:
            return None
        self._waits.record(delivery, not tally.started, began, tally.sampler_seconds)
        tally.started, tally.sampler_seconds = True, 0.0
        return BoxedBatch(batch)

    def _note_errors(self, tally: _Tally, delivery: Delivery) -> None:
        passed_over = []
        for entry in delivery.passed_over:
            if entry.failure not in tally.shared_failures:
                passed_over.append(entry)
            if entry.failure.shared:
                tally.shared_failures.add(entry.failure)
        if not passed_over and not delivery.swallowed:
            return
        errors = [_sample_error(*entry) for entry in passed_over + delivery.swallowed]
        if not self._bad_samples:
            _log.warning("Going on without a bad sample; .errors lists them all. %s", errors[0])
        self._bad_samples += len(errors)
        self.errors += errors
        del self.errors[:-_ERRORS_KEPT]
        tally.bad_samples += len(passed_over)
        if tally.bad_samples > self.options.max_errors:
            raise _too_many(int(self.options.max_errors), errors[len(passed_over) - 1])

    # Reading ahead.

    def _look_ahead_if_free(self) -> None:
        """Look ahead, unless the lock is taken. `begin` and `end` look ahead again."""
        if not self._live() or self._lock.locked():
            return
        guess = self.schedule.guess()
        with self._locked(wait=False) as locked:
            if locked and (pipelines := self._live()):
                self._look_ahead(pipelines, guess)

    def _look_ahead(
        self, pipelines: Pipelines, guess: Plan | None, *, begins: bool = False
    ) -> None:
        """Have the pipeline work on the current run, then on the likeliest next one."""
        current = self._current
        wanted = [current] if current else []
        if guess:
            # Earlier work can be kept only if it is still in the order in which it is needed.
            kept = (
                guess_of(guess, pipelines.runs)
                if not current or current in pipelines.runs
                else None
            )
            wanted.append(kept or Run(guess.seed, guess.epoch, guess))
        if begins or wanted != pipelines.runs:
            pipelines.want(wanted)
        if not current and self._ends_workers:
            pipelines.retire()

    # The lock.

    @contextlib.contextmanager
    def _locked(self, *, guard: bool = True, wait: bool = True) -> Iterator[bool]:
        """Hold the lock. It yields whether it got it, which is in doubt only without `wait`."""
        self._refuse_reentry()
        if not acquire(self._lock, self.options.timeout if wait else 0):
            if not wait:
                yield False
                return
            raise AsyncloadError(
                f"another thread has been inside this dataset for {self.options.timeout:g} s. "
                "Use it from one thread at a time, or raise timeout="
            )
        try:
            self._lock_holder = threading.get_ident()
            yield True
        except BaseException as error:
            if guard:
                self._close_if_interrupted(error)
            raise
        finally:
            self._lock_holder = None
            self._lock.release()

    def _close_if_interrupted(self, error: BaseException) -> None:
        """Close after an error that is not ours, as it may have left half a message behind."""
        ours = isinstance(error, AsyncloadError) and not isinstance(error, ReentryError)
        if not ours and (pipelines := self._live()):
            pipelines.close(0)

    def _inside(self) -> bool:
        """Whether this thread holds the lock. A forked child starts with a free one."""
        if self._pid != os.getpid():
            self._pid, self._lock, self._lock_holder = os.getpid(), threading.Lock(), None
        return self._lock_holder == threading.get_ident()

    def _refuse_reentry(self) -> None:
        if self._inside():
            raise ReentryError(
                "the dataset was used from inside its own next(), by a signal handler, a sampler "
                "or code run with num_workers=0. Only len, set_epoch, state_dict, stats and close "
                "can be called there."
            )

    # The pipelines.

    def _live(self) -> Pipelines | None:
        pipelines = self._pipelines
        return pipelines if pipelines and pipelines.usable else None

    def _running(self) -> Pipelines:
        """The live pipelines, or else new ones. The lock must be held."""
        if pipelines := self._live():
            return pipelines
        self._close_pipelines()
        options = self.options
        stager = Stager.create(options.pin_memory, options.device)
        tables = Tables(self.workload.span_table(), self.schedule.shared)
        pipelines = Pipelines(
            self._settings(),
            None if self._hires else self._pack_code(),
            stager,
            cluster=options.decode_on,
            convert=not self.schedule.batched and not options.collate_fn,
            forks=self._hires and bool(self.workload.workers and self.workload.workers.forked),
            one_maker=self.schedule.order.is_stream,
        )
        self._pipelines = pipelines
        self._finalizer = weakref.finalize(self, _close_unattended, pipelines)
        pipelines.start(tables, self._pipeline_count(), self.worker_count() if self._hires else 0)
        return pipelines

    def _pipeline_count(self) -> int | None:
        """How many to start on this machine. `None` lets that grow, which `wrap` rules out."""
        options = self.options
        if self.workload.workers and not options.io_processes:
            cores = cores_for_workers(cpus(local_ranks()))
            most = min(options.num_workers or cores, cores, options.io_concurrency or cores)
            return -(-most // _WORKERS_A_PIPELINE) if self._hires else 1
        if self.schedule.order.is_stream:  # one keeps the lanes, and has all the workers
            return 1
        # Several pipelines would each fetch the bytes that a group of samples shares.
        return options.io_processes or (1 if self.workload.is_grouped else None)

    def _settings(self) -> Settings:
        workers = self.workload.workers
        order = self.schedule.order
        settings = self.options.settings(workers is not None, order.options.even_batches)
        if order.is_stream and not order.options.shuffle:  # it promises no number of steps
            settings.omit_bad_batches = True
        if workers:
            settings.prefetch_factor = workers.prefetch_factor
            settings.no_scouts = workers.no_scouts
        return settings

    def _pack_code(self) -> PackedCode | WorkerConfig:
        options, workload = self.options, self.workload
        config = WorkerConfig(
            producer=workload.producer,
            collate_fn=options.collate_fn,
            worker_init_fn=options.worker_init_fn,
            batched=self.schedule.batched,
            settings=self._settings(),
        )
        try:
            code = workload.pack(config)
        except TypeError as error:
            raise TypeError(workload.explain_unpicklable(error)) from error
        return code

    def _close_pipelines(self) -> None:
        if pipelines := self._pipelines:
            try:
                if pipelines.usable:
                    self._keep_figures(pipelines)
            finally:
                pipelines.close(_flush_seconds())
        if self._finalizer:
            self._finalizer.detach()
        self._pipelines = self._finalizer = None

    # Reports. They need no lock.

    def stats(self) -> Stats:
        options = self.options
        return make_stats(
            self._figures(self._live(), 10),
            **self._waits.figures(),
            errors=self._bad_samples,
            _fixed=options.fixed() | ({"cache_decoded"} if self.workload.is_grouped else set()),
            _stages=self.workload.stages() + (("collate_fn",) if options.collate_fn else ()),
            _blocked_advice=self.workload.producer.blocked_advice,
        )

    def trace(self) -> list[Event]:
        return [*self._events(self._live(), 10), *self._waits.events.copy()]

    def _figures(self, pipelines: Pipelines | None, seconds: float) -> dict[str, Any]:
        return add_figures(self._past_figures, pipelines.figures(seconds) if pipelines else [])

    def _events(self, pipelines: Pipelines | None, seconds: float) -> list[Event]:
        return join_traces(pipelines.traces(seconds) if pipelines else []) or self._past_events

    def _keep_figures(self, pipelines: Pipelines) -> None:
        """Take over the figures of pipelines that are about to close."""
        self._past_figures = self._figures(pipelines, 0.5)
        self._past_events = self._events(pipelines, 0.3)


class Batches(Iterator[Any]):
    """One pass. Making it changes nothing: the epoch binds at the first `next()`."""

    def __init__(self, epochs: Epochs, check_caller: Callable[[], EndCheck | None]) -> None:
        self._epochs = epochs
        self._check_caller = check_caller
        self._end_check: EndCheck | None = None
        self._pass: Pass | None = None
        self._tally = _Tally()
        self._over = False

    def __next__(self) -> Any:
        if self._over:
            raise StopIteration
        # The profiler's views know a data loader's time by how this label starts.
        with torch.profiler.record_function("enumerate(DataLoader)#asyncload.__next__"):
            return self._next()

    def _next(self) -> Any:
        began = time.monotonic()
        if self._pass is None:
            self._end_check = self._check_caller()
            self._pass = self._epochs.begin()
            dropped = weakref.finalize(self, _end, weakref.ref(self._epochs), self._pass.run)
            dropped.atexit = False
        step = self._epochs.next(self._pass, self._tally, began)
        if self._end_check:
            self._end_check.compare(has_batch=bool(step))
        if step:
            return step.batch
        self._over = True
        self._epochs.await_workers(math.inf)
        raise StopIteration


def _end(epochs: "weakref.ref[Epochs]", run: Run) -> None:
    if (alive := epochs()) is not None:
        alive.end(run)
        alive.await_workers(_ABANDONED_WAIT)


def _draw(pipelines: Pipelines, begun: Pass, tally: _Tally, *, force: bool) -> None:
    began = time.monotonic()
    feed = begun.draw_ahead(force=force)
    tally.sampler_seconds += time.monotonic() - began
    if feed:
        pipelines.feed(feed)


def _sample_error(index: int | None, failure: Failure) -> SampleError:
    if failure.stage == "read":
        item = "" if index is None else f"item {index}: "
        return ReadError(item + failure.summary, as_key(index), failure.url)
    subject = "" if index is None else f" on item {index}"
    if failure.url and index is not None:
        subject += f" ({show(failure.url)})"
    message = f"{failure.stage} failed{subject}: {failure.summary}"
    return DecodeError(with_trace(message, failure), as_key(index), failure.url)


def _too_many(limit: int, last: SampleError) -> SampleError:
    message = (
        f"more than max_errors={limit} samples were bad in this epoch (see .errors); the last: "
    )
    return type(last)(message + str(last), last.index, last.url)


def _flush_seconds() -> float:
    """How long cache writes may hold up a close: hardly at all after Ctrl-C."""
    error = sys.exception() or getattr(sys, "last_value", None)
    return 0.3 if isinstance(error, KeyboardInterrupt) else 10.0


def _close_unattended(pipelines: Pipelines) -> None:
    pipelines.close(_flush_seconds())
