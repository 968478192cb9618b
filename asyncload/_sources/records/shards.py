"""Which of the files that a pattern matches are shards, and the columns that their folders give.

The rules are those of the tools that write them. A file that the user names in full is a shard,
which is how any refusal here is settled.
"""

import contextlib
import datetime
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from asyncload._errors import DecodeError, redact, show
from asyncload._sources.listing import (
    absolute,
    expand,
    find,
    first_page,
    for_each,
    is_web,
    literal_start,
    matcher,
)
from asyncload._sources.reader import naming
from asyncload._sources.records.formats import endings_of
from asyncload._storage.base import Backend, Info, Read, StorageError, as_folder

FORMATS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    "tar": "tar",
}
# What `datasets`, img2dataset, Spark, Hadoop and WebDataset's users leave beside their shards.
_SIDECAR = re.compile(
    r"/((sizes|state|dataset_(info|infos|dict)|\d+_stats)\.json|README\.md|_(common_)?metadata)\Z"
)
_TEMPORARY = re.compile(
    r"/(_(started|committed)_[^/]*|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow"
    r"|[^/]*\.(tmp|crc|lock|incomplete|inprogress|crdownload|_COPYING_))\Z"
    r"|/_(temporary|spark_metadata|delta_log)/"
)
_HIDDEN_FROM_TABLES = re.compile(r"/_[^/=]*(/|\Z)")  # by pyarrow, Spark and Hive
_PARTITIONS = re.compile(r"([^/=]+=[^/]*/)*\Z")
# The words by which `datasets` tells a file's split.
_SPLIT = re.compile(
    r"(?<![^-._ /0-9])(?:(?P<train>train|training)|(?P<validation>validation|valid|dev|val)"
    r"|(?P<test>test|testing|eval|evaluation))(?![^-._ /0-9])"
)
# Folders that mark a table whose log says which files are still part of it, and how to list those.
_TABLES = {
    "_delta_log/": ("a Delta Lake", "DeltaTable(url).file_uris()"),
    ".hoodie/": ("a Hudi", "the base files of its latest snapshot"),
    "metadata/": ("an Iceberg", "[task.file.file_path for task in table.scan().plan_files()]"),
}

# By column: the name of its type, and its text for each shard. This is how they are saved.
Partitions = dict[str, tuple[str, list[str | None]]]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_TYPES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "int": (r"0|-?[1-9]\d{0,18}", int),
    "date": (r"\d{4}-\d\d-\d\d", datetime.date.fromisoformat),
    "text": ("(?s:.*)", str),
}


class Shard(NamedTuple):
    """A file, and how the user's pattern came to match it."""

    info: Info
    root: str  # the folder in which the pattern stops being literal
    glob: str | None  # the rest of the pattern, with braces expanded; `None` if it names this file

    @property
    def path(self) -> str:
        """From the root on, with a slash first."""
        return self.info.url[len(self.root) - 1 :]

    @property
    def folder(self) -> str:
        return self.info.url.rpartition("/")[0] + "/"

    @property
    def format(self) -> str | None:
        return FORMATS.get(endings_of(self.info.url).kind)


async def find_shards_of(storage: Backend, patterns: list[str], *, own_format: bool) -> list[Shard]:
    """The shards of each pattern, end to end. With `own_format`, the user's `read` parses them."""

    async def search(pattern: str) -> list[Shard]:
        files = list(_matched(pattern, await find(storage, pattern)))
        shards = [shard for shard in files if not _is_left_out(shard, own_format)]
        await _refuse_tables(storage, shards)
        shards = await _as_datasets_saved(storage, shards)
        _refuse_splits(shards)
        # A wildcard that matches only such files, as `cache-*.arrow` does, is asking for them.
        shards = shards or [s for s in files if _asks_for(s)]
        if not shards:
            raise DecodeError(
                f"there are no shards in {show(pattern)}, only hidden or temporary files such as "
                f"{show(files[0].info.url)}. To read one, name it in full",
                url=redact(pattern),
            )
        return shards

    joined = [shard for found in await for_each(patterns, search) for shard in found]
    return [shard for shard in joined if not _SIDECAR.search(shard.path)] or joined


def _matched(pattern: str, infos: list[Info]) -> Iterator[Shard]:
    """Pair each file with the choice of the pattern's braces that matched it."""
    names, globs = {absolute(pattern)}, defaultdict(list)
    for text in expand(os.path.expanduser(pattern)):
        if is_web(text) or literal_start(text) == text:
            names.add(absolute(text))
            globs[as_folder(absolute(text))].append("**")
        else:
            cut = literal_start(text).rfind("/") + 1
            globs[absolute(text[:cut])].append(text[cut:] + "**" * text.endswith("/"))
    globs[as_folder(absolute(pattern))].append("**")  # its name may really hold wildcards
    matchers: dict[str, Any] = {}

    def match(info: Info) -> Shard:
        root = info.url
        while info.url not in names and (root := root[: root.rfind("/", 0, -1) + 1]):
            for glob in globs.get(root, ()):
                matchers[glob] = matchers.get(glob) or matcher([glob]).fullmatch
                if matchers[glob](info.url[len(root) :]):
                    return Shard(info, root, glob)
        return Shard(info, info.url.rpartition("/")[0] + "/", None)

    return map(match, infos)


def _is_left_out(shard: Shard, own_format: bool) -> bool:
    if shard.glob is None:
        return False
    if _SIDECAR.search(shard.path) or _TEMPORARY.search(shard.path):
        return True
    # The names of tars and of the user's own files may start with anything, as video ids do.
    is_table = shard.format in ("parquet", "arrow") or not (own_format or shard.format == "tar")
    spelt = _HIDDEN_FROM_TABLES.search("/" + shard.glob)
    return is_table and not spelt and bool(_HIDDEN_FROM_TABLES.search(shard.path))


