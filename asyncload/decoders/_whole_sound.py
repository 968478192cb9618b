"""All of a sound: by libsndfile where it reads the whole file, and by FFmpeg for the rest."""

import contextlib
import io
import re

from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import Samples, installed
from asyncload.decoders._ffmpeg_sound import read_ffmpeg
from asyncload.decoders._ogg import OGG_MAGIC, read_ogg

Sound = tuple[Samples, int]  # and the sample rate

# libsndfile plays what there is of a cut file, and mentions the loss only in its log.
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.M)
_UNKNOWN_LENGTH = 0x7F000000  # a writer on a pipe puts this or more in the header
UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's SF_COUNT_MAX
_MPEG_SYNC = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xfd]")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_MAX_TRAILER = 4096  # bytes of padding or junk that may follow a sound: about three MP3 frames


class _NeedsFFmpeg(Exception):
    """libsndfile cannot give the whole sound, which has at least `min_samples`."""

    def __init__(self, reason: str, min_samples: int = 0) -> None:
        super().__init__(reason)
        self.min_samples = min_samples


def read_whole(data: bytes, stream_index: int | None) -> Sound:
    try:
        return _read_ogg(data) if data.startswith(OGG_MAGIC) else _read_libsndfile(data)
    except _NeedsFFmpeg as reason:
        if not installed("av"):
            raise DecodeError(f"{reason}. To read it with FFmpeg: pip install av") from None
        samples, rate, _ = read_ffmpeg(io.BytesIO(data), stream_index)
        if len(samples) < reason.min_samples:
            raise DecodeError(f"{reason}. Correct the header, or convert the file") from None
        return samples, rate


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
        if was_cut(sound.extra_info, len(data)):
            raise DecodeError("the audio is truncated")
        if sound.frames == UNKNOWN_FRAMES:
            raise _NeedsFFmpeg("the audio's header does not give its length")
        check_inflated("the audio", sound.frames * sound.channels * 4)
        # A stream copy of part of a FLAC file keeps the header of the whole.
        too_short = _NeedsFFmpeg if sound.format == "FLAC" else DecodeError
        try:
            samples = sound.read(sound.frames, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise too_short(f"the audio is truncated or malformed: {error.error_string}") from None
        mpeg = sound.subtype.startswith("MPEG")
        frames = data[first_mp3_frame(data) :] if mpeg else b""
        estimated = mpeg and not states_length(frames)
        if len(samples) < sound.frames:
            # Some MP3 writers count the frame that holds the count.
            size = stated_mp3_bytes(frames) if sound.frames - len(samples) <= 1152 else None
            if not estimated and not (size and size <= len(frames)):
                raise too_short("the audio is truncated")
        elif is_more_sound(data[stream.tell() :], mpeg, estimated):
            # FFmpeg can tell junk from compressed frames, but not from plain samples.
            framed = mpeg or sound.format == "FLAC"
            min_samples = 0 if framed else len(samples) + 1
            raise _NeedsFFmpeg("the audio is longer than its header says", min_samples)
        return samples, sound.samplerate


def was_cut(log: str, size: int) -> bool:
    """Some writers state the size of the file, or of its outer chunk, for that of the samples."""
    if not (short := _SHORT_CHUNK.search(log)) or int(short[1]) in (size, size - 8):
        return False
    return int(short[2]) < int(short[1]) < _UNKNOWN_LENGTH


def states_length(frame: bytes) -> bool:
    """Whether an MP3's first frame states the length, which is otherwise only an estimate."""
    return any(tag in frame[:44] for tag in (b"Xing", b"Info"))


def stated_mp3_bytes(frame: bytes) -> int | None:
    """The size of all an MP3's frames, if its first states that."""
    tag = max(frame.find(name, 0, 44) for name in (b"Xing", b"Info"))
    if tag < 0 or int.from_bytes(frame[tag + 4 : tag + 8]) & 3 != 3:
        return None
    return int.from_bytes(frame[tag + 12 : tag + 16])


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
    joined_on = mpeg and bool(stated_mp3_bytes(rest[first_mp3_frame(rest) :]))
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
