"""The versions of files: making one for a local file, and comparing two."""

import os

from asyncload._migrations import current_form

_FIRST_REAL_TIME = 1 << 56  # in April 1972; reproducible builds and images set times near zero


def local_version(found: os.stat_result) -> str:
    """A local file's size and modification time, which `chown` and `chmod` leave alone.

    Where the modification time is a placeholder, only the change time can show a replacement.
    Inode numbers differ between mounts, so they are left out.
    """
    if found.st_mtime_ns >= _FIRST_REAL_TIME:
        return f"{found.st_size:x}-{found.st_mtime_ns:x}"
    return f"{found.st_size:x}-{found.st_mtime_ns:x}-{found.st_ctime_ns:x}"


def same_version(one: str | None, other: str | None) -> bool:
    """Whether both are known, and name the same contents."""
    if one is None or other is None:
        return False
    return one == other or current_form(one) == current_form(other)
