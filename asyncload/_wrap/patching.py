"""Putting the hooks wherever the real functions are known by name, and taking them out again."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from asyncload._workers.import_hook import ImportHook
from asyncload._wrap.hooks import HOOKS, REAL
from asyncload._wrap.libraries import ENTRY_POINTS, adapter
from asyncload._wrap.routes import as_text, as_url

_HOOK_FOR = {id(real): getattr(HOOKS, f"hook_{name}") for name, real in REAL.items()}
_UNTOUCHED = ("asyncload", "posix", "_io", "importlib", "_frozen_importlib", "tokenize")
_ABILITIES = (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks)


class _Site(NamedTuple):
    """One place where a real function is known, and the hook that goes there."""

    assign: Callable[[Any], None]
    real: Any
    hook: Any


class Patch:
    """Every place where a real function is known by name, and the hook that goes there.

    That covers `from os import listdir` and tarfile's own name for `open`, not only `os.listdir`.
    While it is applied, it also takes in each adapted library that is imported.
    """

    def __init__(self, code: Iterable[object]) -> None:
        """`code` is classes and functions that came by value, whose globals are in no module."""
        modules = {
            name: module
            for name, module in list(sys.modules.items())
            if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _UNTOUCHED
        }
        spaces = [object.__getattribute__(module, "__dict__") for module in modules.values()]
        for owner in code:
            bases = owner.__mro__ if isinstance(owner, type) else ()
            members = [owner, *(member for base in bases for member in vars(base).values())]
            spaces += [each.__globals__ for each in members if isinstance(each, FunctionType)]
        self._sites = [s for name in ENTRY_POINTS.keys() & modules for s in _adapt(modules[name])]
        hook_for = _HOOK_FOR | {id(site.real): site.hook for site in self._sites}
        self._sites += [
            _item(space, name, hook_for[id(value)])
            for space in spaces
            if space.get("__name__", "").partition(".")[0] not in _UNTOUCHED
            for name, value in list(space.items())
            if id(value) in hook_for
        ]
        if source := sys.modules.get("numpy.lib._datasource"):
            self._sites.append(_item(vars(source), "open", _numpy_opener(source.open)))
        if openers := sys.modules.get("nibabel.openers"):  # it keeps `open` in a table
            for table in (openers.Opener.compress_ext_map, openers.ImageOpener.compress_ext_map):
                self._sites.append(_item(table, None, (HOOKS.hook_open, *table[None][1:])))
        self._imports = ImportHook(ENTRY_POINTS, self._imported)

    def apply(self) -> None:
        for site in self._sites:
            site.assign(site.hook)
        for able in _ABILITIES:
            able.update([_HOOK_FOR[id(real)] for real in REAL.values() if real in able])
        _set_globber(HOOKS.hook_scandir, HOOKS.hook_lstat)
        self._imports.install()

    def undo(self) -> None:
        self._imports.remove()
        for site in self._sites:
            site.assign(site.real)
        for able in _ABILITIES:
            able.difference_update(_HOOK_FOR.values())
        _set_globber(REAL["scandir"], REAL["lstat"])

    def _imported(self, module: ModuleType) -> None:
        for site in _adapt(module):
            self._sites.append(site)
            site.assign(site.hook)


@functools.cache
def hook_for_good() -> None:
    """Put the hooks in place ahead of the user's imports, which may keep `open` out of sight."""
    Patch([]).apply()


def _item(space: dict[Any, Any], key: Any, hook: Any) -> _Site:
    return _Site(functools.partial(space.__setitem__, key), space[key], hook)


def _adapt(module: ModuleType) -> list[_Site]:
    """The sites of a library's entry points, less those that this version lacks."""
    sites = []
    for entry in ENTRY_POINTS.get(module.__name__, ()):
        outer, _, name = entry.name.rpartition(".")
        owner = getattr(module, outer, None) if outer else module
        real = vars(owner).get(name) if owner is not None else None
        if real is not None and not hasattr(real, "asyncload_adapter"):
            sites.append(_Site(functools.partial(setattr, owner, name), real, adapter(entry, real)))
    return sites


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
