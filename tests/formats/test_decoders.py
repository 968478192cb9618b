import functools
import gzip
import importlib.util
import io
import pickle
import random
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image, PngImagePlugin

from asyncload import DecodeError, decoders
from asyncload._ipc.serialization import Packer, Stack
from asyncload._workers.collate import deferred_collate
from asyncload.decoders import _checks, _image
from tests.formats.helpers import put, written

PHOTOS = Path(importlib.util.find_spec("sklearn").origin).parent / "datasets" / "images"


@functools.cache
def photo(name="china"):
    with Image.open(PHOTOS / f"{name}.jpg") as picture:
        return picture.crop((50, 20, 550, 395))


def encoded(picture, form="JPEG", **options):
    return written(picture.save, form, **options)


def difference(found, data, size=None, box=None):
    """From what Pillow makes of it."""
    picture = Image.open(io.BytesIO(data)).convert("RGBA").convert("RGB").crop(box)
    expected = np.asarray(picture.resize(size[::-1], Image.BILINEAR) if size else picture)
    assert found.dtype == np.uint8 and found.flags.writeable and found.flags.c_contiguous
    assert found.shape == (3, *expected.shape[:2])
    return np.abs(found.transpose(1, 2, 0).astype(int) - expected).mean()


@pytest.fixture(params=["fast", "pillow"])
def either_path(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(_image, "_has_turbo", lambda: False)
        monkeypatch.setattr(_image, "_simd", lambda: None)


@pytest.mark.parametrize("name", ["china", "flower"])
@pytest.mark.parametrize("size", [(224, 224), (125, 166), (62, 83), (31, 41), (400, 600)])
def test_image_is_close_to_pillow_at_every_scale(name, size, either_path):
    data = encoded(photo(name), quality=95)
    assert difference(decoders.image(size)(data), data, size) < 3


@pytest.mark.parametrize(
    ("mode", "form", "options"),
    [
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"subsampling": 0}),
        ("RGB", "PNG", {"compress_level": 1}),
        ("RGBA", "PNG", {"compress_level": 1}),
        ("LA", "PNG", {"compress_level": 1}),
        ("P", "PNG", {"transparency": bytes(range(200))}),
        ("1", "PNG", {}),
        ("RGBA", "WEBP", {}),
        ("P", "GIF", {}),
    ],
)
def test_image_kinds(mode, form, options):
    picture = photo().convert(mode)
    if "A" in mode:
        picture.putalpha(128)
    data = encoded(picture, form, **options)
    assert difference(decoders.image()(data), data) < 0.5
    assert difference(decoders.image(224)(data), data, (224, 224)) < 1


def test_sixteen_bit_grey_is_scaled():
    data = encoded(Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16)), "PNG")
    assert decoders.image()(data).tolist() == [[[0, 128, 255]]] * 3


def tiff(values, dtype):
    return encoded(Image.fromarray(np.array([values], dtype)), "TIFF")


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([0, 0.5, 1], "f4"), ([0, 128, 255], "f4"), ([0, 128, 255], "i4"), ([0, 32768, 65535], "u2")],
)
def test_deep_tiffs_are_scaled(values, dtype):
    assert decoders.image()(tiff(values, dtype)).tolist() == [[[0, 128, 255]]] * 3


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([-1, 1], "f4"), ([0.2, 3.5], "f4"), ([0, np.nan], "f4"), ([0, 70000], "i4"), ([-9, 9], "i4")],
)
def test_deep_tiffs_of_no_known_range_are_refused(values, dtype):
    with pytest.raises(DecodeError, match=r"black and white.*PIL\.Image\.open"):
        decoders.image()(tiff(values, dtype))


def test_a_tiff_that_pillow_lacks_is_called_a_tiff():
    bits = b"\x02\x01\x03\x00\x01\x00\x00\x00"
    doubles = tiff([0, 0], "f4").replace(bits + b"\x20", bits + b"\x40")
    with pytest.raises(DecodeError, match="tifffile"):
        decoders.image()(doubles)


