"""Sends the user's code and data to a fresh interpreter, in one anonymous file.

The file holds two pickles, and then where the second starts. The first is the value. The second,
which is loaded first, has the globals and class attributes that it uses from the user's modules.
"""

import os
import struct
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

from asyncload._ipc import user_globals
from asyncload._ipc.code_packer import CodePacker, Met
from asyncload._ipc.mapping import anonymous_file, map_file
from asyncload._ipc.serialization import Packer, unpack

_OFFSET = struct.Struct("Q")


class Unpacked(NamedTuple):
    value: Any
    classes: list[Any]


class PackedCode(NamedTuple):
    """A pickle in an anonymous file, which its holder must close."""

    fd: int
    classes: list[Any]  # every class and function inside, in the order that `load` gives them
    met: Sequence[Met] = ()  # where a `Survey` of it starts


class _Roster:
    """Pickled last, it lists the classes met so far. They are in the memo, so cost nothing."""


class _RosterPacker(CodePacker):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not _Roster:
            return super().reducer_override(value)
        self.roots = list(self.met.values())
        self.carried, copied = user_globals.Survey(self.roots).pack()
        found = {id(code): code for code in [*(met.code for met in self.roots), *copied]}
        self.roster = [code for code in found.values() if isinstance(code, type | FunctionType)]
        return list, (self.roster,)


def pack(value: Any) -> PackedCode:
    """Raises `TypeError` if something in `value` cannot be pickled."""
    packer = _RosterPacker()
    try:
        packer.pack((value, _Roster()))
        carried = Packer({}).pack(packer.carried)
    except Exception as error:
        raise TypeError(f"{type(error).__name__}: {error}") from error
    offset = packer.size + -packer.size % 64
    size = offset + carried.size + _OFFSET.size
    fd = anonymous_file("asyncload-code")
    try:
        os.ftruncate(fd, size)
        view = map_file(fd, size, private=False)
        packer.write(view)
        carried.write(view[offset:])
        _OFFSET.pack_into(view, size - _OFFSET.size, offset)
    except BaseException:
        os.close(fd)
        raise
    return PackedCode(fd, packer.roster, packer.roots)


def load(fd: int) -> Unpacked:
    """Read and close the file. Arrays are shared with other readers until written to."""
    try:
        view = map_file(fd, os.fstat(fd).st_size, private=True)
    finally:
        os.close(fd)
    [offset] = _OFFSET.unpack_from(view, len(view) - _OFFSET.size)
    user_globals.apply(unpack(view[offset:], ()))
    return Unpacked(*unpack(view, ()))
