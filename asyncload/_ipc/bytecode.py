"""Which modules are the user's own, and what a function's bytecode reads and writes."""

import contextlib
import dis
import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
from xxhash import xxh3_64_hexdigest

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_NEVER_THE_USERS = frozenset({"__main__", "__mp_main__", "asyncload", "numpy", "torch"})
_INSTALLED = re.compile(r".*/(site|dist)-packages(?=/)")
_FILLERS = frozenset({"add", "append", "extend", "insert", "setdefault", "update"})
_REFLECTION = frozenset({"__dict__", "attrgetter", "dir", "getmembers", "methodcaller", "vars"})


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
    if installed := _INSTALLED.match(place):
        return place[installed.end() + 1 :].partition("/")[0] in _from_folders(installed[0])
    return not place.startswith(_STANDARD_LIBRARY)


@functools.cache
def _from_folders(site: str) -> frozenset[str]:
    """The top-level files and folders that `pip install .` has put here."""
    found: set[str] = set()
    for origin in Path(site).glob("*.dist-info/direct_url.json"):
        read = importlib.metadata.PathDistribution(origin.parent).read_text
        if '"dir_info"' in (read(origin.name) or "") and "conda" not in (read("INSTALLER") or ""):
            found.update(re.findall(r"^[^/,]+", read("RECORD") or "", re.MULTILINE))
    return frozenset(found)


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
    steps = [
        step
        for step in dis.get_instructions(code)
        if step.opname not in ("EXTENDED_ARG", "NOT_TAKEN", "PUSH_NULL", "TO_BOOL")
    ]
    texts = {const for const in code.co_consts if isinstance(const, str)}
    words = {text for text in texts if text.isidentifier()}
    words.update(*(re.findall(r"\.(\w+)", text) for text in texts if "{" in text))
    imports = set(_imports(steps))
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


def _imports(steps: list[dis.Instruction]) -> Iterator[str]:
    """Each module that it imports, and each name from one that could be a module too."""
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield (module := "." * steps[at - 2].argval + step.argval)
            dot = "." if step.argval else ""
            yield from (module + dot + name for name in steps[at - 1].argval or ())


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
