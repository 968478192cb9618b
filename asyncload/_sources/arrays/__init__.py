"""`arrays`: a source of the rows of array files, from its arguments to its table."""

import ast
import contextlib
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from asyncload._arguments import check_options, whole
from asyncload._errors import DecodeError, redact, show
from asyncload._sources.archives.zip import MAGICS, ends_as_zip
from asyncload._sources.arrays.contents import Unsupported, describe, locate, named
from asyncload._sources.arrays.layout import MAGIC, ArrayLayout, Element, check_dtype, torch_element
from asyncload._sources.compression import codec_of
from asyncload._sources.file import File, url_text
from asyncload._sources.listing import Options, absolute, find_shards, for_each, for_each_file
from asyncload._sources.reader import RemoteReader, naming
from asyncload._sources.source import Source, source_of
from asyncload._sources.storable import Rebuilt
from asyncload._sources.strings import common_start, fingerprint_of
from asyncload._sources.table import EpochKey, Span, SpanTable, Table
from asyncload._sources.views import Chain
from asyncload._storage.base import Backend, Info

Url = str | os.PathLike[str]

_CODINGS = re.compile(r"\b(?:gzip|deflate|br|zstd|compress)\b", re.IGNORECASE)
_LFS_POINTER = b"version https://git-lfs"
_LEAD = 4096
_JOIN_ADVICE = (
    "To join shards end to end, give a pattern, as in arrays('train-*.npy'), or use "
    "sum(arrays(url) for url in urls)"
)

# Labels beside wide rows would double the requests, so they are read once and kept.
_MAX_HELD_ROW = 256
_MAX_HELD_TOTAL = 16 << 20
# A row of a strided view is read with the gaps in it, while they are no more than this.
_MAX_WASTE = 4096
_MAX_SPREAD = 4

Name = tuple[str, ...]  # runs of letters, and numbers without their leading zeros

_DIGITS = "0123456789"
_TOKEN = re.compile(r"[0-9]+|[^\W0-9_]+")
# What writers number or hash their shards by.
_SERIAL = re.compile(r"(?=[0-9a-f-]*[0-9])\b[0-9a-f][0-9a-f-]{6,}[0-9a-f](?![a-z])|[0-9]+")
# A number that only tells two views apart, as in x1 and x2, follows a word other than these.
_SHARD_NUMBER = re.compile(
    r"(?:^|[^a-z0-9]|shard|part|chunk|batch|split|file|data|train|val|test|tokens)[0-9]|0[0-9]"
)


# Rows as items. Nothing is kept for each row: its offset follows from its index


class _Row(File):
    """The byte range of one row, which `decode` gets as an array."""

    __module__ = (
        "asyncload._sources.arrays.table"  # in the keys of decoded entries: see `_migrations`
    )
    __slots__ = ("_layout",)

    def __init__(self, span: Span, layout: ArrayLayout) -> None:
        self._set_span(span)
        self._layout = layout

    def _convert(self, data: bytes) -> Any:
        return self._layout.build(data)

    def _convert_lazily(self, stream: Any) -> Any:
        return self._convert(stream.read())


class Rows(Rebuilt):
    """One array's rows: the first at `start` in the file, and the others `step` bytes apart.

    `held` has the bytes from `start` on, for an array that is too narrow to be worth requests.
    `pinned` is each span's `if_match`, under the name that the saved format uses.
    """

    kind = "arrays.rows"

    def __init__(
        self,
        url: str,
        size: int,
        listed: str | None,
        pinned: str | None,
        start: int,
        step: int,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        held: NDArray[np.uint8] | None = None,
    ) -> None:
        self.url, self.size, self.listed, self.pinned = url, size, listed, pinned
        self.start, self.step, self.dtype, self.held = start, step, dtype, held
        self.shape, self.strides = shape, strides
        self.layout = ArrayLayout(_stored_element(dtype), shape, strides)

    def span(self, index: int) -> Span:
        start = self.start + index * self.step
        return self.url, start, self.layout.extent, self.size, self.listed, self.pinned

    def part(self, index: int) -> Any:
        if self.held is None:
            return _Row(self.span(index), self.layout)
        start = index * self.step
        return self.layout.build(self.held.data[start : start + self.layout.extent])


def _stored_element(text: str) -> Element:
    element = torch_element(text) or Element(descr_to_dtype(ast.literal_eval(text)))
    check_dtype(element.dtype)
    return element


