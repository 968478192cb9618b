"""A worker's side of records: a block's stored bytes become records that any worker can load."""

import contextlib
import functools
import pickle
from typing import Any

from asyncload._errors import DecodeError
from asyncload._ipc.arena import WHOLE_TASK
from asyncload._ipc.protocol import Failure, PlaceRecords, Region, UnpackTask
from asyncload._ipc.serialization import Packer, unpack
from asyncload._sources.records import index
from asyncload._sources.records.formats import too_large, with_torch_seeded
from asyncload._sources.records.table import RecordTable, block_of, usable
from asyncload._sources.strings import offsets_of
from asyncload._sources.table import Table
from asyncload._workers.io_client import IOClient

_PACKED = b"P"  # ends what `Packer` wrote; a plain pickle ends in a full stop


class Unpacker:
    """Our own formats give plain values, which are pickled. Those of `read=` need a `Packer`."""

    def __init__(
        self, table: Table, client: IOClient, classes: dict[str, Any], names: dict[int, str]
    ) -> None:
        """`classes` came from the training process, and `names` has their names by id."""
        self._table, self._client = table, client
        self._classes, self._names = classes, names

    def unpack(self, task: UnpackTask) -> int | Failure:
        """Unpack the block of the task's item. The complement of an index asks for its stand-in."""
        item = max(task.item_index, ~task.item_index)
        table, own = block_of(self._table, item, (task.seed, task.epoch))
        block = own if item == task.item_index else table.blocks.stand_in(own)
        try:
            records = with_torch_seeded(lambda: self._records(task, table, block))
            if item != task.item_index:
                table.check_stand_in(own, len(records))
        except BaseException as error:
            if self._client.inline and isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            return Failure.of(error, stage="unpacking")
        try:
            self._write(task, records)
        except OSError as error:
            summary = (
                f"its records do not fit in memory, and cannot be kept on disk ({error.strerror}). "
                "Make room in the cache's folder or in $TMPDIR, or lower shuffle_bytes"
            )
            return Failure("unpacking", summary, tolerable=False)
        return len(records)

    def load(self, data: bytes) -> Any:
        """One record, from the bytes that `unpack` wrote for it."""
        if data.endswith(_PACKED):
            return unpack(memoryview(bytearray(data)), self._classes)
        return usable(pickle.loads(data))

    def _records(self, task: UnpackTask, table: RecordTable, block: int) -> list[Any]:
        """Serialize a block's records. One that looks like passing the limit is measured first."""
        beat = functools.partial(self._client.beat, task.id, WHOLE_TASK)
        beat()
        view, promised = self._client.arena.view, table.blocks.counts.item(block)
        data = b"".join(view[at : at + length] for at, length in task.inputs)
        records: list[Any] = []
        for may_measure in True, False:
            size, kept = 0, True
            with contextlib.closing(table.unpack(block, data, lambda _: beat())) as made:
                for count, record in enumerate(made, 1):
                    records.append(self._pack(record) if table.read else pickle.dumps(record, 5))
                    size += len(records[-1])
                    if size > index.MAX_BLOCK:
                        raise too_large(f"unpacked as far as its record {count:,}")
                    if may_measure and size > index.MAX_BLOCK // 8:
                        kept &= size * promised <= index.MAX_BLOCK * count
                        if not kept:
                            records.clear()
                    beat()
            if kept:
                break
        return records

    def _pack(self, record: Any) -> bytearray:
        try:
            packer = Packer(self._names).pack(record)
        except Exception as error:
            raise DecodeError(f"read= gave a record that cannot be pickled: {error}") from error
        packed = bytearray(packer.size) + _PACKED
        packer.write(memoryview(packed))
        return packed

    def _write(self, task: UnpackTask, records: list[Any]) -> None:
        offsets = offsets_of([*map(len, records)]) + 8 * (len(records) + 1)
        parts = [offsets.tobytes(), *records]
        place = self._client.call(PlaceRecords(int(offsets[-1])), task.id)
        if isinstance(place, Region):
            view, at = self._client.arena.view, place.offset
            for part in parts:
                view[at : at + len(part)] = part
                at += len(part)
        else:
            with open(place, "r+b", buffering=1 << 20) as file:
                file.writelines(parts)
