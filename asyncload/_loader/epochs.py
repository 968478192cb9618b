"""The training process's way through the epochs: its cursor, its look-ahead and its one lock."""

import contextlib
import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from asyncload._errors import AsyncloadError, SampleError
from asyncload._ipc.channel import acquire
from asyncload._ipc.code_transfer import PackedCode
from asyncload._ipc.protocol import Delivery, Failure, SetEpoch, Settings
from asyncload._loader.dealer import Dealer
from asyncload._loader.failures import sample_error, too_many
from asyncload._loader.options import LoaderOptions
from asyncload._loader.run import Run
from asyncload._loader.staging import Stager
from asyncload._loader.workload import SourceWorkload, Workload
from asyncload._machine import cpus
from asyncload._order.passes import Pass
from asyncload._order.plan import Plan
from asyncload._order.ranks import local_ranks
from asyncload._order.schedule import Schedule
from asyncload._pipeline.commands import Tables
from asyncload._pipeline.sizing import cores_for_workers, workers_when_blocked
from asyncload._report.meter import Event, add_figures, join_traces
from asyncload._report.stats import Stats, Waits, make_stats
from asyncload._sources.table import Table
from asyncload._sources.views import Lazy
from asyncload._workers.producer import WorkerConfig

_log = logging.getLogger("asyncload")

_ERRORS_KEPT = 10_000
_CLOSE_WAIT = 1.0  # seconds for another thread's `next()` to notice a close
_ABANDONED_WAIT = 1.0  # and for the workers of a pass that was given up, perhaps by Ctrl-C
_WORKERS_A_PIPELINE = 8  # under `wrap`; one I/O process reads about as fast as these decode
_LASTING = ("workload", "options", "schedule")  # the attributes that a pickle or a copy keeps

_passed_over: weakref.WeakSet[Table] = weakref.WeakSet()  # by any dataset of this process


class ReentryError(AsyncloadError):
    """A call came from inside another. Raised by a signal handler, it can surface anywhere."""


