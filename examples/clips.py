"""Video clips stored as JPEG frames, with no wait at the start of later epochs.

    python examples/clips.py [URL]

URL holds a folder of .jpg frames for each clip. Without it, a few clips are generated.
Only the frames drawn for an epoch are fetched, and all of a clip's frames at once.
"""

import io
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import asyncload

FRAMES = 8


def generate(folder):
    for clip, frame in itertools.product(range(24), range(32)):
        (path := Path(folder, f"{clip:03d}/{frame:03d}.jpg")).parent.mkdir(exist_ok=True)
        Image.new("RGB", (160, 120), (clip * 10, frame * 8, 0)).save(path)
    return folder


def draw_frames(frames):
    chosen = sorted(random.choices(range(len(frames)), k=FRAMES))
    return [frames[index] for index in chosen]


def decode(frames):
    images = (Image.open(io.BytesIO(frame)).convert("RGB").resize((112, 112)) for frame in frames)
    return np.stack([np.asarray(image) for image in images])


def main(url):
    frames = asyncload.files(f"{url.rstrip('/')}/**/*.jpg")
    by_folder = itertools.groupby(frames, lambda frame: frame.url.rpartition("/")[0])
    clips = asyncload.Source([list(clip) for _, clip in by_folder]).map(draw_frames)
    with asyncload.AsyncDataset(clips, decode, batch_size=4, shuffle=True) as train:
        for epoch in range(3):
            start = time.perf_counter()
            for step, batch in enumerate(train):
                if step == 0:
                    waited = time.perf_counter() - start
                    print(f"epoch {epoch}: {list(batch.shape)} after {waited:.3f} s")
                time.sleep(0.05)  # the training step
        print(train.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else generate(scratch))
