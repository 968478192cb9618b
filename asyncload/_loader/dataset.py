"""`AsyncDataset`: the public face of the pipeline."""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch.utils.data import IterableDataset

from asyncload._errors import SampleError
from asyncload._loader.cluster import Cluster
from asyncload._loader.epochs import Batches, Epochs
from asyncload._loader.options import LoaderOptions, check_function, split_options
from asyncload._loader.workload import SourceWorkload
from asyncload._machine import cpus
from asyncload._order import guards, ranks
from asyncload._order.lanes import Buckets
from asyncload._order.schedule import Schedule
from asyncload._order.state import DeferredState
from asyncload._order.stream_schedule import StreamSchedule
from asyncload._report.meter import write_trace
from asyncload._report.stats import SourceDraws, Stats
from asyncload._sources.listing import Options
from asyncload._sources.source import as_source, storage_options_of, table_of
from asyncload._sources.streams import Stream, StreamTable, check_not_pack
from asyncload._sources.table import Table
from asyncload._storage.base import is_local, path_of
from asyncload._storage.local import disk_kind

_Path = str | os.PathLike[str]


class AsyncDataset(IterableDataset[Any]):
    """Yields batches of `decode(item)`, where each file of the item has become its bytes.

    It is a torch `IterableDataset`. Iterate it directly, with no DataLoader around it. It reads,
    decodes and collates in helper processes, which start at first use and stay until `close` or
    the end of a `with` block. It can be pickled, and the copy has no helpers until it is used.

    Args:
        source: A `Source`, a `stream`, any sequence of items, or a folder or pattern for `files`.
        decode: Makes a sample from an item. Without it, the sample is the item with its bytes.
        transform: Runs on each sample after `decode`, in every epoch, even when decoded samples
            are cached. Random augmentation belongs here.
        batch_size: Samples in a batch. `None` yields single samples, through torch's
            `default_convert`.
        shuffle: Whether each epoch has a new order. `"node"` keeps each machine to its own share
            of the items, so that its cache can hold them.
        drop_last: Leave out a last batch that is short.
        collate_fn: Makes a batch from a list of samples, in a worker. The default gives what
            torch's does.
        sampler: Yields the indices, in place of `shuffle`.
        batch_sampler: Yields a list of indices for each batch, as `LengthBatches` does. For a
            stream, it is `Buckets`.
        steps: The batches in a pass over a shuffled stream, which is otherwise endless. The next
            pass goes on from there.
        seed: Decides the order and each sample's random draws. The default is drawn from torch's
            generator. With several ranks it is the number of earlier datasets of this source that
            ran a pass.
        shard: Give each rank its own part of every epoch. False gives each all of it. A sampler
            is followed as it is, unless this is `"sampler"`: then every rank runs it under one
            seed, and takes its own part. The default acts as True, but raises where it finds that
            several processes would read the same samples.
        rank: This process's rank. The default is looked up at each use, in `torch.distributed`
            and then in `RANK`.
        world_size: The number of ranks. It goes with `rank`, and its variable is `WORLD_SIZE`.
        even_batches: Give every rank the same number of steps. False gives each sample exactly
            once, as evaluation needs.
        io_concurrency: Reads in flight. `"auto"` follows the storage's latency. A number is
            lowered only to fit the limit on file descriptors.
        io_processes: Processes that read, up to 32. They divide `io_concurrency`, `num_workers`
            and `prefetch_bytes` among them. `"auto"` adds them while they are busy and training
            waits.
        num_workers: Decoding processes, up to 256. `"auto"` adds them while training waits; 0
            decodes in this process, for debugging.
        worker_init_fn: Runs in each worker, with its id, when it starts or is replaced.
        decode_on: An `integrations.RayWorkers`, to read and decode on other machines too.
        prefetch_bytes: The target for memory that holds prefetched files and batches, in bytes or
            as in `"2GB"`. Each I/O process can exceed it by the oldest batch, by reads in flight
            whose sizes were unknown, and by freed pages that are kept for reuse.
        cache_dir: A folder on a local SSD, or a list of folders to spread the cache over several
            disks. The default is `$ASYNCLOAD_CACHE_DIR`, in which `:` separates folders. Without
            either there is no cache.
        cache_size: The limit for all cache folders together, index included, in bytes or as in
            `"500GB"` (powers of ten) or `"500GiB"` (powers of two). The default is half of the
            free space, counting what the cache already holds as free.
        cache_validate: Check in each pass that what was cached or prefetched is still current.
            `"run"` checks each file once until `close`. `False` never checks, and works offline.
        cache_decoded: A label, such as `"v1"`, under which to cache what `decode` returns in place
            of the files. A change to the file, the item, the label or `decode` is a miss. That
            covers the helpers, values, files and environment variables that `decode` names, and a
            reinstalled library that it calls. It cannot cover a server, a computed path, or the
            files of code that also writes files, so change the label when those change. New
            results replace the old, so give each function its own label. If `decode` uses an
            object that cannot be pickled, its results serve only this run, with a warning.
        storage_options: Credentials and endpoints, as fsspec and s3fs take them. The default is
            the source's.
        on_error: What to do about a bad sample: `"raise"`, `"replace"` it with the next good one
            of its batch, or `"skip"` it.
        max_errors: How many bad samples an epoch may pass over. `None` is no limit, so an endless
            sampler of bad samples is then followed for ever.
        timeout: Seconds without progress after which a read or a worker is given up, retries
            included. For a read, progress is 16 KiB more than any earlier attempt got. Time that
            the job spends suspended or starved of CPU does not count.
        pin_memory: Put batches in pinned memory, on a background thread. Without CUDA it is
            skipped, with a warning.
        device: Copy the next two batches to this device, on a side stream that your current
            stream waits for. `"cuda"` is the GPU chosen with `torch.cuda.set_device`, or that of
            the local rank if that is GPU 0. An object of your own with a `to` method is moved on
            your stream, when it is handed over.
    """

    def __init__(
        self,
        source: _Path | Sequence[Any] | Stream,
        decode: Callable[[Any], Any] | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        batch_size: int | None = 1,
        shuffle: bool | Literal["node"] | None = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | Buckets | None = None,
        steps: int | None = None,
        seed: int | None = None,
        shard: bool | Literal["sampler"] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_batches: bool = True,
        io_concurrency: int | Literal["auto"] = "auto",
        io_processes: int | Literal["auto"] = "auto",
        num_workers: int | Literal["auto"] = "auto",
        worker_init_fn: Callable[[int], Any] | None = None,
        decode_on: Cluster | None = None,
        prefetch_bytes: int | str = "auto",
        cache_dir: _Path | Sequence[_Path] | None = None,
        cache_size: int | str | None = None,
        cache_validate: bool | Literal["run"] = True,
        cache_decoded: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "replace", "skip"] = "raise",
        max_errors: int | None = 100,
        timeout: float = 300,
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
    ) -> None:
        options = {k: v for k, v in locals().items() if k not in ("self", "source", "decode")}
        check_function("decode", decode)
        check_not_pack(decode=decode, transform=transform, collate_fn=collate_fn)
        # A mistake in an option should show before a listing that may take minutes.
        checked, order = split_options(options)
        table, own_options = _table_of(source, batch_sampler, checked.storage_options)
        given = batch_sampler if sampler is None else sampler
        table.check_usable(cache_decoded=checked.cache_decoded, sampler=given)
        if storage_options is None:
            checked.storage_options = own_options
        order["shards_unasked"] = True
        self._epochs = Epochs(SourceWorkload(table, decode, transform), checked, order)
        self._epochs.schedule.order.recount()  # so that a mistake in the lengths shows now
        self._epochs.schedule.marks = table.checkpoint_marks()

    def __copy__(self) -> Self:
        """A copy has helpers and a cursor of its own."""
        twin, epochs = object.__new__(type(self)), copy.copy(self._epochs)
        epochs.schedule = copy.copy(epochs.schedule)
        if isinstance(epochs.workload, SourceWorkload):  # with no workers, its producer runs here
            epochs.workload = copy.copy(epochs.workload)
        vars(twin).update(vars(self), _epochs=epochs)
        return twin

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch.

        With `on_error="skip"` and `even_batches=False` it is an upper bound, since a batch with no
        good sample is left out. A stream has a length only with `steps`.
        """
        return self._epochs.steps()

    def __iter__(self) -> Iterator[Any]:
        schedule = self._epochs.schedule
        guards.check_caller(schedule, self)
        return Batches(self._epochs, functools.partial(guards.before_pass, schedule, self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def sampler(self) -> Any:
        """Your sampler, or one that lists this rank's indices. Its `set_epoch` is ours."""
        return self._epochs.schedule.sampler

    @property
    def batch_sampler(self) -> Any:
        """Your batch sampler, or `None`."""
        return self._epochs.schedule.batch_sampler

    @property
    def errors(self) -> list[SampleError]:
        """The latest 10,000 bad samples passed over, each a `ReadError` or a `DecodeError`."""
        return self._epochs.errors

    @errors.setter
    def errors(self, errors: list[SampleError]) -> None:
        self._epochs.errors = errors

    def set_epoch(self, n: int, start_batch: int | None = None) -> None:
        """Name the next iterator's epoch. Without it, each pass takes the one after the last.

        Args:
            n: The epoch, from 0.
            start_batch: How many of its batches to leave out, without reading them.
        """
        guards.check_caller(self._epochs.schedule, self)
        self._epochs.set_epoch(n, start_batch)

    def state_dict(self) -> dict[str, Any]:
        """Where the batches handed over end. It is JSON-safe, and any rank's serves them all."""
        guards.check_saving(self._epochs.schedule)
        return self._epochs.schedule.state_dict()

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], strict: bool = True
    ) -> None:
        """Make the next iterator go on from a checkpoint.

        Args:
            state: What `state_dict` returned, on any rank and at any world size. A stream with no
                process group resumes sooner from a list of all ranks' states.
            strict: False accepts a state though the `read` of `records` or a stream's `process` has
                changed, or a source of a mix is missing.
        """
        try:
            self._epochs.load_state_dict(state, strict)
        except ValueError:
            # No place is lost then, so training may go on with other data.
            order = self._epochs.schedule.order
            if order.is_stream or not guards.lightning_resumes_between_epochs():
                raise
            if order.mix:  # the sources that remain do have a place
                with contextlib.suppress(ValueError):
                    self._epochs.load_state_dict(state, strict=False)

    def prefetch(self) -> None:
        """Start reading the next pass now, without waiting for it.

        Under `wrap` it only starts the I/O process.
        """
        self._epochs.prefetch()

    def refresh(self) -> None:
        """Send your code to the workers now, and drop what was prefetched.

        Each pass does this by itself if the code has changed. Under `wrap`, it makes the next pass
        start new workers.
        """
        self._epochs.refresh()

    def stats(self) -> Stats:
        """A snapshot of the counters. Print it for a report on what training waits for."""
        stats, order = self._epochs.stats(), self._epochs.schedule.options
        files = [url for url, _ in stats.slowest_files if stats.bottleneck == "storage"]
        may_shuffle = order.shuffle is True and order.shard is not False
        return dataclasses.replace(
            stats,
            drawn=tuple(map(SourceDraws._make, self._epochs.schedule.drawn())),
            _reads_blocks=self._epochs.workload.is_grouped,
            _cores=cpus(ranks.local_ranks()),
            _may_shuffle_by_node=may_shuffle and ranks.spans_machines(),
            _reads_a_fast_disk=bool(files) and all(map(_is_on_fast_disk, files)),
        )

    def save_trace(self, path: _Path) -> None:
        """Write the latest 20,000 each of reads, worker tasks and waits, for Perfetto to open.

        Args:
            path: The JSON file to write.
        """
        write_trace(path, self._epochs.trace())

    def close(self) -> None:
        """Stop the helper processes, after up to 10 s for pending cache writes.

        Batches that you hold stay valid, and iterating again starts new helpers.
        """
        self._epochs.close()


