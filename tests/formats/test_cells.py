"""The Hub's cells, against what the real `datasets` makes of them, and masks."""

import io
import pickle
import random
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from PIL import Image

import asyncload
from asyncload import DecodeError, decoders
from asyncload.decoders import _image
from tests.formats.helpers import written
from tests.lazy.media import RATE, recording, shades, sweep

CLASSES = np.random.default_rng(0).integers(0, 2, (8, 12), "u1").repeat(16, 0).repeat(16, 1)
VOC, CITYSCAPES = [0, 0, 0, 128, 0, 0], [128, 64, 128, 244, 35, 232]


@pytest.fixture
def datasets():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("datasets")


def cell(data, path=None):
    return {"bytes": data, "path": path}


def photo(form="JPEG", orientation=1):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = np.stack([CLASSES * 255, CLASSES * 200, CLASSES * 100], axis=2)
    return written(Image.fromarray(pixels).save, form, exif=exif)


def mask(palette):
    picture = Image.fromarray(CLASSES).convert("P")
    picture.putpalette(palette)
    return written(picture.save, "PNG")


def through_records(path, columns, features=None):
    """The one row of a shard, as a worker gets it."""
    table = pa.table({name: [value] for name, value in columns.items()})
    if features:
        table = table.cast(features.arrow_schema)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as out:
            out.write_table(table)
    return pickle.loads(pickle.dumps(asyncload.records(path)[0]))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_in_a_cell_is_turned_as_datasets_turns_it(form, orientation, datasets):
    value = cell(photo(form, orientation))
    expected = np.asarray(datasets.Image().decode_example(value)).transpose(2, 0, 1)
    image = decoders.image()
    for found in (
        image(value),
        decoders.auto()({"x": value})["x"],
        decoders.auto(image=lambda data: image(data))({"x": value})["x"],
    ):
        np.testing.assert_allclose(found, expected, atol=3)


def test_a_photo_in_a_hub_cell_matches_its_boxes(tmp_path):
    table = pa.table({"image": [cell(photo("JPEG", 6), "a.jpg")], "box": [[0, 150, 128, 192]]})
    pq.write_table(table, path := tmp_path / "0.parquet")
    with asyncload.AsyncDataset(asyncload.records(path), decoders.auto(), num_workers=1) as train:
        assert next(iter(train))["image"].shape == (1, 3, 192, 128)
    assert decoders.image()(photo("JPEG", 6)).shape == (3, 128, 192)  # as Pillow gives a file


@pytest.mark.parametrize("name", ["0.parquet", "0.arrow"])
def test_cells_are_decoded_by_their_columns_features(name, tmp_path, datasets):
    film = cell(recording("mp4", "aac", sweep(1), shades(10)), "a.mp4")
    stereo = cell(written(soundfile.write, np.zeros((8000, 2)), 8000, format="WAV"), "a.txt")
    columns = {
        "speech": (film, datasets.Audio(sampling_rate=16000)),
        "clip": (film, datasets.Video()),
        "one": (stereo, datasets.Audio(num_channels=1)),
        "grey": (cell(photo()), datasets.Image(mode="L")),
        "raw": (cell(photo()), datasets.Image(decode=False)),
        "turns": (
            [{"said": None}, {"said": film}],
            datasets.List({"said": datasets.Audio(stream_index=1)}),
        ),
    }
    features = datasets.Features({name: feature for name, (_, feature) in columns.items()})
    values = {name: value for name, (value, _) in columns.items()}
    row = through_records(tmp_path / name, values, features)
    assert row == values

    found = decoders.auto()(row)
    assert np.array_equal(found["speech"], decoders.audio(16000)(film["bytes"]))
    assert np.array_equal(found["turns"][1]["said"], decoders.audio()(film["bytes"]))
    assert (found["clip"].shape, found["one"].shape) == ((10, 3, 32, 48), (1, 8000))
    assert (found["grey"] == np.asarray(features["grey"].decode_example(values["grey"]))).all()
    assert found["raw"] == values["raw"] and found["turns"][0] == {"said": None}

    chosen = decoders.auto(audio=decoders.audio(8000, mono=True), image=decoders.image(4))(row)
    assert len(chosen["speech"]) == pytest.approx(8000, abs=200)
    assert chosen["raw"].shape == (3, 4, 4)
    assert decoders.audio()(row["speech"], offset=0.5, duration=0.25).shape == (1, 4000)


def test_a_feature_that_names_no_such_stream_is_an_error(tmp_path, datasets):
    film = cell(recording("mp4", "aac", sweep(1), shades(10)))
    features = datasets.Features(x=datasets.Video(stream_index=1))
    with pytest.raises(DecodeError, match="no video stream with stream_index 1"):
        decoders.auto()(through_records(tmp_path / "0.parquet", {"x": film}, features))


