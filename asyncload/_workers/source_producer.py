"""The producer behind `AsyncDataset`: fill an item with its bytes, decode it, transform it."""

import functools
import os
import resource
import sys
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_intdigest

from asyncload._cache.code_digest import code_digest
from asyncload._cache.layout import kept_segment, read_entry
from asyncload._ipc.protocol import (
    ENTRY_GONE,
    DecodedEntry,
    DecodeTask,
    Failure,
    LookedUpItem,
    LookupTask,
    ReadLocally,
)
from asyncload._ipc.serialization import Packer, loads, unpack
from asyncload._migrations import old_digests
from asyncload._sources.file import NO_FILE_ADVICE, files_in, fill
from asyncload._sources.table import Table
from asyncload._storage.local import read_plainly
from asyncload._workers import seeding
from asyncload._workers.io_client import IOClient
from asyncload._workers.lazy_files import LazyRunner, spans_to_read
from asyncload._workers.producer import SampleProducer
from asyncload._workers.seeding import generator_states, seed_sample

MISS = object()  # the decoded cache does not have the sample, or its local file must be read for us
_CHECKED_CALLS = 16  # comparing generator states is slow, so only the first calls are watched
_PROBED_ITEMS = 64  # if none of so many has a file, the user has forgotten `File`


class DecodedSamples:
    """A worker's side of `cache_decoded`. It is made before the fork, and opened in each worker."""

    def __init__(self, decode: Callable[[Any], Any] | None) -> None:
        from asyncload._cache.decoded import Checked

        self._decode = decode or (lambda item: item)
        found = code_digest(decode)
        self._unknown = found.unknown
        # What cannot be told apart from other code serves only the workers that fork from here.
        self._digest = os.urandom(16).hex() if found.unknown else found.whole
        self._old_digests = old_digests(decode) if found.simple and not found.unknown else []
        self._checked = Checked()
        self._calls = 0

    def open(self, client: IOClient, classes: dict[str, Any]) -> None:
        """`classes` are those that came from the training process, by name."""
        from asyncload._cache.decoded import DecodedCache
        from asyncload._cache.store import Cache

        settings, warn = client.settings, client.warn
        self._cache = Cache(settings.cache_folders, settings.cache_size, warn)
        label = settings.cache_decoded or ""
        self._entries = DecodedCache(
            self._cache, label, self._digest, warn, self._checked, self._old_digests
        )
        if self._unknown:
            warn(
                f"decode uses a {self._unknown}, in which a change could not be noticed, so "
                "cache_decoded decodes again in every run. To keep its results, use that only in "
                "transform, or make it picklable."
            )
        self._warn = warn
        self._classes = classes
        # What can be imported goes by its import path, and so opens whatever else was sent.
        self._names = {
            id(value): name
            for name, value in classes.items()
            if name.startswith("__main__.") or "<locals>" in name
        }

    def decode(self, item: Any) -> Any:
        """Run the user's function, and warn if its result is random."""
        self._calls += 1
        if self._calls > _CHECKED_CALLS:
            return self._decode(item)
        before = generator_states()
        sample = self._decode(item)
        if any(old and old != new for old, new in zip(before, generator_states(), strict=True)):
            self._warn(
                "decode draws random numbers, and cache_decoded freezes them: every epoch sees "
                "the same draw. Move random augmentation to transform."
            )
        return sample

    def load(self, entry: DecodedEntry) -> Any:
        """The sample, or `MISS`."""
        found = self._entries.load(entry.key, entry.version)
        try:
            return loads(*found, self._classes) if found else MISS
        except Exception:  # a class that it holds has been renamed, say
            return MISS

    def store(self, entry: DecodedEntry, sample: Any) -> None:
        try:
            packer = Packer(self._names).pack(sample)
        except Exception as error:
            self._warn(f"what decode returns is not cached, as it cannot be pickled: {error}")
            return
        buffers = [buffer for buffer in packer.buffers if isinstance(buffer, memoryview)]
        self._entries.store(entry.key, entry.version, packer.pickled, buffers)

    def close(self) -> None:
        if hasattr(self, "_cache"):
            self._cache.close()


