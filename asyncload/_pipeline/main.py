"""The I/O process: a shell that feeds events to the scheduler and carries out its commands."""

import asyncio
import contextlib
import gc
import operator
import os
import signal
import socket
import time
import traceback
from typing import Any, NamedTuple, NoReturn

import uvloop

from asyncload import _machine
from asyncload._cache.checks import MAX_REQUESTS, Checks
from asyncload._errors import show
from asyncload._ipc import code_transfer, protocol
from asyncload._ipc.arena import Allocator, Arena, keep_freed_memory
from asyncload._ipc.channel import Channel
from asyncload._ipc.lifetime import ignore_group_signals, when_parent_exits, yield_to_trainer
from asyncload._ipc.protocol import Failure, Settings
from asyncload._pipeline import commands
from asyncload._pipeline.commands import Tables
from asyncload._pipeline.fetcher import Concurrency, Fetcher
from asyncload._pipeline.pool import Link, Turns, WorkerPool
from asyncload._pipeline.read_service import Caches, Checker, ReadService
from asyncload._pipeline.scheduler import Scheduler
from asyncload._pipeline.sizing import Budget, Period, Sizing
from asyncload._report.meter import Meter
from asyncload._storage.router import Storage

_MAX_READS = 2048  # in flight; one process has no CPU for more
_PERIOD = 0.1  # seconds between corrections of the settings, or one round trip if that is longer
_FINALIZER_SECONDS = 1.0  # at a close, for the workers of `wrap` to exit by themselves
_OTHER_DESCRIPTORS = 64  # the loop's own, DNS, credentials


class Sockets(NamedTuple):
    trainer: socket.socket
    questions: socket.socket
    fork_server: socket.socket


