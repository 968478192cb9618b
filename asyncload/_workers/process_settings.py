"""Process-wide settings that scripts change, and that a forked worker would have inherited."""

import contextlib
import importlib
import sys
from typing import Any, NamedTuple

# Module, name and default. Only a changed one is sent, since sending it imports its module.
_GLOBALS = (
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", False),
    ("PIL.Image", "MAX_IMAGE_PIXELS", 2**30 // 4 // 3),
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK", 2**20),
    ("PIL.PngImagePlugin", "MAX_TEXT_MEMORY", 64 * 2**20),
)
_COLLATE = "torch.utils.data._utils.collate"

_applied = contextlib.ExitStack()  # closing it undoes the last `apply`


class ProcessSettings(NamedTuple):
    """Those that differ from their defaults."""

    module_globals: list[tuple[str, str, Any]]
    default_dtype: Any
    collate_types: dict[Any, Any]  # what was added to torch's `default_collate_fn_map`

    @classmethod
    def current(cls) -> "ProcessSettings":
        changed = [
            (module, name, value)
            for module, name, default in _GLOBALS
            if (value := getattr(sys.modules.get(module), name, default)) != default
        ]
        torch = sys.modules.get("torch")
        dtype = torch.get_default_dtype() if torch else None
        known = getattr(sys.modules.get(_COLLATE), "default_collate_fn_map", {})
        added = {
            kind: collate
            for kind, collate in known.items()
            if getattr(collate, "__module__", None) != _COLLATE or not _is_torchs_own(kind)
        }
        return cls(changed, dtype if torch and dtype != torch.float32 else None, added)

    def apply(self) -> None:
        """Set these, and put back any that an earlier call set."""
        _applied.close()
        for name, attribute, value in self.module_globals:
            module = importlib.import_module(name)
            _applied.callback(setattr, module, attribute, getattr(module, attribute))
            setattr(module, attribute, value)
        if self.default_dtype is not None:
            torch = importlib.import_module("torch")
            _applied.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
        if self.collate_types:
            known = importlib.import_module(_COLLATE).default_collate_fn_map
            _applied.callback(known.update, dict(known))
            _applied.callback(known.clear)
            known.update(self.collate_types)


def _is_torchs_own(kind: Any) -> bool:
    """Whether torch itself registers this type, or tuple of types."""
    names = {each.__name__ for each in (kind if isinstance(kind, tuple) else (kind,))}
    return names <= {"Tensor", "ndarray", "bool", "bool_", "number", "object_"} | {
        *("float", "int", "str", "bytes")
    }
