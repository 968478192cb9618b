"""torch's DataLoader around a dataset that checks its caller."""

import pytest
from torch.utils.data import DataLoader, IterableDataset

from asyncload import AsyncloadError
from asyncload._order.guards import check_caller
from tests.order.drive import make, take


class Guarded(IterableDataset):
    def __init__(self, **options):
        self._schedule = make(4, **options)

    def __iter__(self):
        check_caller(self._schedule, self)
        return iter(take(self._schedule))


class Unbatched(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        for batch in self.dataset:
            yield from batch


def test_a_loader_may_pass_batches_on():
    assert list(DataLoader(Guarded(batch_size=2), batch_size=None)) == [[0, 1], [2, 3]]


def test_a_loader_may_batch_samples():
    assert len(list(DataLoader(Guarded(batch_size=None), batch_size=2))) == 2


def test_a_loader_may_batch_what_the_user_has_taken_apart():
    loader = DataLoader(Unbatched(Guarded(batch_size=2)), batch_size=3)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2], [3]]


def test_batches_of_batches_are_refused():
    with pytest.raises(AsyncloadError, match="batch_size=None"):
        iter(DataLoader(Guarded(batch_size=2)))
