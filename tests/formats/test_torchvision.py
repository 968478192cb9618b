"""Our decoders beside the real torchvision, which `make test-newest` installs."""

import os
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import asyncload
from asyncload import decoders
from tests.formats.helpers import written

if not os.environ.get("ASYNCLOAD_REQUIRE_TORCHVISION"):
    pytest.importorskip("torchvision")

import torchvision
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

ARRAY, TENSOR = decoders.image(), decoders.image(tensor=True)
CROP = v2.CenterCrop(8)
PNG = written(Image.radial_gradient("L").resize((30, 20)).save, "PNG")


def test_transforms_work_on_tensors():
    picture = Image.radial_gradient("L").resize((30, 20)).convert("RGB")
    steps = v2.Compose([v2.ToImage(), CROP, v2.ToDtype(torch.float32, scale=True)])
    assert torch.equal(steps(TENSOR(written(picture.save, "PNG"))), steps(picture))


def test_image_folders_agree(tmp_path):
    for name in "b/1.png", "a/x/2.png", "a/3.png":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1)).save(tmp_path / name)
    ours, theirs = asyncload.image_folder(tmp_path), torchvision.datasets.ImageFolder(tmp_path)
    assert [(file.url, label) for file, label in ours] == theirs.samples
    assert (ours.classes, ours.targets) == (theirs.classes, theirs.targets)


MISTAKES = {
    "a transform": CROP,
    "composed": v2.Compose([v2.RandomApply([v2.RandomHorizontalFlip(1)], 1)]),
    "to image": v2.ToImage(),
    "to image, as a function": v2.functional.to_image,
    "to tensor": transforms.ToTensor(),
    "to tensor, as a function": transforms.functional.to_tensor,
    "in a sample": lambda x: CROP({"image": x, "label": torch.ones(1)}),
    "after arithmetic": lambda x: CROP(x.astype(np.float32) / 255),
    "after slicing": lambda x: CROP(x[:, 2:, ::-1]),
    "as a video": lambda x: CROP(x[None]),
    "after pickling": lambda x: CROP(pickle.loads(pickle.dumps(x))),
}
CONVERSIONS = {
    "from numpy": lambda x: CROP(torch.from_numpy(x)),
    "composed": v2.Compose([torch.from_numpy, CROP]),
    "in a lambda": v2.Compose([v2.Lambda(torch.from_numpy), CROP]),
    "a tv tensor": lambda x: CROP(tv_tensors.Image(x)),
    "channels last": lambda x: CROP(v2.ToImage()(x.transpose(1, 2, 0))),
    "through Pillow": lambda x: CROP(v2.ToImage()(Image.fromarray(np.moveaxis(x, 0, 2)))),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_transform_that_would_mishandle_a_decoders_array_fails(name):
    with pytest.raises(TypeError, match="tensor=True"):
        MISTAKES[name](ARRAY(PNG))


@pytest.mark.parametrize("name", CONVERSIONS)
def test_an_array_that_is_converted_first_is_transformed(name):
    assert torch.equal(CONVERSIONS[name](ARRAY(PNG)), CROP(TENSOR(PNG)))


def test_the_mistake_stops_a_dataset_even_if_its_samples_were_cached(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    files, options = [tmp_path / "a.png"], {"cache_dir": tmp_path / "cache", "cache_decoded": "v1"}
    with asyncload.AsyncDataset(files, ARRAY, num_workers=0, **options) as train:
        assert torch.equal(next(iter(train))[0], TENSOR(PNG))
    with (
        asyncload.AsyncDataset(files, ARRAY, transform=CROP, num_workers=1, **options) as train,
        pytest.raises(asyncload.AsyncloadError, match="tensor=True"),
    ):
        next(iter(train))
