"""How large a loader is: its pipelines, workers, reads in flight and read-ahead.

`tune` computes all four from what a sample costs. Each pipeline measures that in `Sizing`, and
takes its part of the answer in one step. The dealer asks `tune` how many pipelines to run.
"""

import math
from typing import NamedTuple

from asyncload._ipc.protocol import Costs, Share

_MIN_AUTO_LIMIT = 64_000_000  # thousands of small files, and little beside a training job
_OVERHEAD = 1024  # the bookkeeping of one sample, so that tiny ones are bounded too
_MAX_SAMPLES = 16_384  # far more than the reads in flight at their ceiling
# Batches leave in order, so one pipeline's finished ones wait for another's. With no room for them
# the pipelines would work in turns.
_WAITING_BATCHES = 8

BUSY = 0.7  # workers that decode for this share of their time are not held up by reads
# Workers that mostly wait, as on reads that we cannot see, need no core each.
_MAX_WHEN_BLOCKED = 32
_WORKERS_AT_FIRST, READS_AT_FIRST = 4, 64  # a pipeline, until it has measured its costs

# What each setting allows beyond its bare need.
_FOR_TRAINER = 2.0  # so that what was read ahead fills up again after a stall
_FOR_PIPELINES, _FOR_WORKERS, _FOR_READS = 1.15, 1.3, 1.8
_LATENCIES_AHEAD = 3  # a read is hedged at 2.5 times the usual latency
_SAME = 1.25  # a setting is left alone within this factor


def blend(old: float | None, new: float, weight: float) -> float:
    """One step of a moving average."""
    return new if old is None else old + (new - old) * min(1.0, weight)


class Budget:
    """Counts bytes that are read or decoded and not yet handed over.

    A sample that is not decoded yet is charged its files' size or its likely decoded size,
    whichever is more. `Ledger` keeps the counts. The scheduler lets the oldest batch
    proceed whatever this says.
    """

    def __init__(self, fixed: int | None, memory: int) -> None:
        """`memory` is this rank's share of the machine's, for all its pipelines together."""
        self._fixed, self._rank_memory = fixed, memory
        self.memory = memory  # this pipeline's part, of which every default is a fraction
        self._total = fixed or memory // 8  # batches in use, and other loaders, need room as well
        self.ceiling = self._total  # this pipeline's part
        self.limit = fixed or min(_MIN_AUTO_LIMIT, self.ceiling)
        self.raw = 0  # files of undecoded samples: true sizes where known, else estimates
        self.undecoded = 0  # samples
        self.decoded = 0  # bytes
        self.samples = 0  # admitted and not handed over
        self.ever_decoded = 0  # bytes, in all
        self.batch_size = 1  # the largest yet
        self.raw_each: float | None = None
        self.decoded_each: float | None = None
        self._one_of_several = False
        self._reserved = 0  # samples that are to fit, however they are being taken
        self._busy = 0  # samples that keep the workers at work
        self._largest_each = 0.0  # decoded bytes a sample, in a recent task
        self.samples_ahead = 0.0  # that the reads in flight call for

    @property
    def held(self) -> int:
        return self.raw + self.decoded

    def set_share(self, share: Share) -> None:
        self.memory = share.of(self._rank_memory)
        self.ceiling, self._one_of_several = share.of(self._total), share.pipelines > 1
        self.limit = self.ceiling if self._fixed else min(self.limit, self.ceiling)

    def samples_in(self) -> int:
        """How many samples the limit holds."""
        return min(_MAX_SAMPLES, int(self.limit / self.each))

    @property
    def each(self) -> float:
        return max(self.raw_each or 0, self.decoded_each or 0) + _OVERHEAD

    def saw_raw(self, size: int, samples: int = 1) -> None:
        """Note the mean size of some samples' files.

        The estimate rises faster than it falls: guessing low costs memory, and high only depth.
        """
        old = size if self.raw_each is None else self.raw_each
        self.raw_each = size + (old - size) * (0.95 if size > old else 0.98) ** samples

    def saw_decoded(self, size: int, samples: int) -> None:
        """Note the total size of some decoded samples."""
        self.ever_decoded += size
        self.decoded_each = blend(self.decoded_each, size / samples, 0.05 * samples)
        self._largest_each = max(size / samples, blend(self._largest_each, size / samples, 0.1))

    def guess_output(self, samples: int) -> int:
        """The bytes that decoding this many samples will likely need, erring high."""
        each = min(self._largest_each, 2 * (self.decoded_each or 0))
        return int(min(1.05 * each * samples, self.limit))

    def room(self) -> int:
        """How many more samples fit."""
        if self.raw_each is None:
            return 0
        limit = self.limit if self.decoded_each is not None else self.limit // 3
        decoded_each = self.decoded_each or 0
        pending = max(self.raw, self.undecoded * decoded_each)
        free = limit - pending - self.decoded - self.samples * _OVERHEAD
        fit = int(free / self.each)
        return max(0, min(fit, _MAX_SAMPLES - max(self.undecoded, self.samples - self._reserved)))

    def may_decode(self, running: int) -> bool:
        """Whether output has room, with this many samples already being decoded."""
        return self.decoded + running * (self.decoded_each or 0) < self.limit

    def expect(self, samples: int) -> None:
        """Make room for batches of this size from the start, or reads would pause at the first."""
        self.batch_size = max(self.batch_size, samples)
        self.fit(samples)

    def reserve(self, samples: int) -> None:
        """Let an automatic limit hold this many samples from now on."""
        self._reserved = max(self._reserved, samples)

    def fit(self, batch: int, busy: int | None = None) -> None:
        """Fit an automatic limit to three batches, to the reads in flight and to `busy` samples."""
        self._busy = self._busy if busy is None else busy
        if not self._fixed:
            samples = batch + max(2 * batch, self.samples_ahead, self._busy)
            wanted = max(_MIN_AUTO_LIMIT, (samples + 1 + self._reserved) * self.each)
            if self._one_of_several:
                wanted += min(wanted, _WAITING_BATCHES * self.batch_size * self.each)
            self.limit = int(min(self.ceiling, wanted))


