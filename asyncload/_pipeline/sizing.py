"""How many workers to run."""

from asyncload._ipc.protocol import Share

# Workers that mostly wait, as on reads that we cannot see, need no core each.
_MAX_WHEN_BLOCKED = 32
_AT_FIRST = 4


def cores_for_workers(cpus: int) -> int:
    """A larger machine keeps a core for the trainer."""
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
