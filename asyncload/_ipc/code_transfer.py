"""Sending the user's code and data to a fresh interpreter, in one anonymous file.

The file holds two pickles, and then where the second starts. The first is the value. The second,
which is loaded first, has the globals and class attributes that it uses from the user's modules.

A fresh interpreter imports those modules anew, and so misses what the trainer has set in them. The
trainer makes a `Survey` of the values in use, and `apply` replaces each that differs from the fresh
import's. Equal ones are not even unpickled. A value that cannot be pickled is taken apart, down to
its handles: locks, clients and open files, of which the fresh import must have its own.
"""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import operator
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from asyncload._errors import AsyncloadError
from asyncload._ipc.arena import anonymous_file, map_file
from asyncload._ipc.code_packer import (
    LRU_CACHE,
    CodePacker,
    CodeUses,
    Digest,
    GlobalPacker,
    Hasher,
    Met,
    code_before_import,
    home_of,
    is_bookkeeping,
    is_importable,
    is_library_code,
    is_users,
    module_of,
    settings_of,
    uses_of,
)
from asyncload._ipc.objects import attributes
from asyncload._ipc.serialization import Packer, is_plain_tensor, unpack

_MAX_DEPTH = 12  # to which a value is taken apart
_DESCRIPTOR_NAME = re.compile(r"(^|_)(fd|fileno|descriptor)s?($|_)", re.IGNORECASE)
_MISSING: Any = object()

_replaced = contextlib.ExitStack()  # closing it makes the modules a fresh import again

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


