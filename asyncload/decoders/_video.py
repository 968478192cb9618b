"""Video, through FFmpeg by way of PyAV."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncload._arguments import flag, whole
from asyncload._errors import DecodeError
from asyncload._sources.reader import check_inflated
from asyncload.decoders._checks import (
    PictureDecoder,
    Size,
    as_output,
    check_pixels,
    contents,
    height_and_width,
    require,
)
from asyncload.decoders._ffmpeg import open_container, stated_seconds
from asyncload.decoders._resize import Pixels, resize


def video(
    frames: int | None = None, size: int | tuple[int, int] | None = None, *, tensor: bool = False
) -> Callable[[bytes], Any]:
    """Make a function from a video's bytes to uint8 RGB of shape [frames, 3, height, width].

    Args:
        frames: How many frames to keep, evenly spaced from the first to the last. They repeat if
            the video has fewer. `None` keeps them all.
        size: A side or `(height, width)` to resize each frame to. `None` keeps the video's own.
        tensor: Give a torch tensor, as torchvision's transforms need, in place of a NumPy array.
    """
    require("video", "av")
    frames = None if frames is None else whole("frames", frames)
    return _Video(frames, height_and_width(size), flag("tensor", tensor))


@dataclass(frozen=True)
class _Video(PictureDecoder):
    """The function that `video` returns. The default fills in what older pickles lack."""

    frames: int | None
    size: Size | None
    tensor: bool = False

    def gives_numpy(self) -> bool:
        return not self.tensor

    def __call__(self, data: bytes) -> Any:
        data = contents("video", data)
        clip = self._decode(data, None)
        if isinstance(clip, int) and clip:
            # A clip cut from a longer video may begin with packets that give no frame.
            clip = self._decode(data, clip)
        if isinstance(clip, int):
            raise DecodeError("the video is truncated or malformed: its frames do not decode")
        return as_output(clip, self.tensor)

    def _decode(self, data: bytes, count: int | None) -> Pixels | int:
        """The clip, or else how many frames there proved to be."""
        import av

        try:
            with open_container(data) as container:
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
    promised = stated_seconds(container, stream)
    ends = [p.pts + (p.duration or 0) for p in filled if p.pts is not None]
    if promised and len(ends) == len(filled) and len(filled) != stream.frames:
        found = float(max(ends) * stream.time_base)
        if found < promised - max(0.25, 3 * found / len(filled)):
            raise DecodeError(f"the video is truncated: it has {found:.1f} s of {promised:.1f} s")
    return shown
