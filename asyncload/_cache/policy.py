"""How big things may be, and what makes room."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Segment(NamedTuple):
    """A segment file, as eviction sees it. They sort from the longest unused."""

    used_at: float
    number: int
    size: int


def segment_size(limit: int) -> int:
    """The size at which a writer starts a new segment.

    It is small enough to evict a little at a time, and large enough that few descriptors cover a
    disk.
    """
    return min(max(limit // 64, 64 << 10), 1 << 30)


def victims(
    segments: Iterable[Segment], needed: int, in_use: Callable[[int], bool]
) -> list[Segment]:
    """The longest unused segments that free `needed` bytes, or all unused ones if none do.

    Data in use never goes. A shuffled epoch reads everything once, so replacing one file with
    another gains nothing, and LRU would drop each file shortly before its turn.
    """
    chosen = []
    for segment in sorted(segments):
        if needed <= 0:
            break
        if not in_use(segment.number):
            chosen.append(segment)
            needed -= segment.size
    return chosen


class EvictionGrace:
    """Puts off eviction while a job is still finding its own data among what earlier ones left.

    Until then that data looks unused. The search is taken to be over when many misses in a row
    have turned up no more, or when a miss comes round again, as it does in the next epoch.
    """

    MISSES = 64

    def __init__(self) -> None:
        self._found = 0
        self._missed: set[bytes] | None = None

    def holds(self, found: int, keys: Sequence[bytes]) -> bool:
        """Whether to turn these entries away, now that `found` older segments have had hits."""
        if found != self._found:
            self._found, self._missed = found, set()
        if self._missed is None or len(self._missed) >= self.MISSES or self._missed & set(keys):
            self._missed = None
            return False
        self._missed.update(keys)
        return True


def claim_timeout(size: int | None) -> float:
    """Seconds to wait for another process's fetch, which may be stopped, before making our own."""
    return min(5 + (size or 0) / 5e6, 60)
