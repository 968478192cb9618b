"""The public errors, and how a URL is shown in them."""

import re

_URL = re.compile(r"\b[a-zA-Z][a-zA-Z0-9+]{1,15}://[^\s'\"]+")
# The first form is a password with an unescaped slash: what follows the colon is not a port.
_USER_INFO = re.compile(r"(?<=://)(?:[^/:@\[]+:(?!\d*/|:)[^@]*@)?(?:[^/]*@)?")
_WEB_QUERY = re.compile(r"(https?://[^?#]*)[?#].*", re.IGNORECASE | re.DOTALL)
_SIGNED_QUERY = re.compile(
    r"\?(.*&)?(sig|[\w-]*signature|[\w-]*token)=.*", re.IGNORECASE | re.DOTALL
)


class AsyncloadError(Exception):
    """The loader cannot go on. Mistakes in arguments are `ValueError` or `TypeError` instead."""

    __module__ = "asyncload"


class SampleError(AsyncloadError):
    """A failure that belongs to one item. `index` and `url` are `None` where none applies."""

    def __init__(self, message: str, index: int | None = None, url: str | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.url = url


class ReadError(SampleError):
    """A file could not be read or listed.

    Args:
        message: What went wrong, and the fix where one is known.
        index: The item's index in the source, or `None`.
        url: The file, without any password or signature, or `None`.
    """

    __module__ = "asyncload"


class DecodeError(SampleError):
    """User code failed on a sample, or a file's contents are malformed.

    Args:
        message: What went wrong, and the fix where one is known.
        index: The item's index in the source, or `None`.
        url: The file, without any password or signature, or `None`.
    """

    __module__ = "asyncload"


def redact(url: str) -> str:
    """Drop the password and the presigned query. In an object key, `?` and `@` are plain text."""
    if not url.lower().startswith(("s3://", "s3a://", "gs://", "gcs://")):
        url = _USER_INFO.sub("", url)
        url = _SIGNED_QUERY.sub("", url) if "://" in url else url
    return _WEB_QUERY.sub(r"\1", url)


def printable(text: str) -> str:
    """Escape what a terminal would obey or choke on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(url: str) -> str:
    """A URL as it may appear in a message, log or trace."""
    return printable(redact(url))


def scrub(text: str) -> str:
    """Redact every URL in free text, such as the message of someone else's exception."""
    return _URL.sub(lambda match: redact(match[0]), text)
