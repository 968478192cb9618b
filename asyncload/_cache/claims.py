"""Who is fetching what, so that readers who want the same file at once fetch it once."""

import contextlib
import os
import time

from asyncload._cache.directory import CacheDir
from asyncload._cache.handles import Handle

FILES = 8  # the kernel searches a file's locks one by one
_PRESENT = 0  # the byte of the first file that every reader holds, shared
_LOOK_SECONDS = 0.005


class Claims:
    """The keys that this process is fetching, made known to other processes. For one thread.

    A claim is a lock on one byte, so it ends when its process does.
    """

    def __init__(self, directories: list[CacheDir]) -> None:
        self.alone = True  # with nobody to tell, the system calls are saved
        self._files: list[Handle] = []
        self.held: dict[bytes, bool] = {}  # whether the kernel knows
        self._looked = 0.0
        for directory in directories:
            if directory.locks and not self._files:
                with contextlib.suppress(OSError):
                    paths = [os.path.join(directory.path, f"claims{n}") for n in range(FILES)]
                    files = [Handle(path, os.O_RDWR | os.O_CREAT, directory.mode) for path in paths]
                    files[0].share(_PRESENT)
                    self._files = files

    def take(self, key: bytes) -> bool:
        """Claim a key. False if somebody is fetching it already, in this process or another."""
        if key in self.held:
            return False
        try:
            now = time.monotonic()
            if self._files and now - self._looked > _LOOK_SECONDS:
                self._looked, self.alone = now, not self._files[0].held_by_others(_PRESENT)
            if not self.alone and not self._files[key[14] % FILES].lock(_byte(key)):
                return False
        except OSError:  # a filesystem without locks
            self.close()
        self.held[key] = not self.alone
        return True

    def release(self, key: bytes) -> None:
        if self.held.pop(key, False) and self._files:
            with contextlib.suppress(OSError):
                self._files[key[14] % FILES].unlock(_byte(key))

    def close(self) -> None:
        self._files, self.alone = [], True


def _byte(key: bytes) -> int:
    return 1 + int.from_bytes(key[:7], "little")
