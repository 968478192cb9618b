"""Finding each shard's blocks and how many records they hold, in the cheapest way that is open."""

import asyncio
import contextlib
import logging
import re
import statistics
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from asyncload._arguments import format_size
from asyncload._errors import DecodeError, redact, show
from asyncload._sources.compression import GZIP, ZSTANDARD
from asyncload._sources.listing import for_each
from asyncload._sources.reader import KeptIndexes, RemoteReader, naming
from asyncload._sources.records import index
from asyncload._sources.records.formats import (
    ShardFormat,
    StoredBlock,
    UserFormat,
    endings_of,
    too_large,
    with_torch_seeded,
)
from asyncload._sources.records.index import Extent, ShardIndex, is_near, spans_of
from asyncload._sources.records.shards import FORMATS, sidecar
from asyncload._sources.records.table import fetch
from asyncload._storage.base import Info

if TYPE_CHECKING:
    from asyncload._cache.store import Cache
    from asyncload._storage.router import Storage

# A dict is from saved records: by URL, a count and whether it is an estimate.
Counts = int | list[int] | dict[str, tuple[int, bool]] | Literal["estimate"] | None
WithStorage = Callable[[Callable[["Storage"], Awaitable[Any]]], Any]  # runs a coroutine to its end

MAX_COUNT = 10**12

_MAX_SHARDS = 8  # read in full at once
_MAX_STREAMS = 16  # of Arrow, each of which may have 20 MB fetched ahead
_MAX_BYTES = 1_000_000_000  # stored, in those
_MAX_INFLATED = 32_000_000  # or twice its size: only one shard at a time may inflate further
_BYTES_FOR_READ = 256_000_000  # fetched together, for the user's `read` to go through
_SAMPLED_SHARDS = 4
_MAYBE_EMPTY = 65_536  # an empty tar has 10 kB
_MEDIA_NAME = re.compile(rb"\.(mp4|webm|mkv|m4a|mp3|wav|flac)\0")

_log = logging.getLogger("asyncload")


