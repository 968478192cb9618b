"""Generators that user code holds are seeded for each sample."""

import random

import numpy as np
import pytest

from tests.wrap.support import Calls, flat, loader, numbered, read

MODULE_LEVEL = random.Random(0)


class Shared:
    generator = np.random.RandomState(0)


def draw_from_module():
    return MODULE_LEVEL.random()


def test_each_kind_draws_afresh_and_reproducibly_wherever_it_is_held(s3):
    import torch

    urls, enclosed = numbered(s3, 24), np.random.default_rng(0)
    s3.set(latency_ms=5)

    def get(self, index):
        if self.lazy is None:
            self.lazy = np.random.default_rng()
        draws = []
        for url in (urls[index], urls[-index]):
            draws += [self.python.gauss(0, 1), self.steps[0].legacy.normal(), self.bound()]
            draws += [self.shared.generator.random(), enclosed.random(), draw_from_module()]
            draws += [torch.rand(1, generator=self.tensor, dtype=torch.float64).item()]
            draws += [self.lazy.random(), self.other_bits.normal()]
            read(url)
        return draws

    def build():
        return Calls(
            get,
            24,
            python=random.Random(0),
            steps=[Calls(None, legacy=np.random.RandomState(0))],
            other_bits=np.random.RandomState(np.random.PCG64(0)),
            bound=np.random.default_rng(0).random,
            shared=Shared(),
            tensor=torch.Generator(),
            lazy=None,
        )

    runs = []
    for dataset, workers in ((build(), 0), (build, 2)):
        with loader(dataset, s3, num_workers=workers, seed=3) as wrapped:
            runs.append(flat(flat(wrapped) + flat(wrapped)))
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 2 * 24 * 18
    assert MODULE_LEVEL.random() == random.Random(0).random()


@pytest.mark.parametrize("where", ["transform", "collate_fn", "worker_init_fn"])
def test_the_other_functions_may_hold_one(where):
    held = np.random.default_rng(0)
    dataset = Calls(lambda self, index: self.made.random() if self.made else 0, 16, made=None)

    def init(worker):
        dataset.made = np.random.default_rng(0)

    function = {
        "transform": lambda sample: held.random(),
        "collate_fn": lambda batch: list(held.random(len(batch))),
        "worker_init_fn": init,
    }[where]
    runs = []
    for workers in (1, 2):
        with loader(dataset, num_workers=workers, batch_size=2, **{where: function}) as wrapped:
            runs.append(flat(wrapped))
    assert runs[0] == runs[1] and len(set(runs[0])) == 16
