"""Video, through FFmpeg by way of PyAV."""

import io
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncload._arguments import whole
from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import (
    Size,
    check_pixels,
    contents,
    height_and_width,
    require,
)
from asyncload.decoders._resize import Pixels, resize

_DURATION = re.compile(r"(\d+):(\d+):(\d+\.?\d*)")  # Matroska's tag on each track


def video(
    frames: int | None = None, size: int | tuple[int, int] | None = None
) -> Callable[[bytes], Pixels]:
    """A function from a video's bytes to a uint8 RGB array of shape [frames, 3, height, width].

    `frames` are evenly spaced from the first to the last, and repeat if the video has fewer;
    `None` keeps them all. Each is resized to `size`, a side or `(height, width)`.
    """
    require("video", "av")
    return _Video(None if frames is None else whole("frames", frames), height_and_width(size))


@dataclass(frozen=True)
class _Video:
    frames: int | None
    size: Size | None

    def __call__(self, data: bytes) -> Pixels:
        data = contents("video", data)
        clip = self._decode(data, None)
        if isinstance(clip, int) and clip:
            # A clip cut from a longer video may begin with packets that give no frame.
            clip = self._decode(data, clip)
        if isinstance(clip, int):
            raise DecodeError("the video is truncated or malformed: its frames do not decode")
        return clip

    def _decode(self, data: bytes, count: int | None) -> Pixels | int:
        """The clip, or else how many frames there proved to be."""
        import av

        # A playlist posing as a video must not open the files and hosts that it names.
        closed = {"protocol_whitelist": "none"}
        try:
            with av.open(
                io.BytesIO(data), "r", options=closed, metadata_errors="ignore"
            ) as container:
                if not container.streams.video:
                    raise DecodeError("the file has no video stream")
                stream = container.streams.video[0]
                check_pixels(stream.height, stream.width)
                stream.codec_context.thread_count = 1  # the workers are the parallelism
                packets = list(container.demux(stream))
                count = count or _count_frames(container, stream, packets)
                decoded = (frame for packet in packets for frame in packet.decode())
                return self._pick(decoded, count, self.size or (stream.height, stream.width))
        except av.FFmpegError as error:
            raise DecodeError(f"the video is truncated or malformed: {error.strerror}") from error

    def _pick(self, decoded: Iterable[Any], count: int, size: Size) -> Pixels | int:
        total = self.frames or count
        check_inflated("the video", total * 3 * size[0] * size[1])
        wanted = np.linspace(0, count - 1, total).round().astype(int).tolist()
        clip = np.empty((total, 3, *size), np.uint8)
        done, number = 0, -1
        for number, frame in enumerate(decoded):
            if number < wanted[done]:
                continue
            check_pixels(frame.height, frame.width)
            pixels = frame.to_ndarray(format="rgb24")
            if pixels.shape[:2] != size:
                pixels = resize(pixels, (0, 0, frame.width, frame.height), size)
            while wanted[done] == number:
                clip[done] = pixels.transpose(2, 0, 1)
                done += 1
                if done == total:
                    return clip
        return number + 1


def _count_frames(container: Any, stream: Any, packets: list[Any]) -> int:
    """Count by packet, which needs no decoding, and compare with what the header promises."""
    filled = [packet for packet in packets if packet.size]
    shown = sum(not packet.is_discard for packet in filled)
    if not shown:
        raise DecodeError("the video is truncated or has no frames")
    if any(packet.is_corrupt for packet in filled):
        raise DecodeError("the video is truncated or malformed: a frame is incomplete")
    # An edit list hides frames and a variable rate drops them, so only lost time is sure.
    promised = _seconds(container, stream)
    ends = [p.pts + (p.duration or 0) for p in filled if p.pts is not None]
    if promised and len(ends) == len(filled) and len(filled) != stream.frames:
        found = float(max(ends) * stream.time_base)
        if found < promised - max(0.25, 3 * found / len(filled)):
            raise DecodeError(f"the video is truncated: it has {found:.1f} s of {promised:.1f} s")
    return shown


def _seconds(container: Any, stream: Any) -> float | None:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if tag := _DURATION.match(stream.metadata.get("DURATION", "")):
        return int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3])
    if container.duration and len(container.streams) == 1:
        return float(container.duration / 1e6)
    return None
