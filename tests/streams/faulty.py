"""User code that fails. Workers import this, so it leaves torch alone."""

import dataclasses
import itertools
import json
import os
import signal

from tests.loader.work import first_time, number
from tests.records.shards import id_of


@dataclasses.dataclass
class Dies:
    """Ends its worker at one record: once if it has a marker, or else always."""

    at: int
    marker: str | None = None
    how: int = signal.SIGKILL

    def check(self, record):
        if id_of(record) == self.at and (not self.marker or first_time(self.marker)):
            os.kill(os.getpid(), self.how)
        return record

    def process(self, records):
        return map(self.check, records)

    def read(self, file):
        return self.process(map(json.loads, file))


@dataclasses.dataclass
class Raises:
    at: int
    error: Exception

    def __call__(self, records):
        for record in records:
            if id_of(record) == self.at:
                raise self.error
            yield record

    def read(self, file):
        return self(map(json.loads, file))


@dataclasses.dataclass
class Fickle:
    """Gives one sample fewer for each chunk once a file exists."""

    marker: str

    def __call__(self, records):
        return itertools.islice(records, int(os.path.exists(self.marker)), None)


def endless(records):
    return itertools.repeat(bytes(100))


def nothing(records):
    return ()


def numbers(items):
    return map(number, items)
