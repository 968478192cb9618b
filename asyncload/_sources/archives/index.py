"""Where the samples are: one archive's index, as the cache keeps it, and the table of many."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncload._errors import DecodeError, redact
from asyncload._sources.archives.zip import open_member, unpack
from asyncload._sources.file import File, file_of
from asyncload._sources.listing import is_junk
from asyncload._sources.reader import PLAIN, ArchiveMember
from asyncload._sources.storable import Rebuilt
from asyncload._sources.strings import Hasher, Strings, digest, offsets_of, scalars
from asyncload._sources.table import EpochKey, Span, SpanTable, Table
from asyncload._storage.base import Info

VERSION = 1

# `extension` is a position in the index's list. The other fields are those of `ArchiveMember`.
RECORD = np.dtype(
    [
        ("extension", "<u4"),
        ("start", "<i8"),
        ("length", "<i8"),
        ("method", "i1"),
        ("packed", "<i8"),
        ("size", "<i8"),
        ("crc", "<u4"),
    ]
)
_COUNT = np.dtype("<u4")
_METADATA = re.compile(r"__[^/]*__(?:\Z|/)")
_RANGE_FIELDS = ("extension", "start", "length")
_ZIP_FIELDS = ("method", "packed", "size", "crc")

Shard = tuple[str, int, str | None, str | None]  # url, size, listed, if_match


class ArchiveIndex(NamedTuple):
    """One archive's samples, and where their members are."""

    keys: list[str]
    extensions: list[str]
    counts: NDArray[Any]  # of members in each sample
    records: NDArray[Any]  # for each member, a sample's being together


def index_of(members: list[ArchiveMember]) -> ArchiveIndex:
    """Group members into samples as WebDataset does, by the path up to the name's first dot.

    `tar` and `zip` often leave a sample's members apart, so a later run of the same key joins the
    earlier one, unless they share an extension.
    """
    samples: list[tuple[str, dict[str, ArchiveMember]]] = []
    latest: dict[str, dict[str, ArchiveMember]] = {}
    for key, run in _runs(members):
        if key in latest and latest[key].keys().isdisjoint(run):
            latest[key].update(run)
        else:
            latest[key] = run
            samples.append((key, run))
    numbers: dict[str, int] = {}
    records = [
        (numbers.setdefault(extension, len(numbers)), *member[1:])
        for _, sample in samples
        for extension, member in sample.items()
    ]
    counts = np.array([len(sample) for _, sample in samples], _COUNT)
    return ArchiveIndex(
        [key for key, _ in samples], list(numbers), counts, np.array(records, RECORD)
    )


def part_of_sample(member: str) -> tuple[str, str] | None:
    """A member's key and extension, unless it is part of no sample."""
    folder, slash, name = member.rpartition("/")
    stem, dot, extension = name.partition(".")
    if not (stem and dot) or _METADATA.match(member) or is_junk(member, hidden=False):
        return None
    return folder + slash + stem, extension.lower()


def _runs(members: list[ArchiveMember]) -> list[tuple[str, dict[str, ArchiveMember]]]:
    runs: list[tuple[str, dict[str, ArchiveMember]]] = []
    for member in members:
        if not (part := part_of_sample(member.name)):
            continue
        key, extension = part
        if not runs or runs[-1][0] != key:
            runs.append((key, {}))
        if extension in runs[-1][1] or extension == "__key__":
            raise DecodeError(f"member {member.name!r} clashes with another part of its sample")
        runs[-1][1][extension] = member
    return runs


def dumps(index: ArchiveIndex) -> bytes:
    """The cached form of an index: a line of JSON, then the two arrays."""
    head = {"version": VERSION, "keys": index.keys, "extensions": index.extensions}
    return json.dumps(head).encode() + b"\n" + index.counts.tobytes() + index.records.tobytes()


def loads(data: bytes) -> ArchiveIndex | None:
    """Read what `dumps` wrote. Anything else gives `None`, and the archive is indexed again."""
    line, _, body = data.partition(b"\n")
    try:
        head = json.loads(line)
        if head["version"] != VERSION:
            return None
        counts = np.frombuffer(body, _COUNT, len(head["keys"]))
        records = np.frombuffer(body[counts.nbytes :], RECORD)
        index = ArchiveIndex(head["keys"], head["extensions"], counts, records)
    except (ValueError, TypeError, KeyError):
        return None
    return index if counts.sum() == len(records) else None


# The samples of many archives as items


class _Zipped(File):
    """The byte range of a zip's member, which `decode` gets inflated and checked."""

    __module__ = (
        "asyncload._sources.archives.table"  # in the keys of decoded entries: see `_migrations`
    )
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
        self.shards, self.keys, self.extensions = shards, keys, extensions
        self.homes, self.firsts, self.members = homes, firsts, members
        self._shard_numbers, self._firsts = scalars(homes), scalars(firsts)
        self._extension, self._start, self._length = (scalars(members[f]) for f in _RANGE_FIELDS)
        self._zip = [scalars(members[field]) for field in _ZIP_FIELDS if field in members]

    def __len__(self) -> int:
        return len(self.keys)

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        sample: dict[str, Any] = {"__key__": self.keys[index]}
        for (extension, packing), span in zip(self._parts(index), self._spans(index), strict=True):
            sample[extension] = file_of(span) if packing is None else _Zipped(span, packing)
        return sample

    def filled(self, index: int, epoch_key: EpochKey, payloads: Sequence[bytes]) -> Any:
        sample: dict[str, Any] = {"__key__": self.keys[index]}
        for (extension, packing), data in zip(self._parts(index), payloads, strict=True):
            sample[extension] = data if packing is None else bytes(unpack(data, *packing))
        return sample

    def _parts(self, index: int) -> Iterator[tuple[str, list[int] | None]]:
        for member in range(self._firsts[index], self._firsts[index + 1]):
            zipped = self._zip and self._zip[0][member] != PLAIN
            packing = [field[member] for field in self._zip] if zipped else None
            yield self.extensions[self._extension[member]], packing

    def span_table(self) -> SpanTable:
        return self

    def spans(self, indices: Sequence[int], epoch_key: EpochKey) -> list[Sequence[Span]]:
        return [self._spans(index) for index in indices]

    def _spans(self, index: int) -> list[Span]:
        url, size, listed, if_match = self.shards[self._shard_numbers[index]]
        return [
            (url, self._start[member], self._length[member], size, listed, if_match)
            for member in range(self._firsts[index], self._firsts[index + 1])
        ]

    def fingerprint(self) -> str:
        hasher = Hasher()
        digest(hasher, self.kind, [redact(url) for url, *_ in self.shards], self.extensions)
        digest(hasher, self.homes, self.firsts)
        self.keys.digest(hasher)
        return hasher.hexdigest()

    def unlisted(self) -> Table:
        shards = [(url, size, None, if_match) for url, size, _, if_match in self.shards]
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
