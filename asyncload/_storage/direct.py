"""Small files are read past the page cache on FUSE mounts that empty it at every open.

That is FUSE's default. Such pages are allocated, cleared, filled and copied for one read, and push
out pages that would be used again. Any other mount keeps its cache, which serves later epochs.
"""

import contextlib
import fcntl
import os

from asyncload._ipc.mapping import first_page_is_cached
from asyncload._storage.mounts import is_fuse

# One request to the mount's server either way. Some servers rely on read-ahead for longer files.
LARGEST = 128 * 2**10


class DirectReads:
    """What is known of each device. Any reading thread may call it, and it may block."""

    def __init__(self) -> None:
        self._direct: dict[int, bool] = {}

    def read(self, fd: int, device: int, view: memoryview) -> bool:
        """Fill `view` with the whole file, or return False and leave `fd` for an ordinary read.

        `view` must be shared memory: a fork during a direct read can corrupt private pages.
        """
        if not self._direct.get(device):
            return False
        with contextlib.suppress(OSError):
            # Not asked for in `open`, where servers pass it to their own disk or drop their caches.
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT | os.O_NONBLOCK)
            if os.preadv(fd, [view], 0) == len(view):
                return True
        self._direct[device] = False
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_NONBLOCK)
        return False

    def learn(self, fd: int, device: int, path: str) -> None:
        """After a device's first ordinary read, see whether its pages outlive another open."""
        if device in self._direct:
            return
        self._direct[device] = False
        with contextlib.suppress(OSError):
            if is_fuse(device) and first_page_is_cached(fd):
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                self._direct[device] = not first_page_is_cached(fd)
