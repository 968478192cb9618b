"""The snapshot that `stats()` returns, its advice, and the trainer's waits that go into it."""

import dataclasses
import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from asyncload._arguments import format_size
from asyncload._ipc.protocol import Delivery
from asyncload._report.meter import EVENTS_KEPT, Event

Bottleneck = Literal["storage", "decode", "sampler", "training"]

IO_BUSY = 0.8  # an I/O process that is busy for this fraction of its time is holding reads up
_NEGLIGIBLE = 0.05  # a smaller fraction of time spent waiting is not worth a change
_IDLE_WORKERS = 0.5  # busy for less of their time, they are not what training waits for
_OVERFETCH = 8  # bytes fetched for each byte of samples; no common codec is so wasteful


class SourceDraws(NamedTuple):
    """What all ranks have taken from one source of a mix since the run began."""

    samples: int
    laps: float  # `samples` over the size of the source


@dataclass(frozen=True)
class Stats:
    """What `stats()` returns: totals since the dataset was first used, with times in seconds.

    Print it for a report that ends in the change that would help.

    Attributes:
        samples: Samples handed over to training.
        batches: Batches handed over to training.
        errors: Bad samples that were recorded.
        seconds: Time inside passes.
        wait_seconds: The part of `seconds` that was spent inside `next()`.
        startup_wait_seconds: The part of the wait before the workers were up.
        storage_wait_seconds: The part from then until the batch's last file had been read. Under
            `wrap`, a wait counts here if the worker spent over a fifth of the batch's time waiting
            for files.
        decode_wait_seconds: The part after the batch's last file had been read.
        sampler_wait_seconds: The part spent in your sampler.
        first_batch_seconds: The wait for the first batch of the latest pass.
        longest_wait_seconds: The longest wait for any batch.
        bytes_read: Bytes from storage, including those prefetched, and not those from the cache.
        requests: Requests to storage. For an fsspec file system it counts calls, each of which may
            make several requests.
        retries: Requests that were tried again.
        throttled: Requests that the storage throttled.
        hedges: Hedged requests, which were sent because a read was late.
        cache_hits: Reads that the cache served, for the batches handed over.
        cache_misses: Reads that it did not serve, for the same batches.
        decoded_hits: Samples that `cache_decoded` served, for the same batches.
        latency_p50: The median time of each I/O process's latest 2,000 reads from storage.
        latency_p90: The 90th percentile of those reads.
        latency_p99: The 99th percentile of those reads.
        slowest_files: Five `(url, seconds)` pairs.
        workers: Workers running now.
        worker_restarts: Workers that were replaced.
        worker_use: The fraction of the time inside passes that workers were busy.
        worker_blocked: The fraction of their busy time in which they used no CPU.
        io_processes: I/O processes at work now. This and the other figures include Ray actors.
        io_concurrency: The limit on reads in flight that is in force now.
        prefetch_bytes: The memory budget that is in force now.
        held_bytes: Bytes that count toward `prefetch_bytes` now.
        peak_held_bytes: The most that `held_bytes` has been.
        estimate_error: The fraction of records left out or repeated under `counts="estimate"`.
        drawn: A `(samples, laps)` pair for each source of a shuffled mix or stream, over all ranks
            and resumes.
    """

    samples: int = 0
    batches: int = 0
    errors: int = 0
    seconds: float = 0.0
    wait_seconds: float = 0.0
    startup_wait_seconds: float = 0.0
    storage_wait_seconds: float = 0.0
    decode_wait_seconds: float = 0.0
    sampler_wait_seconds: float = 0.0
    first_batch_seconds: float = 0.0
    longest_wait_seconds: float = 0.0
    bytes_read: int = 0
    requests: int = 0
    retries: int = 0
    throttled: int = 0
    hedges: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    decoded_hits: int = 0
    latency_p50: float = 0.0
    latency_p90: float = 0.0
    latency_p99: float = 0.0
    workers: int = 0
    worker_use: float = 0.0
    worker_blocked: float = 0.0
    worker_restarts: int = 0
    io_concurrency: int = 0
    prefetch_bytes: int = 0
    held_bytes: int = 0
    peak_held_bytes: int = 0
    slowest_files: tuple[tuple[str, float], ...] = ()
    _fixed: frozenset[str] = field(default=frozenset(), repr=False)  # options that the user set
    _blocked_advice: str = field(default="", repr=False)
    io_processes: int = 0
    _stages: tuple[str, ...] = field(default=(), repr=False)  # the user's code that workers run
    _io_use: float = field(default=0.0, repr=False)  # as `worker_use`, of the I/O processes
    _bytes_decoded: int = field(default=0, repr=False)
    estimate_error: float = 0.0
    drawn: tuple[SourceDraws, ...] = ()
    _block_bytes: int = field(default=0, repr=False)
    _no_scouts: str = field(default="", repr=False)  # under `wrap`, why none runs ahead
    _actors: int = field(default=0, repr=False)  # of `io_processes`, those on other machines
    _check_seconds: float = field(default=0.0, repr=False)  # asking whether files have changed
    _unpack_seconds: float = field(default=0.0, repr=False)  # turning blocks into records
    # What decides whether a change is open to this dataset, and could help it.
    _reads_blocks: bool = field(default=False, repr=False)
    _cores: float = field(default=math.inf, repr=False)  # this rank's
    _may_shuffle_by_node: bool = field(default=False, repr=False)
    _reads_a_fast_disk: bool = field(default=False, repr=False)  # which the cache does not copy

    @property
    def bottleneck(self) -> Bottleneck:
        """What training mostly waits for, start-up aside; `"training"` if it hardly waits."""
        waits: dict[Bottleneck, float] = {
            "storage": self.storage_wait_seconds,
            "decode": self.decode_wait_seconds,
            "sampler": self.sampler_wait_seconds,
        }
        if sum(waits.values()) <= _NEGLIGIBLE * (self.seconds - self.startup_wait_seconds):
            return "training"
        longest = max(waits, key=waits.__getitem__)
        # A full I/O process is late with the workers' tasks too, which looks like slow decoding.
        return "storage" if longest == "decode" and self._io_is_full else longest

    @property
    def _io_is_full(self) -> bool:
        return self._io_use >= IO_BUSY and self._io_use > self.worker_use + 0.1

    @property
    def _hit_rate(self) -> float:
        hits = self.cache_hits + self.decoded_hits
        return hits / max(1, hits + self.cache_misses)

    @property
    def _overfetch(self) -> float:
        """Bytes fetched for each byte of samples, leaving out files that await decoding."""
        fetched = self.bytes_read - self.held_bytes - self._block_bytes
        return fetched / self._bytes_decoded if self._bytes_decoded else 0.0

    def as_dict(self) -> dict[str, float]:
        """Flat numbers, for a metrics logger."""
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}
        return {name: value for name, value in values.items() if isinstance(value, int | float)}

    def __str__(self) -> str:
        if not self.batches:
            return "asyncload: no batches yet"
        seconds = max(self.seconds, 1e-9)
        lines = [
            f"asyncload: {self.samples:,} samples in {self.seconds:.1f} s "
            f"({self.samples / seconds:,.0f} a second)",
            f"  waited     {self.wait_seconds:.1f} s ({self.wait_seconds / seconds:.0%}): "
            f"storage {self.storage_wait_seconds:.1f} s, decode {self.decode_wait_seconds:.1f} s, "
            f"sampler {self.sampler_wait_seconds:.1f} s, "
            f"start-up {self.startup_wait_seconds:.1f} s",
            f"  storage    {format_size(self.bytes_read)} in {self.requests:,} requests, "
            f"{self.latency_p50 * 1e3:.0f} ms typical, {self.latency_p99 * 1e3:.0f} ms at p99; "
            f"{self.retries:,} retried, {self.hedges:,} hedged",
        ]
        if self._overfetch >= _OVERFETCH:
            lines.append(f"  fetched    {self._overfetch:,.0f} times the bytes of the samples made")
        if self.cache_hits or self.decoded_hits or self.cache_misses:
            lines.append(f"  cache      {self._hit_rate:.0%} hits")
        processes = f"{self.io_processes} process{'es' * (self.io_processes != 1)}"
        lines.append(f"  I/O        {processes}, busy {self._io_use:.0%} of the time")
        lines.append(f"  workers    {self.workers}, busy {self.worker_use:.0%} of the time")
        if "decode_on" in self._fixed:
            lines.append(f"  actors     {self._actors:d} at work, counted in the two lines above")
        if self._no_scouts:
            lines.append(f"  scouts     none, so workers wait for each read: {self._no_scouts}")
        if self.estimate_error:
            lines.append(f"  estimate   {self.estimate_error:.1%} of records left out or repeated")
        if self.errors:
            lines.append(f"  errors     {self.errors:,} bad samples; see .errors")
        if self.bottleneck == "storage" and self.slowest_files:
            lines.append("  slowest    {} ({:.2f} s)".format(*self.slowest_files[0]))
        lines.append(f"  bottleneck {self.bottleneck}. {self._advice()}")
        return "\n".join(lines)

    def _advice(self) -> str:
        if self.bottleneck == "training":
            return "The loader keeps up; no change to it would help."
        if self.bottleneck == "sampler":
            return "It runs in the training process: make it cheaper, or use LengthBatches."
        return self._decode_advice() if self.bottleneck == "decode" else self._storage_advice()

    def _decode_advice(self) -> str:
        if self.worker_use < _IDLE_WORKERS:
            if "prefetch_bytes" in self._fixed and self._budget_is_full:
                return 'The workers are mostly idle: raise prefetch_bytes or leave it "auto".'
            if self._unpack_seconds > self.decode_wait_seconds / 2:
                return (
                    "The workers are mostly idle, as one at a time runs read on a shard: move work "
                    "from read to decode, or write more and smaller shards."
                    if "read" in self._stages
                    else "The workers are mostly idle, as one at a time unpacks a block: write "
                    "more and smaller shards or row groups."
                )
            if self._actors:
                return (
                    "The workers are mostly idle, so the link from the actors may be full: return "
                    "smaller samples, such as uint8 images, and convert them on the GPU."
                )
            return (
                "The workers are mostly idle, so the time goes in passing batches on: larger "
                "batches, of arrays and not of many small objects, cost less a sample."
            )
        if "decode_on" in self._fixed and not self._actors:
            return "No actor is at work: the cluster may have no room for one."
        if self.worker_blocked > 0.4:
            return self._blocked_advice
        options = [self._more_workers()]
        skipped = "decode" if self.decoded_hits > self.cache_misses else None
        if stages := [stage for stage in self._stages if stage != skipped]:
            options.append(f"make {' or '.join(stages)} cheaper")
        if "decode" in self._stages and "cache_decoded" not in self._fixed:
            options.append("keep what decode returns with cache_decoded")
        if not self._fixed & {"decode_on", "num_workers"}:
            options.append("use a Ray cluster's cores with decode_on=RayWorkers(...)")
        return ", or ".join(options) + "."

    def _more_workers(self) -> str:
        if "decode_on" in self._fixed:
            return "Give RayWorkers more actors"
        if "num_workers" in self._fixed and self.workers < self._cores:
            return 'Raise num_workers or leave it "auto"'
        more = " and workers" if "num_workers" in self._fixed else ""
        return f"Give the job more cores{more}"

    def _storage_advice(self) -> str:
        if self.throttled > 0.01 * self.requests:
            cache = "" if "cache_dir" in self._fixed else "set cache_dir, or "
            return f"The storage is throttling: {cache}spread keys over more prefixes."
        fetches_much = "cache_dir" in self._fixed and self._hit_rate <= 0.9
        if self._check_seconds > self.storage_wait_seconds / 2 and not fetches_much:
            return (
                "The time goes in checking, at each pass, that no file has changed. If none does "
                'during a run, pass cache_validate="run".'
            )
        if self._no_scouts:
            return "Reads do not overlap within a worker: raise num_workers."
        if self._overfetch >= _OVERFETCH and self._reads_blocks:
            return (
                "Most of what is fetched goes unused: give records() only the columns that you "
                "need, and shuffle with shuffle=True, since a sampler fetches blocks many times."
            )
        if self._overfetch >= _OVERFETCH:
            return (
                "Most of what is fetched goes unused. If a sample needs part of a file, give its "
                "File a start and a length, or make it lazy; if not, keep the smaller samples "
                "with cache_decoded."
                if "decode" in self._stages and "cache_decoded" not in self._fixed
                else "Most of what is fetched goes unused: read only the part that a sample needs."
            )
        if self._io_is_full:
            return f"The I/O process is the limit, not the storage itself: {self._more_io()}."
        if self._hit_rate > 0.9:
            return "Nearly all comes from the cache, so its disk is the limit: use a faster one."
        if "io_concurrency" in self._fixed:
            return 'Raise io_concurrency or leave it "auto".'
        if "prefetch_bytes" in self._fixed and self._budget_is_full:
            return 'Raise prefetch_bytes or leave it "auto".'
        if self._reads_a_fast_disk:
            return "The files are on a local SSD, which no cache would beat: make them smaller."
        if "cache_dir" not in self._fixed:
            return "Set cache_dir to a local SSD, so that later epochs need no storage."
        by_node = ' or use shuffle="node"' if self._may_shuffle_by_node else ""
        return f"If later epochs still miss the cache, raise cache_size{by_node}."

    def _more_io(self) -> str:
        if "io_processes" in self._fixed:
            return 'raise io_processes or leave it "auto"'
        for name, total in (("num_workers", self.workers), ("io_concurrency", self.io_concurrency)):
            if name in self._fixed and total <= self.io_processes:
                return f"raise {name}, so that there can be more of them"
        if self._reads_blocks and self._cores > 2:
            return 'set io_processes, which "auto" leaves at one for records'
        return "give the job more cores, so that there can be more of them"

    @property
    def _budget_is_full(self) -> bool:
        return self.peak_held_bytes >= self.prefetch_bytes / 2


