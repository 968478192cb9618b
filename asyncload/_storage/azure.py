"""Azure Blob Storage through its REST API. A blob's version is its ETag."""

import base64
import hmac
import inspect
import time
from email.utils import formatdate
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.etree import ElementTree

from asyncload._storage.base import StorageError
from asyncload._storage.context import Retry, Transient
from asyncload._storage.http.connection import Exchange, version_of
from asyncload._storage.key_listing import ListingPage, Piece
from asyncload._storage.s3.credentials import encode_key, encode_query
from asyncload._storage.vendor import KeyStoreClient, StoreAccess, authorising

_API_VERSION = "2021-08-06"
_SCOPE = "https://storage.azure.com/.default"
_ACCOUNT_HOST = ".dfs.core.windows.net"
_TOKEN_MARGIN_SECONDS = 300
# The metadata by which Data Lake Storage and adlfs mark a blob as a folder.
_FOLDER_MARKS = ("hdi_isfolder", "is_directory")


class AzureBackend(KeyStoreClient):
    """`az://container/key` and `abfs://container@account.../key`, with credentials from adlfs."""

    package = "adlfs"
    known_options = frozenset(
        """account_name account_key account_host connection_string credential sas_token anon
        client_id client_secret tenant_id location_mode""".split()  # noqa: SIM905
    )
    how_to_authenticate = (
        "give account_name with account_key or sas_token in storage_options, set "
        "AZURE_STORAGE_CONNECTION_STRING or run `az login`, and check the account's roles"
    )
    _token: tuple[Any, Any] = None, None  # the last one, after the credential that gave it

    def _key_in(self, url: str) -> str:
        return _split(url)[1]

    def _account_in(self, url: str) -> str:
        host = url.split("/", 3)[2].rpartition("@")[2]
        return host if host.endswith(".core.windows.net") else ""

    def _ask(self, fs: Any) -> StoreAccess:
        base, _, query = fs.service_client.url.partition("?")
        credential, sign = fs.service_client.credential, None
        headers = {"x-ms-version": _API_VERSION}
        if hasattr(credential, "account_key"):
            key = base64.b64decode(credential.account_key)
            sign = partial(_sign, credential.account_name, key)
        elif hasattr(credential, "signature"):
            query = credential.signature.lstrip("?")
        elif credential is not None:
            headers["Authorization"] = f"Bearer {self._bearer(fs, credential)}"
        return StoreAccess(base.rstrip("/"), authorising(headers), query, sign)

    def _bearer(self, fs: Any, credential: Any) -> str:
        """Some credentials keep no token, and would run a program each time they were asked."""
        from fsspec.asyn import sync

        source, token = self._token
        if source is not credential or token.expires_on - time.time() < _TOKEN_MARGIN_SECONDS:
            token = credential.get_token(_SCOPE)
            if inspect.isawaitable(token):
                token = sync(fs.loop, lambda: token)
            self._token = credential, token
        return str(token.token)

    async def _list_page(self, url: str, piece: Piece, retry: Retry) -> ListingPage:
        query = {"restype": "container", "comp": "list", "include": "metadata"}
        given = {"prefix": piece.prefix, "delimiter": "/" * piece.delimited, "marker": piece.token}
        query |= {name: value for name, value in given.items() if value}
        target = f"/{quote(_split(url)[0])}?{encode_query(query)}"
        return _page((await self._get(url, target, retry)).body)

    async def _send(self, url: str, headers: str, exchange: Exchange) -> None:
        container, key = _split(url)
        key, _, version = key.partition("?versionid=")
        if not key:
            raise StorageError("missing", url, "it is a container, not a file")
        query = version and "?" + encode_query({"versionid": version})
        exchange.version_from = partial(_version_of_file, url)
        await self._request(url, f"/{quote(container)}/{encode_key(key)}{query}", headers, exchange)

    def _failure(self, url: str, reply: Exchange) -> Exception:
        return self._explain(url, reply, reply.header(b"x-ms-error-code"))


def _split(url: str) -> tuple[str, str]:
    """The container and the key."""
    host, _, key = url.partition("://")[2].partition("/")
    if "@" not in host and host.endswith(_ACCOUNT_HOST):
        host, _, key = key.partition("/")
    return host.partition("@")[0], key


def _sign(account: str, key: bytes, method: str, at: str, headers: str) -> str:
    """The header lines of Shared Key authorisation, for a request with no body."""
    parts, date = urlsplit(at), formatdate(usegmt=True)
    given = dict(line.split(": ", 1) for line in headers.splitlines())
    lines = [method, *[""] * 7, given.get("If-Match", ""), given.get("If-None-Match", ""), ""]
    lines += [given.get("Range", ""), f"x-ms-date:{date}", f"x-ms-version:{_API_VERSION}"]
    lines += [f"/{account}{parts.path}", *(f"{k}:{v}" for k, v in sorted(parse_qsl(parts.query)))]
    signature = base64.b64encode(hmac.digest(key, "\n".join(lines).encode(), "sha256")).decode()
    return f"x-ms-date: {date}\r\nAuthorization: SharedKey {account}:{signature}\r\n"


def _version_of_file(url: str, reply: Exchange, size: int | None) -> str | None:
    if any(reply.header(f"x-ms-meta-{mark}".encode()) == "true" for mark in _FOLDER_MARKS):
        raise StorageError("missing", url, "it is a folder, not a file")
    return version_of(reply, size)


def _page(body: bytes | bytearray) -> ListingPage:
    try:
        if b"<!DOCTYPE" in body:
            raise ValueError
        root = ElementTree.fromstring(body)
        if root.tag != "EnumerationResults":
            raise ValueError
        files = [
            (
                _name(blob),
                int(blob.findtext("Properties/Content-Length", "")),
                blob.findtext("Properties/Etag", "").strip('"') or None,
            )
            for blob in root.iterfind("Blobs/Blob")
            if not any(
                pair.tag.lower() in _FOLDER_MARKS and pair.text == "true"
                for pair in blob.iterfind("Metadata/*")
            )
        ]
        folders = [_name(folder) for folder in root.iterfind("Blobs/BlobPrefix")]
    except (ElementTree.ParseError, ValueError):
        raise Transient("the reply is not a valid List Blobs listing") from None
    return ListingPage(files, folders, root.findtext("NextMarker") or None)


def _name(row: ElementTree.Element) -> str:
    name = row.find("Name")
    if name is None or not name.text:
        raise ValueError
    return unquote(name.text) if name.get("Encoded") == "true" else name.text
