"""Whole array files, by the parsers that `arrays` uses. Nothing in a file is ever run.

Pickled decoders name this module and `_decode_array`, so neither can move.
"""

from collections.abc import Callable
from typing import Any

from asyncload._sources.arrays.contents import load
from asyncload._sources.reader import MemoryReader, finish
from asyncload.decoders._checks import contents


def array() -> Callable[[bytes], Any]:
    """Make a function from a `.npy`, `.npz`, `.safetensors` or `.pt` file's bytes to its arrays.

    It gives an array, a dict of arrays, or the nest that was given to `torch.save`. Arrays are
    NumPy's, contiguous and writable; dtypes that NumPy lacks, such as bfloat16, come as torch
    tensors. A `.npz` may be compressed.

    No code in a file is run. A `.pt` may hold dense tensors, numbers, strings, bytes, dtypes and
    devices, in dicts, lists, tuples and sets. Other classes, and object arrays, are refused.
    """
    return _decode_array


def _decode_array(data: bytes) -> Any:
    return finish(load(MemoryReader(contents("array", data))))
