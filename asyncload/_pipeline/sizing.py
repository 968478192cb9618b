"""How many workers to run."""

from asyncload._ipc.protocol import Share

# Workers that mostly wait, as on reads that we cannot see, need no core each.
_MAX_WHEN_BLOCKED = 32
_AT_FIRST = 4


class Sizing:
    """Adds workers to a pipeline while they are all busy and the trainer waits."""

    def __init__(self, fixed: int | None, cpus: int) -> None:
        self.fixed = fixed is not None
        # A larger machine keeps a core for the trainer.
        self._cores = cpus if cpus <= 4 else min(64, cpus - 1)
        self.most = max(self._cores, _MAX_WHEN_BLOCKED) if fixed is None else fixed  # in all
        self.wanted = min(self._cores, _AT_FIRST) if fixed is None else fixed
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

    def record(self, now: float, busy: float, blocked: float) -> None:
        """Note a task's time, of which `blocked` was spent neither on a core nor queueing."""
        if self._began is None:
            self._began = now - busy
        self._busy += busy
        self._blocked += blocked
        if now - self._began < max(0.2, 2 * busy):
            return
        self.use = min(1.0, self._busy / (now - self._began) / max(1, self.wanted))
        if not self.fixed and self.trainer_waited and self.use > 0.75:
            running = max(0.01, 1 - self._blocked / self._busy)
            fit = self._cores if running > 0.6 else min(self.most, int(self._cores / running))
            self.wanted = max(self.wanted, min(self._share.of(fit), 2 * self.wanted))
        self._began, self._busy, self._blocked = now, 0.0, 0.0
