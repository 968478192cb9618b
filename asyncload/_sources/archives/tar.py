"""Tar files: v7, ustar, GNU and pax.

`tarfile` wants a blocking file and builds a large object for each member; this walks the headers
over a `Reader`.
"""

import posixpath
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from asyncload._errors import DecodeError
from asyncload._sources.listing import is_junk
from asyncload._sources.reader import (
    ArchiveMember,
    Reader,
    check_inflated,
    check_limit,
    check_range,
)

BLOCK = 512
MAX_EXTENDED = 16 << 20  # a pax header or GNU long name

_ZEROS = bytes(BLOCK)
_MAX_PADDING = 16 << 20  # over any blocking factor in use
_MAX_LINKS = 40  # in a chain, as on Linux
_REGULAR = b"0\x007"
_EXTENDED = b"xXgLK"
_WITHOUT_DATA = b"123456"  # links, devices, folders and pipes
_HARD_LINK, _SYMLINK, _SPARSE, _CONTINUED = b"12SM"


class BrokenLink(DecodeError):
    """A link's target is not among the members that were parsed with it."""

    def __init__(self, member: str, fault: str) -> None:
        super().__init__(f"member {member!r} {fault}")
        self.member = member


def is_header(block: bytes) -> bool:
    """Whether this can begin a tar file."""
    return len(block) == BLOCK and (block == _ZEROS or _checksum_holds(block))


async def tar_members(reader: Reader) -> list[ArchiveMember]:
    """The regular files and the links to them, in order, through tars that `cat` has joined."""
    members: list[ArchiveMember] = []
    at = 0
    while True:
        found, at = await _one_archive(reader, at)
        members += found
        if (at := await _next_archive(reader, at)) == reader.size:
            return members


def raw_members(file: IO[bytes], at: int) -> Iterator[tuple[str | None, bytes]]:
    """The name and all the bytes of each member of a tar that is read in order, from byte `at` on.

    It only finds where members end. Padding, folders and the like have no name.
    """
    parts: list[bytes] = []
    fields: dict[str, str] = {}
    end = at  # of the latest member
    while header := file.read(BLOCK):
        if not header.strip(b"\0"):
            if at - end >= _MAX_PADDING:
                raise DecodeError(
                    f"the archive ends at byte {end:,}, and more zeros follow than padding would "
                    "have, so it may be damaged or partly downloaded"
                )
            yield None, header
            at += len(header)
            continue
        if not is_header(header):
            raise DecodeError(
                f"it is truncated or malformed: there is no tar header at byte {at:,}"
            )
        kind, size = header[156], _number(header[124:136])
        if kind in _EXTENDED:
            check_limit("an extended header", size, MAX_EXTENDED)
        else:
            size = 0 if kind in _WITHOUT_DATA else _pax_size(fields, size)
            check_inflated(f"the member at byte {at:,}", size)
        body = file.read(size + -size % BLOCK)
        check_range(at + BLOCK + len(body), at + BLOCK, size)
        parts += header, body
        at = end = at + BLOCK + len(body)
        if kind not in _EXTENDED:
            name = fields.get("path") or _name(header)
            yield name if kind in _REGULAR + b"12" else None, b"".join(parts)
            parts, fields = [], {}
        elif kind != ord("g"):
            fields |= _extended(kind, body[:size])
    _check_last_header(parts[-2][156] if parts else 0, end)


def _check_last_header(kind: int, at: int) -> None:
    if kind in _EXTENDED and kind != ord("g"):
        raise DecodeError(f"it is truncated: it stops at byte {at:,}, within a member's headers")


class _Symlink(NamedTuple):
    """A symbolic link, whose target may come later in the archive."""

    name: str
    target: str


_Entry = ArchiveMember | _Symlink | None  # None for a folder, a device or a pipe


