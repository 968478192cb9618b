"""`asyncload index`: list once, and save the result for `Source.load`."""

import argparse
import json
from typing import Any

import asyncload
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
    parser.add_argument(
        "--storage-options",
        metavar="JSON",
        type=_options,
        help="""such as '{"anon": true}'. Keep secrets in the environment or a profile""",
    )


def _options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError("""must be a JSON object, such as '{"anon": true}'""")
    return options


def run(args: argparse.Namespace) -> None:
    source = getattr(asyncload, args.kind)(args.url, storage_options=args.storage_options)
    source.save(args.output)
    print(
        f"Saved {len(source):,} items. Open them with asyncload.Source.load({show(args.output)!r})"
    )
