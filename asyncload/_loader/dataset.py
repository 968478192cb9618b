"""`AsyncDataset`: the public face of the pipeline."""

import contextlib
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch.utils.data import IterableDataset

from asyncload._errors import AsyncloadError, SampleError
from asyncload._ipc import code_transfer
from asyncload._loader.batches import Batches
from asyncload._loader.options import Options, check_function
from asyncload._loader.run import Run
from asyncload._loader.session import Session
from asyncload._loader.staging import Stager
from asyncload._order.guards import check_caller
from asyncload._order.schedule import Pass, Schedule
from asyncload._report.stats import TOTALS, Stats
from asyncload._report.trace import Event, write_trace
from asyncload._report.waits import Waits
from asyncload._sources.source import as_source
from asyncload._workers.native import NativeProgram
from asyncload._workers.recipe import Program, Recipe

_log = logging.getLogger("asyncload")

_ORDER_OPTIONS = (
    *("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler"),
    *("seed", "shard", "rank", "world_size", "even_batches"),
)
_ERRORS_KEPT = 10_000

_Path = str | os.PathLike[str]


class AsyncDataset(IterableDataset[Any]):
    """Yields batches of `decode(item)`, where each file of the item has become its bytes.

    `source` is a `Source`, any sequence of items, or a folder or pattern for `files`. Iterate the
    dataset directly: it reads, decodes and collates in processes of its own, which start at first
    use and stay until `close`. `docs/reference.md` describes every option.
    """

    def __init__(
        self,
        source: _Path | Sequence[Any],
        decode: Callable[[Any], Any] | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        batch_size: int | None = 1,
        shuffle: bool | Literal["node"] | None = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        seed: int | None = None,
        shard: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        even_batches: bool = True,
        io_concurrency: int | Literal["auto"] = "auto",
        num_workers: int | Literal["auto"] = "auto",
        worker_init_fn: Callable[[int], Any] | None = None,
        prefetch_bytes: int | str = "auto",
        cache_dir: _Path | Sequence[_Path] | None = None,
        cache_size: int | str | None = None,
        cache_validate: bool = True,
        cache_decoded: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "replace", "skip"] = "raise",
        max_errors: int = 100,
        timeout: float = 300,
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
    ) -> None:
        options = {k: v for k, v in locals().items() if k not in ("self", "source", "decode")}
        check_function("decode", decode)
        # A mistake in an option should show before a listing that may take minutes.
        checked = Options(**{k: v for k, v in options.items() if k not in _ORDER_OPTIONS})
        items = as_source(source, checked.storage_options)
        if not len(items):
            raise ValueError(f"the source has no items: {source!r}")
        if storage_options is None:
            options["storage_options"] = items._storage_options
        program = NativeProgram(items._table, decode, transform)
        self._setup(program, len(items), items._table.fingerprint, **options)

    def _setup(
        self,
        program: Program,
        size: int | Callable[[], int],
        fingerprint: Callable[[], str],
        **options: Any,
    ) -> None:
        order = {name: options.pop(name) for name in _ORDER_OPTIONS if name in options}
        self._options = Options(**options)
        self._schedule = Schedule(size, fingerprint, **order)
        self._program = program
        self._reset()

    def _reset(self) -> None:
        self.errors: list[SampleError] = []
        self._session: Session | None = None
        self._finalizer: Any = None
        self._current: Run | None = None  # the run of the newest iterator, until that ends
        self._passes = 0
        self._busy = threading.Lock()  # held while talking to the session
        self._waits = Waits()
        self._bad = 0
        self._past: dict[str, Any] = {}  # the figures of sessions that have closed
        self._past_events: list[Event] = []
        self._warned_of_generators = False

    def __getstate__(self) -> dict[str, Any]:
        blank = AsyncDataset.__new__(AsyncDataset)
        blank._reset()
        return {name: value for name, value in vars(self).items() if name not in vars(blank)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()
        if isinstance(program := self._program, NativeProgram):
            # What a listing saw says nothing about the files in whatever run unpickles this.
            self._program = NativeProgram(
                program.table.unlisted(), program.decode, program.transform
            )

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        return len(self._schedule)

    def __iter__(self) -> Iterator[Any]:
        check_caller(self._schedule)
        return Batches(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def sampler(self) -> Any:
        return self._schedule.sampler

    @property
    def batch_sampler(self) -> Any:
        return self._schedule.batch_sampler

    def set_epoch(self, n: int, start_batch: int | None = None) -> None:
        """Name the next iterator's epoch, and optionally the batch that it starts from."""
        check_caller(self._schedule)
        self._schedule.set_epoch(n, start_batch)
        self._look_ahead_if_running()

    def state_dict(self) -> dict[str, Any]:
        """Where the batches handed over end. It is JSON-safe and the same on every rank."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from `state`."""
        self._schedule.load_state_dict(state)
        self._look_ahead_if_running()

    def prefetch(self) -> None:
        """Start reading the next pass now, and return at once."""
        self._running()
        self._look_ahead_if_running()

    def refresh(self) -> None:
        """Send the user's code to the workers again, and drop what was read ahead."""
        if not (session := self._live()):
            return
        code = self._pack_code()
        with self._busy:
            if isinstance(code, code_transfer.Shipment):
                session.reload(code)
            else:
                self._close_session()
                self._look_ahead(self._running())

    def stats(self) -> Stats:
        """A snapshot of the counters. Print it for a report on what training waits for."""
        return Stats(
            **self._pipeline_figures(10),
            **self._waits.figures(),
            errors=self._bad,
            _fixed=self._options.fixed(),
            _blocked_advice=self._program.blocked_advice,
        )

    def save_trace(self, path: _Path) -> None:
        """Write the latest reads, decodes and waits as a timeline that Perfetto opens."""
        session = self._live()
        events = (session.ask("trace") if session else None) or self._past_events
        write_trace(path, [*events, *self._waits.events.copy()])

    def close(self) -> None:
        """Stop the helpers. Batches stay valid, and iterating again starts new helpers."""
        self._passes += 1
        self._current = None
        self._close_session()

    # For subclasses.

    def _before_pass(self) -> None:
        """Runs at each iterator's first `next()`, before the epoch binds."""

    def _explain_unpicklable(self, error: Exception) -> str:
        return (
            f"your functions and source cannot be sent to the workers ({error}). Make handles, "
            "locks and clients inside the function or in worker_init_fn, or pass num_workers=0."
        )

    def _loaded_size(self) -> int:
        session = self._running()
        with self._guarded():
            return session.size() or 0

    # The session.

    def _live(self) -> Session | None:
        return self._session if self._session and self._session.pid == os.getpid() else None

    def _running(self) -> Session:
        if session := self._live():
            return session
        self._close_session()
        options, program = self._options, self._program
        stager = Stager.create(options.pin_memory, options.device)
        code = self._pack_code()
        spans = program.table.span_table() if isinstance(program, NativeProgram) else None
        tables = code_transfer.pack((spans, self._schedule.shared))
        settings = options.settings(program.reads_itself)
        session = self._session = Session(settings, code, tables, stager)
        self._finalizer = weakref.finalize(self, _close_unattended, session)
        try:
            session.start()
        except BaseException:
            session.close(0)
            raise
        return session

    def _pack_code(self) -> code_transfer.Shipment | Recipe:
        options = self._options
        functions = options.transform, options.collate_fn, options.worker_init_fn
        settings = options.settings(self._program.reads_itself)
        recipe = Recipe(self._program, *functions, self._schedule.batched, settings)
        if options.num_workers == 0:
            return recipe
        try:
            shipment = code_transfer.pack(recipe)
        except TypeError as error:
            raise TypeError(self._explain_unpicklable(error)) from error
        if shipment.generators and not self._warned_of_generators:
            self._warned_of_generators = True
            _log.warning(
                "Your code holds its own %s. Each worker gets a copy, so draws repeat and depend "
                "on timing. Draw from random, np.random or torch's global generator, which are "
                "seeded for each sample.",
                shipment.generators[0],
            )
        return shipment

    def _close_session(self) -> None:
        if session := self._live():
            try:
                self._past = self._pipeline_figures(0.5)
                self._past_events = session.ask("trace", 0.3) or self._past_events
            finally:
                session.close(_flush_seconds())
        if self._finalizer:
            self._finalizer.detach()
        self._session = self._finalizer = None

    def _pipeline_figures(self, seconds: float) -> dict[str, Any]:
        session = self._live()
        now = (session.ask("stats", seconds) if session else None) or {}
        totals = {name: self._past.get(name, 0) + now.get(name, 0) for name in TOTALS}
        return self._past | now | totals

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """An interruption may leave half a message behind, so it ends the session."""
        with self._busy:
            try:
                yield
            except AsyncloadError:
                raise
            except BaseException:
                if session := self._live():
                    session.close(0)
                raise

    def _look_ahead(self, session: Session) -> None:
        """Have the pipeline work on the current run, then on the likeliest next one."""
        current = self._current
        wanted = [current] if current else []
        if plan := self._schedule.guess():
            # Earlier work can be kept only if it is still in the order in which it is needed.
            kept = session.guessed(plan) if not current or current in session.runs else None
            wanted.append(kept or Run(plan.seed, plan.epoch, plan))
        if wanted != session.runs:
            session.want(wanted)

    def _look_ahead_if_running(self) -> None:
        # A finalizer or a signal handler may get here in the middle of a `next()`.
        if (session := self._live()) and self._busy.acquire(blocking=False):
            try:
                self._look_ahead(session)
            finally:
                self._busy.release()

    # A pass.

    def _begin(self) -> tuple[Pass, Run]:
        check_caller(self._schedule)
        self._before_pass()
        session = self._running()
        begun = self._schedule.begin()
        run = self._current = session.guessed(begun.plan) or Run(
            begun.seed, begun.epoch, begun.plan
        )
        run.begun_at = time.monotonic()
        self._passes += 1
        with self._guarded():
            self._look_ahead(self._running())
        return begun, run

    def _note(self, errors: list[SampleError]) -> None:
        if errors and not self._bad:
            _log.warning("Going on without a bad sample; .errors lists them all. %s", errors[0])
        self._bad += len(errors)
        self.errors += errors
        del self.errors[:-_ERRORS_KEPT]

    def _end(self, run: Run) -> None:
        if self._current is run:
            self._current = None
            self._look_ahead_if_running()


def _flush_seconds() -> float:
    """How long cache writes may hold up a close: hardly at all after Ctrl-C."""
    error = sys.exception() or getattr(sys, "last_value", None)
    return 0.3 if isinstance(error, KeyboardInterrupt) else 10.0


def _close_unattended(session: Session) -> None:
    session.close(_flush_seconds())