def _reduce_shared(tensor: Any) -> tuple[Any, ...]:
    """Name a tensor's shared memory. Unlike torch's own pickle, this one loads more than once."""
    from torch.multiprocessing import get_sharing_strategy

    storage = tensor.untyped_storage()
    if get_sharing_strategy() == "file_system":  # type: ignore[no-untyped-call]
        place = storage._share_filename_cpu_()
    else:
        descriptor, size = storage._share_fd_cpu_()
        place = f"/proc/{os.getpid()}/fd/{descriptor}", size
    return _shared, (place, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def _shared(place: tuple[Any, ...], dtype: Any, *layout: Any) -> Any:
    import torch

    storages: Any = torch.UntypedStorage
    if len(place) == 3:
        storage = storages._new_shared_filename_cpu(*place)
    else:
        with open(place[0], "r+b") as file:
            storage = storages._new_shared_fd_cpu(file.fileno(), place[1])
    return torch.empty(0, dtype=dtype).set_(storage, *layout)


class _RosterPacker(CodePacker):
    shares_memory = False

    def reducer_override(self, value: Any) -> Any:
        if self.shares_memory and is_plain_tensor(value) and value.is_shared() and value.numel():
            return _reduce_shared(value)
        if type(value) is not _Roster:
            return super().reducer_override(value)
        self.roots = list(self.met.values())
        self.carried, copied = Survey(self.roots).pack()
        found = {id(code): code for code in [*(met.code for met in self.roots), *copied]}
        self.roster = [code for code in found.values() if isinstance(code, type | FunctionType)]
        return list, (self.roster,)


def pack(value: Any, *, shares_memory: bool = False) -> PackedCode:
    """Write a value, and the globals it uses, to a file. `TypeError` if it cannot be pickled.

    With `shares_memory`, its tensors in shared memory stay shared, for a reader on this machine.
    """
    packer = _RosterPacker()
    packer.shares_memory = shares_memory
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
    apply(unpack(view[offset:], ()))
    return Unpacked(*unpack(view, ()))


# Surveying the user's modules, in the trainer.


class _Place(NamedTuple):
    """Where a value is kept."""

    module: str  # empty for the value that was packed
    owner: str  # the qualified name of a class in it, if any
    keys: tuple[Any, ...]  # a name there, and then attributes and items

    def __str__(self) -> str:
        steps = (f".{k}" if str(k).isidentifier() else f"[{k!r:.80}]" for k in self.keys)
        return ".".join(filter(None, self[:2])) + "".join(steps)

    def is_within(self, places: set["_Place"]) -> bool:
        return any((*self[:2], self.keys[: n + 1]) in places for n in range(len(self.keys)))


class _Entry(NamedTuple):
    """The trainer's value at one place."""

    mark: Digest | str  # a digest if it can be pickled, and otherwise what kind of thing it is
    needed: bool  # the code certainly uses it
    keys: list[Any] | None = None  # those of its parts, if it was taken apart
    pickled: Any = None


class Survey:
    """The present values of all that some code uses from the user's modules.

    It first follows the names in the code. It then adds what the code might reach in other ways,
    such as a method that a library calls. Those values are sent too, but are never an error.
    """

    def __init__(self, roots: Iterable[Met], value: Any = None) -> None:
        """`value` is not sent, but counts in `differs_from`."""
        self._entries: dict[_Place, _Entry] = {}
        self._values: dict[_Place, Any] = {}
        self._digests: dict[tuple[int, bool], Digest | None] = {}
        self._pending = list(roots)
        self._reached: dict[tuple[int, bool], Any] = {}
        self._owners: dict[int, Any] = {}  # the modules and classes that code can get hold of
        self._names: set[str] = set()
        self._imports: set[str] = set()
        self._writers: list[frozenset[str]] = []  # what each function writes
        self._flags: set[tuple[str, str]] = set()  # a module and a name
        self._reflects = False
        self._sure = True
        self._visit(_Place("", "", ("value",)), value)
        self._follow()
        self._sure = False
        self._follow()
        self._left = self._made_on_demand()

    def differs_from(self, old: "Survey") -> bool:
        """Whether anything has changed, but for the states of generators, which workers seed."""
        now, before = (
            {
                place: mark.value if isinstance(mark, Digest) else mark
                for place, (mark, *_) in entries.items()
                if not place.is_within(self._left)
            }
            for entries in (self._entries, old._entries)
        )
        return now != before

    def forget_values(self) -> "Survey":
        """Keep only what `differs_from` needs, so that a replaced value can be freed."""
        self._values, self._reached, self._owners = {}, {}, {}
        return self

    def pack(self) -> tuple[dict[_Place, _Entry], list[type]]:
        """What `apply` takes, and the script's classes that are in it."""
        sentinels = {
            id(value): (_value_at, (place,))
            for place, value in self._values.items()
            if type(value) is object
        }
        carried = {}
        classes: list[type] = []
        pickles: dict[int, Any] = {}  # so that two names for one object stay so
        for place, entry in self._entries.items():
            if not place.module or place.is_within(self._left):
                continue
            value = self._values[place]
            if isinstance(entry.mark, Digest) and id(value) not in pickles:
                pickles[id(value)] = None
                with contextlib.suppress(Exception):  # which matters only if it differs
                    packer = GlobalPacker({} if type(value) is object else sentinels).pack(value)
                    packer.write((pickled := np.empty(packer.size, np.uint8)).data)
                    pickles[id(value)] = pickled
                    copies = [met.code for met in packer.met.values() if met.copied]
                    classes += filter(_is_a_scripts_class, copies)
            carried[place] = entry._replace(pickled=pickles.get(id(value)))
        return carried, classes

    def _follow(self) -> None:
        """Go on until the code that has been found leads to no more."""
        known = None
        while known != (known := (len(self._entries), len(self._reached))):
            while self._pending:
                code, copied = self._pending.pop()
                if (id(code), copied) not in self._reached:
                    self._reached[id(code), copied] = code
                    self._reach(code, copied)
            for owner in list(self._owners.values()):
                for name, member in list(vars(owner).items()):
                    if type(name) is str and self._may_use(owner, name, member):
                        self._bind(owner, name)

    def _reach(self, code: Any, copied: bool) -> None:
        if issubclass(type(code), ModuleType):
            if is_users(code):
                self._owners[id(code)] = code
        elif issubclass(type(code), type):
            if not copied and is_users(module_of(code)):
                kinds = [*code.__mro__, type(code)]
                self._owners |= {id(kind): kind for kind in kinds if _is_users_class(kind)}
        else:
            if not copied and is_users(module := module_of(code)):
                first, *inner = code.__qualname__.split(".")
                if "<locals>" not in inner:
                    self._names.update(inner)
                    self._bind(module, first)
            if type(code) is FunctionType and not is_library_code(code):
                self._read(code, uses_of(code.__code__), None if copied else home_of(code))

    def _read(self, function: FunctionType, uses: CodeUses, home: ModuleType | None) -> None:
        """Take in what a function uses. With no `home`, its globals travel inside it."""
        self._take_in(uses, function.__globals__.get("__package__"))
        if self._sure and function.__name__ not in ("__init__", "__post_init__"):
            self._writers.append(uses.writes)
            self._flags |= {(function.__module__, name) for name in uses.once}
        if home:
            for name in sorted(uses.globals):
                self._bind(home, name)
            if uses.globals & {"eval", "globals"}:
                self._owners[id(home)], self._reflects = home, True

    def _take_in(self, uses: CodeUses, package: str | None) -> None:
        """Note the names that code uses, and follow the imports that it will make."""
        self._names |= uses.names
        self._reflects |= uses.reflects
        for name in sorted(uses.imports):
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, package)
            while name and name not in self._imports:
                self._imports.add(name)
                if name in sys.modules:
                    self._pending.append(Met(sys.modules[name], False))
                elif found := code_before_import(name):  # it may read a module that is loaded
                    self._take_in(uses_of(found[0]), found[1])
                name = name.rpartition(".")[0]

    def _may_use(self, owner: Any, name: str, member: Any) -> bool:
        if is_bookkeeping(name, member):
            return False
        if name in ("__init__", "__post_init__") and self._sure:
            return owner.__name__ in self._names
        if name in self._names or name.endswith("__"):
            return True
        if not isinstance(owner, type):
            return self._reflects and not self._sure and not issubclass(type(member), ModuleType)
        bases = [base for base in owner.__mro__[:-1] if not is_users(module_of(base))]
        if hasattr(type(member), "__get__"):  # a method or property
            return not self._sure or any("__call__" in vars(base) for base in bases)
        return not self._sure and (self._reflects or bool(bases))

    def _bind(self, owner: Any, name: str) -> None:
        if isinstance(owner, type):
            place = _Place(owner.__module__, owner.__qualname__, (name,))
        else:
            place = _Place(owner.__name__, "", (name,))
        value = vars(owner).get(name, _MISSING)
        own = _MISSING, os.environ, sys.argv, sys.modules, sys.path, sys.stderr, sys.stdout
        if place in self._entries or is_bookkeeping(name, value) or any(value is v for v in own):
            return
        if isinstance(value, functools.cached_property):
            self._writers.append(frozenset([name]))
        self._visit(place, value)

    def _visit(self, place: _Place, value: Any, outer: tuple[int, ...] = ()) -> None:
        self._values[place] = value  # which also keeps its id its own
        in_module = bool(place.module)
        if (key := (id(value), in_module)) not in self._digests:
            self._digests[key] = _digest(value, self._pending, in_module=in_module)
        if (digest := self._digests[key]) and not _is_descriptor(place, value):
            self._entries[place] = _Entry(digest, self._sure)
            return
        parts = _parts(value) if len(outer) < _MAX_DEPTH and id(value) not in outer else None
        keys = None if parts is None else list(parts)
        if keys and not _digest(keys, []):
            parts = keys = None
        self._entries[place] = _Entry(_kind(value), self._sure, keys)
        for name, part in (parts or {}).items():
            self._visit(place._replace(keys=(*place.keys, name)), part, (*outer, id(value)))
        if parts is None:  # a handle may still call the user's functions, as a decorator does
            calls = [part for part in attributes(value).values() if type(part) is FunctionType]
            self._pending += [Met(code, not in_module) for code in calls]

    def _made_on_demand(self) -> set[_Place]:
        """The places that the code fills for itself, with something that must not be sent.

        Those are handles, whatever is written along with one, and flags that say "set up already".
        """
        written = frozenset[str]().union(*self._writers)
        left: set[_Place] = set()
        beside: dict[tuple[str, str], set[str]] = {}  # by owner
        for place, entry in self._entries.items():
            if isinstance(entry.mark, str) and (names := written.intersection(place.keys)):
                self._entries[place] = entry._replace(needed=False)
                beside.setdefault(place[:2], set()).update(*(w for w in self._writers if w & names))
                if entry.keys is None:
                    left.add(place)
        for place, entry in reversed(self._entries.items()):  # parts before their wholes
            name = place.keys[-1]
            if isinstance(entry.mark, Digest):
                is_flag = (place.module, name) in self._flags and self._values[place] is True
                if is_flag or name in beside.get(place[:2], ()):
                    left.add(place)
            elif entry.keys and all((*place[:2], (*place.keys, k)) in left for k in entry.keys):
                left.add(place)
        return {place for place in left if place.module}


