"""Telling the array formats apart, and finding or loading the arrays in each."""

import io
import pickle
import pickletools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from asyncload._errors import DecodeError
from asyncload._sources.archives.zip import MAGICS, data_start, unpack, zip_members
from asyncload._sources.arrays.layout import (
    MAGIC,
    ArrayLayout,
    Element,
    StoredArray,
    counts,
    npy_header,
    safetensors_header,
    torch_element,
)
from asyncload._sources.reader import (
    MAX_HEADER,
    STORED,
    ArchiveMember,
    MemoryReader,
    Reader,
    check_inflated,
    check_limit,
    check_range,
    finish,
)

LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

_MAX_VALUES = 10_000_000
_MAX_DEPTH = 100
_STORAGES = {
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Int": "int32",
    "Long": "int64",
    "Short": "int16",
}

_UNSUPPORTED = {
    "_rebuild_meta_tensor_no_storage": "a meta tensor, which has no data",
    "_rebuild_nested_tensor": "a nested tensor",
    "_rebuild_qtensor": "a quantized tensor",
    "_rebuild_sparse_tensor": "a sparse tensor",
}

_PLAIN_TENSOR = object()


# Where the tensors are in a file from `torch.save`, found without torch and running nothing
#
# The file is a zip of one pickle and a member for each storage. Every name that the pickle asks for
# is answered from this module, so the most that it can do is build a description.


@dataclass(frozen=True)
class Unsupported:
    """Stands where the file holds something other than a plain tensor or plain data."""

    what: str

    def refusal(self) -> DecodeError:
        return DecodeError(
            f"it holds {self.what}. Only dense tensors and plain data are loaded, so that no code "
            "from the file is run. Save those, or decode it with torch.load(io.BytesIO(data))."
        )


@dataclass(frozen=True)
class TorchValue:
    """Stands for a dtype, or with `arguments` a device, until torch is needed to make it."""

    name: str
    arguments: tuple[Any, ...] | None = None

    def build(self) -> Any:
        import torch

        try:
            found = getattr(torch, self.name)
            return found if self.arguments is None else found(*self.arguments)
        except (AttributeError, RuntimeError, TypeError) as error:
            raise DecodeError(f"this torch cannot make its {self.name}: {error}") from error


class _Placeholder:
    """What any unknown class or function becomes. It swallows whatever a pickle does to it."""

    what = ""

    def __new__(cls, *args: object, **options: object) -> "_Placeholder":
        return object.__new__(cls)

    def _ignore(self, *args: object, **options: object) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Dict(dict[Any, Any]):
    """Stands in for `OrderedDict`."""

    def __setstate__(self, state: object) -> None:
        """Ignore attributes, in which a state dict carries its version notes."""


