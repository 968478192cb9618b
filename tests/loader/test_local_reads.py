"""Small files on a local SSD, and hits in a hot cache, which the workers read themselves."""

import os
from pathlib import Path

import pytest

from asyncload import ReadError
from asyncload._storage.local import FastFolders, disk_kind
from tests.loader.work import contents, eventually, io_process, settled, upload, write_files

COUNT, SIZE = 3000, 2000


@pytest.fixture(autouse=True)
def on_an_ssd(tmp_path):
    if disk_kind(tmp_path) != "fast":
        pytest.skip("the temporary folder is not on a local SSD")


def everything(dataset):
    return [data for batch in dataset for data in batch]


def read_by_the_io_process(dataset):
    return io_process(dataset).io_counters().read_chars


def test_workers_read_local_files_and_see_every_change(make, tmp_path):
    paths = write_files(tmp_path / "files", COUNT, 20_000)
    expected = [contents(n, 20_000) for n in range(COUNT)]
    dataset = make(paths, bytes, batch_size=50)
    assert everything(dataset) == expected
    for n in range(0, COUNT, 300):  # each is a case that a worker leaves to the I/O process, or not
        expected[n : n + 3] = b"short", os.urandom(300_000), expected[n + 3]
        Path(paths[n]).write_bytes(expected[n])
        Path(paths[n + 1]).write_bytes(expected[n + 1])
        os.unlink(paths[n + 2])
        os.symlink(paths[n + 3], paths[n + 2])
    assert read_by_the_io_process(dataset) < COUNT * 20_000 * 3 / 4
    assert everything(dataset) == expected
    assert dataset.stats().bytes_read >= COUNT * 20_000 + sum(map(len, expected))


def test_a_local_file_that_has_gone_is_named(make, tmp_path):
    paths = write_files(tmp_path / "files", COUNT)
    os.unlink(paths[-7])
    with pytest.raises(ReadError, match=paths[-7]):
        everything(make(paths, bytes, batch_size=50))


def test_a_hot_cache_serves_nothing_that_is_damaged_or_stale(make, s3, tmp_path):
    urls, cache = upload(s3, COUNT, SIZE), tmp_path / "cache"
    expected = [contents(n, SIZE) for n in range(COUNT)]
    with make(urls, bytes, batch_size=50, cache_dir=cache) as filling:
        assert everything(filling) == expected
    for segment in cache.rglob("*.seg"):
        if (at := segment.read_bytes().find(expected[2500])) >= 0:
            with segment.open("r+b") as file:
                os.pwrite(file.fileno(), b"damage", at + 100)
    expected[2000] = b"rewritten"
    s3.put("02000.bin", expected[2000])
    dataset = make("s3://data/", bytes, batch_size=50, cache_dir=cache)
    assert everything(dataset) == expected
    assert dataset.stats().cache_misses == 2 and dataset.stats().cache_hits == COUNT - 2


def test_a_hot_cache_serves_nothing_from_the_last_pass_unchecked(make, s3, tmp_path):
    options = {"batch_size": 50, "cache_dir": tmp_path / "cache"}
    urls = upload(s3, COUNT)
    with make(urls, bytes, **options) as filling:
        everything(filling)
    dataset = make("s3://data/", bytes, **options)
    everything(dataset)
    batches = iter(dataset)
    for _ in range(COUNT // 50 - 1):
        next(batches)
    for n in range(500):
        s3.put(f"{n:05}.bin", b"new")
    next(batches)
    assert everything(dataset)[:500] == [b"new"] * 500


def test_a_bad_url_after_many_hits_is_named(make, s3, tmp_path):
    options = {"batch_size": 50, "cache_dir": tmp_path / "cache", "cache_validate": False}
    urls = upload(s3, COUNT)
    with make(urls, bytes, **options) as filling:
        everything(filling)
    dataset = make([*urls, "http://[::1/a", *urls[:49]], bytes, **options)
    with pytest.raises(ReadError, match=f"item {COUNT}: .* not a valid"):
        everything(dataset)


@pytest.mark.mount
def test_a_mount_that_links_to_the_ssd_is_not_left_to_workers(mount, tmp_path):
    [path] = write_files(tmp_path / "files", 1)
    (tmp_path / "mounted").symlink_to(mount.path)
    folders, device = FastFolders(), os.stat(path).st_dev
    for url in path, f"{mount.path}/link", f"{tmp_path}/mounted/link":
        folders.note(url, device)
    assert folders == {str(tmp_path / "files")}


def test_a_pass_reads_only_the_start_of_the_next_if_checking_that_costs_as_much(make, s3):
    batches = iter(dataset := make(upload(s3, COUNT), batch_size=10))
    for _ in range(COUNT // 10 - 1):
        next(batches)
    assert COUNT <= settled(lambda: dataset.stats().bytes_read) / 64 <= COUNT + 100
    next(batches)
    eventually(lambda: dataset.stats().bytes_read / 64 == 2 * COUNT)
