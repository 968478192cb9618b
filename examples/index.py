"""Clips of many lengths, batched by total length, with no slow start however many there are.

    python examples/index.py [URL]
    torchrun --nproc-per-node 2 examples/index.py URL

URL is a CSV or Parquet manifest with the columns `path` (an .npy of shape [length, ...]) and
`length`. Without it, a few clips are generated. Needs pyarrow.
"""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np

import asyncload


def generate(folder):
    rows = ["path,length"]
    for index, length in enumerate(np.random.default_rng(0).integers(50, 1000, 1000)):
        np.save(f"{folder}/{index}.npy", np.ones((length, 8), np.float32))
        rows.append(f"{index}.npy,{length}")
    Path(folder, "clips.csv").write_text("\n".join(rows))
    return f"{folder}/clips.csv"


def decode(row):
    return np.load(io.BytesIO(row["path"]))


def main(url):
    clips = asyncload.manifest(url)
    with asyncload.AsyncDataset(
        clips,
        decode,
        batch_sampler=asyncload.LengthBatches(clips.column("length"), max_total=8000),
        collate_fn=asyncload.pad_collate,
        shuffle=True,
    ) as train:
        for epoch in range(2):
            real = padded = 0
            for features, lengths in train:
                real += lengths.sum().item()
                padded += features.shape[0] * features.shape[1]
            print(f"epoch {epoch}: {len(train)} batches, {1 - real / padded:.1%} padding")
        print(train.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else generate(scratch))
