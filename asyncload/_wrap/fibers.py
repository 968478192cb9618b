"""Many samples in progress on one thread, each in a greenlet that parks while it waits.

    waiting --start--> running --park--> parked --wake--> ready --> running --> ended

Only `_pump`, on the worker's own greenlet, switches to a sample, so exactly one runs at a time.
"""

import contextvars
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from greenlet import getcurrent, greenlet

from asyncload._ipc.protocol import DecodeTask
from asyncload._storage.base import StorageError
from asyncload._wrap import global_state
from asyncload._wrap.clones import Cloner

_MAX_STOPS = 8  # a retry loop with a bare `except:` would catch them for ever


class StopSample(BaseException):
    """Ends a sample from inside `open`. Not an `Exception`, because datasets catch those."""


class SampleCall:
    """One `__getitem__` call in progress, or one `__getitems__` call."""

    __slots__ = (
        "cancelled",
        "fatal",
        "fiber",
        "last",
        "overlapped",
        "parked",
        "raised",
        "replies",
        "result",
        "sample_index",
        "stops",
        "task",
        "url",
    )

    def __init__(self, task: DecodeTask, sample_index: int) -> None:
        self.task = task
        self.sample_index = sample_index
        self.fiber: Fiber | None = None  # without one it blocks instead of parking
        self.parked = False
        self.overlapped = False  # another sample ran while it was parked
        self.cancelled = False
        self.fatal: StorageError | None = None  # an outage, which user code may not swallow
        self.stops = 0
        self.raised: list[tuple[OSError, StorageError]] = []  # read errors given to user code
        self.url: str | None = None  # the last file that it opened
        self.last: Any = None  # and the reply, as libraries often open a file twice running
        self.replies: dict[Any, Any] | None = None  # all replies, if it may be run again
        self.result: Any = None

    def can_park(self) -> bool:
        """Whether other samples may run while the calling code waits."""
        fiber = self.fiber
        return fiber is not None and fiber.greenlet is getcurrent() and global_state.can_leave()

    def check(self) -> None:
        """Raise `StopSample` if the sample is not to go on.

        One that keeps catching it is left parked for good, or failing that, allowed to finish.
        """
        if self.cancelled or self.fatal is not None:
            self.stops += 1
            if self.stops <= _MAX_STOPS:
                raise StopSample
            if self.can_park():
                global_state.save()
                getcurrent().parent.switch(False)


class Runner(Protocol):
    """What the scheduler calls to run user code."""

    def enter_epoch(self, epoch: int) -> None:
        """Called between epochs; with nothing in progress if the scheduler `drains`."""

    def compute(self, sample: SampleCall, dataset: Any) -> Any:
        """Run user code. Never raises."""

    def resuming(self, sample: SampleCall) -> None:
        """Called just before a parked sample goes on."""

    def finish(self, sample: SampleCall, dataset: Any) -> None:
        """Called on the worker's own greenlet, with `sample.result` set."""


class Fiber:
    """A greenlet with its own copy of the dataset. It runs one sample after another."""

    def __init__(self, runner: Runner, dataset: Any, generation: int) -> None:
        self.dataset = dataset
        self.generation = generation
        self.greenlet = greenlet(self._serve)
        self.greenlet.gr_context = contextvars.copy_context()
        self._runner = runner
        self.greenlet.switch()  # empty-handed: a greenlet keeps its first arguments until it ends

    def _serve(self) -> None:
        while (sample := self.greenlet.parent.switch()) is not None:
            sample.result = self._runner.compute(sample, self.dataset)
            del sample