async def _one_archive(reader: Reader, at: int) -> tuple[list[ArchiveMember], int]:
    """The members from this header up to the next block of zeros, and where that block is."""
    entries: list[ArchiveMember | _Symlink] = []
    by_name: dict[str, _Entry] = {}
    shared: dict[str, str] = {}  # pax fields for all later members
    fields: dict[str, str] = {}  # and for the next one
    kind = 0
    while (header := bytes(await reader.read(at, BLOCK))) != _ZEROS:
        if not _checksum_holds(header):
            raise DecodeError(f"it is malformed: there is no tar header at byte {at:,}")
        kind, size = header[156], _number(header[124:136])
        at += BLOCK
        if kind in _EXTENDED:
            check_limit("an extended header", size, MAX_EXTENDED)
            found = _extended(kind, bytes(await reader.read(at, size)))
            (shared if kind == ord("g") else fields).update(found)
        else:
            fields = shared | fields
            name = fields.get("path") or _name(header)
            if fields:
                size = _pax_size(fields, size)
            if kind in (_SPARSE, _CONTINUED) or "sparse" in fields:
                raise DecodeError(
                    f"member {name!r} is not stored in one piece. Repack it without --sparse or "
                    "--multi-volume."
                )
            if kind in _WITHOUT_DATA:
                size = 0
            check_range(reader.size, at, size)
            entry: _Entry = None
            if kind in _REGULAR and not name.endswith("/"):
                entry = ArchiveMember(name, at, size)
            elif kind == _SYMLINK:
                entry = _Symlink(name, _target(header, fields))
            elif kind == _HARD_LINK:
                target = _target(header, fields)
                if _plain_path(target) not in by_name:
                    raise BrokenLink(name, f"links to {target!r}, which it lacks")
                original = by_name[_plain_path(target)]
                entry = original and original._replace(name=name)
            by_name[_plain_path(name)] = entry
            if entry:
                entries.append(entry)
            fields = {}
        at += size + -size % BLOCK
    _check_last_header(kind, at)
    return [
        _followed(entry, by_name) if isinstance(entry, _Symlink) else entry
        for entry in entries
        if not (isinstance(entry, _Symlink) and is_junk(entry.name))
    ], at


def _followed(link: _Symlink, by_name: dict[str, _Entry]) -> ArchiveMember:
    """The file that a link leads to, under the link's name."""
    entry: _Entry = link
    for _ in range(_MAX_LINKS):
        if isinstance(entry, _Symlink):
            folder = posixpath.dirname(_plain_path(entry.name))
            entry = by_name.get(posixpath.normpath(posixpath.join(folder, entry.target)))
        if isinstance(entry, ArchiveMember):
            return entry._replace(name=link.name)
    raise BrokenLink(
        link.name,
        f"is a symbolic link to {link.target!r}, which is not a file in the archive. Pack it again "
        "with `tar -h` to store what links point to, or without the link.",
    )


async def _next_archive(reader: Reader, end: int) -> int:
    """Step over the zeros that end an archive, to the next one or the end of the file."""
    at = end
    while at < reader.size and at - end <= _MAX_PADDING:
        data = bytes(await reader.read(at, min(64 << 10, reader.size - at)))
        rest = len(data.lstrip(b"\0"))
        at += len(data) - rest
        if rest:
            at -= at % BLOCK
            if is_header(bytes(await reader.read(at, min(BLOCK, reader.size - at)))):
                return at
            break
    if at == reader.size:
        return at
    raise DecodeError(
        f"the archive ends at byte {end:,}, and the {reader.size - end:,} bytes from there are "
        "neither padding nor another tar, so it may be damaged or partly downloaded. If it is "
        f"whole, cut them off with `truncate -s {end + 2 * BLOCK}`."
    )


def _target(header: bytes, fields: dict[str, str]) -> str:
    return fields.get("linkpath") or _text(header[157:257])


def _plain_path(name: str) -> str:
    """A name as it would be extracted, since a link may spell its target as `./a` or `/a`."""
    return posixpath.normpath(name).lstrip("/")


def _checksum_holds(header: bytes) -> bool:
    try:
        stated = _number(header[148:156])
    except DecodeError:
        return False
    # The low half of an Adler-32 is one more than the sum of the bytes, for up to 256 of them.
    halves = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF)
    total = halves - 2 - sum(header[148:156]) + 8 * ord(" ")
    # Some old writers summed signed bytes.
    return stated == total or stated == total - 256 * sum(byte > 127 for byte in header)


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip()
    if digits.strip(b"01234567"):
        raise DecodeError(f"it is malformed: a tar header has {field!r} for a number")
    return int(digits or b"0", 8)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def _name(header: bytes) -> str:
    name = _text(header[:100])
    if header[345] and header[257:263] == b"ustar\0":
        return f"{_text(header[345:500])}/{name}"
    return name


def _extended(kind: int, body: bytes) -> dict[str, str]:
    """The fields that bear on names and places. Pax records are `LENGTH KEY=VALUE\\n`."""
    if kind in b"LK":
        return {"path" if kind == ord("L") else "linkpath": _text(body)}
    fields = {}
    at = 0
    while at < len(body) and body[at]:
        digits = body[at : at + 20].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        key, equals, value = body[at + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(body) or not value.endswith(b"\n"):
            raise DecodeError("it is malformed: a pax header cannot be parsed")
        if key in (b"path", b"linkpath", b"size"):
            fields[key.decode()] = _text(value[:-1])
        elif key.startswith(b"GNU.sparse."):
            fields["sparse"] = "yes"
        at = end
    return fields


def _pax_size(fields: dict[str, str], size: int) -> int:
    text = fields.get("size") or str(size)
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise DecodeError(f"it is malformed: a pax header has {text[:20]!r} for a size")
    return int(text)
