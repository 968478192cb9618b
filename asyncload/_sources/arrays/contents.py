"""Telling the array formats apart, and finding or loading the arrays in each."""

from collections.abc import Iterable, Iterator
from typing import Any

from asyncload._errors import DecodeError
from asyncload._sources.archives.member import STORED, ArchiveMember
from asyncload._sources.archives.zip import MAGICS, data_start, zip_members
from asyncload._sources.arrays.layout import ArrayLayout, StoredArray
from asyncload._sources.arrays.npy import MAGIC, npy_header
from asyncload._sources.arrays.pt import (
    LEGACY_MAGIC,
    TorchValue,
    Unsupported,
    member_contents,
    pickle_member,
    pt_contents,
)
from asyncload._sources.arrays.safetensors import safetensors_header
from asyncload._sources.reader import MemoryReader, Reader, check_inflated, finish


async def describe(reader: Reader) -> Any:
    """The file's nest, with a `StoredArray` for each array, or in a `.npz`, an `ArchiveMember`."""
    lead = bytes(await reader.read(0, min(32, reader.size)))
    if lead.startswith(MAGIC):
        array = StoredArray(*await npy_header(reader, 0, reader.size))
        await _check_nothing_follows(reader, [array])
        return array
    if lead.startswith(MAGICS):
        members = await zip_members(reader)
        if main := pickle_member(members):
            return await pt_contents(reader, members, main)
        if members and not any(member.name.endswith(".npy") for member in members):
            raise DecodeError("it is a zip with no arrays in it. Use archives() for its members.")
        return {m.name.removesuffix(".npy"): m for m in members if m.name.endswith(".npy")}
    if LEGACY_MAGIC in lead:
        raise DecodeError(
            "it is in the format of torch before 1.6, which has no index of its tensors. "
            "Convert it once: torch.save(torch.load(old, weights_only=True), new)"
        )
    if lead[8:9] == b"{":
        arrays = await safetensors_header(reader)
        await _check_nothing_follows(reader, arrays.values())
        return arrays
    raise DecodeError(
        f"it is not a .npy, .npz, .safetensors or .pt file: it begins with {lead[:12]!r}. "
        "For a raw file of numbers, give arrays() a dtype."
    )


async def _check_nothing_follows(reader: Reader, arrays: Iterable[StoredArray]) -> None:
    """Refuse a file that holds more than its header tells of, since the rest would be lost."""
    end = max((array.offset + array.layout.extent for array in arrays), default=reader.size)
    if end == reader.size:
        return
    if await reader.read(end, min(len(MAGIC), reader.size - end)) == MAGIC:
        raise DecodeError(
            "it holds several arrays, saved one after another. Call np.load on the open file once "
            "for each, and save them joined by np.concatenate, or side by side with np.savez."
        )
    raise DecodeError(
        f"{reader.size - end:,} bytes follow the data that its header describes, as when rows or "
        f"files are appended. Save it again whole, or cut them off with `truncate -s {end}`."
    )


def named(
    nest: Any, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, StoredArray | ArchiveMember | Unsupported]]:
    """The arrays in a nest. A name is the keys and positions that lead there, joined by dots."""
    if isinstance(nest, StoredArray | ArchiveMember | Unsupported):
        yield ".".join(path), nest
    elif isinstance(nest, dict | list | tuple):
        for key, value in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from named(value, (*path, str(key)))


async def locate(
    reader: Reader, array: StoredArray | ArchiveMember | Unsupported
) -> tuple[ArrayLayout, int]:
    """An array's layout, and where in the file it begins."""
    if isinstance(array, Unsupported):
        raise array.refusal()
    member = array if isinstance(array, ArchiveMember) else array.member
    if member is not None and member.method != STORED:
        raise DecodeError(
            f"{member.name!r} is compressed, so a row cannot be read without all before it. Save "
            "it with np.savez, np.save or torch.save; or, if the file is one sample, read it "
            "whole with files() and decoders.array()."
        )
    start = 0 if member is None else await data_start(reader, member)
    if isinstance(array, ArchiveMember):
        array = StoredArray(*await npy_header(reader, start, array.size))
    return array.layout, start + array.offset


async def load(reader: MemoryReader) -> Any:
    """Everything in the file."""
    return _Loader(reader).load(await describe(reader))


class _Loader:
    """Builds the arrays of a described file, within the limit on what it may grow to."""

    def __init__(self, reader: MemoryReader) -> None:
        self._reader = reader
        self._last: tuple[ArchiveMember, MemoryReader] | None = (
            None  # views of one storage come together
        )
        self._growth = -reader.size

    def load(self, nest: Any) -> Any:
        if isinstance(nest, Unsupported):
            raise nest.refusal()
        owned = (
            isinstance(nest, ArchiveMember) and nest.method != STORED
        )  # inflated for this array alone
        if isinstance(nest, ArchiveMember):
            nest = StoredArray(*finish(npy_header(self._open(nest), 0, nest.size)), nest)
        if isinstance(nest, StoredArray):
            self._growth += nest.layout.nbytes
            check_inflated("the file", self._growth)
            reader = self._reader if nest.member is None else self._open(nest.member)
            return nest.layout.build(
                finish(reader.read(nest.offset, nest.layout.extent)), owned=owned
            )
        if isinstance(nest, dict):
            return type(nest)({self._key(key): self.load(value) for key, value in nest.items()})
        if isinstance(nest, set):
            return set(map(self._key, nest))
        if isinstance(nest, list | tuple):
            return type(nest)(self.load(part) for part in nest)
        return nest.build() if isinstance(nest, TorchValue) else nest

    def _key(self, key: Any) -> Any:
        if any(isinstance(part, StoredArray) for _, part in named(key)):
            raise Unsupported("a tensor as a key or in a set").refusal()
        return self.load(key)

    def _open(self, member: ArchiveMember) -> MemoryReader:
        if self._last is None or self._last[0] != member:
            check_inflated("the file", self._growth + member.size)
            self._last = member, MemoryReader(finish(member_contents(self._reader, member)))
        return self._last[1]
