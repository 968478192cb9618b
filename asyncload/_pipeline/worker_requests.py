"""The scheduler's handling of the reads, stats and listings that user code asks for as it runs."""

from typing import Any

from asyncload._ipc import protocol
from asyncload._ipc.arena import Block
from asyncload._ipc.protocol import ReadFile, StatFile, StorageCall, TooLarge
from asyncload._pipeline.commands import (
    Answered,
    DescribeFile,
    Outbox,
    ReadDone,
    ReadFailed,
    ReadRequest,
    StartQuery,
)
from asyncload._pipeline.state import Task, WorkerLoad
from asyncload._storage.base import Info, StorageError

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
