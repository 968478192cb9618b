"""A digest of what a function does, to tell its results in the cache from another one's.

The user's functions count by their bytecode and by all that they refer to, and objects by what
pickle would keep of them. Installed code counts by its name and by the files that it is in.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import random
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from copyreg import dispatch_table
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from asyncload._ipc.objects import (
    ATOMS,
    attributes,
    cells_of,
    codes_in,
    imports_in,
    is_library,
    module_file,
    names_in,
    steps_of,
)
from asyncload._ipc.serialization import tensor_bytes

_MAX_READ = 2**26  # bytes; a larger file, mapped or named, counts by its size and time
_MAX_FOLDER = 100  # files; one with more holds data, and not a saved tokenizer
_MISSING = object()
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_LOCKS = type(threading.Lock()), type(threading.RLock())
# Generators are seeded before each call, so their state has no bearing on the result.
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator
_WRITING_CALLS = {"write_text", "write_bytes", "touch", "O_APPEND"}
_WRITING_MODES = {"a", "ab", "a+", "w", "wb", "w+", "r+b"}
_LOADS = "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR"

_Path = tuple[str, ...]  # the attributes that code reads from a variable: `args.model.size`


class CodeDigest(NamedTuple):
    """What can be told about a function."""

    code: str  # of the function and its objects, which is the same on another machine
    whole: str  # also of the libraries that it names, and the files and variables that it reads
    unknown: str | None  # the type of an object whose state cannot be read, if there is one
    simple: bool  # it refers to no instance, file or variable of the environment


def code_digest(function: Any) -> CodeDigest:
    """Digest a function, with the values, objects and helpers that it refers to."""
    walk = _Walk()
    with warnings.catch_warnings(action="ignore"):  # of objects that will stop being picklable
        try:
            code = walk.called(function, (), {})
        except RecursionError:
            code, walk.unknown = "", "deeply nested value"
    # Code that writes files is likely to name a log, which changes with every run.
    files = [] if walk.writes else [mark for p in sorted(walk.paths) for mark in walk.files_at(p)]
    whole = _hash([code, sys.version_info[:2], sorted(walk.libraries), walk.variables, files])
    return CodeDigest(code, whole, walk.unknown, walk.simple and not (files or walk.variables))


class _Walk:
    """Digests values, and gathers what lies outside them."""

    def __init__(self) -> None:
        self.libraries: set[str] = set()
        self.paths: set[str] = set()  # text that may name a file
        self.variables: list[tuple[str, str]] = []
        self.unknown: str | None = None
        self.simple = True
        self.writes = self._loads_folders = False
        self._done: dict[Any, tuple[str, Any]] = {}  # by id, with the value so that the id lasts

    def digest(self, value: Any) -> str:
        if type(value) in ATOMS:
            if type(value) is str and len(value) < 4096:
                self.paths.add(value)
            return _hash(value)
        if id(value) not in self._done:
            self._done[id(value)] = "cycle", value
            self._done[id(value)] = _hash([type(value).__name__, self._parts(value)]), value
        return self._done[id(value)][0]

    def called(self, function: Any, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> str:
        """Digest a callable, and of these arguments only as much as it reads."""
        if type(function) is functools.partial:
            return self.called(
                function.func, function.args + arguments, {**function.keywords, **named}
            )
        if type(function) is MethodType:
            return self.called(function.__func__, (function.__self__, *arguments), named)
        call = inspect.getattr_static(type(function), "__call__", None)
        if _is_users(call):
            return self.called(call, (function, *arguments), named)
        if not _is_users(function):
            return _hash(self._each([function, *arguments, *named, *named.values()]))
        key = id(function), *map(id, arguments), *named, *map(id, named.values())
        if key not in self._done:
            self._done[key] = "cycle", (function, arguments, named)
            parts = self._function_parts(function, arguments, named)
            self._done[key] = _hash(parts), (function, arguments, named)
        return self._done[key][0]

    def files_at(self, path: str) -> list[Any]:
        """The contents of a file, or of a small folder if the code calls `from_pretrained`."""
        with contextlib.suppress(OSError, ValueError):
            if self._loads_folders and os.path.isdir(path):
                if len(names := os.listdir(path)) <= _MAX_FOLDER:
                    inside = (os.path.join(path, name) for name in sorted(names))
                    return [_contents(file) for file in inside if os.path.isfile(file)]
            elif os.path.isfile(path) and not path.startswith(("/proc/", "/sys/")):
                return [_contents(path)]
        return []

    def _each(self, members: Any) -> list[Any]:
        values = list(members)
        if len(values) > _MAX_FOLDER and {*map(type, values)} <= ATOMS:  # such as a vocabulary
            return values
        return [self.digest(value) for value in values]

    def _parts(self, value: Any) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (tuple, list):
            return self._each(value)
        if kind in (set, frozenset):  # their order differs between processes
            return sorted(map(ascii, self._each(value)))
        if kind in (dict, MappingProxyType):
            return self._each(value), self._each(value.values())
        if kind in (complex, range, slice, bytearray) or isinstance(value, np.generic | np.dtype):
            return repr(value)
        if kind is CodeType:
            names = value.co_names, value.co_varnames, value.co_exceptiontable
            return value.co_code, names, self._each(value.co_consts)
        if kind in (functools.partial, MethodType) or _is_users(value):
            return self.called(value, (), {})
        if kind in (staticmethod, classmethod):
            return self.digest(value.__func__)
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, ModuleType):
            return self._module_parts(value)
        if isinstance(value, np.ndarray):
            return self._array_parts(value)
        if torch and isinstance(value, torch.Tensor):
            with contextlib.suppress(Exception):  # it is sparse, say, and pickle may know it
                data = tensor_bytes(value.detach().cpu().resolve_conj().resolve_neg())
                return value.shape, value.dtype, xxh3_64_hexdigest(data.data)
        if kind is FunctionType:
            self._note_library(value.__globals__.get("__name__"))
            settings = [value.__defaults__, value.__kwdefaults__, *cells_of(value).values()]
            return value.__module__, value.__qualname__, self._each(settings)
        if kind is BuiltinFunctionType and isinstance(value.__self__, ModuleType | type | None):
            self._note_library(value.__module__)
            return value.__module__, value.__qualname__
        self.simple = False
        return self._instance_parts(value)

    def _instance_parts(self, value: Any) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        if isinstance(value, _LOCKS + _GENERATORS + ((torch.Generator,) if torch else ())):
            return None
        if any(value is stream for stream in (sys.stdout, sys.stderr)):
            return None
        if isinstance(value, os.PathLike):
            return self.digest(os.fspath(value))
        if kind is property:
            return self.digest(value.fget)
        if kind is functools.cached_property:
            return self.digest(value.func)
        if isinstance(value, weakref.ref):
            return self.digest(value())
        if "__wrapped__" in attributes(value) and kind.__module__ == "functools":  # a cache
            return self.digest(value.__wrapped__)
        try:
            reduce = dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
            if isinstance(reduced, str):  # it is a global of its module, as a ufunc is
                self._note_library(getattr(value, "__module__", None))
                return self.digest(kind), reduced
            parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
        except RecursionError:
            raise
        except Exception:
            self.unknown = self.unknown or f"{kind.__module__}.{kind.__qualname__}"
            parts = [attributes(value)]
        return self.digest(kind), self._each(parts)

    def _array_parts(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject or array.dtype.kind == "T":
            return array.shape, self._each(array.ravel().tolist())
        form = array.shape, array.dtype, self.digest(attributes(array).get("_mask"))
        if array.nbytes > _MAX_READ and isinstance(array, np.memmap) and array.mode == "r":
            whole = array
            while isinstance(whole.base, np.memmap):
                whole = whole.base
            start = whole.offset + array.ctypes.data - whole.ctypes.data
            return form, array.strides, start, _stamp(str(array.filename))
        return form, xxh3_64_hexdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _class_parts(self, kind: type) -> Any:
        module = kind.__module__ if isinstance(kind.__module__, str) else "builtins"
        if is_library(module) or kind.__flags__ & _IMMUTABLE:  # as a compiled class is
            self._note_library(module)
            return module, kind.__qualname__
        # Python's own bookkeeping differs once a class has been pickled, or has moved in its file.
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if not name.startswith(("__", "_abc_"))
            or (type(member) is FunctionType and not name.startswith("__annotate"))
        }
        self.simple &= all(type(m) is FunctionType or name[0] != "_" for name, m in members.items())
        return kind.__name__, self._each(kind.__bases__), self.digest(members)

    def _module_parts(self, module: ModuleType) -> Any:
        if is_library(module.__name__):
            self._note_library(module.__name__)
            return module.__name__
        self.simple = False
        return self.digest({k: v for k, v in sorted(vars(module).items()) if k[:2] != "__"})

    def _function_parts(
        self, function: FunctionType, arguments: tuple[Any, ...], named: Mapping[str, Any]
    ) -> Any:
        code = function.__code__
        positional = code.co_varnames[: code.co_argcount]
        defaults = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
        bound = dict(defaults) | (function.__kwdefaults__ or {}) | cells_of(function) | dict(named)
        bound |= dict(zip(positional, arguments, strict=False))
        reads, imports = _reads_in(code)
        names = names_in(code)
        texts = {c for inner in codes_in(code) for c in inner.co_consts if type(c) is str}
        self.writes |= bool(names & _WRITING_CALLS or ("open" in names and texts & _WRITING_MODES))
        self._loads_folders |= "from_pretrained" in names
        if names & {"environ", "getenv"}:
            self.variables += [(key, os.environ[key]) for key in sorted(texts & os.environ.keys())]
        parts: list[Any] = [self.digest(code), self._each(arguments[len(positional) :])]
        loaded = {name for name, _ in reads}
        if loaded & {"super", "locals"}:  # these read variables without naming them
            parts.append(self.digest(bound))
        if loaded & {"globals", "eval", "exec"}:
            self.unknown = self.unknown or "variable that is looked up by eval or globals()"
        declared = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
        parts.append(self.digest({k: v for k, v in named.items() if k not in declared}))
        for name, chain in sorted(reads):
            value = bound.get(name, _MISSING)
            if value is _MISSING and name in names:
                value = function.__globals__.get(name, _MISSING)
            if value is not _MISSING:
                parts.append((name, chain, self._read(value, chain)))
        package = function.__globals__.get("__package__")
        parts += [self._imported(name, package) for name in sorted(imports)]
        own = {name: value for name, value in vars(function).items() if name[:2] != "__"}
        return parts, self.digest(own)

    def _read(self, value: Any, chain: _Path) -> str:
        """Digest only the attributes that are read: a configuration's others may change freely."""
        for name in chain:
            if isinstance(value, type) or (
                isinstance(value, ModuleType) and is_library(value.__name__)
            ):
                break
            self.simple = False
            member = inspect.getattr_static(type(value), name, _MISSING)
            if type(member) is property and _is_users(member.fget):
                return self.called(member.fget, (value,), {})
            if name in (own := attributes(value)) and type(member) is not property:
                value = own[name]
            elif _is_users(member):
                return self.called(member, (value,), {})
            else:
                break
        return self.digest(value)

    def _imported(self, name: str, package: str | None) -> str:
        """Digest a module that a function imports as it runs. A library is left unimported."""
        try:
            name = importlib.util.resolve_name(name, package)
            if is_library(top := name.partition(".")[0]):
                self._note_library(top)
                return name
            return self.digest(importlib.import_module(name))
        except Exception:  # the function will meet the same fault
            return name

    def _note_library(self, module: str | None) -> None:
        top = (module or "").partition(".")[0]
        if top and top not in sys.stdlib_module_names:
            self.simple &= top != "asyncload"  # whose decoders have changed between releases
            for file in filter(None, map(module_file, {top, module or top})):
                with contextlib.suppress(OSError):
                    self.libraries.add(f"{top} {_stamp(file)}")


