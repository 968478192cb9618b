"""Gets files into shared memory, from the cache or from storage: submit many, complete many.

    ReadRequest --> decoded cache? --> cache, from memory? --> Fetcher --> events

A request's files are fetched separately, but for ranges that touch, which share one transfer even
across requests. The service knows nothing of samples or batches.
"""

import asyncio
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_128_digest

from asyncload._cache.checks import OWN_CREDENTIALS, Checks
from asyncload._ipc.arena import Allocator, Buffer
from asyncload._ipc.protocol import DecodedEntry, LocalFile, StatFile, TooLarge
from asyncload._pipeline.commands import (
    Answered,
    CheckFile,
    DescribeFile,
    FindVersions,
    ForgetVersions,
    PaceReads,
    Query,
    ReadDone,
    ReadEvent,
    ReadFailed,
    ReadGrew,
    ReadRequest,
    ReadStatus,
)
from asyncload._pipeline.fetcher import Concurrency, Fetcher, Transfer, as_storage_error, spawn
from asyncload._report.meter import Meter
from asyncload._sources.table import Span
from asyncload._storage.base import Backend, Read, StorageError
from asyncload._storage.local import MAX_PLAIN_READ
from asyncload._storage.router import Storage
from asyncload._storage.versions import same_version

if TYPE_CHECKING:
    from asyncload._cache.decoded import DecodedCache
    from asyncload._cache.reader import CachedStorage


_MAX_JOINED = 8_000_000  # bytes in one transfer; the lower end of what AWS advises for a range
# Unwanted bytes between one request's ranges, such as an archive's other members. At 80 MB/s these
# take 6 ms, well under a round trip to remote storage.
_MAX_GAP = 512 * 2**10
_HOT_AFTER = 1024  # requests in a row that came from memory
_LARGE = 256 * 2**10  # a smaller size is not worth reporting before its read ends
_MAX_VERSION_CHECKS = 128  # in flight, for the decoded cache
_MAX_HEDGED_CHECKS = 16


