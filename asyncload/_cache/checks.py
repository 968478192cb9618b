"""Finds the version that each file has in one pass, by the cheapest means.

    the source's own listing, in its first pass --> seen in this pass --> a listing --> a request

A listing answers for 1,000 files a request, but a long one takes seconds. So the first files of a
pass are asked about singly, and the later ones wait for it.
"""

import asyncio
import contextlib
import math
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_intdigest

from asyncload._cache.layout import encode
from asyncload._storage.base import Backend, Info
from asyncload._storage.versions import same_version

# Such a URL is read with a user's own credentials, and leave to list or stat is not leave to read.
OWN_CREDENTIALS = "client+"
MAX_REQUESTS = 512  # in flight, so that a large first batch takes one round trip

# A web server has no listing, and that of a disk or mount costs a `stat` for each file.
_BUCKET = re.compile(r"(?!https?:|file:)[a-z0-9]+://[^/]+/", re.IGNORECASE)
_MIN_FILES = 16  # that are worth a listing
_MAX_ENTRIES_EACH = 10  # listed for each file that is wanted; a page costs about 12 requests
_MAX_ENTRIES_EACH_UNCACHED = 2  # only what was read ahead is checked, and training waits for it
_SINGLE_SHARE = 1 / 40  # of a pass's files, which keep training going until the listing ends
_PATIENCE = 5.0  # seconds after which nothing waits for a listing any more
_MAX_SCOPES = 10_000

Ask = Callable[[str], Awaitable[str | None]]  # a file's version, from storage

