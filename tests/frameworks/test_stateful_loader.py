import itertools

import pytest

from tests.frameworks.jobs.common import blend, dataset, records
from tests.frameworks.launch import EVERY_ID

# torchdata calls a function that torch has deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")]


@pytest.mark.parametrize(
    ("kind", "done"), [("files", 0), ("files", 16), ("files", 24), ("records", 16)]
)
def test_resume_is_exact(folder, kind, done):
    from torchdata.stateful_dataloader import StatefulDataLoader

    source = records(folder / "shards") if kind == "records" else str(folder / "samples")

    def steps(loader):
        return (batch.tolist() for _ in itertools.count() for batch in loader)

    with dataset(source, seed=1) as data:
        loader = StatefulDataLoader(data, batch_size=None)
        stream = steps(loader)
        before = list(itertools.islice(stream, done))
        state = loader.state_dict()
        after = list(itertools.islice(stream, 36 - done))
    assert sorted(itertools.chain(*(before + after)[12:24])) == EVERY_ID

    with dataset(source, seed=2, num_workers=2) as data:
        loader = StatefulDataLoader(data, batch_size=None)
        loader.load_state_dict(state)
        assert list(itertools.islice(steps(loader), 36 - done)) == after


@pytest.mark.parametrize(("steps", "done"), [(None, 0), (None, 7), (5, 1), (5, 7), (5, 10)])
def test_a_stream_resumes_exactly(folder, steps, done):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def batches(loader):
        return (batch.tolist() for _ in itertools.count() for batch in loader)

    with dataset(blend(place=folder), seed=1, steps=steps, num_workers=0) as data:
        loader = StatefulDataLoader(data, batch_size=None)
        stream = batches(loader)
        assert len(list(itertools.islice(stream, done))) == done
        state = loader.state_dict()
        after = list(itertools.islice(stream, 12))

    with dataset(blend(place=folder), seed=2, steps=steps, num_workers=0) as data:
        loader = StatefulDataLoader(data, batch_size=None)
        loader.load_state_dict(state)
        assert list(itertools.islice(batches(loader), 12)) == after
