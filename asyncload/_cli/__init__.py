"""The `asyncload` command. Each subcommand's module has `configure(parser)` and `run(args)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from asyncload._errors import AsyncloadError

_COMMANDS = {
    "demo": "compare asyncload with torch's DataLoader on a slow local S3 endpoint",
    "bench": "measure your storage and print the settings to use",
    "index": "list files once and save the result for Source.load",
    "cache": "inspect, fill, check or empty a cache",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="asyncload")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # some commands import torch, which takes seconds
            module = importlib.import_module(f"asyncload._cli.{name}")
            module.configure(command)
    args = parser.parse_args(argv)
    try:
        return int(module.run(args) or 0)
    except (AsyncloadError, ImportError, OSError, ValueError) as error:
        print(f"asyncload {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