class ArrayTable(Rebuilt, Table):
    """The rows of one or more arrays, side by side.

    `nest` is an item's shape: "one", "tuple" or "dict". `names` are a dict's keys.
    """

    kind = "arrays"

    def __init__(self, columns: list[Rows], count: int, nest: str, names: list[Any]) -> None:
        self.columns, self.count, self.nest, self.names = columns, count, nest, names
        self._ranged = [column for column in columns if column.held is None]

    def __len__(self) -> int:
        return self.count

    def item(self, index: int, epoch_key: EpochKey) -> Any:
        return self._shaped([column.part(index) for column in self.columns])

    def filled(self, index: int, epoch_key: EpochKey, payloads: Sequence[bytes]) -> Any:
        data = iter(payloads)
        return self._shaped(
            [c.layout.build(next(data)) if c.held is None else c.part(index) for c in self.columns]
        )

    def _shaped(self, parts: list[Any]) -> Any:
        if self.nest == "dict":
            return dict(zip(self.names, parts, strict=True))
        return parts[0] if self.nest == "one" else tuple(parts)

    def span_table(self) -> SpanTable:
        return self

    def spans(self, indices: Sequence[int], epoch_key: EpochKey) -> list[Sequence[Span]]:
        return [[column.span(index) for column in self._ranged] for index in map(int, indices)]

    def held_files(self) -> dict[str, str]:
        ranged = {column.url for column in self._ranged}
        return {c.url: c.pinned for c in self.columns if c.pinned and c.url not in ranged}

    def fingerprint(self) -> str:
        columns = [(redact(c.url), c.start, c.step, c.dtype, c.layout.shape) for c in self.columns]
        return fingerprint_of(self.kind, self.count, self.names, columns)

    def unlisted(self) -> Table:
        table: Table = self.replace(columns=[rows.replace(listed=None) for rows in self.columns])
        return table


Shard = tuple[list[Rows], int]  # the arrays that are read side by side, and their number of items


# From arguments to a table


def arrays(
    url: Url | Sequence[Url] | Mapping[Any, Url],
    *,
    key: str | Sequence[str | None] | Mapping[Any, str | None] | None = None,
    dtype: Any = None,
    window: int | None = None,
    stride: int | None = None,
    offset: int | Sequence[int] | Mapping[Any, int] = 0,
    storage_options: Options = None,
) -> Source:
    """The rows of an array in a `.npy`, stored `.npz`, `.safetensors` or `.pt` file.

    The format is known by the file's contents. `decode` gets a writable NumPy array in native byte
    order, or a torch tensor where NumPy lacks the dtype, as with bfloat16. No code in a `.pt` file
    is run, and a tensor can be taken from one that also holds other objects.

    Beside a wider array, one with rows of up to 256 bytes and up to 16 MiB in all, such as labels,
    is read once and kept in the source. Each new dataset checks that its file has not changed.

    A strided view or an array in Fortran order is read if a row spans at most 4 times its bytes, or
    4 KiB more. Compressed files, arrays of Python objects, and sparse, quantized, nested or
    conjugate tensors are refused. So are `.pt` files from before torch 1.6 or from a big-endian
    machine.

    Args:
        url: A file, or a pattern for shards. Shards must agree in dtype and row shape, and are
            joined in the order of their names, so `10` comes before `2`. A tuple, list or dict of
            URLs is read side by side, and gives a tuple or dict of rows. Their shards are paired by
            name.
        key: The array's name, where a file has several. In a nested `.pt`, join the keys and
            positions with dots, as in `"train.0"`. A tuple or dict of names takes several arrays
            from one file, or one from each URL.
        dtype: The type of a raw file's numbers, as a NumPy or torch dtype or its name: one, or one
            for each URL.
        window: Make each item this many rows. A window never spans two shards, and a short last one
            is left out.
        stride: The rows from the start of one window to the next. By default it is `window`.
        offset: The bytes of header to skip in a raw file: one number, or one for each URL.
        storage_options: Credentials and settings, as fsspec spells them.
    """
    from asyncload._storage import sync

    options = check_options(storage_options)
    if window is not None:
        window = whole("window", window)
    elif stride is not None:
        raise ValueError(f"stride={stride!r} needs a window")
    step = (window or 1) if stride is None else whole("stride", stride)
    nest, names, wanted = array_requests(url, key, dtype, offset)
    shards = sync.run(lambda storage: _open_shards(storage, wanted, window, step), options)
    if nest == "tuple" and look_like_shards([one.url for one in wanted], isinstance(url, list)):
        forms = {(one.key, _form(rows)) for one, rows in zip(wanted, shards[0][0], strict=True)}
        if len(forms) == 1:
            raise ValueError(
                f"{show(wanted[0].url)} and {len(wanted) - 1:,} more look like shards of one "
                f"array, but each item would have a row of every one. {_JOIN_ADVICE}. To read "
                "them side by side, pass a dict"
            )
    tables: list[Table] = [ArrayTable(rows, count, nest, names) for rows, count in shards]
    return source_of(tables[0] if len(tables) == 1 else Chain(tables), options)


