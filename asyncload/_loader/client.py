"""The trainer's end of one pipeline: "make these steps of this plan", and the batches back."""

import contextlib
import enum
import functools
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_convert

from asyncload._errors import AsyncloadError
from asyncload._ipc import code_transfer, protocol
from asyncload._ipc.channel import Closed, wait
from asyncload._ipc.code_transfer import PackedCode
from asyncload._ipc.lifetime import describe_exit
from asyncload._ipc.protocol import Delivery, Failure, Settings
from asyncload._ipc.serialization import unpack
from asyncload._loader.failures import loader_error
from asyncload._loader.processes import Processes, search_path
from asyncload._loader.run import Run
from asyncload._loader.staging import Stager
from asyncload._pipeline.commands import Tables
from asyncload._workers import worker
from asyncload._workers.io_client import IOClient
from asyncload._workers.producer import WorkerConfig
from asyncload._workers.seeding import borrowed_generators

_log = logging.getLogger("asyncload")

LONG_WAIT = 10.0  # seconds of silence before asking the I/O process what it is waiting for
_SHORT_WAIT = 0.1  # and before telling it that training waits, so that it may add workers
_BETWEEN_WARNINGS = 60.0
_MAX_RESTARTS = 3  # with no batch in between
_STAGED_AHEAD = 2  # batches on the device: one being copied while the next is used


class ClientState(enum.Enum):
    LOADING = enum.auto()  # the processes are starting, or the user's code is being loaded
    RUNNING = enum.auto()
    BROKEN = enum.auto()  # a helper has reported a failure, which the next wait raises
    CLOSING = enum.auto()  # any wait is to give up
    CLOSED = enum.auto()


