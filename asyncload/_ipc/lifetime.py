"""Keeping helper processes alive through stray signals, and ending them with the trainer."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable

from asyncload._ipc.channel import wait

FORK_SERVER_LOST = 3  # the exit status of an I/O process whose fork server is dead or frozen
_PR_SET_PDEATHSIG = 1
GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def ignore_group_signals() -> None:
    """Ignore the signals that schedulers send to a whole job, since only the trainer should react.

    A handler that does nothing is used because programs started by user code would inherit
    `SIG_IGN`. The trainer starts us with these signals blocked, which covers the time until now.
    """
    for number in GROUP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)


def yield_to_trainer() -> None:
    """Schedule this process as a batch job, so that waking does not preempt the trainer."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def die_with_parent() -> None:
    """Have Linux kill this process when its parent's forking thread ends, whatever it is doing.

    Ray kills an actor's children, the fork server among them, before they can end the workers.
    """
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def when_parent_exits(parent: int, action: Callable[[], object]) -> None:
    """Call `action` on a thread once the parent process has exited.

    A socket's end-of-file is not enough: a child forked in C may hold the other end.
    """

    def watch() -> None:
        try:
            fd = os.pidfd_open(parent)
            if os.getppid() == parent:
                wait([fd], None)
        except (AttributeError, OSError):
            while os.getppid() == parent:
                time.sleep(1)
        action()

    threading.Thread(target=watch, name="asyncload-parent", daemon=True).start()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, most likely for lack of memory"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
