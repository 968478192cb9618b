"""`mix`: sources drawn by weight.

An index below a mix's length is a draw, which depends on the seed and the epoch. With `shuffle`,
the plan does the drawing, and names the items of the sources by the indices from the length on.
"""

import dataclasses
import functools
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncload._arguments import whole
from asyncload._order.permutation import derive, permute, permute_one, scramble
from asyncload._order.plan import Grouping, Groups, Ints, MixedSource, Mixture, Pieces
from asyncload._sources.listing import Options
from asyncload._sources.source import Source, shared_options, source_of, tables_of
from asyncload._sources.streams import Stream, mixed
from asyncload._sources.strings import fingerprint_of
from asyncload._sources.table import EpochKey, Table
from asyncload._sources.views import DrawnGroups, LooseGroups, Routed, WovenGroups, joint_grouping

_MIN_VECTORISED = 16  # below this, permuting one at a time beats NumPy's cost a call
_TAG = 0x6D6978  # keeps these keys apart from the shuffle's


def mix(
    sources: Sequence[Any],
    weights: Iterable[float] | None = None,
    num_samples: int | None = None,
    *,
    storage_options: Options = None,
) -> Any:
    """Draw `num_samples` items an epoch from several sources, afresh each epoch.

    No item is drawn again until its whole source has been. Without `shuffle`, the sources are
    interleaved evenly. Indexing a mix directly shows the draws of seed 0, epoch 0. A mix with a
    stream in it is a stream, whose weights count samples after `process`.

    With `shuffle=True`, each source shuffles itself, lap after lap, and the mix interleaves them:

    - Every global batch has the weights' shares, to within one sample a rank. The last two of an
      epoch, and those after a change of batch size, may be one sample further out.
    - A saved state loads under other weights, or with sources added.
    - An epoch that you leave early skips the rest of its draws.
    - Its indices, as in `.sampler` and `.errors`, lie past its length.
    - In `stats().drawn`, a mix within a mix counts as its own sources.
    - If it holds records, all ranks take equally many from a source at each step, so that each
      fetches only its own blocks. Each source keeps its own `shuffle_bytes` open. `shuffle="node"`
      keeps a machine to its share of the records, but not of the other sources.

    A slice of a mix, or a mix joined with `+`, is shuffled like any other source, so only its whole
    epochs have the weights' shares.

    Args:
        sources: A list of sources or streams, or of anything that `Source` takes.
        weights: Each source's share of an epoch, which it gets to within one item, or with records
            one item a rank. By default they are equal.
        num_samples: The items in an epoch. By default it is the total size of the sources whose
            weight is above zero.
        storage_options: Credentials and settings, as fsspec spells them.
    """
    if isinstance(sources, str | os.PathLike) or not isinstance(sources, list | tuple):
        raise TypeError(f"mix takes a list of sources, not a {type(sources).__name__}")
    if not sources:
        raise ValueError("mix needs at least one source, not []")
    shares = _checked_weights([1] * len(sources) if weights is None else weights, len(sources))
    if any(isinstance(source, Stream) for source in sources):
        if num_samples is not None:
            raise ValueError("a mix with a stream has no num_samples. Give AsyncDataset steps=")
        return mixed(sources, shares, storage_options)
    parts = [Source(source, storage_options=storage_options) for source in sources]
    if num_samples is None:
        num_samples = sum(len(part) for part, share in zip(parts, shares, strict=True) if share)
    else:
        num_samples = whole("num_samples", num_samples)
    counts = apportion(num_samples, shares)
    for number, (part, share) in enumerate(zip(parts, shares, strict=True)):
        if share and not len(part):
            raise ValueError(f"source {number} of the mix is empty, and its weight is not 0")
        if share and not counts[number]:
            logging.getLogger("asyncload").warning(
                "Source %d of the mix is never drawn: its share of %d samples is under one. "
                "Raise its weight or num_samples.",
                number,
                num_samples,
            )
    return source_of(Mix(tables_of(parts), counts), shared_options(parts))


def _checked_weights(weights: Any, count: int) -> list[Fraction]:
    try:
        values = [weight + 0.0 for weight in weights]
        usable = all(math.isfinite(value) and value >= 0 for value in values) and any(values)
    except TypeError:
        raise TypeError(f"weights must be a list of numbers, not {weights!r}") from None
    if len(values) != count:
        raise ValueError(f"weights must have one number for each of {count} sources: {weights!r}")
    if not usable:
        raise ValueError(f"weights must be finite, at least 0 and not all 0: {weights!r}")
    return [Fraction(float(value)) for value in values]


