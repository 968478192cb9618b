"""The interface that every backend, and the cache in front of them, implements; and its URLs."""

import hashlib
import os
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from asyncload._errors import ReadError, redact, show

_SCHEME = re.compile(r"((?:[a-zA-Z][a-zA-Z0-9+.-]*::)*[a-zA-Z][a-zA-Z0-9+._-]*)://")
_SIGNED = re.compile(r"(?:^|&)(?:x-amz-signature|x-goog-signature|signature|sig)=", re.IGNORECASE)
# What S3, CloudFront, Google and Azure change each time that they sign the same file.
_SIGNING = re.compile(
    r"(?:x-amz-[^=]*|x-goog-[^=]*|signature|expires|awsaccesskeyid|googleaccessid|policy"
    r"|key-pair-id|sig|s[etpvr]|spr|sk(?:oid|tid|[tesv]))=",
    re.IGNORECASE,
)

# missing: no such file. range: the file ends before the range does. changed: not the version
# in `if_match`. denied: refused, or no credentials. unavailable: retries ran out of time.
Kind = Literal["missing", "range", "changed", "denied", "unavailable", "other"]
# Given a folder's own name, whether a recursive listing leaves it out.
Skip = Callable[[str], bool] | None

MAX_HOSTS = 4096  # for which a `Fallback` remembers its choice


class StorageError(ReadError):
    """What a backend raises. `reason` names the cause and the fix, and holds no secret."""

    def __init__(self, kind: Kind, url: str, reason: str) -> None:
        super().__init__(f"cannot read {show(url)}: {reason}", None, redact(url))
        self.kind = kind
        self.reason = reason

    def __reduce__(self) -> tuple[type["StorageError"], tuple[Kind, str | None, str]]:
        return StorageError, (self.kind, self.url, self.reason)


class ReadBuffer(Protocol):
    """Counted memory that holds one read's bytes. It starts with one reference.

    Any thread may allocate, retain and release. Whoever may still touch `view`, such as a thread
    stuck in a cancelled read, must hold a reference.
    """

    @property
    def view(self) -> memoryview: ...
    def retain(self) -> None: ...
    def release(self) -> None: ...


class HeapBuffer:
    """A `ReadBuffer` for callers outside the I/O process."""

    def __init__(self, size: int) -> None:
        self.view = memoryview(bytearray(size))

    def retain(self) -> None:
        pass

    def release(self) -> None:
        pass


@dataclass(slots=True, eq=False, repr=False)  # its URL may hold a secret
class Read:
    """A request for a file or a range of one, and then its outcome."""

    url: str
    start: int = 0
    length: int | None = None  # None reads to the end; otherwise exactly this many bytes
    size: int | None = None  # of the whole file; it holds only for one of the next two versions
    listed: str | None = None  # the version that this run's listing saw; it validates the cache
    if_match: str | None = None  # the version that offsets came from; any other is "changed"
    allocate: Callable[[int], ReadBuffer] = HeapBuffer
    if_none_match: str | None = None  # if the file has this version, succeed with no buffer
    absent: bytes | None = None  # its key in the cache, if a look has just missed
    is_hedge: bool = False  # a second try at a late read: never wait for anyone else's
    # The (start, length) ranges that were joined into this one. The cache keeps each alone.
    pieces: list[tuple[int, int]] | None = None

    # While it runs.
    received: int = 0  # bytes so far
    waiting: bool = False  # on another reader of the same file, not on storage

    # On success. The caller owns the buffer, whose view is exactly the bytes asked for.
    # After an error or a cancellation there is no buffer.
    buffer: ReadBuffer | None = None
    version: str | None = None  # opaque; None if the storage offers none
    cached: bool = False
    encoding: str | None = None  # the Content-Encoding that storage gave


class Info(NamedTuple):
    """A file or folder. `url` can be given to `read` as it is; a folder's ends in `/`."""

    url: str
    size: int  # or -1 if it is not known
    version: str | None  # equal to what `read` and `stat` report for the same contents
    is_folder: bool = False


@dataclass
class Counters:
    """Totals for one `Storage`. `requests` counts what the server sees, as far as we can know."""

    requests: int = 0
    retries: int = 0
    throttled: int = 0
    handshake_seconds: float = 0.0  # for which TLS handshakes have kept the loop


class Backend(Protocol):
    """A kind of storage. Each call retries by itself, and ends in a result or a `StorageError`."""

    async def read(self, read: Read) -> None:
        """Fill in the read's outcome."""
        ...

    async def stat(self, url: str) -> Info:
        """Describe a file, or a folder if the storage has real ones."""
        ...

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        """Pages of what is in a folder, in any order, less names that do not begin with `prefix`.

        Recursive listings hold files only, and none from the folders that `skip` takes. Folder
        markers are left out. A folder that is not there is empty. A listing is complete, or it
        ends in an error.
        """
        ...

    def identity(self, url: str) -> str:
        """What names this file in a cache: it includes the endpoint, and no secret."""
        ...

    async def close(self) -> None: ...


class Fallback:
    """Chooses a backend for each bucket or host: `fast` if it `suits`, or else the fallback."""

    def __init__(
        self, fast: Backend, fallback: Callable[[], Backend], suits: Callable[[str], bool]
    ) -> None:
        self._fast, self._make_fallback, self._suits = fast, fallback, suits
        self._fallback: Backend | None = None
        self._chosen: dict[str, Backend] = {}

    def identity(self, url: str) -> str:
        return self._fast.identity(url)

    async def close(self) -> None:
        await self._fast.close()
        if self._fallback is not None:
            await self._fallback.close()

    def backend_for(self, url: str) -> Backend:
        host = url.split("/", 3)[2]
        backend = self._chosen.get(host)
        if backend is None:
            if self._suits(url):
                backend = self._fast
            else:
                backend = self._fallback = self._fallback or self._make_fallback()
            if len(self._chosen) >= MAX_HOSTS:
                self._chosen.clear()
            self._chosen[host] = backend
        return backend


# Telling URLs from paths. Nothing here normalises or unquotes: keys are opaque.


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
