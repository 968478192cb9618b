"""A dataset that carries state from sample to sample behaves as in one of DataLoader's workers."""

import collections
import copy
import functools
import itertools
import random
import time

import numpy as np
import pytest

from asyncload._wrap.scout_copies import ScoutCloner
from tests.wrap.support import Calls, flat, loader, numbered, read, samples

COUNT = 192


@pytest.fixture
def urls(s3):
    s3.set(latency_ms=2)
    return numbered(s3, COUNT)


def test_a_pool_of_recent_samples_fills_as_under_dataloader(s3, urls):
    """YOLO's mosaic draws its partners this way."""

    def get(self, index):
        self.pool.append(int(read(urls[index])))
        del self.pool[:-128]
        return random.choice(self.pool)

    drawn = samples(Calls(get, COUNT, pool=[]), s3, num_workers=2, batch_size=16, seed=0)
    assert collections.Counter(drawn).most_common(1)[0][1] <= 15


@pytest.mark.parametrize("kind", ["dict", "lru_cache"])
def test_a_memo_lasts(s3, urls, kind):
    class Volumes(Calls):
        @functools.lru_cache  # noqa: B019
        def load(self, number):
            return read(urls[number])

    def get(self, index):
        if kind == "lru_cache":
            before = self.load.cache_info().misses
            self.load(index % 6)
            return self.load.cache_info().misses > before
        if missed := index % 6 not in self.memo:
            self.memo[index % 6] = read(urls[index % 6])
        return missed

    with loader(Volumes(get, COUNT, memo={}), s3, num_workers=2, batch_size=16) as wrapped:
        assert sum(flat(wrapped)) + sum(flat(wrapped)) <= 12


def test_state_that_first_appears_late_loses_no_sample(s3, urls):
    def get(self, index):
        number = int(read(urls[index]))
        self.late += index >= 50
        return number, self.late

    found = samples(Calls(get, COUNT, late=0), s3, sampler=range(COUNT))
    assert [number for number, _ in found] == list(range(COUNT))
    assert sorted(late for _, late in found[50:]) == list(range(1, COUNT - 49))


def test_finding_out_which_files_are_wanted_changes_nothing(s3, urls):
    def get(self, index):
        self.calls += 1
        self.records[index]["visits"] += 1
        self.log.append(index)
        number = int(read(urls[index]))
        self.visits[index] += 1
        ticket = next(self.tickets)
        read(urls[-index])
        counts = self.records[index]["visits"], self.visits[index]
        return number, self.calls - 1, len(self.log) - 1001, ticket, *counts

    def build():
        large = {"records": [{"visits": 0} for _ in range(1000)], "log": [0] * 1000}
        return Calls(get, 48, calls=0, visits=np.zeros(1000), tickets=itertools.count(), **large)

    assert samples(build, s3, sampler=range(48)) == [(i, i, i, i, 1, 1) for i in range(48)]


@pytest.mark.parametrize("files", [1, 3])
def test_reads_still_overlap_and_none_is_repeated(s3, urls, files, tmp_path):
    def get(self, index):
        self.calls += 1
        first = next(key for key, value in self.table.items() if value == index * files)
        return [int(read(url)) for url in urls[self.table.setdefault(first, 0) :][:files]]

    s3.set(latency_ms=40)
    s3.reset()
    options = {"sampler": range(64), "batch_size": 32, "cache_dir": tmp_path / "cache"}
    with loader(
        Calls(get, 64, calls=0, table={n: n for n in range(1000)}), s3, **options
    ) as wrapped:
        for _ in ("cold", "warm"):
            assert flat(flat(wrapped)) == list(range(64 * files))
            assert s3.stats()["peak_in_flight"] >= 16
            assert s3.stats()["get"] == 64 * files


def test_a_dataset_that_catches_everything_and_tries_another_sample(s3, urls):
    def get(self, index):
        self.calls += 1
        while True:
            try:
                return int(read(urls[index])), self.calls - 1
            except BaseException:
                index = random.randrange(COUNT)

    assert samples(Calls(get, COUNT, calls=0), s3) == [(i, i) for i in range(COUNT)]


