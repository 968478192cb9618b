"""How an array lies in a run of bytes, as the headers of `.npy` and `.safetensors` files say."""

import ast
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from asyncload._errors import DecodeError
from asyncload._sources.reader import (
    MAX_HEADER,
    ArchiveMember,
    Reader,
    check_inflated,
    check_limit,
    check_range,
)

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

MAGIC = b"\x93NUMPY"
MAX_NPY_HEADER = 1 << 20  # it is Python source, which is costly to parse; NumPy stops at 10 kB

# Python 2 wrote a shape as (3L, 4L). Strings are matched so that they are stepped over.
_PYTHON2_LONG = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\d)L""")

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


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


# The header of a `.npy` file, for whose three versions NumPy has no public reader


async def npy_header(reader: Reader, start: int, size: int) -> tuple[ArrayLayout, int]:
    """The layout of the `.npy` in these `size` bytes, and how far into them its data begins."""
    lead = bytes(await reader.read(start, 12))
    if not lead.startswith(MAGIC) or lead[6] not in (1, 2, 3):
        raise DecodeError("it is not a .npy of version 1, 2 or 3")
    first = 10 if lead[6] == 1 else 12
    length = int.from_bytes(lead[8:first], "little")
    check_limit("its header", length, MAX_NPY_HEADER)
    text = bytes(await reader.read(start + first, length))
    try:
        source = text.decode("utf-8" if lead[6] == 3 else "latin-1")
        header = ast.literal_eval(_PYTHON2_LONG.sub(r"\1", source))
        dtype, fortran = descr_to_dtype(header["descr"]), header["fortran_order"]
        shape = counts("sides", header["shape"])
    except (SyntaxError, ValueError, TypeError, LookupError, MemoryError, RecursionError) as error:
        raise DecodeError("its .npy header is malformed") from error
    check_dtype(dtype)
    strides = packed_strides(shape[::-1], dtype.itemsize)[::-1] if fortran else None
    layout = ArrayLayout(Element(dtype), shape, strides)
    check_range(size, first + length, layout.extent)
    return layout, first + length


def check_dtype(dtype: np.dtype[Any]) -> None:
    """Refuse a dtype that is not plain data: a file's bytes must never be taken for pointers."""
    if dtype.hasobject:
        raise DecodeError(
            "it holds Python objects, which only pickle can load, and that could run code. "
            "Save it with a numeric or fixed-width dtype."
        )
    if dtype.subdtype is not None or not dtype.itemsize:
        raise DecodeError(f"an array cannot have the dtype {dtype}")


# The header of a `.safetensors` file


async def safetensors_header(reader: Reader) -> dict[str, StoredArray]:
    length = int.from_bytes(await reader.read(0, 8), "little")
    check_limit("its header", length, MAX_HEADER)
    text = bytes(await reader.read(8, length))
    try:
        return {
            name: _stored_array(name, entry, 8 + length, reader.size)
            for name, entry in json.loads(text.decode()).items()
            if name != "__metadata__"
        }
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DecodeError("its safetensors header is malformed") from error


def _stored_array(name: str, entry: dict[str, object], base: int, size: int) -> StoredArray:
    element = torch_element(_DTYPES.get(str(entry["dtype"]), ""))
    if element is None:
        raise DecodeError(f"{name!r} has the dtype {entry['dtype']!r}, which torch lacks")
    shape = counts("sides", entry["shape"])
    if entry["dtype"] == "F4" and shape:  # torch counts these in pairs
        shape = (*shape[:-1], shape[-1] // 2)
    layout = ArrayLayout(element, shape)
    begin, end = counts("offsets", entry["data_offsets"])
    if end - begin != layout.nbytes:
        raise DecodeError(f"it is malformed: the shape and the size of {name!r} disagree")
    check_range(size, base + begin, layout.nbytes)
    return StoredArray(layout, base + begin)
