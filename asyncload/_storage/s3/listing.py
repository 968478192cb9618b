"""The requests and replies of ListObjectsV2, for either client."""

from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from asyncload._storage.base import Info, Skip
from asyncload._storage.key_listing import Page, Piece, list_keys
from asyncload._storage.retry import Transient
from asyncload._storage.urls import as_folder

_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
# "AmazonS3" is not among them, since servers with another order also give that name.
_SERVERS_IN_BYTE_ORDER = ("MinIO", "asyncload-lab")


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
    """How many keys to ask for.

    A bounded piece is most likely empty, and the server would fill the page from beyond it.
    """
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


def in_byte_order(url: str, on_aws: bool, server: str) -> bool:
    """Whether this bucket is known to list in byte order. `server` is a reply's Server header."""
    if on_aws:
        return not split_url(url)[0].endswith(_DIRECTORY_BUCKETS)
    return server in _SERVERS_IN_BYTE_ORDER


def list_folder(
    url: str, recursive: bool, prefix: str, skip: Skip, fetch: Callable[[Piece], Awaitable[Page]]
) -> AsyncIterator[list[Info]]:
    """`Backend.list`, given a function that fetches one page."""
    url = as_folder(url)
    bucket, folder = split_url(url)
    return list_keys(
        url[: len(url) - len(folder)],
        folder,
        fetch,
        recursive=recursive,
        prefix=prefix,
        skip=skip,
        whole_folders=bucket.endswith(_DIRECTORY_BUCKETS),
    )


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
