"""What version 0.1.0 pickled still loads, whatever has been renamed since."""

import pickle
import pickletools
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from asyncload import File
from asyncload._sources.file import fill
from asyncload._sources.source import table_of
from tests.formats.helpers import written


@pytest.fixture(scope="module")
def old():
    return pickle.loads((Path(__file__).parent / "pickles-v1.bin").read_bytes())


def test_sources_keep_their_items_and_fingerprints(old):
    assert old["objects"][0] == (File("a"), Fraction(1, 2))
    assert old["manifest"][0]["Label"] == 1 and old["zips"][0]["__key__"] == "a"
    assert fill(old["rows"][2], [np.ones(4, "<f4").tobytes()]).tolist() == [1] * 4
    for name, fingerprint in old["fingerprints"].items():
        assert table_of(old[name]).fingerprint() == fingerprint


def test_items_pickle_under_the_same_names(old):
    """An item's pickle is its key in the cache of decoded samples."""

    def names(data):
        return {argument for _, argument, _ in pickletools.genops(data) if type(argument) is str}

    for name, data in old["pickled items"].items():
        assert names(pickle.dumps(old[name], 5)) == names(data)


def test_decoders_take_the_defaults_of_later_options(old):
    image, audio, video, *_ = old["decoders"]
    assert image(written(Image.new("L", (9, 9)).save, "PNG")).shape == (3, 4, 4)
    assert (image.flip, audio.mono, audio.tensor, video.tensor) == (False,) * 4
