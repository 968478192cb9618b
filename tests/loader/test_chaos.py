import contextlib
import random

import psutil
import pytest

from tests.loader.work import augmented, bits, fork_server, io_process, upload

FAULTS = {
    "throttle_rate": 0.03,
    "reset_rate": 0.04,
    "cut_rate": 0.04,
    "garbage_rate": 0.02,
    "hang_rate": 0.003,
    "trickle_rate": 0.003,
    "tail_rate": 0.01,
}


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_faults_of_every_kind_change_no_bit(make, s3, tmp_path, seed):
    upload(s3, 400, 20_000)
    options = {"batch_size": 16, "shuffle": True, "seed": seed}
    clean = make("s3://data/", augmented, **options)
    expected = bits(clean) + bits(clean)
    clean.close()

    cache = tmp_path / "cache"
    options |= {"cache_dir": cache, "cache_size": "5MB", "prefetch_bytes": "2MB", "timeout": 8}
    dataset = make("s3://data/", augmented, num_workers=3, **options)
    s3.set(latency_ms=3, **FAULTS)
    chance, batches = random.Random(seed), []
    for _ in range(2):
        for batch in dataset:
            batches.append(batch)
            with contextlib.suppress(psutil.NoSuchProcess, IndexError, OSError, ValueError):
                if len(batches) % 7 == 0:
                    chance.choice(fork_server(dataset).children()).kill()
                if len(batches) % 19 == 0:
                    io_process(dataset).kill()
                if len(batches) % 3 == 0:
                    victim = chance.choice(sorted(f for f in cache.rglob("*") if f.is_file()))
                    with open(victim, "r+b") as file:
                        file.seek(chance.randrange(victim.stat().st_size))
                        file.write(b"\xff" * 8)
    assert bits(batches) == expected
    assert all(s3.stats()[fault] for fault in ("throttle", "reset", "cut"))
