"""`archives`: finding the shards, and indexing those that the cache does not know."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from asyncload._arguments import check_options, format_size
from asyncload._cache.store import cache_folders
from asyncload._errors import DecodeError, redact, show
from asyncload._sources.archives.index import (
    VERSION,
    ArchiveIndex,
    archive_table,
    dumps,
    index_of,
    loads,
)
from asyncload._sources.archives.tar import BLOCK, is_header, tar_members
from asyncload._sources.archives.zip import MAGICS, ends_as_zip, zip_members
from asyncload._sources.file import url_text
from asyncload._sources.listing import Options, find_each, for_each
from asyncload._sources.reader import ArchiveMember, RemoteReader, ScanReader, naming
from asyncload._sources.source import Source, source_of
from asyncload._storage.base import Info

if TYPE_CHECKING:
    from asyncload._cache.store import Cache
    from asyncload._storage.router import Storage


Path = str | os.PathLike[str]

# Raised when the parsers come to find other members, so that an index which lacks some is a miss.
_RULES = 2
_MAX_SCANS = 8  # tars read at once; each holds up to 20 MB
_NOTICE_SECONDS = 10
# Members this large are stepped over: about what could be read in the time of one request.
_MAX_GAPS = {"fast": 256 << 10, "spinning": 2 << 20, "network": 8 << 20}
_COMPRESSORS = {
    b"\x1f\x8b": ("gzip", "gunzip"),
    b"BZh": ("bzip2", "bunzip2"),
    b"\xfd7zXZ": ("xz", "unxz"),
    b"\x28\xb5\x2f\xfd": ("Zstandard", "unzstd"),
    b"\x5d\x00\x00": ("LZMA", "unlzma"),
    b"\x1f\x9d": ("compress", "uncompress"),
    b"\x04\x22\x4d\x18": ("LZ4", "unlz4"),
}
_STREAMED = ("gzip", "bzip2", "xz", "Zstandard")  # by `records`

log = logging.getLogger("asyncload")


def archives(
    pattern: Path | Sequence[Path],
    *,
    cache_dir: Path | Sequence[Path] | None = None,
    storage_options: Options = None,
) -> Source:
    """The samples in tar and zip files, each as `{"__key__": stem, extension: File, ...}`.

    Args:
        pattern: A folder or glob as for `files`, or a list of such, whose archives are joined.
        cache_dir: The folder or folders to keep indexes in, since indexing a tar reads all of it.
            By default it is `$ASYNCLOAD_CACHE_DIR`.
        storage_options: Credentials and settings, as fsspec spells them.
    """
    from asyncload._cache.store import Cache
    from asyncload._storage import sync

    given = pattern if isinstance(pattern, list | tuple) else [pattern]
    patterns = [url_text("pattern", part) for part in given]
    if not patterns:
        raise ValueError(f"pattern must name at least one archive, got {pattern!r}")
    options, folders = check_options(storage_options), cache_folders(cache_dir)
    with contextlib.closing(Cache(folders, None, log.warning)) as cache:
        shards, indexes = sync.run(lambda storage: _Indexer(storage, cache).run(patterns), options)
    if not any(index.keys for index in indexes):
        raise DecodeError(
            f"there are no samples in {show(patterns[0])}: no member has a name such as 001.jpg, "
            "with a stem and an extension",
            url=redact(patterns[0]),
        )
    return source_of(archive_table(shards, indexes), options)


class _Indexer:
    """Finds the archives of some patterns, and takes each one's index from the cache or file."""

    def __init__(self, storage: "Storage", cache: "Cache") -> None:
        self._storage = storage
        self._cache = cache
        self._scans = asyncio.Semaphore(_MAX_SCANS)
        self._indexes: dict[str, ArchiveIndex] = {}

    async def run(self, patterns: list[str]) -> tuple[list[Info], list[ArchiveIndex]]:
        shards = await find_each(self._storage, patterns)
        distinct = list({info.url: info for info in shards}.values())
        progress = asyncio.create_task(self._report(distinct))
        try:
            await for_each(distinct, self._index)
        finally:
            progress.cancel()
        return shards, [self._indexes[info.url] for info in shards]

    async def _report(self, shards: list[Info]) -> None:
        advice = (
            "" if self._cache.directories else " Give archives() a cache_dir to do this only once."
        )
        total = format_size(sum(info.size for info in shards))
        while True:
            await asyncio.sleep(_NOTICE_SECONDS)
            done = len(self._indexes)
            log.warning(
                "Indexed %d of %d archives (%s in all).%s", done, len(shards), total, advice
            )
            advice = ""

    async def _index(self, info: Info) -> None:
        name = f"archive index {VERSION}.{_RULES} {self._storage.identity(info.url)}"
        # Without a version, nothing could show a kept index to be out of date.
        version = info.version and f"{info.size} {info.version}"
        cached = self._cache.get(name, version) if version else None
        index = loads(cached) if cached else None
        if index is None:
            with naming(info.url):
                index = index_of(await self._members(info))
            if version:
                self._cache.put(name, version, dumps(index))
        self._indexes[info.url] = index

    async def _members(self, info: Info) -> list[ArchiveMember]:
        remote = RemoteReader(self._storage, info)
        lead = bytes(await remote.read(0, min(BLOCK, info.size)))
        if is_header(lead):
            max_gap = _MAX_GAPS[await self._storage.disk_kind(info.url)]
            async with self._scans:
                scan = ScanReader(remote, max_gap)
                try:
                    return await tar_members(scan)
                finally:
                    await scan.close()
        if lead.startswith(MAGICS):
            return await zip_members(remote)
        for magic, (compressor, command) in _COMPRESSORS.items():
            if lead.startswith(magic):
                as_it_is = ", or read it as it is with asyncload.records()"
                raise DecodeError(
                    f"it is compressed as a whole with {compressor}, so a member cannot be read by "
                    f"range: reaching it means inflating all before it. Run `{command}` on it, "
                    f"and use the plain .tar{as_it_is * (compressor in _STREAMED)}."
                )
        if await ends_as_zip(remote):
            return await zip_members(remote)
        raise DecodeError(
            f"it is not a tar or zip file, or is truncated: it begins with {lead[:16]!r}. If other "
            "files lie beside the archives, narrow the pattern, as in *.tar"
        )
