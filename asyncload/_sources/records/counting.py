"""Finding each shard's blocks and how many records they hold, in the cheapest way that is open."""

import asyncio
import json
import logging
import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from asyncload._errors import DecodeError, redact
from asyncload._sources.listing import for_each
from asyncload._sources.reader import RemoteReader, naming
from asyncload._sources.records import index
from asyncload._sources.records.formats import ShardFormat, StoredBlock, too_large
from asyncload._sources.records.index import Extent, ShardIndex, spans_of
from asyncload._sources.records.table import fetch
from asyncload._storage.base import Info, Read, StorageError
from asyncload._units import format_size

if TYPE_CHECKING:
    from asyncload._cache.store import Cache
    from asyncload._storage.router import Storage

Counts = list[int] | Literal["estimate"] | None

_MAX_SHARDS = 8  # read in full at once
_MAX_BYTES = 1_000_000_000  # stored, in those; they are inflated in memory
_SAMPLED_SHARDS = 4
_MAYBE_EMPTY = 65_536  # an empty tar has 10 kB
_NOTICE_SECONDS = 10

_log = logging.getLogger("asyncload")


class ShardCounter:
    """Gives each shard its index. `recipe` tells apart the indexes that the cache keeps of one."""

    def __init__(
        self, storage: "Storage", cache: "Cache", form: ShardFormat, block_size: int, recipe: str
    ) -> None:
        self._storage, self._cache, self._form = storage, cache, form
        self._block_size, self._recipe = block_size, recipe
        self._indexes: dict[str, ShardIndex] = {}

    async def run(self, shards: list[Info], counts: Counts, *, sidecars: bool) -> list[ShardIndex]:
        distinct = list({info.url: info for info in shards}.values())
        self._indexes = {info.url: ShardIndex([]) for info in distinct if not info.size}
        if self._form.has_metadata:
            await self._count(distinct)
        elif isinstance(counts, list):
            self._trust(shards, counts)
        elif counts == "estimate":
            await self._estimate(distinct)
        else:
            if sidecars:
                await self._read_sidecars(distinct)
            await self._count(distinct)
        found = [self._indexes[info.url] for info in shards]
        for number, (info, shard) in enumerate(zip(shards, found, strict=True)):
            with naming(info.url):
                if isinstance(counts, list) and shard.records != counts[number]:
                    raise DecodeError(
                        f"it holds {shard.records:,} records, and counts= says {counts[number]:,}"
                    )
                if any(sum(e.length for e in b.extents) > index.MAX_BLOCK for b in shard.blocks):
                    raise too_large("as it is stored")
        return found

    def _trust(self, shards: list[Info], counts: list[int]) -> None:
        for info, count in zip(shards, counts, strict=True):
            self._indexes.setdefault(info.url, ShardIndex.single(info.size, count))

    def _uncounted(self, shards: list[Info]) -> list[Info]:
        return [info for info in shards if info.url not in self._indexes]

    # Sidecars.

    async def _read_sidecars(self, shards: list[Info]) -> None:
        """WebDataset users keep a `sizes.json` in each folder, and img2dataset a file a shard."""
        folders: dict[str, list[Info]] = {}
        for info in self._uncounted(shards):
            if redact(info.url) == info.url:  # a signature holds for its own file alone
                folders.setdefault(info.url.rpartition("/")[0], []).append(info)

        async def read_stats(info: Info) -> None:
            folder, _, name = info.url.rpartition("/")
            url = f"{folder}/{name.partition('.')[0]}_stats.json"
            self._take(info, await self._sidecar(url), "successes", url)

        async def read_folder(folder: str) -> None:
            sizes = await self._sidecar(url := f"{folder}/sizes.json")
            for info in folders[folder]:
                self._take(info, sizes, info.url.rpartition("/")[2], url)
            if rest := self._uncounted(folders[folder]):
                await read_stats(rest[0])
                if rest[0].url in self._indexes:
                    await for_each(rest[1:], read_stats)

        await for_each(folders, read_folder)

    async def _sidecar(self, url: str) -> Mapping[str, Any]:
        try:
            await self._storage.read(read := Read(url))
        except StorageError as error:
            if error.kind not in ("missing", "denied"):  # as S3 says when it may not be listed
                raise
            return {}
        assert read.block
        with naming(url):
            try:
                return dict(json.loads(bytes(read.block.view)))
            except (ValueError, TypeError) as error:
                raise DecodeError(f"it is not a JSON object ({error}). Mend or remove it") from None

    def _take(self, info: Info, sidecar: Mapping[str, Any], key: str, url: str) -> None:
        if key in sidecar:
            if not (text := str(sidecar[key])).isdecimal():
                with naming(url):
                    raise DecodeError(f"{key!r} is {sidecar[key]!r:.80}, which is not a count")
            if info.size <= index.MAX_BLOCK:  # or else only a scan can cut it up
                self._trust([info], [int(text)])

    # Estimates.

    async def _estimate(self, shards: list[Info]) -> None:
        """Count a few shards, and any that is so small that it may have nothing to repeat."""
        if not (filled := self._uncounted(shards)):
            return
        small = min(_MAYBE_EMPTY, statistics.median(info.size for info in filled) / 2)
        usual = [info for info in filled if info.size > small]
        step = len(usual) / _SAMPLED_SHARDS
        sampled = [
            usual[n] for n in sorted({int((n + 0.5) * step) for n in range(_SAMPLED_SHARDS)})
        ]
        await self._count([*sampled, *(info for info in filled if info.size <= small)])
        records = sum(self._indexes[info.url].records for info in sampled)
        size = sum(info.size for info in sampled)
        if not records:
            await self._count(filled)
        for info in self._uncounted(filled):
            estimate = max(1, (records * info.size + size // 2) // size)
            self._indexes[info.url] = ShardIndex.single(info.size, estimate, estimated=True)

    # Metadata, or a pass over the contents.

    async def _count(self, shards: list[Info]) -> None:
        if not (shards := self._uncounted(shards)):
            return
        fit = _MAX_BYTES // max(info.size for info in shards)
        turns = asyncio.Semaphore(
            len(shards) if self._form.has_metadata else min(_MAX_SHARDS, max(2, fit))
        )

        async def count(info: Info) -> None:
            name = f"record index {index.VERSION} {self._recipe} {self._storage.identity(info.url)}"
            # Without a version, nothing could show a kept index to be out of date.
            version = info.version and f"{info.size} {info.version}"
            kept = self._cache.get(name, version) if version else None
            if not (found := ShardIndex.loads(kept) if kept else None):
                async with turns:
                    with naming(info.url):
                        found = await self._read(info)
                if version:
                    self._cache.put(name, version, found.dumps())
            self._indexes[info.url] = found

        progress = asyncio.create_task(self._report(shards))
        try:
            await for_each(shards, count)
        finally:
            progress.cancel()

    async def _read(self, info: Info) -> ShardIndex:
        if found := await self._form.scan(RemoteReader(self._storage, info), self._block_size):
            return found
        if info.size > index.MAX_BLOCK:
            raise too_large("as it is stored")
        url, size, version, _ = info
        data = await fetch(self._storage, spans_of(url, size, version, version, [Extent(0, size)]))
        block = StoredBlock(url, ShardIndex.single(size, 0).blocks[0], "", data, True, lambda: None)
        return ShardIndex.single(size, await asyncio.to_thread(self._form.count, block))

    async def _report(self, shards: list[Info]) -> None:
        advice = "" if self._cache.directories else " Give records() a cache_dir to do it once."
        if not self._form.has_metadata and len(shards) > _MAX_SHARDS:
            advice += ' To start sooner, pass counts= or counts="estimate".'
        size = format_size(sum(info.size for info in shards))
        while True:
            await asyncio.sleep(_NOTICE_SECONDS)
            done = len(shards) - len(self._uncounted(shards))
            _log.warning("Counted %d of %d shards (%s in all).%s", done, len(shards), size, advice)
            advice = ""
