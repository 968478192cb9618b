"""What works under DataLoader keeps working."""

import functools
import os
import pickle
import random
import threading
import time

import numpy as np
import pytest

import asyncload
from asyncload._wrap.clones import Cloner
from tests.wrap.support import Calls, flat, loader, numbered, read, samples


def test_getitems_gets_whole_batches(s3):
    urls = numbered(s3, 10)

    class Batched(Calls):
        def __getitems__(self, indices):
            return [(int(read(urls[i])), len(indices)) for i in indices]

    class Finished(Calls):
        def __getitems__(self, indices):
            return {"total": sum(indices)}

    assert samples(Batched(None, 10), s3) == [(i, 8 if i < 8 else 2) for i in range(10)]
    with loader(Finished(None, 10), collate_fn=lambda batch: batch) as wrapped:
        assert list(wrapped) == [{"total": 28}, {"total": 17}]
    wrapped = loader(Finished(None, 10), collate_fn=lambda batch: batch, transform=lambda s: s)
    with wrapped, pytest.raises(asyncload.DecodeError, match="do its work in collate_fn"):
        list(wrapped)


@pytest.mark.parametrize(
    ("accident", "message"),
    [
        (lambda: os.kill(os.getpid(), 9), r"making a batch failed: .* batch of items 8, 9\)"),
        (lambda: 1 / 0, "__getitems__, for a whole batch, failed"),
    ],
    ids=["crash", "exception"],
)
def test_a_fault_in_getitems_is_blamed_on_the_batch(s3, accident, message):
    urls = numbered(s3, 10)

    class Batched(Calls):
        def __getitems__(self, indices):
            return [int(read(urls[i])) < 9 or accident() for i in indices]

    with pytest.raises(asyncload.DecodeError, match=message):
        samples(Batched(None, 10), s3)


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["dataset", "factory", "transform"])
def test_with_no_workers_an_exit_passes_through(error, where):
    def leave(*args):
        raise error

    dataset = {"dataset": Calls(leave), "factory": leave, "transform": Calls(lambda *_: 0)}[where]
    with pytest.raises(error):
        samples(
            dataset,
            num_workers=0,
            on_error="skip",
            transform=leave if where == "transform" else None,
        )


def test_worker_init_fn_and_worker_info(s3):
    import torch
    from torch.utils.data import get_worker_info

    urls = numbered(s3, 16)

    def init(worker):
        torch.set_grad_enabled(False)
        get_worker_info().dataset.greeting = worker, read(urls[5])

    def get(self, index):
        read(urls[index])
        assert not torch.is_grad_enabled()
        return self.greeting == (get_worker_info().id, b"5"), get_worker_info().num_workers

    assert samples(Calls(get, 16), s3, num_workers=2, worker_init_fn=init) == [(True, 2)] * 16


def epochal(urls):
    class Epochal(Calls):
        def set_epoch(self, number):
            self.number = number % self.period

    def get(self, index):
        read(urls[index])
        return self.number

    return Epochal(get, len(urls), number=None, period=100)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_set_epoch_reaches_the_workers(s3, num_workers):
    inner = epochal(numbered(s3, 12))
    subset = Calls(lambda self, i: self.dataset[i], 12, dataset=inner)
    with loader(subset, s3, num_workers=num_workers) as wrapped:
        assert [flat(wrapped), flat(wrapped)] == [[0] * 12, [1] * 12]
        wrapped.set_epoch(7)
        assert flat(wrapped) == [7] * 12
        inner.period, inner.samples_per_epoch = 5, 12
        assert flat(wrapped) == [8 % 5] * 12
        inner.period = 100
        for number in (40, 41):
            inner.set_epoch(number)
            assert flat(wrapped) == [number] * 12


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_rebound_attribute_takes_effect_in_the_next_epoch(num_workers):
    def get(self, index):
        return self.order[index] * self.transform.scale

    dataset = Calls(get, 4, order=list(range(1000)), transform=Calls(None, scale=1))
    with loader(dataset, num_workers=num_workers) as wrapped:
        assert flat(wrapped) == [0, 1, 2, 3]
        dataset.transform.scale = 10
        assert flat(wrapped) == [0, 10, 20, 30]
        random.Random(0).shuffle(dataset.order)
        dataset.size = 9
        assert flat(wrapped) == [10 * i for i in dataset.order[:9]]
        assert len(wrapped) == 2


