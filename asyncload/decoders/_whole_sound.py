"""All of a sound: by libsndfile where it reads the whole file, and by FFmpeg for the rest."""

import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import installed
from asyncload.decoders._ffmpeg import open_container, stated_seconds

Sound = tuple[NDArray[np.float32], int]  # [samples, channels], and the sample rate

# libsndfile plays what there is of a cut file, and mentions the loss only in its log.
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.M)
_SHORT_OGG = re.compile(r"lacks an end-of-stream|ended unexpectedly|Junk after the last page")
_UNKNOWN_LENGTH = 0x7FFF0000  # a writer on a pipe puts this or more in the header
UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's SF_COUNT_MAX
_MPEG_SYNC = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xfd]")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_MAX_TRAILER = 4096  # bytes of padding or junk that may follow a sound: about three MP3 frames
_TIMED_CONTAINERS = ("mov", "matroska", "asf")  # these state a duration; FFmpeg estimates others


class _NeedsFFmpeg(Exception):
    """libsndfile cannot give the whole sound, which has at least `min_samples`."""

    def __init__(self, reason: str, min_samples: int = 0) -> None:
        super().__init__(reason)
        self.min_samples = min_samples


def read_whole(data: bytes) -> Sound:
    try:
        return _read_libsndfile(data)
    except _NeedsFFmpeg as reason:
        if not installed("av"):
            raise DecodeError(f"{reason}. To read it with FFmpeg: pip install av") from None
        samples, rate = _read_ffmpeg(data)
        if len(samples) < reason.min_samples:
            raise DecodeError(f"{reason}. Correct the header, or convert the file") from None
        return samples, rate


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
        if was_cut(sound.extra_info):
            if sound.format == "OGG" and _has_last_page(data):
                raise _NeedsFFmpeg("the audio goes on after its first Ogg stream")
            raise DecodeError("the audio is truncated")
        if sound.frames == UNKNOWN_FRAMES:
            raise _NeedsFFmpeg("the audio's header does not give its length")
        check_inflated("the audio", sound.frames * sound.channels * 4)
        try:
            samples = sound.read(sound.frames, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise DecodeError(
                f"the audio is truncated or malformed: {error.error_string}"
            ) from error
        mpeg = sound.subtype.startswith("MPEG")
        estimated = mpeg and not states_length(data[first_mp3_frame(data) :])
        if len(samples) < sound.frames:
            if not estimated:
                raise DecodeError("the audio is truncated")
        elif is_more_sound(data[stream.tell() :], mpeg, estimated):
            # FFmpeg can tell junk from compressed frames, but not from plain samples.
            framed = mpeg or sound.format in ("FLAC", "OGG")
            min_samples = 0 if framed else len(samples) + 1
            raise _NeedsFFmpeg("the audio is longer than its header says", min_samples)
        return samples, sound.samplerate


def was_cut(log: str) -> bool:
    if short := _SHORT_CHUNK.search(log):
        return int(short[2]) < int(short[1]) < _UNKNOWN_LENGTH
    return _SHORT_OGG.search(log) is not None


def _has_last_page(ogg: bytes) -> bool:
    """Whether the final Ogg page is whole and carries the end-of-stream flag."""
    page = ogg[ogg.rfind(b"OggS") :]
    if len(page) < 27 or not page[5] & 4:
        return False
    body = 27 + page[26]
    return len(page) >= body + sum(page[27:body])


def states_length(frame: bytes) -> bool:
    """Whether an MP3's first frame states the length, which is otherwise only an estimate."""
    return any(tag in frame[:44] for tag in (b"Xing", b"Info"))


def first_mp3_frame(head: bytes) -> int:
    """Its offset, given a file's first ten bytes or more."""
    if not head.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * digit for digit, byte in enumerate(head[9:5:-1]))


def is_more_sound(rest: bytes, mpeg: bool, estimated: bool) -> bool:
    """Whether the bytes that libsndfile left unread are sound, and not tags, chunks or padding.

    It stops at the header's length, or at its own estimate from an MP3's first frames.
    """
    rest = rest.partition(b"APETAGEX")[0]
    if estimated and _MPEG_SYNC.match(rest):
        return True
    if len(rest.strip(b"\0")) <= _MAX_TRAILER:
        return False
    rest = rest.removeprefix(b"\0")  # chunks of odd size are padded
    if _CHUNK_NAME.match(rest):
        sizes = int.from_bytes(rest[4:8], "little"), int.from_bytes(rest[4:8], "big")
        if min(sizes) <= len(rest):
            return False
    return mpeg or not rest.startswith(b"ID3")  # in MP3, a tag may begin a file that was joined on


def _read_ffmpeg(data: bytes) -> Sound:
    import av

    try:
        with open_container(io.BytesIO(data), ignore_length="1") as container:  # WAV's option
            if not container.streams.audio:
                raise DecodeError("the file has no audio stream")
            stream = container.streams.audio[0]
            samples, rate = _decode_stream(container, stream)
            timed = container.format.name.startswith(_TIMED_CONTAINERS)
            stated = stated_seconds(container, stream) if timed else None
    except av.FFmpegError as error:
        raise DecodeError(
            f"the audio is truncated, malformed or of an unknown format: {error.strerror}"
        ) from error
    found = len(samples) / rate
    if stated and found < stated - 0.25:  # codecs pad by less than this
        raise DecodeError(f"the audio is truncated: it has {found:.1f} s of {stated:.1f} s")
    return samples, rate


def _decode_stream(container: Any, stream: Any) -> Sound:
    import av

    to_float = av.AudioResampler("flt")
    pieces, forms, size = [], set(), 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if not stream.codec_context.name.startswith("mp3"):  # which has tags between frames
                raise
            continue
        for frame in frames:
            forms.add((frame.sample_rate, len(frame.layout.channels)))
            if len(forms) > 1:
                raise DecodeError("the audio changes its sample rate or channels part of the way")
            for converted in to_float.resample(frame):
                pieces.append(converted.to_ndarray().reshape(converted.samples, -1))
                size += pieces[-1].nbytes
        check_inflated("the audio", size)
    if not pieces:
        raise DecodeError("the audio is truncated or malformed: none of it decodes")
    return np.concatenate(pieces), forms.pop()[0]
