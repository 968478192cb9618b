"""What every job shares: 48 files that each hold their own id, and shards of the same ids."""

import json
import os
from pathlib import Path

import asyncload

SIZE = 48


def folder():
    return Path(os.environ["JOB_FOLDER"])


def dataset(source=None, decode=int, **options):
    defaults = {"batch_size": 4, "shuffle": True, "num_workers": 1}
    return asyncload.AsyncDataset(source or str(folder() / "samples"), decode, **defaults | options)


def records(place=None):
    """The ids as records. Several shards are open at a time, and ranks share some."""
    pattern = f"{place or folder() / 'shards'}/*.txt"
    return asyncload.records(pattern, read=list, counts=6, shuffle_bytes=60)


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
