"""Storage as user code sees it: blocking calls, from any thread, that fail as the OS's own do."""

import asyncio
import contextlib
import errno
import mmap
import os
import resource
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from asyncload._errors import redact
from asyncload._ipc.protocol import (
    PAGE_BYTES,
    Answers,
    ListFolder,
    ReadFile,
    ReadPages,
    StatFile,
    StorageCall,
)
from asyncload._storage.base import Info, Read, StorageError
from asyncload._storage.versions import local_version, same_version
from asyncload._workers.io_client import FileData, IOClient
from asyncload._wrap.routes import Routes, is_path

# The largest file that is read whole. Photographs, clips and point clouds fit; shards, memory maps
# and databases, of which a sample wants a small part, mostly do not.
WHOLE_LIMIT = 32 * 2**20
_MAX_OPENED = 100_000  # paths that a worker remembers
_real_stat = os.stat


class StopSample(BaseException):
    """Ends a sample from inside a read. `except Exception` lets it through."""


class SampleReads:
    """What one run of one sample has asked of storage."""

    def __init__(self, task: int | None, place_in_task: int, ready: Answers) -> None:
        self.task = task
        self.place_in_task = place_in_task
        self.ready = ready  # answers that came with the task, or with a reply to it
        self.calls = 0
        self.url: str | None = None  # the file that it opened last
        self.raised: list[tuple[OSError, StorageError]] = []  # errors that it may have caught
        self.fatal: StorageError | None = None  # one that it must not get past
        self.stopped = False

    def stop(self) -> NoReturn:
        """Raise `StopSample`. If the sample caught the last one, raise in its handler too."""
        if self.stopped and threading.current_thread() is threading.main_thread():
            frame: FrameType | None = sys._getframe()
            while frame is not None and frame.f_code is not run_user_code.__code__:
                if not frame.f_globals.get("__name__", "").startswith("asyncload."):
                    frame.f_trace = _stop_at_next_line
                frame = frame.f_back
            sys.settrace(lambda *_: None)
        self.stopped = True
        raise StopSample


def _stop_at_next_line(frame: FrameType, event: str, argument: Any) -> Any:
    """A retry loop around a bare `except:` would otherwise never end. Raising ends the tracing."""
    if event == "line":
        raise StopSample
    return _stop_at_next_line


def run_user_code(function: Callable[[], Any]) -> Iterator[tuple[Any, BaseException | None]]:
    """Yield its result or its exception.

    An exception raised inside a handler can leave the thread's record of the current exception
    wrong for good. A generator keeps that record to itself.
    """
    try:
        outcome: tuple[Any, BaseException | None] = function(), None
    except BaseException as error:
        outcome = None, error
    yield outcome


class WrittenFiles:
    """The remote files that any worker has written, which are then read from storage itself.

    It is a table of flags in memory that forks share. Only the last two parts of a name count, so
    that any spelling of it finds its flag. A name that shares a flag costs only time.
    """

    def __init__(self) -> None:
        self._flags = mmap.mmap(-1, 1 << 20)

    def __contains__(self, name: str) -> bool:
        flags = self._flags
        return bool(flags[0] and (flags[1] or flags[self._place(name)]))

    def add(self, name: str) -> None:
        """Its folder's listing has changed too."""
        folder = name.rstrip("/").rpartition("/")[0]
        self._flags[self._place(name)] = self._flags[self._place(folder)] = self._flags[0] = 1

    def add_all(self) -> None:
        """For a change that may reach any file, such as renaming a folder."""
        self._flags[0] = self._flags[1] = 1

    def _place(self, name: str) -> int:
        parts = os.path.normpath(name).rsplit("/", 2)[-2:]
        return 2 + zlib.crc32(ascii(parts).encode()) % (len(self._flags) - 2)


class _Seen(NamedTuple):
    """What need not be asked of storage again."""

    large: dict[str, FileData]
    folders: set[str]  # `os.path.realpath` asks about each one above a file
    opened: set[int]  # the hashes of paths


