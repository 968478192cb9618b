"""Disks and mounts, the synchronous entry points, and the retry policy."""

import asyncio
import errno
import os
import signal
import subprocess
import sys
import threading
import zipfile

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncload._errors import AsyncloadError
from asyncload._storage import local, sync
from asyncload._storage.base import Read, StorageError, scheme_of
from asyncload._storage.context import Retry, Transient
from tests.storage.helpers import Blocks, fetch, listed, on_loop, opened, refusal, until


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a").write_bytes(b"data")
    return str(tmp_path / "a")


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EMFILE])
@on_loop
async def test_a_passing_error_reopens_the_file(file, monkeypatch, code):
    preadv, failures, blocks = os.preadv, [code] * 2, Blocks()

    def flaky(*arguments):
        if failures:
            raise OSError(failures[-1], os.strerror(failures.pop()))
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", flaky)
    async with opened() as storage:
        assert await fetch(storage, file, allocate=blocks) == b"data"
        assert (storage.counters.retries, blocks.alive) == (2, 1)
    failures += [code] * 1000
    async with opened(timeout=0.3) as storage:
        assert (await refusal(storage, file)).kind == "unavailable"


@on_loop
async def test_a_stuck_thread_keeps_its_block_and_holds_up_nobody(file, monkeypatch):
    preadv, gate, blocks = os.preadv, threading.Event(), Blocks()
    monkeypatch.setattr(os, "preadv", lambda *a: (a[2] or gate.wait()) and preadv(*a))
    async with opened() as storage:
        reads = [Read(file, allocate=blocks) for _ in range(20)]
        stuck = [asyncio.ensure_future(storage.read(read)) for read in reads]
        await until(lambda: len(blocks.all) == 20)
        assert await fetch(storage, file, 1) == b"ata"
        for task in stuck:
            task.cancel()
        await asyncio.wait(stuck)
        assert blocks.alive == 20
        gate.set()
        await until(lambda: not any(block.references for block in blocks.all))
        assert blocks.alive == 0
        assert not any(read.buffer for read in reads)


