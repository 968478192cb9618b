"""What the decoders share: checks of arguments, libraries and inputs, and their output."""

import importlib.util
from abc import ABC, abstractmethod
from typing import Any

from numpy.typing import NDArray

from asyncload._arguments import whole
from asyncload._errors import DecodeError

MAX_PIXELS = 178_956_970  # where Pillow stops too

Size = tuple[int, int]  # height, width


class PictureDecoder(ABC):
    """A decoder whose results may be given to torchvision."""

    @abstractmethod
    def gives_numpy(self) -> bool:
        """Whether its pictures are NumPy arrays, which torchvision mishandles."""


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
    """Whether a module can be imported. It is not, as the training process needs no codec."""
    return importlib.util.find_spec(module) is not None


def require(decoder: str, library: str) -> None:
    if not installed(library):
        raise ImportError(f"decoders.{decoder}() needs {library}: pip install {library}")


def contents(decoder: str, data: object) -> bytes:
    """Check that `data` is one file's bytes. An item of several parts is the usual mistake."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(
            f"decoders.{decoder}() decodes the bytes of one file, but got a {type(data).__name__}. "
            "Call it on the right part, as in `lambda item: (decode(item[0]), item[1])`."
        )
    if not len(data):
        raise DecodeError("the file is empty")
    return bytes(data)


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise DecodeError(f"{width}x{height} pixels is over the limit of {MAX_PIXELS:,}")
