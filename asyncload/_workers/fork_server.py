"""The fork server: it holds the user's code, and forks workers and scouts on request.

It is a fresh interpreter that loads the code, or under `wrap` a *snapshot*: a fork of the trainer,
which has it already. All of a dataset's I/O processes share it. It leads a process group that holds
the workers and whatever they start, and ends that group when the others have hung up.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from typing import Any, NamedTuple, NoReturn

from asyncload._ipc import code_transfer, protocol
from asyncload._ipc.arena import Arena, keep_freed_memory
from asyncload._ipc.channel import Channel, Closed, wait
from asyncload._ipc.lifetime import die_with_parent, ignore_group_signals, yield_to_trainer
from asyncload._ipc.protocol import Failure
from asyncload._workers import worker
from asyncload._workers.io_client import IOClient, set_current_client
from asyncload._workers.producer import WorkerConfig

_LOADING = "loading your code in a fresh interpreter"


class _Child(NamedTuple):
    pipeline: IOClient
    slot: int
    worker_id: int | None  # a scout has none
    process: Any  # a worker's `multiprocessing.Process`


class _Order(NamedTuple):
    """A `Fork` that has not been carried out."""

    pipeline: IOClient
    fork: protocol.Fork
    channel: Channel


class ForkServer:
    """Answers `LoadCode` and `Fork`, gives out the workers' ids, and reports each exit."""

    _config: WorkerConfig

    def __init__(self, trainer: Channel | None) -> None:
        self._trainer = trainer
        self._pipelines: list[IOClient] = []
        self._children: dict[int, _Child] = {}  # by pid
        self._orders: list[_Order] = []  # waiting for another pipeline's worker to give up its id
        self._classes: list[Any] = []
        self._loaded: protocol.Loaded | protocol.Broken | None = None  # the answer to `LoadCode`
        self._exits, self._exits_in = socket.socketpair()  # a byte for each SIGCHLD
        self._exits.setblocking(False)
        self._exits_in.setblocking(False)

    def adopt(self, config: WorkerConfig, classes: list[Any], generation: int) -> None:
        """Take the code that this process has inherited or unpickled, and tell how that went."""
        self._config, self._classes = config, classes
        try:
            info = worker.load(config, self._pipelines[0])
        except BaseException as error:
            self._loaded = protocol.Broken(Failure.of(error, stage=_LOADING), generation)
            return
        gc.freeze()  # or collections in the workers would copy every page that holds an object
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._exits_in.fileno(), warn_on_full_buffer=False)
        self._loaded = protocol.Loaded(generation, info)

    def attach(self, sock: socket.socket, arena: Arena) -> None:
        """Serve one more I/O process."""
        self._pipelines.append(IOClient(Channel(sock), arena, None, inline=False))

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
            sock, memory = socket.socket(fileno=trainer.fds.popleft()), trainer.fds.popleft()
            self.attach(sock, Arena(memory))
            os.close(memory)

    def _hear(self, pipeline: IOClient) -> None:
        for message in pipeline.channel.receive():
            match message:
                case protocol.LoadCode():
                    self._load(pipeline, message)
                case protocol.Fork():
                    sock = socket.socket(fileno=pipeline.channel.fds.popleft())
                    self._orders.append(_Order(pipeline, message, Channel(sock)))
                case _:
                    protocol.unexpected(message)

    def _detach(self, pipeline: IOClient) -> None:
        """An I/O process has gone, so its workers go too."""
        self._pipelines.remove(pipeline)
        pipeline.channel.close()
        for order in [order for order in self._orders if order.pipeline is pipeline]:
            self._orders.remove(order)
            order.channel.close()
        for pid, child in self._children.items():
            if child.pipeline is pipeline and _exit_code(pid, child) is None:
                os.kill(pid, signal.SIGKILL)

    def _load(self, pipeline: IOClient, code: protocol.LoadCode) -> None:
        """Each generation is loaded once, for the first pipeline that asks. A snapshot has it."""
        fd = None if code.forked else pipeline.channel.fds.popleft()
        if fd is not None and self._loaded and code.generation <= (self._loaded.generation or 0):
            os.close(fd)
        elif fd is not None:
            sys.path[:], sys.argv[:] = code.search_path, code.argv
            gc.unfreeze()
            try:
                config, classes = code_transfer.load(fd)
                config.process.apply()
            except BaseException as error:
                self._loaded = protocol.Broken(Failure.of(error, stage=_LOADING), code.generation)
            else:
                self.adopt(config, classes, code.generation)
        assert self._loaded
        pipeline.channel.send(self._loaded)

    def _fork_ordered(self) -> None:
        while self._orders:
            fork, process = self._orders[0].fork, None
            taken = {child.worker_id for child in self._children.values()}
            free = [n for n in range(fork.num_workers) if n not in taken]
            if fork.worker_id is None and not fork.scout and not free:
                return
            order = self._orders.pop(0)
            worker_id = fork.worker_id if fork.scout or fork.worker_id is not None else free[0]
            flush_output()
            if fork.scout:  # the hooks that a `Process` runs would talk to a `Manager`
                if not (pid := os.fork()):
                    try:
                        self._work(order, worker_id)
                    finally:
                        os._exit(0)
            else:
                context = multiprocessing.get_context("fork")
                process = context.Process(target=self._work, args=(order, worker_id))
                process.start()
                pid = process.pid or 0
            order.channel.close()
            self._children[pid] = _Child(order.pipeline, fork.slot, worker_id, process)
            _tell(order.pipeline, protocol.Forked(fork.slot, pid))

    def _work(self, order: _Order, worker_id: int | None) -> None:
        """The life of a worker, or with no id, of a scout."""
        pipeline, fork, channel = order
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        def in_users_fork() -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # so that its parent can end it
            channel.close()

        os.register_at_fork(after_in_child=in_users_fork)
        for other in [*self._channels(), *(order.channel for order in self._orders)]:
            other.close()
        self._exits.close()
        self._exits_in.close()
        die_with_parent()
        yield_to_trainer()
        client = IOClient(channel, pipeline.arena, None if fork.scout else fork.slot, inline=False)
        client.settings, client.classes = self._config.settings, self._classes
        set_current_client(client)
        runner = worker.Worker(self._config, client)
        with contextlib.suppress(Closed):
            try:
                if worker_id is None:
                    runner.start_scout(fork.num_workers, fork.seed)
                else:
                    runner.start(worker_id, fork.num_workers, fork.seed)
            except BaseException as error:
                channel.send(protocol.Broken(Failure.of(error, stage="worker_init_fn")))
            else:
                runner.serve()

    def _reap(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._exits.recv(4096)
        for pid, child in list(self._children.items()):
            if (code := _exit_code(pid, child)) is not None:
                del self._children[pid]
                if child.process:
                    child.process.close()
                else:
                    os.waitpid(pid, 0)
                _tell(child.pipeline, protocol.Exited(child.slot, code))

    def run(self) -> NoReturn:
        """Serve, and then exit, with the workers and whatever they started."""
        try:
            self.serve()
        except BaseException:
            traceback.print_exc()
        running = [pid for pid, child in self._children.items() if _exit_code(pid, child) is None]
        for pid in running:
            os.kill(pid, signal.SIGKILL)
        for pid in self._children:  # leave no zombies to a container's init, which may not reap
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        flush_output()
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)


