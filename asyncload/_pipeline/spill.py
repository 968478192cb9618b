"""A place on local disk for an unpacked block that memory has no room for."""

import os
import tempfile

from asyncload._ipc.mapping import map_file


class SpillFile:
    """It has no name in any folder, so nothing is left behind however the processes end."""

    def __init__(self, folders: list[str], size: int) -> None:
        """`folders` are the cache's, which are likelier to be on a large disk than `$TMPDIR`."""
        folder = next((folder for folder in folders if os.access(folder, os.W_OK)), None)
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._size = size
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"  # for a worker to write to

    def finish(self) -> memoryview:
        """What has been written. The file lasts as long as this view."""
        with self._file:
            return map_file(self._file.fileno(), self._size, private=True)

    def release(self) -> None:
        self._file.close()