def cores_for_workers(cpus: int) -> int:
    """How many cores the workers may fill. A larger machine keeps one for the trainer."""
    return cpus if cpus <= 4 else min(256, cpus - 1)


def workers_when_blocked(cores: int, running: float) -> int:
    """How many fill the cores, if each is on one for this share of its time."""
    return cores if running > 0.6 else max(cores, min(_MAX_WHEN_BLOCKED, int(cores / running)))


class Tuning(NamedTuple):
    """The settings of one rank, in all."""

    pipelines: int
    workers: int
    reads: int  # in flight
    samples_ahead: float  # to read ahead, beyond a batch for each pipeline


def tune(costs: Costs, cores: int, pipelines: range, demand: float = math.inf) -> Tuning:
    """The smallest settings that give the best rate, with a number of `pipelines` in that range.

    The rate is what the cores can do, or the most pipelines, or what keeps ahead of a trainer that
    takes `demand` samples a second. Each setting is then that rate times the seconds that a sample
    spends in it.
    """
    io, decode, blocked, reads, latency, _, _ = costs
    most_workers = workers_when_blocked(cores, max(0.01, decode / max(decode + blocked, 1e-9)))
    rate = min(
        _FOR_TRAINER * demand,
        cores / max(io + decode, 1e-9),
        pipelines[-1] / max(io, 1e-9),
        most_workers / max(decode + blocked, 1e-9),
    )
    count = max(pipelines[0], min(pipelines[-1], math.ceil(_FOR_PIPELINES * rate * io)))
    workers = min(most_workers, math.ceil(_FOR_WORKERS * rate * (decode + blocked)))
    return Tuning(
        pipelines=count,
        workers=max(count, workers),
        reads=max(count * READS_AT_FIRST, math.ceil(_FOR_READS * rate * reads * latency)),
        samples_ahead=_LATENCIES_AHEAD * rate * latency * bool(reads),
    )


class Period(NamedTuple):
    """What a pipeline's reading side has done lately."""

    io: float  # seconds that the I/O process was busy
    handshakes: float  # of those, in TLS handshakes, which are mostly a cost of growing
    samples: int  # whose bytes have arrived
    reads: int


