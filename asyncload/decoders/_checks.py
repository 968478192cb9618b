"""What the decoders share: checks of arguments and inputs, and of how their output is used."""

import functools
import importlib.util
import io
import math
import numbers
import random
import sys
import types
from collections.abc import Callable
from types import FrameType
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncload._arguments import whole
from asyncload._errors import DecodeError, show

MAX_PIXELS = 178_956_970  # where Pillow stops too

Size = tuple[int, int]  # height, width
Clip = Literal["center", "random"]
Media = bytes | BinaryIO | dict[str, Any]  # a file's bytes, a lazy file, or a Hub cell
Samples = NDArray[np.float32]  # [samples, channels]
Locate = Callable[[int, int], range]  # from a sound's length and rate to the samples to read


class Sound(NamedTuple):
    """Some or all of a sound."""

    samples: Samples
    rate: int
    total: int  # samples in the whole of it


class CellBytes(bytes):
    """The bytes of a Hub cell. They take its feature through a user's function to a decoder."""

    feature: dict[str, Any]


def is_cell(value: Any) -> bool:
    """Whether it is one of the cells in which Hugging Face `datasets` keeps a file."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def cell_bytes(cell: dict[str, Any]) -> CellBytes:
    if cell["bytes"] is None and cell["path"]:
        raise DecodeError(
            f"it holds only the path {show(cell['path'])!r}. To read the files that a table "
            "names, use asyncload.manifest()"
        )
    data = CellBytes(cell["bytes"] or b"")
    data.feature = getattr(cell, "feature", {})
    return data


def feature_of(data: Any) -> dict[str, Any] | None:
    """A Hub cell's feature, which is empty if its table gives none. `None` for any other file."""
    return getattr(data, "feature", {}) if isinstance(data, CellBytes) or is_cell(data) else None


def as_output(array: NDArray[Any], tensor: bool) -> Any:
    """The array, or with `tensor`, a torch tensor over the same memory."""
    if not tensor:
        return array
    import torch

    return torch.from_numpy(array)


def height_and_width(size: object) -> Size | None:
    if size is None:
        return None
    if not isinstance(size, tuple | list):
        size = (size, size)
    if len(size) != 2:
        raise ValueError(f"size must be a number of pixels or (height, width), got {size!r}")
    return whole("size", size[0]), whole("size", size[1])


def installed(module: str) -> bool:
    """Whether a module is installed, found without importing it: the trainer needs no codec."""
    return importlib.util.find_spec(module) is not None


def require(decoder: str, library: str) -> None:
    if not installed(library):
        raise ImportError(f"decoders.{decoder}() needs {library}: pip install {library}")


def contents(decoder: str, data: Any) -> bytes:
    """All the bytes of `data`, which is one file. An item of several is the usual mistake."""
    if isinstance(data, io.IOBase):
        data.seek(0)
        data = data.read()
    elif is_cell(data):
        data = data["bytes"] or cell_bytes(data)
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(
            f"decoders.{decoder}() decodes the bytes of one file, but got a {type(data).__name__}. "
            "Call it on the right part, as in `lambda item: (decode(item[0]), item[1])`."
        )
    if not len(data):
        raise DecodeError("the file is empty")
    return bytes(data)


def as_file(decoder: str, data: Any) -> Any:
    """As `contents`, as a seekable file at its start, of which nothing has been read."""
    if not isinstance(data, io.IOBase):
        return io.BytesIO(contents(decoder, data))
    if not data.seek(0, io.SEEK_END):
        raise DecodeError("the file is empty")
    data.seek(0)
    return data


def nameless(file: Any) -> Any:
    """The file without its name, from which a library would guess what it cannot from bytes."""
    methods = ("read", "readinto", "seek", "tell")
    return types.SimpleNamespace(**{name: getattr(file, name) for name in methods})


def prefetch(file: Any, start: int, length: int) -> None:
    """Have a lazy file fetch these bytes in one request."""
    if hasattr(file, "prefetch"):
        file.prefetch(start, length)


def seconds(name: str, value: Any, *, may_be_zero: bool = False) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, got {value!r:.80}")
    number = float(value)
    if not (0 < number < math.inf or (may_be_zero and number == 0)):
        least = "0 or more" if may_be_zero else "more than 0"
        raise ValueError(f"{name} must be {least} seconds, or None, got {value!r}")
    return number


def placement(name: str, value: Any) -> Any:
    if value not in (None, "center", "random"):
        raise ValueError(f"{name} must be None, 'center' or 'random', got {value!r}")
    return value


def clip_start(clip: Clip | None, spare: int) -> int:
    """Where a clip begins, in a recording that is longer by `spare` samples or frames."""
    if clip is None or spare <= 0:
        return 0
    return spare // 2 if clip == "center" else random.randint(0, spare)


def past_the_end(kind: str, offset: float, duration: float) -> DecodeError:
    return DecodeError(f"offset={offset:g} is past the end: the {kind} lasts {duration:.3f} s")


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise DecodeError(f"{width}x{height} pixels is over the limit of {MAX_PIXELS:,}")


# Keeping NumPy pictures from torchvision's transforms.


def as_picture(pixels: NDArray[Any], tensor: bool) -> Any:
    """What a decoder returns for pixels of shape [..., 3, height, width]."""
    return as_output(pixels, tensor) if tensor else _guarded(pixels)


class ChannelsFirst(np.ndarray[Any, Any]):
    """An array that raises when torchvision looks at it, for as long as its channels come first.

    Most v2 transforms return a NumPy array untouched, and `ToImage` and `ToTensor` take its axes
    for height, width and channels. Neither raises, and torchvision has no hook. But each first asks
    whether the array is a tensor or a PIL image, or hands it to NumPy, and both of those ask the
    array itself.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Check the caller of `isinstance`, which reads this before it answers no."""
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
        """Pickle as a plain array, since NumPy keeps a subclass out of shared memory."""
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
