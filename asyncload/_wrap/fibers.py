"""Many samples in progress on one thread, each in a greenlet that parks while it waits.

    waiting --start--> running --park--> parked --wake--> ready --> running --> ended

Only `_pump`, on the worker's own greenlet, switches to a sample, so exactly one runs at a time.
Which dataset it runs on depends on the `Mode`:

    TRIAL --a sample changes nothing--> OVERLAP --a sample changes its copy--> SERIAL
    TRIAL --two samples change the dataset--> SERIAL
"""

import contextvars
import enum
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from greenlet import getcurrent, greenlet

from asyncload._ipc.arena import WHOLE_TASK
from asyncload._ipc.protocol import DecodeTask, StorageCall
from asyncload._storage.base import StorageError
from asyncload._wrap import alarm, global_state, lasting
from asyncload._wrap.scout_copies import ScoutCloner

_MAX_STOPS = 8  # a retry loop with a bare `except:` would catch them for ever
_TRIALS = 2  # the first sample may open or load things once, which is not lasting state
_RECENT = 16  # samples, whose storage calls tell a scout how many to expect
_SCOUT_GRACE = 1.0  # seconds
_MAX_MISSES = 32  # samples in a row whose scouts fetched nothing for them

_NO_OVERLAP = (
    "The dataset's reads do not overlap. It keeps state, so copies of it run ahead to find its "
    "files, and they fail. A copy cannot change a large array, container or tensor, nor advance an "
    "iterator: do that after the sample's last read, and outside any loop that retries."
)


class Mode(enum.Enum):
    """How samples are run."""

    TRIAL = enum.auto()  # one at a time on the dataset, to see whether they change it
    OVERLAP = enum.auto()  # many at a time on copies, since they do not
    SERIAL = enum.auto()  # one at a time on the dataset; scouts on copies fetch their files ahead


class StopSample(BaseException):
    """Ends a sample from inside `open`. Not an `Exception`, because datasets catch those."""


class SampleCall:
    """One `__getitem__` call in progress, or one `__getitems__` call."""

    __slots__ = (
        "alone",
        "calls",
        "cancelled",
        "fatal",
        "fiber",
        "last",
        "max_calls",
        "overlapped",
        "parked",
        "place_in_task",
        "raised",
        "replies",
        "result",
        "scout",
        "settled",
        "stops",
        "task",
        "url",
    )

    def __init__(self, task: DecodeTask, place_in_task: int) -> None:
        self.task = task
        self.place_in_task = place_in_task  # `WHOLE_TASK` for `__getitems__`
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
        self.settled = False  # its result is final
        self.alone = False  # it runs on the dataset itself, and nothing else runs until it ends
        self.scout: SampleCall | None = None  # a run on a copy, made only to fetch its files
        self.calls: set[StorageCall] | None = None  # those answered, if they are being counted
        self.max_calls: float | None = None  # only a scout has one

    @property
    def first(self) -> int:
        """The place in the task of the first sample that it makes, whose position seeds it."""
        return 0 if self.place_in_task == WHOLE_TASK else self.place_in_task

    def count_call(self, call: StorageCall) -> None:
        """Note an answered call. After the last that is expected, a scout has done its job."""
        assert self.calls is not None
        self.calls.add(call)
        if self.max_calls is not None and len(self.calls) >= self.max_calls:
            self.cancelled = True
            self.check()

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
        """Called on the worker's own greenlet, with `sample.result` set. Not for a scout."""

    def warn(self, text: str) -> None:
        """Tell the user, once."""

    def start_over(self) -> None:
        """Cancel the samples that have no final result, and give them to `go_serial` anew."""


