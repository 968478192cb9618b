"""Train with heavy augmentation that runs on a Ray cluster, as well as on this machine.

    python examples/cluster.py [URL]

It joins the cluster that this machine is part of, or the one in RAY_ADDRESS, and needs four free
CPUs there. URL has a folder of images for each class, which every node can read. Without it, a few
are generated, which only nodes on this machine can see.
"""

import io
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import ray
import torch
from PIL import Image, ImageFilter
from torch import nn

import asyncload
from asyncload.integrations import RayWorkers


def generate(folder):
    for name, colour in ("red", (200, 40, 40)), ("blue", (40, 40, 200)):
        Path(folder, name).mkdir()
        for number in range(64):
            noise = Image.effect_noise((320, 240), 60).convert("RGB")
            image = Image.blend(noise, Image.new("RGB", noise.size, colour), 0.5)
            image.save(f"{folder}/{name}/{number}.jpg")
    return folder


def augment(item):
    """Returns uint8, which is a quarter of what floats would send over the network."""
    data, label = item
    image = Image.open(io.BytesIO(data)).convert("RGB")
    image = image.rotate(random.uniform(-30, 30), Image.BICUBIC)
    image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 2)))
    return np.array(image.resize((64, 64))), label


def main(url):
    images = asyncload.image_folder(url)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64 * 64 * 3, len(images.classes)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    workers = RayWorkers(actors=2, cpus_each=2)
    with asyncload.AsyncDataset(
        images, augment, batch_size=32, shuffle=True, decode_on=workers
    ) as train:
        for epoch in range(3):
            for pixels, labels in train:
                loss = nn.functional.cross_entropy(model(pixels / 255 - 0.5), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch}: loss {loss.item():.3f}")
        print(train.stats())


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    ray.init(address="auto")
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else generate(scratch))
