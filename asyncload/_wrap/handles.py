"""Whether a sample may park in the middle of reading a large file.

It may not if another sample could then use the same handle, or wait for a lock that it holds.
"""

import sys
import weakref
from types import FrameType
from typing import Any

from asyncload._wrap.fibers import SampleCall

# Installed packages whose reads hold no lock and no state but their file's. PyAV shows no frames.
_REENTRANT = frozenset(
    {"asyncload", "numpy", "PIL", "soundfile", "tifffile", "torch", "torchvision"}
)


class HandleWatch:
    """Learns whether the dataset's samples close the large files that they open."""

    def __init__(self) -> None:
        self._openers: weakref.WeakKeyDictionary[Any, SampleCall] = weakref.WeakKeyDictionary()
        self._some_closed = False
        self._some_kept = False

    def opened(self, file: Any, sample: SampleCall | None) -> None:
        self._some_kept |= any(opener.settled for opener in self._openers.values())
        if sample is not None:
            self._openers[file] = sample

    def closed(self, file: Any, opener: SampleCall | None, sample: SampleCall | None) -> None:
        self._openers.pop(file, None)
        if opener is not None and opener is sample:
            self._some_closed = True

    def may_park(self) -> bool:
        """For the running sample, in a read of a file that it opened."""
        return self._some_closed and not self._some_kept and _callers_are_reentrant()


def _callers_are_reentrant() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:  # a greenlet's frames end at its own first call
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if "-packages/" in frame.f_code.co_filename and package not in _REENTRANT:
            return False
        if package == "soundfile" and frame.f_code.co_name == "_open":  # which holds a lock
            return False
        frame = frame.f_back
    return True
