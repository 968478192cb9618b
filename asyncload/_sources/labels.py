"""Whether the class indices of sources that are to be read as one mean the same in each."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from asyncload._sources.table import Table
from asyncload._sources.views import Routed


def check_classes(tables: Sequence[Table]) -> None:
    """Refuse image folders that number their classes differently, unless `map` renumbers them."""
    folders = [(folder, names) for table in tables for folder, names in _folders_in(table)]
    if len({tuple(names) for _, names in folders}) < 2:
        return
    by_index: dict[int, str] = {}
    by_name: dict[str, int] = {}
    for folder, names in folders:
        for index in _kept_indices(folder, len(names)):
            name = names[index]
            if (other := by_index.setdefault(index, name)) != name:
                problem = f"label {index} is {other!r} in one and {name!r} in another"
            elif (number := by_name.setdefault(name, index)) != index:
                problem = f"{name!r} is label {number} in one and {index} in another"
            else:
                continue
            raise ValueError(
                f"these image folders have different classes: {problem}. Give each the same class "
                "folders, or renumber them first, as in b.map(lambda item: (item[0], "
                "a.classes.index(b.classes[item[1]])))"
            )


def _folders_in(table: Table) -> Iterator[tuple[Table, list[str]]]:
    if names := table.class_names():
        yield table, names
    elif isinstance(table, Routed):
        for part in table.parts:
            yield from _folders_in(part)


def _kept_indices(folder: Table, count: int) -> list[int]:
    """The class indices in use, or none if its items no longer hold them. Asks for an item each."""
    indices = folder.class_indices()
    if indices is None:  # a mix
        parts = folder.parts if isinstance(folder, Routed) else None
        return [i for p in parts for i in _kept_indices(p, count)] if parts else list(range(count))
    used, firsts = (array.tolist() for array in np.unique(indices, return_index=True))
    kept = all(_holds(folder.item(at, (0, 0)), i) for i, at in zip(used, firsts, strict=True))
    return used if kept else []


def _holds(item: Any, index: int) -> bool:
    if isinstance(item, dict | list | tuple):
        return any(_holds(v, index) for v in (item.values() if isinstance(item, dict) else item))
    is_number = isinstance(item, numbers.Real) or getattr(item, "ndim", None) == 0
    return is_number and bool(item == index)