def test_an_unchanged_dataset_is_not_sent_again():
    with loader(Calls(lambda self, i: os.getpid(), rate=0.5)) as wrapped:
        first = flat(wrapped)
        wrapped.dataset.rate = float("0.5")
        assert flat(wrapped) == first


def test_the_workers_never_keep_a_dataset_that_is_out_of_date():
    dataset = Calls(lambda self, i: self.mode, mode="train")
    with loader(dataset) as wrapped:
        dataset.mode = "test"
        wrapped.prefetch()
        dataset.mode = "train"
        assert flat(wrapped) == ["train"]
        dataset.mode = threading.Lock()
        for _ in range(2):
            with pytest.raises(TypeError, match=r"dataset\.mode"):
                flat(wrapped)


def test_a_large_dataset_is_held_once():
    def get(self, index):
        address = self.table.ctypes.data
        with open("/proc/self/maps") as maps:
            for line in maps:
                start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
                if start <= address < end:
                    return "memfd" in line, line.split()[4]

    places = set(samples(Calls(get, 32, table=np.ones(2**20)), num_workers=2, batch_size=2))
    assert [shared for shared, _ in places] == [True]


def test_an_unpicklable_attribute_is_named():
    dataset = Calls(None, parts=[Calls(None, lock=threading.Lock())])
    with pytest.raises(TypeError, match=r"dataset\.parts\[0\]\.lock .*wrap\(lambda: Calls"):
        samples(dataset)


def test_a_factory_shows_its_length_and_plain_attributes():
    with loader(lambda: Calls(lambda _, i: i, 20, classes=["a"], lock=threading.Lock())) as wrapped:
        assert (len(wrapped), len(wrapped.dataset), wrapped.dataset.classes) == (3, 20, ["a"])
        assert not hasattr(wrapped.dataset, "lock")
        assert flat(wrapped) == list(range(20))


def test_a_failing_factory_is_reported():
    with pytest.raises(asyncload.AsyncloadError, match="__getitem__"):
        samples(lambda: 3)


def test_an_unstarted_loader_can_be_pickled():
    with pickle.loads(pickle.dumps(loader(list(range(5)), sampler=[4, 2]))) as wrapped:
        assert flat(wrapped) == [4, 2]
        assert list(wrapped.sampler) == [4, 2]


def test_blocking_that_we_cannot_see_is_reported():
    with loader(Calls(lambda *_: time.sleep(0.03) or os.getpid(), 400), num_workers="auto") as ds:
        workers = set(flat(ds))
        assert "local_path" in str(ds.stats())
    assert len(workers) > len(os.sched_getaffinity(0))


def test_several_ranks_need_shard(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="shard"):
        samples(list(range(8)))
    assert samples(list(range(8)), shard=True, batch_size=2, num_workers=0) == [2, 3, 6, 7]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (iter([1]), {}, "map-style"),
        ([1], {"remote": 3}, "remote .* 3"),
        ([1], {"overlap": "no"}, "overlap .* 'no'"),
        ([1], {"cache_decoded": "v1"}, "cache_decoded='v1'"),
        ([1], {"batchsize": 2}, "batchsize"),
    ],
)
def test_bad_arguments(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        asyncload.wrap(dataset, **options)


def test_copies_share_data_and_handles_but_not_state():
    class Slotted:
        __slots__ = ("notes",)

    class Owner:
        def __init__(self):
            self.large, self.lock, self.rng = list(range(1000)), threading.Lock(), random.Random()
            self.slotted = Slotted()
            self.slotted.notes = self.alias = []
            self.sentinel, self.names = Slotted(), {self.slotted: "found"}
            self.ways = [self.me, lambda: self, functools.partial(Owner.me, self)]

        def me(self):
            return self

    owner = Owner()
    twin = Cloner().dataset(owner)
    assert all(getattr(twin, name) is getattr(owner, name) for name in ("large", "lock", "rng"))
    assert twin.slotted.notes is twin.alias is not owner.alias
    assert [way() for way in twin.ways] == [twin] * 3
    assert twin.sentinel is owner.sentinel
    assert twin.names[twin.slotted] == "found"
