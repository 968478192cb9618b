"""Recordings for the tests, and the plain whole-file decodes that parts of them must equal."""

import functools
import io
from fractions import Fraction

import av
import numpy as np
import soundfile

FPS = 30
SOUNDS = {
    "wav": {"format": "WAV"},
    "flac": {"format": "FLAC"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "vorbis": {"format": "OGG", "subtype": "VORBIS"},
    "mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.5},
    "vbr.mp3": {"format": "MP3", "bitrate_mode": "VARIABLE", "compression_level": 0.5},
    "untagged.mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.9},
}
X264 = {"preset": "ultrafast", "x264-params": "keyint=20:scenecut=0:bframes=3:b-adapt=0"}
OPEN_GOP = X264 | {"x264-params": X264["x264-params"] + ":open-gop=1"}
REFRESH = {"preset": "ultrafast", "x264-params": "keyint=20:intra-refresh=1"}
VP9 = {"g": "20", "deadline": "realtime", "cpu-used": "8"}
VIDEOS = {  # the container, its options, the encoder, its options, and whether the rate varies
    "h264.mp4": ("mp4", {}, "libx264", X264, False),
    "faststart.mp4": ("mp4", {"movflags": "faststart"}, "libx264", X264, False),
    "fragmented.mp4": ("mp4", {"movflags": "frag_keyframe+empty_moov"}, "libx264", X264, False),
    "open-gop.mp4": ("mp4", {}, "libx264", OPEN_GOP, False),
    "refresh.mp4": ("mp4", {}, "libx264", REFRESH, False),
    "variable.mp4": ("mp4", {}, "libx264", X264, True),
    "av1.mp4": ("mp4", {}, "libsvtav1", {"g": "20", "preset": "12"}, False),
    "h264.mkv": ("matroska", {}, "libx264", OPEN_GOP, False),
    "variable.mkv": ("matroska", {}, "libx264", X264, True),
    "vp9.webm": ("webm", {}, "libvpx-vp9", VP9, False),
    "live.webm": ("webm", {"live": "1"}, "libvpx-vp9", VP9, False),
    "h264.ts": ("mpegts", {}, "libx264", X264, False),
}


@functools.cache
def sound(kind, seconds=6, rate=16000, channels=1):
    """A rising tone in noise, so that a shift of one sample shows."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    noise = np.random.default_rng(0).normal(0, 0.05, (len(time), channels))
    samples = 0.4 * np.sin(2000 * time + 20 * time**2) + noise
    with soundfile.SoundFile(out := io.BytesIO(), "w", rate, channels, **SOUNDS[kind]) as file:
        for start in range(0, len(samples), rate):
            file.write(samples[start : start + rate])
    return out.getvalue()


@functools.cache
def film(name, folder, count=100, grain=0):
    """Every frame differs, and `grain` makes it large. Faststart needs a real file."""
    kind, muxing, codec, options, variable = VIDEOS[name]
    draw, path = np.random.default_rng(0), folder / f"{count}-{name}"
    scene = draw.integers(0, 200, (32, count + 16, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    with av.open(str(path), "w", kind, muxing) as container:
        stream = container.add_stream(codec, FPS, options | ({"qp": "12"} if grain else {}))
        stream.width, stream.height, time = 64, 64, 0
        for number in range(count):
            pixels = scene[:64, 2 * number :][:, :64] + draw.integers(
                0, grain + 1, (64, 64, 3), "u1"
            )
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, FPS)
            time += int(draw.integers(1, 8)) if variable and number > count // 2 else 1
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path.read_bytes()


def frames_of(data):
    """Every frame as [3, height, width], and the seconds from the first to each."""
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(video=0))
    pixels = np.stack([frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in frames])
    return pixels, [frame.time - frames[0].time for frame in frames]
