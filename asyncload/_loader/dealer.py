"""Deals steps to one pipeline or several, and hands their batches over in order."""

import contextlib
import enum
import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from asyncload._errors import AsyncloadError
from asyncload._ipc import code_transfer, protocol
from asyncload._ipc.channel import Closed, wait
from asyncload._ipc.code_transfer import PackedCode
from asyncload._ipc.lifetime import FORK_SERVER_LOST, describe_exit
from asyncload._ipc.protocol import Delivery, Settings
from asyncload._loader.actors import Actors, join_figures, share_settings
from asyncload._loader.client import ClientState, PipelineClient
from asyncload._loader.cluster import Cluster
from asyncload._loader.failures import loader_error
from asyncload._loader.growth import Growth
from asyncload._loader.pace import Pace
from asyncload._loader.processes import ForkServerProcess, IOProcess, Snapshot, search_path
from asyncload._loader.run import Run
from asyncload._loader.staging import Stager
from asyncload._loader.turns import by_finish, by_room, by_worker
from asyncload._pipeline.commands import Tables
from asyncload._report.meter import Event
from asyncload._workers.producer import WorkerConfig

_log = logging.getLogger("asyncload")

LONG_WAIT = 10.0  # seconds of silence before asking the I/O process what it is waiting for
_SHORT_WAIT = 0.1  # and before telling it that training waits, so that it may add workers
_BETWEEN_WARNINGS = 60.0
_MAX_RESTARTS = 3  # with no batch in between, and one more for each further pipeline
_STAGED_AHEAD = 2  # batches on the device: one being copied while the next is used


class DealerState(enum.Enum):
    OPEN = enum.auto()
    CLOSING = enum.auto()  # any wait is to give up
    CLOSED = enum.auto()


