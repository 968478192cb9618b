"""Google Cloud Storage through its JSON API. An object's version is its generation.

An object in a zonal bucket keeps its generation when it is appended to, so its size counts too.
"""

import re
from typing import Any
from urllib.parse import quote

from asyncload._migrations import current_form
from asyncload._storage.base import Info, StorageError
from asyncload._storage.context import Retry
from asyncload._storage.http.connection import Exchange
from asyncload._storage.key_listing import ListingPage, Piece
from asyncload._storage.s3.credentials import encode_query
from asyncload._storage.vendor import KeyStoreClient, StoreAccess, authorising, parse_json

_CONDITION = re.compile(r'(If-(?:None-)?Match): "(.*)"\r\n')
_PARAMETERS = {"If-Match": "ifGenerationMatch", "If-None-Match": "ifGenerationNotMatch"}
# Without this, a gzip-encoded object comes inflated and whole, unlike its listed size and ranges.
_AS_STORED = "Accept-Encoding: gzip\r\n"
_FIELDS = "kind,nextPageToken,prefixes,items(name,size,generation,storageClass)"
_APPENDABLE = "RAPID"  # the storage class of zonal buckets


class GcsBackend(KeyStoreClient):
    """`gs://bucket/key`, with credentials from gcsfs."""

    package = "gcsfs"
    known_options = frozenset({"token", "project", "access", "endpoint_url", "requester_pays"})
    how_to_authenticate = (
        "set GOOGLE_APPLICATION_CREDENTIALS or run `gcloud auth application-default login`, and "
        "check the bucket's permissions"
    )

    def _key_in(self, url: str) -> str:
        return _split(url)[1]

    def _ask(self, fs: Any) -> StoreAccess:
        headers: dict[str, str] = {}
        fs.credentials.apply(headers)
        payer = fs.project if fs.requester_pays is True else fs.requester_pays
        query = encode_query({"userProject": payer}) if payer else ""
        return StoreAccess(
            fs.base.removesuffix("/storage/v1/").rstrip("/"), authorising(headers), query
        )

    async def _list_page(self, url: str, piece: Piece, retry: Retry) -> ListingPage:
        query = {"prefix": piece.prefix, "maxResults": "1000", "fields": _FIELDS}
        if piece.delimited:
            query["delimiter"] = "/"
        if piece.token is not None:
            query["pageToken"] = piece.token
        target = f"/storage/v1/b/{_escape(_split(url)[0])}/o?{encode_query(query)}"
        page: ListingPage = parse_json(await self._get(url, target, retry), _page)
        return page

    async def _stat(self, url: str, retry: Retry) -> Info:
        reply = await self._get(url, f"{_object(url)}?alt=json", retry)
        return Info(url, *parse_json(reply, _file)[1:])

    async def _send(self, url: str, headers: str, exchange: Exchange) -> None:
        target = f"/download{_object(url)}?alt=media"
        for name, version in _CONDITION.findall(headers):
            if (generation := current_form(version)).isdecimal():  # else the reply is compared
                target += f"&{_PARAMETERS[name]}={generation}"
        exchange.version_from = _generation
        await self._request(url, target, _CONDITION.sub("", headers) + _AS_STORED, exchange)


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def _escape(name: str) -> str:
    return quote(name, safe="", errors="surrogateescape")


def _object(url: str) -> str:
    bucket, key = _split(url)
    if not key:
        raise StorageError("missing", url, "it is a bucket, not a file")
    return f"/storage/v1/b/{_escape(bucket)}/o/{_escape(key)}"


def _generation(reply: Exchange, size: int | None) -> str | None:
    generation = reply.header(b"x-goog-generation")
    return _version(generation, reply.header(b"x-goog-storage-class"), size) or None


def _version(generation: str, storage_class: str | None, size: int | None) -> str:
    return f"{generation}+{size}" if storage_class == _APPENDABLE else generation


def _file(item: Any) -> tuple[str, int, str | None]:
    size = int(item["size"])
    return item["name"], size, _version(str(item["generation"]), item.get("storageClass"), size)


def _page(listing: Any) -> ListingPage:
    if listing.get("kind", "storage#objects") != "storage#objects" or "error" in listing:
        raise ValueError
    files = [_file(item) for item in listing.get("items") or ()]
    return ListingPage(files, listing.get("prefixes") or [], listing.get("nextPageToken") or None)