class FiberScheduler:
    """Starts samples oldest first, and resumes each when what it waits for has arrived."""

    def __init__(self, runner: Runner, dataset: Any, *, overlap: bool, drains: bool) -> None:
        self.current: SampleCall | None = None
        self._runner = runner
        self._dataset = dataset
        self._overlap = overlap
        self._drains = drains
        self._waiting: deque[SampleCall] = deque()
        self._ready: deque[tuple[SampleCall, Any]] = deque()
        self._active = 0
        self._switches = 0
        self._pumping = False
        self._epoch: int | None = None
        self._generation = 0
        self._idle = [Fiber(runner, dataset, -1)]  # the dataset itself outlives every generation
        self._original = self._idle[0]
        # What copies are made from. The first sample runs alone before there is one, so that what
        # the dataset opens or loads on first use is shared rather than repeated in each copy.
        self._template: Any = None
        self._stale = True
        self._given_up: list[Fiber] = []  # collecting one would resume its user code

    def submit(self, samples: list[SampleCall]) -> None:
        self._waiting.extend(samples)
        self._pump()

    def cancel(self, samples: list[SampleCall]) -> None:
        for sample in samples:
            sample.cancelled = True
        for sample in samples:
            self.wake(sample, None)

    def wake(self, sample: SampleCall, value: Any) -> None:
        if sample.parked:
            sample.parked = False
            self._ready.append((sample, value))
        self._pump()

    def park(self, sample: SampleCall, ask: Callable[[Callable[[Any], None]], None]) -> Any:
        """Call `ask(callback)`, and run other samples until the callback is given a value."""
        sample.parked = True
        try:
            ask(lambda value: self.wake(sample, value))
        except BaseException:
            sample.parked = False
            raise
        saved, switches = global_state.save(), self._switches
        value = getcurrent().parent.switch(True)
        global_state.restore(saved)
        sample.overlapped |= self._switches != switches + 1
        sample.check()
        return value

    def _pump(self) -> None:
        if self._pumping or self.current is not None:
            return
        self._pumping = True
        try:
            while self._step():
                pass
        finally:
            self._pumping = False

    def _step(self) -> bool:
        if self._ready:
            sample, value = self._ready.popleft()
            self._runner.resuming(sample)
            self._switch(sample, value)
            return True
        if not self._waiting:
            return False
        sample = self._waiting[0]
        if sample.cancelled:
            self._waiting.popleft()
            return True
        new_epoch = sample.task.epoch != self._epoch
        if self._active and (self._template is None or (new_epoch and self._drains)):
            return False
        if new_epoch:
            self._enter_epoch(sample.task.epoch)
        if not self._active:
            global_state.rest()
        self._waiting.popleft()
        self._active += 1
        sample.fiber = self._idle.pop() if self._idle else self._new_fiber()
        self._switch(sample, sample)
        return True

    def _switch(self, sample: SampleCall, value: Any) -> None:
        """A fiber hands back True when it parks, False when it is given up, and () at the end."""
        fiber = sample.fiber
        assert fiber is not None
        self._switches += 1
        self.current = sample
        try:
            outcome = fiber.greenlet.switch(value)
        finally:
            self.current = None
        if outcome is True:
            return
        self._active -= 1
        sample.fiber = None
        if outcome is False:
            self._given_up.append(fiber)
            twin = Fiber(self._runner, fiber.dataset, fiber.generation)
            if fiber is self._original:
                self._original = twin
            fiber = twin
        if fiber is self._original and self._stale and self._overlap and not sample.cancelled:
            self._renew_template()
        self._release(fiber)
        self._runner.finish(sample, fiber.dataset)

    def _release(self, fiber: Fiber) -> None:
        if fiber is self._original or fiber.generation == self._generation:
            self._idle.append(fiber)
        else:
            fiber.greenlet.switch(None)

    def _enter_epoch(self, epoch: int) -> None:
        """Drop the copies, or a cache that the dataset keeps would fill up in each of them."""
        self._epoch = epoch
        self._runner.enter_epoch(epoch)
        self._generation += 1
        idle, self._idle = self._idle, []
        for fiber in idle:
            self._release(fiber)
        self._stale = True
        if self._template is not None and self._idle:
            self._renew_template()

    def _renew_template(self) -> None:
        self._template, self._stale = Cloner().dataset(self._dataset), False

    def _new_fiber(self) -> Fiber:
        return Fiber(self._runner, Cloner().dataset(self._template), self._generation)
