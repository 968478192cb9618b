"""Small pickled messages, and descriptors, over a Unix socket."""

import array
import io
import os
import pickle
import select
import socket
import struct
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

from asyncload._ipc.protocol import Message


class _Pollable(Protocol):
    def fileno(self) -> int: ...


_File = TypeVar("_File", bound=int | _Pollable)

_LENGTH = struct.Struct("Q")
_ROOM_FOR_FDS = socket.CMSG_LEN(8 * struct.calcsize("i"))
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # the user may have restored SIGPIPE's default
_TICK = 0.25  # seconds: the most that one suspension of the process can take from a deadline
# macOS may shut a socket down while only a message on its way refers to it. So there the sender
# keeps each descriptor open until the receiver has closed the *receipt*, a pipe that goes with it.
_AWAITS_RECEIPT = sys.platform == "darwin"

_unreceived: set[io.FileIO] = set()  # those descriptors, and our ends of their receipts


class Closed(Exception):
    """The other process is gone, or has stopped listening."""


class Channel:
    """One end of a socket for messages. What the socket will not take waits here for `flush`."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.set_inheritable(False)
        self.socket = sock
        self.fds: deque[int] = deque()  # received, in the order of the messages that carry them
        self._incoming = bytearray()
        self._queued: list[Message] = []  # pickled together, they share class names
        self._outgoing = bytearray()
        self._outgoing_fds: list[int] = []

    def fileno(self) -> int:
        return self.socket.fileno()

    def put(self, message: Message, *fds: int | None) -> None:
        """Queue a message. The channel takes over `fds`."""
        self._queued.append(message)
        for fd in fds:
            if fd is not None:
                self._outgoing_fds += [fd, _keep_until_received(fd)] if _AWAITS_RECEIPT else [fd]

    def flush(self) -> bool:
        """Send what fits now, and say whether that was all."""
        if self._queued:
            data, self._queued = pickle.dumps(self._queued, 5), []
            self._outgoing += _LENGTH.pack(len(data)) + data
        try:
            while self._outgoing:
                if fds := self._outgoing_fds[:8]:
                    # `socket.send_fds` ignores its flags.
                    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds)
                    sent = self.socket.sendmsg([self._outgoing[:1]], [rights], NO_SIGPIPE)
                    del self._outgoing_fds[:8]
                    for fd in fds:
                        os.close(fd)
                else:
                    sent = self.socket.send(self._outgoing, NO_SIGPIPE)
                del self._outgoing[:sent]
        except BlockingIOError:
            return False
        except OSError as error:
            raise Closed from error
        return True

    def send(self, message: Message, fd: int | None = None, timeout: float | None = None) -> None:
        self.put(message, fd)
        self.send_all(timeout)

    def send_all(self, timeout: float | None = None) -> None:
        """Send all that is queued. `Closed` if the other side takes none of it for `timeout`."""
        while not self.flush():
            if not wait([self], timeout, select.POLLOUT):
                raise Closed

    def receive(self) -> list[Message]:
        """The whole messages that have arrived, without waiting."""
        try:
            data, attached, _, _ = self.socket.recvmsg(1 << 16, _ROOM_FOR_FDS)
        except BlockingIOError:
            return []
        except OSError as error:
            raise Closed from error
        if not data:
            raise Closed
        for _, _, rights in attached:
            fds = memoryview(rights).cast("i")
            if _AWAITS_RECEIPT:
                for receipt in fds[1::2]:
                    os.close(receipt)
                fds = fds[::2]
            self.fds += fds
        buffer = self._incoming
        buffer += data
        messages: list[Message] = []
        at = 0
        while at + _LENGTH.size <= len(buffer):
            stop = at + _LENGTH.size + _LENGTH.unpack_from(buffer, at)[0]
            if stop > len(buffer):
                break
            messages += pickle.loads(buffer[at + _LENGTH.size : stop])
            at = stop
        del buffer[:at]
        return messages

    def close(self) -> None:
        self.socket.close()
        while self.fds:
            os.close(self.fds.pop())
        while self._outgoing_fds:
            os.close(self._outgoing_fds.pop())


def _keep_until_received(fd: int) -> int:
    """Keep a copy of `fd` until the receipt that this returns is closed, as at a receiver's end."""
    reading, receipt = os.pipe()
    files = io.FileIO(reading), io.FileIO(os.dup(fd))
    _unreceived.update(files)

    def close_on_receipt() -> None:
        files[0].read(1)
        for file in files:
            file.close()
        _unreceived.difference_update(files)

    threading.Thread(target=close_on_receipt, name="asyncload-receipt", daemon=True).start()
    return receipt


def _in_child() -> None:
    while _unreceived:
        _unreceived.pop().close()


os.register_at_fork(after_in_child=_in_child)


def _ticks(seconds: float) -> Iterator[float]:
    """Split a wait into short ones, so that time spent suspended does not count against it."""
    while seconds > _TICK:
        seconds -= _TICK
        yield _TICK
    yield seconds


def acquire(lock: Any, timeout: float) -> bool:
    """Take a lock, unless `timeout` seconds of this process running pass first."""
    return lock.acquire(False) or any(lock.acquire(timeout=tick) for tick in _ticks(timeout))


def wait(files: list[_File], timeout: float | None, event: int = select.POLLIN) -> list[_File]:
    """The files that are ready, once one is or this process has run for `timeout` seconds."""
    for seconds in (None,) if timeout is None else _ticks(timeout):
        poll, by_fd = select.poll(), {}  # `select.select` cannot take descriptors above 1023
        for file in files:
            fd = file if isinstance(file, int) else file.fileno()
            if fd < 0:  # closed by another thread, as the caller is about to find
                return [file]
            poll.register(fd, event)
            by_fd[fd] = file
        if ready := poll.poll(None if seconds is None else seconds * 1000):
            return [by_fd[fd] for fd, _ in ready]
    return []
