"""The table of codecs: telling which a file has, and reading it to the end of its last stream."""

import bz2
import functools
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Data = bytes | bytearray

_INPUT, _OUTPUT = 1 << 16, 1 << 20  # bytes at a time


class Codec(NamedTuple):
    """A way to compress a whole file. Only those with `pieces` are read; the rest are refused."""

    name: str
    command: str  # that undoes it
    start: bytes  # a pattern for a file's first bytes
    endings: tuple[str, ...] = ()
    tar_ending: str | None = None  # as "tgz" stands for "tar.gz"
    pieces: Callable[[Any], Iterator[bytes]] | None = None  # of a binary file


def _gzip(stored: Any) -> Iterator[bytes]:
    with gzip.open(stored) as file:
        yield from iter(functools.partial(file.read1, _OUTPUT), b"")


def _all_streams(start: Callable[[], Any], stored: Any) -> Iterator[bytes]:
    """`lzma.open` and `bz2.open` would stop in silence at a later stream that starts badly."""
    given, stream, is_empty = b"", None, True
    while given := given or stored.read(_INPUT):
        is_empty = False
        if not (given := given.lstrip(b"\0")):
            continue
        stream = start()
        while not stream.eof:
            if stream.needs_input and not (given := given or stored.read(_INPUT)):
                raise EOFError("it ends before the end of its compressed stream")
            yield stream.decompress(given, _OUTPUT)
            given = b""
        given = stream.unused_data
    if not (stream or is_empty):
        raise ValueError("it holds only zeros")


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Text dumps are often made with `--long=31`, which the default limit refuses.
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})


GZIP = Codec("gzip", "gunzip", rb"\x1f\x8b", ("gz", "gzip"), "tgz", _gzip)
ZSTANDARD = Codec(
    "Zstandard",
    "unzstd",
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame
    ("zst", "zstd"),
    "tzst",
    functools.partial(_all_streams, _zstd),
)
_BZIP2_STREAMS = functools.partial(_all_streams, bz2.BZ2Decompressor)
_XZ_STREAMS = functools.partial(_all_streams, lzma.LZMADecompressor)
CODECS = (
    GZIP,
    ZSTANDARD,
    Codec("bzip2", "bunzip2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", ("bz2",), "tbz2", _BZIP2_STREAMS),
    Codec("xz", "unxz", rb"\xfd7zXZ\0", ("xz",), "txz", _XZ_STREAMS),
    Codec("LZ4", "unlz4", rb"\x04\x22\x4d\x18"),
    Codec("LZMA", "unlzma", rb"\x5d\x00\x00"),
    Codec("compress", "uncompress", rb"\x1f\x9d"),
)
BY_ENDING = {ending: codec for codec in CODECS for ending in codec.endings}
CODEC_ENDING = rf"(\.({'|'.join(BY_ENDING)}))?\Z"  # matches the end of a name, with one or none


def codec_of(data: Data, shortest_mark: int = 0) -> Codec | None:
    """The codec whose mark the data starts with. Arbitrary numbers may match a short mark."""
    marks = ((codec, re.match(codec.start, data)) for codec in CODECS)
    return next((codec for codec, mark in marks if mark and mark.end() >= shortest_mark), None)


def inflate(data: Data, codec: Codec) -> Iterator[bytes]:
    """Decompress in pieces. Data that is cut short or damaged raises `ValueError`."""
    return inflate_file(io.BytesIO(data), codec)


def inflate_file(stored: Any, codec: Codec) -> Iterator[bytes]:
    """As `inflate`, reading a binary file only as far as is needed."""
    assert codec.pieces
    try:
        yield from codec.pieces(stored)
    except MemoryError:
        raise
    except Exception as error:  # each codec has errors of its own
        raise ValueError(str(error)) from error
