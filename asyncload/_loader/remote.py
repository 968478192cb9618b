"""The trainer's way to a pipeline on another machine, with the surface of an `IOProcess`.

    PipelineClient --send--> outbox --sending thread--> PipelineHost.send --> I/O process
    PipelineClient <--Inbox <--receiving thread <--HostNews-- PipelineHost.receive <--'

The threads make the slow calls and copy each batch out of the cluster's read-only memory, so the
training thread only polls a descriptor, as it does for a local pipeline.
"""

import atexit
import contextlib
import itertools
import math
import os
import queue
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from asyncload._ipc import protocol
from asyncload._ipc.arena import map_file
from asyncload._ipc.channel import Closed
from asyncload._ipc.protocol import Delivery, Failure, Region
from asyncload._loader import differences
from asyncload._loader.cluster import Cluster
from asyncload._loader.host import HostInfo, HostNews, HostSetup

_TICK = 0.1  # seconds; deadlines are counted in these, so that a suspension costs only one
_MIN_TIMEOUT = 10.0  # the least that a busy actor is given to answer
_SLOW_TO_PLACE = 10.0  # seconds before the user is told what an actor is waiting for
_CLOCK_READINGS = 64  # the least delayed of these gives the difference between the clocks
_EXIT_SECONDS = 1.0  # for cache writes, if the program ends with the dataset still open
_ALIGN = 64  # as in the arena, and as torch allocates
# They say where the data is, and hold no secret. Credentials are never read from the environment.
_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")

_running: "weakref.WeakSet[RemoteProcess]" = weakref.WeakSet()


class Uploads:
    """The settings, the source and the code, each put in the cluster once for all actors."""

    def __init__(self, cluster: Cluster, timeout: float, files: Sequence[int]) -> None:
        """`files` hold the packed settings and tables, and stay the caller's."""
        variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        self._cluster = cluster
        self.setup = cluster.put(
            HostSetup(timeout, [_contents(fd) for fd in files], os.getcwd(), variables)
        )
        self.code: dict[int, Any] = {}  # by generation; only the newest is kept

    def put_code(self, generation: int, fd: int) -> None:
        if generation not in self.code:
            self.code = {generation: self._cluster.put(_contents(fd))}


class Inbox:
    """Messages from one thread to another, behind a descriptor that is readable when any wait."""

    def __init__(self) -> None:
        self._messages: deque[protocol.Message] = deque()
        self._reading, self._writing = socket.socketpair()
        self._reading.setblocking(False)
        self._writing.setblocking(False)

    def fileno(self) -> int:
        return self._reading.fileno()

    def put(self, messages: Sequence[protocol.Message]) -> None:
        if messages:
            self._messages.extend(messages)
            with contextlib.suppress(OSError):  # closed, or full and so readable already
                self._writing.send(b".", socket.MSG_NOSIGNAL)

    def end(self) -> None:
        """Have `receive` raise `Closed`, once it has given all that was put."""
        with contextlib.suppress(OSError):
            self._writing.shutdown(socket.SHUT_WR)

    def receive(self) -> list[protocol.Message]:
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


class RemoteProcess:
    """One actor. Its channel closes if it dies, or is silent for `timeout`."""

    def __init__(self, cluster: Cluster, uploads: Uploads, timeout: float) -> None:
        self.alive = True
        self.timeout = max(_MIN_TIMEOUT, timeout)
        self.machine: str | None = None  # once the cluster has placed it
        self.ending = "it stopped answering"  # why, if its channel has closed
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
                    self.channel.put([differences.actor_failed(Failure.of(error), self.machine)])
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
        """Wait to be placed, for however long that takes. The dealer keeps any deadline."""
        started = self._actor.call("start", self._uploads.setup)
        if not self._finishes(started, _SLOW_TO_PLACE):
            needs = self._cluster.describe_needs()
            self.channel.put([protocol.Warn(f"Some actors have not started yet. {needs}")])
            self._finishes(started, math.inf)
        info: HostInfo = started.result()
        return info

    def _receive_all(self) -> None:
        info = self._start()
        self.machine = info.machine
        self._spawn(self._send_all)
        self.channel.put(differences.in_versions(info.versions))
        while self._receive(self._call("receive")):
            pass

    def _receive(self, news: HostNews) -> bool:
        """Pass the news on. Returns whether there will be more."""
        assert self.machine
        self._lags.append(time.monotonic() - news.now)
        self._lag, batches = min(self._lags), iter(news.batches)
        messages = [
            self._adopt(message, next(batches) if message.batch else None)
            if isinstance(message, Delivery)
            else message
            for message in news.messages
        ]
        self.channel.put(
            differences.explain(messages, self.machine, lambda p: self._call("unreadable", p))
        )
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


def _is_load(message: protocol.ToPipeline) -> bool:
    return isinstance(message, protocol.LoadCode)


def _contents(fd: int) -> np.ndarray:
    return np.asarray(map_file(fd, os.fstat(fd).st_size, private=True))


def _stop_all() -> None:
    for process in list(_running):
        process.shut_down(_EXIT_SECONDS)
    for process in list(_running):
        process.stop(_EXIT_SECONDS)
