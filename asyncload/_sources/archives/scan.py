"""Reading a file from front to back without a round trip for each step."""

import asyncio

from asyncload._sources.reader import Remote, check_range

_CHUNK = 4 << 20
_AHEAD = 4
_PEEK = 64 << 10


class Scan:
    """A `Reader` for ever later ranges, which fetches ahead while the gaps between them are short.

    After a gap of over `leap` bytes it fetches only a little, since a request is then cheaper than
    the bytes in between. `close` must follow.
    """

    def __init__(self, remote: Remote, leap: int) -> None:
        self._remote = remote
        self._leap = leap
        self._start = 0
        self._view = memoryview(b"")
        self._position = 0
        self._ahead: dict[int, asyncio.Task[memoryview]] = {}  # by chunk number
        self._tasks: set[asyncio.Task[memoryview]] = set()
        self.size = remote.size

    async def read(self, start: int, length: int) -> bytes | memoryview:
        check_range(self.size, start, length)
        gap, self._position = start - self._position, start + length
        if not self._start <= start < self._start + len(self._view):
            await self._move(start, sparse=start == 0 or gap > self._leap)
        view = self._view[start - self._start : start - self._start + length]
        if len(view) == length:
            return view
        return bytes(view) + await self.read(start + len(view), length - len(view))

    async def _move(self, start: int, sparse: bool) -> None:
        chunk = start // _CHUNK
        for passed in [number for number in self._ahead if number < chunk]:
            self._ahead.pop(passed).cancel()
        if sparse and chunk not in self._ahead:
            self._start, self._view = start, await self._remote.fetch(start, _PEEK)
            return
        if not sparse:
            for number in range(chunk, min(chunk + _AHEAD, -(-self.size // _CHUNK))):
                if number not in self._ahead:
                    task = asyncio.create_task(self._remote.fetch(number * _CHUNK, _CHUNK))
                    self._ahead[number] = task
                    self._tasks.add(task)
                    task.add_done_callback(self._forget)
        self._start, self._view = chunk * _CHUNK, await self._ahead.pop(chunk)

    def _forget(self, task: asyncio.Task[memoryview]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # a chunk that was never needed may fail unheard

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