class _Opaque:
    """Hands a value of ours to a pickle, which can neither see into it nor alter it."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self, *args: object) -> Any:
        return self.value(*args)

    def __setstate__(self, state: object) -> None:
        raise pickle.UnpicklingError("it tries to alter a tensor or a function")


class _SafeUnpickler(pickle.Unpickler):
    """Unpickles with a stand-in for every class and function, so nothing in the file runs."""

    def __init__(self, data: bytes, storages: dict[str, ArchiveMember]) -> None:
        super().__init__(io.BytesIO(data))
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        found = _STAND_INS.get(path)
        if found is None and module == "torch":
            found = torch_element(_STORAGES.get(name.removesuffix("Storage"), name))
        if found is None:
            what = _UNSUPPORTED.get(name, f"an object of {path!r}")
            return type("Placeholder", (_Placeholder,), {"what": what})
        return _Opaque(found)

    def persistent_load(self, pid: Any) -> _Opaque:
        _, kind, key, *_ = pid
        if key not in self._storages:
            raise DecodeError("it is malformed: a tensor's data is missing")
        return _Opaque((kind, self._storages[key]))


def _tensor_v2(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> _Opaque:
    return _tensor_v3(storage, offset, shape, strides, None, None, storage.value[0], *rest[2:])


def _tensor_v3(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> _Opaque:
    _, _, dtype, *flags = rest
    element, member = getattr(dtype, "value", None), storage.value[1]
    if not isinstance(element, Element):
        return _Opaque(Unsupported("a tensor of an unknown dtype"))
    if flags and flags[0]:
        return _Opaque(Unsupported("a conjugate or negative view"))
    itemsize = element.dtype.itemsize
    steps = tuple(itemsize * stride for stride in counts("strides", strides))
    layout = ArrayLayout(element, counts("sides", shape), steps)
    start = itemsize * counts("offsets", [offset])[0] if layout.extent else 0
    check_range(member.size, start, layout.extent)
    return _Opaque(StoredArray(layout, start, member))


def _tensor_with_attributes(rebuild: Any, kind: Any, arguments: Any, state: Any) -> Any:
    """A tensor less its attributes. One of another class may not mean what its data does."""
    return rebuild(*arguments) if getattr(kind, "value", None) is _PLAIN_TENSOR else kind


def _latin1(text: str = "", encoding: str = "latin1") -> bytes:
    """Rebuild bytes, which protocol 2 writes as a call that encodes text."""
    if not encoding.startswith("latin"):
        raise pickle.UnpicklingError(f"bytes are encoded as {encoding!r:.40}")
    return str.encode(text, "latin1")


# What `torch.load(weights_only=True)` allows, less the kinds of tensor that are not dense.
_STAND_INS: dict[str, Any] = {
    "_codecs.encode": _latin1,
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),  # never from a size
    "builtins.bytes": _latin1,
    "builtins.complex": complex,
    "builtins.set": set,
    "collections.Counter": Counter,
    "collections.OrderedDict": _Dict,
    "torch.Size": tuple,
    "torch.Tensor": _PLAIN_TENSOR,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch.device": lambda *arguments: _Opaque(TorchValue("device", arguments)),
    "torch.nn.parameter.Parameter": _PLAIN_TENSOR,
    "torch.storage.UntypedStorage": torch_element("uint8"),
}


async def member_contents(reader: Reader, member: ArchiveMember) -> bytes | memoryview:
    """A member of a `.pt` or `.npz`. torch can be told to write 0 in place of each checksum."""
    if member.method == STORED and not member.crc:
        return await reader.read(await data_start(reader, member), member.size)
    return unpack(await reader.read(member.start, member.length), *member[3:])


def pickle_member(members: list[ArchiveMember]) -> ArchiveMember | None:
    """The member that marks a zip as torch's."""
    return next((m for m in members if m.name.partition("/")[2] == "data.pkl"), None)


async def pt_contents(reader: Reader, members: list[ArchiveMember], main: ArchiveMember) -> Any:
    """What was saved, with a `StoredArray` for each tensor and `Unsupported` for other objects."""
    folder = main.name.removesuffix("data.pkl")
    named = {member.name.removeprefix(folder): member for member in members}
    if "byteorder" in named and await _small(reader, named["byteorder"]) != b"little":
        raise DecodeError("it was saved on a big-endian machine. Load it and save it again here.")
    data = await _small(reader, main)
    storages = {name[5:]: member for name, member in named.items() if name.startswith("data/")}
    try:
        _check_opcodes(data)
        return _Copier().open(_SafeUnpickler(data, storages).load(), 0)
    except DecodeError:
        raise
    except Exception as error:  # a bad pickle can raise nearly anything
        raise DecodeError(f"its pickle is malformed: {error!r}") from error


async def _small(reader: Reader, member: ArchiveMember) -> bytes:
    check_limit("its header", max(member.size, member.packed), MAX_HEADER)
    return bytes(await member_contents(reader, member))


def _check_opcodes(data: bytes) -> None:
    """Refuse what would bypass `find_class`, or make the unpickler reserve memory on trust."""
    for opcode, argument, _ in pickletools.genops(data):
        sized = opcode.name.endswith("PUT") or opcode.name == "FRAME"
        if opcode.name.startswith("EXT") or (sized and int(argument or 0) > len(data)):
            raise pickle.UnpicklingError(f"{opcode.name} {argument} is not allowed")


class _Copier:
    """Copies the unpickled nest into plain containers. Sharing and cycles cannot make it run on."""

    def __init__(self) -> None:
        self._values = 0

    def open(self, value: Any, depth: int) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES or depth > _MAX_DEPTH:
            raise DecodeError(
                f"it is over the limit of {_MAX_VALUES:,} values nested {_MAX_DEPTH} deep"
            )
        if value is None or isinstance(value, int | float | complex | str | bytes | bytearray):
            return value
        if isinstance(value, dict):
            pairs = {self.open(k, depth + 1): self.open(v, depth + 1) for k, v in value.items()}
            return Counter(pairs) if isinstance(value, Counter) else pairs
        if isinstance(value, list | tuple | set):
            return type(value)(self.open(part, depth + 1) for part in value)
        if isinstance(value, _Opaque) and isinstance(
            value.value, StoredArray | Unsupported | TorchValue
        ):
            return value.value
        if isinstance(value, _Opaque) and isinstance(value.value, Element):
            return TorchValue(str(value.value))
        return Unsupported(str(getattr(value, "what", "an object that is not a tensor")))


# The arrays in a file of any format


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
