"""The demo's JPEGs and the code that loads them. Workers import this, so it imports no torch."""

import functools
import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

BUCKET = "demo"
_DISTINCT = 32


def generate(root: Path, count: int) -> list[str]:
    """Write `count` JPEGs into the bucket under `root`, and return their keys."""
    random, pictures = np.random.default_rng(0), []
    for _ in range(_DISTINCT):
        blobs = Image.fromarray(random.integers(0, 256, (30, 40, 3), dtype=np.uint8))
        blobs.resize((320, 240), Image.Resampling.BICUBIC).save(
            out := io.BytesIO(), "JPEG", quality=85
        )
        pictures.append(out.getvalue())
    (root / BUCKET).mkdir(parents=True)
    keys = [f"{index:06d}.jpg" for index in range(count)]
    for index, key in enumerate(keys):
        (root / BUCKET / key).write_bytes(pictures[index % _DISTINCT])
    return keys


def decode(data: bytes) -> NDArray[np.uint8]:
    return np.array(Image.open(io.BytesIO(data)).reduce(4))


class Objects:
    """A map-style dataset that fetches one object in each `__getitem__`, as most do."""

    def __init__(self, endpoint: str, keys: list[str]) -> None:
        self.endpoint, self.keys = endpoint, keys

    @functools.cached_property
    def client(self) -> Any:
        import botocore.session

        return botocore.session.get_session().create_client("s3", endpoint_url=self.endpoint)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        return decode(self.client.get_object(Bucket=BUCKET, Key=self.keys[index])["Body"].read())
