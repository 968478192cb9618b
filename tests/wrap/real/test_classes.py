"""Public Dataset classes, on the mount and from S3, with no option of ours."""

import collections
import contextlib
import functools
import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, StackDataset

import asyncload
from tests.frameworks.launch import ids, launch, reports, write_samples

pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries' own
COUNT = 48
NAMES = [f"{'ab'[n % 2]}/{n}.png" for n in range(COUNT)]


def write_images(folder, names, *, alike=False):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(0 if alike else number).integers(0, 256, (48, 48, 3), "u1")
        Image.fromarray(pixels).save(folder / name)


def write_volumes(folder, names, *, alike=False):
    import nibabel

    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        voxels = np.random.default_rng(0 if alike else number).random((12, 12, 12), np.float32)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), folder / volume_name(number, name))


def volume_name(number, name):
    return name.replace(".png", ".nii.gz" if number % 3 else ".nii")


def image_folder(root, augment):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(32), v2.ColorJitter(0.5, 0.5)] if augment else [v2.Resize(32)]
    return ImageFolder(root, v2.Compose([*steps, v2.ToImage(), v2.ToDtype(torch.float32, True)]))


def decode_image(root, augment):
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    steps = v2.Compose([v2.RandomResizedCrop(32), v2.ColorJitter(0.5, 0.5)]) if augment else None
    return ImageFolder(root, steps, loader=decode_image)


def albumentations(root, augment):
    import albumentations as A
    import cv2

    class Photos(torch.utils.data.Dataset):
        def __init__(self):
            self.paths = [os.path.join(root, name) for name in NAMES]
            random = [A.RandomResizedCrop((32, 32)), A.OneOf([A.GaussNoise(), A.Rotate()], p=1)]
            self.transform = A.Compose(random if augment else [A.Resize(32, 32)])

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            image = cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)
            return self.transform(image=image)["image"], index

    return Photos()


def monai(root, augment):
    from monai import data, transforms

    steps = [transforms.LoadImaged("image", ensure_channel_first=True)]
    if augment:
        steps += [transforms.RandFlipd("image", 0.5), transforms.RandGaussianNoised("image", 1)]
    items = [{"image": f"{root}/{volume_name(*each)}"} for each in enumerate(NAMES)]
    return data.Dataset(items, transforms.Compose(steps))


def timm(root, augment):
    from timm.data import ImageDataset, create_transform

    policy = {"is_training": True, "auto_augment": "rand-m9-mstd0.5", "re_prob": 0.5}
    return ImageDataset(root, transform=create_transform(32, **policy if augment else {}))


def hugging_face(root, augment):
    import datasets
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(32), v2.ColorJitter(0.5, 0.5)] if augment else []
    transform = v2.Compose([*steps, v2.PILToTensor()])
    rows = datasets.Dataset.from_dict({"image": [f"{root}/{name}" for name in NAMES]})
    rows = rows.cast_column("image", datasets.Image())
    return rows.with_transform(lambda batch: {"image": list(map(transform, batch["image"]))})


def pair(build, root):
    """The second's files are all alike, so its samples differ only by their draws."""
    return StackDataset(build(f"{root}/plain", False), build(f"{root}/alike", True))


@contextlib.contextmanager
def slowed(s3):
    """Once the dataset is built, make reads last long enough to be seen side by side."""
    s3.set(latency_ms=150)
    s3.reset()
    yield
    s3.set(latency_ms=0)


def images_of(batch):
    images = batch["image"] if isinstance(batch, dict) else batch[0]
    return [image.numpy().tobytes() for image in images]


