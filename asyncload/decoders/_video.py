"""The video decoder, through FFmpeg by way of PyAV.

A clip is decoded from the keyframe before it. All its packets are read before any is decoded, so a
lazy file's misses cost little. Where seeking might not be exact, it decodes from the start.
"""

import bisect
import collections
import contextlib
import io
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncload._arguments import flag, whole
from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import (
    Clip,
    Media,
    Size,
    as_file,
    as_picture,
    check_pixels,
    clip_start,
    contents,
    feature_of,
    height_and_width,
    past_the_end,
    placement,
    require,
    seconds,
)
from asyncload.decoders._ffmpeg import (
    SEEKABLE,
    clock_zero,
    is_clock_reset,
    open_container,
    prefetch_between,
    start_of,
    stated_seconds,
    stream_to_decode,
)
from asyncload.decoders._image import Box, Pixels, choose_box, resize

_TOLERANCE = 0.001  # seconds; Matroska rounds a frame's time to this
_MAX_REORDER = 16  # packets that may come before a frame and be shown after it, in H.264 and HEVC
_SEEKS = 6  # each goes back twice as far as the last

# Demuxer options to try. The first spares FFmpeg reading and decoding the video's first frames to
# learn about it, which takes 6 ms. The second is for streams whose headers say too little,
# as Matroska's do of when each starts.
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
    """Make a function from a video to uint8 RGB of shape `[frames, 3, height, width]`.

    The function takes bytes, a lazy file or a Hub cell, and `offset=` in seconds, on the same clock
    as `audio`. With `stride`, `clip` or an offset it gives a clip, which starts at the frame on
    show at that time. The video's last frame repeats if the clip runs past the end.

    Of several streams it takes the default, or else the first of the largest, and never cover art.
    Frames are turned upright, as a player shows them.

    Args:
        frames: How many frames to keep. Outside a clip they are evenly spaced from the first to the
            last, and repeat if the video has fewer. `None` keeps all, to the end.
        size: A side or `(height, width)` to resize each frame to. `None` keeps the video's own.
        stride: How many frames apart those of a clip are. `None` is 1.
        clip: Where in time to take the clip from if the call gives no offset: `"random"`,
            `"center"`, or `None` for the start.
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
class _Video:
    """The function that `video` returns. The defaults fill in what older pickles lack."""

    frames: int | None
    size: Size | None
    tensor: bool = False
    stride: int | None = None
    clip: Clip | None = None
    crop: str | None = None

    def __call__(self, data: Media, *, offset: float | None = None) -> Any:
        import av

        offset, clip = seconds("offset", offset, may_be_zero=True), None
        index = (feature_of(data) or {}).get("stream_index")
        if self._is_clip(offset):
            for options in _SEEK_OPTIONS:
                with contextlib.suppress(av.FFmpegError):
                    clip = self._by_seeking(as_file("video", data), index, offset, options)
                if clip is not None:
                    return as_picture(clip, self.tensor)
        data = contents("video", data)
        try:
            found = self._from_start(data, index, offset, None)
            if isinstance(found, int) and found:
                # A clip cut from a longer video may begin with packets that give no frame.
                found = self._from_start(data, index, offset, found)
        except av.FFmpegError as error:
            raise DecodeError(f"the video is truncated or malformed: {error.strerror}") from error
        if isinstance(found, int):
            raise DecodeError("the video is truncated or malformed: its frames do not decode")
        return as_picture(found, self.tensor)

    def _is_clip(self, offset: float | None) -> bool:
        return offset is not None or self.stride is not None or self.clip is not None

    @property
    def _span(self) -> int | None:
        """How many of the video's frames a clip covers."""
        return self.frames and (self.frames - 1) * (self.stride or 1) + 1

    def _places(self, first: int, count: int) -> range:
        """The numbers of a clip's frames from `first`, in a video of `count`, even past its end."""
        return range(first, first + self._span if self._span else count, self.stride or 1)

    def _by_seeking(
        self, file: Any, index: int | None, offset: float | None, options: dict[str, str]
    ) -> Pixels | None:
        with open_container(file, **options) as container:
            if options and not container.format.name.startswith("mov"):
                return None
            stream, span = _video_stream(container, index), self._span
            if not (timeline := _timeline_of(container, stream)) or not stream.width:
                return None
            if (time := offset) is None:
                first = clip_start(self.clip, timeline.frames - (span or 0))
                time = timeline.delay + first * timeline.seconds / timeline.frames
            elif time < timeline.delay - timeline.seconds / timeline.frames:
                return None  # the first frame is held until the pictures start

            def choose(first: int, count: int) -> list[int]:
                if offset is None and span:  # where the rate varies, fewer frames may be left
                    first = min(first, count - span)
                return list(self._places(first, count))

            excerpt = _find_excerpt(stream, file, timeline, time, span, choose)
            if excerpt is None:
                return None
            return self._pixels(_decode_excerpt(stream, excerpt), len(excerpt.times))

    def _from_start(
        self, data: bytes, index: int | None, offset: float | None, count: int | None
    ) -> Pixels | int:
        """Decode a clip. If there proved to be fewer than `count` frames, give their number."""
        with open_container(io.BytesIO(data)) as container:
            stream = _video_stream(container, index)
            packets = list(container.demux(stream))
            count = count or _count_frames(container, stream, packets)
            decoded = _decoded(stream, packets)
            if offset is not None:
                if (first := next(decoded, None)) is None:
                    return 0
                decoded = itertools.chain([first], decoded)
                times, each = _frame_times(stream, packets, first), _frame_seconds(stream)
                count = min(count, len(times))
                wanted: Any = self._places(_frame_on_show(times[:count], each, offset), count)
                check_inflated("the video", len(wanted))
            elif self._is_clip(offset):
                wanted = self._places(clip_start(self.clip, count - (self._span or 0)), count)
            else:
                wanted = np.linspace(0, count - 1, self.frames or count).round()
            numbers = np.clip(wanted, 0, count - 1).astype(int).tolist()
            counter = itertools.count()
            picked = _picked(zip(decoded, counter, strict=False), numbers)
            clip = self._pixels(picked, len(numbers))
            return next(counter) if clip is None else clip

    def _pixels(self, frames: Iterable[Any], count: int) -> Pixels | None:
        """Turn, crop and resize this many frames. `None` if there are fewer."""
        from av.video.reformatter import VideoReformatter

        converter: Any = VideoReformatter()
        boxes: dict[Size, Box] = {}
        last = None
        for place, frame in enumerate(frames):
            if frame is not last:
                last = frame
                check_pixels(frame.height, frame.width)
                if not place:
                    matrix = _display_matrix(frame)
                # By default each conversion would start a pool of threads.
                pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                pixels = _upright(pixels, matrix)
                shape = pixels.shape[0], pixels.shape[1]
                if not place:
                    size = self.size or shape
                    check_inflated("the video", count * 3 * size[0] * size[1])
                    clip = np.empty((count, 3, *size), np.uint8)
                if shape not in boxes:
                    boxes[shape] = choose_box(*shape, size, self.crop)
                if shape != size or boxes[shape] != (0, 0, *shape[::-1]):
                    pixels = resize(pixels, boxes[shape], size)
            clip[place] = pixels.transpose(2, 0, 1)
            if place == count - 1:
                return clip
        return None


