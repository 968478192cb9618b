"""Keeps a batch's shared memory the user's for as long as any of it is referenced."""

import os
import weakref
from collections import deque

from asyncload._ipc.arena import Arena, Owner
from asyncload._ipc.channel import wait

_WARM_BATCHES = 8

_everyone: "weakref.WeakSet[Leases]" = weakref.WeakSet()


class Leases:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._pid = os.getpid()
        self._sizes: dict[int, int] = {}  # by offset
        self.owners: weakref.WeakSet[Owner] = weakref.WeakSet()
        self._returned: deque[int] = deque()  # finalizers add to it, at any time on any thread
        self._closed = False
        _everyone.add(self)

    def lend(self, offset: int, size: int) -> memoryview:
        owner = Owner(self._arena.address + offset, size, self._arena)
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


# A forked child shares the batches that were alive at the fork, so they are held for it. It has
# the writing end of a pipe, whose closing tells us that it and its own children are gone.
_forks: dict[int, list[Owner]] = {}
_writing_ends: list[int] = []


def _forget_finished_forks() -> None:
    for fd in list(_forks):
        if wait([fd], 0) and _forks.pop(fd, None) is not None:
            os.close(fd)


def _before_fork() -> None:
    _forget_finished_forks()
    if owners := [owner for leases in _everyone for owner in leases.owners]:
        reading, writing = os.pipe()
        _forks[reading] = owners
        _writing_ends.append(writing)


def _in_parent() -> None:
    while _writing_ends:
        os.close(_writing_ends.pop())


os.register_at_fork(
    before=_before_fork, after_in_parent=_in_parent, after_in_child=_writing_ends.clear
)
