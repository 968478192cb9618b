"""The audio decoder: choose a segment, read it, and resample it with SoX.

libsndfile reads the files that it can read whole, and FFmpeg the rest. A segment is read by seeking
where that gives exactly the same samples, and otherwise cut from a decode of the whole.
"""

import contextlib
import dataclasses
import io
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncload._arguments import flag, whole
from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import (
    Clip,
    Locate,
    Media,
    Samples,
    Sound,
    as_file,
    as_output,
    clip_start,
    contents,
    feature_of,
    installed,
    nameless,
    past_the_end,
    placement,
    prefetch,
    require,
    seconds,
)
from asyncload.decoders._ffmpeg import read_ffmpeg
from asyncload.decoders._ogg import OGG_MAGIC, read_ogg, read_ogg_segment


def audio(
    sample_rate: int | None = None,
    *,
    mono: bool = False,
    duration: float | None = None,
    clip: Clip | None = None,
    tensor: bool = False,
) -> Callable[..., Any]:
    """Make a function from a sound file to float32 of shape `[channels, samples]`.

    It reads what libsndfile does, such as WAV, FLAC, Ogg, MP3 and AIFF. With PyAV installed it also
    reads whatever FFmpeg does, and files whose header omits or understates their length. Of several
    tracks it takes the default, or else the first with the most channels. If the rate or the
    channels change part of the way, all is converted to those of the start. A truncated file is an
    error, but FLAC and Ogg that were cut between frames or pages are read.

    The function takes bytes, a lazy file or a Hub cell, and for a segment, `offset=` and
    `duration=` in seconds. A segment starts at sample `round(offset * rate)` and has
    `round(duration * rate)` samples, or fewer if the file ends first. Time is the file's own, as
    for `video`: a late start or a gap is silence.

    Args:
        sample_rate: The rate to resample to, in hertz. `None` keeps each file's own, or takes that
            of a Hub cell's feature.
        mono: Average the channels, and give shape `[samples]`.
        duration: The seconds to keep, unless the call says. `None` keeps all to the end.
        clip: Where to take them from if the call gives no offset: `"random"`, `"center"`, or `None`
            for the start.
        tensor: Give a torch tensor in place of a NumPy array.
    """
    require("audio", "soundfile")
    if sample_rate is not None:
        sample_rate = whole("sample_rate", sample_rate)
        require("audio", "soxr")
    if placement("clip", clip) and duration is None:
        raise ValueError(f"clip={clip!r} needs a duration, as in audio(duration=5, clip={clip!r})")
    mono, tensor = flag("mono", mono), flag("tensor", tensor)
    return _Audio(sample_rate, mono, tensor, seconds("duration", duration), clip)


