"""The far end of a remote pipeline. It stands where the training process does for a local one."""

import contextlib
import importlib.metadata
import os
import sys
import threading
import time
from typing import Any, NamedTuple

import numpy as np

from asyncload._ipc import protocol
from asyncload._ipc.arena import anonymous_file
from asyncload._ipc.channel import Closed, wait
from asyncload._ipc.lifetime import describe_exit
from asyncload._loader.processes import ForkServerProcess, IOProcess, search_path

_HEARTBEAT = 1.0  # seconds after which `receive` answers with nothing, to show that we are alive
# Another version of one of these, or its absence, may change a batch's bits.
_PACKAGES = (
    *("torch-asyncload", "numpy", "torch", "torchvision", "pillow", "simplejpeg"),
    *("cykooz.resizer", "av", "soundfile", "soxr"),
)


class HostSetup(NamedTuple):
    """What every host of a dataset starts from. The settings may hold secrets."""

    timeout: float
    files: list[np.ndarray]  # the packed settings and tables
    folder: str  # the trainer's working folder, which relative paths start from
    variables: dict[str, str]


class HostInfo(NamedTuple):
    machine: str
    versions: dict[str, str]


class HostNews(NamedTuple):
    """What a pipeline has said since the last `receive`."""

    messages: list[protocol.Message]
    batches: list[np.ndarray]  # the bytes of each `Delivery` that has a batch, in order
    now: float  # by the clock that the messages use
    ending: str | None = None  # how the pipeline ended, if it has


def package_versions() -> dict[str, str]:
    versions = dict.fromkeys(_PACKAGES, "none")
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name).partition("+")[0]
    return versions


class PipelineHost:
    """Runs one pipeline, and relays its messages and batches. It has a process to itself.

    Each method may run on a thread of its own. It decides nothing: if the pipeline ends it says
    so, and the trainer replaces the whole host.
    """

    def machine(self) -> str:
        """Where this is, for messages."""
        return os.uname().nodename

    def start(self, setup: HostSetup) -> HostInfo:
        self._sending = threading.Lock()
        sys.path[:] = map(os.path.abspath, search_path())
        os.environ.update(setup.variables)
        with contextlib.suppress(OSError):  # then a relative path fails, with an error of its own
            os.chdir(setup.folder)
        with contextlib.ExitStack() as stack:
            files = [_as_file(data) for data in setup.files]
            for fd in files:
                stack.callback(os.close, fd)
            self._fork_server = ForkServerProcess()
            self._process = IOProcess(setup.timeout, files, self._fork_server)
        return HostInfo(self.machine(), package_versions())

    def load(self, message: protocol.LoadCode, code: np.ndarray) -> None:
        """This machine's modules come first. The trainer's folders serve where they are shared."""
        path = list(dict.fromkeys([*sys.path, *message.search_path]))
        self.send([message._replace(search_path=path)], _as_file(code))

    def send(self, messages: list[protocol.ToPipeline], fd: int | None = None) -> None:
        """A dead or frozen I/O process shows in `receive` or `ask`."""
        with self._sending, contextlib.suppress(Closed):
            self._process.send(messages, fd)

    def receive(self) -> HostNews:
        """Wait a short while for news. The batches are views, held until they have been sent."""
        process, messages = self._process, list[protocol.Message]()
        if offsets := process.leases.returned():
            self.send([protocol.Release(offsets)])
        try:
            while wait([process.channel], 0 if messages else _HEARTBEAT):  # an errand is many reads
                messages += process.channel.receive()
        except Closed:
            if not messages:  # or else the next call finds the same
                status = process.stop(0.5)
                how = "stopped answering" if status is None else describe_exit(status)
                return HostNews([], [], time.monotonic(), f"its I/O process {how}")
        regions = [m.batch for m in messages if isinstance(m, protocol.Delivery) and m.batch]
        batches = [np.asarray(process.leases.lend(*region)) for region in regions]
        return HostNews(messages, batches, time.monotonic())

    def ask(self, topic: protocol.Topic, seconds: float) -> Any:
        """The I/O process's answer, or `None` if it gives none in time."""
        with contextlib.suppress(Closed):
            return self._process.ask(topic, seconds)
        return None

    def unreadable(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not os.access(path, os.R_OK)]

    def close(self, seconds: float) -> None:
        """End the pipeline, after at most this long for cache writes."""
        if self._sending.acquire(timeout=seconds):  # else a send waits for a frozen I/O process
            try:
                self._process.shut_down(seconds)
            finally:
                self._sending.release()
        self._process.stop(seconds + 0.3)
        self._fork_server.stop()


def _as_file(data: np.ndarray) -> int:
    fd = anonymous_file("asyncload-code")
    with open(fd, "wb", closefd=False) as file:
        file.write(data.data)
    return fd
