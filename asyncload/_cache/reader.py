"""Storage with the cache in front of it, on the I/O loop.

in the index? -- yes --> version known? -- yes --> hit
     | no                     | no: a listing or a request -- unchanged --> hit
     v                                                       | changed
claim it, or wait for whoever has --> fetch --> write queue <+
"""

import asyncio
import contextlib
import functools
import os
import struct
from collections.abc import Callable, Iterable
from typing import Any

from xxhash import xxh3_64

from asyncload import _migrations
from asyncload._cache import directory, layout
from asyncload._cache.checks import OWN_CREDENTIALS, Checks
from asyncload._cache.handles import Handle
from asyncload._cache.layout import (
    CacheEntry,
    IndexEntry,
    file_key,
    matches,
    named_key,
    tag,
    version_in,
)
from asyncload._cache.store import ABSENT, SMALL, UNSURE, Cache, NotFound
from asyncload._cache.write_queue import Claims, WriteQueue
from asyncload._ipc.protocol import LocalFile
from asyncload._storage.base import Counters, HeapBuffer, Info, Read, ReadBuffer, is_local, path_of
from asyncload._storage.context import Context
from asyncload._storage.router import Storage
from asyncload._storage.threads import Call, Stalled, Threads
from asyncload._storage.versions import same_version

Found = tuple[ReadBuffer, str]  # with the version
Hit = tuple[ReadBuffer, str | None]  # with the version, if storage gave one

_MAX_THREADS = 32  # reading the cache's disk
_REMOTE = ("s3://", "https://", "http://")  # the commonest, which `covers` need not look into
_UNCACHED_AFTER = 256  # files in a row that are not copied; looking for more is then waste
_DECODE_SECONDS = 5.0  # allowed to the holder of a claim on top of the time to fetch
_CHUNK = 4 << 20
_MAX_RANGE_THREADS = 8
_MAX_REMEMBERED = 100_000


