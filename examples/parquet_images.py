"""Train a classifier straight from Parquet shards, as Hugging Face's `datasets` writes them.

    python examples/parquet_images.py [PATTERN]

PATTERN names shards with the columns `image` and `label`, such as
'hf://datasets/owner/name/data/train-*.parquet'. Without it, `datasets` writes a few.
"""

import sys
import tempfile

import torch
from torch import nn

import asyncload

COLOURS = ["red", "green", "blue", "gold"]


def generate(folder):
    import datasets
    from PIL import Image

    for label, colour in enumerate(COLOURS):  # sorted by class, as many datasets are
        images = [Image.new("RGB", (64 + number, 64), colour) for number in range(64)]
        shard = datasets.Dataset.from_dict({"image": images, "label": [label] * len(images)})
        shard.to_parquet(f"{folder}/train-{label}.parquet", batch_size=16)
    return f"{folder}/train-*.parquet"


def main(pattern):
    rows = asyncload.records(pattern, columns=["image", "label"])
    classes = 1 + int(rows.column("label").max())  # fetches that column alone
    decode = asyncload.decoders.auto(image=asyncload.decoders.image(32, crop="random"))
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005)
    with asyncload.AsyncDataset(rows, decode, batch_size=32, shuffle=True) as train:
        for epoch in range(3):
            right = 0
            for batch in train:
                scores = model(batch["image"] / 255)
                optimizer.zero_grad()
                nn.functional.cross_entropy(scores, batch["label"]).backward()
                optimizer.step()
                right += int((scores.argmax(1) == batch["label"]).sum())
            print(f"epoch {epoch}: {right} of {len(rows)} right")
        print(train.stats())


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else generate(scratch))
