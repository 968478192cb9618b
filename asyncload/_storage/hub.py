"""Repositories on the Hugging Face Hub. A file's version is its git blob's id.

The Hub allows a few API calls and resolves a second, so each answer is kept. A revision is turned
into a commit once, and everything is read from that commit, which cannot change.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from asyncload._storage.base import Info, Read, Skip, StorageError, as_folder
from asyncload._storage.context import Context, Retry, Shared, Transient, changed
from asyncload._storage.http.connection import Exchange
from asyncload._storage.http.pool import ConnectionPool
from asyncload._storage.key_listing import skipped_below
from asyncload._storage.s3.credentials import encode_key
from asyncload._storage.vendor import StoreAccess, VendorClient, authorising, parse_json

MAX_SIGNED_URLS = 20_000  # of about 1 KB each
# After listing this many folders of a repository, list all of it, at 1,000 files a call.
MAX_SINGLE_FOLDERS = 32
_WINDOW_SECONDS = 300  # over which the Hub counts requests
_MAX_WINDOWS = 3  # that one request waits out without their counting against its timeout

_URL = re.compile(
    r"hf://(?:(?P<kind>models|datasets|spaces|kernels)/|(?!buckets/))(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL | re.IGNORECASE,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT = re.compile(r'<([^>]*)>\s*;\s*rel="?next\b')
_RESET = re.compile(r"\bt=(\d{1,6})")
_CONDITION = re.compile(r"If-.*\n")


class _Node(NamedTuple):
    """A file or folder in a commit."""

    size: int
    version: str | None  # None for a folder


_Tree = dict[str, _Node]  # by path in the repository


class _Repository:
    """One revision of a repository, and what is known of it."""

    def __init__(self, kind: str, name: str, revision: str) -> None:
        self.api = f"/api/{kind}/{quote(name)}"
        self.files = f"/{quote(name)}" if kind == "models" else f"/{kind}/{quote(name)}"
        self.revision = revision
        self.commit = revision if _COMMIT.fullmatch(revision) else ""
        self.pinning: Shared[None] | None = None
        self.folders: dict[str, _Tree] = {}  # those that are known whole; paths end in a slash
        self.listing: dict[str | None, Shared[None]] = {}  # by folder; None is the whole tree
        self.complete = False

    def learn(self, folder: str, tree: _Tree, recursive: bool) -> None:
        found: dict[str, _Tree] = {folder: {}}
        for path, node in tree.items():
            found.setdefault(path[: path.rfind("/") + 1], {})[path] = node
        self.folders |= found
        self.complete |= recursive and not folder


class HubBackend(VendorClient):
    """`hf://[datasets/]owner/name[@revision]/path`, with the token from huggingface_hub."""

    package = "huggingface_hub"
    known_options = frozenset({"token", "endpoint"})
    how_to_authenticate = (
        "check the repository's name. For a private or gated one, set HF_TOKEN or run "
        "`hf auth login`, and accept its terms"
    )

    def __init__(self, context: Context, pool: ConnectionPool, options: Mapping[str, Any]) -> None:
        super().__init__(context, pool, options)
        self._repositories: dict[tuple[str, str, str], _Repository] = {}
        self._signed: dict[str, str] = {}  # where `/resolve/` sent each file
        self._resolving: dict[str, asyncio.Event] = {}

    @staticmethod
    def serves(url: str) -> bool:
        return not url.lower().startswith("hf://buckets/")  # they have no commits

    async def read(self, read: Read) -> None:
        info = await self.stat(read.url)
        if info.is_folder:
            raise StorageError("missing", read.url, "it is a folder, not a file")
        if read.if_match not in (None, info.version):
            raise changed(read.url)
        if read.if_none_match != info.version:
            read.size = info.size
            await super().read(read)
        read.version = info.version

    async def stat(self, url: str) -> Info:
        repository, path = await self._locate(url)
        name, node = path.rstrip("/"), None
        if name:
            node = (await self._folder(url, repository, name[: name.rfind("/") + 1])).get(name)
            if node is None:
                raise StorageError("missing", url, "no such file")
        if node is None or node.version is None:
            return Info(as_folder(url), 0, None, True)
        return Info(url, *node)

    async def list(
        self, url: str, *, recursive: bool, prefix: str = "", skip: Skip = None
    ) -> AsyncIterator[list[Info]]:
        url = as_folder(url)
        repository, folder = await self._locate(url)
        root, is_skipped = url[: len(url) - len(folder)], skipped_below(folder, skip)
        known = repository.complete or folder in repository.folders
        if recursive or not (known or len(repository.folders) >= MAX_SINGLE_FOLDERS):
            pages = self._pages(url, repository, folder, recursive)
        else:
            pages = _one(await self._folder(url, repository, folder))
        async for page in pages:
            yield [
                Info(root + path, *node) if node.version else Info(f"{root}{path}/", 0, None, True)
                for path, node in page.items()
                if path.startswith(folder + prefix)
                and (not recursive or (node.version and not is_skipped(path)))
            ]

    async def close(self) -> None:
        for repository in self._repositories.values():
            for work in filter(None, [repository.pinning, *repository.listing.values()]):
                await work.close()
        await super().close()

    def _ask(self, fs: Any) -> StoreAccess:
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

        if constants.HF_HUB_OFFLINE:
            raise StorageError("denied", "", "HF_HUB_OFFLINE is set; unset it to reach the Hub")
        token = build_hf_headers(token=fs.token).get("authorization")
        return StoreAccess(
            fs.endpoint.rstrip("/"), authorising({"Authorization": token} if token else {})
        )

    async def _locate(self, url: str) -> tuple[_Repository, str]:
        """The repository, with its commit known, and the path in it."""
        match = _URL.fullmatch(url)
        if match is None:
            reason = (
                "expected a URL such as hf://datasets/owner/name/path, or hf://owner/model/path"
            )
            raise StorageError("missing", url, reason)
        key = match["kind"] or "models", match["name"], unquote(match["revision"] or "main")
        if key not in self._repositories:
            self._repositories[key] = _Repository(*key)
        repository = self._repositories[key]
        if not repository.commit:
            pin = partial(self._context.retrying, url, partial(self._pin, url, repository))
            repository.pinning = repository.pinning or Shared(pin)
            await _join(url, repository.pinning)
        return repository, match["path"] or ""

    async def _pin(self, url: str, repository: _Repository, retry: Retry) -> None:
        target = f"{repository.api}/revision/{quote(repository.revision, safe='')}?expand=sha"
        reply = await self._get(url, target, retry)
        repository.commit = parse_json(reply, lambda about: quote(about["sha"], safe=""))

    async def _folder(self, url: str, repository: _Repository, folder: str) -> _Tree:
        """What is directly in a folder. Callers who ask together share one listing."""
        if folder not in repository.folders and not repository.complete:
            single = folder in repository.listing or len(repository.listing) < MAX_SINGLE_FOLDERS
            key = folder if single else None

            async def learn() -> None:
                async for _ in self._pages(url, repository, key or "", not single):
                    pass

            await _join(url, repository.listing.setdefault(key, Shared(learn)))
        return repository.folders.get(folder, {})

    async def _pages(
        self, url: str, repository: _Repository, folder: str, recursive: bool
    ) -> AsyncIterator[_Tree]:
        """List a folder, and keep the result once it is whole."""
        path = f"/{quote(folder.rstrip('/'), safe='', errors='surrogateescape')}" * bool(folder)
        target = f"{repository.api}/tree/{repository.commit}{path}?recursive={recursive}"
        tree: _Tree = {}
        followed: set[str] = set()
        while target:
            fetch = partial(self._page, url, target, not followed)
            followed.add(target)
            page, target = await self._context.retrying(url, fetch)
            if target in followed:
                raise StorageError("other", url, "its listing goes round in a circle")
            page = {path: node for path, node in page.items() if path.startswith(folder)}
            tree |= page
            yield page
        repository.learn(folder, tree, recursive)

    async def _page(self, url: str, target: str, first: bool, retry: Retry) -> tuple[_Tree, str]:
        """One page of a listing, and the URL of the next, if there is one."""
        try:
            reply = await self._get(url, target, retry)
        except StorageError as error:
            if (
                error.kind != "missing"
                or "RepoNotFound" in error.reason
                or "Revision" in error.reason
            ):
                raise
            if first:
                return {}, ""
            raise StorageError(
                "other", url, f"its listing failed part way ({error.reason})"
            ) from None
        link = _NEXT.search(reply.header(b"link"))
        return parse_json(reply, _tree), link[1] if link else ""

    async def _stat(self, url: str, retry: Retry) -> Info:
        return await self.stat(url)

    async def _send(self, url: str, headers: str, exchange: Exchange) -> None:
        repository, path = await self._locate(url)
        info = await self.stat(url)

        def version_from(reply: Exchange, size: int | None) -> str | None:
            if size not in (None, info.size):
                raise Transient(f"the reply gives {size} bytes for a file of {info.size}")
            return info.version

        exchange.version_from = version_from
        headers = _CONDITION.sub("", headers)  # the commit pins the file, and ETags are the CDN's
        while (signed := self._signed.get(url)) or url in self._resolving:
            if signed is None:
                await self._resolving[url].wait()
                if url not in self._signed:  # the Hub serves it itself, or is failing
                    break
                continue
            await self._request(url, signed, headers, exchange)
            if exchange.status not in (400, 401, 403, 404, 410):
                return
            if self._signed.get(url) == signed:  # it has expired
                del self._signed[url]
        target = f"{repository.files}/resolve/{repository.commit}/{encode_key(path)}"
        await self._resolve_and_send(url, target, headers, exchange)

    async def _resolve_and_send(
        self, url: str, target: str, headers: str, exchange: Exchange
    ) -> None:
        """Make a request by way of `/resolve/`, and keep the URL that it leads to.

        A URL that is resolved with a `Range` is signed for that range alone, so a ranged request
        is resolved first by one with no range.
        """
        resolved, ranged, signed = asyncio.Event(), "Range:" in headers, None

        def finish(location: str | None) -> None:
            if location:
                if len(self._signed) >= MAX_SIGNED_URLS:
                    del self._signed[next(iter(self._signed))]
                self._signed[url] = location
            if self._resolving.get(url) is resolved:
                del self._resolving[url]
            resolved.set()

        def redirected(location: str) -> bool:
            nonlocal signed
            if "/resolve/" in location.partition("?")[0]:  # the repository was renamed
                return False
            finish(signed := location)
            return ranged

        self._resolving.setdefault(url, resolved)
        try:
            first = Exchange(exchange.retry, "HEAD") if ranged else exchange
            await self._request(url, target, "" if ranged else headers, first, redirected)
            if ranged and not signed:
                if first.status != 200:
                    raise self._failure(url, first)
                finish(target)  # a mirror that serves the file itself
        finally:
            finish(None)
        if ranged:
            await self._request(url, signed or target, headers, exchange)

    def _failure(self, url: str, reply: Exchange) -> Exception:
        error = self._explain(url, reply, reply.header(b"x-error-code"))
        if isinstance(error, Transient) and reply.status == 429:
            reset = _RESET.search(reply.header(b"ratelimit"))
            error.wait = error.wait or (int(reset[1]) if reset else 0) or None
            if error.wait and reply.retry.failures < _MAX_WINDOWS:
                reply.retry.deadline += min(error.wait, _WINDOW_SECONDS)
        return error


async def _join(url: str, work: Shared[None]) -> None:
    """Wait for shared work. Its error names this caller's URL, not the first caller's."""
    try:
        await work.join()
    except StorageError as error:
        raise StorageError(error.kind, url, error.reason) from None


async def _one(page: _Tree) -> AsyncIterator[_Tree]:
    yield page


def _tree(rows: Any) -> _Tree:
    if not isinstance(rows, list):
        raise TypeError
    return {
        row["path"]: _Node(int(row["size"]), row["oid"])
        if row["type"] == "file"
        else _Node(0, None)
        for row in rows
    }
