"""Answers the reads, stats and listings that user code asks for as it runs.

    StorageRequest --> the read service, if need be after asking for the file's size
           '--> PageReads --> size and version, once a file --> each page: kept, coming, or fetched

This is part of the scheduler: plain synchronous code, which leaves its commands in the outbox.
"""

from collections import OrderedDict
from typing import Any

from asyncload._ipc import protocol
from asyncload._ipc.arena import Allocator, Buffer
from asyncload._ipc.protocol import (
    PAGE_BYTES,
    ReadFile,
    ReadPages,
    SharedPages,
    StatFile,
    StorageCall,
    TooLarge,
)
from asyncload._pipeline.commands import (
    Answered,
    DescribeFile,
    Outbox,
    ReadDone,
    ReadEvent,
    ReadFailed,
    ReadGrew,
    ReadRequest,
    StartQuery,
)
from asyncload._pipeline.state import Batch, Task, WorkerLoad
from asyncload._storage.base import Info, Read, StorageError
from asyncload._storage.context import changed, wanted_length
from asyncload._storage.versions import same_version

_FIRST = -1  # the priority of a read that a worker blocks on: no horizon may hold it back
_MAX_DESCRIBED = 100_000  # files, at about 300 bytes each
# Containers keep their header and index at the ends. An mp4's index is about 1/300 of the file.
_END_SHARE = 1 / 128
_MAX_END_BYTES = 128 << 20  # the headers of 2,000 files
_MAX_OTHER_BYTES = 16 << 20  # for samples that overlap, and the inner nodes of an index
_MAX_FILES = 100_000  # whose size and version are remembered, at about 300 bytes each

PageName = tuple[str, str | int, int]  # URL; version, or with none, the pass; and number


class FileSizes:
    """Whether to ask a server for a file's size before reading it whole.

    Asking doubles the wait, and not asking starts to download a file that may be too large. So we
    ask until files with the same extension have proved to be small.
    """

    def __init__(self, may_ask: bool) -> None:
        """A run that does not validate may be offline, and never asks."""
        self._may_ask = may_ask
        self._small: dict[str, bool] = {}  # by extension: whether all so far were
        self._described: dict[str, Info] = {}

    def describe(self, url: str) -> DescribeFile:
        """As a `stat`. It needs no request if this pass has seen the version that is on record."""
        return DescribeFile(url, None, self._described.get(url), False)

    def remember(self, url: str, info: Info) -> None:
        if len(self._described) < _MAX_DESCRIBED or url in self._described:
            self._described[url] = info

    def in_doubt(self, url: str) -> bool:
        return self._may_ask and url[0] != "/" and not self._small.get(_extension(url))

    def note(self, url: str, *, small: bool) -> None:
        self._small[_extension(url)] = small and self._small.get(_extension(url), True)


def _extension(url: str) -> str:
    ending = url.rpartition(".")[2]
    return ending if ending.isalnum() and ending[0].isalpha() else ""


class StorageCalls:
    """What the `StorageRequest`s of one pipeline share. It is their `Requester`."""

    def __init__(self, allocator: Allocator, outbox: Outbox, *, may_ask_sizes: bool) -> None:
        self.outbox = outbox
        self.sizes = FileSizes(may_ask_sizes)
        self.pages = PageReads(allocator, outbox)
        self._allocator = allocator

    def reads_ended(self, events: list[ReadEvent], now: float) -> None:
        for event in events:
            if event.key.wanted and not isinstance(event, ReadGrew):
                event.key.finish(event, now)
            elif isinstance(event, ReadDone):
                self._allocator.release(event.buffers)


