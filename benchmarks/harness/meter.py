"""CPU, memory and descriptors of the calling process and everything that it started."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

import psutil

SERVER_PID = "BENCHMARK_SERVER_PID"  # a variable that each run is given


def processes() -> list[tuple[str, psutil.Process]]:
    """Each process with its role: "training", "io" or "workers"."""
    found = [("training", psutil.Process())]
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(child.cmdline())
            if "many_cores.py" not in command:
                found.append(("io" if "asyncload._pipeline." in command else "workers", child))
    return found


def decode_workers() -> list[psutil.Process]:
    """asyncload's workers, without the process that forks them."""
    helpers = {process.pid: process for role, process in processes() if role == "workers"}
    found = []
    for process in helpers.values():
        with contextlib.suppress(psutil.Error):
            if process.ppid() in helpers:
                found.append(process)
    return found


def _by_role(measure: Callable[[psutil.Process], float]) -> Counter:
    totals: Counter = Counter()
    for role, process in processes():
        with contextlib.suppress(psutil.Error):
            totals[role] += measure(process)
    return totals


def cpu_seconds() -> Counter:
    totals = _by_role(lambda process: sum(process.cpu_times()[:4]))
    totals["training"] = time.process_time()  # finer than the kernel's ticks
    totals["workers"] += sum(os.times()[2:4])  # those of a pass that has ended
    return totals


def server_seconds() -> float:
    """The CPU time of the storage server, as the mean of its processes."""
    server = psutil.Process(int(os.environ[SERVER_PID]))
    times = [sum(process.cpu_times()[:2]) for process in (server, *server.children())]
    return sum(times) / len(times)


def pss_mb() -> float:
    """The launcher is counted, since it holds a share of the pages that torch's import filled.

    Those that the training process has since written to and so copied are counted once.
    """
    tree = _by_role(lambda process: process.memory_full_info().pss).total()
    launcher = psutil.Process().parent().memory_maps()
    return (tree + sum(part.pss - part.private_dirty for part in launcher)) / 1e6


def descriptors() -> int:
    return _by_role(psutil.Process.num_fds).total()


@contextlib.contextmanager
def sampled(measure: Callable[[], object], every: float) -> Iterator[list]:
    """Yield a list to which a thread adds `measure()`, once more at the end."""
    values, stop = [], threading.Event()

    def sample() -> None:
        while not stop.wait(every):
            values.append(measure())

    (thread := threading.Thread(target=sample, daemon=True)).start()
    try:
        yield values
    finally:
        stop.set()
        thread.join()
    values.append(measure())
