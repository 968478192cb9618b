"""Gets each sample's files into shared memory, from the cache or from storage."""

import asyncio
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128

from asyncload._ipc.arena import Allocator
from asyncload._ipc.messages import Failure
from asyncload._pipeline.budget import Budget
from asyncload._pipeline.fetcher import Fetcher, Job
from asyncload._pipeline.work import Batch, Sample
from asyncload._report.meter import Meter
from asyncload._storage.base import Read, StorageError

if TYPE_CHECKING:
    from asyncload._cache.decoded import DecodedCache
    from asyncload._cache.reader import CachedStorage

# One file of one sample: the sample, which of its spans, and the read for it alone.
Want = tuple[Sample, int, Read]

_LARGEST_JOINED = 8_000_000
_HEADER_GAP = 2048  # between one sample's members of an archive


def join_neighbours(wants: list[Want]) -> list[list[Want]]:
    """Group the ranges of one file that touch, so that each group is one request."""
    groups: list[list[Want]] = []
    first = end = 0
    for want in sorted(wants, key=lambda want: want[2].start):
        sample, _, read = want
        stop = read.start + (read.length or 0)
        gap = _HEADER_GAP if groups and groups[-1][-1][0] is sample else 0
        if groups and read.start <= end + gap and stop - first <= _LARGEST_JOINED:
            groups[-1].append(want)
            end = max(end, stop)
        else:
            groups.append([want])
            first, end = read.start, stop
    return groups


