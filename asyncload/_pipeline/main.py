"""The I/O process: builds the stages, and connects them to the training process."""

import asyncio
import contextlib
import gc
import os
import pickle
import signal
import socket
import time
import traceback
from typing import Any, NoReturn

import uvloop

from asyncload import _machine
from asyncload._errors import scrub, show
from asyncload._ipc import code_transfer
from asyncload._ipc.arena import Allocator, Arena
from asyncload._ipc.channel import Channel, Closed, wait
from asyncload._ipc.lifetime import ignore_group_signals, when_parent_exits, yield_to_trainer
from asyncload._ipc.mapping import keep_freed_memory
from asyncload._ipc.messages import Failure, Settings, Traits
from asyncload._pipeline.budget import Budget
from asyncload._pipeline.concurrency import Concurrency
from asyncload._pipeline.dispatch import Dispatcher
from asyncload._pipeline.fetcher import Fetcher
from asyncload._pipeline.link import Link
from asyncload._pipeline.pool import Pool
from asyncload._pipeline.reading import Reading
from asyncload._pipeline.scheduler import Scheduler
from asyncload._pipeline.services import Services
from asyncload._pipeline.sizing import Sizing
from asyncload._pipeline.work import Run
from asyncload._report.meter import Meter
from asyncload._storage.router import Storage

_MOST_READS = 2048
_OTHER_DESCRIPTORS = 64  # the loop's own, DNS, credentials


