"""How many reads to keep in flight."""

import statistics
from collections.abc import Callable

from asyncload._ipc.protocol import Share

_MIN_READS = 4
_INITIAL_READS = 64
_DISTANT_SECONDS = 0.08


class Concurrency:
    """Grows while latency stays near its best, and shrinks when reads only queue or are throttled.

    Rising latency is how a full link shows itself. More reads would then add no bytes a second,
    and would take them from the batch that is needed first.
    """

    def __init__(self, fixed: int | None, ceiling: int, worked: Callable[[], float]) -> None:
        """`worked` gives the seconds that the loop has been running, or queueing for a core."""
        self._worked = worked
        self._had_worked = worked()
        self._fixed = fixed
        self._ceiling = min(fixed or ceiling, ceiling)
        self.limit = self._ceiling if self._fixed else min(_INITIAL_READS, ceiling)
        self.latency = 0.0  # the median of the last round
        self.at_limit = False  # set by the caller when a read had to wait for the limit
        self.samples_read = 0  # kept by the caller: samples that are read, and not yet needed
        self._floor = min(32, ceiling)
        self.sized = False  # whether `expect` has been called
        self._best = float("inf")
        self._round: list[float] = []
        self._round_bytes = 0
        self._round_began: float | None = None
        self._throttled = 0

    def set_share(self, share: Share) -> None:
        """A fixed limit is for all pipelines together."""
        if self._fixed:
            self.limit = min(self._ceiling, share.of(self._fixed))

    def expect(self, size: int) -> None:
        """Start lower for large files, of which a few fill a link."""
        if not self.sized and not self._fixed:
            self.limit = min(self.limit, max(_MIN_READS, 64_000_000 // max(1, size)))
        self.sized = True

    def record(self, now: float, latency: float, size: int, throttled: int) -> None:
        """Note a finished read. `throttled` is the total of throttling replies so far."""
        if self._round_began is None:
            self._round_began, self._had_worked = now - latency, self._worked()
        self._round.append(latency)
        self._round_bytes += size
        count = len(self._round)
        if count < min(256, max(_MIN_READS, self.limit // 2)) or now - self._round_began < latency:
            return
        self.latency = statistics.median(self._round)
        if not self._fixed:
            self._floor = min(32, max(_MIN_READS, 32_000_000 * count // max(1, self._round_bytes)))
            refused, worked = throttled - self._throttled, self._worked()
            busy = worked - self._had_worked > 0.9 * (now - self._round_began)
            self.at_limit &= self.samples_read < 4 * self.limit  # or else the consumer is behind
            self._had_worked = worked
            self.limit = min(self._ceiling, self._next_limit(refused / (refused + count), busy))
        self._round, self._round_bytes, self._round_began = [], 0, now
        self._throttled, self.at_limit = throttled, False

    def _next_limit(self, refused_share: float, busy: bool) -> int:
        limit = self.limit
        if refused_share:
            # In proportion, so that a rare refusal that has nothing to do with load costs little.
            return max(2, int(limit * (1 - min(0.5, refused_share))) + (refused_share < 0.1) * 4)
        self._best = min(self._best, self.latency)
        swelling = self.latency / max(self._best, 1e-9)
        if swelling > 2.5:
            if limit <= self._floor:
                self._best = self.latency / 1.3  # so it is the storage that has become slower
            return max(min(limit, self._floor), limit * 3 // 4)
        if busy and swelling > 1.5:  # replies queue for the loop, and each one held slows it
            return max(min(limit, _INITIAL_READS), limit * 15 // 16)
        if busy:  # until replies queue, it still gains from taking more of them in each turn
            return limit + limit // 4 if self.at_limit and swelling < 1.25 else limit
        if self.at_limit and swelling < 1.25:
            # Each step costs a round trip, so distant storage gets longer ones.
            distant = min(self._round) > _DISTANT_SECONDS and self._floor == 32 and limit < 512
            return limit * (4 if distant else 2)
        if self.at_limit and swelling < 1.6:
            return limit + max(1, limit // 4)
        return limit
