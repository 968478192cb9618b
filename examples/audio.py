"""Pairs of recordings, with a validation set that is ready whenever training turns to it.

    python examples/audio.py [URL]

URL holds noisy/NAME.wav and clean/NAME.wav. Without it, a few pairs are generated.
Needs soundfile and soxr.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

import asyncload

RATE = 16_000
read = asyncload.decoders.audio(sample_rate=RATE)


def generate(folder):
    for index in range(100):
        clean = 0.5 * np.sin(np.arange(RATE) * (index + 10) / 1000)
        for kind, wave in (("clean", clean), ("noisy", clean + np.random.normal(0, 0.05, RATE))):
            Path(folder, kind).mkdir(exist_ok=True)
            soundfile.write(f"{folder}/{kind}/{index:03d}.wav", wave, RATE)
    return folder


def decode(pair):
    """The first second of each recording's first channel."""
    waves = (read(data)[0, :RATE] for data in pair)
    return tuple(np.pad(wave, (0, RATE - len(wave))) for wave in waves)


def main(url):
    pairs = [
        (noisy, asyncload.File("/clean/".join(noisy.url.rsplit("/noisy/", 1))))
        for noisy in asyncload.files(f"{url.rstrip('/')}/noisy/*.wav")
    ]
    held_out = max(1, len(pairs) // 5)
    with (
        asyncload.AsyncDataset(pairs[held_out:], decode, batch_size=4, shuffle=True) as train,
        asyncload.AsyncDataset(pairs[:held_out], decode, batch_size=4) as validation,
    ):
        validation.prefetch()  # later passes ready themselves
        for step, _batch in enumerate(train, 1):
            time.sleep(0.05)  # the training step
            if step % 10 == 0 or step == len(train):
                start = time.perf_counter()
                errors = [(noisy - clean).square().mean().item() for noisy, clean in validation]
                took = time.perf_counter() - start
                print(f"step {step}: validation error {np.mean(errors):.4f} in {took:.3f} s")
        print(validation.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else generate(scratch))
