"""The zygote: it imports what an I/O process needs, and forks one for each pipeline that is added.

Importing takes half a second, and a fork a few milliseconds. Each request comes with a socket, on
which the zygote reports the child's id and then its exit. Hanging that socket up kills the child.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
from typing import NoReturn

from asyncload._ipc import protocol
from asyncload._ipc.channel import Channel, Closed, wait
from asyncload._ipc.lifetime import die_with_parent, ignore_group_signals, yield_to_trainer
from asyncload._pipeline import SUPPLIERS
from asyncload._pipeline import main as io_process

# What the first I/O process imports only when it is needed.
_PRELOADED = (
    "asyncload._storage.s3.backend",
    "asyncload._storage.http.web",
    "asyncload._cache.reader",
    *(supplier.partition(":")[0] for supplier in SUPPLIERS),
)


class Zygote:
    def __init__(self, trainer: Channel) -> None:
        self._trainer = trainer
        self._reports: dict[int, Channel] = {}  # by the child's id, until it is reaped
        self._killed: set[int] = set()  # among those
        self._exits, self._exits_in = socket.socketpair()  # a byte for each SIGCHLD
        self._exits.setblocking(False)
        self._exits_in.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._exits_in.fileno(), warn_on_full_buffer=False)

    def serve(self, trainer: int) -> None:
        """Work until the trainer hangs up, or exits while a fork of it holds its end."""
        while os.getppid() == trainer:
            living = {
                c.fileno(): pid for pid, c in self._reports.items() if pid not in self._killed
            }
            ready = wait([self._trainer.fileno(), self._exits.fileno(), *living], 1.0)
            for pid in (living[fd] for fd in ready if fd in living):
                os.kill(pid, signal.SIGKILL)
                self._killed.add(pid)
            self._reap()
            for message in self._trainer.receive():
                if not isinstance(message, protocol.ForkPipeline):
                    protocol.unexpected(message)
                self._fork(message)

    def _fork(self, message: protocol.ForkPipeline) -> None:
        report, *fds = (self._trainer.fds.popleft() for _ in range(message.descriptors))
        channel, parent = Channel(socket.socket(fileno=report)), os.getpid()
        if pid := os.fork():
            for fd in fds:
                os.close(fd)
            self._reports[pid] = channel
            _tell(channel, protocol.Forked(0, pid))
            return
        try:
            die_with_parent()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for other in (channel, self._trainer, self._exits, self._exits_in):
                other.close()
            for sibling in self._reports.values():
                sibling.close()
            io_process.main(parent, message.fork_server, *fds)
        finally:
            os._exit(1)

    def _reap(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._exits.recv(4096)
        while self._reports and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            channel = self._reports.pop(ended[0])
            self._killed.discard(ended[0])
            _tell(channel, protocol.Exited(0, os.waitstatus_to_exitcode(ended[1])))
            channel.close()

    def end_children(self) -> None:
        """Leave no zombies to a container's init, which may not reap."""
        for pid in self._reports:
            os.kill(pid, signal.SIGKILL)
        for pid in self._reports:
            os.waitpid(pid, 0)


def _tell(channel: Channel, message: protocol.Forked | protocol.Exited) -> None:
    with contextlib.suppress(Closed):
        channel.send(message)


def main(trainer: int, trainer_fd: int) -> NoReturn:
    ignore_group_signals()
    yield_to_trainer()
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    zygote = Zygote(Channel(socket.socket(fileno=trainer_fd)))
    try:
        with contextlib.suppress(Closed):
            zygote.serve(trainer)
    finally:
        zygote.end_children()
    os._exit(0)
