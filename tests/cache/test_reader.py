import asyncio
import contextlib
import itertools
import os
import threading
import tracemalloc

import pytest
import uvloop

from asyncload._cache import checks, directory, layout, write_queue
from asyncload._cache.reader import CachedStorage
from asyncload._storage import router
from asyncload._storage.base import HeapBuffer, Info, Read, StorageError
from asyncload._storage.router import Storage
from tests.cache.helpers import content, flip, home, segments

DATA = content("data", 5000)


class Counted(HeapBuffer):
    live = 0
    lock = threading.Lock()

    def __init__(self, size):
        super().__init__(size)
        self.retain()

    def retain(self):
        with self.lock:
            Counted.live += 1

    def release(self):
        with self.lock:
            Counted.live -= 1


def read_now(cached, read):
    """Complete the read from memory if that can be done, as the read service does."""
    if read.if_none_match is not None or read.pieces:
        return False
    span = read.url, read.start, read.length, read.size, read.listed, read.if_match
    [found] = cached.look_now([span], read.allocate)
    if isinstance(found, tuple):
        (read.buffer, read.version), read.cached = found, True
    else:
        read.absent = found
    return read.buffer is not None


async def get(cached, url, *span, **fields):
    read = Read(url, *span, allocate=Counted)
    for name, value in fields.items():
        setattr(read, name, value)
    if not read_now(cached, read):
        await cached.read(read)
    read.buffer.release()
    return bytes(read.buffer.view), read.cached


@pytest.fixture
def run(s3, open_cache, warned):
    """Run `fn` with some readers of one cache, then check that every block was released."""

    async def main(fn, readers, validate, size):
        async with contextlib.AsyncExitStack() as stack:
            opened = []
            for _ in range(readers):
                storage, cache = Storage(s3.storage_options), open_cache(size)
                opened.append(CachedStorage(storage, cache, validate=validate, warn=warned.append))
                stack.callback(cache.close)
                stack.push_async_callback(storage.close)
                stack.push_async_callback(opened[-1].close, 60)
            return await fn(*opened)

    def run(fn, readers=1, validate=True, size=10**9):
        s3.reset()
        Counted.live = 0
        result = uvloop.run(main(fn, readers, validate, size))
        assert Counted.live == 0
        return result

    return run


def requests(s3):
    stats = s3.stats()
    return stats["get"] + stats["head"]


@pytest.mark.parametrize("size", [0, 5000, 2_000_000])
def test_a_listed_version_costs_no_request(run, s3, warned, size):
    data = content(size, size)
    url = s3.put("a", data)
    version = run(lambda cached: cached.version(url, None))
    assert run(lambda cached: get(cached, url, listed=version)) == (data, False)

    async def twice(cached):
        return [await get(cached, url, listed=version) for _ in range(2)]

    assert run(twice) == [(data, True)] * 2
    assert requests(s3) == 0 and not warned


def test_a_small_hit_needs_no_await(run, s3):
    url = s3.put("a", DATA)

    async def check(cached):
        assert not read_now(cached, Read(url))
        await get(cached, url)
        await get(cached, url)
        read = Read(url)
        assert read_now(cached, read)
        return bytes(read.buffer.view), read.cached, read.version == await cached.version(url, None)

    assert run(check) == (DATA, True, True)
    assert requests(s3) == 1


def test_ranges_of_a_file_share_one_validation(run, s3):
    url = s3.put("a", DATA)

    async def ranges(cached):
        return await asyncio.gather(*(get(cached, url, at, 100) for at in range(0, 5000, 100)))

    run(ranges)
    assert run(ranges) == [(DATA[at : at + 100], True) for at in range(0, 5000, 100)]
    assert requests(s3) == 1 and s3.stats()["bytes"] == 0


