"""The order as users meet it: through an AsyncDataset, with real helpers."""

import json
import random

import numpy as np
import pytest
from torch.utils.data import DataLoader

import asyncload


def pairs(batches):
    return [
        pair for ids, noise in batches for pair in zip(ids.tolist(), noise.tolist(), strict=True)
    ]


def test_resume_on_more_ranks_repeats_the_augmentation_and_reads_nothing_consumed(paths):
    def build(**options):
        return asyncload.AsyncDataset(
            paths, lambda data: (data[0], random.random()), shuffle=True, **options
        )

    with build(batch_size=4, num_workers=2) as data:
        batches = iter(data)
        before = pairs([next(batches), next(batches)])
        state = json.dumps(data.state_dict())
        expected = pairs(batches)
    for n, _ in before:
        paths[n].unlink()
    after = []
    for rank in range(2):
        with build(batch_size=3, num_workers=rank, rank=rank, world_size=2) as data:
            data.load_state_dict(json.loads(state))
            after += pairs(data)
    assert sorted(after) == sorted(expected)


def test_a_mix_resumes_in_its_second_epoch(paths):
    def build(seed):
        source = asyncload.mix([paths[:20], paths[20:]], [2, 1], num_samples=12)
        return asyncload.AsyncDataset(
            source, lambda data: data[0], batch_size=4, shuffle=True, seed=seed, num_workers=0
        )

    def ids(batches):
        return [n for batch in batches for n in batch.tolist()]

    with build(1) as data:
        first, batches = ids(data), iter(data)
        before, state, after = ids([next(batches)]), data.state_dict(), ids(batches)
    assert sum(n < 20 for n in first) == 8 and len({*first, *before, *after}) == 24
    with build(2) as data:
        data.load_state_dict(state)
        assert ids(data) == after


def test_length_batches_are_padded_in_a_worker(paths):
    with asyncload.AsyncDataset(
        paths,
        lambda data: np.frombuffer(data, np.uint8),
        batch_sampler=asyncload.LengthBatches(range(1, 31), 64),
        collate_fn=asyncload.pad_collate,
        shuffle=True,
        num_workers=1,
    ) as data:
        for _ in range(2):
            batches = list(data)
            assert len(batches) == len(data)
            assert all(padded.numel() <= 64 for padded, _ in batches)
            assert all((padded[:, 0] + 1).tolist() == sizes.tolist() for padded, sizes in batches)
            assert sorted(n for _, sizes in batches for n in sizes.tolist()) == list(range(1, 31))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_real_dataloader_worker_is_refused(paths):
    with asyncload.AsyncDataset(paths, len) as data:
        loader = DataLoader(data, batch_size=None, num_workers=1, multiprocessing_context="fork")
        batches = iter(loader)
        with pytest.raises(asyncload.AsyncloadError, match="DataLoader workers"):
            next(batches)
        batches._shutdown_workers()


@pytest.mark.parametrize(
    ("options", "repeats"),
    [
        ({}, 1),
        ({"batch_sampler": asyncload.LengthBatches([1] * 5, 1)}, 1),
        ({"sampler": range(5), "shard": "sampler", "batch_size": 2}, 1),
        ({"even_batches": False}, 0),
        ({"batch_size": 2}, 0),
    ],
)
def test_validation_counts_each_sample_once_or_warns(paths, caplog, options, repeats):
    seen, options = [], {"world_size": 2, "num_workers": 0, **options}
    for rank in range(2):
        with asyncload.AsyncDataset(paths[:5], len, rank=rank, **options) as validation:
            seen += [n for batch in validation for n in batch.tolist()]
    assert set(seen) == {1, 2, 3, 4, 5} and len(seen) == 5 + repeats
    assert caplog.text.count("repeats 1 of its samples") == len(caplog.records) == 2 * repeats
