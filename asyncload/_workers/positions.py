"""Forks share each open file's position, so workers would read one another's bytes."""

import contextlib
import fcntl
import os
import stat


def unshare_positions() -> None:
    """Open anew each file that this process has open for reading."""
    for descriptor, mode in open_files().items():
        if mode == os.O_RDONLY:
            with contextlib.suppress(OSError):
                replace(descriptor, open_again(descriptor))


def open_files() -> dict[int, int | None]:
    """This process's descriptors. Each regular file has its access mode, such as `O_RDONLY`."""
    found: dict[int, int | None] = {}
    with contextlib.suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir("/dev/fd" if _by_name() else "/proc/self/fd")):
            with contextlib.suppress(OSError):  # the listing's own is closed by now
                regular = stat.S_ISREG(os.fstat(descriptor).st_mode)
                mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
                found[descriptor] = mode if regular else None
    return found


def open_again(descriptor: int) -> int:
    """Another descriptor for reading the same file, with a position of its own."""
    name = os.fsencode(f"/proc/self/fd/{descriptor}")
    if command := _by_name():
        name = fcntl.fcntl(descriptor, command, bytes(1024)).partition(b"\0")[0]
        if not os.path.samestat(os.stat(name), os.fstat(descriptor)):
            raise FileNotFoundError(name)  # it has been replaced
    return os.open(name, os.O_RDONLY)


def replace(descriptor: int, fresh: int) -> None:
    """Move `fresh` into a descriptor's place, at the same position."""
    os.lseek(fresh, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(fresh, descriptor, os.get_inheritable(descriptor))
    os.close(fresh)


def _by_name() -> int:
    """The command for a descriptor's path, on macOS, which has no /proc."""
    return getattr(fcntl, "F_GETPATH", 0)
