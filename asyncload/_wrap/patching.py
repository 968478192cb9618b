"""Putting the hooks wherever the real functions are known by name, and taking them out again."""

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from asyncload._ipc.objects import ATOMS, attributes
from asyncload._workers.import_hook import ImportHook
from asyncload._wrap.clients import HOOK_MAKERS
from asyncload._wrap.hooks import CHANGERS, HOOKS, REAL
from asyncload._wrap.libraries import ENTRY_POINTS, adapter
from asyncload._wrap.routes import as_text, as_url

_HOOK_FOR = {id(real): getattr(HOOKS, f"hook_{name}") for name, real in REAL.items()}
_HOOK_FOR |= {id(real): HOOKS.hook_for(real) for real in CHANGERS}
_MAKERS = {
    module: {
        entry.name: functools.partial(adapter, entry) for entry in ENTRY_POINTS.get(module, ())
    }
    | HOOK_MAKERS.get(module, {})
    for module in ENTRY_POINTS.keys() | HOOK_MAKERS
}
_SEARCH_DEPTH, _SEARCH_ITEMS, _SEARCH_OBJECTS = 6, 32, 2000  # more is data, not code
_MARK = "asyncload_adapter"  # an attribute of each library's hook
_UNTOUCHED = ("asyncload", "posix", "_io", "importlib", "_frozen_importlib", "tokenize")
_ABILITIES = (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks)


class _Slot(NamedTuple):
    """An item or an attribute. Using it runs no code of the user's."""

    get: Callable[[], Any]
    set: Callable[[Any], None]

    @classmethod
    def item(cls, container: Any, key: Any) -> "_Slot":
        return cls(lambda: container[key], functools.partial(container.__setitem__, key))

    @classmethod
    def attribute(cls, owner: Any, name: str) -> "_Slot":
        if issubclass(type(owner), type):
            return cls(lambda: vars(owner)[name], functools.partial(type.__setattr__, owner, name))
        get, assign = object.__getattribute__, object.__setattr__
        return cls(lambda: get(owner, name), functools.partial(assign, owner, name))


class _Site(NamedTuple):
    """One place where a real function is known, and the hook that goes there."""

    place: _Slot
    real: Any
    hook: Any

    def swap(self, old: Any, new: Any) -> None:
        """Unless the user has put something else there since."""
        with contextlib.suppress(LookupError, AttributeError, ValueError):
            if self.place.get() is old:
                self.place.set(new)


class Patch:
    """Every place where a real function is known by name, and the hook that goes there.

    That covers `from os import listdir` and tarfile's own name for `open`, not only `os.listdir`.
    While it is applied, it also takes in each adapted library that is imported.
    """

    def __init__(self, code: Iterable[object]) -> None:
        """`code` is the user's objects and functions, which may hold a real function."""
        modules = {
            name: module
            for name, module in list(sys.modules.items())
            if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _UNTOUCHED
        }
        spaces = [object.__getattribute__(module, "__dict__") for module in modules.values()]
        self._sites = [s for name in _MAKERS.keys() & modules for s in _adapt(modules[name])]
        hook_for = _HOOK_FOR | {id(site.real): site.hook for site in self._sites}
        self._sites += [
            _item(space, name, hook_for[id(value)])
            for space in spaces
            if str(space.get("__name__")).partition(".")[0] not in _UNTOUCHED
            for name, value in list(space.items())
            if id(value) in hook_for
        ]
        search = _Search(hook_for, self._sites)
        for value in code:
            search.hooked(value, _SEARCH_DEPTH)
        if source := sys.modules.get("numpy.lib._datasource"):
            self._sites.append(_item(vars(source), "open", _numpy_opener(source.open)))
        if openers := sys.modules.get("nibabel.openers"):  # it keeps `open` in a table
            for table in (openers.Opener.compress_ext_map, openers.ImageOpener.compress_ext_map):
                self._sites.append(_item(table, None, (HOOKS.hook_open, *table[None][1:])))
        self._imports = ImportHook(_MAKERS, self._imported)

    def apply(self) -> None:
        for site in self._sites:
            site.swap(site.real, site.hook)
        for able in _ABILITIES:
            able.update(
                [_HOOK_FOR[id(real)] for real in (*REAL.values(), *CHANGERS) if real in able]
            )
        _set_globber(HOOKS.hook_scandir, HOOKS.hook_lstat)
        self._imports.install()

    def undo(self) -> None:
        self._imports.remove()
        for site in self._sites:
            site.swap(site.hook, site.real)
        for able in _ABILITIES:
            able.difference_update(_HOOK_FOR.values())
        _set_globber(REAL["scandir"], REAL["lstat"])

    def _imported(self, module: ModuleType) -> None:
        for site in _adapt(module):
            self._sites.append(site)
            site.swap(site.real, site.hook)


