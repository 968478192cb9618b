"""What this process may use of the machine, and what it has used."""

import contextlib
import math
import os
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
    total = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    quotas = list(_cgroup_values("", "cpu.max", root))
    periods = _cgroup_values("cpu", "cpu.cfs_period_us", root)
    quotas += map(list.__add__, _cgroup_values("cpu", "cpu.cfs_quota_us", root), periods)
    limits = [int(quota) / int(period) for quota, period in quotas if quota not in ("max", "-1")]
    # An affinity mask no larger than a rank's share of the machine is this rank's alone.
    share = allowed if allowed * local_ranks <= total else allowed / local_ranks
    return max(1, math.ceil(min([share, *(limit / local_ranks for limit in limits)])))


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
