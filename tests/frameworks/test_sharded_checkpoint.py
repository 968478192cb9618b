"""torch.distributed.checkpoint: saved on four ranks, which are killed, and resumed on two."""

import itertools

import pytest

from asyncload._order.stream_schedule import StreamCursor
from tests.frameworks.jobs.sharded_checkpoint import SAVED_AT, STEPS
from tests.frameworks.launch import launch, reports

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module", autouse=True)
def runs(folder):
    launch("sharded_checkpoint", folder, "killed", ranks=4, fails=True)
    launch("sharded_checkpoint", folder, "resumed", ranks=2)


def global_batches(folder, name):
    return [sorted(itertools.chain(*step)) for step in zip(*reports(folder, name), strict=True)]


@pytest.mark.parametrize("name", ["streams", "files"])
def test_fewer_ranks_get_the_same_global_batches(folder, name):
    whole = global_batches(folder, f"{name}-killed")
    assert len(whole) == STEPS
    assert global_batches(folder, f"{name}-resumed") == whole[SAVED_AT:]


def test_the_one_state_that_is_kept_has_every_lanes_current_chunk(folder):
    first, second = reports(folder, "streams-loaded")
    assert first == second
    cursor = StreamCursor.read(first["source"].split()[-1])
    assert [anchor[:2] for anchor in cursor.anchors] == [*itertools.product(range(2), range(8))]
    for source, lane, anchor in cursor.anchors:
        assert anchor.before < cursor.sources[source].counts[lane] <= anchor.before + anchor.samples
    assert all(anchor.number for source, _, anchor in cursor.anchors if source == 0)
