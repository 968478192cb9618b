"""Hooked files, folders and errors behave as real ones."""

import builtins
import contextlib
import ctypes
import fcntl
import glob
import io
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import asyncload
from asyncload._ipc.protocol import PAGE_BYTES
from asyncload._workers.lazy_files import HeldPages
from asyncload._wrap.access import WHOLE_LIMIT
from asyncload._wrap.files import MemoryFile, RangeFile
from asyncload._wrap.hooks import HOOKS
from asyncload._wrap.routes import Routes, as_url
from tests.wrap.support import Calls, flat, in_worker, loader, npy, numbered, read, samples


def test_modes_names_and_descriptors(s3):
    text = s3.put("a b#?.txt", "é\r\nb\n".encode())
    array = s3.put("a.npy", npy(np.arange(6)))
    raw = s3.put("a.bin", np.arange(6, dtype=np.int32).tobytes())
    table = s3.put("t.txt", b"1 2\n3 4\n")

    def probe():
        with open(text, encoding="utf-8") as file:
            assert (list(file), file.name, file.mode) == (["é\n", "b\n"], text, "r")
        with open(text, encoding="latin-1", newline="") as file:
            assert file.read() == "Ã©\r\nb\n"
        assert Path(text).read_bytes() == "é\r\nb\n".encode()
        with open(raw, "rb") as file:
            file.seek(4)
            assert np.fromfile(file, np.int32, 2).tolist() == [1, 2]
            assert (file.tell(), file.read(1)) == (12, b"\3")
            assert os.fstat(file.fileno()).st_size == 24
            assert not file.writable()
        assert np.fromfile(raw, np.int32).tolist() == list(range(6))
        assert np.load(array).flags.writeable
        assert np.loadtxt(table).tolist() == [[1, 2], [3, 4]]
        return np.load(array, mmap_mode="r")[2:].tolist()

    assert in_worker(probe, s3) == [2, 3, 4, 5]


@pytest.mark.parametrize("kind", ["memory", "range"])
def test_any_sequence_of_calls_matches_a_real_file(kind, tmp_path):
    draw = random.Random(0)
    data = draw.randbytes(700_000)
    path = tmp_path / "file"
    path.write_bytes(data)
    if kind == "memory":
        ours = MemoryFile(data)
    else:
        blocks = HeldPages(len(data))

        def fetch(numbers):
            blocks.add(numbers.start, data[numbers.start * PAGE_BYTES : numbers.stop * PAGE_BYTES])

        ours = io.BufferedReader(RangeFile("f", blocks, fetch, lambda: io.FileIO(path)))
    with ours, path.open("rb") as real:
        for step in range(400):
            name, *args = draw.choice(
                [
                    ("seek", draw.randrange(800_000)),
                    ("seek", -draw.randrange(1000), os.SEEK_END),
                    ("read", draw.randrange(400_000)),
                    ("read",),
                    ("readline",),
                    ("tell",),
                ]
            )
            assert getattr(ours, name)(*args) == getattr(real, name)(*args)
            if step == 200:
                assert os.pread(ours.fileno(), 5, 9) == data[9:14]
    with pytest.raises(ValueError, match="closed"):
        ours.read()


def test_a_large_file_is_read_by_range(s3):
    url = s3.put("large", bytes(4 * WHOLE_LIMIT) + b"end")

    def probe():
        with open(url, "rb") as file:
            return file.read(2), file.seek(-3, os.SEEK_END), file.read()

    assert in_worker(probe, s3) == (b"\0\0", 4 * WHOLE_LIMIT, b"end")
    assert s3.stats()["bytes"] < WHOLE_LIMIT


