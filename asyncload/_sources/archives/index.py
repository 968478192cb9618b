"""One archive's samples as arrays, and the form in which the cache keeps them."""

import json
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncload._errors import DecodeError
from asyncload._sources.listing import is_junk

# What a parser finds in an archive.

PLAIN = -1  # as in tar: the range is the contents. Zip's own methods follow.
STORED = 0
DEFLATED = 8


class ArchiveMember(NamedTuple):
    """A file in an archive. In a zip, the range begins at the member's local header."""

    name: str
    start: int
    length: int
    method: int = PLAIN
    packed: int = 0  # bytes of data in the range
    size: int = 0  # bytes once inflated
    crc: int = 0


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


def _runs(members: list[ArchiveMember]) -> list[tuple[str, dict[str, ArchiveMember]]]:
    runs: list[tuple[str, dict[str, ArchiveMember]]] = []
    for member in members:
        folder, slash, name = member.name.rpartition("/")
        stem, dot, extension = name.partition(".")
        if not (stem and dot) or _METADATA.match(member.name):
            continue
        if is_junk(member.name, hidden=False):
            continue
        key, extension = folder + slash + stem, extension.lower()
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
