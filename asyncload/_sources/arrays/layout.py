"""How an array lies in a run of bytes, and making the array from them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncload._errors import DecodeError
from asyncload._sources.archives.member import ArchiveMember
from asyncload._sources.reader import check_inflated

_MAX_AXES = 64  # as in NumPy 2

# Dtypes that only torch has, and the integers that carry their bits.
_TORCH_ONLY = {
    "bfloat16": "<i2",
    "complex32": "<i4",
    "float4_e2m1fn_x2": "u1",
    "float8_e4m3fn": "u1",
    "float8_e4m3fnuz": "u1",
    "float8_e5m2": "u1",
    "float8_e5m2fnuz": "u1",
    "float8_e8m0fnu": "u1",
}
_SHARED = (
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


@dataclass(frozen=True)
class Element:
    """A dtype as stored. With `torch_name`, `dtype` only carries the bits."""

    dtype: np.dtype[Any]
    torch_name: str | None = None

    def __str__(self) -> str:
        return self.torch_name or str(self.dtype.newbyteorder("="))


def torch_element(name: str) -> Element | None:
    """The little-endian element for torch's name of a dtype."""
    if name in _TORCH_ONLY:
        return Element(np.dtype(_TORCH_ONLY[name]), name)
    return Element(np.dtype(name).newbyteorder("<")) if name in _SHARED else None


def packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def counts(what: str, values: object) -> tuple[int, ...]:
    """A shape or the like from a file's header, checked."""
    if (
        not isinstance(values, tuple | list)
        or len(values) > _MAX_AXES
        or not all(type(value) is int and 0 <= value < 2**63 for value in values)
    ):
        raise DecodeError(f"it is malformed: an array has impossible {what}")
    return tuple(values)


class ArrayLayout:
    """An array's element, shape, and strides in bytes."""

    # Its name in pickles, which must not change: they are keys in the cache of decoded samples.
    __qualname__ = "Layout"
    __slots__ = ("element", "extent", "nbytes", "shape", "strides")

    def __init__(
        self, element: Element, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
    ) -> None:
        itemsize = element.dtype.itemsize
        self.element = element
        self.shape = shape
        self.strides = packed_strides(shape, itemsize) if strides is None else strides
        self.nbytes = math.prod(shape) * itemsize
        steps = sum((n - 1) * stride for n, stride in zip(shape, self.strides, strict=True))
        self.extent = steps + itemsize if self.nbytes else 0  # from its first byte to its last
        if self.nbytes > self.extent:
            check_inflated("an expanded view", self.nbytes)

    def build(self, data: bytes | memoryview, *, owned: bool = False) -> Any:
        """A writable, contiguous array in this machine's byte order: a copy, unless `owned`."""
        dtype = self.element.dtype
        if len(data) != self.extent:
            raise DecodeError(f"an array needs {self.extent:,} bytes, but got {len(data):,}")
        try:
            strides = self.strides if self.nbytes else None
            view: Any = np.ndarray(self.shape, dtype, data, 0, strides)
        except (ValueError, OverflowError) as error:
            raise DecodeError(f"it is malformed: {error}") from error
        native = dtype if dtype.isnative else dtype.newbyteorder("=")
        array = view.astype(native, order="C", copy=not (owned and view.flags.aligned))
        if self.element.torch_name is None:
            return array
        import torch

        return torch.from_numpy(array).view(getattr(torch, self.element.torch_name))


Layout = ArrayLayout


@dataclass(frozen=True)
class StoredArray:
    """An array at `offset` in the file, or in the data of a member of a zip."""

    layout: ArrayLayout
    offset: int
    member: ArchiveMember | None = None
