"""Hive's partitions: the columns that a table keeps in folder names such as `label=cat`."""

import contextlib
import datetime
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from asyncload._errors import redact
from asyncload._sources.records.shards import Shard

# By column: the name of its type, and its text for each shard. This is how they are saved.
Partitions = dict[str, tuple[str, list[str | None]]]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_TYPES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "int": (r"0|-?[1-9]\d{0,18}", int),
    "date": (r"\d{4}-\d\d-\d\d", datetime.date.fromisoformat),
    "text": ("(?s:.*)", str),
}


def partition_texts(shards: list[Shard], columns: list[str] | None) -> dict[str, list[str | None]]:
    """Each partition's text for each shard.

    A folder that the pattern names itself is part of the address, as it is to pyarrow, unless it
    differs between the shards or `columns` asks for it.
    """
    pairs = [_pairs(redact(shard.info.url)) for shard in shards]
    below = {name for shard in shards if shard.glob for name in _pairs(shard.path)}
    texts = {}
    for name in dict.fromkeys(name for found in pairs for name in found):
        values = [found.get(name) for found in pairs]
        if name in columns if columns else name in below or len({*values} - {None}) > 1:
            texts[name] = [None if value == _NULL else value for value in values]
    return texts


def _pairs(path: str) -> dict[str, str]:
    folders = (folder.partition("=") for folder in path.split("/")[:-1])
    return {unquote(name): unquote(text) for name, equals, text in folders if name and equals}


def typed(texts: dict[str, list[str | None]], writer: str) -> Partitions:
    """Give each column the type that the files' writer would on reading them back."""
    partitions = {}
    for name, values in texts.items():
        if writer.startswith("DuckDB"):
            values = [None if value == "NULL" else value for value in values]
        present = {value for value in values if value is not None}
        if writer.startswith("parquet-cpp"):  # pyarrow, and so pandas, knows int32 and text
            numbers = all(re.fullmatch(r"-?[0-9]{1,10}", text) for text in present)
            fit = numbers and all(-(2**31) <= int(text) < 2**31 for text in present)
            kind = "int" if fit else "text"
        else:
            kind = next(kind for kind in _TYPES if all(_is_a(kind, text) for text in present))
        partitions[name] = kind, values
    return partitions


def _is_a(kind: str, text: str) -> bool:
    form, parse = _TYPES[kind]
    with contextlib.suppress(ValueError):
        return bool(re.fullmatch(form, text, re.ASCII)) and parse(text) is not None
    return False


def values_at(partitions: Partitions, shard: int) -> dict[str, Any]:
    """The columns that one shard's rows get from its path."""
    return {
        name: None if (text := texts[shard]) is None else _TYPES[kind][1](text)
        for name, (kind, texts) in partitions.items()
    }