class PipelineClient:
    """Starts a pipeline, keeps it told of the runs that are wanted, and collects their batches.

    A pipeline that dies or freezes is started again from the runs' steps, which only `take` and
    `summary` notice. Use it from one thread at a time, but for `ask` and `interrupt`.
    """

    def __init__(
        self,
        settings: Settings,
        code: PackedCode | WorkerConfig,
        tables: Tables,
        stager: Stager | None,
        *,
        convert: bool,
    ) -> None:
        """It owns `code`, which is a bare configuration when there are no workers.

        With `convert`, arrays become tensors, as DataLoader makes them with `batch_size=None`.
        """
        self.state = ClientState.LOADING
        self.runs: list[Run] = []
        self._pid = os.getpid()
        self._settings = settings
        self._code = code
        self._tables = tables
        self._stager = stager
        self._convert = convert
        self._files: list[int] = []  # the packed settings and tables
        self._processes: Processes | None = None
        self._inline: worker.Worker | None = None
        self._classes: list[Any] = []  # what the numbers in a batch's pickle stand for
        self._generation = 0
        self._summary = b""
        self._failure: Failure | None = None
        # By run and step.
        self._arrived: dict[tuple[int, int], Delivery] = {}
        self._staged: dict[tuple[int, int], Any] = {}
        self._needs_indices: dict[tuple[int, int], int] = {}  # the step that each wants drawn
        self._restarts = 0
        self._warned_at = float("-inf")
        self._warnings: set[str] = set()

    @property
    def usable(self) -> bool:
        """Not once it is being closed, nor in a forked child."""
        over = self.state is ClientState.CLOSING or self.state is ClientState.CLOSED
        return not over and self._pid == os.getpid()

    def start(self) -> None:
        try:
            try:
                # Storage options may hold secrets, so they go in a file with no name.
                self._files.append(code_transfer.pack(self._settings).fd)
            except TypeError as error:
                reason = f"storage_options cannot be sent to the I/O process: {error}"
                raise TypeError(reason) from None
            self._files.append(code_transfer.pack(self._tables).fd)
            self._launch()
        except BaseException:
            self.close(0)
            raise

    def reload(self, code: PackedCode) -> None:
        """Replace the workers' code, and drop what was made with the old."""
        assert isinstance(self._code, PackedCode)
        old, self._code = self._code, code
        os.close(old.fd)
        self._load_code()

    def want(self, runs: list[Run]) -> None:
        """Work on these, in this order, and drop what was read for any other."""
        known, self.runs = {run.id for run in self.runs}, runs
        self._send(protocol.Want([run.id if run.id in known else run.spec() for run in runs]))
        for run in runs:
            if run.id not in known:
                self._send(*run.feeds())
        wanted = {run.id for run in runs}
        for delivery in [d for d in self._arrived.values() if d.run not in wanted]:
            self._drop(self._arrived.pop((delivery.run, delivery.step)))
        self._needs_indices = {k: v for k, v in self._needs_indices.items() if k[0] in wanted}
        self._receive_all()
        self._give_back()

    def feed(self, feed: protocol.Feed) -> None:
        self._send(feed)

    def summary(self) -> Any:
        """Wait for the user's code to load, and give what the producer's `load` returned."""
        began = time.monotonic()
        while self.state is not ClientState.RUNNING:
            self._wait(began)
        return pickle.loads(self._summary)

    def take(
        self, run: Run, draw_more: Callable[[], None], *, past_error: bool = False
    ) -> tuple[Delivery, Any]:
        """Wait for the run's next step. `draw_more` must `feed` one more batch of its sampler.

        A step that failed stays the next, until it is taken with `past_error`.
        """
        began = time.monotonic()
        delivery = self._await_delivery(run, draw_more, began)
        if delivery.error and delivery.admitted_at < (run.begun_at or 0):
            # It was read ahead, perhaps long ago, and the cause may have been mended since.
            self._start_over(self.runs)
            delivery = self._await_delivery(run, draw_more, began)
        if delivery.error and not past_error:
            self._arrived[delivery.run, delivery.step] = delivery
            return delivery, None
        waited, batch = time.monotonic() - began > 0.001, None
        if delivery.batch:
            batch = (
                self._unstage(self._stager, delivery) if self._stager else self._opener(delivery)()
            )
        self._give_back(protocol.Taken(delivery.run, delivery.step, waited))
        return delivery, batch

    def ask(self, topic: protocol.Topic, seconds: float = 10) -> Any:
        """The I/O process's answer, or `None` if it gives none in time."""
        with contextlib.suppress(Closed):
            return self._processes.ask(topic, seconds) if self._processes else None
        return None

    def interrupt(self) -> None:
        """Make a wait on another thread end in an error. `close` must follow."""
        if self.usable:
            self.state = ClientState.CLOSING

    def close(self, seconds: float) -> None:
        """Stop the helpers, after up to this long for cache writes. Safe to repeat."""
        if self.state is ClientState.CLOSED or self._pid != os.getpid():
            return
        self.state = ClientState.CLOSED
        try:
            if self._stager:
                self._stager.close()
            if seconds:
                self._receive_all()  # for the last warnings
        finally:
            try:
                self._stop(seconds)
            finally:
                for fd in self._files + ([self._code.fd] if type(self._code) is PackedCode else []):
                    os.close(fd)

    # Starting and stopping.

    def _launch(self) -> None:
        self._processes = Processes(self._settings, *self._files)
        if self.usable:
            self._load_code()
        else:  # closed meanwhile, by another thread or a signal handler
            self._stop(0)

    def _load_code(self) -> None:
        """Load the code afresh, and start the wanted runs over from their steps."""
        runs = self.runs
        self.want([])
        self._generation += 1
        self._enter(ClientState.LOADING)
        if isinstance(self._code, PackedCode):
            self._classes = self._code.classes
            load = protocol.LoadCode(
                self._generation, torch.initial_seed(), search_path(), sys.argv
            )
            self._send(load, fd=os.dup(self._code.fd))
        else:
            self._start_inline(self._code)
        self._start_over(runs)

    def _start_inline(self, config: WorkerConfig) -> None:
        """With no workers, the trainer takes the fork server's socket and acts as one itself."""
        assert self._processes
        client = IOClient(self._processes.worker_channel, self._processes.arena, None, inline=True)
        self._classes = client.classes
        with borrowed_generators(), contextlib.suppress(Closed):
            client.channel.send(protocol.Loaded(self._generation, worker.load(config, client)))
            self._inline = worker.Worker(config, client)
            self._inline.start(0, 1, torch.initial_seed())

    def _start_over(self, runs: list[Run]) -> None:
        for run in runs:
            run.renew()
        self.runs = []
        self.want(runs)

    def _restart(self) -> None:
        self._restarts += 1
        status = self._stop(0.1)
        how = "stopped answering" if status is None else describe_exit(status)
        if self._restarts > _MAX_RESTARTS:
            self.close(0)
            raise AsyncloadError(
                f"the I/O process ended {self._restarts} times without giving a batch; at last it "
                f"{how}. It also ends if importing your code crashes the workers' parent."
            )
        _log.warning("The I/O process %s. Starting it again from the current batch.", how)
        self._launch()

    def _stop(self, seconds: float) -> int | None:
        self._arrived.clear()
        self._staged.clear()
        if self._inline and isinstance(self._code, WorkerConfig):
            self._inline = None
            self._code.producer.stop()
        return self._processes.stop(seconds) if self._processes else None

    def _enter(self, state: ClientState) -> None:
        if self.usable:
            self.state = state

    # Messages.

    def _send(self, *messages: protocol.ToPipeline, fd: int | None = None) -> None:
        """A dead or frozen I/O process shows in `_wait`, which replaces it."""
        assert self._processes
        with contextlib.suppress(Closed):
            self._processes.send(messages, fd)

    def _give_back(self, *messages: protocol.ToPipeline) -> None:
        """Send these, and return the memory of the batches that the user has let go of."""
        assert self._processes
        if offsets := self._processes.leases.returned():
            messages += (protocol.Release(offsets),)
        self._send(*messages)

    def _await_delivery(self, run: Run, draw_more: Callable[[], None], began: float) -> Delivery:
        ready = (run.id, run.step) in self._arrived
        if self._stager or not ready or self.state is not ClientState.RUNNING:
            self._wait(began, block=False)
        if (run.id, run.step) not in self._arrived:
            self._give_back()  # so that the awaited batch can take the place of an old one
        while (key := (run.id, run.step)) not in self._arrived:  # a restart changes the id
            if self._needs_indices.pop(key, -1) >= run.next_to_draw:
                draw_more()
            self._wait(began)
        self._restarts = 0
        return self._arrived.pop(key)

    def _wait(self, began: float, *, block: bool = True) -> None:
        """Handle what the helpers say next. Restart them if they are gone; raise if they broke."""
        processes = self._processes
        if not processes or not self.usable:
            raise AsyncloadError("the dataset was closed while a batch was awaited")
        try:
            if block and self.state is not ClientState.BROKEN:
                self._wait_for_message(processes, began)
            messages = processes.channel.receive()
            for message in messages:
                self._handle(message)
            if self._inline and block and not messages:
                with borrowed_generators():
                    self._inline.catch_up()
        except Closed:
            if self.usable and self.state is not ClientState.BROKEN:
                self._restart()
        if self.state is ClientState.BROKEN:
            assert self._failure
            self.close(0.5)
            raise loader_error(self._failure)

    def _wait_for_message(self, processes: Processes, began: float) -> None:
        """The I/O process keeps every other deadline, so it is enough that it still answers."""
        channels = [processes.channel] + ([processes.worker_channel] if self._inline else [])
        if wait(channels, _SHORT_WAIT):
            return
        processes.send([protocol.Waiting()])
        for _ in range(round(min(LONG_WAIT, processes.timeout) / _SHORT_WAIT)):
            if wait(channels, _SHORT_WAIT) or not self.usable:
                return
        status, now = processes.ask("status", processes.timeout), time.monotonic()
        if now - self._warned_at > _BETWEEN_WARNINGS:
            self._warned_at = now
            _log.warning("No batch for %.0f s. Waiting for %s.", now - began, status)

    def _receive_all(self) -> None:
        processes = self._processes
        with contextlib.suppress(Closed):
            while processes and processes.alive and wait([processes.channel], 0):
                for message in processes.channel.receive():
                    self._handle(message)

    def _handle(self, message: protocol.Message) -> None:
        match message:
            case Delivery():
                if any(run.id == message.run for run in self.runs):
                    self._arrived[message.run, message.step] = message
                else:
                    self._drop(message)
            case protocol.NeedIndices():
                self._needs_indices[message.run, message.step] = message.wanted_step
            case protocol.Warn():
                if message.text not in self._warnings:
                    self._warnings.add(message.text)
                    _log.warning("%s", message.text)
            case protocol.Loaded():
                if message.generation == self._generation and self.state is ClientState.LOADING:
                    self._summary, self.state = message.info.summary, ClientState.RUNNING
            case protocol.Broken():
                current = message.generation in (None, self._generation)
                if current and self.state is not ClientState.BROKEN:
                    self._failure = message.failure
                    self._enter(ClientState.BROKEN)
            case _:
                protocol.unexpected(message)

    # Batches.

    def _drop(self, delivery: Delivery) -> None:
        staged = self._staged.pop((delivery.run, delivery.step), None)
        if delivery.batch and not staged:  # a staged batch is returned by its lease
            self._send(protocol.Release([delivery.batch.offset]))

    def _opener(self, delivery: Delivery) -> Callable[[], Any]:
        assert self._processes and delivery.batch
        view = self._processes.leases.lend(*delivery.batch)
        return functools.partial(_open, view, self._classes, self._convert)

    def _unstage(self, stager: Stager, delivery: Delivery) -> Any:
        """Collect this batch from the stager, and give it the next few."""
        staged = self._staged.pop((delivery.run, delivery.step), None)
        staged = staged or stager.submit(self._opener(delivery))
        for key in [(r.id, r.step + n) for r in self.runs for n in range(_STAGED_AHEAD + 1)]:
            ahead = self._arrived.get(key)
            if ahead and ahead.batch and key not in self._staged:
                if len(self._staged) >= _STAGED_AHEAD:
                    break
                self._staged[key] = stager.submit(self._opener(ahead))
        return stager.collect(staged)


def _open(view: memoryview, classes: list[Any], convert: bool) -> Any:
    try:
        batch = unpack(view, classes, _is_small)
    except Exception as error:
        raise AsyncloadError(f"a batch cannot be unpickled here: {error!r}") from error
    return default_convert(batch) if convert else batch  # type: ignore[no-untyped-call]


def _is_small(size: int, largest: int) -> bool:
    """Such a tensor is copied out, so that kept labels do not keep the images alive."""
    return size < 2**16 or size < min(2**22, largest / 16)
