"""The codecs of shards and manifests, each read to the end of its last stream."""

import bz2
import functools
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

# By the endings of file names.
CODECS = {"gz": "gz", "gzip": "gz", "zst": "zst", "zstd": "zst", "bz2": "bz2", "xz": "xz"}
CODEC_ENDING = rf"(\.({'|'.join(CODECS)}))?\Z"  # a pattern for the end of a name, with one or none

_STARTS = {
    "gz": rb"\x1f\x8b",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
}
_INPUT, _OUTPUT = 1 << 16, 1 << 20  # bytes at a time
_NOT_PADDING = re.compile(rb"[^\0]")


def codec_of(data: bytes | bytearray) -> str | None:
    """The codec whose mark the data starts with."""
    return next((codec for codec, start in _STARTS.items() if re.match(start, data)), None)


def inflate(data: bytes | bytearray, codec: str) -> Iterator[bytes]:
    """Decompress in pieces. Data that is cut short or damaged raises `ValueError`."""
    try:
        if codec == "gz":
            with gzip.open(io.BytesIO(data)) as file:
                yield from iter(functools.partial(file.read1, _OUTPUT), b"")
        else:
            streams = {"zst": _zstd, "bz2": bz2.BZ2Decompressor, "xz": lzma.LZMADecompressor}
            yield from _all_streams(memoryview(data), streams[codec])
    except MemoryError:
        raise
    except Exception as error:  # each codec has errors of its own
        raise ValueError(str(error)) from error


def _all_streams(data: memoryview, start: Callable[[], Any]) -> Iterator[bytes]:
    """`lzma.open` and `bz2.open` would stop in silence at a later stream that starts badly."""
    at = 0
    while found := _NOT_PADDING.search(data, at):
        at, stream = found.start(), start()
        while not stream.eof:
            given = data[at : at + _INPUT * stream.needs_input]
            if stream.needs_input and not given:
                raise EOFError("it ends before the end of its compressed stream")
            at += len(given)
            yield stream.decompress(given, _OUTPUT)
        at -= len(stream.unused_data)
    if data and not at:
        raise ValueError("it holds only zeros")


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Text dumps are often made with `--long=31`, which the default limit refuses.
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})
