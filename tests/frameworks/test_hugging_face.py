"""An epoch is 6 batches on each of two ranks, so batch 8 is in the middle of the second."""

import pytest

from tests.frameworks.launch import EVERY_ID, check_exact_resume, ids, launch, reports

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module", autouse=True)
def runs(folder):
    launch("hugging_face", folder, ranks=2)


@pytest.mark.parametrize("name", ["accelerate", "trainer", "accelerate-records", "trainer-records"])
def test_resume_is_exact(folder, name):
    check_exact_resume(folder, f"{name}-whole", name, done=8)


def test_accelerate_may_split_an_unsharded_dataset(folder):
    assert ids(reports(folder, "unsharded"), 0) == EVERY_ID


@pytest.mark.parametrize(
    "name", ["files", "records", "repeated", "uneven", "lengths", "distributed", "split", "whole"]
)
def test_predictions_come_once_each_in_the_sources_order(folder, name):
    for lists, loss in reports(folder, f"predicted-{name}"):
        assert lists == [EVERY_ID[:11]] * 3
        # These two repeat a sample inside a batch, whose mean loss is all that the model gives.
        assert name in ("distributed", "split") or loss == pytest.approx(5)


def test_a_rank_may_have_nothing_to_predict(folder):
    assert reports(folder, "predicted-none") == [[[[0]] * 3, 0]] * 2


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("dispatched", "shard that again"),
        ("resharded", "shard that again"),
        ("trainer-plain", "HFTrainer"),
        ("trainer-smaller", "optimizer steps an epoch"),
    ],
)
def test_a_set_up_that_would_lose_samples_raises_on_every_rank(folder, name, reason):
    assert [reason in message for message in reports(folder, name)] == [True, True]