class CachedStorage:
    """Serves reads from the cache, and fetches and stores what it lacks, for one run.

    Its owner closes the `Storage` and the `Cache`, after it.
    """

    def __init__(
        self, storage: Storage, cache: Cache, *, validate: bool, warn: Callable[[str], None]
    ) -> None:
        self.identity = storage.identity
        self._storage = storage
        self._cache = cache
        self._validate = validate
        self._warn = warn
        self._context = Context(30, Counters())
        self._loader = _EntryLoader(cache, self._context.threads)
        self._whole_files = WholeFiles(cache, self._context.threads)
        self._claims = Claims(cache.directories)
        self.write_queue = WriteQueue(cache, self._context, self._claims)
        usable = [d.path for d in cache.directories if cache.local and d.locks and not d.refusal]
        self.checks = Checks(storage, usable[0] if usable else None, warn)  # replaced at each pass
        self._behind = False
        self._passed = 0  # files in a row that were not for the cache
        self.is_on_ssd = {*cache.kinds.values()} == {"fast"}
        slow = all(kind != "fast" for kind in cache.kinds.values())
        self._not_copied: tuple[str, ...] = ("fast", "spinning") if slow else ("fast",)

    def look_now(
        self, spans: Iterable[Any], allocate: Callable[[int], ReadBuffer]
    ) -> list[Hit | bytes | None]:
        """Serve small hits from memory, with no waiting. Never raises.

        A span is the first six arguments of a `Read`. It gives its buffer and version; or its key,
        for `Read.absent`, if it is certainly not here; or `None` if only `read` can tell.
        """
        find, load, identity = self._cache.find_now, self._cache.read_now, self.identity
        checks = self.checks
        results: list[Hit | bytes | None] = []
        for url, start, length, size, listed, if_match in spans:
            result: Hit | bytes | None = None
            version = checks.known(url, listed) if self._validate else if_match
            known = (version is not None or not self._validate) and (
                if_match in (None, version) or same_version(if_match, version)
            )
            if known and (length or size or 0) <= SMALL and self._passed < _UNCACHED_AFTER:
                try:
                    key = file_key(identity(url), start, length)
                    index_entry = find(key, version)
                    if index_entry is ABSENT:
                        result = None if key in self._claims.held else key
                    elif index_entry is not UNSURE and index_entry.size <= SMALL:
                        buffer = allocate(index_entry.size)
                        found = load(buffer.view, key, index_entry)
                        if found is not None and (
                            version in (None, found) or matches(version, found)
                        ):
                            result, self._passed = (buffer, _from_storage(found)), 0
                            checks.reads += 1
                        else:
                            buffer.release()
                except Exception:  # `read` meets the same fault, and can report it
                    pass
            results.append(result)
        return results

    def find_local(self, span: Any) -> LocalFile | None:
        """Where a worker can read a small hit itself, if that is known with no waiting."""
        url, start, length, _, listed, if_match = span
        version = self.checks.known(url, listed) if self._validate else if_match
        if (version is None and self._validate) or if_match not in (None, version):
            return None
        try:
            key = file_key(self.identity(url), start, length)
            entry = self._cache.find_now(key, version)
        except Exception:  # `read` meets the same fault, and can report it
            return None
        if isinstance(entry, NotFound) or entry.size > SMALL:
            return None
        segment = self._cache.directory(key).opened.get(entry.segment)  # so it is not evicted
        if segment is None:
            return None
        self.checks.reads += 1
        return segment.path, entry.offset, entry.size, version, key, entry.head_size

    async def read(self, read: Read) -> None:
        """Read from the cache or storage. If cancelled, it leaves no buffer or claim."""
        remote = read.url.startswith(_REMOTE) and self._cache.directories
        if read.if_none_match is not None or not (remote or await self.covers(read.url)):
            self._passed += 1
            return await self._storage.read(read)
        absent, read.absent, self._passed = read.absent, None, 0
        checks = self.checks
        checks.reads += 1
        if read.length and await self._serve_from_whole(read, checks):
            return
        keys = [absent] if absent else self._keys(read)
        claim, size = keys[0], read.length or read.size or 0
        claimed, deadline, pause = False, 0.0, 0.004
        try:
            while absent or not await self._serve(read, keys, checks):
                absent = None
                if claimed or read.is_hedge or not self._cache.accepts(claim, size):
                    break
                claimed = self._claims.take(claim)
                if claimed and self._claims.alone and not deadline:
                    break
                if not claimed:
                    now = self._context.now()
                    deadline = deadline or now + directory.claim_timeout(size)
                    if now >= deadline:
                        break
                    read.waiting = True
                    await self._context.sleep(pause := min(pause * 1.5, 0.05))
                    read.waiting = False
            else:
                return
            await self._storage.read(read)
            if self._keep(read, keys, checks, claim if claimed else None):
                claimed = False
        finally:
            read.waiting = False
            if claimed:
                self._claims.release(claim)

    async def version(self, url: str, listed: str | None) -> str | None:
        """The file's version in this pass. `None` when not validating, or if it has none."""
        return _from_storage(await self.checks.version(url, listed)) if self._validate else None

    async def describe(
        self, url: str, listed: Info | None, earlier: Info | None, stale: bool
    ) -> Info:
        """A file's size and version in this pass. They are kept, for runs that do not validate."""
        checks = self.checks
        if not await self.covers(url):
            return await checks.describe(url, listed, earlier)
        identity = self.identity(url)
        key = named_key(f"size of {identity}")
        if not (listed or stale or self._validate):
            recall = functools.partial(_recall, self._cache, url, key, file_key(identity, 0, None))
            with contextlib.suppress(Stalled):
                if info := await self._context.threads.call(recall):
                    return info
        info = await checks.describe(url, listed, earlier)
        found = self._cache.find_now(key, info.version)
        if info.version and (isinstance(found, NotFound) or found.tag != tag(info.version)):
            entry = CacheEntry(key, info.version, [info.size.to_bytes(8, "little")], 8)
            self.write_queue.offer([entry], HeapBuffer(0), 0, None)
        return info

    async def item_of_first_release(self, item: bytes, spans: Iterable[Any]) -> bytes:
        """A serialized item as 0.1.0 had it, whose digest may be the key of a decoded entry."""
        old = {}
        for url, version in {(url, version) for url, *_, version in spans if version}:
            with contextlib.suppress(OSError, ValueError, Stalled):
                if url.startswith(("gs://", "gcs://")):
                    old[version] = _migrations.old_google_version(version)
                elif is_local(url) and version.count("-") == 1:
                    find = functools.partial(_migrations.old_local_version, path_of(url), version)
                    old[version] = await self._context.threads.call(find)
        return _migrations.with_versions(item, old) if old else item

    async def covers(self, url: str) -> bool:
        """Whether this file is copied to the cache: only if it comes from somewhere slower."""
        if not self._cache.directories:
            return False
        return not is_local(url) or await self._storage.disk_kind(url) not in self._not_copied

    def cover_everything(self) -> None:
        """Copy every file from now on, whatever disk it is on."""
        self._not_copied = ()

    async def claim(self, key: bytes, size: int, made: Callable[[], bool]) -> bool:
        """Wait a while for whoever is making this entry. True if it is now ours to `release`."""
        context, pause = self._context, 0.004
        deadline = context.now() + _DECODE_SECONDS + directory.claim_timeout(size)
        while not made() and context.now() < deadline:
            if self._claims.take(key):
                return True
            await context.sleep(pause := min(pause * 1.5, 0.1))
        return False

    def release(self, key: bytes) -> None:
        self._claims.release(key)

    async def close(self, seconds: float) -> None:
        """Finish the pending writes, or drop them after `seconds`. Safe to repeat."""
        try:
            await self.write_queue.close(seconds)
        finally:
            self._claims.close()
            self.checks.close()
            self._context.close()

    def _keys(self, read: Read) -> list[bytes]:
        identity = self.identity(read.url)
        if read.pieces:
            return [file_key(identity, start, length) for start, length in read.pieces]
        return [file_key(identity, read.start, read.length)]

    def _wanted(self, read: Read, checks: Checks) -> str | None:
        """The version that an entry must have to serve this read, or `None` if that is open.

        When validating, `if_match` does not count: it may come from a saved index.
        """
        return checks.known(read.url, read.listed) if self._validate else read.if_match

    async def _serve(self, read: Read, keys: list[bytes], checks: Checks) -> bool:
        """Complete the read if the cache has it, after a check if its version is in doubt."""
        may_list = not read.is_hedge
        while True:
            version = self._wanted(read, checks)
            if version and read.if_match and not same_version(read.if_match, version):
                return False  # storage will say that it has changed
            doubt = version is None and self._validate
            if doubt and not read.is_hedge and read.url in checks.running:
                read.waiting = True
                await checks.running[read.url].wait()
            elif self._cache.absent_now(keys[0], version):
                return False
            elif doubt and may_list:
                may_list, read.waiting = False, True
                await checks.await_listing(read.url)
            else:
                break
            read.waiting = False
        if doubt:
            with checks.checking(read.url):
                return await self._revalidate(read, keys, checks)
        found = await self._loader.load(read, keys, version)
        if found:
            _deliver(read, found)
        return found is not None

    async def _serve_from_whole(self, read: Read, checks: Checks) -> bool:
        """Complete a read of a range if the cache has all of its file."""
        key, version = file_key(self.identity(read.url), 0, None), self._wanted(read, checks)
        if self._cache.absent_now(key, version):
            return False
        if self._validate and version is None:
            maybe = self._cache.find_now(key, None) is UNSURE  # which is not worth a request
            if maybe or read.url.startswith(OWN_CREDENTIALS):
                return False
            version = await checks.version(read.url, None)
        if read.if_match and not same_version(read.if_match, version):
            return False
        found = await self._whole_files.load(read, key, version)
        if found:
            _deliver(read, found)
        return found is not None

    async def _revalidate(self, read: Read, keys: list[bytes], checks: Checks) -> bool:
        """Load the entry and ask storage whether it is current. False if there is no entry."""
        found = await self._loader.load(read, keys, read.if_match)
        if found is None:
            return False
        buffer, version = found
        try:
            read.if_none_match = _from_storage(version)
            await self._storage.read(read)
        except BaseException:
            buffer.release()
            raise
        finally:
            read.if_none_match = None
        if read.buffer is None:
            checks.saw(read.url, read.version or version)
            _deliver(read, found)
        else:
            buffer.release()
            claim = keys[0] if self._claims.take(keys[0]) else None
            if not self._keep(read, keys, checks, claim) and claim:
                self._claims.release(claim)
        return True

    def _keep(self, read: Read, keys: list[bytes], checks: Checks, claim: bytes | None) -> bool:
        """Queue what was fetched. True if the write queue now owns the claim."""
        version, buffer, cache = read.version or checks.stand_in, read.buffer, self._cache
        if read.length == 0:  # it may have needed no request, so it does not show what is current
            version = self._wanted(read, checks) or version
        elif self._validate:
            checks.saw(read.url, version, read.listed)
        if buffer is None:
            return False
        view = buffer.view
        entries = []
        if read.pieces:
            found, wanted = [cache.find_now(key, version) for key in keys], tag(version)
            lacking = [isinstance(entry, NotFound) or entry.tag != wanted for entry in found]
            lost = not any(lacking)  # the index has them all, yet it missed: the segment has gone
            for key, (start, size), lacks in zip(keys, read.pieces, lacking, strict=True):
                if (lacks or lost) and cache.accepts(key, size):
                    start -= read.start
                    entries.append(CacheEntry(key, version, (view[start : start + size],), size))
        elif claim or cache.accepts(keys[0], len(view)):
            entries.append(CacheEntry(keys[0], version, (view,), len(view)))
        if not entries:
            return False
        taken = self.write_queue.offer(entries, buffer, len(view), claim)
        if not taken and not self._behind:
            self._behind = True
            self._warn("the cache's disk cannot keep up, so some files will be cached next epoch")
        return taken