def _digest(value: Any, met: list[Met], *, in_module: bool = True) -> Digest | None:
    """Digest a value, and add the code in it to `met`. `None` if it cannot be pickled."""
    hasher = Hasher(in_module=in_module)
    try:
        return hasher.digest(value)
    except Exception:
        return None
    finally:
        met += hasher.met.values()


def _is_a_scripts_class(code: Any) -> bool:
    return isinstance(code, type) and not is_importable(module_of(code))


def _is_users_class(kind: type) -> bool:
    return is_users(module_of(kind)) and _owner(kind.__module__, kind.__qualname__) is kind


def _is_descriptor(place: _Place, value: Any) -> bool:
    """Whether it holds a file descriptor, which pickles but means nothing in another process."""
    if not _DESCRIPTOR_NAME.search(str(place.keys[-1])):
        return False
    numbers = value.values() if type(value) is dict else value if type(value) is list else [value]
    return any(type(n) is int and n > 2 and os.path.exists(f"/dev/fd/{n}") for n in numbers)


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a value that cannot be pickled is made of. `None` for a library's handle."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict(dict.items(value))
    if issubclass(kind, list | tuple):
        return dict(enumerate(value))
    if kind is FunctionType:
        return None if is_library_code(value) else settings_of(value)
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if bound := {n: getattr(value, n) for n in ("__self__", "__func__") if n in vars(kind)}:
        return bound
    if issubclass(kind, type | ModuleType | LRU_CACHE):
        return None
    is_plain = issubclass(kind, SimpleNamespace | argparse.Namespace) or callable(value)
    is_own = is_users(module := module_of(kind)) or (module and not is_importable(module))
    return attributes(value) if is_plain or is_own else None