class _Search:
    """Finds the real functions that objects hold, as after `self.read = cv2.imread`."""

    def __init__(self, hook_for: dict[int, Any], sites: list[_Site]) -> None:
        self._hook_for = hook_for
        self._sites = sites
        self._seen: set[int] = set()

    def hooked(self, value: Any, depth: int) -> Any:
        """What is to take its place. One that can change stays, and its parts get sites."""
        kind = type(value)
        if kind in ATOMS or not depth or id(value) in self._hook_for:
            return self._hook_for.get(id(value), value)
        if kind is tuple and len(value) <= _SEARCH_ITEMS:
            parts = [self.hooked(part, depth - 1) for part in value]
            return tuple(parts) if any(map(operator.is_not, parts, value)) else value
        if kind is functools.partial and id(value.func) in self._hook_for:
            return functools.partial(self._hook_for[id(value.func)], *value.args, **value.keywords)
        if id(value) not in self._seen and len(self._seen) < _SEARCH_OBJECTS:
            self._seen.add(id(value))
            for place in _places_in(value):
                with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                    if (hook := self.hooked(part := place.get(), depth - 1)) is not part:
                        self._sites.append(_Site(place, part, hook))
            for owner in value.__bases__ if issubclass(kind, type) else [kind]:
                self.hooked(owner, depth - 1)
        return value


def _places_in(value: Any) -> list[_Slot]:
    """Where an object of the user's, or of an installed library's, holds others."""
    kind = type(value)
    if kind in (dict, list):
        keys = value if kind is dict else range(len(value))
        return [_Slot.item(value, key) for key in keys] if len(value) <= _SEARCH_ITEMS else []
    if kind is CellType:
        return [_Slot.attribute(value, "cell_contents")]
    owner = value if issubclass(kind, type) or kind is FunctionType else kind
    package = str(owner.__module__).partition(".")[0]
    if package in sys.stdlib_module_names or package == "asyncload" or _MARK in vars(owner):
        return []
    if kind is FunctionType:
        space, names = value.__globals__, ("__closure__", "__defaults__", "__kwdefaults__")
        used = [_Slot.item(space, name) for name in value.__code__.co_names if name in space]
        return used + [_Slot.attribute(value, name) for name in names]
    fields = vars(value) if value is owner else attributes(value)
    return [_Slot.attribute(value, name) for name in fields]


def _item(space: dict[Any, Any], key: Any, hook: Any) -> _Site:
    return _Site(_Slot.item(space, key), space[key], hook)


def _adapt(module: ModuleType) -> list[_Site]:
    """The sites of a library's entry points, less those that this version lacks."""
    sites = []
    for dotted, make in _MAKERS.get(module.__name__, {}).items():
        outer, _, name = dotted.rpartition(".")
        owner = getattr(module, outer, None) if outer else module
        real = vars(owner).get(name) if owner is not None else None
        if real is not None and not hasattr(real, _MARK):
            hook = make(real)
            if not isinstance(real, type):
                functools.update_wrapper(hook, real)
            setattr(hook, _MARK, True)
            sites.append(_Site(_Slot.attribute(owner, name), real, hook))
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