def _video_stream(container: Any, index: int | None) -> Any:
    stream = stream_to_decode(container, "video", index)
    check_pixels(stream.height, stream.width)
    return stream


def _display_matrix(frame: Any) -> tuple[int, int, int, int]:
    """`a, b, c, d`, by which a player shows the pixel at `x, y` at `ax + cy, bx + dy`."""
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    a, b, _, c, d = struct.unpack_from("5i", data)
    return a, b, c, d


def _upright(pixels: Pixels, matrix: tuple[int, int, int, int]) -> Pixels:
    """Mirror a frame and turn it, to the nearest right angle, as its display matrix says."""
    across, b, c, down = matrix
    if abs(b) > abs(across):
        pixels, across, down = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


# Decoding a clip by seeking.


class _Timeline(NamedTuple):
    """What a container's header says of a video stream."""

    frames: int  # an estimate, if the rate varies
    seconds: float
    delay: float  # seconds from the file's start to the first frame


class _Excerpt(NamedTuple):
    """Packets from a keyframe on, and the times of the frames to keep, in the stream's units."""

    packets: list[Any]
    times: list[int]


def _timeline_of(container: Any, stream: Any) -> _Timeline | None:
    """What the header says of a stream's timing. `None` unless the stream can be sought in."""
    seconds = stated_seconds(container, stream)
    if not container.format.name.startswith(SEEKABLE) or not seconds or stream.start_time is None:
        return None
    if not container.format.name.startswith("mov"):  # Matroska gives the time of the end
        seconds -= start_of(stream)
    elif not stream.frames and stream.index_entries:  # and so does a fragmented mp4
        seconds -= max(0, float(stream.index_entries[0].timestamp * stream.time_base))
    rate = stream.average_rate or stream.guessed_rate
    if not rate or seconds * rate < 1:
        return None
    return _Timeline(round(seconds * rate), seconds, start_of(stream) - clock_zero(container))