def _asks_for(shard: Shard) -> bool:
    return shard.glob is not None and "**" not in shard.glob and "/" not in shard.glob


async def sidecar(storage: Backend, url: str) -> Mapping[str, Any]:
    """The JSON object in a file beside the shards, which is empty if there is no such file."""
    try:
        await storage.read(read := Read(url))
    except StorageError as error:
        if error.kind not in ("missing", "denied"):  # as S3 says when it may not be listed
            raise
        return {}
    assert read.buffer
    with naming(url):
        try:
            return dict(json.loads(bytes(read.buffer.view)))
        except (ValueError, TypeError, RecursionError) as error:
            raise DecodeError(f"it is not a JSON object ({error}). Fix or remove it") from None


async def _refuse_tables(storage: Backend, shards: list[Shard]) -> None:
    """Refuse the files of a Delta, Iceberg or Hudi table, some of which may have been replaced."""
    places = set()
    for root, folder in {(s.root, s.folder) for s in shards if s.glob and s.format == "parquet"}:
        above = _PARTITIONS.sub("", folder)
        # Some writers put one folder of their own between the table and its files.
        for table in above, above[: above.rfind("/", 0, -1) + 1], root:
            if not table.endswith("://"):
                places |= {(table, "_delta_log/"), (table, ".hoodie/")}
        if "/data/" in folder and not folder.endswith("://data/"):
            places.add((folder[: folder.rindex("/data/") + 1], "metadata/"))

    async def look(place: tuple[str, str]) -> None:
        table, log = place
        if table.startswith("hf://") or table.endswith("://") or not table:
            return  # the Hub holds no such tables, and rations its listings
        try:
            names = [info.url for info in await first_page(storage, table + log)]
        except StorageError as error:
            if error.kind == "unavailable":
                raise
            return
        if any(log != "metadata/" or name.endswith((".metadata.json", ".avro")) for name in names):
            kind, files = _TABLES[log]
            raise DecodeError(
                f"{show(table)} is {kind} table, whose folder also holds files and rows that are "
                f"no longer part of it. Pass a list of its current files, as from {files}, or if "
                "rows were deleted in place, export it as plain Parquet",
                url=redact(table),
            )

    await for_each(sorted(places), look)


async def _as_datasets_saved(storage: Backend, shards: list[Shard]) -> list[Shard]:
    """Keep what each `state.json` lists, since `map` and `filter` also write into such a folder."""
    folders = defaultdict(list)
    for shard in shards:
        if shard.glob and shard.format == "arrow":
            folders[shard.folder].append(shard)
    unlisted: set[Shard] = set()
    splits = defaultdict(list)

    async def read_state(folder: str) -> None:
        _, root, glob = folders[folder][0]
        splits[folder[: folder.rfind("/", 0, -1) + 1], root, glob].append(folder)
        state = await sidecar(storage, url := f"{folder}state.json")
        if "_data_files" not in state:
            return
        with naming(url):
            try:
                listed = {folder + entry["filename"] for entry in state["_data_files"]}
            except (TypeError, KeyError):
                raise DecodeError("its '_data_files' is not a list of file names") from None
            if state.get("_indices_data_files"):
                raise DecodeError("it picks rows by an index. Save it again with a newer datasets")
            there = {shard.info.url for shard in shards if shard.folder == folder}
            wanted = matcher([glob or ""]).fullmatch
            if lost := sorted(name for name in listed - there if wanted(name[len(root) :])):
                raise DecodeError(f"it lists {show(lost[0])}, which is missing")
        # Also those that `map` left half written, which have no ending.
        unlisted.update(s for s in shards if s.folder == folder and s.info.url not in listed)

    await for_each(folders, read_state)
    for (parent, _, _), saved in splits.items():
        if len(saved) > 1 and await sidecar(storage, f"{parent}dataset_dict.json"):
            raise _several_splits(saved, [f[len(parent) : -1] for f in sorted(saved)])
    return [shard for shard in shards if shard not in unlisted or not shard.glob]


def _refuse_splits(shards: list[Shard]) -> None:
    """Refuse a folder or wildcard that takes in training and held-out files alike."""
    groups = defaultdict(list)
    for shard in shards:
        if shard.glob:
            # A partition such as split=test gives its rows a column, which tells them apart.
            found = _SPLIT.search("/".join(p for p in shard.path.split("/") if "=" not in p))
            groups[shard.root, shard.glob].append((found and found.lastgroup, shard.info.url))
    for group in groups.values():
        named = [(split, url) for split, url in reversed(group) if split]
        if len(splits := dict(named)) > 1 and len(named) > len(group) / 2:
            raise _several_splits(splits.values(), sorted(splits))


def _several_splits(urls: Iterable[str], names: list[str]) -> DecodeError:
    one, other, *_ = sorted(urls)
    return DecodeError(
        f"{show(one)} and {show(other)} are in different splits of a dataset, which has "
        f"{names!r:.200}. Name the one that you want, as in 'data/train' or 'train-*.parquet'. "
        "To join splits, pass a list with a pattern for each",
        url=redact(one),
    )


# Hive's partitions: the columns that a table keeps in folder names such as `label=cat`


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


def with_partitions(record: Any, values: dict[str, Any], columns: list[str] | None) -> Any:
    """A record with the columns from its shard's path, unless it has them itself."""
    if not (values and isinstance(record, dict)):
        return record
    record |= {name: value for name, value in values.items() if name not in record}
    return {name: record[name] for name in columns or record}