@pytest.mark.mount
def test_a_dead_mount_gives_an_error_and_lets_the_process_exit(mount):
    (mount.root / "a").write_bytes(b"data")
    program = (
        "import sys; from asyncload._storage import base, sync\n"
        "sync.run(lambda storage: storage.read(base.Read(sys.argv[1])), None, timeout=0.3)"
    )
    os.kill(mount.pid, signal.SIGSTOP)
    try:
        command = [sys.executable, "-c", program, mount.path / "a"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    finally:
        os.kill(mount.pid, signal.SIGCONT)
    assert "the file system did not answer in 0.3 s" in done.stderr


@on_loop
async def test_links_pipes_and_large_folders(tmp_path, monkeypatch):
    (tmp_path / "d").mkdir()
    names = [f"{i:04}" for i in range(2100)] + ["\udcff"]
    for name in names:
        (tmp_path / "d" / name).touch()
    for link, target in {"d/up": "..", "again": "d", "nowhere": "absent", "self": "self"}.items():
        (tmp_path / link).symlink_to(target)
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.chdir(tmp_path)
    async with opened() as storage:
        found = [info.url for info in await listed(storage, "")]
        assert found == [f"{folder}/{name}" for folder in ("again", "d") for name in names]
        assert "a pipe" in str(await refusal(storage, "pipe"))
        assert (await refusal(storage, "a\0b")).kind == "missing"
        assert await storage.stat("d") == ("d/", 0, None, True)
        assert storage.identity("d/0000") == storage.identity(f"{tmp_path}/d/0000")


def test_the_mount_table(tmp_path):
    for disk, spins in (("sda", 1), ("nvme0n1", 0), ("vda", 1)):
        (tmp_path / disk / "queue").mkdir(parents=True)
        (tmp_path / disk / "queue/rotational").write_text(f"{spins}\n")
    (tmp_path / "sda/sda1").mkdir()
    for number, device in (("8:1", "sda/sda1"), ("259:0", "nvme0n1"), ("254:0", "vda")):
        (tmp_path / number).symlink_to(device)
    table = (
        "1 0 259:0 / / rw - ext4 /dev/nvme0n1 rw\n"
        "2 1 8:1 / /old\\040disk rw shared:1 - xfs /dev/sda1 rw\n"
        "3 1 254:0 / /vm rw - ext4 /dev/vda rw\n"
        "4 1 0:9 / /data rw - tmpfs none rw\n"
        "5 4 0:10 / /data rw - nfs4 server:/x rw\n"
    )
    assert local.parse_mountinfo(table, str(tmp_path)) == {
        "/": "fast",
        "/old disk": "spinning",
        "/vm": "fast",
        "/data": "network",
    }


@pytest.mark.parametrize(
    ("filesystem", "kind"),
    [
        *((f"{name} data", "network") for name in ("dvs", "cvfs", "yrfs")),
        ("newfs server:/export", "network"),
        ("newfs //server/share", "network"),
        ("overlay overlay", "fast"),
        ("bcachefs /dev/sda:/dev/sdb", "fast"),
        ("zfs tank/data", "fast"),
    ],
)
def test_kinds_of_mount(tmp_path, filesystem, kind):
    table = f"1 0 0:9 / /data rw - {filesystem} rw"
    assert local.parse_mountinfo(table, str(tmp_path)) == {"/data": kind}


@pytest.mark.mount
@on_loop
async def test_a_link_to_a_mount_is_on_the_network(mount, tmp_path):
    (tmp_path / "link").symlink_to(mount.path)
    async with opened() as storage:
        assert await storage.disk_kind(f"{tmp_path}/link/a") == "network"
        assert await storage.disk_kind("s3://b/k") == "network"
    assert local.disk_kind(mount.path) == local.disk_kind(mount.path / "a/b") == "network"


def test_what_is_a_url():
    assert all(map(scheme_of, ["s3://b", "HTTPS://h/a", "simplecache::gs://b/k"]))
    assert not any(map(scheme_of, ["a", "/a://b", "./s3://b", "s3:/b"]))


@on_loop
async def test_other_schemes(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("d/x", b"zipped")
    async with opened() as storage:
        [info] = await listed(storage, f"zip://::file://{tmp_path}/a.zip")
        assert await fetch(storage, info.url, 1) == b"ipped"
        assert "nothing installed can open nope://" in str(await refusal(storage, "nope://a/b"))


@on_loop
async def test_identity_tells_containers_apart_and_ignores_passwords():
    async with opened() as storage:
        for url in ("abfs://{}@account.test/a", "zip://{}@2x.png::file:///a.zip"):
            assert storage.identity(url.format("train")) != storage.identity(url.format("val"))
        (same,) = {storage.identity(f"sftp://token:{word}@h.test/a") for word in ("old", "new")}
        assert "token" not in same


@on_loop
async def test_sync_works_inside_a_loop_and_leaves_nothing(file, s3):
    url = s3.put("a", b"ok")
    before = threading.active_count(), psutil.Process().num_fds()
    assert sync.read_bytes(url, s3.storage_options) == b"ok"
    sync.write_bytes(file, b"new")
    assert sync.read_bytes(file) == b"new"
    with pytest.raises(StorageError, match="no such file"):
        sync.read_bytes(file + "x")
    with pytest.raises(AsyncloadError, match="cannot write"):
        sync.write_bytes(file + "/x", b"")
    assert os.listdir(os.path.dirname(file)) == ["a"]
    assert (threading.active_count(), psutil.Process().num_fds()) == before


def test_ctrl_c_interrupts_sync():
    cancelled = threading.Event()

    async def forever(_):
        await asyncio.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sync.run(forever, None)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert cancelled.wait(30)


@given(
    timeout=st.floats(0.1, 600),
    wait=st.sampled_from([None, 0, 10**6]),
    throttled=st.booleans(),
    received=st.integers(0, 10**6),
)
def test_retries_end_by_the_deadline(timeout, wait, throttled, received):
    retry, now = Retry(timeout, 0), 0.0
    with pytest.raises(StorageError, match="no progress"):
        for _ in range(10_000):
            retry.advance(received, now)  # the same bytes again are not progress
            now += retry.pause("a", Transient("x", throttled=throttled, wait=wait), now) + 0.001
    assert timeout - 0.01 <= now <= timeout + 0.01
