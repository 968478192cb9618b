"""`archives`: finding the shards, and indexing those that the cache does not know."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from asyncload._arguments import check_options
from asyncload._cache.store import Cache, cache_folders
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
from asyncload._sources.compression import codec_of
from asyncload._sources.file import url_text
from asyncload._sources.listing import Options, find, for_each
from asyncload._sources.reader import ArchiveMember, KeptIndexes, RemoteReader, ScanReader
from asyncload._sources.source import Source, source_of
from asyncload._storage.base import Info

if TYPE_CHECKING:
    from asyncload._storage.router import Storage


Path = str | os.PathLike[str]

# Raised when the parsers come to find other members, so that an index which lacks some is a miss.
_RULES = 2
_MAX_SCANS = 8  # tars read at once; each holds up to 20 MB
# Members this large are stepped over: about what could be read in the time of one request.
_MAX_GAPS = {"fast": 256 << 10, "spinning": 2 << 20, "network": 8 << 20}

log = logging.getLogger("asyncload")


def archives(
    pattern: Path | Sequence[Path],
    *,
    cache_dir: Path | Sequence[Path] | None = None,
    storage_options: Options = None,
) -> Source:
    """The samples in tar and zip files, each as `{"__key__": stem, extension: File, ...}`.

    It reads ustar, GNU and pax tars, also when `cat` joined them, and stored or deflated zips, also
    zip64. Zip members are inflated and checked against their checksums before `decode`. Sparse tar
    members, and encrypted, split or joined zips, are refused. Indexing a tar skips members of over
    8 MiB on a network, 2 MiB on a spinning disk and 256 KiB on an SSD.

    Members are grouped as by WebDataset: `a/1.seg.PNG` is `"seg.png"` of the sample `a/1`. Names
    with no extension and `__metadata__` entries are left out. These things differ from WebDataset:

    - There is no `"__url__"`. Each member's `File` has `.url`.
    - A sample's members need not be adjacent.
    - A link in a tar is read as the file that it points to. A link to a folder or out of the
      archive is refused, as is a symbolic link in a zip.
    - Hidden files and junk files such as `__MACOSX/` are left out.

    Args:
        pattern: A folder or glob as for `files`, or a list of such, whose archives are joined.
        cache_dir: The folder or folders to keep indexes in, since indexing a tar reads all of it.
            By default it is `$ASYNCLOAD_CACHE_DIR`.
        storage_options: Credentials and settings, as fsspec spells them.
    """
    from asyncload._storage import sync

    given = pattern if isinstance(pattern, list | tuple) else [pattern]
    patterns = [url_text("pattern", part) for part in given]
    if not patterns:
        raise ValueError(f"pattern must name at least one archive, got {pattern!r}")
    options, folders = check_options(storage_options), cache_folders(cache_dir)
    with contextlib.closing(Cache(folders, None, log.warning)) as cache:
        shards, indexes = sync.run(lambda storage: _index_all(storage, cache, patterns), options)
    if not any(index.keys for index in indexes):
        raise DecodeError(
            f"there are no samples in {show(patterns[0])}: no member has a name such as 001.jpg, "
            "with a stem and an extension",
            url=redact(patterns[0]),
        )
    return source_of(archive_table(shards, indexes), options)


async def _index_all(
    storage: "Storage", cache: Cache, patterns: list[str]
) -> tuple[list[Info], list[ArchiveIndex]]:
    """The archives that some patterns name, and the index of each."""
    found = await for_each(patterns, lambda pattern: find(storage, pattern))
    shards = [info for infos in found for info in infos]
    distinct = list({info.url: info for info in shards}.values())
    indexes, scans = KeptIndexes(cache, "archives", loads, dumps), asyncio.Semaphore(_MAX_SCANS)
    for info in distinct:
        indexes.recall(info, f"archive index {VERSION}.{_RULES} {storage.identity(info.url)}")

    async def index_one(info: Info) -> ArchiveIndex:
        return index_of(await _members(storage, info, scans))

    await indexes.make(indexes.missing(distinct), index_one)
    return shards, [indexes.by_url[info.url] for info in shards]


async def _members(storage: "Storage", info: Info, scans: asyncio.Semaphore) -> list[ArchiveMember]:
    remote = RemoteReader(storage, info)
    lead = bytes(await remote.read(0, min(BLOCK, info.size)))
    if is_header(lead):
        max_gap = _MAX_GAPS[await storage.disk_kind(info.url)]
        async with scans, ScanReader(remote, max_gap) as scan:
            return await tar_members(scan)
    if lead.startswith(MAGICS):
        return await zip_members(remote)
    if codec := codec_of(lead):
        as_it_is = ", or read it as it is with asyncload.records()" if codec.pieces else ""
        raise DecodeError(
            f"it is compressed as a whole with {codec.name}, so a member cannot be read by "
            f"range: reaching it means inflating all before it. Run `{codec.command}` on it, "
            f"and use the plain .tar{as_it_is}."
        )
    if await ends_as_zip(remote):
        return await zip_members(remote)
    raise DecodeError(
        f"it is not a tar or zip file, or is truncated: it begins with {lead[:16]!r}. If other "
        "files lie beside the archives, narrow the pattern, as in *.tar"
    )
