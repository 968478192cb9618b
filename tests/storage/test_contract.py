"""What every backend promises."""

import asyncio
import uuid
from typing import Any, NamedTuple

import fsspec
import pytest

from asyncload._storage import fsspec_backend
from asyncload._storage.base import Read, StorageError
from tests.storage.helpers import Blocks, fetch, listed, noise, on_loop, opened, refusal
from tests.support.servers import sftp_through

LISTABLE = ["local", "file", "s3", "s3fs", "memory"]
LISTABLE += [pytest.param(name, marks=pytest.mark.minio) for name in ("minio", "minio-s3fs")]
LISTABLE += [pytest.param("mount", marks=pytest.mark.mount)]
LISTABLE += ["gcs", "hub", "sftp-paramiko", "sftp-sshfs"]
LISTABLE += [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("seaweedfs", "seaweedfs-s3fs", "azure", "azure-fsspec", "gcs-fsspec", "hub-fsspec")
]
every = pytest.mark.parametrize("store", [*LISTABLE, "http", "http-fsspec"], indirect=True)
listable = pytest.mark.parametrize("store", LISTABLE, indirect=True)
ODD_NAMES = ["a b", "a+b", "a%20b", "a#b", "a?b=c&d", "é/雪", "[x]*", "a'\"<>", "a@b:c", "~a"]


class Store(NamedTuple):
    root: str
    write: Any
    options: dict | None = None

    def put(self, key, data):
        self.write(key, data)
        return self.root + key


@pytest.fixture
def store(request, tmp_path, s3):
    kind, _, client = request.param.partition("-")

    def into(folder):
        def write(key, data):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(data)

        return write

    if kind in ("local", "file"):
        yield Store(f"{'file://' * (kind == 'file')}{tmp_path}/", into(tmp_path))
    elif kind == "mount":
        mount = request.getfixturevalue("mount")
        yield Store(f"{mount.path}/", into(mount.root))
    elif kind == "memory":
        root, fs = f"memory://{uuid.uuid4().hex}/", fsspec.filesystem("memory")
        yield Store(root, lambda key, data: fs.pipe_file(root + key, data))
        fs.rm(root, recursive=True)
    elif kind == "sftp":
        port, register = map(request.getfixturevalue, ["sftp_server", "register"])
        sftp = sftp_through(client, port, tmp_path, register)
        yield Store(sftp.root, into(tmp_path), sftp.storage_options)
    elif kind in ("gcs", "hub", "azure"):
        server = request.getfixturevalue(kind)
        options = {"blocksize" if kind == "azure" else "block_size": 2**20} if client else {}
        yield Store(server.root, server.put, server.storage_options | options)
    elif kind == "http":
        yield Store(f"{s3.url}/data/", s3.put, {"block_size": 0} if client else None)
    else:
        server = request.getfixturevalue(kind) if kind in ("minio", "seaweedfs") else s3
        options = server.storage_options | ({"client": "s3fs"} if "s3fs" in request.param else {})
        yield Store(f"s3://{getattr(server, 'bucket', 'data')}/", server.put, options)


@every
@on_loop
async def test_reads(store):
    data = noise(300_000)
    url, empty = store.put("a/b.bin", data), store.put("empty", b"")
    async with opened(store.options) as storage:
        assert await fetch(storage, url) == data
        assert await fetch(storage, empty) == b""
        for start, length in [(0, 1), (5, 200_000), (299_999, 1), (7, 0), (0, 300_000)]:
            assert await fetch(storage, url, start, length) == data[start : start + length]
        for start in (1, 299_999, 300_000):
            assert await fetch(storage, url, start) == data[start:]
        for wrong_size in (0, 5, 10**9):
            assert await fetch(storage, url, size=wrong_size) == data
        assert await fetch(storage, empty, size=10**9) == b""
        many = await asyncio.gather(*(fetch(storage, url, at, 100) for at in range(40)))
        assert many == [data[at : at + 100] for at in range(40)]

        for span in [(299_999, 2), (300_000, 1), (300_001, None)]:
            assert (await refusal(storage, url, *span)).kind == "range"
        assert (await refusal(storage, empty, 0, 1)).kind == "range"
        for absent in ("nothing", "a"):
            error = await refusal(storage, store.root + absent)
            assert error.kind == "missing"
            assert store.root + absent in str(error)
        with pytest.raises(StorageError) as caught:
            await storage.stat(store.root + "nothing")
        assert caught.value.kind == "missing"
        assert storage.counters.retries == 0