def test_png_with_a_large_profile_or_text():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 2_000_000, zip=True)
    text.add_itxt("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    picture = photo().resize((40, 30))
    for options in {"icc_profile": bytes(1_500_000)}, {"pnginfo": text}:
        found = decoders.image()(encoded(picture, "PNG", **options))
        assert np.array_equal(found.transpose(1, 2, 0), picture)


def test_flip_mirrors_half_and_keeps_the_crop():
    data, mirrored = encoded(photo()), 0
    for seed in range(100):
        random.seed(seed)
        plain = decoders.image(16, "random")(data)
        random.seed(seed)
        found = decoders.image(16, "random", flip=True)(data)
        mirrored += (flipped := not np.array_equal(found, plain))
        assert np.array_equal(found, plain[:, :, ::-1] if flipped else plain)
    assert 35 < mirrored < 65


def test_tensors_hold_what_the_arrays_do(tmp_path):
    for factory, data in (
        (decoders.image, encoded(photo())),
        (decoders.audio, written(soundfile.write, tone(8000).T, 8000, format="WAV")),
        (decoders.video, clip(tmp_path / "a.mp4", "h264")),
    ):
        assert torch.equal(factory(tensor=True)(data), torch.from_numpy(factory()(data)))


def test_a_picture_that_is_guarded_against_torchvision_is_an_ordinary_array(monkeypatch):
    plain = np.asarray(decoders.image(32)(encoded(photo())))
    monkeypatch.setattr(_checks, "_has_torchvision", lambda: True)
    guarded = decoders.image(32)(encoded(photo()))
    assert type(guarded) is type(guarded / 2) is type(pickle.loads(pickle.dumps(guarded)))
    assert type(guarded) is not np.ndarray and repr(guarded) == repr(plain)
    assert type(guarded.mean()) is np.float64 and type(guarded.sum(0)) is np.ndarray
    assert np.array_equal(np.stack([guarded, guarded // 2]), [plain, plain // 2])
    assert type(deferred_collate([guarded, plain])) is Stack
    assert [buffer.nbytes for buffer in Packer({}).pack(guarded).buffers] == [plain.nbytes]
    assert torch.equal(torch.utils.data.default_collate([guarded])[0], torch.from_numpy(plain))


@pytest.mark.parametrize("side", [224, 48])
def test_crops(side, either_path):
    data, size = encoded(photo()), (side, side)
    assert difference(decoders.image(side, "center")(data), data, size, (62, 0, 437, 375)) < 3
    boxes = set()
    for seed in range(10):
        random.seed(seed)
        left, top, across, down = _image.choose_box(375, 500, size, "random")
        assert across * down > 0.079 * 375 * 500 and 0.74 < across / down < 1.35
        boxes.add(box := (left, top, left + across, top + down))
        random.seed(seed)
        assert difference(decoders.image(side, "random")(data), data, size, box) < 3
    assert len(boxes) == 10


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (900, 2), (65, 1001)])
@pytest.mark.parametrize("crop", [None, "center", "random"])
def test_odd_shapes(shape, crop):
    found = decoders.image((4, 6), crop)(encoded(Image.new("L", shape, 90)))
    assert found.shape == (3, 4, 6) and (found == 90).all()


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_truncated_images(form):
    data = encoded(photo(), form)
    for length in (0, 3, 30, len(data) // 2):
        with pytest.raises(DecodeError):
            decoders.image(32)(data[:length])


def test_too_many_pixels(either_path):
    data = bytearray(encoded(photo()))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = (60000).to_bytes(2) * 2
    with pytest.raises(DecodeError, match="limit"):
        decoders.image(224)(data)


def tone(rate, seconds=1):
    wave = np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)
    return np.stack([wave / 2, wave / -4])


@pytest.mark.parametrize("form", ["WAV", "FLAC", "AIFF", "OGG", "MP3"])
def test_audio(form):
    data = written(soundfile.write, tone(44100).T, 44100, format=form)
    for rate in (None, 16000):
        found = decoders.audio(rate)(data)
        assert found.dtype == np.float32 and found.shape == (2, rate or 44100)
        assert np.abs(found - tone(rate or 44100)).mean() < 0.01


@pytest.mark.parametrize("form", ["WAV", "FLAC", "AIFF", "OGG", "MP3"])
def test_truncated_audio(form):
    data = written(soundfile.write, tone(16000, 10).T, 16000, format=form)
    for length in (20, len(data) * 3 // 4):
        with pytest.raises(DecodeError, match="truncated"):
            decoders.audio()(data[:length])


def test_wav_written_to_a_pipe():
    data = bytearray(written(soundfile.write, tone(8000).T, 8000, format="WAV"))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert decoders.audio()(data).shape == (2, 8000)


def clip(path, codec, **options):
    """Frame n is grey level 8n, over noise that gives each frame some bytes."""
    noise = np.random.default_rng(0)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=10, width=64, height=48)
        for number in range(25):
            pixels = np.full((48, 64, 3), 8 * number, np.uint8)
            pixels[32:] = noise.integers(256, size=(16, 64, 3))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path.read_bytes()


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "h264", {}),
        ("a.mp4", "h264", {"movflags": "faststart"}),
        ("a.mkv", "h264", {}),
        ("a.avi", "mpeg4", {}),
    ],
)
def test_video(tmp_path, name, codec, options):
    data = clip(tmp_path / name, codec, **options)

    def numbers(frames):
        return np.round(frames[:, :, :4].mean((1, 2, 3)) / 8).tolist()

    assert numbers(decoders.video()(data)) == list(range(25))
    few = decoders.video(frames=5, size=(24, 16))(data)
    assert few.shape == (5, 3, 24, 16) and numbers(few) == [0, 6, 12, 18, 24]
    assert set(numbers(decoders.video(frames=40)(data))) == set(range(25))
    for length in (30, len(data) // 2):
        with pytest.raises(DecodeError):
            decoders.video(frames=2)(data[:length])
    with pytest.raises(DecodeError, match="limit"):
        decoders.video(frames=1000, size=4000)(data)


def test_video_that_begins_between_key_frames(tmp_path):
    with av.open(str(tmp_path / "a.ts"), "w") as container:
        options = {"g": "10", "bf": "0", "x264-params": "scenecut=0"}
        stream = container.add_stream("h264", rate=10, width=64, height=48, options=options)
        pictures = (np.full((48, 64, 3), 8 * number, np.uint8) for number in range(25))
        frames = [*(av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in pictures), None]
        container.mux([packet for frame in frames for packet in stream.encode(frame)][4:])
    found = decoders.video(frames=3)((tmp_path / "a.ts").read_bytes())
    assert np.round(found.mean((1, 2, 3)) / 8).tolist() == [10, 17, 24]


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clip(tmp_path / "a.mp4", "h264")
    with pytest.raises(DecodeError):
        decoders.video()(b"ffconcat version 1.0\nfile a.mp4\n")


def test_auto():
    sample = {
        "__key__": "k",
        "left.jpg": encoded(photo()),
        "mask.png": b"abc",
        "json.gz": gzip.compress(b"[1]"),
        "pkl": b"kept",
        "weight": 2,
    }
    found = decoders.auto(image=decoders.image(8), **{"mask.png": len})(sample)
    assert found.pop("left.jpg").shape == (3, 8, 8)
    assert found == {"__key__": "k", "mask.png": 3, "json.gz": [1], "pkl": b"kept", "weight": 2}
    for name in ("cls", "json", "txt", "png", "txt.gz", "npy", "wav", "mp4"):
        with pytest.raises(DecodeError, match=f"k.{name}"):
            decoders.auto()({"__key__": "k", name: b"\xff junk"})


@pytest.mark.parametrize(
    ("make", "quoted"),
    [
        (lambda: decoders.image(0), "0"),
        (lambda: decoders.image((1, 2, 3)), "1, 2, 3"),
        (lambda: decoders.image(8, "centre"), "centre"),
        (lambda: decoders.image(crop="center"), "needs a size"),
        (lambda: decoders.audio("16k"), "16k"),
        (lambda: decoders.image(flip=0.5), "flip.*0.5"),
        (lambda: decoders.video(frames=-1), "-1"),
        (lambda: decoders.auto(jpg=3), "3"),
        (lambda: decoders.image()((b"", 1)), r"item\[0\]"),
        (lambda: decoders.auto()(b""), "archives"),
    ],
)
def test_mistakes(make, quoted):
    with pytest.raises((TypeError, ValueError), match=quoted):
        make()


def test_missing_libraries(monkeypatch, caplog):
    for module in ("soundfile", "av", "simplejpeg"):
        monkeypatch.setitem(sys.modules, module, None)
    for factory, library in ((decoders.audio, "soundfile"), (decoders.video, "av")):
        with pytest.raises(ImportError, match=f"pip install {library}"):
            factory()
    _image._warn_slow.cache_clear()
    decoders.image()
    assert "pip install simplejpeg" in caplog.text


def test_decoders_pickle_and_run_without_torch(tmp_path):
    jobs = [
        (decoders.image(32, "random"), encoded(photo())),
        (decoders.audio(8000), written(soundfile.write, tone(16000).T, 16000, format="WAV")),
        (decoders.video(2, 8), clip(tmp_path / "a.mp4", "h264")),
        (decoders.auto(npy=decoders.array()), {"npy": written(np.save, np.ones(2))}),
    ]
    code = (
        "import pickle, sys\n"
        "for decode, data in pickle.load(open(sys.argv[1], 'rb')): decode(data)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, put(tmp_path, "j", pickle.dumps(jobs))], check=True)
