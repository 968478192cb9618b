"""The workers' parent: a clean process that loads the user's code once and forks on request.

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

from asyncload._ipc import code_transfer
from asyncload._ipc.arena import Arena
from asyncload._ipc.channel import Channel, Closed, wait
from asyncload._ipc.lifetime import ignore_group_signals, yield_to_trainer
from asyncload._ipc.mapping import keep_freed_memory
from asyncload._ipc.messages import Failure
from asyncload._workers import worker
from asyncload._workers.host import ChannelHost
from asyncload._workers.recipe import Recipe, set_host


class Nursery:
    _recipe: Recipe

    def __init__(self, channel: Channel, arena: Arena) -> None:
        self._host = ChannelHost(channel, arena, None, inline=False)
        self._children: dict[int, int] = {}  # slots by pid
        self._exits, self._exits_in = socket.socketpair()
        self._exits.setblocking(False)
        self._exits_in.setblocking(False)
        set_host(self._host)

    def serve(self) -> None:
        host = self._host
        while True:
            wait([host.channel, self._exits], None)
            host.inbox += host.channel.receive()
            while host.inbox:
                kind, *args = host.inbox.popleft()
                if kind == "load":
                    self._load(*args)
                elif kind == "fork":
                    self._fork(*args)
            self._reap()
            host.flush()

    def _load(self, generation: int, path: list[str], argv: list[str]) -> None:
        host = self._host
        sys.path[:], sys.argv[:] = path, argv
        gc.unfreeze()
        try:
            self._recipe, host.classes = code_transfer.load(host.channel.fds.popleft())
            traits = worker.load(self._recipe, host)
        except BaseException as error:
            failure = Failure.of(error, stage="loading your code in a fresh interpreter")
            host.channel.send(("broken", generation, failure))
            return
        gc.freeze()  # or collections in the workers would copy every page that holds an object
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._exits_in.fileno(), warn_on_full_buffer=False)
        host.channel.send(("loaded", generation, traits))

    def _fork(self, slot: int, number: int, count: int, seed: int) -> None:
        sock = socket.socket(fileno=self._host.channel.fds.popleft())
        _flush_output()
        if pid := os.fork():
            sock.close()
            self._children[pid] = slot
            self._host.channel.send(("forked", slot, pid))
        else:
            self._become_worker(Channel(sock), slot, number, count, seed)

    def _become_worker(
        self, channel: Channel, slot: int, number: int, count: int, seed: int
    ) -> NoReturn:
        status = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # User code must be able to terminate the processes that it forks.
            os.register_at_fork(
                after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL)
            )
            for inherited in (self._host.channel, self._exits, self._exits_in):
                inherited.close()
            yield_to_trainer()
            host = ChannelHost(channel, self._host.arena, slot, inline=False)
            host.settings, host.classes = self._host.settings, self._host.classes
            set_host(host)
            runner = worker.Worker(self._recipe, host)
            try:
                runner.start(number, count, seed)
            except BaseException as error:
                channel.send(("broken", Failure.of(error, stage="worker_init_fn")))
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
                self._host.channel.put(("exited", self._children.pop(pid), code))

    def end(self) -> NoReturn:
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
    nursery = Nursery(Channel(socket.socket(fileno=channel_fd)), Arena(arena_fd))
    os.close(arena_fd)
    try:
        nursery.serve()
    except Closed:
        pass
    except BaseException:
        traceback.print_exc()
    nursery.end()
