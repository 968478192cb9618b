"""The fork server: a clean process that loads the user's code once and forks on request.

All of a dataset's I/O processes share it. It leads a process group that holds the workers and
whatever they start, and ends that group when the trainer and the I/O processes have gone.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
import traceback
from typing import Any, NamedTuple, NoReturn

from asyncload._ipc import code_transfer, protocol
from asyncload._ipc.arena import Arena
from asyncload._ipc.channel import Channel, Closed, wait
from asyncload._ipc.lifetime import ignore_group_signals, yield_to_trainer
from asyncload._ipc.mapping import keep_freed_memory
from asyncload._ipc.protocol import Failure
from asyncload._workers import worker
from asyncload._workers.io_client import IOClient, set_current_client
from asyncload._workers.producer import WorkerConfig


class _Child(NamedTuple):
    pipeline: IOClient
    slot: int
    worker_id: int


class _Order(NamedTuple):
    """A `Fork` that has not been carried out."""

    pipeline: IOClient
    fork: protocol.Fork
    channel: Channel


class ForkServer:
    """Answers `LoadCode` and `Fork`, gives out the workers' ids, and reports each exit."""

    _config: WorkerConfig

    def __init__(self, trainer: Channel) -> None:
        self._trainer: Channel | None = trainer
        self._pipelines: list[IOClient] = []
        self._children: dict[int, _Child] = {}  # by pid
        self._orders: list[_Order] = []  # waiting for another pipeline's worker to give up its id
        self._classes: list[Any] = []
        self._loaded: protocol.Loaded | protocol.Broken | None = None  # the answer to `LoadCode`
        self._exits, self._exits_in = socket.socketpair()  # a byte for each SIGCHLD
        self._exits.setblocking(False)
        self._exits_in.setblocking(False)

    def serve(self) -> None:
        """Work until the trainer and every I/O process have hung up."""
        while channels := self._channels():
            wait([self._exits.fileno(), *(channel.fileno() for channel in channels)], None)
            self._hear_trainer()
            for pipeline in self._pipelines.copy():
                try:
                    self._hear(pipeline)
                except Closed:
                    self._detach(pipeline)
            self._reap()
            self._fork_ordered()

    def _channels(self) -> list[Channel]:
        return [*filter(None, [self._trainer]), *(p.channel for p in self._pipelines)]

    def _hear_trainer(self) -> None:
        if not (trainer := self._trainer):
            return
        try:
            messages = trainer.receive()
        except Closed:
            trainer.close()
            self._trainer = None
            return
        for message in messages:
            if not isinstance(message, protocol.Attach):
                protocol.unexpected(message)
            channel, memory = (
                Channel(socket.socket(fileno=trainer.fds.popleft())),
                trainer.fds.popleft(),
            )
            self._pipelines.append(IOClient(channel, Arena(memory), None, inline=False))
            os.close(memory)

    def _hear(self, pipeline: IOClient) -> None:
        pipeline.inbox += pipeline.channel.receive()
        while pipeline.inbox:
            match message := pipeline.inbox.popleft():
                case protocol.LoadCode():
                    self._load(pipeline, message)
                case protocol.Fork():
                    sock = socket.socket(fileno=pipeline.channel.fds.popleft())
                    self._orders.append(_Order(pipeline, message, Channel(sock)))
                case _:
                    protocol.unexpected(message)
        pipeline.flush()

    def _detach(self, pipeline: IOClient) -> None:
        """An I/O process has gone, so its workers go too."""
        self._pipelines.remove(pipeline)
        pipeline.channel.close()
        for order in [order for order in self._orders if order.pipeline is pipeline]:
            self._orders.remove(order)
            order.channel.close()
        for pid, child in self._children.items():
            if child.pipeline is pipeline:
                os.kill(pid, signal.SIGKILL)

    def _load(self, pipeline: IOClient, code: protocol.LoadCode) -> None:
        """The first pipeline to ask serves the code's reads, and alone is sent its summary."""
        fd = pipeline.channel.fds.popleft()
        if self._loaded and code.generation <= (self._loaded.generation or 0):
            os.close(fd)
            pipeline.channel.send(self._loaded)
            return
        sys.path[:], sys.argv[:] = code.search_path, code.argv
        set_current_client(pipeline)
        gc.unfreeze()
        try:
            self._config, self._classes = code_transfer.load(fd)
            pipeline.classes = self._classes
            info = worker.load(self._config, pipeline)
        except BaseException as error:
            failure = Failure.of(error, stage="loading your code in a fresh interpreter")
            self._loaded = protocol.Broken(failure, code.generation)
            pipeline.channel.send(self._loaded)
            return
        gc.freeze()  # or collections in the workers would copy every page that holds an object
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._exits_in.fileno(), warn_on_full_buffer=False)
        self._loaded = protocol.Loaded(code.generation, info._replace(summary=b""))
        pipeline.channel.send(protocol.Loaded(code.generation, info))

    def _fork_ordered(self) -> None:
        while self._orders:
            taken = {child.worker_id for child in self._children.values()}
            free = set(range(self._orders[0].fork.num_workers)) - taken
            if not free:
                return
            order = self._orders.pop(0)
            _flush_output()
            if not (pid := os.fork()):
                self._become_worker(order, min(free))
            order.channel.close()
            self._children[pid] = _Child(order.pipeline, order.fork.slot, min(free))
            _tell(order.pipeline, protocol.Forked(order.fork.slot, pid))

    def _become_worker(self, order: _Order, worker_id: int) -> NoReturn:
        status, (pipeline, fork, channel) = 1, order
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # User code must be able to terminate the processes that it forks.
            os.register_at_fork(
                after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL)
            )
            others = [*self._channels(), *(order.channel for order in self._orders)]
            for other in others:
                other.close()
            self._exits.close()
            self._exits_in.close()
            yield_to_trainer()
            client = IOClient(channel, pipeline.arena, fork.slot, inline=False)
            client.settings, client.classes = self._config.settings, self._classes
            set_current_client(client)
            runner = worker.Worker(self._config, client)
            try:
                runner.start(worker_id, fork.num_workers, fork.seed)
            except BaseException as error:
                channel.send(protocol.Broken(Failure.of(error, stage="worker_init_fn")))
            else:
                runner.serve()
        except Closed:
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            _flush_output()
            os._exit(status)

    def _reap(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._exits.recv(4096)
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                pipeline, slot, _ = self._children.pop(pid)
                _tell(pipeline, protocol.Exited(slot, os.waitstatus_to_exitcode(status)))

    def end(self) -> NoReturn:
        """Exit, with the workers and whatever they started."""
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)
        for pid in self._children:  # leave no zombies to a container's init, which may not reap
            os.waitpid(pid, 0)
        _flush_output()
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)


def _tell(pipeline: IOClient, message: protocol.FromForkServer) -> None:
    with contextlib.suppress(Closed):  # which shows when it is next listened to
        pipeline.channel.send(message)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def main(trainer_fd: int) -> NoReturn:
    ignore_group_signals()
    keep_freed_memory()
    server = ForkServer(Channel(socket.socket(fileno=trainer_fd)))
    try:
        server.serve()
    except BaseException:
        traceback.print_exc()
    server.end()