def cache_could_help(stats: Stats) -> bool:
    """Whether `cache_decoded` could ease a bottleneck of decoding, or `cache_dir` any other."""
    return not (stats._reads_blocks if stats.bottleneck == "decode" else stats._reads_a_fast_disk)


def make_stats(pipelines: Mapping[str, Any], **trainer: Any) -> Stats:
    """Join what the pipelines have counted to what the training process has.

    Use is a fraction of the time inside passes, so that a rest between them does not count.
    """
    figures = dict(pipelines)
    seconds = max(1e-9, trainer["seconds"] - trainer["startup_wait_seconds"])
    busy, blocked = figures.pop("busy_seconds", 0), figures.pop("blocked_seconds", 0)
    figures.pop("unchecked_batches", None)
    derived = {
        "_unpack_seconds": figures.pop("unpack_seconds", 0.0),
        "_check_seconds": figures.pop("check_seconds", 0.0),
        "worker_use": min(1.0, figures.pop("worker_seconds", 0) / seconds),
        "worker_blocked": blocked / busy if busy else 0.0,
        "_io_use": min(1.0, figures.pop("io_seconds", 0) / seconds),
        "_bytes_decoded": figures.pop("bytes_decoded", 0),
        "_no_scouts": next(iter(figures.pop("no_scouts", ())), ""),
        "_block_bytes": figures.pop("block_bytes", 0),
        "estimate_error": figures.pop("misjudged", 0) / max(1, figures.pop("records", 0)),
    }
    return Stats(**figures, **derived, **trainer)


