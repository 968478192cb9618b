"""Which reads pass the page cache by, on real mounts."""

import asyncio
import contextlib
import fcntl
import os

import pytest

from asyncload._ipc.mapping import first_page_is_cached
from asyncload._storage import direct, mounts
from tests.storage.helpers import Blocks, fetch, noise, on_loop, opened


@pytest.fixture
def reads(monkeypatch):
    """For each read that reaches the kernel, whether it was direct."""
    preadv, seen = os.preadv, []

    def watched(fd, *arguments):
        seen.append(bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT))
        return preadv(fd, *arguments)

    monkeypatch.setattr(os, "preadv", watched)
    return seen


@contextlib.asynccontextmanager
async def after_one_read(root, path):
    (root / "first").write_bytes(b"first")
    async with opened() as storage:
        assert await fetch(storage, path / "first", allocate=Blocks()) == b"first"
        yield storage


@on_loop
async def test_small_files_skip_a_page_cache_that_is_emptied_at_each_open(mount, reads):
    sizes = [1, 511, 4095, 4096, 4097, 90_001, direct.LARGEST]
    for size in sizes:
        (mount.root / str(size)).write_bytes(noise(size, size))
    async with after_one_read(mount.root, mount.path) as storage:
        with open(mount.path / "4097", "rb") as watcher:
            found = [fetch(storage, mount.path / str(size), allocate=Blocks()) for size in sizes]
            assert await asyncio.gather(*found) == [noise(size, size) for size in sizes]
            assert not first_page_is_cached(watcher.fileno())
    assert reads == [False] + [True] * len(sizes)


@on_loop
async def test_long_files_ranges_and_private_memory_are_read_as_usual(mount, reads):
    long, short = noise(direct.LARGEST + 1), noise(5000)
    for name, data in {"long": long, "short": short, "empty": b""}.items():
        (mount.root / name).write_bytes(data)
    async with after_one_read(mount.root, mount.path) as storage:
        assert await fetch(storage, mount.path / "long", allocate=Blocks()) == long
        assert await fetch(storage, mount.path / "short", 7, 9, allocate=Blocks()) == short[7:16]
        assert await fetch(storage, mount.path / "short") == short
        assert await fetch(storage, mount.path / "empty", allocate=Blocks()) == b""
    assert reads == [False] * 4


@pytest.mark.parametrize("mount", [["keep"]], indirect=True)
@on_loop
async def test_a_mount_that_keeps_its_pages_is_left_to_use_them(mount, reads):
    (mount.root / "a").write_bytes(b"data")
    async with after_one_read(mount.root, mount.path) as storage:
        assert await fetch(storage, mount.path / "a", allocate=Blocks()) == b"data"
    with open(mount.path / "a", "rb") as file:
        assert first_page_is_cached(file.fileno())
    assert reads == [False, False]


@pytest.mark.parametrize("mount", [["buffered"]], indirect=True)
@on_loop
async def test_a_server_that_refuses_direct_reads_is_asked_once(mount, reads):
    (mount.root / "a").write_bytes(b"data")
    async with after_one_read(mount.root, mount.path) as storage:
        for _ in range(2):
            assert await fetch(storage, mount.path / "a", allocate=Blocks()) == b"data"
        assert storage.counters.retries == 0
    assert reads == [False, True, False, False]


@on_loop
async def test_a_file_that_shrinks_under_a_direct_read_is_not_padded(mount, reads):
    (mount.root / "a").write_bytes(noise(9000))
    blocks = Blocks()

    def shrink_then_allocate(size):
        os.truncate(mount.root / "a", 5000)
        return blocks(size)

    async with after_one_read(mount.root, mount.path) as storage:
        data = await fetch(storage, mount.path / "a", allocate=shrink_then_allocate)
    assert data == noise(9000)[:5000]
    assert reads[1]
    assert blocks.alive == 1


@on_loop
async def test_a_disk_is_read_through_its_page_cache(tmp_path, mount, reads):
    assert mounts.is_fuse(mount.path.stat().st_dev)
    assert not mounts.is_fuse(tmp_path.stat().st_dev)
    async with after_one_read(tmp_path, tmp_path) as storage:
        assert await fetch(storage, tmp_path / "first", allocate=Blocks()) == b"first"
    assert reads == [False, False]
