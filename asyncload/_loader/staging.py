"""Pins batches and copies them to the device, on a thread and a stream of their own."""

import array
import contextlib
import copy
import dataclasses
import queue
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import torch

from asyncload._errors import AsyncloadError
from asyncload._ipc.channel import acquire
from asyncload._order.ranks import local_rank

_COPY_WAIT = 5.0  # seconds for which a close or a fork waits for the copy in progress
_FLAT = (bytearray, array.array)  # sequences that cannot hold a tensor

_stagers: "weakref.WeakSet[Stager]" = weakref.WeakSet()


def map_leaves(function: Callable[[Any], Any], value: Any, method: str) -> Any:
    """Rebuild nested containers around `function(leaf)`, keeping their types.

    Whatever has its own `method`, such as `to` or `pin_memory`, is a leaf.
    """

    def mapped(entry: Any) -> Any:
        return map_leaves(function, entry, method)

    if callable(getattr(type(value), method, None)) or isinstance(value, _FLAT):
        return function(value)
    if isinstance(value, MutableMapping | MutableSequence):
        twin: Any = copy.copy(value)
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            twin[key] = mapped(entry)
        return twin
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):  # it may be frozen, so go past its `__setattr__`
                object.__setattr__(twin, field.name, mapped(getattr(value, field.name)))
        return twin
    if isinstance(value, Mapping):
        return _rebuild(type(value), {key: mapped(entry) for key, entry in value.items()})
    if isinstance(value, tuple):
        return _rebuild(getattr(value, "_make", type(value)), tuple(map(mapped, value)))
    return function(value)


def _rebuild(make: Callable[[Any], Any], plain: Any) -> Any:
    """A container with a constructor of its own becomes a plain one, as it does in torch."""
    try:
        return make(plain)
    except TypeError:
        return plain


def _pin(leaf: Any) -> Any:
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf


def _can_record(leaf: Any) -> bool:
    """Whether `record_stream` takes it. Anything else is moved on the caller's stream."""
    return isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested


def own_gpu(current: int, rank: int | None, count: int) -> int:
    """The one that the script chose, else that of the local rank."""
    return current or (rank or 0) % count


def _rank_for_gpu() -> int | None:
    """The local rank, except in a Ray actor. Ray Train sets the GPU, which workers may share."""
    ray = sys.modules.get("ray")
    in_actor = ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()
    return None if in_actor else local_rank()


class Stager:
    """`submit` starts on a batch, and `collect` finishes it on the training thread."""

    @classmethod
    def create(cls, pin: bool, device: torch.device | None) -> "Stager | None":
        """`None` if there is nothing to do."""
        if device is not None and device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device={str(device)!r} was asked for, but CUDA is not available")
        if pin and not torch.cuda.is_available():
            warnings.warn("pin_memory is skipped, as CUDA is not available", stacklevel=2)
            pin = False
        return cls(pin, device) if pin or (device is not None and device.type != "cpu") else None

    def __init__(self, pin: bool, device: torch.device | None) -> None:
        self._gpu: int | None = None
        self._stream: Any = None
        on_gpu = device is not None and device.type == "cuda"
        if on_gpu and device is not None and device.index is not None:
            self._gpu = device.index
        elif pin or on_gpu:
            self._gpu = own_gpu(
                torch.cuda.current_device(), _rank_for_gpu(), torch.cuda.device_count()
            )
        if on_gpu:
            device = torch.device("cuda", self._gpu or 0)
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pin = pin or on_gpu  # only a copy from pinned memory overlaps with computing
        self._device = device
        torch.get_num_threads()  # settles the caller's count, which would else follow our thread's
        # Not an executor: its locks are not reentrant, and a signal handler may call `close`.
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._queue, self._closed = queue.SimpleQueue(), False
        self._thread = threading.Thread(target=self._serve, name="asyncload-staging", daemon=True)
        self.at_work = threading.RLock()  # the thread holds it whenever it may hold any other lock
        _stagers.add(self)

    def submit(self, open_batch: Callable[[], Any]) -> "Future[Any]":
        if self._thread.ident is None:
            self._thread.start()
        self._queue.put((staged := Future[Any](), open_batch))
        return staged

    def _serve(self) -> None:
        with self.at_work:
            torch.set_num_threads(1)  # or each copy would take every core from training
        while (job := self._queue.get()) and not self._closed:
            with self.at_work:
                try:
                    if self._gpu is not None:  # or pinning opens a context on GPU 0 in every rank
                        torch.cuda.set_device(self._gpu)
                    job[0].set_result(self._stage(job[1]))
                except BaseException as error:
                    job[0].set_exception(error)
                del job  # it holds the batch's lease

    def _stage(self, open_batch: Callable[[], Any]) -> tuple[Any, Any]:
        batch = open_batch()
        if self._pin:
            batch = map_leaves(_pin, batch, "pin_memory")
        if self._stream is None:  # `collect` moves it: a second thread on MPS can end the process
            return batch, None
        with torch.cuda.stream(self._stream):
            return map_leaves(self._move_tensor, batch, "to"), self._stream.record_event()

    def _move_tensor(self, leaf: Any) -> Any:
        if not _can_record(leaf):
            return leaf
        return leaf.to(self._device, non_blocking=True)

    def collect(self, staged: "Future[Any]") -> Any:
        """Make a staged batch safe to use on the caller's stream."""
        while not futures.wait([staged], 0.25).done:
            if self._closed:
                raise AsyncloadError("the dataset was closed while a batch was awaited")
        batch, copied = staged.result()
        if self._device is None:
            return batch
        stream = None if copied is None else torch.cuda.current_stream(self._device)
        if stream is not None:
            stream.wait_event(copied)

        def adopt(leaf: Any) -> Any:
            if stream is None or not _can_record(leaf):
                return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf
            leaf.record_stream(stream)  # or its memory could be reused while still being read
            return leaf

        return map_leaves(adopt, batch, "to")

    def close(self) -> None:
        self._closed = True
        self._queue.put(None)
        # A finalizer may run on any thread.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_COPY_WAIT)


@contextlib.contextmanager
def staging_paused() -> Iterator[None]:
    """Keep the staging threads of all datasets between batches, so that this process can fork.

    Staging a batch takes torch's locks, and runs the user's `__setstate__` and `pin_memory`, which
    may take theirs. In a fork, a lock that another thread held is never released.
    """
    with contextlib.ExitStack() as stack:
        for stager in list(_stagers):
            if acquire(stager.at_work, _COPY_WAIT):
                stack.callback(stager.at_work.release)
        yield
