"""The random generators that user code holds: finding them, seeding them and setting them aside.

Each is known by its place, a hash of the shortest way to it through attributes, items, classes,
closures and globals. That is the same in every process, however the objects got there.
"""

import contextlib
import functools
import itertools
import os
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from asyncload._ipc.objects import ATOMS, attributes

_MAX_ITEMS = 256  # a larger container is taken for data, unless its first item holds a generator
_MAX_OBJECTS = 100_000  # about half a second of searching
_INSTALLED = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)) + os.sep)
_NO_GENERATORS = sys.stdlib_module_names | {"asyncload", "numpy", "pandas", "pyarrow", "torch"}


class HeldGenerators:
    """The generators that can be reached from some named objects, less the three global ones."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self.found = _search(roots.items())  # by place

    def search_again(self) -> bool:
        """Take in those that the code has made since. Returns whether any is in a new place."""
        old, self.found = self.found, _search(self._roots.items())
        return not self.found.keys() <= old.keys()

    def seed(self, key: int) -> None:
        for place, generator in self.found.items():
            seed_generator(generator, key ^ place)

    def save(self) -> list[tuple[Any, Any]]:
        return save_generators(self.found.values())


def global_generators() -> list[Any]:
    """Python's and NumPy's, and torch's if it is loaded."""
    found = [random.random.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]
    return [*found, torch.default_generator] if (torch := sys.modules.get("torch")) else found


def seed_generator(generator: Any, key: int) -> None:
    if isinstance(generator, random.Random):
        random.Random.seed(generator, key)
    elif isinstance(generator, np.random.RandomState):
        bits = generator._bit_generator
        if type(bits) is np.random.MT19937:
            generator.seed([key >> 32, key & 0xFFFFFFFF])
        else:
            generator.set_state(type(bits)(key).state | {"has_gauss": 0})  # type: ignore[operator,unused-ignore]
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(key).state
    else:
        generator.manual_seed(key)


def save_generators(generators: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Each generator with its state, for `restore_generators`."""
    return [(generator, _state_of(generator)) for generator in generators]


def restore_generators(saved: Iterable[tuple[Any, Any]]) -> None:
    for generator, state in saved:
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.BitGenerator):
            generator.state = state
        else:
            generator.set_state(state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def _search(roots: Iterable[tuple[Any, Any]], *, probing: bool = False) -> dict[int, Any]:
    """Breadth first, so that a change far from a generator does not move it."""
    found: dict[int, Any] = {}
    seen = {id(generator): generator for generator in global_generators()}
    queue = deque((0, name, value) for name, value in roots)
    while queue and len(seen) < _MAX_OBJECTS:
        parent, name, value = queue.popleft()
        if type(value) in ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value  # kept alive, so that the id stays its own
        place = xxh3_64_intdigest(ascii(name).encode(), parent)
        if _is_generator(type(value)):
            found[place] = value
        else:
            with contextlib.suppress(Exception):  # a proxy may refuse even this much
                queue += [(place, *part) for part in _parts(value, probing)]
    return found


def _is_generator(kind: type) -> bool:
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    theirs = getattr(sys.modules.get("torch"), "Generator", random.Random)
    return issubclass(kind, (np.random.RandomState, np.random.BitGenerator, theirs))


def _parts(value: Any, probing: bool) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, np.random.Generator):
        yield "bits", value.bit_generator
    elif kind is FunctionType:
        yield from _function_parts(value)
    elif kind in (MethodType, staticmethod, classmethod, type(len)):
        yield from ((name, getattr(value, name, None)) for name in ("__self__", "__func__"))
    elif kind is property:
        yield "fget", value.fget
    elif issubclass(kind, type):
        if value.__module__.partition(".")[0] not in _NO_GENERATORS:
            yield from sorted(vars(value).items())
            yield "__bases__", value.__bases__
    elif not issubclass(kind, ModuleType):
        if issubclass(kind, functools.partial):
            yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
        for base in (dict, list, tuple, deque):
            if issubclass(kind, base):
                items = dict.values(value) if base is dict else base.__iter__(value)
                yield from _items(iter(items), base.__len__(value), probing)
        yield from sorted(attributes(value).items())
        yield "__class__", kind


def _items(items: Iterator[Any], count: int, probing: bool) -> Iterable[tuple[int, Any]]:
    if count <= _MAX_ITEMS:
        return enumerate(items)
    first = next(items)
    if probing or not _search([(0, first)], probing=True):
        return ()
    return enumerate(itertools.chain([first], items))


def _function_parts(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents
    yield from (("__defaults__", function.__defaults__), ("keywords", function.__kwdefaults__))
    # Following the globals of installed code would lead through whole libraries.
    if code.co_filename.startswith(_INSTALLED) or "-packages" + os.sep in code.co_filename:
        return
    names = sorted(_names_in(code))
    for name in names:
        value = function.__globals__.get(name)
        if type(value) is not ModuleType:
            yield name, value
        elif value.__name__.partition(".")[0] not in _NO_GENERATORS:
            yield from (((name, inner), vars(value).get(inner)) for inner in names)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)