class SourceProducer(SampleProducer):
    """Makes samples from a source's items, whose files the I/O process has already read."""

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
        return SourceProducer, (self.table, self.decode, self.transform)

    def load(self, client: IOClient) -> None:
        self._decoded: DecodedSamples | None = None
        if client.settings.cache_decoded is not None:
            self._decoded = DecodedSamples(self.decode)

    def user_code(self) -> dict[str, Any]:
        return {"decode": self.decode, "transform": self.transform, "source": self.table}

    def start(self, client: IOClient) -> None:
        self._client = client
        make = functools.partial(client.run_user_code, self._sample, self._failure)
        self._runner = LazyRunner(client, make)
        self.kept: dict[Any, Any] = {}  # what a kind of task keeps in this worker for its next
        self._files = self._bytes = self._entries = 0  # read by itself, and not yet reported
        self._first = True  # no sample has been made
        self._all_seeded = True  # the generators that were known then were all there are
        # Items outlive this process in cache keys, so their classes go by name.
        self.classes = {f"{c.__module__}.{c.__qualname__}": c for c in client.classes}
        self.class_names = {id(value): name for name, value in self.classes.items()}
        if self._decoded:
            self._decoded.open(client, self.classes)

    def stop(self) -> None:
        vars(self).pop("_client", None)  # it holds the shared memory
        vars(self).pop("_runner", None)
        vars(self).pop("kept", None)
        kept_segment.cache_clear()
        if decoded := vars(self).pop("_decoded", None):
            decoded.close()

    def look_up(self, task: LookupTask) -> list[LookedUpItem | Failure]:
        call = functools.partial(self._client.run_user_code, self._look_up, self._failure, task)
        return [call(at) for at in range(len(task.indices))]

    def run(self, task: DecodeTask, done: Callable[[list[Any]], None]) -> None:
        done = functools.partial(self._redo, task, done) if self._first else done
        if any(task.local):
            done = functools.partial(self._report_reads, task, _blocks_read(), done)
        self._runner.run(task, done)

    def _report_reads(
        self, task: DecodeTask, blocks: int, done: Callable[[list[Any]], None], made: list[Any]
    ) -> None:
        counts = self._files, self._bytes, self._entries
        self._client.post(ReadLocally(task.id, *counts, from_disk=_blocks_read() > blocks))
        self._files = self._bytes = self._entries = 0
        done(made)

    def cancel(self, task: DecodeTask) -> None:
        self._runner.cancel(task)

    def _redo(self, task: DecodeTask, done: Callable[[list[Any]], None], made: list[Any]) -> None:
        """Make an early task again if user code turns out to make a generator on first use."""
        if self._first:
            self._first, self._all_seeded = False, not seeding.held.search_again()
        if self._all_seeded:
            done(made)
        else:
            self.run(task, done)

    def _failure(self, error: BaseException) -> Failure | None:
        """What an error comes to. In an attempt that lacked a page, it means nothing."""
        return None if self._runner.is_void() else Failure.of(error, stage=self._stage)

    def _look_up(self, task: LookupTask, at: int) -> LookedUpItem | Failure:
        self._stage = "the source"
        seed_sample(task.seed, task.epoch, task.positions[at], seeding.LOOKUP)
        item = self.table.item(task.indices[at], (task.seed, task.epoch))
        files = files_in(item)
        spans = spans_to_read(files, for_versions=self._decoded is not None)
        packer = Packer(self.class_names).pack(item)
        packed = bytearray(packer.size)
        packer.write(memoryview(packed))
        if not files and not self._has_files:
            return Failure("the source", NO_FILE_ADVICE, tolerable=False)
        return LookedUpItem(spans, bytes(packed))

    @functools.cached_property
    def _has_files(self) -> bool:
        """Some items may have no file. The same items answer this in every epoch and worker."""
        count = len(self.table)
        for index in range(0, count, -(-count // _PROBED_ITEMS)):
            seed_sample(0, 0, index, seeding.LOOKUP)
            try:
                if files_in(self.table.item(index, (0, 0))):
                    return True
            except Exception:  # a bad item is reported when its own turn comes
                continue
        return False

    def _sample(self, task: DecodeTask, at: int) -> Any:
        self._stage = "decode"
        seed, epoch, position = task.seed, task.epoch, task.positions[at]
        if self._decoded:
            sample = self._cached_sample(self._decoded, task, at)
            if sample is MISS:
                return ENTRY_GONE
        else:
            if (sample := self._filled(task, at)) is MISS:
                return ENTRY_GONE
            if self.decode:
                seed_sample(seed, epoch, position, seeding.DECODE)
                sample = self.decode(sample)
            self._runner.close_files()
        if self.transform:
            self._stage = "transform"
            # One twin may have cropped the image in `decode`, and the other is to crop the mask.
            run_on = self.decode is not None and not self._decoded
            seed_sample(seed, epoch, position, seeding.TRANSFORM, twins=not run_on)
            sample = self.transform(sample)
        return sample

    def _filled(self, task: DecodeTask, at: int) -> Any:
        payloads: list[Any] = []
        for path, start, length, version, key, head_size in task.local[at]:
            if key:
                data = read_entry(path, start, length or 0, version, key, head_size)
            else:
                data = read_plainly(path, start, length, version)
            if data is None:
                return MISS
            payloads.append(data)
            if key:
                self._entries += 1
            else:
                self._files, self._bytes = self._files + 1, self._bytes + len(data)
        payloads = payloads or self._client.payloads(task, at)
        if (item := task.packed_items[at]) is None:
            filled = self.table.filled(task.indices[at], (task.seed, task.epoch), payloads)
        elif callable(item):
            self._stage = "unpacking"
            filled = item(payloads[0], self.classes)
            self._stage = "decode"
        else:
            filled = fill(unpack(memoryview(bytearray(item)), self.classes), payloads)
        self._runner.check()
        return filled

    def _cached_sample(self, decoded: DecodedSamples, task: DecodeTask, at: int) -> Any:
        item, entry = task.packed_items[at], task.entries[at]
        assert isinstance(item, bytes)
        if entry and entry.exists:
            return decoded.load(entry)
        filled = self._filled(task, at)
        # The item alone seeds it, so that an entry is the same whichever run made it.
        had_torch = "torch" in sys.modules
        seed_sample(0, 0, xxh3_64_intdigest(item), seeding.FROZEN)
        sample = decoded.decode(filled)
        self._runner.close_files()
        if entry and had_torch == ("torch" in sys.modules):
            decoded.store(entry, sample)
        return sample


def _blocks_read() -> int:
    """How much this process has read from a disk, and not from the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