class StorageRequest:
    """One such call, from `start` to `reply`. It is its own key in the read service."""

    task: Task | None = None  # the one whose user code made it, if any,
    batch: Batch | None = None  # and that task's batch

    def __init__(
        self, requester: StorageCalls, call: StorageCall, priority: int, now: float
    ) -> None:
        self.requester = requester
        self.call = call
        self.priority = priority
        self.asked_at = now
        self._sizing = False  # a `ReadFile` is waiting for the file's size
        self._too_large = 0  # that size, if a read has shown it

    @property
    def wanted(self) -> bool:
        raise NotImplementedError

    def reply(self, value: Any, buffer: Buffer | None, now: float) -> None:
        """Take the answer, and the buffer that it is in."""
        raise NotImplementedError

    def start(self, now: float) -> None:
        call, self._too_large = self.call, 0
        sizes, outbox = self.requester.sizes, self.requester.outbox
        if isinstance(call, ReadPages):
            self.requester.pages.start(self, call, now)
        elif isinstance(call, StatFile) and call.url[0] != "/":
            outbox.add(StartQuery(self, sizes.describe(call.url)))
        elif not isinstance(call, ReadFile):
            outbox.add(StartQuery(self, call))
        elif call.max_size and sizes.in_doubt(call.url):
            self._ask_size()
        else:
            self._read(call)

    def finish(self, event: ReadDone | ReadFailed | Answered, now: float) -> None:
        if isinstance(event, ReadDone):
            [buffer] = event.buffers
            if self.batch and self.batch.run.early:
                span = self.call.url, 0, None, None, None, None
                self.batch.note_early([span], [event.version])
            value: Any = protocol.SharedFile(buffer.offset, buffer.size, event.version)
            self.reply(value, buffer, now)
            return
        value = event.value if isinstance(event, Answered) else event.error
        if isinstance(self.call, StatFile) and isinstance(value, Info) and value.url[0] != "/":
            self.requester.sizes.remember(self.call.url, value)
        if self._sizing:
            self._sized(value, now)
        elif isinstance(value, TooLarge):  # its ranges will have to name its version
            self._too_large = value.size
            self._ask_size()
        else:
            self.reply(value, None, now)

    def _ask_size(self) -> None:
        self._sizing = True
        self.requester.outbox.add(StartQuery(self, DescribeFile(self.call.url, None, None, True)))

    def _sized(self, info: Info | StorageError, now: float) -> None:
        """Go on from the file's size. After most errors, read: a presigned URL allows only that."""
        call, self._sizing = self.call, False
        assert isinstance(call, ReadFile) and call.max_size
        size, version = info[1:3] if isinstance(info, Info) else (self._too_large, None)
        if size:
            self.requester.sizes.note(call.url, small=size <= call.max_size)
        if isinstance(info, StorageError) and info.kind == "unavailable":
            self.reply(info, None, now)
        elif size > call.max_size or self._too_large:
            self.reply(TooLarge(size, version), None, now)
        else:
            self._read(call)

    def _read(self, call: ReadFile) -> None:
        span = call.url, call.start, call.length, call.size, call.listed, call.if_match
        request = ReadRequest(self, self.priority, (span,), max_size=call.max_size)
        self.requester.outbox.reads.append(request)


class WorkerRequest(StorageRequest):
    """A call that a worker waits for."""

    def __init__(
        self, requester: StorageCalls, worker: WorkerLoad, request: protocol.Request, now: float
    ) -> None:
        super().__init__(requester, request.call, _FIRST, now)  # type: ignore[arg-type]
        self.task = None if request.task is None else worker.tasks.get(request.task)
        self.batch = self.task.batch if self.task else None
        self.worker = worker
        self.token = request.token
        worker.requests.add(self)

    @property
    def wanted(self) -> bool:
        """Not once its worker has exited."""
        return self in self.worker.requests

    def reply(self, value: Any, buffer: Buffer | None, now: float) -> None:
        """The buffer stays lent to the worker until it says `Copied`, or exits."""
        worker = self.worker
        worker.requests.remove(self)
        if buffer:
            worker.files_to_copy[self.token] = buffer
        if task := self.task:
            waited = now - self.asked_at
            task.bytes_read += buffer.size if buffer else 0
            task.seconds_waited += waited
            task.longest_wait = max(task.longest_wait, waited)
        more = task.more_answers() if task else None
        self.requester.outbox.tell_worker(worker.slot, protocol.Reply(self.token, value, more))