class ShardCounter:
    """Gives each shard its index: `start` on the storage's loop, and then `finish` off it.

    The user's `read` runs in `finish`, on the caller's thread and one shard at a time. There
    Ctrl-C reaches it, and no other shard draws from the generators that were seeded for it.
    """

    def __init__(
        self,
        shards: list[Info],
        form: ShardFormat,
        cache: "Cache",
        block_size: int,
        recipe: str | None,
    ) -> None:
        """`recipe` tells apart the indexes that the cache keeps of a shard. `None` keeps none."""
        self.shards, self._distinct = shards, list({info.url: info for info in shards}.values())
        self._form, self._block_size, self._recipe = form, block_size, recipe
        self._kept = KeptIndexes(cache, "records", ShardIndex.loads, ShardIndex.dumps)
        self._indexes = self._kept.by_url
        self._stated: list[tuple[Info, int, str]] = []  # a shard's count, and who says so
        self._sampled: list[Info] = []  # those that an estimate goes by
        self._for_read: list[Info] = []  # left to `finish`
        self._large = threading.Lock()
        self._stopped = False

    async def start(self, storage: "Storage", counts: Counts) -> None:
        """Count what can be counted without the user's code."""
        if counts is None:
            if not (self._form.has_metadata or isinstance(self._form, UserFormat)):
                await self._read_sidecars(storage)
        elif counts != "estimate":
            self._take_given(counts)
        said_empty = {info.url for info, count, _ in self._stated if not count}
        for info in self._distinct:
            if not info.size:
                self._indexes[info.url] = ShardIndex([])
                if info.url not in said_empty:
                    check_may_have_no_bytes(info)
        wanted = self._distinct
        if counts == "estimate" and not self._form.has_metadata:
            wanted = self._sample()
        await self._count(storage, wanted)

    def finish(self, with_storage: WithStorage) -> list[ShardIndex]:
        """Count the rest, and check the counts that can be checked by now."""
        self._count_with_read(with_storage)
        if self._sampled and not self._estimate():
            with_storage(lambda storage: self._count(storage, self._distinct))
            self._count_with_read(with_storage)
        for info, count, who in self._stated:
            if (held := self._indexes[info.url].records) != count:
                with naming(info.url):
                    raise DecodeError(f"it holds {held:,} records, and {who} says {count:,}")
        for info in self._distinct:
            sizes = (sum(e.length for e in b.extents) for b in self._indexes[info.url].blocks)
            if max(sizes, default=0) > index.MAX_BLOCK:
                with naming(info.url):
                    raise too_large("as it is stored")
        return [self._indexes[info.url] for info in self.shards]

    # Counts that the user or a sidecar file gives.

    def _state(self, info: Info, count: int, who: str, *, estimated: bool = False) -> None:
        """Trust a count until its shard is read. Zero is checked now, as it leads to no read."""
        self._stated.append((info, count, who))
        if count and info.size and not self._form.has_metadata:
            single = ShardIndex.single(info.size, count, estimated=estimated)
            self._indexes.setdefault(info.url, single)

    def _take_given(self, counts: int | list[int] | dict[str, tuple[int, bool]]) -> None:
        if isinstance(counts, list) and len(counts) != len(self.shards):
            raise ValueError(
                f"counts has {len(counts)} numbers, and there are {len(self.shards)} shards. Give "
                "one for each, in the order of their names"
            )
        for number, info in enumerate(self.shards):
            if not isinstance(counts, dict):
                self._state(info, counts[number] if isinstance(counts, list) else counts, "counts=")
            elif saved := counts.get(redact(info.url)):
                self._state(info, saved[0], "counts=", estimated=saved[1])
            else:
                raise ValueError(f"the records given as counts= do not have {show(info.url)}")

    async def _read_sidecars(self, storage: "Storage") -> None:
        """WebDataset users keep a `sizes.json` in each folder, and img2dataset a file a shard."""
        folders: dict[str, list[Info]] = {}
        for info in self._distinct:
            if redact(info.url) == info.url:  # a signature holds for its own file alone
                folders.setdefault(info.url.rpartition("/")[0], []).append(info)

        async def read_stats(info: Info, *, is_first: bool = False) -> bool:
            folder, _, name = info.url.rpartition("/")
            stats = await sidecar(storage, url := f"{folder}/{name.partition('.')[0]}_stats.json")
            if is_first and stats and await _is_video2dataset(storage, info, stats):
                return False
            return self._take(info, stats, "successes", url)

        async def read_folder(folder: str) -> None:
            sizes = await sidecar(storage, url := f"{folder}/sizes.json")
            rest = [
                i
                for i in folders[folder]
                if not self._take(i, sizes, i.url.rpartition("/")[2], url)
            ]
            if rest and await read_stats(rest[0], is_first=True):
                await for_each(rest[1:], read_stats)

        await for_each(folders, read_folder)

    def _take(self, info: Info, counts: Mapping[str, Any], key: str, url: str) -> bool:
        """Take a shard's count from a sidecar file. Returns whether that has one."""
        if key not in counts:
            return False
        if not re.fullmatch("[0-9]{1,12}", text := str(counts[key])):
            with naming(url):
                raise DecodeError(f"{key!r} is {counts[key]!r:.80}, which is not a count")
        if info.size <= index.MAX_BLOCK:  # or else only a scan can cut it up
            self._state(info, int(text), show(url))
        return True

    # Estimates.

    def _sample(self) -> list[Info]:
        """Choose a few shards to go by, and any that is so small that it may have no records."""
        if not (filled := self._kept.missing(self._distinct)):
            return []
        small = min(_MAYBE_EMPTY, statistics.median(info.size for info in filled) / 2)
        usual = [info for info in filled if info.size > small]
        step = len(usual) / _SAMPLED_SHARDS
        places = sorted({int((n + 0.5) * step) for n in range(_SAMPLED_SHARDS)})
        self._sampled = [usual[n] for n in places]
        return [*self._sampled, *(info for info in filled if info.size <= small)]

    def _estimate(self) -> bool:
        """Estimate the other shards by their sizes, if that holds for the sampled ones."""
        counted = [(info.size, self._indexes[info.url].records) for info in self._sampled]
        filled = [(size, count) for size, count in counted if count]
        total, records = sum(size for size, _ in filled), sum(count for _, count in filled)

        def estimate(size: int) -> int:
            return max(1, (records * size + total // 2) // total)

        if not (rest := self._kept.missing(self._distinct)):
            return True
        if len(filled) < len(counted) - 1 or not all(is_near(n, estimate(s)) for s, n in filled):
            _log.warning(
                "The shards' sizes do not predict their counts (%s), so all are counted.",
                ", ".join(f"{count:,} in {format_size(size)}" for size, count in counted),
            )
            return False
        for info in rest:
            single = ShardIndex.single(info.size, estimate(info.size), estimated=True)
            self._indexes[info.url] = single
        return True

    # Metadata, or a pass over the contents.

    async def _count(self, storage: "Storage", shards: list[Info]) -> None:
        if self._recipe:
            for info in self._kept.missing(shards):
                recipe, identity = self._recipe + _rules_for(info), storage.identity(info.url)
                self._kept.recall(info, f"record index {index.VERSION} {recipe} {identity}")
        if not (shards := self._kept.missing(shards)) or isinstance(self._form, UserFormat):
            self._for_read = shards
            return
        fit = min(_MAX_SHARDS, max(2, _MAX_BYTES // max(info.size for info in shards)))
        if self._form.has_metadata:
            is_arrow = FORMATS.get(endings_of(shards[0].url).kind) == "arrow"
            fit = _MAX_STREAMS if is_arrow else len(shards)
        turns = asyncio.Semaphore(fit)

        async def count(info: Info) -> ShardIndex:
            async with turns:
                if found := await self._form.scan(RemoteReader(storage, info), self._block_size):
                    return found
                data = await _fetch_whole(storage, info)
                return await asyncio.to_thread(self._count_fetched, info, data)

        try:
            await self._kept.make(shards, count, self._advice(shards))
        except BaseException:
            self._stopped = True  # or the threads would go on, and the process could not exit
            raise

    def _count_with_read(self, with_storage: WithStorage) -> None:
        shards, self._for_read = self._for_read, []
        if not shards:
            return
        with self._kept.progress(shards, self._advice(shards)) as progress:
            for group in _groups(shards):
                fetched = with_storage(lambda storage: _fetch_all(storage, group))  # noqa: B023
                for info in group:
                    with naming(info.url):
                        self._kept.keep(info, self._count_fetched(info, fetched.pop(0)))
                    progress.add()

    def _count_fetched(self, info: Info, data: bytes) -> ShardIndex:
        with contextlib.ExitStack() as held:
            allowed = max(_MAX_INFLATED, 2 * info.size) if self._form.counts_in_memory else None

            def progress(inflated: int) -> None:
                nonlocal allowed
                if allowed and inflated > allowed:
                    held.enter_context(self._large)
                    allowed = None
                if self._stopped:
                    raise asyncio.CancelledError

            entry = ShardIndex.single(info.size, 0).blocks[0]
            block = StoredBlock(info.url, entry, "", data, True, progress)
            return ShardIndex.single(info.size, with_torch_seeded(lambda: self._form.count(block)))

    def _advice(self, shards: list[Info]) -> str:
        if self._form.has_metadata or len(shards) <= _MAX_SHARDS or self._sampled:
            return ""
        return ' To start sooner, pass counts= or counts="estimate", or use stream().'


def _rules_for(info: Info) -> str:
    """Changes when a kind of shard comes to be read differently, so that an old index is a miss."""
    kind, codec = endings_of(info.url)
    return "" if FORMATS.get(kind) == "jsonl" and codec in (None, GZIP, ZSTANDARD) else " rules 2"


def check_may_have_no_bytes(info: Info) -> None:
    """Only plain text can be empty. Any other format has a header, even with no records."""
    kind, codec = endings_of(info.url)
    if codec or FORMATS.get(kind, "jsonl") != "jsonl":
        with naming(info.url):
            raise DecodeError(
                "it has no bytes at all, as after a failed upload. Replace or remove it"
            )


async def _is_video2dataset(storage: "Storage", shard: Info, stats: Mapping[str, Any]) -> bool:
    """Its statistics look like img2dataset's, but its tars also keep the failed downloads."""
    if "failed_to_resize" in stats or "failed_to_subsample" in stats:
        return "failed_to_subsample" in stats
    return bool(_MEDIA_NAME.search(await RemoteReader(storage, shard).fetch(0, 2048)))


def _groups(shards: list[Info]) -> Iterator[list[Info]]:
    """Runs of shards that are small enough to fetch together."""
    group: list[Info] = []
    size = 0
    for info in shards:
        if group and size + info.size > _BYTES_FOR_READ:
            yield group
            group, size = [], 0
        group.append(info)
        size += info.size
    if group:
        yield group


async def _fetch_all(storage: "Storage", shards: list[Info]) -> list[bytes]:
    async def fetch_one(info: Info) -> bytes:
        with naming(info.url):
            return await _fetch_whole(storage, info)

    return await for_each(shards, fetch_one)


async def _fetch_whole(storage: "Storage", info: Info) -> bytes:
    if info.size > index.MAX_BLOCK:
        raise too_large("as it is stored")
    url, size, version, _ = info
    return await fetch(storage, spans_of(url, size, version, version, [Extent(0, size)]))
