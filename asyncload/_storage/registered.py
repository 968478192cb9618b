"""Carrying what the user's process has told fsspec to a fresh interpreter.

`fsspec.register_implementation` and `fsspec.config.conf` hold for one process. They travel inside
the storage options, and a class is unpickled only when its scheme is first used.
"""

import io
import pickle
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

OPTION = "asyncload.registered"

_pickles: dict[str, bytes | str] = {}  # by the attribute of this module that gives the class
_RLOCK = type(threading.RLock())


class Registrations(NamedTuple):
    """fsspec's tables, as one process has them."""

    named: dict[str, dict[str, str]]  # the classes that are known by their import paths
    pickled: dict[str, bytes | str]  # the others, or why they could not be pickled
    config: bytes | str


def with_registrations(options: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """These storage options, and whatever a `Storage` in another process needs besides."""
    tables = sys.modules.get("fsspec.registry")
    if tables is None:
        return None if options is None else dict(options)
    named = dict(tables.known_implementations)
    pickled = {
        scheme: _dump(cls)
        for scheme, cls in dict(tables.registry).items()
        if _already_imported(named.get(scheme, {}).get("class", "")) is not cls
    }
    config = _dump(sys.modules["fsspec.config"].conf)
    return {**(options or {}), OPTION: Registrations(named, pickled, config)}


def install(registrations: Registrations) -> None:
    """Make this process's fsspec agree with the one that `registrations` came from."""
    import fsspec
    from fsspec.registry import known_implementations

    known_implementations.update(registrations.named)
    for scheme, pickled in registrations.pickled.items():
        attribute = f"for_{scheme.encode().hex()}"
        _pickles[attribute] = pickled
        known_implementations[scheme] = {"class": f"{__name__}:{attribute}", "err": ""}
    if isinstance(registrations.config, bytes):
        fsspec.config.conf.update(_ClassUnpickler(io.BytesIO(registrations.config)).load())


def package_of(scheme: str) -> str:
    """The top-level package of the class that fsspec would use, without importing it."""
    from fsspec.registry import known_implementations, registry

    if scheme in registry:
        return str(registry[scheme].__module__).partition(".")[0]
    return str(known_implementations.get(scheme, {}).get("class", "")).partition(".")[0]


def __getattr__(attribute: str) -> Any:
    """The registered class that fsspec is importing from here."""
    if attribute not in _pickles:
        raise AttributeError(attribute)
    pickled = _pickles[attribute]
    try:
        if isinstance(pickled, str):
            raise pickle.PicklingError(pickled)
        return _ClassUnpickler(io.BytesIO(pickled)).load()
    except Exception as error:
        raise ValueError(
            f"its registered class cannot be sent to the I/O process: {error}. "
            "Define the class in a module that can be imported"
        ) from None


def _already_imported(path: str) -> object:
    module, _, name = path.replace(":", ".").rpartition(".")
    return getattr(sys.modules.get(module), name, None)


def _dump(value: object) -> bytes | str:
    import cloudpickle

    # fsspec gives each class a lock and a cache of live instances, which start afresh.
    caches = {id(vars(cls).get("_cache", cls.__mro__)) for cls in getattr(value, "__mro__", ())}

    def persistent_id(part: object) -> str | None:
        return "lock" if type(part) is _RLOCK else "cache" if id(part) in caches else None

    file = io.BytesIO()
    pickler = type(
        "Pickler", (cloudpickle.Pickler,), {"persistent_id": staticmethod(persistent_id)}
    )
    try:
        pickler(file).dump(value)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return file.getvalue()


class _ClassUnpickler(pickle.Unpickler):
    def persistent_load(self, kind: str) -> object:
        return threading.RLock() if kind == "lock" else {}
