"""Short samples from long recordings: `segments` of sound, and clips of `video`."""

import functools
import io

import numpy as np

from benchmarks import data

RATE, RECORDING_SECONDS, SEGMENT_SECONDS = 16_000, 600, 5
FPS, VIDEO_SECONDS = 30, 180
ROWS = 20_000


def recording(seed: int, kind: str) -> bytes:
    """Noise that swells and fades as speech does, so that FLAC's frames differ in size."""
    import soundfile

    draw, count = np.random.default_rng(seed), RATE * RECORDING_SECONDS
    swell = np.interp(np.arange(count), np.arange(0, count, 4000), draw.random(count // 4000) ** 3)
    samples = (draw.normal(0, 3000, count) * swell).astype(np.int16)
    soundfile.write(out := io.BytesIO(), samples, RATE, format=kind)
    return out.getvalue()


def film(seed: int) -> bytes:
    """A pan over a grainy photograph: 640x360 H.264 with B-frames, and its index at the end."""
    import av
    from PIL import Image

    scene = np.asarray(Image.open(io.BytesIO(data.photograph(seed + 1, (1280, 960)))))
    grain = np.random.default_rng(seed).integers(0, 12, (400, 680, 1), np.uint8)
    with av.open(out := io.BytesIO(), "w", "mp4") as container:
        options = {"preset": "veryfast", "x264-params": f"keyint={2 * FPS}:scenecut=0"}
        stream = container.add_stream("libx264", FPS, options)
        stream.width, stream.height, stream.bit_rate = 640, 360, 1_700_000
        for n in range(FPS * VIDEO_SECONDS):
            left, top = round(320 + 319 * np.sin(n / 70)), round(300 + 299 * np.cos(n / 110))
            pixels = scene[top : top + 360, left : left + 640] // 8 * 7
            pixels += grain[n * 7 % 40 :, n * 11 % 40 :][:360, :640]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return out.getvalue()


FILES = {
    "wav": data.Files("long-wav", 200, ".wav", 2, functools.partial(recording, kind="WAV")),
    "flac": data.Files("long-flac", 200, ".flac", 2, functools.partial(recording, kind="FLAC")),
    "mp4": data.Files("long-mp4", 200, ".mp4", 1, film),
}
data.FILES |= {files.bucket: files for files in FILES.values()}
