"""Entries on their way to disk: who has claimed each, and the queue that a thread writes from."""

import asyncio
import contextlib
import math
import os
import time
from functools import partial

from asyncload._cache.directory import CacheDir
from asyncload._cache.handles import Handle
from asyncload._cache.layout import CacheEntry
from asyncload._cache.store import Cache
from asyncload._storage.base import ReadBuffer
from asyncload._storage.context import Context

MAX_BYTES = 256 << 20
_ENTRY_BYTES = 1024  # what an entry costs in memory besides its payload
MAX_ENTRIES = MAX_BYTES // _ENTRY_BYTES + 1
_BATCH_BYTES = 16 << 20
_GATHER_SECONDS = 0.05  # each batch costs some thirty system calls, and each of those the GIL
_GATHERS_ALONE = 3  # with no other process waiting for them

_Write = tuple[list[CacheEntry], ReadBuffer, bytes | None, int]  # and the claim, and the cost

_CLAIM_FILES = 8  # the kernel searches a file's locks one by one
# Bytes of the first file that are locked shared: by every process, and by one that works alone.
_PRESENT, _ALONE = 0, 1 + 2**56
_LOOK_SECONDS = 0.02
_WELCOME_SECONDS = 2.0  # for one that was alone to notice a newcomer; it may have been stopped


class Claims:
    """The keys that this process is fetching, so that others wait for them. For one event loop.

    A claim is a lock on one byte, so it ends when its process does. A process that is alone saves
    those system calls. It watches for company, and then locks the claims that it already has. A
    newcomer claims nothing until it has done so.
    """

    def __init__(self, directories: list[CacheDir]) -> None:
        self.held: dict[bytes, bool] = {}  # whether each is locked
        self._files: list[Handle] = []
        for directory in directories:
            if directory.locks and not self._files:
                with contextlib.suppress(OSError):
                    paths = [
                        os.path.join(directory.path, f"claims{n}") for n in range(_CLAIM_FILES)
                    ]
                    files = [Handle(path, os.O_RDWR | os.O_CREAT, directory.mode) for path in paths]
                    files[0].share(_PRESENT)
                    self._files = files
        self.alone = not self._files
        self._watch: asyncio.TimerHandle | None = None
        self._next_look = 0.0
        self._new_until = time.monotonic() + _WELCOME_SECONDS

    def take(self, key: bytes) -> bool:
        """Claim a key. False if somebody may be fetching it, in this process or another."""
        if key in self.held:
            return False
        try:
            if not (self.alone or self._go_alone()) and (self._is_new() or not self._lock(key)):
                return False
        except OSError:  # a filesystem without locks
            self.close()
        self.held[key] = not self.alone
        return True

    def release(self, key: bytes) -> None:
        if self.held.pop(key, False) and self._files:
            with contextlib.suppress(OSError):
                self._files[key[14] % _CLAIM_FILES].unlock(_byte(key))

    def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        self._files, self.alone = [], True

    def _lock(self, key: bytes) -> bool:
        return self._files[key[14] % _CLAIM_FILES].lock(_byte(key))

    def _has_company(self) -> bool:
        found = self._files[0].held_by_others(_PRESENT)
        self._files[0].share(_PRESENT)  # on some systems, asking drops a lock of our own
        return found

    def _is_new(self) -> bool:
        """Whether another process has yet to notice this one, and so has claims with no locks."""
        if time.monotonic() >= self._new_until or not self._files[0].held_by_others(_ALONE):
            self._new_until = 0.0
        return self._new_until > 0

    def _go_alone(self) -> bool:
        """Stop locking claims if no other process is here. It looks only now and then."""
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            if not self._has_company():
                self._files[0].share(_ALONE)
                self._look_out(is_idle=False)  # for one that came before that lock was there
        return self.alone

    def _look_out(self, *, is_idle: bool) -> None:
        """Stay alone until the next look, or else lock every claim and say so."""
        self.alone = not (is_idle or self._has_company())
        if self.alone:
            self._watch = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look_again)
        else:
            self.held |= {key: self._lock(key) for key, locked in self.held.items() if not locked}
            self._files[0].unlock(_ALONE)

    def _look_again(self) -> None:
        try:
            self._look_out(is_idle=not self.held)
        except OSError:
            self.close()


def _byte(key: bytes) -> int:
    return 1 + int.from_bytes(key[:7], "little")


class WriteQueue:
    """Holds entries, up to `MAX_BYTES`, and hands them to the cache in batches."""

    def __init__(self, cache: Cache, context: Context, claims: Claims) -> None:
        self._cache = cache
        self._context = context
        self._claims = claims
        self._waiting: list[_Write] = []
        self._bytes = 0
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def offer(
        self, entries: list[CacheEntry], buffer: ReadBuffer, size: int, claim: bytes | None
    ) -> bool:
        """Take on views of `buffer` and the claim, unless the disk is too far behind.

        `size` is that of the whole buffer, since any view keeps all of it.
        What is refused is a miss next epoch, and is offered again then.
        """
        if self._closed or self._bytes >= MAX_BYTES:
            return False
        buffer.retain()
        cost = size + _ENTRY_BYTES * len(entries)
        self._waiting.append((entries, buffer, claim, cost))
        self._bytes += cost
        if self._task is None:
            self._task = asyncio.get_running_loop().create_task(self._drain())
        return True

    async def catch_up(self) -> None:
        """Wait until an offer is likely to be taken."""
        while self._bytes >= MAX_BYTES // 4:
            await asyncio.sleep(_GATHER_SECONDS)

    async def close(self, seconds: float) -> None:
        """Write what is waiting for at most `seconds`, and drop the rest."""
        self._closed = True
        task = self._task
        try:
            if task and seconds > 0:
                with contextlib.suppress(TimeoutError):
                    async with self._context.within(seconds):
                        await asyncio.wait([task])
        finally:
            for _, buffer, _, _ in self._waiting:
                buffer.release()
            self._waiting = []
            if task and task.cancel():
                await asyncio.wait([task])

    async def _drain(self) -> None:
        try:
            while self._waiting:
                for _ in range(_GATHERS_ALONE if self._claims.alone else 1):
                    if self._bytes < _BATCH_BYTES and not self._closed:
                        await asyncio.sleep(_GATHER_SECONDS)
                count = size = 0
                for _, _, _, cost in self._waiting:
                    if size >= _BATCH_BYTES:
                        break
                    size += cost
                    count += 1
                batch, self._waiting = self._waiting[:count], self._waiting[count:]
                claims = [claim for _, _, claim, _ in batch if claim]
                try:
                    await self._context.threads.call(partial(_write, self._cache, batch), math.inf)
                finally:
                    self._bytes -= size
                    for claim in claims:
                        self._claims.release(claim)
        finally:
            self._task = None


def _write(cache: Cache, batch: list[_Write]) -> None:
    try:
        cache.add([entry for entries, _, _, _ in batch for entry in entries])
    finally:
        while batch:  # only here, since the thread may outlast the task that waits for it
            batch.pop()[1].release()
