"""Datasets built at random from a menu of habits give under `wrap` what DataLoader gives."""

import multiprocessing
import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import asyncload
from asyncload._wrap import sandbox
from asyncload._wrap.scout import Scout

SIZE = 40
CONFIG = {}


def number(dataset, index):
    return int((dataset.data / str(index % SIZE)).read_bytes())


# Each habit gives one part of a sample.


def a_global(dataset, index):
    CONFIG["last"], before = index, CONFIG["last"]
    return number(dataset, index) * CONFIG["scale"], before, CONFIG["last"]


def a_class_attribute(dataset, index):
    type(dataset).seen.append(number(dataset, index))
    return sum(dataset.seen), dataset.level


def a_memo(dataset, index):
    if index // 4 not in dataset.memo:
        dataset.memo[index // 4] = volume = []
        volume += (number(dataset, index + n) for n in range(2))
    return list(dataset.memo[index // 4]), len(dataset.memo)


def an_edit_in_place(dataset, index):
    dataset.boxes[index] += number(dataset, index)
    return dataset.boxes[index].tolist()


def a_reused_buffer(dataset, index):
    dataset.canvas[index % 4] = number(dataset, index)
    return dataset.canvas


def a_held_generator(dataset, index):
    return number(dataset, int(dataset.rng.integers(SIZE))), dataset.plain_rng.random()


def a_lock(dataset, index):
    with dataset.lock:
        return number(dataset, index)


def a_shared_value(dataset, index):
    with dataset.count.get_lock():
        dataset.count.value += 1
    return number(dataset, index), dataset.stage.value


def a_local_log(dataset, index):
    with open(dataset.out / f"log-{index}", "a") as log:
        log.write(f"{number(dataset, index)}\n")


def a_remote_result(dataset, index):
    path = dataset.data / f"made-{index}"
    if made := path.exists():
        path.write_text(path.read_text() + "again")
    else:
        path.write_text(str(number(dataset, index)))
    return made, path.read_text()


def several_files(dataset, index):
    return [number(dataset, number(dataset, index) + 3 * n) for n in range(3)]


HABITS = [
    *(a_global, a_class_attribute, a_memo, an_edit_in_place, a_reused_buffer, a_held_generator),
    *(a_lock, a_shared_value, a_local_log, a_remote_result, several_files),
]


def train(make_loader, habits, root):
    """Three epochs of batches, and all that they left behind."""

    class Habits:
        seen, level = [], 0

        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            return [habit(self, index) for habit in habits]

    fork, dataset = multiprocessing.get_context("fork"), Habits()
    CONFIG.update(scale=1, last=None)
    vars(dataset).update(data=root / "data", out=root / "out", memo={}, lock=threading.Lock())
    vars(dataset).update(boxes=np.ones((SIZE, 2)), canvas=np.zeros(4), count=fork.Value("i", 0))
    vars(dataset).update(rng=np.random.default_rng(0), plain_rng=random.Random(0))
    dataset.stage = fork.Value("i", 0)
    for folder in (dataset.data, dataset.out):
        folder.mkdir(parents=True)
    for index in range(SIZE):
        (dataset.data / str(index)).write_text(str(index))
    loader, batches = make_loader(dataset, dataset.data), []
    for epoch in range(3):
        batches += loader
        CONFIG["scale"] += 1
        Habits.level += 1
        dataset.boxes[epoch] = -5
        dataset.stage.value += 1
        for index in range(epoch, SIZE, 7):
            (dataset.data / str(index)).write_text(str(index + 100 * 10**epoch))
    files = {path.relative_to(root): path.read_text() for path in root.glob("*/*")}
    return loader, (batches, files, dataset.count.value, dataset.memo, Habits.seen)


def mislead(monkeypatch):
    real = Scout.call
    monkeypatch.setattr(Scout, "call", lambda self, key: real(self, key * 7 % 11))


def kill(monkeypatch):
    real = Scout.call
    dying = lambda self, key: os._exit(1) if key % 13 == 12 else real(self, key)  # noqa: E731
    monkeypatch.setattr(Scout, "call", dying)


def forbid(monkeypatch):
    monkeypatch.setattr(sandbox, "available", lambda: False)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("scouts", [None, mislead, kill, forbid])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("workers", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3))])
def test_batches_and_side_effects_are_dataloaders(
    workers, persistent, scouts, tmp_path, monkeypatch, request
):
    menu = random.Random(request.node.name)
    habits = menu.sample(HABITS, menu.randint(2, len(HABITS)))
    options = {"batch_size": menu.randint(1, 8), "collate_fn": repr, "num_workers": workers}
    options["persistent_workers"] = persistent
    cache = menu.choice([None, tmp_path / "cache"])

    def torchs(dataset, remote):
        return DataLoader(dataset, multiprocessing_context="fork", **options)

    def ours(dataset, remote):
        return asyncload.wrap(dataset, remote=remote, cache_dir=cache, timeout=60, **options)

    expected = train(torchs, habits, Path(tmp_path, "torch"))[1]
    if scouts:
        scouts(monkeypatch)
    loader, found = train(ours, habits, Path(tmp_path, "ours"))
    loader.close()
    assert found == expected