def _exit_code(pid: int, child: _Child) -> int | None:
    """`None` while it runs. `multiprocessing` reaps a worker whenever it likes; a scout is left."""
    if child.process:
        return child.process.exitcode  # type: ignore[no-any-return]
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return ended and ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1)


def _tell(pipeline: IOClient, message: protocol.FromForkServer) -> None:
    with contextlib.suppress(Closed):  # which shows when it is next listened to
        pipeline.channel.send(message)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def main(trainer_fd: int) -> NoReturn:
    ignore_group_signals()
    keep_freed_memory()
    importlib.import_module("asyncload._workers.source_producer")  # while the I/O process starts
    ForkServer(Channel(socket.socket(fileno=trainer_fd))).run()


def snapshot(
    config: WorkerConfig,
    classes: list[Any],
    generation: int,
    pipelines: list[tuple[socket.socket, Arena]],
) -> NoReturn:
    """Turn a fork of the trainer into the fork server of these pipelines."""
    try:
        gc.freeze()  # the trainer's garbage is not ours to finalize
        os.setpgid(0, 0)
        ignore_group_signals()
        keep_freed_memory()
        # The trainer's children are not ours, and it may be a daemon, which can start none.
        multiprocessing.process._children.clear()  # type: ignore[attr-defined]
        multiprocessing.current_process().daemon = False
        sys.modules["torch"].set_num_threads(1)  # its thread pool has not survived the fork
        server = ForkServer(None)
        for sock, arena in pipelines:
            server.attach(sock, arena)
        server.adopt(config, classes, generation)
        server.run()
    except BaseException:
        traceback.print_exc()
    os._exit(1)
