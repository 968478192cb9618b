"""Data and user code for the loader's tests. Workers import this, so it leaves torch alone."""

import os
import random
import re
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil

SIDE = 128


def contents(number, size=64):
    return number.to_bytes(4, "little") + random.Random(number).randbytes(size - 4)


def write_files(folder, count, size=64):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:05}.bin" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(contents(number, size))
    return [str(path) for path in paths]


def upload(s3, count, size=64):
    write_files(s3.root / "data", count, size)
    return [f"s3://data/{number:05}.bin" for number in range(count)]


def number(data):
    return int.from_bytes(data[:4], "little")


def augmented(data):
    return number(data), np.frombuffer(data, np.uint8), random.random(), np.random.rand()


def picture(n, side=SIDE):
    return np.random.default_rng(n).random((side, side), np.float32)


def ids(batches):
    return [batch.tolist() for batch in batches]


def bits(batches):
    return [[column.numpy().tobytes() for column in batch] for batch in batches]


def first_time(marker):
    """True once, over all processes."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return value


def settled(read, seconds=0.4):
    """The value, once it has stopped changing."""
    while True:
        value = read()
        time.sleep(seconds)
        if read() == value:
            return value


def dealer(dataset):
    return dataset._epochs._pipelines


def client(dataset, number=0):
    return dealer(dataset).clients[number]


def ready(dataset):
    """How many batches are finished and waiting."""
    for each in dealer(dataset).clients:
        each.receive_all()
    unchecked = sum(figures["unchecked_batches"] for figures in dealer(dataset).figures(10))
    return unchecked + sum(len(each.member.arrived) for each in dealer(dataset).clients)


def io_process(dataset, number=0):
    return psutil.Process(client(dataset, number).process.pid)


def fork_server(dataset):
    return psutil.Process(dealer(dataset).fork_server.pid)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def script(folder, source):
    path = folder / "train.py"
    path.write_text(textwrap.dedent(source))
    return [sys.executable, "-W", "error", str(path)]


def run(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
    # Whether this notice comes depends only on how busy the machine is.
    said = re.sub(r"No batch for \d+ s\. Waiting for the workers to start .*\n", "", result.stderr)
    assert (result.returncode, said) == (0, ""), result.stderr
    return result.stdout
