"""Every message that the processes send each other. None needs user code or torch to unpickle.

    trainer <----> I/O process <----> fork server <---- trainer
                        ^
                        +-----------> each worker

Payloads stay in the shared arena, and messages carry their offsets. Only an errand, which goes to
another machine, carries bytes.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

from asyncload._errors import ReadError, redact, scrub

# The first batches of a sampler are kept: substitutes for a bad last batch come from them.
KEPT_BATCHES = 128
# The unit of `ReadPages`, and so of the cache's entries. Two seconds of speech, or 1 ms on a link.
PAGE_BYTES = 64 << 10
# As a heartbeat's place in its task: `__getitems__` is making every sample at once.
ALL_SAMPLES = -2


def unexpected(message: object) -> NoReturn:
    """End a `match` over messages. One that nobody handles would otherwise be a silent hang."""
    raise TypeError(f"unexpected message: {type(message).__name__}")


# Parts of messages.


@dataclass
class Settings:
    """The options that the helper processes need. For a count or size, `None` is "auto"."""

    io_concurrency: int | None
    num_workers: int | None
    prefetch_bytes: int | None
    cache_folders: list[str]
    cache_size: int | None
    cache_validate: bool | Literal["run"]  # `True` checks in each pass
    cache_decoded: str | None
    storage_options: dict[str, Any] | None = field(repr=False)
    on_error: str
    max_errors: float  # infinite for no limit
    omit_bad_batches: bool  # a batch with no good sample is left out, and gets no substitute
    timeout: float
    local_ranks: int
    reads_on_demand: bool  # under `wrap`: user code asks for files as it runs
    prefetch_factor: int = 2  # there, how many batches each worker may be ahead
    no_scouts: str = ""  # and why there can be no scouts, if so
    trainer_memory: float = math.inf  # an actor's part of it, since its batches wait there too
    on_actor: bool = False


class ProducerInfo(NamedTuple):
    """What is known only once the user's code is loaded."""

    default_collate: bool


class Failure(NamedTuple):
    """An exception as text, since the exception itself may not survive pickling."""

    stage: str  # "read", or the user's function that failed
    summary: str
    url: str | None = None
    trace: str = ""
    tolerable: bool = True  # whether `on_error` may pass over it
    shared: bool = False  # by many samples that came from one piece of work; it counts once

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


# A worker's answer for a sample whose bytes it was to find itself, in the decoded cache or in local
# files, and did not.
ENTRY_GONE = Failure("cache", "the decoded entry is gone")


# What tells a worker a sample's item. It is the pickled item, if a worker looked that up; or a
# function of the sample's one input and the user's classes by name; or `None` to ask the source.
PackedItem = bytes | Callable[[bytes, dict[str, Any]], Any] | None


class ItemFailure(NamedTuple):
    """A failure, and the index of its item in the source. `None` blames a whole batch."""

    item_index: int | None
    failure: Failure


class Region(NamedTuple):
    """Some bytes of the arena."""

    offset: int
    size: int


class DecodedEntry(NamedTuple):
    """A sample's entry in the decoded cache."""

    key: bytes
    version: str | None
    exists: bool  # if so the worker loads it; if not, it decodes the sample and stores it


# Trainer to I/O process.


class LoadCode(NamedTuple):
    """Load the user's code from the attached file, and replace the workers.

    The I/O process passes it on to the fork server, which loads each generation once.
    """

    generation: int  # counts loads, so that an answer about older code can be ignored
    seed: int  # for `worker_init_fn`
    search_path: list[str]
    argv: list[str]
    workers: int = 0  # under `wrap`, how many all the local pipelines have; 0 leaves that as it is
    forked: bool = False  # what is attached is a socket to a snapshot, which has the code


class SetEpoch(NamedTuple):
    """The user has called the loader's `set_epoch`. It is passed on to workers that persist."""

    epoch: int


class Retire(NamedTuple):
    """Under `wrap`: let the workers exit, and fork none until `LoadCode`. See `Retired`."""


class RunSpec(NamedTuple):
    """A pass that `Deal` will ask for steps of. With no plan, `Feed` brings their indices."""

    id: int
    seed: int
    epoch: int
    plan: Any  # a `Plan`


class Want(NamedTuple):
    """Work on these runs, in this order, and drop all others. An id stands for a known run."""

    runs: list[RunSpec | int]


class Begin(NamedTuple):
    """An iterator has taken this run up, so what was read before now may be out of date."""

    run: int
    trusts_listing: bool = False  # it is the first pass since its source was listed


class Deal(NamedTuple):
    """Make these steps too. They come later than any dealt before, and may run past the end."""

    run: int
    steps: Sequence[int]


class Recall(NamedTuple):
    """Give back the steps that are not begun, as other pipelines have joined. See `Recalled`."""

    run: int


