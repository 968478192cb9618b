"""When to race a late read with another."""

from collections import defaultdict, deque

_SHARE = 0.04  # of finished reads: what racing may add
_CALM_SECONDS = 2.0  # no racing this soon after a throttling reply
_SHORTEST = 0.02  # below this, lateness is the scheduler's noise
_MOST_RACERS = 4


class _Latencies:
    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=256)
        self.count = 0
        self.late_after: float | None = None


def _size_class(size: int | None) -> int:
    return -1 if size is None else (size >> 18).bit_length()


class Hedging:
    def __init__(self) -> None:
        self._classes: defaultdict[int, _Latencies] = defaultdict(_Latencies)
        self._tokens = 4.0
        self._refilled: float | None = None
        self._throttled = 0
        self._calm_at = float("-inf")

    def record(self, size: int | None, latency: float) -> None:
        """Note a finished read, by the size that was expected of it."""
        self._tokens = min(64.0, self._tokens + _SHARE)
        known = self._classes[_size_class(size)]
        known.recent.append(latency)
        known.count += 1
        if known.count % (8 if known.count <= 64 else 64) == 0:
            ranked = sorted(known.recent)
            middle, high = ranked[len(ranked) // 2], ranked[len(ranked) * 9 // 10]
            known.late_after = max(_SHORTEST, 2.5 * middle, min(1.5 * high, 10 * middle))

    def patience(self, size: int | None) -> float:
        """Seconds after which a read of this size is late."""
        return self._classes[_size_class(size)].late_after or 1 + (size or 0) / 4e6

    def shortest_patience(self) -> float:
        return min((known.late_after or 1.0 for known in self._classes.values()), default=1.0)

    def is_late(self, size: int | None, age: float, moving: bool, racers: int) -> bool:
        """`age` is that of the newest try. One whose bytes are arriving gets much longer."""
        return racers < _MOST_RACERS and age > self.patience(size) * (8 if moving else 1)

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