class Dealer:
    """Owns the pipelines, here and in a cluster's actors, and decides which makes which step.

    A lone pipeline is given whole runs. Several are dealt one step at a time, in order, so that a
    faster one gets more. One that dies or freezes is replaced, which only a wait notices.
    Use it from one thread at a time, but for `figures`, `traces` and `interrupt`.
    """

    def __init__(
        self,
        settings: Settings,
        code: PackedCode | WorkerConfig | None,
        stager: Stager | None,
        *,
        pipelines: int | None,
        cluster: Cluster | None,
        convert: bool,
        forks: bool = False,
    ) -> None:
        """It owns `code`: a bare configuration if there are no workers, and `None` until `hire`.

        `pipelines` counts the local ones, and is `None` for "auto". With `convert`, arrays become
        tensors. With `forks`, the workers come from a snapshot of this process.
        """
        self.state = DealerState.OPEN
        self.runs: list[Run] = []
        self.local: list[PipelineClient] = []
        self.fork_server: ForkServerProcess | Snapshot | None = None  # the local pipelines share it
        self.actors: Actors | None = None
        self._warn = warn = functools.partial(_warn_once, set[str]())
        if cluster:
            settings, remote = share_settings(settings, cluster)
            self.actors = Actors(cluster, remote, warn)
            pipelines = pipelines if cluster.local else 0
        self._pid = os.getpid()
        self._settings = settings
        self._code = code
        self._stager = stager
        self._convert = convert
        self._forks = forks
        self._seed = torch.initial_seed()  # behind the workers' own
        self._workers = 0  # under `wrap`, how many the local pipelines have
        self._growth = Growth.for_this_rank(settings) if pipelines is None else None
        # How many of the local pipelines are dealt to. Any after those are starting.
        self._members = 1 if pipelines is None else pipelines
        self._files: list[int] = []  # the packed settings and tables
        self._generation = 1  # counts versions of the code
        self._loaded_here = False  # a local pipeline has run this generation
        self._restarts = 0
        self._warned_at = float("-inf")

    @property
    def usable(self) -> bool:
        """Not once it is being closed, nor in a forked child."""
        return self.state is DealerState.OPEN and self._pid == os.getpid()

    @property
    def clients(self) -> list[PipelineClient]:
        """The pipelines that are told of the runs."""
        return self.local + self.actors.joined if self.actors else self.local

    @property
    def _everyone(self) -> list[PipelineClient]:
        return self.clients + self.actors.starting if self.actors else self.local

    @property
    def _alone(self) -> bool:
        """Whether there is one pipeline, to be given whole runs."""
        return self._members == 1 and not self.actors

    def start(self, tables: Tables) -> None:
        with self._closing_on_error():
            try:
                # Storage options may hold secrets, so they go in a file with no name.
                self._files.append(code_transfer.pack(self._settings).fd)
            except TypeError as error:
                reason = f"storage_options cannot be sent to the I/O process: {error}"
                raise TypeError(reason) from None
            self._files.append(code_transfer.pack(tables).fd)
            if self.actors:
                self.actors.start(self._files[-1])
        self._launch_all()

    def reload(self, code: PackedCode) -> None:
        """Replace the workers' code, and drop what was made with the old."""
        assert isinstance(self._code, PackedCode)
        old, self._code, runs = self._code, code, self.runs
        os.close(old.fd)
        self.want([])
        self._next_generation()
        self._start_over(runs)

    @property
    def has_workers(self) -> bool:
        return self._code is not None

    def hire(self, code: PackedCode | WorkerConfig, workers: int, seed: int) -> None:
        """Under `wrap`: start this many workers. Any earlier ones must have retired."""
        self._code, self._workers, self._seed = code, workers, seed
        with self._closing_on_error():
            self._next_generation()

    def retire(self) -> None:
        """Under `wrap`: have the workers exit. What scouts have fetched is kept."""
        code, self._code = self._code, None
        if isinstance(code, PackedCode):
            os.close(code.fd)
        for client in self._everyone if code else ():
            client.outdate()
            client.retiring = client in self.local
            client.send(protocol.Retire())

    def await_retired(self, seconds: float) -> int:
        """Wait at most this long for them to be gone. Returns how many would have helped."""
        began = time.monotonic()
        while any(client.retiring for client in self.local):
            if time.monotonic() - began > seconds:
                return 0
            self._wait(began, None)
        if isinstance(self.fork_server, Snapshot) and not self.has_workers:
            self.fork_server.stop()
        return sum(client.workers_wanted for client in self.local)

    def tell_all(self, message: protocol.SetEpoch) -> None:
        for client in self._everyone:
            client.send(message)

    def _next_generation(self) -> None:
        self._generation, self._loaded_here = self._generation + 1, False
        for client in self._everyone:
            client.outdate()
        self._load_code()

    def want(self, runs: list[Run]) -> None:
        """Work on these, in this order, and drop what was read for any other."""
        known, self.runs = {run.id for run in self.runs}, runs
        for client in self.clients:
            client.want(runs)
        for run in runs:
            if run.id not in known and self._alone:
                self.local[0].deal_rest(run)
        for client in self.clients:
            client.receive_all()
            client.give_back()
        self._note_loaded()
        self._deal()

    def feed(self, feed: protocol.Feed) -> None:
        """All hear it, since a substitute for a bad sample may come from any step."""
        for client in self.clients:
            client.send(feed)
        self._deal()

    def take(
        self, run: Run, draw_more: Callable[[], None], *, past_error: bool = False
    ) -> tuple[Delivery, Any]:
        """Wait for the run's next step. `draw_more` must `feed` one more batch of its sampler.

        A step that failed stays the next, until it is taken with `past_error`.
        """
        began, wraps = time.monotonic(), self._settings.reads_on_demand
        if wraps and self._settings.num_workers == 0 and not self._deliverer(run):
            self.local[0].send(protocol.Waiting())  # only now may its samples run
        client, delivery = self._await_delivery(run, draw_more, began)
        if delivery.error and not wraps and delivery.admitted_at < (run.begun_at or 0):
            # It was read ahead, perhaps long ago, and the cause may have been mended since.
            self._start_over(self.runs)
            client, delivery = self._await_delivery(run, draw_more, began)
        if delivery.error and not past_error:
            return delivery, None
        del client.arrived[delivery.run, delivery.step]
        now, batch = time.monotonic(), None
        if delivery.batch and self._stager:
            batch = self._unstage(self._stager, client, delivery)
        elif delivery.batch:
            batch = client.opener(delivery, convert=self._convert)()
        client.taken(delivery, waited=now - began > 0.001)
        if len(self.clients) > 1:
            self._give_back()
        if self._growth and self._growth.record(now, now - began):
            self._grow(self._growth)
        return delivery, batch

    def figures(self, seconds: float) -> list[dict[str, Any]]:
        """The counters of the pipelines at work, but for any that does not answer in time."""
        local = _ask(self.local[: self._members], "stats", seconds)
        if not self.actors:
            return local
        return join_figures(local, _ask(self.actors.joined, "stats", seconds))

    def traces(self, seconds: float) -> list[list[Event]]:
        """Their latest reads and tasks, likewise."""
        return _ask(self._at_work(), "trace", seconds)

    def interrupt(self) -> None:
        """Make a wait on another thread end in an error. `close` must follow."""
        if self.usable:
            self.state = DealerState.CLOSING

    def close(self, seconds: float) -> None:
        """Stop the helpers, after up to this long for cache writes. Safe to repeat."""
        if self.state is DealerState.CLOSED or self._pid != os.getpid():
            return
        self.state = DealerState.CLOSED
        try:
            if self._stager:
                self._stager.close()
            for client in self.clients if seconds else ():
                client.receive_all()  # for the last warnings
        finally:
            try:
                self._stop(self._everyone, seconds)
            finally:
                for fd in self._files + ([self._code.fd] if type(self._code) is PackedCode else []):
                    os.close(fd)

    # Dealing.

    def _at_work(self) -> list[PipelineClient]:
        """The pipelines to deal to. An actor that is loading new code may take a while."""
        joined = self.actors.joined if self.actors else []
        return self.local[: self._members] + [c for c in joined if c.state is ClientState.RUNNING]

    def _deal(self) -> None:
        """Give out steps while any pipeline has room. A run is finished before the next."""
        if self._alone or not (members := self._at_work()):
            return
        if any(client.generation != self._generation for client in members):
            return  # one that has not been sent the new code would use the old
        for run in self.runs:
            if run.dealt_to is None:  # the first pipeline has yet to answer `Recall`
                return
            stretch = run.stretch(len(self._everyone))
            if self._workers and not self.actors:
                window = (self._settings.prefetch_factor + 1) * (self._workers // len(members) + 1)
                turns = by_worker(members, run.dealt_to, self._workers, window)
            else:
                turns = (by_finish if self.actors else by_room)(members, stretch)
            hands: dict[PipelineClient, list[int]] = {}
            while run.dealt_to < run.known_to and (client := next(turns, None)):
                steps = range(run.dealt_to, min(run.known_to, run.dealt_to + stretch))
                hands.setdefault(client, []).extend(steps)
                run.dealt_to = steps.stop
            for client, hand in hands.items():
                client.deal(run, hand)
            if run.dealt_to < run.known_to or not run.end_is_known:
                return

    def _start_over(self, runs: list[Run]) -> None:
        for run in runs:
            run.renew()
        self.runs = []
        self.want(runs)

    def _grow(self, growth: Growth) -> None:
        """Start more pipelines, if they would help. They are dealt to once all are running."""
        usages = [client.usage for client in self.local if client.usage]
        if len(usages) < len(self.local) or not (more := growth.to_add(usages)):
            return
        count = len(self.local) + more
        try:
            while len(self.local) < count:
                self.local.append(self._launch())
                self.local[-1].want(self.runs)
        except OSError:
            self._stop_growing()
        self._load_code()

    def _admit_newcomers(self) -> None:
        if self._alone:
            for run in self.runs:
                self.local[0].send(protocol.Recall(run.id))
        self._members = len(self.local)
        self._send_shares()

    def _send_shares(self) -> None:
        """All at once, as a pipeline's new workers may need ids that another must give up."""
        for number, client in enumerate(self.local[: self._members]):
            client.send(protocol.Share(number, self._members))

    def _stop_growing(self) -> None:
        """A newcomer could not start, perhaps for lack of memory. Training can do without."""
        self._growth = None
        while len(self.local) > self._members:
            self.local.pop().close(0)

    # Starting and stopping.

    def _launch_all(self) -> None:
        """Start the local pipelines from nothing, and the wanted runs from their steps."""
        self.local = []
        try:
            if self._members and self._settings.num_workers != 0 and not self._forks:
                self.fork_server = ForkServerProcess()
            for _ in range(self._members):
                self.local.append(self._launch())
            if self.usable:
                self._send_shares()
                self._load_code()
                self._start_over(self.runs)
        except BaseException:
            self.close(0)
            raise
        finally:
            if not self.usable:  # closed meanwhile, by another thread or a signal handler
                self._stop(self._everyone, 0)
        if self._growth:
            self._growth.start_over()

    def _launch(self) -> PipelineClient:
        self._check_open()  # or the files would be closed
        fork_server = self.fork_server if isinstance(self.fork_server, ForkServerProcess) else None
        process = IOProcess(self._settings.timeout, self._files, fork_server)
        client = PipelineClient(process, self._warn, Pace() if self.actors else None)
        if not self.usable:
            client.close(0)
            self._check_open()
        return client

    def _load_code(self) -> None:
        """Send the user's code to each pipeline that lacks it."""
        code: PackedCode | Snapshot | WorkerConfig | None = self._code
        lacking = [client for client in self.local if client.generation != self._generation]
        if code is None:
            return
        if self._forks and lacking:
            assert isinstance(code, WorkerConfig)
            processes = [c.process for c in lacking if isinstance(c.process, IOProcess)]
            code = self.fork_server = Snapshot(code, self._generation, processes)
        path, arguments = search_path(), sys.argv
        message = protocol.LoadCode(self._generation, self._seed, path, arguments, self._workers)
        for client in lacking:
            client.load(message, code)
        if self.actors:
            assert isinstance(code, PackedCode)
            self.actors.load(message, code)

    def _restart(self, dead: PipelineClient) -> None:
        """Give a new pipeline the dead one's steps. If the fork server is in doubt, redo all."""
        if dead in self.local[self._members :]:
            self._stop_growing()
            return
        was_running, self._restarts = dead.state is ClientState.RUNNING, self._restarts + 1
        dead.process.shut_down(0.1)
        status = dead.close(0.4)
        how = "stopped answering" if status is None else describe_exit(status)
        if self._restarts > _MAX_RESTARTS + len(self._everyone) - 1:
            self.close(0)
            raise AsyncloadError(
                f"the I/O process ended {self._restarts} times without giving a batch; at last it "
                f"{how}. It also ends if importing your code crashes the workers' parent."
            )
        _log.warning("The I/O process %s. Starting it again from the current batch.", how)
        dealt_singly = not self._alone and all(run.dealt_to is not None for run in self.runs)
        wraps = self._settings.reads_on_demand  # then each batch has its worker
        if wraps or not dealt_singly or not was_running or status == FORK_SERVER_LOST:
            self._stop(self.local, 0.1)
            self._launch_all()
            return
        with self._closing_on_error():
            client = self.local[self.local.index(dead)] = self._launch()
        self._send_shares()
        self._load_code()
        client.want(self.runs)
        for run in self.runs:
            client.deal(run, list(dead.dealt[run.id]))

    def _replace_actor(self, actors: Actors, lost: PipelineClient) -> None:
        """Its successor may be long in coming, so the others start over with all the steps."""
        self._restarts += 1
        with self._closing_on_error():
            what = actors.remove(lost)
            if self._restarts > _MAX_RESTARTS + len(self._everyone):
                raise AsyncloadError(
                    f"{self._restarts} actors were lost with no batch in between. {what}. Ray ends "
                    "an actor whose node runs out of memory: see its logs, and try RayWorkers(..., "
                    "memory=BYTES) or a lower prefetch_bytes."
                )
            _log.warning("%s. Its steps go to the others, and it is being replaced.", what)
            self._load_code()
        if any(lost.dealt.values()):
            self._start_over(self.runs)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close(0)
            raise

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
            if self.fork_server:
                self.fork_server.stop()

    def _check_open(self) -> None:
        if not self.usable:
            raise AsyncloadError("the dataset was closed while a batch was awaited")

    # Waiting.

    def _await_delivery(
        self, run: Run, draw_more: Callable[[], None], began: float
    ) -> tuple[PipelineClient, Delivery]:
        client = self._deliverer(run)
        ready = client and client.state is ClientState.RUNNING
        if not ready or self._stager or self.actors or len(self.local) > 1:
            self._wait(began, run, block=False)
        if not self._deliverer(run):
            self._give_back()  # so that the awaited batch can take the place of an old one
        while not (client := self._deliverer(run)):
            maker = self._maker(run)
            if maker and maker.needs_indices.pop((run.id, run.step), -1) >= run.next_to_draw:
                draw_more()
            self._wait(began, run)  # a restart changes the client, and perhaps the run's id
        self._restarts = 0
        return client, client.arrived[run.id, run.step]

    def _maker(self, run: Run | None) -> PipelineClient | None:
        """The pipeline that has the run's next step, or else any that could say why none has."""
        if run and not self._alone:
            for client in self.clients:
                if client.is_making(run):
                    return client
        return self.actors.placed() if self.actors and not self.local else self.local[0]

    def _deliverer(self, run: Run) -> PipelineClient | None:
        """The pipeline that has delivered the run's next step, if one has."""
        client = self._maker(run)
        return client if client and (run.id, run.step) in client.arrived else None

    def _wait(self, began: float, run: Run | None, *, block: bool = True) -> None:
        """Handle what the helpers say next. Replace any that is gone; raise if one broke."""
        self._check_open()
        self._raise_if_broken()
        client = self._maker(run)
        try:
            readable = self._wait_for_message(client, began) if block else self._poll(0)
            for client in readable:
                client.receive(may_work=block)
        except Closed:
            if self.usable and client and client.state is not ClientState.BROKEN:
                if self.actors and client not in self.local:
                    self._replace_actor(self.actors, client)
                else:
                    self._restart(client)
        self._check_open()
        self._raise_if_broken()
        self._note_loaded()
        self._deal()

    def _poll(self, seconds: float) -> list[PipelineClient]:
        owners = {channel: client for client in self._everyone for channel in client.channels}
        return list(dict.fromkeys(owners[channel] for channel in wait(list(owners), seconds)))

    def _wait_for_message(
        self, awaited: PipelineClient | None, began: float
    ) -> list[PipelineClient]:
        """Wait a little for any pipeline, and check on the awaited one if it has long been silent.

        An I/O process keeps every other deadline, so it is enough that it still answers.
        """
        start, readable = time.monotonic(), self._poll(_SHORT_WAIT)
        seconds = min(_SHORT_WAIT, time.monotonic() - start)
        if self.actors and not self.local:
            with self._closing_on_error():
                self.actors.count_wait(seconds)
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
        return readable

    def _raise_if_broken(self) -> None:
        if any(client.failure for client in self.local[self._members :]):
            self._stop_growing()
        for client in self._everyone:
            if client.failure:
                self.close(0.5)
                raise loader_error(client.failure)

    def _note_loaded(self) -> None:
        """Actors join once the code has loaded here, where an error in it is best reported."""
        self._loaded_here |= any(client.state is ClientState.RUNNING for client in self.local)
        if self.actors and (self._loaded_here or not self.local):
            self.actors.admit(self.runs)
        newcomers = self.local[self._members :]
        if newcomers and all(client.state is ClientState.RUNNING for client in newcomers):
            self._admit_newcomers()

    # Batches.

    def _give_back(self) -> None:
        for client in self.clients:
            client.give_back()

    def _unstage(self, stager: Stager, client: PipelineClient, delivery: Delivery) -> Any:
        """Collect this batch from the stager, and give it the next few."""
        staged = client.staged.pop((delivery.run, delivery.step), None)
        staged = staged or stager.submit(client.opener(delivery, convert=self._convert))
        room = _STAGED_AHEAD - sum(len(client.staged) for client in self.clients)
        for key in [(r.id, r.step + n) for r in self.runs for n in range(_STAGED_AHEAD + 1)]:
            for maker in self.clients:
                ahead = maker.arrived.get(key)
                if room > 0 and ahead and ahead.batch and key not in maker.staged:
                    maker.staged[key] = stager.submit(maker.opener(ahead, convert=self._convert))
                    room -= 1
        return stager.collect(staged)


def _ask(clients: list[PipelineClient], topic: protocol.Topic, seconds: float) -> list[Any]:
    answers = [client.ask(topic, seconds) for client in clients.copy()]
    return [answer for answer in answers if answer is not None]


def _warn_once(said: set[str], text: str) -> None:
    if text not in said:
        said.add(text)
        _log.warning("%s", text)
