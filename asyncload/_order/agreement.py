"""Giving ranks one default seed, and telling them when they disagree.

A collective would hang if one rank never came, as when only rank 0 peeks at a batch. So the seed is
a count that each rank keeps for itself. To compare, the first rank to arrive posts its facts to the
process group's key-value store, the others read them, and nobody waits for more than a moment.
"""

import collections
import json
import os
import sys
import time
from collections.abc import Hashable
from typing import Any

from xxhash import xxh3_64_hexdigest

from asyncload._errors import AsyncloadError
from asyncload._order.ranks import RankInfo, process_group

# Long enough for ranks that start together to hear of a difference. A later one finds it itself.
_WAIT_SECONDS = 1.0

_built: collections.Counter[str] = collections.Counter()
# By source, rank and world size: the count at which each dataset ran its first pass.
_counts: collections.defaultdict[Hashable, dict[Hashable, int]] = collections.defaultdict(dict)


def common_seed(shard: Hashable, dataset: Hashable) -> int:
    """The number of datasets that ran a pass over this shard before this one did."""
    counts = _counts[shard]
    return counts.get(dataset, max(len(counts), max(counts.values(), default=-1) + 1))


def count_dataset(shard: Hashable, dataset: Hashable, count: int) -> None:
    """Note that this dataset has run a pass, so that later ones take seeds above `count`."""
    _counts[shard][dataset] = count


def name_dataset() -> str:
    """A name that the same dataset gets on every rank: the calls that built it, and a count.

    A dataset that only some ranks build comes from other calls, and so upsets no other's name.
    """
    frame: Any = sys._getframe(1)
    calls: list[str] = []
    while frame and len(calls) < 2:
        if not str(frame.f_globals.get("__name__")).startswith("asyncload."):
            calls.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
            if frame.f_code.co_name == "<module>":
                break
        frame = frame.f_back
    site = ",".join(calls)
    _built[site] += 1
    return f"{site}#{_built[site]}"


def can_compare(rank_info: RankInfo) -> bool:
    group = process_group()
    if not group or rank_info.world == 1:
        return False
    return (rank_info.rank, rank_info.world) == (group.get_rank(), group.get_world_size())


def compare(name: str, rank_info: RankInfo, facts: dict[str, Any], *, first: bool) -> None:
    """Raise if any rank is known to differ. Only the `first` call posts and waits."""
    key = _key(name)
    try:
        store = _store()
        if first:
            _post(store, key, rank_info, facts)
        disagreement = (
            store.get(f"{key}/quarrel").decode() if store.add(f"{key}/differ", 0) else None
        )
    except (AttributeError, RuntimeError):
        # The store is private to torch, and goes when its host does. The check is a courtesy.
        return
    if disagreement:
        raise AsyncloadError(
            f"ranks disagree, so they would repeat some samples and miss others: {disagreement}. "
            "Give every rank the same source, seed and batch options, or pass shard=False if each "
            "rank has its own data."
        )


def first_to_draw(drawn: object, rank: int) -> int:
    """The first rank that reported `drawn`, which is `rank` itself if none has. It never waits."""
    key = _key(f"drawn/{xxh3_64_hexdigest(json.dumps(drawn).encode())}")
    try:
        return int(_store().compare_set(key, "", str(rank)))
    except (AttributeError, RuntimeError):
        return rank


def _store() -> Any:
    return process_group().distributed_c10d._get_default_store()


def _key(name: str) -> str:
    return f"asyncload/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def _post(store: Any, key: str, rank_info: RankInfo, facts: dict[str, Any]) -> None:
    rank, theirs = json.loads(store.compare_set(key, "", json.dumps([rank_info.rank, facts])))
    differences = [
        f"the {what} is {theirs.get(what)!r} on rank {rank} but {value!r} on rank {rank_info.rank}"
        for what, value in facts.items()
        if theirs.get(what) != value
    ]
    if differences:
        store.set(f"{key}/quarrel", "; ".join(differences))
        store.add(f"{key}/differ", 1)
    arrived = store.add(f"{key}/arrived", 1)
    deadline, pause = time.monotonic() + _WAIT_SECONDS, 0.002
    while arrived < rank_info.world and not differences and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
        arrived = store.add(f"{key}/arrived", 0)