def _frame_at(times: list[Any], time: float) -> int:
    """The place of the frame that is on show at this time."""
    return max(0, bisect.bisect_right(times, time) - 1)


def _find_excerpt(
    stream: Any,
    file: Any,
    timeline: _Timeline,
    offset: float,
    span: int | None,
    choose: Callable[[int, int], list[int]],
) -> _Excerpt | None:
    """The `span` frames from `offset` seconds into the file, of which `choose` picks some.

    `choose(first, count)` gives places among `count` frames, of which `first` is the one at the
    offset. It may go below 0 to ask for earlier frames.
    """
    container, second = stream.container, float(1 / stream.time_base)
    origin, back = stream.start_time, 0.0
    target = origin + (offset - timeline.delay + _TOLERANCE) * second
    end = origin + timeline.seconds * second
    ticks_each = timeline.seconds / timeline.frames * second
    for _ in range(_SEEKS):
        start = max(origin, int(min(target, end) - back))
        container.seek(start, stream=stream)
        if span is not None and target < end:
            stop = int(target + (span + _MAX_REORDER + 2) * ticks_each)
            prefetch_between(stream, file, start, stop)
        packets, ended = _packets(container, stream, target, span)
        if not packets or any(packet.pts is None or packet.is_corrupt for packet in packets):
            return None
        # Frames that come after a keyframe and are shown before it need the keyframe before.
        times = sorted(p.pts for p in packets if p.pts >= packets[0].pts and not p.is_discard)
        if not times or len(set(times)) < len(times):
            return None
        longest = max(3 * ticks_each, *(packet.duration or 0 for packet in packets))
        if ended and end - times[-1] > max(0.25 * second, longest):
            return None  # it may be truncated
        last_end = max(end, times[-1] + ticks_each)  # a header may understate a varying rate's
        if ended and offset >= (lasts := round((last_end - origin) / second + timeline.delay, 6)):
            raise past_the_end("video", offset, lasts)
        places = choose(_frame_at(times, target), len(times))
        if times[0] <= origin or (times[0] <= target and places[0] >= 0):
            if places[0] < 0:
                places = choose(0, max(len(times), span or 0))
            return _Excerpt(packets, [times[min(place, len(times) - 1)] for place in places])
        back = 2 * back + max(second / 2, -places[0] * ticks_each)
    return None


def _decode_excerpt(stream: Any, excerpt: _Excerpt) -> Iterator[Any]:
    """The frames at the excerpt's times, in order. It ends early if one does not come out."""
    codec, wanted = stream.codec_context, set(excerpt.times)
    last = max(at for at, packet in enumerate(excerpt.packets) if packet.pts in wanted)
    times = iter(excerpt.times)
    time, exact = next(times, None), False
    for packet in [*excerpt.packets[: last + 1], None]:
        if packet is not None and codec.name == "h264":  # nothing refers to most of its B-frames
            codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        for frame in codec.decode(packet):
            # With intra refresh a keyframe gives no picture, and those after it are only close.
            exact |= frame.pts == excerpt.packets[0].pts
            while exact and time is not None and frame.pts == time and not frame.is_corrupt:
                yield frame
                time = next(times, None)


