"""The `.sampler` and `.batch_sampler` that frameworks look for."""

from collections.abc import Iterator
from typing import Any, Protocol

from asyncload._order.blocks import BlockPlan
from asyncload._order.samplers import tell_epoch


class _Schedule(Protocol):
    def set_epoch(self, n: int) -> None: ...
    def upcoming(self) -> BlockPlan | None: ...


class OwnSampler:
    """Stands where no sampler was given. It lists this rank's indices for the coming pass."""

    def __init__(self, schedule: _Schedule) -> None:
        self._schedule = schedule

    def set_epoch(self, epoch: int) -> None:
        self._schedule.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        plan = self._plan()
        return (index for step in range(plan.stop) for index in plan.batch(step).indices)

    def __len__(self) -> int:
        return self._plan().count_samples()

    def _plan(self) -> BlockPlan:
        if (plan := self._schedule.upcoming()) is None:
            raise TypeError("the indices come from the batch_sampler: use that")
        return plan

    def __bool__(self) -> bool:
        return True


class GivenSampler:
    """The user's sampler in all but identity, with a `set_epoch` that the dataset hears too."""

    def __init__(self, schedule: _Schedule, sampler: Any) -> None:
        vars(self).update(_schedule=schedule, _sampler=sampler)

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(self._sampler, epoch)
        self._schedule.set_epoch(epoch)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Training loops often call `set_epoch` only on an instance of `DistributedSampler`."""
        return type(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._sampler, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _same, (self._sampler,)

    def __iter__(self) -> Iterator[Any]:
        yield from self._sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return self._sampler is (other._sampler if type(other) is GivenSampler else other)

    def __hash__(self) -> int:
        return id(self._sampler)

    def __repr__(self) -> str:
        return repr(self._sampler)


def _same(sampler: Any) -> Any:
    return sampler
