"""The `asyncload` command. Each subcommand's module has `configure(parser)` and `run(args)`."""

import argparse
import importlib
import platform
import sys
from collections.abc import Sequence
from importlib import metadata

from asyncload import _machine
from asyncload._errors import AsyncloadError

_COMMANDS = {
    "demo": "compare asyncload with torch's DataLoader on a slow local S3 endpoint",
    "bench": "measure your storage and print the settings to use",
    "index": "list files once and save the result for Source.load",
    "cache": "inspect, fill, check or empty a cache",
}


_REPORTED = ("torch", "numpy", "uvloop", "botocore", "fsspec", "s3fs", "pillow", "av", "pyarrow")


def _versions() -> str:
    """What a bug report needs. It imports none of the libraries, as one may be broken."""
    found = (each for name in _REPORTED for each in list(metadata.distributions(name=name))[:1])
    return "\n".join(
        [
            f"asyncload {metadata.version('torch-asyncload')}",
            f"Python {platform.python_version()} on {platform.platform()}",
            f"{_machine.cpus()} cores and {_machine.memory() / 1e9:.0f} GB for this process",
            ", ".join(f"{each.name} {each.version}" for each in found),
        ]
    )


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="asyncload", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--version",
        action="version",
        version=_versions() if argv[:1] and argv[0].startswith("--v") else "",
        help="show what a bug report needs",
    )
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
