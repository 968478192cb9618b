"""Reads regular CSV with pyarrow, a block at a time on a few threads.

Each block is typed and appended while it is in the CPU's cache. Reading the whole file as text
first takes twice the memory, and up to three times as long.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from asyncload._sources.manifest.arrow import buffers, chunks
from asyncload._sources.manifest.cells import Habits, evident_numbers, plain_numbers
from asyncload._sources.manifest.header import Header
from asyncload._sources.manifest.sheet import Data

BLOCK = 1 << 21
_MOST_THREADS = 4


def read_blocks(data: Data, header: Header, texts: list[bool], habits: Habits) -> list[Any] | None:
    """The columns: plain numbers as numbers, unless in `texts`, and the rest as text.

    None if the file is irregular, a cell spans two blocks, or a column changes its type.
    """
    whole = pa.py_buffer(data)

    def parse(span: slice) -> list[Any] | None:
        quoted = data.find(b'"', span.start, span.stop) >= 0
        body, delimiter = whole[span], header.delimiter
        if quoted and not (strictly_quoted(body, delimiter) or well_quoted(body, delimiter)):
            return None
        return read_text(body, header, quoted)

    spans = list(_spans(data, header.end))
    first = parse(spans[0]) if spans else None
    if first is None:
        return None
    columns = []
    for cells, is_text in zip(first, texts, strict=True):
        numbers = None if is_text else evident_numbers(cells, habits)
        columns.append(_Growing(None if numbers is None else numbers.type, len(spans)))

    def prepare(span: slice) -> list[Any] | None:
        block = first if span is spans[0] else parse(span)
        return block and [column.fit(cells) for column, cells in zip(columns, block, strict=True)]

    with closing(_in_order(prepare, spans)) as blocks:
        for block in blocks:
            if block is None or any(values is None for values in block):
                return None
            for column, values in zip(columns, block, strict=True):
                column.extend(values)
    return [column.finish() for column in columns]


def _spans(data: Data, start: int) -> Iterator[slice]:
    while start < len(data):
        stop = data.find(b"\n", start + BLOCK) + 1 or len(data)
        yield slice(start, stop)
        start = stop


def _in_order(work: Callable[[slice], Any], spans: list[slice]) -> Generator[Any, None, None]:
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads, "asyncload-manifest") as pool:
        running: deque[Future[Any]] = deque()
        for span in spans:
            running.append(pool.submit(work, span))
            if len(running) > threads:
                yield running.popleft().result()
        for future in running:
            yield future.result()


class _Pile:
    """An array that is appended to. NumPy asks for huge pages, and copies without the GIL."""

    def __init__(self, dtype: Any, blocks: int) -> None:
        self.size = 0
        self._array = np.empty(0, dtype)
        self._blocks = blocks

    def more(self, count: int) -> NDArray[Any]:
        """The next elements, to be filled. Room that is never filled costs no memory."""
        start, self.size = self.size, self.size + count
        if self.size > len(self._array):
            room = 2 * self.size if start else count * self._blocks * 5 // 4 + 1
            old, self._array = self._array, np.empty(room, self._array.dtype)
            self._array[:start] = old[:start]
        return self._array[start : self.size]

    def buffer(self) -> Any:
        return pa.py_buffer(self._array[: self.size])


class _Growing:
    """A column of numbers of one Arrow type, or with None, of text."""

    def __init__(self, kind: Any, blocks: int) -> None:
        self.kind = kind
        self.count = 0
        dtypes = {None: np.uint8, pa.int64(): np.int64, pa.float64(): np.float64}
        self.data = _Pile(dtypes[kind], blocks)
        self.offsets = _Pile(np.int64, blocks)

    def fit(self, cells: Any) -> Any:
        return cells if self.kind is None else plain_numbers(cells, [self.kind])

    def extend(self, values: Any) -> None:
        for chunk in chunks(values):
            self.count += len(chunk)
            if self.kind is None:
                data, offsets = buffers(chunk)
                ends = offsets[1:] if self.offsets.size else offsets
                np.add(ends, self.data.size, out=self.offsets.more(len(ends)), dtype=np.int64)
            else:
                data = chunk.to_numpy()
            self.data.more(len(data))[:] = data

    def finish(self) -> Any:
        parts = [self.offsets, self.data] if self.kind is None else [self.data]
        kind = pa.large_string() if self.kind is None else self.kind
        if not self.count:
            return pa.array([], kind)
        return pa.Array.from_buffers(kind, self.count, [None, *(part.buffer() for part in parts)])


def strictly_quoted(body: Any, delimiter: str) -> bool:
    """Whether every quote opens a cell, closes one or is doubled, as CSV writers have it.

    This implies `well_quoted`, which takes four times as long.
    """
    data = np.frombuffer(body, np.uint8)
    marks = np.flatnonzero(data == ord('"'))
    # At either end of the block, clipping makes a quote its own neighbour.
    outside = data.take(marks[::2] - 1, mode="clip"), data.take(marks[1::2] + 1, mode="clip")
    allowed = f'"{delimiter}\r\n'.encode()
    return not len(marks) % 2 and not any(o.tobytes().translate(None, allowed) for o in outside)


def well_quoted(body: Any, delimiter: str) -> bool:
    """pyarrow lets a stray quote swallow the rows after it, so check that there is none."""
    ends = re.escape(delimiter).replace("\\\t", r"\t") + r"\r\n"
    cell = rf'(?:"(?:[^"]|"")*"| *(?:[^" {ends}][^{ends}]*)?)'
    offsets = pa.array([0, body.size], pa.int64()).buffers()[1]
    whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, body])
    return bool(pc.match_substring_regex(whole, rf"\A{cell}(?:[{ends}]{cell})*\z")[0].as_py())


def read_text(body: Any, header: Header, quoted: bool) -> list[Any] | None:
    """Every column as trimmed text, or None if the rows differ in width."""
    keys = [str(number) for number in range(len(header.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=keys, block_size=2 * BLOCK, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, quote_char=quoted and '"', newlines_in_values=quoted
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = [_trimmed(column) for column in table.columns]
    for filler in [""] * len(keys), header.names:  # blank rows, and the header again
        if not _has_length(columns[0], len(filler[0].encode())):
            continue
        same = pc.equal(columns[0], filler[0])
        for column, text in zip(columns[1:], filler[1:], strict=True):
            if pc.any(same).as_py():
                same = pc.and_(same, pc.equal(column, text))
        if pc.any(same).as_py():
            columns = [column.filter(pc.invert(same)) for column in columns]
    return columns


def _trimmed(cells: Any) -> Any:
    for data, _ in map(buffers, cells.chunks):
        if data.size and data.view(np.int8).min() <= ord(" "):  # or not ASCII
            return pc.utf8_trim_whitespace(cells)
    return cells


def _has_length(cells: Any, length: int) -> bool:
    return any((np.diff(buffers(chunk)[1]) == length).any() for chunk in cells.chunks)
