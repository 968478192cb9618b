"""Which part of a picture to keep, and antialiased resizing of it."""

import functools
import math
import random
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncload.decoders._checks import Size

Pixels = NDArray[np.uint8]
Box = tuple[float, float, float, float]  # left, top, width, height

# The ranges of the usual ImageNet recipe.
_AREAS = (0.08, 1.0)
_ASPECTS = (3 / 4, 4 / 3)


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
    options = _whole()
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
def _whole() -> Any:
    import cykooz_resizer as simd

    return simd.ResizeOptions(resize_alg=simd.ResizeAlg.convolution(simd.FilterType.bilinear))