@pytest.mark.parametrize(
    "build", [image_folder, decode_image, albumentations, monai, timm, hugging_face]
)
def test_batches_equal_dataloaders_and_draws_are_distinct_and_reproducible(
    build, places, s3, capfd
):
    local, mounted, bucket = places
    write = write_volumes if build is monai else write_images
    write(local / "plain", NAMES)
    write(local / "alike", NAMES, alike=True)
    expected = list(DataLoader(build(f"{local}/plain", False), 2))
    draws = []
    for dataset in (pair(build, mounted), functools.partial(pair, build, bucket)):
        with asyncload.wrap(dataset, 2, seed=0) as wrapped, slowed(s3):
            plain, augmented = zip(*wrapped, *wrapped, strict=True)
            assert wrapped.stats().bytes_read > 0 and not wrapped.errors
        torch.testing.assert_close(list(plain), expected * 2, rtol=0, atol=0)
        draws.append([image for batch in augmented for image in images_of(batch)])
    assert draws[0] == draws[1]
    assert len(set(draws[0])) == 2 * COUNT
    assert s3.stats()["peak_in_flight"] >= 16
    assert "Traceback" not in capfd.readouterr().err


def test_nibabel_on_a_plain_file_with_no_workers(places):
    import nibabel

    write_volumes(places[0], NAMES[:1])
    paths = [f"{root}/a/0.nii" for root in places]
    with asyncload.wrap(
        paths, None, num_workers=0, transform=lambda p: nibabel.load(p).get_fdata()
    ) as volumes:
        first, *others = volumes
    assert all(torch.equal(first, other) for other in others)


def yolo(root, augment):
    """Each image's class is its number, so a mosaic's classes tell which images are in it."""
    from ultralytics.cfg import get_cfg
    from ultralytics.data import YOLODataset

    return YOLODataset(
        img_path=f"{root}/images",
        imgsz=64,
        augment=augment,
        hyp=get_cfg(overrides={"scale": 0.0, "translate": 0.0}),
        batch_size=16,
        data={"names": {n: str(n) for n in range(192)}, "nc": 192, "channels": 3},
    )


def test_yolo(places, s3):
    from ultralytics.data import YOLODataset

    local, mounted, bucket = places
    write_images(local / "images", [f"{n:03}.png" for n in range(192)])
    (local / "labels").mkdir()
    for n in range(192):
        (local / f"labels/{n:03}.txt").write_text(f"{n} 0.5 0.5 1.0 1.0\n")

    def collate(samples):
        plain, mosaics = zip(*samples, strict=True)
        batch = YOLODataset.collate_fn(plain)
        partners = [set(m["cls"].flatten().tolist()) for m in mosaics]
        return {name: batch[name] for name in ("img", "cls", "bboxes")}, partners

    def build(root):
        return StackDataset(yolo(root, False), yolo(root, True))

    def run(loader):
        plain, partners = zip(*loader, strict=True)
        slots = collections.Counter(n for batch in partners for mosaic in batch for n in mosaic)
        return plain, sum(count for _, count in slots.most_common(2)) / slots.total()

    options = {"batch_size": 16, "num_workers": 2, "collate_fn": collate}
    torch.manual_seed(0)
    expected, share = run(DataLoader(build(local), multiprocessing_context="fork", **options))
    for dataset in (build(mounted), lambda: build(bucket)):
        with asyncload.wrap(dataset, **options) as wrapped, slowed(s3):
            plain, ours = run(wrapped)
        torch.testing.assert_close(plain, expected, rtol=0, atol=0)
        print(f"the two commonest images fill {ours:.1%} of slots; under DataLoader {share:.1%}")
        assert ours < 2 * share
    assert s3.stats()["peak_in_flight"] >= 16


def test_lightning_on_two_ranks_with_a_weighted_sampler(places, tmp_path):
    local, mounted, bucket = places
    write_samples(local)
    launch("lightning_weighted", tmp_path, mounted, bucket, ranks=2)
    for place in range(2):
        split = reports(tmp_path, f"sampler-{place}")
        assert len(split[0]) == len(split[1]) == 2 * 4
        epochs = [ids(split, epoch) for epoch in range(2)]
        assert [len(set(epoch)) for epoch in epochs] == [32, 32] and epochs[0] != epochs[1]
