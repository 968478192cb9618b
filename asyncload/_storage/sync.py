"""Storage for callers that are not coroutines."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import aiofiles
import aiofiles.os
import uvloop

from asyncload._errors import AsyncloadError, show
from asyncload._storage.base import Read, is_local, path_of
from asyncload._storage.router import Storage

T = TypeVar("T")
Options = Mapping[str, Any] | None


def run(fn: Callable[[Storage], Awaitable[T]], options: Options, timeout: float = 300) -> T:
    """`await fn(storage)` on a private thread and loop, so it works inside a running loop."""
    results: list[T] = []
    errors: list[BaseException] = []
    interrupted, finished = threading.Event(), threading.Event()
    cancel: list[Callable[[], object]] = []

    async def main() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        cancel.append(lambda: loop.call_soon_threadsafe(task.cancel))
        storage = Storage(options, timeout=timeout)
        try:
            if not interrupted.is_set():
                results.append(await fn(storage))
        finally:
            others = asyncio.all_tasks() - {task}
            for other in others:
                other.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await storage.close()

    def work() -> None:
        try:
            with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
                runner.run(main())
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    thread = threading.Thread(target=work, name="asyncload-sync", daemon=True)
    try:
        thread.start()
        while not finished.wait(0.2):  # a signal that lands on another thread wakes nobody
            pass
    except BaseException:
        interrupted.set()
        with contextlib.suppress(RuntimeError, IndexError):  # finished, or not begun
            cancel[0]()
        if thread.is_alive():
            thread.join(1)
        raise
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


def read_bytes(url: str | os.PathLike[str], options: Options = None) -> bytes:
    read = Read(os.fspath(url))
    run(lambda storage: storage.read(read), options)
    assert read.buffer is not None
    return bytes(read.buffer.view)


def write_bytes(url: str | os.PathLike[str], data: bytes, options: Options = None) -> None:
    """Write a file at any URL or path. A local one is replaced whole or not at all."""
    url = os.fspath(url)
    if is_local(url):
        try:
            return run(lambda _: _replace(os.path.realpath(path_of(url)), data), None)
        except OSError as error:
            raise AsyncloadError(f"cannot write {show(url)}: {error.strerror}") from error
    from asyncload._storage.fsspec_backend import write

    return run(lambda _: write(url, data, dict(options or {})), None)


async def _replace(path: str, data: bytes) -> None:
    folder = os.path.dirname(path)
    await aiofiles.os.makedirs(folder, exist_ok=True)
    staged = os.path.join(folder, f".asyncload-{os.urandom(8).hex()}")
    try:
        async with aiofiles.open(staged, "xb") as file:
            await file.write(data)
            await file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())
        await aiofiles.os.replace(staged, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(staged)
