import numpy as np
import pytest
import torch

from asyncload._loader.staging import own_gpu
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
