"""Sends the user's code and data to a fresh interpreter, in one anonymous file."""

import functools
import mmap
import os
import random
import sys
import types
from typing import Any, NamedTuple

import numpy as np

from asyncload._ipc.mapping import anonymous_file, map_file
from asyncload._ipc.serialization import Packer, unpack

_LRU_CACHE = type(functools.lru_cache(len))


class Unpacked(NamedTuple):
    value: Any
    classes: list[Any]


class PackedCode(NamedTuple):
    """A pickle in an anonymous file, which its holder must close."""

    fd: int
    classes: list[Any]  # every class and function inside, in the order that `load` gives them


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _memmap(path: str, mode: Any, offset: int, layout: tuple[Any, ...], kind: type) -> Any:
    shape, dtype, strides = layout
    whole = np.memmap(path, np.uint8, mode)
    return np.ndarray(shape, dtype, whole, offset, strides).view(kind)


def _reduce_memmap(array: np.ndarray) -> Any:
    """Name the file, where a pickle would hold its whole contents."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and array.size):
        return NotImplemented
    if root.mode == "c" or not root.filename or not os.path.exists(root.filename):
        return NotImplemented  # the file may not hold what the array does
    offset = root.offset + array.ctypes.data - root.ctypes.data
    layout = array.shape, array.dtype, array.strides
    mode = "r" if root.mode == "r" else "r+"
    return _memmap, (os.fspath(root.filename), mode, offset, layout, type(array))


def _global_numpy_generator() -> Any:
    return np.random.mtrand._rand


def _global_python_generator() -> Any:
    return random.random.__self__  # type: ignore[attr-defined]


def _global_torch_generator() -> Any:
    import torch

    return torch.default_generator


class _Roster:
    """Pickled last, it lists the classes met so far. They are in the memo, so cost nothing."""


class _CodePacker(Packer):
    def __init__(self) -> None:
        super().__init__({})
        self.classes: dict[int, Any] = {}
        self.roster: list[Any] = []
        # `from random import random` binds the global generator, which must not travel as a copy.
        getters = [_global_numpy_generator, _global_python_generator]
        if "torch" in sys.modules:
            getters.append(_global_torch_generator)
        self._globals = {id(getter()): getter for getter in getters}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if (reduced := _reduce_memmap(value)) is not NotImplemented:
                return reduced
        elif isinstance(value, type | types.FunctionType):
            self.classes[id(value)] = value
        elif type(value) is _Roster:
            self.roster = list(self.classes.values())
            return list, (self.roster,)
        elif type(value) is _LRU_CACHE:
            if value.__module__ == "__main__" or "<locals>" in value.__qualname__:
                return _cached, (value.__wrapped__, value.cache_parameters())
        elif id(value) in self._globals:
            return self._globals[id(value)], ()
        return super().reducer_override(value)


def pack(value: Any) -> PackedCode:
    """Raises `TypeError` if something in `value` cannot be pickled."""
    packer = _CodePacker()
    try:
        packer.pack((value, _Roster()))
    except Exception as error:
        raise TypeError(f"{type(error).__name__}: {error}") from error
    fd = anonymous_file("asyncload-code")
    try:
        os.ftruncate(fd, packer.size)
        packer.write(map_file(fd, packer.size, private=False))
    except BaseException:
        os.close(fd)
        raise
    return PackedCode(fd, packer.roster)


def load(fd: int) -> Unpacked:
    """Read and close the file. Arrays are shared with other readers until written to."""
    try:
        view = map_file(fd, os.fstat(fd).st_size, private=True)
    finally:
        os.close(fd)
    return Unpacked(*unpack(view, ()))
