"""Channels driven by the event loop."""

import asyncio
import socket
from collections.abc import Callable

from asyncload._ipc.channel import Channel, Closed, wait
from asyncload._ipc.protocol import Message


class Turns:
    """Runs `turn` once the events that are waiting on the loop have been handled.

    The messages of a turn leave at its end, in one write for each link. A write on a later pass
    of the loop would cost a system call, and a contest with the reading threads for the GIL.
    """

    def __init__(self, turn: Callable[[], None]) -> None:
        self._turn = turn
        self._loop = asyncio.get_running_loop()
        self._due = self._running = False
        self._writes: list[Callable[[], None]] = []

    def wake(self) -> None:
        """Ask for a turn."""
        if not self._due:
            self._due = True
            self._loop.call_soon(self._run)

    def write_at_end(self, write: Callable[[], None]) -> None:
        self._writes.append(write)
        if not self._running:
            self.wake()

    def _run(self) -> None:
        self._due, self._running = False, True
        try:
            self._turn()
        finally:  # or the report of a bug in the turn would never leave
            self._running = False
            writes, self._writes = self._writes, []
            for write in writes:
                write()


class Link:
    """One end of a channel: it calls `on_message` for what arrives, and never blocks to send."""

    def __init__(
        self,
        sock: socket.socket,
        turns: Turns,
        on_message: Callable[[Message], None],
        on_close: Callable[[], None],
    ) -> None:
        self._turns = turns
        self.channel = Channel(sock)
        self.closed = False
        self._on_message = on_message
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._flushing = False
        self._blocked = False
        self._loop.add_reader(sock.fileno(), self.read)

    def send(self, message: Message, fd: int | None = None) -> None:
        self.channel.put(message, fd)
        if self.closed:
            self.channel.close()
        elif not self._flushing:
            self._flushing = True
            self._turns.write_at_end(self._flush)

    def read(self) -> None:
        try:
            messages = self.channel.receive()
        except Closed:
            self.close()
            self._on_close()
            return
        for message in messages:
            if not self.closed:
                self._on_message(message)

    def read_rest(self) -> None:
        """Handle all that a dead process had sent, and close."""
        while not self.closed and wait([self.channel], 0):
            self.read()
        self.close()

    def _flush(self) -> None:
        if self.closed:
            return
        try:
            blocked = not self.channel.flush()
        except Closed:
            blocked = False  # the reader will see the end, after whatever came before it
        if blocked and not self._blocked:
            self._loop.add_writer(self.channel.fileno(), self._flush)
        elif self._blocked and not blocked:
            self._loop.remove_writer(self.channel.fileno())
        self._flushing = self._blocked = blocked

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self.channel.fileno())
            self._loop.remove_writer(self.channel.fileno())
            self.channel.close()