class _EntryLoader:
    """Fills a read from the cache: on the loop if the bytes are in memory, else on a thread.

    A joined read hits only if all its pieces do, at one version. Its gaps are left unfilled.
    """

    def __init__(self, cache: Cache, threads: Threads) -> None:
        self._cache = cache
        self._threads = threads
        self._turns = asyncio.Semaphore(_MAX_THREADS)
        self._stalled = False

    def load_now(self, read: Read, keys: list[bytes], version: str | None) -> Found | None:
        cache = self._cache
        buffer = None
        for number, key in enumerate(keys):
            index_entry = cache.find_now(key, version)
            if isinstance(index_entry, NotFound):
                break
            if buffer is None:
                size = _size(read) if read.pieces else index_entry.size
                if size > SMALL:
                    break
                buffer = read.allocate(size)
            found = cache.read_now(_destination(read, buffer, number), key, index_entry)
            if found is None or not (version == found or matches(version, found)):
                break
            version = found
        else:
            assert buffer is not None and version is not None
            return buffer, version
        if buffer is not None:
            buffer.release()
        return None

    async def load(self, read: Read, keys: list[bytes], version: str | None) -> Found | None:
        found = self.load_now(read, keys, version)
        if found or any(self._cache.absent_now(key, version) for key in keys):
            return found
        async with self._turns:
            if self._stalled:
                return None
            # Reads that queued behind the one that opened their segment need no thread.
            found = self.load_now(read, keys, version)
            try:
                return found or await self._threads.run(_Load(self._cache, read, keys, version))
            except Stalled:
                self._stalled = True
                self._cache.directory(keys[0]).warn("stopped answering, so files come from storage")
                return None


