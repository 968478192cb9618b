"""Runs the tasks that the I/O process sends, and writes their results to shared memory."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from asyncload._ipc import protocol
from asyncload._ipc.arena import WHOLE_TASK
from asyncload._ipc.protocol import CollateTask, DecodeTask, Failure, TaskTimes, Written
from asyncload._ipc.serialization import Packer, unpack
from asyncload._machine import thread_seconds
from asyncload._order.generators import HeldGenerators
from asyncload._workers import seeding
from asyncload._workers.collate import default_collate, deferred_collate, without_torch
from asyncload._workers.import_hook import ImportHook
from asyncload._workers.io_client import IOClient
from asyncload._workers.positions import unshare_positions
from asyncload._workers.producer import WorkerConfig

# Gives a batch's samples, untouched by any earlier attempt to collate them.
Samples = Callable[[], list[Any]]

_FLUSH_EVERY = 0.001  # seconds; each write wakes the I/O process
_RECEIVE_EVERY = 0.02  # seconds, while there is a backlog of replies to work on
_PROBE_EVERY = 0.02  # asking the kernel costs too much to do for each quick task
_SLOW = 0.002  # seconds; a quicker task is not worth a second probe
_TORCH_WORKER = "torch.utils.data._utils.worker"


class Timing:
    """Where a worker's time goes, which sizes the pool and the tasks.

    It counts from `begin` to `pause`, less the time spent waiting for the I/O process.
    """

    def __init__(self, client: IOClient) -> None:
        self._client = client
        self._busy = self._blocked = self._queued = self._writing = 0.0
        self._began = self._probed = 0.0
        self._probe: tuple[float, float] | None = None

    def begin(self) -> None:
        """A recent probe is kept, so that slow work is measured even right after a quick task."""
        self._began = self._now()
        if (now := time.monotonic()) - self._probed > _PROBE_EVERY:
            self._probed, self._probe = now, thread_seconds()

    def pause(self) -> None:
        now, old = self._now(), self._probe
        self._began, busy = now, max(0.0, now - self._began)
        self._busy += busy
        if old and busy > _SLOW and (new := thread_seconds()):
            queued = min(busy, new[1] - old[1])
            self._queued += queued
            self._blocked += max(0.0, busy - queued - (new[0] - old[0]))
            self._probe, self._probed = new, 0.0  # slow work is worth probing every time

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        began = self._now()
        yield
        self._writing += self._now() - began

    def take(self) -> TaskTimes:
        """The times since the last call."""
        self.pause()
        busy, blocked = self._busy, self._blocked
        decoding = max(0.0, busy - self._writing) * (1 - self._queued / busy) if busy else 0.0
        self._busy = self._blocked = self._queued = self._writing = 0.0
        return TaskTimes(busy, blocked, decoding)

    def _now(self) -> float:
        return time.monotonic() - self._client.waited


# What `torch.utils.data.get_worker_info()` says in a worker, whenever torch is imported.
_fields: dict[str, Any] = {}  # empty outside a worker
_info: Any = None
_hidden = False


def describe(worker_id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Make this process a worker in torch's eyes, with `seed` as its `torch.initial_seed()`."""
    _fields.update(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)
    if module := sys.modules.get(_TORCH_WORKER):
        _tell(module)
    else:
        ImportHook([_TORCH_WORKER], _tell).install()


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Hide from torch that this is a worker, or it collates into `/dev/shm`, which may be tiny."""
    _hide(True)
    try:
        yield
    finally:
        _hide(False)


def _tell(module: Any) -> None:
    global _info
    sys.modules["torch"].default_generator.manual_seed(_fields["seed"])
    _info = module.WorkerInfo(**_fields)
    _hide(_hidden)


def _hide(hide: bool) -> None:
    global _hidden
    _hidden = hide
    if _info is not None:
        vars(sys.modules[_TORCH_WORKER])["_worker_info"] = None if hide else _info


def load(config: WorkerConfig, client: IOClient) -> protocol.ProducerInfo:
    """Load the producer, in the process that the workers will be forked from."""
    client.settings = config.settings
    config.producer.load(client)
    return protocol.ProducerInfo(default_collate=config.collate_fn is None)


def _check_no_key_is_dropped(column: Sequence[Any], path: str = "") -> None:
    """Refuse dicts with keys that the first lacks, which torch's collation would leave out."""
    first = column[0]
    if isinstance(first, dict) and all(isinstance(sample, dict) for sample in column):
        if extra := [key for sample in column for key in sample if key not in first]:
            raise KeyError(f"only some samples have sample{path}[{extra[0]!r}]")
        for key, value in first.items():
            if isinstance(value, dict | tuple):
                _check_no_key_is_dropped([s.get(key) for s in column], f"{path}[{key!r}]")
    elif isinstance(first, tuple) and all(isinstance(sample, tuple) for sample in column):
        for at, parts in enumerate(zip(*column, strict=False)):
            _check_no_key_is_dropped(parts, f"{path}[{at}]")


