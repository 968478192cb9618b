"""ListObjectsV2, many pages at once, for either client."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from asyncload._storage.base import Info, StorageError
from asyncload._storage.fanout import fan_out
from asyncload._storage.retry import Transient
from asyncload._storage.s3.splitting import Piece, rest
from asyncload._storage.urls import as_folder

MAX_PAGE_BYTES = 16 << 20  # a thousand keys of the greatest length, all escaped, take 4 MB
_WIDTH = 64


class Page(NamedTuple):
    files: list[tuple[str, int, str | None]]  # key, size, version
    folders: list[str]
    token: str | None  # None on the last page


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if bucket.startswith("arn:"):  # an access point's name holds a slash, an outpost's three
        *name, key = (key + "/" * ("/" not in key)).split(
            "/", 3 if ":s3-outposts:" in bucket else 1
        )
        bucket = "/".join([bucket, *name])
    return bucket, key


def page_size(piece: Piece) -> int:
    """A bounded piece is most likely empty, and the server would fill the page from beyond it."""
    return 10 if piece.before is not None and piece.token is None else 1000


def query(piece: Piece) -> dict[str, str]:
    parameters = {"prefix": piece.prefix, "max-keys": str(page_size(piece))}
    if piece.delimited:
        parameters["delimiter"] = "/"
    if piece.token is not None:
        parameters["continuation-token"] = piece.token
    elif piece.after:
        parameters["start-after"] = piece.after
    return parameters


def list_folder(
    url: str,
    recursive: bool,
    prefix: str,
    fetch: Callable[[Piece], Awaitable[Page]],
    ordered: bool = True,
) -> AsyncIterator[list[Info]]:
    """Without `ordered`, as for a directory bucket, it asks for whole folders, page by page."""
    url = as_folder(url)
    folder = split_url(url)[1]
    root = url[: len(url) - len(folder)]
    unfinished = 1
    followed: set[Piece] = set()

    async def take(piece: Piece) -> tuple[list[Info], list[Piece]]:
        nonlocal unfinished, ordered
        files, folders, token = await fetch(piece)
        keys = [key for key, _, _ in files]
        names = sorted(keys + folders)
        ordered = ordered and keys == sorted(keys)
        if piece.after or piece.before is not None or not piece.prefix.startswith(folder + prefix):
            files = [f for f in files if piece.holds(f[0]) and f[0].startswith(folder + prefix)]
            folders = [f for f in folders if piece.holds(f) and f.startswith(folder + prefix)]
        page = [Info(root + key, size, version) for key, size, version in files if key[-1] != "/"]
        more = []
        if recursive:
            more = [Piece(name) for name in folders]
        else:
            page += [Info(root + name, 0, None, True) for name in folders]
        if token is not None:
            if piece in followed:
                raise StorageError("other", url, "the server's listing goes round in a circle")
            followed.add(piece)
            more += rest(piece, names, token, ordered and unfinished < _WIDTH // 2)
        unfinished += len(more) - 1
        return page, more

    return fan_out(Piece(folder + prefix if ordered else folder, not recursive), take, _WIDTH)


def parse_page(body: bytes | bytearray) -> Page:
    try:
        if b"<!DOCTYPE" in body:
            raise ValueError
        root = ElementTree.fromstring(body)
        space = root.tag.removesuffix("ListBucketResult")
        if space == root.tag:
            raise ValueError
        key, size, etag = space + "Key", space + "Size", space + "ETag"
        files = [
            (
                row.findtext(key, ""),
                int(row.findtext(size, "")),
                row.findtext(etag, "").strip('"') or None,
            )
            for row in root.findall(space + "Contents")
        ]
        folders = [
            row.findtext(space + "Prefix", "") for row in root.findall(space + "CommonPrefixes")
        ]
        truncated = root.findtext(space + "IsTruncated", "").strip().lower() == "true"
        token = root.findtext(space + "NextContinuationToken") if truncated else None
        if (truncated and not token) or not all(name and n >= 0 for name, n, _ in files):
            raise ValueError
    except (ElementTree.ParseError, ValueError, LookupError):
        raise Transient("the reply is not a valid ListObjectsV2 listing") from None
    if root.findtext(space + "EncodingType") == "url":
        files = [(_decode(name), n, version) for name, n, version in files]
        folders = [_decode(name) for name in folders]
    return Page(files, folders, token)


def _decode(name: str) -> str:
    return unquote_plus(name, errors="surrogateescape") if "%" in name or "+" in name else name
