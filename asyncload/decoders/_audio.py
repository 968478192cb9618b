"""Sound, through libsndfile and the SoX resampler."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from asyncload._arguments import whole
from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import contents, require

# libsndfile plays what there is of a cut file, and mentions the loss only in its log.
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.M)
_SHORT_OGG = re.compile(r"lacks an end-of-stream|ended unexpectedly|Junk after the last page")
_UNKNOWN_LENGTH = 0x7FFF0000  # a writer on a pipe puts this or more in the header


def audio(sample_rate: int | None = None) -> Callable[[bytes], NDArray[np.float32]]:
    """A function from WAV, FLAC, Ogg, MP3 or AIFF bytes to float32 of shape [channels, samples].

    It resamples to `sample_rate`; `None` keeps each file's own rate.
    """
    require("audio", "soundfile")
    if sample_rate is not None:
        sample_rate = whole("sample_rate", sample_rate)
        require("audio", "soxr")
    return _Audio(sample_rate)


@dataclass(frozen=True)
class _Audio:
    sample_rate: int | None

    def __call__(self, data: bytes) -> NDArray[np.float32]:
        import soundfile

        data = contents("audio", data)
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as sound:
                rate = sound.samplerate
                if _was_cut(sound.extra_info):
                    raise DecodeError("the audio is truncated")
                growth = max(1, (self.sample_rate or rate) / rate)
                check_inflated("the audio", int(sound.frames * sound.channels * 4 * growth))
                samples = sound.read(dtype="float32", always_2d=True)
                if len(samples) < sound.frames and (sound.format != "MP3" or _counted(data)):
                    raise DecodeError("the audio is truncated")
        except soundfile.LibsndfileError as error:
            raise DecodeError(
                f"the audio is truncated, malformed or of an unknown format: {error.error_string}"
            ) from error
        if self.sample_rate not in (None, rate):
            import soxr

            samples = soxr.resample(samples, rate, self.sample_rate)
        return np.ascontiguousarray(samples.T)


def _was_cut(log: str) -> bool:
    if short := _SHORT_CHUNK.search(log):
        return int(short[2]) < int(short[1]) < _UNKNOWN_LENGTH
    return _SHORT_OGG.search(log) is not None


def _counted(mp3: bytes) -> bool:
    """Whether the first frame states the length, which is otherwise only an estimate."""
    start = 0
    if mp3.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(mp3[9:5:-1]))
    return any(tag in mp3[start : start + 44] for tag in (b"Xing", b"Info"))
