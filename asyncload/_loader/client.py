"""The trainer's end of one pipeline: "make these steps of this plan", and the batches back."""

import contextlib
import enum
import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import default_convert

from asyncload._errors import AsyncloadError
from asyncload._ipc import protocol
from asyncload._ipc.channel import Channel, Closed, wait
from asyncload._ipc.code_transfer import PackedCode
from asyncload._ipc.protocol import Delivery, Failure
from asyncload._ipc.serialization import unpack
from asyncload._loader.pace import Pace
from asyncload._loader.processes import IOProcess, Snapshot
from asyncload._loader.remote import Inbox, RemoteProcess
from asyncload._loader.run import Run
from asyncload._workers import worker
from asyncload._workers.io_client import IOClient
from asyncload._workers.producer import WorkerConfig
from asyncload._workers.seeding import borrowed_generators

StepKey = tuple[int, int]  # a run's id, and a step

_FIRST_STEPS = 4  # dealt to a pipeline that has yet to make one
_SPARE_STEPS = 2  # so that it has one to start on while the next is on its way


class ClientState(enum.Enum):
    LOADING = enum.auto()  # the processes are starting, or the user's code is being loaded
    RUNNING = enum.auto()
    BROKEN = enum.auto()  # a helper has reported a failure, for the dealer to raise
    CLOSED = enum.auto()


