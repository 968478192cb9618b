"""The worker processes, as the I/O process sees them: starting, watching and replacing."""

import asyncio
import contextlib
import functools
import itertools
import os
import signal
import socket
from time import monotonic
from typing import Any, Protocol

from asyncload._ipc.arena import MARK, MARK_STRIDE, Arena, Block
from asyncload._ipc.lifetime import describe_exit
from asyncload._ipc.messages import Failure, Traits
from asyncload._pipeline.link import Link
from asyncload._pipeline.sizing import Sizing

_LEAST_START_SECONDS = 60.0  # importing torch on a busy cluster can outlast a short timeout


class Member:
    """A worker, or their parent."""

    link: Link

    def __init__(self, slot: int, number: int) -> None:
        self.slot = slot  # its place among the marks, held until the process has ended
        self.number = number  # its id for the user
        self.pid: int | None = None
        self.ready = False
        self.retired = False
        self.frozen = False
        self.tasks: dict[int, Any] = {}
        self.samples = 0  # in those tasks
        self.lent: dict[int, Block] = {}  # bytes that it has yet to copy, by request
        self.requests = 0  # not yet answered
        self.active_at = monotonic()  # when it last went from idle to having work


class Listener(Protocol):
    def heard(self, member: Member, kind: str, *args: Any) -> None: ...
    def lost(self, member: Member, how: str, task: int, slot: int) -> None: ...
    def loaded(self, generation: int, traits: Traits) -> None: ...
    def broken(self, failure: Failure, generation: int | None) -> None: ...
    def wake(self) -> None: ...


class Pool:
    listener: Listener

    def __init__(self, sock: socket.socket, arena: Arena, sizing: Sizing, timeout: float) -> None:
        """`sock` leads to the workers' parent, or with no workers to the training process."""
        self.sizing = sizing
        self.inline = sizing.wanted == 0
        self.workers: list[Member] = []  # those that can take a task
        self.traits: Traits | None = None
        self.started_at = 0.0
        self.restarts = 0
        self._arena = arena
        self._timeout = timeout
        self._members: dict[int, Member] = {}
        self._generation = -1
        self._seed = 0
        self._failed_starts = 0
        self._loading = False
        self._watching = False
        self._parent = Member(0, 0)
        self._parent.link = Link(sock, self._from_parent, self._parent_gone)

    def load(self, generation: int, seed: int, context: tuple[Any, ...], fd: int | None) -> None:
        """Have the user's code loaded, and replace all workers with ones that hold it."""
        self._generation, self._seed, self.traits = generation, seed, None
        self.started_at = 0.0
        if self.inline:
            return
        for member in self._members.values():
            self._retire(member)
        self._loading, self._parent.active_at = True, monotonic()
        self._parent.link.send(("load", generation, *context), fd)
        self.watch()

    def grow(self) -> None:
        if not self.traits or self.inline or len(self.workers) >= self.sizing.wanted:
            return
        numbers = {member.number for member in self._members.values() if not member.retired}
        for number in set(range(self.sizing.wanted)) - numbers:
            slot = next(slot for slot in itertools.count() if slot not in self._members)
            member = self._members[slot] = Member(slot, number)
            ours, theirs = socket.socketpair()
            member.link = Link(
                ours,
                functools.partial(self._from_worker, member),
                functools.partial(self._withdraw, member),
            )
            message = ("fork", slot, number, self.sizing.most, self._seed)
            self._parent.link.send(message, theirs.detach())
            self.watch()

    def watch(self) -> None:
        """Keep deadlines from now until nothing is running. An idle pool sets no timer."""
        if not self._watching and not self.inline:
            self._watching = True
            asyncio.get_running_loop().call_later(min(1.0, self._timeout / 4), self._check)

    def close(self) -> None:
        self._parent.link.close()

    def mark(self, member: Member) -> tuple[int, int, float]:
        return MARK.unpack_from(self._arena.view, member.slot * MARK_STRIDE)

    def _from_parent(self, kind: str, *args: Any) -> None:
        self._parent.active_at = monotonic()
        if kind == "loaded":
            if args[0] == self._generation:
                self._loading, self.traits = False, args[1]
                self.listener.loaded(*args)
                self.grow()
        elif kind == "broken":
            if args[0] == self._generation:
                self._break(args[1])
        elif kind == "forked":
            member = self._members[args[0]]
            member.pid = args[1]
            if member.retired:
                self._retire(member)
        elif kind == "exited":
            self._exited(self._members.pop(args[0]), args[1])
        else:
            self._from_worker(self._parent, kind, *args)

    def _break(self, failure: Failure) -> None:
        self._loading, self.traits = False, None
        self.listener.broken(failure, self._generation)

    def _parent_gone(self) -> None:
        os._exit(1)  # the trainer starts everything again, from its cursor

    def _from_worker(self, member: Member, kind: str, *args: Any) -> None:
        if kind == "ready":
            member.ready, self._failed_starts = True, 0
            self.started_at = self.started_at or monotonic()
            if not member.retired and member not in self.workers:
                self.workers.append(member)
            self.listener.wake()
        elif kind == "broken":
            if not member.retired:
                self._break(args[0])
        else:
            self.listener.heard(member, kind, *args)

    def _withdraw(self, member: Member) -> None:
        if member in self.workers:
            self.workers.remove(member)

    def _retire(self, member: Member) -> None:
        member.retired = True
        self._kill(member)

    def _kill(self, member: Member) -> None:
        self._withdraw(member)
        if member.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(member.pid, signal.SIGKILL)

    def _exited(self, member: Member, code: int) -> None:
        """Only now is it certain that the worker will write no more to its blocks."""
        if not member.link.closed:
            member.link.read()
        member.link.close()
        self._withdraw(member)
        how = f"made no progress for {self._timeout:g} s" if member.frozen else describe_exit(code)
        if member.frozen and self.traits and self.traits.stall_advice:
            how += f". {self.traits.stall_advice}"
        self.listener.lost(member, how, *self.mark(member)[:2])
        if member.retired:
            return
        self.restarts += 1
        self._failed_starts += not member.ready
        if self._failed_starts >= 2 + self.sizing.wanted or (member.frozen and not member.ready):
            self._break(Failure("starting a worker", f"the process {how}"))
        self.grow()

    def _check(self) -> None:
        self._watching, now = False, monotonic()
        to_start = max(self._timeout, _LEAST_START_SECONDS)
        parent = self._parent
        if self._loading and not parent.requests and now - parent.active_at > to_start:
            self._break(Failure("loading your code", f"no progress for {to_start:g} s"))
        for member in self._members.values():
            if member.retired or (member.ready and not member.tasks):
                continue
            self.watch()
            quiet = now - max(member.active_at, self.mark(member)[2])
            limit = self._timeout if member.ready else to_start
            if quiet > limit + to_start:
                self._parent_gone()  # it neither forks nor reports the exit
            elif quiet > limit:
                member.frozen = True
                self._kill(member)
            elif quiet > limit / 4 and member.requests:
                member.link.send(("ping",))  # one that only waits for a read renews its mark
        if self._loading:
            self.watch()
