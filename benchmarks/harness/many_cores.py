"""Make a few real cores behave like many slow ones, to see which design scales.

Each thread of the calling process and its descendants gets at most 1/slowdown of a real core, and
all together at most `cores` such shares. So multiply the storage's latency by the slowdown, divide
its bandwidth by it, and multiply rates by it. This shows serial bottlenecks. It does not model
memory bandwidth or NUMA, and timers are not slowed.

It needs root and the cgroup v1 cpu controller. It makes one cgroup of its own, moves only its own
threads, and removes it on exit.
"""

import contextlib
import os
import select
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup/cpu")
_PERIOD_US = 20_000
_LOOK_SECONDS = 0.25  # until it is seen, a new thread shares the quota of the one that made it
_CLIENTS_SHARE = 4 / 7  # of the real cores; the server needs the rest


def slowdown_for(cores: int) -> float:
    """1 if the machine has this many real cores beside the server's."""
    return max(1.0, cores / (_CLIENTS_SHARE * len(os.sched_getaffinity(0))))


@contextlib.contextmanager
def throttled(cores: int, slowdown: float) -> Iterator[None]:
    arguments = map(str, (os.getpid(), cores, slowdown))
    keeper = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # so that it outlives a killed run, and cleans up
    )
    try:
        if not keeper.stdout.readline():
            raise RuntimeError(f"emulating {cores} cores needs root and a cgroup v1 at {MOUNT}")
        yield
    finally:
        keeper.communicate(b"stop")


def _threads_below(pid: int) -> Iterator[str]:
    if pid == os.getpid():
        return
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            yield thread
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as file:
                for child in file.read().split():
                    yield from _threads_below(int(child))


def _limit(group: Path, share: float) -> None:
    (group / "cpu.cfs_period_us").write_text(str(_PERIOD_US))
    (group / "cpu.cfs_quota_us").write_text(str(int(_PERIOD_US * share)))


def _place_threads(top: Path, pid: int, slowdown: float) -> None:
    """Give each thread a group below `top`, until the block ends or its process does."""
    placed: set[str] = set()
    while True:
        first = not placed
        for thread in set(_threads_below(pid)) - placed:
            placed.add(thread)
            (top / thread).mkdir()
            _limit(top / thread, 1 / slowdown)
            with contextlib.suppress(ProcessLookupError):
                (top / thread / "tasks").write_text(thread)
        if first:
            print(flush=True)
        if select.select([0], [], [], _LOOK_SECONDS)[0]:
            return


def _keep(pid: int, cores: int, slowdown: float) -> None:
    lines = (line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines())
    home = MOUNT / next(path for _, names, path in lines if "cpu" in names.split(",")).lstrip("/")
    (top := home / f"many-cores-{pid}").mkdir()
    try:
        _limit(top, cores / slowdown)
        _place_threads(top, pid, slowdown)
    finally:
        for group in (path for path in top.iterdir() if path.is_dir()):
            while threads := (group / "tasks").read_text().split():
                with contextlib.suppress(OSError):
                    (home / "tasks").write_text(threads[0])
            group.rmdir()
        top.rmdir()


if __name__ == "__main__":
    _keep(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
