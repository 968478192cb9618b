"""Runs one pipeline's tasks on another's workers, for a stream, whose lanes only one can keep.

    keeper:  Task --errand_for--> Errand        ErrandDone --settle--> Task.finish
                                    |               ^
    lender:                         '--> Borrowed --'   (on any of its workers)

A task's message travels with the bytes of its inputs, and its answer with those of its output.
Neither side knows what kind of task it is. This is part of the scheduler: plain synchronous code.
"""

from collections.abc import Sequence

from asyncload._ipc.arena import Buffer
from asyncload._ipc.protocol import (
    CallTask,
    CollateTask,
    Crash,
    DecodeTask,
    Errand,
    ErrandDone,
    ErrandReads,
    Region,
    RunSpec,
    TaskDone,
    ToWorker,
    Written,
)
from asyncload._order.plan import BatchIndices
from asyncload._pipeline.batches import BatchFlow
from asyncload._pipeline.commands import TellTrainer
from asyncload._pipeline.state import Batch, RunQueue, Suspect, Task, WorkerLoad


def errand_for(flow: BatchFlow, worker: WorkerLoad, task: Task, message: ToWorker) -> Errand:
    """What a borrowed worker is sent in place of a task's message."""
    assert worker.loan is not None and isinstance(message, DecodeTask | CollateTask | CallTask)
    if isinstance(message, DecodeTask):
        regions = [*map(Region, message.inputs.offsets, message.inputs.sizes)]
    else:
        regions = [*(message.inputs if isinstance(message, CallTask) else message.parts)]
    view, batch = flow.allocator.arena.view, task.batch
    return Errand(
        loan=worker.loan,
        slot=worker.slot,
        message=message,
        inputs=[view[offset : offset + size].tobytes() for offset, size in regions],
        name=task.name,
        size=task.size,
        is_long=task.is_long,
        priority=batch.priority if batch else -1,
        early=bool(batch and batch.run.early),
    )


def settle(flow: BatchFlow, task: Task, answer: ErrandDone) -> None:
    """Leave a task as it would be had one of our own workers just done it."""
    if answer.output is not None:
        offset = task.grow_output(len(answer.output)).offset
        flow.allocator.arena.view[offset : offset + len(answer.output)] = answer.output
    task.bytes_read, task.seconds_waited, task.longest_wait, read_pages, early_files = answer.reads
    if read_pages:
        task.asked_for_pages()
    for url, (listed, version) in early_files.items():
        assert task.batch
        task.batch.note_early([(url, 0, None, None, listed, None)], [version])


class Borrowed(Task):
    """The keeper's task, in the lender. Whatever becomes of it, the keeper is told, and decides."""

    batch: Batch

    def __init__(self, flow: BatchFlow, errand: Errand) -> None:
        self._flow, self._errand = flow, errand._replace(inputs=[])
        self.name, self.size, self.is_long = errand.name, errand.size, errand.is_long
        # It stands for the keeper's batch: it orders the task's reads, and notes the early ones.
        run = RunQueue(RunSpec(-1, 0, 0, None), early=errand.early)
        self.batch = Batch(errand.priority, run, 0, BatchIndices([], []), flow.now)
        self._inputs = [flow.allocator.allocate(len(data)) for data in errand.inputs]
        for buffer, data in zip(self._inputs, errand.inputs, strict=True):
            buffer.view[:] = data
        self._output: Buffer | None = None
        self._crashed_at: int | None = None

    def message(self, task_id: int) -> ToWorker:
        message = self._errand.message
        regions = [Region(buffer.offset, buffer.size) for buffer in self._inputs]
        if isinstance(message, CallTask):
            return message._replace(id=task_id, inputs=regions)
        output = self.grow_output(message.output.size)
        if isinstance(message, CollateTask):
            return message._replace(id=task_id, parts=regions, output=output)
        inputs = message.inputs._replace(offsets=[region.offset for region in regions])
        return message._replace(id=task_id, inputs=inputs, output=output)

    def grow_output(self, size: int) -> Region:
        if self._output:
            self._output.release()
        self._output = self._flow.allocator.allocate(size)
        return Region(self._output.offset, size)

    def asked_for_pages(self) -> None:
        self.batch.read_lazily = True

    def finish(self, done: TaskDone) -> None:
        output = None
        if self._output and isinstance(done.outcome, Written):
            output = self._output.view[: done.outcome.size].tobytes()
        elif self._output and isinstance(self._errand.message, CallTask):
            output = self._output.view.tobytes()
        self._answer(done, output)

    def suspects(self, place: int) -> Sequence[Suspect]:
        self._crashed_at = place
        return ()

    def retry(self, guilty: Sequence[Suspect], how: str) -> None:
        self._answer(Crash(self._crashed_at, how), None)

    def describe(self, place: int) -> str:
        return f"a worker's {self.name} task"

    def _answer(self, end: TaskDone | Crash, output: bytes | None) -> None:
        errand, batch = self._errand, self.batch
        self._flow.allocator.release([*self._inputs, *filter(None, [self._output])])
        waits = self.seconds_waited, self.longest_wait
        reads = ErrandReads(self.bytes_read, *waits, batch.read_lazily, batch.early_files)
        answer = ErrandDone(errand.loan, errand.slot, errand.message.id, end, output, reads)
        self._flow.outbox.add(TellTrainer(answer))