MAX_IN_MEMORY = 100_000  # URLs, at about 200 bytes each
_SETUP = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -16000;
CREATE TABLE versions (url INTEGER PRIMARY KEY, version BLOB);
BEGIN;
"""


class ValidatedVersions:
    """Maps URLs to versions. The first ones are in a dict, and the rest in a nameless SQLite file.

    Nothing moves between the two: a shuffled epoch visits every file once, so no file is worth
    more than another. If the file fails, its URLs are forgotten and will be validated again.
    """

    def __init__(self, folder: str | None, warn: Callable[[str], None]) -> None:
        """With no `folder`, SQLite picks a temporary one."""
        self._folder, self._warn = folder, warn
        self._memory: dict[str, str] = {}
        self._database: Any = None
        self._closed = False
        # Every cache hit calls this, so it is the dict's own method for as long as it can be.
        self.get: Callable[[str], str | None] = self._memory.get

    def set(self, url: str, version: str) -> None:
        if len(self._memory) < MAX_IN_MEMORY or url in self._memory:
            self._memory[url] = version
        else:
            self._run("REPLACE INTO versions VALUES (?, ?)", (_key(url), encode(version)))

    def close(self) -> None:
        database, self._database, self._closed = self._database, None, True
        self.get = self._memory.get
        if database is not None:
            database.close()

    def _get_anywhere(self, url: str) -> str | None:
        if (version := self._memory.get(url)) is not None:
            return version
        row = self._run("SELECT version FROM versions WHERE url = ?", (_key(url),))
        return row[0].decode("utf-8", "surrogatepass") if row else None

    def _run(self, statement: str, values: tuple[object, ...]) -> Any:
        if self._closed:
            return None
        try:
            if self._database is None:
                self._open()
            return self._database.execute(statement, values).fetchone()
        except Exception as error:  # a full disk, or a Python built without SQLite
            self.close()
            self._warn(
                f"cannot keep the versions of over {MAX_IN_MEMORY:,} files ({error}), so the rest"
                " are validated at every read; free some disk, or pass cache_validate=False"
            )
            return None

    def _open(self) -> None:
        import sqlite3

        path = os.path.join(self._folder, f"versions-{os.urandom(8).hex()}") if self._folder else ""
        try:
            self._database = sqlite3.connect(path, isolation_level=None)
            self._database.executescript(_SETUP)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        self.get = self._get_anywhere


def _key(url: str) -> int:
    return xxh3_64_intdigest(encode(url)) - 2**63


@dataclass
class _Scope:
    """The smallest listing that has all the files that were checked under some prefix."""

    folder: str
    recursive: bool = False
    too_long: float = 0  # its entries when it was given up; infinite if it failed
    # In this pass:
    asked: int = 0
    listing: asyncio.Event | None = None  # set when it is no longer worth waiting for

    def include(self, url: str) -> None:
        if url.startswith(self.folder) and (self.recursive or "/" not in url[len(self.folder) :]):
            return
        self.recursive = True
        while not url.startswith(self.folder):
            self.folder = _folder_of(self.folder[:-1])
        if self.listing and self.listing.is_set():
            self.listing = None


class Checks:
    """What is known of files in one pass. A read keeps to the one that it began under."""

    def __init__(
        self, storage: Backend, folder: str | None, warn: Callable[[str], None], cached: bool = True
    ) -> None:
        """`folder` takes the versions that do not fit in memory."""
        self._cached = cached
        self._storage, self._folder, self._warn = storage, folder, warn
        self._versions = ValidatedVersions(folder, warn)
        # The version of files on storage that has none. It is good for this pass alone.
        self.stand_in = "\0run " + os.urandom(8).hex()
        self.running: dict[str, asyncio.Event] = {}  # single checks, by URL
        self.reads = 0  # that needed a version, known or not
        self.seconds = 0.0  # in which any check was being awaited
        self._trusts_listed = self._may_list = True
        self._expected_reads = 0
        self._first_files = MAX_REQUESTS // 2
        self._asked = 0
        self._scopes: dict[str, _Scope] = {}  # by prefix
        self._listings: dict[asyncio.Task[None], asyncio.Event] = {}
        self._room = asyncio.Semaphore(2 * MAX_REQUESTS)
        self._arrival, self._turn = asyncio.Lock(), asyncio.Lock()
        self._awaited, self._timed_to = 0, 0.0
        self._closed = False

    def next_pass(
        self, trusts_listed: bool, reads: int, first_files: int | None, may_list: bool = True
    ) -> "Checks":
        """Close this one, and give one that knows no version.

        `reads` is how many the pass is thought to have, and `first_files` how many it cannot start
        without. Without `may_list`, every file is asked about singly.
        """
        self.close()
        checks = Checks(self._storage, self._folder, self._warn, self._cached)
        checks._trusts_listed, checks.seconds = trusts_listed, self.seconds
        checks._expected_reads = max(reads, self.reads, self._expected_reads)
        checks._first_files, checks._may_list = first_files or self._first_files, may_list
        checks._scopes = {
            prefix: _Scope(scope.folder, scope.recursive, scope.too_long)
            for prefix, scope in self._scopes.items()
        }
        return checks

    def close(self) -> None:
        self._closed = True
        self._versions.close()
        for task, listing in self._listings.items():
            task.cancel()
            listing.set()

    def known(self, url: str, listed: str | None) -> str | None:
        """The file's version, if that needs no request. `listed` is what the source says."""
        return self._versions.get(url) or (listed if self._trusts_listed else None)

    def saw(self, url: str, version: str | None, listed: str | None = None) -> None:
        """Storage has given this version, for a request that was made in this pass."""
        if (version := version or self.stand_in) != self.known(url, listed):
            self._versions.set(url, version)

    @contextlib.contextmanager
    def checking(self, url: str) -> Iterator[None]:
        """Hold back other reads of this file, which will know its version afterwards."""
        event = asyncio.Event()
        self.running.setdefault(url, event)
        self._count_awaited(1)
        try:
            yield
        finally:
            self._count_awaited(-1)
            if self.running.get(url) is event:
                del self.running[url]
            event.set()

    async def await_listing(self, *urls: str) -> None:
        """These need a check. Wait for a listing that should have them, if that is cheaper."""
        for listing in {self._listing_for(url) for url in urls}:
            if listing and not listing.is_set():
                self._count_awaited(1)
                try:
                    await listing.wait()
                finally:
                    self._count_awaited(-1)

    async def version(self, url: str, listed: str | None) -> str:
        """The file's version, or else `stand_in`."""
        self.reads += 1
        if not self.known(url, listed):
            await self.await_listing(url)
        return await self._check_singly(url, listed, self.stat)

    async def versions(self, files: Mapping[str, str | None], ask: Ask) -> dict[str, str]:
        """The versions of these files, each given with its listed one. Earlier calls go first.

        It leaves out a file that has none, and after a failure, any that is yet to be answered.
        """
        self.reads += len(files)
        found = {url: self.known(url, listed) for url, listed in files.items()}
        if unknown := [url for url, version in found.items() if version is None]:
            async with self._arrival:  # one call a turn, or thousands would hold up the first
                await asyncio.sleep(0)
            await self.await_listing(*unknown)
            found |= {url: self._versions.get(url) for url in unknown}

        async def check(url: str) -> None:
            found[url] = await self._check_singly(url, None, ask)

        if unknown := [url for url in unknown if found[url] is None]:
            with contextlib.suppress(Exception):
                async with asyncio.TaskGroup() as group, self._turn:
                    for url in unknown:
                        await self._room.acquire()
                        task = group.create_task(check(url))
                        task.add_done_callback(lambda _: self._room.release())
        return {
            url: found_as for url, found_as in found.items() if found_as and found_as[0] != "\0"
        }

    async def describe(self, url: str, listed: Info | None, earlier: Info | None) -> Info:
        """A file's size and version. What the source or an earlier pass saw may still hold."""
        self.reads += 1
        guesses, listed_version = filter(None, (listed, earlier)), listed and listed.version
        if (listed or earlier) and not self.known(url, listed_version):
            await self.await_listing(url)
        version = self.known(url, listed_version)
        if info := next((i for i in guesses if same_version(i.version, version)), None):
            return info
        info = await self._storage.stat(url)
        if not url.startswith(OWN_CREDENTIALS):
            self.saw(url, info.version)
        return info

    async def stat(self, url: str) -> str | None:
        """The file's version, straight from storage."""
        return (await self._storage.stat(url)).version

    async def _check_singly(self, url: str, listed: str | None, ask: Ask) -> str:
        while (version := self.known(url, listed)) is None:
            if url not in self.running:
                with self.checking(url):
                    version = await ask(url) or self.stand_in
                    self._versions.set(url, version)
                return version
            await self.running[url].wait()
        return version

    def _count_awaited(self, change: int) -> None:
        now = time.monotonic()
        self.seconds += now - self._timed_to if self._awaited else 0.0
        self._awaited, self._timed_to = self._awaited + change, now

    # Listings.

    def _listing_for(self, url: str) -> asyncio.Event | None:
        """Count a file that needs a check, start a listing if one would pay, and say if to wait."""
        self._asked += 1
        scope = self._scope_of(url) if self._may_list else None
        if scope is None:
            return None
        enough = max(self._expected_reads, self._asked) > self._first_files + _MIN_FILES
        if not scope.listing and scope.asked >= _MIN_FILES and enough and not self._closed:
            listing = scope.listing = asyncio.Event()
            task = asyncio.create_task(self._list(scope, listing))
            self._listings[task] = listing
            task.add_done_callback(self._listings.pop)
        singly = max(self._first_files, self._expected_reads * _SINGLE_SHARE)
        return scope.listing if self._asked > singly else None

    def _scope_of(self, url: str) -> _Scope | None:
        """That of the file's bucket, or of a subfolder if too little of the bucket's is wanted."""
        prefix = bucket[0] if (bucket := _BUCKET.match(url)) else ""
        while prefix:
            if (scope := self._scopes.get(prefix)) is None:
                if len(self._scopes) >= _MAX_SCOPES:
                    break
                scope = self._scopes[prefix] = _Scope(_folder_of(url))
            scope.include(url)
            scope.asked += 1
            if self._longest_listing(scope) > 2 * scope.too_long:
                return scope
            prefix = url[: url.find("/", len(scope.folder)) + 1]
        return None

    def _longest_listing(self, scope: _Scope) -> float:
        """The entries that are worth listing, if the rest of the pass is like its start."""
        laps = max(1, self._expected_reads / max(1, self.reads))
        each = _MAX_ENTRIES_EACH if self._cached else _MAX_ENTRIES_EACH_UNCACHED
        return each * scope.asked * laps

    async def _list(self, scope: _Scope, listing: asyncio.Event) -> None:
        """List the scope, and start again if it widens meanwhile."""
        patience = asyncio.get_running_loop().call_later(_PATIENCE, listing.set)
        extent, entries = None, 0
        try:
            while scope.listing is listing and extent != (scope.folder, scope.recursive):
                extent, entries = (scope.folder, scope.recursive), 0
                pages: Any = self._storage.list(scope.folder, recursive=scope.recursive)
                async with contextlib.aclosing(pages):
                    async for page in pages:
                        for url, _, version, is_folder in page:
                            if version and not is_folder:
                                self._versions.set(url, version)
                        entries += len(page)
                        if entries > self._longest_listing(scope):
                            scope.too_long, scope.listing = entries, None
                        if scope.listing is not listing or extent[0] != scope.folder:
                            break
        except Exception:  # such as no leave to list; single requests will do
            scope.too_long = math.inf
        finally:
            patience.cancel()
            listing.set()


def _folder_of(url: str) -> str:
    return url[: url.rfind("/") + 1]
