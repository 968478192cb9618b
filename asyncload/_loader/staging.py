"""Pins batches and copies them to the device, on a thread and a stream of their own."""

import copy
import warnings
from collections.abc import Callable, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from asyncload._order.ranks import local_rank


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        mapped.update({key: map_leaves(function, entry) for key, entry in value.items()})
        return mapped
    if isinstance(value, tuple) and hasattr(value, "_fields") and not hasattr(value, "to"):
        return type(value)(*(map_leaves(function, entry) for entry in value))
    if type(value) is tuple or type(value) is list:
        return type(value)(map_leaves(function, entry) for entry in value)
    return function(value)


def own_gpu(current: int, rank: int | None, count: int) -> int:
    """The one that the script chose, else that of the local rank."""
    return current or (rank or 0) % count


class Stager:
    @classmethod
    def create(cls, pin: bool, device: torch.device | None) -> "Stager | None":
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
                torch.cuda.current_device(), local_rank(), torch.cuda.device_count()
            )
        if on_gpu:
            device = torch.device("cuda", self._gpu or 0)
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pin = pin or on_gpu  # only a copy from pinned memory overlaps with computing
        self._device = device
        self._thread = ThreadPoolExecutor(1, "asyncload-staging", self._choose_gpu)

    def _choose_gpu(self) -> None:
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)  # or pinning opens a context on GPU 0 in every rank

    def submit(self, open_batch: Callable[[], Any]) -> "Future[Any]":
        return self._thread.submit(self._stage, open_batch)

    def _stage(self, open_batch: Callable[[], Any]) -> tuple[Any, Any]:
        batch = open_batch()
        if self._pin:
            batch = map_leaves(lambda x: x.pin_memory() if hasattr(x, "pin_memory") else x, batch)
        if self._device is None:
            return batch, None
        if self._stream is None:
            return map_leaves(self._move_tensor, batch), None
        with torch.cuda.stream(self._stream):
            return map_leaves(self._move_tensor, batch), self._stream.record_event()

    def _move_tensor(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return leaf.to(self._device, non_blocking=self._stream is not None)

    def collect(self, staged: "Future[Any]") -> Any:
        """Make a staged batch safe to use on the caller's stream."""
        batch, copied = staged.result()
        if self._device is None:
            return batch
        stream = None if copied is None else torch.cuda.current_stream(self._device)
        if stream is not None:
            stream.wait_event(copied)

        def adopt(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                # An object's tensors cannot be found to mark, so it moves on the caller's stream.
                return leaf.to(self._device) if callable(getattr(leaf, "to", None)) else leaf
            if stream is not None:
                leaf.record_stream(stream)  # or its memory could be reused while still being read
            return leaf

        return map_leaves(adopt, batch)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
