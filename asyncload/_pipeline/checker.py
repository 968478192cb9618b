"""Answers whether files have changed since they were read ahead, with or without a cache."""

import asyncio
from collections.abc import Callable

from asyncload._cache.checks import OWN_CREDENTIALS, Checks
from asyncload._pipeline.commands import CheckFile, FindVersions
from asyncload._pipeline.concurrency import Concurrency
from asyncload._pipeline.fetcher import Fetcher, Transfer
from asyncload._report.meter import Meter
from asyncload._storage.base import Read, StorageError
from asyncload._storage.router import Storage
from asyncload._storage.versions import same_version

_MAX_RACES = 16


class Checker:
    """Makes the requests for single files, and races the late ones.

    They have a queue of their own, since reads that hold every place in the other may await them.
    """

    def __init__(
        self,
        storage: Storage,
        checks: Checks,
        concurrency: Concurrency,
        wake: Callable[[], None],
        *,
        validate: bool,
    ) -> None:
        """`wake` is called when `fetcher` has something to start."""
        self.checks = checks  # those of the pass in progress
        self.fetcher = Fetcher(self._request, storage.counters, concurrency, Meter(), _MAX_RACES)
        self._storage = storage
        self._wake = wake
        self._validate = validate

    async def find_versions(self, call: FindVersions) -> dict[str, str]:
        return await self.checks.versions(call.files, self._ask)

    async def check_file(self, call: CheckFile) -> bool:
        if not self._validate or call.version is None:
            return not self._validate
        found = await self.checks.versions({call.url: None}, lambda _: self._ask(*call))
        return same_version(call.version, found.get(call.url))

    async def _ask(self, url: str, expected: str | None = None) -> str | None:
        answer = asyncio.get_running_loop().create_future()
        read = Read(url, 0, 1)
        read.if_none_match = expected
        transfer = Transfer(read, _answer, answer)
        self.fetcher.submit(transfer, 0)
        self._wake()
        try:
            outcome: Read | StorageError = await answer
        except asyncio.CancelledError:
            self.fetcher.cancel(transfer)
            raise
        if isinstance(outcome, StorageError):
            raise outcome
        return outcome.version

    async def _request(self, read: Read) -> None:
        if not read.url.startswith(OWN_CREDENTIALS):
            read.version = await self.checks.stat(read.url)
            return
        await self._storage.read(read)
        if read.block is None:
            read.version = read.version or read.if_none_match
        read.block = None


def _answer(answer: "asyncio.Future[Read | StorageError]", outcome: Read | StorageError) -> None:
    if not answer.cancelled():
        answer.set_result(outcome)
