"""The `s3` fixture: the slow server with no delay, emptied and reset for each test."""

import dataclasses
import os
import shutil
import time

import pytest

from asyncload._lab.slow_s3 import Conditions, SlowS3

INSTANT = dataclasses.asdict(Conditions(latency_ms=0, stream_mbps=0))


class LabS3(SlowS3):
    """`root` holds a folder for each bucket."""

    def __init__(self, root, **options):
        super().__init__(root, **INSTANT | options)
        self.root = root
        (root / "data").mkdir(exist_ok=True)

    def put(self, key, data):
        """Write or replace an object in the bucket `data`, always with a new ETag."""
        path, staged = self.root / "data" / key, self.root / "staged"
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.write_bytes(data)
        os.utime(staged, ns=(time.time_ns(),) * 2)
        staged.replace(path)
        return f"s3://data/{key}"


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with LabS3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server):
    for bucket in s3_server.root.iterdir():
        shutil.rmtree(bucket)
    (s3_server.root / "data").mkdir()
    s3_server.set(**INSTANT)
    s3_server.reset()
    return s3_server
