"""`asyncload index`: list once, and save the result for `Source.load`."""

import argparse

import asyncload
from asyncload._cli.arguments import add_storage_options
from asyncload._errors import show

_KINDS = ("files", "image_folder", "archives")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="a folder, a prefix, or a glob in quotes")
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="the path or URL to write"
    )
    parser.add_argument(
        "--kind", choices=_KINDS, default="files", help="the source to build (default: files)"
    )
    add_storage_options(parser)


def run(args: argparse.Namespace) -> None:
    source = getattr(asyncload, args.kind)(args.url, storage_options=args.storage_options)
    source.save(args.output)
    print(
        f"Saved {len(source):,} items. Open them with asyncload.Source.load({show(args.output)!r})"
    )