class _Load(Call[Found | None]):
    """The loading of a read's entries, on a thread."""

    __slots__ = ("cache", "keys", "read", "version")

    def __init__(self, cache: Cache, read: Read, keys: list[bytes], version: str | None) -> None:
        super().__init__()
        self.cache, self.read, self.keys, self.version = cache, read, keys, version

    def run(self) -> Found | None:
        cache, read, version = self.cache, self.read, self.version
        if not read.pieces:
            return cache.load(self.keys[0], version, read.allocate)
        buffer = read.allocate(_size(read))
        for number, key in enumerate(self.keys):
            located = cache.locate(key, version)
            found = (
                cache.read_into(_destination(read, buffer, number), key, *located)
                if located
                else None
            )
            if found is None or not matches(version, found):
                buffer.release()
                return None
            version = found
            self.progress += 1
        assert version is not None
        return buffer, version

    def discard(self, result: Found | None) -> None:
        if result:
            result[0].release()


class WholeFiles:
    """Serves a range of a file from the cache's copy of all of it.

    One checksum covers a whole entry, so each is read through once a run, and then trusted.
    """

    def __init__(self, cache: Cache, threads: Threads) -> None:
        self._cache = cache
        self._threads = threads
        self._turns = asyncio.Semaphore(_MAX_RANGE_THREADS)
        self._sound: set[bytes] = set()  # the heads of entries, which hold their checksums
        self._busy: dict[bytes, asyncio.Event] = {}  # by key
        self._stalled = False

    async def load(self, read: Read, key: bytes, version: str | None) -> Found | None:
        """The read's bytes and their version, if the entry with this key has them."""
        read.waiting = True
        try:
            while key in self._busy:  # or each would check the same entry
                await self._busy[key].wait()
            self._busy[key] = asyncio.Event()
            try:
                async with self._turns:
                    call = _LoadRange(self._cache, read, key, version, self._sound)
                    return None if self._stalled else await self._threads.run(call)
            finally:
                self._busy.pop(key).set()
        except Stalled:
            self._stalled = True
            return None
        finally:
            read.waiting = False