class StorageAccess:
    """One process's way to storage. With no client, or in a fork of its owner, it reads itself."""

    scouting = False

    def __init__(
        self,
        client: IOClient | None,
        routes: Routes,
        options: Any = None,
        written: WrittenFiles | None = None,
    ) -> None:
        self.client = client
        self.routes = routes
        self.options = options if client is None else client.settings.storage_options
        self.written = written or WrittenFiles()
        self.sample: SampleReads | None = None  # the one that is running, with all its threads
        self._seen, self._run = _Seen({}, set(), set()), client.run if client else None
        self._direct: dict[int, _OwnStorage] = {}  # by process

    @property
    def seen(self) -> _Seen:
        """It lasts for one pass."""
        if self.client and self.client.run != self._run:
            self._seen, self._run = _Seen({}, set(), set()), self.client.run
        return self._seen

    def is_hosted(self) -> bool:
        """Whether calls can go to an I/O process."""
        return self.client is not None and self.client.pid == os.getpid()

    def route(self, name: str) -> str | None:
        """The URL or absolute path to ask for, or None to leave the name to the OS."""
        url = self.routes.resolve(name)
        if url is not None and is_path(url) and (not self.is_hosted() or url in self.written):
            return None
        return url

    def note_write(self, name: str) -> None:
        """Call it before the file changes."""
        if url := self.routes.resolve(name):
            self.written.add(url)

    def whole(self, url: str) -> FileData | None:
        """A file's bytes, or only its size and version if it is large.

        None leaves a path to the OS, which knows best what to do with a folder or a device.
        """
        sample, reply = self.sample, self.seen.large.get(url)
        if reply is None or url in self.written:
            answer = self.answer(ReadFile(url, 0, None, WHOLE_LIMIT))
            if isinstance(answer, StorageError):
                odd = answer.kind in ("other", "range", "changed") or "not a file" in answer.reason
                if is_path(url) and odd:
                    return None
                raise self._translate(answer, ReadFile(url))
            reply = answer
            if answer.data is None:
                self.seen.large[url] = answer
        assert reply
        if sample is not None:
            sample.url = url
        return None if is_path(url) and self._was_rewritten(url, reply) else reply

    def _was_rewritten(self, path: str, file: FileData) -> bool:
        """Ask the kernel where an unhooked writer is likely, as with a scratch file or ffmpeg."""
        opened, key = self.seen.opened, hash(path)
        in_doubt = key in opened or resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        if len(opened) < _MAX_OPENED:
            opened.add(key)
        if (
            not in_doubt
            or self.scouting
            or not (self.client and self.client.settings.cache_validate)
        ):
            return False
        try:
            return not same_version(file.version, local_version(_real_stat(path)))
        except OSError:
            return True

    def part(self, url: str, start: int, length: int, version: str | None) -> bytes:
        """Read a range of a large file."""
        data: bytes = self._ask(ReadFile(url, start, length, if_match=version)).data
        return data

    def pages(self, url: str, file: FileData, numbers: range) -> bytes:
        """Read pages of the large file that `whole` described."""
        if not self.is_hosted() or url in self.written:
            start, stop = numbers.start * PAGE_BYTES, min(numbers.stop * PAGE_BYTES, file.size)
            return self.part(url, start, stop - start, file.version)
        span = url, 0, None, file.size, file.version, file.version
        data: bytes = self._ask(ReadPages(span, numbers)).data
        return data

    def stat(self, url: str) -> Info:
        info: Info = self._ask(StatFile(url))
        return info

    def list(self, url: str) -> list[Info]:
        infos: list[Info] = self._ask(ListFolder(url))
        return infos

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """A file that is missed inside is not recorded as an error."""
        raised = self.sample.raised if self.sample else []
        errors = len(raised)
        try:
            yield
        finally:
            del raised[errors:]

    def progress(self) -> None:
        """Say that a long wait is still going somewhere."""
        if self.client is not None and (sample := self.sample) and sample.task is not None:
            self.client.beat(sample.task, sample.place_in_task)

    def warn(self, text: str) -> None:
        if self.client is not None and self.is_hosted():
            self.client.warn(text)

    def close(self) -> None:
        """End the connections of its own reads. Another read opens new ones."""
        if storage := self._direct.pop(os.getpid(), None):
            storage.close()

    def answer(self, call: StorageCall) -> Any:
        """The call's result, or its `StorageError`."""
        client, sample = self.client, self.sample
        if sample is not None:
            if sample.fatal:
                sample.stop()
            sample.calls += 1
        try:
            if client is None or not self.is_hosted() or call.url in self.written:
                return self._directly(call)
            if sample is None:
                return client.call(call, client.task)
            if (ready := sample.ready.get((type(call), call))) is not None:
                return client.open(ready)
            return client.answer(client.ask(call, sample.task), sample.ready)
        except StorageError as error:
            return error

    def _ask(self, call: StorageCall) -> Any:
        reply = self.answer(call)
        if isinstance(reply, StorageError):
            self.seen.large.pop(call.url, None)
            raise self._translate(reply, call)
        return reply

    def _directly(self, call: StorageCall) -> Any:
        if os.getpid() not in self._direct:
            timeout = 300 if self.client is None else self.client.settings.timeout
            self._direct[os.getpid()] = _OwnStorage(self.options, timeout)
        return self._direct[os.getpid()].call(call)

    def _translate(self, error: StorageError, call: StorageCall) -> BaseException:
        """The exception for user code: the OS's own, or `StopSample` if it must not be caught."""
        url, sample = call.url, self.sample
        # A dataset that skips files it cannot read would turn an outage into wrong batches.
        if error.kind == "unavailable" or (error.kind == "denied" and not is_path(url)):
            if sample is None:
                return error
            sample.fatal, sample.stopped = error, True
            return StopSample()
        code = {"missing": errno.ENOENT, "denied": errno.EACCES}.get(error.kind, errno.EIO)
        reason = error.reason if code == errno.EIO else os.strerror(code)
        raised = OSError(code, reason, redact(url))
        raised.__cause__ = error
        if sample is not None and isinstance(call, ReadFile | ReadPages):
            sample.raised.append((raised, error))
        return raised


class _OwnStorage:
    """Storage on a thread of this process, which keeps its connections from call to call."""

    def __init__(self, options: Any, timeout: float) -> None:
        from asyncload._storage import sync

        opened: Future[tuple[Any, asyncio.Future[None]]] = Future()

        async def stay_open(storage: Any) -> None:
            opened.set_result((storage, closing := asyncio.get_running_loop().create_future()))
            await closing

        arguments = stay_open, options, timeout
        self._thread = threading.Thread(target=sync.run, args=arguments, daemon=True)
        self._thread.start()
        self._storage, self._closing = opened.result(timeout)

    def call(self, call: StorageCall) -> Any:
        work = _carry_out(self._storage, call)
        return asyncio.run_coroutine_threadsafe(work, self._closing.get_loop()).result()

    def close(self) -> None:
        self._closing.get_loop().call_soon_threadsafe(self._closing.set_result, None)
        self._thread.join()


async def _carry_out(storage: Any, call: StorageCall) -> Any:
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
    assert read.buffer is not None
    return FileData(bytes(read.buffer.view), len(read.buffer.view), read.version)
