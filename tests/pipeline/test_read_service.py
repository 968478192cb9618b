"""The read service, over real files and the lab's server."""

import asyncio

import pytest
import uvloop

from asyncload._cache.checks import Checks
from asyncload._ipc import arena
from asyncload._ipc.protocol import StatFile
from asyncload._pipeline.commands import Answered, ReadDone, ReadFailed, ReadGrew, ReadRequest
from asyncload._pipeline.fetcher import Concurrency, Fetcher
from asyncload._pipeline.read_service import Checker, ReadService
from asyncload._report.meter import Meter
from asyncload._storage.router import Storage


class Reads:
    def __init__(self, storage):
        with open(arena.create()) as memory:
            self.allocator = arena.Allocator(arena.Arena(memory.fileno()))
        self.meter, self._woken = Meter(), asyncio.Event()
        fetcher = Fetcher(storage.read, storage.counters, Concurrency(8, 8), self.meter, 4)
        checks, wake = Checks(storage, None, pytest.fail), self._woken.set
        checker = Checker(storage, checks, Concurrency(8, 8), wake, validate=True)
        self.service = ReadService(
            storage, None, fetcher, checker, self.allocator, self.meter, wake
        )

    async def finish(self, count):
        """The events until this many requests have ended."""
        events = []
        while sum(type(event) is not ReadGrew for event in events) < count:
            self.service.start_queued()
            await self._woken.wait()
            self._woken.clear()
            events += self.service.take_events()
        return events

    def contents(self, done):
        data = [bytes(block.view) for block in done.buffers]
        self.allocator.release(done.buffers)
        return data


@pytest.fixture
def run(s3):
    def with_reads(test):
        async def main():
            storage = Storage(s3.storage_options)
            try:
                await test(reads := Reads(storage))
            finally:
                await storage.close()
            assert reads.allocator.used == 0

        uvloop.run(main())

    return with_reads


def request(key, url, *ranges, priority=0, **options):
    spans = [(url, start, length, None, None, None) for start, length in ranges or [(0, None)]]
    return ReadRequest(key, priority, spans, **options)


def test_one_transfer_serves_several_batches_and_outlives_the_first(run, s3):
    url = s3.put("rows", bytes(range(100)))

    async def test(reads):
        reads.service.submit(
            [
                request("a", url, (0, 10)),
                request("b", url, (10, 10)),
                request("later", url, (5, 3), priority=1),
            ]
        )
        reads.service.start_queued()
        reads.service.cancel(["a", "b"])
        [done] = await reads.finish(1)
        assert (done.key, reads.contents(done)) == ("later", [bytes([5, 6, 7])])

    run(test)
    assert s3.stats()["get"] == 1


def test_bytes_that_are_skipped_are_still_charged(run, s3):
    url = s3.put("shard", bytes(50_000))

    async def test(reads):
        reads.service.submit([request("a", url, (0, 10), (40_000, 10))])
        [done] = await reads.finish(1)
        assert done.size == 40_010 and reads.contents(done) == [bytes(10)] * 2

    run(test)


def test_a_large_file_among_small_ones_is_counted_at_once_with_any_copies(run, s3):
    small, large = s3.put("small", bytes(1000)), s3.put("large", bytes(6_000_000))
    s3.set(latency_ms=0, stream_mbps=8)

    async def test(reads):
        reads.service.submit([request(n, small) for n in range(64)])
        for done in await reads.finish(64):
            reads.contents(done)
        reads.service.submit([request("large", large)])
        *grew, done = await reads.finish(1)
        # Hedges may begin before the reply's head has come. test_fetcher.py has their end.
        assert grew and [e.size for e in grew] == [6_000_000 * n for n in range(1, len(grew) + 1)]
        assert type(done) is ReadDone and len(reads.contents(done)[0]) == 6_000_000

    run(test)


def test_a_file_over_the_limit_gives_only_its_size(run, s3):
    url = s3.put("large", bytes(2000))

    async def test(reads):
        reads.service.submit([request("a", url, max_size=1999)])
        [event] = await reads.finish(1)
        assert type(event) is Answered and event.value.size == 2000

    run(test)


def test_small_whole_files_end_fail_and_are_cancelled_beside_other_requests(run, s3):
    url = s3.put("small", b"data")

    def listed(key, url):
        return ReadRequest(key, 0, [(url, 0, None, 4, None, None)])

    async def test(reads):
        mixed = [listed("a", url), request("b", url, (1, 2)), listed("c", url + "x")]
        reads.service.submit([*mixed, listed("dropped", url)])
        reads.service.start_queued()
        assert reads.service.missing_url("c") == url + "x"
        reads.service.cancel(["dropped"])
        events = {event.key: event for event in await reads.finish(3)}
        assert [reads.contents(events[key]) for key in "ab"] == [[b"data"], [b"at"]]
        assert type(events["c"]) is ReadFailed and events["c"].error.kind == "missing"
        assert reads.service.missing_url("dropped") is None

    run(test)


def test_a_bug_in_a_task_is_reported_at_once(run, s3):
    async def test(reads):
        loop = asyncio.get_running_loop()
        reported = loop.create_future()
        loop.set_exception_handler(lambda _, context: reported.set_result(context["exception"]))
        reads.service._is_wanted = lambda _: 1 / 0
        reads.service.query("a", StatFile(s3.put("file", b"")))
        assert type(await asyncio.wait_for(reported, 30)) is ZeroDivisionError

    run(test)
