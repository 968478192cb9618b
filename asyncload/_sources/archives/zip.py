"""Zip files, from the central directory alone.

Where a member's data begins is written only in its local header. Rather than visit each, a
member's range takes in that header, and `unpack` steps over it when the bytes arrive.
"""

import bisect
import io
import struct
from collections.abc import Iterator
from typing import Any

import deflate

from asyncload._errors import DecodeError
from asyncload._sources.listing import is_junk
from asyncload._sources.reader import (
    DEFLATED,
    STORED,
    ArchiveMember,
    Reader,
    check_inflated,
    check_limit,
    check_range,
)

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
MAX_DIRECTORY = 2 << 30  # about twenty million members

_END = struct.Struct("<4sHHHHIIH")
_LOCATOR = struct.Struct("<4sIQI")
_END64 = struct.Struct("<4s12xIIQQQQ")
_ENTRY = struct.Struct("<4sxBxxHH4xIIIHHH4xII")
_LOCAL = struct.Struct("<4s22xHH")
_END64_MAGIC, _ENTRY_MAGIC = b"PK\x06\x06", b"PK\x01\x02"
_LONGEST_FIELD = 0xFFFF
_IN_ZIP64 = 0xFFFFFFFF
_ENCRYPTED, _UTF8 = 0x1, 0x800
_UNIX, _SYMLINK = 3, 0o12
_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "xz"}

_MAX_RATIO = 1032  # deflate's own bound: 258 bytes from two bits


async def zip_members(reader: Reader) -> list[ArchiveMember]:
    """The regular files, in the directory's order."""
    count, start, length, prefix = await _find_directory(reader)
    check_limit("its directory", length, MAX_DIRECTORY)
    try:
        entries = list(_entries(bytes(await reader.read(start, length))))
    except (struct.error, UnicodeDecodeError) as error:
        raise DecodeError(f"its zip directory is malformed: {error}") from error
    if prefix:
        entries = [(m._replace(start=m.start + prefix), regular) for m, regular in entries]
    # Some writers let the 16-bit count wrap.
    if count not in (len(entries), len(entries) & 0xFFFF):
        raise DecodeError(f"its zip directory has {len(entries)} entries but promises {count}")
    bounds = sorted({start, *(member.start for member, _ in entries)})
    members = []
    for member, regular in entries:
        if regular:
            end = bounds[bisect.bisect_right(bounds, member.start)] if member.start < start else 0
            min_length = _LOCAL.size + member.packed
            if end - member.start < min_length or end > start:
                raise DecodeError(f"it is malformed: member {member.name!r} overruns its place")
            length = min(end - member.start, min_length + 2 * _LONGEST_FIELD)
            members.append(member._replace(length=length))
    return members


async def ends_as_zip(reader: Reader) -> bool:
    """Whether the file has a zip's end record, as one does that follows a script or program."""
    return (await _find_end(reader))[1] >= 0


async def _find_end(reader: Reader) -> tuple[bytes, int]:
    """The last bytes of the file, and where in them the end record is, or -1."""
    before = _END64.size + _LOCATOR.size
    for reach in (4096, _LONGEST_FIELD + _END.size + before):
        first = max(0, reader.size - reach)
        tail = bytes(await reader.read(first, reader.size - first))
        if (at := _end_record(tail)) >= (before if first else 0):
            break
    return tail, at


async def _find_directory(reader: Reader) -> tuple[int, int, int, int]:
    """The directory's number of entries, start and length, and the bytes before the zip proper."""
    tail, at = await _find_end(reader)
    if at < 0:
        raise DecodeError("it is truncated: a zip file ends in a directory, and this has none")
    _, disk, _, _, count, length, start, _ = _END.unpack_from(tail, at)
    end = reader.size - len(tail) + at
    if at >= _LOCATOR.size and tail.startswith(b"PK\x06\x07", at - _LOCATOR.size):
        # The stated place is wrong if something was put before the zip.
        stated = _LOCATOR.unpack_from(tail, at - _LOCATOR.size)[2]
        usual = at - _LOCATOR.size - _END64.size
        end = end - at + usual if usual >= 0 and tail.startswith(_END64_MAGIC, usual) else stated
        magic, disk, _, _, count, length, start = _END64.unpack(await reader.read(end, _END64.size))
        if magic != _END64_MAGIC:
            raise DecodeError("its zip64 directory is malformed")
    if disk:
        raise DecodeError("it is one part of a split zip. Join them: zip -s 0 IN.zip --out ALL.zip")
    prefix = end - length - start
    moved = prefix > 0 and await reader.read(start + prefix, 4) == _ENTRY_MAGIC
    if moved and await reader.read(0, 4) == MAGICS[0]:
        raise DecodeError(
            "it is several zips one after another, as `cat` or repeated saves to one open file "
            "leave them. Keep each in a file of its own."
        )
    if prefix <= 0 or await reader.read(start, 4) == _ENTRY_MAGIC:
        prefix = 0
    return count, start + prefix, length, prefix


