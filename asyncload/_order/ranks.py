"""Which rank this process is, and whether the ranks agree on the order.

The rank is looked up at each use, since launchers decide late.

Ranks agree without a collective, which would hang if one never came, as when only rank 0 peeks at a
batch. So the default seed is a count that each rank keeps for itself. To compare, the first rank to
arrive posts its facts to the process group's key-value store, the others read them, and nobody
waits for more than a moment.
"""

import collections
import contextlib
import json
import os
import sys
import time
from collections.abc import Hashable
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from asyncload._errors import AsyncloadError
from asyncload._machine import env_number, slurm_tasks_here

_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")

# Long enough for ranks that start together to hear of a difference. A later one finds it itself.
_WAIT_SECONDS = 1.0

_built: collections.Counter[str] = collections.Counter()
# By source, rank and world size: the count at which each dataset ran its first pass.
_counts: collections.defaultdict[Hashable, dict[Hashable, int]] = collections.defaultdict(dict)


class RankInfo(NamedTuple):
    """A rank among `world`. `nodes` is 1 unless each machine keeps its own share."""

    rank: int = 0
    world: int = 1
    nodes: int = 1


def process_group() -> Any:
    """`torch.distributed` if it has been initialised, else `None`. Never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def launched_rank() -> RankInfo:
    """The process group's answer, else the launcher's, else rank 0 of 1."""
    if group := process_group():
        return RankInfo(group.get_rank(), group.get_world_size())
    world = env_number("WORLD_SIZE")
    if world is None or world <= 1:
        return RankInfo()
    rank = env_number("RANK")
    if rank is None or rank >= world:
        raise AsyncloadError(
            f"WORLD_SIZE is {world} but RANK is {os.environ.get('RANK')!r} and there is no process "
            "group, so this process does not know its share of the data. Use the dataset after "
            "init_process_group() (under Lightning, once fit() has begun), pass rank= and "
            "world_size=, or pass shard=False to read everything."
        )
    return RankInfo(rank, world)


def local_rank() -> int | None:
    """This process's number on its machine, if a launcher gave it one."""
    names = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"]
    if _launched_world() > 1:
        names.append("SLURM_LOCALID")
    return next((n for name in names if (n := env_number(name)) is not None), None)


def local_ranks() -> int:
    """How many ranks run on this machine: as the launcher says, or else the likeliest number."""
    if stated := _stated_local_ranks():
        return stated
    world = _launched_world()
    torch = sys.modules.get("torch")
    devices: int = torch.cuda.device_count() if torch and world > 1 else 0
    return min(world, devices or world)


def spans_machines() -> bool:
    """Whether some of the launcher's ranks are on other machines."""
    return _launched_world() > local_ranks()


def count_nodes(world: int) -> int:
    """How many machines `world` data-parallel ranks are spread over."""
    if world == 1:
        return 1
    # With tensor parallelism there are more processes than data-parallel ranks.
    processes = max(world, _launched_world())
    local = min(processes, _stated_local_ranks() or processes)
    if not _stated_local_ranks() and _launched_world() > 1:
        local = local_ranks()
    nodes = min(world, processes // local)
    if processes % local or world % nodes:
        raise AsyncloadError(
            f"shuffle='node' needs the same number of ranks on every machine, but this one has "
            f"{local} of {processes}. Set LOCAL_WORLD_SIZE if that is wrong, or use shuffle=True."
        )
    return nodes


def unranked_tasks() -> int:
    """How many copies of this program srun or mpirun started, if nothing gives this one a rank."""
    if _is_ranked():
        return 1
    names = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    return max(env_number(name) or 1 for name in names)


def unranked_slurm_slots() -> int:
    """The tasks that SLURM has set aside, if nothing gives a rank. A batch script uses just one."""
    if _is_ranked() or env_number("SLURM_STEP_NUM_TASKS"):
        return 1
    return env_number("SLURM_NTASKS") or 1


def _is_ranked() -> bool:
    return bool(process_group()) or env_number("WORLD_SIZE") is not None


def _stated_local_ranks() -> int | None:
    stated = next((n for name in _LOCAL_SIZES if (n := env_number(name))), None)
    return stated or (slurm_tasks_here() if _launched_by_slurm() else None)


def _launched_by_slurm() -> bool:
    return env_number("SLURM_NTASKS") == _launched_world() > 1


def _launched_world() -> int:
    group = process_group()
    return int(group.get_world_size()) if group else env_number("WORLD_SIZE") or 1


# Agreement among ranks.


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
    key = _key(f"drawn/{digest(drawn)}")
    try:
        return int(_store().compare_set(key, "", str(rank)))
    except (AttributeError, RuntimeError):
        return rank


def digest(facts: object) -> str:
    return xxh3_64_hexdigest(json.dumps(facts).encode())


def post(texts: dict[str, str]) -> None:
    """Leave texts for the other ranks, in place of any earlier ones of those names."""
    with contextlib.suppress(AttributeError, RuntimeError):
        if texts:
            _store().multi_set([*map(_key, texts)], [*texts.values()])


def posted(names: list[str]) -> dict[str, bytes]:
    """Those of these texts that have been left. It never waits."""
    try:
        store = _store()
        if names and not store.check([*map(_key, names)]):
            names = [name for name in names if store.check([_key(name)])]
        texts = store.multi_get([*map(_key, names)]) if names else []
    except (AttributeError, RuntimeError):
        return {}
    return dict(zip(names, texts, strict=True))


def count_collectives() -> int | None:
    """How many collectives this process has run, in all its groups, if torch can tell."""
    try:
        groups = process_group().distributed_c10d._world.pg_map
        return sum(int(group._get_sequence_number_for_group()) for group in groups)
    except (AttributeError, RuntimeError):
        return None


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
