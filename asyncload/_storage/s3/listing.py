"""What the built-in and the s3fs clients share: ListObjectsV2, and what S3's errors mean."""

import re
from abc import abstractmethod
from collections.abc import AsyncIterator
from functools import partial
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from asyncload._storage.base import Info, Kind, Skip, StorageError, as_folder
from asyncload._storage.context import Context, Retry, Transient
from asyncload._storage.http.client import Client, failure
from asyncload._storage.key_listing import ListingPage, Piece, list_keys
from asyncload._storage.s3.settings import S3Settings

STALE_KEYS = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId"}
_THROTTLED = {"SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded"}
_PASSING = {"RequestTimeout", "PriorRequestNotComplete", "InternalError", "OperationAborted"}
_EXPIRED = "the credentials have expired and no newer ones were found; renew them"
_MEANINGS: dict[str, tuple[Kind, str]] = {
    "NoSuchBucket": ("missing", "no such bucket; check its name and the endpoint"),
    "ExpiredToken": ("denied", _EXPIRED),
    "TokenRefreshRequired": ("denied", _EXPIRED),
    "InvalidToken": ("denied", "access denied: the session token is not valid"),
    "InvalidAccessKeyId": ("denied", "access denied: the endpoint does not know this access key"),
    "SignatureDoesNotMatch": ("denied", "access denied: the secret key is wrong"),
    "RequestTimeTooSkewed": ("denied", "access denied: this machine's clock is wrong; set it"),
    "AuthorizationHeaderMalformed": ("denied", "access denied: check the region and the keys"),
    "InvalidObjectState": ("other", "the object is archived; restore it first"),
}
_DENIED = (
    "access denied; check the credentials and the bucket's policy. Without permission to list "
    "the bucket, a key that is not there is refused too"
)

_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
# "AmazonS3" is not among them, since servers with another order also give that name.
_SERVERS_IN_BYTE_ORDER = ("MinIO", "asyncload-lab")


class S3Client(Client):
    """The listing and cache identity of an S3 backend. A subclass fetches each page."""

    def __init__(self, context: Context, settings: S3Settings) -> None:
        super().__init__(context)
        self._settings = settings
        self._identity_prefix = settings.identity_prefix()

    @abstractmethod
    async def _list_page(self, url: str, piece: Piece, retry: Retry) -> ListingPage: ...

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        url = as_folder(url)
        bucket, folder = split_url(url)
        return list_keys(
            url[: len(url) - len(folder)],
            folder,
            lambda piece: self._context.retrying(url, partial(self._list_page, url, piece)),
            recursive=recursive,
            prefix=prefix,
            skip=skip,
            whole_folders=bucket.endswith(_DIRECTORY_BUCKETS),
        )

    def identity(self, url: str) -> str:
        return self._identity_prefix + url.partition("://")[2]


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


def parse_page(body: bytes | bytearray) -> ListingPage:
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
    return ListingPage(files, folders, token)


def _decode(name: str) -> str:
    return unquote_plus(name, errors="surrogateescape") if "%" in name or "+" in name else name


# Errors.


def field(body: bytes | bytearray, name: bytes) -> str:
    """A one-word element of an error, which need not be well-formed XML."""
    match = re.search(rb"<%b>([\w.-]{1,64})</" % name, body)
    return match[1].decode() if match else ""


def s3_failure(url: str, status: int, code: str, retry_after: str = "") -> Exception:
    said = f"HTTP {status} {code}".rstrip()
    if code in _MEANINGS:
        kind, meaning = _MEANINGS[code]
        return StorageError(kind, url, f"{meaning} ({said})")
    if status < 500 and status != 429 and (code in _THROTTLED or code in _PASSING):
        return Transient(f"the server said {said}", throttled=code in _THROTTLED)
    if status == 403:
        return StorageError("denied", url, f"{_DENIED} ({said})")
    return failure(url, status, code, retry_after)