@pytest.mark.parametrize("options", [{}, {"overlap": False}, {"num_workers": 0}], ids=str)
def test_transform_runs_before_the_next_sample_reuses_a_buffer(s3, urls, options):
    def get(self, index):
        self.scratch[:] = int(read(urls[index]))
        return self.scratch

    found = samples(Calls(get, 64, scratch=np.zeros(20_000)), s3, transform=np.copy, **options)
    assert [int(sample[0]) for sample in found] == list(range(64))


def test_scouts_add_no_entries_of_their_own_to_a_cached_method(s3, urls):
    class Slices(Calls):
        @functools.lru_cache(None)  # noqa: B019
        def volume(self, number):
            return read(urls[number])

    def get(self, index):
        self.volume(index % 6)
        return int(read(urls[6 + index])), self.volume.cache_info().currsize

    numbers, sizes = zip(*samples(Slices(get, 96), s3), strict=True)
    assert numbers == tuple(range(6, 102)) and max(sizes) == 6


def test_an_item_that_moves_from_one_list_to_another_is_a_change(s3, urls):
    def get(self, index):
        read(urls[index])
        if index:
            self.done.append(self.todo.pop())
        return len(self.done)

    found = samples(Calls(get, 16, done=[], todo=list(range(16))), s3)
    assert found == list(range(16))


@pytest.mark.parametrize(("caught", "pause"), [(Exception, 0.01), (BaseException, 0)])
def test_a_retry_loop_that_fails_only_in_a_scout_is_no_hang(s3, urls, caplog, caught, pause):
    def get(self, index):
        while True:
            try:
                self.visits[index] += 1  # a scout may not write to a large array
                self.calls += 1
                return int(read(urls[index])), self.calls - 1
            except caught:
                time.sleep(pause) if pause else None

    found = samples(Calls(get, 24, calls=0, visits=np.zeros(1000)), s3, timeout=10)
    assert found == [(i, i) for i in range(24)]
    assert "reads do not overlap" in caplog.text


def test_what_a_stopped_scout_leaves_half_built_prints_nothing(s3, urls, capfd):
    class Reader:
        def __init__(self, url):
            self.data = read(url)

        def __del__(self):
            assert self.data != b"7", "the user's own fault"

    def get(self, index):
        self.calls += 1
        return int(Reader(urls[index]).data)

    assert samples(Calls(get, 16, calls=0), s3, sampler=range(16)) == list(range(16))
    printed = capfd.readouterr().err
    assert "the user's own fault" in printed and "AttributeError" not in printed


def test_scouts_that_always_fail_are_reported(s3, urls, caplog):
    def get(self, index):
        self.calls += 1
        return int(read(urls[next(self.tickets) % COUNT]))

    found = samples(
        lambda: Calls(get, 64, calls=0, tickets=itertools.count()), s3, sampler=range(64)
    )
    assert found == list(range(64))
    assert "reads do not overlap" in caplog.text


@pytest.mark.parametrize("count", [8, 96, 1000])
def test_a_scout_can_use_records_pools_and_memos_and_changes_none(count):
    def build():
        records = [{"boxes": [[n] * 4] * 40, "tags": [0] * 300, "name": n} for n in range(count)]
        pool = [{"name": n} for n in range(count)]
        return Calls(None, records=records, pool=pool, memo={n: [n] for n in range(len(pool))})

    def get(self):
        record, kept = copy.deepcopy(self.records[5]), self.records[6]
        record["tags"].append(record.pop("name"))
        kept["boxes"][0][0] += kept.pop("name")
        self.pool.append({"name": -1})
        self.pool.pop(0)["name"] = None
        del self.pool[:-4]
        self.memo["new"] = self.memo.pop(1)
        self.memo["new"].append(2)
        return record, kept["boxes"][0], list(self.pool), self.memo["new"], len(self.memo)

    dataset = build()
    assert get(ScoutCloner().dataset(dataset)) == get(build())
    assert vars(dataset) == vars(build())
