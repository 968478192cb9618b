"""Just enough of Thrift's compact protocol to give one row group a Parquet footer of its own.

pyarrow cannot do that. A shard's whole footer describes every column of every row group, so to
keep or fetch it for each block can cost as much as the block.
"""

from collections.abc import Iterator
from typing import NamedTuple

I32, I64, BINARY, LIST, STRUCT = 5, 6, 8, 9, 12
_TRUE, _FALSE, _BYTE, _I16, _DOUBLE, _SET = 1, 2, 3, 4, 7, 10


class Encoded(NamedTuple):
    """A value, and the code of its type."""

    kind: int
    data: bytes


def integer(kind: int, value: int) -> Encoded:
    """Encode a non-negative integer."""
    return Encoded(kind, _varint(value << 1))


def binary(value: bytes) -> Encoded:
    return Encoded(BINARY, _varint(len(value)) + value)


def listed(kind: int, values: list[Encoded]) -> Encoded:
    size = len(values)
    head = bytes([size << 4 | kind]) if size < 15 else bytes([0xF0 | kind]) + _varint(size)
    return Encoded(LIST, head + b"".join(value.data for value in values))


def struct(members: dict[int, Encoded]) -> Encoded:
    """Field numbers must rise, by 15 at most."""
    parts: list[bytes] = []
    previous = 0
    for number, (kind, data) in members.items():
        parts += bytes([number - previous << 4 | kind]), data
        previous = number
    return Encoded(STRUCT, b"".join(parts) + b"\0")


def fields(data: bytes | memoryview, at: int = 0) -> Iterator[tuple[int, int]]:
    """The number of each field of the struct that starts here, and where its value starts."""
    number = 0
    while data[at]:
        kind, number, at = _field_head(data, at, number)
        yield number, at
        at = _skip(data, at, kind)


def start_of(data: bytes | memoryview, wanted: int, at: int = 0) -> int:
    """Where the value of one field starts, in the struct that starts at `at`."""
    for number, start in fields(data, at):
        if number == wanted:
            return start
    raise ValueError(f"a Thrift struct lacks its field {wanted}")


def list_at(data: bytes, at: int) -> bytes:
    """The bytes of the list that starts here."""
    return data[at : _skip(data, at, LIST)]


def structs_at(data: bytes, at: int) -> Iterator[int]:
    """Where each member starts, in the list of structs that starts here."""
    size, _, at = _list_head(data, at)
    for _ in range(size):
        yield at
        at = _skip(data, at, STRUCT)


def integer_at(data: bytes | memoryview, at: int) -> int:
    """Decode a non-negative integer."""
    return _read_varint(data, at)[0] >> 1


def _list_head(data: bytes | memoryview, at: int) -> tuple[int, int, int]:
    """A list's size, the type of its members, and where the first starts."""
    size, member = divmod(data[at], 16)
    size, at = _read_varint(data, at + 1) if size == 15 else (size, at + 1)
    return size, member, at


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def _read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return value, at


def _field_head(data: bytes | memoryview, at: int, previous: int) -> tuple[int, int, int]:
    """A field's type, its number, and where its value starts."""
    step, kind = divmod(data[at], 16)
    if step:
        return kind, previous + step, at + 1
    number, at = _read_varint(data, at + 1)
    return kind, number >> 1, at


def _skip(data: bytes | memoryview, at: int, kind: int) -> int:
    """Where the value that starts here ends."""
    if kind in (_I16, I32, I64, BINARY):
        value, at = _read_varint(data, at)
        return at + value * (kind == BINARY)
    if kind in (LIST, _SET):
        size, member, at = _list_head(data, at)
        for _ in range(size):
            at = _skip(data, at, _BYTE if member in (_TRUE, _FALSE) else member)
        return at
    if kind == STRUCT:
        while data[at]:
            member, _, at = _field_head(data, at, 0)
            at = _skip(data, at, member)
        return at + 1
    return at + {_TRUE: 0, _FALSE: 0, _BYTE: 1, _DOUBLE: 8}[kind]
