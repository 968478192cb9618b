"""How large a pipeline is: how far it reads ahead, and how many workers it runs."""

from asyncload._ipc.protocol import Share

_MIN_AUTO_LIMIT = 64_000_000  # thousands of small files, and little beside a training job
_OVERHEAD = 1024  # the bookkeeping of one sample, so that tiny ones are bounded too
_MAX_SAMPLES = 16_384  # far more than the reads in flight at their ceiling
# Batches leave in order, so one pipeline's finished ones wait for another's. With no room for them
# the pipelines would work in turns.
_WAITING_BATCHES = 8

BUSY = 0.7  # workers that decode for this share of their time are not held up by reads
# Workers that mostly wait, as on reads that we cannot see, need no core each.
_MAX_WHEN_BLOCKED = 32
_AT_FIRST = 4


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
        self._largest_each = 0.0  # decoded bytes a sample, in a recent task
        self._rate: float | None = None  # samples handed over a second
        self._since: float | None = None
        self._taken = 0

    @property
    def held(self) -> int:
        return self.raw + self.decoded

    def set_share(self, share: Share) -> None:
        self.memory = share.of(self._rank_memory)
        self.ceiling, self._one_of_several = share.of(self._total), share.pipelines > 1
        self.limit = self.ceiling if self._fixed else min(self.limit, self.ceiling)

    def samples_in(self, *, ceiling: bool = False) -> int:
        """How many samples the limit holds, or the most that it could grow to."""
        return min(_MAX_SAMPLES, int((self.ceiling if ceiling else self.limit) / self._each))

    @property
    def _each(self) -> float:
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
        fit = int(free / self._each)
        return max(0, min(fit, _MAX_SAMPLES - max(self.undecoded, self.samples - self._reserved)))

    def may_decode(self, running: int) -> bool:
        """Whether output has room, with this many samples already being decoded."""
        return self.decoded + running * (self.decoded_each or 0) < self.limit

    def expect(self, samples: int) -> None:
        """Make room for batches of this size from the start, or reads would pause at the first."""
        self.batch_size = max(self.batch_size, samples)
        if self._since is None:
            self._fit(3 * samples)

    def reserve(self, samples: int) -> None:
        """Let an automatic limit hold this many samples from now on."""
        self._reserved = max(self._reserved, samples)

    def handed_over(self, now: float, samples: int, latency: float, busy: int) -> None:
        """Fit an automatic limit to three batches, to the reads in flight and to `busy` samples."""
        self._taken += samples
        if self._since is None:
            self._since, self._taken = now, 0
        elif now - self._since > max(0.25, 2 * latency):
            self._rate = blend(self._rate, self._taken / (now - self._since), 0.5)
            self._since, self._taken = now, 0
        self._fit(max(3 * samples, 3 * (self._rate or 0) * latency + samples, busy + samples))

    def _fit(self, samples: float) -> None:
        if not self._fixed:
            wanted = max(_MIN_AUTO_LIMIT, (samples + 1 + self._reserved) * self._each)
            if self._one_of_several:
                wanted += min(wanted, _WAITING_BATCHES * self.batch_size * self._each)
            self.limit = int(min(self.ceiling, wanted))


def cores_for_workers(cpus: int) -> int:
    """How many cores the workers may fill. A larger machine keeps one for the trainer."""
    return cpus if cpus <= 4 else min(64, cpus - 1)


def workers_when_blocked(cores: int, running: float) -> int:
    """How many fill the cores, if each is on one for this share of its time."""
    return cores if running > 0.6 else max(cores, min(_MAX_WHEN_BLOCKED, int(cores / running)))


class Sizing:
    """Adds workers to a pipeline while they are all busy and the trainer waits."""

    def __init__(self, fixed: int | None, cpus: int) -> None:
        self.fixed = fixed is not None
        self._cores = cores_for_workers(cpus)
        self.most = max(self._cores, _MAX_WHEN_BLOCKED) if fixed is None else fixed  # in all
        self.wanted = min(self._cores, _AT_FIRST) if fixed is None else fixed
        self.would_help = 0  # how many it could keep busy, though the number is fixed
        self.use = 1.0  # the share of the last period that workers were busy
        self.trainer_waited = False  # for the last batch; kept by the caller
        self._share = Share(0, 1)
        self._began: float | None = None
        self._busy = self._blocked = 0.0

    def set_share(self, share: Share) -> None:
        """Keep this pipeline's part of the workers. They grow again if that is too few."""
        if self.wanted:
            total = self.most if self.fixed else self.wanted * self._share.pipelines
            self.wanted = min(share.of(total), share.of(self.most))
        self._share = share

    def pin(self, total: int) -> None:
        """Have all the pipelines keep this many workers."""
        self.fixed, self.most, self.wanted = True, total, self._share.of(total)

    @property
    def ids(self) -> range:
        """Of this pipeline's workers, if their number is fixed."""
        return range(self._share.number, self.most, self._share.pipelines)

    def record(self, now: float, busy: float, blocked: float) -> None:
        """Note a task's time, of which `blocked` was spent neither on a core nor queueing."""
        if self._began is None:
            self._began = now - busy
        self._busy += busy
        self._blocked += blocked
        if now - self._began < max(0.2, 2 * busy):
            return
        self.use = min(1.0, self._busy / (now - self._began) / max(1, self.wanted))
        if self.trainer_waited and self.use > 0.75:
            running = max(0.01, 1 - self._blocked / self._busy)
            self.would_help = self._share.of(workers_when_blocked(self._cores, running))
            if not self.fixed:
                self.wanted = max(self.wanted, min(self.would_help, 2 * self.wanted))
        self._began, self._busy, self._blocked = now, 0.0, 0.0
