"""A helper's connection to the I/O process: its inbox, its requests and its progress mark."""

import itertools
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from asyncload._ipc.arena import MARK, MARK_STRIDE, NO_TASK, Arena
from asyncload._ipc.channel import Channel, Message, wait
from asyncload._ipc.messages import Failure, Settings, Task


class ChannelHost:
    settings: Settings

    def __init__(self, channel: Channel, arena: Arena, slot: int | None, *, inline: bool) -> None:
        self.channel = channel
        self.arena = arena
        self.inline = inline
        self.pid = os.getpid()
        self.classes: list[Any] = []
        self.inbox: deque[Message] = deque()
        self.awaited = False  # a message that holds up other work is yet to be sent
        self.waited = 0.0  # seconds spent in `call`, in all
        self._marks = arena.view[slot * MARK_STRIDE :] if slot is not None else bytearray(MARK.size)
        self._tokens = itertools.count()
        self._callbacks: dict[int, Callable[[Any], None]] = {}
        self._copied: list[int] = []  # replies whose memory is to be given back at the next flush
        self._warned: set[str] = set()

    @property
    def storage_options(self) -> dict[str, Any] | None:
        return self.settings.storage_options

    def mark(self, task: Any, slot: int) -> None:
        MARK.pack_into(self._marks, 0, task.id, slot, time.monotonic())

    def unmark(self) -> None:
        MARK.pack_into(self._marks, 0, NO_TASK, 0, time.monotonic())

    def payloads(self, task: Task, slot: int) -> list[bytes]:
        view = self.arena.view
        return [view[at : at + size].tobytes() for at, size in task.inputs[slot]]

    def receive(self) -> None:
        """New tasks go ahead of replies, so that their reads run while those are worked on.

        Replies go oldest request first, so that few tasks are part done and holding results.
        """
        if messages := self.channel.receive():
            self.inbox = deque(sorted([*self.inbox, *messages], key=_turn))

    def post(self, message: Message) -> None:
        self.channel.put(message)
        self.awaited = True

    def flush(self) -> None:
        self.awaited = False
        if self._copied:
            self.channel.put(("copied", *self._copied))
            self._copied.clear()
        self.channel.drain()

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.post(("warn", text))

    def note_error(self, task: Task, slot: int, error: BaseException) -> None:
        self.channel.put(("noted", task.id, slot, Failure.of(error)))

    def request(
        self,
        op: str,
        args: tuple[Any, ...],
        callback: Callable[[Any], None],
        task: Task | None = None,
    ) -> None:
        self._callbacks[self._ask(op, args, task)] = callback

    def call(self, op: str, args: tuple[Any, ...], task: Any = None) -> Any:
        token, began = self._ask(op, args, task), time.monotonic()
        self.flush()
        answer = None
        while answer is None:
            wait([self.channel], None)
            for message in self.channel.receive():
                if message[0] == "reply" and message[1] == token:
                    answer = message
                else:
                    self.inbox.append(message)
            # Waiting for storage is not freezing. The I/O process pings us to show that.
            MARK.pack_into(self._marks, 0, *MARK.unpack_from(self._marks)[:2], time.monotonic())
        self.waited += time.monotonic() - began
        value = self._open(*answer[1:])
        if isinstance(value, BaseException):
            raise value
        return value

    def deliver(self, token: int, value: Any, place: tuple[int, int] | None) -> None:
        self._callbacks.pop(token)(self._open(token, value, place))

    def _ask(self, op: str, args: tuple[Any, ...], task: Task | None) -> int:
        token = next(self._tokens)
        self.post(("request", token, op, args, task and task.id))
        return token

    def _open(self, token: int, value: Any, place: tuple[int, int] | None) -> Any:
        if place is None:
            return value
        data = self.arena.view[place[0] : place[0] + place[1]].tobytes()
        self._copied.append(token)
        return (data, *value)


def _turn(message: Message) -> int:
    return int(message[1]) if message[0] == "reply" else -1
