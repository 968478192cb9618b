"""A seekable binary file over aligned blocks that are fetched as they are read.

Lazy files and the large files of `wrap` are both this. They differ only in how they wait.
"""

import errno
import io
import operator
import os
from collections.abc import Callable
from typing import Any

from asyncload._ipc.protocol import BLOCK_BYTES

_MAX_FETCH = 128  # blocks: 8 MiB, the lower end of what AWS advises for a range
_MAX_HELD = 4 * _MAX_FETCH  # enough for an index at one end of a file and data at the other


class HeldBlocks:
    """The blocks that one reader has of one file, and the choice of which to fetch next.

    That choice depends on this reader's own reads and nothing else. So the same reads ask for the
    same blocks in every run, and find them all in the cache.
    """

    def __init__(self, end: int) -> None:
        """Nothing is read from the offset `end` on."""
        self.end = end
        self.fetched = 0  # bytes, in all
        self._blocks: dict[int, memoryview] = {}  # by number, oldest first

    def at(self, offset: int) -> memoryview | None:
        """The bytes from this offset to the end of its block, if that is held."""
        number, skip = divmod(offset, BLOCK_BYTES)
        block = self._blocks.get(number)
        return None if block is None else block[skip:]

    def lacking(self, start: int, stop: int, *, ahead: bool) -> range:
        """The numbers of the blocks to fetch for these bytes.

        With `ahead`, as many as are held just before them, so a long read takes few round trips
        and at most twice its bytes.
        """
        first, last = start // BLOCK_BYTES, (min(stop, self.end) - 1) // BLOCK_BYTES
        while first <= last and first in self._blocks:
            first += 1
        if ahead:
            run = next((n for n in range(_MAX_FETCH) if first - n - 1 not in self._blocks), None)
            last = max(last, first + (_MAX_FETCH if run is None else run) - 1)
        last = min(last, first + _MAX_FETCH - 1, (self.end - 1) // BLOCK_BYTES)
        while last >= first and last in self._blocks:
            last -= 1
        return range(first, last + 1)

    def add(self, first: int, data: bytes) -> None:
        """Take consecutive blocks, of which the first has this number."""
        view = memoryview(data)
        self.fetched += len(view)
        for number, at in enumerate(range(0, len(view), BLOCK_BYTES), first):
            self._blocks.pop(number, None)
            self._blocks[number] = view[at : at + BLOCK_BYTES]
        while len(self._blocks) > _MAX_HELD:
            del self._blocks[next(iter(self._blocks))]

    def clear(self) -> None:
        self._blocks.clear()


class BlockFile(io.BufferedIOBase):
    """The bytes of `blocks` from `start` on, as a read-only file.

    `fetch(numbers)` adds those blocks, or raises. If it does neither, the read comes up short.
    """

    mode = "rb"

    def __init__(
        self, name: Any, blocks: HeldBlocks, fetch: Callable[[range], None], start: int = 0
    ) -> None:
        self.name = name
        self._blocks = blocks
        self._fetch = fetch
        self._start = start
        self._size = blocks.end - start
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
        if numbers := self._blocks.lacking(start, stop, ahead=False):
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
            if (piece := self._blocks.at(at)) is None:
                self._fetch(self._blocks.lacking(at, stop, ahead=True))
                piece = self._blocks.at(at)
            if not piece:
                break
            pieces.append(piece[: stop - at])
            at += len(pieces[-1])
        self._position = at - self._start
        return pieces

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")
