import collections
import dataclasses
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch

import asyncload
from asyncload._loader.staging import Stager, own_gpu
from tests.loader.work import ids, number

cuda = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not cuda, reason="needs a CUDA device")


def test_nested_batches_move_to_the_device(make, paths):
    dataset = make(paths, lambda data: {"x": (np.zeros(50_000), "name")}, device="meta")
    for epoch in (0, 5):  # the second drops batches that were staged on a wrong guess
        dataset.set_epoch(epoch)
        batches = list(dataset)
        assert [batch["x"][0].device.type for batch in batches] == ["meta"] * 10
        assert batches[0]["x"][1] == ("name",) * 4


@pytest.mark.skipif(cuda, reason="needs a machine without CUDA")
def test_without_cuda_pinning_is_skipped_and_a_cuda_device_refused(make, paths):
    with pytest.warns(UserWarning, match="pin_memory is skipped"):
        assert ids(make(paths, pin_memory=True))[0] == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="CUDA is not available"):
        list(make(paths, device="cuda"))


def test_each_rank_uses_its_own_gpu():
    assert [own_gpu(0, 3, 8), own_gpu(5, 3, 8), own_gpu(0, 3, 1), own_gpu(0, None, 8)] == [
        3,
        5,
        0,
        0,
    ]


@pytest.mark.parametrize(("actor", "gpu"), [("an id", 0), (None, 1)])
def test_a_ray_worker_stays_on_the_gpu_that_it_was_given(monkeypatch, actor, gpu):
    context = types.SimpleNamespace(get_actor_id=lambda: actor)
    ray = types.SimpleNamespace(is_initialized=lambda: True, get_runtime_context=lambda: context)
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert Stager(True, None)._gpu == gpu


def test_only_the_training_thread_touches_a_device_other_than_cuda():
    threads = []

    class Watched(torch.Tensor):
        def to(self, *arguments, **options):
            threads.append(threading.current_thread())
            return super().to(*arguments, **options)

    stager = Stager(False, torch.device("meta"))
    [moved] = stager.collect(stager.submit(lambda: [torch.ones(2).as_subclass(Watched)]))
    stager.close()
    assert moved.is_meta and threads == [threading.current_thread()]


@needs_gpu
@pytest.mark.gpu
def test_pinning(make, paths):
    assert all(batch.is_pinned() for batch in make(paths, pin_memory=True))


@needs_gpu
@pytest.mark.gpu
def test_batches_stay_right_on_a_busy_stream(make, paths):
    dataset = make(paths, lambda data: np.full(2_000_000, number(data)), device="cuda")
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in dataset:
            torch.cuda._sleep(50_000_000)  # the batch is freed long before it is read
            sums.append(batch.sum(1))
    torch.cuda.synchronize()
    assert torch.cat(sums).tolist() == [2_000_000 * n for n in range(40)]


def test_samples_without_a_batch_reach_the_device(make, paths):
    dataset = make(paths, lambda data: {"x": np.ones(3)}, batch_size=None, device="meta")
    assert next(iter(dataset))["x"].device.type == "meta"


class Boxes(list):
    pass


@dataclasses.dataclass(frozen=True)
class Pair:
    image: torch.Tensor
    name: str


class Encoding(collections.UserDict):
    """Like a tokenizer's output, it moves itself."""

    def to(self, device):
        return Encoding(moved_to=str(device))


def test_tensors_in_any_container_reach_the_device():
    ones = torch.ones(2)
    batch = [
        Boxes([ones]),
        Pair(ones, "a"),
        Encoding(ids=ones),
        types.MappingProxyType({"x": ones}),
        collections.deque([ones]),
        collections.Counter(x=ones),
        torch.eye(2).to_sparse(),
    ]
    stager = Stager(False, torch.device("meta"))
    boxes, pair, encoding, proxy, queue, counter, sparse = stager.collect(
        stager.submit(lambda: batch)
    )
    stager.close()
    moved = [boxes[0], pair.image, proxy["x"], queue[0], counter["x"], sparse]
    assert [tensor.device.type for tensor in moved] == ["meta"] * 6
    assert type(boxes) is Boxes and pair.name == "a" and encoding == {"moved_to": "meta"}
    assert batch[0][0] is batch[1].image is ones


def test_the_staging_thread_takes_one_core_and_leaves_the_callers_count():
    before, stager = torch.get_num_threads(), Stager(False, torch.device("meta"))
    assert stager.collect(stager.submit(torch.get_num_threads)) == 1
    stager.close()
    assert torch.get_num_threads() == before


def test_workers_are_not_forked_while_a_staging_thread_holds_a_lock(no_leaks):
    lock, held = threading.Lock(), threading.Event()

    class Locked(list):
        def __getitem__(self, index):
            return lock.locked()

    def open_batch():
        with lock:
            held.set()
            time.sleep(1)

    with asyncload.wrap(Locked(range(4)), 4, num_workers=1) as loader:
        list(loader)  # so that the next fork comes at once
        stager = Stager(False, torch.device("meta"))  # as another dataset's would be
        stager.submit(open_batch)
        held.wait()
        assert ids(loader) == [[False] * 4]
    stager.close()


@needs_gpu
@pytest.mark.gpu
def test_tensors_that_no_stream_can_record_reach_the_gpu(make, paths):
    dataset = make(paths, collate_fn=lambda _: torch.eye(2).to_sparse(), device="cuda")
    assert next(iter(dataset)).is_cuda
