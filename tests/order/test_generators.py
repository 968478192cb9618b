"""Finding and seeding the generators that user code holds."""

import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from asyncload import AsyncDataset
from asyncload._order.generators import HeldGenerators
from tests.loader.work import write_files

KINDS = {
    "Random": (random.Random, lambda g: g.random()),
    "RandomState": (np.random.RandomState, lambda g: g.random()),
    "Generator": (np.random.default_rng, lambda g: g.random()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.rand(1, generator=g).item(),
    ),
}


def library_class(module, **members):
    return type("Transform", (), {"__module__": module, **members})


@pytest.mark.parametrize(("build", "draw"), KINDS.values(), ids=KINDS)
def test_two_that_start_equal_stay_equal_and_others_stay_apart(build, draw):
    image, mask, noise = build(7), build(7), build(8)
    held = HeldGenerators({"dataset": SimpleNamespace(image=image, rest=[noise, [mask]])})
    draws = []
    for key in range(3):
        draw(image)  # what happens after they are found does not part them
        held.search_again()
        held.seed(key)
        draws += [draw(image), draw(noise)]
        assert draw(mask) == draws[-2]
    assert len(set(draws)) == 6


@pytest.mark.parametrize("workers", [0, 2])
def test_twins_line_up_within_decode_and_across_to_transform(tmp_path, workers):
    image, mask, depth = (np.random.default_rng(7) for _ in range(3))
    with AsyncDataset(
        write_files(tmp_path / "files", 12),
        lambda data: [image.random(), mask.random()],
        transform=lambda crops: np.array([*crops, depth.random(), image.random()]),
        batch_size=4,
        num_workers=workers,
    ) as dataset:
        rows = torch.cat([*dataset, *dataset]).tolist()
    assert all(a == b == c != later for a, b, c, later in rows)
    assert len({row[0] for row in rows}) == 24


def test_libraries_only_leaves_the_users_own_alone_and_names_one_that_is_drawn_from():
    class Mine(library_class("albumentations.core")):
        pass

    mine, flip = Mine(), library_class("monai.transforms", R=np.random.RandomState(0))()
    mine.py_random, mine.random_generator = random.Random(1), np.random.default_rng(2)
    mine.rng = np.random.default_rng(3)
    dataset = SimpleNamespace(steps=[flip, mine], R=np.random.RandomState(4))
    held = HeldGenerators({"dataset": dataset}, libraries_only=True)
    seeded = [flip.R, mine.py_random, mine.random_generator.bit_generator]
    assert {*map(id, held.found.values())} == {*map(id, seeded)}
    held.seed(5)
    assert held.drawn_from() is None
    assert mine.rng.random() == np.random.default_rng(3).random()
    assert held.drawn_from() == "dataset.steps[1].rng"


@pytest.mark.parametrize("container", [list, tuple, lambda items: dict(enumerate(items))])
def test_a_table_of_samples_that_all_lead_to_one_generator_is_not_walked(container):
    class Sample:
        rng = random.Random(0)

    dataset = SimpleNamespace(samples=container(Sample() for _ in range(50_000)))
    tracemalloc.start()
    try:
        held = HeldGenerators({"dataset": dataset})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert list(held.found.values()) == [Sample.rng]
    assert peak < 300_000


@pytest.mark.parametrize("plain", [0, 1])
def test_each_of_many_datasets_has_its_generator_found(plain):
    parts = [None] * plain + [SimpleNamespace(rng=random.Random(n)) for n in range(300)]
    assert len(HeldGenerators({"dataset": parts}).found) == 300


MODULE_LEVEL = random.Random(1)


class Draws:
    shared = np.random.RandomState(2)

    def __init__(self):
        self.python = random.Random(3)
        self.steps = [SimpleNamespace(other_bits=np.random.RandomState(np.random.PCG64(4)))]
        self.bound = np.random.default_rng(5).random
        self.tensor = torch.Generator()
        self.lazy = None

    def __call__(self, data):
        self.lazy = self.lazy or np.random.default_rng()
        draws = [self.python.gauss(0, 1), self.steps[0].other_bits.normal(), self.bound()]
        draws += [self.shared.random(), MODULE_LEVEL.random(), self.lazy.random()]
        return np.array([*draws, torch.rand(1, generator=self.tensor, dtype=torch.float64).item()])


def test_each_kind_draws_afresh_and_reproducibly_wherever_it_is_held(tmp_path):
    paths, runs = write_files(tmp_path / "files", 12), []
    for workers in (0, 2):
        with AsyncDataset(paths, Draws(), batch_size=4, num_workers=workers, seed=3) as dataset:
            runs.append(torch.cat([*dataset, *dataset]).flatten().tolist())
    assert runs[0] == runs[1] and len(set(runs[0])) == 2 * 12 * 7
    assert MODULE_LEVEL.random() == random.Random(1).random()
