"""`records`: checking its arguments, and finding its shards and their format."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple

import numpy as np

from asyncload._arguments import check_options, check_takes_one, parse_size, whole
from asyncload._cache.code_digest import code_digest
from asyncload._cache.store import Cache, cache_folders
from asyncload._errors import DecodeError, redact, show
from asyncload._sources.file import url_text
from asyncload._sources.listing import Options
from asyncload._sources.reader import RemoteReader, naming
from asyncload._sources.records.counting import MAX_COUNT, Counts, ShardCounter
from asyncload._sources.records.formats import ShardFormat
from asyncload._sources.records.index import BlockIndex, ShardIndex
from asyncload._sources.records.shards import Shard, find_shards_of, partition_texts, typed
from asyncload._sources.records.table import OWN_FORMAT, RecordTable, format_of
from asyncload._sources.source import Source, source_of, table_of
from asyncload._storage.base import Info

if TYPE_CHECKING:
    from asyncload._storage.router import Storage


Path = str | os.PathLike[str]

# Where a format leaves the choice: the default window then holds four for each row of a batch of
# 128, and a request's latency is still small beside its transfer.
_BLOCK_SIZE = 2_000_000
_MIN_BLOCKS = 64  # in a smaller window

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

    The result supports `len`, indexing, `.column`, `.subset`, `.save`, `+`, `mix` and
    `shuffle="node"`. It refuses `.map`, `.lazy()` and `cache_decoded`, since it is fetched and
    cached by the block.

    A shard may have no records, but one with no bytes is an error unless it is uncompressed text or
    its count is given as 0. A tar may lack its end blocks, unless its last sample has fewer members
    than every other. An Arrow file needs its footer, and an encrypted Parquet column must be left
    out with `columns`.

    Args:
        pattern: A folder or glob as for `files`, or a list of such, whose shards are joined. Hidden
            and temporary files are left out, and `key=value` folders give columns, in which
            `__HIVE_DEFAULT_PARTITION__` is `None`. Such a folder in the pattern itself gives a
            column only if it differs between shards or `columns` names it.
        columns: The columns, keys or extensions to keep. Of Parquet, no others are fetched.
        read: Yields the picklable records of one shard, given it as a decompressed binary file. It
            must yield the same records every time, so its random draws are seeded by the shard's
            name. Counting runs it on every shard, on your own thread, so for heavy work use
            `stream`.
        counts: The number of records in every shard, a list in the order of the shards' names, or a
            saved source to take them from. Each is checked when its shard is read. `"estimate"`
            goes by the shards' sizes. By default they come from the shards' metadata, else from
            sidecar files unless there is a `read`, else from reading all the shards once.
        shuffle_bytes: The size of each rank's shuffle window, measured as stored. You are warned if
            fewer than eight blocks fit.
        cache_dir: The folder or folders to keep counts in, until a shard or `read` changes. By
            default it is `$ASYNCLOAD_CACHE_DIR`.
        storage_options: Credentials and settings, as fsspec spells them.
    """
    from asyncload._storage import sync

    patterns, names = checked_arguments(pattern, columns, read)
    window = parse_size("shuffle_bytes", shuffle_bytes)
    options, folders = check_options(storage_options), cache_folders(cache_dir)
    given_counts, digest = _checked_counts(counts), code_digest(read)
    block_size = min(_BLOCK_SIZE, max(1024, window // _MIN_BLOCKS))

    async def start(storage: "Storage") -> tuple[str, dict[str, Any], ShardFormat, ShardCounter]:
        shards, name, texts = await find_shards_and_format(
            storage, patterns, names, own_format=bool(read)
        )
        recipe = digest.whole if read else ascii((name, names, block_size, *texts))
        form, infos = format_of(name, names, read, texts), [shard.info for shard in shards]
        counter = ShardCounter(infos, form, cache, block_size, None if digest.unknown else recipe)
        await counter.start(storage, given_counts)
        return name, texts, form, counter

    with contextlib.closing(Cache(folders, None, _log.warning)) as cache:
        if digest.unknown and folders and given_counts in (None, "estimate"):
            _log.warning(
                "read= uses a %s, in which a change could not be noticed, so its counts are not "
                "kept. Save the source, and pass it as counts=.",
                digest.unknown,
            )
        name, texts, form, counter = sync.run(start, options)
        indexes = counter.finish(functools.partial(sync.run, options=options))
    if not (filled := [index for index in indexes if index.records]):
        raise DecodeError(f"there are no records in {show(patterns[0])}", url=redact(patterns[0]))
    if names is None:
        _check_same_columns(counter.shards, indexes)
    blocks = BlockIndex.of(counter.shards, indexes, window)
    partitions = typed(texts, form.writer(filled[0].head))
    table = RecordTable(blocks, name, names, read, partitions, digest.code if read else "")
    return source_of(table, options)


def checked_arguments(pattern: Any, columns: Any, read: Any) -> tuple[list[str], list[str] | None]:
    """The patterns and the columns, as `records` and `stream` take them."""
    given = pattern if isinstance(pattern, list | tuple) else [pattern]
    if not (patterns := [url_text("pattern", part) for part in given]):
        raise ValueError(f"pattern must name at least one shard, got {pattern!r}")
    if read is not None:
        check_takes_one("read", read, "a binary file")
    return patterns, _checked_columns(columns, read)


class FoundShards(NamedTuple):
    shards: list[Shard]
    format: str
    partitions: dict[str, list[str | None]]  # each one's text for each shard


async def find_shards_and_format(
    storage: "Storage", patterns: list[str], columns: list[str] | None, *, own_format: bool
) -> FoundShards:
    shards = await find_shards_of(storage, patterns, own_format=own_format)
    name = OWN_FORMAT if own_format else await _format_name(storage, shards)
    texts = {} if name in (OWN_FORMAT, "tar") else partition_texts(shards, columns)
    return FoundShards(shards, name, texts)


def _checked_columns(columns: Any, read: Any) -> list[str] | None:
    if columns is None:
        return None
    if read is not None:
        raise ValueError("columns cannot be used with read=, which decides what a record holds")
    names = [columns] if isinstance(columns, str) or not np.iterable(columns) else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of one or more names, got {columns!r:.100}")
    return list(dict.fromkeys(map(str, names)))


def _checked_counts(counts: Any) -> Counts:
    if counts is None or (isinstance(counts, str) and counts == "estimate"):
        return None if counts is None else "estimate"
    if isinstance(counts, Source) and isinstance(table := table_of(counts), RecordTable):
        return table.blocks.counts_by_url()
    if isinstance(counts, str | bytes | Source | dict):
        raise ValueError(
            f"counts must be an integer, a list, 'estimate' or saved records, got {counts!r:.100}"
        )
    many = np.iterable(counts)
    numbers = (
        [whole("each of counts", n, least=0) for n in counts] if many else [whole("counts", counts)]
    )
    if max(numbers, default=0) > MAX_COUNT:
        raise ValueError(f"counts must be at most {MAX_COUNT:,} for a shard, got {max(numbers):,}")
    return numbers if many else numbers[0]


async def _format_name(storage: "Storage", shards: list[Shard]) -> str:
    """The one format that the shards' names give. Parquet from Hive or Athena has no ending."""
    examples: dict[str | None, Info] = {}
    for shard in [shard for shard in shards if shard.info.size] or shards:
        examples.setdefault(shard.format, shard.info)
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
