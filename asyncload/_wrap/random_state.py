"""Saving and restoring the state of `random`, as bytes where the interpreter allows.

`getstate` makes 625 integers each time that a sample parks. Copying the bytes instead saves about
18% of the CPU a sample in the `wrap-npy` benchmark, in interleaved runs with and without it.
"""

import ctypes
import random
import struct
import sys
from typing import Any

_WORDS = struct.Struct("i624I")  # CPython's generator holds its position, then its words


def _memory_of(generator: random.Random) -> memoryview | None:
    """The generator's own words, once they are seen to be where and what they should be."""
    start = object.__basicsize__
    room = random.Random.__mro__[1].__basicsize__ - start
    if sys.implementation.name != "cpython" or not 0 <= room - _WORDS.size < 8:
        return None
    memory = memoryview((ctypes.c_char * _WORDS.size).from_address(id(generator) + start))
    *words, position = generator.getstate()[1]
    return memory.cast("B") if _WORDS.unpack(memory) == (position, *words) else None


_generator: Any = random._inst
_memory = _memory_of(_generator)


def get_state() -> Any:
    return random.getstate() if _memory is None else (bytes(_memory), _generator.gauss_next)


def set_state(state: Any) -> None:
    if _memory is None:
        random.setstate(state)
    else:
        _memory[:], _generator.gauss_next = state
