"""A worker's side of `cache_decoded`."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_hexdigest

from asyncload._ipc.serialization import Packer, loads
from asyncload._workers.recipe import Host
from asyncload._workers.seeding import generator_states

if TYPE_CHECKING:
    from asyncload._cache.decoded import Checked

MISS = object()
_CHECKED_CALLS = 16  # comparing generator states is slow, so only the first calls are watched


class KeptSamples:
    def __init__(
        self,
        host: Host,
        decode: Callable[[Any], Any] | None,
        classes: dict[str, Any],
        names: dict[int, str],
        checked: "Checked",
    ) -> None:
        from asyncload._cache.decoded import DecodedCache
        from asyncload._cache.store import Cache

        settings = host.settings
        self._cache = Cache(settings.cache_folders, settings.cache_size, host.warn)
        label = settings.cache_decoded or ""
        self._entries = DecodedCache(self._cache, label, code_digest(decode), host.warn, checked)
        self._warn = host.warn
        self._decode = decode or (lambda item: item)
        self._classes = classes
        # What can be imported goes by its import path, and so opens whatever else was sent.
        self._names = {
            key: name
            for key, name in names.items()
            if name.startswith("__main__.") or "<locals>" in name
        }
        self._calls = 0

    def decode(self, item: Any) -> Any:
        self._calls += 1
        if self._calls > _CHECKED_CALLS:
            return self._decode(item)
        before = generator_states()
        sample = self._decode(item)
        if any(old and old != new for old, new in zip(before, generator_states(), strict=True)):
            self._warn(
                "decode draws random numbers, and cache_decoded freezes them: every epoch sees "
                "the same draw. Move random augmentation to transform."
            )
        return sample

    def load(self, key: bytes, version: str | None) -> Any:
        entry = self._entries.load(key, version)
        try:
            return loads(*entry, self._classes) if entry else MISS
        except Exception:  # a class that it holds has been renamed, say
            return MISS

    def store(self, key: bytes, version: str | None, sample: Any) -> None:
        try:
            packer = Packer(self._names).pack(sample)
        except Exception as error:
            self._warn(f"what decode returns is not cached, as it cannot be pickled: {error}")
            return
        buffers = [buffer for buffer in packer.buffers if isinstance(buffer, memoryview)]
        self._entries.store(key, version, packer.pickled, buffers)

    def close(self) -> None:
        self._cache.close()


def code_digest(function: Any) -> str:
    """Changes with the function's code, its plain settings and its module's helpers it uses."""
    return xxh3_64_hexdigest(ascii(list(_describe(function, set()))).encode())


def _describe(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, str | bytes | int | float | None):
        yield value
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: list[Any] = []
    if isinstance(value, tuple | list) and len(value) < 1000:
        parts = list(value)
    elif isinstance(value, dict) and len(value) < 1000:
        parts = [*value, *value.values()]
    elif isinstance(value, types.CodeType):
        parts = [value.co_code, *value.co_names, *value.co_consts]
    elif isinstance(value, types.FunctionType):
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__]
        parts += [cell.cell_contents for cell in value.__closure__ or () if _is_set(cell)]
        for used in map(value.__globals__.get, value.__code__.co_names):
            home = getattr(used, "__module__", value.__module__)
            if home == value.__module__ and not isinstance(used, list | dict):
                parts.append(used)
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, type):
        parts = [m for _, m in sorted(vars(value).items()) if isinstance(m, types.FunctionType)]
    elif callable(value):
        parts = [type(value), getattr(value, "__dict__", None)]
    for part in parts:
        yield from _describe(part, seen)


def _is_set(cell: types.CellType) -> bool:
    return cell != types.CellType()
