"""Ogg Vorbis and Opus, decoded by libsndfile and placed by the pages' own timestamps.

Left to itself, libsndfile misplaces a stream that starts before or after zero, as one cut by
stream copy does, and closes up gaps. So it is given just the pages that are wanted, stamped anew
so that it trims nothing from their start.
"""

import io
import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import Locate, Samples, Sound, prefetch

OGG_MAGIC = b"OggS"

_HEADER = struct.Struct("<4sxBqI4xIB")  # magic, flags, granule, serial, checksum, segments
_GRANULE_AT, _CHECKSUM_AT = 6, 22
_FIRST_PAGE, _LAST_PAGE = 2, 4
_NO_GRANULE = -1  # no packet ends on the page
_MAX_PAGE = 65307
_HEADER_PACKETS = {b"\x01vorbis": 3, b"OpusHea": 2}
_OPUS_RATE = 48000  # of its granule positions, whatever it is decoded to
_LATER = 1 << 40  # added to each granule position
_RUN_UP = 1.0  # seconds that bring a decoder up to speed
_SEARCHES = 12
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _OggPage(NamedTuple):
    start: int
    data: bytes
    flags: int
    granule: int  # the time at which its last packet ends, in samples
    serial: int  # of its stream

    @property
    def end(self) -> int:
        return self.start + len(self.data)


def read_ogg(data: bytes) -> Sound | None:
    """All the sound. `None` unless the file is one stream of Vorbis or Opus."""
    pages = list(_pages(io.BytesIO(data), 0))
    if not pages or any(page.flags & _FIRST_PAGE for page in pages[1:]):
        return None
    rest = data[pages[-1].end :]
    if rest and (OGG_MAGIC in rest or not pages[-1].flags & _LAST_PAGE):
        raise DecodeError("the audio is truncated or malformed: an Ogg page is not whole")
    if not (stream := _OggStream.of(iter(pages))):
        return None
    pages = [page for page in pages if page.start >= stream.first.start]
    if stream.first.flags & _LAST_PAGE:  # one page has no start or gaps to tell of
        samples, rate, _ = _decode(data[: stream.first.end])
        return Sound(samples, rate, len(samples))
    start, samples, rate = stream.decode(pages)
    samples = samples[-stream.place(start, start, rate) :]
    return Sound(samples, rate, len(samples))


