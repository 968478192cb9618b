"""Finding the decoded entries that 0.1.0 stored for rows of arrays and members of archives.

An entry's key is a digest of its serialized item. Such an item holds its file's version, whose form
has since changed for local files and for Cloud Storage.
"""

import base64
import functools
import os
import struct

from asyncload._storage.base import is_local, path_of

_HEAD = struct.Struct("<QQ")  # of a serialized item: its pickle's length, and its buffers' count
_FRAME = b"\x80\x05\x95"  # protocol 5 and a frame, whose length follows in eight bytes
_SHORT_TEXT = b"\x8c"  # followed by a length in one byte


def may_have_old_form(url: str, version: str) -> bool:
    return version.count("-") == 1 if is_local(url) else url.startswith(("gs://", "gcs://"))


@functools.lru_cache(4096)
def old_form(url: str, version: str) -> str:
    """A version as 0.1.0 would have written it. It blocks, for a local file."""
    if is_local(url):
        return f"{version}-{os.stat(path_of(url)).st_ctime_ns:x}"
    # The ETag: a protocol buffer of the generation, and of the metadata's, which is usually 1.
    digits = [int(version) >> 7 * at & 0x7F | 0x80 * (at < 7) for at in range(8)]
    return base64.b64encode(bytes([0x08, *digits, 0x10, 1])).decode()


def with_versions(item: bytes, old: dict[str, str]) -> bytes:
    """The serialized item with these versions replaced. One with large arrays stays as it is."""
    pickled, start = item[_HEAD.size :], len(_FRAME) + 8
    if _HEAD.unpack_from(item)[1] or pickled[:start] != _frame(len(pickled) - start):
        return item
    body = pickled[start:]
    for version, replacement in old.items():
        body = body.replace(_pickled(version), _pickled(replacement))
    return _HEAD.pack(start + len(body), 0) + _frame(len(body)) + body


def _frame(length: int) -> bytes:
    return _FRAME + length.to_bytes(8, "little")


def _pickled(text: str) -> bytes:
    return _SHORT_TEXT + bytes([len(text)]) + text.encode()
