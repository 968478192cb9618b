"""Version 1 of the on-disk format, as docs/cache.md describes it."""

import os
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128_digest

from asyncload._storage.versions import current_form, has_other_form, same_version

FORMAT = 1
ALIGNMENT = 64
HEADER = struct.Struct("<Q16sQI")  # checksum, key, payload size, version size
INDEX_ENTRY = struct.Struct(
    "<8sIIIIQ"
)  # half the key, version tag, segment, offset, head, payload size
LONGEST_HEAD = 4096
LONGEST_VERSION = LONGEST_HEAD - HEADER.size
_TAG_BITS = 0xFFFFFFFF
SEGMENT_NAME = re.compile(r"[0-9a-f]{8}\.seg")

Buffer = bytes | bytearray | memoryview
IndexEntry = tuple[bytes, int, int, int, int, int]


class CacheEntry(NamedTuple):
    """A value to be stored under a key."""

    key: bytes
    version: str
    parts: Sequence[Buffer]  # of single bytes; the payload is these, joined
    size: int


def home(folder: str) -> str:
    """The subfolder of `cache_dir` that holds the cache. Nothing outside it is touched."""
    return os.path.join(folder, f"asyncload-v{FORMAT}-{os.geteuid()}")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def file_key(identity: str, start: int, length: int | None) -> bytes:
    name = f"f{start}:{-1 if length is None else length}:{identity}"
    return xxh3_128_digest(name.encode("utf-8", "surrogatepass"))


def named_key(name: str) -> bytes:
    return xxh3_128_digest(b"n" + encode(name))


def decoded_key(label: str, item: bytes) -> bytes:
    return xxh3_128_digest(b"d" + xxh3_128_digest(encode(label)) + item)


def tag(version: str) -> int:
    """The short hash of a version that the index holds, so that most stale entries need no read."""
    return xxh3_64_intdigest(version.encode("utf-8", "surrogatepass")) & _TAG_BITS


def stored_version(version: str) -> bytes:
    """A version as a record holds it: its text, or a digest if the text does not fit the head."""
    text = encode(version)
    if len(text) <= LONGEST_VERSION:
        return text
    return b"\0digest " + xxh3_128_digest(encode(current_form(version))).hex().encode()


def matches(wanted: str | None, found: str) -> bool:
    """Whether a record's version is the one that is wanted. `None` wants any."""
    return wanted is None or same_version(wanted, found) or stored_version(wanted) == encode(found)


def may_have_other_tag(version: str) -> bool:
    """Whether a record can match this version although their tags differ."""
    return has_other_form(version) or len(encode(version)) > LONGEST_VERSION


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def record_sizes(entries: Sequence[CacheEntry], versions: Sequence[bytes]) -> list[int]:
    """The room that each takes in a segment, given their encoded versions."""
    spare, mask = ALIGNMENT - 1, -ALIGNMENT
    return [
        (HEADER.size + len(version) + spare & mask) + (entry.size + spare & mask)
        for entry, version in zip(entries, versions, strict=True)
    ]


def head_and_tag(entry: CacheEntry, version: bytes) -> tuple[bytes, int]:
    """Build the head that precedes the payload, and the index's tag for the version.

    The head's checksum binds the payload to the key and the version.
    """
    if len(entry.parts) == 1:
        digest = xxh3_64_intdigest(entry.parts[0])
    else:
        hasher = xxh3_64()
        for part in entry.parts:
            hasher.update(part)
        digest = hasher.intdigest()
    rest = HEADER.pack(0, entry.key, entry.size, len(version))[8:] + version
    rest += bytes(-(len(rest) + 8) % ALIGNMENT)
    head = xxh3_64_intdigest(rest, digest).to_bytes(8, "little") + rest
    return head, xxh3_64_intdigest(version) & _TAG_BITS


def version_in(head: Buffer, key: bytes, payload: Buffer | None) -> str | None:
    """The record's version, or `None` unless it is this key's, and whole if `payload` is given."""
    _, found, _, length = HEADER.unpack_from(head)
    if found != key:
        return None
    if payload is not None and not checksum_holds(head, xxh3_64_intdigest(payload)):
        return None
    try:
        return str(head[HEADER.size : HEADER.size + length], "utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return None


def checksum_holds(head: Buffer, payload_digest: int) -> bool:
    return int.from_bytes(head[:8], "little") == xxh3_64_intdigest(head[8:], payload_digest)


def index_entries_in(fd: int, segment: int) -> Iterator[IndexEntry]:
    """Walk a segment's headers, up to the first that is unwritten or makes no sense."""
    offset, end = 0, os.fstat(fd).st_size
    while offset < 2**32 and len(data := os.pread(fd, LONGEST_HEAD, offset)) >= ALIGNMENT:
        _, key, size, length = HEADER.unpack_from(data)
        head = aligned(HEADER.size + length)
        version = version_in(data, key, None)
        if version is None or not any(key) or head > len(data) or offset + head + size > end:
            return
        yield key[:8], tag(version), segment, offset, head, size
        offset += head + aligned(size)
