"""Helpers for the tests of `wrap`."""

import io

import numpy as np

import asyncload

STATE = {}


class Calls:
    """A dataset whose sample is `function(self, index)`."""

    def __init__(self, function, size=1, **attributes):
        self.function, self.size = function, size
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(self, index)


def read(path):
    with open(path, "rb") as file:
        return file.read()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def numbered(s3, count):
    return [s3.put(f"n/{i}", str(i).encode()) for i in range(count)]


def loader(dataset, s3=None, **options):
    """Batches are plain lists of samples."""
    defaults = {"batch_size": 8, "collate_fn": list, "num_workers": 1, "timeout": 60}
    if s3 is not None:
        defaults["storage_options"] = s3.storage_options
    return asyncload.wrap(dataset, **defaults | options)


def flat(batches):
    return [sample for batch in batches for sample in batch]


def samples(dataset, s3=None, **options):
    with loader(dataset, s3, **options) as wrapped:
        return flat(wrapped)


def in_worker(function, s3=None, **options):
    return samples(Calls(lambda self, index: function()), s3, **options)[0]