class ArrayRequest(NamedTuple):
    """One array that the caller asked for. `raw` is its element if the file has no header."""

    url: str
    key: str | None
    raw: Element | None
    offset: int


def array_requests(
    url: Any, key: Any, dtype: Any, offset: Any
) -> tuple[str, list[Any], list[ArrayRequest]]:
    """The kind of nest that an item is, its keys, and the array for each."""
    nest, names = _nest_of(url if _is_nest(url) else key)
    given = {"url": url, "key": key, "dtype": dtype, "offset": offset}
    columns = zip(*(_spread(name, v, nest, names) for name, v in given.items()), strict=True)
    return nest, names, [_checked(*column) for column in columns]


def _is_nest(value: object) -> bool:
    return isinstance(value, tuple | list | Mapping)


def _nest_of(value: Any) -> tuple[str, list[Any]]:
    if not _is_nest(value):
        return "one", [0]
    if not value:
        raise ValueError(f"arrays needs at least one array, got {value!r}")
    if isinstance(value, Mapping):
        return "dict", list(value)
    return "tuple", list(range(len(value)))


def _spread(name: str, value: Any, nest: str, names: list[Any]) -> list[Any]:
    """An argument's value for each array."""
    if not _is_nest(value):
        return [value] * len(names)
    if nest == "dict" and isinstance(value, Mapping) and set(value) <= set(names):
        return [value.get(part) for part in names]
    if nest == "tuple" and not isinstance(value, Mapping) and len(value) == len(names):
        return list(value)
    raise ValueError(f"{name} must be one value, or have the same shape as url, got {value!r}")


def _checked(url: object, key: object, dtype: Any, offset: Any) -> ArrayRequest:
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be the name of an array, as a string, got {key!r}")
    if key is not None and dtype is not None:
        raise ValueError(f"dtype is for raw files, which have no names, but key is {key!r}")
    start = 0 if offset is None else whole("offset", offset, least=0)
    if start and dtype is None:
        raise ValueError(f"offset={offset!r} is for a raw file, and needs a dtype")
    return ArrayRequest(
        url_text("url", url), key, None if dtype is None else _element(dtype), start
    )


def _element(dtype: Any) -> Element:
    if element := torch_element(str(dtype).removeprefix("torch.")):
        return element
    advice = f"dtype must be a type of fixed size, such as 'uint16', got {dtype!r}"
    try:
        parsed = np.dtype(dtype)
    except TypeError:
        raise TypeError(advice) from None
    if parsed.hasobject or parsed.subdtype or not parsed.itemsize:
        raise ValueError(advice)
    return Element(parsed)


async def _open_shards(
    storage: Backend, wanted: list[ArrayRequest], window: int | None, stride: int
) -> list[Shard]:
    """Open every shard concurrently. A shard has one file of each pattern."""
    patterns = list(dict.fromkeys(one.url for one in wanted))
    found = await for_each(patterns, lambda pattern: find_shards(storage, pattern))
    paired = pair_by_name(dict(zip(patterns, found, strict=True)))
    files = list(zip(*(paired[one.url] for one in wanted), strict=True))

    async def open_one(infos: Sequence[Info]) -> Shard:
        readers = [RemoteReader(storage, info) for info in infos]
        return await _open_shard(readers, wanted, window, stride, len(files))

    shards = await for_each_file("Opening arrays", files, open_one)
    if window and not any(count for _, count in shards):
        with naming(wanted[0].url):
            raise DecodeError(f"its rows are fewer than one window of {window:,}")
    _check_alike(shards)
    return shards


