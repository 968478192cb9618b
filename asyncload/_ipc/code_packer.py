"""Pickling the user's code and values for a fresh interpreter, and digests to compare them by."""

import contextlib
import dis
import functools
import importlib
import importlib.util
import io
import mmap
import operator
import os
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_128

from asyncload._ipc.objects import (
    SITE_FOLDER,
    cells_of,
    imports_in,
    is_generator,
    is_installed,
    state_bytes,
    steps_of,
)
from asyncload._ipc.serialization import Packer

_NEVER_THE_USERS = frozenset({"__main__", "__mp_main__", "asyncload", "numpy", "torch"})
_FILLERS = frozenset({"add", "append", "extend", "insert", "setdefault", "update"})
_REFLECTION = frozenset({"__dict__", "attrgetter", "dir", "getmembers", "methodcaller", "vars"})
_GLOBAL_GENERATORS = {
    "numpy": "random.mtrand._rand",
    "random": "random.__self__",
    "torch": "default_generator",
}

LRU_CACHE = type(functools.lru_cache(len))


# Which modules are the user's own.


def is_importable(module: Any) -> bool:
    """Whether a fresh interpreter is to import it, where cloudpickle would otherwise copy it."""
    if not issubclass(type(module), ModuleType) or not vars(module).get("__spec__"):
        return False
    name = module.__name__
    copied = ["__main__", *cloudpickle.list_registry_pickle_by_value()]
    return sys.modules.get(name) is module and not any(
        f"{name}.".startswith(f"{other}.") for other in copied
    )


def is_users(module: Any) -> bool:
    """Whether it is importable Python code from the user's folders, however that was installed."""
    return is_importable(module) and _is_users_spec(module.__spec__)


def code_before_import(name: str) -> tuple[CodeType, str] | None:
    """The code and package of a module of the user's, found without importing anything."""
    top, *inner = name.split(".")
    with contextlib.suppress(Exception):  # then the worker's import fails too
        spec: Any = importlib.util.find_spec(top)
        for part in inner:
            spec = PathFinder.find_spec(f"{spec.name}.{part}", [*spec.submodule_search_locations])
        if _is_users_spec(spec):
            return spec.loader.get_code(spec.name), spec.parent
    return None


def _is_users_spec(spec: ModuleSpec) -> bool:
    file = spec.origin if spec.has_location else None
    place = file or next(iter(spec.submodule_search_locations or ()), None)
    if not place or spec.name.partition(".")[0] in _NEVER_THE_USERS:
        return False
    if file and not file.endswith((".py", ".pyc")):
        return False
    if installed := SITE_FOLDER.match(place):
        return place[installed.end() + 1 :].partition("/")[0] in _from_folders(installed[0])
    return not is_installed(place)


@functools.cache
def _from_folders(site: str) -> frozenset[str]:
    """The top-level files and folders that `pip install .` has put here."""
    from importlib.metadata import PathDistribution  # slow to import, and seldom needed

    found: set[str] = set()
    for origin in Path(site).glob("*.dist-info/direct_url.json"):
        read = PathDistribution(origin.parent).read_text
        if '"dir_info"' in (read(origin.name) or "") and "conda" not in (read("INSTALLER") or ""):
            found.update(re.findall(r"^[^/,]+", read("RECORD") or "", re.MULTILINE))
    return frozenset(found)


# What a function's bytecode reads and writes.


class CodeUses(NamedTuple):
    """What a function does, with the functions and comprehensions inside it."""

    digest: str  # the same wherever its file is
    globals: frozenset[str]  # that it reads
    names: frozenset[str]  # all that could be an attribute that it reads
    imports: frozenset[str]  # a relative one starts with dots
    writes: frozenset[str]  # the globals, attributes, containers and keys that it sets or fills
    once: frozenset[str]  # flags, as in `if not done: set_up(); done = True`
    reflects: bool  # it may read attributes whose names it computes


@functools.lru_cache(maxsize=2**14)
def uses_of(code: CodeType) -> CodeUses:
    """Read a function's bytecode. This runs none of it."""
    inner = [uses_of(const) for const in code.co_consts if isinstance(const, CodeType)]
    steps = steps_of(code)
    texts = {const for const in code.co_consts if isinstance(const, str)}
    words = {text for text in texts if text.isidentifier()}
    words.update(*(re.findall(r"\.(\w+)", text) for text in texts if "{" in text))
    imports = set(imports_in(steps))
    if not {"__import__", "import_module", "modules"}.isdisjoint(code.co_names):
        imports |= {text for text in texts if re.fullmatch(r"\w[\w.]*", text)}
    writes = set(_writes(steps)) | (words if "setattr" in code.co_names else set())
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    constants = [
        sorted(map(repr, const)) if isinstance(const, frozenset) else const
        for const in code.co_consts
        if not isinstance(const, CodeType)
    ]
    body = code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants
    return CodeUses(
        xxh3_64_hexdigest(ascii([body, [uses.digest for uses in inner]]).encode()),
        frozenset(loaded.union(*(uses.globals for uses in inner))),
        frozenset(words.union(code.co_names, *(uses.names for uses in inner))),
        frozenset(imports.union(*(uses.imports for uses in inner))),
        frozenset(writes.union(*(uses.writes for uses in inner))),
        frozenset(set(_flags(steps)).union(*(uses.once for uses in inner))),
        _reflects(steps) or any(uses.reflects for uses in inner),
    )


