"""Pictures: libjpeg-turbo for ordinary JPEGs, Pillow for everything else."""

import functools
import io
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from asyncload._arguments import flag
from asyncload._errors import DecodeError
from asyncload.decoders._checks import (
    Media,
    PictureDecoder,
    Size,
    as_output,
    check_pixels,
    contents,
    height_and_width,
    installed,
    placement,
)
from asyncload.decoders._resize import Box, Pixels, choose_box, resize

# A JPEG is decoded at 1/2, 1/4 or 1/8 scale only while that leaves the resizer this many pixels
# for each one it makes. With fewer, the result drifts from a resize of the full picture.
_OVERSAMPLING = 1.5

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_BITS_PER_SAMPLE = 258


def image(
    size: int | tuple[int, int] | None = None,
    crop: Literal["center", "random"] | None = None,
    *,
    flip: bool = False,
    tensor: bool = False,
) -> Callable[[Media], Any]:
    """Make a function from an image file's bytes to uint8 RGB of shape [3, height, width].

    Random choices come from the `random` module, which a dataset seeds for each sample.

    Args:
        size: A side or `(height, width)` to resize to. `None` keeps the picture's own.
        crop: The part to resize: `None` for all of it, `"center"` for the largest central part
            of the right shape, or `"random"` for a random resized crop.
        flip: Mirror half of the pictures, at random, from left to right.
        tensor: Give a torch tensor, as torchvision's transforms need, in place of a NumPy array.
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


@dataclass(frozen=True)
class _Image(PictureDecoder):
    """The function that `image` returns. The defaults fill in what older pickles lack."""

    size: Size | None
    crop: str | None
    flip: bool = False
    tensor: bool = False

    def gives_numpy(self) -> bool:
        return not self.tensor

    def __call__(self, data: Media) -> Any:
        data = contents("image", data)
        pixels, box = self._turbo(data) or self._pillow(data)
        if self.size is not None:
            pixels = resize(pixels, box, self.size)
        if self.flip and random.random() < 0.5:
            pixels = pixels[:, ::-1]
        return as_output(pixels.transpose(2, 0, 1).copy(), self.tensor)

    def _turbo(self, data: bytes) -> tuple[Pixels, Box] | None:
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
        left, top, across, down = choose_box(height, width, self.size, self.crop)
        shrink = 1
        if self.size is not None and min(height, width) >= 64:  # below, scales round alike
            spare = min(down / self.size[0], across / self.size[1]) / _OVERSAMPLING
            shrink = next((factor for factor in (8, 4, 2) if factor <= spare), 1)
        smallest = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)}
        try:
            pixels = simplejpeg.decode_jpeg(data, **(smallest if shrink > 1 else {}))
        except ValueError:
            return None
        return pixels, (left / shrink, top / shrink, across / shrink, down / shrink)

    def _pillow(self, data: bytes) -> tuple[Pixels, Box]:
        from PIL import Image, UnidentifiedImageError

        try:
            with Image.open(io.BytesIO(_without_png_metadata(data))) as picture:
                check_pixels(picture.height, picture.width)
                if picture.format == "EPS":
                    raise DecodeError("it is a PostScript program, which is not run")
                if picture.mode in ("I", "F") or picture.mode.startswith("I;16"):
                    pixels = np.repeat(_grey_bytes(picture)[:, :, None], 3, axis=2)
                else:
                    picture.load()
                    picture.info.pop("transparency", None)
                    pixels = np.asarray(picture.convert("RGB"))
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
        return pixels, choose_box(pixels.shape[0], pixels.shape[1], self.size, self.crop)


def _without_png_metadata(data: bytes) -> bytes:
    """Drop a PNG's colour profile and text, which go unused, and which Pillow refuses if large."""
    if not data.startswith(_PNG):
        return data
    kept, start, at = [], 0, len(_PNG)
    while at + 12 <= len(data):
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if data[at + 4 : at + 8] in _PNG_METADATA:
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
