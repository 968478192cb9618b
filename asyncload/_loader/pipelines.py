"""Runs a dataset's pipelines for the dealer: its commands go out, and their messages come in.

This is the dealer's shell. It owns the processes, the waits and the clock, and turns a delivery
into a batch. Which pipeline makes which step is decided in `dealer.py`.
"""

import contextlib
import enum
import functools
import logging
import os
import resource
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch.utils.data import default_convert

from asyncload import _machine
from asyncload._errors import AsyncloadError, ReadError, printable
from asyncload._ipc import code_transfer, protocol
from asyncload._ipc.channel import Channel, Closed, wait
from asyncload._ipc.code_transfer import PackedCode
from asyncload._ipc.lifetime import FORK_SERVER_LOST, describe_exit
from asyncload._ipc.protocol import Delivery, Failure, Settings
from asyncload._ipc.serialization import unpack
from asyncload._loader.cluster import (
    Cluster,
    Inbox,
    Relay,
    RemoteProcess,
    Uploads,
    join_figures,
    share_settings,
)
from asyncload._loader.dealer import (
    Dealer,
    DropBatch,
    Growth,
    Member,
    MemberState,
    RouteLoans,
    SendCode,
    StartPipeline,
    StopPipeline,
    TellPipeline,
)
from asyncload._loader.processes import (
    ForkServerProcess,
    IOProcess,
    Snapshot,
    ZygoteProcess,
    search_path,
)
from asyncload._loader.staging import Stager, staging_paused
from asyncload._order.passes import Run
from asyncload._pipeline.commands import Tables
from asyncload._pipeline.sizing import cores_for_workers
from asyncload._report.meter import Event
from asyncload._workers import worker
from asyncload._workers.io_client import IOClient
from asyncload._workers.producer import WorkerConfig
from asyncload._workers.seeding import borrowed_generators

_log = logging.getLogger("asyncload")

LONG_WAIT = 10.0  # seconds of silence before asking the I/O process what it is waiting for
_SHORT_WAIT = 0.1  # and before telling it that training waits, so that it may add workers
_BETWEEN_WARNINGS = 60.0
_STAGED_AHEAD = 2  # batches on the device: one being copied while the next is used
_MAX_PIPELINES = 16  # for "auto"; with more, the training process itself is the limit


class PipelineClient:
    """The trainer's end of one pipeline, here or in an actor. It never waits for a batch.

    `receive` raises `Closed` if the pipeline has died. Use it from one thread at a time, but for
    `ask`.
    """

    def __init__(
        self,
        member: Member,
        process: IOProcess | RemoteProcess,
        dealer: Dealer,
        warn: Callable[[str], None],
    ) -> None:
        self.member = member
        self.process = process
        self.silence = 0.0  # seconds for which it has been awaited, and has said nothing
        self._dealer = dealer
        self._warn = warn
        self._classes: list[Any] = []  # what the numbers in a batch's pickle stand for
        self._inline: worker.Worker | None = None  # with no workers, the trainer acts as one
        self._inline_channels: list[Channel] = []
        self._stop_inline: Callable[[], None] | None = None

    @property
    def channels(self) -> list[Channel | Inbox]:
        """When one is readable, `receive` has something to do."""
        return [self.process.channel, *self._inline_channels]

    @functools.cached_property
    def errands(self) -> Relay | RemoteProcess:
        """Its end of any loan. Other threads use it, also while this one is training."""
        if isinstance(self.process, RemoteProcess):
            return self.process
        ours, theirs = socket.socketpair()
        self.send(protocol.UseRelay(), fd=theirs.detach())
        return Relay(ours)

    def load(self, message: protocol.LoadCode, code: PackedCode | Snapshot | WorkerConfig) -> None:
        """Have the workers replaced by ones with this code. A bare configuration runs here."""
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
            client.channel.send(protocol.Loaded(message.generation, worker.load(code, client)))
            self._inline, self._inline_channels = worker.Worker(code, client), [client.channel]
            self._inline.start(0, 1, message.seed)

    def opener(self, delivery: Delivery, *, convert: bool) -> Callable[[], Any]:
        """Lease the batch. With `convert`, arrays become tensors, as without a batch size."""
        assert delivery.batch
        view = self.process.leases.lend(*delivery.batch)
        return functools.partial(_open, view, self._classes, convert)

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
            if isinstance(message, protocol.Warn):
                self._warn(message.text)
            else:
                self._dealer.hear(self.member, message)
        if self._inline and may_work and not messages:
            try:
                with borrowed_generators():
                    self._inline.catch_up()
            except Exception:
                if self._inline:  # or else it was stopped under its feet
                    raise

    def receive_all(self) -> None:
        with contextlib.suppress(Closed):
            while self.process.alive and wait([self.process.channel], 0):
                self.receive()

    def close(self, seconds: float) -> int | None:
        """Wait this long for the I/O process to exit by itself. Returns its status if it did."""
        stop, self._stop_inline, self._inline = self._stop_inline, None, None
        if stop:
            stop()
        return self.process.stop(seconds)


