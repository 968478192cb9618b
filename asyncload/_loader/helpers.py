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
import time
import weakref
from typing import Any

import cloudpickle

from asyncload._ipc import arena
from asyncload._ipc.channel import Channel, Closed, Message, wait
from asyncload._ipc.lifetime import GROUP_SIGNALS
from asyncload._ipc.messages import Settings
from asyncload._loader.leases import Leases

_BOOT = (
    "import json, os, sys; sys.path[:] = json.loads(os.environ.pop('ASYNCLOAD_SYS_PATH')); "
    "from {} import main; main(*map(int, sys.argv[1:]))"
)
_ONE_THREAD = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")
_SILENCE = 10.0  # the least that a busy I/O process is given to answer

_running: "weakref.WeakSet[Helpers]" = weakref.WeakSet()


def search_path() -> list[str]:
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


class Helpers:
    """Any method but `stop` raises `Closed` if the I/O process has died or frozen."""

    def __init__(self, settings: Settings) -> None:
        try:
            # Storage options may hold sessions and the like. They go by socket, never by argv.
            packed_settings = cloudpickle.dumps(settings)
        except Exception as error:
            raise TypeError(f"storage_options cannot be sent to the I/O process: {error}") from None
        self.alive = True
        self.patience = max(_SILENCE, settings.timeout)
        self._io: subprocess.Popen[bytes] | None = None
        self._nursery: subprocess.Popen[bytes] | None = None
        self._channels: list[Channel] = []
        self._asking = threading.RLock()
        self._tokens = itertools.count()
        self._started = False
        _running.add(self)
        with contextlib.ExitStack() as theirs:
            try:
                self._start(settings.num_workers == 0, theirs)
                self._questions.send((packed_settings,))
            except BaseException:
                self.stop(0)
                raise

    def _start(self, inline: bool, theirs: contextlib.ExitStack) -> None:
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
            self._nursery = _spawn("asyncload._workers.main", [], fds)
            self.worker_channel.close()
        pids = [os.getpid(), self._nursery.pid if self._nursery else 0]
        self._io = _spawn("asyncload._pipeline.main", pids, [memory, batches, questions, workers])

    def send(self, message: Message, fd: int | None = None) -> None:
        self.channel.send(message, fd, self.patience)

    def ask(self, question: str, seconds: float) -> Any:
        """It has a socket to itself, so any thread may ask while another waits for a batch."""
        deadline = time.monotonic() + seconds
        if not self._asking.acquire(timeout=seconds):
            raise Closed
        try:
            if not self.alive:
                raise Closed
            if not self._started:
                self._started = self._await("started", deadline)
            token = next(self._tokens)
            self._questions.send((token, question), None, seconds)
            return self._await(token, deadline)
        finally:
            self._asking.release()

    def _await(self, token: object, deadline: float) -> Any:
        while self.alive and time.monotonic() < deadline:
            wait([self._questions], min(0.5, max(0, deadline - time.monotonic())))
            for answered, answer in self._questions.receive():
                if answered == token:
                    return answer
        raise Closed

    def stop(self, seconds: float) -> int | None:
        """Allow this long for cache writes to finish. Returns the I/O process's own exit status."""
        if not self.alive:
            return None
        self.alive, status = False, None
        try:
            if self._io and seconds:
                with contextlib.suppress(Closed):
                    self.channel.send(("close", seconds), None, 0.1)
                    _wait_for_exit(self._io, seconds + 0.3)
        finally:
            for channel in self._channels:
                channel.close()
            if self._io:
                status = self._io.poll()
                self._io.kill()
            if self._nursery:
                _wait_for_exit(self._nursery, 0.3)  # time to reap its workers
                with contextlib.suppress(OSError):
                    os.killpg(self._nursery.pid, signal.SIGKILL)
            for process in filter(None, (self._io, self._nursery)):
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
        for process in filter(None, (self._io, self._nursery)):
            process.returncode = 0


def _wait_for_exit(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _disown_all() -> None:
    for helpers in _running:
        helpers.disown()


os.register_at_fork(after_in_child=_disown_all)
