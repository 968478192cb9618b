"""Puts each sample's largest array where its batch will want it, which saves collating a copy.

A part records where every array went, so a wrong guess can cost the copy but not change a batch.
Collating never writes to the seats: it uses them as they lie, or builds the batch elsewhere.
"""

import numpy as np

from asyncload._ipc.serialization import Packer, Stack


def take_seats(packer: Packer, arena: memoryview, row: int, seats: list[int]) -> int:
    """Move an array of `row` bytes from each sample of a part to its seat. Returns the bytes."""
    fitting = [number for number, buffer in enumerate(packer.buffers) if buffer.nbytes == row]
    if not fitting or not seats or len(fitting) % len(seats):
        return 0
    chosen = dict(zip(fitting[:: len(fitting) // len(seats)], seats, strict=True))
    for number, seat in chosen.items():
        arena[seat : seat + row] = packer.buffers[number]  # type: ignore[assignment]
    packer.leave_out({number: -seat for number, seat in chosen.items()})
    return row * len(seats)


def use_seats(packer: Packer, address: int, room: int, seated: int) -> bool:
    """Leave out a stack that is already there, after the `room` at `address`, if the rest fits."""
    for number, stack in enumerate(packer.buffers):
        if isinstance(stack, Stack) and stack.nbytes == seated and _lies_at(stack, address + room):
            packer.leave_out({number: room})
            if packer.size <= room:
                return True
            packer.leave_out({})
    return False


def largest_row(packer: Packer) -> int:
    return max((b.rows[0].nbytes for b in packer.buffers if isinstance(b, Stack)), default=0)


def _lies_at(stack: Stack, address: int) -> bool:
    return all(
        row.flags.c_contiguous and _address(row) == address + number * row.nbytes
        for number, row in enumerate(stack.rows)
    )


def _address(row: np.ndarray) -> int:
    return int(row.__array_interface__["data"][0])
