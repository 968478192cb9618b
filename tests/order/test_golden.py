"""Orders and states that users' checkpoints depend on. Never regenerate these fixtures."""

import json
from pathlib import Path

import pytest

from asyncload import LengthBatches
from tests.order.drive import make, saved, take

LENGTHS = [n * n % 97 + 3 for n in range(1000)]
CASES = {
    "small": (12, {"batch_size": 2, "shuffle": True, "seed": 0}),
    "large": (10**10, {"batch_size": 4, "shuffle": True, "seed": 2**63 + 5}),
    "ranks": (1000, {"batch_size": 4, "shuffle": True, "rank": 1, "world_size": 3}),
    "node": (1000, {"batch_size": 4, "shuffle": "node", "rank": 1, "world_size": 2}),
    "lengths": (
        1000,
        {"batch_sampler": LengthBatches(LENGTHS, 200), "shuffle": True, "rank": 1, "world_size": 2},
    ),
    "sampler": (30, {"sampler": range(29, 0, -2), "batch_size": 2, "seed": 0}),
}
FIXTURE = Path(__file__).parent / "fixtures" / "states_v1.json"


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    size, options = CASES[request.param]
    return make(size, **options), json.loads(FIXTURE.read_text())[request.param]


def test_the_order_and_the_state_have_not_changed(case):
    schedule, golden = case
    schedule.set_epoch(1)
    assert take(schedule, 3) == golden["before"]
    assert saved(schedule) == golden["state"]


def test_a_version_1_state_resumes(case):
    schedule, golden = case
    schedule.load_state_dict(golden["state"])
    assert take(schedule, 3) == golden["after"]