class PipelineClient:
    """Keeps one pipeline told of its steps, and holds its batches until they are taken.

    It never waits for a batch. `receive` raises `Closed` if the pipeline has died, and the dealer
    then makes a new client. Use it from one thread at a time, but for `ask`.
    """

    def __init__(
        self, process: IOProcess | RemoteProcess, warn: Callable[[str], None], pace: Pace | None
    ) -> None:
        """`pace` is for pipelines that may differ in speed, as those on several machines do."""
        self.process = process
        self.pace = pace
        self.state = ClientState.LOADING
        self.generation = 0  # of the code that it was last sent
        self.retiring = False  # it has been sent `Retire`, and has yet to answer
        self.workers_wanted = 0  # by its last answer
        self.failure: Failure | None = None
        self.usage: protocol.Usage | None = None  # the latest
        self.silence = 0.0  # seconds for which the dealer has awaited it and heard nothing
        self.dealt: dict[int, deque[int]] = {}  # by run: steps dealt one by one, and not yet taken
        self.arrived: dict[StepKey, Delivery] = {}
        self.staged: dict[StepKey, Any] = {}  # those arrivals that the stager has been given
        self.needs_indices: dict[StepKey, int] = {}  # the step that each wants drawn
        self._warn = warn
        self._deliveries = 0
        self._code_failed = False  # the failure is of this generation's code, not of the pipeline
        self._runs: dict[int, Run] = {}
        self._begun: int | None = None  # the run that it was last told has begun
        self._classes: list[Any] = []  # what the numbers in a batch's pickle stand for
        self._inline: worker.Worker | None = None  # with no workers, the trainer acts as one
        self._inline_channels: list[Channel] = []
        self._stop_inline: Callable[[], None] | None = None

    @property
    def channels(self) -> list[Channel | Inbox]:
        """When one is readable, `receive` has something to do."""
        return [self.process.channel, *self._inline_channels]

    @property
    def unfinished(self) -> int:
        """How many of the steps that were dealt singly it has yet to deliver."""
        return sum(map(len, self.dealt.values())) - len(self.arrived)

    @property
    def room(self) -> int:
        """How many more steps it could work on.

        That grows by one with each batch. A long stretch dealt at once would have to be awaited
        from this pipeline alone.
        """
        wanted = _FIRST_STEPS + self._deliveries
        if self.usage:
            wanted = min(wanted, self.usage.steps_wanted + _SPARE_STEPS)
        if self.pace and self.pace.steps_ahead:  # any more, and newcomers would find none left
            wanted = min(wanted, self.pace.steps_ahead + _SPARE_STEPS)
        return wanted - self.unfinished

    def load(self, message: protocol.LoadCode, code: PackedCode | Snapshot | WorkerConfig) -> None:
        """Have the workers replaced by ones with this code. A bare configuration runs here."""
        self.generation = generation = message.generation
        if not isinstance(code, WorkerConfig):
            self._classes, forked = code.classes, isinstance(code, Snapshot)
            fd = code.sockets.pop(0) if isinstance(code, Snapshot) else os.dup(code.fd)
            self.send(message._replace(forked=forked), fd=fd)
            return
        assert isinstance(self.process, IOProcess)
        client = IOClient(self.process.worker_channel, self.process.arena, None, inline=True)
        client.on_silence = self.process.kill_if_frozen
        self._classes, self._stop_inline = client.classes, code.producer.stop
        with borrowed_generators(), contextlib.suppress(Closed):
            client.channel.send(protocol.Loaded(generation, worker.load(code, client)))
            self._inline, self._inline_channels = worker.Worker(code, client), [client.channel]
            self._inline.start(0, 1, message.seed)

    def outdate(self) -> None:
        """The code is about to be replaced, so a failure of the old no longer matters."""
        if self.state is ClientState.RUNNING or (self.failure and self._code_failed):
            self.state, self.failure = ClientState.LOADING, None
        self.generation = 0

    def want(self, runs: list[Run]) -> None:
        """Be ready for steps of these, in this order, and drop what was read for any other."""
        known, self._runs = self._runs, {run.id: run for run in runs}
        want = protocol.Want([run.id if run.id in known else run.spec() for run in runs])
        messages: list[protocol.ToPipeline] = [want]
        for run in runs:
            if run.begun_at is not None and (run.id != self._begun or run.id not in known):
                self._begun = run.id
                messages.append(protocol.Begin(run.id, run.trusts_listing))
            if run.id not in known:
                messages += run.feeds()
        self.send(*messages)
        self.dealt = {run.id: self.dealt.get(run.id, deque()) for run in runs}
        for key in [key for key in self.arrived if key[0] not in self._runs]:
            self._drop(self.arrived.pop(key))
        self.needs_indices = {k: v for k, v in self.needs_indices.items() if k[0] in self._runs}

    def deal(self, run: Run, steps: Sequence[int]) -> None:
        self.dealt[run.id] += steps
        self.send(protocol.Deal(run.id, steps))

    def deal_rest(self, run: Run) -> None:
        """Give it all that is left of a run, so that it reads ahead with no word from us."""
        run.dealt_to = None
        self.send(protocol.Deal(run.id, range(run.step, sys.maxsize)))

    def is_making(self, run: Run) -> bool:
        """Whether the run's next step was dealt to it singly."""
        steps = self.dealt[run.id]
        return bool(steps) and steps[0] == run.step

    def opener(self, delivery: Delivery, *, convert: bool) -> Callable[[], Any]:
        """Lease the batch. With `convert`, arrays become tensors, as without a batch size."""
        assert delivery.batch
        view = self.process.leases.lend(*delivery.batch)
        return functools.partial(_open, view, self._classes, convert)

    def taken(self, delivery: Delivery, waited: bool) -> None:
        if steps := self.dealt[delivery.run]:
            steps.popleft()
        self.give_back(protocol.Taken(delivery.run, delivery.step, waited))

    def give_back(self, *messages: protocol.ToPipeline) -> None:
        """Send these, and return the memory of the batches that the user has let go of."""
        if offsets := self.process.leases.returned():
            messages += (protocol.Release(offsets),)
        if messages:
            self.send(*messages)

    def send(self, *messages: protocol.ToPipeline, fd: int | None = None) -> None:
        """A dead or frozen I/O process shows when a batch is awaited."""
        with contextlib.suppress(Closed):
            self.process.send(messages, fd)

    def ask(self, topic: protocol.Topic, seconds: float) -> Any:
        """The I/O process's answer, or `None` if it gives none in time."""
        with contextlib.suppress(Closed):
            return self.process.ask(topic, seconds)
        return None

    def receive(self, *, may_work: bool = False) -> None:
        """Handle what has arrived. With `may_work` and no news, an inline worker has its turn."""
        messages, self.silence = self.process.channel.receive(), 0.0
        for message in messages:
            self._handle(message)
        if self._inline and may_work and not messages:
            try:
                with borrowed_generators():
                    self._inline.catch_up()
            except Exception:
                if self.state is not ClientState.CLOSED:  # or else it was stopped under its feet
                    raise

    def receive_all(self) -> None:
        with contextlib.suppress(Closed):
            while self.process.alive and wait([self.process.channel], 0):
                self.receive()

    def close(self, seconds: float) -> int | None:
        """Wait this long for the I/O process to exit by itself. Returns its status if it did."""
        self.state = ClientState.CLOSED
        self.arrived.clear()
        self.staged.clear()
        stop, self._stop_inline, self._inline = self._stop_inline, None, None
        if stop:
            stop()
        return self.process.stop(seconds)

    def _handle(self, message: protocol.Message) -> None:
        match message:
            case Delivery():
                self._deliveries += 1
                if message.run in self._runs:
                    self.arrived[message.run, message.step] = message
                    if self.pace and message.batch:
                        self.pace.record(message)
                else:
                    self._drop(message)
            case protocol.Usage():
                self.usage = message
            case protocol.Recalled():
                if run := self._runs.get(message.run):
                    run.dealt_to = message.step
                    self.dealt[run.id] += range(run.step, message.step)
            case protocol.Retired():
                self.retiring, self.workers_wanted = False, message.workers_wanted
            case protocol.NeedIndices():
                self.needs_indices[message.run, message.step] = message.wanted_step
            case protocol.Warn():
                self._warn(message.text)
            case protocol.Loaded():
                if message.generation == self.generation and self.state is ClientState.LOADING:
                    self.state = ClientState.RUNNING
            case protocol.Broken():
                current = message.generation in (None, self.generation)
                if current and self.state in (ClientState.LOADING, ClientState.RUNNING):
                    self.state, self.failure = ClientState.BROKEN, message.failure
                    self._code_failed = message.generation is not None
            case _:
                protocol.unexpected(message)

    def _drop(self, delivery: Delivery) -> None:
        staged = self.staged.pop((delivery.run, delivery.step), None)
        if delivery.batch and not staged:  # a staged batch is returned by its lease
            self.send(protocol.Release([delivery.batch.offset]))


def _open(view: memoryview, classes: list[Any], convert: bool) -> Any:
    try:
        batch = unpack(view, classes, _is_small)
    except Exception as error:
        raise AsyncloadError(f"a batch cannot be unpickled here: {error!r}") from error
    return default_convert(batch) if convert else batch  # type: ignore[no-untyped-call]


def _is_small(size: int, largest: int) -> bool:
    """Such a tensor is copied out, so that kept labels do not keep the images alive."""
    return size < 2**16 or size < min(2**22, largest / 16)
