import contextlib
import io
import os
import tempfile
from multiprocessing import get_context

import numpy as np
import pytest

import asyncload
from asyncload._wrap import spool
from asyncload._wrap.access import WHOLE_LIMIT
from asyncload._wrap.routes import Routes
from tests.wrap.support import Calls, flat, loader, numbered, read, samples


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def copies(scratch):
    return list(scratch.glob("asyncload-files-*/*"))


def test_in_the_training_process(s3, scratch, tmp_path):
    url = s3.put("a/b.nii.gz", b"data")
    with asyncload.local_path(url, storage_options=s3.storage_options) as path:
        spool.sweep()
        assert path.endswith(".nii.gz")
        assert read(path) == b"data"
    assert copies(scratch) == []
    with asyncload.local_path(tmp_path) as path:
        assert path == str(tmp_path)
    for missing in (url + "x", tmp_path / "x"):
        context = asyncload.local_path(missing, storage_options=s3.storage_options)
        with pytest.raises(FileNotFoundError), context:
            pass


@pytest.mark.parametrize("cached", [False, True])
def test_libraries_that_open_files_in_c(s3, scratch, tmp_path, cached):
    import h5py
    import safetensors.numpy
    import soundfile

    buffer = io.BytesIO()
    soundfile.write(buffer, np.zeros(50), 8000, format="wav")
    sound = s3.put("a.wav", buffer.getvalue())
    weights = s3.put("a.safetensors", safetensors.numpy.save({"w": np.arange(3)}))
    with h5py.File(s3.root / "data/a.h5", "w") as file:
        file["x"] = np.arange(16)

    def get(self, index):
        from safetensors.numpy import load_file

        with asyncload.local_path("s3://data/a.h5") as path, h5py.File(path) as file:
            with asyncload.local_path(sound) as wav, asyncload.local_path(weights) as tensors:
                rest = len(soundfile.read(wav)[0]), int(load_file(tensors)["w"].sum())
            return int(file["x"][index]), *rest

    result = samples(Calls(get, 16), s3, cache_dir=tmp_path / "cache" if cached else None)
    assert result == [(i, 50, 3) for i in range(16)]
    assert s3.stats()["get"] == 3
    assert copies(scratch) == []


def test_samples_that_ask_at_once_share_one_download(s3):
    urls = numbered(s3, 2)
    s3.set(latency_ms=50)

    def get(self, index):
        with asyncload.local_path(urls[min(index, 1)]) as path:
            return read(path)

    assert samples(Calls(get, 8), s3) == [b"0"] + [b"1"] * 7
    assert s3.stats()["get"] == 2


def test_a_cancelled_retry_loop_leaves_nobody_waiting_for_its_download(s3):
    (url,) = numbered(s3, 1)
    s3.set(latency_ms=100)

    def get(self, index):
        while index:
            with contextlib.suppress(BaseException), asyncload.local_path(url) as path:
                return read(path)

    with loader(Calls(get, 2), s3, timeout=5, batch_size=1) as wrapped:
        assert next(iter(wrapped)) == [None]
        wrapped.set_epoch(5)
        assert flat(wrapped) == [None, b"0"]


def test_workers_share_one_download_of_a_large_file(s3, scratch):
    size = 3 * WHOLE_LIMIT
    url = s3.put("large.bin", bytes(size))

    def get(self, index):
        with asyncload.local_path(url) as path:
            return os.path.getsize(path)

    with loader(Calls(get, 32), s3, num_workers=2, batch_size=2) as wrapped:
        assert flat(wrapped) == [size] * 32
    assert size <= s3.stats()["bytes"] < 2 * size
    assert copies(scratch) == []


def test_in_a_native_decode(s3):
    urls = numbered(s3, 3)

    def decode(data):
        with asyncload.local_path(urls[2 - int(data)]) as path:
            return read(path)

    options = {"batch_size": None, "num_workers": 1, "storage_options": s3.storage_options}
    with asyncload.AsyncDataset(urls, decode, **options) as dataset:
        assert list(dataset) == [b"2", b"1", b"0"]


def test_a_remote_folder_is_named_as_it_is(tmp_path):
    def get(self, index):
        with asyncload.local_path(tmp_path) as path:
            return path

    with loader(Calls(get), remote=tmp_path) as wrapped:
        assert (flat(wrapped), wrapped.errors) == ([str(tmp_path)], [])


def test_copies_are_local_even_in_a_remote_temporary_folder(scratch):
    routes = Routes([str(scratch)])
    assert routes.resolve(f"{scratch}/file") is not None
    assert routes.resolve(f"{spool.folder()}/copy") is None


def test_a_failed_download_leaves_nothing(scratch):
    def chunks():
        yield b"half"
        raise OSError("cut")

    with pytest.raises(OSError, match="cut"):
        spool.acquire("s3://b/k", 1, chunks, print)
    assert copies(scratch) == []


def test_a_sweep_removes_only_abandoned_copies(scratch):
    held = spool.acquire("s3://b/k.h5", 1, lambda: [b"x"], print)
    root = scratch / os.path.basename(spool.folder())
    (root / ("0" * 32 + ".h5.part")).write_bytes(b"left by a killed worker")
    (root / "notes").write_bytes(b"")
    spool.sweep()
    assert sorted(map(str, copies(scratch))) == sorted([held.path, str(root / "notes")])
    held.release()


def test_in_a_process_that_decode_forks(s3, tmp_path):
    urls = numbered(s3, 4)

    def decode(data):
        def copy(number):
            with asyncload.local_path(urls[number]) as path:
                (tmp_path / f"{int(data)}-{number}").write_bytes(read(path))

        children = [get_context("fork").Process(target=copy, args=(n,)) for n in range(3)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        return b"".join(read(tmp_path / f"{int(data)}-{n}") for n in range(3))

    options = {"batch_size": None, "num_workers": 1, "storage_options": s3.storage_options}
    with asyncload.AsyncDataset(urls, decode, timeout=30, **options) as dataset:
        assert list(dataset) == [b"012"] * 4
        assert not dataset.stats().worker_restarts


def test_a_library_that_cannot_open_a_url_is_pointed_to_local_path():
    import sqlite3

    dataset = Calls(lambda self, i: sqlite3.connect(self.urls[i]), urls=["s3://data/absent/a.db"])
    with pytest.raises(asyncload.DecodeError, match=r"asyncload\.local_path"):
        samples(dataset)
    with pytest.raises(asyncload.DecodeError) as caught:
        samples(Calls(lambda self, i: 1 / 0))
    assert "local_path(" not in str(caught.value)
