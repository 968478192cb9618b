"""The state of the work in hand: runs of batches of samples."""

from time import monotonic
from typing import Any

from asyncload._errors import redact
from asyncload._ipc.arena import Block
from asyncload._ipc.messages import KEPT_DRAWS, Failure
from asyncload._order.plan import BatchIndices, Plan
from asyncload._pipeline.seating import Seats
from asyncload._sources.table import Span


class Run:
    """One pass: a plan, or else batches that the trainer feeds us from its sampler."""

    def __init__(self, number: int, seed: int, epoch: int, plan: Plan | None, first: int) -> None:
        self.id = number
        self.seed = seed
        self.epoch = epoch
        self.plan = plan
        self.next_step = first  # the next to admit
        self.stop: int | None = plan.stop if plan else None
        self._fed: dict[int, BatchIndices] = {}

    def feed(self, step: int, draws: list[BatchIndices], ended: bool) -> None:
        self._fed.update(enumerate(draws, step))
        if ended:
            self.stop = step + len(draws)

    def draw(self, step: int) -> BatchIndices | None:
        return self.plan.batch(step) if self.plan else self._fed.get(step)

    def taken(self, step: int) -> None:
        if step >= KEPT_DRAWS:
            self._fed.pop(step, None)

    def following(self, step: int) -> int:
        """The step after this one, going round at the end."""
        return 0 if step + 1 == self.stop else step + 1


class Sample:
    __slots__ = (
        "batch",
        "charge",
        "claim",
        "failure",
        "index",
        "inputs",
        "item",
        "missing",
        "part",
        "place",
        "position",
        "seat",
        "spans",
        "strikes",
        "versions",
    )

    def __init__(self, batch: "Batch", seat: int, position: int, index: int, charge: int) -> None:
        self.batch = batch
        self.seat = seat  # its place in `batch.samples`
        self.position = position
        self.index = index
        self.charge: int | None = charge  # what it adds to `Budget.raw`, until it is decoded
        self.spans: Any = ()
        self.inputs: list[Any] = []  # for each span, once read: (block, offset, size)
        self.versions: list[str | None] | None = None  # gathered only for the decoded cache
        self.missing = 0  # spans not yet read
        self.item: bytes | None = None
        self.place: tuple[bytes, str | None, bool] | None = None
        self.claim: bytes | None = None  # held while we make its decoded entry for everyone
        self.part: tuple[int, int] | None = None  # where it is once decoded: (part, slot)
        self.failure: Failure | None = None
        self.strikes = 0  # workers that died or froze on it

    @property
    def url(self) -> str | None:
        spans: list[Span] = self.spans
        return redact(spans[0][0]) if spans else None


class Batch:
    def __init__(self, number: int, run: Run, step: int, draw: BatchIndices) -> None:
        self.number = number  # its age: lower is needed sooner
        self.run = run
        self.step = step
        self.positions, self.indices = draw
        self.size = len(self.indices)
        self.samples: list[Sample] = []  # those admitted, then any tried as substitutes
        self.unknown: list[Sample] = []  # a worker must look up their files
        self.ready: list[Sample] = []  # read, and waiting for a worker
        self.unsent = self.size  # neither given to a worker nor failed
        self.open = self.size  # neither decoded nor failed
        self.jobs: list[Any] = []  # whatever must be cancelled with it
        self.parts: list[Block] = []
        self.seats: Seats | None = None  # the batch holds one reference to their block
        self.placed = False  # a task has been told where to write, so it is too late for seats
        self.picks: list[Sample] | None = None  # set while it waits to be collated
        self.noted: list[tuple[int, Failure]] = []
        self.spare = (step, self.size)  # the last place tried for a substitute: step and slot
        self.decoded = 0  # what it adds to `Budget.decoded`
        self.read = 0  # what it adds to `Concurrency.read_ahead`
        self.admitted = 0  # what it adds to `Budget.samples`; set once it is over
        self.strikes = 0
        self.began_at = monotonic()
        self.read_at = 0.0
        self.over = False  # delivered, failed or dropped
