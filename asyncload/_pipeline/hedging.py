"""When to race a late read with another."""

from collections import defaultdict, deque

_SHARE = 0.04  # of finished reads: what racing may add
_CALM_SECONDS = 2.0  # no racing this soon after a throttling reply
_MIN_LATE = 0.02  # below this, lateness is the scheduler's noise
_MAX_RACERS = 4


class _Latencies:
    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=256)
        self.count = 0
        self.late_after: float | None = None


def _size_class(size: int) -> int:
    return (size >> 18).bit_length()


class Hedging:
    """Learns the usual latency for each size of read, and rations the races."""

    def __init__(self) -> None:
        self._classes: defaultdict[int, _Latencies] = defaultdict(_Latencies)
        self._tokens = 4.0
        self._refilled: float | None = None
        self._throttled = 0
        self._calm_at = float("-inf")

    def record(self, size: int, latency: float) -> None:
        """Note a finished read, and its size."""
        self._tokens = min(64.0, self._tokens + _SHARE)
        known = self._classes[_size_class(size)]
        known.recent.append(latency)
        known.count += 1
        if known.count % (8 if known.count <= 64 else 64) == 0:
            ranked = sorted(known.recent)
            middle, high = ranked[len(ranked) // 2], ranked[len(ranked) * 9 // 10]
            known.late_after = max(_MIN_LATE, 2.5 * middle, min(1.5 * high, 10 * middle))

    def late_after(self, size: int | None) -> float:
        """Seconds after which a read of this size is late.

        One whose size is unknown has had no answer yet, and an answer starts as soon for any size.
        """
        if size is None:
            return self.soonest_late()
        return self._classes[_size_class(size)].late_after or 1 + size / 4e6

    def soonest_late(self) -> float:
        return min((c.late_after for c in self._classes.values() if c.late_after), default=1.0)

    def is_late(self, size: int | None, age: float, moving: bool, racers: int) -> bool:
        """`age` is that of the newest try. One whose bytes are arriving gets much longer."""
        return racers < _MAX_RACERS and age > self.late_after(size) * (8 if moving else 1)

    def allow(self, now: float, throttled: int) -> bool:
        """Spend from the budget, if there is any. `throttled` is the total of such replies."""
        self.observe(now, throttled)
        if self._refilled is not None and self._tokens < 1:
            # A stalled pipeline finishes no reads and so earns nothing. Time pays a little.
            self._tokens = min(1.0, self._tokens + (now - self._refilled))
        self._refilled = now
        if now < self._calm_at or self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    def observe(self, now: float, throttled: int) -> None:
        if throttled != self._throttled:
            self._throttled, self._calm_at = throttled, now + _CALM_SECONDS