class Worker:
    """The loop of a worker process. With `num_workers=0` the trainer calls `catch_up` itself."""

    def __init__(self, config: WorkerConfig, client: IOClient) -> None:
        self._config = config
        self._producer = config.producer
        self._client = client
        self._class_numbers = {id(value): number for number, value in enumerate(client.classes)}
        self._running: dict[int, DecodeTask] = {}  # those that the producer has yet to finish
        self._timing = Timing(client)
        self._wraps = self._producer.reads_on_demand
        self._generator_checks = 0  # batches after which to look for a generator that is shared
        self._quit = False
        self._default_collate = (
            default_collate if config.process.collate_types else deferred_collate
        )

    def start(self, worker_id: int, num_workers: int, seed: int) -> None:
        """Set up as a DataLoader's worker would, and say that we are ready."""
        config, inline = self._config, self._client.inline
        self._describe(worker_id, num_workers, seed)
        if not inline:
            unshare_positions()
        self._producer.start(self._client)
        if config.worker_init_fn and not inline:
            config.worker_init_fn(worker_id)
        code = self._producer.user_code() | {"collate_fn": config.collate_fn}
        self._held = HeldGenerators(code, libraries_only=self._wraps)
        if self._wraps and num_workers > 1 and not config.worker_init_fn:
            self._generator_checks = 2
        self._client.beat()
        self._client.post(protocol.Ready())
        self._client.flush()

    def start_scout(self, num_workers: int, seed: int) -> None:
        """Set up as the first worker would, in a sandbox."""
        init = self._config.worker_init_fn
        self._describe(0, num_workers, seed)
        self._producer.start_scout(self._client, init and functools.partial(init, 0))
        self._held, self._has_scouted = HeldGenerators({}), False
        self._client.channel.send(protocol.Ready())

    def _describe(self, worker_id: int, num_workers: int, seed: int) -> None:
        # As in torch, the workers' seeds count up from one base, and fit a signed 64-bit integer.
        own = (seeding.seed_sample(seed, 0, 0, seeding.START) >> 2) + worker_id
        seeding.seed_sample(seed, 0, worker_id, seeding.START)
        if not self._client.inline:
            describe(worker_id, num_workers, own, self._producer.dataset)

    def serve(self) -> None:
        """Work until told to quit, or until the channel closes, which raises `Closed`."""
        with seeding.holding(self._held):
            while not self._quit:
                self._client.receive(block=not self._client.inbox)
                self._handle_all()

    def catch_up(self) -> None:
        """Handle all that has arrived, and leave the user's generators as they were."""
        self._client.receive()
        with seeding.holding(self._held):
            self._handle_all()

    def _handle_all(self) -> None:
        client = self._client
        if not client.inbox:
            return
        flushed, received = 0.0, time.monotonic()
        self._timing.begin()
        while client.inbox and not self._quit:
            message = client.inbox.popleft()
            self._handle(message)
            client.beat()
            now = time.monotonic()
            if client.urgent and now - flushed > _FLUSH_EVERY:
                flushed = now
                client.flush()
            # Only after a reply, or tasks that never wait could keep replies waiting for ever.
            replied = type(message) is protocol.Reply
            if replied and not client.inline and now - received > _RECEIVE_EVERY:
                received = now
                client.receive()
            elif self._wraps and client.inbox:  # a `Quit` may have come, and goes first
                client.receive()
            elif not client.inbox:  # the trainer comes back only if the channel is readable
                client.gather()
        self._timing.pause()
        client.flush()

    def _handle(self, message: protocol.Message) -> None:
        match message:
            case protocol.Reply():
                self._client.deliver(message)
            case DecodeTask():
                self._running[message.id] = message
                self._client.task, self._client.run = message.id, message.run
                self._producer.run(message, functools.partial(self._finish, message.id))
                self._client.task = None
            case protocol.ScoutTask():
                self._scout(message)
            case protocol.SetEpoch():
                self._set_epoch(message.epoch)
            case protocol.Quit():
                self._quit = True
            case CollateTask():
                self._collate(message)
            case protocol.LookupTask():
                self._report(message.id, {}, self._producer.look_up(message))
            case protocol.CallTask():
                outcome = message.function(self._producer, self._client, message)
                self._report(message.id, {}, outcome)
            case protocol.Cancel():
                if task := self._running.pop(message.task, None):
                    self._producer.cancel(task)
                    self._report(task.id, {}, None)
            case protocol.Ping():
                pass  # every message is followed by a heartbeat
            case _:
                protocol.unexpected(message)

    def _finish(self, task_id: int, samples: list[Any]) -> None:
        task = self._running.pop(task_id)
        failures = {index: s for index, s in enumerate(samples) if type(s) is Failure}
        self._client.beat(task.id, WHOLE_TASK)
        outcome = None
        with self._timing.writing():
            if task.collate and not failures:
                outcome = self._write_batch(task, lambda: samples, task.positions[0])
            if self._wraps and failures and self._client.settings.on_error == "raise":
                outcome = self._write_part(task, [], failures)
            # The long way tells who is at fault, but would call the user's function twice.
            elif outcome is None or (type(outcome) is Failure and not self._config.collate_fn):
                outcome = self._write_part(task, samples, failures)
        if self._generator_checks:
            self._check_generators()
        self._report(task.id, failures, outcome)

    def _check_generators(self) -> None:
        self._generator_checks -= 1
        if name := self._held.drawn_from():
            self._client.warn(
                f"Each worker has a copy of the random generator {name}, so they all draw the same "
                "numbers, as under DataLoader. Seed it in a worker_init_fn, from "
                "torch.utils.data.get_worker_info().seed."
            )

    def _scout(self, task: protocol.ScoutTask) -> None:
        """Name a task's calls. A first task imports and builds things, so it is not timed."""
        began, named = time.process_time(), self._producer.scout(task)
        seconds = time.process_time() - began if self._has_scouted else None
        self._has_scouted = True
        self._client.post(protocol.Scouted(named, seconds))
        self._client.flush()

    def _set_epoch(self, epoch: int) -> None:
        # Local copies and sizes are kept for a run, and those of the last may be out of date.
        self._client.run = -time.monotonic_ns()
        seeding.seed_sample(0, epoch, 0, seeding.DECODE)  # a shuffle is the same in every worker
        try:
            self._producer.set_epoch(epoch)
        except Exception as error:
            self._client.post(protocol.Broken(Failure.of(error, stage="set_epoch")))
            self._client.flush()

    def _collate(self, task: CollateTask) -> None:
        view, classes = self._client.arena.view, self._client.classes
        # The user's function might keep a sample, and the parts' memory is about to be reused.
        copy = (lambda *_: True) if self._config.collate_fn else None

        def samples() -> list[Any]:
            parts = [unpack(view[at : at + size], classes, copy) for at, size in task.parts]
            picks = zip(task.part_of, task.index_in_part, strict=True)
            return [parts[part][index] for part, index in picks]

        with self._timing.writing():
            outcome = self._write_batch(task, samples, task.position)
        self._report(task.id, {}, outcome)

    def _write_batch(
        self, task: DecodeTask | CollateTask, samples: Samples, position: int
    ) -> Written | Failure:
        config, stage = self._config, "collate_fn"

        def collate(*_: Any) -> Any:
            given = samples()
            if config.collate_fn:
                seeding.seed_sample(task.seed, task.epoch, position, seeding.COLLATE)
                return without_torch(config.collate_fn)(given if config.batched else given[0])
            if config.batched and not self._wraps:  # `wrap` drops them, as torch does
                _check_no_key_is_dropped(given)
            return self._default_collate(given) if config.batched else given[0]

        def describe(error: BaseException) -> Failure:
            return Failure.of(error, stage=stage)

        run = self._client.run_user_code
        with hidden():
            batch = run(collate, describe, task, WHOLE_TASK, once=not config.collate_fn)
        if type(batch) is Failure:
            return batch
        stage = "pickling the batch"
        packer = run(lambda *_: self._pack(batch), describe, task, WHOLE_TASK, once=True)
        return packer if type(packer) is Failure else Written(True, self._write(task, packer))

    def _write_part(
        self, task: DecodeTask, samples: list[Any], failures: dict[int, Failure]
    ) -> Written:
        """Write the good samples by index. Those that cannot be pickled join `failures`."""
        good = {index: s for index, s in enumerate(samples) if index not in failures}
        try:
            packer = self._pack(good)
        except Exception:
            for index, sample in list(good.items()):
                try:
                    self._pack(sample)
                except Exception as error:
                    failures[index] = Failure.of(error, stage="pickling the sample")
                    del good[index]
            packer = self._pack(good)
        return Written(False, self._write(task, packer))

    def _pack(self, value: Any) -> Packer:
        learned = self._client.classes if self._client.inline else None
        return Packer(self._class_numbers, learned).pack(value)

    def _write(self, task: DecodeTask | CollateTask, packer: Packer) -> int:
        output = task.output
        if packer.size > output.size:
            output = self._client.call(protocol.GrowOutput(packer.size), task.id)
        packer.write(self._client.arena.view[output.offset : output.offset + packer.size])
        return packer.size

    def _report(self, task_id: int, failures: dict[int, Failure], outcome: Any) -> None:
        self._client.post(protocol.TaskDone(task_id, failures, outcome, self._timing.take()))
        self._client.flush()
