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
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from asyncload._ipc.objects import (
    ATOMS,
    as_bytes,
    attributes,
    cells_of,
    is_generator,
    is_installed,
    names_in,
    state_bytes,
    state_of,
)

T = TypeVar("T")

_MAX_ITEMS = 256  # a larger container is taken for data, unless its ends hold generators
_MAX_SHARING = 10_000  # in a larger one, they must hold generators of their own
_MAX_OBJECTS = 100_000  # about half a second of searching
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NO_GENERATORS = sys.stdlib_module_names | {"asyncload", "numpy", "pandas", "pyarrow", "torch"}
# The attributes in which libraries' transforms keep their generators.
_LIBRARY_OF = {"R": "monai", "random_generator": "albumentations", "py_random": "albumentations"}


class _Held(NamedTuple):
    generator: Any
    path: tuple[Any, ...]  # the names and positions that lead to it
    in_library: bool  # a library's transform holds it


class HeldGenerators:
    """The generators that can be reached from some named objects, less the three global ones.

    Twins, which are in the same state when found, are seeded alike: that is how an image's crop
    and its mask's are kept in line.
    """

    def __init__(self, roots: Mapping[str, Any], *, libraries_only: bool = False) -> None:
        """With `libraries_only`, leave alone all but those of MONAI and albumentations."""
        self._roots = roots
        self._libraries_only = libraries_only
        self._first_states: dict[int, tuple[Any, bytes]] = {}  # by id, with the generator
        self.found: dict[int, Any] = {}  # those that are seeded, by place
        self.search_again()

    def search_again(self) -> bool:
        """Take in those that the code has made since. Returns whether any is in a new place."""
        old, known = self.found, self._first_states
        self.found, self._first_states = {}, {}
        self._left_alone: list[_Held] = []
        places: dict[bytes, list[int]] = {}  # by first state
        for place, held in _search(self._roots.items()).items():
            generator = held.generator
            first = known.get(id(generator)) or (generator, state_bytes(generator))
            self._first_states[id(generator)] = first
            if self._libraries_only and not held.in_library:
                self._left_alone.append(held)
            else:
                self.found[place] = generator
                places.setdefault(first[1], []).append(place)
        self._twins = {p: group[0] for group in places.values() if len(group) > 1 for p in group}
        return not self.found.keys() <= old.keys()

    def seed(self, key: int, *, twins: bool = True) -> None:
        """Give each its own stream, and twins the same one. Without `twins`, those run on."""
        for place, generator in self.found.items():
            if twins or place not in self._twins:
                seed_generator(generator, key ^ self._twins.get(place, place))

    def save(self) -> list[tuple[Any, Any]]:
        return save_generators(self.found.values())

    def drawn_from(self) -> str | None:
        """Name a generator that is left alone, and whose state has moved since it was found."""
        for generator, (root, *steps), _ in self._left_alone:
            if state_bytes(generator) != self._first_states[id(generator)][1]:
                return str(root) + "".join(map(_spell, steps))
        return None


def _spell(step: Any) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    name = ".".join(step) if isinstance(step, tuple) else step
    return "" if name in ("bits", "__class__", "__self__") else f".{name}"


class _State(NamedTuple):
    generator: Any
    state: Any
    key: Any  # equal for equal states

    @classmethod
    def of(cls, generator: Any) -> "_State":
        state = state_of(generator)
        return cls(generator, state, state if type(state) is tuple else as_bytes(state))


def _switch(present: list[_State], wanted: list[_State]) -> None:
    """Set only the states that differ: setting one costs far more than reading it."""
    pairs = zip(present, wanted, strict=True)
    restore_generators(new[:2] for old, new in pairs if old.key != new.key)


class SamplerStreams:
    """Keeps how far a sampler has run ahead from changing its draws, or the training step's.

    The first batch is drawn from the real generators, as under DataLoader. For later ones the
    sampler carries on with private copies of their states. A real generator changes only as
    batches are handed over, which does not depend on timing.
    """

    def __init__(self, sampler: Any, *, uses_globals: bool) -> None:
        self._held = list(HeldGenerators({"sampler": sampler}).found.values())
        self._globals = global_generators() if uses_globals else []
        if uses_globals and (torch := sys.modules.get("torch")):
            self._globals += torch.cuda.default_generators  # none until CUDA is in use
        self._private: list[_State] = []
        self._draws = 0
        self._first_use: dict[int, int] = {}  # by place in `_private`: the number of the draw
        self._jumped: dict[int, bytes] = {}  # likewise: where the real generator was put

    def draw(self, next_batch: Callable[[], T]) -> T:
        """Call the sampler."""
        number, self._draws = self._draws, self._draws + 1
        if not number:
            before = list(map(state_bytes, self._held))
            batch = next_batch()
            used = (g for g, old in zip(self._held, before, strict=True) if state_bytes(g) != old)
            self._private = list(map(_State.of, [*self._globals, *used]))
            return batch
        old, real = self._private, [_State.of(state.generator) for state in self._private]
        try:
            _switch(real, old)
            return next_batch()
        finally:
            self._private = [_State.of(state.generator) for state in old]
            _switch(self._private, real)
            for at, state in enumerate(self._private):
                if state.key != old[at].key:
                    self._first_use.setdefault(at, number)

    def reach(self, step: int) -> None:
        """Before this batch, reseed each generator whose copy drew it, so no draw is repeated."""
        for at, number in self._first_use.items():
            if number <= step and at not in self._jumped:
                generator = self._private[at].generator
                _jump(generator)
                self._jumped[at] = state_bytes(generator)

    def finish(self) -> None:
        """End the pass. A generator that only the sampler used goes on from where that stopped."""
        for at, state in self._jumped.items():
            if state_bytes(self._private[at].generator) == state:
                restore_generators([self._private[at][:2]])