class Waits:
    """Totals of the time inside `next()`, by cause, and the latest waits for the trace."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self._causes = dict.fromkeys(("startup", "storage", "decode", "sampler"), 0.0)
        self._samples = self._batches = 0
        self._seconds = self._first = self._longest = self._last = 0.0

    def record(self, delivery: Delivery, first: bool, began: float, sampler: float) -> None:
        """Note a `next()` that has just ended, and spent `sampler` seconds in the user's sampler.

        The rest is split at the moments when the workers were up and when the batch was read.
        """
        ended = time.monotonic()
        start = min(ended, began + sampler)
        up = min(max(start, delivery.workers_ready_at), ended)
        read = min(max(up, delivery.read_at), ended)
        parts = {
            "sampler": start - began,
            "startup": up - start,
            "storage": read - up,
            "decode": ended - read,
        }
        for cause, seconds in parts.items():
            self._causes[cause] += seconds
        cause = max(parts, key=parts.__getitem__)
        name = f"wait for {cause}" if ended - began > 0.001 else "next"
        self.events.append(Event("training", 0, name, began, ended))
        self._samples += delivery.samples
        self._batches += 1
        self._seconds += ended - (began if first else self._last)
        self._last = ended
        self._longest = max(self._longest, ended - began)
        if first:
            self._first = ended - began

    def figures(self) -> dict[str, Any]:
        return {
            "samples": self._samples,
            "batches": self._batches,
            "seconds": self._seconds,
            "wait_seconds": sum(self._causes.values()),
            "first_batch_seconds": self._first,
            "longest_wait_seconds": self._longest,
            **{f"{cause}_wait_seconds": seconds for cause, seconds in self._causes.items()},
        }