class Checker:
    """Answers whether files have changed since they were read, with or without a cache.

    Its requests are hedged as reads are. They have a queue of their own, since reads that hold
    every place in the other may await them.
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
        self.most = concurrency.limit  # in flight
        self.fetcher = Fetcher(
            self._request, storage.counters, concurrency, Meter(), _MAX_HEDGED_CHECKS
        )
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
        transfer = Transfer(Read(url, 0, 1, if_none_match=expected), _answer, answer)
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
        if read.buffer is None:
            read.version = read.version or read.if_none_match
        read.buffer = None


def _answer(answer: "asyncio.Future[Read | StorageError]", outcome: Read | StorageError) -> None:
    if not answer.cancelled():
        answer.set_result(outcome)


class Caches(NamedTuple):
    """With a decoded cache, files are not kept: they would only take its room."""

    files: "CachedStorage"
    decoded: "DecodedCache | None"
    validate: bool


class _Pending:
    """A request in progress."""

    size = 0  # bytes that its buffers keep alive
    held = 0  # bytes in the large buffers that its transfers have allocated
    too_large = 0  # its file's size, if that is over the request's `max_size`
    entry: DecodedEntry | None = None
    claim: bytes | None = None

    def __init__(self, request: ReadRequest) -> None:
        self.request = request
        self.missing = len(request.spans)
        self.buffers: list[Any] = [None] * self.missing
        self.versions: list[str | None] = [None] * self.missing
        self.work: list[Transfer | asyncio.Task[None]] = []  # to cancel with it


class FilePart(NamedTuple):
    """One file of one request, and the read that would fetch it alone."""

    pending: _Pending
    file_index: int
    read: Read


def join_neighbours(wants: list[FilePart]) -> list[list[FilePart]]:
    """Group ranges of one file, so that each group is one transfer.

    Ranges of one priority join if they touch. One of another priority joins only if it adds no
    bytes, since it would hold up the more urgent.
    """
    groups: list[list[FilePart]] = []
    first = end = 0
    for want in sorted(wants, key=lambda want: want.read.start):
        start = want.read.start
        stop = start + (want.read.length or 0)
        if groups:
            group = groups[-1]
            gap = _MAX_GAP if group[-1].pending is want.pending else 0
            peers = group[0].pending.request.priority == want.pending.request.priority
            if stop <= end or (peers and start <= end + gap and stop - first <= _MAX_JOINED):
                group.append(want)
                end = max(end, stop)
                continue
        groups.append([want])
        first, end = start, stop
    return groups


class ReadService:
    """Carries out the scheduler's reads. `wake` is called when `take_events` has something."""

    def __init__(
        self,
        storage: Backend,
        caches: Caches | None,
        fetcher: Fetcher,
        checker: Checker,
        allocator: Allocator,
        meter: Meter,
        wake: Callable[[], None],
    ) -> None:
        self._storage = storage
        self._fast_folders: set[str] = getattr(storage, "fast_folders", set())
        self._caches = caches
        self._file_cache = caches.files if caches and not caches.decoded else None
        self._fetcher = fetcher
        self._checker = checker
        if not caches:  # with one, reads may be waiting for the checks
            fetcher.share_with(checker.fetcher)
        self._allocator = allocator
        self._allocate_plainly = allocator.allocate
        self._meter = meter
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        self._pending: dict[Any, _Pending] = {}  # by key
        self._simple: dict[Any, Transfer] = {}  # by key: requests that need no `_Pending`
        self._events: list[ReadEvent] = []
        self._hits_in_a_row = 0
        self._version_checks = asyncio.Semaphore(_MAX_VERSION_CHECKS)

    def submit(self, requests: list[ReadRequest]) -> None:
        """Queue requests. They start at the next `start_queued`."""
        misses = []
        for request in requests:
            if request.packed_item is None:
                misses.append(request)
            else:
                pending = self._register(request)
                self._spawn(pending, self._find_decoded(pending))
        if cache := self._file_cache:
            spans = [span for request in misses for span in request.spans]
            looks = cache.look_now(spans, self._allocator.allocate)
            if not self._all_hit(misses, looks):
                self._fetch_all(misses, iter(looks))
        else:
            self._fetch_all(misses, itertools.repeat(None))

    def query(self, key: Any, call: Query) -> None:
        pending = self._register(ReadRequest(key, -1, ()))
        self._spawn(pending, self._query(pending, call))

    def forget_versions(self, command: ForgetVersions) -> None:
        self._fast_folders.clear()  # a link may lead elsewhere now
        checks = self._checker.checks = self._checker.checks.next_pass(*command)
        if self._caches:
            self._caches.files.checks = checks
        elif command.first_files:  # any more at once would only call for new connections
            wanted = max(command.first_files, self._fetcher.concurrency.limit)
            self._checker.fetcher.concurrency.limit = min(wanted, self._checker.most)

    def cancel(self, keys: list[Any]) -> None:
        """A transfer goes on for as long as any request wants it."""
        for key in keys:
            if pending := self._pending.get(key):
                self._abandon(pending)
            elif transfer := self._simple.pop(key, None):
                self._fetcher.cancel(transfer)

    def pace(self, pace: PaceReads) -> None:
        self._fetcher.horizon = pace.horizon

    def release_claims(self, claims: list[bytes]) -> None:
        assert self._caches
        for claim in claims:
            self._caches.files.release(claim)

    def start_queued(self) -> None:
        was_full = self._fetcher.capacity <= 0
        more = self._checker.fetcher.fill()
        if self._fetcher.fill() or more or (was_full and self._fetcher.capacity > 0):
            self._wake()

    def take_events(self) -> list[ReadEvent]:
        events, self._events = self._events, []
        return events

    def status(self) -> ReadStatus:
        concurrency, hot = self._fetcher.concurrency, self._hits_in_a_row > _HOT_AFTER
        find = self._find_in_fast_folder if self._fast_folders else None
        if hot and self._file_cache and self._file_cache.is_on_ssd:
            find = self._file_cache.find_local
        return ReadStatus(self._fetcher.capacity, concurrency.limit, hot, find)

    def _find_in_fast_folder(self, span: Span) -> LocalFile | None:
        url, start, length, size, _, if_match = span
        is_small = (length or size or 0) <= MAX_PLAIN_READ
        is_fast = is_small and url.rpartition("/")[0] in self._fast_folders
        return (url, start, length, if_match, b"", 0) if is_fast else None

    def missing_url(self, key: Any) -> str | None:
        """A file that this request is still waiting for."""
        if transfer := self._simple.get(key):
            return transfer.read.url
        pending = self._pending.get(key)
        files = zip(pending.request.spans, pending.buffers, strict=True) if pending else ()
        return next((url for (url, *_), buffer in files if buffer is None), None)

    # Starting.

    def _register(self, request: ReadRequest) -> _Pending:
        pending = self._pending[request.key] = _Pending(request)
        return pending

    def _all_hit(self, requests: list[ReadRequest], looks: list[Any]) -> bool:
        """The short way for requests of one cached file each, which is all of a warm epoch."""
        if {*map(type, looks)} != {tuple} or {len(r.spans) for r in requests} != {1}:
            return False
        self._events += [
            ReadDone(request.key, [buffer], buffer.size, version)
            for request, (buffer, version) in zip(requests, looks, strict=True)
        ]
        for priority, hits in Counter([request.priority for request in requests]).items():
            self._meter.cache_use(priority).hits += hits
        self._hits_in_a_row += len(looks)
        self._wake()
        return True

    def _fetch_all(self, requests: list[ReadRequest], looks: Iterator[Any]) -> None:
        """`looks` has what `CachedStorage.look_now` said of each file.

        Most requests are for one small file, whole. Those have nothing to join, gather or tell the
        budget, so each is just a transfer.
        """
        others: list[_Pending] = []
        their_looks: list[Any] = []
        for request in requests:
            key, priority, spans, _, _, max_size = request
            if len(spans) != 1:
                others.append(self._register(request))
                their_looks += itertools.islice(looks, len(spans))
                continue
            (url, start, length, size, listed, if_match), look = spans[0], next(looks)
            small = length is None and size is not None and size <= _LARGE
            if small and max_size is None and type(look) is not tuple:
                read = Read(url, start, None, size, listed, if_match, self._allocate_plainly)
                read.absent = look
                transfer = self._simple[key] = Transfer(read, self._simple_ended, key)
                self._fetcher.submit(transfer, priority)
            else:
                others.append(self._register(request))
                their_looks.append(look)
        self._fetch(others, iter(their_looks))

    def _fetch(self, pendings: list[_Pending], looks: Iterator[Any]) -> None:
        self._hits_in_a_row = 0
        ranges: defaultdict[Any, list[FilePart]] = defaultdict(list)
        for pending in pendings:
            if not pending.missing:
                self._complete(pending)
            for file_index, span in enumerate(pending.request.spans):
                if type(look := next(looks)) is tuple:
                    buffer, version = look
                    self._meter.cache_use(pending.request.priority).hits += 1
                    self._accept(pending, file_index, buffer, version)
                    continue
                read = Read(*span, absent=look)
                want = FilePart(pending, file_index, read)
                if read.length:  # one that may be cached is not joined to one that is not
                    ranges[read.url, read.listed, read.if_match, look is None].append(want)
                else:
                    self._transfer([want])
        for wants in ranges.values():
            for group in join_neighbours(wants):
                self._transfer(group)

    def _transfer(self, wants: list[FilePart]) -> None:
        pending, file_index, read = wants[0]
        request = pending.request
        priority = request.priority
        if len(wants) > 1:
            pieces = [(want.read.start, want.read.length or 0) for want in wants]
            length = max(start + size for start, size in pieces) - read.start
            pending.held -= length - (read.length or 0)  # the others are charged for their own
            read = Read(read.url, read.start, length, read.size, read.listed, read.if_match)
            read.pieces = pieces
            priority = min(want.pending.request.priority for want in wants)
        stated = read.length or read.size
        if stated is not None and stated <= _LARGE and request.max_size is None:
            read.allocate = self._allocate_plainly
        else:
            read.allocate = functools.partial(self._allocate, pending, file_index)
        transfer = Transfer(read, self._transferred, wants)
        for want in wants:
            want.pending.work.append(transfer)
        self._fetcher.submit(transfer, priority)

    def _spawn(self, pending: _Pending, work: Coroutine[Any, Any, None]) -> None:
        pending.work.append(spawn(self._loop, work))

    # While a transfer runs.

    def _allocate(self, pending: _Pending, file_index: int, size: int) -> Buffer:
        """A file's true size is first known here, perhaps on a reading thread."""
        limit = pending.request.max_size
        if limit is not None and size > limit:
            pending.too_large = size
            raise StorageError("other", "", "too large")  # `_failed` answers with the size
        if size > _LARGE:
            self._loop.call_soon_threadsafe(self._grew, pending, file_index, size)
        return self._allocator.allocate(size)

    def _grew(self, pending: _Pending, file_index: int, size: int) -> None:
        """Tell the budget, and the hedging: a large file is not late when a small one would be."""
        if self._is_wanted(pending):
            for work in pending.work:
                if isinstance(work, Transfer) and work.wants[0].file_index == file_index:
                    work.size = size
            pending.held += size
            self._emit(ReadGrew(pending.request.key, pending.held))

    # Ending.

    def _simple_ended(self, key: Any, outcome: Read | StorageError) -> None:
        del self._simple[key]
        if isinstance(outcome, Read):
            buffer: Any = outcome.buffer
            self._emit(ReadDone(key, [buffer], buffer.size, outcome.version))
        else:
            self._emit(ReadFailed(key, outcome))

    def _transferred(self, wants: list[FilePart], outcome: Read | StorageError) -> None:
        if isinstance(outcome, StorageError):
            self._failed(wants, outcome)
            return
        buffer: Any = outcome.buffer
        if len(wants) == 1:
            pending, file_index, _ = wants[0]
            self._accept(pending, file_index, buffer, outcome.version)
            return
        end = outcome.start
        for pending, file_index, read in wants:
            gap, end = max(0, read.start - end), max(end, read.start + (read.length or 0))
            if self._is_wanted(pending):
                pending.size += gap
                part = buffer.slice(read.start - outcome.start, read.length)
                self._accept(pending, file_index, part, outcome.version)
        buffer.release()

    def _failed(self, wants: list[FilePart], error: StorageError) -> None:
        for want in wants:
            if not self._is_wanted(want.pending):
                continue
            if len(wants) > 1 and error.kind == "range":  # only some of them are at fault
                self._transfer([want])
                self._wake()
            else:
                self._abandon(want.pending)
                key, size = want.pending.request.key, want.pending.too_large
                self._emit(Answered(key, TooLarge(size)) if size else ReadFailed(key, error))

    def _accept(self, pending: _Pending, index: int, buffer: Buffer, version: str | None) -> None:
        pending.buffers[index], pending.versions[index] = buffer, version
        pending.size += buffer.size
        pending.missing -= 1
        if not pending.missing:
            self._complete(pending)

    def _complete(self, pending: _Pending) -> None:
        key, entry, versions = pending.request.key, pending.entry, pending.versions
        if entry and not entry.exists:  # it is stored under the versions that were really read
            assert self._caches
            version = _joint_version(versions)
            entry = entry._replace(version=version)
            if version is None and self._caches.validate:
                entry = None
        del self._pending[key]
        pending.work.clear()  # a cycle would wait for the garbage collector
        last = versions[-1] if versions else None
        self._emit(
            ReadDone(key, pending.buffers, pending.size, last, entry, pending.claim, versions)
        )

    def _abandon(self, pending: _Pending) -> None:
        del self._pending[pending.request.key]
        self._allocator.release(filter(None, pending.buffers))
        if pending.claim:
            self.release_claims([pending.claim])
        for work in pending.work:
            if not isinstance(work, Transfer):
                work.cancel()
            elif not any(self._is_wanted(want.pending) for want in work.wants):
                self._fetcher.cancel(work)
        pending.work.clear()

    def _is_wanted(self, pending: _Pending) -> bool:
        return self._pending.get(pending.request.key) is pending

    def _emit(self, event: ReadEvent) -> None:
        if not self._events:
            self._wake()
        self._events.append(event)

    # Coroutines.

    async def _query(self, pending: _Pending, call: Query) -> None:
        key = pending.request.key
        event: ReadEvent
        try:
            if isinstance(call, StatFile):
                event = Answered(key, await self._storage.stat(call.url))
            elif isinstance(call, DescribeFile) and self._caches:
                event = Answered(key, await self._caches.files.describe(*call))
            elif isinstance(call, DescribeFile):
                event = Answered(key, await self._checker.checks.describe(*call[:3]))
            elif isinstance(call, CheckFile):
                event = Answered(key, await self._checker.check_file(call))
            elif isinstance(call, FindVersions):
                event = Answered(key, await self._checker.find_versions(call))
            else:
                pages = self._storage.list(call.url, recursive=False)
                event = Answered(key, [info async for page in pages for info in page])
        except Exception as error:
            event = ReadFailed(key, as_storage_error(error, getattr(call, "url", "")))
        if self._is_wanted(pending):
            del self._pending[key]
            self._emit(event)

    async def _find_decoded(self, pending: _Pending) -> None:
        """Complete the request from the decoded cache, or else claim its entry and fetch."""
        try:
            pending.entry = await self._locate_entry(pending)
        except Exception:  # the read will meet the same fault, and report it
            pending.entry = None
        if not self._is_wanted(pending):
            return
        if pending.entry and pending.entry.exists:
            pending.buffers = []
            self._complete(pending)
        else:
            self._fetch([pending], itertools.repeat(None))
            self._wake()

    async def _locate_entry(self, pending: _Pending) -> DecodedEntry:
        request = pending.request
        assert self._caches and self._caches.decoded and request.packed_item is not None
        cache, validate = self._caches.files, self._caches.validate
        identities = "".join(ascii(cache.identity(url)) for url, *_ in request.spans).encode()
        key = xxh3_128_digest(request.packed_item + identities)
        async with self._version_checks:
            checks = [cache.version(url, listed) for url, _, _, _, listed, _ in request.spans]
            versions = [await checks[0]] if len(checks) == 1 else await asyncio.gather(*checks)
        version, pending.versions = _joint_version(versions) if validate else None, list(versions)
        if request.refill or (validate and version is None):
            return DecodedEntry(key, version, False)
        exists = functools.partial(self._caches.decoded.contains, key, version)
        if not exists():
            old_item = await cache.item_of_first_release(request.packed_item, request.spans)
            old_key = xxh3_128_digest(old_item + identities)
            if old_key != key and self._caches.decoded.contains(old_key, version):
                return DecodedEntry(old_key, version, True)
        size = sum(length or size or 0 for _, _, length, size, _, _ in request.spans)
        if await cache.claim(key, size, exists):
            pending.claim = key
        return DecodedEntry(key, version, exists())


def _joint_version(versions: list[str | None]) -> str | None:
    """The version of an item, from those of its files."""
    return None if None in versions else ascii(versions)
