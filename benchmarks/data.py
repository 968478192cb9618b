"""The workloads' files, generated once. Hard links make many files from few."""

import contextlib
import io
import os
import shutil
import tarfile
import wave
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CHECKOUT = Path(__file__).resolve().parent.parent
ROOT = CHECKOUT / ".bench-data" / "s3"
SHARD = 256  # samples in a tar shard


@dataclass(frozen=True)
class Files:
    """A bucket whose file `i` holds `make(i % distinct)`, spread over up to 100 folders."""

    bucket: str
    count: int
    suffix: str  # or several, with spaces between, which the files take in turn
    distinct: int
    make: Callable[[int], bytes]

    def key(self, index: int) -> str:
        suffixes = self.suffix.split()
        name = f"{index:06d}{suffixes[index % len(suffixes)]}"
        return f"{index // max(100, self.count // 100):03d}/{name}"

    def path(self, index: int) -> Path:
        return ROOT / self.bucket / self.key(index)

    def mean_size(self) -> float:
        return sum(self.path(i).stat().st_size for i in range(self.distinct)) / self.distinct


def noise(size: int, seed: int) -> bytes:
    return np.random.default_rng(seed).bytes(size)


def photograph(seed: int, size: tuple[int, int] = (500, 375), quality: int = 95) -> bytes:
    """A crop of one of the two photographs that scikit-learn bundles."""
    from importlib.util import find_spec

    from PIL import Image

    name = "flower.jpg" if seed % 4 == 0 else "china.jpg"
    folder = Path(find_spec("sklearn").origin).parent / "datasets" / "images"
    left, top = (int(n) for n in np.random.default_rng(seed).integers((140, 52)))
    image = Image.open(folder / name).crop((left, top, left + 500, top + 375)).resize(size)
    image.save(out := io.BytesIO(), "JPEG", quality=quality)
    return out.getvalue()


def mask(seed: int) -> bytes:
    """A PNG of class numbers, in patches, the size of a photograph."""
    from PIL import Image

    patches = np.random.default_rng(seed).integers(21, size=(15, 20), dtype=np.uint8)
    Image.fromarray(patches).resize((500, 375), Image.NEAREST).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def npy(array: np.ndarray) -> bytes:
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def volume(slices: int, seed: int) -> bytes:
    """With 140 slices it has the 147 MB of a scan in MLPerf Storage's 3D U-Net."""
    return npy(np.frombuffer(noise(slices << 20, seed), np.uint8).reshape(slices, 1024, 1024))


def clip_length(seed: int) -> int:
    return 50 + seed * 7919 % 950


def wav(seed: int) -> bytes:
    with wave.open(out := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(noise(2 * 16_000 * 4, seed))
    return out.getvalue()


def shards(of: Files) -> Files:
    """The same samples as tar files. Member `j` of shard `s` is sample `s * SHARD + j`."""

    def make(_: int) -> bytes:
        with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
            for index in range(SHARD):
                member = tarfile.TarInfo(f"{index:06d}{of.suffix}")
                member.size = len(body := of.make(index % of.distinct))
                tar.addfile(member, io.BytesIO(body))
        return out.getvalue()

    return Files(f"{of.bucket}-tar", of.count // SHARD, ".tar", 1, make)


_LOOSE = [
    Files("small", 60_000, ".bin", 64, lambda i: noise(16_000, i)),
    Files("images", 20_000, ".jpg", 64, photograph),
    Files("pairs", 40_000, ".jpg .png", 128, lambda i: (mask if i % 2 else photograph)(i // 2)),
    Files("volumes", 4_000, ".npy", 2, lambda i: volume(140, i)),
    Files("quarter-volumes", 4_000, ".npy", 2, lambda i: volume(35, i)),
    Files("frames", 11 * 16 * 32, ".jpg", 61, lambda i: photograph(i, (160, 120), 85)),
    Files("audio", 4_000, ".wav", 16, wav),
    Files("index", 1_000, ".npy", 1_000, lambda i: npy(np.full((clip_length(i), 8), i, "f4"))),
]
FILES = {files.bucket: files for files in [*_LOOSE, shards(_LOOSE[0]), shards(_LOOSE[1])]}


@contextlib.contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the name `path` once it has been written."""
    scratch = ROOT.parent / f"partial-{os.getpid()}-{path.name}"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield scratch
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.unlink(missing_ok=True)


def ensure(bucket: str) -> Files:
    files = FILES[bucket]
    if not (ROOT / bucket).exists():
        with whole(ROOT / bucket) as folder:
            for index in range(files.count):
                path = folder / files.key(index)
                path.parent.mkdir(parents=True, exist_ok=True)
                if index < files.distinct:
                    path.write_bytes(files.make(index))
                else:
                    os.link(folder / files.key(index % files.distinct), path)
    return files


def clip_manifest(rows: int, suffix: str) -> Path:
    """A table of `rows` clips and their lengths, whose paths go round the `index` bucket."""
    files, path = ensure("index"), ROOT.parent / f"clips-{rows}{suffix}"
    if not path.exists():
        import pyarrow as pa
        from pyarrow import parquet

        clips = range(files.count)
        table = pa.table(
            {"path": [files.key(i) for i in clips], "length": [clip_length(i) for i in clips]}
        ).take(np.arange(rows) % len(clips))
        with whole(path) as scratch:
            parquet.write_table(table, str(scratch))
    return path
