"""The snapshot that `stats()` returns, and its verdict."""

import dataclasses
from dataclasses import dataclass, field
from typing import Literal

from asyncload._units import format_size

Bottleneck = Literal["storage", "decode", "sampler", "training"]

# The I/O process's figures that add up over its restarts.
TOTALS = (
    *("bytes_read", "requests", "retries", "throttled", "hedges"),
    *("cache_hits", "cache_misses", "decoded_hits", "worker_restarts"),
)

_NEGLIGIBLE = 0.05  # a smaller share of time spent waiting is not worth a change


@dataclass(frozen=True)
class Stats:
    """Totals since the dataset was first used. Times are in seconds."""

    samples: int = 0
    batches: int = 0
    errors: int = 0
    seconds: float = 0.0  # inside passes, from each first `next()` to its last
    wait_seconds: float = 0.0  # of those, inside `next()`: the sum of the next four
    startup_wait_seconds: float = 0.0
    storage_wait_seconds: float = 0.0
    decode_wait_seconds: float = 0.0
    sampler_wait_seconds: float = 0.0
    first_batch_seconds: float = 0.0  # of the latest pass
    longest_wait_seconds: float = 0.0
    bytes_read: int = 0  # from storage, not from the cache
    requests: int = 0
    retries: int = 0
    throttled: int = 0
    hedges: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    decoded_hits: int = 0
    latency_p50: float = 0.0  # of recent reads from storage
    latency_p90: float = 0.0
    latency_p99: float = 0.0
    workers: int = 0
    worker_use: float = 0.0  # the share of their time that workers were busy
    worker_blocked: float = 0.0  # the share of that in which they used no CPU
    worker_restarts: int = 0
    io_concurrency: int = 0
    prefetch_bytes: int = 0
    held_bytes: int = 0
    peak_held_bytes: int = 0
    slowest_files: tuple[tuple[str, float], ...] = ()
    _fixed: frozenset[str] = field(default=frozenset(), repr=False)  # options that the user set
    _blocked_advice: str = field(default="", repr=False)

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
        return max(waits, key=waits.__getitem__)

    def as_dict(self) -> dict[str, float]:
        """Flat numbers, for a metrics logger."""
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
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
            f"{self.retries:,} retried, {self.hedges:,} raced",
        ]
        if hits := self.cache_hits + self.decoded_hits:
            lines.append(f"  cache      {hits / (hits + self.cache_misses):.0%} hits")
        lines.append(f"  workers    {self.workers}, busy {self.worker_use:.0%} of the time")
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
        if self.bottleneck == "decode":
            if self.worker_blocked > 0.4:
                return self._blocked_advice
            more = 'Raise num_workers or leave it "auto"'
            first = more if "num_workers" in self._fixed else "Give the job more cores"
            return f"{first}, make decode cheaper, or keep its results with cache_decoded."
        if self.throttled > 0.01 * self.requests:
            return "The storage is throttling: set cache_dir, or spread keys over more prefixes."
        for name in ("io_concurrency", "prefetch_bytes"):
            if name in self._fixed:
                return f'Raise {name} or leave it "auto".'
        if "cache_dir" not in self._fixed:
            return "Set cache_dir to a local SSD, so that later epochs need no storage."
        return 'If later epochs still miss the cache, raise cache_size or use shuffle="node".'