class Reading:
    ready: Callable[[Batch, list[Sample]], None]
    failed: Callable[[Sample, Failure], None]
    wake: Callable[[], None]

    def __init__(
        self,
        fetcher: Fetcher,
        allocator: Allocator,
        budget: Budget,
        meter: Meter,
        cache: "CachedStorage | None",
        decoded: "DecodedCache | None",
        validate: bool,
    ) -> None:
        self.fetcher = fetcher
        self.keeps_decoded = decoded is not None
        self.hits_in_a_row = 0  # samples that came from the cache with no wait
        self._allocator = allocator
        self._budget = budget
        self._meter = meter
        self._cache = cache
        self._decoded = decoded
        self._validate = validate
        self._checks = asyncio.Semaphore(128)

    def start(self, batch: Batch, samples: list[Sample]) -> None:
        """Begin on samples of one batch whose spans are known."""
        if not self.keeps_decoded:
            self.fetch(batch, samples)
            return
        for sample in samples:
            batch.jobs.append(asyncio.create_task(self._find_decoded(sample)))

    def fetch(self, batch: Batch, samples: list[Sample]) -> None:
        allocate, budget = self._allocator.allocate, self._budget
        looks: Iterator[Any] = itertools.repeat(None)
        if self._cache and not self.keeps_decoded:
            found = self._cache.look_now([span for s in samples for span in s.spans], allocate)
            if all(type(one) is tuple for one in found) and all(len(s.spans) == 1 for s in samples):
                return self._all_hit(batch, samples, found)
            looks = iter(found)
        self.hits_in_a_row = 0
        ranges: defaultdict[Any, list[Want]] = defaultdict(list)
        for sample in samples:
            spans = sample.spans
            sample.missing = len(spans)
            sample.inputs = [None] * len(spans)
            if self.keeps_decoded:
                sample.versions = [None] * len(spans)
            expected: int | None = 0
            for _, start, length, size, _, _ in spans:
                length = length if length is not None or size is None else max(0, size - start)
                expected = None if length is None or expected is None else expected + length
            if expected is not None:
                if budget.raw_each is None and spans:
                    self.fetcher.concurrency.expect(expected // len(spans))
                    budget.saw_raw(expected)
                self._charge(sample, expected)
            if not spans:
                self._complete(sample)
            for slot, span in enumerate(spans):
                read = Read(*span, allocate)  # type: ignore[call-arg]
                if type(look := next(looks)) is tuple:
                    self._meter.cache_hits += 1
                    read.block = look[0]
                    self._accept(sample, slot, read, 0, None)
                    continue
                read.absent = look
                if read.length:
                    ranges[read.url, read.listed, read.if_match].append((sample, slot, read))
                else:
                    self._submit(batch, read, [(sample, slot, read)])
        for wants in ranges.values():
            for group in join_neighbours(wants):
                self._submit(batch, _joined(group), group)

    def release(self, samples: list[Sample]) -> None:
        """Let go of what was held for samples that need no more decoding."""
        self._allocator.release([held[0] for sample in samples for held in sample.inputs if held])
        for sample in samples:
            sample.inputs = []
            if sample.claim and self._cache:
                self._cache.release(sample.claim)

    def cancel(self, batch: Batch) -> None:
        for job in batch.jobs:
            if type(job) is not Job:
                job.cancel()
            elif not job.settled:
                self.fetcher.cancel(job)
        batch.jobs.clear()

    def _all_hit(self, batch: Batch, samples: list[Sample], found: list[Any]) -> None:
        """What `_accept` does for one file a sample, but at once: it is all of a warm epoch."""
        if not samples:
            return
        budget, total = self._budget, 0
        for sample, (block, _) in zip(samples, found, strict=True):
            total += block.size
            budget.raw += block.size - (sample.charge or 0)
            sample.inputs, sample.charge = [(block, block.offset, block.size)], block.size
        if budget.raw_each is None:
            self.fetcher.concurrency.expect(total // len(samples))
        budget.saw_raw(total // len(samples), len(samples))
        self._meter.cache_hits += len(samples)
        self.hits_in_a_row += len(samples)
        self.ready(batch, samples)

    def _submit(self, batch: Batch, read: Read, wants: list[Want]) -> None:
        job = Job(read, self._done, wants)
        batch.jobs.append(job)
        self.fetcher.submit(job, batch.number)

    def _done(self, job: Job, outcome: Read | StorageError) -> None:
        wants: list[Want] = job.about
        if isinstance(outcome, StorageError):
            for want in wants:
                sample = want[0]
                if sample.failure or sample.batch.over:
                    continue
                if len(wants) > 1 and outcome.kind == "range":  # only some of them are at fault
                    self._submit(sample.batch, want[2], [want])
                else:
                    self.failed(sample, Failure.of(outcome))
            self.wake()
        elif len(wants) == 1:
            self._accept(wants[0][0], wants[0][1], outcome, 0, None)
        else:
            assert outcome.block
            for sample, slot, read in wants:
                outcome.block.retain()
                self._accept(sample, slot, outcome, read.start - outcome.start, read.length)
            outcome.block.release()

    def _accept(self, sample: Sample, slot: int, read: Read, skip: int, size: int | None) -> None:
        block: Any = read.block
        if sample.failure or sample.batch.over:
            block.release()
            return
        sample.inputs[slot] = block, block.offset + skip, block.size if size is None else size
        if sample.versions is not None:
            sample.versions[slot] = read.version
        sample.missing -= 1
        if not sample.missing:
            self._complete(sample)

    def _complete(self, sample: Sample) -> None:
        inputs = sample.inputs
        size = inputs[0][2] if len(inputs) == 1 else sum(held[2] for held in inputs)
        budget = self._budget
        if budget.raw_each is None and inputs:
            self.fetcher.concurrency.expect(size // len(inputs))
        budget.saw_raw(size)
        if size != sample.charge:
            self._charge(sample, size)
        if sample.place and sample.versions is not None:
            version = _joint_version(sample.versions)
            keep = version is not None or not self._validate
            sample.place = (sample.place[0], version, False) if keep else None
        self.ready(sample.batch, [sample])

    def _charge(self, sample: Sample, size: int) -> None:
        self._budget.raw += size - (sample.charge or 0)
        sample.charge = size

    async def _find_decoded(self, sample: Sample) -> None:
        assert self._cache and self._decoded and sample.item is not None
        cache = self._cache
        try:
            key = xxh3_128(sample.item)
            for span in sample.spans:
                key.update(ascii(cache.identity(span[0])).encode())
            async with self._checks:
                checks = [cache.version(span[0], span[4]) for span in sample.spans]
                found = [await checks[0]] if len(checks) == 1 else await asyncio.gather(*checks)
        except Exception:  # the read will meet it again, and report it
            self.fetch(sample.batch, [sample])
        else:
            version = _joint_version(found) if self._validate else None
            made = functools.partial(self._decoded.contains, key.digest(), version)
            hit = False
            if version is not None or not self._validate:
                if await cache.claim(key.digest(), sample.charge or 0, made):
                    sample.claim = key.digest()
                hit = made()
            sample.place = key.digest(), version, hit
            if hit:
                self._budget.saw_raw(0)
                self._charge(sample, 0)
                self.ready(sample.batch, [sample])
            else:
                self.fetch(sample.batch, [sample])
        self.wake()


def _joint_version(versions: list[str | None]) -> str | None:
    return None if None in versions else ascii(versions)


def _joined(group: list[Want]) -> Read:
    first = group[0][2]
    if len(group) == 1:
        return first
    pieces = [(read.start, read.length or 0) for _, _, read in group]
    length = max(start + size for start, size in pieces) - first.start
    read = Read(first.url, first.start, length, first.size, first.listed, first.if_match)
    read.allocate, read.pieces = first.allocate, pieces
    return read