def _jump(generator: Any) -> None:
    """Move to an unrelated state that depends only on the present one."""
    old = state_of(generator)
    seed_generator(generator, xxh3_64_intdigest(state_bytes(generator)))
    if hasattr(generator, "initial_seed") and generator.device.type == "cpu":
        new = generator.get_state()
        new[:8] = old[:8]  # what `initial_seed()` reports
        generator.set_state(new)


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
    return [(generator, state_of(generator)) for generator in generators]


def restore_generators(saved: Iterable[tuple[Any, Any]]) -> None:
    for generator, state in saved:
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.BitGenerator):
            generator.state = state
        else:
            generator.set_state(state)


def _search(roots: Iterable[tuple[Any, Any]], *, probing: bool = False) -> dict[int, _Held]:
    """Find generators by place. It is breadth first, so a distant change does not move one."""
    found: dict[int, tuple[Any, tuple[Any, ...]]] = {}
    in_library = set()  # ids
    seen = {id(generator): generator for generator in global_generators()}
    queue: deque[tuple[int, tuple[Any, ...], Any]] = deque((0, (n,), v) for n, v in roots)
    while queue and len(seen) < _MAX_OBJECTS:
        parent, path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # kept alive, so that the id stays its own
        place = xxh3_64_intdigest(ascii(path[-1]).encode(), parent)
        if is_generator(type(value)):
            found[place] = value, path
            continue
        with contextlib.suppress(Exception):  # a proxy may refuse even this much
            for name, part in _parts(value, probing):
                if type(part) not in ATOMS:
                    queue.append((place, (*path[:20], name), part))
                    if name in _LIBRARY_OF and _comes_from(_LIBRARY_OF[name], value):
                        in_library.add(id(getattr(part, "bit_generator", part)))
    return {place: _Held(g, path, id(g) in in_library) for place, (g, path) in found.items()}


def _comes_from(library: str, holder: Any) -> bool:
    kind = holder if issubclass(type(holder), type) else type(holder)
    return any(base.__module__.partition(".")[0] == library for base in kind.__mro__)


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
                yield from _items(value, base, probing)
        yield from sorted(attributes(value).items())
        yield "__class__", kind


def _items(container: Any, base: Any, probing: bool) -> Iterable[tuple[int, Any]]:
    """The items to search. A large table is only probed, as a fork copies what it touches."""
    count = base.__len__(container)
    items: Any = dict.values(container) if base is dict else container
    items_type = type(items) if base is dict else base
    if count <= _MAX_ITEMS:
        return enumerate(items_type.__iter__(items))
    if probing:
        return ()
    first = next(items_type.__iter__(items))
    last = tuple.__getitem__(items, -1) if base is tuple else next(items_type.__reversed__(items))
    at_first, at_last = (
        {id(held.generator) for held in _search([(0, end)], probing=True).values()}
        for end in (first, last)
    )
    if at_first != at_last or (at_first and count <= _MAX_SHARING):
        return enumerate(itertools.islice(items_type.__iter__(items), _MAX_OBJECTS))
    return [(0, first)] if at_first else ()


def _function_parts(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    code = function.__code__
    yield from cells_of(function).items()
    yield from (("__defaults__", function.__defaults__), ("keywords", function.__kwdefaults__))
    # Following the globals of installed code would lead through whole libraries.
    if is_installed(code.co_filename) or code.co_filename.startswith(_OUR_FOLDER):
        return
    names = sorted(names_in(code))
    for name in names:
        value = function.__globals__.get(name)
        if type(value) is not ModuleType:
            yield name, value
        elif value.__name__.partition(".")[0] not in _NO_GENERATORS:
            yield from (((name, inner), vars(value).get(inner)) for inner in names)
