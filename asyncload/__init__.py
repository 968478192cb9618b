"""A PyTorch data loader for S3, NFS and other slow storage."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("asyncload does not run on Windows itself. Run it under WSL 2.")

if TYPE_CHECKING:
    from asyncload import decoders as decoders
    from asyncload import integrations as integrations
    from asyncload._errors import AsyncloadError as AsyncloadError
    from asyncload._errors import DecodeError as DecodeError
    from asyncload._errors import ReadError as ReadError
    from asyncload._loader.dataset import AsyncDataset as AsyncDataset
    from asyncload._order.lanes import Buckets as Buckets
    from asyncload._order.lengths import LengthBatches as LengthBatches
    from asyncload._report.stats import Stats as Stats
    from asyncload._sources.archives import archives as archives
    from asyncload._sources.arrays import arrays as arrays
    from asyncload._sources.file import File as File
    from asyncload._sources.folders import files as files
    from asyncload._sources.folders import image_folder as image_folder
    from asyncload._sources.manifest import manifest as manifest
    from asyncload._sources.mix import mix as mix
    from asyncload._sources.records import records as records
    from asyncload._sources.source import Source as Source
    from asyncload._sources.streams import pack as pack
    from asyncload._sources.streams import stream as stream
    from asyncload._workers.collate import pad_collate as pad_collate
    from asyncload._wrap.dataset import wrap as wrap
    from asyncload._wrap.hooks import local_path as local_path

    __version__: str

# Names load on first use, so that helper processes can import the package without torch.
_HOMES = {
    "AsyncDataset": "_loader.dataset",
    "AsyncloadError": "_errors",
    "Buckets": "_order.lanes",
    "DecodeError": "_errors",
    "File": "_sources.file",
    "LengthBatches": "_order.lengths",
    "ReadError": "_errors",
    "Source": "_sources.source",
    "Stats": "_report.stats",
    "archives": "_sources.archives",
    "arrays": "_sources.arrays",
    "files": "_sources.folders",
    "image_folder": "_sources.folders",
    "local_path": "_wrap.hooks",
    "manifest": "_sources.manifest",
    "mix": "_sources.mix",
    "pack": "_sources.streams",
    "pad_collate": "_workers.collate",
    "records": "_sources.records",
    "stream": "_sources.streams",
    "wrap": "_wrap.dataset",
}
__all__ = sorted([*_HOMES, "decoders", "integrations"])


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("torch-asyncload")
    if name in _HOMES:
        value = getattr(importlib.import_module(f"asyncload.{_HOMES[name]}"), name)
        globals()[name] = value
        return value
    if name in __all__:
        return importlib.import_module(f"asyncload.{name}")
    raise AttributeError(f"module 'asyncload' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