@pytest.mark.parametrize("column", ["audio", "x"])
@pytest.mark.parametrize("path", ["a.{}", None])
@pytest.mark.parametrize(
    ("ending", "container", "codec"), [("webm", "webm", "libopus"), ("m4a", "ipod", "aac")]
)
def test_a_cell_of_sound_with_no_feature_goes_to_the_audio_decoder(
    tmp_path, ending, container, codec, path, column
):
    value = cell(recording(container, codec, sweep(1)), path and path.format(ending))
    row = through_records(tmp_path / "0.parquet", {column: value})
    found = decoders.auto(audio=decoders.audio(mono=True))(row)[column]
    assert found.shape == (pytest.approx(RATE, abs=1024),)
    with pytest.raises(DecodeError, match="no video stream"):
        decoders.auto()({"video": cell(value["bytes"], "a.mp4")})


# Masks.


@pytest.mark.parametrize("crop", [None, "center", "random"])
@pytest.mark.parametrize(("form", "size"), [("PNG", 64), ("JPEG", (20, 30))])
def test_an_image_and_its_mask_get_one_crop_and_flip(form, size, crop):
    decode = decoders.image(size, crop, flip=True)
    for seed in range(8):
        random.seed(seed)
        image, labels = decode(photo(form), mask=mask(VOC))
        assert labels.shape == image.shape[1:] and set(np.unique(labels)) <= {0, 1}
        assert ((image[0] > 127) == labels).mean() > (0.95 if size == 64 else 0.85)
        random.seed(seed)
        assert np.array_equal(image, decode(photo(form)))


@pytest.mark.parametrize(
    ("values", "mode", "form"),
    [
        (CLASSES * 255, "L", "PNG"),
        (CLASSES * 7, "RGB", "PNG"),
        (CLASSES * 7, "LA", "PNG"),
        (CLASSES.astype(bool), "1", "PNG"),
        (CLASSES.astype("u2") * 40000, None, "PNG"),
        (CLASSES.astype("i4") * 70000 - 1, None, "TIFF"),
    ],
)
def test_a_masks_numbers_are_as_they_were_stored(values, mode, form):
    picture = Image.fromarray(values)
    data = written((picture.convert(mode) if mode else picture).save, form)
    _, labels = decoders.image(tensor=True)(photo(), mask=io.BytesIO(data))
    assert labels.dtype == (torch.uint8 if mode else torch.int32)
    assert np.array_equal(labels.numpy(), values)


def test_a_mask_in_a_cell_is_turned_by_its_own_tag():
    upright = written(Image.fromarray(np.rot90(CLASSES, -1)).save, "PNG")
    image, labels = decoders.image()(cell(photo("PNG", 6)), mask=cell(upright))
    assert np.array_equal(image[0] > 127, labels)
    with pytest.raises(DecodeError, match="192x128 pixels, but its mask is 128x192"):
        decoders.image(8)(photo("PNG", 6), mask=upright)


def test_a_mask_of_colours_is_refused():
    with pytest.raises(DecodeError, match="holds colours"):
        decoders.image()(photo(), mask=photo("PNG"))


def test_auto_does_not_blend_or_move_the_classes_of_a_grey_mask():
    sample = {"image": cell(photo()), "label": cell(written(Image.fromarray(CLASSES).save, "PNG"))}
    assert (decoders.auto()(sample)["label"] == CLASSES).all()
    for image in decoders.image(8), decoders.image(flip=True):
        with pytest.raises(DecodeError, match=r"'label'.*may be a mask"):
            decoders.auto(image=image)(sample)
        assert decoders.auto(image=image, label=image)(sample)["label"].ndim == 3


def test_a_palette_mask_does_not_turn_into_colours_unnoticed(caplog):
    _image._warn_palette.cache_clear()
    with pytest.raises(DecodeError, match="mask=mask"):
        decoders.image()(mask(VOC))
    for sample in (
        {"jpg": photo(), "seg.png": mask(CITYSCAPES)},
        {"image": cell(photo()), "label": cell(mask(CITYSCAPES))},
    ):
        with pytest.raises(DecodeError, match=r"may be a mask.*mask=mask.*auto\("):
            decoders.auto(image=decoders.image(8))(sample)
    assert decoders.auto(image=len)(sample)["label"] == len(mask(CITYSCAPES))
    assert not caplog.text
    named = decoders.auto(label=decoders.image())(sample)["label"]
    assert np.array_equal(named[0], np.where(CLASSES, 244, 128))
    assert np.array_equal(decoders.auto()({"png": mask(CITYSCAPES)})["png"], named)
    assert caplog.text.count("Is it a mask?") == 1
