"""The trainer's end of a pipeline on another machine. `host.py` is the far end.

`Cluster` is all that the loader needs of a cluster, and `integrations` has the one for Ray. A
`RemoteProcess` has the surface of an `IOProcess`:

    PipelineClient --send--> outbox --sending thread--> PipelineHost.send --> I/O process
    PipelineClient <--Inbox <--receiving thread <--HostNews-- PipelineHost.receive <--'

The threads make the slow calls and copy each batch out of the cluster's read-only memory, so the
training thread only polls a descriptor, as it does for a local pipeline. They also pass a
stream's errands from one pipeline to another, so that actors go on working during a training step.
"""

import atexit
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import math
import os
import queue
import re
import socket
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from asyncload import _machine
from asyncload._errors import printable
from asyncload._ipc import code_transfer, protocol
from asyncload._ipc.arena import map_file
from asyncload._ipc.channel import NO_SIGPIPE, Channel, Closed, wait
from asyncload._ipc.protocol import (
    Broken,
    Crash,
    Delivery,
    Errand,
    ErrandDone,
    Failure,
    Message,
    Region,
    Settings,
    Share,
    Warn,
)
from asyncload._loader.host import HostInfo, HostNews, HostSetup, package_versions

_TICK = 0.1  # seconds; deadlines are counted in these, so that a suspension costs only one
_MIN_TIMEOUT = 10.0  # the least that a busy actor is given to answer
_SLOW_TO_PLACE = 10.0  # seconds before the user is told what an actor is waiting for
_CLOCK_READINGS = 64  # the least delayed of these gives the difference between the clocks
_EXIT_SECONDS = 1.0  # for cache writes, if the program ends with the dataset still open
_ALIGN = 64  # as in the arena, and as torch allocates
# They say where the data is, and hold no secret. Credentials are never read from the environment.
_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")
_NO_MODULE = re.compile(r"No module named '([\w.]+)'")
_QUOTED = re.compile(r"'([^'\0]+)'|\"([^\"\0]+)\"")

_running: "weakref.WeakSet[RemoteProcess]" = weakref.WeakSet()
_own_versions = functools.cache(package_versions)


class Actor(ABC):
    """A `PipelineHost` on some machine, or one that the cluster has yet to place."""

    @abstractmethod
    def call(self, method: str, *arguments: Any) -> "futures.Future[Any]":
        """Call one of the host's methods, without waiting. Calls may overlap, in any order.

        An argument that came from `Cluster.put` arrives as its value.
        """

    @abstractmethod
    def kill(self) -> None:
        """End it, or withdraw the request for it. It neither waits nor raises."""


class Cluster(ABC):
    """Other machines to decode on. It is only a description, so it can be pickled and shared."""

    actors: int
    cpus_each: int
    local: bool  # the training machine's own workers make batches too

    @abstractmethod
    def put(self, value: Any) -> Any:
        """Store a value once, for any number of calls to take as an argument."""

    @abstractmethod
    def start_actor(self) -> Actor:
        """Ask for one more actor, without waiting for it."""

    @abstractmethod
    def is_loss(self, error: BaseException) -> bool:
        """Whether a call failed because its actor has gone, so that a new one would do."""

    @abstractmethod
    def describe_needs(self) -> str:
        """What an actor that cannot be placed is asking for, and what to do about it."""


def share_settings(
    settings: Settings, cluster: Cluster, *, one_maker: bool = False
) -> tuple[Settings, Settings]:
    """This machine's settings and each actor's. Totals are split among those that make batches."""
    parts = 1 if one_maker else cluster.actors + cluster.local
    totals = {name: getattr(settings, name) for name in ("io_concurrency", "prefetch_bytes")}
    shares: dict[str, Any] = {
        name: n and Share(parts - 1, parts).of(n) for name, n in totals.items()
    }
    memory = _machine.memory(settings.local_ranks) // parts
    local = dataclasses.replace(settings, **shares, trainer_memory=memory)
    return local, dataclasses.replace(
        local, num_workers=cluster.cpus_each, local_ranks=1, on_actor=True
    )


