"""Every trainer sees what a plain loop sees: 18 batches, in passes of 6 or endlessly."""

import pytest

from tests.frameworks.jobs.common import KEPT, write_corpus
from tests.frameworks.launch import launch, reports

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# A run, how many batches came before it, and the plain loop that it must agree with.
RUNS = [
    ("passes", 0, "whole"),
    ("passes-middle", 8, "whole"),
    ("passes-reweighted-middle", 8, "reweighted-8"),
    ("passes-end", 12, "whole"),
    ("passes-reweighted-end", 12, "reweighted-12"),
    ("endless", 0, "whole"),
    ("endless-middle", 8, "whole"),
    ("endless-reweighted", 8, "reweighted-8"),
]
CHANGED_RUNS = [
    ("passes-reduced", 8, "reduced-8"),
    ("passes-longer", 8, "whole"),
    ("passes-endless", 12, "whole"),
    ("endless-reduced", 8, "reduced-8"),
    ("endless-passes", 8, "whole"),
]


def launched(tmp_path_factory, ranks):
    folder = tmp_path_factory.mktemp("streams")
    write_corpus(folder)
    launch("streams", folder, ranks=ranks)
    return folder


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return launched(tmp_path_factory, None)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return launched(tmp_path_factory, 2)


@pytest.fixture(params=["one", "two"])
def either(request):
    return request.getfixturevalue(request.param)


def check(folder, name, done, like="whole"):
    expected = [rank[like][done - 18 :] for rank in reports(folder, "expected")]
    assert {len(batches) for batches in expected} == {18 - done}
    assert reports(folder, name) == expected


@pytest.mark.parametrize("trainer", ["lightning", "trainer"])
@pytest.mark.parametrize(("name", "done", "like"), RUNS)
def test_a_trainer_resumes_exactly(either, trainer, name, done, like):
    check(either, f"{trainer}-{name}", done, like)


@pytest.mark.parametrize("trainer", ["lightning", "trainer"])
@pytest.mark.parametrize(("name", "done", "like"), CHANGED_RUNS)
def test_a_trainer_resumes_with_other_steps_or_without_a_source(one, trainer, name, done, like):
    check(one, f"{trainer}-{name}", done, like)


@pytest.mark.parametrize(("name", "done", "like"), RUNS[:3])
def test_accelerate_resumes_exactly(either, name, done, like):
    check(either, f"accelerate-{name}", done, like)


@pytest.mark.parametrize(
    ("name", "done"),
    [
        ("passes-last-batch", 12),
        ("passes-bare", 8),
        ("wrapped-middle", 8),
        ("limited", 0),
        ("limited-but-one", 11),
        ("limited-end", 12),
    ],
)
def test_lightnings_other_ways_resume_exactly(one, name, done):
    check(one, f"lightning-{name}", done)


@pytest.mark.parametrize("kept", KEPT)
def test_hftrainer_evaluates_each_sample_once(two, kept):
    mean = pytest.approx(sum(KEPT[kept]) / len(KEPT[kept]))
    for outcome in reports(two, f"trainer-predicted-{kept}"):
        assert outcome == [KEPT[kept], mean, len(KEPT[kept])]


@pytest.mark.parametrize("name", ["validated-even", "validated-fewer", "synced-even"])
def test_lightning_evaluates_each_sample_once(two, name):
    kept = KEPT[name.partition("-")[2]]
    first, second = reports(two, f"lightning-{name}")
    assert first[0] + second[0] == kept
    assert first[1:] == second[1:] == pytest.approx([sum(kept) / len(kept), sum(kept)])


def test_lightning_predicts_each_sample_once(two):
    first, second = reports(two, "lightning-predicted")
    assert first + second == KEPT["fewer"]


def test_the_fix_that_lightning_is_given_works(two):
    for seen, mean, _ in reports(two, "lightning-unsharded"):
        assert (seen, mean) == (KEPT["none"], pytest.approx(134.5))


@pytest.mark.parametrize(
    ("ranks", "name", "fix"),
    [
        ("one", "lightning-passes-wrapped-bare", "LightningResume"),
        ("one", "lightning-endless-bare", "LightningResume"),
        ("one", "lightning-unending", "shuffle=False"),
        ("two", "trainer-unending", "shuffle=False"),
        ("two", "lightning-validated-one", "shard=False"),
        ("two", "lightning-validated-none", "shard=False"),
        ("two", "lightning-synced-fewer", "shard=False"),
        ("two", "lightning-unshuffled", "shuffle=True"),
        ("two", "trainer-unshuffled", "shuffle=True"),
    ],
)
def test_what_would_hang_or_repeat_is_refused_on_every_rank(request, ranks, name, fix):
    messages = reports(request.getfixturevalue(ranks), name)
    assert [fix in message for message in messages] == [True] * (1 + (ranks == "two"))