def read_ogg_segment(file: Any, locate: Locate) -> Sound | None:
    """The samples that `locate` names, or `None` if all the file must be read for them."""
    import soundfile

    size = file.seek(0, io.SEEK_END)
    stream = _OggStream.of(_pages(file, 0))
    tail = list(_pages_from(file, max(0, size - 2 * _MAX_PAGE)))
    if not stream or not tail or stream.first.flags & _LAST_PAGE:
        return None
    last = tail[-1]
    if last.serial != stream.first.serial or last.end != size or last.granule == _NO_GRANULE:
        return None
    with soundfile.SoundFile(io.BytesIO(stream.stamped([stream.first]))) as sound:
        rate, scale = sound.samplerate, stream.scale(sound.samplerate)
        origin = stream.first.granule - sound.frames * scale
    total = (last.granule - origin) // scale + stream.place(origin, origin, rate)
    if not (wanted := locate(total, rate)):
        return Sound(np.empty((0, sound.channels), np.float32), rate, total)
    zero = max(origin, 0) + stream.pre_skip
    begin = _page_before(file, stream.first, last, zero + (wanted.start - _RUN_UP * rate) * scale)
    if begin is None:
        return None
    stop = min(zero + (wanted.stop + 1) * scale, last.granule)
    bytes_each = size / max(1, last.granule - origin)
    prefetch(file, begin.start, round((stop - begin.granule) * bytes_each) + _MAX_PAGE // 4)
    pages = []
    for page in _pages(file, begin.start):
        pages.append(page)
        if page.granule >= stop:
            break
    if pages[-1].granule < stop or any(page.flags & _FIRST_PAGE for page in pages):
        return None
    start, samples, _ = stream.decode(pages)
    first = stream.place(start, origin, rate)
    return Sound(samples[wanted.start - first : wanted.stop - first], rate, total)


class _OggStream(NamedTuple):
    """A stream's header pages, and the first page of its sound."""

    header: bytes
    first: _OggPage
    is_opus: bool
    pre_skip: int  # samples at the start that only bring the decoder up to speed

    @classmethod
    def of(cls, pages: Iterator[_OggPage]) -> "_OggStream | None":
        if (page := next(pages, None)) is None:
            return None
        body = _HEADER.size + page.data[_HEADER.size - 1]
        if not (packets := _HEADER_PACKETS.get(page.data[body : body + 7])):
            return None
        header, is_opus, pre_skip = [page.data], packets == 2, 0
        if is_opus:
            pre_skip = int.from_bytes(page.data[body + 10 : body + 12], "little")
            header = [_edited(page.data, body + 10, bytes(2))]
        for later in pages:
            if later.serial != page.serial:
                return None
            if packets <= 1:
                usable = packets == 1 and later.granule != _NO_GRANULE
                return cls(b"".join(header), later, is_opus, pre_skip) if usable else None
            header.append(later.data)
            sizes = later.data[_HEADER.size :][: later.data[_HEADER.size - 1]]
            packets -= len(sizes) - sizes.count(255)
        return None

    def scale(self, rate: int) -> int:
        """The granule positions to a sample."""
        return _OPUS_RATE // rate if self.is_opus else 1

    def place(self, granule: int, origin: int, rate: int) -> int:
        """The number of the sample there, if the stream's first packet is at `origin`."""
        return -((max(origin, 0) + self.pre_skip - granule) // self.scale(rate))

    def stamped(self, pages: list[_OggPage]) -> bytes:
        """A file of just these pages, which starts well after zero."""
        return self.header + b"".join(
            page.data
            if page.granule == _NO_GRANULE
            else _edited(page.data, _GRANULE_AT, struct.pack("<q", page.granule % _LATER + _LATER))
            for page in pages
        )

    def decode(self, pages: list[_OggPage]) -> tuple[int, Samples, int]:
        """The granule position at which they start, their samples, and the rate."""
        samples, rate, length = _decode(self.stamped(pages))
        scale = self.scale(rate)
        start = pages[-1].granule - length * scale
        start -= (start - pages[0].granule) % scale  # the last page may end between two samples
        if len(samples) < length:
            whole = np.zeros((length, samples.shape[1]), np.float32)
            gaps, at, taken = self._gaps(pages), 0, 0
            if abs(length - len(samples) - sum(gap for _, gap in gaps)) > len(gaps):
                raise DecodeError("the audio is malformed: part of it does not decode")
            for granule, gap in [*gaps, (pages[-1].granule, 0)]:
                piece = samples[taken:][: max(0, (granule - start) // scale - at)]
                whole[at : at + len(piece)] = piece[: max(0, length - at)]
                at, taken = at + len(piece) + gap, taken + len(piece)
            samples = whole
        return start, samples, rate

    def _gaps(self, pages: list[_OggPage]) -> list[tuple[int, int]]:
        """Each gap's granule position and its length in samples, found by halving."""
        samples, _, length = _decode(self.stamped(pages))
        if len(samples) == length:
            return []
        inner = [at for at in range(1, len(pages) - 1) if pages[at].granule != _NO_GRANULE]
        if not inner:
            return [(pages[0].granule, length - len(samples))]
        middle = inner[len(inner) // 2]
        return self._gaps(pages[: middle + 1]) + self._gaps(pages[middle:])


def _decode(data: bytes) -> Sound:
    """Decode a file. The total is what its timestamps span, which includes any gaps."""
    import soundfile

    with soundfile.SoundFile(io.BytesIO(data)) as sound:
        check_inflated("the audio", sound.frames * sound.channels * 4)
        samples = np.empty((sound.frames, sound.channels), np.float32)
        return Sound(samples[: _read_into(sound, samples)], sound.samplerate, sound.frames)


def _read_into(sound: Any, samples: Samples) -> int:
    """Fill `samples` with no seek after it, as soundfile's may fail where there are gaps."""
    sound.seekable = lambda: False
    return int(sound.buffer_read_into(samples, "float32")) if len(samples) else 0


def _page_before(file: Any, low: _OggPage, high: _OggPage, granule: float) -> _OggPage | None:
    """The last page that ends by this time, or else `low`. `None` if the search is lost."""
    for attempt in range(_SEARCHES):
        if granule < low.granule:
            return low
        fraction = min(1, (granule - low.granule) / max(1, high.granule - low.granule))
        if attempt >= 3 and not attempt % 2:  # bisect too, as the bit rate may vary widely
            fraction = 0.5
        guess = low.start + round(fraction * (high.start - low.start)) - _MAX_PAGE // 2
        near = guess <= low.end
        prefetch(file, max(guess, low.end), _MAX_PAGE)
        for page in _pages(file, low.end) if near else _pages_from(file, guess):
            if page.granule > granule:
                if near:
                    return low
                high = page
                break
            if page.granule != _NO_GRANULE:
                low, near = page, True
            if page.start > guess + _MAX_PAGE:
                break
    return None


def _pages(file: Any, start: int) -> Iterator[_OggPage]:
    """The pages from this offset on, until one is not whole."""
    while True:
        file.seek(start)
        data = file.read(_HEADER.size)
        if len(data) < _HEADER.size or not data.startswith(OGG_MAGIC):
            return
        _, flags, granule, serial, checksum, segments = _HEADER.unpack(data)
        sizes = file.read(segments)
        data += sizes + file.read(sum(sizes))
        if _checksum(data) != checksum:
            return
        yield _OggPage(start, data, flags, granule, serial)
        start += len(data)


def _pages_from(file: Any, start: int) -> Iterator[_OggPage]:
    """The pages from the first that starts at or after this offset."""
    file.seek(start)
    window, at = file.read(_MAX_PAGE + len(OGG_MAGIC)), -1
    while (at := window.find(OGG_MAGIC, at + 1)) >= 0:
        if first := next(pages := _pages(file, start + at), None):
            return itertools.chain([first], pages)
    return iter(())


def _edited(page: bytes, at: int, value: bytes) -> bytes:
    page = page[:at] + value + page[at + len(value) :]
    return page[:_CHECKSUM_AT] + _checksum(page).to_bytes(4, "little") + page[_CHECKSUM_AT + 4 :]


def _checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order, and nothing inverted."""
    blank = page[:_CHECKSUM_AT] + bytes(4) + page[_CHECKSUM_AT + 4 :]
    crc = zlib.crc32(blank.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(crc.to_bytes(4, "little").translate(_REVERSED_BITS), "big")
