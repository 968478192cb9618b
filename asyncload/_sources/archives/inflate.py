"""Raw deflate streams, by libdeflate, which is faster than both zlib and ISA-L on whole buffers."""

import deflate

from asyncload._errors import DecodeError

_MOST_RATIO = 1032  # deflate's own bound: 258 bytes from two bits


def inflate(body: memoryview, size: int) -> memoryview:
    """At most `size` bytes, which is under 4 GiB, in writable memory of their own."""
    try:
        return memoryview(deflate.deflate_decompress(body, min(size, _MOST_RATIO * len(body))))
    except deflate.DeflateError as error:
        raise DecodeError(
            "the zip member is corrupt: it does not inflate, or not to its stated size"
        ) from error


def check_member(contents: memoryview, size: int, crc: int) -> None:
    if len(contents) != size or deflate.crc32(contents) != crc:
        raise DecodeError("the zip member is corrupt: its size or checksum is not the stated one")
