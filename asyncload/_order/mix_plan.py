"""The plan for a shuffled mix: each source shuffles itself, and the plan only interleaves them.

An epoch is a sequence of *rows*, each from one source. Ordinarily a row is one sample, and ranks
take slices of a step's rows. If the mix holds records, a row has a sample for each rank, and draw
`k` of a source belongs to rank `k % world`, so that a rank fetches only its own blocks.

Only integers decide an order. Saved states depend on it: a change needs a new state version.
"""

import dataclasses
import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from asyncload._order.mix_state import MixCursor, SourceCursor, first_cursor, standing
from asyncload._order.permutation import derive, permute, permute_within, scramble
from asyncload._order.plan import (
    SAMPLES_AT_ONCE,
    Groups,
    Ints,
    MixedSource,
    Mixture,
    Pieces,
    SlicePlan,
    runs,
)
from asyncload._order.ranks import RankInfo
from asyncload._order.record_plan import (
    BlockUse,
    BlockUses,
    ShuffledShare,
    shuffled_by_machine,
    stretch_for,
    uses_in_order,
)
from asyncload._order.state import Checkpoint, Division

_TAG = 0x6C617073  # keeps these keys apart from those of other orders
_FEW_RECORDS = 256  # a lap of so few costs more to deal by blocks than to hold whole on each rank


