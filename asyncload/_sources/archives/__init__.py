"""`archives`: finding the shards, and indexing those that the cache does not know."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from asyncload._arguments import check_options, format_size
from asyncload._cache.store import cache_folders
from asyncload._errors import DecodeError, redact, show
from asyncload._sources.archives.index import (
    PLAIN,
    VERSION,
    ArchiveIndex,
    ArchiveMember,
    dumps,
    index_of,
    loads,
)
from asyncload._sources.archives.tar import BLOCK, is_header, tar_members
from asyncload._sources.archives.zip import MAGICS, ends_as_zip, open_member, unpack, zip_members
from asyncload._sources.file import File, file_of, url_text
from asyncload._sources.listing import Options, find_each, for_each
from asyncload._sources.reader import RemoteReader, ScanReader, naming
from asyncload._sources.source import Source, source_of
from asyncload._sources.storable import Rebuilt
from asyncload._sources.strings import Hasher, Strings, digest, offsets_of, scalars
from asyncload._sources.table import EpochKey, Span, SpanTable, Table
from asyncload._storage.base import Info

if TYPE_CHECKING:
    from asyncload._cache.store import Cache
    from asyncload._storage.router import Storage


# The samples of many archives as items.

Shard = tuple[str, int, str | None, str | None]  # url, size, listed, if_match

_RANGE_FIELDS = ("extension", "start", "length")
_ZIP_FIELDS = ("method", "packed", "size", "crc")


class _Zipped(File):
    """The byte range of a zip's member, which `decode` gets inflated and checked."""

    __slots__ = ("_packing",)

    def __init__(self, span: Span, packing: list[int]) -> None:
        self._set_span(span)
        self._packing = packing

    def _convert(self, data: bytes) -> bytes:
        return bytes(unpack(data, *self._packing))

    def _convert_lazily(self, stream: Any) -> Any:
        return open_member(stream, *self._packing)


class ArchiveTable(Rebuilt, Table):
    """The samples of many archives.

    Sample `i` is in `shards[homes[i]]`, and has the members `firsts[i]` up to `firsts[i + 1]`.

    `members` has an array for each field of an index's records, less the zip ones if all are tars.
    """

    kind = "archives"

    def __init__(
        self,
        shards: list[Shard],
        keys: Strings,
        extensions: list[str],
        homes: NDArray[Any],
        firsts: NDArray[Any],
        members: dict[str, NDArray[Any]],
    ) -> None:
        self._shards, self._keys, self._extensions = shards, keys, extensions
        self._arrays: dict[str, Any] = {"homes": homes, "firsts": firsts, "members": members}
        self._shard_numbers, self._firsts = scalars(homes), scalars(firsts)
        self._extension, self._start, self._length = (scalars(members[f]) for f in _RANGE_FIELDS)
        self._zip = [scalars(members[field]) for field in _ZIP_FIELDS if field in members]

    def state(self) -> dict[str, Any]:
        fields = {"shards": self._shards, "keys": self._keys, "extensions": self._extensions}
        return fields | self._arrays

    def __len__(self) -> int:
        return len(self._keys)

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        sample: dict[str, Any] = {"__key__": self._keys[index]}
        for (extension, packing), span in zip(self._parts(index), self._spans(index), strict=True):
            sample[extension] = file_of(span) if packing is None else _Zipped(span, packing)
        return sample

    def filled(self, index: int, epoch_key: EpochKey, payloads: Sequence[bytes]) -> Any:
        sample: dict[str, Any] = {"__key__": self._keys[index]}
        for (extension, packing), data in zip(self._parts(index), payloads, strict=True):
            sample[extension] = data if packing is None else bytes(unpack(data, *packing))
        return sample

    def _parts(self, index: int) -> Iterator[tuple[str, list[int] | None]]:
        for member in range(self._firsts[index], self._firsts[index + 1]):
            zipped = self._zip and self._zip[0][member] != PLAIN
            packing = [field[member] for field in self._zip] if zipped else None
            yield self._extensions[self._extension[member]], packing

    def span_table(self) -> SpanTable:
        return self

    def spans(self, indices: Sequence[int], epoch_key: EpochKey) -> list[Sequence[Span]]:
        return [self._spans(index) for index in indices]

    def _spans(self, index: int) -> list[Span]:
        url, size, listed, if_match = self._shards[self._shard_numbers[index]]
        return [
            (url, self._start[member], self._length[member], size, listed, if_match)
            for member in range(self._firsts[index], self._firsts[index + 1])
        ]

    def fingerprint(self) -> str:
        hasher = Hasher()
        digest(hasher, self.kind, [redact(shard[0]) for shard in self._shards], self._extensions)
        digest(hasher, self._arrays["homes"], self._arrays["firsts"])
        self._keys.digest(hasher)
        return hasher.hexdigest()

    def unlisted(self) -> Table:
        shards = [(url, size, None, if_match) for url, size, _, if_match in self._shards]
        table: Table = self.replace(shards=shards)
        return table


def archive_table(shards: list[Info], indexes: list[ArchiveIndex]) -> ArchiveTable:
    numbers: dict[str, int] = {}
    renumbered = []
    for index in indexes:
        shared = [numbers.setdefault(extension, len(numbers)) for extension in index.extensions]
        renumbered.append(np.array(shared, np.uint32)[index.records["extension"]])
    zipped = any((index.records["method"] != PLAIN).any() for index in indexes)
    members = {"extension": np.concatenate(renumbered)}
    for field in _RANGE_FIELDS[1:] + (_ZIP_FIELDS if zipped else ()):
        members[field] = np.concatenate([index.records[field] for index in indexes])
    return ArchiveTable(
        [(info.url, info.size, info.version, info.version) for info in shards],
        Strings.of([key for index in indexes for key in index.keys]),
        list(numbers),
        np.repeat(np.arange(len(shards), dtype=np.uint32), [len(index.keys) for index in indexes]),
        offsets_of(np.concatenate([index.counts for index in indexes])),
        members,
    )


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
