"""Exact resume for Lightning and Hugging Face, and decoding on Ray. Each loads on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncload.integrations._lightning import LightningResume
    from asyncload.integrations._ray import RayWorkers
    from asyncload.integrations._transformers import HFTrainer

__all__ = ["HFTrainer", "LightningResume", "RayWorkers"]

_HOMES = {
    "HFTrainer": ("_transformers", "transformers accelerate"),
    "LightningResume": ("_lightning", "lightning"),
    "RayWorkers": ("_ray", "ray"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, packages = _HOMES[name]
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in packages.split():
            raise
        raise ImportError(f"{name} needs {error.name}: pip install {packages}") from error


def __dir__() -> list[str]:
    return list(__all__)
