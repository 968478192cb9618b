"""File systems that only fsspec can read: SFTP, and the user's own."""

import os
import subprocess
import sys
import zipfile

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

from asyncload._storage import fsspec_backend
from asyncload._storage.base import StorageError
from tests.storage.helpers import fetch, listed, noise, on_loop, opened, refusal

DATA = noise(100_000)


class Strict(fsspec.AbstractFileSystem):
    """It takes no options, keeps its listings, and reads through fsspec's buffered file."""

    protocol = "strict"
    files, fetched, failure = None, None, None

    def __init__(self):
        super().__init__()

    def ls(self, path, detail=True):
        if path == "top/sub" and self.failure:
            raise self.failure
        if path not in self.dircache:
            rows = {}
            for name, data in self.files.items():
                if name.startswith(path and path + "/"):
                    cut = name.find("/", len(path) + 1)
                    file = {"type": "file", "size": len(data), "etag": str(hash(data))}
                    rows[name if cut < 0 else name[:cut]] = (
                        file if cut < 0 else {"type": "directory"}
                    )
            if not rows:
                raise FileNotFoundError(path)
            self.dircache[path] = [{"name": name, **row} for name, row in rows.items()]
        return self.dircache[path]

    def invalidate_cache(self, path=None):
        self.dircache.pop(path, None)

    def cat_file_range(self, path, start, end):
        self.fetched.append(end - start)
        return self.files[path][start:end]

    def _open(self, path, mode, block_size, autocommit, cache_options):
        file = type("File", (AbstractBufferedFile,), {"_fetch_range": fetch_range})
        return file(self, path)


def fetch_range(file, start, end):
    return file.fs.cat_file_range(file.path, start, end)


@pytest.fixture
def strict(register, monkeypatch):
    register("strict", Strict)
    monkeypatch.setattr(Strict, "files", {"top/a": DATA, "top/sub/b": b"b"})
    monkeypatch.setattr(Strict, "fetched", [])
    return Strict


@on_loop
async def test_no_unasked_option_no_read_ahead_and_no_stale_listing(strict):
    async with opened() as storage:
        info, _ = await listed(storage, "strict://top")
        assert await fetch(storage, info.url, 10, 20, if_match=info.version) == DATA[10:30]
        assert strict.fetched == [20]
        strict.files["top/a"] = DATA[::-1]
        assert (await refusal(storage, info.url, 10, 20, if_match=info.version)).kind == "changed"


@pytest.mark.parametrize("failure", [KeyError("items"), FileNotFoundError("page 2")])
@on_loop
async def test_an_error_in_a_listing_is_no_empty_folder(strict, monkeypatch, failure):
    monkeypatch.setattr(strict, "failure", failure)
    async with opened() as storage:
        for folder in ("top", "top/sub"):
            with pytest.raises(StorageError, match="failed part way"):
                await listed(storage, f"strict://{folder}")
        assert await listed(storage, "strict://top/absent") == []
        assert len(await listed(storage, "strict://top", skip="sub".__eq__)) == 1


@on_loop
async def test_a_class_registered_for_a_vendors_scheme_is_used(strict, register):
    register("gs", type("Own", (strict,), {"protocol": "gs"}))
    async with opened() as storage:
        assert await fetch(storage, "gs://top/a") == DATA


@on_loop
async def test_few_archives_are_kept_open(tmp_path, monkeypatch):
    monkeypatch.setattr(fsspec_backend, "MAX_IDLE_SYSTEMS", 2)
    async with opened() as storage:
        for n in range(8):
            with zipfile.ZipFile(tmp_path / f"{n}.zip", "w") as archive:
                archive.writestr("x", str(n))
            assert await fetch(storage, f"zip://x::file://{tmp_path}/{n}.zip") == b"%d" % n
        assert len(storage._backends["zip"]._systems) == 3


MODULE = """
import fsspec
class Named(fsspec.AbstractFileSystem):
    def info(self, path): return {"name": path, "type": "file", "size": 5}
    def cat_file(self, path): return b"named"
"""
SCRIPT = """
import sys, threading, fsspec, asyncload
from fsspec.implementations.local import LocalFileSystem

class Mine(LocalFileSystem):
    protocol = "mine"
    def __init__(self, suffix):
        super().__init__()
        self.suffix, self.lock = suffix, threading.Lock()
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("mine://"))
    def cat_file(self, path, start=None, end=None):
        return super().cat_file(path, start, end)[:-1] + self.suffix

class Unsendable(Mine):
    lock = threading.Lock()

fsspec.register_implementation("mine", Mine)
fsspec.register_implementation("unsendable", Unsendable)
fsspec.register_implementation("named", "importable.Named")
fsspec.config.conf["mine"] = {"suffix": b"!"}
fsspec.filesystem("mine").ls(sys.argv[1])
source = [*asyncload.files(f"mine://{sys.argv[1]}/a*"), "named://x"]
with asyncload.AsyncDataset(source, bytes, batch_size=None, shuffle=False, num_workers=0) as train:
    print(list(train))
try:
    with asyncload.AsyncDataset(["unsendable://a"], bytes, num_workers=0) as train:
        list(train)
except asyncload.AsyncloadError as error:
    print(error)
"""


def test_classes_registered_at_run_time_reach_the_io_process(tmp_path):
    (tmp_path / "a").write_bytes(b"data.")
    (tmp_path / "importable.py").write_text(MODULE)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.startswith("[b'data!', b'named']\n"), done.stderr
    assert "registered class cannot be sent to the I/O process" in done.stdout


@on_loop
async def test_sftp_links_and_lost_connections(sftp, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/a").write_bytes(DATA)
    for link, target in {"folder": "real", "file": "real/a", "nowhere": "absent"}.items():
        os.symlink(target, tmp_path / link)
    async with opened(sftp.storage_options) as storage:
        found = {
            info.url.removeprefix(sftp.root): info for info in await listed(storage, sftp.root)
        }
        assert list(found) == ["file", "folder/a", "real/a"]
        assert {info.size for info in found.values()} == {len(DATA)}
        (system,) = storage._backends["sftp"]._systems.values()
        await system.close(storage._context)
        assert await fetch(storage, sftp.root + "file", if_match=found["file"].version) == DATA
        os.symlink("..", tmp_path / "real/up")
        with pytest.raises(StorageError, match="is there a loop"):
            await listed(storage, sftp.root)


def test_a_wrong_sftp_password_is_denied(sftp):
    """In a process of its own, since paramiko leaves the socket of a failed login open."""
    implementation = fsspec.get_filesystem_class("sftp")
    script = f"""
import fsspec, {implementation.__module__} as module
from asyncload._storage import sync
fsspec.register_implementation("sftp", module.{implementation.__name__}, clobber=True)
sync.read_bytes({sftp.root + "a"!r}, {sftp.storage_options | {"password": "wrong"}!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "/a: access denied" in done.stderr


@on_loop
async def test_a_file_that_is_refused_for_its_size_is_not_fetched(register):
    Strict.files, Strict.fetched = {"top/a": DATA}, []
    register("strict", Strict)

    def refuse(size):
        raise MemoryError(size)

    async with opened() as storage:
        with pytest.raises(MemoryError, match=str(len(DATA))):
            await fetch(storage, "strict://top/a", allocate=refuse)
    assert Strict.fetched == []
