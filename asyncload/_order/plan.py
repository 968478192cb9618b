"""What the I/O process is told about an epoch."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol


class BatchIndices(NamedTuple):
    """Which samples make up a batch."""

    positions: list[int]  # in the epoch, over all ranks; with seed and epoch, each seeds its sample
    indices: list[int]  # in the source


class Plan(Protocol):
    """The batches that one rank has left in one epoch.

    It is a pure function. Unpickling and using it runs no user code and imports no torch.
    """

    @property
    def seed(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    @property
    def key(self) -> Hashable:
        """Plans with equal keys give equal batches, so work read ahead for one serves the other."""
        ...

    @property
    def first(self) -> int:
        """The step to start from."""
        ...

    @property
    def stop(self) -> int:
        """One past the last step. `batch` answers for every step from 0, even before `first`."""
        ...

    def bind(self, shared: Any) -> None:
        """Give an unpickled plan its schedule's `shared`, which holds the bulk arrays."""
        ...

    def batch(self, step: int) -> BatchIndices: ...
