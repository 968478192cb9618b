"""Short samples from long recordings: `segments` of sound, and clips of `video`."""

import functools
import io
import itertools
import json
import math
import multiprocessing
import os
import random
import time
import urllib.request

import numpy as np

from benchmarks import data
from benchmarks.harness import meter
from benchmarks.harness.bench import Bench, Entry
from benchmarks.suites.common import scratch, workers
from benchmarks.trials import endless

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
KINDS = {"segments": ("wav", "flac"), "video": ("mp4",)}
BATCH = {"segments": 16, "video": 4}


def rows_of(kinds: list[str], count: int = ROWS) -> list[tuple[str, float]]:
    """A manifest of keys and offsets, in random order."""
    draw, rows = random.Random(0), []
    for kind in itertools.islice(itertools.cycle(kinds), count):
        files = FILES[kind]
        latest = VIDEO_SECONDS - 2.1 if kind == "mp4" else RECORDING_SECONDS - SEGMENT_SECONDS
        key = f"{files.bucket}/{files.key(draw.randrange(files.count))}"
        rows.append((key, draw.uniform(0, latest)))
    return rows


def decoder_for(kinds: list[str]):
    from asyncload import decoders

    if "mp4" in kinds:
        return decoders.video(16, 224, stride=4)
    return decoders.audio(mono=True, duration=SEGMENT_SECONDS)


class S3fsRows:
    """The peer's dataset. Its listing is cached before the fork, so opening costs no request."""

    def __init__(self, kinds: list[str], block_kb: int) -> None:
        import s3fs

        self.rows, self.decode, self.block_size = rows_of(kinds), decoder_for(kinds), block_kb << 10
        filesystem = s3fs.S3FileSystem()
        folders = {key.rpartition("/")[0] for key, _ in self.rows}
        self.listings = {folder: filesystem.ls(folder, detail=True) for folder in folders}

    @functools.cached_property
    def filesystem(self):
        import s3fs

        filesystem = s3fs.S3FileSystem()
        filesystem.dircache.update(self.listings)
        return filesystem

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int):
        key, offset = self.rows[index]
        with self.filesystem.open(key, block_size=self.block_size) as file:
            return self.decode(file, offset=offset), index


def ours(kinds: list[str], count: int = ROWS, **options):
    from asyncload import AsyncDataset, File

    decode, rows = decoder_for(kinds), enumerate(rows_of(kinds, count))
    items = [(File(f"s3://{key}", lazy=True), offset, index) for index, (key, offset) in rows]
    return AsyncDataset(items, lambda row: (decode(row[0], offset=row[1]), row[2]), **options)


def _from_disk(decode, row: tuple[str, float]) -> np.ndarray:
    with open(data.ROOT / row[0], "rb") as file:
        return decode(file, offset=row[1])


def throughput(name: str, seconds: float, workers: int, block_kb: int = 0) -> dict:
    """The steady rate, over whole rounds of the workers. With `block_kb` it is the peer's."""
    from torch.utils.data import DataLoader

    kinds, size, burst = KINDS[name], BATCH[name], workers if block_kb else 1
    if block_kb:
        loader = DataLoader(S3fsRows(kinds, block_kb), size, num_workers=workers)
    else:
        loader = ours(kinds, batch_size=size, num_workers=workers)
    batches = endless(loader)

    def take_for(seconds: float) -> tuple[int, float, tuple]:
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() < start + seconds:
            for batch in itertools.islice(batches, burst):
                count += len(batch[1])
        return count, time.perf_counter() - start, batch

    take_for(0)
    take_for(0 if block_kb else seconds / 3)  # until what was read at the start has been used
    cpu_before = meter.cpu_seconds()
    count, elapsed, (samples, indices) = take_for(seconds)
    cpu = meter.cpu_seconds() - cpu_before
    result = {
        "rate": count / elapsed,
        "cpu_us": cpu.total() / count * 1e6,
        "pss_mb": meter.pss_mb(),
    }
    rows, decode = rows_of(kinds), decoder_for(kinds)
    for sample, index in zip(samples[:2], indices, strict=False):
        assert np.array_equal(sample, _from_disk(decode, rows[index])), f"sample {index} is wrong"
    return result


