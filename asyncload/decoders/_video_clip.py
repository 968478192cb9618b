"""Some frames of a long video, decoded from the keyframe before them.

All the packets are read before any is decoded, so a lazy file's misses cost little. Whatever is in
doubt is left to a decode from the start.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from asyncload.decoders._checks import past_the_end
from asyncload.decoders._ffmpeg import (
    SEEKABLE,
    clock_zero,
    prefetch_between,
    start_of,
    stated_seconds,
)

TOLERANCE = 0.001  # seconds; Matroska rounds a frame's time to this
_MAX_REORDER = 16  # packets that may come before a frame and be shown after it, in H.264 and HEVC
_SEEKS = 6  # each goes back twice as far as the last


class Timeline(NamedTuple):
    """What a container's header says of a video stream."""

    frames: int  # an estimate, if the rate varies
    seconds: float
    delay: float  # seconds from the file's start to the first frame


class Excerpt(NamedTuple):
    """Packets from a keyframe on, and the times of the frames to keep, in the stream's units."""

    packets: list[Any]
    times: list[int]


def timeline_of(container: Any, stream: Any) -> Timeline | None:
    """`None` unless the stream can be sought in."""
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
    return Timeline(round(seconds * rate), seconds, start_of(stream) - clock_zero(container))


def frame_at(times: list[Any], time: float) -> int:
    """The place of the frame that is on show at this time."""
    return max(0, bisect.bisect_right(times, time) - 1)


def find_excerpt(
    stream: Any,
    file: Any,
    timeline: Timeline,
    offset: float,
    span: int | None,
    choose: Callable[[int, int], list[int]],
) -> Excerpt | None:
    """The `span` frames from `offset` seconds into the file, of which `choose` picks some.

    `choose(first, count)` gives places among `count` frames, of which `first` is the one at the
    offset. It may go below 0 to ask for earlier frames.
    """
    container, second = stream.container, float(1 / stream.time_base)
    origin, back = stream.start_time, 0.0
    target = origin + (offset - timeline.delay + TOLERANCE) * second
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
        places = choose(frame_at(times, target), len(times))
        if times[0] <= origin or (times[0] <= target and places[0] >= 0):
            if places[0] < 0:
                places = choose(0, max(len(times), span or 0))
            return Excerpt(packets, [times[min(place, len(times) - 1)] for place in places])
        back = 2 * back + max(second / 2, -places[0] * ticks_each)
    return None


def decode_excerpt(stream: Any, excerpt: Excerpt) -> Iterator[Any]:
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
    """Those from the next keyframe until `span` frames from `target` are sure to be among them.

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