class MixOrder:
    """Says where the sources stand at the start of any epoch, and after a change in mid-epoch."""

    def __init__(self, mixture: Mixture, batch_size: int, drop_last: bool, even: bool) -> None:
        self.mixture, self.sources = mixture, mixture.sources
        self._batch_size, self._drop_last, self._even = batch_size, drop_last, even
        self._counts = [source.count for source in self.sources]
        self._size = sum(self._counts)
        self._has_records = any(source.grouping and source.count for source in self.sources)
        self._first = first_cursor(self.sources)
        named = [(ours.name, n) for ours, n in zip(self._first.sources, self._counts, strict=True)]
        self._weights = xxh3_64_hexdigest(repr(named).encode())

    def opened(self, start: Checkpoint, anchor: Checkpoint | None, ranks: RankInfo) -> Checkpoint:
        """The start of an epoch, reckoned from the loaded state if it is not before that."""
        if anchor and anchor.midway and start.epoch > anchor.epoch:
            anchor = self.resumed(anchor, ranks)
        cursor = standing(anchor) if anchor else self._first
        ours = cursor.sources[: len(self.sources)]
        if anchor is None or (start.epoch, 0) < (anchor.epoch, cursor.origin):
            known, ours = 0, tuple(_moved(source, 0, 0, ()) for source in ours)
        elif start.epoch > anchor.epoch and (anchor.midway or anchor.finished):
            known, ours = anchor.epoch + 1, tuple(_moved(s, s.start + s.due, 0) for s in ours)
        else:
            known = anchor.epoch
        epochs = known, start.epoch, start.epoch + 1
        reached = zip(*(self._before(epoch, start.seed, ranks) for epoch in epochs), strict=True)
        sources = [
            self._divided(number, source, source.start + low - base, high - low, ranks)
            for number, (source, (base, low, high)) in enumerate(zip(ours, reached, strict=True))
        ]
        return self._written(start, sources, cursor, ranks)

    def resumed(self, saved: Checkpoint, ranks: RankInfo) -> Checkpoint:
        """The same checkpoint if its steps are ours, or else with its epoch's rest cut anew."""
        cursor = standing(saved)
        if (cursor.weights, cursor.batches) == (self._weights, self._batches(ranks)):
            return saved
        ours, width = cursor.sources[: len(self.sources)], self._width(ranks)
        owed = [source.start + source.due - source.drawn for source in ours]
        # Where it can, the epoch still ends with the very samples that it would have had.
        same = cursor.weights == self._weights and not self._has_records and any(owed)
        shares, key = owed if same else self._counts, derive(_TAG, saved.seed, saved.cursor)
        rows, rest = divmod(self._taken(self._size - saved.cursor, ranks), width)
        pairs = zip(_portions(shares, rows, key), _portions(shares, 1, key), strict=True)
        dues = [whole * width + last * rest for whole, last in pairs]
        sources = [
            self._divided(number, _moved(source, source.drawn, 0), source.drawn, due, ranks)
            for number, (source, due) in enumerate(zip(ours, dues, strict=True))
        ]
        return self._written(saved, sources, cursor, ranks)

    def plan(self, start: Checkpoint, ranks: RankInfo) -> "MixPlan":
        if start.finished:  # perhaps under other weights, or by other ranks
            start = self.opened(start, None, ranks)
        cursor = MixCursor.read(start.mix)
        return MixPlan(
            seed=start.seed,
            epoch=start.epoch,
            rank_info=ranks._replace(nodes=self._width(ranks)),
            begun=RankInfo(),
            origin=cursor.origin,
            size=self._size,
            batch_size=self._batch_size,
            shuffle=True,
            drop_last=self._drop_last,
            even=self._even,
            sources=self.sources,
            # Without `drawn`, so that the plans of one part of an epoch are equal.
            part=cursor._replace(sources=tuple(_moved(s, s.start, s.due) for s in cursor.sources)),
        )

    def drawn(self, checkpoint: Checkpoint | None) -> list[tuple[int, float]]:
        """Each source's samples and laps. Nothing for a state that has no cursors."""
        if checkpoint and not checkpoint.mix:
            return []
        cursor = standing(checkpoint) if checkpoint else self._first
        pairs = zip(cursor.sources, self.sources, strict=False)
        return [(ours.drawn, ours.drawn / max(1, source.size)) for ours, source in pairs]

    def _width(self, ranks: RankInfo) -> int:
        """The samples in a row."""
        return ranks.world if self._has_records else 1

    def _batches(self, ranks: RankInfo) -> str:
        machines = ranks.nodes if self._has_records else 1
        step = self._batch_size * ranks.world
        return f"{step}:{self._width(ranks)}:{machines}:{self._drop_last:d}"

    def _taken(self, samples: int, ranks: RankInfo) -> int:
        """How many of so many are handed over. What `drop_last` leaves out is drawn later."""
        return samples - samples % (self._batch_size * ranks.world) * self._drop_last

    def _before(self, epoch: int, seed: int, ranks: RankInfo) -> list[int]:
        """What so many whole epochs draw from each source, in whole rows and in short last ones."""
        width, key = self._width(ranks), derive(_TAG, seed)
        rows, rest = divmod(self._taken(self._size, ranks), width)
        whole = _spread([count * rows for count in self._counts], self._size, epoch, key)
        last = _spread(self._counts, self._size, epoch, key)
        return [one * width + other * rest for one, other in zip(whole, last, strict=True)]

    def _divided(
        self, number: int, cursor: SourceCursor, start: int, due: int, ranks: RankInfo
    ) -> SourceCursor:
        """Move a source to `start`, with these ranks sharing its draws from where it stood."""
        source = self.sources[number]
        if not source.grouping:
            return _moved(cursor, start, due)
        divisions = [division for division in cursor.divisions if division.cursor < cursor.start]
        if not divisions or divisions[-1][1:] != (ranks.world, ranks.nodes):
            divisions.append(Division(cursor.start, ranks.world, ranks.nodes))
        return _moved(cursor, start, due, _of_lap(divisions, start - start % source.size))

    def _written(
        self, checkpoint: Checkpoint, ours: list[SourceCursor], old: MixCursor, ranks: RankInfo
    ) -> Checkpoint:
        sources = *ours, *old.sources[len(ours) :]
        cursor = MixCursor(sources, checkpoint.cursor, self._weights, self._batches(ranks))
        return dataclasses.replace(checkpoint, mix=cursor.write())


def _moved(
    source: SourceCursor, start: int, due: int, divisions: tuple[Division, ...] | None = None
) -> SourceCursor:
    divisions = source.divisions if divisions is None else divisions
    return dataclasses.replace(source, drawn=start, start=start, due=due, divisions=divisions)


def _of_lap(divisions: Sequence[Division], first_draw: int) -> tuple[Division, ...]:
    """Those that share the lap which begins with this draw."""
    earlier = [division for division in divisions if division.cursor <= first_draw]
    opening = [division._replace(cursor=first_draw) for division in earlier[-1:]]
    return (*opening, *divisions[len(earlier) :])


