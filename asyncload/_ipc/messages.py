"""What the processes say to each other. None of it needs user code or torch to unpickle."""

import traceback
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncload._errors import ReadError, redact, scrub


@dataclass
class Settings:
    """The options that helpers need. `None` stands for "auto"."""

    io_concurrency: int | None
    num_workers: int | None
    prefetch_bytes: int | None
    cache_folders: list[str]
    cache_size: int | None
    cache_validate: bool
    cache_decoded: str | None
    storage_options: dict[str, Any] | None = field(repr=False)
    on_error: str
    max_errors: int
    timeout: float
    local_ranks: int
    reads_itself: bool  # the program asks for its files as it runs, so none are read for it


class Traits(NamedTuple):
    """What the I/O process learns once the user's code is loaded."""

    size: bytes  # what the program's `load` returned, pickled for the trainer
    whole_batches: bool
    overlap: bool
    default_collate: bool
    stall_advice: str


class Failure(NamedTuple):
    """An exception as text, since the exception itself may not survive pickling."""

    stage: str  # "read", or the user's function that failed
    summary: str
    url: str | None = None
    trace: str = ""
    tolerable: bool = True  # whether `on_error` may pass over it

    @classmethod
    def of(cls, error: BaseException, url: str | None = None, stage: str = "decode") -> "Failure":
        if isinstance(error, ReadError) and hasattr(error, "kind"):
            tolerable = error.kind in ("missing", "range")
            return cls("read", scrub(str(error)), error.url, "", tolerable)
        try:
            summary = f"{type(error).__name__}: {error}"
        except Exception:
            summary = type(error).__name__
        trace = "".join(traceback.format_exception(error))
        return cls(stage, scrub(summary), url and redact(url), scrub(trace))


class Place(NamedTuple):
    """Where a task's result goes."""

    offset: int
    room: int
    row: int = 0  # if the batch has seats, the bytes in each
    seats: tuple[int, ...] = ()  # and for each sample, the offset of its own


class Task(NamedTuple):
    """Some samples of one batch, for one worker."""

    id: int
    seed: int
    epoch: int
    positions: list[int]
    indices: list[int]
    # For each sample: where its files are in the arena, as (offset, size).
    inputs: list[list[tuple[int, int]]]
    # For each sample, if a worker looked it up: the pickled item, and its place in the decoded
    # cache as (key, version, whether it is there).
    items: list[tuple[bytes, tuple[bytes, str | None, bool] | None]] | None
    whole: bool  # these are all of the batch: collate them too, unless one fails
    out: Place | None  # without one, a "place" message brings it later, or the worker asks


class Collate(NamedTuple):
    id: int
    seed: int
    epoch: int
    position: int
    parts: list[tuple[int, int]]  # the outputs of earlier tasks
    picks: list[tuple[int, int]]  # the batch, as (part, sample within it)
    out: Place
    seated: int = 0  # the bytes of seats that follow `out` in one block, and may join the batch


class Written(NamedTuple):
    """What a worker has left in a task's `out`."""

    kind: str  # "batch" or "part"
    size: int
    seated: int = 0  # bytes in seats: beside a part's `size`, or within a batch's
    row: int = 0  # of a batch: what each sample adds to its largest stack


class Lookup(NamedTuple):
    """Asks for the files of items that only user code can produce."""

    id: int
    seed: int
    epoch: int
    positions: list[int]
    indices: list[int]


class Delivery(NamedTuple):
    """A finished batch. With a `failure` it has no contents."""

    run: int
    step: int
    offset: int
    size: int
    samples: int
    errors: list[tuple[int, Failure]]  # the bad samples that were passed over, by index
    noted: list[tuple[int, Failure]]  # read errors that user code swallowed
    failure: tuple[int | None, Failure] | None
    began_at: float  # when work on it began
    started_at: float  # when the workers became ready
    read_at: float  # until when it was waiting for storage


# A sampler's first batches are kept: substitutes for a bad last batch come from them.
KEPT_DRAWS = 128

# A worker's answer for a sample that was promised in the decoded cache and is not there.
GONE = Failure("cache", "the decoded entry is gone")
