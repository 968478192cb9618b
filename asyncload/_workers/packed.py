"""Many values in one buffer, from which any worker can load one: a block's, or a chunk's."""

import pickle
from typing import Any

from asyncload._errors import DecodeError
from asyncload._ipc.protocol import CallTask, GrowOutput, Region
from asyncload._ipc.serialization import Packer, unpack
from asyncload._sources.records.table import usable
from asyncload._sources.strings import offsets_of
from asyncload._workers.io_client import IOClient

_PACKED = b"P"  # ends what `Packer` wrote; a plain pickle ends in a full stop


def pack_record(record: Any, names: dict[int, str], giver: str) -> bytearray:
    """Serialize a value that user code gave, which may hold tensors and the user's classes."""
    try:
        packer = Packer(names).pack(record)
    except Exception as error:
        raise DecodeError(f"{giver} gave a record that cannot be pickled: {error}") from error
    packed = bytearray(packer.size + len(_PACKED))
    packed[packer.size :] = _PACKED
    packer.write(memoryview(packed))
    return packed


def load_record(data: bytes, classes: dict[str, Any]) -> Any:
    """One value, from a plain pickle or from what `pack_record` gave."""
    if data.endswith(_PACKED):
        return unpack(memoryview(bytearray(data)), classes)
    return usable(pickle.loads(data))


def write_records(client: IOClient, task: CallTask, records: list[Any]) -> None:
    """Write an int64 for each record's start and for the last one's end, and then their bytes."""
    offsets = offsets_of([*map(len, records)]) + 8 * (len(records) + 1)
    parts = [offsets.tobytes(), *records]
    place = client.call(GrowOutput(int(offsets[-1])), task.id)
    if isinstance(place, Region):
        view, at = client.arena.view, place.offset
        for part in parts:
            view[at : at + len(part)] = part
            at += len(part)
    else:
        with open(place, "r+b", buffering=1 << 20) as file:
            file.writelines(parts)