class Fiber:
    """A greenlet that runs one sample after another, on the dataset that it has at the time."""

    def __init__(self, runner: Runner) -> None:
        self.dataset: Any = None
        self.watch: lasting.StateWatch | None = None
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
        self.mode = Mode.TRIAL if overlap else Mode.SERIAL
        self._runner = runner
        self._dataset = dataset
        self._overlap = overlap
        self._drains = drains
        self._waiting: deque[SampleCall] = deque()
        self._line: deque[SampleCall] = deque()  # those that are next to run alone
        self._alone: SampleCall | None = None
        self._ready: deque[tuple[SampleCall, Any]] = deque()
        self._active = 0
        self._switches = 0
        self._pumping = False
        self._epoch: int | None = None
        self._trials = _TRIALS
        self._recent_calls = deque([0], _RECENT)
        self._scouts_stop = True  # False if the dataset catches `StopSample`, and tries again
        self._misses = 0
        self._longest_run = 0.0  # seconds that a sample alone has run without parking
        self._idle: list[Fiber] = []  # one with a dataset has an unchanged copy
        self._given_up: list[Fiber] = []  # collecting one would resume its user code

    def submit(self, samples: list[SampleCall]) -> None:
        self._waiting.extend(samples)
        self._pump()

    def go_serial(self, samples: list[SampleCall]) -> None:
        """Stop overlapping for good, and run these."""
        self.mode = Mode.SERIAL
        self._drop_copies()
        self.submit(samples)

    def cancel(self, samples: list[SampleCall]) -> None:
        samples = samples + [sample.scout for sample in samples if sample.scout]
        for sample in samples:
            sample.cancelled = True
        for sample in samples:
            self.wake(sample, None)

    def wake(self, sample: SampleCall, value: Any) -> None:
        if sample.parked:
            sample.parked = False
            (self._ready.appendleft if sample.alone else self._ready.append)((sample, value))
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
        if self._alone is not None and self._alone.parked:
            return False
        if self._ready:
            sample, value = self._ready.popleft()
            self._runner.resuming(sample)
            self._switch(sample, value)
            return True
        return bool(self._waiting and self._admit()) or bool(self._line and self._start_alone())

    def _admit(self) -> bool:
        """Start the oldest waiting sample, or its scout, or else put it in line."""
        sample, busy = self._waiting[0], self._active or self._line
        if sample.cancelled:
            self._waiting.popleft()
            return True
        overlapping = self.mode is Mode.OVERLAP
        calls = max(self._recent_calls) if self.mode is Mode.SERIAL and self._overlap else 0
        new_epoch = sample.task.epoch != self._epoch
        if busy and (not (overlapping or calls) or (new_epoch and self._drains)):
            return False
        if new_epoch:
            self._epoch = sample.task.epoch
            self._runner.enter_epoch(self._epoch)
            if self._drains:
                self._drop_copies()
        self._waiting.popleft()
        if overlapping:
            fiber = self._free_fiber()
            if fiber.dataset is None:
                fiber.dataset, fiber.watch = lasting.watched_copy(self._dataset)
            self._start(sample, fiber)
            return True
        self._line.append(sample)
        if calls:
            self._start_scout(sample, calls)
        return True

    def _start_scout(self, sample: SampleCall, calls: int) -> None:
        scout = sample.scout = SampleCall(sample.task, sample.place_in_task)
        scout.replies = sample.replies = {}
        scout.calls, scout.max_calls = set(), calls if self._scouts_stop else math.inf
        fiber = self._free_fiber()
        fiber.dataset = ScoutCloner().dataset(self._dataset)
        self._start(scout, fiber)

    def _start_alone(self) -> bool:
        sample = self._line[0]
        if sample.scout is not None and sample.scout.fiber is not None:
            return False
        self._line.popleft()
        if not sample.cancelled:
            self._alone, sample.alone, sample.calls = sample, True, set()
            fiber = self._free_fiber()
            fiber.dataset = self._dataset
            fiber.watch = lasting.watch(self._dataset) if self.mode is Mode.TRIAL else None
            self._start(sample, fiber)
        return True

    def _start(self, sample: SampleCall, fiber: Fiber) -> None:
        if not self._active:
            global_state.rest()
        self._active += 1
        sample.fiber = fiber
        self._switch(sample, sample)

    def _switch(self, sample: SampleCall, value: Any) -> None:
        """A fiber hands back True when it parks, False when it is given up, and () at the end."""
        fiber = sample.fiber
        assert fiber is not None
        self._switches += 1
        self.current, began = sample, time.monotonic()
        try:
            if sample.max_calls is None:
                outcome = fiber.greenlet.switch(value)
            else:  # a scout does only part of a sample's work
                with alarm.after(_SCOUT_GRACE + 2 * self._longest_run, self._give_up_scouts):
                    outcome = fiber.greenlet.switch(value)
        finally:
            self.current = None
        if sample.alone:
            self._longest_run = max(self._longest_run, time.monotonic() - began)
        if outcome is not True:
            self._active -= 1
            sample.fiber = None
            (self._given_up if outcome is False else self._idle).append(fiber)
            self._end(sample, fiber)

    def _give_up_scouts(self) -> None:
        """Called inside a scout that may never end: a retry loop can fail for ever on a copy."""
        if self.current is None or not self.current.can_park():
            return
        self._overlap = False
        for sample in self._line:
            if sample.scout is not None:
                sample.scout.cancelled = True
        self.current.cancelled = True
        self.current.check()

    def _end(self, sample: SampleCall, fiber: Fiber) -> None:
        dataset, changed = fiber.dataset, fiber.watch is not None and fiber.watch.changed()
        if changed or self.mode is not Mode.OVERLAP:
            fiber.dataset = fiber.watch = None
        if sample.max_calls is not None:
            self._scouts_stop &= sample.stops <= 1
            if not self._overlap:
                self._runner.warn(_NO_OVERLAP)
            return
        if sample.alone:
            self._alone = None
            if not sample.cancelled:
                self._learn(sample, changed)
        elif changed and not sample.cancelled:
            self._runner.start_over()
        self._runner.finish(sample, dataset)

    def _learn(self, sample: SampleCall, changed: bool) -> None:
        """From a sample that ran alone."""
        self._recent_calls.append(len(sample.calls or ()))
        scout, sample.scout = sample.scout, None
        if sample.calls and scout is not None:
            self._misses = 0 if scout.calls else self._misses + 1
            if self._misses == _MAX_MISSES:
                self._runner.warn(_NO_OVERLAP)
        if self.mode is Mode.TRIAL:
            self._trials -= 1
            if not changed:
                self.mode = Mode.OVERLAP
            elif not self._trials:
                self.mode = Mode.SERIAL

    def _free_fiber(self) -> Fiber:
        return self._idle.pop() if self._idle else Fiber(self._runner)

    def _drop_copies(self) -> None:
        for fiber in self._idle:
            fiber.dataset = fiber.watch = None
