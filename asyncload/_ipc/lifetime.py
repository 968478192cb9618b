"""How helpers outlive stray signals and do not outlive the training process."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

from asyncload._ipc.channel import wait

FORK_SERVER_LOST = 3  # the exit status of an I/O process whose fork server is dead or frozen
GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def ignore_group_signals() -> None:
    """Schedulers signal every process of a job, and only the trainer should react.

    A handler that does nothing is used because programs started by user code would inherit
    `SIG_IGN`. The trainer starts us with these signals blocked, which covers the time until now.
    """
    for number in GROUP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)


def yield_to_trainer() -> None:
    """Keep our share of the CPU, but do not push the trainer off its core by waking."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def when_parent_exits(parent: int, action: Callable[[], object]) -> None:
    """A socket's end-of-file is not enough: a child forked in C may hold the other end."""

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
