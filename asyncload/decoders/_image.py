"""The image decoder, and the cropping and resizing that the video decoder uses too.

libjpeg-turbo decodes ordinary JPEGs, and Pillow everything else.
"""

import contextlib
import functools
import io
import logging
import math
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncload._arguments import flag
from asyncload._errors import DecodeError
from asyncload.decoders._checks import (
    Media,
    Size,
    as_output,
    as_picture,
    check_pixels,
    contents,
    feature_of,
    height_and_width,
    installed,
    placement,
)

Pixels = NDArray[np.uint8]
Box = tuple[float, float, float, float]  # left, top, width, height

# A JPEG is decoded at 1/2, 1/4 or 1/8 scale only while that leaves the resizer this many pixels
# for each one it makes. With fewer, the result drifts from a resize of the full picture.
_OVERSAMPLING = 1.5

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
_PNG_ORIENTATION = re.compile(rb"tiff:Orientation|Raw profile type exif")
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_BITS_PER_SAMPLE = 258
_EXIF_ORIENTATION = 0x0112
# How the palette of PASCAL VOC's masks begins. DAVIS, LabelMe and many others use it too.
_CLASS_PALETTE = bytes.fromhex("000000 800000 008000 808000 000080 800080 008080 808080 400000")
MASK_ADVICE = "For its class numbers, decode it with its image: decoders.image()(data, mask=mask)"

# The ranges of a random crop, as in the usual ImageNet recipe.
_AREAS = (0.08, 1.0)
_ASPECTS = (3 / 4, 4 / 3)


def image(
    size: int | tuple[int, int] | None = None,
    crop: Literal["center", "random"] | None = None,
    *,
    flip: bool = False,
    tensor: bool = False,
) -> Callable[..., Any]:
    """Make a function from an image file's bytes to uint8 RGB of shape `[3, height, width]`.

    The format is known by the contents. JPEGs go through libjpeg-turbo, at a reduced scale when
    that still leaves 1.5 times `size`. CMYK JPEGs and other formats go through Pillow. Resizing is
    antialiased, with the filter of Pillow's `BILINEAR`. Random choices come from the `random`
    module, which a dataset seeds for each sample.

    As with Pillow's `convert("RGB")`, alpha is dropped, EXIF orientation and colour profiles are
    ignored, and an animation gives its first frame. A Hub cell is turned by its EXIF tag, as
    `datasets` does. Grey of 12 or 16 bits gives its top 8 bits, and floats from 0 to 1 are
    multiplied by 255. Other deep grey must hold whole numbers from 0 to 255.

    Called with `mask=`, another file of the same height and width, the function returns
    `(image, mask)` with one crop and flip. The mask is `[height, width]`, and keeps its palette
    indices or grey values, as uint8, or for deeper files as int32 or float32. A mask of RGB colours
    is a `DecodeError`.

    Args:
        size: A side or `(height, width)` to resize to. `None` keeps the picture's own.
        crop: The part to resize. `None` takes all of it, stretched if need be. `"center"` takes the
            largest central part of the right shape. `"random"` takes 8 to 100% of the area, with an
            aspect ratio from 3:4 to 4:3.
        flip: Mirror half of the pictures, at random, from left to right.
        tensor: Give a torch tensor, as torchvision's transforms need, in place of a NumPy array.
            Where torchvision is installed, the array is a subclass that makes its transforms raise
            `TypeError`; `np.asarray` gives a plain one.
    """
    shape = height_and_width(size)
    if placement("crop", crop) is not None and shape is None:
        raise ValueError(f"crop={crop!r} needs a size, as in image(size=224, crop={crop!r})")
    if not (installed("simplejpeg") and installed("cykooz_resizer")):
        _warn_slow()
    return _Image(shape, crop, flag("flip", flip), flag("tensor", tensor))


@functools.cache
def _warn_slow() -> None:
    logging.getLogger("asyncload").warning(
        "decoders.image() is using Pillow, which is slower. For the fast path: "
        "pip install simplejpeg cykooz.resizer"
    )


