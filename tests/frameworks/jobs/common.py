"""What every job shares: 48 files that each hold their own id, and shards of the same ids."""

import functools
import json
import os
from pathlib import Path

import asyncload

SIZE = 48
# What filters pass of `write_corpus`. The first of two ranks reads the numbers below 120.
KEPT = {
    "even": [*range(16), *range(120, 136)],
    "fewer": [*range(11), *range(120, 190)],
    "one": [*range(50), 200],
    "none": [*range(120, 150)],
}


def folder():
    return Path(os.environ["JOB_FOLDER"])


def dataset(source=None, decode=int, **options):
    defaults = {"batch_size": 4, "shuffle": True, "num_workers": 1}
    return asyncload.AsyncDataset(source or str(folder() / "samples"), decode, **defaults | options)


def records(place=None):
    """The ids as records. Several shards are open at a time, and ranks share some."""
    pattern = f"{place or folder() / 'shards'}/*.txt"
    return asyncload.records(pattern, read=list, counts=6, shuffle_bytes=60)


def write_corpus(place):
    """Three sources of 240 numbers each, from 0, 1,000 and 2,000, in two shards each."""
    for source in range(3):
        (place / f"corpus{source}").mkdir()
        for shard in range(2):
            first = 1000 * source + 120 * shard
            lines = "".join(f'{{"n": {n:4}}}\n' for n in range(first, first + 120))
            (place / f"corpus{source}" / f"{shard}.jsonl").write_text(lines)


def numbers(rows, keep):
    return (row["n"] for row in rows if row["n"] in keep)


def filtered(source=0, keep=frozenset(n for n in range(3000) if n % 5), place=None):
    """A stream of a few samples a chunk."""
    pattern = f"{place or folder()}/corpus{source}/*.jsonl"
    return asyncload.stream(pattern, functools.partial(numbers, keep=keep), chunk_bytes=200)


def blend(weights=(3, 1), place=None):
    return asyncload.mix([filtered(n, place=place) for n in range(len(weights))], weights)


def report(name, value):
    path = folder() / f"{name}.rank{os.environ.get('RANK', 0)}.json"
    path.with_suffix(".part").write_text(json.dumps(value))
    path.with_suffix(".part").replace(path)


def refusal(action):
    """The message with which `action` is refused, or `None`."""
    try:
        action()
    except asyncload.AsyncloadError as error:
        return str(error)
    return None
