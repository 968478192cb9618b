"""Starts, watches and replaces the worker processes, over channels that the event loop drives."""

import asyncio
import contextlib
import enum
import functools
import itertools
import os
import signal
import socket
from collections.abc import Callable
from time import monotonic

from asyncload import _machine
from asyncload._ipc import protocol
from asyncload._ipc.arena import NO_TASK, Arena, Heartbeat
from asyncload._ipc.channel import Channel, Closed, wait
from asyncload._ipc.lifetime import FORK_SERVER_LOST, describe_exit
from asyncload._ipc.protocol import Failure, Message
from asyncload._pipeline.scheduler import HOST_SLOT, Activity, Scheduler
from asyncload._pipeline.scouting import Scouting
from asyncload._pipeline.sizing import Sizing

# The least that is allowed, however short `timeout` is.
_MIN_START_SECONDS = 60.0  # importing torch on a busy cluster is slow
_MIN_EXIT_SECONDS = 10.0  # so is freeing a large process's memory
_QUIT_SECONDS = 5.0  # for a worker to finish its batch and run its finalizers, as in torch
_SCOUT_SECONDS = 30.0  # for one task, the first of which may import much


class Turns:
    """Runs `turn` once the events that are waiting on the loop have been handled.

    The messages of a turn leave at its end, in one write for each link. A write on a later pass
    of the loop would cost a system call, and a contest with the reading threads for the GIL.
    """

    def __init__(self, turn: Callable[[], None]) -> None:
        self._turn = turn
        self._loop = asyncio.get_running_loop()
        self._due = self._running = False
        self._writes: list[Callable[[], None]] = []

    def wake(self) -> None:
        """Ask for a turn."""
        if not self._due:
            self._due = True
            self._loop.call_soon(self._run)

    def write_at_end(self, write: Callable[[], None]) -> None:
        self._writes.append(write)
        if not self._running:
            self.wake()

    def _run(self) -> None:
        self._due, self._running = False, True
        try:
            self._turn()
        finally:  # or the report of a bug in the turn would never leave
            self._running = False
            writes, self._writes = self._writes, []
            for write in writes:
                write()


class Link:
    """One end of a channel: it calls `on_message` for what arrives, and never blocks to send."""

    def __init__(
        self,
        sock: socket.socket,
        turns: Turns,
        on_message: Callable[[Message], None],
        on_close: Callable[[], None],
    ) -> None:
        self._turns = turns
        self.channel = Channel(sock)
        self.closed = False
        self._on_message = on_message
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._flushing = False
        self._blocked = False
        self._loop.add_reader(sock.fileno(), self.read)

    def send(self, message: Message, fd: int | None = None) -> None:
        self.channel.put(message, fd)
        if self.closed:
            self.channel.close()
        elif not self._flushing:
            self._flushing = True
            self._turns.write_at_end(self._flush)

    def read(self) -> None:
        try:
            messages = self.channel.receive()
        except Closed:
            self.close()
            self._on_close()
            return
        for message in messages:
            if not self.closed:
                self._on_message(message)

    def read_rest(self) -> None:
        """Handle all that a dead process had sent, and close."""
        while not self.closed and wait([self.channel], 0):
            self.read()
        self.close()

    def _flush(self) -> None:
        if self.closed:
            return
        try:
            blocked = not self.channel.flush()
        except Closed:
            blocked = False  # the reader will see the end, after whatever came before it
        if blocked and not self._blocked:
            self._loop.add_writer(self.channel.fileno(), self._flush)
        elif self._blocked and not blocked:
            self._loop.remove_writer(self.channel.fileno())
        self._flushing = self._blocked = blocked

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self.channel.fileno())
            self._loop.remove_writer(self.channel.fileno())
            self.channel.close()


class WorkerState(enum.Enum):
    STARTING = enum.auto()  # being forked, or in `worker_init_fn`
    READY = enum.auto()
    QUITTING = enum.auto()  # it has been asked to exit
    LEAVING = enum.auto()  # it has hung up or been killed, and the fork server has yet to reap it


class WorkerHandle:
    """One worker or scout, from the request to fork it until it is reaped."""

    link: Link

    def __init__(self, slot: int, worker_id: int | None = None, scout: int | None = None) -> None:
        self.slot = slot
        self.worker_id = worker_id  # under `wrap`; otherwise the fork server chooses
        self.scout = scout  # if it is one, the generation of scouts that it belongs to
        self.state = WorkerState.STARTING
        self.pid: int | None = None
        self.started = False  # it reached READY
        self.unwanted = False  # its code was replaced, or its place went to another pipeline
        self.frozen = False  # we ended it because it was silent
        self.silence = 0.0  # seconds since it last showed progress or changed state
        self.heartbeat: Heartbeat | None = None  # at the last check
        self.queued: float | None = None  # its total wait for a core, at the last check