def _reads_in(code: CodeType) -> tuple[set[tuple[str, _Path]], set[str]]:
    """Each variable that code loads, with the attributes that follow, and what it imports."""
    reads, imports = set(), set[str]()
    for inner in codes_in(code):
        steps = steps_of(inner)
        imports.update(imports_in(steps))
        cells = inner.co_cellvars + inner.co_freevars
        for at, step in enumerate(steps):
            if any(load in step.opname for load in _LOADS):
                *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
                end = at + 1
                while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    end += 1
                found = {(name, tuple(s.argval for s in steps[at + 1 : end]))}
                found |= {(other, ()) for other in others}
                # To load a cell itself is only to hand it to the inner code, which is read too.
                reads |= {r for r in found if not ("FAST" in step.opname and r[0] in cells)}
    return reads, imports


def _is_users(function: Any) -> bool:
    """Whether it is a function of the user's. A decorator copies `__module__`, but not globals."""
    return type(function) is FunctionType and not is_library(function.__globals__.get("__name__"))


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _contents(path: str) -> Any:
    if os.path.getsize(path) > _MAX_READ:
        return _stamp(path)
    with open(path, "rb") as file:
        return xxh3_64_hexdigest(file.read())


def _hash(parts: Any) -> str:
    return xxh3_128_hexdigest(ascii(parts).encode())