async def _open_shard(
    readers: list[RemoteReader],
    wanted: list[ArrayRequest],
    window: int | None,
    stride: int,
    shards: int,
) -> Shard:
    async def open_one(number: int) -> tuple[Rows, int]:
        url, size, version, _ = readers[number].info
        with naming(url):
            array, start = await _find(readers[number], wanted[number]._replace(url=url))
            row = _row_of(array, window)
        step = array.strides[0] * stride if row.extent else 0
        position = (url, size, version, version, start, step)
        dtype = row.element.torch_name or repr(dtype_to_descr(row.element.dtype))
        return Rows(*position, dtype, row.shape, row.strides), array.shape[0]

    columns, lengths = zip(*await for_each(range(len(wanted)), open_one), strict=True)
    if len(set(lengths)) > 1:
        listing = ", ".join(
            f"{n:,} in {show(c.url)}" for c, n in zip(columns, lengths, strict=True)
        )
        alike = len(set(map(_form, columns))) == 1
        raise ValueError(
            f"the arrays must have the same number of rows, but there are {listing:.1000}"
            + f". {_JOIN_ADVICE}" * alike
        )
    count = max(0, (lengths[0] - (window or 1)) // stride + 1)
    widest = max(columns, key=lambda rows: rows.layout.extent)
    for rows, reader in zip(columns, readers, strict=True):
        total = (count - 1) * rows.step + rows.layout.extent
        narrow = max(rows.step, rows.layout.extent) <= _MAX_HELD_ROW
        if rows is not widest and count and narrow and total * shards <= _MAX_HELD_TOTAL:
            rows.held = np.frombuffer(await reader.read(rows.start, total), np.uint8)
    return list(columns), count


def _form(rows: Rows) -> str:
    return f"{rows.layout.element}{list(rows.layout.shape)}"


def _check_alike(shards: list[Shard]) -> None:
    """Refuse a pattern that has caught files of another kind, such as labels among features."""
    for columns, _ in shards[1:]:
        for pair in zip(shards[0][0], columns, strict=True):
            forms = [_form(rows) for rows in pair]
            if forms[0] != forms[1]:
                raise ValueError(
                    f"the shards differ: an item is {forms[0]} in {show(pair[0].url)} and "
                    f"{forms[1]} in {show(pair[1].url)}. Narrow the pattern, or if that is meant, "
                    "use sum(arrays(url) for url in urls)"
                )


async def _find(reader: RemoteReader, wanted: ArrayRequest) -> tuple[ArrayLayout, int]:
    await _check_not_encoded(reader)
    if wanted.raw is not None:
        return await _raw(reader, wanted.url, wanted.raw, wanted.offset), wanted.offset
    found = list(named(await describe(reader)))
    plain = [entry for entry in found if not isinstance(entry[1], Unsupported)] or found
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


async def _check_not_encoded(reader: RemoteReader) -> None:
    """Refuse compressed bytes, which `dtype` would otherwise turn into plausible numbers."""
    lead = bytes(await reader.read(0, min(_LEAD, reader.size)))
    if coding := _CODINGS.search(reader.encoding or ""):
        raise DecodeError(
            f"it is served with Content-Encoding: {coding[0]}, so a row cannot be read by range. "
            "Store it uncompressed, and without that header."
        )
    if lead.startswith(b"\x1f\x8b\x08"):  # which two tokens may match, so see that it inflates
        with contextlib.suppress(zlib.error):
            zlib.decompressobj(wbits=31).decompress(lead)
            raise DecodeError("it is compressed with gzip: run `gunzip` on it.")
    if codec := codec_of(lead, shortest_mark=4):
        raise DecodeError(f"it is compressed with {codec.name}: run `{codec.command}` on it.")
    if lead.startswith(_LFS_POINTER):
        raise DecodeError("it is a Git LFS pointer: run `git lfs pull`.")


async def _raw(reader: RemoteReader, url: str, element: Element, offset: int) -> ArrayLayout:
    lead = bytes(await reader.read(0, min(len(MAGIC), reader.size)))
    name = redact(url).lower()
    zipped = name.endswith((".npz", ".pt", ".pth")) and lead.startswith(MAGICS)
    if not offset and (lead == MAGIC or zipped or name.endswith(".safetensors")):
        raise ValueError(f"{show(url)} has a header that states its dtype: leave dtype out")
    if not offset and lead.startswith(MAGICS) and await ends_as_zip(reader):
        raise DecodeError("it is a zip. Extract it, or for a .npz or .pt file leave dtype out.")
    if offset > reader.size:
        raise DecodeError(f"it has {reader.size:,} bytes, fewer than offset={offset:,}")
    count, rest = divmod(reader.size - offset, element.dtype.itemsize)
    if rest:
        raise DecodeError(
            f"its {reader.size - offset:,} bytes of data are not a whole number of "
            f"{element.dtype.itemsize}-byte values, so it is truncated, or dtype or offset is wrong"
        )
    return ArrayLayout(element, (count,))


def _row_of(array: ArrayLayout, window: int | None) -> ArrayLayout:
    if not array.shape:
        raise DecodeError("the array is a single number, and has no rows")
    if window is None:
        row = ArrayLayout(array.element, array.shape[1:], array.strides[1:])
    else:
        row = ArrayLayout(array.element, (window, *array.shape[1:]), array.strides)
    if row.extent > max(row.nbytes * _MAX_SPREAD, row.nbytes + _MAX_WASTE):
        raise DecodeError(
            "the array is in Fortran order or is a strided view, so each row is scattered over the "
            "file. Save it again from np.ascontiguousarray(array) or tensor.contiguous()."
        )
    return row


# What the names of array files say: which belong side by side, and which are shards of one


def look_like_shards(urls: list[str], in_list: bool) -> bool:
    """Whether these names differ only in their numbers, other than a tuple such as (x1, x2)."""
    names = [redact(url).lower() for url in urls]
    if len(set(names)) == 1 or len({_SERIAL.sub("0", n.replace("_", "-")) for n in names}) > 1:
        return False
    start = common_start(names).rfind("/") + 1
    return in_list or len(names) > 2 or any(_SHARD_NUMBER.search(n[start:]) for n in names)


def pair_by_name(found: dict[str, list[Info]]) -> dict[str, list[Info]]:
    """Each pattern's files, ordered so that the nth of every pattern is the same shard.

    The order is that of the first pattern's files. A file with no partner is an error.
    """
    if len({len(infos) for infos in found.values()}) > 1:
        listing = ", ".join(f"{len(infos):,} for {show(url)}" for url, infos in found.items())
        raise ValueError(f"the arrays must have the same number of files, but there are {listing}")
    (first, leaders), *others = found.items()
    paired = {first: leaders}
    for pattern, infos in others:
        names = _shard_names(leaders)
        partners = dict(zip(_shard_names(infos), infos, strict=True))
        paired[pattern] = []
        for leader, name in zip(leaders, names, strict=True):
            partner = partners.pop(name, None)
            if partner is None or _contradict(_numbers(first, leader), _numbers(pattern, partner)):
                raise ValueError(
                    f"shards read side by side are paired by name, but nothing in {show(pattern)} "
                    f"is named like {show(leader.url)}. Add the shard if it is missing, or pair "
                    "them yourself: sum(arrays(pair) for pair in zip(xs, ys))"
                )
            paired[pattern].append(partner)
    return paired


def _shard_names(infos: list[Info]) -> list[Name]:
    """What tells each of one pattern's files from the rest: its path less what all paths share."""
    paths = [redact(info.url) for info in infos]
    names = [_tokens(middle) for middle in _middles(paths, paths)]
    if len({len(name) for name in names}) == 1:
        varying = [at for at, column in enumerate(zip(*names, strict=True)) if len(set(column)) > 1]
        return [tuple(name[at] for at in varying) for name in names]
    shared = {word for word in set(names[0]).intersection(*names) if word[0] not in _DIGITS}
    return [tuple(token for token in name if token not in shared) for name in names]


def _numbers(pattern: str, info: Info) -> Name:
    """The numbers in a file's path that the pattern's wildcards and braces stand for."""
    path, spelt = redact(info.url), redact(absolute(pattern))
    [middle] = _middles([path], [path, spelt]) if path != spelt else [""]
    return tuple(token for token in _tokens(middle) if token[0] in _DIGITS)


def _contradict(one: Name, other: Name) -> bool:
    """Whether two files are numbered alike and by other numbers, as 2023-01 and 2024-01 are."""
    return len(one) == len(other) and one != other


def _middles(paths: list[str], texts: list[str]) -> list[str]:
    """The paths without the start and end that all the texts share. No number is cut in two."""
    start = len(common_start(texts).rstrip(_DIGITS))
    end = len(common_start([text[start:][::-1] for text in texts]).rstrip(_DIGITS))
    return [path[start : len(path) - end] for path in paths]


def _tokens(text: str) -> Name:
    return tuple(str(int(t)) if t[0] in _DIGITS else t for t in _TOKEN.findall(text))