def join_figures(local: list[dict[str, Any]], remote: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Scale the busy times so that they add up to a mean over machines, and mark the actors'."""
    machines = bool(local) + len(remote)
    return [
        figures
        | {name: figures[name] / machines for name in ("worker_seconds", "io_seconds")}
        | {"_actors": number >= len(local)}
        for number, figures in enumerate(local + remote)
    ]


class Uploads:
    """The settings, the source and the code, each put in the cluster once for all actors."""

    def __init__(self, cluster: Cluster, settings: Settings, tables: int) -> None:
        """`tables` is their packed file, which stays the caller's."""
        packed = code_transfer.pack(settings).fd
        try:
            files = [_contents(packed), _contents(tables)]
        finally:
            os.close(packed)
        variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        self._cluster = cluster
        self.setup = cluster.put(HostSetup(settings.timeout, files, os.getcwd(), variables))
        self.code: dict[int, Any] = {}  # by generation; only the newest is kept

    def put_code(self, generation: int, fd: int) -> None:
        if generation not in self.code:
            self.code = {generation: self._cluster.put(_contents(fd))}


class Inbox:
    """Messages from one thread to another, behind a descriptor that is readable when any wait."""

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._reading, self._writing = socket.socketpair()
        self._reading.setblocking(False)
        self._writing.setblocking(False)

    def fileno(self) -> int:
        return self._reading.fileno()

    def put(self, messages: Sequence[Message]) -> None:
        if messages:
            self._messages.extend(messages)
            with contextlib.suppress(OSError):  # closed, or full and so readable already
                self._writing.send(b".", NO_SIGPIPE)

    def end(self) -> None:
        """Have `receive` raise `Closed`, once it has given all that was put."""
        with contextlib.suppress(OSError):
            self._writing.shutdown(socket.SHUT_WR)

    def receive(self) -> list[Message]:
        try:
            ended = not self._reading.recv(4096)
        except BlockingIOError:
            ended = False
        except OSError as error:
            raise Closed from error
        if ended and not self._messages:
            raise Closed
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def close(self) -> None:
        self._reading.close()
        self._writing.close()


class ReceivedBatches:
    """Stands where `Leases` does. A batch is ordinary memory, and an offset is only its key."""

    def __init__(self) -> None:
        self._batches: dict[int, memoryview] = {}
        self._keys = itertools.count()

    def add(self, data: np.ndarray) -> Region:
        """Keep a writable copy."""
        memory = np.empty(len(data) + _ALIGN, np.uint8)
        copy = memory[-memory.ctypes.data % _ALIGN :][: len(data)]
        copy[:] = data
        self._batches[key := next(self._keys)] = copy.data
        return Region(key, len(data))

    def lend(self, offset: int, size: int) -> memoryview:
        return self._batches.pop(offset)

    def release(self, offsets: list[int]) -> None:
        for offset in offsets:
            self._batches.pop(offset, None)

    def returned(self) -> list[int]:
        return []


class Relay:
    """A second socket to a local pipeline, for its errands. It ends when that pipeline does."""

    def __init__(self, sock: socket.socket) -> None:
        self.peers: Peers = {}
        self._channel, self._sending = Channel(sock), threading.Lock()
        threading.Thread(target=self._receive_all, name="asyncload-relay", daemon=True).start()

    def send(self, messages: Sequence[protocol.ToPipeline]) -> None:
        with self._sending, contextlib.suppress(Closed):
            for message in messages:
                self._channel.put(message)
            self._channel.send_all()

    def _receive_all(self) -> None:
        try:
            with contextlib.suppress(Closed):
                while wait([self._channel], None):
                    _pass_on(self._channel.receive(), self.peers)
        finally:
            with self._sending:
                self._channel.close()


class RemoteProcess:
    """One actor. Its channel closes if it dies, or is silent for `timeout`."""

    def __init__(self, cluster: Cluster, uploads: Uploads, timeout: float) -> None:
        self.alive = True
        self.timeout = max(_MIN_TIMEOUT, timeout)
        self.machine: str | None = None  # once the cluster has placed it
        self.ending = "it stopped answering"  # why, if its channel has closed
        self.peers: Peers = {}
        self._cluster = cluster
        self._uploads = uploads
        self._actor = cluster.start_actor()
        self._pid = os.getpid()
        self.channel = Inbox()
        self.leases = ReceivedBatches()
        self._outbox: queue.SimpleQueue[protocol.ToPipeline] = queue.SimpleQueue()
        self._closing: futures.Future[Any] | None = None
        self._lags: deque[float] = deque(maxlen=_CLOCK_READINGS)  # our clock less the host's
        self._lag = 0.0
        _running.add(self)
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)  # last, so that it runs before the cluster's own shutdown
        self._spawn(self._receive_all)

    @property
    def is_placed(self) -> bool:
        return self.machine is not None

    def send(self, messages: Sequence[protocol.ToPipeline], fd: int | None = None) -> None:
        """Queue them. `fd` is closed unread, since the code goes by `Uploads`."""
        if fd is not None:
            os.close(fd)
        for message in messages:
            if isinstance(message, protocol.Release):
                self.leases.release(message.offsets)
            else:
                self._outbox.put(message)

    def ask(self, topic: protocol.Topic, seconds: float) -> Any:
        """Any thread may ask. The times in a trace are by our clock."""
        if not self.machine:
            raise Closed
        try:
            answer = self._call("ask", topic, seconds, within=seconds)
        except Exception as error:
            raise Closed from error
        if answer is None:
            raise Closed
        if topic == "trace":
            lag = self._lag
            return [e._replace(began=e.began + lag, ended=e.ended + lag) for e in answer]
        return f"{answer}, on {self.machine}" if topic == "status" else answer

    def shut_down(self, seconds: float) -> None:
        """Ask it to end its pipeline, after at most this long for cache writes."""
        if self.alive and self.machine:
            with contextlib.suppress(Exception):
                self._closing = self._actor.call("close", seconds)

    def stop(self, seconds: float) -> int | None:
        """Kill the actor, once `shut_down` has had this long. There is no exit status to give."""
        if not self.alive or self._pid != os.getpid():
            return None
        self.alive = False
        try:
            if self._closing and seconds:
                futures.wait([self._closing], seconds)
        finally:
            self._outbox.put(protocol.Shutdown(0))  # wakes the sending thread, which then ends
            self.channel.close()
            self._actor.kill()
        return None

    # The threads.

    def _spawn(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Closed:
                pass
            except Exception as error:
                if self._cluster.is_loss(error):
                    self.ending = "it died, or its machine did"
                else:
                    self.channel.put([_actor_failed(Failure.of(error), self.machine)])
            self.channel.end()

        threading.Thread(target=run, name="asyncload-actor", daemon=True).start()

    def _call(self, method: str, *arguments: Any, within: float | None = None) -> Any:
        if not self.alive:
            raise Closed
        future = self._actor.call(method, *arguments)
        if not self._finishes(future, self.timeout if within is None else within):
            raise Closed
        return future.result()

    def _finishes(self, future: "futures.Future[Any]", seconds: float) -> bool:
        while seconds > 0 and not futures.wait([future], _TICK).done:
            seconds -= _TICK
            if not self.alive:
                raise Closed
        return future.done()

    def _start(self) -> HostInfo:
        """Wait to be placed, for however long that takes. `Pipelines` keeps any deadline."""
        started = self._actor.call("start", self._uploads.setup)
        if not self._finishes(started, _SLOW_TO_PLACE):
            needs = self._cluster.describe_needs()
            self.channel.put([Warn(f"Some actors have not started yet. {needs}")])
            self._finishes(started, math.inf)
        info: HostInfo = started.result()
        return info

    def _receive_all(self) -> None:
        info = self._start()
        self.machine = info.machine
        self._spawn(self._send_all)
        self.channel.put(version_warnings(info.versions))
        while self._receive(self._call("receive")):
            pass

    def _receive(self, news: HostNews) -> bool:
        """Pass the news on. Returns whether there will be more."""
        assert self.machine
        self._lags.append(time.monotonic() - news.now)
        self._lag, batches, peers = min(self._lags), iter(news.batches), self.peers
        messages = [
            self._adopt(message, next(batches) if message.batch else None)
            if isinstance(message, Delivery)
            else message
            for message in news.messages
            if not isinstance(message, ErrandDone) or message.loan in peers
        ]
        messages = explain_failures(messages, self.machine, lambda p: self._call("unreadable", p))
        self.channel.put(_pass_on(messages, peers))
        self.ending = news.ending or self.ending
        return not news.ending

    def _adopt(self, delivery: Delivery, data: np.ndarray | None) -> Delivery:
        """The same delivery in our memory, and by our clock."""
        return delivery._replace(
            batch=None if data is None else self.leases.add(data),
            admitted_at=delivery.admitted_at + self._lag,
            workers_ready_at=delivery.workers_ready_at and delivery.workers_ready_at + self._lag,
            read_at=delivery.read_at and delivery.read_at + self._lag,
        )

    def _send_all(self) -> None:
        """One call at a time keeps the order, and takes all that has piled up meanwhile."""
        while self.alive:
            messages = [self._outbox.get()]
            messages += [self._outbox.get() for _ in range(self._outbox.qsize())]
            for loads, group in itertools.groupby(messages, _is_load):
                if not loads:
                    self._call("send", list(group))
                    continue
                *_, load = group
                assert isinstance(load, protocol.LoadCode)
                if (code := self._uploads.code.get(load.generation)) is not None:  # else superseded
                    self._call("load", load, code)


# By loan, the pipeline at its other end. It is replaced, never changed, since threads read it.
Peers = dict[int, Relay | RemoteProcess]


def _pass_on(messages: list[Message], peers: Peers) -> list[Message]:
    """Send errands and their answers on, unless their loan has ended. Returns all else."""
    for message in messages:
        if isinstance(message, Errand | ErrandDone) and (peer := peers.get(message.loan)):
            peer.send([message])
    return [message for message in messages if not isinstance(message, Errand | ErrandDone)]


def _is_load(message: protocol.ToPipeline) -> bool:
    return isinstance(message, protocol.LoadCode)


def _contents(fd: int) -> np.ndarray:
    return np.asarray(map_file(fd, os.fstat(fd).st_size, private=True))


def _stop_all() -> None:
    for process in list(_running):
        process.shut_down(_EXIT_SECONDS)
    for process in list(_running):
        process.stop(_EXIT_SECONDS)


# Telling a fault of an actor's machine from a fault of the data.


def version_warnings(theirs: dict[str, str]) -> list[Warn]:
    """A warning, if a package that makes batches differs from ours."""
    pairs = [(name, theirs.get(name), ours) for name, ours in _own_versions().items()]
    found = ", ".join(
        f"{name} {there} (here {here})" for name, there, here in pairs if there != here
    )
    advice = "so its batches may differ from this machine's. Install the same versions on both."
    return [Warn(f"An actor has {found}, {advice}")] if found else []


def explain_failures(
    messages: list[Message], machine: str, unreadable: Callable[[list[str]], list[str]]
) -> list[Message]:
    """The same messages, or else one `Broken` if a failure in them is of the machine's making.

    A file or module that only the actor lacks is no bad sample: if `on_error` passed over it, the
    batches would depend on which machine made them. `unreadable` asks the actor which of some
    paths it cannot read.
    """
    failures = [failure for message in messages for failure in _failures_in(message)]
    for failure in failures:
        if module := _lacking_module(failure):
            return [_no_module(module, machine)]
    here = [path for failure in failures for path in _paths_in(failure) if os.access(path, os.R_OK)]
    if here and (lacking := unreadable(here)):
        reason = (
            f"it cannot read {printable(lacking[0])}, which this machine can. Mount the files at "
            "the same path on every node, or read them from a URL such as s3://."
        )
        return [Broken(Failure(f"the actor on {machine}", reason))]
    return [_located(message, machine) for message in messages]


def _actor_failed(failure: Failure, machine: str | None) -> Broken:
    """For an error from the cluster itself, such as an actor that cannot import this package."""
    if found := _NO_MODULE.search(failure.summary):
        return _no_module(found[1], machine)
    return Broken(Failure(f"the actor on {machine}" if machine else "an actor", failure.summary))


def _no_module(module: str, machine: str | None) -> Broken:
    reason = (
        f"it cannot import {module}, which this machine can. Install it on every node, or send it "
        "with runtime_env={'py_modules': [...]} in ray.init()."
    )
    return Broken(Failure(f"the actor on {machine}" if machine else "an actor", reason))


def _failures_in(message: Message) -> list[Failure]:
    if isinstance(message, Delivery):
        entries = [*filter(None, [message.error]), *message.passed_over, *message.swallowed]
        return [entry.failure for entry in entries]
    if isinstance(message, ErrandDone) and not isinstance(done := message.end, Crash):
        outcome = getattr(done.outcome, "failure", done.outcome)
        return [each for each in (*done.failures.values(), outcome) if isinstance(each, Failure)]
    return [message.failure] if isinstance(message, Broken) else []


def _lacking_module(failure: Failure) -> str | None:
    """The trace counts, since a library may have raised an error of its own from the import's."""
    for name in _NO_MODULE.findall(failure.summary + failure.trace):
        if sys.modules.get(name) or ("." not in name and importlib.util.find_spec(name)):
            return str(name)
    return None


def _paths_in(failure: Failure) -> list[str]:
    """The sample's file, and any that user code has named in its error."""
    named = [single or double for single, double in _QUOTED.findall(failure.summary)]
    if not failure.summary.startswith(("FileNotFoundError", "PermissionError")):
        named = [name for name in named if "/" in name]
    paths = [*filter(None, [failure.url]), *named]
    return [path.removeprefix("file://") for path in paths if "\0" not in path]


def _located(message: Message, machine: str) -> Message:
    """Say where an error that is about to be raised happened."""

    def locate(failure: Failure) -> Failure:
        note = f"on {machine}"
        if failure.stage == "read" and not failure.tolerable:
            note += ", which has only storage_options and its own machine's credentials"
        return failure._replace(summary=f"{failure.summary} ({note})")

    if isinstance(message, Delivery) and (error := message.error):
        return message._replace(error=error._replace(failure=locate(error.failure)))
    if isinstance(message, ErrandDone):
        if isinstance(end := message.end, Crash):
            return message._replace(end=end._replace(how=f"{end.how}, on {machine}"))
        failures = {at: locate(failure) for at, failure in end.failures.items()}
        return message._replace(end=end._replace(failures=failures))
    if isinstance(message, Broken):
        return message._replace(failure=locate(message.failure))
    return message