def _packets(
    container: Any, stream: Any, target: float, span: int | None
) -> tuple[list[Any], bool]:
    """Read packets from the next keyframe until they hold `span` frames from `target` on.

    The flag says whether the stream ended first.
    """
    packets: list[Any] = []
    later = 0
    for packet in container.demux(stream):
        if packet.size and (packets or packet.is_keyframe):
            packets.append(packet)
            later += packet.pts is None or packet.pts > target
            if span is not None and later >= span + _MAX_REORDER:
                return packets, False
    return packets, True


# Decoding from the start.


def _decoded(stream: Any, packets: list[Any]) -> Iterator[Any]:
    """All the frames. A broadcast may begin with packets that depend on some before the file."""
    import av

    begun = False
    for packet in [*(packet for packet in packets if packet.size), None]:
        try:
            for frame in stream.codec_context.decode(packet):
                begun = True
                yield frame
        except av.InvalidDataError:
            if begun or (packet and packet.is_keyframe):
                raise


def _picked(numbered: Iterable[tuple[Any, int]], numbers: list[int]) -> Iterator[Any]:
    """The frames with these numbers, which never fall."""
    times = collections.Counter(numbers)
    for frame, number in numbered:
        yield from itertools.repeat(frame, times[number])


def _frame_seconds(stream: Any) -> float:
    """How long a frame lasts, by the stated rate."""
    return 1 / float(stream.average_rate or stream.guessed_rate or 25)


def _frame_times(stream: Any, packets: list[Any], first: Any) -> list[float]:
    """When each frame is shown, on the file's clock, from the `first` that decodes."""
    container, each = stream.container, _frame_seconds(stream)
    packets = [packet for packet in packets if packet.size and not packet.is_discard]
    has_pts = all(packet.pts is not None for packet in packets)
    tick, times, last, shift = float(stream.time_base or 0), [], None, 0.0
    for packet in packets:
        step = each if last is None or packet.dts is None else (packet.dts - last) * tick
        if is_clock_reset(container, step):
            shift, step = shift + each - step, each
        last = packet.dts
        if has_pts:
            times.append(packet.pts * tick + shift)
        else:  # frames are shown at the pace at which they are decoded
            times.append(times[-1] + step if times else start_of(stream))
    start = first.pts * tick if has_pts and first.pts is not None else min(times)
    zero = clock_zero(container)
    return sorted(time - zero for time in times if time >= start) or [0.0]


def _frame_on_show(times: list[float], each: float, offset: float) -> int:
    """The number of the frame at this offset. Before the pictures start, it counts back from 0."""
    if times[0] > 1 << 32:  # as FFmpeg reads those of Theora that starts before zero
        raise DecodeError("the video's timestamps are invalid. For an offset, encode it again")
    if offset >= times[-1] + each:
        raise past_the_end("video", offset, times[-1] + each)
    if offset < times[0]:
        return -int((times[0] - offset + _TOLERANCE) / each)
    return _frame_at(times, offset + _TOLERANCE)


def _count_frames(container: Any, stream: Any, packets: list[Any]) -> int:
    """Count by packet, which needs no decoding, and compare with what the header promises."""
    filled = [packet for packet in packets if packet.size]
    shown = sum(not packet.is_discard for packet in filled)
    if not shown:
        raise DecodeError("the video is truncated or has no frames")
    if any(p.is_corrupt and not _is_at_a_join(filled, at) for at, p in enumerate(filled)):
        raise DecodeError("the video is truncated or malformed: a frame is incomplete")
    # An edit list hides frames and a variable rate drops them, so only lost time is sure.
    promised = stated_seconds(container, stream)
    ends = [p.pts + (p.duration or 0) for p in packets if p.pts is not None]
    if promised and len(ends) >= len(filled) and len(filled) != stream.frames:
        found = float(max(ends) * stream.time_base)
        if found < promised - max(0.25, 3 * found / len(filled)):
            raise DecodeError(f"the video is truncated: it has {found:.1f} s of {promised:.1f} s")
    return shown


def _is_at_a_join(packets: list[Any], at: int) -> bool:
    """Whether the clock is reset just after this packet. MPEG-TS takes such a join for a loss."""
    times = [float(p.dts * p.time_base) for p in packets[at : at + 3] if p.dts is not None]
    container = packets[at].stream.container
    return any(is_clock_reset(container, b - a) for a, b in itertools.pairwise(times))
