"""When to try again and when to give up. Plain policy: the caller supplies the time."""

import random

from asyncload._storage.base import StorageError

# A private generator: the global one belongs to the user.
_jitter = random.Random()

# Fewer bytes than this in an attempt's whole timeout is a trickle, not progress.
PROGRESS_BYTES = 16 * 1024


class Transient(Exception):
    """An attempt failed in a way that the next one may not. The text holds no secret."""

    def __init__(self, reason: str, *, throttled: bool = False, wait: float | None = None) -> None:
        super().__init__(reason)
        self.throttled = throttled
        self.wait = wait  # what the server asked for, or 0 to go again at once


class Retry:
    """The attempts at one request, which may go `timeout` seconds without progress."""

    __slots__ = ("best", "deadline", "failures", "silences", "timeout")

    def __init__(self, timeout: float, now: float) -> None:
        self.timeout = timeout
        self.deadline = now + timeout
        self.failures = 0
        self.silences = 0
        self.best = 0

    def attempt_timeout(self) -> float:
        """How long an attempt may be silent. It doubles, so a server that is only slow succeeds."""
        return min(self.timeout / 4, 10.0) * (1 << min(self.silences, 20))

    def advance(self, received: int, now: float) -> None:
        """Put off the deadline if this attempt has got further than every earlier one.

        The same bytes again do not count, so retries cannot go on for ever.
        """
        if received >= self.best + PROGRESS_BYTES:
            self.best = received
            self.deadline = now + self.timeout

    def pause(self, url: str, failure: Transient, now: float) -> float:
        """Seconds to wait before the next attempt. Raises if there is no time for one."""
        self.failures += 1
        left = self.deadline - now
        if left <= 0.005:
            attempts = f"{self.failures} attempt{'s' * (self.failures > 1)}"
            raise StorageError(
                "unavailable",
                url,
                f"no progress in {self.timeout:g} s ({attempts}): {failure}. "
                "Check the storage and the network, or raise timeout=",
            ) from None
        if failure.wait == 0 and self.failures < 4:
            return 0.0
        first = 0.1 if failure.throttled else 0.02
        ceiling = min(first * (1 << min(self.failures - 1, 20)), 5.0, self.timeout / 8)
        return min(max(_jitter.uniform(0, ceiling), failure.wait or 0), left * 0.75)
