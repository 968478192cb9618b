"""Raw deflate streams, by ISA-L where it is built: it takes half of zlib's time."""

from typing import Any

import numpy as np

from asyncload._errors import DecodeError

codec: Any
try:
    from isal import isal_zlib as codec
except ImportError:
    import zlib as codec

_MOST_RATIO = 1032  # deflate's own bound: 258 bytes from two bits
_STEP = 1 << 16  # of input, whose output is then copied and summed while it is in the CPU's cache


def inflate(body: memoryview, size: int, crc: int) -> memoryview:
    """The checked contents, in writable memory of their own."""
    out = np.empty(size if size <= _MOST_RATIO * len(body) else 0, np.uint8).data
    stream, filled, found = codec.decompressobj(-15), 0, 0
    try:
        for start in range(0, len(body), _STEP):
            # Stopping one byte past the stated size bounds what a false size can cost.
            piece = stream.decompress(body[start : start + _STEP], len(out) - filled + 1)
            filled += len(piece)
            if filled > len(out):
                break
            out[filled - len(piece) : filled] = piece
            found = codec.crc32(piece, found)
    except codec.error as error:
        raise DecodeError(f"the zip member is corrupt: {error}") from error
    check_member(filled == size == len(out) and found == crc)
    return out


def check_member(whole: bool) -> None:
    if not whole:
        raise DecodeError("the zip member is corrupt: its size or checksum is not the stated one")
