"""Lazy files, which are fetched a page at a time as they are read, and the samples that read them.

    attempt --a page is not here--> void: ask for it, run other samples --it arrives--> attempt

A void attempt is abandoned. The next starts from the top under the sample's seed, with the pages of
those before it. Switching samples in the middle of a read would repeat nothing, but h5py and
soundfile hold a lock while they read, and the next sample would wait for it for ever.
"""

import errno
import functools
import io
import operator
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from asyncload._errors import redact
from asyncload._ipc.protocol import ENTRY_GONE, PAGE_BYTES, DecodeTask, Failure, ReadPages
from asyncload._sources.file import File, Span, opened_as, opener, span_of
from asyncload._storage.base import StorageError
from asyncload._workers.io_client import IOClient, PageData

_MAX_FETCH = 128  # pages: 8 MiB, the lower end of what AWS advises for a range
_MAX_HELD = 4 * _MAX_FETCH  # enough for an index at one end of a file and data at the other
_FIRST_WAIT = 0.03  # seconds that a read is expected to take, until one has been timed
_MAX_VOID_BYTES = 16 << 20  # a sample that has read more waits: many such would fill the memory
_MAX_SHORT_READS = 256  # code that goes on reading in a void attempt is retrying, so it gets data
_EXPIRED = (
    "a lazy file can be used only until decode returns. Read from it inside decode, and keep "
    "neither the file nor anything that was opened on it"
)


