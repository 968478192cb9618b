"""Opens what earlier releases stored, where today's code would write it differently.

Each section is named for a stored format, and has a fixture under `tests/`. The first release is
0.1.0. A format that has only gained fields needs nothing here, as its reader gives them defaults:
so it is with saved sources and `state_dict`s.
"""

import base64
import contextlib
import functools
import importlib
import importlib.util
import os
import re
import struct
import sys
import types
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from asyncload._ipc.objects import cells_of, is_library, names_in

# Pickles: pickled sources, decoded cache entries, and the items whose digests are their keys
#
# A pickle names each class by its module. A class that can be part of an item also sets its
# `__module__` to the former one, since any other name would change the key of its entries.

# Within `_sources`: each module that is gone, the one that took its place, and the classes.
_FORMER_MODULES = {
    "archives.table": ("archives.index", ("ArchiveTable", "_Zipped")),
    "arrays.table": ("arrays", ("ArrayTable", "Rows", "_Row")),
    "lazy": ("compact", ("LazyFiles", "LazyTable")),
    "nests": ("columns", ("Choices", "Lists", "Records", "Row")),
}


def add_former_modules() -> None:
    """Let `pickle` import the modules that are gone. Each loads a class when asked for it."""
    for former, (home, names) in _FORMER_MODULES.items():
        module = importlib.util.module_from_spec(ModuleSpec(f"asyncload._sources.{former}", None))
        vars(module)["__getattr__"] = functools.partial(_moved_class, module, home, names)
        sys.modules[module.__name__] = module


