"""Datasets written in the usual ways, with no thought of asyncload. Each writes its own files."""

import io
import os
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

COUNT = 14


def pixels(seed):
    return np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)


def save_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(seed)).save(path)


class ImageFolder(Dataset):
    @staticmethod
    def write(root):
        for i in range(COUNT):
            suffix = ("jpg", "png", "bmp", "tiff")[i % 4]
            save_image(root / ("cat", "dog")[i % 2] / f"{i:02}.{suffix}", i)

    def __init__(self, root):
        self.classes = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())
        self.samples = [
            (os.path.join(folder, name), label)
            for label, kind in enumerate(self.classes)
            for folder, _, names in sorted(os.walk(os.path.join(root, kind), followlinks=True))
            for name in sorted(names)
        ]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, self.label = self.samples[index]
        with Image.open(path) as image:
            return torch.from_numpy(np.array(image.convert("RGB"))), self.label


class Sized(Dataset):
    def __init__(self, root):
        self.root = Path(root)

    def __len__(self):
        return COUNT


class Frames(Sized):
    @staticmethod
    def write(root):
        for i in range(COUNT * 3):
            save_image(root / str(i // 3) / f"{i % 3}.jpg", i)

    def __getitem__(self, index):
        self.frames = []
        for name in os.listdir(self.root / str(index)):
            with Image.open(self.root / str(index) / name) as image:
                self.frames.append(np.array(image))
        return np.stack(self.frames)


class Points(Sized):
    @staticmethod
    def write(root):
        for i in range(COUNT):
            save_image(root / f"{i}.png", i)
            np.savez_compressed(root / f"{i}.npz", points=pixels(i) / 2)
            torch.save(torch.tensor([i, -i]), root / f"{i}.pt")

    def __getitem__(self, index):
        with (
            Image.open(self.root / f"{index}.png") as image,
            np.load(self.root / f"{index}.npz") as arrays,
        ):
            pose = torch.load(self.root / f"{index}.pt")
            return {"image": np.array(image), "points": arrays["points"], "pose": pose}


class Clips(Sized):
    @staticmethod
    def write(root):
        for i in range(COUNT):
            np.save(root / f"{i}.npy", np.arange(i + 1, dtype=np.float32))

    def __init__(self, root):
        self.table = pd.DataFrame({"path": [f"{root}/{i}.npy" for i in range(COUNT)]})

    def __getitem__(self, index):
        return torch.from_numpy(np.load(self.table.iloc[index]["path"]))


def pad(clips):
    return torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), [len(c) for c in clips]


class Buckets:
    def __iter__(self):
        return iter([[13, 2], [0, 1, 3, 4, 5], [12], [6, 7, 8, 9, 10, 11]])

    def __len__(self):
        return 4


class Tar(Sized):
    @staticmethod
    def write(root):
        with tarfile.open(root / "all.tar", "w") as archive:
            for i in range(COUNT):
                member = tarfile.TarInfo(str(i))
                member.size = 20_000
                archive.addfile(member, io.BytesIO(bytes([i]) * member.size))

    def __init__(self, root):
        self.archive = tarfile.open(f"{root}/all.tar")  # noqa: SIM115

    def __getitem__(self, index):
        return np.frombuffer(self.archive.extractfile(str(index)).read(), np.uint8).copy()


class Zip(Sized):
    @staticmethod
    def write(root):
        with zipfile.ZipFile(root / "all.zip", "w") as archive:
            for i in range(COUNT):
                archive.writestr(str(i), bytes([i]) * 20_000)

    def __init__(self, root):
        self.archive = zipfile.ZipFile(f"{root}/all.zip")

    def __getitem__(self, index):
        return np.frombuffer(self.archive.read(str(index)), np.uint8).copy()


class LazyH5(Sized):
    file = None

    @staticmethod
    def write(root):
        with h5py.File(root / "all.h5", "w") as file:
            file["x"] = np.arange(COUNT * 5).reshape(COUNT, 5)

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.root / "all.h5", "r")
        return self.file["x"][index]


class Memmap(Sized):
    @staticmethod
    def write(root):
        np.save(root / "all.npy", np.arange(COUNT * 5.0).reshape(COUNT, 5))

    def __init__(self, root):
        self.rows = np.load(f"{root}/all.npy", mmap_mode="r")

    def __getitem__(self, index):
        return np.array(self.rows[index])


class Tensors(TensorDataset):
    @staticmethod
    def write(root):
        pass

    def __init__(self, root):
        super().__init__(torch.arange(COUNT * 2.0).reshape(COUNT, 2), torch.arange(COUNT))


class Nested(Subset):
    write = staticmethod(ImageFolder.write)

    def __init__(self, root):
        parts = [ImageFolder(root), Subset(ImageFolder(root), [5, 3, 1])]
        super().__init__(ConcatDataset(parts), range(COUNT + 2, 2, -1))


class Together(Dataset):
    """Several datasets behind one loader, since each start of a worker imports torch."""

    def __init__(self, kinds, root):
        self.parts = {kind.__name__: kind(f"{root}/{kind.__name__}") for kind in kinds}

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return {name: part[index] for name, part in self.parts.items()}
