"""What a contestant is asked to load, and the check of what it delivered."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from benchmarks import data, work


@dataclass
class Job:
    bucket: str
    decode: str  # a function in `work`
    batch_size: int = 64
    root: str = "s3:/"  # or the folder that holds the buckets
    count: int = 0  # of samples, if not the whole bucket
    group: int = 1  # consecutive files that make a sample

    def __post_init__(self) -> None:
        self.files = data.FILES[self.bucket]
        self.count = self.count or self.files.count // self.group
        self.function = getattr(work, self.decode)
        self.folder = f"{self.root}/{self.bucket}"

    def keys(self) -> list[str]:
        return [self.files.key(index) for index in range(self.count * self.group)]

    def urls(self) -> list[str]:
        return [f"{self.folder}/{key}" for key in self.keys()]

    def grouped(self, files: list) -> list:
        if self.group == 1:
            return files[: self.count]
        return [files[i * self.group : (i + 1) * self.group] for i in range(self.count)]

    def order(self) -> list[int]:
        """Shuffled epochs end to end, so that no peer meets an epoch's start while timed."""
        random = np.random.default_rng(0)
        epochs = math.ceil(60_000 / self.count)
        return np.concatenate([random.permutation(self.count) for _ in range(epochs)]).tolist()

    def sample(self, index: int) -> np.ndarray:
        span = range(index * self.group, (index + 1) * self.group)
        contents = [self.files.path(i).read_bytes() for i in span]
        return self.function((contents if self.group > 1 else contents[0], index))[0]


def _probe(arrays: object) -> np.ndarray:
    arrays = np.asarray(arrays)
    flat = arrays.reshape(len(arrays), -1)
    return flat[:, np.linspace(0, flat.shape[1] - 1, 16).astype(int)]


class Receipt:
    """Keeps each sample's index and 16 of its values, to be checked once the clock has stopped."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._indices: list[int] = []
        self._probes: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._indices)

    def add(self, batch: tuple) -> None:
        self._probes.append(_probe(batch[0]))
        self._indices += batch[1].tolist()

    def check(self) -> None:
        job, indices = self._job, np.array(self._indices)
        index, times = Counter(self._indices).most_common(1)[0]
        # Loaders that deliver in completion order blur the line between two epochs.
        if times > math.ceil(1.25 * len(self) / job.count):
            raise AssertionError(f"sample {index} came {times} times in {len(self)}")
        kinds, which = np.unique(indices % job.files.distinct, return_inverse=True)
        expected = np.concatenate([_probe(np.asarray(job.sample(k))[None]) for k in kinds])
        wrong = (np.concatenate(self._probes) != expected[which]).any(axis=1)
        if wrong.any():
            raise AssertionError(f"{wrong.sum()} wrong samples, the first {indices[wrong][0]}")
