"""Recordings for the tests, and the plain whole-file decodes that parts of them must equal."""

import functools
import io
from fractions import Fraction

import av
import numpy as np
import soundfile

FPS = 30
RATE = 48000  # of a `recording`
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
QUICK = {"aac": {"aac_coder": "fast"}, "libopus": {"compression_level": "0"}}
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


def sweep(seconds):
    """A quiet sound of which no two stretches are alike."""
    time = np.arange(seconds * RATE) / RATE
    noise = np.random.default_rng(0).standard_normal(len(time))
    return (0.1 * np.sin(2 * np.pi * (200 + 60 * time) * time) + 0.01 * noise).astype(np.float32)


def shades(count, height=32, width=48):
    return [np.full((height, width, 3), 5 * n, np.uint8) for n in range(count)]


def sound_packets(stream, signal):
    packets = []
    for at in range(0, len(signal), 4800):
        frame = av.AudioFrame.from_ndarray(signal[None, at : at + 4800], "flt", "mono")
        frame.sample_rate, frame.pts, frame.time_base = RATE, at, Fraction(1, RATE)
        packets += stream.encode(frame)
    return packets + stream.encode(None)


def picture_packets(stream, pictures):
    frames = [av.VideoFrame.from_ndarray(pixels) for pixels in pictures]
    return [packet for frame in [*frames, None] for packet in stream.encode(frame)]


def recording(container, codec, signal, pictures=(), moved=None, pictures_at=0, bit_rate=64000):
    """Sound, and pictures at 10 a second that start at `pictures_at`.

    `moved` gives each packet of sound another time, or `None` to lose it.
    """
    sink, packets = io.BytesIO(), []
    with av.open(sink, "w", format=container) as out:
        if len(pictures):
            height, width, _ = pictures[0].shape
            name, options = ("libvpx-vp9", VP9) if container == "webm" else ("libx264", X264)
            options = options | {"qp": "5"}
            film = out.add_stream(name, 10, options, width=width, height=height)
        if codec:
            track = out.add_stream(codec, RATE, layout="mono", bit_rate=bit_rate)
            track.options = QUICK.get(codec, {})
            for packet in sound_packets(track, signal):
                time = packet.pts * packet.time_base
                if (time := moved(time) if moved else time) is not None:
                    packet.pts = packet.dts = round(time / packet.time_base)
                    packets.append(packet)
        for packet in picture_packets(film, pictures) if len(pictures) else ():
            packet.pts += round(pictures_at / packet.time_base)
            packet.dts += round(pictures_at / packet.time_base)
            packets.append(packet)
        out.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return sink.getvalue()