def test_an_overwrite_at_the_same_size_is_seen_unless_validation_is_off(run, s3):
    url = s3.put("a", DATA)
    run(lambda cached: get(cached, url))
    s3.put("a", DATA[::-1])
    assert run(lambda cached: get(cached, url), validate=False) == (DATA, True)
    assert requests(s3) == 0
    assert run(lambda cached: get(cached, url)) == (DATA[::-1], False)
    assert requests(s3) == 2  # the check, and the fetch
    assert run(lambda cached: get(cached, url)) == (DATA[::-1], True)


def test_a_file_that_changed_after_the_listing_is_fetched_once(run, s3):
    url = s3.put("a", DATA)

    async def twice(cached):
        return [await get(cached, url, listed="older") for _ in range(2)]

    assert run(twice) == [(DATA, False), (DATA, True)]


def test_a_deleted_file_is_missing_and_a_pinned_one_changed(run, s3):
    url = s3.put("a", DATA)
    version = run(lambda cached: cached.version(url, None))
    run(lambda cached: get(cached, url, 0, 10, if_match=version))
    s3.put("a", DATA[::-1])
    with pytest.raises(StorageError) as caught:
        run(lambda cached: get(cached, url, 0, 10, if_match=version))
    assert caught.value.kind == "changed"
    (s3.root / "data/a").unlink()
    with pytest.raises(StorageError) as caught:
        run(lambda cached: get(cached, url, 0, 10))
    assert caught.value.kind == "missing" and Counted.live == 0


def test_an_empty_range_vouches_for_no_version(run, s3):
    url = s3.put("a", DATA)
    version = run(lambda cached: cached.version(url, None))
    run(lambda cached: get(cached, url, 0, 10, if_match=version))
    s3.put("a", DATA[::-1])

    async def empty_first(cached):
        assert await get(cached, url, 5, 0, if_match=version) == (b"", False)
        await get(cached, url, 0, 10, if_match=version)

    with pytest.raises(StorageError, match="has changed"):
        run(empty_first)


def test_joined_ranges_are_kept_alone_and_joined_again(run, s3):
    url = s3.put("a", DATA)
    run(lambda cached: get(cached, url, 100, 300, pieces=[(100, 50), (150, 50), (350, 50)]))
    assert run(lambda cached: get(cached, url, 350, 50)) == (DATA[350:400], True)
    data, hit = run(lambda cached: get(cached, url, 150, 250, pieces=[(150, 50), (350, 50)]))
    assert hit and (data[:50], data[200:]) == (DATA[150:200], DATA[350:400])
    partly = {"pieces": [(350, 50), (400, 50)]}
    assert run(lambda cached: get(cached, url, 350, 100, **partly)) == (DATA[350:450], False)
    assert run(lambda cached: get(cached, url, 350, 100, **partly)) == (DATA[350:450], True)


def test_joined_ranges_are_kept_again_after_eviction(run, s3, folder):
    url = s3.put("a", DATA)

    def joined(cached):
        return get(cached, url, 0, 100, pieces=[(0, 50), (50, 50)])

    run(joined)
    segments(folder)[0].unlink()
    assert [run(joined) for _ in range(2)] == [(DATA[:100], False), (DATA[:100], True)]


def test_pieces_of_different_versions_are_never_mixed(run, s3):
    url = s3.put("a", DATA)
    run(lambda cached: get(cached, url, 0, 50))
    s3.put("a", DATA[::-1])
    run(lambda cached: get(cached, url, 50, 50))
    joined = run(lambda c: get(c, url, 0, 100, pieces=[(0, 50), (50, 50)]), validate=False)
    assert joined == (DATA[::-1][:100], False)


def test_readers_that_want_the_same_files_fetch_them_once(run, s3):
    files = {s3.put(str(n), content(n)): content(n) for n in range(40)}
    s3.set(latency_ms=50)

    async def together(*readers):
        return await asyncio.gather(*(get(r, url) for r in readers * 2 for url in files))

    assert [data for data, _ in run(together, readers=3)] == list(files.values()) * 6
    assert s3.stats()["bytes"] == 40 * 3000


