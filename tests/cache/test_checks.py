"""Which means a pass checks its files by, against the lab's server."""

import asyncio

import pytest
import uvloop

from asyncload._cache import checks as module
from asyncload._cache.checks import Checks
from asyncload._pipeline.commands import CheckFile
from asyncload._pipeline.fetcher import Concurrency
from asyncload._pipeline.read_service import Checker
from asyncload._storage.base import HeapBuffer, Read, StorageError
from asyncload._storage.http import client
from asyncload._storage.router import Storage


@pytest.fixture
def run(s3):
    def with_checks(test):
        async def main():
            storage = Storage(s3.storage_options)
            try:
                await test(Checks(storage, None, pytest.fail))
            finally:
                await storage.close()

        s3.reset()
        uvloop.run(main())

    return with_checks


def upload(s3, count, name):
    """As links to one file, which is far quicker than writing each."""
    first = s3.root / "data" / s3.put("original", b"data").removeprefix("s3://data/")
    keys = [name.format(n=n, tens=n // 10) for n in range(count)]
    for key in keys:
        (path := s3.root / "data" / key).parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(first)
    return [f"s3://data/{key}" for key in keys]


async def one_pass(checks, urls, reads=0):
    """Check in batches of ten, all at once, as when they were read ahead."""
    checks = checks.next_pass(False, reads, 10)
    batches = [dict.fromkeys(urls[at : at + 10]) for at in range(0, len(urls), 10)]
    found = await asyncio.gather(*(checks.versions(batch, checks.stat) for batch in batches))
    assert [list(versions) for versions in found] == [list(batch) for batch in batches]
    checks.close()
    return checks


def test_many_small_folders_share_one_listing(run, s3):
    urls = upload(s3, 600, "train/{tens}/{n}")
    run(lambda checks: one_pass(checks, urls))
    assert s3.stats()["list"] == 1 and s3.stats()["head"] <= 20


def test_a_folder_of_which_little_is_wanted_is_given_up_for_good(run, s3):
    urls = upload(s3, 3000, "all/{n}")[::60]

    async def test(checks):
        checks = await one_pass(checks, urls)
        assert s3.stats()["list"] <= 2
        s3.reset()
        await one_pass(checks, urls)
        assert (s3.stats()["list"], s3.stats()["head"]) == (0, 50)

    run(test)


def test_wanted_folders_are_listed_apart_from_a_large_one_between_them(run, s3):
    upload(s3, 3000, "b/{n}")
    pairs = zip(upload(s3, 100, "a/{n}"), upload(s3, 100, "c/{n}"), strict=True)
    urls = [url for pair in pairs for url in pair]

    async def test(checks):
        checks = await one_pass(checks, urls)
        s3.reset()
        await one_pass(checks, urls)
        assert s3.stats()["list"] == 2 and s3.stats()["head"] <= 30

    run(test)


@pytest.mark.parametrize("fault", ["refused", "endless"])
def test_single_requests_stand_in_for_a_listing_that_does_not_come(run, s3, monkeypatch, fault):
    urls = upload(s3, 100, "train/{n}")

    async def failing(*_, **__):
        if fault == "refused":
            raise StorageError("denied", "", "no leave to list")
        yield await asyncio.Future()

    monkeypatch.setattr(Storage, "list", failing)
    monkeypatch.setattr(module, "_PATIENCE", 0.01 if fault == "endless" else 1000)
    run(lambda checks: one_pass(checks, urls))
    assert s3.stats()["head"] == 100


def test_the_first_batch_is_asked_for_at_once_and_does_not_wait_for_the_listing(
    run, s3, monkeypatch
):
    urls = upload(s3, 600, "train/{n}")

    async def endless(*_, **__):
        yield await asyncio.Future()

    async def test(checks):
        checks, together = checks.next_pass(False, 600, 300), asyncio.Barrier(300)

        async def ask(url):
            await together.wait()
            return "version"

        first, second = (
            asyncio.create_task(checks.versions(dict.fromkeys(batch), ask))
            for batch in (urls[:300], urls[300:])
        )
        assert len(await asyncio.wait_for(first, 60)) == 300 and not second.done()
        second.cancel()
        checks.close()

    monkeypatch.setattr(Storage, "list", endless)
    monkeypatch.setattr(module, "_PATIENCE", 1000)
    run(test)


def test_a_server_that_ignores_conditions_sends_no_unchanged_file(run, s3, monkeypatch):
    url = s3.put("a", b"data")
    monkeypatch.setattr(client, "condition", lambda *_: "")

    async def test(checks):
        read = Read(url)
        read.if_none_match = await checks.stat(url)
        await checks._storage.read(read)
        assert (read.buffer, read.version, s3.stats()["bytes"]) == (None, read.if_none_match, 0)

    run(test)


def test_whether_a_file_still_has_a_version(run, s3, monkeypatch):
    url, real_stat = s3.put("a", b"old"), Storage.stat
    own, allowed = url.replace("s3", "client+1"), [True]

    async def read_for_client(storage, read):
        assert read.url == own and read.if_none_match
        if not allowed:
            raise StorageError("denied", own, "no leave to read")
        version = (await real_stat(storage, url)).version
        read.version, read.buffer = (
            version,
            None if version == read.if_none_match else HeapBuffer(1),
        )

    async def test(checks):
        old = await checks.stat(url)
        checker = Checker(
            checks._storage,
            checks,
            Concurrency(8, 8),
            lambda: checker.fetcher.fill(),
            validate=True,
        )

        async def in_a_new_pass(*files):
            checker.checks = checker.checks.next_pass(False, 0, None)
            return [await checker.check_file(CheckFile(*file)) for file in files]

        files = [(url, old), (own, old), (url, None), (url + "x", old)]
        assert await in_a_new_pass(*files) == [True, True, False, False]
        allowed.clear()
        assert await in_a_new_pass(*files[:2]) == [True, False]
        allowed.append(True)
        s3.put("a", b"new")
        assert await in_a_new_pass(*files[:2]) == [False, False]

    monkeypatch.setattr(Storage, "read", read_for_client)
    run(test)


def test_an_answer_to_an_earlier_pass_is_not_taken_for_this_ones(run, s3):
    url = s3.put("a", b"old")

    async def test(old):
        answer = asyncio.Future()
        slow = asyncio.create_task(old.versions({url: None}, lambda _: answer))
        await asyncio.sleep(0.01)
        new = old.next_pass(False, 0, None)
        answer.set_result("old version")
        assert await slow == {url: "old version"}
        assert await new.version(url, "old version") == await new.stat(url)

    run(test)