class _Decoded(NamedTuple):
    shape: Size
    box: Box  # the part to keep
    pixels: Pixels
    shrink: int  # how many times smaller than `shape` the pixels are


@dataclass(frozen=True)
class _Image:
    """The function that `image` returns. The defaults fill in what older pickles lack."""

    size: Size | None
    crop: str | None
    flip: bool = False
    tensor: bool = False

    def __call__(self, data: Media, *, mask: Media | None = None) -> Any:
        feature, data = feature_of(data), contents("image", data)
        classes = None if mask is None else _class_numbers(mask)
        shape, box, pixels, shrink = self._turbo(data, feature) or self._pillow(
            data, feature, may_be_a_mask=mask is None
        )
        if self.size is not None:
            left, top, across, down = (edge / shrink for edge in box)
            pixels = resize(pixels, (left, top, across, down), self.size)
        step = -1 if self.flip and random.random() < 0.5 else 1
        picture = as_picture(pixels[:, ::step].transpose(2, 0, 1).copy(), self.tensor)
        if classes is None:
            return picture
        if classes.shape != shape:
            raise DecodeError(
                f"the image is {shape[1]}x{shape[0]} pixels, but its mask is "
                f"{classes.shape[1]}x{classes.shape[0]}"
            )
        if self.size is not None:
            classes = _nearest(classes, box, self.size)
        return picture, as_output(classes[:, ::step].copy(), self.tensor)

    def _turbo(self, data: bytes, feature: dict[str, Any] | None) -> _Decoded | None:
        """Decode a JPEG with libjpeg-turbo, and choose the part to keep.

        `None` leaves it to Pillow, which forgives harmless flaws and reports the others.
        """
        if not data.startswith(b"\xff\xd8") or not _has_turbo():
            return None
        import simplejpeg

        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        except (ValueError, KeyError):
            return None
        if colours in ("CMYK", "YCCK"):
            return None
        check_pixels(height, width)
        if feature is not None and not _is_shown_as_stored(data, feature):
            return None
        _, _, across, down = box = choose_box(height, width, self.size, self.crop)
        shrink = 1
        if self.size is not None and min(height, width) >= 64:  # below, scales round alike
            spare = min(down / self.size[0], across / self.size[1]) / _OVERSAMPLING
            shrink = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
        smallest = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)}
        try:
            pixels = simplejpeg.decode_jpeg(data, **(smallest if shrink > 1 else {}))
        except ValueError:
            return None
        return _Decoded((height, width), box, pixels, shrink)

    def _pillow(self, data: bytes, feature: dict[str, Any] | None, may_be_a_mask: bool) -> _Decoded:
        with _opened(data) as picture:
            picture = _as_datasets_gives_it(picture, feature)
            if picture.mode in ("I", "F") or picture.mode.startswith("I;16"):
                pixels = np.repeat(_grey_bytes(picture)[:, :, None], 3, axis=2)
            else:
                picture.load()
                if may_be_a_mask and _has_palette(picture):
                    _report_palette(picture.getpalette())
                picture.info.pop("transparency", None)
                pixels = np.asarray(picture.convert("RGB"))
        shape = pixels.shape[0], pixels.shape[1]
        return _Decoded(shape, choose_box(*shape, self.size, self.crop), pixels, 1)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    """The file in Pillow, whose errors become `DecodeError`s until it is closed."""
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(_without_png_metadata(data))) as picture:
            check_pixels(picture.height, picture.width)
            if picture.format == "EPS":
                raise DecodeError("it is a PostScript program, which is not run")
            yield picture
    except UnidentifiedImageError:
        if data.startswith(_TIFF):
            raise DecodeError(
                "the TIFF is damaged, or of a kind that Pillow does not read, such as float "
                "colour or many bands. Read those with tifffile.imread(io.BytesIO(data))"
            ) from None
        raise DecodeError(
            f"not an image that Pillow reads: the file begins with {data[:16]!r}"
        ) from None
    except Image.DecompressionBombError as error:
        raise DecodeError(f"the image is over the limit on pixels: {error}") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise DecodeError(f"the image is truncated or malformed: {error}") from error


