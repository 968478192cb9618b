"""Where each source of a shuffled mix stands, as a checkpoint holds it.

A source is an endless row of *draws*: one lap of its items after another, each in a new order. Its
cursor counts the draws that all ranks have taken, so it means the same under any weights.
"""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from asyncload._order.plan import MixedSource
from asyncload._order.state import Checkpoint, Division


@dataclasses.dataclass(frozen=True)
class SourceCursor:
    """One source's place. `start` and `due` describe the `MixCursor`'s part of the epoch."""

    name: str
    number: int  # seeds its laps, so it stays the same when sources are added or reordered
    blocks: str = ""  # as in `MixedSource`, when the state was saved
    read: str = ""
    drawn: int = 0
    start: int = 0  # the first draw
    due: int = 0  # and how many there are
    divisions: tuple[Division, ...] = ()  # with records: the ranks that shared its current lap
    kept: bool = False  # it is no longer in the mix, and the user has agreed to that


class MixCursor(NamedTuple):
    """The part of an epoch from `origin` on, in which the weights and the batches are the same."""

    sources: tuple[SourceCursor, ...]  # the mix's in their order, then any that are kept for later
    origin: int = 0
    weights: str = ""  # a digest of them
    batches: str = ""  # and what else decides how the part is cut into steps

    def write(self) -> str:
        sources = [vars(source) for source in self.sources]
        return json.dumps(self._asdict() | {"sources": sources}, separators=(",", ":"))

    @classmethod
    def read(cls, text: str) -> "MixCursor":
        try:
            fields = json.loads(text)
            cursor = cls(**fields | {"sources": tuple(map(_source_cursor, fields["sources"]))})
            _check_counts(cursor.origin)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"the state is damaged: 'source' holds {text!r:.80}") from error
        return cursor


def _source_cursor(fields: dict[str, Any]) -> SourceCursor:
    divisions = tuple(Division(*division) for division in fields["divisions"])
    source = dataclasses.replace(SourceCursor(**fields), divisions=divisions)
    _check_counts(source.number, source.start, source.due, source.drawn - source.start)
    _check_counts(source.start + source.due - source.drawn)
    for cursor, world, nodes in divisions:
        _check_counts(cursor, nodes - 1, world - nodes, -(world % max(1, nodes)))
    return source


def _check_counts(*values: int) -> None:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError(f"not counts: {values}")


def first_cursor(sources: Sequence[MixedSource]) -> MixCursor:
    """That of a run which has drawn nothing. Equal sources are told apart by their order."""
    seen, cursors = Counter[str](), []
    for number, source in enumerate(sources):
        name = f"{source.contents}-{source.size}"
        cursors.append(SourceCursor(f"{name}-{seen[name]}", number, source.blocks, source.read))
        seen[name] += 1
    return MixCursor(tuple(cursors))


def standing(checkpoint: Checkpoint) -> MixCursor:
    """The checkpoint's cursor. At the end of an epoch, all that was due has been drawn."""
    cursor = MixCursor.read(checkpoint.mix)
    if not checkpoint.finished:
        return cursor
    ended = (dataclasses.replace(s, drawn=s.start + s.due) for s in cursor.sources)
    return cursor._replace(sources=tuple(ended))


def fit_to(sources: Sequence[MixedSource], saved: Checkpoint, *, strict: bool) -> Checkpoint:
    """A loaded checkpoint, with a cursor for each of these sources, in their order."""
    cursor, size = standing(saved), sum(source.count for source in sources)
    unmatched = {old.name: old for old in cursor.sources}
    unused = 1 + max((old.number for old in cursor.sources), default=-1)
    fitted = []
    for source, new in zip(sources, first_cursor(sources).sources, strict=True):
        if not (old := unmatched.pop(new.name, None)):
            fitted.append(dataclasses.replace(new, number=unused + new.number))
            continue
        if strict and saved.midway and old.read != new.read:
            raise ValueError(
                "the state was saved partway through an epoch, and the read= of source "
                f"{new.number} of the mix, or something that it uses, has changed since, so "
                "samples could be lost or repeated. If it still yields the same records, use "
                "load_state_dict(state, strict=False)."
            )
        if old.blocks != new.blocks:
            if strict and old.drawn % source.size:
                raise ValueError(
                    f"the state was saved partway through source {new.number} of the mix, whose "
                    "shards were then cut into other blocks or shuffled in another window. Give "
                    "records() the counts, columns and shuffle_bytes of that run, or use "
                    "load_state_dict(state, strict=False) to start its next lap."
                )
            next_lap = old.drawn + -old.drawn % source.size
            old = SourceCursor(old.name, old.number, drawn=next_lap, start=next_lap)
            cursor = cursor._replace(weights="")
        fitted.append(dataclasses.replace(old, blocks=new.blocks, read=new.read, kept=False))
    missing = [n for n, old in enumerate(cursor.sources) if old.name in unmatched and not old.kept]
    if strict and missing:
        raise ValueError(
            f"the state is from a different source: this mix lacks source {missing[0]} of that "
            "one, or its items have changed or moved. To go on without it, and keep its place "
            "for later, use load_state_dict(state, strict=False)."
        )
    kept = [dataclasses.replace(_stopped(old), kept=True) for old in unmatched.values()]
    if missing:  # the epoch cannot go on as it was, even if they are back before it does
        cursor = cursor._replace(weights="")
    if saved.cursor >= size:  # our epochs are shorter, and this one is over
        saved = dataclasses.replace(saved, cursor=0, finished=True)
        fitted = [*map(_stopped, fitted)]
    return dataclasses.replace(saved, mix=cursor._replace(sources=(*fitted, *kept)).write())


def _stopped(source: SourceCursor) -> SourceCursor:
    return dataclasses.replace(source, start=source.drawn, due=0)
