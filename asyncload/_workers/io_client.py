"""A worker's way to the I/O process, and through it to the cache and the storage."""

import itertools
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from asyncload._ipc import protocol
from asyncload._ipc.arena import NO_TASK, Arena
from asyncload._ipc.channel import Channel, wait
from asyncload._ipc.protocol import Answers, DecodeTask, GrowOutput, Message, Reply, StorageCall

_SILENCE = 2.0  # seconds
_MAX_ACCOUNTS = 64  # more would be one for each request, and are left to their library


class FileData(NamedTuple):
    """The answer to `ReadFile`. A file over its `max_size` has a size and no data."""

    data: bytes | None
    size: int
    version: str | None


class PageData(NamedTuple):
    """The answer to `ReadPages`."""

    data: bytes
    file_size: int
    version: str | None
    seconds: float


class IOClient:
    """The inbox, requests and heartbeat of a worker. Any thread may `call`, `post` and `use`."""

    settings: protocol.Settings

    def __init__(self, channel: Channel, arena: Arena, slot: int | None, *, inline: bool) -> None:
        """`slot` is that of the heartbeat, if anyone watches it."""
        self.channel = channel
        self.arena = arena
        self.inline = inline  # this is the training process
        self.pid = os.getpid()  # a process that user code forks inherits this, and must not use it
        self.classes: list[Any] = []  # those that came from the training process
        self.inbox: deque[Message] = deque()
        self.task: int | None = None  # the one in hand,
        self.run: int | None = None  # and its run
        self.urgent = False  # a message that holds up other work is yet to be sent
        self.waited = 0.0  # seconds spent in `call`, in all
        self._waited_until = 0.0
        # A worker is ended with a frozen I/O process. The trainer must see to that itself.
        self.on_silence: Callable[[], None] | None = None
        self._slot = slot
        self._tokens = itertools.count()
        self._callbacks: dict[int, tuple[int, Callable[[Any], None]]] = {}  # with their tasks
        self._copied: list[int] = []  # replies whose memory is to be given back at the next flush
        self._warned: set[str] = set()
        self._accounts: dict[str, str] = {}  # the id that each name has now
        # The lock guards the channel. One thread at a time listens, without it, for all of them.
        self._lock = threading.Condition()
        self._listening = False
        self._arrived: list[Message] = []  # for the inbox, which is the main loop's own
        self._replies: dict[int, Reply | None] = {}  # to each `call` in progress, by token
        self._forgotten: set[int] = set()

    def beat(self, task: int = NO_TASK, place_in_task: int = 0) -> None:
        """Show progress, and name the sample that is running in case it crashes the worker."""
        if self._slot is not None:
            self.arena.beat(self._slot, task, place_in_task)

    def run_user_code(
        self,
        work: Callable[[Any, int], Any],
        describe: Callable[[BaseException], Any],
        task: Any,
        place: int,
        once: bool = False,
    ) -> Any:
        """Return `work(task, place)`, or `describe(error)`. Every task runs user code through this.

        The heartbeat names the place first, so that a crash is charged to it. Unless `once`, work
        that is the first to import torch runs again, as torch was not there for it to seed. In the
        training process, Ctrl-C and `sys.exit` are not a sample's failure, and are raised.
        """
        self.beat(task.id, place)
        try:
            seeded = once or "torch" in sys.modules
            result = work(task, place)
            return result if seeded or "torch" not in sys.modules else work(task, place)
        except BaseException as error:
            if self.inline and isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            return describe(error)

    def payloads(self, task: DecodeTask, place_in_task: int) -> list[bytes]:
        """The files that were read for a sample."""
        view, (offsets, sizes, ends) = self.arena.view, task.inputs
        files = range(ends[place_in_task], ends[place_in_task + 1])
        return [view[offsets[n] : offsets[n] + sizes[n]].tobytes() for n in files]

    def receive(self, *, block: bool = False) -> None:
        """Add what has arrived to the inbox. With `block`, wait until that is something.

        New tasks go ahead of replies, so that their reads run while those are worked on. Replies
        go oldest task first, so that few tasks are part done and holding results.
        """
        with self._lock:
            if block:
                self._listen_until(lambda: self._arrived)
            elif not self._listening:
                self._read()
        self.gather()

    def gather(self) -> None:
        """Add to the inbox what has been read from the channel, as during a `call`."""
        with self._lock:
            messages, self._arrived = self._arrived, []
        if messages:
            self.inbox = deque(sorted([*self.inbox, *messages], key=self._inbox_order))

    def post(self, message: protocol.FromWorker) -> None:
        """Queue a message that something is waiting for."""
        with self._lock:
            self.channel.put(message)
            self.urgent = True

    def flush(self) -> None:
        with self._lock:
            self.urgent = False
            if self._copied:
                self.channel.put(protocol.Copied(self._copied))
                self._copied = []
            while not self.channel.flush():
                self._wait(select.POLLOUT)

    def use(self, name: str, account_id: str, account: Any) -> bool:
        """Make sure that the I/O process knows a client's account. False if there are too many."""
        with self._lock:
            if name not in self._accounts and len(self._accounts) >= _MAX_ACCOUNTS:
                return False
            if self._accounts.get(name) != account_id:
                self._accounts[name] = account_id
                self.post(protocol.UseAccount(name, account_id, account))
        return True

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.post(protocol.Warn(text))

    def note_swallowed(self, task: int, place_in_task: int, error: BaseException) -> None:
        """Report a read error that user code caught."""
        self.post(protocol.Swallowed(task, place_in_task, protocol.Failure.of(error)))

    def request(self, call: StorageCall, callback: Callable[[Any], None], task: int) -> None:
        """Return at once. The worker's loop later gives `callback` the answer or the exception."""
        self._callbacks[self._ask(call, task)] = task, callback

    def deliver(self, reply: Reply) -> None:
        """Run the callback of a `request`."""
        _, callback = self._callbacks.pop(reply.token)
        callback(self._copy_out(reply))

    def call(self, call: StorageCall | GrowOutput, task: int | None = None) -> Any:
        """Block, then return the answer or raise."""
        return self.answer(self.ask(call, task))

    def ask(self, call: StorageCall | GrowOutput, task: int | None = None) -> int:
        """Begin a call. The token that it returns must be given to `answer` or to `forget`."""
        with self._lock:
            self._replies[token := self._ask(call, task)] = None
        return token

    def has_answer(self, token: int) -> bool:
        if not self._replies[token]:
            with self._lock:
                if not self._listening:
                    self._read()
        return self._replies[token] is not None

    def forget(self, token: int) -> None:
        with self._lock:
            if reply := self._replies.pop(token):
                self._give_back(reply)
            else:
                self._forgotten.add(token)

    def answer(self, token: int, ready: Answers | None = None) -> Any:
        """Block until a call has its answer, then return that or raise.

        Any other answers for its task that come with it are added to `ready`.
        """
        with self._lock:
            began = time.monotonic()
            self.flush()
            self._listen_until(lambda: self._replies[token], beating=True)
            reply = self._replies.pop(token)
            assert reply
            # Several threads' waits count once.
            self.waited += (now := time.monotonic()) - max(began, self._waited_until)
            self._waited_until = now
            value = self._copy_out(reply)
        if reply.more and ready is not None:
            ready.update(reply.more)
        if isinstance(value, BaseException):
            raise value
        return value

    def open(self, answer: Any) -> Any:
        """An answer as its caller wants it, with its bytes copied out of the arena."""
        if type(answer) is protocol.SharedFile:
            offset, size, version = answer
            return FileData(self.arena.view[offset : offset + size].tobytes(), size, version)
        if type(answer) is protocol.SharedPages:
            data = self.arena.view[answer.offset : answer.offset + answer.size].tobytes()
            return PageData(data, answer.file_size, answer.version, answer.seconds)
        return FileData(None, *answer) if type(answer) is protocol.TooLarge else answer

    def _listen_until(self, done: Callable[[], object], *, beating: bool = False) -> None:
        """The lock must be held, once."""
        while not done():
            if self._listening:
                self._lock.wait()
            else:
                self._listening = True
                self._lock.release()
                try:
                    self._wait(select.POLLIN)
                finally:
                    self._lock.acquire()
                    self._listening = False
                    self._lock.notify_all()
                self._read()
            if beating and self._slot is not None:  # waiting is not freezing; pings wake us
                last = self.arena.heartbeat(self._slot)
                self.beat(last.task, last.place_in_task)

    def _read(self) -> None:
        for message in self.channel.receive():
            if type(message) is Reply and message.token in self._replies:
                self._replies[message.token] = message
            elif type(message) is Reply and message.token in self._forgotten:
                self._forgotten.remove(message.token)
                self._give_back(message)
            else:
                self._arrived.append(message)

    def _wait(self, event: int) -> None:
        while not wait([self.channel], _SILENCE if self.on_silence else None, event):
            assert self.on_silence
            self.on_silence()

    def _ask(self, call: StorageCall | GrowOutput, task: int | None) -> int:
        token = next(self._tokens)
        self.post(protocol.Request(token, task, call))
        return token

    def _copy_out(self, reply: Reply) -> Any:
        value = self.open(reply.value)
        self._give_back(reply)
        return value

    def _give_back(self, reply: Reply) -> None:
        if type(reply.value) in (protocol.SharedFile, protocol.SharedPages):
            with self._lock:
                self._copied.append(reply.token)

    def _inbox_order(self, message: Message) -> int:
        if type(message) is Reply:
            return self._callbacks[message.token][0]
        return -2 if type(message) is protocol.Quit else -1


_current: IOClient | None = None


def current_client() -> IOClient | None:
    """That of this process if it is a worker, else `None`."""
    return _current


def set_current_client(client: IOClient) -> None:
    global _current
    _current = client
