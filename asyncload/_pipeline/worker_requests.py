"""The scheduler's handling of the reads, stats and listings that user code asks for as it runs."""

from typing import Any

from asyncload._ipc import protocol
from asyncload._pipeline.commands import (
    Answered,
    Outbox,
    ReadDone,
    ReadFailed,
    ReadRequest,
    StartQuery,
)
from asyncload._pipeline.state import Task, WorkerLoad


class WorkerRequest:
    """One such call, while the read service has it. It is its own key there."""

    __slots__ = ("asked_at", "task", "token", "worker")

    def __init__(self, worker: WorkerLoad, token: int, task: Task | None, now: float) -> None:
        self.worker = worker
        self.token = token
        self.task = task
        self.asked_at = now

    @property
    def wanted(self) -> bool:
        """Not once its worker has exited."""
        return self in self.worker.requests

    def start(self, call: protocol.StorageCall, priority: int, outbox: Outbox) -> None:
        self.worker.requests.add(self)
        if type(call) is protocol.ReadFile:
            url, start, length, max_size, if_match = call
            span = url, start, length, None, None, if_match
            outbox.reads.append(ReadRequest(self, priority, (span,), None, False, max_size))
        else:
            outbox.add(StartQuery(self, call))  # type: ignore[arg-type]

    def finish(self, event: ReadDone | ReadFailed | Answered, now: float, outbox: Outbox) -> None:
        """Reply. A file stays lent to the worker until it says `Copied`, or exits."""
        worker, size = self.worker, 0
        worker.requests.remove(self)
        value: Any
        if isinstance(event, ReadDone):
            block = worker.files_to_copy[self.token] = event.blocks[0]
            value, size = protocol.SharedFile(block.offset, block.size, event.version), block.size
        else:
            value = event.value if isinstance(event, Answered) else event.error
        if task := self.task:
            waited = now - self.asked_at
            task.bytes_read += size
            task.seconds_waited += waited
            task.longest_wait = max(task.longest_wait, waited)
        outbox.tell_worker(worker.slot, protocol.Reply(self.token, value))
