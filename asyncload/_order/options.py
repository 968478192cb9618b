"""The arguments that decide the order, checked."""

import dataclasses
from typing import Any

from asyncload._arguments import flag, whole
from asyncload._order.lengths import LengthBatches


@dataclasses.dataclass(kw_only=True)
class OrderOptions:
    """Making one checks the arguments, alone and together."""

    batch_size: int | None
    shuffle: bool | str | None
    drop_last: bool
    sampler: Any
    batch_sampler: Any
    seed: int | None
    shard: bool | str | None
    rank: int | None
    world_size: int | None
    even_batches: bool
    any_key: bool = False  # a sampler may give whatever the dataset takes, not only indices
    shards_unasked: bool = False  # `shard=None` then shards, where otherwise it is an error

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            self.batch_size = whole("batch_size", self.batch_size)
        if self.seed is not None:
            self.seed = whole("seed", self.seed, least=None)
        if isinstance(self.shuffle, str):
            if self.shuffle != "node":
                raise ValueError(f"shuffle must be True, False or 'node', got {self.shuffle!r}")
        else:
            self.shuffle = self.shuffle is not None and flag("shuffle", self.shuffle)
        if isinstance(self.shard, str):
            self._check_split()
        elif self.shard is not None:
            self.shard = flag("shard", self.shard)
        self.drop_last = flag("drop_last", self.drop_last)
        self.even_batches = flag("even_batches", self.even_batches)
        self._check_ranks()
        self._check_samplers()

    @property
    def given(self) -> Any:
        """The user's own sampler or batch sampler, if there is one."""
        if isinstance(self.batch_sampler, LengthBatches):
            return None
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def splits_sampler(self) -> bool:
        """Whether every rank runs the same sampler, and takes its part of what that gives."""
        return self.shard == "sampler" and self.given is not None

    def _check_split(self) -> None:
        if self.shard != "sampler":
            raise TypeError(f"shard must be True, False or 'sampler', got {self.shard!r}")
        if self.sampler is None and self.batch_sampler is None:
            raise ValueError(
                "shard='sampler' needs a sampler or batch_sampler. Without one, pass shard=True"
            )

    def _check_ranks(self) -> None:
        if self.rank is None and self.world_size is None:
            return
        got = f"got rank={self.rank!r} and world_size={self.world_size!r}"
        if self.rank is None or self.world_size is None:
            raise ValueError(f"rank and world_size must be given together, {got}")
        self.rank = whole("rank", self.rank, least=0)
        self.world_size = whole("world_size", self.world_size)
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size, {got}")

    def _check_samplers(self) -> None:
        for name in ("sampler", "batch_sampler"):
            value = getattr(self, name)
            iterable = hasattr(value, "__iter__") or hasattr(value, "__getitem__")
            if value is not None and (not iterable or isinstance(value, str | bytes | type)):
                raise TypeError(f"{name} must be an iterable of indices, got {value!r:.80}")
        if isinstance(self.sampler, LengthBatches):
            raise ValueError(f"pass {self.sampler!r} as batch_sampler=, not as sampler=")
        if self.shuffle and self.given is not None:
            raise ValueError(
                f"shuffle={self.shuffle!r} cannot be used with a sampler or batch_sampler, "
                "which decides the order itself"
            )
        if self.batch_sampler is not None:
            for name, allowed in (("batch_size", 1), ("drop_last", False), ("sampler", None)):
                value = getattr(self, name)
                if value is not None and (allowed is None or value != allowed):
                    raise ValueError(
                        f"{name}={value!r:.80} cannot be used with batch_sampler, which forms "
                        "the batches itself"
                    )
        elif self.batch_size is None and self.drop_last:
            raise ValueError("drop_last=True needs batches, but batch_size=None yields samples")