def _kind(value: Any) -> str:
    """What can be compared of a handle: its type, and what it reads from or holds, if it says."""
    kind, detail = type(value), ""
    with contextlib.suppress(Exception):
        if kind is FunctionType:
            detail = f"{value.__qualname__}, {uses_of(value.__code__).digest}"
        elif issubclass(kind, list | tuple):
            detail = f"length {len(value)}"
        elif kind.__module__ == "multiprocessing.sharedctypes":
            detail = str(np.ctypeslib.as_array(value.get_obj()).tolist())
        elif kind.__module__ == "botocore.client":
            detail = value.meta.endpoint_url.rpartition("@")[2]
        elif _parts(value) is None and value.mode in ("r", "rb"):
            detail = os.path.basename(getattr(value, "filename", None) or value.name)
    return f"{kind.__qualname__}({detail})" if detail else kind.__qualname__


# Applying a survey, in the fresh interpreter.


def apply(carried: dict[_Place, _Entry]) -> None:
    """Give this process's modules the trainer's values. Raises if one cannot be had here."""
    _replaced.close()
    loaded: dict[int, Any] = {}
    while carried:  # one module may import only once another has its values
        for module in dict.fromkeys(place.module for place in carried):
            with contextlib.suppress(Exception):  # if the code needs it, its own import will say
                importlib.import_module(module)
        ready = {place: entry for place, entry in carried.items() if place.module in sys.modules}
        carried = {place: entry for place, entry in carried.items() if ready and place not in ready}
        _update({place: e for place, e in ready.items() if _differs(place, e)}, loaded)