def _without_png_metadata(data: bytes) -> bytes:
    """Drop a PNG's colour profile and text, which go unused, and which Pillow refuses if large."""
    if not data.startswith(_PNG):
        return data
    kept, start, at = [], 0, len(_PNG)
    while at + 12 <= len(data):
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if data[at + 4 : at + 8] in _PNG_METADATA and not _PNG_ORIENTATION.search(data, at, end):
            kept.append(data[start:at])
            start = end
        at = end
    return b"".join([*kept, data[start:]])


def _grey_bytes(picture: Any) -> Pixels:
    """Scale deep grey to 8 bits, where Pillow's own conversion would clip it."""
    values = np.asarray(picture)
    if picture.mode.startswith("I;16") or (
        picture.mode == "I" and picture.format in ("PNG", "PPM")
    ):
        bits = picture.tag_v2[_TIFF_BITS_PER_SAMPLE][0] if picture.format == "TIFF" else 16
        values = values >> (bits - 8)
    elif picture.mode == "F" and 0 <= values.min() <= values.max() <= 1:
        values = np.rint(values * 255)
    elif not 0 <= values.min() <= values.max() <= 255 or (values % 1).any():
        raise DecodeError(
            f"the image holds {values.dtype} values from {values.min():g} to {values.max():g}, "
            "and nothing says which are black and white. Read and scale it in a decode of your "
            "own, starting from np.asarray(PIL.Image.open(io.BytesIO(data)))"
        )
    return values.astype(np.uint8)


@functools.cache
def _has_turbo() -> bool:
    return installed("simplejpeg")


# Cropping and resizing.


def choose_box(height: int, width: int, size: Size | None, crop: str | None) -> Box:
    if size is None or crop is None:
        return 0, 0, width, height
    if crop == "center":
        return _centred(height, width, size[1] / size[0])
    for _ in range(10):
        area = height * width * random.uniform(*_AREAS)
        aspect = math.exp(random.uniform(math.log(_ASPECTS[0]), math.log(_ASPECTS[1])))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return random.randint(0, width - across), random.randint(0, height - down), across, down
    return _centred(height, width, min(max(width / height, _ASPECTS[0]), _ASPECTS[1]))


def _centred(height: int, width: int, aspect: float) -> Box:
    across = max(1, min(width, round(height * aspect)))
    down = max(1, min(height, round(width / aspect)))
    return (width - across) // 2, (height - down) // 2, across, down


def resize(pixels: Pixels, box: Box, size: Size) -> Pixels:
    """Resample `box` of an [H, W, 3] picture with the filter of Pillow's BILINEAR."""
    left, top, across, down = box
    column, row = int(left), int(top)
    pixels = pixels[row : math.ceil(top + down), column : math.ceil(left + across)]
    height, width, _ = pixels.shape
    left, top = left - column, top - row
    across, down = min(across, width - left), min(down, height - top)

    simd = _simd()
    if simd is None:
        from PIL import Image

        corners = (left, top, left + across, top + down)
        return np.asarray(
            Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR, corners)
        )
    options = _bilinear()
    if (across, down) != (width, height):
        options = options.copy()
        options.crop_box = simd.CropBox(left, top, across, down)
    source = simd.ImageData(width, height, simd.PixelType.U8x3, pixels.tobytes())
    target = simd.ImageData(size[1], size[0], simd.PixelType.U8x3)
    # A resizer holds scratch memory, so threads cannot share one.
    simd.Resizer().resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, 3)


@functools.cache
def _simd() -> ModuleType | None:
    try:
        import cykooz_resizer
    except ImportError:
        return None
    module: ModuleType = cykooz_resizer
    return module


