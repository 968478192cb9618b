"""What works under DataLoader keeps working."""

import os
import pickle
import random
import threading
import time

import numpy as np
import pytest

import asyncload
from tests.loader.work import run, script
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
        (lambda: os.kill(os.getpid(), 9), "item 8: two workers ended on this sample"),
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


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"num_workers": 2}, {"persistent_workers": True}], ids=str
)
def test_the_loaders_set_epoch_and_nothing_else_calls_the_datasets(s3, options):
    inner = epochal(numbered(s3, 12))
    subset = Calls(lambda self, i: self.dataset[i], 12, dataset=inner)
    with loader(subset, s3, **options) as wrapped:
        assert flat(wrapped) == flat(wrapped) == [None] * 12
        wrapped.set_epoch(7)
        assert flat(wrapped) == flat(wrapped) == [7] * 12 and inner.number == 7
        wrapped.sampler.set_epoch(20)
        inner.set_epoch(40)
        assert flat(wrapped) == [7 if "persistent_workers" in options else 40] * 12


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


def test_the_workers_never_keep_a_dataset_that_is_out_of_date():
    dataset = Calls(lambda self, i: self.mode, mode="train")
    with loader(dataset, multiprocessing_context="spawn") as wrapped:
        dataset.mode = "test"
        wrapped.prefetch()
        dataset.mode = "train"
        assert flat(wrapped) == ["train"]
        dataset.mode = threading.Lock()
        for _ in range(2):
            with pytest.raises(TypeError, match="dataset's mode"):
                flat(wrapped)


def test_fresh_interpreters_hold_a_large_dataset_once():
    def get(self, index):
        address = self.table.ctypes.data
        with open("/proc/self/maps") as maps:
            for line in maps:
                start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
                if start <= address < end:
                    return "memfd" in line, line.split()[4]

    options = {"num_workers": 2, "batch_size": 2, "multiprocessing_context": "spawn"}
    places = set(samples(Calls(get, 32, table=np.ones(2**20)), **options))
    assert [shared for shared, _ in places] == [True]


SHARED_COUNTER = """
    import sys, torch, asyncload

    class Counted:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.seen[index] += 1
            return index

    if __name__ == "__main__":
        torch.multiprocessing.set_sharing_strategy(sys.argv[1])
        dataset = Counted()
        dataset.seen = torch.zeros(2, 8, dtype=torch.int32).share_memory_().T[:, 1]
        with asyncload.wrap(dataset, 2, num_workers=2, multiprocessing_context="spawn") as loader:
            list(loader), list(loader)
        print(dataset.seen.tolist())
"""


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_fresh_interpreters_share_a_tensor_in_shared_memory(tmp_path, strategy):
    assert run([*script(tmp_path, SHARED_COUNTER), strategy]) == f"{[2] * 8}\n"


def test_an_unpicklable_attribute_is_named():
    dataset = Calls(None, parts=[Calls(None, lock=threading.Lock())])
    with pytest.raises(TypeError, match=r"dataset's parts .*wrap\(lambda: Calls"):
        samples(dataset, multiprocessing_context="spawn")


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_factory_runs_here_and_again_only_where_its_dataset_cannot_be_sent(context):
    def build():
        return Calls(lambda self, i: self.pid, 20, pid=os.getpid(), lock=threading.Lock())

    with loader(build, multiprocessing_context=context) as wrapped:
        assert (len(wrapped), wrapped.dataset.pid) == (3, os.getpid())
        assert (flat(wrapped) == [os.getpid()] * 20) == (context == "fork")


def test_a_factory_that_builds_no_dataset_is_refused():
    with pytest.raises(TypeError, match="must return a dataset with __getitem__"):
        loader(lambda: 3)


def test_an_unstarted_loader_can_be_pickled():
    with pickle.loads(pickle.dumps(loader(list(range(5)), sampler=[4, 2]))) as wrapped:
        assert flat(wrapped) == [4, 2]
        assert list(wrapped.sampler) == [4, 2]


def test_blocking_that_we_cannot_see_is_reported():
    with loader(Calls(lambda *_: time.sleep(0.03) or os.getpid(), 96), num_workers="auto") as ds:
        flat(ds)
        assert "local_path" in str(ds.stats())
        workers = set(flat(ds))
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