@dataclass
class _Segment:
    """The part of a sound that is asked for. `locate` places it, once the length is known."""

    offset: float | None
    duration: float | None
    clip: Clip | None
    sample_rate: int | None
    # These count samples after resampling.
    length: int | None = None  # of the whole sound
    first: int | None = None
    kept: slice = dataclasses.field(default_factory=lambda: slice(None))  # of what is read

    def locate(self, total: int, rate: int) -> range:
        """The samples to read. They may run past the end, and are empty if they start there."""
        new_rate = self.sample_rate or rate
        length = (2 * total * new_rate + rate) // (2 * rate)  # as the resampler rounds
        count = length if self.duration is None else round(self.duration * new_rate)
        if self.offset is not None:
            self.first = round(self.offset * new_rate)
        elif self.first is None or length != self.length:  # as when a header proves false
            self.first = clip_start(self.clip, length - count)
        self.length = length
        if self.first >= max(length, 1):
            return range(0)
        # To give what resampling all of it would, start where the two rates have a sample in
        # common, and far enough out.
        step = rate // math.gcd(rate, new_rate)
        reach = 0 if new_rate == rate else _FILTER_REACH * max(1, -(-rate // new_rate))
        start = max(0, self.first * rate // new_rate - reach) // step * step
        skip = self.first - start * new_rate // rate
        self.kept = slice(skip, skip + count)
        return range(start, max(start + 1, -(-(self.first + count) * rate // new_rate) + reach))


@dataclass(frozen=True)
class _Audio:
    """The function that `audio` returns. The defaults fill in what older pickles lack."""

    sample_rate: int | None
    mono: bool = False
    tensor: bool = False
    duration: float | None = None
    clip: Clip | None = None

    def __call__(
        self, data: Media, *, offset: float | None = None, duration: float | None = None
    ) -> Any:
        offset = seconds("offset", offset, may_be_zero=True)
        duration = seconds("duration", duration) or self.duration
        feature = feature_of(data) or {}
        new_rate = self.sample_rate or feature.get("sampling_rate")
        index = feature.get("stream_index")
        segment = _Segment(offset, duration, self.clip, new_rate)
        if offset is None and duration is None:
            samples, rate, _ = _read_whole(contents("audio", data), index)
        else:
            samples, rate, _ = _read_part(data, segment, index)
        if self.mono:
            samples = samples.mean(axis=1)
        elif channels := 1 if feature.get("mono") else feature.get("num_channels"):
            samples = _with_channels(samples, channels)
        if new_rate is not None and new_rate != rate:
            require("audio", "soxr")
            import soxr

            check_inflated("the audio", samples.nbytes * new_rate // rate)
            samples = soxr.resample(samples, rate, new_rate)
        return as_output(np.ascontiguousarray(samples[segment.kept].T), self.tensor)


def _read_part(data: Media, segment: _Segment, stream_index: int | None) -> Sound:
    """The samples that `segment.locate` names: by seeking if that is exact, or else from all."""
    needs_length = segment.offset is None and segment.clip is not None
    found = _read_segment(as_file("audio", data), segment.locate, needs_length, stream_index)
    if found is None:
        samples, rate, total = _read_whole(contents("audio", data), stream_index)
        wanted = segment.locate(total, rate)
        found = Sound(samples[wanted.start : wanted.stop].copy(), rate, total)
    if segment.offset and not segment.locate(found.total, found.rate):
        raise past_the_end("audio", segment.offset, found.total / found.rate)
    return found


def _with_channels(samples: Samples, count: int) -> Samples:
    """Mix a sound to the number of channels that its feature asks for."""
    if samples.shape[1] == count:
        return samples
    if count not in (1, 2) or 1 not in (count, samples.shape[1]):
        raise DecodeError(
            f"the audio has {samples.shape[1]} channels, and its feature asks for {count!r}. Use "
            "decoders.audio(mono=True), or decode the cell's bytes and mix them yourself"
        )
    mean: Samples = samples.mean(axis=1, keepdims=True)
    return mean.repeat(count, axis=1)


# Reading a whole sound.


# libsndfile plays what there is of a cut file, and mentions the loss only in its log.
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.M)
_UNKNOWN_LENGTH = 0x7F000000  # a writer on a pipe puts this or more in the header
_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's SF_COUNT_MAX
_MPEG_SYNC = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xfd]")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_MAX_TRAILER = 4096  # bytes of padding or junk that may follow a sound: about three MP3 frames

# An MP3 frame borrows bits from those before it: at the lowest rates, from a dozen.
_MP3_RUN_UP = 16 * 1152
_SEARCHED = 48 << 10  # bytes on each side of a guessed place that a seek is likely to read
_MP3_HEAD = 2048  # bytes that hold a first frame and the start of the next
_MP3_KILOBITS = {  # by the header's index, for MPEG-1 and for the later versions
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}

_FILTER_REACH = 512  # samples at the lower rate that the resampler sees on each side, with room


class _NeedsFFmpeg(Exception):
    """libsndfile cannot give the whole sound, which has at least `min_samples`."""

    def __init__(self, reason: str, min_samples: int = 0) -> None:
        super().__init__(reason)
        self.min_samples = min_samples


def _read_whole(data: bytes, stream_index: int | None) -> Sound:
    try:
        return _read_ogg(data) if data.startswith(OGG_MAGIC) else _read_libsndfile(data)
    except _NeedsFFmpeg as reason:
        if not installed("av"):
            raise DecodeError(f"{reason}. To read it with FFmpeg: pip install av") from None
        sound = read_ffmpeg(io.BytesIO(data), stream_index)
        if sound.total < reason.min_samples:
            raise DecodeError(f"{reason}. Correct the header, or convert the file") from None
        return sound


def _read_ogg(data: bytes) -> Sound:
    import soundfile

    with contextlib.suppress(soundfile.LibsndfileError):
        if sound := read_ogg(data):
            return sound
    raise _NeedsFFmpeg("the audio is truncated, or is not one Ogg stream of Vorbis or Opus")


def _read_libsndfile(data: bytes) -> Sound:
    import soundfile

    stream = io.BytesIO(data)
    try:
        sound = soundfile.SoundFile(stream)
    except soundfile.LibsndfileError as error:
        raise _NeedsFFmpeg(
            "the audio is truncated, malformed or in a format that libsndfile lacks, such as "
            f".m4a ({error.error_string})"
        ) from None
    with sound:
        if _was_cut(sound.extra_info, len(data)):
            raise DecodeError("the audio is truncated")
        if sound.frames == _UNKNOWN_FRAMES:
            raise _NeedsFFmpeg("the audio's header does not give its length")
        check_inflated("the audio", sound.frames * sound.channels * 4)
        # A stream copy of part of a FLAC file keeps the header of the whole.
        too_short = _NeedsFFmpeg if sound.format == "FLAC" else DecodeError
        try:
            samples = sound.read(sound.frames, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise too_short(f"the audio is truncated or malformed: {error.error_string}") from None
        mpeg = sound.subtype.startswith("MPEG")
        frames = data[_first_mp3_frame(data) :] if mpeg else b""
        estimated = mpeg and not _states_length(frames)
        if len(samples) < sound.frames:
            # Some MP3 writers count the frame that holds the count.
            size = _stated_mp3_bytes(frames) if sound.frames - len(samples) <= 1152 else None
            if not estimated and not (size and size <= len(frames)):
                raise too_short("the audio is truncated")
        elif _is_more_sound(data[stream.tell() :], mpeg, estimated):
            # FFmpeg can tell junk from compressed frames, but not from plain samples.
            framed = mpeg or sound.format == "FLAC"
            min_samples = 0 if framed else len(samples) + 1
            raise _NeedsFFmpeg("the audio is longer than its header says", min_samples)
        return Sound(samples, sound.samplerate, len(samples))


def _was_cut(log: str, size: int) -> bool:
    """Whether libsndfile's log shows that a file of this size is truncated.

    Some writers state the size of the file, or of its outer chunk, for that of the samples.
    """
    if not (short := _SHORT_CHUNK.search(log)) or int(short[1]) in (size, size - 8):
        return False
    return int(short[2]) < int(short[1]) < _UNKNOWN_LENGTH


def _states_length(frame: bytes) -> bool:
    """Whether an MP3's first frame states the length, which is otherwise only an estimate."""
    return any(tag in frame[:44] for tag in (b"Xing", b"Info"))


def _stated_mp3_bytes(frame: bytes) -> int | None:
    """The size of all an MP3's frames, if its first states that."""
    tag = max(frame.find(name, 0, 44) for name in (b"Xing", b"Info"))
    if tag < 0 or int.from_bytes(frame[tag + 4 : tag + 8]) & 3 != 3:
        return None
    return int.from_bytes(frame[tag + 12 : tag + 16])


def _first_mp3_frame(head: bytes) -> int:
    """The offset of what follows any ID3 tag, given a file's first ten bytes or more."""
    if not head.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * digit for digit, byte in enumerate(head[9:5:-1]))


def _is_more_sound(rest: bytes, mpeg: bool, estimated: bool) -> bool:
    """Whether the bytes that libsndfile left unread are sound, and not tags, chunks or padding.

    It stops at the header's length, or at its own estimate from an MP3's first frames.
    """
    rest = rest.partition(b"APETAGEX")[0]
    joined_on = mpeg and bool(_stated_mp3_bytes(rest[_first_mp3_frame(rest) :]))
    if joined_on or (estimated and _MPEG_SYNC.match(rest)):
        return True
    if len(rest.strip(b"\0")) <= _MAX_TRAILER:
        return False
    rest = rest.removeprefix(b"\0")  # chunks of odd size are padded
    if _CHUNK_NAME.match(rest):
        sizes = int.from_bytes(rest[4:8], "little"), int.from_bytes(rest[4:8], "big")
        if min(sizes) <= len(rest):
            return False
    return mpeg or not rest.startswith(b"ID3")  # in MP3, a tag may begin a file that was joined on


# Reading a segment by seeking.


def _read_segment(
    file: Any, locate: Locate, needs_length: bool, stream_index: int | None
) -> Sound | None:
    """The samples that `locate` names, or `None` if the whole must be decoded to find them."""
    import soundfile

    with contextlib.suppress(soundfile.LibsndfileError):
        if file.read(len(OGG_MAGIC)) == OGG_MAGIC:
            return read_ogg_segment(file, locate)
        file.seek(0)
        try:
            sound = soundfile.SoundFile(nameless(file))
        except soundfile.LibsndfileError:
            if not installed("av"):
                return None
            return read_ffmpeg(file, stream_index, locate, needs_length)
        with sound:
            return _seek_libsndfile(sound, file, locate, needs_length)
    return None


def _seek_libsndfile(sound: Any, file: Any, locate: Locate, needs_length: bool) -> Sound | None:
    total, rate = sound.frames, sound.samplerate
    if (
        _was_cut(sound.extra_info, _size(file))
        or total in (0, _UNKNOWN_FRAMES)
        or not sound.seekable()
    ):
        return None
    if sound.format == "FLAC" and not _flac_starts_at_zero(file):
        return None
    mpeg = sound.subtype.startswith("MPEG")
    first_frame = _first_mp3_frame(_peek(file, 0, 10)) if mpeg else 0
    head = _peek(file, first_frame, _MP3_HEAD) if mpeg else b""
    estimated = mpeg and not _states_length(head)
    if needs_length and (estimated or not _ends_as_stated(sound, file, first_frame, head)):
        return None
    wanted = locate(total, rate)
    at_end = not wanted or wanted.stop > total
    if estimated and at_end:
        return None
    part = range(wanted.start, min(wanted.stop, total)) if wanted else range(total - 1, total)
    check_inflated("the audio", len(part) * sound.channels * 4)
    samples = None
    if b"Info" in head[:44] and sound.subtype == "MPEG_LAYER_III":
        samples = _read_constant_mp3(file, first_frame, head, rate, total, part)
    if samples is None:
        samples = _read(sound, file, part, _MP3_RUN_UP if mpeg else 0)
        if at_end and _is_more_sound(file.read(), mpeg, estimated=False):
            return None
    return Sound(samples[: len(wanted)], rate, total) if len(samples) == len(part) else None


def _ends_as_stated(sound: Any, file: Any, first_frame: int, mp3_head: bytes) -> bool:
    """Whether the header's length can be trusted to place a clip."""
    if mp3_head:  # to seek to its end is to read it all, but its first frame states its size
        rest = _peek(file, first_frame + (_stated_mp3_bytes(mp3_head) or _size(file)))
    else:
        sound.seek(sound.frames - (sound.format == "FLAC"))  # it raises if that part was cut off
        rest = _peek(file, file.tell())
        sound.seek(0)
    return not _is_more_sound(rest, bool(mp3_head), estimated=False)


def _flac_starts_at_zero(file: Any) -> bool:
    """Whether the first frame's number is 0.

    A stream copy of a later part keeps its frames' numbers, by which libsndfile would seek.
    """
    at, is_last = _first_mp3_frame(_peek(file, 0, 10)) + len(b"fLaC"), False
    while not is_last:  # of the blocks of metadata
        block = _peek(file, at, 4)
        at, is_last = at + 4 + int.from_bytes(block[1:]), len(block) < 4 or block[0] >= 0x80
    return _peek(file, at, 5)[4:] == b"\0"


def _read(sound: Any, file: Any, part: range, run_up: int) -> Samples:
    start = max(0, part.start - run_up)
    bytes_each = _size(file) / sound.frames
    length = round(bytes_each * (part.stop - start))
    if sound.format == "FLAC":  # its search starts from the same guess, in small reads
        guess = round(bytes_each * start)
        prefetch(file, guess - _SEARCHED, min(length, 4 * _SEARCHED) + 2 * _SEARCHED)
    if start:
        sound.seek(start)
    prefetch(file, file.tell(), length)
    samples: Samples = sound.read(part.stop - start, dtype="float32", always_2d=True)
    return samples[part.start - start :]


def _peek(file: Any, start: int, length: int = -1) -> bytes:
    """Read from `start`, and leave the position where libsndfile expects it."""
    here = file.tell()
    file.seek(start)
    data: bytes = file.read(length)
    file.seek(here)
    return data


def _size(file: Any) -> int:
    here, size = file.tell(), int(file.seek(0, io.SEEK_END))
    file.seek(here)
    return size


def _read_constant_mp3(
    file: Any, first_frame: int, head: bytes, rate: int, total: int, part: range
) -> Samples | None:
    """Read an MP3 whose `Info` frame says that its bit rate is constant.

    libsndfile would count the frames from the start. Here their places can be worked out, so it is
    given a file of just the `Info` frame, which says how much to trim, and those that are wanted.
    """
    import soundfile

    mpeg1 = head[1] & 0x18 == 0x18
    per_frame, kilobits = 1152 if mpeg1 else 576, _MP3_KILOBITS[mpeg1]
    info_size = per_frame * 125 * kilobits[head[2] >> 4] // rate + (head[2] >> 1 & 1)
    info, header = bytearray(head[:info_size]), head[info_size : info_size + 3]
    if not info_size or len(header) < 3 or header[0] != 0xFF:
        return None
    frame_size = per_frame * 125 * kilobits[header[2] >> 4] / rate  # padding makes up the fraction
    skipped = max(0, part.start - _MP3_RUN_UP) // per_frame
    frames = part.stop // per_frame - skipped + 8  # the encoder's delay is under 8 frames

    start = first_frame + info_size + round(skipped * frame_size) - 2
    body = _peek(file, start, round(frames * frame_size) + 4)
    sync = re.escape(header[:2]) + b"[%b]" % re.escape(
        bytes([header[2] & ~3 | n for n in range(4)])
    )
    found = re.search(sync, body[:7])
    sound_bytes = _size(file) - first_frame - info_size
    joined_on = part.stop == total and sound_bytes > (total / per_frame + 16) * frame_size + 4096
    if found is None or joined_on:
        return None
    tag = info.index(b"Info")
    if info[tag + 7] & 3 == 3:  # it states its size in bytes, and mpg123 warns if that is wrong
        info[tag + 12 : tag + 16] = (len(info) + len(body) - found.start()).to_bytes(4, "big")
    with soundfile.SoundFile(io.BytesIO(info + body[found.start() :])) as sound:
        shift = skipped * per_frame
        samples = np.empty((part.stop - shift, sound.channels), np.float32)
        count = sound.buffer_read_into(samples, "float32")
    return samples[part.start - shift : count]
