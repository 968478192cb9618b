"""The backend for any URL or path, chosen and imported when first needed."""

import importlib
from collections.abc import AsyncIterator, Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from asyncload._storage import local, registered
from asyncload._storage.base import (
    Backend,
    Counters,
    Fallback,
    Info,
    Read,
    Skip,
    StorageError,
    is_local,
    path_of,
    scheme_of,
)
from asyncload._storage.context import BadSettings, Context
from asyncload._storage.local import LocalBackend
from asyncload._storage.threads import Stalled

if TYPE_CHECKING:
    from asyncload._storage.clients import Account
    from asyncload._storage.http.pool import ConnectionPool

_VENDORS = {  # the module and class that serve a scheme
    **dict.fromkeys(("gs", "gcs"), ("gcs", "GcsBackend")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("azure", "AzureBackend")),
    "hf": ("hub", "HubBackend"),
}
MAX_FOLDERS = 50_000  # whose kind of disk is remembered


class Storage:
    """Reads, describes and lists any URL or path, through the backend for its scheme.

    It is built and used on one running loop. `timeout` is seconds without progress on one call.
    """

    def __init__(
        self,
        options: Mapping[str, Any] | None,
        *,
        timeout: float = 300,
        counters: Counters | None = None,
    ) -> None:
        self.counters = counters or Counters()
        self._options = dict(options or {})
        self._registrations = self._options.pop(registered.OPTION, None)
        self._context = Context(timeout, self.counters)
        self._local = LocalBackend(self._context)
        self.fast_folders = self._local.fast_folders
        self._backends: dict[str, Backend | Fallback] = {}  # by the text before "://"
        self._recent: Backend = self._local  # it serves the bucket or host that was read last
        self._recent_root: tuple[str, ...] = ()
        self._pool: ConnectionPool | None = None
        self._kinds: dict[str, local.DiskKind] = {}  # by folder
        self._levels_up = 1  # from a file to the folder that it answers for

    def limit_connections(self, limit: int) -> None:
        """Keep at most this many sockets, idle ones included. Further requests wait their turn."""
        self._context.max_connections = max(1, limit)

    def omit_costly_sizes(self) -> None:
        """From now on, list files with no size or version where each would cost a request."""
        self._local.names_only = local.bucket_mounts()

    def add_account(self, account_id: str, account: "Account") -> None:
        """From now on, serve the `client+ID://` URLs of a user's own client."""
        from asyncload._storage.clients import PATIENCE, FsspecFiles, HttpAccount, HttpReplies

        def connect(options: Mapping[str, Any]) -> Backend:
            patience = min(PATIENCE, self._context.timeout)
            return Storage(options, timeout=patience, counters=self.counters)

        if (scheme := f"client+{account_id}") not in self._backends:
            self._backends[scheme] = (
                HttpReplies(self._context, self._shared_pool(), account)
                if isinstance(account, HttpAccount)
                else FsspecFiles(account, connect)
            )

    def read(self, read: Read) -> Coroutine[Any, Any, None]:
        """Fill in the read's outcome. It is no coroutine itself, which saves a frame."""
        if not read.url.startswith(self._recent_root):
            backend = self._for_scheme(read.url)
            if not isinstance(backend, Fallback):
                return backend.read(read)
            self._recent = backend.backend_for(read.url)
            self._recent_root = ("/".join(read.url.split("/", 3)[:3]) + "/",)
        return self._recent.read(read)

    async def stat(self, url: str) -> Info:
        return await self._backend(url).stat(url)

    def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        return self._backend(url).list(url, recursive=recursive, prefix=prefix, skip=skip)

    def identity(self, url: str) -> str:
        return self._for_scheme(url).identity(url)

    async def disk_kind(self, url: str) -> local.DiskKind:
        """The kind of disk that a file is on, after following symbolic links.

        The first file asked about answers for its folder, or among very many folders, for one
        further up.
        """
        if not is_local(url):
            return "network"
        path = path_of(url)
        folder = f"./{path}".rsplit("/", self._levels_up)[0]
        kind = self._kinds.get(folder)
        if kind is None:
            try:
                kind = await self._context.threads.call(
                    lambda: local.real_disk_kind(path), min(self._context.timeout, 5)
                )
            except Stalled:
                kind = "network"
            self._kinds[folder] = kind
            if len(self._kinds) > MAX_FOLDERS:
                self._kinds, self._levels_up = {}, self._levels_up + 1
        return kind

    async def close(self) -> None:
        """Close every connection and thread. Cancel calls in flight first. Safe to repeat."""
        backends, self._backends = self._backends, {}
        pool, self._pool, self._recent_root = self._pool, None, ()
        try:
            for backend in backends.values():
                await backend.close()
            if pool is not None:
                await pool.close()
        finally:
            self._context.close()

    def _backend(self, url: str) -> Backend:
        backend = self._for_scheme(url)
        return backend.backend_for(url) if isinstance(backend, Fallback) else backend

    def _for_scheme(self, url: str) -> Backend | Fallback:
        head, separator, _ = url.partition("://")
        if not separator:
            return self._local
        backend = self._backends.get(head)
        if backend is None:
            if is_local(url):
                return self._local
            try:
                backend = self._backends[head] = self._choose(scheme_of(url))
            except BadSettings as error:
                raise StorageError("denied", url, str(error)) from None
        return backend

    def _choose(self, scheme: str) -> Backend | Fallback:
        if scheme in ("s3", "s3a"):
            from asyncload._storage.s3.backend import s3_backend

            return s3_backend(self._context, self._shared_pool(), self._options)
        if scheme in ("http", "https"):
            from asyncload._storage.http.web import web_backend

            return web_backend(self._context, self._shared_pool(), self._options)
        from asyncload._storage.fsspec_backend import FsspecBackend

        if self._registrations is not None:
            registered.install(self._registrations)
            self._registrations = None
        general = FsspecBackend(self._context, self._options)
        if scheme not in _VENDORS:
            return general
        module, name = _VENDORS[scheme]
        vendor = getattr(importlib.import_module(f"asyncload._storage.{module}"), name)
        if not vendor.suits(scheme, self._options):
            return general
        fast = vendor(self._context, self._shared_pool(), self._options)
        return Fallback(fast, lambda: general, vendor.serves)

    def _shared_pool(self) -> "ConnectionPool":
        from asyncload._storage.http.pool import ConnectionPool

        if self._pool is None:
            self._pool = ConnectionPool(self._context)
        return self._pool