class WorkerPool:
    """Keeps `Sizing.wanted` workers alive, and tells the scheduler what they do and say.

    Deadlines are counted in checks, not read from a clock. So a suspension of the whole job, or
    of this process, uses up at most one check's worth.
    """

    def __init__(
        self,
        sock: socket.socket,
        arena: Arena,
        scheduler: Scheduler,
        sizing: Sizing,
        timeout: float,
        tell_trainer: Callable[[protocol.ToTrainer], None],
        turns: Turns,
    ) -> None:
        """`sock` leads to the fork server, or with `num_workers=0` to the trainer."""
        self.inline = sizing.wanted == 0
        self.restarts = 0
        self._arena = arena
        self._scheduler = scheduler
        self._sizing = sizing
        self._timeout = timeout
        self._time_to_start = max(timeout, _MIN_START_SECONDS)
        self._tell_trainer = tell_trainer
        self._turns = turns
        self._fork_server = Link(sock, turns, self._from_fork_server, _give_up)
        self._scouting = scheduler.scouting
        self._retired: list[Callable[[], None]] = []  # to call once every process has been reaped
        self._workers: dict[int, WorkerHandle] = {}  # by slot
        self._code: protocol.LoadCode | None = None
        self._producer: protocol.ProducerInfo | None = None
        self._load_silence: float | None = None  # seconds; `None` unless code is loading
        self._failed_starts = 0
        self._interval = min(1.0, timeout / 4)
        self._watching = False

    def load(self, code: protocol.LoadCode, fd: int) -> None:
        """Have the user's code loaded, and replace all workers with ones that hold it.

        `fd` is the code's file, or the way to a snapshot that takes the fork server's place.
        """
        self._code, self._load_silence = code, 0.0
        self._set_producer(None)
        for worker in self._workers.values():
            worker.unwanted = True
            self._dismiss(worker)
        if code.workers:
            self._sizing.pin(code.workers)
        if code.forked:
            assert not self._workers
            self._fork_server.close()
            sock = socket.socket(fileno=fd)
            self._fork_server = Link(sock, self._turns, self._from_fork_server, _give_up)
        self._fork_server.send(code, None if code.forked else fd)
        self._watch()

    def retire(self, done: Callable[[], None]) -> None:
        """Let the workers exit in their own way, and then call `done`. No new ones are forked."""
        self._retired.append(done)
        if self.inline:
            self._finish_retiring()
            return
        self._load_silence = None
        self._set_producer(None)
        for worker in self._workers.values():
            worker.unwanted = True
            if worker.scout is not None:
                self._dismiss(worker)
            elif worker.state is not WorkerState.LEAVING:
                worker.state, worker.silence = WorkerState.QUITTING, 0.0
                self._scheduler.worker_leaving(worker.slot)
                worker.link.send(protocol.Quit())
        self._watch()
        self._finish_retiring()

    def _finish_retiring(self) -> None:
        if self._retired and not self._workers:
            if self._code and self._code.forked:
                self._fork_server.close()  # and so the snapshot ends
            self._code, callbacks, self._retired = None, self._retired, []
            for done in callbacks:
                done()

    def send(self, slot: int, message: protocol.ToWorker) -> None:
        if slot == HOST_SLOT:
            self._fork_server.send(message)
        elif worker := self._workers.get(slot):  # it may have exited since the command was made
            worker.link.send(message)
            self._watch()

    def resize(self) -> None:
        """Fork the workers that are lacking. One too many finishes its tasks, and is then ended."""
        if not self._producer or not self._code:
            return
        kept = [worker for worker in self._workers.values() if not worker.unwanted]
        if self._scouting:
            self._keep_wrap_staffed(self._scouting, kept)
            return
        for _ in range(self._sizing.wanted - len(kept)):
            self._fork()
        for worker in kept[self._sizing.wanted :]:
            worker.unwanted = True
            self._scheduler.worker_leaving(worker.slot)
        if len(self._workers) > self._sizing.wanted:
            for worker in self._workers.values():
                if worker.unwanted and self._scheduler.activity(worker.slot) is Activity.IDLE:
                    self._dismiss(worker)

    def _keep_wrap_staffed(self, scouting: Scouting, kept: list[WorkerHandle]) -> None:
        """Fork what `wrap` lacks. A worker has its own batches, so its successor takes its id."""
        scouts = [worker for worker in kept if worker.scout is not None]
        if len(kept) - len(scouts) < self._sizing.wanted:
            for worker_id in sorted({*self._sizing.ids} - {worker.worker_id for worker in kept}):
                self._fork(worker_id)
        for scout in scouts:
            if scout.scout != scouting.generation:
                scout.unwanted = True
                self._dismiss(scout)
        for _ in range(scouting.scouts_wanted - sum(not scout.unwanted for scout in scouts)):
            self._fork(scout=scouting.generation)

    def describe_work(self) -> str | None:
        """What the workers are holding up, for the warning about a long wait."""
        if self.inline:
            return None
        workers = [worker for worker in self._workers.values() if worker.scout is None]
        ready = [worker.slot for worker in workers if worker.state is WorkerState.READY]
        found = (self._scheduler.describe_work(slot, self._arena.heartbeat(slot)) for slot in ready)
        return (
            next(filter(None, found), None) if ready else "the workers to start and load your code"
        )

    def close(self) -> None:
        self._fork_server.close()

    def _fork(self, worker_id: int | None = None, *, scout: int | None = None) -> None:
        assert self._code
        slot = next(slot for slot in itertools.count() if slot not in self._workers)
        worker = self._workers[slot] = WorkerHandle(slot, worker_id, scout)
        self._arena.beat(slot, NO_TASK, 0)
        if scout is None:
            self._scheduler.worker_forked(slot, worker_id)
        ours, theirs = socket.socketpair()
        heard = functools.partial(self._from_worker if scout is None else self._from_scout, worker)
        worker.link = Link(ours, self._turns, heard, functools.partial(self._hung_up, worker))
        fork = protocol.Fork(slot, self._sizing.most, self._code.seed, worker_id, scout is not None)
        self._fork_server.send(fork, theirs.detach())
        self._watch()

    # Messages.

    def _from_fork_server(self, message: protocol.Message) -> None:
        if self._load_silence is not None:
            self._load_silence = 0.0
        match message:
            case protocol.Loaded():
                if self._is_current(message.generation) and not self._retired:
                    self._load_silence = None
                    self._set_producer(message.info)
                    self._tell_trainer(message)
            case protocol.Broken():
                if self._is_current(message.generation):
                    self._break(message.failure)
            case protocol.Forked():
                worker = self._workers[message.slot]
                worker.pid = message.pid
                if worker.state is WorkerState.LEAVING:
                    _kill(worker)
            case protocol.Exited():
                self._exited(self._workers[message.slot], message.code)
            case protocol.Ready():  # the trainer, acting as the worker
                self._scheduler.worker_ready(HOST_SLOT, monotonic())
            case protocol.Warn():
                self._tell_trainer(message)
            case _:
                self._scheduler.from_worker(HOST_SLOT, message, monotonic())
        self._turns.wake()

    def _from_worker(self, worker: WorkerHandle, message: protocol.Message) -> None:
        kind = type(message)
        if kind is protocol.Ready:
            worker.started, self._failed_starts = True, 0
            if worker.state is WorkerState.STARTING and not worker.unwanted:
                worker.state, worker.silence = WorkerState.READY, 0.0
                self._scheduler.worker_ready(worker.slot, monotonic())
        elif kind is protocol.Warn:
            self._tell_trainer(message)  # type: ignore[arg-type]
        elif kind is protocol.Broken:
            if not worker.unwanted:
                self._break(message.failure)  # type: ignore[union-attr]
        else:
            self._scheduler.from_worker(worker.slot, message, monotonic())
        self._turns.wake()

    def _from_scout(self, scout: WorkerHandle, message: protocol.Message) -> None:
        """Pass on a scout's findings. Whatever else it says, such as a warning, is dropped."""
        assert self._scouting
        scout.silence = 0.0
        if scout.unwanted or scout.scout != self._scouting.generation:
            return
        if type(message) is protocol.Ready and scout.state is WorkerState.STARTING:
            scout.state, scout.started = WorkerState.READY, True
            self._scouting.scout_ready(scout.slot)
        elif type(message) is protocol.Scouted:
            self._scouting.scouted(scout.slot, message, monotonic())
        elif type(message) is protocol.Broken:
            self._scouting.give_up(f"they cannot be confined ({message.failure.summary})")
        self._turns.wake()

    def _is_current(self, generation: int | None) -> bool:
        return generation == self._code.generation if self._code else self.inline

    def _set_producer(self, producer: protocol.ProducerInfo | None) -> None:
        self._producer = producer
        self._scheduler.code_changed(producer)

    def _break(self, failure: Failure) -> None:
        self._load_silence = None
        self._set_producer(None)
        self._tell_trainer(protocol.Broken(failure, self._code.generation if self._code else None))

    # A worker's end.

    def _hung_up(self, worker: WorkerHandle) -> None:
        if worker.state is not WorkerState.QUITTING:  # or else its finalizers may yet have to run
            self._dismiss(worker)

    def _dismiss(self, worker: WorkerHandle) -> None:
        """Give it no more work, end it, and start the deadline for hearing of its exit."""
        if worker.state is not WorkerState.LEAVING:
            worker.state, worker.silence = WorkerState.LEAVING, 0.0
            if self._scouting and worker.scout is not None:
                self._scouting.scout_left(worker.slot, None)
            else:
                self._scheduler.worker_leaving(worker.slot)
            _kill(worker)
            self._watch()

    def _exited(self, worker: WorkerHandle, code: int) -> None:
        """Let go of a reaped worker. Only now is it certain to write no more to its buffers."""
        worker.pid = None
        worker.link.read_rest()  # its last results count
        del self._workers[worker.slot]
        limit = self._limit(worker)
        how = f"made no progress for {limit:g} s" if worker.frozen else describe_exit(code)
        if self._scouting and worker.scout is not None:
            at_fault = not worker.unwanted and worker.scout == self._scouting.generation
            self._scouting.scout_left(worker.slot, how if at_fault else None)
        else:
            last = None if worker.unwanted else self._arena.heartbeat(worker.slot)
            self._scheduler.worker_exited(worker.slot, last, how)
        self._finish_retiring()
        if worker.unwanted or worker.scout is not None:
            return
        self.restarts += 1
        if not worker.started:
            self._failed_starts += 1
            if worker.frozen or self._failed_starts >= 2 + self._sizing.wanted:
                self._break(Failure("starting a worker", f"the process {how}"))

    # Deadlines.

    def _watch(self) -> None:
        """Check from now until nothing is running. An idle pool sets no timer."""
        if not self._watching:
            self._watching = True
            asyncio.get_running_loop().call_later(self._interval, self._check)

    def _check(self) -> None:
        self._watching = False
        to_start = self._time_to_start
        if self._load_silence is not None:
            self._watch()
            self._load_silence += self._interval
            if self._load_silence > to_start:
                reason = (
                    f"no progress for {to_start:g} s. If an import needs that long, raise timeout="
                )
                self._break(Failure("loading your code", reason))
            return  # the fork server neither forks nor reaps meanwhile
        for worker in self._workers.values():
            activity = self._activity(worker)
            if worker.state is WorkerState.READY and activity is Activity.IDLE:
                worker.silence = 0.0
                continue
            self._watch()
            self._count_silence(worker)
            limit = _QUIT_SECONDS if worker.state is WorkerState.QUITTING else self._limit(worker)
            if worker.state is WorkerState.LEAVING:
                if worker.silence > max(self._timeout, _MIN_EXIT_SECONDS):
                    _give_up()
            elif worker.silence > limit:
                worker.frozen = True
                self._dismiss(worker)
            elif worker.silence > limit / 4 and activity is Activity.AWAITING_STORAGE:
                worker.link.send(protocol.Ping())

    def _activity(self, worker: WorkerHandle) -> Activity:
        if self._scouting and worker.scout is not None:
            return Activity.WORKING if self._scouting.is_busy(worker.slot) else Activity.IDLE
        return self._scheduler.activity(worker.slot)

    def _limit(self, worker: WorkerHandle) -> float:
        """Seconds that it may be silent."""
        if worker.scout is not None:
            return _SCOUT_SECONDS
        return self._timeout if worker.started else self._time_to_start

    def _count_silence(self, worker: WorkerHandle) -> None:
        """Add the time since the last check, less what the worker spent queueing for a core."""
        heartbeat = self._arena.heartbeat(worker.slot)
        if heartbeat != worker.heartbeat and worker.state is not WorkerState.QUITTING:
            worker.heartbeat, worker.silence, worker.queued = heartbeat, 0.0, None
            return
        before, worker.queued = worker.queued, _machine.seconds_queued(worker.pid)
        queued = worker.queued - before if worker.queued and before else 0.0
        worker.silence += max(0.0, self._interval - queued)


def _kill(worker: WorkerHandle) -> None:
    if worker.pid:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)


def _give_up() -> None:
    """The fork server is dead or frozen. The trainer starts everything again, from its cursor."""
    os._exit(FORK_SERVER_LOST)
