"""The header of a `.npy` file. NumPy has no public reader for all three versions of it."""

import ast
import re
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from asyncload._errors import DecodeError
from asyncload._sources.arrays.layout import ArrayLayout, Element, counts, packed_strides
from asyncload._sources.reader import Reader, check_limit, check_range

MAGIC = b"\x93NUMPY"
MAX_NPY_HEADER = 1 << 20  # it is Python source, which is costly to parse; NumPy stops at 10 kB

# Python 2 wrote a shape as (3L, 4L). Strings are matched so that they are stepped over.
_PYTHON2_LONG = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\d)L""")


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
