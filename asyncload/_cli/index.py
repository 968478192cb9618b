"""`asyncload index`: list once, and save the result for `Source.load`."""

import argparse

import asyncload
from asyncload._cli.arguments import add_storage_options
from asyncload._errors import show

_KINDS = ("files", "image_folder", "archives", "records")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="a folder, a prefix, or a glob in quotes")
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="the path or URL to write"
    )
    parser.add_argument(
        "--kind", choices=_KINDS, default="files", help="the source to build (default: files)"
    )
    add_storage_options(parser)
    records = parser.add_argument_group("with --kind records")
    records.add_argument(
        "--column", dest="columns", action="append", metavar="NAME", help="repeat it for several"
    )
    records.add_argument("--counts", type=_counts, metavar="N", help="in each shard, or 'estimate'")
    records.add_argument("--shuffle-bytes", metavar="SIZE", help="default: 1GB")


def _counts(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def run(args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in ("columns", "counts", "shuffle_bytes")}
    options = {name: value for name, value in given.items() if value is not None}
    if options and args.kind != "records":
        raise ValueError("--column, --counts and --shuffle-bytes go with --kind records")
    source = getattr(asyncload, args.kind)(
        args.url, storage_options=args.storage_options, **options
    )
    source.save(args.output)
    print(
        f"Saved {len(source):,} items. Open them with asyncload.Source.load({show(args.output)!r})"
    )