def _moved_class(former: types.ModuleType, home: str, names: tuple[str, ...], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {former.__name__!r} has no attribute {name!r}")
    found = vars(former)[name] = getattr(
        importlib.import_module(f"asyncload._sources.{home}"), name
    )
    return found


# Versions of files, as the first release wrote them
#
# Caches, archive indexes and saved sources hold versions, alone or joined into longer strings.

# Size and modification time, then the change time that 0.1.0 added to every local version.
_LOCAL = re.compile(r"\b([0-9a-f]+-[0-9a-f]{15,16})-[0-9a-f]{15,16}\b")
# Cloud Storage's ETag, which 0.1.0 used, is a protocol buffer that starts with the generation.
_GOOGLE_ETAG = re.compile(r"(?<![\w+/])C[I-P][A-Za-z0-9+/]{13}[A-Za-z0-9+/=](?![\w+/=])")
_CHANGED_FORM = re.compile(rf"-[0-9a-f]{{15,16}}\b|\b\d{{16}}\b|{_GOOGLE_ETAG.pattern}")


def current_form(version: str) -> str:
    """The same version as it would be written today."""
    return _GOOGLE_ETAG.sub(_generation, _LOCAL.sub(r"\1", version))


def has_other_form(version: str) -> bool:
    """Whether some other string could be the same version."""
    return _CHANGED_FORM.search(version) is not None


def _generation(etag: re.Match[str]) -> str:
    data = base64.b64decode(etag[0])
    if data[9] != 0x10:  # the second field's tag
        return etag[0]
    return str(sum((byte & 0x7F) << 7 * at for at, byte in enumerate(data[1:9])))


# States of a shuffled mix, in versions 1 to 3
#
# Such a mix drew an epoch's items, and was then shuffled like any other source. These states have
# no cursor for each source, so an epoch that one is partway through must end in that order.


def is_before_mix_cursors(state: Any) -> bool:
    """Whether a shuffled mix must read this state as any other source would."""
    return isinstance(state, Mapping) and state.get("version") in (1, 2, 3)


# Keys of decoded entries, as the first release made them
#
# A key is a digest of a serialized item. A row of an array or a member of an archive holds its
# file's version, so its key changed with the form of versions.

_HEAD = struct.Struct("<QQ")  # of a serialized item: its pickle's length, and its buffers' count
_FRAME = b"\x80\x05\x95"  # protocol 5 and a frame, whose length follows in eight bytes
_SHORT_TEXT = b"\x8c"  # followed by a length in one byte


@functools.lru_cache(4096)
def old_local_version(path: str, version: str) -> str:
    """A local file's version with its change time added. It blocks."""
    return f"{version}-{os.stat(path).st_ctime_ns:x}"


def old_google_version(generation: str) -> str:
    """The ETag: a protocol buffer of the generation, and of the metadata's, which is usually 1."""
    digits = [int(generation) >> 7 * at & 0x7F | 0x80 * (at < 7) for at in range(8)]
    return base64.b64encode(bytes([0x08, *digits, 0x10, 1])).decode()


def with_versions(item: bytes, old: dict[str, str]) -> bytes:
    """The serialized item with these versions replaced. One with large arrays stays as it is."""
    pickled, start = item[_HEAD.size :], len(_FRAME) + 8
    if _HEAD.unpack_from(item)[1] or pickled[:start] != _frame(len(pickled) - start):
        return item
    body = pickled[start:]
    for version, replacement in old.items():
        body = body.replace(_pickled(version), _pickled(replacement))
    return _HEAD.pack(start + len(body), 0) + _frame(len(body)) + body


def _frame(length: int) -> bytes:
    return _FRAME + length.to_bytes(8, "little")


def _pickled(text: str) -> bytes:
    return _SHORT_TEXT + bytes([len(text)]) + text.encode()


# Digests of `decode`, as the first two releases stored them in decoded entries
#
# They overlook the state of objects, so they are compared only for a function that refers to none.


class _Overlooked(Exception):
    """The release would have passed over part of this function."""


def old_digests(function: Any) -> list[str]:
    """Those that 0.1.0 and the release after it gave, where they covered the whole function."""
    digests = []
    with contextlib.suppress(_Overlooked):
        digests.append(ascii(list(_describe(function, {}, first=True))))
    with contextlib.suppress(_Overlooked):
        digests.append("".join(map(ascii, _describe(function, {}, first=False))))
    return [xxh3_64_hexdigest(text.encode()) for text in digests]


def _describe(value: Any, seen: dict[int, Any], *, first: bool) -> Iterator[Any]:
    if isinstance(value, str | bytes | int | float | None) or (
        isinstance(value, np.dtype) and not first
    ):
        yield value
    elif id(value) not in seen:
        seen[id(value)] = value
        for part in _first_parts(value) if first else _second_parts(value):
            yield from _describe(part, seen, first=first)


def _first_parts(value: Any) -> list[Any]:
    if isinstance(value, tuple) and len(value) < 1000:
        return list(value)
    if isinstance(value, types.FunctionType):
        code = value.__code__
        inner = names_in(code) - {*code.co_names}
        parts = [code, value.__defaults__, value.__kwdefaults__, *cells_of(value).values()]
        for used in map(value.__globals__.get, code.co_names):
            if isinstance(used, types.ModuleType):
                continue
            if getattr(used, "__module__", value.__module__) == value.__module__:
                if isinstance(used, dict):
                    raise _Overlooked
                parts.append(used)
            elif not is_library(used.__module__):
                raise _Overlooked
        if inner & value.__globals__.keys():
            raise _Overlooked
        return parts
    if isinstance(value, type):
        members = {name: m for name, m in sorted(vars(value).items()) if name[:2] != "__"}
        if value.__bases__ != (object,) or not all(map(_is_function, members.values())):
            raise _Overlooked
        return [m for _, m in sorted(vars(value).items()) if _is_function(m)]
    return _common_parts(value)


def _second_parts(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [len(value), *value]
    if isinstance(value, np.ndarray) and value.nbytes <= 2**26 and not value.dtype.hasobject:
        return [value.shape, value.dtype, xxh3_64_hexdigest(value.tobytes())]
    if isinstance(value, types.FunctionType):
        settings = [value.__defaults__, value.__kwdefaults__, *cells_of(value).values()]
        if is_library(value.__module__):
            return [value.__name__, *settings]
        names = names_in(value.__code__)
        return [value.__code__, *settings, *map(value.__globals__.get, sorted(names))]
    if isinstance(value, type):
        if is_library(value.__module__):
            return [value.__name__]
        own = [m for name, m in sorted(vars(value).items()) if name[0] != "_" or _is_function(m)]
        return [*value.__bases__, *(getattr(member, "__func__", member) for member in own)]
    return _common_parts(value)


def _common_parts(value: Any) -> list[Any]:
    if isinstance(value, dict) and len(value) < 1000:
        return [*value, *value.values()]
    if isinstance(value, types.CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.ModuleType):
        return []
    raise _Overlooked


def _is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType)