def _decode_rate(name: str, seconds: float) -> float:
    rows, decode = rows_of(KINDS[name]), decoder_for(KINDS[name])
    _from_disk(decode, rows[0])
    start = time.perf_counter()
    for done, row in enumerate(itertools.cycle(rows), 1):
        _from_disk(decode, row)
        if (elapsed := time.perf_counter() - start) > seconds:
            return done / elapsed


def limit(name: str, seconds: float) -> dict:
    """The same decoding from files in the page cache, on two cores."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return {"rate": sum(pool.starmap(_decode_rate, [(name, seconds)] * 2, chunksize=1))}


def _served(what: str) -> dict:
    with urllib.request.urlopen(f"{os.environ['AWS_ENDPOINT_URL']}/_{what}") as reply:
        return json.load(reply)


def traffic(kind: str, count: int) -> dict:
    """What the server sees of one worker's pass, and of its repeat with the same cache."""
    seen = []
    with scratch() as folder:
        for _ in range(2):
            _served("reset")
            once = iter(range(count))  # leaves no next epoch to read ahead for
            options = {"batch_size": count // 16, "num_workers": 1, "cache_dir": folder}
            with ours([kind], count, sampler=once, **options) as dataset:
                assert sum(1 for _ in dataset) == 16
            seen.append(_served("stats"))
    return {
        "bytes_each": seen[0]["bytes"] / count,
        "in_flight": seen[0]["peak_in_flight"],
        "repeat_bytes": seen[1]["bytes"],
    }


def _traffic_note(kind: str, each: float, size: float, in_flight: float) -> str:
    return (
        f"A sample of a .{kind} file costs {each / 1e3:,.0f} KB, or {each / size:.1%} of it, "
        f"with up to {in_flight:.0f} reads in flight."
    )


def _run(bench: Bench, name: str, seconds: float, blocks: tuple[int, ...], counts: tuple) -> None:
    for kind in KINDS[name]:
        size, count = data.ensure(FILES[kind].bucket).mean_size(), 16 * BATCH[name]
        entry = Entry(kind, traffic, {"kind": kind, "count": count})
        seen = bench.compare(entry, turns=1).pop(kind, {})
        each = seen.get("bytes_each", math.nan)
        bench.notes.append(_traffic_note(kind, each, size, seen.get("in_flight", math.nan)))
        if kind == "wav":
            bench.target(
                "wav: KB a segment", each / 1e3, "<=", 4 * RATE * SEGMENT_SECONDS / 1e3 + 256
            )
        else:
            bench.target(f"{kind}: share of its file a sample", each / size, "<=", 0.1)
        bench.target(f"{kind}: reads in flight", seen.get("in_flight", math.nan), ">=", 16)
        bench.target(f"{kind}: bytes of a repeat", seen.get("repeat_bytes", math.nan), "<=", 0)
    job = {"name": name, "seconds": seconds}
    on_two = [{"workers": 2, "block_kb": block} for block in blocks]
    on_many = [{"workers": count, "block_kb": blocks[0]} for count in counts]
    rows = bench.compare(
        Entry("asyncload", throughput, job, workers(2)),
        Entry("dataloader", throughput, job, on_two),
        Entry("dataloader-best", throughput, job, on_many),
        Entry("limit", limit, job | {"seconds": seconds / 2}),
        turns=5,
    )
    if name == "segments":
        bench.target("Rate / DataLoader", rows.ratio("asyncload", "dataloader"), ">=", 3)
    else:
        bench.target("Rate / limit", rows.ratio("asyncload", "limit"), ">=", 0.85)


def segments(bench: Bench) -> None:
    _run(bench, "segments", bench.seconds, (256, 64, 1024), (32, 16, 64))


def video(bench: Bench) -> None:
    _run(bench, "video", 1.5 * bench.seconds, (1024, 256, 4096), (8, 4, 16))
