"""Writes a timeline in the JSON trace format that Perfetto and chrome://tracing open."""

import heapq
import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

EVENTS_KEPT = 20_000  # of each kind

_GROUPS = ("training", "workers", "reads")


class Event(NamedTuple):
    group: str
    row: int | None  # `None` takes the first row that is free
    name: str
    began: float
    ended: float


def join_traces(traces: list[list[Event]]) -> list[Event]:
    """Those of several pipelines, each of which numbers its workers from 0."""
    return [
        event if event.row is None else event._replace(row=event.row * len(traces) + number)
        for number, trace in enumerate(traces)
        for event in trace
    ]


def write_trace(path: str | os.PathLike[str], events: Iterable[Event]) -> None:
    records: list[dict[str, Any]] = [
        {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
        for pid, name in enumerate(_GROUPS, 1)
    ]
    ordered = sorted(events, key=lambda event: event.began)
    origin = ordered[0].began if ordered else 0.0
    busy_rows: list[tuple[int, int]] = []  # when each is free again, and its number
    ends: dict[tuple[str, int], int] = {}
    for group, row, name, began, ended in ordered:
        start, stop = round((began - origin) * 1e6), round((ended - origin) * 1e6)
        if row is None:
            free = busy_rows and busy_rows[0][0] <= start
            row = heapq.heappop(busy_rows)[1] if free else len(busy_rows)
            heapq.heappush(busy_rows, (stop, row))
        start = max(start, ends.get((group, row), 0))  # a viewer drops slices that overlap
        ends[group, row] = stop = max(start, stop)
        place = {"pid": _GROUPS.index(group) + 1, "tid": row + 1}
        records.append(
            {"ph": "X", "cat": group, "name": name, "ts": start, "dur": stop - start, **place}
        )
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"traceEvents": records, "displayTimeUnit": "ms"}, file)