def apportion(total: int, shares: list[Fraction]) -> list[int]:
    """Whole numbers in these proportions that add up to `total`, by largest remainder."""
    unit = total / sum(shares, Fraction())
    counts = [math.floor(share * unit) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda n: counts[n] - shares[n] * unit)
    for number in by_remainder[: total - sum(counts)]:
        counts[number] += 1
    return counts


class Mix(Routed):
    """The table of a `mix`: `counts[n]` items of `parts[n]` an epoch, drawn afresh each epoch."""

    kind = "mix"

    def __init__(self, parts: list[Table], counts: list[int]) -> None:
        sizes, groupings = [len(part) for part in parts], [part.grouping() for part in parts]
        draws = _BlockDraws(sizes, counts, groupings) if any(groupings) else _Draws(sizes, counts)
        super().__init__(parts, draws)
        self.counts = counts

    def grouping(self) -> Grouping | None:
        if not isinstance(draws := self.route, _BlockDraws):
            return None
        return joint_grouping(draws.drawn, draws.groups, varies=True)

    def mixture(self) -> Mixture:
        """A mix within a mix gives its own sources, which then share its weight."""
        sources, shares, width = [], [], len(self.parts)
        for number, (part, count) in enumerate(zip(self.parts, self.counts, strict=True)):
            inner = part.mixture()
            for source in inner.sources if inner else [_whole_source(part)]:
                first = len(self) + source.first * width + number
                sources.append(
                    dataclasses.replace(source, first=first, stride=source.stride * width)
                )
                shares.append(Fraction(count * source.count, len(part) or 1))
        counted = zip(sources, apportion(len(self), shares), strict=True)
        return Mixture([dataclasses.replace(s, count=n) for s, n in counted], self.grouping())

    def column(self, name: str) -> NDArray[Any]:
        raise TypeError("a mix has no columns, because its items change each epoch")


def _whole_source(table: Table) -> MixedSource:
    source = MixedSource(len(table), len(table), first=0, stride=1, contents=table.contents())
    if not len(table) or not (grouping := table.grouping()):
        return source
    blocks = fingerprint_of(table.fingerprint(), grouping.window)
    read = fingerprint_of(table.read_digests())
    return dataclasses.replace(source, grouping=grouping, blocks=blocks, read=read)


