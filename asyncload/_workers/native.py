"""The program behind `AsyncDataset`: fill an item with its bytes, decode it, transform it."""

import sys
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_intdigest

from asyncload._ipc.messages import GONE, Lookup
from asyncload._ipc.serialization import Packer, unpack
from asyncload._sources.items import NO_FILE_ADVICE, files_in, fill
from asyncload._sources.table import Table
from asyncload._workers import seeding
from asyncload._workers.kept import MISS, KeptSamples
from asyncload._workers.recipe import Failure, Host, Program, Task
from asyncload._workers.seeding import seed_sample


class NativeProgram(Program):
    reads_itself = False
    transforms_itself = True  # a large decoded sample is dropped before the next is made

    def __init__(
        self,
        table: Table,
        decode: Callable[[Any], Any] | None,
        transform: Callable[[Any], Any] | None,
    ) -> None:
        self.table = table
        self.decode = decode
        self.transform = transform

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeProgram, (self.table, self.decode, self.transform)

    def load(self, host: Host) -> None:
        if host.settings.cache_decoded is not None:
            from asyncload._cache.decoded import Checked

            self._checked = Checked()

    def start(self, host: Host) -> None:
        self._host = host
        # Items outlive this process in cache keys, so their classes go by name.
        self._classes = {f"{c.__module__}.{c.__qualname__}": c for c in host.classes}
        self._names = {id(value): name for name, value in self._classes.items()}
        self._kept: KeptSamples | None = None
        if host.settings.cache_decoded is not None:
            self._kept = KeptSamples(host, self.decode, self._classes, self._names, self._checked)

    def stop(self) -> None:
        vars(self).pop("_host", None)  # it holds the shared memory
        if kept := vars(self).pop("_kept", None):
            kept.close()

    def look_up(self, task: Lookup) -> list[Any]:
        """For each index, its spans and its pickled item, or a `Failure`."""
        return self._each(task, self._look_up)

    def run(self, task: Task, done: Callable[[list[Any]], None]) -> None:
        done(self._each(task, self._sample))

    def _each(self, task: Any, make: Callable[[Any, int], Any]) -> list[Any]:
        results = []
        for slot in range(len(task.indices)):
            self._host.mark(task, slot)
            try:
                had_torch = "torch" in sys.modules
                result = make(task, slot)
                if not had_torch and "torch" in sys.modules:
                    result = make(task, slot)  # torch's generator was not there to be seeded
            except BaseException as error:
                if self._host.inline and isinstance(error, KeyboardInterrupt | SystemExit):
                    raise
                result = Failure.of(error, stage=self._stage)
            results.append(result)
        return results

    def _look_up(self, task: Lookup, slot: int) -> Any:
        self._stage = "the source"
        seed_sample(task.seed, task.epoch, task.positions[slot], seeding.LOOKUP)
        item = self.table.item(task.indices[slot], (task.seed, task.epoch))
        spans = [file._span() for file in files_in(item)]
        if not spans and task.positions[slot] == 0:
            return Failure("the source", NO_FILE_ADVICE, tolerable=False)
        packer = Packer(self._names).pack(item)
        packed = bytearray(packer.size)
        packer.write(memoryview(packed))
        return spans, bytes(packed)

    def _sample(self, task: Task, slot: int) -> Any:
        self._stage = "decode"
        seed, epoch, position = task.seed, task.epoch, task.positions[slot]
        if self._kept:
            sample = self._kept_sample(self._kept, task, slot)
            if sample is MISS:
                return GONE
        else:
            sample = self._filled(task, slot)
            if self.decode:
                seed_sample(seed, epoch, position, seeding.DECODE)
                sample = self.decode(sample)
        if self.transform:
            self._stage = "transform"
            seed_sample(seed, epoch, position, seeding.TRANSFORM)
            sample = self.transform(sample)
        return sample

    def _filled(self, task: Task, slot: int) -> Any:
        payloads = self._host.payloads(task, slot)
        if task.items is None:
            return self.table.filled(task.indices[slot], (task.seed, task.epoch), payloads)
        return fill(unpack(memoryview(bytearray(task.items[slot][0])), self._classes), payloads)

    def _kept_sample(self, kept: KeptSamples, task: Task, slot: int) -> Any:
        assert task.items is not None
        item, place = task.items[slot]
        if place and place[2]:
            return kept.load(place[0], place[1])
        filled = self._filled(task, slot)
        # The item alone seeds it, so that an entry is the same whichever run made it.
        had_torch = "torch" in sys.modules
        seed_sample(0, 0, xxh3_64_intdigest(item), seeding.FROZEN)
        sample = kept.decode(filled)
        if place and had_torch == ("torch" in sys.modules):
            kept.store(place[0], place[1], sample)
        return sample
