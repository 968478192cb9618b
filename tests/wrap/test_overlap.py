"""Samples run in between one another, and none can tell."""

import itertools
import os
import random
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import asyncload
from asyncload._wrap import random_state
from tests.wrap.support import Calls, flat, loader, numbered, read, samples


@pytest.fixture
def urls(s3):
    s3.set(latency_ms=10)
    return numbered(s3, 24)


def with_global(urls):
    def get(self, index):
        from tests.wrap.support import STATE

        STATE["label"] = index
        read(urls[index])
        return STATE["label"]

    return Calls(get, len(urls))


def with_lock(urls):
    def get(self, index):
        with self.lock:
            return int(read(urls[index]))

    return lambda: Calls(get, len(urls), lock=threading.Lock())


def test_state_set_before_an_open_survives_it(s3, urls, caplog):
    def get(self, index):
        self.label = self.inner.label = self.notes["label"] = self.buffer[0] = index
        self.seen.clear()
        self.seen.append(index)
        data = int(read(urls[index]))
        return {self.label, self.inner.label, self.notes["label"], self.buffer[0], *self.seen, data}

    dataset = Calls(get, 24, inner=Calls(None), notes={}, seen=[], buffer=np.zeros(1, int))
    assert samples(dataset, s3) == [{i} for i in range(24)]
    assert "overlap=False" not in caplog.text


def test_a_module_global_makes_samples_run_one_at_a_time(s3, urls, caplog):
    assert samples(with_global(urls), s3) == list(range(24))
    assert "overlap=False" in caplog.text


def test_overlap_false_serves_globals_and_locks(s3, urls):
    assert samples(with_global(urls), s3, overlap=False) == list(range(24))
    assert samples(with_lock(urls), s3, overlap=False) == list(range(24))


def test_a_dataset_that_never_repeats_itself_is_not_blamed(s3, urls, caplog):
    assert len(samples(Calls(lambda _, i: (read(urls[i]), os.urandom(8)), 24), s3)) == 24
    assert "overlap=False" not in caplog.text


def test_the_check_leaves_a_sample_that_was_edited_in_place_alone(s3, urls):
    def get(self, index):
        read(urls[index])
        self.boxes[index] *= 2
        return self.boxes[index]

    boxes = samples(Calls(get, 24, boxes=np.ones((24, 200))), s3, sampler=list(range(24)))
    assert np.array_equal(boxes, np.full((24, 200), 2))


def test_a_deadlock_names_the_option(s3, urls):
    with pytest.raises(asyncload.AsyncloadError, match="overlap=False"):
        samples(with_lock(urls), s3, timeout=3)


def test_draws_and_grad_mode_do_not_depend_on_timing(s3, urls, tmp_path):
    import torch

    def get(self, index):
        draws = []
        with torch.set_grad_enabled(index % 2 == 0):
            for url in (urls[index], urls[index], urls[-index]):
                draws += [random.gauss(0, 1), np.random.normal(), torch.randn(1).item()]
                read(url)
            with torch.inference_mode(index % 3 == 0):
                read(urls[0])
                assert torch.is_inference_mode_enabled() == (index % 3 == 0)
            return draws, torch.is_grad_enabled()

    dataset = Calls(get, 24)
    alone = samples(dataset, s3, seed=1, num_workers=0)
    assert [grad for _, grad in alone] == [i % 2 == 0 for i in range(24)]
    assert len({draws[4] for draws, _ in alone}) == 24
    with loader(dataset, s3, seed=1, num_workers=2, cache_dir=tmp_path) as wrapped:
        for _ in ("cold", "warm"):
            wrapped.set_epoch(0)
            assert flat(wrapped) == alone


def test_draws_do_not_depend_on_who_lists_a_long_folder_first(tmp_path):
    for i in range(1000):
        (tmp_path / str(i)).touch()

    def get(self, index):
        return np.random.normal(), len(os.listdir(tmp_path)), np.random.normal()

    with loader(Calls(get), remote=tmp_path, num_workers=0) as wrapped:
        first = flat(wrapped)
        wrapped.set_epoch(0)
        assert flat(wrapped) == first


def test_an_import_that_reads_is_never_seen_half_done(s3, urls, tmp_path):
    (tmp_path / "late.py").write_text(f"with open({urls[7]!r}) as f:\n    VALUE = f.read()\n")

    def get(self, index):
        if index == 0:
            return "7"
        sys.path.append(str(tmp_path))
        import late

        return late.VALUE

    assert samples(Calls(get, 16), s3) == ["7"] * 16


def test_a_large_shared_handle_is_not_moved_between_seek_and_read(s3, urls):
    step = 3 * 2**19
    url = s3.put("large", b"".join(bytes([i]) * step for i in range(24)))

    def get(self, index):
        if self.file is None:
            self.file = open(url, "rb")  # noqa: SIM115
        read(urls[index])
        self.file.seek(index * step)
        return self.file.read(1)[0]

    assert samples(Calls(get, 24, file=None), s3) == list(range(24))