class Pipeline:
    def __init__(self, settings: Settings, sockets: list[socket.socket], arena: Arena) -> None:
        self.finished: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._trainer = Link(sockets[0], self._from_trainer, self._abandon)
        self._questions = Link(sockets[1], self._answer, lambda: None)
        self._warned: set[str] = set()
        self._shared: Any = None
        self._meter = meter = Meter()
        self._budget = Budget(settings.prefetch_bytes, _machine.memory(settings.local_ranks))
        sizing = Sizing(settings.num_workers, _machine.cpus(settings.local_ranks))

        reserved = _OTHER_DESCRIPTORS + sizing.most
        wanted = (settings.io_concurrency or _MOST_READS) * 9 // 8 + 16
        descriptors = _machine.raise_descriptor_limit(2 * (wanted + reserved))
        reserved += len(settings.cache_folders) * (10 + descriptors // 16)
        sockets_left = max(4, min(wanted, descriptors - reserved))
        spare = max(1, sockets_left // 10, sockets_left - (settings.io_concurrency or _MOST_READS))
        self._concurrency = Concurrency(
            settings.io_concurrency,
            sockets_left - spare,
            lambda: sum(_machine.thread_seconds() or [time.thread_time()]),
        )
        self._storage = storage = Storage(settings.storage_options, timeout=settings.timeout)
        storage.limit_connections(sockets_left)
        self._cache, decoded = self._open_cache(settings)
        # With decoded samples kept, a raw copy would only take their room.
        raw_cache = None if decoded else self._cache

        allocator = Allocator(arena)
        read = (raw_cache or storage).read
        self._fetcher = fetcher = Fetcher(read, storage.counters, self._concurrency, meter, spare)
        self._pool = pool = Pool(sockets[2], arena, sizing, settings.timeout)
        pool.listener = self
        reading = Reading(
            fetcher, allocator, self._budget, meter, self._cache, decoded, settings.cache_validate
        )
        services = Services(storage, raw_cache, fetcher, allocator, meter)
        dispatcher = Dispatcher(pool, allocator, self._budget, services, meter)
        stages = allocator, self._budget, reading, dispatcher, pool, meter
        self._scheduler = Scheduler(settings, self._trainer.send, self._warn, *stages)
        self.heard, self.lost, self.wake = dispatcher.heard, dispatcher.lost, self._scheduler.wake

    def _open_cache(self, settings: Settings) -> tuple[Any, Any]:
        if not settings.cache_folders:
            return None, None
        from asyncload._cache.decoded import DecodedCache
        from asyncload._cache.reader import CachedStorage
        from asyncload._cache.store import Cache

        loop = asyncio.get_running_loop()

        def warn(text: str) -> None:
            loop.call_soon_threadsafe(self._warn, text)

        cache = Cache(settings.cache_folders, settings.cache_size, warn)
        cached = CachedStorage(self._storage, cache, validate=settings.cache_validate, warn=warn)
        if settings.reads_itself:  # it asks only for what it knows to be remote
            cached.cover_everything()
        label = settings.cache_decoded
        return cached, None if label is None else DecodedCache(cache, label, "", warn)

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._trainer.send(("warn", text))

    def loaded(self, generation: int, traits: Traits) -> None:
        self._trainer.send(("loaded", generation, traits.size))

    def broken(self, failure: Failure, generation: int | None = None) -> None:
        self._trainer.send(("broken", failure, generation))

    def _from_trainer(self, kind: str, *args: Any) -> None:
        scheduler, fds = self._scheduler, self._trainer.channel.fds
        if kind == "taken":
            run, step, self._pool.sizing.starved, offsets = args
            scheduler.taken(run, step)
            scheduler.release(offsets)
        elif kind == "waiting":
            self._pool.sizing.starved = True
        elif kind == "release":
            scheduler.release(*args)
        elif kind == "feed":
            scheduler.feed(*args)
        elif kind == "runs":
            scheduler.set_runs([self._run(*run) for run in args[0]])
        elif kind == "tables":
            (scheduler.table, self._shared), _ = code_transfer.load(fds.popleft())
        elif kind == "code":
            generation, seed, context = args
            self._pool.load(generation, seed, context, None if self._pool.inline else fds.popleft())
        elif kind == "close" and not self.finished.done():
            self.finished.set_result(args[0])
        scheduler.wake()

    def _run(self, number: int, seed: int, epoch: int, plan: Any, first: int) -> Run:
        if number in self._scheduler.runs:
            return self._scheduler.runs[number]
        if plan is not None:
            plan.bind(self._shared)
        return Run(number, seed, epoch, plan, first)

    def _answer(self, token: int, question: str) -> None:
        answers = {"stats": self._stats, "trace": self._meter.trace, "status": self._status}
        self._questions.send((token, answers[question]()))

    def _stats(self) -> dict[str, Any]:
        pool, figures = self._pool, self._meter.figures()
        if not self._cache:
            figures["cache_misses"] = 0
        return figures | {
            **vars(self._storage.counters),
            "workers": pool.sizing.wanted,
            "worker_use": self._meter.worker_use(pool.started_at, max(1, pool.sizing.wanted)),
            "worker_restarts": pool.restarts,
            "io_concurrency": self._concurrency.limit,
            "prefetch_bytes": self._budget.limit,
            "held_bytes": self._budget.held,
        }

    def _status(self) -> str:
        """What the oldest batch is waiting for."""
        batch = next(iter(self._scheduler.batches.values()), None)
        if not self._pool.workers:
            return "the workers to start and import your code"
        unread = [s for s in batch.samples if s.missing and not s.failure] if batch else []
        oldest = self._fetcher.oldest()
        if unread:
            sample = unread[0]
            url = next(s[0] for s, got in zip(sample.spans, sample.inputs, strict=True) if not got)
            return f"storage: {len(unread)} samples are unread, among them {show(url)}"
        for worker in self._pool.workers:
            number, slot, _ = self._pool.mark(worker)
            if (held := worker.tasks.get(number)) and not worker.requests:
                if slot < 0:
                    return "a worker that is collating a batch"
                sample = held.samples[slot]
                return f"decode of item {sample.index} {show(sample.url or '')}".rstrip()
        return f"storage: {show(oldest[0])}" if oldest else "the workers"

    def _abandon(self) -> None:
        if not self.finished.done():
            self.finished.set_result(1.0)

    async def close(self, seconds: float) -> None:
        self._scheduler.set_runs([])
        self._pool.close()
        if self._cache:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._cache.close(seconds), seconds + 0.2)

    def crashed(self, loop: Any, context: dict[str, Any]) -> None:
        """State may be torn after a bug in a callback, and a hang is worse than an error."""
        error = context.get("exception")
        if error is None or "transport" in context or "protocol" in context:
            return  # a backend's connection, whose reader sees the failure
        if "future" in context and not _raised_by_us(error):
            return  # a library's background task
        text = scrub("".join(traceback.format_exception(error)))
        self.broken(Failure("the I/O process", scrub(repr(error)), trace=text))


def _raised_by_us(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__package__") == __package__ for frame, _ in frames)


def _first_message(sock: socket.socket) -> Settings:
    """The settings come alone on their socket: no question is asked before we answer them."""
    channel = Channel(sock)
    while not (messages := channel.receive()):
        wait([channel], None)
    channel.send(("started", True))
    settings: Settings = pickle.loads(messages[0][0])
    return settings


async def _serve(sockets: list[socket.socket], arena: Arena) -> None:
    try:
        pipeline = Pipeline(_first_message(sockets[1]), sockets, arena)
    except Closed:
        return
    except Exception as error:
        Channel(sockets[0]).send(
            ("broken", Failure.of(error, stage="starting the I/O process"), None)
        )
        return
    asyncio.get_running_loop().set_exception_handler(pipeline.crashed)
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)  # the hot path makes many objects and no cycles
    await pipeline.close(await pipeline.finished)


def main(trainer: int, nursery: int, arena_fd: int, *socket_fds: int) -> NoReturn:
    ignore_group_signals()
    keep_freed_memory()
    yield_to_trainer()

    def end(delay: float, status: int = 0) -> NoReturn:
        time.sleep(delay)
        if nursery and os.getppid() != trainer:  # else the trainer sees to it
            with contextlib.suppress(OSError):
                os.killpg(nursery, signal.SIGKILL)
        os._exit(status)  # no thread is joined: one may be stuck in a dead mount

    when_parent_exits(trainer, lambda: end(2))
    arena = Arena(arena_fd)
    os.close(arena_fd)
    try:
        sockets = [socket.socket(fileno=fd) for fd in socket_fds]
        uvloop.new_event_loop().run_until_complete(_serve(sockets, arena))
    except BaseException:
        traceback.print_exc()
        end(0, 1)
    end(0 if os.getppid() == trainer else 0.3)
