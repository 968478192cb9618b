"""A dataset's running pipeline: tells it which passes are wanted, and collects their batches."""

import contextlib
import functools
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from asyncload._errors import AsyncloadError
from asyncload._ipc import code_transfer
from asyncload._ipc.channel import Closed, Message, wait
from asyncload._ipc.lifetime import describe_exit
from asyncload._ipc.messages import Delivery, Failure, Settings
from asyncload._ipc.serialization import unpack
from asyncload._loader.failures import loader_error
from asyncload._loader.helpers import Helpers, search_path
from asyncload._loader.run import Run
from asyncload._loader.staging import Stager
from asyncload._order.plan import BatchIndices, Plan
from asyncload._workers import worker
from asyncload._workers.host import ChannelHost
from asyncload._workers.recipe import Recipe
from asyncload._workers.seeding import borrowed_generators

_log = logging.getLogger("asyncload")

LONG_WAIT = 10.0  # seconds in one `next()` before the warning
_BETWEEN_WARNINGS = 60.0
_MOST_RESTARTS = 3  # with no batch in between
_STAGED_AHEAD = 2


def _is_small(size: int, largest: int) -> bool:
    """Such a tensor is copied out, so that kept labels do not keep the images alive."""
    return size < 2**16 or size < min(2**22, largest / 16)


