"""The user's side of each workload, the same for every loader. This module imports no torch.

A decode function takes `(bytes, index)` and returns `(array, index)`, so that each delivered
sample can be checked against its file.
"""

import functools
import io
import time

import numpy as np

SLEEP = 0.02
AUDIO_CPU = 0.02
PICTURE_BYTES = 224 * 224 * 3


def raw(item):
    return np.frombuffer(item[0], np.uint8).copy(), item[1]


def digit(item):
    return raw(item)[0][: 28 * 28].reshape(28, 28), item[1]


def patch(item):
    """A corner of a volume, as 3D U-Net trains on. The rest is not copied."""
    head = io.BytesIO(bytes(memoryview(item[0])[:128]))
    np.lib.format.read_magic(head)
    shape, _, dtype = np.lib.format.read_array_header_1_0(head)
    volume = np.frombuffer(item[0], dtype, offset=head.tell()).reshape(shape)
    return volume[:, :128, :128].copy(), item[1]


def picture_sized(item):
    return np.resize(raw(item)[0], PICTURE_BYTES), item[1]


def sleeping(item):
    time.sleep(SLEEP)
    return raw(item)


def load_image(file):
    from PIL import Image

    return np.array(Image.open(file).convert("RGB").resize((224, 224), Image.BILINEAR))


def pillow(item):
    return load_image(io.BytesIO(item[0])), item[1]


def load_pair(files):
    """An image, with its mask as a fourth channel."""
    from PIL import Image

    image = load_image(files[0])
    return np.dstack([image, np.array(Image.open(files[1]).resize((224, 224), Image.NEAREST))])


def pair(item):
    return load_pair([io.BytesIO(data) for data in item[0]]), item[1]


@functools.cache
def _our_decoder():
    from asyncload import decoders

    return decoders.image(size=224)


def turbo(item):
    return _our_decoder()(bytes(item[0])), item[1]


def _frames(files):
    from PIL import Image

    return np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])


def clip(item):
    return _frames(map(io.BytesIO, item[0])), item[1]


def audio(item):
    """Read a noisy and a clean recording, then spend the rest of 20 ms of CPU on spectra."""
    deadline = time.thread_time() + AUDIO_CPU
    pair = np.stack([np.frombuffer(data, np.int16, offset=44) for data in item[0]])
    while time.thread_time() < deadline:
        np.fft.rfft(pair[:, :4096])
    return pair, item[1]


def features(row):
    return np.load(io.BytesIO(row["path"]))


class PathDataset:
    """A map-style dataset as people write them: it opens its own files, one after another."""

    def __init__(self, paths, decode):
        self.paths = paths
        self.load = {
            "pillow": load_image,
            "pair": load_pair,
            "clip": _frames,
            "raw": _bytes,
        }[decode]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index]), index


def _bytes(path):
    with open(path, "rb") as file:
        return np.frombuffer(file.read(), np.uint8).copy()
