"""`arrays`: from arguments to a table of rows."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncload._arguments import check_options, whole
from asyncload._errors import DecodeError, ReadError, redact, show
from asyncload._sources.archives.zip import MAGICS
from asyncload._sources.arrays.arguments import Wanted, wanted_arrays
from asyncload._sources.arrays.contents import describe, locate, named
from asyncload._sources.arrays.layout import Element, Layout
from asyncload._sources.arrays.npy import MAGIC
from asyncload._sources.arrays.pt import Unread
from asyncload._sources.arrays.table import ArrayTable, Rows, element_text
from asyncload._sources.listing import Options, for_each
from asyncload._sources.reader import Remote, naming
from asyncload._sources.source import Source
from asyncload._storage.base import Backend

Url = str | os.PathLike[str]

# Labels beside wide rows would double the requests, so they are read once and kept.
_HELD_ROW = 256
_HELD_TOTAL = 16 << 20
# A row of a strided view is read with the gaps in it, while they are no more than this.
_MOST_WASTE = 4096
_MOST_SPREAD = 4


def arrays(
    url: Url | Sequence[Url] | Mapping[Any, Url],
    *,
    key: str | Sequence[str | None] | Mapping[Any, str | None] | None = None,
    dtype: Any = None,
    window: int | None = None,
    stride: int | None = None,
    storage_options: Options = None,
) -> Source:
    """The rows of an array in a `.npy`, stored `.npz`, `.safetensors` or `.pt` file.

    `key` names the array where a file has several. A tuple or dict of URLs, or of keys, gives a
    tuple or dict of rows. With `dtype`, the file is raw numbers with no header. With `window`, an
    item is that many rows, and items begin `stride` rows apart (by default, `window`).
    `decode` gets arrays, not bytes.
    """
    from asyncload._storage import sync

    options = check_options(storage_options)
    if window is not None:
        window = whole("window", window)
    elif stride is not None:
        raise ValueError(f"stride={stride!r} needs a window")
    step = (window or 1) if stride is None else whole("stride", stride)
    nest, names, wanted = wanted_arrays(url, key, dtype)
    rows, count = sync.run(lambda storage: _open(storage, wanted, window, step), options)
    return Source._of(ArrayTable(rows, count, nest, names), options)


async def _open(
    storage: Backend, wanted: list[Wanted], window: int | None, stride: int
) -> tuple[list[Rows], int]:
    opened: dict[int, tuple[Rows, int, Remote]] = {}

    async def open_one(number: int) -> None:
        url = wanted[number].url
        info = await storage.stat(url)
        if info.is_folder:
            raise ReadError(f"{show(url)} is a folder; arrays reads one file", url=redact(url))
        reader = Remote(storage, info)
        with naming(url):
            array, start = await _find(reader, wanted[number])
            row = _row_of(array, window)
        step = array.strides[0] * stride if row.extent else 0
        place = (url, info.size, info.version, info.version, start, step)
        rows = Rows(*place, element_text(row.element), row.shape, row.strides)
        opened[number] = rows, array.shape[0], reader

    await for_each(range(len(wanted)), open_one)
    columns, lengths, readers = zip(*(opened[number] for number in sorted(opened)), strict=True)
    if len(set(lengths)) > 1:
        listing = ", ".join(f"{n:,} in {show(w.url)}" for w, n in zip(wanted, lengths, strict=True))
        raise ValueError(f"the arrays must have the same number of rows, but there are {listing}")
    count = (lengths[0] - (window or 1)) // stride + 1
    widest = max(columns, key=lambda rows: rows.layout.extent)
    for rows, reader in zip(columns, readers, strict=True):
        total = (count - 1) * rows.step + rows.layout.extent
        narrow = max(rows.step, rows.layout.extent) <= _HELD_ROW
        if rows is not widest and count and narrow and total <= _HELD_TOTAL:
            rows.held = np.frombuffer(await reader.read(rows.start, total), np.uint8)
    return list(columns), count


async def _find(reader: Remote, wanted: Wanted) -> tuple[Layout, int]:
    if wanted.raw is not None:
        return await _raw(reader, wanted.url, wanted.raw), 0
    found = list(named(await describe(reader)))
    plain = [entry for entry in found if not isinstance(entry[1], Unread)] or found
    matches = plain if wanted.key is None else [entry for entry in found if entry[0] == wanted.key]
    if not found:
        raise DecodeError("it holds no arrays")
    if len(matches) != 1:
        names = ", ".join(f"{name!r:.80}" for name, _ in plain[:20]) + ", ..." * (len(plain) > 20)
        advice = "leave key out" if names == "''" else f"give key= as one of {names}"
        problem = "several arrays" if matches else "no array"
        called = "" if wanted.key is None else f" named {wanted.key!r}"
        raise ValueError(f"{show(wanted.url)} holds {problem}{called}: {advice}")
    return await locate(reader, matches[0][1])


async def _raw(reader: Remote, url: str, element: Element) -> Layout:
    lead = bytes(await reader.read(0, min(len(MAGIC), reader.size)))
    name = redact(url).lower()
    zipped = name.endswith((".npz", ".pt", ".pth")) and lead.startswith(MAGICS)
    if lead == MAGIC or zipped or name.endswith(".safetensors"):
        raise ValueError(f"{show(url)} has a header that states its dtype: leave dtype out")
    count, rest = divmod(reader.size, element.dtype.itemsize)
    if rest:
        raise DecodeError(
            f"its {reader.size:,} bytes are not a whole number of {element.dtype.itemsize}-byte "
            "values, so it is truncated or the dtype is wrong"
        )
    return Layout(element, (count,))


def _row_of(array: Layout, window: int | None) -> Layout:
    if not array.shape:
        raise DecodeError("the array is a single number, and has no rows")
    if window is None:
        row = Layout(array.element, array.shape[1:], array.strides[1:])
    elif window > array.shape[0]:
        raise DecodeError(f"it has {array.shape[0]:,} rows, fewer than one window of {window:,}")
    else:
        row = Layout(array.element, (window, *array.shape[1:]), array.strides)
    if row.extent > max(row.nbytes * _MOST_SPREAD, row.nbytes + _MOST_WASTE):
        raise DecodeError(
            "the array is in Fortran order or is a strided view, so each row is scattered over the "
            "file. Save it again from np.ascontiguousarray(array) or tensor.contiguous()."
        )
    return row
