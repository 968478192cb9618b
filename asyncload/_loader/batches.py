"""The iterator that a dataset returns."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import default_convert

from asyncload._errors import AsyncloadError
from asyncload._ipc.messages import Delivery
from asyncload._loader.failures import sample_error, too_many
from asyncload._loader.run import Run
from asyncload._order.schedule import Pass

if TYPE_CHECKING:
    from asyncload._loader.dataset import AsyncDataset


class Batches(Iterator[Any]):
    """One pass. Making it changes nothing: the epoch binds at the first `next()`."""

    def __init__(self, dataset: "AsyncDataset") -> None:
        self._dataset = dataset
        self._state: tuple[Pass, Run, int] | None = None
        self._over = False
        self._bad = 0

    def __next__(self) -> Any:
        if self._over:
            raise StopIteration
        dataset, began, first = self._dataset, time.monotonic(), self._state is None
        if self._state is None:
            self._state = (*dataset._begin(), dataset._passes)
        begun, run, number = self._state
        if number != dataset._passes and not run.finished:
            raise RuntimeError(
                "this iterator is no longer valid: it failed, the dataset was closed, or a newer "
                "iterator has started. Iterate the dataset again; for two passes at once, make two."
            )
        try:
            taken = None if run.finished else self._take(begun, run, began, first)
            if taken:
                self._check(taken[0])
        except BaseException:
            dataset._passes += 1
            dataset._end(run)
            raise
        if taken is None:
            self._over = True
            begun.finish()
            dataset._end(run)
            raise StopIteration
        run.advance()
        begun.advance()
        if run.finished:  # some frameworks count batches and never ask for the end
            dataset._end(run)
        return taken[1]

    def _take(
        self, begun: Pass, run: Run, began: float, first: bool
    ) -> tuple[Delivery, Any] | None:
        dataset = self._dataset
        session, sampling = dataset._live(), 0.0
        if session is None:
            raise AsyncloadError("this iterator's helpers are gone: iterate the dataset again")

        def draw(force: bool = True) -> None:
            nonlocal sampling
            before, ended = time.monotonic(), run.ended
            draws = run.top_up(begun, force=force)
            sampling += time.monotonic() - before
            if draws or run.ended != ended or force:
                session.feed(run, draws)

        with dataset._guarded():
            if run.plan is None:
                draw(False)
            if run.finished:
                return None
            delivery, batch = session.take(run, draw)
        if not dataset._schedule.batched and not dataset._options.collate_fn:
            batch = default_convert(batch)  # type: ignore[no-untyped-call]
        if not delivery.failure:
            times = began, time.monotonic(), sampling, delivery.started_at, delivery.read_at
            dataset._waits.record(delivery.samples, first, *times)
        return delivery, batch

    def _check(self, delivery: Delivery) -> None:
        if delivery.failure:
            raise sample_error(*delivery.failure)
        if delivery.errors or delivery.noted:
            errors = [sample_error(*entry) for entry in delivery.errors]
            self._dataset._note(errors + [sample_error(*entry) for entry in delivery.noted])
            self._bad += len(errors)
            if self._bad > self._dataset._options.max_errors:
                raise too_many(self._dataset._options.max_errors, errors[-1])

    def __del__(self) -> None:
        if self._state and not sys.is_finalizing():
            self._dataset._end(self._state[1])
