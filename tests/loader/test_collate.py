import collections

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from tests.loader.work import fork_server, number


def test_unsigned_arrays_and_other_usual_samples_leave_torch_out_of_the_workers(make, paths):
    def decode(data):
        tokens = [np.full(3, number(data), kind) for kind in ("u2", "u4", "u8")]
        return collections.OrderedDict(tokens=tokens, first=tokens[0][0], name=np.str_("a"))

    dataset = make(paths, decode, num_workers=1)
    batch = list(dataset)[1]
    expected = default_collate([decode(bytes([n])) for n in range(4, 8)])
    torch.testing.assert_close(batch["tokens"], expected["tokens"])
    torch.testing.assert_close(batch["first"], expected["first"])
    assert type(batch) is collections.OrderedDict and batch["name"] == expected["name"]
    [worker] = fork_server(dataset).children()
    assert not [part.path for part in worker.memory_maps() if "libtorch" in part.path]


@pytest.mark.parametrize("kind", [collections.Counter, collections.UserDict])
def test_mappings_that_do_more_than_store_are_collated_as_torch_does(make, paths, kind):
    batch = next(iter(make(paths, lambda data: kind(owl=number(data) + 1))))
    expected = default_collate([kind(owl=n + 1) for n in range(4)])
    assert type(batch) is kind and torch.equal(batch["owl"], expected["owl"])
