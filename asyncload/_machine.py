"""The cores, memory and descriptors that this process may use, and the time that it has used."""

import contextlib
import math
import os
import re
import resource
import time
from collections.abc import Iterator
from pathlib import Path


def _cgroup_values(controller: str, name: str, root: Path) -> Iterator[list[str]]:
    """The words of a cgroup file, for our group and each above it. Version 2 has no controller."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError):
                    yield (root / "sys/fs/cgroup" / controller / folder / name).read_text().split()


def cpus(local_ranks: int = 1, root: Path = Path("/")) -> int:
    """This rank's share of the cores. `PYTHON_CPU_COUNT` replaces the number that we detect."""
    if (given := os.environ.get("PYTHON_CPU_COUNT", "")).isdecimal():
        return max(1, math.ceil(int(given) / local_ranks))
    allowed = _cores_of(0)
    quotas = list(_cgroup_values("", "cpu.max", root))
    periods = _cgroup_values("cpu", "cpu.cfs_period_us", root)
    quotas += map(list.__add__, _cgroup_values("cpu", "cpu.cfs_quota_us", root), periods)
    limits = [int(quota) / int(period) for quota, period in quotas if quota not in ("max", "-1")]
    # An affinity mask no larger than a rank's share of what all the ranks have is its alone.
    is_own = local_ranks == 1 or allowed * local_ranks <= _cores_of_all_ranks(local_ranks, root)
    share = allowed if is_own else allowed / local_ranks
    return max(1, math.ceil(min([share, *(limit / local_ranks for limit in limits)])))


def _cores_of(pid: int) -> int:
    return len(os.sched_getaffinity(pid)) if hasattr(os, "sched_getaffinity") else _all_cores()


def _all_cores() -> int:
    return os.cpu_count() or 1


def _cores_of_all_ranks(local_ranks: int, root: Path) -> int:
    """The cores of whatever started this machine's ranks, which it may have divided among them."""
    tasks = slurm_tasks_here()
    task_each = tasks is not None and tasks >= local_ranks
    if "TORCHELASTIC_RUN_ID" in os.environ or ("LOCAL_WORLD_SIZE" in os.environ and not task_each):
        return _launcher_cores(root)
    if tasks and not task_each:  # this task starts the ranks itself, as Lightning does
        return _cores_of(0)
    lists = [*_cgroup_values("", "cpuset.cpus.effective", root)]
    lists += _cgroup_values("cpuset", "cpuset.effective_cpus", root)
    return min((_count_cores(words[0]) for words in lists if words), default=_all_cores())


def _launcher_cores(root: Path) -> int:
    """The cores of the nearest ancestor that was not itself started as a rank."""
    pid = os.getppid()
    try:
        while b"\0LOCAL_WORLD_SIZE=" in b"\0" + (root / f"proc/{pid}/environ").read_bytes():
            pid = int((root / f"proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        return _cores_of(pid)
    except OSError:
        return _cores_of(0)


def _count_cores(text: str) -> int:
    """The number of cores in a list such as `0-7,16`."""
    ranges = [part.split("-") for part in text.split(",")]
    return sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges)


def env_number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def slurm_tasks_here() -> int | None:
    """How many tasks SLURM has put on this machine, if it says."""

    def number(name: str) -> int:
        return env_number(f"SLURM_{name}") or 0

    # Such as `4(x2),3`, for three machines.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    if number("NODEID") < len(counts) and sum(counts) == number("NTASKS"):
        return counts[number("NODEID")]
    evenly = number("NNODES") and math.ceil(number("NTASKS") / number("NNODES"))
    return number("NTASKS_PER_NODE") or evenly or None


def memory(local_ranks: int = 1, root: Path = Path("/")) -> int:
    """This rank's share of the memory, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for place in (("", "memory.max"), ("", "memory.high"), ("memory", "memory.limit_in_bytes")):
        limits += [int(words[0]) for words in _cgroup_values(*place, root) if words[0] != "max"]
    return min(limits) // local_ranks


def raise_descriptor_limit(wanted: int) -> int:
    """Lift the soft limit towards `wanted`, and return how many of those there are."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    target = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard))
    except (OSError, ValueError):
        return soft
    return target


def thread_seconds() -> tuple[float, float] | None:
    """Time that this thread has spent on a core, and queueing for one. The rest it was blocked."""
    queued = seconds_queued("thread-self")
    return None if queued is None else (time.thread_time(), queued)


def seconds_worked() -> float:
    """Time that this thread has been running, or ready to run."""
    return sum(thread_seconds() or [time.thread_time()])


def seconds_queued(pid: int | str | None) -> float | None:
    """Time that a process's main thread has been ready to run without a core, if that is known."""
    try:
        fd = os.open(f"/proc/{pid}/schedstat", os.O_RDONLY)  # `wrap` hooks the built-in `open`
        try:
            return int(os.read(fd, 128).split()[1]) / 1e9
        finally:
            os.close(fd)
    except OSError:
        return None
