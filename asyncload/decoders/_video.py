"""Video, through FFmpeg by way of PyAV."""

import collections
import contextlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from asyncload._arguments import flag, whole
from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import (
    Clip,
    Media,
    PictureDecoder,
    Size,
    as_file,
    as_output,
    check_pixels,
    clip_start,
    contents,
    height_and_width,
    past_the_end,
    placement,
    require,
    seconds,
)
from asyncload.decoders._ffmpeg import open_container, stated_seconds
from asyncload.decoders._resize import Box, Pixels, choose_box, resize
from asyncload.decoders._video_clip import (
    TOLERANCE,
    decode_excerpt,
    find_excerpt,
    frame_at,
    timeline_of,
)

# Demuxer options to try. The first spares FFmpeg reading and decoding the video's first frames to
# learn about it, which takes 6 ms. The second is for streams whose headers say too little.
_SEEK_OPTIONS: list[dict[str, str]] = [{"codec_whitelist": "none", "max_ts_probe": "1"}, {}]


def video(
    frames: int | None = None,
    size: int | tuple[int, int] | None = None,
    *,
    stride: int | None = None,
    clip: Clip | None = None,
    crop: Literal["center", "random"] | None = None,
    tensor: bool = False,
) -> Callable[..., Any]:
    """Make a function from a video to uint8 RGB of shape [frames, 3, height, width].

    It takes bytes or a lazy file, and `offset=` in seconds. With `stride`, `clip` or an offset it
    gives a clip, in which the video's last frame repeats if the clip runs past the end.

    Args:
        frames: How many frames to keep. Outside a clip they are evenly spaced from the first to
            the last, and repeat if the video has fewer. `None` keeps all, to the end.
        size: A side or `(height, width)` to resize each frame to. `None` keeps the video's own.
        stride: How many frames apart those of a clip are. `None` is 1.
        clip: Where to take the clip from if the call gives no offset: `"random"`, `"center"`, or
            `None` for the start.
        crop: The part of each frame to resize, as for `image`. It is the same for all of them.
        tensor: Give a torch tensor, as torchvision's transforms need, in place of a NumPy array.
    """
    require("video", "av")
    frames = None if frames is None else whole("frames", frames)
    stride = None if stride is None else whole("stride", stride)
    if placement("clip", clip) and frames is None:
        raise ValueError(f"clip={clip!r} needs frames, as in video(16, clip={clip!r})")
    if placement("crop", crop) and size is None:
        raise ValueError(f"crop={crop!r} needs a size, as in video(size=224, crop={crop!r})")
    return _Video(frames, height_and_width(size), flag("tensor", tensor), stride, clip, crop)


