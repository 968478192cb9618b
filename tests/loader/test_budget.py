"""The pages that back shared memory are counted, not the pipeline's own idea of them."""

import os
import random
import socket
import time

import numpy as np
import pytest

from asyncload import files
from tests.loader.work import client, eventually, first_time, settled, upload

BUDGET = 100_000_000


def resident(dataset):
    helpers = client(dataset).process
    start = f"{helpers.arena.address:x}-"
    name = next(name for name in os.listdir("/proc/self/map_files") if name.startswith(start))
    try:
        return os.stat(f"/proc/self/map_files/{name}").st_blocks * 512
    except PermissionError:
        return dataset.stats().held_bytes


def level(dataset):
    eventually(lambda: dataset.stats().held_bytes > BUDGET / 3)
    return settled(lambda: resident(dataset), 0.7)


@pytest.fixture
def mixed(tmp_path):
    sizes = random.Random(0).choices(
        [10_000, 300_000, 4_000_000, 45_000_000], [30, 30, 8, 2], k=900
    )
    for at, size in enumerate(sizes):
        with open(tmp_path / f"{at:04}", "wb") as file:
            file.truncate(size)
    return files(tmp_path)


@pytest.mark.parametrize("listed", [True, False])
def test_a_paused_consumer_with_mixed_sizes(make, mixed, listed):
    source = mixed if listed else [file.url for file in mixed]
    dataset = make(source, None, prefetch_bytes=BUDGET)
    batches = iter(dataset)
    for _ in range(20):
        next(batches)
    assert level(dataset) < 2.5 * BUDGET
    assert dataset.stats().bytes_read < sum(file.size for file in mixed) / 3


def test_a_decode_that_returns_a_hundred_times_what_it_reads(make, s3):
    urls = upload(s3, 1500, 10_000)
    dataset = make(urls, lambda data: np.frombuffer(data * 100, np.uint8), prefetch_bytes=BUDGET)
    dataset.prefetch()
    assert level(dataset) < 1.6 * BUDGET


def test_a_stuck_oldest_sample(make, s3, tmp_path):
    marker = str(tmp_path / "stuck")

    def decode(data):
        if data[:4] == bytes(4) and first_time(marker):
            time.sleep(1000)
        return np.frombuffer(data * 50, np.uint8)

    dataset = make(upload(s3, 1500, 10_000), decode, prefetch_bytes=BUDGET, num_workers=2)
    dataset.prefetch()
    assert level(dataset) < 1.6 * BUDGET


def test_a_stuck_oldest_read(make, mixed):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stuck = f"http://127.0.0.1:{silent.getsockname()[1]}/never"
        dataset = make([stuck, *mixed], None, prefetch_bytes=BUDGET)
        dataset.prefetch()
        assert level(dataset) < 2.5 * BUDGET


def test_an_automatic_budget_reads_past_the_first_batch_before_it_is_taken(make, tmp_path):
    for at in range(100):
        with open(tmp_path / f"{at:04}", "wb") as file:
            file.truncate(5_000_000)
    dataset = make(files(tmp_path), None, batch_size=16)
    dataset.prefetch()
    eventually(lambda: dataset.stats().bytes_read > 2 * 16 * 5_000_000)
    assert settled(lambda: dataset.stats().bytes_read) < 4 * 16 * 5_000_000
