"""What the audio and video decoders share of PyAV: the choice of streams, and a file's clock."""

import re
from typing import Any

from asyncload._errors import DecodeError
from asyncload.decoders._checks import nameless, prefetch

SEEKABLE = ("mov", "matroska")  # their times are exact, and they have an index

_DURATION = re.compile(r"(\d+):(\d+):(\d+\.?\d*)")  # Matroska's tag on each track
_READ_BUFFER = 32 << 10  # PyAV reads this much at a time
_JOINABLE = ("mpeg", "ogg")  # the clock of MPEG-TS, MPEG-PS and Ogg may start anew at any time
_BACKWARD_RESET, _FORWARD_RESET = 0.1, 10.0  # seconds, as in ffmpeg


def open_container(file: Any, **options: str) -> Any:
    """Open a seekable file, with these demuxer options."""
    import av

    file.seek(0)
    # A playlist posing as media must not open the files and hosts that it names.
    options["protocol_whitelist"] = "none"
    return av.open(nameless(file), "r", options=options, metadata_errors="ignore")


def best_stream(container: Any, kind: str) -> Any:
    """The audio or video stream that the ffmpeg program would take, or `None`.

    That is the first of the largest, with those marked default ahead. Cover art does not count.
    """
    from av.stream import Disposition

    def score(stream: Any) -> int:
        size = stream.width * stream.height if kind == "video" else stream.channels
        return int(size + 5_000_000 * (Disposition.default in stream.disposition))

    streams = [
        stream
        for stream in getattr(container.streams, kind)
        if stream.codec_context and Disposition.attached_pic not in stream.disposition
    ]
    return max(streams, key=score, default=None)


def stream_to_decode(container: Any, kind: str, index: int | None) -> Any:
    """The stream with this index, or else the best."""
    if index is None:
        stream = best_stream(container, kind)
    else:
        streams = getattr(container.streams, kind)
        stream = next((s for s in streams if s.index == index and s.codec_context), None)
    if stream is None:
        number = "" if index is None else f" with stream_index {index!r}"
        raise DecodeError(f"the file has no {kind} stream{number} that FFmpeg can decode")
    stream.codec_context.thread_count = 1  # the workers are the parallelism
    return stream


def start_of(stream: Any) -> float:
    """The stream's first timestamp, in seconds."""
    return float((stream.start_time or 0) * (stream.time_base or 0))


def clock_zero(container: Any) -> float:
    """The timestamp of `offset=0`, in seconds: the start of the sound or pictures, if earlier."""
    streams = [best_stream(container, kind) for kind in ("video", "audio")]
    return min((start_of(s) for s in streams if s and s.start_time is not None), default=0.0)


def is_clock_reset(container: Any, step: float) -> bool:
    """Whether a step of these seconds between timestamps is where two recordings were joined."""
    if step > _FORWARD_RESET:
        return bool(container.format.name.startswith(_JOINABLE))
    return step < -_BACKWARD_RESET


def stated_seconds(container: Any, stream: Any) -> float | None:
    """The stream's duration according to its headers. Some give the time of its end instead."""
    matroska = container.format.name.startswith("matroska")
    if stream.duration and not matroska:
        return float(stream.duration * stream.time_base)
    if tag := _DURATION.match(stream.metadata.get("DURATION", "")):
        return int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3])
    if container.duration and len(container.streams) == 1:
        return float(container.duration / 1e6)
    return None


def prefetch_between(stream: Any, file: Any, start: int, stop: int) -> None:
    """Ask at once for the bytes between two timestamps, if the stream has an index."""
    if index := stream.index_entries:
        first = index[max(0, index.search_timestamp(start))]
        last = index.search_timestamp(stop, backward=False, any_frame=True)
        end = index[last] if last >= 0 else index[len(index) - 1]
        prefetch(file, first.pos, end.pos + end.size - first.pos + _READ_BUFFER)
