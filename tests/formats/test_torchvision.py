"""Our decoders beside the real torchvision, which `make test-newest` installs."""

import functools
import os
import weakref

import pytest
import torch
from PIL import Image

import asyncload
from asyncload import decoders
from asyncload.decoders._torchvision import warn_if_torchvision_gets_numpy
from tests.formats.helpers import written

if not os.environ.get("ASYNCLOAD_REQUIRE_TORCHVISION"):
    pytest.importorskip("torchvision")

import torchvision
from torchvision.transforms import v2

ARRAY, TENSOR = decoders.image(), decoders.image(tensor=True)
CROP = v2.CenterCrop(8)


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


class Pipeline:
    def __init__(self, read):
        self.read, self.steps = read, v2.Compose([CROP])

    def __call__(self, data):
        return self.steps(self.read(data))


def helper(data):
    return ARRAY(data)


def closure(read):
    return lambda items: [CROP(read(item)) for item in items]


PAIRED = {
    "as the two arguments": (ARRAY, CROP),
    "globals": (lambda item: (CROP(ARRAY(item[0])), item[1]), None),
    "label as a tensor": (lambda item: (CROP(ARRAY(item[0])), torch.tensor(item[1])), None),
    "closure": (closure(ARRAY), None),
    "object": (Pipeline(ARRAY), None),
    "method": (Pipeline(ARRAY).__call__, None),
    "helper": (lambda data: helper(data), v2.ToImage()),
    "partial": (functools.partial(lambda read, data: read(data), ARRAY), CROP),
    "compose": (torchvision.transforms.Compose([ARRAY, torchvision.transforms.ToTensor()]), None),
    "functional": (ARRAY, lambda x: torchvision.transforms.v2.functional.to_image(x)),
    "made in place": (lambda data: asyncload.decoders.image(8)(data), CROP),
    "video": (decoders.video(), CROP),
    "auto": (decoders.auto(), CROP),
    "inside auto": (decoders.auto(image=ARRAY), CROP),
}
SOUND = {
    "tensors": (TENSOR, CROP),
    "tensors in an object": (Pipeline(TENSOR), None),
    "tensors inside auto": (decoders.auto(image=TENSOR), CROP),
    "tensors made in place": (lambda data: decoders.image(8, tensor=True)(data), CROP),
    "converted": (lambda data: torch.from_numpy(ARRAY(data)), CROP),
    "converted in compose": (ARRAY, v2.Compose([torch.from_numpy, CROP])),
    "dead proxy": (closure(weakref.proxy(Pipeline(TENSOR))), None),
    "no torchvision": (ARRAY, None),
    "no decoder of ours": (Image.open, CROP),
}


@pytest.mark.parametrize("name", [*PAIRED, *SOUND])
def test_numpy_pictures_beside_torchvision_are_reported(name, caplog):
    warn_if_torchvision_gets_numpy(*(PAIRED | SOUND)[name])
    assert ("tensor=True" in caplog.text) == (name in PAIRED)


def test_a_dataset_gives_the_warning(caplog):
    asyncload.AsyncDataset(["a.jpg"], ARRAY, transform=CROP).close()
    assert "tensor=True" in caplog.text
