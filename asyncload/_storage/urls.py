"""Telling URLs from paths. Nothing here normalises or unquotes: keys are opaque."""

import os
import re

_SCHEME = re.compile(r"((?:[a-zA-Z][a-zA-Z0-9+.-]*::)*[a-zA-Z][a-zA-Z0-9+._-]*)://")


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def scheme_of(text: str) -> str:
    """In lower case; empty for a path."""
    match = _SCHEME.match(text)
    return match[1].lower() if match else ""


def is_local(text: str) -> bool:
    return scheme_of(text) in ("", "file")


def path_of(text: str) -> str:
    """The path that a local name stands for, with `file://` dropped and `~` expanded."""
    if text.startswith("/"):
        return text
    if text[:7].lower() == "file://":
        text = text[7:]
    return os.path.expanduser(text)


def as_folder(url: str) -> str:
    """What to put before a name in this folder."""
    return url if not url or url.endswith("/") else url + "/"
