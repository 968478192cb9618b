"""The fork server: a clean process that loads the user's code once and forks on request.

It leads a process group that holds the workers and whatever they start, and ends that group when
the I/O process goes.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
import traceback
from typing import NoReturn

from asyncload._ipc import code_transfer, protocol
from asyncload._ipc.arena import Arena
from asyncload._ipc.channel import Channel, Closed, wait
from asyncload._ipc.lifetime import ignore_group_signals, yield_to_trainer
from asyncload._ipc.mapping import keep_freed_memory
from asyncload._ipc.protocol import Failure
from asyncload._workers import worker
from asyncload._workers.io_client import IOClient, set_current_client
from asyncload._workers.producer import WorkerConfig


class ForkServer:
    """Answers `LoadCode` and `Fork`, and reports each worker's exit."""

    _config: WorkerConfig

    def __init__(self, channel: Channel, arena: Arena) -> None:
        self._client = IOClient(channel, arena, None, inline=False)
        self._children: dict[int, int] = {}  # slots by pid
        self._exits, self._exits_in = socket.socketpair()  # a byte for each SIGCHLD
        self._exits.setblocking(False)
        self._exits_in.setblocking(False)
        set_current_client(self._client)

    def serve(self) -> None:
        """Work until the channel closes, which raises `Closed`."""
        client = self._client
        while True:
            wait([client.channel, self._exits], None)
            client.inbox += client.channel.receive()
            while client.inbox:
                match message := client.inbox.popleft():
                    case protocol.LoadCode():
                        self._load(message)
                    case protocol.Fork():
                        self._fork(message)
                    case _:
                        protocol.unexpected(message)
            self._reap()
            client.flush()

    def _load(self, code: protocol.LoadCode) -> None:
        client = self._client
        sys.path[:], sys.argv[:] = code.search_path, code.argv
        gc.unfreeze()
        try:
            self._config, client.classes = code_transfer.load(client.channel.fds.popleft())
            info = worker.load(self._config, client)
        except BaseException as error:
            failure = Failure.of(error, stage="loading your code in a fresh interpreter")
            client.channel.send(protocol.Broken(failure, code.generation))
            return
        gc.freeze()  # or collections in the workers would copy every page that holds an object
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._exits_in.fileno(), warn_on_full_buffer=False)
        client.channel.send(protocol.Loaded(code.generation, info))

    def _fork(self, fork: protocol.Fork) -> None:
        sock = socket.socket(fileno=self._client.channel.fds.popleft())
        _flush_output()
        if pid := os.fork():
            sock.close()
            self._children[pid] = fork.slot
            self._client.channel.send(protocol.Forked(fork.slot, pid))
        else:
            self._become_worker(Channel(sock), fork)

    def _become_worker(self, channel: Channel, fork: protocol.Fork) -> NoReturn:
        status = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # User code must be able to terminate the processes that it forks.
            os.register_at_fork(
                after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL)
            )
            for inherited in (self._client.channel, self._exits, self._exits_in):
                inherited.close()
            yield_to_trainer()
            client = IOClient(channel, self._client.arena, fork.slot, inline=False)
            client.settings, client.classes = self._client.settings, self._client.classes
            set_current_client(client)
            runner = worker.Worker(self._config, client)
            try:
                runner.start(fork.worker_id, fork.num_workers, fork.seed)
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
                code = os.waitstatus_to_exitcode(status)
                self._client.channel.put(protocol.Exited(self._children.pop(pid), code))

    def end(self) -> NoReturn:
        """Exit, with the workers and whatever they started."""
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)
        for pid in self._children:  # leave no zombies to a container's init, which may not reap
            os.waitpid(pid, 0)
        _flush_output()
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def main(channel_fd: int, arena_fd: int) -> NoReturn:
    ignore_group_signals()
    keep_freed_memory()
    server = ForkServer(Channel(socket.socket(fileno=channel_fd)), Arena(arena_fd))
    os.close(arena_fd)
    try:
        server.serve()
    except Closed:
        pass
    except BaseException:
        traceback.print_exc()
    server.end()
