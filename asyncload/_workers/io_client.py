"""A worker's way to the I/O process, and through it to the cache and the storage."""

import itertools
import os
import select
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncload._ipc import protocol
from asyncload._ipc.arena import NO_TASK, Arena
from asyncload._ipc.channel import Channel, wait
from asyncload._ipc.protocol import DecodeTask, GrowOutput, Message, Reply, StorageCall

_SILENCE = 2.0  # seconds


class FileData(NamedTuple):
    """The answer to `ReadFile`. A file over its `max_size` has a size and no data."""

    data: bytes | None
    size: int
    version: str | None


class BlockData(NamedTuple):
    """The answer to `ReadBlocks`."""

    data: bytes
    file_size: int
    version: str | None
    seconds: float


class IOClient:
    """The inbox, requests and heartbeat of a worker, or of the fork server. For one thread."""

    settings: protocol.Settings

    def __init__(self, channel: Channel, arena: Arena, slot: int | None, *, inline: bool) -> None:
        """`slot` is that of the heartbeat, if anyone watches it."""
        self.channel = channel
        self.arena = arena
        self.inline = inline  # this is the training process
        self.pid = os.getpid()  # a process that user code forks inherits this, and must not use it
        self.classes: list[Any] = []  # those that came from the training process
        self.inbox: deque[Message] = deque()
        self.urgent = False  # a message that holds up other work is yet to be sent
        self.waited = 0.0  # seconds spent in `call`, in all
        # A worker is ended with a frozen I/O process. The trainer must see to that itself.
        self.on_silence: Callable[[], None] | None = None
        self._slot = slot
        self._tokens = itertools.count()
        self._callbacks: dict[int, tuple[int, Callable[[Any], None]]] = {}  # with their tasks
        self._copied: list[int] = []  # replies whose memory is to be given back at the next flush
        self._warned: set[str] = set()

    def beat(self, task: int = NO_TASK, place_in_task: int = 0) -> None:
        """Show progress, and name the sample that is running in case it crashes the worker."""
        if self._slot is not None:
            self.arena.beat(self._slot, task, place_in_task)

    def payloads(self, task: DecodeTask, place_in_task: int) -> list[bytes]:
        """The files that were read for a sample."""
        view, (offsets, sizes, ends) = self.arena.view, task.inputs
        files = range(ends[place_in_task], ends[place_in_task + 1])
        return [view[offsets[n] : offsets[n] + sizes[n]].tobytes() for n in files]

    def receive(self) -> None:
        """Add what has arrived to the inbox.

        New tasks go ahead of replies, so that their reads run while those are worked on. Replies
        go oldest task first, so that few tasks are part done and holding results.
        """
        if messages := self.channel.receive():
            self.inbox = deque(sorted([*self.inbox, *messages], key=self._inbox_order))

    def post(self, message: protocol.FromWorker) -> None:
        """Queue a message that something is waiting for."""
        self.channel.put(message)
        self.urgent = True

    def flush(self) -> None:
        self.urgent = False
        if self._copied:
            self.channel.put(protocol.Copied(self._copied))
            self._copied = []
        while not self.channel.flush():
            self._wait(select.POLLOUT)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.post(protocol.Warn(text))

    def note_swallowed(self, task: int, place_in_task: int, error: BaseException) -> None:
        """Record a read error that user code caught."""
        self.channel.put(protocol.Swallowed(task, place_in_task, protocol.Failure.of(error)))

    def request(self, call: StorageCall, callback: Callable[[Any], None], task: int) -> None:
        """Return at once. The worker's loop later gives `callback` the answer or the exception."""
        self._callbacks[self._ask(call, task)] = task, callback

    def deliver(self, reply: Reply) -> None:
        """Run the callback of a `request`."""
        _, callback = self._callbacks.pop(reply.token)
        callback(self._open(reply))

    def call(
        self, call: StorageCall | GrowOutput | protocol.PlaceRecords, task: int | None = None
    ) -> Any:
        """Block, then return the answer or raise."""
        token, began = self._ask(call, task), time.monotonic()
        self.flush()
        reply = None
        while reply is None:
            self._wait(select.POLLIN)
            for message in self.channel.receive():
                if type(message) is Reply and message.token == token:
                    reply = message
                else:
                    self.inbox.append(message)
            if self._slot is not None:  # waiting for storage is not freezing; pings keep us beating
                last = self.arena.heartbeat(self._slot)
                self.beat(last.task, last.place_in_task)
        self.waited += time.monotonic() - began
        value = self._open(reply)
        if isinstance(value, BaseException):
            raise value
        return value

    def _wait(self, event: int) -> None:
        while not wait([self.channel], _SILENCE if self.on_silence else None, event):
            assert self.on_silence
            self.on_silence()

    def _ask(self, call: StorageCall | GrowOutput | protocol.PlaceRecords, task: int | None) -> int:
        token = next(self._tokens)
        self.post(protocol.Request(token, task, call))
        return token

    def _open(self, reply: Reply) -> Any:
        token, value = reply
        if type(value) is protocol.SharedFile:
            offset, size, version = value
            self._copied.append(token)
            return FileData(self.arena.view[offset : offset + size].tobytes(), size, version)
        if type(value) is protocol.SharedBlocks:
            self._copied.append(token)
            data = self.arena.view[value.offset : value.offset + value.size].tobytes()
            return BlockData(data, value.file_size, value.version, value.seconds)
        return FileData(None, value.size, None) if type(value) is protocol.TooLarge else value

    def _inbox_order(self, message: Message) -> int:
        return self._callbacks[message.token][0] if type(message) is Reply else -1


_current: IOClient | None = None


def current_client() -> IOClient | None:
    """That of this process if it is a worker or the fork server, else `None`."""
    return _current


def set_current_client(client: IOClient) -> None:
    global _current
    _current = client
