"""Storage as user code sees it: calls that park or block, and fail with the OS's own errors."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from asyncload._errors import redact
from asyncload._ipc.protocol import (
    BLOCK_BYTES,
    ListFolder,
    ReadBlocks,
    ReadFile,
    StatFile,
    StorageCall,
)
from asyncload._storage.base import Info, Read, StorageError
from asyncload._workers.io_client import FileData, IOClient
from asyncload._wrap import global_state
from asyncload._wrap.fibers import FiberScheduler, SampleCall, StopSample
from asyncload._wrap.handles import HandleWatch
from asyncload._wrap.routes import Routes

# The largest file that is read whole. Photographs, clips and point clouds fit; shards, memory maps
# and databases, of which a sample wants a small part, mostly do not.
WHOLE_LIMIT = 32 * 2**20
_MAX_SHORT_READS = 4


class StorageAccess:
    """One process's way to storage. Without a client, or off its thread, it reads by itself."""

    def __init__(self, client: IOClient | None, routes: Routes, options: Any = None) -> None:
        self.client = client
        self.routes = routes
        self.options = options if client is None else client.settings.storage_options
        self.scheduler: FiberScheduler | None = None
        self.serial: SampleCall | None = None  # a sample that is being run outside the scheduler
        self.handles = HandleWatch()
        self._owner = (client and client.pid, threading.main_thread().ident)
        self._large: dict[str, FileData] = {}
        self._small: dict[str, bool] = {}  # by extension: whether all so far were

    def sample(self) -> SampleCall | None:
        """The sample whose code is calling."""
        return self._running() if self.is_hosted() else None

    def adopt(self) -> None:
        """Make this the client's thread. In the training process, that is the one that iterates."""
        self._owner = (os.getpid(), threading.get_ident())

    def is_hosted(self) -> bool:
        return self.client is not None and self._owner == (os.getpid(), threading.get_ident())

    def whole(self, url: str, *, park: bool = True) -> FileData | None:
        """A file's bytes, or only its size if it is large.

        None leaves a path to the OS, which knows best what to do with a folder or a device.
        """
        sample = self.sample()
        reply = self._large.get(url)
        if sample is not None and sample.url == url and sample.last is not None:
            reply = sample.last
        if reply is None:
            try:
                reply = self._read_unless_large(url, sample, park)
            except OSError as error:
                odd = error.errno == errno.EIO or "not a file" in str(error.__cause__)
                if url[0] != "/" or not odd:
                    raise
                if sample is not None:
                    sample.raised.pop()
                return None
        elif sample is not None:
            global_state.touch()
        if sample is not None:
            sample.url, sample.last = url, reply
        return reply

    def part(self, url: str, start: int, length: int, version: str | None) -> bytes:
        """Read a range, without parking."""
        try:
            reply = self._ask(ReadFile(url, start, length, if_match=version), self.sample())
        except OSError:
            self._large.pop(url, None)
            raise
        data: bytes = reply.data
        return data

    def blocks(self, url: str, file: FileData, numbers: range, *, park: bool) -> bytes:
        """Read blocks of the large file that `whole` described."""
        if not self.is_hosted():
            start, stop = numbers.start * BLOCK_BYTES, min(numbers.stop * BLOCK_BYTES, file.size)
            return self.part(url, start, stop - start, file.version)
        call = ReadBlocks((url, 0, None, file.size, file.version, file.version), numbers)
        sample = self.sample()
        try:
            data: bytes = self._ask(call, sample, park).data
        except OSError:
            self._large.pop(url, None)
            raise
        except StopSample:
            # C libraries print an exception from a read, and give up quietly at the file's end.
            if sample and sample.fatal is None and sample.stops <= _MAX_SHORT_READS:
                return b""
            raise
        return data

    def stat(self, url: str) -> Info:
        info: Info = self._ask(StatFile(url), self.sample(), park=True)
        return info

    def list(self, url: str) -> list[Info]:
        infos: list[Info] = self._ask(ListFolder(url), self.sample(), park=True)
        return infos

    def wait(self, ask: Callable[[Callable[[Any], None]], None]) -> bool:
        """Park until `ask` has its callback called. False if no other sample can run."""
        sample = self.sample()
        if sample is None or self.scheduler is None or sample.alone or not sample.can_park():
            return False
        self.scheduler.park(sample, ask)
        return True

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """Calls made inside never park, and a file that they miss is not recorded as an error."""
        if (sample := self.sample()) is None:
            yield
            return
        fiber, sample.fiber, errors = sample.fiber, None, len(sample.raised)
        try:
            yield
        finally:
            sample.fiber = fiber
            del sample.raised[errors:]

    def progress(self) -> None:
        """Say that a long wait is still going somewhere."""
        if self.client is not None and (sample := self.sample()):
            self.client.beat(sample.task.id, sample.place_in_task)

    def warn(self, text: str) -> None:
        if self.client is not None and self.is_hosted():
            self.client.warn(text)

    def _running(self) -> SampleCall | None:
        return self.serial or (self.scheduler.current if self.scheduler else None)

    def _read_unless_large(self, url: str, sample: SampleCall | None, park: bool) -> FileData:
        """Asking a server for the size first doubles the wait, and not asking starts to download
        a large file. So ask, until files with this extension have proved to be small."""
        extension = url.rpartition(".")[2]
        kind = extension if extension.isalnum() and extension[0].isalpha() else ""
        info = None
        trusted = (
            self.client is None or not self.client.settings.cache_validate
        )  # it may be offline
        if url[0] != "/" and not self._small.get(kind) and not trusted:
            info = self._try_stat(url, sample, park)
        if info is None or info.size <= WHOLE_LIMIT:
            reply: FileData = self._ask(ReadFile(url, 0, None, WHOLE_LIMIT), sample, park)
            if reply.data is not None:
                self._small.setdefault(kind, True)
                return reply
            info = self._try_stat(url, sample, park) or Info(url, reply.size, None)
        self._small[kind] = False
        self._large[url] = FileData(None, info.size, info.version)  # ranges must match this version
        return self._large[url]

    def _try_stat(self, url: str, sample: SampleCall | None, park: bool) -> Info | None:
        """None where only a read will tell: a presigned URL, for one, refuses anything else."""
        if sample is None:
            reply = self._call(StatFile(url), None)
        else:
            reply = self._ask_for(sample, StatFile(url), park)
        if isinstance(reply, StorageError) and reply.kind == "unavailable":
            raise self._translate(reply, StatFile(url), sample)
        return reply if isinstance(reply, Info) else None

    def _ask(self, call: StorageCall, sample: SampleCall | None, park: bool = False) -> Any:
        reply = self._ask_for(sample, call, park) if sample else self._call(call, None)
        if park and sample is not None and sample.calls is not None:
            sample.count_call(call)
        if isinstance(reply, StorageError):
            raise self._translate(reply, call, sample)
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def _ask_for(self, sample: SampleCall, call: StorageCall, park: bool) -> Any:
        client, scheduler, replies = self.client, self.scheduler, sample.replies
        assert client is not None
        sample.check()
        if park:
            global_state.touch()
        if replies is not None and (type(call), call) in replies:
            return replies[type(call), call]
        if park and scheduler is not None and sample.can_park():
            reply = scheduler.park(sample, lambda wake: client.request(call, wake, sample.task.id))
        else:
            # A range is used and dropped, so a long run of them is not charged to the read-ahead.
            reply = self._call(call, sample.task.id if park else None)
            client.beat(sample.task.id, sample.place_in_task)
        if replies is not None and park:
            replies[type(call), call] = reply
        return reply

    def _call(self, call: StorageCall, task: int | None) -> Any:
        try:
            if self.client is not None and self.is_hosted():
                return self.client.call(call, task)
            from asyncload._storage import sync

            timeout = {} if self.client is None else {"timeout": self.client.settings.timeout}
            return sync.run(lambda storage: _directly(storage, call), self.options, **timeout)
        except StorageError as error:
            return error

    def _translate(
        self, error: StorageError, call: StorageCall, sample: SampleCall | None
    ) -> BaseException:
        """The exception for user code: the OS's own, or `StopSample` if it must not be caught."""
        url = call.url
        # A dataset that skips files it cannot read would turn an outage into wrong batches.
        if error.kind == "unavailable" or (error.kind == "denied" and url[0] != "/"):
            if running := sample or self._running():  # the latter for a thread that it started
                running.fatal = error
            return error if sample is None else StopSample()
        code = {"missing": errno.ENOENT, "denied": errno.EACCES}.get(error.kind, errno.EIO)
        reason = error.reason if code == errno.EIO else os.strerror(code)
        raised = OSError(code, reason, redact(url))
        raised.__cause__ = error
        if sample is not None and isinstance(call, ReadFile | ReadBlocks):
            sample.raised.append((raised, error))
        return raised


async def _directly(storage: Any, call: StorageCall) -> Any:
    """What the I/O process would answer, less the cache."""
    if isinstance(call, StatFile):
        return await storage.stat(call.url)
    if isinstance(call, ListFolder):
        return [info async for page in storage.list(call.url, recursive=False) for info in page]
    assert isinstance(call, ReadFile)
    if call.max_size is not None and (info := await storage.stat(call.url)).size > call.max_size:
        return FileData(None, info.size, info.version)
    read = Read(call.url, call.start, call.length, if_match=call.if_match)
    await storage.read(read)
    assert read.block is not None
    return FileData(bytes(read.block.view), len(read.block.view), read.version)