def _update(stale: dict[_Place, _Entry], loaded: dict[int, Any]) -> None:
    """`loaded` has the values that have been unpickled, by the ids of their pickles."""
    lacking: set[_Place] = set()
    for place, entry in stale.items():
        if place.is_within(lacking):
            continue
        try:
            if isinstance(entry.mark, Digest) and entry.pickled is not None:
                if id(entry.pickled) not in loaded:
                    loaded[id(entry.pickled)] = unpack(entry.pickled.data, ())
                _replace(place, loaded[id(entry.pickled)])
            elif entry.keys is not None and _kind(fresh := _value_at(place)) == entry.mark:
                for key in (_parts(fresh) or {}).keys() - set(entry.keys):
                    _replace(place._replace(keys=(*place.keys, key)), _MISSING)
            else:
                what = f"a {entry.mark!s:.200}" if isinstance(entry.mark, str) else "it"
                raise TypeError(f"{what} cannot be pickled")
        except Exception as error:
            lacking.add(place)
            if entry.needed:
                raise AsyncloadError(
                    f"{place} is not what a fresh import of {place.module} makes it, and cannot "
                    f"be sent to the workers: {error}. Set it in worker_init_fn, make it on first "
                    "use in the function that needs it, or pass num_workers=0."
                ) from error


def _differs(place: _Place, entry: _Entry) -> bool:
    if _owner(place.module, place.owner) is _MISSING:
        return False
    if (fresh := _value_at(place)) is _MISSING or entry.keys is not None:
        return True
    return entry.mark != (_digest(fresh, []) if isinstance(entry.mark, Digest) else _kind(fresh))


def _owner(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(sys.modules[module]) if name else sys.modules[module]
    except (AttributeError, KeyError):
        return _MISSING


def _holders(place: _Place) -> Iterator[Any]:
    """The module or class, and then each value on the way."""
    yield (value := _owner(place.module, place.owner))
    for depth, key in enumerate(place.keys):
        yield (value := ((_parts(value) or {}) if depth else vars(value)).get(key, _MISSING))


def _value_at(place: _Place) -> Any:
    return list(_holders(place))[-1]


def _replace(place: _Place, value: Any) -> None:
    *_, holder, old = _holders(place)
    _put(holder, place.keys[-1], value)
    _replaced.callback(_put, holder, place.keys[-1], old)


def _put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, FunctionType):
        code = holder.__code__
        parameters, defaults = code.co_varnames[: code.co_argcount], holder.__defaults__ or ()
        if key in code.co_freevars and holder.__closure__:
            holder.__closure__[code.co_freevars.index(key)].cell_contents = value
        elif key in parameters:
            pairs = zip(parameters[-len(defaults) :], defaults, strict=True)
            holder.__defaults__ = tuple(value if name == key else old for name, old in pairs)
        else:
            keywords = holder.__kwdefaults__ or {}
            _put(keywords if key in keywords else vars(holder), key, value)
    elif isinstance(holder, dict | list):
        operator.delitem(holder, key) if value is _MISSING else operator.setitem(holder, key, value)
    elif isinstance(holder, tuple):
        raise TypeError("it is in a tuple, beside something that cannot be pickled")
    else:
        base: Any = type if isinstance(holder, type) else object
        base.__delattr__(holder, key) if value is _MISSING else base.__setattr__(holder, key, value)
