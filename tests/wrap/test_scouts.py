"""Scouts make one worker's reads overlap, and what they fetch is never used stale."""

import io
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from asyncload._workers.io_client import IOClient
from asyncload._wrap import sandbox
from asyncload._wrap.hooks import HOOKS
from tests.loader.work import eventually
from tests.wrap.support import Calls, flat, loader, npy, numbered, read, samples

pytestmark = pytest.mark.skipif(not sandbox.available(), reason="needs Linux with seccomp")
COUNT = 96


def png(value, size=48):
    Image.new("L", (size, size), value).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def urls(s3):
    s3.set(latency_ms=150)
    return numbered(s3, COUNT)


def assert_overlapped(s3, files):
    stats = s3.stats()
    assert stats["peak_in_flight"] >= 16
    assert stats["get"] <= 1.2 * files


@pytest.mark.parametrize("kind", ["png", "npy", "png of a known size"])
def test_an_image_and_its_mask(s3, kind):
    encode = npy if kind == "npy" else png
    for index in range(COUNT):
        s3.put(f"images/{index}.{kind[:3]}", encode(index))
        s3.put(f"masks/{index}.{kind[:3]}", encode(index + 1))
    s3.set(latency_ms=150)

    def load(url):
        if kind == "npy":
            return int(np.load(url))
        with Image.open(url) as image:
            return image.getpixel((40, 40) if "known" in kind else (0, 0))

    def get(self, index):
        return [load(f"s3://data/{part}/{index}.{kind[:3]}") for part in ("images", "masks")]

    with loader(Calls(get, COUNT), s3, sampler=range(COUNT)) as wrapped:
        assert flat(wrapped) == [[index, index + 1] for index in range(COUNT)]
        waited = wrapped.stats().storage_wait_seconds
    assert_overlapped(s3, 2 * COUNT)
    assert "scouts" not in str(wrapped.stats()) and waited > 0


@pytest.mark.parametrize("habit", ["a draw", "a bare except", "a first-use read", "__getitems__"])
def test_other_habits_still_overlap(s3, urls, habit):
    def get(self, index):
        if habit == "a draw":
            return int(read(urls[index])) + 0 * len(read(urls[random.randrange(COUNT)]))
        if habit == "a first-use read" and self.mean is None:
            self.mean = read(urls[5])
        while True:
            try:
                return int(read(urls[index]))
            except:  # noqa: E722
                index = random.randrange(COUNT)

    class Batched(Calls):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    dataset = (Batched if habit == "__getitems__" else Calls)(get, COUNT, mean=None)
    assert samples(dataset, s3, sampler=range(COUNT)) == list(range(COUNT))
    assert_overlapped(s3, COUNT * (2 if habit == "a draw" else 1))


@pytest.mark.parametrize("fault", ["miss", "die", "overlap", "unconfined"])
def test_stats_says_when_there_are_no_scouts(s3, monkeypatch, fault):
    urls = numbered(s3, 64)

    def get(self, index):
        if HOOKS.access.scouting:
            return os._exit(3) if fault == "die" else read(f"s3://data/none/{index}")
        time.sleep(0.002)
        return int(read(urls[index % 64]))

    def refuse(keep):
        raise OSError("no filter")

    if fault == "unconfined":
        monkeypatch.setattr(sandbox, "confine", refuse)
    said = {"miss": "naming other files", "die": "status 3", "overlap": "overlap is False"}
    with loader(Calls(get, 64_000), s3, overlap=fault != "overlap") as wrapped:
        for step, batch in enumerate(wrapped):
            assert batch == [(8 * step + n) % 64 for n in range(8)]
            if said.get(fault, "no filter") in str(wrapped.stats()):
                break
        assert step < 500


def test_none_runs_for_a_dataset_that_reads_nothing_remote():
    def get(self, index):
        parent = os.getppid()
        return len(Path(f"/proc/{parent}/task/{parent}/children").read_text().split())

    assert set(samples(Calls(get, 64))) == {1}


def test_they_keep_within_prefetch_bytes(s3):
    urls = [s3.put(f"big/{index}", bytes(2**20)) for index in range(200)]
    dataset = Calls(lambda self, index: len(read(urls[index])), 200)
    with loader(dataset, s3, batch_size=2, prefetch_bytes="16MB") as wrapped:
        batches = iter(wrapped)
        next(batches)
        eventually(lambda: s3.stats()["get"] >= 8)
        time.sleep(0.5)
        assert s3.stats()["get"] <= 40
        assert flat(batches) == [2**20] * 198