def _spread(totals: Sequence[int], steps: int, at: Any, key: int) -> list[Any]:
    """How much of each total comes before step `at`, a number or an array, if spread evenly.

    The totals add up to a multiple of `steps`. Every step then has the same sum, and gives each
    total its mean, rounded up or down. To that end the steps in which a set of totals is rounded
    up are shared evenly between its two halves, and so on down to single ones.
    """
    order = permute(np.arange(len(totals)), len(totals), key).tolist()
    sums = [0, *itertools.accumulate(totals[number] for number in order)]
    found: list[Any] = [0] * len(totals)
    todo = [(0, len(totals), at * 0)]
    while todo:
        low, high, ups = todo.pop()
        if high - low == 1:
            found[order[low]] = totals[order[low]] // steps * at + ups
            continue
        middle = (low + high) // 2
        left, right = (sums[middle] - sums[low]) % steps, (sums[high] - sums[middle]) % steps
        phase = derive(key, middle)
        if left + right < steps:
            both = max(1, left + right)
            left_ups = (ups * left + phase % both) // both
        else:  # one half is always rounded up, so share the steps in which the other is not
            both = 2 * steps - left - right
            left_ups = at - ((at - ups) * (steps - left) + phase % both) // both
            ups = ups + at
        todo += [(low, middle, left_ups), (middle, high, ups - left_ups)]
    return found


def _portions(shares: Sequence[int], total: int, key: int) -> list[int]:
    """Whole numbers in these proportions that add up to `total`."""
    return _spread([share * total for share in shares], max(1, sum(shares)), 1, key)


