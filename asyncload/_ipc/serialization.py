"""Samples and batches laid out in shared memory: a pickle, with its arrays beside it."""

import io
import pickle
import struct
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from asyncload._ipc.arena import Owner
from asyncload._ipc.parcel import known, rebuild_tensor

_ALIGN = 64
_HEADER = struct.Struct("QQ")  # the pickle's length, and the number of buffers
_INLINE = 1024  # a smaller buffer is cheaper inside the pickle


class Stack:
    """Equal arrays that arrive as one tensor. They are stacked straight into shared memory."""

    def __init__(self, rows: Sequence[np.ndarray], dtype: str, shape: tuple[int, ...]) -> None:
        self.rows = rows
        self.dtype = dtype
        self.shape = (len(rows), *shape)
        self.nbytes = len(rows) * rows[0].nbytes

    def write(self, into: memoryview) -> None:
        out = np.ndarray((len(self.rows), *self.rows[0].shape), self.rows[0].dtype, into)
        if isinstance(self.rows, np.ndarray):
            out[...] = self.rows
        else:
            for at, row in enumerate(self.rows):
                out[at] = row


def is_plain_tensor(value: Any) -> bool:
    """Whether a value is a CPU tensor that its bytes, type and shape describe in full."""
    torch = sys.modules.get("torch")
    return bool(
        torch
        and type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested or vars(value))
        and not (value.is_conj() or value.is_neg())
    )


def tensor_bytes(tensor: Any) -> np.ndarray:
    """Its elements in order, as bytes, with no copy if it is contiguous."""
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(sys.modules["torch"].uint8).numpy()  # type: ignore[no-any-return]


def dtype_name(tensor: Any) -> str:
    """The name of its type within `torch`."""
    return str(tensor.dtype).removeprefix("torch.")


def _reduce_tensor(tensor: Any) -> Any:
    axes: list[int] = []
    if tensor.numel() and not tensor.is_contiguous():  # keep layouts such as channels-last
        order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
        tensor, axes = tensor.permute(order), [order.index(axis) for axis in range(len(order))]
    data = pickle.PickleBuffer(tensor_bytes(tensor).data)
    return rebuild_tensor, (data, dtype_name(tensor), tuple(tensor.shape), axes)


def _reduce_read_only(array: np.ndarray) -> Any:
    """Pickle a read-only array as a writable one, since torch would warn of the receiver's copy."""
    if not array.flags.c_contiguous or array.dtype.hasobject or not array.nbytes:
        return NotImplemented
    memory = Owner(array.ctypes.data, array.nbytes, array).view()
    return np.ndarray(array.shape, array.dtype, memory).__reduce_ex__(5)


def _is_code(value: Any) -> bool:
    return isinstance(value, type | types.FunctionType) and value is not known


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value, then says how much room it needs and writes it there.

    Classes that the training process sent by value go back as numbers. Sent back by value, they
    would overwrite the originals' methods.
    """

    def __init__(self, numbers: dict[int, Any], learned: list[Any] | None = None) -> None:
        """With `learned`, any class or function is numbered on sight and added to that list."""
        self._file = io.BytesIO()
        self._numbers = numbers
        self._learned = learned
        self._stacks: dict[int, tuple[pickle.PickleBuffer, Stack]] = {}
        self.buffers: list[memoryview | Stack] = []
        # The callback must not refer to `self`, or a cycle would keep every payload alive.
        stacks, buffers = self._stacks, self.buffers

        def place(buffer: pickle.PickleBuffer) -> bool:
            part = stacks[id(buffer)][1] if id(buffer) in stacks else buffer.raw()
            if isinstance(part, memoryview) and part.nbytes < _INLINE:
                return True
            buffers.append(part)
            return False

        super().__init__(self._file, 5, place)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return NotImplemented if value.flags.writeable else _reduce_read_only(value)
        if kind is Stack:
            stand_in = pickle.PickleBuffer(bytearray())
            self._stacks[id(stand_in)] = stand_in, value
            return rebuild_tensor, (stand_in, value.dtype, value.shape)
        if self._learned is not None and id(value) not in self._numbers and _is_code(value):
            self._numbers[id(value)] = len(self._learned)
            self._learned.append(value)
        if id(value) in self._numbers:
            return known, (self._numbers[id(value)],)
        if is_plain_tensor(value):
            return _reduce_tensor(value)
        return super().reducer_override(value)

    def pack(self, value: Any) -> "Packer":
        self.dump(value)
        self.pickled = self._file.getvalue()
        at = _HEADER.size + 16 * len(self.buffers) + len(self.pickled)
        self._table: list[int] = []  # each buffer's offset and size
        for buffer in self.buffers:
            at += -at % _ALIGN
            self._table += at, buffer.nbytes
            at += buffer.nbytes
        self.size = at
        return self

    def write(self, into: memoryview) -> None:
        table = self._table
        head = struct.pack(f"QQ{len(table)}q", len(self.pickled), len(self.buffers), *table)
        into[: len(head) + len(self.pickled)] = head + self.pickled
        for number, buffer in enumerate(self.buffers):
            at, size = table[2 * number : 2 * number + 2]
            if isinstance(buffer, Stack):
                buffer.write(into[at : at + size])
            else:
                into[at : at + size] = buffer


class _Unpickler(pickle.Unpickler):
    classes: Any = ()

    def find_class(self, module: str, name: str) -> Any:
        if module == known.__module__ and name == "known":
            return self.classes.__getitem__
        return super().find_class(module, name)


def loads(pickled: bytes | memoryview, buffers: Sequence[Any], classes: Any) -> Any:
    """Unpickle what a `Packer` made. `classes` has what its numbers stand for."""
    unpickler = _Unpickler(io.BytesIO(pickled), buffers=buffers)
    unpickler.classes = classes
    return unpickler.load()


def unpack(
    view: memoryview,
    classes: Any,
    copy: Callable[[int, int], bool] | None = None,
) -> Any:
    """Read what `Packer.write` wrote.

    Arrays point into `view`, but for those where `copy(size, largest size)` holds.
    """
    length, count = _HEADER.unpack_from(view)
    table = struct.unpack_from(f"{2 * count}q", view, _HEADER.size)
    buffers: list[Any] = [
        view[at : at + size] for at, size in zip(table[::2], table[1::2], strict=True)
    ]
    if copy and buffers:
        largest = max(table[1::2])
        buffers = [bytearray(b) if copy(len(b), largest) else b for b in buffers]
    start = _HEADER.size + 16 * count
    return loads(view[start : start + length], buffers, classes)