def _writes(steps: list[dis.Instruction]) -> Iterator[str]:
    for at, step in enumerate(steps):
        before = steps[at - 1]
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"):
            yield step.argval
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _FILLERS:
            yield from _loaded(before)[-1:]
        elif step.opname == "STORE_SUBSCR" and type(before.argval) is str and not _loaded(before):
            yield before.argval
        elif step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            # In `a.b[key] = value`, the loads of `a` and `a.b` start where the store does.
            loads = [_loaded(s) for s in steps[:at] if _loaded(s) and _start(s) == _start(step)]
            yield from loads[-1] if loads else _loaded(before)


def _loaded(step: dis.Instruction) -> list[str]:
    """The variables or attribute that it loads. Newer Pythons load two variables at once."""
    if not re.match("LOAD_(ATTR|DEREF|FAST|GLOBAL|NAME)", step.opname):
        return []
    return [step.argval] if isinstance(step.argval, str) else list(step.argval)


def _start(step: dis.Instruction) -> Any:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _flags(steps: list[dis.Instruction]) -> Iterator[str]:
    """The globals and class attributes that it tests, and then sets to `True`."""
    tested: set[str] = set()
    for at, step in enumerate(steps):
        before = steps[at - 1]
        if step.opname.startswith("POP_JUMP"):
            tested.update(_loaded(before))
        elif step.opname == "STORE_GLOBAL" and step.argval in tested and before.argval is True:
            yield step.argval
        elif step.opname == "STORE_ATTR" and step.argval in tested:
            on_class = before.opname == "LOAD_GLOBAL" or before.argval == "cls"
            if on_class and steps[at - 2].argval is True:
                yield step.argval


def _reflects(steps: list[dis.Instruction]) -> bool:
    for at, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL" and step.argval == "getattr":
            name = next((s for s in steps[at + 2 :] if s.opname != "LOAD_ATTR"), step)
            ends = steps[min(steps.index(name) + 1, len(steps) - 1)].opname
            if name.opname != "LOAD_CONST" or not re.match("PRECALL|CALL|LOAD_CONST", ends):
                return True
        elif step.opcode in dis.hasname and step.argval in _REFLECTION:
            return True
    return False


# Pickling and hashing.


class Met(NamedTuple):
    """A function, class or module inside a pickle."""

    code: Any
    copied: bool  # it travels by value, with copies of its globals or class attributes


class Digest(NamedTuple):
    """A hash of a value. Equal values may still differ here, as sets do between processes."""

    value: bytes
    draws: bytes  # the states of the random generators in it, which `value` leaves out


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


def _global_generator(module: str) -> Any:
    return operator.attrgetter(_GLOBAL_GENERATORS[module])(importlib.import_module(module))


def module_of(code: Any) -> Any:
    """The module that a function or class claims to be from, if that is loaded."""
    return sys.modules.get(code.__module__) if isinstance(code.__module__, str) else None


def home_of(function: FunctionType) -> Any:
    """The importable module whose globals a function uses, if there is one."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if is_importable(module) and vars(module) is function.__globals__ else None


def is_library_code(function: FunctionType) -> bool:
    return (home := home_of(function)) is not None and not is_users(home)


def settings_of(function: FunctionType) -> dict[str, Any]:
    """A function's default arguments, closure and attributes, by name."""
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    found = dict(zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False))
    return found | cells_of(function) | (function.__kwdefaults__ or {}) | vars(function)


def is_bookkeeping(name: str, member: Any) -> bool:
    """Whether Python or a metaclass keeps this in a class or module for its own use."""
    if name.startswith(("_abc_", "__annotate")):
        return True
    special = name[:1] == name[-1:] == "_" and len(name) > 2
    return special and type(member) not in (FunctionType, classmethod, staticmethod, LRU_CACHE)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


class _GlobalsOf:
    def __init__(self, module: str) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self.module,)