@functools.cache
def _bilinear() -> Any:
    import cykooz_resizer as simd

    return simd.ResizeOptions(resize_alg=simd.ResizeAlg.convolution(simd.FilterType.bilinear))


# Hub cells.


def _is_shown_as_stored(jpeg: bytes, feature: dict[str, Any]) -> bool:
    """Whether `datasets` would neither turn it nor take its colours away."""
    if feature.get("mode") not in (None, "RGB"):
        return False
    if b"Exif\0\0" not in jpeg and b"tiff:Orientation" not in jpeg:  # the second is XMP's
        return True
    with _opened(jpeg) as picture:
        return bool(picture.getexif().get(_EXIF_ORIENTATION, 1) == 1)


def _as_datasets_gives_it(picture: Any, feature: dict[str, Any] | None) -> Any:
    """Turn a Hub cell's picture by its EXIF tag, and convert it to its feature's mode."""
    from PIL import ImageOps

    if feature is None:
        return picture
    ImageOps.exif_transpose(picture, in_place=True)
    if feature.get("mode") in (None, picture.mode):
        return picture
    picture.info.pop("transparency", None)
    return picture.convert(feature["mode"])


# Masks.


def would_spoil_a_mask(decoder: object, data: bytes) -> bool:
    """Whether this is `image`'s decoder, and would colour, blend or move this file's classes."""
    if not isinstance(decoder, _Image) or not data.startswith((_PNG, b"BM", *_TIFF)):
        return False
    with _opened(data) as picture:
        is_grey = len(picture.getbands()) == 1
        return _has_palette(picture) or (is_grey and (decoder.size is not None or decoder.flip))


def _has_palette(picture: Any) -> bool:
    return picture.mode == "P" and picture.format in ("PNG", "BMP", "TIFF")


def _report_palette(palette: list[int] | None) -> None:
    """Refuse what is surely a mask. Any other palette is likely to be an ordinary picture's."""
    used = bytes(palette or ())[: len(_CLASS_PALETTE)].rstrip(b"\0")
    if len(used) > 3 and _CLASS_PALETTE.startswith(used):
        raise DecodeError(
            f"the image has the palette of a segmentation mask. {MASK_ADVICE}. For its colours, "
            'use PIL.Image.open(io.BytesIO(mask)).convert("RGB")'
        )
    _warn_palette()


@functools.cache
def _warn_palette() -> None:
    logging.getLogger("asyncload").warning(
        "decoders.image() gave the colours of an image with a palette. Is it a mask? %s",
        MASK_ADVICE,
    )


def _class_numbers(mask: Media) -> NDArray[Any]:
    """A mask's pixels as they are stored: uint8, or if they are deeper, int32 or float32."""
    feature, data = feature_of(mask), contents("image", mask)
    with _opened(data) as picture:
        # Pillow stretches grey of 2 or 4 bits to the range of 8.
        stretch = {"L;2": 85, "L;4": 17}.get(str(picture.tile and picture.tile[0][3]), 1)
        picture = _as_datasets_gives_it(picture, None if feature is None else {})
        values: NDArray[Any] = np.asarray(picture)
        if values.ndim == 3:
            colours = values[:, :, : 1 if picture.mode in ("LA", "PA") else 3]
            if (colours != colours[:, :, :1]).any():
                raise DecodeError(
                    "the mask holds colours, and nothing says which class each is. Save it as "
                    "class numbers, in grey or with a palette"
                )
            values = values[:, :, 0]
    if values.dtype.kind != "f":
        values = values.astype(np.uint8 if values.itemsize == 1 else np.int32)
        values //= stretch
    return values


def _nearest(classes: NDArray[Any], box: Box, size: Size) -> NDArray[Any]:
    """Resize `box` by taking the pixel under the centre of each new one."""
    left, top, across, down = box
    rows = top + (np.arange(size[0]) + 0.5) * down / size[0]
    columns = left + (np.arange(size[1]) + 0.5) * across / size[1]
    return classes.take(rows.astype(int), axis=0).take(columns.astype(int), axis=1)