@every
@on_loop
async def test_versions(store, request):
    url = store.put("a", b"first")
    async with opened(store.options) as storage, opened(store.options) as later:
        info = await storage.stat(url)
        assert info == (url, 5, info.version, False)
        assert info.version
        same = Read(url, if_match=info.version)
        same.if_none_match = info.version
        await storage.read(same)
        assert (same.buffer, same.version) == (None, info.version)
        assert await fetch(storage, url, 1, 2, if_match=info.version) == b"ir"
        assert (await refusal(storage, url, 1, 2, if_match="other")).kind == "changed"
        assert storage.identity(url) != storage.identity(url + "b")
        if "mount" in request.node.name:
            return  # like NFS, it keeps attributes for some seconds

        store.put("a", b"2nd")
        if request.node.callspec.id == "hub":  # a run reads one commit
            storage = later
        newer = Read(url)
        newer.if_none_match = info.version
        await storage.read(newer)
        assert newer.buffer.view == b"2nd"
        assert info.version != newer.version == (await storage.stat(url)).version
        assert (await refusal(storage, url, 4, 1, if_match=info.version)).kind == "changed"


@every
@on_loop
async def test_long_reads_and_cancellation(store, monkeypatch):
    monkeypatch.setattr("asyncload._storage.http.client.PARTS_ABOVE", 100_000)
    monkeypatch.setattr("asyncload._storage.http.client.PART_BYTES", 70_000)
    monkeypatch.setattr("asyncload._storage.http.client.FIRST_PART_BYTES", 10_000)
    monkeypatch.setattr(fsspec_backend, "_CHUNK", 200_000)
    data, blocks = noise(700_001), Blocks()
    url = store.put("long", data)
    async with opened(store.options) as storage:
        assert await fetch(storage, url) == data
        assert await fetch(storage, url, 3, size=len(data)) == data[3:]
        assert await fetch(storage, url, 11, 500_000) == data[11:500_011]
        for turns in range(0, 60, 3):
            read = Read(url, allocate=blocks)
            task = asyncio.ensure_future(storage.read(read))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            if task.cancelled():
                assert read.buffer is None
            else:
                assert read.buffer.view == data
                read.buffer.release()
        assert await fetch(storage, url) == data
    assert blocks.alive == 0


@listable
@on_loop
async def test_listing(store):
    keys = ["t/a", "t/ab/c", "t/ab/d/e", "t/b", "t2/x", *(f"odd/{name}" for name in ODD_NAMES)]
    for key in keys:
        store.put(key, key.encode())

    async def names(folder, **how):
        found = await listed(storage, store.root + folder, **how)
        assert all(info.is_folder == info.url.endswith("/") for info in found)
        return [info.url.removeprefix(store.root) for info in found]

    async with opened(store.options) as storage:
        assert await names("") == sorted(keys)
        assert await names("t") == await names("t/") == keys[:4]
        assert await names("t", recursive=False) == ["t/a", "t/ab/", "t/b"]
        assert await names("t", recursive=False, prefix="a") == ["t/a", "t/ab/"]
        assert await names("t", prefix="ab") == ["t/ab/c", "t/ab/d/e"]
        assert await names("t", skip="d".__eq__) == ["t/a", "t/ab/c", "t/b"]
        assert await names("t/ab", skip=["ab", "c"].__contains__) == ["t/ab/c", "t/ab/d/e"]
        assert await names("nothing") == await names("t/b") == []
        for info in await listed(storage, store.root):
            read = Read(info.url)
            await storage.read(read)
            assert read.buffer.view == info.url.removeprefix(store.root).encode()
            assert (info.size, info.version) == (len(read.buffer.view), read.version)
