"""Starts and stops the helper processes, and holds the sockets and the memory shared with them."""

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
from collections import deque
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import cloudpickle

from asyncload._ipc import arena, protocol
from asyncload._ipc.channel import Channel, Closed, acquire, wait
from asyncload._ipc.lifetime import GROUP_SIGNALS
from asyncload._workers.fork_server import flush_output, snapshot
from asyncload._workers.producer import WorkerConfig

_BOOT = (
    "import json, os, sys; sys.path[:] = json.loads(os.environ.pop('ASYNCLOAD_SYS_PATH')); "
    "from {} import main; main(*map(int, sys.argv[1:]))"
)
_ONE_THREAD = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")
_MIN_TIMEOUT = 10.0  # the least that a busy I/O process is given to answer
_ANSWER_POLL = 0.1
_WARM_BATCHES = 8  # returned batches whose pages are kept for reuse

_running: "weakref.WeakSet[_Parent | Snapshot | IOProcess]" = weakref.WeakSet()
_all_leases: "weakref.WeakSet[Leases]" = weakref.WeakSet()
# A forked child shares the batches that were alive at the fork, so they are held for it. It has
# the writing end of a pipe, whose closing tells us that it and its own children are gone.
_forks: dict[int, list[arena.Owner]] = {}
_writing_ends: list[int] = []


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
    process = None
    try:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, pass_fds=fds, process_group=0
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)  # a Ctrl-C held back is raised here
    except BaseException:
        if process:
            process.kill()
            _reap(process)
        raise
    return process