class Share(NamedTuple):
    """Be one of several pipelines, with its part of the workers, the reads and the memory.

    A pipeline forks no worker until it has a share.
    """

    number: int
    pipelines: int
    workers: int = 0  # in all, at the least, unless their number is fixed

    def of(self, total: int) -> int:
        """Its part of a total. The parts add up, unless the total is too small to go round."""
        return max(1, (total + self.pipelines - 1 - self.number) // self.pipelines)


class Feed(NamedTuple):
    """More batches from the user's sampler, which runs in the trainer."""

    run: int
    first_step: int
    batches: list[Any]  # of `BatchIndices`
    ended: bool


class Taken(NamedTuple):
    """A batch was handed to the user, so it no longer counts as read ahead."""

    run: int
    step: int
    waited: bool  # for this batch, or for any since this pipeline's last
    step_seconds: float = 0.0  # that the trainer has lately spent on a batch, if that is known


class Release(NamedTuple):
    """Nothing refers to the batches at these offsets any more."""

    offsets: list[int]


class Waiting(NamedTuple):
    """The trainer has been waiting for a while."""


class Shutdown(NamedTuple):
    """Exit, after at most this long for pending cache writes."""

    seconds: float


Topic = Literal["stats", "trace", "status"]


class Question(NamedTuple):
    """Asks for an `Answer`, on a socket of its own so that any thread can ask at any time."""

    token: int
    topic: Topic


# I/O process to trainer.


class Delivery(NamedTuple):
    """The end of a step: its batch; or an error to raise; or neither, if it is left out."""

    run: int
    step: int
    batch: Region | None
    samples: int
    error: ItemFailure | None
    passed_over: list[ItemFailure]  # bad samples that `on_error` dealt with
    swallowed: list[ItemFailure]  # read errors that user code caught
    admitted_at: float  # when work on it began
    workers_ready_at: float
    read_at: float  # until when it was waiting for storage
    busy: float = 0.0  # seconds that workers spent on it, added up
    workers: int = 1  # how many the pipeline has
    note: Any = None  # from a `Supplier`, for the pass


class NeedIndices(NamedTuple):
    """A wholly bad batch needs a substitute from a step that has not been fed yet."""

    run: int
    step: int
    wanted_step: int


class Recalled(NamedTuple):
    """The answer to `Recall`: the first step that this pipeline will not make."""

    run: int
    step: int


class Retired(NamedTuple):
    """The answer to `Retire`: the workers have run their finalizers and exited."""

    workers_wanted: int  # more than it had, if they were mostly blocked while training waited


class Costs(NamedTuple):
    """What one sample costs a pipeline. Seconds on a core include those spent queueing for it."""

    io: float  # seconds of the I/O process, or 0 if that is not known yet
    decode: float  # seconds of a worker, on a core
    blocked: float  # and off it, as on reads that we cannot see
    reads: float  # from storage
    latency: float  # seconds that one of those takes with no queue
    size: float  # bytes that it holds, read or decoded
    batch: int  # samples in one


class Usage(NamedTuple):
    """How the pipeline has been doing. It comes several times a second while it is at work."""

    io: float  # the share of the time that the I/O process was busy
    workers: float  # the cores that its workers kept busy
    costs: Costs | None  # once they are known
    steps_wanted: int  # how many should be dealt and unfinished, to keep it at work


class Answer(NamedTuple):
    token: int
    value: Any


# From the fork server or a worker, passed on to the trainer.


class Loaded(NamedTuple):
    """The user's code is loaded."""

    generation: int
    info: ProducerInfo


class Broken(NamedTuple):
    """The pipeline cannot go on. With a generation, only that load of the code is at fault."""

    failure: Failure
    generation: int | None = None


class Warn(NamedTuple):
    """Log this text, once."""

    text: str


# To and from the fork server.


class Attach(NamedTuple):
    """From the trainer: serve one more I/O process. Its socket and its arena are attached."""


class ForkPipeline(NamedTuple):
    """To the zygote: start an I/O process. A socket for reports is attached, then its files."""

    fork_server: int  # its process id, or 0
    descriptors: int  # how many are attached


class Fork(NamedTuple):
    """Start a worker that talks over the attached socket."""

    slot: int  # its heartbeat's place in the arena, which no other live process has
    num_workers: int  # of all pipelines; it gets the lowest free id below this, or waits for one
    seed: int
    worker_id: int | None = None  # or else it gets this one
    scout: bool = False


class Forked(NamedTuple):
    slot: int
    pid: int


class Exited(NamedTuple):
    """A worker has been reaped, so it will write no more to the arena."""

    slot: int
    code: int


# I/O process to worker.


class LookupTask(NamedTuple):
    """Find the files of items that only user code can produce.

    Like every task but a scout's, it is answered by `TaskDone`. Its outcome has a `LookedUpItem` or
    a `Failure` for each index.
    """

    id: int
    seed: int
    epoch: int
    positions: list[int]
    indices: list[int]


class Inputs(NamedTuple):
    """Where a task's files are in the arena. Sample `n` has files `ends[n]` to `ends[n + 1]`."""

    offsets: list[int]
    sizes: list[int]
    ends: list[int]


class DecodeTask(NamedTuple):
    """Make some samples of one batch. The outcome is `Written`, or the `Failure` of collating."""

    id: int
    seed: int
    epoch: int
    positions: list[int]
    indices: list[int]
    inputs: Inputs
    packed_items: list[PackedItem]
    entries: list[DecodedEntry | None]
    collate: bool  # these are the whole batch: collate them too, unless one fails
    output: Region
    run: int
    answers: "Answers"  # under `wrap`, to calls that its samples are expected to make
    local: "Sequence[Sequence[LocalFile]]" = ()  # for each sample, what the worker reads itself


class ScoutedSample(NamedTuple):
    position: int
    item_index: Any
    answers: "Answers"  # to the calls that it has named so far


class ScoutTask(NamedTuple):
    """Name the storage calls that these samples will make. The answer is `Scouted`."""

    seed: int
    epoch: int
    samples: list[ScoutedSample]
    depth: int  # the most calls that a sample is expected to make; 0 if that is not known
    stand_ins: bool  # a blank image may take the place of one that has not been read


class CollateTask(NamedTuple):
    """Make a batch from the outputs of its decode tasks. The outcome is as theirs."""

    id: int
    seed: int
    epoch: int
    position: int
    parts: list[Region]
    part_of: list[int]  # for each sample of the batch, its part
    index_in_part: list[int]
    output: Region


class CallTask(NamedTuple):
    """Any other kind of task. The outcome is what `function(producer, client, task)` returns.

    The function is one of ours, and travels by name.
    """

    id: int
    function: Callable[[Any, Any, "CallTask"], Any]
    arguments: Any
    inputs: Sequence[Region] = ()


class Cancel(NamedTuple):
    """Give up a task, if it is waiting for files. It is still answered, with no outcome."""

    task: int


class Quit(NamedTuple):
    """Leave any tasks that are queued, and exit as a `multiprocessing.Process` does."""


class Ping(NamedTuple):
    """Wakes a worker that is waiting for storage, so that it renews its heartbeat."""


class SharedFile(NamedTuple):
    """The answer to `ReadFile`. The worker copies the bytes out, and then says `Copied`."""

    offset: int
    size: int
    version: str | None


class SharedPages(NamedTuple):
    """The answer to `ReadPages`, end to end. It is copied out like a `SharedFile`."""

    offset: int
    size: int
    file_size: int
    version: str | None
    seconds: float  # that it took


class TooLarge(NamedTuple):
    """The answer to `ReadFile` for a file over its `max_size`."""

    size: int
    version: str | None = None


class Reply(NamedTuple):
    """The answer to a `Request`, or else the `StorageError` that it met."""

    token: int
    value: Any
    more: "Answers | None" = None  # to add to those that came with the asker's task


# Worker to I/O process.


class Ready(NamedTuple):
    """`worker_init_fn` has run, and tasks are welcome."""


class LookedUpItem(NamedTuple):
    """An item that a worker has looked up."""

    spans: list[Any]  # of `Span`
    packed_item: bytes


class Written(NamedTuple):
    """What a task has left in its output: a batch, or else a part that holds separate samples."""

    is_batch: bool
    size: int


class TaskTimes(NamedTuple):
    """Seconds that a worker has spent since its last task ended."""

    busy: float
    blocked: float  # of those, neither on a core nor queueing for one
    decoding: float  # what user code would have taken with a core to itself


class TaskDone(NamedTuple):
    """The end of a task of any kind."""

    task: int
    failures: dict[int, Failure]  # by the sample's index within the task
    outcome: Any  # as its kind says; `None` answers `Cancel`
    times: TaskTimes


class ReadFile(NamedTuple):
    """Read a file, or a range of it, through the cache."""

    url: str
    start: int = 0
    length: int | None = None
    max_size: int | None = None
    if_match: str | None = None
    size: int | None = None  # these two are the listing's, as in a `Span`
    listed: str | None = None


class ReadPages(NamedTuple):
    """Read those of these pages that a file has. Page `n` starts at `n * PAGE_BYTES`."""

    span: Any  # a `Span`: the file, or the part of it that the reader has open
    numbers: range

    @property
    def url(self) -> str:
        return str(self.span[0])


class StatFile(NamedTuple):
    """The answer is an `Info`."""

    url: str


class ListFolder(NamedTuple):
    """The answer is a list of `Info`."""

    url: str


class GrowOutput(NamedTuple):
    """The task needs this much room for its output. The answer says where, as a rule a `Region`."""

    size: int


StorageCall = ReadFile | ReadPages | StatFile | ListFolder
CallKey = tuple[type, StorageCall]  # as tuples, calls of two kinds can be equal
Answers = dict[CallKey, Any]  # as a `Reply` would give them


class NamedCalls(NamedTuple):
    """What a scout has learnt of one sample."""

    calls: list[StorageCall]
    again: bool  # it will make more, once it has the answers to these


class Scouted(NamedTuple):
    samples: list[NamedCalls]
    seconds: float | None  # of CPU, if they are typical


class Opened(NamedTuple):
    """Under `wrap`: how many storage calls the samples of a task made."""

    task: int
    most: int  # by one sample; 0 if none was typical
    total: int


# Bytes on a local SSD: path, start, length and the version that they must have. A cache entry adds
# its key and the size of its head, and for any other file those are empty. It is a plain tuple
# because there is one for each sample, and a named one takes three times as long to pickle.
LocalFile = tuple[str, int, int | None, str | None, bytes, int]


class ReadLocally(NamedTuple):
    """What a task has read of its `local` files."""

    task: int
    files: int  # that are not cache entries
    size: int  # of those
    entries: int
    from_disk: bool  # not all were in the page cache


class UseAccount(NamedTuple):
    """A worker has a client of its own, whose calls have URLs that start `client+ID://`."""

    name: str  # what a scout, which may lack its credentials, puts in place of the id
    id: str
    account: Any  # an `Account`


class Request(NamedTuple):
    """Asks for a `Reply`."""

    token: int
    task: int | None  # the one that waits for it
    call: StorageCall | GrowOutput


class Copied(NamedTuple):
    """The `SharedFile`s of these requests may be reused."""

    tokens: list[int]


class Swallowed(NamedTuple):
    """User code caught a read error, which the user should still hear of."""

    task: int
    place_in_task: int
    failure: Failure


# Loans: the pipeline that keeps a stream's lanes borrows the workers of the others.


class Borrow(NamedTuple):
    """From the trainer: give tasks to this many workers of another pipeline too."""

    loan: int  # never used again, so that a late message about it can be ignored
    workers: int


class EndLoan(NamedTuple):
    """From the trainer: those workers are gone, through no fault of their tasks."""

    loan: int


class UseRelay(NamedTuple):
    """From the trainer: errands are to come and go by the attached socket."""


class Errand(NamedTuple):
    """A task for a borrowed worker. It is answered by `ErrandDone`, unless the loan ends."""

    loan: int
    slot: int  # that the keeper has for the worker
    message: DecodeTask | CollateTask | CallTask  # with the keeper's id and offsets
    inputs: list[bytes]
    name: str  # these three are the `Task`'s,
    size: int
    is_long: bool
    priority: int  # and these two its batch's
    early: bool


class Crash(NamedTuple):
    """The worker that had an errand has ended."""

    place_in_task: int | None  # `None` if the errand is not to blame
    how: str


class ErrandReads(NamedTuple):
    """What an errand's user code asked of storage, as its `Task` and `Batch` would have noted."""

    bytes_read: int
    seconds_waited: float
    longest_wait: float
    read_pages: bool
    early_files: dict[str, tuple[str | None, str | None]]


class ErrandDone(NamedTuple):
    loan: int
    slot: int
    task: int
    end: TaskDone | Crash
    output: bytes | None
    reads: ErrandReads


ToPipeline = (
    (LoadCode | Share | SetEpoch | Retire | Shutdown)
    | (Want | Begin | Deal | Recall | Feed | Taken | Release | Waiting)
    | (Borrow | EndLoan | UseRelay | Errand | ErrandDone)
)
ToTrainer = (Delivery | NeedIndices | Recalled | Retired | Usage | Loaded | Broken | Warn) | (
    Errand | ErrandDone
)
ToWorker = (LookupTask | DecodeTask | CollateTask | CallTask | ScoutTask) | (
    SetEpoch | Cancel | Quit | Ping | Reply
)
FromWorker = (Ready | TaskDone | Scouted | Opened) | (
    Request | ReadLocally | UseAccount | Copied | Swallowed | Broken | Warn
)
ToForkServer = Attach | LoadCode | Fork
ToZygote = ForkPipeline
FromForkServer = Loaded | Broken | Forked | Exited
Message = (
    ToPipeline
    | ToTrainer
    | ToWorker
    | FromWorker
    | ToForkServer
    | ToZygote
    | FromForkServer
    | Question
    | Answer
)