class _Draws:
    """The route of a `Mix`: which item of which source each index draws in an epoch.

    An epoch takes some whole laps of each source, each in a new order, and then part of one.
    The part laps of successive epochs go round one fixed order. So both within an epoch and over
    a run, the times that two items of a source have been drawn differ by one at most.
    """

    def __init__(self, sizes: list[int], counts: list[int]) -> None:
        self.sizes = sizes
        self.counts = counts
        self.starts = [0, *accumulate(counts)]

    def __len__(self) -> int:
        return self.starts[-1]

    def fingerprint(self) -> str:
        return fingerprint_of("mix", self.counts)

    def locate(self, index: int, epoch_key: EpochKey) -> tuple[int, int]:
        if index >= len(self):
            return self._named(index)
        part, draw = self._deal(index)
        lap, step = divmod(draw, self.sizes[part])
        return part, self._item_indices(part, lap, [step], epoch_key)[0]

    def locate_many(self, indices: Sequence[int], epoch_key: EpochKey) -> list[tuple[int, int]]:
        laps: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        located, length = [(0, 0)] * len(indices), len(self)
        for number, index in enumerate(map(int, indices)):
            if index >= length:
                located[number] = self._named(index)
                continue
            part, draw = self._deal(index)
            lap, step = divmod(draw, self.sizes[part])
            laps[part, lap][number] = step
        for (part, lap), steps in laps.items():
            item_indices = self._item_indices(part, lap, list(steps.values()), epoch_key)
            for number, item_index in zip(steps, item_indices, strict=True):
                located[number] = part, item_index
        return located

    def _named(self, index: int) -> tuple[int, int]:
        """The source and the item that a shuffled plan names by this index."""
        item_index, part = divmod(index - self.starts[-1], len(self.counts))
        return part, item_index

    def _deal(self, index: int) -> tuple[int, int]:
        """The source that this index draws from, and which of its draws it is.

        The two halves of the sources are interleaved evenly, and so on down to single ones.
        """
        starts = self.starts
        low, high = 0, len(self.counts)
        while high - low > 1:
            middle = (low + high) // 2
            first, total = starts[middle] - starts[low], starts[high] - starts[low]
            before, credit = divmod(index * first + total // 2, total)
            if credit + first >= total:
                high, index = middle, before
            else:
                low, index = middle, index - before
        return low, index

    def _item_indices(
        self, part: int, lap: int, steps: list[int], epoch_key: EpochKey
    ) -> list[int]:
        seed, epoch = epoch_key
        size = self.sizes[part]
        laps, rest = divmod(self.counts[part], size)
        key = _key(seed, part, epoch, lap)
        if lap < laps:
            return _permuted(steps, size, key)
        onward = [(epoch * rest + (step + key) % rest) % size for step in steps]
        return _permuted(onward, size, _key(seed, part))


class _BlockDraws(_Draws):
    """The route of a mix with records, whose laps go a block at a time so that few are fetched."""

    def __init__(self, sizes: list[int], counts: list[int], parts: list[Grouping | None]) -> None:
        super().__init__(sizes, counts)
        self.drawn = [
            base and Grouping(functools.partial(_laps, base, part, count), base.window, varies=True)
            for part, (base, count) in enumerate(zip(parts, counts, strict=True))
        ]

    def groups(self, epoch_key: EpochKey) -> Groups:
        pairs = zip(self.drawn, self.counts, strict=True)
        return WovenGroups([d.at(epoch_key) if d and n else LooseGroups(n) for d, n in pairs], self)

    def split(self, indices: Ints) -> tuple[Ints, Ints]:
        parts, draws = np.array([*map(self._deal, indices.tolist())], np.int64).reshape(-1, 2).T
        return parts, draws

    def merge(self, part: int, numbers: Ints) -> Ints:
        """The reverse of `_deal`."""
        starts, halvings = self.starts, []
        low, high = 0, len(self.counts)
        while high - low > 1:
            middle = (low + high) // 2
            halvings.append(
                (starts[middle] - starts[low], starts[high] - starts[low], part < middle)
            )
            low, high = (low, middle) if part < middle else (middle, high)
        indices: Any = numbers.astype(object)  # the products may not fit in 64 bits
        for first, total, in_first in reversed(halvings):
            if in_first:
                indices = ((indices + 1) * total - total // 2 - 1) // first
            else:
                indices = (indices * total + total // 2) // (total - first)
        return np.array(indices, np.int64)

    def _item_indices(
        self, part: int, lap: int, steps: list[int], epoch_key: EpochKey
    ) -> list[int]:
        if not (drawn := self.drawn[part]):
            return super()._item_indices(part, lap, steps, epoch_key)
        groups = drawn.at(epoch_key)
        assert isinstance(groups, DrawnGroups)
        item_indices: list[int] = groups.items(np.array(steps) + lap * self.sizes[part]).tolist()
        return item_indices


def _laps(base: Grouping, part: int, count: int, epoch_key: EpochKey) -> DrawnGroups:
    """An epoch's `count` draws from a source of records, as `_Draws` describes them."""
    (seed, epoch), groups = epoch_key, base.at(epoch_key)
    blocks, size = Pieces.whole(groups.counts), int(groups.counts.sum())
    laps, rest = divmod(count, size)
    hashes = scramble(np.arange(laps * len(groups.counts)), _key(seed, part, epoch))
    orders = np.argsort(hashes.reshape(laps, len(groups.counts)), kind="stable")
    fixed, start = blocks.shuffled(_key(seed, part)), epoch * rest % size
    last = Pieces.joined([fixed, fixed]).cut(start, start + rest)
    return DrawnGroups(groups, Pieces.joined([blocks.picked(orders.ravel()), last]))


@functools.lru_cache(maxsize=1024)
def _key(*values: int) -> int:
    return derive(_TAG, *values)


def _permuted(positions: list[int], size: int, key: int) -> list[int]:
    if len(positions) < _MIN_VECTORISED:
        return [permute_one(position, size, key) for position in positions]
    item_indices: list[int] = permute(np.array(positions), size, key).tolist()
    return item_indices
