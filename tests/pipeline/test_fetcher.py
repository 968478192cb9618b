import asyncio
import threading

import uvloop

from asyncload._ipc import arena
from asyncload._pipeline.concurrency import Concurrency
from asyncload._pipeline.fetcher import Fetcher, Transfer
from asyncload._report.meter import Meter
from asyncload._storage.base import Read
from asyncload._storage.router import Storage


def test_a_file_read_that_blocks_twice_is_raced_twice_and_its_memory_comes_back(tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    with open(arena.create()) as memory:
        allocator = arena.Allocator(arena.Arena(memory.fileno()))
    tries, answer, meter = [], threading.Event(), Meter()

    def allocate(size):  # on the reading thread, which it holds up as a dead server would
        tries.append(size)
        if len(tries) < 3:
            answer.wait(60)
        return allocator.allocate(size)

    async def main():
        storage, result = Storage(None), asyncio.get_running_loop().create_future()
        fetcher = Fetcher(storage.read, storage.counters, Concurrency(1, 1, float), meter, 4)
        read = Read(str(tmp_path / "file"), allocate=allocate)
        fetcher.submit(Transfer(read, lambda _, outcome: result.set_result(outcome), []), 0)
        fetcher.fill()
        block = (await result).block
        data = bytes(block.view)
        block.release()
        answer.set()
        await storage.close()
        return data

    assert uvloop.run(main()) == b"data"
    assert len(tries) >= 3 and meter.hedges >= 2
    assert allocator.used == 0
