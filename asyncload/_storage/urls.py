"""Telling URLs from paths. Nothing here normalises or unquotes: keys are opaque."""

import hashlib
import os
import re

from asyncload._errors import redact

_SCHEME = re.compile(r"((?:[a-zA-Z][a-zA-Z0-9+.-]*::)*[a-zA-Z][a-zA-Z0-9+._-]*)://")
_SIGNED = re.compile(r"(?:^|&)(?:x-amz-signature|x-goog-signature|signature|sig)=", re.IGNORECASE)
# What S3, CloudFront, Google and Azure change each time that they sign the same file.
_SIGNING = re.compile(
    r"(?:x-amz-[^=]*|x-goog-[^=]*|signature|expires|awsaccesskeyid|googleaccessid|policy"
    r"|key-pair-id|sig|s[etpvr]|spr|sk(?:oid|tid|[tesv]))=",
    re.IGNORECASE,
)


def scheme_of(text: str) -> str:
    """A URL's scheme in lower case, or nothing for a path."""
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


def without_secrets(url: str) -> str:
    """A name for the file that holds no password or query, yet tells two queries apart."""
    shown = redact(url)
    if "?" in shown or "?" not in url:
        return shown
    query = url.partition("?")[2].partition("#")[0]
    if _SIGNED.search(query):
        query = "&".join(pair for pair in query.split("&") if not _SIGNING.match(pair))
    digest = hashlib.sha256(query.encode("utf-8", "surrogatepass")).hexdigest()
    return f"{shown}?{digest}" if query else shown
