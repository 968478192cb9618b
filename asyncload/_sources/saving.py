"""The file that `Source.save` writes.

It is an uncompressed zip. `source.json` holds the format's version and a tree of values, and each
array's bytes are a member of their own. In the tree, a JSON object has one key, which names a type.
Loading builds only the classes in `KINDS`, and nothing is unpickled.
"""

import importlib
import io
import json
import zipfile
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncload._errors import DecodeError, redact, show
from asyncload._sources.listing import Options
from asyncload._sources.storable import KINDS, Storable
from asyncload._sources.table import Table

VERSION = 1

_FORMAT = "asyncload source"
_HEAD = "source.json"
_PLAIN_DTYPES = "biufcmMSU"
# These define kinds, and may not be imported yet.
_KIND_MODULES = ("mix", "arrays", "archives", "records")


def save(table: Table, url: str, options: Options) -> None:
    from asyncload._storage import sync

    sync.write_bytes(url, dumps(table), options)


def load(url: str, options: Options) -> Table:
    from asyncload._storage import sync

    return loads(sync.read_bytes(url, options), url)


def dumps(table: Table) -> bytes:
    arrays: list[NDArray[Any]] = []
    head = {"format": _FORMAT, "version": VERSION, "table": _encode(table.unlisted(), arrays)}
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEAD), json.dumps(head))
        for number, array in enumerate(arrays):
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            archive.writestr(zipfile.ZipInfo(str(number)), data)
    return out.getvalue()


def loads(data: bytes, url: str) -> Table:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            head = json.loads(_member(archive, _HEAD))
            if head["format"] != _FORMAT:
                raise ValueError("it has another format")
            if head["version"] > VERSION:
                raise DecodeError(
                    f"{show(url)} is a saved source of version {head['version']}, and this "
                    f"asyncload reads up to version {VERSION}. Upgrade, or save it again",
                    url=redact(url),
                )
            table = _decode(head["table"], archive)
        if not isinstance(table, Table):
            raise ValueError("it holds no items")
    except (DecodeError, MemoryError):
        raise
    except Exception as error:  # zipfile, json and each constructor have errors of their own
        raise DecodeError(
            f"{show(url)} is damaged, or is not a file from Source.save or `asyncload index` "
            f"({error!r:.200}). For a CSV, Parquet or list of paths, use asyncload.manifest",
            url=redact(url),
        ) from error
    return table


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise ValueError("it has been compressed")
    return archive.read(name)


def _encode(value: Any, arrays: list[NDArray[Any]]) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_encode(part, arrays) for part in value]
    if kind is tuple:
        return {"tuple": _encode(list(value), arrays)}
    if kind is dict:
        return {"dict": _encode([list(pair) for pair in value.items()], arrays)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is PosixPath:
        return {"path": str(value)}
    if kind is np.ndarray and value.dtype.kind in _PLAIN_DTYPES:
        arrays.append(value)
        return {"array": [len(arrays) - 1, value.dtype.str, value.shape]}
    if isinstance(value, Storable):
        state = {name: _encode(part, arrays) for name, part in value.state().items()}
        return {"object": [value.kind, state]}
    raise TypeError(
        f"cannot save items that hold a {kind.__name__}, because a saved source holds no code. "
        "Use Files, text, bytes, numbers, None and NumPy arrays, in plain tuples, lists and dicts"
    )


def _decode(node: Any, archive: zipfile.ZipFile) -> Any:
    match node:
        case list():
            return [_decode(part, archive) for part in node]
        case {"tuple": parts}:
            return tuple(_decode(parts, archive))
        case {"dict": pairs}:
            return dict(_decode(pairs, archive))
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"path": text}:
            return Path(text)
        case {"array": [number, str(dtype), shape]} if np.dtype(dtype).kind in _PLAIN_DTYPES:
            return np.frombuffer(_member(archive, str(number)), dtype).reshape(shape)
        case {"object": [kind, state]}:
            if (module := kind.partition(".")[0]) in _KIND_MODULES:
                importlib.import_module(f"asyncload._sources.{module}")
            return KINDS[kind](**{name: _decode(part, archive) for name, part in state.items()})
        case dict():
            raise ValueError("it holds a value of an unknown type")
    return node
