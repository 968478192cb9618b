"""Fails any test that leaves a process or a descriptor behind."""

import contextlib
import gc
import io
import os
import time

import fsspec.asyn
import psutil
import pyarrow.csv
import pytest
import uvloop

# The session's fixtures end these, which a test may restart or be the first to ask for.
_SERVERS = ("minio server", "weed server", "azurite-blob", "asyncssh.listen")


def descriptors():
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((fd, os.readlink(f"/proc/self/fd/{fd}")))
    return found


def processes():
    return set(psutil.Process().children(recursive=True))


def _describe(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()) or f"zombie {process.pid}"
    return None


def _leaks(before):
    # torch's DataLoader, which tests compare with, starts multiprocessing's lasting tracker.
    started = [text for p in processes() - before[0] if (text := _describe(p))]
    started = [text for text in started if not any(server in text for server in _SERVERS)]
    if any("resource_tracker" in text for text in started):
        return [text for text in started if "resource_tracker" not in text]
    return started + sorted(descriptors() - before[1])


@pytest.fixture(autouse=True, scope="session")
def signal_pipes():
    """libuv, pyarrow and fsspec each open descriptors for the life of the process, on first use."""
    fsspec.asyn.get_loop()
    uvloop.new_event_loop().close()
    pyarrow.csv.read_csv(io.BytesIO(b"a\n1\n"))


@pytest.fixture(autouse=True)
def no_leaks(request):
    """Servers are wider-scoped fixtures, and so are running before this looks."""
    if not os.path.isdir("/proc/self/fd"):
        yield
        return
    before = processes(), descriptors()
    yield
    if getattr(request.node, "failed", False):  # the traceback holds the test's objects
        return
    deadline = time.monotonic() + 5
    while (leaks := _leaks(before)) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    assert not leaks


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.failed = getattr(item, "failed", False) or report.failed
    return report