@pytest.mark.parametrize("end", ["racing", "killed", "stopped", "cancelled"])
def test_waiting_for_another_process_ends(run, s3, spawn, folder, monkeypatch, end):
    url = s3.put("a", DATA)
    monkeypatch.setattr(directory, "claim_timeout", lambda _: 0.1 if end == "stopped" else 1000)
    code = """
import sys, time
from asyncload._cache import layout, store, write_queue
cache = store.Cache([sys.argv[1]], None, print)
mine, other = (write_queue.Claims(cache.directories) for _ in range(2))
print(mine.take(layout.file_key(sys.argv[2], 0, None)), flush=True)
sys.stdin.readline()
"""

    async def wait(cached):
        child = spawn(code, folder, cached.identity(url))
        assert child.stdout.readline() == "True\n"
        read = Read(url)
        read.is_hedge = end == "racing"
        task = asyncio.create_task(cached.read(read))
        if end in ("killed", "cancelled"):
            while not read.waiting:
                await asyncio.sleep(0.001)
            child.kill() if end == "killed" else task.cancel()
        await asyncio.wait([task])
        assert not read.waiting
        return read.buffer and bytes(read.buffer.view)

    assert run(wait) == (None if end == "cancelled" else DATA)


@pytest.mark.parametrize("first_is", ["running", "stopped"])
def test_a_newcomer_respects_claims_that_were_made_before_it_came(
    open_cache, monkeypatch, first_is
):
    monkeypatch.setattr(write_queue, "_WELCOME_SECONDS", 1000 if first_is == "running" else 0.05)
    monkeypatch.setattr(write_queue, "_LOOK_SECONDS", 0.001 if first_is == "running" else 1000)
    taken, free = layout.named_key("taken"), layout.named_key("free")

    async def join():
        first = write_queue.Claims(open_cache().directories)
        assert first.take(taken) and first.alone
        second = write_queue.Claims(open_cache().directories)
        assert first_is == "stopped" or not second.take(taken)
        async with asyncio.timeout(60):
            while not second.take(free):
                await asyncio.sleep(0.001)
        if first_is == "running":
            assert not second.take(taken) and not first.take(free)
            first.release(taken)
            assert second.take(taken)
        first.close()
        second.close()

    asyncio.run(join())


def test_cancelling_at_any_step_leaves_no_block_or_claim(run, s3, monkeypatch):
    monkeypatch.setattr(directory, "claim_timeout", lambda _: 1000)
    data = content("big", 600_000)
    url = s3.put("a", data)

    async def cancel(cached):
        for steps in range(40):
            task = asyncio.create_task(get(cached, url))
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        return (await get(cached, url))[0]

    assert run(cancel) == run(cancel) == data


def test_a_flipped_entry_is_fetched_and_stored_again(run, s3, folder, warned):
    url = s3.put("a", DATA)
    run(lambda cached: get(cached, url))
    flip(segments(folder)[0], 1000)
    assert run(lambda cached: get(cached, url)) == (DATA, False)
    assert run(lambda cached: get(cached, url)) == (DATA, True)
    assert len(warned) == 1


def test_a_stuck_disk_holds_up_no_read_and_bounded_memory(run, s3, warned, monkeypatch):
    urls = [s3.put(str(n), DATA) for n in range(30)]
    go = threading.Event()
    monkeypatch.setattr(write_queue, "MAX_BYTES", 30_000)
    monkeypatch.setattr("asyncload._cache.store.Cache.add", lambda *_: go.wait())

    async def read_all(cached):
        try:
            assert [await get(cached, url) for url in urls] == [(DATA, False)] * 30
            return Counted.live
        finally:
            go.set()

    assert run(read_all) == 5
    assert len(warned) == 1 and "keep up" in warned[0]


