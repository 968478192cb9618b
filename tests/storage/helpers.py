import asyncio
import contextlib
import functools
import random

import pytest
import uvloop

from asyncload._storage.base import Read, StorageError
from asyncload._storage.router import Storage


def on_loop(test):
    """Run an async test on uvloop. An error that only the loop would have logged fails it."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        logged = []
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: logged.append(context))
            runner.run(test(*args, **kwargs))
        assert not logged

    return run


@contextlib.asynccontextmanager
async def opened(options=None, timeout=60):
    storage = Storage(options, timeout=timeout)
    try:
        yield storage
    finally:
        await storage.close()


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


class Blocks:
    """An allocator that knows which blocks are alive, and whether a dead one was written to."""

    def __init__(self):
        self.all = []

    def __call__(self, size):
        self.all.append(Block(size))
        return self.all[-1]

    @property
    def alive(self):
        assert all(block.references >= 0 for block in self.all)
        assert not any(any(block.view) for block in self.all if not block.references)
        return sum(block.references > 0 for block in self.all)


class Block:
    def __init__(self, size):
        self.view, self.references = memoryview(bytearray(size)), 1

    def retain(self):
        self.references += 1

    def release(self):
        self.references -= 1
        if not self.references:
            self.view[:] = bytes(len(self.view))


async def fetch(storage, url, *args, **kwargs):
    read = Read(str(url), *args, **kwargs)
    await storage.read(read)
    return bytes(read.buffer.view)


async def refusal(storage, url, *args, **kwargs):
    blocks = Blocks()
    read = Read(str(url), *args, allocate=blocks, **kwargs)
    with pytest.raises(StorageError) as caught:
        await storage.read(read)
    assert read.buffer is None
    assert blocks.alive == 0
    return caught.value


async def listed(storage, url, recursive=True, **how):
    pages = storage.list(str(url), recursive=recursive, **how)
    return sorted([info async for page in pages for info in page])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)