class CodePacker(Packer):
    """Pickles as cloudpickle does, and notes the code that it meets."""

    def __init__(self) -> None:
        super().__init__({})
        self.met: dict[int, Met] = {}
        # `from random import random` binds the global generator, which must not travel as a copy.
        loaded = [module for module in _GLOBAL_GENERATORS if module in sys.modules]
        self.by_name: dict[int, Any] = {
            id(_global_generator(module)): (_global_generator, (module,)) for module in loaded
        }

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self.by_name:
            return self.by_name[id(value)]
        if issubclass(kind, type | FunctionType | LRU_CACHE):
            reduced = self.reduce_code(value)
            self.met.setdefault(id(value), Met(value, reduced is not NotImplemented))
            return reduced
        if issubclass(kind, ModuleType):
            self.met[id(value)] = Met(value, not is_importable(value))
        reduced = _reduce_memmap(value) if issubclass(kind, np.ndarray) else NotImplemented
        return reduced if reduced is not NotImplemented else super().reducer_override(value)

    def reduce_code(self, code: Any) -> Any:
        """How a function or class is rebuilt, or `NotImplemented` if it goes by name."""
        if type(code) is not LRU_CACHE:
            return Packer.reducer_override(self, code)
        if is_importable(module_of(code)) and "<locals>" not in code.__qualname__:
            return NotImplemented
        return _cached, (code.__wrapped__, code.cache_parameters())


class GlobalPacker(CodePacker):
    """Pickles a value that is to replace one in a module of the user's.

    The user's functions go by value, since their names may stand for others in a fresh import.
    They still use their modules' own globals.
    """

    def __init__(self, by_name: Mapping[int, Any]) -> None:
        super().__init__()
        self.by_name |= by_name

    def reduce_code(self, code: Any) -> Any:
        if type(code) is LRU_CACHE and is_users(module_of(code)):
            return _cached, (code.__wrapped__, code.cache_parameters())
        if type(code) is not FunctionType or not is_users(module_of(code) or home_of(code)):
            return super().reduce_code(code)
        make, arguments, state, *rest = self._dynamic_function_reduce(code)
        if home := home_of(code):
            arguments = (arguments[0], _GlobalsOf(home.__name__), *arguments[2:])
            state[1].update(__globals__={}, _cloudpickle_submodules=[])
        return make, arguments, state, *rest


class Hasher(CodePacker):
    """Makes a pickle that is only hashed, so it leaves out what differs from one run to the next.

    It reads all of a value, however large, and fails where pickling would.
    """

    def __init__(self, *, in_module: bool) -> None:
        """With `in_module` it describes what a `GlobalPacker` would send."""
        super().__init__()
        self._in_module = in_module
        self._draws = xxh3_128()

    def digest(self, value: Any) -> Digest:
        digest = xxh3_128(self.pack(value).pickled)
        for buffer in self.buffers:
            assert isinstance(buffer, memoryview)
            digest.update(buffer)
        return Digest(digest.digest(), self._draws.digest())

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            return str, (uses_of(value).digest,)
        if kind is io.TextIOWrapper:  # cloudpickle would read it, and send its text
            raise TypeError("it is an open file")
        if id(kind) not in self.met and not issubclass(kind, type):  # its pickle may not name it
            self.met[id(kind)] = Met(kind, self.reduce_code(kind) is not NotImplemented)
        if is_generator(kind) and id(value) not in self.by_name:
            self._draws.update(state_bytes(value))
            return str, (kind.__name__,)
        return super().reducer_override(value)

    def reduce_code(self, code: Any) -> Any:
        if issubclass(type(code), type):
            if (reduced := super().reduce_code(code)) is NotImplemented or len(reduced) < 3:
                return reduced
            members = {k: v for k, v in reduced[2][0].items() if not is_bookkeeping(k, v)}
            return str, (code.__qualname__,), (code.__bases__, sorted(members.items()))
        home = home_of(code) if type(code) is FunctionType else None
        in_module = self._in_module and is_users(module_of(code) or home)
        if not in_module and super().reduce_code(code) is NotImplemented:
            return NotImplemented
        if type(code) is LRU_CACHE:
            return str, ("lru_cache",), [code.__wrapped__]
        parts = settings_of(code)
        if is_library_code(code):
            if "__wrapped__" in parts:  # the rest of a library's decorator is its own business
                parts = {name: parts.get(name) for name in ("__wrapped__", "registry")}
        elif in_module and home:
            self.met[id(code)] = Met(code, False)
        else:
            used = sorted(uses_of(code.__code__).globals & code.__globals__.keys())
            parts["__globals__"] = {name: code.__globals__[name] for name in used}
        return str, (uses_of(code.__code__).digest,), [parts]