def test_the_frames_of_the_very_first_clip_overlap(s3):
    frames = [s3.put(f"frames/{index}.png", png(index)) for index in range(64)]
    s3.set(latency_ms=150)

    def get(self, index):
        return [Image.open(io.BytesIO(read(frame))).getpixel((0, 0)) for frame in frames]

    assert samples(Calls(get, 1), s3) == [list(range(64))]
    assert s3.stats()["peak_in_flight"] >= 16


def test_a_worker_does_not_ask_for_each_file_that_came_after_its_batch_began(s3, monkeypatch):
    urls, asked, ask = numbered(s3, COUNT), [], IOClient.ask
    monkeypatch.setattr(IOClient, "ask", lambda *args: asked.append(args) or ask(*args))

    def get(self, index):
        if index == 1 and not HOOKS.access.scouting:
            eventually(lambda: s3.stats()["get"] >= COUNT)
        return int(read(urls[index])), len(asked)

    values, counts = zip(*samples(Calls(get, COUNT), s3, batch_size=COUNT), strict=True)
    assert values == tuple(range(COUNT))
    assert 2 <= counts[-1] < COUNT / 2


@pytest.mark.parametrize("persistent", [False, True])
def test_the_next_epochs_files_are_fetched_early_and_then_only_checked(s3, persistent):
    def name(self, index):
        return f"n/{random.random()}"

    def get(self, index):
        return read(f"s3://data/{name(self, index)}")

    def fetched():
        reads = [event.name for event in wrapped._epochs.trace() if event.group == "reads"]
        return [reads.count(f"s3://data/{key}") for key in second[:8]]

    with loader(Calls(name, 32), seed=1, num_workers=0) as dry_run:
        first, second = flat(dry_run), flat(dry_run)
    for key in first + second:
        s3.put(key, b"old")
    with loader(Calls(get, 32), s3, seed=1, persistent_workers=persistent) as wrapped:
        batches = iter(wrapped)
        next(batches)
        eventually(lambda: all(fetched()))
        assert flat(batches) == [b"old"] * 24
        s3.put(second[0], b"new")
        assert flat(wrapped) == [b"new"] + [b"old"] * 31
        assert fetched() == [2] + [1] * 7


def test_all_of_25_rewritten_files_among_5000_are_seen_and_no_other_is_fetched(s3, tmp_path):
    urls = [s3.put(f"n/{index}", b"%8d" % index) for index in range(5000)]
    dataset = Calls(lambda self, index: int(read(urls[index])), 5000)
    changed = set(random.Random(0).sample(range(5000), 25))
    with loader(dataset, s3, batch_size=100, cache_dir=tmp_path) as wrapped:
        assert flat(wrapped) == list(range(5000))
        for index in changed:
            s3.put(f"n/{index}", b"%8d" % -index)
        s3.reset()
        assert flat(wrapped) == [-index if index in changed else index for index in range(5000)]
        assert s3.stats()["bytes"] == 25 * 8


@pytest.mark.parametrize("how", ["open", "replace", "os.open", "remove"])
def test_one_workers_write_drops_what_was_fetched_for_another(tmp_path, how):
    for index in range(64):
        (tmp_path / str(index)).write_text("old")

    def get(self, index):
        target = tmp_path / str(index + 9)  # the other worker's, and not yet begun
        if index + 9 < 64 and how == "open":
            target.write_text("new")
        elif index + 9 < 64 and how == "replace":
            (staged := tmp_path / f"staged-{index}").write_text("new")
            os.replace(staged, target)
        elif index + 9 < 64 and how == "os.open":
            os.write(fd := os.open(target, os.O_WRONLY), b"new")
            os.close(fd)
        elif index + 9 < 64:
            target.unlink()
        time.sleep(0.003)
        try:
            return (tmp_path / str(index)).read_text()
        except FileNotFoundError:
            return "new"

    found = samples(Calls(get, 64), remote=tmp_path, batch_size=1, num_workers=2)
    assert found == ["old"] * 9 + ["new"] * 55


def test_not_found_is_never_answered_from_what_a_scout_saw(s3):
    def get(self, index):
        try:
            return os.path.exists(f"s3://data/n/{index}") and int(read(f"s3://data/n/{index}"))
        except FileNotFoundError:
            return None

    with loader(Calls(get, 64), s3, batch_size=1) as wrapped:
        batches = iter(wrapped)
        next(batches)
        eventually(lambda: s3.stats()["head"] >= 64)
        numbered(s3, 64)
        assert flat(batches)[2:] == list(range(3, 64))
