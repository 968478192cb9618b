"""Run the steps of a listing concurrently. Each gives a page and more steps."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

from asyncload._storage.base import Info

Step = TypeVar("Step")


async def fan_out(
    first: Step, take: Callable[[Step], Awaitable[tuple[list[Info], Iterable[Step]]]], width: int
) -> AsyncIterator[list[Info]]:
    """Yield the pages of `first` and of the steps that follow from it, `width` at a time.

    The first failure, or closing the iterator, cancels the steps in flight.
    """
    waiting = [first]
    running: set[asyncio.Future[tuple[list[Info], Iterable[Step]]]] = set()
    done: asyncio.Queue[asyncio.Future[tuple[list[Info], Iterable[Step]]]] = asyncio.Queue()
    try:
        while waiting or running:
            while waiting and len(running) < width:
                task = asyncio.ensure_future(take(waiting.pop()))
                task.add_done_callback(done.put_nowait)
                running.add(task)
            finished = await done.get()
            running.remove(finished)
            page, more = finished.result()
            waiting += more
            if page:
                yield page
    finally:
        for unfinished in running:
            unfinished.cancel()
        await asyncio.gather(*running, return_exceptions=True)