class Session:
    def __init__(
        self,
        settings: Settings,
        code: code_transfer.Shipment | Recipe,
        tables: code_transfer.Shipment,
        stager: Stager | None,
    ) -> None:
        """It owns its arguments. `code` is a bare recipe when there are no workers."""
        self.pid = os.getpid()
        self.runs: list[Run] = []
        self._settings = settings
        self._code = code
        self._tables = tables
        self._stager = stager
        self._helpers: Helpers | None = None
        self._inline: worker.Worker | None = None
        self._generation = 0
        self._loaded: tuple[int | None] | None = None
        self._arrived: dict[tuple[int, int], Delivery] = {}
        self._staged: dict[tuple[int, int], Any] = {}
        self._hungry: dict[tuple[int, int], int] = {}  # the step that each wants drawn
        self._lifecycle = threading.RLock()
        self._broken: Failure | None = None
        self._restarts = 0
        self._warned_at = float("-inf")
        self._warnings: set[str] = set()

    # What the dataset asks for. A dead I/O process shows in `_wait`, which replaces it.

    def start(self) -> None:
        self._helpers = Helpers(self._settings)
        self._send(("tables",), os.dup(self._tables.fd))
        self._load_code()

    def reload(self, code: code_transfer.Shipment) -> None:
        assert isinstance(self._code, code_transfer.Shipment)
        os.close(self._code.fd)
        self._code = code
        self._load_code()

    def want(self, runs: list[Run]) -> None:
        """Work on these, in this order, and drop what was read for any other."""
        known = {run.id for run in self.runs}
        self.runs = runs
        rows = [(r.id, r.seed, r.epoch, None if r.id in known else r.plan, r.step) for r in runs]
        self._send(("runs", rows))
        for run in runs:
            if run.id not in known and (run.draws or run.ended):
                self._send(("feed", run.id, 0, run.early, False))
                self.feed(run, list(run.draws))
        ids = {run.id for run in runs}
        for key in [key for key in self._arrived if key[0] not in ids]:
            self._drop(self._arrived.pop(key))
        self._tidy()

    def guessed(self, plan: Plan | None) -> Run | None:
        """The run that has been reading ahead for this plan, if any."""
        runs = (
            r for r in self.runs if not r.begun_at and r.plan and plan and r.plan.key == plan.key
        )
        return next(runs, None)

    def feed(self, run: Run, draws: list[BatchIndices]) -> None:
        self._send(("feed", run.id, run.drawn - len(draws), draws, run.ended))

    def size(self) -> int | None:
        """What the program said when it loaded."""
        began = time.monotonic()
        while self._loaded is None:
            self._wait(began)
        return self._loaded[0]

    def take(self, run: Run, draw_more: Callable[[], None]) -> tuple[Delivery, Any]:
        """Wait for the run's next batch. `draw_more` feeds it one more of a sampler's."""
        began = time.monotonic()
        if self._stager or self._broken or (run.id, run.step) not in self._arrived:
            self._wait(began, 0)
        if (run.id, run.step) not in self._arrived:
            self._give_back()  # so that the awaited batch can take the place of an old one
        while (key := (run.id, run.step)) not in self._arrived:
            if self._hungry.pop(key, -1) >= run.drawn:
                draw_more()
            self._wait(began)
        delivery, self._restarts = self._arrived.pop(key), 0
        if delivery.failure and delivery.began_at < (run.begun_at or 0):
            # It was read ahead, perhaps long ago, and the cause may have been mended since.
            self._start_over(self.runs)
            return self.take(run, draw_more)
        if delivery.failure:
            return delivery, None
        waited = time.monotonic() - began > 0.001
        if self._stager:
            staged = self._staged.pop(key, None) or self._stager.submit(self._opener(delivery))
            self._stage_ahead(self._stager, key)
            batch = self._stager.collect(staged)
        else:
            batch = self._opener(delivery)()
        assert self._helpers
        self._send(("taken", *key, waited, self._helpers.leases.returned()))
        return delivery, batch

    def ask(self, question: str, seconds: float = 10) -> Any:
        with contextlib.suppress(Closed):
            return self._helpers.ask(question, seconds) if self._helpers else None
        return None

    def close(self, seconds: float) -> None:
        if os.getpid() != self.pid:
            return
        self.pid = -1
        try:
            if self._stager:
                self._stager.close()
            with self._lifecycle:
                if seconds:
                    self._tidy()  # for the last warnings
                self._stop(seconds)
        finally:
            for shipment in (self._code, self._tables):
                if isinstance(shipment, code_transfer.Shipment):
                    os.close(shipment.fd)

    # The rest.

    def _send(self, message: Message, fd: int | None = None) -> None:
        assert self._helpers
        with contextlib.suppress(Closed):
            self._helpers.send(message, fd)

    def _start_over(self, runs: list[Run]) -> None:
        for run in runs:
            run.renew()
        self.runs = []
        self.want(runs)

    def _load_code(self) -> None:
        """Load the code afresh, and start the wanted runs over from their steps."""
        runs = self.runs
        self.want([])
        self._loaded = self._broken = None
        if isinstance(self._code, code_transfer.Shipment):
            self._generation += 1
            self._classes = self._code.classes
            message = "code", self._generation, torch.initial_seed(), (search_path(), sys.argv)
            self._send(message, os.dup(self._code.fd))
        else:
            self._start_inline(self._code)
        self._start_over(runs)

    def _start_inline(self, recipe: Recipe) -> None:
        assert self._helpers
        host = ChannelHost(self._helpers.worker_channel, self._helpers.arena, 0, inline=True)
        self._classes = host.classes
        with borrowed_generators(), contextlib.suppress(Closed):
            self._generation = -1  # the I/O process is told of no code
            host.channel.send(("loaded", self._generation, worker.load(recipe, host)))
            self._inline = worker.Worker(recipe, host)
            self._inline.start(0, 1, torch.initial_seed())

    def _stop(self, seconds: float) -> int | None:
        self._arrived.clear()
        self._staged.clear()
        if self._inline and isinstance(self._code, Recipe):
            self._inline = None
            self._code.program.stop()
        return self._helpers.stop(seconds) if self._helpers else None

    def _wait(self, began: float, seconds: float | None = None) -> None:
        """Handle what the helpers say next."""
        helpers = self._helpers
        if not helpers or not helpers.alive:
            raise AsyncloadError("the dataset was closed while a batch was awaited")
        try:
            channels = [helpers.channel] + ([helpers.worker_channel] if self._inline else [])
            if seconds is None and not self._broken and not wait(channels, 0.1):
                helpers.send(("waiting",))
                if not wait(channels, min(LONG_WAIT, helpers.patience)):
                    self._explain_wait(helpers.ask("status", helpers.patience), began)
            messages = helpers.channel.receive()
            for message in messages:
                self._handle(*message)
            if self._inline and seconds is None and not messages:
                with borrowed_generators():
                    self._inline.catch_up()
        except Closed:
            with self._lifecycle:
                if helpers.alive and not self._broken:
                    self._restart()
        if self._broken:
            self.close(0.5)
            raise loader_error(self._broken)

    def _handle(self, kind: str, *args: Any) -> None:
        if kind == "batch":
            delivery: Delivery = args[0]
            if any(run.id == delivery.run for run in self.runs):
                self._arrived[delivery.run, delivery.step] = delivery
            else:
                self._drop(delivery)
        elif kind == "warn" and args[0] not in self._warnings:
            self._warnings.add(args[0])
            _log.warning("%s", args[0])
        elif kind == "hungry":
            self._hungry[args[0], args[1]] = args[2]
        elif kind == "loaded" and args[0] == self._generation:
            self._loaded = (pickle.loads(args[1]),)
        elif kind == "broken" and args[1] in (None, self._generation):
            self._broken = self._broken or args[0]

    def _tidy(self) -> None:
        """Between batches: take in what has arrived, and give back the memory that is free."""
        helpers = self._helpers
        with contextlib.suppress(Closed):
            while helpers and helpers.alive and wait([helpers.channel], 0):
                for message in helpers.channel.receive():
                    self._handle(*message)
        self._give_back()

    def _give_back(self) -> None:
        if self._helpers and (offsets := self._helpers.leases.returned()):
            self._send(("release", offsets))

    def _explain_wait(self, status: str, began: float) -> None:
        now = time.monotonic()
        if now - self._warned_at > _BETWEEN_WARNINGS:
            self._warned_at = now
            _log.warning("No batch for %.0f s. Waiting for %s.", now - began, status)

    def _restart(self) -> None:
        self._restarts += 1
        status = self._stop(0.1)
        how = "stopped answering" if status is None else describe_exit(status)
        if self._restarts > _MOST_RESTARTS:
            self.close(0)
            raise AsyncloadError(
                f"the I/O process ended {self._restarts} times without giving a batch; at last it "
                f"{how}. It also ends if importing your code crashes the workers' parent."
            )
        _log.warning("The I/O process %s. Starting it again from the current batch.", how)
        self.start()

    def _drop(self, delivery: Delivery) -> None:
        staged = self._staged.pop((delivery.run, delivery.step), None)
        if not delivery.failure and not staged:  # a staged batch is returned by its lease
            self._send(("release", [delivery.offset]))

    def _opener(self, delivery: Delivery) -> Callable[[], Any]:
        assert self._helpers
        view = self._helpers.leases.lend(delivery.offset, delivery.size)
        return functools.partial(_open, view, self._classes)

    def _stage_ahead(self, stager: Stager, taken: tuple[int, int]) -> None:
        keys = [(r.id, r.step + n) for r in self.runs for n in range(_STAGED_AHEAD + 1)]
        for key in keys:
            delivery = self._arrived.get(key)
            wanted = key != taken and key not in self._staged and len(self._staged) < _STAGED_AHEAD
            if wanted and delivery and not delivery.failure:
                self._staged[key] = stager.submit(self._opener(delivery))


def _open(view: memoryview, classes: list[Any]) -> Any:
    try:
        return unpack(view, classes, _is_small)
    except Exception as error:
        raise AsyncloadError(f"a batch cannot be unpickled here: {error!r}") from error
