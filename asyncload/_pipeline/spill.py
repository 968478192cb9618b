"""A place on local disk for an unpacked block that memory has no room for."""

import errno
import os
import shutil
import tempfile
from typing import IO

from asyncload._ipc.mapping import map_file

_DESCRIPTORS = "/proc/{}/fd"  # through which a worker can open our files. macOS has none.


class SpillFile:
    """A file that a worker writes at `path`, with its room set aside.

    On Linux it has no name in any folder, so nothing is left behind however the processes end.
    Elsewhere it has one until it is written.
    """

    _file: IO[bytes]

    def __init__(self, folders: list[str], size: int) -> None:
        """Use the first place with room: the cache's `folders`, then the temporary ones."""
        self._size, faults = size, []
        for folder in [*folders, None, "/var/tmp"]:
            try:
                self._open(folder)
            except OSError as error:
                faults.append(error)
            else:
                return
        raise next((error for error in faults if error.errno == errno.ENOSPC), faults[0])

    def _open(self, folder: str | None) -> None:
        descriptors = _DESCRIPTORS.format(os.getpid())
        if os.path.isdir(descriptors):
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            self.path = f"{descriptors}/{self._file.fileno()}"
        else:
            self._file = tempfile.NamedTemporaryFile(dir=folder, buffering=0, prefix="asyncload-")  # noqa: SIM115
            self.path = str(self._file.name)
        try:
            if shutil.disk_usage(folder or tempfile.gettempdir()).free < self._size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if hasattr(os, "posix_fallocate"):  # or the cache could take the room meanwhile
                os.posix_fallocate(self._file.fileno(), 0, self._size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # as on ZFS
                self._file.close()
                raise

    def finish(self) -> memoryview:
        """What has been written. The file lasts as long as this view."""
        with self._file:
            return map_file(self._file.fileno(), self._size, private=True)

    def release(self) -> None:
        self._file.close()