class _Parent:
    """A fresh interpreter that forks helpers, and leads their process group."""

    def __init__(self, module: str, *numbers: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            self._channel = Channel(undo.enter_context(ours))
            self._process = _spawn(module, [*numbers], [theirs.fileno()])
            undo.pop_all()
        self.pid = self._process.pid
        self._alive = True
        _running.add(self)

    def _send(self, message: protocol.Message, *fds: int) -> None:
        """`fds` stay the caller's. If it has died, whoever has their other ends will notice."""
        self._channel.put(message, *map(os.dup, fds))
        try:
            self._channel.send_all(_MIN_TIMEOUT)
        except Closed:
            self._channel.close()

    def stop(self, seconds: float = 0.3) -> None:
        """End it and all that it started, after this long in which to reap its children."""
        if self._alive:
            self._alive = False
            self._channel.close()
            _wait_for_exit(self._process, seconds)
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
            _reap(self._process)

    def disown(self) -> None:
        """In a forked child: the helpers are the parent's."""
        self._alive, self._process.returncode = False, 0
        self._channel.close()


class ForkServerProcess(_Parent):
    """The workers' parent, which all of a dataset's pipelines share. Stop those first."""

    def __init__(self) -> None:
        super().__init__("asyncload._workers.fork_server")

    def attach(self, sock: int, memory: int) -> None:
        """Give it a way to one more I/O process."""
        self._send(protocol.Attach(), sock, memory)


class _ForkedProcess:
    """A child of the zygote, with what we use of `Popen`'s interface."""

    def __init__(self, reports: Channel) -> None:
        self.reports = reports
        self.pid = 0  # until a `poll` has heard it
        self.returncode: int | None = None

    def poll(self) -> int | None:
        try:
            while self.returncode is None and (messages := self.reports.receive()):
                for message in messages:
                    if isinstance(message, protocol.Forked):
                        self.pid = message.pid
                    elif isinstance(message, protocol.Exited):
                        self.returncode = message.code
        except Closed:  # the zygote has gone, and its children go with it
            self.returncode = -signal.SIGKILL
        if self.returncode is not None:
            self.reports.close()
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        while self.poll() is None:
            if not wait([self.reports], timeout):
                raise subprocess.TimeoutExpired("an I/O process", timeout or 0)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self.reports.socket.shutdown(socket.SHUT_WR)


class ZygoteProcess(_Parent):
    """The parent of the I/O processes that are added for speed. Stop those first."""

    def __init__(self) -> None:
        super().__init__("asyncload._pipeline.zygote", os.getpid())

    def fork(self, fork_server: int, fds: list[int]) -> _ForkedProcess:
        """Start an I/O process, without waiting for it."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            reports = Channel(undo.enter_context(ours))
            self._send(protocol.ForkPipeline(fork_server, 1 + len(fds)), theirs.fileno(), *fds)
            undo.pop_all()
        return _ForkedProcess(reports)


class Snapshot:
    """A fork of this process as it is now, which serves these pipelines as their fork server."""

    def __init__(self, config: WorkerConfig, generation: int, pipelines: "list[IOProcess]") -> None:
        self.classes = _classes_without_address()
        for kind in self.classes:  # so that a sampler's keys arrive as the fork's own classes
            cloudpickle.cloudpickle._get_or_create_tracker_id(kind)
        self.sockets: list[int] = []  # one for each pipeline, which the caller must send it
        self.pid = 0
        try:
            self._fork(config, generation, pipelines)
        except BaseException:  # a Ctrl-C held back over the fork is raised after it
            self.stop()
            raise

    def _fork(self, config: WorkerConfig, generation: int, pipelines: "list[IOProcess]") -> None:
        with contextlib.ExitStack() as stack:
            pairs = [[*map(stack.enter_context, socket.socketpair())] for _ in pipelines]
            flush_output()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, GROUP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            if not (pid := os.fork()):
                for ours, _ in pairs:
                    ours.close()
                served = [(pair[1], p.arena) for pair, p in zip(pairs, pipelines, strict=True)]
                snapshot(config, self.classes, generation, served)
            self.pid = pid
            _running.add(self)
            self.sockets = [ours.detach() for ours, _ in pairs]

    def stop(self) -> None:
        """End it and all that it started. It exits by itself once the pipelines have hung up."""
        pid, self.pid = self.pid, 0
        while self.sockets:
            os.close(self.sockets.pop())
        if pid:
            exited = _has_exited(pid, 0.3)
            with contextlib.suppress(OSError):
                if not exited:  # it may not lead its group yet
                    os.kill(pid, signal.SIGKILL)
                os.killpg(pid, signal.SIGKILL)
            if not exited and not _has_exited(pid, 0.5):  # it has much memory to free
                threading.Thread(target=_has_exited, args=(pid, 3600), daemon=True).start()

    def disown(self) -> None:
        self.pid = 0


def _classes_without_address() -> list[Any]:
    """Those that a pickle would copy and not name. A fork has the same ones, and numbers them."""
    copied = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    seen: dict[int, Any] = {}
    waiting: list[Any] = [object]
    while waiting:
        fresh = {id(c): c for c in type.__subclasses__(waiting.pop()) if id(c) not in seen}
        seen |= fresh
        waiting += fresh.values()

    def is_copied(kind: Any) -> bool:
        if not isinstance(name := vars(kind).get("__module__"), str):
            return False  # it is written in C
        module = sys.modules.get(name)  # which may be lazy, so none of its code is run
        space = (
            object.__getattribute__(module, "__dict__")
            if issubclass(type(module), ModuleType)
            else {}
        )
        return name in copied or space.get(kind.__name__) is not kind

    return list(filter(is_copied, seen.values()))


def _has_exited(pid: int, seconds: float) -> bool:
    """Wait this long to reap a child."""
    deadline, pause = time.monotonic() + seconds, 0.0005
    with contextlib.suppress(ChildProcessError):
        while not os.waitpid(pid, os.WNOHANG)[0]:
            if time.monotonic() > deadline:
                return False
            time.sleep(pause := min(1.5 * pause, 0.05))
    return True


class Leases:
    """Keeps a batch's shared memory the user's for as long as any of it is referenced."""

    def __init__(self, memory: arena.Arena) -> None:
        self._arena = memory
        self._pid = os.getpid()
        self._sizes: dict[int, int] = {}  # by offset
        self.owners: weakref.WeakSet[arena.Owner] = weakref.WeakSet()
        self._returned: deque[int] = deque()  # finalizers add to it, at any time on any thread
        self._closed = False
        _all_leases.add(self)

    def lend(self, offset: int, size: int) -> memoryview:
        owner = arena.Owner(self._arena.address + offset, size, self._arena)
        self._sizes[offset] = size
        self.owners.add(owner)
        weakref.finalize(owner, self._return, offset).atexit = False
        return owner.view()

    def returned(self) -> list[int]:
        """The offsets of batches that were let go since the last call."""
        if _forks:
            _forget_finished_forks()
        return [self._returned.popleft() for _ in range(len(self._returned))]

    def close(self) -> None:
        """Free all but the batches still in use. Call it once the I/O process has ended."""
        _forget_finished_forks()
        self._closed, at = True, 0
        for offset, size in sorted(self._sizes.copy().items()):
            self._arena.discard(at, offset - at)
            at = offset + size
        self._arena.discard(at, len(self._arena.view) - at)

    def _return(self, offset: int) -> None:
        size = self._sizes.pop(offset)
        # Pages are left in place for reuse, unless the user is letting go of a hoard.
        if os.getpid() == self._pid and (self._closed or len(self._returned) >= _WARM_BATCHES):
            self._arena.discard(offset, size)
        if not self._closed:
            self._returned.append(offset)


class IOProcess:
    """One I/O process, and the sockets and memory that we share with it.

    `send` and `ask` raise `Closed` if it has died or frozen.
    """

    is_placed = True  # unlike an actor, it has its machine from the start

    def __init__(
        self,
        timeout: float,
        files: Sequence[int],
        fork_server: ForkServerProcess | None,
        zygote: ZygoteProcess | None = None,
    ) -> None:
        """`files` hold the packed settings and tables, and stay the caller's."""
        self.alive = True
        self.timeout = max(_MIN_TIMEOUT, timeout)
        self._process: subprocess.Popen[bytes] | _ForkedProcess | None = None
        self._channels: list[Channel] = []
        self._asking = threading.RLock()  # one reader of the answers at a time
        self._tokens = itertools.count()
        self._answers: dict[int, protocol.Answer | None] = {}  # those still awaited, by token
        _running.add(self)
        with contextlib.ExitStack() as theirs:
            try:
                self._start(files, fork_server, zygote, theirs)
            except BaseException:
                self.stop(0)
                raise

    def _start(
        self,
        files: Sequence[int],
        fork_server: ForkServerProcess | None,
        zygote: ZygoteProcess | None,
        theirs: contextlib.ExitStack,
    ) -> None:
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
        self.worker_channel, workers = connect()  # it stays ours if there is no fork server
        if fork_server:
            fork_server.attach(self.worker_channel.fileno(), memory)
            self.worker_channel.close()
        server = fork_server.pid if fork_server else 0
        fds = [memory, *files, batches, questions, workers]
        if zygote:
            self._process = zygote.fork(server, fds)
        else:
            self._process = _spawn("asyncload._pipeline.main", [os.getpid(), server], fds)

    @property
    def pid(self) -> int:
        assert self._process
        self._process.poll()
        return self._process.pid

    def send(self, messages: Sequence[protocol.ToPipeline], fd: int | None = None) -> None:
        """Send them in one write. `fd` goes with the first, and is taken over."""
        for message in messages:
            self.channel.put(message, fd)
            fd = None
        try:
            self.channel.send_all(self.timeout)
        except Closed:
            with contextlib.suppress(OSError):  # or each later send would wait as long again
                self.channel.socket.shutdown(socket.SHUT_WR)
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

    def kill_if_frozen(self) -> None:
        """For a wait that cannot be abandoned, and so must be ended from the other side."""
        try:
            self.ask("status", self.timeout)
        except Closed:
            if self._process:
                self._process.kill()

    def shut_down(self, seconds: float) -> None:
        """Ask it to exit, after at most this long for cache writes."""
        with contextlib.suppress(Closed):
            self.channel.send(protocol.Shutdown(seconds), None, 0.1)

    def stop(self, seconds: float) -> int | None:
        """Kill it, unless it exits within this long. Returns its own exit status."""
        if not self.alive:
            return None
        self.alive, status = False, None
        try:
            if self._process and seconds:
                _wait_for_exit(self._process, seconds)
        finally:
            for channel in self._channels:
                channel.close()
            if self._process:
                status = self._process.poll()
                self._process.kill()
                _reap(self._process)
            if hasattr(self, "leases"):
                self.leases.close()
        return status

    def disown(self) -> None:
        """In a forked child: the helpers are the parent's."""
        self.alive = False
        self._asking = threading.RLock()
        for channel in self._channels:
            channel.close()
        if self._process:
            self._process.returncode = 0
            self._process.poll()  # which closes a way to the zygote


def _reap(process: "subprocess.Popen[bytes] | _ForkedProcess") -> None:
    if not _wait_for_exit(process, 0.5):  # stuck in the kernel, on a dead mount
        threading.Thread(target=process.wait, daemon=True).start()


def _wait_for_exit(process: "subprocess.Popen[bytes] | _ForkedProcess", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


# Forks of the training process, ours and the user's.


def _forget_finished_forks() -> None:
    for fd in list(_forks):
        if wait([fd], 0) and _forks.pop(fd, None) is not None:
            os.close(fd)


def _before_fork() -> None:
    _forget_finished_forks()
    if owners := [owner for leases in _all_leases for owner in leases.owners]:
        reading, writing = os.pipe()
        _forks[reading] = owners
        _writing_ends.append(writing)


def _in_parent() -> None:
    while _writing_ends:
        os.close(_writing_ends.pop())


def _in_child() -> None:
    _writing_ends.clear()
    for process in _running:
        process.disown()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