class Sizing:
    """Measures one pipeline's costs, and keeps its part of what `tune` says of them."""

    def __init__(self, fixed: int | None, cpus: int) -> None:
        self.fixed = fixed is not None
        self._cores = cores_for_workers(cpus)
        self.most = max(self._cores, _MAX_WHEN_BLOCKED) if fixed is None else fixed  # in all
        self.wanted = min(self._cores, _WORKERS_AT_FIRST) if fixed is None else fixed  # workers
        self.would_help = 0  # how many it could keep busy, though the number is fixed
        self.reads = READS_AT_FIRST
        self.costs: Costs | None = None
        self.use = 1.0  # the share of the last period that workers were busy
        # The scheduler keeps these two.
        self.trainer_waited = False  # since the last correction
        self.step_seconds = 0.0
        self._share = Share(0, 1)
        self._began: float | None = None
        self._busy = 0.0
        # Sums, which are halved at each correction once they cover two batches.
        self._reading = [0.0, 0.0, 0.0]  # seconds, reads, samples
        self._decoding = [0.0, 0.0, 0.0]  # seconds on a core, seconds blocked, samples

    def set_share(self, share: Share) -> None:
        """Take this pipeline's part of the workers.

        A newcomer is dealt as many steps as the others at once. If it had to find its workers by
        measuring, all their batches would wait behind its own meanwhile.
        """
        if self.wanted:
            total = max(share.workers, self.wanted * self._share.pipelines)
            total = self.most if self.fixed else total
            self.wanted = min(share.of(total), share.of(self.most))
        self._share = share

    def pin(self, total: int) -> None:
        """Have all the pipelines keep this many workers."""
        self.fixed, self.most, self.wanted = True, total, self._share.of(total)

    @property
    def ids(self) -> range:
        """Of this pipeline's workers, if their number is fixed."""
        return range(self._share.number, self.most, self._share.pipelines)

    def record(self, now: float, busy: float, blocked: float, samples: int | None) -> None:
        """Note a task that decoded so many `samples`, or with `None`, one that is not typical."""
        if samples is not None:
            added = busy - blocked, blocked, samples
            self._decoding = [old + new for old, new in zip(self._decoding, added, strict=True)]
        if self._began is None:
            self._began = now - busy
        self._busy += busy
        if now - self._began >= max(0.2, 2 * busy):
            self.use = min(1.0, self._busy / (now - self._began) / max(1, self.wanted))
            self._began, self._busy = now, 0.0

    def correct(self, period: Period, latency: float, budget: Budget) -> None:
        """Take in a period, and go to the settings that the costs now call for.

        Nothing grows unless training waits. Workers are kept, since one that is idle costs no CPU.
        """
        io, handshakes, samples, reads = period
        if samples or not handshakes:
            fades = samples and self._reading[2] > 2 * budget.batch_size
            old = (0.5 * each if fades else each for each in self._reading)
            added = max(0.0, io - handshakes), reads, samples
            self._reading = [sum(pair) for pair in zip(old, added, strict=True)]
        (seconds, all_reads, read), (on_core, blocked, decoded) = self._reading, self._decoding
        if not on_core + blocked:
            return
        if decoded > 2 * budget.batch_size:
            self._decoding = [0.5 * each for each in self._decoding]
        decoded, read = max(1.0, decoded), read or math.inf
        each = seconds / read, on_core / decoded, blocked / decoded, all_reads / read
        self.costs = Costs(*each, latency, budget.each, budget.batch_size)
        share, waited, self.trainer_waited = self._share, self.trainer_waited, False
        demand = budget.batch_size / self.step_seconds if self.step_seconds else math.inf
        tuning = tune(self.costs, self._cores, range(share.pipelines, share.pipelines + 1), demand)
        if waited:
            self.would_help = share.of(tuning.workers)
            is_short = self.would_help > min(_SAME * self.wanted, share.of(self._cores) - 1)
            if is_short and not self.fixed:
                self.wanted = max(self.wanted, self.would_help)
        self.reads = int(_moved(self.reads, share.of(tuning.reads), may_grow=waited))
        ahead = tuning.samples_ahead / share.pipelines
        budget.samples_ahead = _moved(budget.samples_ahead, ahead, may_grow=waited)


def _moved(old: float, new: float, *, may_grow: bool) -> float:
    return new if new * _SAME < old or (may_grow and new > old * _SAME) else old
