import asyncio
import threading

import pytest
import uvloop

from asyncload._ipc import arena
from asyncload._pipeline.fetcher import Concurrency, Fetcher, Transfer
from asyncload._report.meter import Meter
from asyncload._storage.base import Counters, HeapBuffer, Read, StorageError
from asyncload._storage.router import Storage


def test_a_file_read_that_blocks_twice_is_hedged_twice_and_its_memory_comes_back(tmp_path):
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
        fetcher = Fetcher(storage.read, storage.counters, Concurrency(1, 1), meter, 4)
        read = Read(str(tmp_path / "file"), allocate=allocate)
        fetcher.submit(Transfer(read, lambda _, outcome: result.set_result(outcome), []), 0)
        fetcher.fill()
        block = (await result).buffer
        data = bytes(block.view)
        block.release()
        answer.set()
        await storage.close()
        return data

    assert uvloop.run(main()) == b"data"
    assert len(tries) >= 3 and meter.hedges >= 2
    assert allocator.used == 0


def fetch(read, done=None):
    """One transfer's outcome, or what reaches the loop's exception handler, and the hedges."""

    async def main():
        loop = asyncio.get_running_loop()
        result, meter = loop.create_future(), Meter()
        loop.set_exception_handler(lambda _, context: result.set_result(context["exception"]))
        fetcher = Fetcher(read, Counters(), Concurrency(1, 1), meter, 4)
        for _ in range(8):  # so that a read is late after 20 ms
            fetcher._hedging.record(1, 0.001)
        ended = done or (lambda _, outcome: result.set_result(outcome))
        fetcher.submit(Transfer(Read("file"), ended, None), 0)
        fetcher.fill()
        return await asyncio.wait_for(result, 30), meter.hedges

    return uvloop.run(main())


@pytest.mark.parametrize("hedge_fails", [False, True])
@pytest.mark.parametrize("both_fail", [False, True])
def test_a_lane_that_fails_leaves_its_twin_to_finish(hedge_fails, both_fail):
    hedged, failed = asyncio.Event(), asyncio.Event()

    async def read(read):
        if read.is_hedge:
            hedged.set()
        await hedged.wait()
        if read.is_hedge == hedge_fails:
            failed.set()
            raise StorageError("unavailable", read.url, "first")
        await failed.wait()
        await asyncio.sleep(0.1)  # late enough to be hedged again
        if both_fail:
            raise StorageError("other", read.url, "second")
        read.buffer, read.version = HeapBuffer(1), "whole"
        read.buffer.size = 1

    outcome, hedges = fetch(read)
    assert outcome.reason == "first" if both_fail else outcome.version == "whole"
    assert hedges == 1


def test_a_bug_in_a_lane_is_reported_at_once():
    async def read(read):
        pass

    assert type(fetch(read, lambda *_: 1 / 0)[0]) is ZeroDivisionError


def test_a_cancellation_that_leaks_from_a_backend_fails_the_read():
    async def read(read):
        raise asyncio.CancelledError

    assert "CancelledError" in fetch(read)[0].reason


def test_reads_in_flight_rise_gradually_only_the_first_time():
    async def main():
        fetcher = Fetcher(lambda _: asyncio.Future(), Counters(), Concurrency(9, 9), None, 0)
        turns = []
        for _ in range(2):
            transfers = [Transfer(Read("file"), None, None) for _ in range(20)]
            for transfer in transfers:
                fetcher.submit(transfer, 0)
            turns.append(len(list(iter(fetcher.fill, False))) + 1)
            assert sum(len(transfer.lanes) for transfer in transfers) == 9
            for transfer in transfers:
                fetcher.cancel(transfer)
        return turns

    assert uvloop.run(main()) == [5, 1]


def test_checks_take_over_the_places_of_reads_as_those_end():
    async def main():
        reads, checks = fetchers = [
            Fetcher(lambda _: asyncio.Future(), Counters(), Concurrency(64, 64), None, 0)
            for _ in range(2)
        ]
        reads.share_with(checks)
        queued = {each: [Transfer(Read("f"), None, None) for _ in range(200)] for each in fetchers}

        def in_flight(ending=(), of=None):
            for transfer in ending:
                of.cancel(transfer)
            for fetcher in checks, reads:
                list(iter(fetcher.fill, False))
            return [sum(len(transfer.lanes) for transfer in queued[each]) for each in fetchers]

        for fetcher, expected in (reads, [64, 0]), (checks, [64, 8]):
            for transfer in queued[fetcher]:
                fetcher.submit(transfer, 0)
            assert in_flight() == expected
        assert in_flight(queued[reads][:30], reads) == [34, 30]
        assert in_flight(queued[reads][:60], reads) == [8, 60]
        assert in_flight(queued[checks], checks) == [64, 0]

    uvloop.run(main())


def test_reads_and_checks_together_open_few_connections_in_a_turn():
    async def main():
        reads, checks = fetchers = [
            Fetcher(lambda _: asyncio.Future(), Counters(), Concurrency(500, 500), None, 0)
            for _ in range(2)
        ]
        reads.share_with(checks)

        def queue(fetcher):
            transfers = [Transfer(Read("f"), None, None) for _ in range(100)]
            for transfer in transfers:
                fetcher.submit(transfer, 0)
            return transfers

        earlier = queue(reads)
        list(iter(reads.fill, False))
        for transfer in earlier:
            reads.cancel(transfer)
        queued = [queue(fetcher) for fetcher in fetchers]
        checks.fill(), reads.fill()
        return [sum(len(transfer.lanes) for transfer in each) for each in queued]

    assert uvloop.run(main()) == [2, 100]


def test_a_race_ends_when_the_first_try_turns_out_to_be_a_large_file_that_is_flowing():
    racing, cancelled = [], []

    async def read(read):
        if read.is_hedge:
            racing.append(read)
            try:
                await asyncio.Future()
            finally:
                cancelled.append(read)
        while len(racing) < 2:
            await asyncio.sleep(0.001)
        while len(cancelled) < len(racing):
            read.received += 1_000_000
            await asyncio.sleep(0.001)

    outcome, hedges = fetch(read)
    assert not outcome.is_hedge and len(cancelled) == hedges >= 2
