"""What several commands share: the arguments that name a source, and tables for the terminal."""

import argparse
import json
import sys
from collections.abc import Sequence
from itertools import islice
from typing import Any

from asyncload._errors import redact
from asyncload._sources.archives import archives
from asyncload._sources.source import Source

_ARCHIVE_ENDINGS = (".tar", ".zip")
_ARRAY_ENDINGS = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".bin")
_RECORD_ENDINGS = (".parquet", ".arrow", ".jsonl")
_MAX_CHECKED = 1000  # files whose names are looked at


def add_source(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `open_source` reads."""
    parser.add_argument("url", metavar="URL", help="a folder, a prefix, or a glob in quotes")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--saved", action="store_true", help="URL is a saved Source: read its items")
    kind.add_argument("--archives", action="store_true", help="read the members of tars or zips")
    add_storage_options(parser)


def open_source(args: argparse.Namespace, cache_dir: Sequence[str] | None = None) -> Source:
    """The source that a command names. It says so if training would read those files by range."""
    options = args.storage_options
    if args.saved:
        return Source.load(args.url, storage_options=options)
    if args.archives:
        return archives(args.url, cache_dir=cache_dir, storage_options=options)
    source = Source(args.url, storage_options=options)
    names = [redact(file.url).lower() for file in islice(source, _MAX_CHECKED)]
    for endings, reader, remedy in (
        (_ARCHIVE_ENDINGS, "archives", "add --archives"),
        (_ARRAY_ENDINGS, "arrays", "run arrays(...).save('rows.index') and give that with --saved"),
        (_RECORD_ENDINGS, "records", "run `asyncload index --kind records`, and add --saved"),
    ):
        if any(name.endswith(endings) for name in names):
            print(
                f"Note: this reads whole files. Training with asyncload.{reader}() will read byte "
                f"ranges, which are fetched and cached apart. To do the same here, {remedy}.",
                file=sys.stderr,
            )
    return source


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-options",
        metavar="JSON",
        type=_json_object,
        help="""such as '{"anon": true}'. Keep secrets in the environment or a profile""",
    )


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(options := json.loads(text), dict):
            return options
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("""must be a JSON object, such as '{"anon": true}'""")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Lay rows out in columns. The first is aligned left and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    )
