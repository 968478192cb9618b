"""Draw fresh points from big compressed clouds each epoch, but fetch and inflate each only once.

    python examples/points.py [URL [CACHE_DIR]]

URL holds NAME.jpg beside NAME.npz, whose array `points` has a row for each point. Without it, a
few pairs are generated. Without CACHE_DIR, the cache lasts for this run.
"""

import io
import sys
import tempfile
import time

import numpy as np
from PIL import Image

import asyncload


def generate(folder):
    for index in range(32):
        Image.new("RGB", (320, 240), (index * 8, 0, 0)).save(f"{folder}/{index:02d}.jpg")
        points = np.random.randint(64, size=(50_000, 3)).astype(np.float32)
        np.savez_compressed(f"{folder}/{index:02d}.npz", points=points)
    return folder


def decode(item):
    """Runs once a sample, and its result is cached. Change the label below when it changes."""
    image = Image.open(io.BytesIO(item["image"])).convert("RGB").resize((224, 224))
    return {"image": np.array(image), "points": np.load(io.BytesIO(item["cloud"]))["points"]}


def draw_points(sample):
    """Runs every epoch, on arrays mapped from the cache."""
    points = sample["points"]
    return {**sample, "points": points[np.random.randint(len(points), size=2048)]}


def main(url, cache_dir):
    items = [
        {"cloud": cloud, "image": asyncload.File(cloud.url.removesuffix(".npz") + ".jpg")}
        for cloud in asyncload.files(f"{url.rstrip('/')}/**/*.npz")
    ]
    with asyncload.AsyncDataset(
        items,
        decode,
        transform=draw_points,
        batch_size=8,
        shuffle=True,
        cache_dir=cache_dir,
        cache_decoded="v1",
    ) as train:
        for epoch in range(3):
            start = time.perf_counter()
            samples = sum(len(batch["points"]) for batch in train)
            print(f"epoch {epoch}: {samples} samples in {time.perf_counter() - start:.2f} s")
        print(train.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        url = sys.argv[1] if sys.argv[1:] else generate(scratch)
        main(url, sys.argv[2] if sys.argv[2:] else cache)
