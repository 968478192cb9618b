"""`records`: checking its arguments, and finding its shards and their format."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

import numpy as np

from asyncload._arguments import check_options, whole
from asyncload._cache.code_digest import code_digest
from asyncload._cache.options import cache_folders
from asyncload._errors import DecodeError, redact, show
from asyncload._sources.file import url_text
from asyncload._sources.listing import Options, find_each
from asyncload._sources.reader import RemoteReader, naming
from asyncload._sources.records.counting import Counts, ShardCounter
from asyncload._sources.records.formats import endings_of
from asyncload._sources.records.index import BlockIndex, ShardIndex
from asyncload._sources.records.table import OWN_FORMAT, RecordTable, format_of
from asyncload._sources.source import Source, source_of, table_of
from asyncload._storage.base import Info
from asyncload._units import parse_size

if TYPE_CHECKING:
    from asyncload._cache.store import Cache
    from asyncload._storage.router import Storage

Path = str | os.PathLike[str]

_FORMATS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    "tar": "tar",
}
# What `datasets`, img2dataset, Spark and WebDataset's users leave beside their shards.
_NOT_A_SHARD = re.compile(
    r"/((sizes|state|dataset_(info|infos|dict)|\d+_stats)\.json|README\.md|_(common_)?metadata)\Z"
)
# Where a format leaves the choice: the default window then holds four for each row of a batch of
# 128, and a request's latency is still small beside its transfer.
_BLOCK_SIZE = 2_000_000
_MIN_BLOCKS = 64  # in a smaller window
_RULES = 2  # raised when a shard's index comes to differ, so that one kept before is a miss

_log = logging.getLogger("asyncload")


def records(
    pattern: Path | Sequence[Path],
    *,
    columns: Sequence[str] | None = None,
    read: Callable[[BinaryIO], Iterable[Any]] | None = None,
    counts: int | Sequence[int] | Literal["estimate"] | Source | None = None,
    shuffle_bytes: int | str = "1GB",
    cache_dir: Path | Sequence[Path] | None = None,
    storage_options: Options = None,
) -> Source:
    """The rows of Parquet or Arrow shards, the lines of JSON Lines, or the samples of tars.

    Args:
        pattern: A folder or glob as for `files`, or a list of such, whose shards are joined.
        columns: The columns, keys or extensions to keep. Of Parquet, no others are fetched.
        read: Yields the records of one shard, given it as a decompressed binary file. It may
            filter, tokenise and pack, and must yield the same records every time.
        counts: The records in every shard, or in each, or saved records to take them from.
            `"estimate"` goes by the shards' sizes. By default they come from the shards' metadata,
            else from sidecar files, else from reading all the shards once.
        shuffle_bytes: How much stored data each rank shuffles among at a time, and so keeps.
        cache_dir: The folder or folders to keep counts in. By default it is `$ASYNCLOAD_CACHE_DIR`.
        storage_options: Credentials and settings, as fsspec spells them.
    """
    from asyncload._cache.store import Cache
    from asyncload._storage import sync

    given = pattern if isinstance(pattern, list | tuple) else [pattern]
    if not (patterns := [url_text("pattern", part) for part in given]):
        raise ValueError(f"pattern must name at least one shard, got {pattern!r}")
    if read is not None and not callable(read):
        raise TypeError(f"read must be a function of a binary file, got {read!r:.100}")
    names, window = _checked_columns(columns, read), parse_size("shuffle_bytes", shuffle_bytes)
    options, folders = check_options(storage_options), cache_folders(cache_dir)
    build = functools.partial(_build, patterns, names, read, _checked_counts(counts), window)
    with contextlib.closing(Cache(folders, None, _log.warning)) as cache:
        return source_of(sync.run(lambda storage: build(cache, storage), options), options)


async def _build(
    patterns: list[str],
    columns: list[str] | None,
    read: Any,
    counts: Counts | int | dict[str, int],
    window: int,
    cache: "Cache",
    storage: "Storage",
) -> RecordTable:
    found = await find_each(storage, patterns)
    shards = [info for info in found if not _NOT_A_SHARD.search(info.url)] or found
    name = OWN_FORMAT if read else await _format_name(storage, shards)
    block_size = min(_BLOCK_SIZE, max(1024, window // _MIN_BLOCKS))
    recipe = code_digest(read) if read else ascii((name, columns, block_size, _RULES))
    counter = ShardCounter(storage, cache, format_of(name, columns, read), block_size, recipe)
    indexes = await counter.run(shards, _counts_for(shards, counts), sidecars=not read)
    if not any(index.records for index in indexes):
        raise DecodeError(f"there are no records in {show(patterns[0])}", url=redact(patterns[0]))
    if columns is None:
        _check_same_columns(shards, indexes)
    return RecordTable(BlockIndex.of(shards, indexes, window), name, columns, read)


def _checked_columns(columns: Any, read: Any) -> list[str] | None:
    if columns is None:
        return None
    if read is not None:
        raise ValueError("columns cannot be used with read=, which decides what a record holds")
    names = [columns] if isinstance(columns, str) or not np.iterable(columns) else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of one or more names, got {columns!r:.100}")
    return list(dict.fromkeys(map(str, names)))


def _checked_counts(counts: Any) -> Counts | int | dict[str, int]:
    if counts is None or (isinstance(counts, str) and counts == "estimate"):
        return None if counts is None else "estimate"
    if isinstance(counts, Source) and isinstance(table := table_of(counts), RecordTable):
        if table.blocks.any_estimated:
            return "estimate"
        return table.blocks.counts_by_url()
    if isinstance(counts, str | bytes | Source | dict):
        raise ValueError(
            f"counts must be an integer, a list, 'estimate' or saved records, got {counts!r:.100}"
        )
    if np.iterable(counts):
        return [whole("each of counts", count, least=0) for count in counts]
    return whole("counts", counts)


def _counts_for(shards: list[Info], counts: Counts | int | dict[str, int]) -> Counts:
    if isinstance(counts, int):
        return [counts if info.size else 0 for info in shards]
    if isinstance(counts, dict):
        if unknown := [info.url for info in shards if redact(info.url) not in counts]:
            raise ValueError(f"the records given as counts= do not have {show(unknown[0])}")
        return [counts[redact(info.url)] for info in shards]
    if isinstance(counts, list) and len(counts) != len(shards):
        raise ValueError(
            f"counts has {len(counts)} numbers, and there are {len(shards)} shards. Give one for "
            "each, in the order of their names"
        )
    return counts


async def _format_name(storage: "Storage", shards: list[Info]) -> str:
    """The one format that the shards' names give. Parquet from Hive or Athena has no ending."""
    examples: dict[str | None, Info] = {}
    for info in [info for info in shards if info.size] or shards:
        examples.setdefault(_FORMATS.get(endings_of(info.url).kind), info)
    (name, first), *others = examples.items()
    if others:
        raise ValueError(
            f"{show(first.url)} and {show(others[0][1].url)} are not of one format. Narrow the "
            "pattern, as in *.parquet or *.tar"
        )
    with naming(first.url):
        if name is None and bytes(await RemoteReader(storage, first).fetch(0, 4)) != b"PAR1":
            raise DecodeError(
                "its name does not end in .parquet, .arrow, .jsonl or .tar, or the last two with "
                ".gz, .zst, .bz2 or .xz. For any other, pass read=, a function that yields records"
            )
    return name or "parquet"


def _check_same_columns(shards: list[Info], indexes: list[ShardIndex]) -> None:
    named = [
        (info, set(i.columns or ())) for info, i in zip(shards, indexes, strict=True) if i.records
    ]
    first, usual = named[0]
    for info, own in named:
        if own != usual:
            with naming(info.url):
                raise DecodeError(
                    f"its columns differ from those of {show(first.url)}, in "
                    f"{sorted(own ^ usual)!r:.300}. Name those that all shards have with columns="
                )