@dataclasses.dataclass(kw_only=True, eq=False)
class MixPlan(SlicePlan):
    """Every step takes from each source its share of the step's rows, rounded up or down.

    `rank_info.nodes` is the width of a row, so with records a rank's slice is a column of rows.
    """

    sources: list[MixedSource] = dataclasses.field(compare=False, repr=False)
    part: MixCursor

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in ("sources", "_laps")}

    def bind(self, shared: Any) -> None:
        self.sources = shared.sources

    def checkpoint(self, start: Checkpoint, step: int) -> Checkpoint:
        cursor = self.cursor(step)
        number, within = divmod((cursor - self.part.origin) // self._width, self._step_rows)
        rows = self._rows_before(np.array([number]))[0]
        if within:  # the last step has borrowed from the one before
            rows = rows + np.bincount(self._rows(number, number)[0][:within], minlength=len(rows))
        moved = [
            dataclasses.replace(source, drawn=source.start + count * self._width)
            for source, count in zip(self._cursors, rows.tolist(), strict=True)
        ]
        part = self.part._replace(sources=(*moved, *self.part.sources[len(moved) :]))
        return dataclasses.replace(start, cursor=cursor, mix=part.write())

    def block_uses(self) -> BlockUses:
        """When each block is needed. A source's laps are worked out only as they come near."""
        used = {number: laps for number, laps in self._laps.items() if self._cursors[number].due}
        blocks = heapq.merge(*(self._uses(number, laps) for number, laps in used.items()))
        return BlockUses(blocks, sum(laps.window for laps in used.values()))

    @functools.cached_property
    def stretch(self) -> int:
        span, stored = 0, 0.0
        for number, laps in self._laps.items():
            if due := self._cursors[number].due:
                span += laps.window + int(laps.groups.stored.max())
                stored += int(laps.groups.stored.sum()) * due / self.sources[number].size
        return stretch_for(span, stored * self.batch_size / self.size, self.steps)

    @property
    def _width(self) -> int:
        return self.rank_info.nodes

    @property
    def _step_rows(self) -> int:
        return self.batch_size * self.rank_info.world // self._width

    @property
    def _cursors(self) -> tuple[SourceCursor, ...]:
        return self.part.sources[: len(self.sources)]

    @functools.cached_property
    def _laps(self) -> dict[int, "_RecordLaps"]:
        return {
            number: _RecordLaps(source, cursor, self.seed, self.epoch)
            for number, (source, cursor) in enumerate(zip(self.sources, self._cursors, strict=True))
            if source.grouping
        }

    def _steps_at_once(self) -> int:
        return SAMPLES_AT_ONCE // max(self._step_rows, len(self.sources) // 64) or 1

    def _edges(self, steps: Ints) -> Ints:
        """No row is split between steps."""
        edges = super()._edges(steps)
        edges[steps < self.steps] -= (edges[steps < self.steps] - self.part.origin) % self._width
        return edges

    def _rows_before(self, steps: Ints) -> Ints:
        """For each of these steps of the part, the whole rows of each source that come earlier."""
        totals = [cursor.due // self._width for cursor in self._cursors]
        full, rest = divmod(sum(totals), self._step_rows)
        key = derive(_TAG, self.seed, self.epoch, self.part.origin)
        spread = [n - last for n, last in zip(totals, _portions(totals, rest, key), strict=True)]
        at = np.minimum(steps, full).astype(object if full >> 30 else np.int64)  # or it overflows
        before = np.array(_spread(spread, max(1, full), at, key), np.int64).T
        before[steps > full] = totals
        return before

    def _rows(self, first: int, last: int) -> tuple[Ints, Ints]:
        """The source of each row of these steps, and which of that source's rows it is.

        Within a step a source's rows keep their order, and each falls at random in its own slot.
        """
        before = self._rows_before(np.arange(first, last + 2))
        counts = np.diff(before, axis=0).ravel()
        steps, sources = np.divmod(np.repeat(np.arange(len(counts)), counts), len(self.sources))
        numbers, places = runs(before[:-1].ravel(), counts), runs(counts * 0, counts)
        key = derive(_TAG, self.seed, self.epoch)
        noise = scramble(numbers * len(self.sources) + sources, key) >> np.uint64(32)
        times = ((places << 32) + noise.astype(np.int64)) // np.repeat(counts, counts)
        order = np.argsort((steps << 32) + times, kind="stable")
        sources, numbers = sources[order], numbers[order]
        for source, cursor in enumerate(self._cursors):
            if cursor.due % self._width:  # the epoch's short last row
                sources = np.append(sources, source)
                numbers = np.append(numbers, cursor.due // self._width)
        return sources, numbers

    def _compute(self, steps: Ints) -> tuple[Ints, Ints, Ints]:
        starts, counts = self._slices(steps)
        positions = runs(starts, counts, self._width)
        ending = self.size - self.cursor(self.steps - 1)  # whose samples pad the last step
        real = np.where(positions < self.size, positions, self.size - 1 - positions % ending)
        return counts, positions, self._order(real)

    def _order(self, positions: Ints) -> Ints:
        width, cursors = self._width, self._cursors
        rows, columns = np.divmod(positions - self.part.origin, width)
        first, last = (int(row) // self._step_rows for row in (rows.min(), rows.max()))
        sources, numbers = (a[rows - first * self._step_rows] for a in self._rows(first, last))
        draws = np.array([cursor.start for cursor in cursors])[sources] + numbers * width
        whole = rows < (self.size - self.part.origin) // width
        draws += np.where(whole, (positions - draws) % width, columns)

        sizes, firsts, strides = np.array([(s.size, s.first, s.stride) for s in self.sources]).T
        laps, places = np.divmod(draws, sizes[sources])
        salts = scramble(np.array([cursor.number for cursor in cursors]), _TAG).astype(np.int64)
        items = permute_within(
            places, sizes[sources], salts[sources] + laps, derive(_TAG, self.seed)
        )
        for number, records in self._laps.items():
            if not records.is_held_whole and (own := sources == number).any():
                items[own] = records.items(draws[own])
        indices: Ints = firsts[sources] + items * strides[sources]
        return indices

    def _uses(self, number: int, laps: "_RecordLaps") -> Iterator[BlockUse]:
        """A source's rows come at an even rate, to within a few, which gives their steps."""
        source, cursor, rank = self.sources[number], self._cursors[number], self.rank_info.rank
        groups, width = laps.groups, self._width

        def uses(used: Ints, first: Ints, last: Ints) -> Iterator[BlockUse]:
            wanted = (groups.stored[used] > 0) & (first < self.stop) & (last >= self.first)
            items = groups.indices(used[wanted], used[wanted] * 0)
            first, last = np.maximum(first[wanted], 0), np.minimum(last[wanted], self.stop - 1)
            return uses_in_order(first, last, source.first + items * source.stride)

        if laps.is_held_whole:
            used = np.arange(len(groups.counts))
            yield from uses(used, used * 0, used * 0 + self.stop)
            return
        pace = sum(ours.due for ours in self._cursors) / cursor.due / self.batch_size  # steps a row
        drift = 3 + len(self.sources).bit_length()  # rows
        done = max(0, int((self.first - 1) / pace) - drift) * width
        end = cursor.start + cursor.due
        for lap in range((cursor.start + done) // source.size, (end - 1) // source.size + 1):
            if share := laps.share(lap, rank):
                used, first, last = share.uses()
                row = _own(laps.dealt_at(lap), rank, width) - _own(cursor.start, rank, width)
                ours = (last + row >= 0) & (first + row <= cursor.due // width)
                first = np.maximum(first[ours], 0) + row - drift
                last = last[ours] + row + drift
                yield from uses(
                    used[ours], (first * pace).astype(np.int64), (last * pace).astype(np.int64) + 1
                )


def _own(draws: int, rank: int, world: int) -> int:
    """How many of a source's first `draws` belong to this rank."""
    return (draws - rank + world - 1) // world


class _RecordLaps:
    """The laps of a source of records, each dealt and shuffled as `RecordPlan` does an epoch."""

    def __init__(self, source: MixedSource, cursor: SourceCursor, seed: int, epoch: int) -> None:
        assert source.grouping
        self.groups: Groups = source.grouping.at((seed, epoch))
        stored = int(self.groups.stored.sum())
        self.window = min(source.grouping.window, stored)
        self.is_held_whole = stored == self.window and (source.size <= _FEW_RECORDS or not stored)
        self._size, self._divisions = source.size, cursor.divisions
        self._key = derive(_TAG, seed, cursor.number)
        self._shares: dict[tuple[int, int], ShuffledShare | None] = {}

    def dealt_at(self, lap: int) -> int:
        """The draw from which today's ranks share this lap."""
        return max(lap * self._size, self._divisions[-1].cursor)

    def items(self, draws: Ints) -> Ints:
        world, items = self._divisions[-1].world, np.empty_like(draws)
        owners = draws // self._size * world + draws % world
        for owner in np.unique(owners).tolist():
            (lap, rank), own = divmod(owner, world), owners == owner
            places = draws[own] // world - _own(self.dealt_at(lap), rank, world)
            share, low = self.share(lap, rank), int(places.min())
            assert share
            items[own] = share.indices(low, int(places.max()) + 1)[places - low]
        return items

    def share(self, lap: int, rank: int) -> ShuffledShare | None:
        """This rank's records of a lap from `dealt_at` on, if it has any."""
        if (lap, rank) not in self._shares:  # a few are kept, since blocks are fetched ahead
            self._shares = dict([*self._shares.items()][-3:]) | {(lap, rank): self._deal(lap, rank)}
        return self._shares[lap, rank]

    def _deal(self, lap: int, rank: int) -> ShuffledShare | None:
        divisions, left = (
            _of_lap(self._divisions, lap * self._size),
            Pieces.whole(self.groups.counts),
        )
        for division, following in itertools.pairwise(divisions):
            start, world, _ = division
            shares = self._shared(left, lap, division, range(world))
            taken = (_own(following.cursor, r, world) - _own(start, r, world) for r in range(world))
            left = Pieces.joined([s.after(n) for s, n in zip(shares, taken, strict=True) if s])
        return next(self._shared(left, lap, divisions[-1], [rank]))

    def _shared(
        self, left: Pieces, lap: int, division: Division, ranks: Sequence[int]
    ) -> Iterator[ShuffledShare | None]:
        """These ranks' shares of what is left of a lap."""
        (start, world, nodes), end = division, (lap + 1) * self._size
        counts = (_own(end, rank, world) - _own(start, rank, world) for rank in range(world))
        edges, lap_key = [0, *itertools.accumulate(counts)], derive(self._key, lap)
        row = shuffled_by_machine(left, edges[:: world // nodes], derive(lap_key, start))
        for rank in ranks:
            pieces, key = row.cut(edges[rank], edges[rank + 1]), derive(lap_key, start, rank)
            empty = edges[rank] == edges[rank + 1]
            yield None if empty else ShuffledShare(self.groups, pieces, self.window, lap_key, key)
