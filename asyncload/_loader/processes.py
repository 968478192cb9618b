"""Starts and stops the helper processes, and holds the ways to them."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from asyncload._ipc import arena, protocol
from asyncload._ipc.channel import Channel, Closed, acquire, wait
from asyncload._ipc.lifetime import GROUP_SIGNALS
from asyncload._loader.leases import Leases

_BOOT = (
    "import json, os, sys; sys.path[:] = json.loads(os.environ.pop('ASYNCLOAD_SYS_PATH')); "
    "from {} import main; main(*map(int, sys.argv[1:]))"
)
_ONE_THREAD = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")
_MIN_TIMEOUT = 10.0  # the least that a busy I/O process is given to answer
_ANSWER_POLL = 0.1

_running: "weakref.WeakSet[Processes]" = weakref.WeakSet()


def search_path() -> list[str]:
    """`sys.path`, as a helper should have it."""
    return [os.path.abspath(entry) if entry == "" else str(entry) for entry in sys.path]


def _spawn(module: str, numbers: list[int], fds: list[int]) -> "subprocess.Popen[bytes]":
    environment = {
        **os.environ,
        **{f"{library}_NUM_THREADS": "1" for library in _ONE_THREAD},
        "OPENCV_FOR_THREADS_NUM": "1",
        "ASYNCLOAD_SYS_PATH": json.dumps(search_path()),
    }
    command = [sys.executable, "-P", "-c", _BOOT.format(module), *map(str, numbers + fds)]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, GROUP_SIGNALS)
    try:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env=environment, pass_fds=fds, process_group=0
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Processes:
    """One I/O process and one fork server, and the sockets and memory that we share with them.

    Any method but `stop` raises `Closed` if the I/O process has died or frozen.
    """

    def __init__(self, settings: protocol.Settings, *files: int) -> None:
        """`files` hold the packed settings and tables, and stay the caller's."""
        self.alive = True
        self.timeout = max(_MIN_TIMEOUT, settings.timeout)
        self.io: subprocess.Popen[bytes] | None = None
        self.fork_server: subprocess.Popen[bytes] | None = None
        self._channels: list[Channel] = []
        self._asking = threading.RLock()  # one reader of the answers at a time
        self._tokens = itertools.count()
        self._answers: dict[int, protocol.Answer | None] = {}  # those still awaited, by token
        _running.add(self)
        with contextlib.ExitStack() as theirs:
            try:
                self._start(settings.num_workers == 0, files, theirs)
            except BaseException:
                self.stop(0)
                raise

    def _start(self, inline: bool, files: Sequence[int], theirs: contextlib.ExitStack) -> None:
        def connect() -> tuple[Channel, int]:
            ours, other = socket.socketpair()
            self._channels.append(Channel(ours))
            return self._channels[-1], theirs.enter_context(other).fileno()

        memory = arena.create()
        theirs.callback(os.close, memory)
        self.arena = arena.Arena(memory)
        self.leases = Leases(self.arena)
        self.channel, batches = connect()
        self._questions, questions = connect()
        self.worker_channel, workers = connect()
        if not inline:
            fds = [self.worker_channel.fileno(), memory]
            self.fork_server = _spawn("asyncload._workers.fork_server", [], fds)
            self.worker_channel.close()
        pids = [os.getpid(), self.fork_server.pid if self.fork_server else 0]
        fds = [memory, *files, batches, questions, workers]
        self.io = _spawn("asyncload._pipeline.main", pids, fds)

    def send(self, messages: Sequence[protocol.ToPipeline], fd: int | None = None) -> None:
        """Send them in one write. `fd` goes with the first, and is taken over."""
        for message in messages:
            self.channel.put(message, fd)
            fd = None
        try:
            self.channel.send_all(self.timeout)
        except Closed:
            if not self.alive:
                self.channel.close()  # for the descriptor that it has just been given
            raise

    def ask(self, topic: protocol.Topic, seconds: float) -> Any:
        """It has a socket to itself, so any thread may ask while another waits for a batch."""
        if not self.alive or not acquire(self._asking, seconds):
            raise Closed
        token = next(self._tokens)
        self._answers[token] = None
        try:
            self._questions.send(protocol.Question(token, topic), None, seconds)
            # In short waits, as a signal handler that asks too may receive our answer.
            for _ in range(round(seconds / _ANSWER_POLL) + 1):
                while not self._answers[token] and wait([self._questions], _ANSWER_POLL):
                    self._receive_answers()
                if answer := self._answers[token]:
                    return answer.value
            raise Closed
        finally:
            del self._answers[token]
            self._asking.release()

    def _receive_answers(self) -> None:
        for answer in self._questions.receive():
            if not isinstance(answer, protocol.Answer):
                protocol.unexpected(answer)
            if answer.token in self._answers:
                self._answers[answer.token] = answer

    def stop(self, seconds: float) -> int | None:
        """Allow this long for cache writes to finish. Returns the I/O process's own exit status."""
        if not self.alive:
            return None
        self.alive, status = False, None
        try:
            if self.io and seconds:
                with contextlib.suppress(Closed):
                    self.channel.send(protocol.Shutdown(seconds), None, 0.1)
                    _wait_for_exit(self.io, seconds + 0.3)
        finally:
            for channel in self._channels:
                channel.close()
            if self.io:
                status = self.io.poll()
                self.io.kill()
            if self.fork_server:
                _wait_for_exit(self.fork_server, 0.3)  # time to reap its workers
                with contextlib.suppress(OSError):
                    os.killpg(self.fork_server.pid, signal.SIGKILL)
            for process in filter(None, (self.io, self.fork_server)):
                if not _wait_for_exit(process, 0.5):  # stuck in the kernel, on a dead mount
                    threading.Thread(target=process.wait, daemon=True).start()
            if hasattr(self, "leases"):
                self.leases.close()
        return status

    def disown(self) -> None:
        """In a forked child: the helpers are the parent's."""
        self.alive = False
        self._asking = threading.RLock()
        for channel in self._channels:
            channel.close()
        for process in filter(None, (self.io, self.fork_server)):
            process.returncode = 0


def _wait_for_exit(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _disown_all() -> None:
    for processes in _running:
        processes.disown()


os.register_at_fork(after_in_child=_disown_all)