class _LoadRange(Call[Found | None]):
    """The loading of one range, on a thread."""

    __slots__ = ("cache", "key", "read", "sound", "version")

    def __init__(
        self, cache: Cache, read: Read, key: bytes, version: str | None, sound: set[bytes]
    ) -> None:
        super().__init__()
        self.cache, self.read, self.key, self.version, self.sound = cache, read, key, version, sound

    def run(self) -> Found | None:
        located = self.cache.locate(self.key, self.version)
        try:
            return located and self._load(*located)
        except OSError as error:
            self.cache.unreadable(self.key, error)
            return None

    def _load(self, file: Handle, index_entry: IndexEntry) -> Found | None:
        read = self.read
        offset, head_size, size = index_entry.offset, index_entry.head_size, index_entry.size
        head = os.pread(file.fd, head_size, offset)
        version = layout.version_in(head, self.key, None) if len(head) == head_size else None
        if version is None or not layout.matches(self.version, version):
            return None
        if read.length is None or read.start + read.length > size:
            return None  # storage will say what is wrong
        payload = offset + head_size
        if head not in self.sound:
            if not layout.checksum_holds(head, self._digest(file, payload, size)):
                self.cache.damaged(self.key, index_entry)
                return None
            if len(self.sound) >= _MAX_REMEMBERED:
                self.sound.clear()
            self.sound.add(head)
        buffer, filled = read.allocate(read.length), False
        try:
            filled = file.read_into(buffer.view, payload + read.start)
        finally:
            if not filled:
                buffer.release()
        return (buffer, version) if filled else None

    def _digest(self, file: Handle, start: int, size: int) -> int:
        hasher = xxh3_64()
        for at in range(0, size, _CHUNK):
            hasher.update(os.pread(file.fd, min(_CHUNK, size - at), start + at))
            self.progress += 1
        return hasher.intdigest()

    def discard(self, result: Found | None) -> None:
        if result:
            result[0].release()


def _recall(cache: Cache, url: str, size_key: bytes, whole_key: bytes) -> Info | None:
    """What the cache knows of a file, from its recorded size or from a copy of it. It blocks."""
    if found := cache.load(size_key, None, HeapBuffer):
        return Info(url, int.from_bytes(found[0].view, "little"), _from_storage(found[1]))
    if located := cache.locate(whole_key, None):
        file, entry = located
        with contextlib.suppress(OSError, struct.error):
            if version := version_in(
                os.pread(file.fd, entry.head_size, entry.offset), whole_key, None
            ):
                return Info(url, entry.size, _from_storage(version))
    return None


def _size(read: Read) -> int:
    return read.length or max(start + size for start, size in read.pieces or ()) - read.start


def _destination(read: Read, buffer: ReadBuffer, number: int) -> memoryview:
    if not read.pieces:
        return buffer.view
    start, size = read.pieces[number]
    return buffer.view[start - read.start : start - read.start + size]


def _from_storage(version: str) -> str | None:
    """A record's version, unless it is one of our own making, which storage would not know."""
    return None if version.startswith("\0") else version


def _deliver(read: Read, found: Found) -> None:
    read.buffer, version = found
    read.version = _from_storage(version)
    read.cached = True
