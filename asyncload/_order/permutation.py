"""Keyed permutations of `range(size)`, computed by position.

Only 64-bit integer arithmetic is used, so an order is the same on every machine and with every
NumPy. Saved states depend on it: changing a constant here needs a new state version.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK = (1 << 64) - 1
# The constants of SplitMix64.
_GAMMA = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB

_ROUNDS = 6
# A Feistel network over very few values favours some orders, so those are sorted by hash.
_SMALL = 256
# Temporaries of this many words stay in the CPU's cache.
_CHUNK = 1 << 14


def derive(*values: int) -> int:
    """A 64-bit key from integers of any size and sign. Their order matters."""
    key = 0
    for value in values:
        rest = int(value)
        key = _hash_one((key + _GAMMA + rest) & _MASK)
        while rest := rest >> 64:
            key = _hash_one(key ^ (rest & _MASK))
            if rest == -1:
                break
    return key


def scramble(values: NDArray[Any], key: int) -> NDArray[np.uint64]:
    """A 64-bit hash of each integer."""
    words = values.astype(np.uint64)
    words *= np.uint64(_GAMMA)
    words += np.uint64(key & _MASK)
    words ^= words >> np.uint64(30)
    words *= np.uint64(_FIRST)
    words ^= words >> np.uint64(27)
    words *= np.uint64(_SECOND)
    words ^= words >> np.uint64(31)
    return words


def permute(positions: NDArray[Any], size: int, key: int) -> NDArray[np.int64]:
    """Where the permutation named by `key` sends each position in `range(size)`."""
    positions = np.asarray(positions, dtype=np.int64)
    if positions.size and not 0 <= int(positions.min()) <= int(positions.max()) < size:
        raise IndexError(f"positions must be in range({size})")
    if size <= _SMALL:
        return np.take(np.array(_small_table(size, key), dtype=np.int64), positions)
    flat = positions.ravel()
    result = np.empty(flat.size, dtype=np.int64)
    for start in range(0, flat.size, _CHUNK):
        values = _encipher(flat[start : start + _CHUNK].astype(np.uint64), size, key)
        while (outside := np.flatnonzero(values >= np.uint64(size))).size:
            values[outside] = _encipher(values[outside], size, key)
        result[start : start + _CHUNK] = values
    return result.reshape(positions.shape)


def permute_one(position: int, size: int, key: int) -> int:
    """`permute` for one position, without NumPy's cost a call."""
    if not 0 <= position < size:
        raise IndexError(f"position {position} is not in range({size})")
    if size <= _SMALL:
        return _small_table(size, key)[position]
    rows, columns, keys = _network(size, key)
    value = int(position)
    while True:
        left, right = divmod(value, columns)
        for one, other in keys:
            left = (left + ((_hash_one((right * _GAMMA + one) & _MASK) >> 32) * rows >> 32)) % rows
            shift = (_hash_one((left * _GAMMA + other) & _MASK) >> 32) * columns >> 32
            right = (right + shift) % columns
        value = left * columns + right
        if value < size:
            return value


def permute_within(
    positions: NDArray[Any], sizes: NDArray[Any], groups: NDArray[Any], key: int
) -> NDArray[np.int64]:
    """Many permutations at once: each position moves within the size of its own group."""
    limits = sizes.astype(np.uint64)
    # IEEE square roots are correctly rounded, so this is the same everywhere.
    rows = np.sqrt(sizes - 1).astype(np.uint64) + np.uint64(1)
    columns = (limits + rows - np.uint64(1)) // rows
    salts = scramble(groups, key)
    keys = [(derive(key, n), derive(key, n + 1)) for n in range(0, _ROUNDS, 2)]
    values = positions.astype(np.uint64)
    todo = np.arange(values.size)
    while todo.size:
        height, width, salt = rows[todo], columns[todo], salts[todo]
        left, right = np.divmod(values[todo], width)
        for one, other in keys:
            left = _shift(left, right + salt, height, one)
            right = _shift(right, left + salt, width, other)
        values[todo] = left * width + right
        todo = todo[values[todo] >= limits[todo]]
    return values.astype(np.int64)


def _hash_one(word: int) -> int:
    word = (word ^ (word >> 30)) * _FIRST & _MASK
    word = (word ^ (word >> 27)) * _SECOND & _MASK
    return word ^ (word >> 31)


@functools.lru_cache(maxsize=64)
def _small_table(size: int, key: int) -> tuple[int, ...]:
    hashes = scramble(np.arange(size), derive(key, size))
    return tuple(np.argsort(hashes, kind="stable").tolist())


@functools.lru_cache(maxsize=64)
def _network(size: int, key: int) -> tuple[int, int, tuple[tuple[int, int], ...]]:
    """A grid that barely holds `size` cells, so that few values land outside and go round again."""
    rows = math.isqrt(size - 1) + 1
    keys = tuple((derive(key, size, n), derive(key, size, n + 1)) for n in range(0, _ROUNDS, 2))
    return rows, -(-size // rows), keys


def _encipher(values: NDArray[np.uint64], size: int, key: int) -> NDArray[np.uint64]:
    rows, columns, keys = _network(size, key)
    left = values // np.uint64(columns)
    right = values - left * np.uint64(columns)
    for one, other in keys:
        left = _shift(left, right, np.uint64(rows), one)
        right = _shift(right, left, np.uint64(columns), other)
    return left * np.uint64(columns) + right


def _shift(
    half: NDArray[np.uint64], by: NDArray[np.uint64], modulus: Any, key: int
) -> NDArray[np.uint64]:
    total = scramble(by, key)
    total >>= np.uint64(32)
    total *= modulus
    total >>= np.uint64(32)
    total += half
    # Where the total is below the modulus the subtraction wraps round, and loses.
    reduced: NDArray[np.uint64] = np.minimum(total, total - modulus)
    return reduced
