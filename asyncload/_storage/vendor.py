"""What Cloud Storage, Azure Blob and the Hugging Face Hub have in common.

The vendor's fsspec package reads the options and finds and renews the credentials. The requests
are our own, so a read is one conditional request and a listing comes page by page.
"""

import json
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from asyncload._storage import registered
from asyncload._storage.base import Info, Skip, StorageError, as_folder
from asyncload._storage.context import Context, RenewedCredentials, Retry, Transient
from asyncload._storage.fsspec_backend import Identities, describe, open_filesystem
from asyncload._storage.http.client import Client, failure
from asyncload._storage.http.connection import Exchange
from asyncload._storage.http.origin import Endpoint, has_unusual_proxy
from asyncload._storage.http.pool import ConnectionPool
from asyncload._storage.http.web import follow, header_lines
from asyncload._storage.key_listing import MAX_PAGE_BYTES, ListingPage, Piece, list_keys
from asyncload._storage.threads import Stalled

_REBUILD_SECONDS = 30  # a file system this new already has the newest credentials
# These only tune fsspec's own reads and caches.
_TUNING = frozenset(
    """skip_instance_cache use_listings_cache listings_expiry_time max_paths asynchronous
    cache_timeout default_fill_cache default_cache_type""".split()  # noqa: SIM905
)


@dataclass(frozen=True, repr=False)
class StoreAccess:
    """Where a store is, and what authorises a request to it."""

    base: str  # a URL with no slash at the end
    headers: str = ""  # lines that go to that origin alone
    query: str = ""  # encoded, for every request
    # Gives more header lines, from the method, the URL and the other header lines.
    sign: Callable[[str, str, str], str] | None = field(default=None, compare=False)


class VendorClient(Client):
    """A store on the built-in HTTP client, with credentials from the vendor's library."""

    package: ClassVar[str]  # that has its fsspec file system
    known_options: ClassVar[frozenset[str]]  # those that only locate the store or authorise
    how_to_authenticate: ClassVar[str]

    def __init__(self, context: Context, pool: ConnectionPool, options: Mapping[str, Any]) -> None:
        super().__init__(context)
        self._pool, self._options = pool, options
        self._identities = Identities(options)
        self._accounts: dict[str, RenewedCredentials[StoreAccess]] = {}

    @classmethod
    def suits(cls, scheme: str, options: Mapping[str, Any]) -> bool:
        """Whether the built-in client can honour these options. If not, fsspec must read."""
        from fsspec.config import conf

        given = {**conf.get(scheme, {}), **options}
        names = {name for name, value in given.items() if value is not None}
        usual = registered.package_of(scheme) == cls.package and not has_unusual_proxy()
        return usual and names <= cls.known_options | _TUNING

    @staticmethod
    def serves(url: str) -> bool:
        """Whether the built-in client can read this kind of bucket."""
        return True

    def identity(self, url: str) -> str:
        return self._identities.of(url)

    async def close(self) -> None:
        for account in self._accounts.values():
            await account.close()

    @abstractmethod
    def _ask(self, fs: Any) -> StoreAccess:
        """Get the address and current credentials from the vendor's file system. It may block."""

    def _account_in(self, url: str) -> str:
        """The part of a URL that names an account, if the scheme has one."""
        return ""

    def _account(self, url: str) -> RenewedCredentials[StoreAccess]:
        name = self._account_in(url)
        if name not in self._accounts:
            build = partial(open_filesystem, f"{url.partition('://')[0]}://{name}", self._options)
            timeout = max(self._context.timeout, 60)  # importing the library can take a while
            self._accounts[name] = RenewedCredentials(self._context, build, self._ask, timeout)
        return self._accounts[name]

    async def _access(self, url: str, refused: StoreAccess | None = None) -> StoreAccess:
        account = self._account(url)
        try:
            return await account.get(refused, _REBUILD_SECONDS)
        except StorageError as error:
            raise StorageError(error.kind, url, error.reason) from None
        except Stalled:
            raise Transient(f"{self.package} did not find credentials in time") from None
        except Exception as error:
            # Only the first line: the rest may quote what a credential service sent.
            said = describe(error, self._options).partition("\\n")[0]
            reason = f"{self.package} could not get credentials ({said})"
            if account.latest is not None:  # it has worked before
                raise Transient(reason) from None
            raise StorageError("denied", url, f"{reason}; {self.how_to_authenticate}") from None

    async def _request(
        self,
        url: str,
        target: str,
        headers: str,
        exchange: Exchange,
        on_redirect: Callable[[str], bool] | None = None,
    ) -> None:
        """Send one request on behalf of `url`, and again if newer credentials turn up.

        `target` is an encoded path and query below the store's base, or a whole URL.
        """
        access = await self._access(url)
        for _ in range(2):
            at, private = target, access.headers
            if target.startswith("/"):
                joint = "&" if "?" in target else "?"
                at = access.base + target + (access.query and joint + access.query)
            elif not _same_origin(target, access.base):
                private = ""
            if access.sign is not None:
                private += access.sign(exchange.method, at, headers)
            await follow(self._pool, url, at, headers, private, True, exchange, on_redirect)
            if exchange.status != 401 or not private:
                return
            refused, access = access, await self._access(url, access)
            if access == refused:
                return

    async def _get(self, url: str, target: str, retry: Retry) -> Exchange:
        """The successful reply to a request for a listing or a description."""
        reply = Exchange(retry, max_body=MAX_PAGE_BYTES)
        await self._request(url, target, "", reply)
        if reply.status != 200:
            raise self._failure(url, reply)
        return reply

    def _failure(self, url: str, reply: Exchange) -> Exception:
        return self._explain(url, reply, "")

    def _explain(self, url: str, reply: Exchange, code: str) -> Exception:
        """What an unwelcome reply means. `code` is the store's one-word name for the error."""
        code = code if code.isascii() and code.isalnum() and len(code) <= 64 else ""
        if reply.status in (401, 403):
            said = f"HTTP {reply.status} {code}".rstrip()
            return StorageError(
                "denied", url, f"access denied ({said}); {self.how_to_authenticate}"
            )
        return failure(url, reply.status, code, reply.header(b"retry-after"))


class KeyStoreClient(VendorClient):
    """A store of flat keys, which lists them by prefix and delimiter."""

    @abstractmethod
    def _key_in(self, url: str) -> str: ...

    @abstractmethod
    async def _list_page(self, url: str, piece: Piece, retry: Retry) -> ListingPage: ...

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        url = as_folder(url)
        folder = self._key_in(url)
        return list_keys(
            url[: len(url) - len(folder)],
            folder,
            lambda piece: self._context.retrying(url, partial(self._list_page, url, piece)),
            recursive=recursive,
            prefix=prefix,
            skip=skip,
        )


def authorising(headers: Mapping[str, str]) -> str:
    """The header lines for credentials."""
    try:
        return header_lines(headers)
    except ValueError:
        raise ValueError("the token holds a line break or another stray character") from None


def parse_json(reply: Exchange, parse: Callable[[Any], Any]) -> Any:
    """`parse` of the reply's JSON. A reply of the wrong shape is tried again, never skipped."""
    try:
        return parse(json.loads(reply.body))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Transient("the reply is not the JSON that the API describes") from None


def _same_origin(one: str, other: str) -> bool:
    try:
        return Endpoint.of(one) == Endpoint.of(other)
    except ValueError:
        return False
