"""How big things may be, and what makes room."""

from collections.abc import Callable, Iterable
from typing import NamedTuple


class Segment(NamedTuple):
    used_at: float
    number: int
    size: int


def segment_size(limit: int) -> int:
    """Small enough to evict a little at a time, large enough that few descriptors cover a disk."""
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


def patience(size: int | None) -> float:
    """Seconds to wait for another process's fetch, which may be stopped, before making our own."""
    return min(5 + (size or 0) / 5e6, 60)
