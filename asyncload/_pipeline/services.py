"""Answers the reads, stats and listings that user code asks for from a worker."""

import asyncio
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from asyncload._errors import scrub
from asyncload._ipc.arena import Allocator, Block
from asyncload._pipeline.fetcher import Fetcher, Job
from asyncload._pipeline.pool import Member
from asyncload._report.meter import Meter
from asyncload._storage.base import Backend, Read, StorageError

if TYPE_CHECKING:
    from asyncload._cache.reader import CachedStorage


class _TooLarge(Exception):
    pass


class Services:
    def __init__(
        self,
        storage: Backend,
        cache: "CachedStorage | None",
        fetcher: Fetcher,
        allocator: Allocator,
        meter: Meter,
    ) -> None:
        self._storage = storage
        self._cache = cache
        self._fetcher = fetcher
        self._allocator = allocator
        self._meter = meter
        self._loop = asyncio.get_running_loop()
        self._queries: set[asyncio.Task[None]] = set()

    def read(
        self,
        member: Member,
        token: int,
        args: tuple[Any, ...],
        priority: int,
        count: Callable[[int], None],
    ) -> None:
        """`count` is told how many bytes the worker is given."""
        url, start, length, limit, if_match = args
        member.requests += 1
        read = Read(url, start, length, None, None, if_match, self._allocator.allocate)
        job = Job(read, self._done, (member, token, count))
        if limit is not None and length is None:
            read.allocate = functools.partial(self._allocate_within, job, limit)
        if self._cache and self._cache.read_now(read):
            self._meter.cache_hits += 1
            job.settled = True
            self._done(job, read)
        else:
            self._fetcher.submit(job, priority)

    def query(
        self, member: Member, token: int, op: str, url: str, count: Callable[[int], None]
    ) -> None:
        member.requests += 1
        task = asyncio.create_task(self._query(member, token, op, url))
        task.add_done_callback(lambda _: count(0))
        self._queries.add(task)
        task.add_done_callback(self._queries.discard)

    async def _query(self, member: Member, token: int, op: str, url: str) -> None:
        value: Any
        try:
            if op == "stat":
                value = await self._storage.stat(url)
            else:
                pages = self._storage.list(url, recursive=False)
                value = [info async for page in pages for info in page]
        except StorageError as error:
            value = error
        except Exception as error:
            value = StorageError("other", url, scrub(f"{type(error).__name__}: {error}"))
        self._reply(member, token, value, None)

    def _allocate_within(self, job: Job, limit: int, size: int) -> Block:
        """The size is first known here, perhaps on a reading thread."""
        if size <= limit:
            return self._allocator.allocate(size)
        self._loop.call_soon_threadsafe(self._refuse, job, size)
        job.about = (*job.about[:3], size)
        raise _TooLarge

    def _refuse(self, job: Job, size: int) -> None:
        if not job.settled:
            self._fetcher.cancel(job)
            self._fetcher.fill()
            self._reply(job.about[0], job.about[1], (None, size, None), None)

    def _done(self, job: Job, outcome: Read | StorageError) -> None:
        member, token, count, *too_large = job.about
        job.read.allocate = self._allocator.allocate  # breaks the cycle through the job
        if isinstance(outcome, StorageError):
            self._reply(member, token, (None, too_large[0], None) if too_large else outcome, None)
            return
        block: Any = outcome.block
        if member.link.closed:
            block.release()
            return
        member.lent[token] = block
        count(block.size)
        size = block.size if outcome.length is None and not outcome.start else None
        self._reply(member, token, (size, outcome.version), (block.offset, block.size))

    def _reply(self, member: Member, token: int, value: Any, place: Any) -> None:
        member.requests -= 1
        member.link.send(("reply", token, value, place))
