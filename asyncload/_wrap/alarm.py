"""Getting control back from user code that runs too long without making a call that we hook."""

import contextlib
import signal
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

_TICK = 0.02  # seconds
_TICKS = 20  # in user code. A suspension costs only one, and a wait for storage none.
_OWN_FRAMES = 2  # at the bottom of a fiber's stack


@contextlib.contextmanager
def after(seconds: float, interrupt: Callable[[], None]) -> Iterator[None]:
    """If the block outlasts `seconds`, keep calling `interrupt` from inside a fiber's user code.

    It may raise there, as Ctrl-C would. An alarm of the user's own is put back afterwards.
    """
    ticks = 0

    def tick(number: int, frame: FrameType | None) -> None:
        nonlocal ticks
        if frame is not None and _is_user_code(frame):
            ticks += 1
            if ticks >= _TICKS:
                interrupt()

    handler = signal.signal(signal.SIGALRM, tick)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, _TICK)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)


def _is_user_code(frame: FrameType) -> bool:
    """Whether none of our code is part way through, but for the fiber's own."""
    modules = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
    called = modules[:-_OWN_FRAMES]
    return bool(called) and not any(str(name).startswith("asyncload.") for name in called)
