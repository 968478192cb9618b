"""A stream for the tests of `decode_on`, whose code leaves a mark of where it ran."""

import os
import random
import time

import numpy as np

import asyncload
from tests.loader.work import dealer, eventually
from tests.records.shards import write_shards


class Marked:
    """Each call leaves a file that names its stage and its worker's fork server."""

    def __init__(self, folder):
        self.shards = write_shards(folder / "shards", "jsonl", [60] * 4, size=100)
        (marks := folder / "marks").mkdir()
        self.marks = marks

    def stream(self, process=None):
        return asyncload.stream(f"{self.shards}/*.jsonl", process or self.process, chunk_bytes=1500)

    def process(self, records):
        self._mark("process", 0.005)
        for record in records:
            for _ in range(record["id"] % 3):
                yield record["id"], random.random()

    def decode(self, sample):
        self._mark("decode", 0.003)
        return *sample, np.random.rand(20_000)  # more than a socket holds, in one task

    def _mark(self, stage, seconds):
        (self.marks / f"{stage}-{os.getppid()}").touch()
        time.sleep(seconds)

    def places(self, stage):
        """In how many pipelines it has run."""
        return len([*self.marks.glob(f"{stage}-*")])

    def forget(self):
        for mark in self.marks.iterdir():
            mark.unlink()


def lend(dataset, count):
    """Wait until this many actors lend their workers, without taking a batch."""
    dataset.prefetch()

    def lending():
        dealer(dataset)._wait(time.monotonic(), None, block=False)
        return len(dealer(dataset).dealer.lenders) == count

    eventually(lending)
