"""Pictures that refuse to be given to torchvision's transforms as NumPy arrays.

Most v2 transforms return a NumPy array untouched, and `ToImage` and `ToTensor` take its axes for
height, width and channels. Neither raises, and torchvision has no hook. But each first asks whether
the array is a tensor or a PIL image, or hands it to NumPy, and both of those ask the array itself.
"""

import functools
import sys
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncload.decoders._checks import as_output, installed


def as_picture(pixels: NDArray[Any], tensor: bool) -> Any:
    """What a decoder returns for pixels of shape [..., 3, height, width]."""
    return as_output(pixels, tensor) if tensor else _guarded(pixels)


class ChannelsFirst(np.ndarray[Any, Any]):
    """An array that raises when torchvision looks at it, for as long as its channels come first."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this before it answers no."""
        _check_caller(self, sys._getframe(1))
        return type(self)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        _check_caller(self, sys._getframe(1))
        return super().__array_function__(func, types, args, kwargs)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Keep guarding a picture through arithmetic, and let a sum or a mean be plain."""
        if _has_channels_first(array):
            return array.view(ChannelsFirst)
        return np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """NumPy would copy a subclass into the pickle, and not put it in shared memory."""
        return _guarded, (np.asarray(self),)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _guarded(pixels: NDArray[Any]) -> NDArray[Any]:
    return pixels.view(ChannelsFirst) if _has_torchvision() else pixels


def _has_channels_first(array: NDArray[Any]) -> bool:
    return array.ndim >= 3 and array.shape[-3] == 3 and array.shape[-1] != 3


def _check_caller(array: NDArray[Any], frame: FrameType | None) -> None:
    if not _is_in_transforms(frame) or not _has_channels_first(array):
        return
    while frame is not None and _is_in_transforms(frame):
        if type(frame.f_locals.get("self")).__name__ == "Lambda":  # it runs the user's function
            return
        frame = frame.f_back
    raise TypeError(
        "a torchvision transform got a decoder's NumPy array, which it would leave as it is or "
        "scramble. Give the decoder tensor=True, as in decoders.image(224, tensor=True)"
    )


def _is_in_transforms(frame: FrameType | None) -> bool:
    module = frame.f_globals.get("__name__") if frame else None
    return isinstance(module, str) and module.startswith("torchvision.transforms")


@functools.cache
def _has_torchvision() -> bool:
    return installed("torchvision")
