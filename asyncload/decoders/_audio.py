"""Sound: which part of it to keep, and the SoX resampler."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncload._arguments import flag, whole
from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import (
    Clip,
    Media,
    Samples,
    as_file,
    as_output,
    clip_start,
    contents,
    feature_of,
    past_the_end,
    placement,
    require,
    seconds,
)
from asyncload.decoders._sound_segment import read_segment
from asyncload.decoders._whole_sound import Sound, read_whole

_FILTER_REACH = 512  # samples at the lower rate that the resampler sees on each side, with room


def audio(
    sample_rate: int | None = None,
    *,
    mono: bool = False,
    duration: float | None = None,
    clip: Clip | None = None,
    tensor: bool = False,
) -> Callable[..., Any]:
    """Make a function from a sound file to float32 of shape [channels, samples].

    It reads WAV, FLAC, Ogg, MP3 and AIFF, and with PyAV installed, whatever FFmpeg does. It takes
    bytes, a lazy file or a Hub cell, and for a segment, `offset=` and `duration=` in seconds. A
    segment that runs past the end is cut short there. Time is the file's own, as for `video`: a
    late start or a gap is silence.

    Args:
        sample_rate: The rate to resample to, in hertz. `None` keeps each file's own, or takes
            that of a Hub cell's feature.
        mono: Average the channels, and give shape [samples].
        duration: The seconds to keep, unless the call says. `None` keeps all to the end.
        clip: Where to take them from if the call gives no offset: `"random"`, `"center"`, or
            `None` for the start.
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
    length: int | None = None  # of the whole sound, after resampling
    first: int | None = None  # likewise
    kept: slice = dataclasses.field(
        default_factory=lambda: slice(None)
    )  # of what is read, likewise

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
        new_rate, index = (
            self.sample_rate or feature.get("sampling_rate"),
            feature.get("stream_index"),
        )
        segment = _Segment(offset, duration, self.clip, new_rate)
        if offset is None and duration is None:
            samples, rate = read_whole(contents("audio", data), index)
        else:
            samples, rate = _read_part(data, segment, index)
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
    found = read_segment(as_file("audio", data), segment.locate, needs_length, stream_index)
    if found is None:
        samples, rate = read_whole(contents("audio", data), stream_index)
        wanted = segment.locate(len(samples), rate)
        found = samples[wanted.start : wanted.stop].copy(), rate, len(samples)
    samples, rate, total = found
    if segment.offset and not segment.locate(total, rate):
        raise past_the_end("audio", segment.offset, total / rate)
    return samples, rate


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
