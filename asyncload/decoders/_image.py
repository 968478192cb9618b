"""Pictures: libjpeg-turbo for ordinary JPEGs, Pillow for everything else."""

import functools
import io
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from asyncload._errors import DecodeError
from asyncload.decoders._checks import Size, check_pixels, contents, height_and_width, installed
from asyncload.decoders._resize import Box, Pixels, choose_box, resize

# A JPEG is decoded at 1/2, 1/4 or 1/8 scale only while that leaves the resizer this many pixels
# for each one it makes. With fewer, the result drifts from a resize of the full picture.
_OVERSAMPLING = 1.5


def image(
    size: int | tuple[int, int] | None = None, crop: Literal["center", "random"] | None = None
) -> Callable[[bytes], Pixels]:
    """A function from an image file's bytes to a uint8 RGB array of shape [3, height, width].

    `size` is a side or `(height, width)`; `None` keeps the picture's own. With `crop=None` the
    whole picture is resized. `"center"` keeps the largest central part of the right shape, and
    `"random"` makes a random resized crop, drawing from the `random` module.
    """
    shape = height_and_width(size)
    if crop not in (None, "center", "random"):
        raise ValueError(f"crop must be None, 'center' or 'random', got {crop!r}")
    if crop is not None and shape is None:
        raise ValueError(f"crop={crop!r} needs a size, as in image(size=224, crop={crop!r})")
    if not (installed("simplejpeg") and installed("cykooz_resizer")):
        _warn_slow()
    return _Image(shape, crop)


@functools.cache
def _warn_slow() -> None:
    logging.getLogger("asyncload").warning(
        "decoders.image() is using Pillow, which is slower. For the fast path: "
        "pip install simplejpeg cykooz.resizer"
    )


@dataclass(frozen=True)
class _Image:
    size: Size | None
    crop: str | None

    def __call__(self, data: bytes) -> Pixels:
        data = contents("image", data)
        pixels, box = self._turbo(data) or self._pillow(data)
        if self.size is not None:
            pixels = resize(pixels, box, self.size)
        return pixels.transpose(2, 0, 1).copy()

    def _turbo(self, data: bytes) -> tuple[Pixels, Box] | None:
        """`None` leaves it to Pillow, which forgives harmless flaws and reports the others."""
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
        least = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)}
        try:
            pixels = simplejpeg.decode_jpeg(data, **(least if shrink > 1 else {}))
        except ValueError:
            return None
        return pixels, (left / shrink, top / shrink, across / shrink, down / shrink)

    def _pillow(self, data: bytes) -> tuple[Pixels, Box]:
        from PIL import Image, UnidentifiedImageError

        try:
            with Image.open(io.BytesIO(data)) as picture:
                check_pixels(picture.height, picture.width)
                if picture.format == "EPS":
                    raise DecodeError("it is a PostScript program, which is not run")
                mode = picture.mode
                if mode.startswith("I;16") or (mode == "I" and picture.format in ("PNG", "PPM")):
                    # Pillow's own conversion would clip 16-bit grey to white.
                    grey = (np.asarray(picture) >> 8).astype(np.uint8)
                    pixels = np.repeat(grey[:, :, None], 3, axis=2)
                else:
                    picture.load()
                    picture.info.pop("transparency", None)
                    pixels = np.asarray(picture.convert("RGB"))
        except UnidentifiedImageError:
            raise DecodeError(f"not an image: the file begins with {data[:16]!r}") from None
        except Image.DecompressionBombError as error:
            raise DecodeError(f"the image is over the limit on pixels: {error}") from error
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise DecodeError(f"the image is truncated or malformed: {error}") from error
        return pixels, choose_box(pixels.shape[0], pixels.shape[1], self.size, self.crop)


@functools.cache
def _has_turbo() -> bool:
    return installed("simplejpeg")