def test_what_is_loaded_on_first_use_is_loaded_once(s3, urls):
    def get(self, index):
        if self.table is None:
            self.table = os.urandom(8)
        read(urls[index])
        return self.table

    assert len(set(samples(Calls(get, 24, table=None), s3))) == 1


def test_copies_are_freed_without_running_their_finalizer(s3, urls):
    class Closing(Calls):
        def __del__(self):
            self.closed.set()

    def get(self, index):
        from tests.wrap.support import STATE

        read(urls[index])
        STATE.setdefault("copies", weakref.WeakSet()).add(self)
        return len(STATE["copies"]), self.closed.is_set()

    def build():
        return Closing(get, 8, closed=threading.Event())

    with loader(build, s3, sampler=list(range(8))) as wrapped:
        alive, closed = zip(*(sample for _ in range(5) for sample in flat(wrapped)), strict=True)
    assert max(alive) <= 1 + 8  # the dataset, and a copy for each sample
    assert not any(closed)


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_cancelling_gets_past_a_retry_loop(s3, urls, caught):
    def get(self, index):
        while True:
            try:
                return [int(read(url)) for url in urls[index::-6]][0]  # noqa: RUF015
            except caught:
                continue

    with loader(Calls(get, 24), s3, batch_size=2) as wrapped:
        for epoch in (0, 5, 9):
            wrapped.set_epoch(epoch)
            assert next(iter(wrapped)) == [0, 1]
        wrapped.set_epoch(20)
        assert flat(wrapped) == list(range(24))


def test_parked_samples_count_toward_prefetch_bytes(s3):
    urls = [s3.put(f"big/{i}", bytes(2**20)) for i in range(8)]
    s3.set(latency_ms=10)

    def get(self, index):
        from tests.wrap.support import STATE

        STATE["open"] = STATE.get("open", 0) + 1
        most = STATE["open"]
        read(urls[index % 8]), read(urls[-index % 8])
        STATE["open"] -= 1
        return most, os.urandom(8)  # or the overlap check would see the global, and end overlap

    options = {"batch_size": 2, "io_concurrency": 64}
    tight = samples(Calls(get, 120), s3, prefetch_bytes="8MB", **options)
    loose = samples(Calls(get, 120), s3, prefetch_bytes="1GB", **options)
    assert max(tight[80:])[0] <= 12 < max(loose)[0]


def test_a_worker_keeps_no_sample_that_was_delivered(s3):
    urls = numbered(s3, 8)
    s3.set(latency_ms=10)

    def get(self, index):
        from tests.wrap.support import STATE

        made = STATE.setdefault("made", weakref.WeakValueDictionary())
        read(urls[index % 8])
        # Not the index, which starts again as soon as the next epoch is read ahead.
        number = STATE["number"] = STATE.get("number", 0) + 1
        long_gone = sum(other < number - 100 for other in made)  # the budget holds 40
        made[number] = sample = np.full(100_000, long_gone, np.uint8)
        return sample

    with loader(
        Calls(get, 200), s3, batch_size=4, collate_fn=None, prefetch_bytes="4MB"
    ) as wrapped:
        assert [int(row[0]) for batch in wrapped for row in batch] == [0] * 200


def test_samples_that_never_park_do_not_hold_back_one_that_did(s3):
    urls = numbered(s3, 2)

    def get(self, index):
        from tests.wrap.support import STATE

        STATE["run"] = STATE.get("run", 0) + 1
        if index in (0, 200):
            read(urls[bool(index)])
        time.sleep(0.012)
        return STATE["run"]

    with loader(Calls(get, 2000), s3) as wrapped:
        run_before_it_ended = flat(itertools.islice(wrapped, 26))[200]
    assert run_before_it_ended < 1000


@pytest.mark.parametrize("remote", [True, False])
def test_large_results_keep_their_bytes_when_tasks_end_out_of_turn(s3, tmp_path, remote):
    s3.set(latency_ms=2, tail_rate=0.05, tail_ms=150)
    urls, marker = numbered(s3, 200), tmp_path / "killed"

    def get(self, index):
        value = int(read(urls[index])) if remote else index
        if index == 120 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), 9)
        return np.full(50_000 * (1 + index // 16 % 5), value, np.int32)

    options = {"batch_size": 16, "collate_fn": None, "num_workers": 2}
    with loader(Calls(get, 200), s3, **options) as wrapped:
        for _ in range(2):
            found = [row.unique().tolist() for batch in wrapped for row in batch]
            assert found == [[index] for index in range(200)]
        assert wrapped.stats().worker_restarts == 1


@pytest.mark.parametrize("as_bytes", [True, False])
def test_the_state_of_random_is_restored_whole(monkeypatch, as_bytes):
    assert random_state._memory is not None
    if not as_bytes:
        monkeypatch.setattr(random_state, "_memory", None)
    for draws in (1, 3, 1001):
        random.seed(draws)
        for _ in range(draws):
            random.gauss(0, 1)  # an odd number leaves a spare draw
        saved, expected = random_state.get_state(), random.getstate()
        random.seed(0)
        random_state.set_state(saved)
        assert random.getstate() == expected
