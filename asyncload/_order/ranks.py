"""Which rank this process is. Looked up at each use, since launchers decide late."""

import os
import sys
from typing import Any, NamedTuple

from asyncload._errors import AsyncloadError
from asyncload._machine import slurm_tasks_here

_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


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
    world = _number("WORLD_SIZE")
    if world is None or world <= 1:
        return RankInfo()
    rank = _number("RANK")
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
    return next((n for name in names if (n := _number(name)) is not None), None)


def local_ranks() -> int:
    """How many ranks share this machine. Without word from the launcher, the likeliest number."""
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
    return max(_number(name) or 1 for name in names)


def unranked_slurm_slots() -> int:
    """The tasks that SLURM has set aside, if nothing gives a rank. A batch script uses just one."""
    if _is_ranked() or _number("SLURM_STEP_NUM_TASKS"):
        return 1
    return _number("SLURM_NTASKS") or 1


def _is_ranked() -> bool:
    return bool(process_group()) or _number("WORLD_SIZE") is not None


def _stated_local_ranks() -> int | None:
    stated = next((n for name in _LOCAL_SIZES if (n := _number(name))), None)
    return stated or (slurm_tasks_here() if _launched_by_slurm() else None)


def _launched_by_slurm() -> bool:
    return _number("SLURM_NTASKS") == _launched_world() > 1


def _launched_world() -> int:
    group = process_group()
    return int(group.get_world_size()) if group else _number("WORLD_SIZE") or 1


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None