def test_a_large_file_still_has_a_descriptor(s3, caplog):
    url = s3.put("large.npy", npy(np.arange(WHOLE_LIMIT // 8 + 1)))
    assert in_worker(lambda: int(np.load(url, mmap_mode="r")[-1]), s3) == WHOLE_LIMIT // 8
    assert "asyncload.arrays" in caplog.text


def test_writes_and_other_paths_pass_through(tmp_path):
    remote, local = tmp_path / "remote", tmp_path / "local"
    remote.mkdir()
    local.write_text("local")
    (remote / "file").write_text("old")

    def probe():
        with open(local, "rb") as plain, open(remote / "file", "rb") as hooked:
            kinds = type(plain).__name__, type(hooked).__name__
        (remote / "file").write_text("new")
        try:
            read(remote)
        except IsADirectoryError:
            return kinds, (remote / "file").read_text(), os.stat(remote / "file").st_mtime

    result = in_worker(probe, remote=remote, cache_dir=tmp_path / "cache", sampler=[0])
    assert result[0][0] == "BufferedReader"
    assert result[1] == "new"
    assert result[2] > 0


def test_urls_can_be_listed_and_described(s3):
    for key in ("top/a/1.jpg", "top/a/2.txt", "top/b/c/3.jpg", "top/4.jpg"):
        s3.put(key, b"abc")
    listdir = os.listdir  # as `from os import listdir` would bind it

    def probe():
        root = "s3://data/top"
        assert os.listdir(root) == os.listdir(Path(root)) == ["4.jpg", "a", "b"]
        assert [os.path.exists(f"{root}/{n}") for n in ("a", "4.jpg", "4")] == [True, True, False]
        assert os.path.isdir("s3://data") and os.path.isfile(f"{root}/4.jpg")
        assert os.stat(f"{root}/4.jpg").st_size == os.path.getsize(f"{root}/4.jpg") == 3
        assert Path(root).is_dir() and not (Path(root) / "none").exists()
        assert read(os.path.realpath(f"{root}/4.jpg")) == b"abc"
        assert [e.name for e in os.scandir(root) if e.is_dir()] == ["a", "b"]
        for path, error in (("none", FileNotFoundError), ("4.jpg", NotADirectoryError)):
            try:
                os.listdir(f"{root}/{path}")
            except error:
                continue
            raise AssertionError(path)
        return (
            sorted(glob.glob(f"{root}/**/*.jpg", recursive=True)),
            sorted(map(str, Path(root).rglob("*.jpg"))),
        )

    names = ["4.jpg", "a/1.jpg", "b/c/3.jpg"]
    expected = [f"s3://data/top/{n}" for n in names], [f"s3:/data/top/{n}" for n in names]
    assert in_worker(probe, s3) == expected
    assert os.listdir is listdir


def test_a_factory_lists_with_names_imported_earlier(s3, tmp_path, monkeypatch):
    numbered(s3, 3)
    (tmp_path / "early.py").write_text(
        "from os import listdir\ndef build():\n    return listdir('s3://data/n')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import early

    try:
        assert samples(early.build, s3) == ["0", "1", "2"]
    finally:
        del sys.modules["early"]


def test_threads_that_the_dataset_starts_can_read(s3):
    urls = numbered(s3, 3)

    def probe():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(read, urls))

    assert in_worker(probe, s3) == [b"0", b"1", b"2"]


def test_a_swallowed_missing_file_is_recorded(s3):
    numbered(s3, 3)

    def get(self, index):
        try:
            return read(f"s3://data/n/{index}")
        except FileNotFoundError as error:
            return error.filename

    with loader(Calls(get, 4), s3) as wrapped:
        assert flat(wrapped) == [b"0", b"1", b"2", "s3://data/n/3"]
        assert [(error.index, error.url) for error in wrapped.errors] == [(3, "s3://data/n/3")]


def test_any_thread_may_iterate_without_workers(tmp_path):
    (tmp_path / "file").touch()

    def get(self, index):
        with open(tmp_path / "file", "rb") as file:
            return type(file)

    with loader(Calls(get), num_workers=0, remote=tmp_path, sampler=[0]) as wrapped:
        assert flat(wrapped) == [MemoryFile]
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(flat, wrapped).result() == [MemoryFile]


def test_a_missing_file_follows_on_error(s3):
    numbered(s3, 3)
    dataset = Calls(lambda _, index: read(f"s3://data/n/{index}"), 4)
    with pytest.raises(asyncload.ReadError, match="n/3") as caught:
        samples(dataset, s3)
    assert caught.value.index == 3
    assert samples(dataset, s3, on_error="skip") == [b"0", b"1", b"2"]


def test_an_outage_cannot_be_swallowed(s3):
    urls = numbered(s3, 2)
    s3.set(reset_rate=1)

    def get(self, index):
        try:
            return read(urls[index])
        except BaseException:
            return b"blank"

    with pytest.raises(asyncload.ReadError):
        samples(Calls(get, 2), s3, timeout=2, on_error="skip")


def test_a_thread_cannot_swallow_a_refusal(refused):
    def probe():
        with ThreadPoolExecutor(1) as pool, contextlib.suppress(Exception):
            return pool.submit(read, refused).result()

    with pytest.raises(asyncload.ReadError, match="403"):
        in_worker(probe)


def test_a_refusal_is_reported_when_the_code_is_remote_too(refused):
    with pytest.raises(asyncload.ReadError, match="403"):
        in_worker(lambda: read(refused), remote=Path(__file__).parent)


def test_a_loop_that_tries_other_files_ends_without_workers(s3, refused):
    (good,) = numbered(s3, 1)
    tried = []

    def probe():
        for url in [refused, *[good] * 99]:
            tried.append(url)
            with contextlib.suppress(BaseException):
                return read(url)

    with pytest.raises(asyncload.ReadError, match="403"):
        in_worker(probe, s3, num_workers=0, sampler=[0])
    assert len(tried) < 100


@pytest.mark.parametrize("num_workers", [0, 1])
def test_the_training_process_keeps_its_own_functions(s3, num_workers):
    urls = numbered(s3, 9)
    before = builtins.open, io.open, os.stat, os.scandir, os.path.exists
    with loader(Calls(lambda _, i: read(urls[i]), 9), s3, num_workers=num_workers) as wrapped:
        for batch in wrapped:
            assert (builtins.open, io.open, os.stat, os.scandir, os.path.exists) == before
            assert batch[0] in (b"0", b"8")


def test_which_names_are_remote(tmp_path, monkeypatch):
    assert as_url("s3:/b/k") == as_url("/cwd/s3:/b/k") == "s3://b/k"
    assert as_url("s3://b//k:/x") == "s3://b//k:/x"
    assert as_url("/data/notes:/k") is None
    monkeypatch.chdir(tmp_path)
    routes = Routes([str(tmp_path / "data")])
    assert routes.resolve("data/a") == f"{tmp_path}/data/a"
    assert [routes.resolve(name) for name in ("data2/a", "data/../a", "", "/")] == [None] * 4


def test_remote_prefixes_are_cached(tmp_path):
    (tmp_path / "data").mkdir()
    path = tmp_path / "data/file"
    path.write_bytes(b"kept")
    options = {"remote": path.parent, "cache_dir": tmp_path / "cache"}
    assert in_worker(lambda: read(path), **options) == b"kept"
    path.unlink()
    assert in_worker(lambda: read(path), cache_validate=False, **options) == b"kept"


@pytest.mark.mount
def test_a_mount_is_read_concurrently_and_cached(mount, tmp_path):
    for i in range(24):
        (mount.root / str(i)).mkdir()
        np.save(mount.root / f"{i}/a.npy", np.full(3, i))
    root = mount.path

    def get(self, index):
        (name,) = os.listdir(root / str(index))
        assert os.path.isfile(root / str(index) / name) and not (root / "none").exists()
        time.sleep(0.02 * (not HOOKS.access.scouting))
        return int(np.load(root / str(index) / name)[0])

    with loader(Calls(get, 24), cache_dir=tmp_path) as wrapped:
        assert flat(wrapped) == list(range(24))
        reads = [event for event in wrapped._epochs.trace() if event.group == "reads"]
    assert any(one.began < other.began < one.ended for one in reads for other in reads)
    (mount.root / "5/a.npy").unlink()
    offline = {"cache_dir": tmp_path, "cache_validate": False}
    assert in_worker(lambda: np.load(root / "5/a.npy").tolist(), **offline) == [5, 5, 5]


def test_a_virtual_dataset_from_a_url_is_refused_and_not_read_as_its_fill(s3, tmp_path):
    import h5py

    with h5py.File(tmp_path / "part.h5", "w") as file:
        file["x"] = [1, 2]
    layout = h5py.VirtualLayout((2,), "i8")
    layout[:] = h5py.VirtualSource("part.h5", "x", (2,))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    url = s3.put("all.h5", (tmp_path / "all.h5").read_bytes())
    assert in_worker(lambda: h5py.File(tmp_path / "all.h5")["x"][0], remote=tmp_path) == 1
    with pytest.raises(asyncload.DecodeError, match=r"has its data in part\.h5"):
        in_worker(lambda: h5py.File(url)["x"][0], s3)


@pytest.mark.parametrize("writer", ["torch.save", "a program", "C"])
def test_a_scratch_file_on_a_mount_is_read_as_it_was_last_written(tmp_path, writer):
    import torch

    (tmp_path / "data").mkdir()
    scratch, libc = tmp_path / "data/scratch", ctypes.CDLL(None)

    def get(self, index):
        if writer == "torch.save":
            torch.save(index, scratch)
            return torch.load(scratch)
        text = str(10**index)
        if writer == "C":
            libc.write(fd := libc.creat(bytes(scratch), 0o600), text.encode(), len(text))
            libc.close(fd)
        else:
            subprocess.run(["sh", "-c", f"printf {text} > {scratch}"], check=True)
        return len(read(scratch)) - 1

    options = {"remote": scratch.parent, "cache_dir": tmp_path / "cache"}
    with loader(Calls(get, 16), **options) as wrapped:
        assert flat(wrapped) == list(range(16))


def test_credentials_on_a_network_home_stay_out_of_the_cache(tmp_path, monkeypatch):
    names = [".aws/credentials", ".netrc", "keys/google.json", "data/a"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / names[2]))
    routes = Routes([str(tmp_path)])
    assert [bool(routes.resolve(str(tmp_path / name))) for name in names] == [0, 0, 0, 1]


def test_a_mounted_file_is_mapped_locked_and_listed_as_the_os_would(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(4))
    (tmp_path / "broken").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")

    def look():
        with open(path, "rb") as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        mapped = np.load(path, mmap_mode="r")
        itself = str(path).encode() in read("/proc/self/maps")
        return mapped.tolist(), itself, os.listdir(tmp_path), os.path.isfile(tmp_path / "pipe")

    with open(path, "r+b") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert in_worker(look, remote=tmp_path) == ([0, 1, 2, 3], True, os.listdir(tmp_path), False)