class HeldPages:
    """The pages that one reader has of one file, and the choice of which to fetch next.

    That choice depends on this reader's own reads and nothing else. So the same reads ask for the
    same pages in every run, and find them all in the cache.
    """

    def __init__(self, end: int) -> None:
        """Nothing is read from the offset `end` on."""
        self.end = end
        self.fetched = 0  # bytes, in all
        self._pages: dict[int, memoryview] = {}  # by number, oldest first

    def at(self, offset: int) -> memoryview | None:
        """The bytes from this offset to the end of its page, if that is held."""
        number, skip = divmod(offset, PAGE_BYTES)
        page = self._pages.get(number)
        return None if page is None else page[skip:]

    def lacking(self, start: int, stop: int, *, ahead: bool) -> range:
        """The numbers of the pages to fetch for these bytes.

        With `ahead`, as many as are held just before them, so a long read takes few round trips
        and at most twice its bytes.
        """
        first, last = start // PAGE_BYTES, (min(stop, self.end) - 1) // PAGE_BYTES
        while first <= last and first in self._pages:
            first += 1
        if ahead:
            run = next((n for n in range(_MAX_FETCH) if first - n - 1 not in self._pages), None)
            last = max(last, first + (_MAX_FETCH if run is None else run) - 1)
        last = min(last, first + _MAX_FETCH - 1, (self.end - 1) // PAGE_BYTES)
        while last >= first and last in self._pages:
            last -= 1
        return range(first, last + 1)

    def add(self, first: int, data: bytes) -> None:
        """Take consecutive pages, of which the first has this number."""
        view = memoryview(data)
        self.fetched += len(view)
        for number, at in enumerate(range(0, len(view), PAGE_BYTES), first):
            self._pages.pop(number, None)
            self._pages[number] = view[at : at + PAGE_BYTES]
        while len(self._pages) > _MAX_HELD:
            del self._pages[next(iter(self._pages))]

    def clear(self) -> None:
        self._pages.clear()


class PagedFile(io.BufferedIOBase):
    """The bytes of `pages` from `start` on, as a read-only file.

    `fetch(numbers)` adds those pages, or raises. If it does neither, the read comes up short.
    Lazy files and the large files of `wrap` are both this, and differ only in how they wait.
    """

    mode = "rb"

    def __init__(
        self, name: Any, pages: HeldPages, fetch: Callable[[range], None], start: int = 0
    ) -> None:
        self.name = name
        self._pages = pages
        self._fetch = fetch
        self._start = start
        self._size = pages.end - start
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.seek(0, os.SEEK_CUR)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._check_open()
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        position = operator.index(offset) + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        everything = size is None or size < 0
        return b"".join(self._take(self._size if everything else operator.index(size)))  # type: ignore[arg-type]

    def read1(self, size: int = -1, /) -> bytes:
        return self.read(io.DEFAULT_BUFFER_SIZE if size < 0 else size)

    def readinto(self, buffer: Any, /) -> int:
        view, filled = memoryview(buffer).cast("B"), 0
        for piece in self._take(len(view)):
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
        return filled

    def peek(self, size: int = 0, /) -> bytes:
        """`readline` uses this, and without it would read a byte at a time."""
        data = self.read(max(size, 512))
        self.seek(-len(data), os.SEEK_CUR)
        return data

    def prefetch(self, start: int, length: int) -> None:
        """Fetch these bytes together, for a reader that is about to take them in small reads."""
        self._check_open()
        start, stop = self._start + max(start, 0), self._start + min(start + length, self._size)
        if numbers := self._pages.lacking(start, stop, ahead=False):
            self._fetch(numbers)

    def narrow(self, start: int, size: int) -> None:
        """Become this part of the file, as for a zip's member after its header."""
        self._start, self._size = self._start + start, max(0, min(size, self._size - start))
        self._position = 0

    def __repr__(self) -> str:
        return f"<asyncload file name={self.name!r}>"

    def _take(self, count: int) -> list[memoryview]:
        """Move on by this many bytes, or to the end, and give them in pieces."""
        self._check_open()
        at = self._start + self._position
        stop, pieces = min(at + count, self._start + self._size), []
        while at < stop:
            if (piece := self._pages.at(at)) is None:
                self._fetch(self._pages.lacking(at, stop, ahead=True))
                piece = self._pages.at(at)
            if not piece:
                break
            pieces.append(piece[: stop - at])
            at += len(pieces[-1])
        self._position = at - self._start
        return pieces

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")


class NotFetchedYet(Exception):
    """Ends a void attempt. It is an `Exception` because PyAV lets no other kind through."""

    def __str__(self) -> str:
        return (
            "this part of a lazy file is on its way, and decode will be run again when it is here"
        )


def spans_to_read(files: list[File], *, for_versions: bool) -> list[Span]:
    """What to read ahead for an item: its ordinary files.

    A decoded entry is stored under the versions that were read for it, so `for_versions` adds one
    byte of each lazy file. Those come last, where `fill` leaves them.
    """
    spans = [span_of(file) for file in files if not file.lazy]
    if for_versions:
        lazy = [span_of(file) for file in files if file.lazy]
        spans += [(url, 0, 1, size, listed, if_match) for url, _, _, size, listed, if_match in lazy]
    return spans


class _OpenTask:
    """A decode task in progress."""

    def __init__(self, task: DecodeTask, done: Callable[[list[Any]], None]) -> None:
        self.task = task
        self.done = done
        self.results: list[Any] = [None] * len(task.indices)
        self.unfinished = len(task.indices)


class _Stored:
    """What a sample has of one of its lazy files, from one attempt to the next."""

    def __init__(self, file: File) -> None:
        self.span = span_of(file)
        self.indexed = self.span[5] is not None  # its offsets came from an index of one version
        self.pages: HeldPages | None = None  # until the first answer gives the size


class _LazySample:
    """A sample that has met a lazy file."""

    def __init__(self) -> None:
        self.stored: dict[File, _Stored] = {}
        self.error: BaseException | None = None  # it fails with this, whatever `decode` does
        self.awaited = 0  # requests; while there are any, the attempt is void
        self.files: list[_LazyFile] = []  # those of this attempt
        self.short_reads = 0
        self.began = 0.0  # this attempt, in CPU time


class _LazyFile(PagedFile):
    """What `decode` gets."""

    on_expired_read: Callable[[], None] | None = None

    def _take(self, count: int) -> list[memoryview]:
        if self.on_expired_read:
            self.on_expired_read()
        return super()._take(count)

    def _check_open(self) -> None:
        if self.on_expired_read:
            raise ValueError(_EXPIRED)
        super()._check_open()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise ValueError(_EXPIRED)


class LazyRunner:
    """Runs a worker's decode tasks. `make(task, place)` gives a sample or a `Failure`.

    A sample with no lazy file is made in one attempt, and costs next to nothing more.
    """

    def __init__(self, client: IOClient, make: Callable[[DecodeTask, int], Any]) -> None:
        self._client = client
        self._make = make
        self._jobs: dict[int, _OpenTask] = {}
        self._running: tuple[_OpenTask, int] | None = None
        self._sample: _LazySample | None = None  # the running one, if it has met a lazy file
        self._expected_wait = _FIRST_WAIT
        self._lock = threading.Lock()  # `decode` may read from threads of its own
        self._thread = 0
        self._outer_hook: Callable[[Any], Any] | None = None

    def run(self, task: DecodeTask, done: Callable[[list[Any]], None]) -> None:
        """Start the task. Now or later, `done` gets its results."""
        job = self._jobs[task.id] = _OpenTask(task, done)
        token = opener.set(self._open)
        try:
            for place in range(len(task.indices)):
                self._attempt(job, place, None)
        finally:
            opener.reset(token)

    def cancel(self, task: DecodeTask) -> None:
        self._jobs.pop(task.id, None)

    def is_void(self) -> bool:
        """Whether the running attempt has lacked some bytes, so that its result means nothing."""
        return self._sample is not None and bool(self._sample.awaited or self._sample.error)

    def check(self) -> None:
        """Raise if the running attempt is void."""
        if self._sample and self.is_void():
            raise NotFetchedYet

    def close_files(self) -> None:
        """`decode` has returned. Raise if what it gave is not to be used."""
        if self._sample:
            self._expire(self._sample)
            self.check()

    # Attempts.

    def _attempt(self, job: _OpenTask, place: int, sample: _LazySample | None) -> None:
        self._running, self._sample = (job, place), sample
        if self._client.inline:
            self._hook_unraisable()
        try:
            result = None if sample and sample.error else self._make(job.task, place)
        finally:
            sample, self._running, self._sample = self._sample, None, None
            if sample:
                self._expire(sample)
            if self._outer_hook:
                sys.unraisablehook, self._outer_hook = self._outer_hook, None
        if sample:
            if self._client.inline and isinstance(sample.error, KeyboardInterrupt | SystemExit):
                raise sample.error
            if sample.error:
                result = Failure.of(sample.error)
            elif sample.awaited:
                return
            if (
                type(result) is Failure
                and result != ENTRY_GONE
                and sample.stored
                and not result.url
            ):
                result = result._replace(url=redact(next(iter(sample.stored)).url))
        job.results[place] = result
        job.unfinished -= 1
        if not job.unfinished:
            del self._jobs[job.task.id]
            job.done(job.results)

    def _arrived(
        self,
        job: _OpenTask,
        place: int,
        sample: _LazySample,
        stored: _Stored,
        first: int,
        answer: Any,
    ) -> None:
        sample.awaited -= 1
        if sample.error is None and self._jobs.get(job.task.id) is job:
            self._accept(sample, stored, first, answer)
            if sample.error or not sample.awaited:
                token = opener.set(self._open)
                try:
                    self._attempt(job, place, sample)
                finally:
                    opener.reset(token)

    def _expire(self, sample: _LazySample) -> None:
        while sample.files:
            file = sample.files.pop()
            file.on_expired_read = self._read_too_late
            file.close()

    def _read_too_late(self) -> None:
        """Fail the running sample too, since soundfile would take the error for the file's end."""
        if self._running:
            self._sample = self._sample or _LazySample()
            self._sample.error = self._sample.error or ValueError(_EXPIRED)

    def _hook_unraisable(self) -> None:
        if self._outer_hook is None:
            self._outer_hook, sys.unraisablehook = sys.unraisablehook, self._unraisable

    def _unraisable(self, report: Any) -> None:
        """soundfile reads through a callback, which can only print the exception that ends it.

        It takes that for the end of the file, lazy or in memory, so Ctrl-C is kept for later.
        """
        if self._running and isinstance(report.exc_value, KeyboardInterrupt | SystemExit):
            self._sample = self._sample or _LazySample()
            self._sample.error = report.exc_value
        elif self._outer_hook and not self.is_void():
            self._outer_hook(report)

    # Files.

    def _open(self, file: File) -> Any:
        """What `decode` gets for a lazy file. If that is not here yet, `check` will raise."""
        sample = self._sample = self._sample or _LazySample()
        self._hook_unraisable()
        if not sample.files:
            sample.began, sample.short_reads = time.thread_time(), 0
            self._thread = threading.get_ident()
        if (stored := sample.stored.get(file)) is None:
            stored = sample.stored[file] = _Stored(file)
            first = file.start // PAGE_BYTES
            self._request(sample, stored, range(first, first + 1))
        if stored.pages is None:
            return None
        fetch = functools.partial(self._fetch, sample, stored)
        sample.files.append(_LazyFile(redact(file.url), stored.pages, fetch, file.start))
        return opened_as(file, sample.files[-1])

    def _fetch(self, sample: _LazySample, stored: _Stored, numbers: range) -> None:
        """Void the attempt, or wait for the pages if that loses less time."""
        assert self._running and stored.pages
        job, place = self._running
        with self._lock:
            if self.is_void():  # PyAV prints any exception after the first
                sample.short_reads += 1
                if sample.short_reads <= _MAX_SHORT_READS:
                    return
            elif (
                threading.get_ident() == self._thread
                and time.thread_time() - sample.began < self._expected_wait
                and stored.pages.fetched < _MAX_VOID_BYTES
            ):
                self._request(sample, stored, numbers)
                raise NotFetchedYet
            if sample.error is None:
                try:
                    answer = self._client.call(ReadPages(stored.span, numbers), job.task.id)
                except StorageError as error:
                    answer = error
                except BaseException as error:  # such as Ctrl-C, which a library may swallow
                    sample.error = error
                    raise
                self._client.beat(job.task.id, place)
                self._accept(sample, stored, numbers.start, answer)
            if sample.error:
                raise sample.error

    def _request(self, sample: _LazySample, stored: _Stored, numbers: range) -> None:
        assert self._running
        job, place = self._running
        sample.awaited += 1
        arrived = functools.partial(self._arrived, job, place, sample, stored, numbers.start)
        self._client.request(ReadPages(stored.span, numbers), arrived, job.task.id)

    def _accept(
        self, sample: _LazySample, stored: _Stored, first: int, answer: PageData | StorageError
    ) -> None:
        url, start, length, _, _, _ = stored.span
        if isinstance(answer, StorageError):
            if answer.kind == "changed" and not stored.indexed:
                reason = "it changed while it was being read. Leave files alone during a run"
                answer = StorageError("changed", url, reason)
            sample.error = answer
            return
        # The longest of recent waits: most answers may be headers, which come from memory.
        self._expected_wait = max(answer.seconds, 0.95 * self._expected_wait)
        if stored.pages is None:
            stored.pages = HeldPages(answer.file_size if length is None else start + length)
            stored.span = url, start, length, answer.file_size, None, answer.version
        stored.pages.add(first, answer.data)
