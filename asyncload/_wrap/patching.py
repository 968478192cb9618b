"""Putting the hooks wherever the real functions are known by name, and taking them out again."""

import os
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from asyncload._wrap.hooks import HOOKS, REAL
from asyncload._wrap.routes import as_text, as_url

_HOOK_FOR = {id(real): getattr(HOOKS, f"hook_{name}") for name, real in REAL.items()}
_UNTOUCHED = ("asyncload", "posix", "_io", "importlib", "_frozen_importlib", "tokenize")
_ABILITIES = (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks)


class Patch:
    """Every place where a real function is known by name, and the hook that goes there.

    That covers `from os import listdir` and tarfile's own name for `open`, not only `os.listdir`.
    """

    def __init__(self, code: Iterable[object]) -> None:
        """`code` is classes and functions that came by value, whose globals are in no module."""
        spaces = [
            object.__getattribute__(module, "__dict__")
            for name, module in list(sys.modules.items())
            if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _UNTOUCHED
        ]
        for owner in code:
            bases = owner.__mro__ if isinstance(owner, type) else ()
            members = [owner, *(member for base in bases for member in vars(base).values())]
            spaces += [each.__globals__ for each in members if isinstance(each, FunctionType)]
        self._sites: list[tuple[dict[str, Any], str, Any, Any]] = [
            (space, name, value, _HOOK_FOR[id(value)])
            for space in spaces
            if space.get("__name__", "").partition(".")[0] not in _UNTOUCHED
            for name, value in list(space.items())
            if id(value) in _HOOK_FOR
        ]
        if source := sys.modules.get("numpy.lib._datasource"):
            self._sites.append((vars(source), "open", source.open, _numpy_opener(source.open)))

    def apply(self) -> None:
        for space, name, _, hook in self._sites:
            space[name] = hook
        for able in _ABILITIES:
            able.update([_HOOK_FOR[id(real)] for real in REAL.values() if real in able])
        _set_globber(HOOKS.hook_scandir, HOOKS.hook_lstat)

    def undo(self) -> None:
        for space, name, real, _ in self._sites:
            space[name] = real
        for able in _ABILITIES:
            able.difference_update(_HOOK_FOR.values())
        _set_globber(REAL["scandir"], REAL["lstat"])


def _set_globber(scandir: Any, lstat: Any) -> None:
    """Python 3.13's pathlib globs through a class that keeps its own references."""
    globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)
    if globber is not None and sys.version_info[:2] == (3, 13):
        globber.scandir, globber.lstat = staticmethod(scandir), staticmethod(lstat)


def _numpy_opener(real: Any) -> Any:
    """`np.loadtxt` would hand a URL to urllib, and save what it gets in the working folder."""

    def opener(path: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        name = as_text(path) or ""
        if HOOKS.access is None or as_url(name) is None:
            return real(path, mode, *args, **options)
        import bz2
        import gzip
        import lzma

        unpackers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
        unpack = unpackers.get(os.path.splitext(name)[1], HOOKS.hook_open)
        return unpack(name, mode, encoding=options.get("encoding"), newline=options.get("newline"))

    return opener
