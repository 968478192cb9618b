"""A checkpoint: what it holds, and how one is written and read."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

# Version 2 added `divisions`, 3 the marks of records, 4 the cursors of a shuffled mix, and 5 those
# of a stream. All but the first are in `source`, so that the keys stay the same for
# torch.distributed.checkpoint. A state is written in the earliest version that can hold it.
VERSION = 5
STREAM_ORDER = "stream"  # how the name of such an order begins
MIX_ORDER = "mix, shuffle=True"
RECORD_ORDER = "records"  # how the name of such an order begins


class Division(NamedTuple):
    """From this cursor on, an epoch's records were shared among these ranks."""

    cursor: int
    world: int
    nodes: int


def write_divisions(divisions: Iterable[Division]) -> str:
    return " ".join("{}:{}:{}".format(*division) for division in divisions)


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
    # With records: each time since then that the ranks changed, as `write_divisions` gives them.
    divisions: str = ""
    # Where each source stands, as `MixCursor` or `StreamCursor` writes it.
    mix: str = ""

    @property
    def midway(self) -> bool:
        return self.cursor > 0 and not self.finished

    def all_divisions(self) -> list[Division]:
        later = (Division(*map(int, text.split(":"))) for text in self.divisions.split())
        return [Division(0, self.world_size, self.nodes), *later]

    def is_in(self, state: Mapping[str, Any]) -> bool:
        """Whether `write` made that state from this."""
        mix = _split_source(state)[1]
        return vars(self).items() <= {"divisions": "", **state, "mix": mix}.items()


class DeferredState(Mapping[str, Any]):
    """A state that is worked out when it is first read. A copy or a pickle of it is a dict."""

    def __init__(self, make: Callable[[], dict[str, Any]]) -> None:
        self._make = make

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        return self._make()

    def __getitem__(self, key: str) -> Any:
        return self._state[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._state,)


def write(checkpoint: Checkpoint, size: int, fingerprint: str, marks: str = "") -> dict[str, Any]:
    """`marks` are those of `Table.checkpoint_marks`."""
    fields = dataclasses.asdict(checkpoint)
    mix = fields.pop("mix")
    has_divisions = bool(marks) if mix else checkpoint.order.startswith(RECORD_ORDER)
    if not has_divisions:
        del fields["divisions"]
    version, source = (3, f"{fingerprint} {marks}") if marks else (1 + has_divisions, fingerprint)
    if mix:
        version, source = 4 + checkpoint.order.startswith(STREAM_ORDER), f"{source} {mix}"
    return {"version": version, "size": size, "source": source, **fields}


def _split_source(state: Mapping[str, Any]) -> tuple[Any, str]:
    """The state's `source` as in version 3, and the cursors that later ones add to it."""
    source = state.get("source")
    if state.get("version") not in (4, 5) or not isinstance(source, str):
        return source, ""
    marks, _, mix = source.rpartition(" ")
    return marks, mix


def read(
    state: Mapping[str, Any],
    size: int,
    fingerprint: str,
    order: str,
    marks: str = "",
    *,
    strict: bool = True,
) -> Checkpoint:
    """Raises `ValueError` with the reason if this dataset cannot go on from `state`.

    A shuffled mix or a stream may go on from another, so their sources are left to the caller.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), got {state!r:.80}")
    if "version" not in state:
        raise ValueError(f"this is not a dataset's state_dict(): its keys are {list(state)!r:.200}")
    if state["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"the state has format version {state['version']!r} and this asyncload reads up to "
            f"version {VERSION}. Load it with the asyncload that wrote it, or a newer one."
        )
    source, mix = _split_source(state)
    state = {**state, "source": source, "mix": mix}
    if state["version"] == 1 or (
        state["version"] >= 3 and not str(state.get("order")).startswith(RECORD_ORDER)
    ):
        state = {**state, "divisions": ""}
    elif "divisions" not in state:
        raise ValueError(
            f"the state is damaged: 'version' is {state['version']}, and it has no 'divisions'"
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
    if not _divisions_add_up(checkpoint):
        raise ValueError(
            f"the state is damaged: 'cursor' is {checkpoint.cursor} and 'divisions' is "
            f"{checkpoint.divisions!r:.80}"
        )
    is_stream = checkpoint.order.startswith(STREAM_ORDER)
    if bool(mix) != (checkpoint.order == MIX_ORDER or is_stream):
        raise ValueError(f"the state is damaged: 'order' is {checkpoint.order!r:.80}")
    if mix and order == checkpoint.order:
        return checkpoint
    if is_stream or order.startswith(STREAM_ORDER):
        raise ValueError(
            f"the state is from a different source: its order was {checkpoint.order!r}, and this "
            f"dataset's is {order!r}. Start this one without it."
        )

    advice = f"To go on without it, call set_epoch({checkpoint.epoch + 1}) in place of loading it."
    if state["size"] != size:
        raise ValueError(
            f"the state is from a different source: that had {state['size']} items and this has "
            f"{size}. {advice}"
        )
    source, *old_marks = state["source"].split(" ") if state["version"] >= 3 else [state["source"]]
    same_records = bool(old_marks) and old_marks[:1] == marks.split()[:1]
    if source != fingerprint and not same_records:
        raise ValueError(
            f"the state is from a different source: both have {size} items, but not the same "
            f"ones in the same order (fingerprint {source!r}, now {fingerprint!r}). "
            f"{advice}"
        )
    if checkpoint.midway and checkpoint.order != order:
        raise ValueError(
            f"the state was saved partway through an epoch ordered by {checkpoint.order!r}, and "
            f"this dataset's order is {order!r}, so samples would be lost or repeated. {advice}"
        )
    if checkpoint.midway and source != fingerprint:
        raise ValueError(
            "the state was saved partway through an epoch in which the shards were cut into other "
            f"blocks. Give records() the counts, columns and shuffle_bytes of that run. {advice}"
        )
    if checkpoint.midway and strict and old_marks and old_marks[1:] != marks.split()[1:]:
        raise ValueError(
            "the state was saved partway through an epoch, and read=, or something that it uses, "
            "has changed since, so samples could be lost or repeated. If it still yields the same "
            f"records, use load_state_dict(state, strict=False). {advice}"
        )
    # The cursors of a mix mean nothing to another order.
    return dataclasses.replace(checkpoint, mix="", order=order) if mix else checkpoint


def _divisions_add_up(checkpoint: Checkpoint) -> bool:
    """Whether the ranks of each division had all taken the same number of records at its end."""
    if not re.fullmatch(r"(\d+:[1-9]\d*:[1-9]\d*( |\Z))*", checkpoint.divisions):
        return False
    if not checkpoint.midway or not checkpoint.order.startswith(RECORD_ORDER):
        return True
    divisions = checkpoint.all_divisions()
    ends = [division.cursor for division in divisions[1:]] + [checkpoint.cursor]
    return all(
        end > cursor and (end - cursor) % world == world % nodes == 0
        for (cursor, world, nodes), end in zip(divisions, ends, strict=True)
    )
