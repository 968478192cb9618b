"""Drives `LaneReader` in this process, on local files."""

import itertools
import pickle

import pytest

from asyncload import ReadError
from asyncload._order.lanes import Place
from asyncload._sources.streams import blocks
from asyncload._sources.streams.lanes import ChunkSize, LaneReader, LaneSpec, Work
from asyncload._storage.local import path_of


@pytest.fixture
def small_blocks(monkeypatch):
    sizes = {"_BLOCK": 1500, "_PAGE": 2048, "_LINE_SLACK": 100, "_MAX_AHEAD": 8192}
    for name, size in sizes.items():
        monkeypatch.setattr(blocks, name, size)


class LocalReads:
    """Checks that each ticket ends once. With `fails_at`, that one of the reads taken fails."""

    def __init__(self, fails_at=None):
        self.open, self.most_open, self.taken, self.bytes = {}, 0, 0, 0
        self._tickets, self._fails_at = itertools.count(), fails_at

    def ask(self, span):
        self.open[ticket := next(self._tickets)] = span
        self.most_open = max(self.most_open, len(self.open))
        return ticket

    def has_arrived(self, ticket):
        return ticket % 2

    def take(self, ticket):
        url, start, length, *_ = self.open.pop(ticket)
        self.taken += 1
        if self.taken == self._fails_at:
            raise ReadError("it was refused")
        with open(path_of(url), "rb") as file:
            file.seek(start)
            data = file.read(length)
        self.bytes += len(data)
        return data, None

    def forget(self, ticket):
        del self.open[ticket]


def chunks(stream, spec=None, start=None, *, size=2000, strands=1, skips=False, reads=None):
    """A lane's chunks, from `start` to the end of that lap."""
    spec, start = spec or LaneSpec(0, 0, 1, 0, False), start or Place(0)
    reads = reads or LocalReads()
    work = Work(reads, lambda: None, lambda place: None, lambda lap, item: None, pickle.dumps)
    reader = LaneReader(stream.parts[0].records, spec, start, strands, work)
    try:
        while reader.start.lap == start.lap:
            cutting = reader.cut(ChunkSize(size, 0, size), skips=skips)
            try:
                while True:
                    assert reads.open.keys() >= {*next(cutting).tickets}
            except StopIteration as stop:
                chunk = stop.value
            yield chunk
        assert not reads.open
    finally:
        reader.close()
        assert not reads.open


def records_in(cut):
    return [pickle.loads(record) for chunk in cut for record in chunk.records]


def in_order(stream, **options):
    return records_in(chunks(stream, **options))


def lap(stream, lanes, seed, **options):
    """All lanes' records and faults. Each chunk must come out the same from its own place."""

    def contents(chunk):
        return chunk.records, chunk.end[:2], [*map(str, chunk.skipped)]

    records, faults = [], []
    for lane in range(lanes):
        spec = LaneSpec(0, lane, lanes, seed, True)
        cut = list(chunks(stream, spec, Place(seed), **options))
        for chunk in cut:
            assert contents(next(chunks(stream, spec, chunk.start, **options))) == contents(chunk)
        records += records_in(cut)
        faults += [str(fault) for chunk in cut for fault in chunk.skipped]
    return records, faults