class _Phase(enum.Enum):
    OPEN = enum.auto()
    CLOSING = enum.auto()  # any wait is to give up
    CLOSED = enum.auto()


class Pipelines:
    """Owns a dataset's pipelines, and hands their batches over in order.

    One that dies or freezes is noticed only in a wait. Use it from one thread at a time, but for
    `figures`, `traces` and `interrupt`.
    """

    def __init__(
        self,
        settings: Settings,
        code: PackedCode | WorkerConfig | None,
        stager: Stager | None,
        *,
        cluster: Cluster | None,
        convert: bool,
        forks: bool,
        one_maker: bool,
    ) -> None:
        """It owns `code`: a bare configuration if there are no workers, and `None` until `hire`.

        With `convert`, arrays become tensors. With `forks`, the workers come from a snapshot of
        this process. With `one_maker`, one pipeline makes every step, on the workers of all.
        """
        lent_workers = cluster.cpus_each if cluster and one_maker else 0
        self.dealer = Dealer(settings.prefetch_factor, lent_workers)
        self.fork_server: ForkServerProcess | Snapshot | None = None  # the local pipelines share it
        self._zygote: ZygoteProcess | None = None
        self._phase = _Phase.OPEN
        self._pid = os.getpid()
        self._settings, self._actor_settings = (
            share_settings(settings, cluster, one_maker=one_maker)
            if cluster
            else (settings, settings)
        )
        self._code = code
        self._stager = stager
        self._cluster = cluster
        self._convert = convert
        self._forks = forks
        self._seed = torch.initial_seed()  # behind the workers' own
        self._clients: dict[Member, PipelineClient] = {}
        self._files: list[int] = []  # the packed settings and tables
        self._uploads: Uploads | None = None  # the same, and the code, for actors
        self._staged: dict[tuple[int, int], Future[Any]] = {}  # by run and step
        self._warn = functools.partial(_warn_once, set[str]())
        self._warned_at = float("-inf")
        self._unplaced_seconds = 0.0  # for which training has waited with no pipeline anywhere

    @property
    def usable(self) -> bool:
        """Not once it is being closed, nor in a forked child."""
        return self._phase is _Phase.OPEN and self._pid == os.getpid()

    @property
    def runs(self) -> list[Run]:
        return self.dealer.runs

    @property
    def has_workers(self) -> bool:
        return self._code is not None

    @property
    def clients(self) -> list[PipelineClient]:
        """All the pipelines, those that are starting included."""
        return [client for member in self.dealer.members if (client := self._clients.get(member))]

    @property
    def local(self) -> list[PipelineClient]:
        """Those on this machine that have joined."""
        return [c for c in self.clients if c.member.joined and c.member.local]

    @property
    def actors(self) -> list[PipelineClient]:
        """Those on other machines that have joined."""
        return [c for c in self.clients if c.member.joined and not c.member.local]

    def start(self, tables: Tables, count: int | None, workers: int) -> None:
        """Start `count` local pipelines, or for `None`, one that others may join, and any actors.

        Under `wrap`, `workers` is how many `hire` is expected to ask for. Otherwise it is 0.
        """
        cluster, dealer, settings = self._cluster, self.dealer, self._settings
        with self._closing_on_error():
            try:
                # Storage options may hold secrets, so they go in a file with no name.
                self._files.append(code_transfer.pack(settings).fd)
            except TypeError as error:
                reason = f"storage_options cannot be sent to the I/O process: {error}"
                raise TypeError(reason) from None
            self._files.append(code_transfer.pack(tables).fd)
            if cluster:
                self._uploads = Uploads(cluster, self._actor_settings, self._files[-1])
                count = count if cluster.local else 0
            cores = _machine.cpus(settings.local_ranks)
            memory = settings.prefetch_bytes or _machine.memory(settings.local_ranks) // 8
            limits = most_pipelines(settings, cores), cores_for_workers(cores), memory
            growth = Growth(*limits) if count is None and limits[0] > 1 else None
            dealer.workers = workers
            if self.has_workers:
                dealer.load_code()
            dealer.start(1 if count is None else count, cluster.actors if cluster else 0, growth)
            self._advance()
        if growth:
            with self._starting(), contextlib.suppress(OSError):  # training can do without it
                self._zygote = ZygoteProcess()

    def reload(self, code: PackedCode) -> None:
        """Replace the workers' code, and drop what was made with the old."""
        assert isinstance(self._code, PackedCode)
        old, self._code = self._code, code
        os.close(old.fd)
        self.dealer.reload_code()
        self._advance()

    def hire(self, code: PackedCode | WorkerConfig, workers: int, seed: int) -> None:
        """Under `wrap`: start this many workers. Any earlier ones must have retired."""
        self._code, self.dealer.workers, self._seed = code, workers, seed
        self.dealer.load_code()
        self._advance()

    def retire(self) -> None:
        """Under `wrap`: have the workers exit, if there are any."""
        code, self._code = self._code, None
        if isinstance(code, PackedCode):
            os.close(code.fd)
        if code:
            self.dealer.retire()
            self._advance()

    def await_retired(self, seconds: float) -> int:
        """Wait at most this long for them to be gone. Returns how many would have helped."""
        began = time.monotonic()
        while any(member.retiring for member in self.dealer.members):
            if time.monotonic() - began > seconds:
                return 0
            self._wait(began, None)
        if isinstance(self.fork_server, Snapshot) and not self.has_workers:
            self.fork_server.stop()
        return sum(member.workers_wanted for member in self.dealer.local)

    def tell_all(self, message: protocol.SetEpoch) -> None:
        for client in self.clients:
            client.send(message)

    def want(self, runs: list[Run]) -> None:
        """Work on these, in this order, and drop what was read for any other."""
        self.dealer.want(runs)
        self._advance()
        for client in self.clients:
            client.receive_all()
        self._advance()
        self._give_back()

    def feed(self, feed: protocol.Feed) -> None:
        self.dealer.feed(feed)
        self._advance()

    def take(
        self, run: Run, draw_more: Callable[[], None], *, past_error: bool = False
    ) -> tuple[Delivery, Any]:
        """Wait for the run's next step. `draw_more` must `feed` one more batch of its sampler.

        A step that failed stays the next, until it is taken with `past_error`.
        """
        began, dealer, wraps = time.monotonic(), self.dealer, self._settings.reads_on_demand
        if wraps and self._settings.num_workers == 0 and not dealer.delivery(run):
            self.local[0].send(protocol.Waiting())  # only now may its samples run
        delivery = self._await_delivery(run, draw_more, began)
        if delivery.error and not wraps and delivery.admitted_at < (run.begun_at or 0):
            # It was read ahead, perhaps long ago, and the cause may have been mended since.
            dealer.start_over()
            self._advance()
            delivery = self._await_delivery(run, draw_more, began)
        if delivery.error and not past_error:
            return delivery, None
        now, batch = time.monotonic(), None
        client = self._clients[dealer.take(run, now, now - began)]
        if delivery.batch and self._stager:
            batch = self._unstage(self._stager, client, delivery)
        elif delivery.batch:
            batch = client.opener(delivery, convert=self._convert)()
        self._advance()
        if len(self._clients) > 1:  # the maker has had its memory back already
            self._give_back()
        return delivery, batch

    def figures(self, seconds: float) -> list[dict[str, Any]]:
        """The counters of the pipelines at work, but for any that does not answer in time."""
        local = _ask(self.local, "stats", seconds)
        return join_figures(local, _ask(self.actors, "stats", seconds)) if self._cluster else local

    def traces(self, seconds: float) -> list[list[Event]]:
        """Their latest reads and tasks, likewise."""
        return _ask(self.local + self.actors, "trace", seconds)

    def interrupt(self) -> None:
        """Make a wait on another thread end in an error. `close` must follow."""
        if self.usable:
            self._phase = _Phase.CLOSING

    def close(self, seconds: float) -> None:
        """Stop the helpers, after up to this long for cache writes. Safe to repeat."""
        if self._phase is _Phase.CLOSED or self._pid != os.getpid():
            return
        self._phase = _Phase.CLOSED
        try:
            if self._stager:
                self._stager.close()
            self._staged.clear()
            for client in self.clients if seconds else ():
                client.receive_all()  # for the last warnings
        finally:
            try:
                self._stop_all(seconds)
            finally:
                for fd in self._files + ([self._code.fd] if type(self._code) is PackedCode else []):
                    os.close(fd)

    # The dealer's commands.

    def _advance(self) -> None:
        for command in self.dealer.advance():
            match command:
                case TellPipeline():
                    if client := self._clients.get(command.member):  # else it failed to start
                        client.give_back(*command.messages)
                case DropBatch():
                    self._drop(self._clients[command.member], command.delivery)
                case StartPipeline():
                    with self._starting():
                        self._launch(command.member)
                case SendCode():
                    with self._starting():
                        self._send_code(command)
                case RouteLoans():
                    self._route(command)
                case StopPipeline():
                    if client := self._clients.get(command.member):
                        client.close(0)
                        del self._clients[command.member]
                case _:
                    protocol.unexpected(command)

    def _launch(self, member: Member) -> None:
        timeout = self._settings.timeout
        process: IOProcess | RemoteProcess
        if member.local:
            if not self.fork_server and self._settings.num_workers != 0 and not self._forks:
                self.fork_server = ForkServerProcess()
            server = self.fork_server if isinstance(self.fork_server, ForkServerProcess) else None
            zygote = self._zygote if member.is_extra else None
            try:
                process = IOProcess(timeout, self._files, server, zygote)
            except OSError:
                if not member.is_extra:
                    raise
                self.dealer.lose(member)
                return
        else:
            assert self._cluster and self._uploads
            process = RemoteProcess(self._cluster, self._uploads, timeout)
        self._clients[member] = PipelineClient(member, process, self.dealer, self._warn)

    def _send_code(self, command: SendCode) -> None:
        clients = [self._clients[member] for member in command.members if member in self._clients]
        code: PackedCode | Snapshot | WorkerConfig | None = self._code
        assert code
        if self._forks:
            assert isinstance(code, WorkerConfig)
            processes = [c.process for c in clients if isinstance(c.process, IOProcess)]
            with staging_paused():
                code = self.fork_server = Snapshot(code, command.generation, processes)
        if self._uploads:
            assert isinstance(code, PackedCode)
            self._uploads.put_code(command.generation, code.fd)
        message = protocol.LoadCode(command.generation, self._seed, search_path(), sys.argv)
        for client in clients:
            workers = self.dealer.workers if client.member.local else 0  # an actor keeps its own
            client.load(message._replace(workers=workers), code)

    def _route(self, command: RouteLoans) -> None:
        keeper = self._clients[command.keeper].errands
        lenders = {loan: self._clients[member].errands for loan, member in command.lenders.items()}
        for client in self._clients.values():
            if isinstance(actor := client.process, RemoteProcess) and actor is not keeper:
                actor.peers = {loan: keeper for loan, each in lenders.items() if each is actor}
        keeper.peers = lenders

    def _drop(self, client: PipelineClient, delivery: Delivery) -> None:
        staged = self._staged.pop((delivery.run, delivery.step), None)
        if delivery.batch and not staged:  # a staged batch is returned by its lease
            client.send(protocol.Release([delivery.batch.offset]))

    # Starting and stopping.

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close(0)
            raise

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """End what is started here, if another thread or a signal handler closes us meanwhile."""
        try:
            with self._closing_on_error():
                self._check_open()  # or the files would be closed
                yield
                self._check_open()
        finally:
            if not self.usable:
                self._stop_all(0)

    def _replace(self, lost: PipelineClient) -> None:
        """Tell the dealer that a pipeline has died or frozen, and the user why."""
        if lost.member.is_extra:
            self.dealer.lose(lost.member)
        elif isinstance(lost.process, RemoteProcess):
            self._replace_actor(lost.member, lost.process)
        else:
            self._replace_local(lost)

    def _replace_local(self, lost: PipelineClient) -> None:
        lost.process.shut_down(0.1)
        status = lost.close(0.4)
        how = "stopped answering" if status is None else describe_exit(status)
        # The fork server is kept only if other pipelines need it, and it is above suspicion. Under
        # `wrap` it never is, since each pipeline's workers come from the one snapshot.
        suspect = status == FORK_SERVER_LOST or lost.member.state is not MemberState.RUNNING
        kept = len(self.local) > 1 and not suspect and not self._settings.reads_on_demand
        if not kept:
            self._stop([client for client in self.clients if client.member.local], 0.1)
        self.dealer.lose(lost.member, with_fork_server=not kept)
        if self.dealer.has_given_up:
            self.close(0)
            raise AsyncloadError(
                f"the I/O process ended {self.dealer.losses} times without giving a batch; at last "
                f"it {how}. It also ends if importing your code crashes the workers' parent."
            )
        _log.warning("The I/O process %s. Starting it again from the current batch.", how)

    def _replace_actor(self, member: Member, process: RemoteProcess) -> None:
        where = f"The actor on {process.machine}" if process.machine else "A new actor"
        what = f"{where} was lost: {process.ending}"
        self.dealer.lose(member)
        if self.dealer.has_given_up:
            self.close(0)
            raise AsyncloadError(
                f"{self.dealer.losses} actors were lost with no batch in between. {what}. Ray ends "
                "an actor whose node runs out of memory: see its logs, and try RayWorkers(..., "
                "memory=BYTES) or a lower prefetch_bytes."
            )
        _log.warning("%s. Its steps go to the others, and it is being replaced.", what)

    def _stop(self, clients: list[PipelineClient], seconds: float) -> None:
        """Stop these, which include the local ones, and the fork server."""
        deadline = time.monotonic() + seconds + 0.3
        try:
            for client in clients if seconds else ():
                client.process.shut_down(seconds)
            for client in clients if seconds else ():
                client.close(max(0.0, deadline - time.monotonic()))
        finally:
            for client in clients:
                client.close(0)
            if fork_server := self.fork_server:
                fork_server.stop()
            self.fork_server = None

    def _stop_all(self, seconds: float) -> None:
        try:
            self._stop([*self._clients.values()], seconds)
        finally:
            if self._zygote:
                self._zygote.stop(0)

    def _check_open(self) -> None:
        if not self.usable:
            raise AsyncloadError("the dataset was closed while a batch was awaited")

    # Waiting.

    def _await_delivery(self, run: Run, draw_more: Callable[[], None], began: float) -> Delivery:
        dealer = self.dealer
        maker = dealer.maker(run)
        settled = maker and maker.state is MemberState.RUNNING and maker.local
        if not settled or self._stager or len(self._clients) > 1:  # there may be news to act on
            self._wait(began, run, block=False)
        if not (delivery := dealer.delivery(run)):
            self._give_back()  # so that the awaited batch can take the place of an old one
        while not delivery:
            if dealer.needs_indices(run):
                draw_more()
            self._wait(began, run)
            delivery = dealer.delivery(run)
        return delivery

    def _awaited(self, run: Run | None) -> PipelineClient | None:
        """The pipeline that has the run's next step, or else any that could say why none has."""
        if run and (maker := self.dealer.maker(run)):
            return self._clients[maker]
        return next((client for client in self.clients if client.process.is_placed), None)

    def _wait(self, began: float, run: Run | None, *, block: bool = True) -> None:
        """Handle what the helpers say next. Replace any that is gone; raise if one broke."""
        self._check_sound()
        client = self._awaited(run)
        try:
            readable = self._wait_for_message(client, began) if block else self._poll(0)
            for client in readable:
                client.receive(may_work=block)
        except Closed:
            if self.usable and client and client.member.state is not MemberState.BROKEN:
                self._replace(client)
        self._check_sound()
        self._advance()

    def _check_sound(self) -> None:
        self._check_open()
        if failure := self.dealer.failure:
            self.close(0.5)
            raise _loader_error(failure)

    def _poll(self, seconds: float) -> list[PipelineClient]:
        owners = {
            channel: client for client in self._clients.values() for channel in client.channels
        }
        return list(dict.fromkeys(owners[channel] for channel in wait(list(owners), seconds)))

    def _wait_for_message(
        self, awaited: PipelineClient | None, began: float
    ) -> list[PipelineClient]:
        """Wait a little for any pipeline, and check on all if the awaited one has long been silent.

        The cause may lie with another, such as a lender or one whose workers have yet to retire.
        An I/O process keeps every other deadline, so it is enough that each still answers.
        """
        start, readable = time.monotonic(), self._poll(_SHORT_WAIT)
        seconds = min(_SHORT_WAIT, time.monotonic() - start)
        self._unplaced_seconds = 0.0 if awaited else self._unplaced_seconds + seconds
        if self._cluster and self._unplaced_seconds >= (timeout := self._settings.timeout):
            self.close(0)
            raise AsyncloadError(
                f"no actor has started in timeout={timeout:g} s, and local=False leaves no other "
                f"way to make a batch. {self._cluster.describe_needs()}"
            )
        if not awaited or awaited in readable or not self.usable:
            return readable
        before, process = awaited.silence, awaited.process
        awaited.silence += seconds
        if before < _SHORT_WAIT <= awaited.silence:
            process.send([protocol.Waiting()])
        elif awaited.silence > min(LONG_WAIT, process.timeout):
            awaited.silence = 0.0
            status, now = process.ask("status", process.timeout), time.monotonic()
            if now - self._warned_at > _BETWEEN_WARNINGS:
                self._warned_at = now
                _log.warning("No batch for %.0f s. Waiting for %s.", now - began, status)
            for other in self.local + self.actors:
                if other.ask("status", other.process.timeout) is None and self.usable:
                    self._replace(other)
                    return []  # others may have been stopped with it
        return readable

    # Batches.

    def _give_back(self) -> None:
        for client in self._clients.values():
            client.give_back()

    def _unstage(self, stager: Stager, client: PipelineClient, delivery: Delivery) -> Any:
        """Collect this batch from the stager, and give it the next few."""
        staged = self._staged.pop((delivery.run, delivery.step), None)
        staged = staged or stager.submit(client.opener(delivery, convert=self._convert))
        for key in [(r.id, r.step + n) for r in self.runs for n in range(_STAGED_AHEAD + 1)]:
            for maker in self._clients.values():
                ahead = maker.member.arrived.get(key)
                has_room = len(self._staged) < _STAGED_AHEAD
                if has_room and ahead and ahead.batch and key not in self._staged:
                    self._staged[key] = stager.submit(maker.opener(ahead, convert=self._convert))
        return stager.collect(staged)