def _table_of(source: Any, batch_sampler: Any, options: Options) -> tuple[Table, Options]:
    """What a dataset reads, and the source's own `storage_options`."""
    if isinstance(source, Stream):
        buckets = batch_sampler if isinstance(batch_sampler, Buckets) else None
        return StreamTable(source.parts, source.lanes, buckets), source.storage_options
    if isinstance(source, list | tuple) and any(isinstance(s, Stream) for s in source[:100]):
        raise TypeError("a dataset takes one stream. Join several with asyncload.mix(streams)")
    items = as_source(source, options)
    if not len(items):
        raise ValueError(f"the source has no items: {source!r}")
    return table_of(items), storage_options_of(items)


def _is_on_fast_disk(url: str) -> bool:
    return is_local(url) and disk_kind(os.path.realpath(path_of(url))) == "fast"


def schedule_of(dataset: AsyncDataset) -> Schedule:
    """The order behind a dataset, which the framework integrations need to see."""
    return dataset._epochs.schedule


def deferred_state(dataset: AsyncDataset) -> Mapping[str, Any]:
    """`state_dict()`, for a trainer that notes it at every step and seldom saves it."""
    schedule = schedule_of(dataset)
    if isinstance(schedule, StreamSchedule) and type(dataset).state_dict is AsyncDataset.state_dict:
        return DeferredState(schedule.state_later())
    return dataset.state_dict()


def options_of(dataset: AsyncDataset) -> LoaderOptions:
    """A dataset's checked options, which `HFTrainer` compares with its own."""
    return dataset._epochs.options
