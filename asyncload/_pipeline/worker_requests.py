"""The scheduler's handling of the reads, stats and listings that user code asks for as it runs."""

from collections import OrderedDict
from typing import Any

from asyncload._ipc import protocol
from asyncload._ipc.arena import Allocator, Block
from asyncload._ipc.protocol import (
    BLOCK_BYTES,
    ReadBlocks,
    ReadFile,
    SharedBlocks,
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
    ReadRequest,
    StartQuery,
)
from asyncload._pipeline.state import Task, WorkerLoad
from asyncload._storage.base import Info, Read, StorageError
from asyncload._storage.context import changed, wanted_length
from asyncload._storage.versions import same_version

_MAX_DESCRIBED = 100_000  # files, at about 300 bytes each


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

    def record(self, url: str, *, small: bool) -> None:
        self._small[_extension(url)] = small and self._small.get(_extension(url), True)


def _extension(url: str) -> str:
    ending = url.rpartition(".")[2]
    return ending if ending.isalnum() and ending[0].isalpha() else ""


class StorageRequest:
    """One such call, while the read service has it. It is its own key there."""

    def __init__(self, call: StorageCall, priority: int, task: Task | None, now: float) -> None:
        self.call = call
        self.priority = priority
        self.task = task
        self.asked_at = now
        self._sizing = False  # a `ReadFile` is waiting for the file's size
        self._too_large = 0  # that size, if a read has shown it

    @property
    def wanted(self) -> bool:
        raise NotImplementedError

    def reply(self, value: Any, block: Block | None, now: float, outbox: Outbox) -> None:
        """Take the answer, and the block that it is in."""
        raise NotImplementedError

    def start(self, sizes: FileSizes, outbox: Outbox) -> None:
        """For any call but `ReadBlocks`, which `BlockReads` answers."""
        call, self._sizes, self._too_large = self.call, sizes, 0
        if isinstance(call, StatFile) and call.url[0] != "/":
            outbox.add(StartQuery(self, sizes.describe(call.url)))
        elif not isinstance(call, ReadFile):
            outbox.add(StartQuery(self, call))  # type: ignore[arg-type]
        elif call.max_size and sizes.in_doubt(call.url):
            self._ask_size(outbox)
        else:
            self._read(call, outbox)

    def finish(self, event: ReadDone | ReadFailed | Answered, now: float, outbox: Outbox) -> None:
        if isinstance(event, ReadDone):
            [block] = event.blocks
            if self.task and self.task.batch.run.early:
                span = self.call.url, 0, None, None, None, None
                self.task.batch.note_early([span], [event.version])
            value: Any = protocol.SharedFile(block.offset, block.size, event.version)
            self.reply(value, block, now, outbox)
            return
        value = event.value if isinstance(event, Answered) else event.error
        if isinstance(self.call, StatFile) and isinstance(value, Info) and value.url[0] != "/":
            self._sizes.remember(self.call.url, value)
        if self._sizing:
            self._sized(value, now, outbox)
        elif isinstance(value, TooLarge):  # its ranges will have to name its version
            self._too_large = value.size
            self._ask_size(outbox)
        else:
            self.reply(value, None, now, outbox)

    def _ask_size(self, outbox: Outbox) -> None:
        self._sizing = True
        outbox.add(StartQuery(self, DescribeFile(self.call.url, None, None, True)))

    def _sized(self, info: Info | StorageError, now: float, outbox: Outbox) -> None:
        """After most errors only a read will tell: a presigned URL allows nothing else."""
        call, self._sizing = self.call, False
        assert isinstance(call, ReadFile) and call.max_size
        size, version = info[1:3] if isinstance(info, Info) else (self._too_large, None)
        if size:
            self._sizes.record(call.url, small=size <= call.max_size)
        if isinstance(info, StorageError) and info.kind == "unavailable":
            self.reply(info, None, now, outbox)
        elif size > call.max_size or self._too_large:
            self.reply(TooLarge(size, version), None, now, outbox)
        else:
            self._read(call, outbox)

    def _read(self, call: ReadFile, outbox: Outbox) -> None:
        span = call.url, call.start, call.length, None, None, call.if_match
        outbox.reads.append(ReadRequest(self, self.priority, (span,), max_size=call.max_size))


class WorkerRequest(StorageRequest):
    """A call that a worker waits for."""

    def __init__(
        self, worker: WorkerLoad, request: protocol.Request, priority: int, now: float
    ) -> None:
        task = None if request.task is None else worker.tasks.get(request.task)
        super().__init__(request.call, priority, task, now)  # type: ignore[arg-type]
        self.worker = worker
        self.token = request.token
        worker.requests.add(self)

    @property
    def wanted(self) -> bool:
        """Not once its worker has exited."""
        return self in self.worker.requests

    def reply(self, value: Any, block: Block | None, now: float, outbox: Outbox) -> None:
        """The block stays lent to the worker until it says `Copied`, or exits."""
        worker = self.worker
        worker.requests.remove(self)
        if block:
            worker.files_to_copy[self.token] = block
        if task := self.task:
            waited = now - self.asked_at
            task.bytes_read += block.size if block else 0
            task.seconds_waited += waited
            task.longest_wait = max(task.longest_wait, waited)
        outbox.tell_worker(worker.slot, protocol.Reply(self.token, value))