def most_pipelines(settings: Settings, cores: int) -> int:
    """The limit for "auto". Each needs a core, a worker, a read, and room to map its arena."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return 1
    totals = [
        total for total in (settings.num_workers, settings.io_concurrency) if total is not None
    ]
    return max(1, min(_MAX_PIPELINES, cores * 3 // 4, *totals))


def with_trace(message: str, failure: Failure) -> str:
    """An error's text, with the helper's traceback under it, made safe to print."""
    if failure.trace:
        message += f"\n\nIn the helper process:\n{failure.trace.rstrip()}"
    return "\n".join(map(printable, message.split("\n")))


def _loader_error(failure: Failure) -> AsyncloadError:
    if failure.stage == "read":
        return ReadError(failure.summary, None, failure.url)
    return AsyncloadError(with_trace(f"{failure.stage} failed: {failure.summary}", failure))


def _open(view: memoryview, classes: list[Any], convert: bool) -> Any:
    try:
        batch = unpack(view, classes, _is_small)
    except Exception as error:
        raise AsyncloadError(f"a batch cannot be unpickled here: {error!r}") from error
    return default_convert(batch) if convert else batch  # type: ignore[no-untyped-call]


def _is_small(size: int, largest: int) -> bool:
    """Such a tensor is copied out, so that kept labels do not keep the images alive."""
    return size < 2**16 or size < min(2**22, largest / 16)


def _ask(clients: list[PipelineClient], topic: protocol.Topic, seconds: float) -> list[Any]:
    answers = [client.ask(topic, seconds) for client in clients]
    return [answer for answer in answers if answer is not None]


def _warn_once(said: set[str], text: str) -> None:
    if text not in said:
        said.add(text)
        _log.warning("%s", text)