class _RecentPages:
    """The pages that were used last, up to a number of bytes."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._pages: OrderedDict[PageName, bytes] = OrderedDict()

    def get(self, name: PageName) -> bytes | None:
        if (data := self._pages.get(name)) is not None:
            self._pages.move_to_end(name)
        return data

    def add(self, name: PageName, data: bytes) -> None:
        self._pages[name] = data
        self._room -= len(data)
        while self._room < 0:
            self._room += len(self._pages.popitem(last=False)[1])


class _Answer:
    """The reply to one `ReadPages`, while its pages are gathered."""

    info: Info
    output: Buffer

    def __init__(self, request: StorageRequest, call: ReadPages) -> None:
        self.request = request
        self.call = call
        self.missing = 0  # pages
        self.error: StorageError | None = None
        self.restarted = False


class SharedRead:
    """A read service's key: one page, or one file's description, and the answers that need it."""

    __slots__ = ("answers", "at_end", "name", "outdated", "requester")

    def __init__(self, requester: "PageReads", name: PageName | str, at_end: bool = False) -> None:
        self.requester = requester
        self.name = name
        self.at_end = at_end
        self.answers: list[_Answer] = []
        self.outdated = False  # a description that was asked for in an earlier pass


class PageReads:
    """Reads the pages of lazy files.

    All workers share one fetch of each page, and a file keeps one version through a pass.
    """

    def __init__(self, allocator: Allocator, outbox: Outbox) -> None:
        self._allocator = allocator
        self._outbox = outbox
        self._files: OrderedDict[str, Info | None] = OrderedDict()  # `None` once it has changed
        self._earlier: dict[str, Info | None] = {}  # those of the pass before
        self._pass = 0
        self._ends = _RecentPages(_MAX_END_BYTES)  # apart, or the rest would soon push them out
        self._others = _RecentPages(_MAX_OTHER_BYTES)
        self._reading: dict[PageName | str, SharedRead] = {}
        self._now = 0.0

    def begin(self) -> None:
        """A pass begins, so each file is described again. Pages serve on if it is unchanged."""
        self._pass += 1
        self._earlier, self._files = self._files, OrderedDict()
        for read in self._reading.values():
            read.outdated = isinstance(read.name, str)

    @property
    def is_reading(self) -> bool:
        return bool(self._reading)

    def start(self, request: StorageRequest, call: ReadPages, now: float) -> None:
        """Answer a request for pages. Their reads take its batch's place in the queue."""
        self._now = now
        if request.batch:
            request.priority = request.batch.priority
        if request.task:
            request.task.asked_for_pages()
        self._describe(_Answer(request, call))

    def reads_ended(self, events: list[ReadEvent], now: float) -> None:
        self._now = now
        for event in events:
            self._finish(event.key, event)

    def _finish(self, read: SharedRead, event: ReadEvent) -> None:
        if isinstance(event, ReadDone | ReadFailed | Answered):
            del self._reading[read.name]
        if read.outdated:
            for answer in read.answers:
                self._describe(answer)
        elif isinstance(event, Answered):
            self._described(read, event.value)
        elif isinstance(event, ReadDone):
            assert not isinstance(read.name, str)
            data = event.buffers[0].view.tobytes()
            event.buffers[0].release()
            (self._ends if read.at_end else self._others).add(read.name, data)
            for answer in read.answers:
                self._put(answer, read.name[2], data)
        elif isinstance(event, ReadFailed):
            self._failed(read, event.error)

    # A file's size and version.

    def _describe(self, answer: _Answer) -> None:
        url, _, _, size, listed, _ = answer.call.span
        if info := self._files.get(url):
            self._gather(answer, info)
            return
        if url not in self._reading:
            read = self._reading[url] = SharedRead(self, url)
            stale = url in self._files
            known = None if stale or size is None or listed is None else Info(url, size, listed)
            earlier = self._earlier.pop(url, None)
            self._outbox.add(StartQuery(read, DescribeFile(url, known, earlier, stale)))
        self._reading[url].answers.append(answer)

    def _described(self, read: SharedRead, info: Info) -> None:
        assert isinstance(read.name, str)
        if info.is_folder:
            self._failed(read, StorageError("missing", read.name, "it is a folder, not a file"))
            return
        self._files[read.name] = info
        if len(self._files) > _MAX_FILES:
            self._files.popitem(last=False)
        for answer in read.answers:
            self._gather(answer, info)

    # Pages.

    def _gather(self, answer: _Answer, info: Info) -> None:
        (url, start, length, _, _, if_match), numbers = answer.call
        if if_match is not None and not same_version(if_match, info.version):
            self._restart_or_fail(answer, changed(url))  # it may be ours that is out of date
            return
        try:
            length = wanted_length(Read(url, start, length), info.size)
        except StorageError as error:
            self._reply(answer, error)
            return
        if (batch := answer.request.batch) and batch.run.early:
            batch.note_early([answer.call.span], [info.version])
        first = numbers.start * PAGE_BYTES
        offsets = range(first, min(numbers.stop * PAGE_BYTES, info.size), PAGE_BYTES)
        answer.info, answer.output = info, self._allocator.allocate(offsets.stop - first)
        answer.missing = len(offsets) + 1
        margin = max(PAGE_BYTES, length * _END_SHARE)
        for offset in offsets:
            name = url, info.version or self._pass, offset // PAGE_BYTES
            if data := self._ends.get(name) or self._others.get(name):
                self._put(answer, name[2], data)
                continue
            if name not in self._reading:
                at_end = not start + margin <= offset <= start + length - margin - PAGE_BYTES
                read = self._reading[name] = SharedRead(self, name, at_end)
                size = min(PAGE_BYTES, info.size - offset)
                span = url, offset, size, info.size, info.version, info.version
                self._outbox.reads.append(ReadRequest(read, answer.request.priority, (span,)))
            self._reading[name].answers.append(answer)
        self._count_off(answer)

    def _put(self, answer: _Answer, number: int, data: bytes) -> None:
        at = (number - answer.call.numbers.start) * PAGE_BYTES
        answer.output.view[at : at + len(data)] = data
        self._count_off(answer)

    def _failed(self, read: SharedRead, error: StorageError) -> None:
        if isinstance(read.name, str):
            for answer in read.answers:
                self._reply(answer, error)
            return
        url, version, _ = read.name
        if error.kind == "changed" and (info := self._files.get(url)) and info.version == version:
            self._files[url] = None
        for answer in read.answers:
            answer.error = error
            self._count_off(answer)

    def _count_off(self, answer: _Answer) -> None:
        answer.missing -= 1
        if answer.missing:
            return
        output, info, error = answer.output, answer.info, answer.error
        if error is None:
            seconds = self._now - answer.request.asked_at
            value = SharedPages(output.offset, output.size, info.size, info.version, seconds)
            self._reply(answer, value, output)
            return
        output.release()
        *_, if_match = answer.call.span
        if error.kind == "changed" and if_match is None:
            self._restart_or_fail(answer, error)  # the sample has no old bytes to mix with
        else:
            self._reply(answer, error)

    def _restart_or_fail(self, answer: _Answer, error: StorageError) -> None:
        """Try once more, after asking storage what the file is now."""
        if answer.restarted:
            self._reply(answer, error)
        else:
            answer.error, answer.restarted = None, True
            self._files[answer.call.url] = None
            self._describe(answer)

    def _reply(self, answer: _Answer, value: Any, buffer: Buffer | None = None) -> None:
        if answer.request.wanted:
            answer.request.reply(value, buffer, self._now)
        elif buffer:
            buffer.release()