# Answers `ReadBlocks`, so that all workers share one fetch of each block, and one version.
#
#     ReadBlocks --> size and version, once a file --> each block: in memory, on its way, or fetched
#
# It is part of the scheduler: plain synchronous code, which leaves its commands in the outbox.

# Containers keep their header and index at the ends. An mp4's index is about 1/300 of the file.
_END_SHARE = 1 / 128
_MAX_END_BYTES = 128 << 20  # the headers of 2,000 files
_MAX_OTHER_BYTES = 16 << 20  # for samples that overlap, and the inner nodes of an index
_MAX_FILES = 100_000  # whose size and version are remembered, at about 300 bytes each

BlockName = tuple[str, str | int, int]  # URL; version, or with none, the pass; and number


class _RecentBlocks:
    """The blocks that were used last, up to a number of bytes."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._blocks: OrderedDict[BlockName, bytes] = OrderedDict()

    def get(self, name: BlockName) -> bytes | None:
        if (data := self._blocks.get(name)) is not None:
            self._blocks.move_to_end(name)
        return data

    def add(self, name: BlockName, data: bytes) -> None:
        self._blocks[name] = data
        self._room -= len(data)
        while self._room < 0:
            self._room += len(self._blocks.popitem(last=False)[1])


class _Answer:
    """The reply to one `ReadBlocks`, while its blocks are gathered."""

    info: Info
    output: Block

    def __init__(self, request: StorageRequest, call: ReadBlocks, priority: int) -> None:
        self.request = request
        self.call = call
        self.priority = priority
        self.missing = 0  # blocks
        self.error: StorageError | None = None
        self.restarted = False


class SharedRead:
    """A read service's key: one block, or one file's description, and the answers that need it."""

    __slots__ = ("answers", "at_end", "name", "outdated")

    def __init__(self, name: BlockName | str, at_end: bool = False) -> None:
        self.name = name
        self.at_end = at_end
        self.answers: list[_Answer] = []
        self.outdated = False  # a description that was asked for in an earlier pass


class BlockReads:
    """The files and blocks of one pipeline. A file keeps one version through a pass."""

    def __init__(self, allocator: Allocator, outbox: Outbox) -> None:
        self._allocator = allocator
        self._outbox = outbox
        self._files: OrderedDict[str, Info | None] = OrderedDict()  # `None` once it has changed
        self._earlier: dict[str, Info | None] = {}  # those of the pass before
        self._pass = 0
        self._ends = _RecentBlocks(_MAX_END_BYTES)  # apart, or the rest would soon push them out
        self._others = _RecentBlocks(_MAX_OTHER_BYTES)
        self._reading: dict[BlockName | str, SharedRead] = {}
        self._now = 0.0

    def begin(self) -> None:
        """A pass begins, so each file is described again. Blocks serve on if it is unchanged."""
        self._pass += 1
        self._earlier, self._files = self._files, OrderedDict()
        for read in self._reading.values():
            read.outdated = isinstance(read.name, str)

    def start(self, request: StorageRequest, call: ReadBlocks, priority: int, now: float) -> None:
        self._now = now
        self._describe(_Answer(request, call, priority))

    def finish(self, event: ReadEvent, now: float) -> None:
        """Take the read service's event for a `SharedRead`."""
        self._now, read = now, event.key
        if isinstance(event, ReadDone | ReadFailed | Answered):
            del self._reading[read.name]
        if read.outdated:
            for answer in read.answers:
                self._describe(answer)
        elif isinstance(event, Answered):
            self._described(read, event.value)
        elif isinstance(event, ReadDone):
            data = event.blocks[0].view.tobytes()
            event.blocks[0].release()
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
            read = self._reading[url] = SharedRead(url)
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

    # Blocks.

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
        if (task := answer.request.task) and task.batch.run.early:
            task.batch.note_early([answer.call.span], [info.version])
        first = numbers.start * BLOCK_BYTES
        offsets = range(first, min(numbers.stop * BLOCK_BYTES, info.size), BLOCK_BYTES)
        answer.info, answer.output = info, self._allocator.allocate(offsets.stop - first)
        answer.missing = len(offsets) + 1
        margin = max(BLOCK_BYTES, length * _END_SHARE)
        for offset in offsets:
            name = url, info.version or self._pass, offset // BLOCK_BYTES
            if data := self._ends.get(name) or self._others.get(name):
                self._put(answer, name[2], data)
                continue
            if name not in self._reading:
                at_end = not start + margin <= offset <= start + length - margin - BLOCK_BYTES
                read = self._reading[name] = SharedRead(name, at_end)
                size = min(BLOCK_BYTES, info.size - offset)
                span = url, offset, size, info.size, info.version, info.version
                self._outbox.reads.append(ReadRequest(read, answer.priority, (span,)))
            self._reading[name].answers.append(answer)
        self._count_off(answer)

    def _put(self, answer: _Answer, number: int, data: bytes) -> None:
        at = (number - answer.call.numbers.start) * BLOCK_BYTES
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
            value = SharedBlocks(output.offset, output.size, info.size, info.version, seconds)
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

    def _reply(self, answer: _Answer, value: Any, block: Block | None = None) -> None:
        if answer.request.wanted:
            answer.request.reply(value, block, self._now, self._outbox)
        elif block:
            block.release()