class Progress:
    """How far one iterator has got."""

    def __init__(self, cursor: Pass, run: Run) -> None:
        self.cursor = cursor  # what `state_dict` reads
        self.run = run
        self.started = False  # it has given a batch
        self.failed = False  # its step's error has been raised, and the caller may go on
        self.bad_samples = 0
        self.bad_blocks: set[Failure] = set()  # each is one error, however many records it has
        self.sampler_seconds = 0.0  # within the current `next()`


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
        count, fingerprint = workload.count, workload.fingerprint
        self.schedule = Schedule(count, fingerprint, grouping=workload.grouping(), **order)
        self._reset()

    def _reset(self) -> None:
        self.errors: list[SampleError] = []
        self._lock = threading.Lock()
        self._lock_holder: int | None = None  # a thread's id
        self._pid = os.getpid()
        self._dealer: Dealer | None = None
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

    def load_state_dict(self, state: Mapping[str, Any], strict: bool) -> None:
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
            if dealer := self._live():
                code = self._pack_code()
                try:
                    if isinstance(code, PackedCode):
                        dealer.reload(code)
                    else:
                        self._close_dealer()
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
        cores, pipelines = cores_for_workers(cpus(local_ranks())), self._pipelines() or 1
        blocked = self.workload.workers and self.workload.workers.no_scouts
        count = max(workers_when_blocked(cores, 0.25 if blocked else 1), self._workers_wanted)
        return -(-count // pipelines) * pipelines  # so a step's pipeline does not depend on it

    def close(self) -> None:
        """Stop the helpers, and with them any `next()` that is waiting."""
        self._current = None
        if dealer := self._live():
            self._keep_figures(dealer)
            dealer.interrupt()
        locked = not self._inside() and acquire(self._lock, _CLOSE_WAIT)
        try:
            self._close_dealer()
        finally:
            if locked:
                self._lock.release()
        self.workload.clean_up()

    # A pass.

    def begin(self) -> Progress:
        """Bind the next pass to its epoch. Any older iterator is no longer valid."""
        self._refuse_reentry()
        if not self._hires and self.workload.has_changed():
            self.refresh()
        if not self._live():
            with self._locked():
                self._running()
        self.schedule.order.recount()
        cursor = self.schedule.begin()
        guess = self.schedule.guess()
        with self._locked():
            dealer = self._running()
            run = _guessed(dealer, cursor.plan) or Run(cursor.seed, cursor.epoch, cursor.plan)
            run.begun_at = time.monotonic()
            run.trusts_listing = _spend_listings(self.workload)
            self._current = run
            if self._hires and (self._ends_workers or self.workload.has_changed()):
                dealer.retire()
            for epoch in self._take_epochs_set() if dealer.has_workers and self._hires else ():
                dealer.tell_all(SetEpoch(epoch))
            self._look_ahead(dealer, guess, begins=True)
            if not dealer.has_workers:
                self._hire(dealer, run)
        return Progress(cursor, run)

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

    def _hire(self, dealer: Dealer, run: Run) -> None:
        """Start workers that see this process as it is now, with seeds of this pass's own."""
        self._await_retired(dealer, math.inf)
        self._take_epochs_set()  # the dataset here has had them
        try:
            code = self._pack_code()
        except BaseException:
            self._current = None
            raise
        dealer.hire(code, self.worker_count(), hash((run.seed, run.epoch)))

    def _await_retired(self, dealer: Dealer, seconds: float) -> None:
        self._workers_wanted = dealer.await_retired(seconds) or self._workers_wanted

    def await_workers(self, seconds: float) -> None:
        """After a pass, wait for its workers' exit, so that what they leave behind is complete."""
        if self._ends_workers and self._live() and not self._current and not self._inside():
            with self._locked(wait=False) as locked:
                if locked and (dealer := self._live()):
                    self._await_retired(dealer, seconds)

    def next(self, progress: Progress, began: float) -> BoxedBatch | None:
        """The pass's next batch, or `None` at its end. An error ends it, but under `wrap`."""
        run, step = progress.run, None
        if run is not self._current and not run.finished:
            raise RuntimeError(
                "this iterator is no longer valid: it failed, the dataset was closed, or a newer "
                "iterator has started. Iterate the dataset again; for two passes at once, make two."
            )
        if not run.finished:
            self._refuse_reentry()  # before the pass that we are inside of comes to harm
        try:
            while step is None and not run.finished:
                step = self._take(progress, began)
        except BaseException:
            if not progress.failed:
                self.end(run)
            raise
        if step is None:
            progress.cursor.finish()
        if run.finished:  # some frameworks count batches and never ask for the end
            self.end(run)
        return step

    def end(self, run: Run) -> None:
        """Drop a run's work, and turn to the next pass."""
        if self._current is run:
            self._current = None
            self._look_ahead_if_free()

    def _take(self, progress: Progress, began: float) -> BoxedBatch | None:
        """Do one step. `None` if it is left out, or if the sampler turns out to have ended."""
        run, past_error, progress.failed = progress.run, progress.failed, False
        with self._locked():
            if not (dealer := self._live()) or run not in dealer.runs:
                raise AsyncloadError("this iterator's helpers are gone: iterate the dataset again")
            if run.plan is None:
                _draw(dealer, progress, force=False)
            if run.finished:
                return None
            delivery, batch = dealer.take(
                run, lambda: _draw(dealer, progress, force=True), past_error=past_error
            )
            if not delivery.error:
                self._note_errors(progress, delivery)
            if past_error or not delivery.error:
                run.advance(delivery)
                progress.cursor.advance()
        if delivery.error and not past_error:
            progress.failed = self.workload.goes_on_after_error
            raise sample_error(*delivery.error)
        if not delivery.batch:
            return None
        self._waits.record(delivery, not progress.started, began, progress.sampler_seconds)
        progress.started, progress.sampler_seconds = True, 0.0
        return BoxedBatch(batch)

    def _note_errors(self, progress: Progress, delivery: Delivery) -> None:
        passed_over = []
        for entry in delivery.passed_over:
            if entry.failure not in progress.bad_blocks:
                passed_over.append(entry)
            if entry.failure.shared:
                progress.bad_blocks.add(entry.failure)
        if not passed_over and not delivery.swallowed:
            return
        errors = [sample_error(*entry) for entry in passed_over + delivery.swallowed]
        if not self._bad_samples:
            _log.warning("Going on without a bad sample; .errors lists them all. %s", errors[0])
        self._bad_samples += len(errors)
        self.errors += errors
        del self.errors[:-_ERRORS_KEPT]
        progress.bad_samples += len(passed_over)
        if progress.bad_samples > self.options.max_errors:
            raise too_many(int(self.options.max_errors), errors[len(passed_over) - 1])

    # Reading ahead.

    def _look_ahead_if_free(self) -> None:
        """If the lock is taken, this can wait: `begin` and `end` look ahead again."""
        if not self._live() or self._lock.locked():
            return
        guess = self.schedule.guess()
        with self._locked(wait=False) as locked:
            if locked and (dealer := self._live()):
                self._look_ahead(dealer, guess)

    def _look_ahead(self, dealer: Dealer, guess: Plan | None, *, begins: bool = False) -> None:
        """Have the pipeline work on the current run, then on the likeliest next one."""
        current = self._current
        wanted = [current] if current else []
        if guess:
            # Earlier work can be kept only if it is still in the order in which it is needed.
            kept = _guessed(dealer, guess) if not current or current in dealer.runs else None
            wanted.append(kept or Run(guess.seed, guess.epoch, guess))
        if begins or wanted != dealer.runs:
            dealer.want(wanted)
        if not current and self._ends_workers:
            dealer.retire()

    # The lock.

    @contextlib.contextmanager
    def _locked(self, *, guard: bool = True, wait: bool = True) -> Iterator[bool]:
        """Gives whether it has the lock, which is in doubt only without `wait`."""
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
        """An error that we did not raise ourselves may have left half a message behind."""
        ours = isinstance(error, AsyncloadError) and not isinstance(error, ReentryError)
        if not ours and (dealer := self._live()):
            dealer.close(0)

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

    # The pipeline.

    def _live(self) -> Dealer | None:
        dealer = self._dealer
        return dealer if dealer and dealer.usable else None

    def _running(self) -> Dealer:
        """The live dealer, or else a new one. The lock must be held."""
        if dealer := self._live():
            return dealer
        self._close_dealer()
        options = self.options
        stager = Stager.create(options.pin_memory, options.device)
        tables = Tables(self.workload.span_table(), self.schedule.shared, self.workload.has_records)
        dealer = Dealer(
            self._settings(),
            None if self._hires else self._pack_code(),
            stager,
            pipelines=self._pipelines(),
            cluster=options.decode_on,
            convert=not self.schedule.batched and not options.collate_fn,
            forks=self._hires and bool(self.workload.workers and self.workload.workers.forked),
        )
        self._dealer = dealer
        self._finalizer = weakref.finalize(self, _close_unattended, dealer)
        dealer.start(tables)
        return dealer

    def _pipelines(self) -> int | None:
        """`None` lets their number grow, which under `wrap` it cannot."""
        options = self.options
        if self.workload.workers and not options.io_processes:
            cores = cores_for_workers(cpus(local_ranks()))
            most = min(options.num_workers or cores, cores, options.io_concurrency or cores)
            return -(-most // _WORKERS_A_PIPELINE) if self._hires else 1
        return options.io_processes or (None if self.workload.splits_cheaply else 1)

    def _settings(self) -> Settings:
        workers = self.workload.workers
        settings = self.options.settings(workers is not None, self.schedule.options.even_batches)
        if workers:
            settings.prefetch_factor, settings.no_scouts = (
                workers.prefetch_factor,
                workers.no_scouts,
            )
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

    def _close_dealer(self) -> None:
        if dealer := self._dealer:
            try:
                if dealer.usable:
                    self._keep_figures(dealer)
            finally:
                dealer.close(_flush_seconds())
        if self._finalizer:
            self._finalizer.detach()
        self._dealer = self._finalizer = None

    # Reports. They need no lock.

    def stats(self) -> Stats:
        options = self.options
        return make_stats(
            self._figures(self._live(), 10),
            **self._waits.figures(),
            errors=self._bad_samples,
            _fixed=options.fixed() | ({"cache_decoded"} if self.workload.has_records else set()),
            _stages=self.workload.stages() + (("collate_fn",) if options.collate_fn else ()),
            _blocked_advice=self.workload.producer.blocked_advice,
        )

    def trace(self) -> list[Event]:
        return [*self._events(self._live(), 10), *self._waits.events.copy()]

    def _figures(self, dealer: Dealer | None, seconds: float) -> dict[str, Any]:
        return add_figures(self._past_figures, dealer.figures(seconds) if dealer else [])

    def _events(self, dealer: Dealer | None, seconds: float) -> list[Event]:
        return join_traces(dealer.traces(seconds) if dealer else []) or self._past_events

    def _keep_figures(self, dealer: Dealer) -> None:
        """Take over the figures of pipelines that are about to close."""
        self._past_figures = self._figures(dealer, 0.5)
        self._past_events = self._events(dealer, 0.3)


class Batches(Iterator[Any]):
    """One pass. Making it changes nothing: the epoch binds at the first `next()`."""

    def __init__(self, epochs: Epochs, check_caller: Callable[[], None]) -> None:
        self._epochs = epochs
        self._check_caller = check_caller
        self._progress: Progress | None = None
        self._over = False

    def __next__(self) -> Any:
        if self._over:
            raise StopIteration
        began = time.monotonic()
        if self._progress is None:
            self._check_caller()
            self._progress = self._epochs.begin()
            dropped = weakref.finalize(self, _end, weakref.ref(self._epochs), self._progress.run)
            dropped.atexit = False
        if step := self._epochs.next(self._progress, began):
            return step.batch
        self._over = True
        self._epochs.await_workers(math.inf)
        raise StopIteration


def _end(epochs: "weakref.ref[Epochs]", run: Run) -> None:
    if (alive := epochs()) is not None:
        alive.end(run)
        alive.await_workers(_ABANDONED_WAIT)


def _guessed(dealer: Dealer, plan: Plan | None) -> Run | None:
    """The run that has been reading ahead for this plan, if any."""
    guesses = (run for run in dealer.runs if run.begun_at is None and run.plan)
    return next((run for run in guesses if plan and run.plan and run.plan.key == plan.key), None)


def _spend_listings(workload: Workload) -> bool:
    """Whether this is the first pass over every table that the source stands on."""
    tables = [workload.producer.table] if isinstance(workload, SourceWorkload) else []
    for table in tables:
        parts = [getattr(table, "base", None), *getattr(table, "parts", ())]
        tables += [part for part in parts if isinstance(part, Table)]
    # The items of a user's sequence may come from a listing of any age.
    first = not any(table in _passed_over or isinstance(table, Lazy) for table in tables)
    _passed_over.update(tables)
    return first


def _draw(dealer: Dealer, progress: Progress, *, force: bool) -> None:
    began = time.monotonic()
    feed = progress.run.draw(progress.cursor, force=force)
    progress.sampler_seconds += time.monotonic() - began
    if feed:
        dealer.feed(feed)


def _flush_seconds() -> float:
    """How long cache writes may hold up a close: hardly at all after Ctrl-C."""
    error = sys.exception() or getattr(sys, "last_value", None)
    return 0.3 if isinstance(error, KeyboardInterrupt) else 10.0


def _close_unattended(dealer: Dealer) -> None:
    dealer.close(_flush_seconds())
