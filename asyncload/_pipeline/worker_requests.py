"""The scheduler's handling of the reads, stats and listings that user code asks for as it runs."""

from typing import Any

from asyncload._ipc import protocol
from asyncload._ipc.arena import Block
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
        worker.requests.add(self)

    @property
    def wanted(self) -> bool:
        """Not once its worker has exited."""
        return self in self.worker.requests

    def start(self, call: protocol.StorageCall, priority: int, outbox: Outbox) -> None:
        if type(call) is protocol.ReadFile:
            url, start, length, max_size, if_match = call
            span = url, start, length, None, None, if_match
            outbox.reads.append(ReadRequest(self, priority, (span,), None, False, max_size))
        else:
            outbox.add(StartQuery(self, call))  # type: ignore[arg-type]

    def finish(self, event: ReadDone | ReadFailed | Answered, now: float, outbox: Outbox) -> None:
        if isinstance(event, ReadDone):
            [block] = event.blocks
            value = protocol.SharedFile(block.offset, block.size, event.version)
            self.reply(value, block, now, outbox)
        else:
            self.reply(
                event.value if isinstance(event, Answered) else event.error, None, now, outbox
            )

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
