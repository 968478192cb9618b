"""Acting on a module as soon as someone else imports it, without importing it ourselves."""

import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """While installed, gives `callback` each of the named modules, before its importer sees it."""

    def __init__(self, names: Collection[str], callback: Callable[[ModuleType], None]) -> None:
        self._names = names
        self._callback = callback

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        others = [f for f in sys.meta_path if type(f) is not ImportHook and hasattr(f, "find_spec")]
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module"):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve many
                    self._callback(module)

            loader.exec_module = exec_module
        return spec
