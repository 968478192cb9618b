"""How many workers to run."""

_MAX_WHEN_BLOCKED = (
    32  # workers that mostly wait, as on reads that we cannot see, need no core each
)


class Sizing:
    """Adds workers while they are all busy and the trainer waits."""

    def __init__(self, fixed: int | None, cpus: int) -> None:
        self.fixed = fixed is not None
        # A larger machine keeps a core each for the trainer and the I/O process.
        self._cores = cpus if cpus <= 4 else min(64, max(4, cpus - 2))
        self.wanted = min(self._cores, 4) if fixed is None else fixed
        self.most = fixed if fixed is not None else max(self._cores, _MAX_WHEN_BLOCKED)
        self.use = 1.0  # the share of the last period that workers were busy
        self.trainer_waited = False  # for the last batch; kept by the caller
        self._began: float | None = None
        self._busy = self._blocked = 0.0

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
            self.wanted = max(self.wanted, min(fit, 2 * self.wanted))
        self._began, self._busy, self._blocked = now, 0.0, 0.0
