"""What the scheduler asks the shell to do, and what the read service tells the scheduler.

A `key` comes back with the result of a read or a query. The read service only hashes it, and the
scheduler passes the result to the `Requester` that is its attribute `requester`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from asyncload._ipc.arena import Buffer
from asyncload._ipc.protocol import (
    DecodedEntry,
    ListFolder,
    LocalFile,
    StatFile,
    ToTrainer,
    ToWorker,
)
from asyncload._sources.table import Span, SpanTable
from asyncload._storage.base import Info, StorageError


class Tables(NamedTuple):
    """The bulk data about the source, which the scheduler gets once."""

    spans: SpanTable | None  # `None` if only user code can tell an item's files
    for_plans: Any  # what `Plan.bind` takes


class ReadRequest(NamedTuple):
    """Get some files into the arena. It ends in one `ReadDone`, `ReadFailed` or `Answered`."""

    key: Any
    priority: int  # lower goes first
    spans: Sequence[Span]
    packed_item: bytes | None = None  # with it, look in the decoded cache first
    refill: bool = False  # its decoded entry has gone missing, so read the files regardless
    max_size: int | None = None  # a larger file is answered with `TooLarge`


class DescribeFile(NamedTuple):
    """As `StatFile`, but the cache remembers the answer, and may give it."""

    url: str
    listed: Info | None  # what the source's listing saw
    earlier: Info | None  # the answer in the pass before
    stale: bool  # it has changed since it was last described, so only storage can tell


class CheckFile(NamedTuple):
    """Does the file have this version in this pass? Without validation, it is taken to."""

    url: str
    version: str | None


class FindVersions(NamedTuple):
    """The answer maps each URL to its version in this pass, but for any that cannot be told."""

    files: dict[str, str | None]  # each with its version in the source's listing


Query = StatFile | DescribeFile | ListFolder | CheckFile | FindVersions


# Commands.


class TellTrainer(NamedTuple):
    message: ToTrainer


class TellWorker(NamedTuple):
    slot: int
    message: ToWorker


class StartReads(NamedTuple):
    requests: list[ReadRequest]


class StartQuery(NamedTuple):
    """Stat, list or check. It ends in one `Answered` or `ReadFailed`."""

    key: Any
    call: Query


class ForgetVersions(NamedTuple):
    """A pass begins, so every file needs a new check. See `Checks.next_pass`."""

    trusts_listing: bool
    reads: int
    first_files: int | None
    may_list: bool


class AddAccount(NamedTuple):
    """Be ready for the URLs of a user's own client."""

    id: str
    account: Any  # an `Account`


class CancelReads(NamedTuple):
    """A result that is already on its way may still arrive."""

    keys: list[Any]


class PaceReads(NamedTuple):
    horizon: float  # reads with a later priority wait, as the budget is overdrawn


class ReleaseClaims(NamedTuple):
    claims: list[bytes]


class AdvanceAgain(NamedTuple):
    """There may be more to start, without waiting for an event."""


Command = (
    TellTrainer
    | TellWorker
    | StartReads
    | StartQuery
    | AddAccount
    | ForgetVersions
    | CancelReads
    | PaceReads
    | ReleaseClaims
    | AdvanceAgain
)


class Outbox:
    """Collects commands. Reads leave together, so that the read service can join neighbours."""

    def __init__(self) -> None:
        self.reads: list[ReadRequest] = []
        self._commands: list[Command] = []

    def add(self, command: Command) -> None:
        self._commands.append(command)

    def tell_worker(self, slot: int, message: ToWorker) -> None:
        self._commands.append(TellWorker(slot, message))

    def cancel_reads(self, keys: list[Any]) -> None:
        self._flush_reads()  # a cancellation must not overtake its request
        self._commands.append(CancelReads(keys))

    def take(self) -> list[Command]:
        self._flush_reads()
        commands, self._commands = self._commands, []
        return commands

    def _flush_reads(self) -> None:
        if self.reads:
            self._commands.append(StartReads(self.reads))
            self.reads = []


# Events from the read service.


class ReadDone(NamedTuple):
    """The receiver owns the buffers, and the claim."""

    key: Any
    buffers: list[Buffer]  # one for each span; none if the decoded entry exists
    size: int  # the bytes that they keep alive
    version: str | None = None  # of the file that came last
    entry: DecodedEntry | None = None
    claim: bytes | None = None
    versions: Sequence[str | None] = ()  # of each file, if there are several


class ReadFailed(NamedTuple):
    key: Any
    error: StorageError


class ReadGrew(NamedTuple):
    """A request in progress has turned out to need this much memory, hedges included."""

    key: Any
    size: int


class Answered(NamedTuple):
    key: Any
    value: Any


ReadEvent = ReadDone | ReadFailed | ReadGrew | Answered


class Requester(Protocol):
    """Whatever has asked for reads, and knows how to finish them."""

    def reads_ended(self, events: list[ReadEvent], now: float) -> None:
        """Take events about its own keys, and the buffers in them, wanted still or not."""


class ReadStatus(NamedTuple):
    """How the read service is doing."""

    capacity: int  # how many more requests are worth queueing now
    concurrency: int  # its limit on reads in flight
    cache_is_hot: bool  # everything has lately come from memory, with no wait
    find_local: Callable[[Span], LocalFile | None] | None = None  # for a worker to read itself
