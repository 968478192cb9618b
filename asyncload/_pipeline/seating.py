"""Gives a batch its memory before it is decoded, laid out like the batch before it.

    | room for the rest of the batch | seat 0 | seat 1 | ... |

Workers write each sample's largest array straight to its seat: see _workers/seats.py.
"""

import mmap
from typing import NamedTuple

from asyncload._ipc.arena import Allocator, Block
from asyncload._ipc.messages import Written

_LEAST_ROW = 32 * 2**10  # a shorter one is copied in about the time that it takes to place it
_MOST_MISSES = 3.0
_FORGIVEN_A_BATCH = 0.1  # while shapes are steady


class Seats(NamedTuple):
    block: Block
    lead: int  # bytes before the first seat
    row: int  # bytes in each

    def offset(self, seat: int) -> int:
        return self.block.offset + self.lead + seat * self.row


class Seating:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._row = 0
        self._rest_each = 0.0
        self._misses = 0.0

    def reserve(self, samples: int, most: int) -> Seats | None:
        """A miss costs workers a wait for more room, so data whose shapes vary gets no seats."""
        lead = (int(self._rest_each * samples * 1.05) // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        size = lead + samples * self._row
        if self._row < _LEAST_ROW or self._misses >= _MOST_MISSES or size > most:
            return None
        try:
            return Seats(self._allocator.allocate(size), lead, self._row)
        except MemoryError:  # it is only a guess, and the batch may be far smaller
            return None

    def collated(self, samples: int, batch: Written, offered: bool) -> None:
        if offered and not batch.seated:
            self._misses += 1
        elif batch.seated or batch.row == self._row:
            self._misses = max(0.0, self._misses - _FORGIVEN_A_BATCH)
        if not batch.seated:
            self._row, self._rest_each = batch.row, batch.size / samples - batch.row
