"""Large arrays that workers write straight into their batch."""

import mmap
import os
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import asyncload
from asyncload._ipc.arena import Allocator
from asyncload._ipc.messages import Written
from asyncload._pipeline.seating import Seating
from tests.loader.work import SIDE, first_time, number, picture, write_files

COUNT, BATCH = 100, 8  # the last batch is short


def in_either_order(n):
    return dict([("a", picture(n)), ("b", picture(n + COUNT))][:: 1 if n % 3 else -1])


REGULAR = {
    "array": lambda n: (picture(n), n),
    "tensor": lambda n: (torch.from_numpy(picture(n)).to(torch.bfloat16), n),
    "two of a size": lambda n: (picture(n), picture(n + COUNT), n),
    "smaller first": lambda n: (picture(n, 64), picture(n), f"caption {n}"),
}
IRREGULAR = {
    "keys in either order": in_either_order,
    "one array twice": lambda n: (picture(n),) * 2,
    "some cropped": lambda n: (picture(n, SIDE + (n % 5 == 0))[:SIDE, :SIDE], n),
    "some transposed": lambda n: (picture(n) if n % 5 else picture(n).T, n),
    "some of another type": lambda n: (picture(n) if n % 11 else picture(n).view(np.int32), n),
    "shapes change": lambda n: (picture(n, SIDE + n // BATCH // 5 * 8), n),
    "the rest grows": lambda n: (picture(n), "x" * (1 if n < 60 else 20_000)),
}


@pytest.fixture
def paths(tmp_path):
    return write_files(tmp_path / "files", COUNT)


def slowly(sample):
    """A batch that is quick to decode is one task, which needs no seats."""

    def decode(data):
        time.sleep(0.01)
        return sample(number(data))

    return decode


def is_seated(batch):
    return any(torch.is_tensor(t) and not t.data_ptr() % mmap.PAGESIZE for t in batch)


def check(batches, sample, groups=None):
    groups = groups or [range(at, min(at + BATCH, COUNT)) for at in range(0, COUNT, BATCH)]
    for batch, group in zip(batches, groups, strict=True):
        expected = default_collate([sample(n) for n in group])
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            if torch.is_tensor(expected[key]):
                torch.testing.assert_close(batch[key], expected[key], rtol=0, atol=0)
            else:
                assert batch[key] == expected[key]


@pytest.fixture
def load(make, paths):
    options = {"batch_size": BATCH, "num_workers": 2, "prefetch_bytes": "2MB"}
    return lambda sample, **more: make(paths, slowly(sample), **options | more)


@pytest.mark.parametrize("kind", REGULAR)
def test_regular_batches_are_built_in_place(load, kind):
    batches = list(load(REGULAR[kind]))  # all kept, so that none may overwrite another
    check(batches, REGULAR[kind])
    assert sum(map(is_seated, batches)) >= 3


@pytest.mark.parametrize("kind", IRREGULAR)
def test_a_wrong_guess_changes_no_batch(load, kind):
    check(load(IRREGULAR[kind]), IRREGULAR[kind])


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_bad_sample_leaves_no_empty_seat(load, on_error):
    bad = {50, 55, *range(64, 72)}

    def sample(n):
        if n in bad:
            raise ValueError("bad")
        return picture(n), n

    batches = list(load(sample, on_error=on_error))
    groups = [batch[1].tolist() for batch in batches]
    assert {n for group in groups for n in group} == set(range(COUNT)) - bad
    check(batches, sample, groups)
    assert any(map(is_seated, batches[9:]))


def test_seats_outlive_the_worker_that_filled_them(load, tmp_path):
    def sample(n):
        if n in (61, 86) and first_time(tmp_path / str(n)):
            os.kill(os.getpid(), signal.SIGKILL)
        return picture(n), n

    batches = list(load(sample))
    check(batches, REGULAR["array"])
    assert (tmp_path / "86").exists()
    assert is_seated(batches[86 // BATCH])


def test_abandoned_batches_give_their_seats_back(load):
    dataset = load(REGULAR["array"])
    check(dataset, REGULAR["array"])
    addresses = []
    for epoch in range(40):
        dataset.set_epoch(2 * epoch)  # not the one that was read ahead
        batch = next(iter(dataset))
        check([batch], REGULAR["array"], [range(BATCH)])
        assert is_seated(batch)
        addresses.append(batch[0].data_ptr())
    assert len(set(addresses)) < 20


def test_seats_come_back_after_a_change_of_shape(make, tmp_path):
    def sample(n):
        return picture(n, SIDE if n < 40 else SIDE + 8), n

    paths = write_files(tmp_path / "many", 480)
    batches = list(make(paths, slowly(sample), num_workers=2, prefetch_bytes="2MB"))
    check(batches, sample, [range(at, at + 4) for at in range(0, 480, 4)])
    assert any(map(is_seated, batches[-10:]))


def test_a_guess_beyond_the_budget_or_the_arena_reserves_nothing():
    allocator = Allocator(SimpleNamespace(view=range(10**9)))
    seating = Seating(allocator)
    seating.collated(1, Written("batch", 48_000_200, row=48_000_000), offered=False)
    assert seating.reserve(2, most=64_000_000) is None
    assert seating.reserve(2000, most=10**12) is None
    assert allocator.used == 0
    assert seating.reserve(1, most=64_000_000).row == 48_000_000


class Pictures:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            return slowly(REGULAR["array"])(file.read())


def test_wrap_builds_batches_in_place(paths, no_leaks):
    options = {"batch_size": BATCH, "num_workers": 2, "prefetch_bytes": "2MB"}
    with asyncload.wrap(Pictures(paths), remote=os.path.dirname(paths[0]), **options) as loader:
        batches = list(loader)
    check(batches, REGULAR["array"])
    assert sum(map(is_seated, batches)) >= 3
