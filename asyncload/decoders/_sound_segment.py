"""Part of a sound, by seeking. Whatever is in doubt is left to a whole decode."""

import contextlib
import io
import re
from typing import Any

import numpy as np

from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import Locate, Part, Samples, installed, nameless, prefetch
from asyncload.decoders._ffmpeg_sound import read_ffmpeg
from asyncload.decoders._ogg import OGG_MAGIC, read_ogg_segment
from asyncload.decoders._whole_sound import (
    UNKNOWN_FRAMES,
    first_mp3_frame,
    is_more_sound,
    stated_mp3_bytes,
    states_length,
    was_cut,
)

# An MP3 frame borrows bits from those before it: at the lowest rates, from a dozen.
_MP3_RUN_UP = 16 * 1152
_SEARCHED = 48 << 10  # bytes on each side of a guessed place that a seek is likely to read
_MP3_HEAD = 2048  # bytes that hold a first frame and the start of the next
_MP3_KILOBITS = {  # by the header's index, for MPEG-1 and for the later versions
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}


def read_segment(
    file: Any, locate: Locate, needs_length: bool, stream_index: int | None
) -> Part | None:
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
            return _read_libsndfile(sound, file, locate, needs_length)
    return None


def _read_libsndfile(sound: Any, file: Any, locate: Locate, needs_length: bool) -> Part | None:
    total, rate = sound.frames, sound.samplerate
    if (
        was_cut(sound.extra_info, _size(file))
        or total in (0, UNKNOWN_FRAMES)
        or not sound.seekable()
    ):
        return None
    if sound.format == "FLAC" and not _flac_starts_at_zero(file):
        return None
    mpeg = sound.subtype.startswith("MPEG")
    first_frame, head = _mp3_head(file) if mpeg else (0, b"")
    estimated = mpeg and not states_length(head)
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
        if at_end and is_more_sound(file.read(), mpeg, estimated=False):
            return None
    return (samples[: len(wanted)], rate, total) if len(samples) == len(part) else None


def _ends_as_stated(sound: Any, file: Any, first_frame: int, mp3_head: bytes) -> bool:
    """Whether the header's length can be trusted to place a clip."""
    if mp3_head:  # to seek to its end is to read it all, but its first frame states its size
        here = file.tell()
        file.seek(first_frame + (stated_mp3_bytes(mp3_head) or _size(file)))
        rest = file.read()
        file.seek(here)
    else:
        sound.seek(sound.frames - (sound.format == "FLAC"))  # it raises if that part was cut off
        here, rest = file.tell(), file.read()
        file.seek(here)
        sound.seek(0)
    return not is_more_sound(rest, bool(mp3_head), estimated=False)


def _flac_starts_at_zero(file: Any) -> bool:
    """A stream copy of a later part keeps its frames' numbers, by which libsndfile would seek."""
    here = file.tell()
    file.seek(0)
    at, is_last = first_mp3_frame(file.read(10)) + len(b"fLaC"), False
    while not is_last:  # of the blocks of metadata
        file.seek(at)
        block = file.read(4)
        at, is_last = at + 4 + int.from_bytes(block[1:]), len(block) < 4 or block[0] >= 0x80
    file.seek(at)
    frame = file.read(5)
    file.seek(here)
    return bool(frame[4:] == b"\0")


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


def _size(file: Any) -> int:
    here, size = file.tell(), int(file.seek(0, io.SEEK_END))
    file.seek(here)
    return size


def _mp3_head(file: Any) -> tuple[int, bytes]:
    """Where the first frame starts, and the bytes there. The position is left as it was."""
    here = file.tell()
    file.seek(0)
    start = file.seek(first_mp3_frame(file.read(10)))
    head = file.read(_MP3_HEAD)
    file.seek(here)
    return start, head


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

    here = file.tell()
    file.seek(first_frame + info_size + round(skipped * frame_size) - 2)
    body = file.read(round(frames * frame_size) + 4)
    file.seek(here)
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