def test_one_small_piece_counts_as_the_block_that_it_keeps(run, s3, monkeypatch):
    url, go = s3.put("a", content("long", 40_000)), threading.Event()
    run(lambda cached: get(cached, url, 0, 30_000))
    monkeypatch.setattr(directory, "claim_timeout", lambda _: 0)
    monkeypatch.setattr(write_queue, "MAX_BYTES", 30_000)
    monkeypatch.setattr("asyncload._cache.store.Cache.add", lambda *_: go.wait())

    async def read_all(cached):
        try:
            for more in range(1, 5):
                await get(cached, url, 0, 30_000 + more, pieces=[(0, 30_000), (30_000, more)])
            return Counted.live
        finally:
            go.set()

    assert run(read_all) == 1


def test_storage_without_versions_is_cached_for_one_run(run, s3, monkeypatch):
    url, real = s3.put("a", DATA), Storage.read

    async def unversioned(self, read):
        assert read.if_none_match is None
        await real(self, read)
        read.version = None

    monkeypatch.setattr(Storage, "read", unversioned)

    async def twice(cached):
        return [(await get(cached, url))[1] for _ in range(2)], await cached.version(url, None)

    assert run(twice) == run(twice) == ([False, True], None)


def test_version_asks_once_a_file(run, s3):
    url = s3.put("a", DATA)

    async def ask(cached):
        return set(await asyncio.gather(*(cached.version(url, None) for _ in range(9))))

    assert len(run(ask) - {None}) == 1 == requests(s3)
    assert run(ask, validate=False) == {None}
    assert run(lambda cached: cached.version(url, "listed")) == "listed"
    assert requests(s3) == 0


@pytest.mark.parametrize(
    ("source", "cache", "copied"),
    [
        ("fast", "fast", False),
        ("spinning", "fast", True),
        ("spinning", "spinning", False),
        ("network", "spinning", True),
    ],
)
def test_local_files_are_copied_only_from_slower_disks(
    run, tmp_path, monkeypatch, source, cache, copied
):
    monkeypatch.setattr("asyncload._storage.local.disk_kind", lambda _: source)
    monkeypatch.setattr("asyncload._cache.store.disk_kind", lambda _: cache)
    path = tmp_path / "file"
    path.write_bytes(DATA)
    os.utime(path, (0, 1000))
    run(lambda cached: get(cached, str(path)))
    assert run(lambda cached: get(cached, str(path))) == (DATA, copied)
    path.write_bytes(DATA[::-1])
    assert run(lambda cached: get(cached, str(path))) == (DATA[::-1], False)


@pytest.mark.parametrize("fault", [False, True])
def test_files_beyond_those_in_memory_are_validated_once(
    run, s3, folder, warned, monkeypatch, fault
):
    monkeypatch.setattr(checks, "MAX_IN_MEMORY", 3)
    if fault:
        monkeypatch.setattr(checks, "_SETUP", "PRAGMA max_page_count = 1; CREATE TABLE a (b)")
    urls = [s3.put(str(n), DATA) for n in range(10)]

    async def epochs(cached):
        hits = [(await get(cached, url))[1] for url in urls * 3]
        assert all([await cached.version(url, None) for url in urls])
        assert not list(home(folder).glob("versions*"))
        return hits

    run(epochs)
    warned.clear()
    assert run(epochs) == [True] * 30
    assert (requests(s3), len(warned)) == ((3 + 7 * 4, 1) if fault else (10, 0))


def test_memory_does_not_grow_with_the_files_seen(run, monkeypatch):
    monkeypatch.setattr(checks, "MAX_IN_MEMORY", 100)
    monkeypatch.setattr(router, "MAX_FOLDERS", 100)
    monkeypatch.setattr(router.local, "real_disk_kind", lambda _: "network")
    asked = itertools.count()

    async def stat(self, url):
        return Info(url, 0, f"{next(asked):032}")

    async def growth(cached):
        async def see(numbers):
            for n in numbers:
                assert await cached.covers(f"/data/{n}/a.jpg")
                assert await cached.version(f"/data/{n}/a.jpg", None) == f"{n:032}"

        await see(range(1000))
        tracemalloc.start()
        try:
            await see(range(11_000))
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(Storage, "stat", stat)
    assert run(growth) < 100_000  # a dict of the 10,000 new ones takes 2 MB
