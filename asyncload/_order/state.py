"""A checkpoint: what it holds, and how one is written and read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A point in the run. What `cursor` counts depends on `order`."""

    seed: int
    epoch: int
    order: str
    cursor: int = 0
    finished: bool = False
    # The run in which this epoch began.
    world_size: int = 1
    nodes: int = 1
    # With a sampler of the user's: a digest of the indices handed over, and whose they were.
    drawn: str = ""
    rank: int = 0

    @property
    def midway(self) -> bool:
        return self.cursor > 0 and not self.finished


def write(checkpoint: Checkpoint, size: int, fingerprint: str) -> dict[str, Any]:
    return {
        "version": VERSION,
        "size": size,
        "source": fingerprint,
        **dataclasses.asdict(checkpoint),
    }


def read(state: Mapping[str, Any], size: int, fingerprint: str, order: str) -> Checkpoint:
    """Raises `ValueError` with the reason if this dataset cannot go on from `state`."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), got {state!r:.80}")
    if "version" not in state:
        raise ValueError(f"this is not a dataset's state_dict(): its keys are {list(state)!r:.200}")
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has format version {state['version']!r} and this asyncload reads version "
            f"{VERSION}. Load it with the asyncload that wrote it, or a newer one."
        )
    kinds = {"size": int, "source": str} | {f.name: f.type for f in dataclasses.fields(Checkpoint)}
    for name, kind in kinds.items():
        value = state.get(name)
        least = 1 if name in ("world_size", "nodes") else 0
        if type(value) is not kind or (isinstance(value, int) and name != "seed" and value < least):
            raise ValueError(f"the state is damaged: {name!r} is {value!r:.80}")
    checkpoint = Checkpoint(
        **{field.name: state[field.name] for field in dataclasses.fields(Checkpoint)}
    )
    if checkpoint.world_size % checkpoint.nodes:
        raise ValueError(f"the state is damaged: 'nodes' is {checkpoint.nodes}")

    advice = f"To go on without it, call set_epoch({checkpoint.epoch + 1}) in place of loading it."
    if state["size"] != size:
        raise ValueError(
            f"the state is from a different source: that had {state['size']} items and this has "
            f"{size}. {advice}"
        )
    if state["source"] != fingerprint:
        raise ValueError(
            f"the state is from a different source: both have {size} items, but not the same "
            f"ones in the same order (fingerprint {state['source']!r}, now {fingerprint!r}). "
            f"{advice}"
        )
    if checkpoint.midway and checkpoint.order != order:
        raise ValueError(
            f"the state was saved partway through an epoch ordered by {checkpoint.order!r}, and "
            f"this dataset's order is {order!r}, so samples would be lost or repeated. {advice}"
        )
    return checkpoint
