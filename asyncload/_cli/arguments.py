"""Arguments that several commands take."""

import argparse
import json
from typing import Any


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
