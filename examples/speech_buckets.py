"""Batch speech of similar length together, from tar shards with no index and no list of lengths.

    python examples/speech_buckets.py [PATTERN]

PATTERN names shards, such as 's3://bucket/*.tar', that hold NAME.flac and NAME.txt for each
utterance. Without it, a few are generated. Needs soundfile and soxr.
"""

import io
import sys
import tarfile
import tempfile

import numpy as np
import soundfile

import asyncload

RATE, BATCH_SECONDS, STEPS = 16_000, 30, 50
read = asyncload.decoders.audio(sample_rate=RATE, mono=True)


def generate(folder):
    random = np.random.default_rng(0)
    for shard in range(8):
        with tarfile.open(f"{folder}/{shard}.tar", "w") as tar:
            for number, length in enumerate(random.lognormal(0.5, 0.5, 200)):
                tone = 0.5 * np.sin(np.arange(int(length * RATE)) * (number + 10) / 1000)
                soundfile.write(flac := io.BytesIO(), tone, RATE, format="FLAC")
                for ending, body in (("flac", flac.getvalue()), ("txt", b"tone %d" % number)):
                    member = tarfile.TarInfo(f"{shard}-{number}.{ending}")
                    member.size = len(body)
                    tar.addfile(member, io.BytesIO(body))
    return f"{folder}/*.tar"


def milliseconds(utterance):
    """Runs before `decode`, and reads only the file's header."""
    return round(1000 * soundfile.info(io.BytesIO(utterance["flac"])).duration)


def decode(utterance):
    return read(utterance["flac"]), bytes(utterance["txt"]).decode()


def pad(samples):
    waves, texts = zip(*samples, strict=True)
    lengths = np.array([len(wave) for wave in waves])
    return (
        np.stack([np.pad(wave, (0, lengths.max() - len(wave))) for wave in waves]),
        lengths,
        texts,
    )


def main(pattern):
    buckets = asyncload.Buckets(milliseconds, max_total=1000 * BATCH_SECONDS)
    options = {"batch_sampler": buckets, "collate_fn": pad, "shuffle": True, "seed": 0}
    sound = total = 0
    with asyncload.AsyncDataset(asyncload.stream(pattern), decode, steps=STEPS, **options) as train:
        for step, (waves, lengths, _texts) in enumerate(train, 1):
            sound, total = sound + lengths.sum(), total + waves.size
            if step % 10 == 0:
                print(f"step {step}: {len(waves)} utterances of up to {lengths.max() / RATE:.1f} s")
        print(f"{step} steps with {1 - sound / total:.1%} padding")
        print(train.stats())


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else generate(scratch))
