"""Comparing versions, some of which asyncload 0.1.0 wrote in another form.

Caches, archive indexes and saved sources hold versions, alone or joined into longer strings.
"""

import base64
import os
import re

# Size and modification time, then the change time that 0.1.0 added to every local version.
_LOCAL = re.compile(r"\b([0-9a-f]+-[0-9a-f]{15,16})-[0-9a-f]{15,16}\b")
# Cloud Storage's ETag, which 0.1.0 used, is a protocol buffer that starts with the generation.
_GOOGLE_ETAG = re.compile(r"(?<![\w+/])C[I-P][A-Za-z0-9+/]{13}[A-Za-z0-9+/=](?![\w+/=])")
_CHANGED_FORM = re.compile(rf"-[0-9a-f]{{15,16}}\b|\b\d{{16}}\b|{_GOOGLE_ETAG.pattern}")
_FIRST_REAL_TIME = 1 << 56  # in April 1972; reproducible builds and images set times near zero


def local_version(found: os.stat_result) -> str:
    """A local file's size and modification time, which `chown` and `chmod` leave alone.

    Where the modification time is a placeholder, only the change time can show a replacement.
    Inode numbers differ between mounts, so they are left out.
    """
    if found.st_mtime_ns >= _FIRST_REAL_TIME:
        return f"{found.st_size:x}-{found.st_mtime_ns:x}"
    return f"{found.st_size:x}-{found.st_mtime_ns:x}-{found.st_ctime_ns:x}"


def current_form(version: str) -> str:
    """The same version as it would be written today."""
    return _GOOGLE_ETAG.sub(_generation, _LOCAL.sub(r"\1", version))


def has_other_form(version: str) -> bool:
    """Whether some other string could be the same version."""
    return _CHANGED_FORM.search(version) is not None


def same_version(one: str | None, other: str | None) -> bool:
    """Whether both are known, and name the same contents."""
    if one is None or other is None:
        return False
    return one == other or current_form(one) == current_form(other)


def _generation(etag: re.Match[str]) -> str:
    data = base64.b64decode(etag[0])
    if data[9] != 0x10:  # the second field's tag
        return etag[0]
    return str(sum((byte & 0x7F) << 7 * at for at, byte in enumerate(data[1:9])))
