"""The cache as a user meets it, through `AsyncDataset`."""

import io
import json
import os
import random
import shutil
import time

import numpy as np
import pytest

import asyncload
from tests.cache.helpers import content, disk_use, flip, home, segments, wait_for
from tests.loader.work import settled
from tests.support.s3 import LabS3

COUNT = 60
FILES = [content(n) for n in range(COUNT)]
PATTERN = "s3://data/*.bin"


def upload(server):
    return [server.put(f"{n:03}.bin", data) for n, data in enumerate(FILES)]


@pytest.fixture
def urls(s3):
    return upload(s3)


@pytest.fixture
def dataset(s3, folder):
    def make(source=PATTERN, decode=None, **options):
        s3.reset()
        defaults = {"batch_size": 10, "num_workers": 1, "collate_fn": list, "cache_dir": folder}
        options = {**defaults, "storage_options": s3.storage_options, **options}
        return asyncload.AsyncDataset(source, decode, **options)

    return make


def epoch(loader):
    return [sample for batch in loader for sample in batch]


def once(loader):
    with loader:
        return epoch(loader)


def cache_warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.getMessage().startswith("the cache")]


def test_each_file_is_fetched_once_and_an_overwrite_is_seen(dataset, s3, urls):
    with dataset() as loader:
        assert epoch(loader) == epoch(loader) == FILES
    assert once(dataset()) == FILES
    assert s3.stats()["get"] == s3.stats()["head"] == 0

    changed = [FILES[0][::-1], *FILES[1:]]
    s3.put("000.bin", changed[0])
    assert once(dataset()) == changed
    assert s3.stats()["bytes"] in (3000, 6000)  # a late read is raced by a second

    changed[1] = FILES[1][::-1]
    s3.put("001.bin", changed[1])
    with dataset(urls) as loader:
        assert epoch(loader) == epoch(loader) == changed
    assert s3.stats()["bytes"] in (3000, 6000)  # a late read is raced by a second
    assert s3.stats()["list"] == 2  # one a pass
    assert s3.stats()["get"] + s3.stats()["head"] < COUNT


def test_a_saved_source_is_validated_or_trains_offline(dataset, tmp_path):
    (tmp_path / "s3").mkdir()
    with LabS3(tmp_path / "s3") as server:
        upload(server)
        options = {"storage_options": server.storage_options}
        asyncload.files(PATTERN, **options).save(tmp_path / "saved")
        once(dataset(**options))
        changed = [FILES[0][::-1], *FILES[1:]]
        server.put("000.bin", changed[0])
        assert once(dataset(asyncload.Source.load(tmp_path / "saved"), **options)) == changed
    saved = asyncload.Source.load(tmp_path / "saved")
    assert once(dataset(saved, cache_validate=False, timeout=20, **options)) == changed


def test_ranges_hit_in_any_order(dataset, s3):
    data = content("shard", 100_000)
    url = s3.put("shard", data)
    items = [asyncload.File(url, start, 1000) for start in range(0, 100_000, 1000)]
    expected = [data[item.start : item.start + 1000] for item in items]
    assert once(dataset(items)) == expected
    assert sorted(once(dataset(items, shuffle=True))) == sorted(expected)
    assert s3.stats()["bytes"] == 0


@pytest.mark.mount
def test_a_mount_is_cached_and_a_local_disk_is_not(dataset, mount, folder):
    for n, data in enumerate(FILES):
        (mount.root / f"{n:03}").write_bytes(data)
    paths = [str(mount.path / f"{n:03}") for n in range(COUNT)]
    assert once(dataset(str(mount.root), storage_options=None)) == FILES
    assert not segments(folder)
    assert once(dataset(paths, storage_options=None)) == FILES
    for path in mount.root.iterdir():
        path.unlink()
    assert once(dataset(paths, storage_options=None, cache_validate=False)) == FILES


def test_room_for_two_fifths_saves_two_fifths_of_the_reads(dataset, s3, folder, caplog):
    files = [content(n, 20_000) for n in range(300)]
    for n, data in enumerate(files):
        s3.put(f"{n:03}.bin", data)
    with dataset(cache_size=2_400_000, shuffle=True) as loader:
        epoch(loader)
        wait_for(lambda: disk_use(folder) > 2_400_000 - 20_200)  # no room for another record
        kept = segments(folder)
        assert sorted(epoch(loader)) == sorted(epoch(loader)) == sorted(files)
    assert segments(folder) == kept and disk_use(folder) <= 2_400_000 * 1.05
    assert len(cache_warnings(caplog)) == 1
    (s3.root / "data").rename(s3.root / "away")
    urls = [f"s3://data/{n:03}.bin" for n in range(300)]
    options = {"cache_validate": False, "on_error": "skip", "max_errors": 1000, "batch_size": 300}
    assert len(once(dataset(urls, **options))) >= 0.36 * 300


def test_flipped_bytes_and_a_deleted_folder_change_nothing(dataset, urls, folder, caplog):
    once(dataset())
    rng = random.Random(0)
    for path in (*segments(folder), home(folder) / "index"):
        flip(path, *rng.sample(range(path.stat().st_size), 40))
    with dataset() as loader:
        assert epoch(loader) == FILES
        shutil.rmtree(folder)
        assert epoch(loader) == epoch(loader) == FILES
    assert len(cache_warnings(caplog)) == 1