def _end_record(tail: bytes) -> int:
    """Where the last record begins whose comment fits in the file, or -1."""
    at = len(tail)
    while (at := tail.rfind(b"PK\x05\x06", 0, at)) >= 0:
        room = len(tail) - at - _END.size
        if room >= 0 and _END.unpack_from(tail, at)[-1] <= room:
            break
    return at


def _entries(directory: bytes) -> Iterator[tuple[ArchiveMember, bool]]:
    """Each entry, and whether it is a regular file."""
    at = 0
    while at < len(directory):
        magic, system, flags, method, crc, packed, size, *lengths, mode, start = _ENTRY.unpack_from(
            directory, at
        )
        if magic != _ENTRY_MAGIC:
            raise DecodeError("its zip directory is malformed")
        extra = at + _ENTRY.size + lengths[0]
        name = _name(directory[at + _ENTRY.size : extra], flags)
        at = extra + lengths[1] + lengths[2]
        if _IN_ZIP64 in (size, packed, start):
            size, packed, start = _widen(directory[extra : extra + lengths[1]], size, packed, start)
        is_link = (system, mode >> 28) == (_UNIX, _SYMLINK)
        if is_link and not is_junk(name):
            raise DecodeError(
                f"member {name!r} is a symbolic link. Repack the zip without `-y`, to store what "
                "links point to."
            )
        regular = not (is_link or name.endswith("/"))
        if regular:
            _check_readable(name, flags, method, packed, size)
        yield ArchiveMember(name, start, 0, method, packed, size, crc), regular


def _name(raw: bytes, flags: int) -> str:
    """Decode a member's name as UTF-8 if it can be, and otherwise as code page 437.

    Unix tools write UTF-8 without saying so, and code page 437 text is rarely valid UTF-8.
    """
    try:
        return raw.decode()
    except UnicodeDecodeError:
        if flags & _UTF8:
            raise
        return raw.decode("cp437")


def _widen(extra: bytes, *fields: int) -> list[int]:
    at = 0
    while (header := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + header[1]
    wide = iter(struct.unpack_from(f"<{fields.count(_IN_ZIP64)}Q", extra, at + 4))
    return [next(wide) if field == _IN_ZIP64 else field for field in fields]


def _check_readable(name: str, flags: int, method: int, packed: int, size: int) -> None:
    if flags & _ENCRYPTED:
        raise DecodeError(f"member {name!r} is encrypted. Repack the zip without a password.")
    if method == DEFLATED:
        check_inflated(f"member {name!r}", size)
    elif method != STORED:
        raise DecodeError(
            f"member {name!r} is compressed with {_METHODS.get(method, f'method {method}')}. "
            "Repack the zip with its members stored or deflated."
        )
    elif packed != size:
        raise DecodeError(f"it is malformed: stored member {name!r} has two sizes")


def _data_offset(header: bytes | memoryview) -> int:
    if len(header) < _LOCAL.size or header[:4] != MAGICS[0]:
        raise DecodeError("the zip is malformed: a member is not where the directory says")
    _, name, extra = _LOCAL.unpack_from(header)
    return int(_LOCAL.size + name + extra)


async def data_start(reader: Reader, member: ArchiveMember) -> int:
    """Where a member's data begins in the file."""
    offset = _data_offset(await reader.read(member.start, _LOCAL.size))
    check_range(member.length, offset, member.packed)
    return member.start + offset


def unpack(data: bytes | memoryview, method: int, packed: int, size: int, crc: int) -> memoryview:
    """A member's contents, checked, from the bytes of its range. Stored ones are not copied."""
    offset = _data_offset(data)
    body = memoryview(data)[offset : offset + packed]
    contents = inflate(body, size) if method == DEFLATED else body
    check_member(contents, size, crc)
    return contents


def open_member(stream: Any, method: int, packed: int, size: int, crc: int) -> Any:
    """As `unpack`, from and to a seekable file. Only a stored member can be read in part."""
    if method == DEFLATED:
        return io.BytesIO(unpack(stream.read(), method, packed, size, crc))
    stream.narrow(_data_offset(stream.read(_LOCAL.size)), packed)
    return stream


def inflate(body: memoryview, size: int) -> memoryview:
    """Inflate to at most `size` bytes, which is under 4 GiB, in writable memory of their own.

    libdeflate is faster than both zlib and ISA-L on whole buffers.
    """
    try:
        return memoryview(deflate.deflate_decompress(body, min(size, _MAX_RATIO * len(body))))
    except deflate.DeflateError as error:
        raise DecodeError(
            "the zip member is corrupt: it does not inflate, or not to its stated size"
        ) from error


def check_member(contents: memoryview, size: int, crc: int) -> None:
    if len(contents) != size or deflate.crc32(contents) != crc:
        raise DecodeError("the zip member is corrupt: its size or checksum is not the stated one")
