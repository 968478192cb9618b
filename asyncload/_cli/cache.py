"""`asyncload cache info | warm URL | verify | clear`."""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from asyncload._arguments import format_size, parse_size
from asyncload._cache import layout, upkeep
from asyncload._cache.store import Cache, cache_folders
from asyncload._cache.upkeep import Warmer
from asyncload._cli.arguments import add_source, open_source
from asyncload._errors import AsyncloadError, printable
from asyncload._progress import Progress
from asyncload._sources.file import files_in, span_of
from asyncload._sources.records.table import reads_of
from asyncload._sources.source import table_of
from asyncload._storage import sync
from asyncload._storage.base import Read

Report = dict[str, Any]

_ACTIONS = {
    "info": "show what the cache holds",
    "warm": "fetch files into the cache before training",
    "verify": "check every entry, drop the damaged, and rebuild a lost index",
    "clear": "remove every entry, and nothing else in the folder",
}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    for name, summary in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument(
            "--cache-dir",
            action="append",
            metavar="FOLDER",
            help="repeat it for several folders (default: $ASYNCLOAD_CACHE_DIR)",
        )
        action.add_argument("--json", action="store_true", help="print the result as JSON")
    warm = actions.choices["warm"]
    add_source(warm)
    warm.add_argument("--cache-size", metavar="SIZE", help="such as 200GB (default: half the free)")
    warm.add_argument("--io-concurrency", type=int, default=128, metavar="N", help="default: 128")


def run(args: argparse.Namespace) -> int:
    folders = cache_folders(args.cache_dir)
    if not folders:
        raise ValueError("name the cache with --cache-dir or $ASYNCLOAD_CACHE_DIR")
    if args.action == "warm":
        report = _warm(args, folders)
    else:
        for folder in folders:
            if not os.path.isdir(folder):
                raise ValueError(f"there is no folder {folder!r}")
        present = [folder for folder in folders if os.path.lexists(layout.home(folder))]
        with contextlib.closing(_open(present, None)) as cache:
            report = {"info": _info, "verify": _verify, "clear": _clear}[args.action](cache)
    report = {"folders": folders, **report}
    print(json.dumps(report, indent=2) if args.json else _text(report))
    return int(bool(report.get("damaged") or report.get("errors")))


def _open(folders: list[str], size: int | None) -> Cache:
    cache = Cache(folders, size, _warn)
    for directory in cache.directories:
        if directory.locks is None:
            cache.close()
            raise AsyncloadError(f"cannot open the cache in {directory.folder!r}")
    return cache


def _info(cache: Cache) -> Report:
    parts = [dataclasses.asdict(upkeep.summarise(directory)) for directory in cache.directories]
    names = dataclasses.asdict(upkeep.CacheUsage())
    return {"format": layout.FORMAT, **{name: sum(part[name] for part in parts) for name in names}}


def _verify(cache: Cache) -> Report:
    with _byte_bar(cache, "verify") as bar:
        counts = [upkeep.verify(writer, bar.add) for writer in cache.writers]
    return {"sound": sum(sound for sound, _ in counts), "damaged": sum(bad for _, bad in counts)}


def _clear(cache: Cache) -> Report:
    before = _info(cache)
    with _byte_bar(cache, "clear") as bar:
        for writer in cache.writers:
            upkeep.clear(writer, bar.add)
    return {"removed": before["entries"], "freed_bytes": before["bytes"] - _info(cache)["bytes"]}


def _warm(args: argparse.Namespace, folders: list[str]) -> Report:
    size = None if args.cache_size is None else parse_size("--cache-size", args.cache_size)
    if args.io_concurrency < 1:
        raise ValueError(f"--io-concurrency must be at least 1, got {args.io_concurrency}")
    source, options = open_source(args, folders), args.storage_options

    def reads() -> Iterator[Read]:
        if table_of(source).grouping():
            spans = list(reads_of(table_of(source)))
            bar.total = len(spans)
            yield from (Read(*span) for span in spans)
            return
        lazy_urls = set()  # which parts will be read is unknown, so each is fetched whole, once
        for item in source:
            files = files_in(item)
            spans = [span_of(file) for file in files if not file.lazy]
            for url, _, _, size, listed, if_match in (span_of(f) for f in files if f.lazy):
                if url not in lazy_urls:
                    lazy_urls.add(url)
                    spans.append((url, 0, None, size, listed, if_match))
            bar.total = (bar.total or 0) + len(spans) - 1  # each item was counted as one file
            yield from (Read(*span) for span in spans)

    with (
        contextlib.closing(_open(folders, size)) as cache,
        Progress("warm", "files", len(source)) as bar,
    ):
        warmer = Warmer(cache, functools.partial(_warn, bar=bar), bar.add)
        outcome = sync.run(lambda s: warmer.run(s, reads(), args.io_concurrency), options)
    return dataclasses.asdict(outcome)


def _byte_bar(cache: Cache, name: str) -> Progress:
    total = sum(segment.size for directory in cache.directories for segment in directory.segments())
    return Progress(name, "bytes", total)


def _warn(text: str, bar: Progress | None = None) -> None:
    if bar:
        bar.make_room()
    print(f"asyncload cache: {text}", file=sys.stderr)


def _text(report: Report) -> str:
    lines = []
    for name, value in report.items():
        if isinstance(value, list):
            shown = [printable(text) for text in value[:10]] or ["0"]
            shown += [f"and {len(value) - 10:,} more"] if value[10:] else []
        else:
            shown = [format_size(value) if "bytes" in name else f"{value:,}"]
        lines.append(f"{name.replace('_', ' '):16}" + f"\n{'':16}".join(shown))
    return "\n".join(lines)