JOB = """
import json, logging, os, signal, subprocess, sys
import asyncload
from tests.cache.helpers import content
folder, options, role = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
logging.basicConfig(stream=sys.stdout, format="%(message)s")
if role == "full":
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80k", "tmpfs", folder], check=True)
loader = asyncload.AsyncDataset(
    "s3://data/*.bin", batch_size=None, num_workers=0, cache_dir=folder, io_concurrency=8,
    storage_options=options,
)
print("ready", flush=True)
sys.stdin.readline()
with loader:
    for epoch in range(2):
        for n, data in enumerate(loader):
            assert data == content(n)
            if role == "killed" and n == 10:
                import psutil
                for child in psutil.Process().children(recursive=True):
                    child.kill()
                os.kill(os.getpid(), signal.SIGKILL)
        assert n == 59
"""


def test_four_jobs_fetch_about_once_while_one_is_killed(s3, urls, folder, spawn):
    s3.set(latency_ms=100)
    options = json.dumps(s3.storage_options)
    jobs = [spawn(JOB, folder, options, role) for role in ("killed", "a", "b", "c")]
    for job in jobs:
        assert job.stdout.readline() == "ready\n"
    for job in jobs:
        job.stdin.close()
    assert [job.wait() for job in jobs] == [-9, 0, 0, 0]
    assert s3.stats()["bytes"] < 2 * COUNT * 3000


def test_a_full_disk_costs_one_warning(s3, urls, folder, spawn, own_mounts):
    folder.mkdir()
    job = spawn(JOB, folder, json.dumps(s3.storage_options), "full", prefix=own_mounts)
    output, _ = job.communicate("")
    assert job.returncode == 0
    assert output.count("the cache") == 1


class TestDecoded:
    SIZE = 100_000

    @pytest.fixture
    def clouds(self, s3, dataset, tmp_path):
        """Makes datasets whose `decode` leaves a mark for each call."""
        marks = tmp_path / "marks"
        marks.touch()
        for n in range(6):
            self.put(s3, n, n)

        def decode(data):
            with open(marks, "ab") as file:
                file.write(b".")
            return np.load(io.BytesIO(data))["points"]

        def transform(points):
            points += 1
            return int(points.min()), int(points.max())

        def make(label="v1", decode=decode, **options):
            os.truncate(marks, 0)
            options = {"transform": transform, "batch_size": 2, "cache_decoded": label, **options}
            return dataset("s3://data/*.npz", decode, **options)

        make.calls = lambda: marks.stat().st_size
        return make

    def put(self, s3, n, value):
        buffer = io.BytesIO()
        np.savez_compressed(buffer, points=np.full(self.SIZE, value, "f4"))
        s3.put(f"{n}.npz", buffer.getvalue())

    def test_a_hit_needs_no_fetch_or_decode(self, clouds, s3, open_cache, caplog):
        expected = [(n + 1, n + 1) for n in range(6)]
        assert once(clouds()) == expected
        for workers in (0, 2):
            with clouds(num_workers=workers) as loader:
                assert epoch(loader) == epoch(loader) == expected
            assert clouds.calls() == s3.stats()["get"] == 0
        assert "decoded again" not in caplog.text
        assert all(
            index_entry[5] > 4 * self.SIZE
            for index_entry in open_cache().directories[0].index.entries()
        )

    def test_a_changed_file_label_or_decode(self, clouds, s3, caplog):
        once(clouds())
        self.put(s3, 0, 9)
        assert once(clouds())[0] == (10, 10)
        assert s3.stats()["get"] >= 1

        def doubled(data):
            return np.load(io.BytesIO(data))["points"] * 2

        assert once(clouds(decode=doubled, num_workers=2))[1] == (3, 3)
        assert caplog.text.count("decoded again") == 1
        s3.reset()
        assert once(clouds(decode=doubled))[1] == (3, 3) and s3.stats()["get"] == 0
        assert once(clouds("v2", doubled))[1] == (3, 3)

    def test_damaged_entries_are_decoded_again(self, clouds, folder, caplog):
        expected = once(clouds())
        for path in segments(folder):
            flip(path, *range(2000, path.stat().st_size, 50_000))
        assert once(clouds()) == expected
        assert clouds.calls() >= 6 and len(cache_warnings(caplog)) == 1

    def test_the_whole_item_is_the_key(self, dataset, urls):
        items = [(asyncload.File(urls[0]), label) for label in range(20)]
        for _ in range(2):
            loader = dataset(items, lambda item: item[1], cache_decoded="v1")
            assert once(loader) == list(range(20))


def test_hits_from_memory_are_not_read_far_ahead_of_the_workers(dataset, s3, tmp_path):
    source = [s3.put("a.bin", b"data")] * 6000
    options = {"batch_size": 50, "cache_validate": False}
    once(dataset(source[:1], **options))
    gate = tmp_path / "gate"

    def decode(data):
        while not gate.exists():
            time.sleep(0.01)
        return data

    with dataset(source, decode, **options) as loader:
        loader.prefetch()
        wait_for(lambda: loader.stats().held_bytes > 1000 * len(b"data"))
        assert settled(lambda: loader.stats().held_bytes, 0.5) < 2000 * len(b"data")
        gate.touch()
        assert epoch(loader) == [b"data"] * 6000


@pytest.mark.parametrize("options", [{}, {"cache_decoded": "v1"}])
def test_hits_are_counted_only_for_batches_that_were_handed_over(dataset, urls, s3, options):
    def after_an_epoch(loader):
        assert epoch(loader) == FILES
        settled(lambda: loader.stats().held_bytes, 0.2)  # the next one has been read ahead
        stats = loader.stats()
        return stats.cache_hits + stats.decoded_hits, stats.cache_misses

    with dataset(PATTERN, bytes, **options) as loader:
        assert after_an_epoch(loader) == (0, COUNT)
        hits, misses = after_an_epoch(loader)
    # Where the two epochs overlapped, a file may have been fetched for both.
    assert hits + misses == 2 * COUNT and hits > COUNT / 2 and misses <= s3.stats()["get"]