@dataclass(frozen=True)
class _Video(PictureDecoder):
    """The function that `video` returns. The defaults fill in what older pickles lack."""

    frames: int | None
    size: Size | None
    tensor: bool = False
    stride: int | None = None
    clip: Clip | None = None
    crop: str | None = None

    def gives_numpy(self) -> bool:
        return not self.tensor

    def __call__(self, data: Media, *, offset: float | None = None) -> Any:
        import av

        offset, clip = seconds("offset", offset, may_be_zero=True), None
        if self._is_clip(offset):
            for options in _SEEK_OPTIONS:
                with contextlib.suppress(av.FFmpegError):
                    clip = self._by_seeking(as_file("video", data), offset, options)
                if clip is not None:
                    return as_output(clip, self.tensor)
        data = contents("video", data)
        try:
            found = self._from_start(data, offset, None)
            if isinstance(found, int) and found:
                # A clip cut from a longer video may begin with packets that give no frame.
                found = self._from_start(data, offset, found)
        except av.FFmpegError as error:
            raise DecodeError(f"the video is truncated or malformed: {error.strerror}") from error
        if isinstance(found, int):
            raise DecodeError("the video is truncated or malformed: its frames do not decode")
        return as_output(found, self.tensor)

    def _is_clip(self, offset: float | None) -> bool:
        return offset is not None or self.stride is not None or self.clip is not None

    @property
    def _span(self) -> int | None:
        """How many of the video's frames a clip covers."""
        return self.frames and (self.frames - 1) * (self.stride or 1) + 1

    def _places(self, first: int, count: int) -> range:
        """Those of a clip from the frame `first`, in a video of `count`, even past its end."""
        return range(first, first + self._span if self._span else count, self.stride or 1)

    def _by_seeking(
        self, file: Any, offset: float | None, options: dict[str, str]
    ) -> Pixels | None:
        with open_container(file, **options) as container:
            stream, span = _video_stream(container), self._span
            if not (timeline := timeline_of(container, stream)) or not stream.width:
                return None
            if (time := offset) is None:
                first = clip_start(self.clip, timeline.frames - (span or 0))
                time = first * timeline.seconds / timeline.frames

            def choose(first: int, count: int) -> list[int]:
                if offset is None and span:  # where the rate varies, fewer frames may be left
                    first = min(first, count - span)
                return list(self._places(first, count))

            excerpt = find_excerpt(container, file, timeline, time, span, choose)
            if excerpt is None:
                return None
            return self._pixels(stream, decode_excerpt(stream, excerpt), len(excerpt.times))

    def _from_start(self, data: bytes, offset: float | None, count: int | None) -> Pixels | int:
        """The result, or else how many frames there proved to be."""
        with open_container(io.BytesIO(data)) as container:
            stream = _video_stream(container)
            packets = list(container.demux(stream))
            count = count or _count_frames(container, stream, packets)
            if offset is not None:
                wanted: Any = self._places(_frame_on_show(stream, packets, count, offset), count)
            elif self._is_clip(offset):
                wanted = self._places(clip_start(self.clip, count - (self._span or 0)), count)
            else:
                wanted = np.linspace(0, count - 1, self.frames or count).round()
            numbers = np.minimum(wanted, count - 1).astype(int).tolist()
            counter = itertools.count()
            decoded = (frame for packet in packets for frame in packet.decode())
            picked = _picked(zip(decoded, counter, strict=False), numbers)
            clip = self._pixels(stream, picked, len(numbers))
            return next(counter) if clip is None else clip

    def _pixels(self, stream: Any, frames: Iterable[Any], count: int) -> Pixels | None:
        """Crop and resize this many frames. `None` if there are fewer."""
        size = self.size or (stream.height, stream.width)
        check_inflated("the video", count * 3 * size[0] * size[1])
        clip = np.empty((count, 3, *size), np.uint8)
        boxes: dict[Size, Box] = {}
        last = None
        for place, frame in enumerate(frames):
            if frame is not last:
                last, shape = frame, (frame.height, frame.width)
                check_pixels(*shape)
                pixels = frame.to_ndarray(format="rgb24")
                if shape not in boxes:
                    boxes[shape] = choose_box(*shape, size, self.crop)
                if shape != size or boxes[shape] != (0, 0, *shape[::-1]):
                    pixels = resize(pixels, boxes[shape], size)
            clip[place] = pixels.transpose(2, 0, 1)
            if place == count - 1:
                return clip
        return None


def _video_stream(container: Any) -> Any:
    if not container.streams.video:
        raise DecodeError("the file has no video stream")
    stream = container.streams.video[0]
    check_pixels(stream.height, stream.width)
    stream.codec_context.thread_count = 1  # the workers are the parallelism
    return stream


def _picked(numbered: Iterable[tuple[Any, int]], numbers: list[int]) -> Iterator[Any]:
    """The frames with these numbers, which never fall."""
    times = collections.Counter(numbers)
    for frame, number in numbered:
        yield from itertools.repeat(frame, times[number])


def _frame_on_show(stream: Any, packets: list[Any], count: int, offset: float) -> int:
    """The number of the frame at this offset: by the packets' times, or else the stated rate."""
    ticks = [packet.pts for packet in packets if packet.size and not packet.is_discard]
    each = 1 / float(stream.average_rate or stream.guessed_rate or 25)
    if None in ticks:
        times = [number * each for number in range(count)]
    else:
        ticks = sorted(ticks)[-count:]
        times = [float((tick - ticks[0]) * stream.time_base) for tick in ticks]
    if offset >= times[-1] + each:
        raise past_the_end("video", offset, times[-1] + each)
    return frame_at(times, offset + TOLERANCE)


def _count_frames(container: Any, stream: Any, packets: list[Any]) -> int:
    """Count by packet, which needs no decoding, and compare with what the header promises."""
    filled = [packet for packet in packets if packet.size]
    shown = sum(not packet.is_discard for packet in filled)
    if not shown:
        raise DecodeError("the video is truncated or has no frames")
    if any(packet.is_corrupt for packet in filled):
        raise DecodeError("the video is truncated or malformed: a frame is incomplete")
    # An edit list hides frames and a variable rate drops them, so only lost time is sure.
    promised = stated_seconds(container, stream)
    ends = [p.pts + (p.duration or 0) for p in filled if p.pts is not None]
    if promised and len(ends) == len(filled) and len(filled) != stream.frames:
        found = float(max(ends) * stream.time_base)
        if found < promised - max(0.25, 3 * found / len(filled)):
            raise DecodeError(f"the video is truncated: it has {found:.1f} s of {promised:.1f} s")
    return shown
