"""An epoch is 12 steps on one rank, so step 16 is in the middle of the second."""

import pytest

from tests.frameworks.launch import EVERY_ID, check_exact_resume, ids, launch, reports

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module", autouse=True)
def fits(folder):
    launch("lightning_fit", folder, "one")
    launch("lightning_fit", folder, "two", ranks=2)


@pytest.mark.parametrize(
    ("whole", "resumed", "done"),
    [
        ("whole", "middle", 16),
        ("whole", "last-batch", 24),
        ("whole", "epoch-end", 24),
        ("whole", "bare", 16),
        ("whole", "estimated", 16),
        ("wrapped-whole", "wrapped", 16),
        ("pair-whole", "pair", 8),
        ("records-whole", "records", 8),
    ],
)
def test_resume_is_exact(folder, whole, resumed, done):
    check_exact_resume(folder, whole, resumed, done=done)


@pytest.mark.parametrize(
    ("resumed", "done"), [("smaller", 16), ("smaller-last-batch", 24), ("grown", 16)]
)
def test_resume_at_another_batch_size_or_world_size(folder, resumed, done):
    runs = [reports(folder, "whole")[0][:done], *reports(folder, resumed)]
    assert [ids(runs, epoch) for epoch in range(3)] == [EVERY_ID] * 3
    validated = reports(folder, f"{resumed}-validated")
    assert all(ids(validated, epoch) == EVERY_ID for epoch in range(done // 12, 3))


@pytest.mark.parametrize("name", ["endless", "endless-wrapped"])
def test_an_endless_sampler_resumes_though_lightning_reads_ahead(folder, name):
    assert reports(folder, name)[0] == reports(folder, "endless-whole")[0][5:]


@pytest.mark.parametrize("name", ["estimated-bare", "wrapped-bare", "grown-bare"])
def test_a_resume_that_would_lose_samples_raises(folder, name):
    assert all("LightningResume" in message for message in reports(folder, name))


def test_validation_on_two_ranks_counts_each_sample_once(folder):
    assert reports(folder, "mean") == [pytest.approx([2, 2])] * 2