class Shell:
    """Owns the sockets, processes and timers. What to do with them is the scheduler's decision."""

    def __init__(self, settings: Settings, tables: Tables, sockets: Sockets, arena: Arena) -> None:
        self._loop = asyncio.get_running_loop()
        self._finished: asyncio.Future[float] = self._loop.create_future()
        self._turns = turns = Turns(self._turn)
        self._has_share = False
        self._totals = 0.0, 0, 0  # as in `Period`, when the last one ended
        self._check_seconds = 0.0  # likewise
        self._warned: set[str] = set()
        self._trainer = self._relay = self._link_to_trainer(sockets.trainer)
        self._questions = Link(sockets.questions, turns, self._answer, lambda: None)

        memory = min(_machine.memory(settings.local_ranks), settings.trainer_memory)
        if settings.on_actor:  # others may share its machine, each in proportion to its cores
            memory = min(memory, _machine.memory() * (settings.num_workers or 1) / _machine.cpus())
        self._budget = Budget(settings.prefetch_bytes, int(memory))
        self._sizing = sizing = Sizing(settings.num_workers, _machine.cpus(settings.local_ranks))
        self._meter = meter = Meter(lambda: sizing.wanted)
        allocator = Allocator(arena)
        self._scheduler = Scheduler(settings, tables, allocator, self._budget, sizing, meter)
        self._pool = WorkerPool(
            sockets.fork_server,
            arena,
            self._scheduler,
            sizing,
            settings.timeout,
            self._tell_trainer,
            turns,
        )

        self._storage = storage = Storage(settings.storage_options, timeout=settings.timeout)
        connections, for_hedges = _share_descriptors(settings, sizing.most)
        storage.limit_connections(connections)
        self._caches = caches = self._open_caches(settings)
        read = caches.files.read if caches and not caches.decoded else storage.read
        concurrency = Concurrency(settings.io_concurrency, connections - for_hedges)
        self._fetcher = Fetcher(read, storage.counters, concurrency, meter, for_hedges)
        most_checks = min(settings.io_concurrency or MAX_REQUESTS, MAX_REQUESTS, connections // 2)
        self._checker = Checker(
            storage,
            caches.files.checks if caches else Checks(storage, None, self._warn, cached=False),
            Concurrency(most_checks, most_checks),
            turns.wake,
            validate=bool(settings.cache_validate),
        )
        self._reads = ReadService(
            storage, caches, self._fetcher, self._checker, allocator, meter, turns.wake
        )

    async def serve(self) -> None:
        """Run until the trainer says to stop, or goes away."""
        self._loop.set_exception_handler(self._crashed)
        seconds = await self._finished
        self._scheduler.want(protocol.Want([]))
        retired, deadline = asyncio.Event(), time.monotonic() + seconds
        if self._scheduler.scouting and seconds > 1:  # not after Ctrl-C, or the trainer's death
            self._pool.retire(retired.set)
        else:
            self._pool.close()
            retired.set()
        self._turn()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(retired.wait(), min(seconds, _FINALIZER_SECONDS))
        self._pool.close()
        if self._caches:
            seconds = max(0.0, deadline - time.monotonic())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._caches.files.close(seconds), seconds + 0.2)

    # The loop: events, then one turn.

    def _turn(self) -> None:
        now, reads, pool = time.monotonic(), self._reads, self._pool
        if events := reads.take_events():
            self._scheduler.from_reads(events, now)
        for command in self._scheduler.advance(reads.status(), now):
            match command:
                case commands.TellWorker():
                    pool.send(command.slot, command.message)
                case commands.StartReads():
                    reads.submit(command.requests)
                case commands.AdvanceAgain():
                    self._turns.wake()
                case commands.PaceReads():
                    reads.pace(command)
                case commands.TellTrainer():
                    self._tell_trainer(command.message)
                case commands.StartQuery():
                    reads.query(command.key, command.call)
                case commands.AddAccount():
                    self._storage.add_account(*command)
                case commands.ForgetVersions():
                    reads.forget_versions(command)
                case commands.CancelReads():
                    reads.cancel(command.keys)
                case commands.ReleaseClaims():
                    reads.release_claims(command.claims)
                case _:
                    protocol.unexpected(command)
        reads.start_queued()
        self._correct(now)
        if self._has_share:
            pool.resize()

    def _link_to_trainer(self, sock: socket.socket) -> Link:
        return Link(sock, self._turns, self._from_trainer, lambda: self._finish(1.0))

    def _from_trainer(self, message: protocol.Message) -> None:
        if self._finished.done():  # `Shutdown` has overtaken it, and its run is dropped
            return
        scheduler = self._scheduler
        match message:
            case protocol.Taken():
                scheduler.taken(message, time.monotonic())
            case protocol.Release():
                scheduler.release(message)
            case protocol.Deal():
                scheduler.deal(message)
            case protocol.Waiting():
                scheduler.trainer_waiting()
            case protocol.Feed():
                scheduler.feed(message)
            case protocol.Want():
                scheduler.want(message)
            case protocol.Begin():
                scheduler.begin(message)
            case protocol.Recall():
                scheduler.recall(message)
            case protocol.Errand():
                scheduler.errand(message)
            case protocol.ErrandDone():
                scheduler.errand_done(message, time.monotonic())
            case protocol.Borrow():
                scheduler.borrow(message)
            case protocol.EndLoan():
                scheduler.end_loan(message)
            case protocol.UseRelay():
                sock = socket.socket(fileno=self._trainer.channel.fds.popleft())
                self._relay = self._link_to_trainer(sock)
            case protocol.Share():
                self._has_share = True
                for part in (self._budget, self._sizing, self._fetcher.concurrency, self._meter):
                    part.set_share(message)
            case protocol.LoadCode():
                self._pool.load(message, self._trainer.channel.fds.popleft())
            case protocol.SetEpoch():
                scheduler.set_epoch(message)
            case protocol.Retire():
                self._pool.retire(self._report_retired)
            case protocol.Shutdown():
                self._finish(message.seconds)
            case _:
                protocol.unexpected(message)
        self._turns.wake()

    def _tell_trainer(self, message: protocol.ToTrainer) -> None:
        if isinstance(message, protocol.Warn):
            if message.text in self._warned:
                return
            self._warned.add(message.text)
        (self._relay if isinstance(message, protocol.Errand) else self._trainer).send(message)

    def _warn(self, text: str) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._tell_trainer, protocol.Warn(text))

    def _report_retired(self) -> None:
        self._trainer.send(protocol.Retired(max(self._sizing.wanted, self._sizing.would_help)))

    def _correct(self, now: float) -> None:
        """At the end of a period, correct the settings, and tell the trainer of this one's load.

        It asks for steps to fill half its budget. The rest is for batches that wait their turn.
        """
        sizing, budget, reads = self._sizing, self._budget, self._fetcher.concurrency
        if not (use := self._meter.recent_use(now, max(_PERIOD, reads.latency))):
            return
        handshakes = self._storage.counters.handshake_seconds
        totals = handshakes, self._scheduler.ledger.samples_read, reads.reads
        before, self._totals = self._totals, totals
        period = Period(use.io * use.seconds, *map(operator.sub, totals, before))
        checked, self._check_seconds = self._check_seconds, self._checker.checks.seconds
        if checked != self._check_seconds and not self._caches:
            return  # with no cache, checks are one burst as a pass begins, and no reason to grow
        sizing.correct(period, reads.best, budget)
        reads.want(sizing.reads)
        if period.samples or use.workers:
            wanted = min(budget.samples_in(), max(2 * reads.limit, budget.samples_in() // 2))
            steps = wanted // budget.batch_size
            self._trainer.send(protocol.Usage(use.io, use.workers, sizing.costs, steps))

    def _finish(self, seconds: float) -> None:
        if not self._finished.done():
            self._finished.set_result(seconds)

    def _crashed(self, loop: Any, context: dict[str, Any]) -> None:
        """Report a bug in a callback. State may be torn, and a hang is worse than an error."""
        error = context.get("exception")
        if error is None or "transport" in context or "protocol" in context:
            return  # a backend's connection, whose reader sees the failure
        if "future" in context and not _raised_by_us(error):
            return  # a library's background task
        self._tell_trainer(protocol.Broken(Failure.of(error, stage="the I/O process")))

    def _open_caches(self, settings: Settings) -> Caches | None:
        if not settings.cache_folders:
            return None
        from asyncload._cache.decoded import DecodedCache
        from asyncload._cache.reader import CachedStorage
        from asyncload._cache.store import Cache

        warn, validate = self._warn, bool(settings.cache_validate)
        cache = Cache(settings.cache_folders, settings.cache_size, warn)
        files = CachedStorage(self._storage, cache, validate=validate, warn=warn)
        if settings.reads_on_demand:  # workers ask only for what they know to be remote
            files.cover_everything()
        label = settings.cache_decoded
        decoded = None if label is None else DecodedCache(cache, label, "", warn)
        return Caches(files, decoded, validate)

    # Questions.

    def _answer(self, question: protocol.Message) -> None:
        if not isinstance(question, protocol.Question):
            protocol.unexpected(question)
        answers = {"stats": self._stats, "trace": self._meter.trace, "status": self._status}
        self._questions.send(protocol.Answer(question.token, answers[question.topic]()))

    def _stats(self) -> dict[str, Any]:
        self._meter.check_seconds = self._checker.checks.seconds
        figures = self._meter.figures()
        if not self._caches:
            figures["cache_misses"] = 0
        scouting = self._scheduler.scouting
        missed = scouting and scouting.no_scouts and scouting.reads_remotely
        figures["no_scouts"] = [scouting.no_scouts] if scouting and missed else []
        return figures | {
            "requests": self._storage.counters.requests + self._meter.local_reads,
            "retries": self._storage.counters.retries,
            "throttled": self._storage.counters.throttled,
            "bytes_decoded": self._budget.ever_decoded,
            "unchecked_batches": self._scheduler.unchecked(),
            "io_processes": 1,
            "workers": self._sizing.wanted,
            "worker_restarts": self._pool.restarts,
            "io_concurrency": self._fetcher.concurrency.limit,
            "prefetch_bytes": self._budget.limit,
            "held_bytes": self._budget.held,
        }

    def _status(self) -> str:
        """What the oldest batch is waiting for."""
        unread = self._scheduler.unread()
        if unread and (url := self._reads.missing_url(unread[0])):
            return f"storage: {len(unread)} samples are unread, among them {show(url)}"
        if work := self._pool.describe_work() or self._scheduler.describe_errand():
            return work
        url = self._fetcher.oldest_url() or self._checker.fetcher.oldest_url()
        return f"storage: {show(url)}" if url else "the workers"


def _share_descriptors(settings: Settings, workers: int) -> tuple[int, int]:
    """How many connections the limit on descriptors allows, and how many of those are to hedge."""
    reads = settings.io_concurrency or _MAX_READS
    reserved, wanted = _OTHER_DESCRIPTORS + workers, reads * 9 // 8 + 16
    descriptors = _machine.raise_descriptor_limit(2 * (wanted + reserved))
    reserved += len(settings.cache_folders) * (10 + descriptors // 16)
    connections = max(4, min(wanted, descriptors - reserved))
    return connections, max(1, connections // 10, connections - reads)


def _raised_by_us(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__package__") == __package__ for frame, _ in frames)


async def _serve(settings_fd: int, tables_fd: int, sockets: Sockets, arena: Arena) -> None:
    try:
        settings, tables = (
            code_transfer.load(settings_fd).value,
            code_transfer.load(tables_fd).value,
        )
        shell = Shell(settings, tables, sockets, arena)
    except Exception as error:
        failure = Failure.of(error, stage="starting the I/O process")
        Channel(sockets.trainer).send(protocol.Broken(failure))
        return
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)  # the hot path makes many objects and no cycles
    await shell.serve()


def main(
    parent: int, fork_server: int, arena_fd: int, settings_fd: int, tables_fd: int, *fds: int
) -> NoReturn:
    """Takes two process ids, three files, and the descriptors of `Sockets`."""
    ignore_group_signals()
    keep_freed_memory()
    yield_to_trainer()

    def end(delay: float, status: int = 0) -> NoReturn:
        time.sleep(delay)
        if fork_server and os.getppid() != parent:  # else the trainer sees to it
            with contextlib.suppress(OSError):
                os.killpg(fork_server, signal.SIGKILL)
        os._exit(status)  # no thread is joined: one may be stuck in a dead mount

    when_parent_exits(parent, lambda: end(2))
    arena = Arena(arena_fd)
    os.close(arena_fd)
    try:
        sockets = Sockets(*(socket.socket(fileno=fd) for fd in fds))
        uvloop.new_event_loop().run_until_complete(_serve(settings_fd, tables_fd, sockets, arena))
    except BaseException:
        traceback.print_exc()
        end(0, 1)
    end(0 if os.getppid() == parent else 0.3)
