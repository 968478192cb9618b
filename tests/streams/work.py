"""User code for streams. Workers import this, so it leaves torch alone."""

import dataclasses
import random

from tests.records.shards import id_of


@dataclasses.dataclass
class Keep:
    """Yields `copies` samples for each record that `every` divides, numbered from `first`."""

    every: int = 1
    copies: int = 1
    first: int = 0

    def __call__(self, records):
        for number in map(id_of, records):
            if not number % self.every:
                yield from [self.first + number] * self.copies


def ids_and_draws(records):
    return ((id_of(record), random.random()) for record in records)


def tokens_of(record):
    """A document's tokens say which it is and where they stand in it. Every fifth is left out."""
    number = id_of(record)
    length = random.Random(number).randrange(40)
    return None if number % 5 == 4 else [1000 * (number + 1) + at for at in range(length)]


def speech_seconds(sample):
    """Lengths as in read and spoken corpora: from half a second to 30, and most near 7."""
    return min(30.0, max(0.5, random.Random(id_of(sample)).lognormvariate(1.9, 0.6)))


def parity(sample):
    return id_of(sample) % 2
