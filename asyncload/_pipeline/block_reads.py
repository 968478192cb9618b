"""Answers `ReadBlocks`, so that all workers share one fetch of each block, and one version.

    ReadBlocks --> size and version, once a file --> each block: in memory, on its way, or fetched

It is part of the scheduler: plain synchronous code, which leaves its commands in the outbox.
"""

from collections import OrderedDict
from typing import Any

from asyncload._ipc.arena import Allocator, Block
from asyncload._ipc.protocol import BLOCK_BYTES, ReadBlocks, SharedBlocks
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
from asyncload._pipeline.worker_requests import StorageRequest
from asyncload._storage.base import Info, Read, StorageError
from asyncload._storage.context import changed, wanted_length
from asyncload._storage.versions import same_version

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
