"""Runs the tasks that the I/O process sends, and writes their results to shared memory."""

import functools
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

from asyncload._ipc import protocol
from asyncload._ipc.arena import WHOLE_TASK
from asyncload._ipc.channel import wait
from asyncload._ipc.protocol import CollateTask, DecodeTask, Failure, Written
from asyncload._ipc.serialization import Packer, unpack
from asyncload._order.generators import HeldGenerators
from asyncload._workers import seeding, worker_info
from asyncload._workers.collate import default_collate, deferred_collate
from asyncload._workers.io_client import IOClient
from asyncload._workers.padding import without_torch
from asyncload._workers.producer import WorkerConfig
from asyncload._workers.timing import Timing

# Gives a batch's samples, untouched by any earlier attempt to collate them.
Samples = Callable[[], list[Any]]

_FLUSH_EVERY = 0.001  # seconds; each write wakes the I/O process
_RECEIVE_EVERY = 0.02  # seconds, while there is a backlog of replies to work on


def load(config: WorkerConfig, client: IOClient) -> protocol.ProducerInfo:
    """Load the producer, in the process that the workers will be forked from."""
    client.settings = config.settings
    if not client.inline:
        config.process.apply()
    producer = config.producer
    return protocol.ProducerInfo(
        summary=pickle.dumps(producer.load(client)),
        whole_batches=producer.whole_batches,
        overlap=producer.overlap,
        default_collate=config.collate_fn is None,
        stall_advice=producer.stall_advice,
    )


class Worker:
    """The loop of a worker process. With `num_workers=0` the trainer calls `catch_up` itself."""

    def __init__(self, config: WorkerConfig, client: IOClient) -> None:
        self._config = config
        self._producer = config.producer
        self._client = client
        self._class_numbers = {id(value): number for number, value in enumerate(client.classes)}
        self._running: dict[int, DecodeTask] = {}  # those that the producer has yet to finish
        self._timing = Timing(client)
        self._default_collate = (
            default_collate if config.process.collate_types else deferred_collate
        )

    def start(self, worker_id: int, num_workers: int, seed: int) -> None:
        """Set up as a DataLoader's worker would, and say that we are ready."""
        config, inline = self._config, self._client.inline
        seed = seed if self._producer.worker_seed is None else self._producer.worker_seed
        # As in torch, the workers' seeds count up from one base, and fit a signed 64-bit integer.
        own = (seeding.seed_sample(seed, 0, 0, seeding.START) >> 2) + worker_id
        seeding.seed_sample(seed, 0, worker_id, seeding.START)

        if not inline:
            worker_info.describe(worker_id, num_workers, own, self._producer.dataset)
        self._producer.start(self._client)
        if config.worker_init_fn and not inline:
            config.worker_init_fn(worker_id)
        self._held = HeldGenerators(self._producer.user_code() | {"collate_fn": config.collate_fn})
        self._client.beat()
        self._client.channel.send(protocol.Ready())

    def serve(self) -> None:
        """Work until the channel closes, which raises `Closed`."""
        with seeding.holding(self._held):
            while True:
                if not self._client.inbox:
                    wait([self._client.channel], None)
                self._handle_all()

    def catch_up(self) -> None:
        """Handle all that has arrived, and leave the user's generators as they were."""
        with seeding.holding(self._held):
            self._handle_all()

    def _handle_all(self) -> None:
        client = self._client
        client.receive()
        if not client.inbox:
            return
        flushed, received = 0.0, time.monotonic()
        self._timing.begin()
        while client.inbox:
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
        self._timing.pause()
        client.flush()

    def _handle(self, message: protocol.Message) -> None:
        match message:
            case protocol.Reply():
                self._client.deliver(message)
            case DecodeTask():
                self._running[message.id] = message
                self._producer.run(message, functools.partial(self._finish, message.id))
            case CollateTask():
                self._collate(message)
            case protocol.LookupTask():
                self._client.post(protocol.LookedUp(message.id, self._producer.look_up(message)))
            case protocol.UnpackTask():
                outcome = self._producer.unpack(message)
                self._client.post(protocol.UnpackDone(message.id, outcome, self._timing.take()))
                self._client.flush()
            case protocol.Cancel():
                if task := self._running.pop(message.task, None):
                    self._producer.cancel(task)
                    self._report(task, {}, None)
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
            if outcome is None or type(outcome) is Failure:  # the long way tells who is at fault
                outcome = self._write_part(task, samples, failures)
        self._report(task, failures, outcome)

    def _collate(self, task: CollateTask) -> None:
        self._client.beat(task.id, WHOLE_TASK)
        view, classes = self._client.arena.view, self._client.classes
        # The user's function might keep a sample, and the parts' memory is about to be reused.
        copy = (lambda *_: True) if self._config.collate_fn else None

        def samples() -> list[Any]:
            parts = [unpack(view[at : at + size], classes, copy) for at, size in task.parts]
            picks = zip(task.part_of, task.index_in_part, strict=True)
            return [parts[part][index] for part, index in picks]

        with self._timing.writing():
            outcome = self._write_batch(task, samples, task.position)
        self._report(task, {}, outcome)

    def _write_batch(
        self, task: DecodeTask | CollateTask, samples: Samples, position: int
    ) -> Written | Failure:
        config, stage = self._config, "collate_fn"
        try:
            with worker_info.hidden():
                if config.collate_fn:
                    batch = self._user_collate(task, samples, position)
                else:
                    batch = self._default_collate(samples()) if config.batched else samples()[0]
            stage = "pickling the batch"
            packer = self._pack(batch)
        except BaseException as error:
            return self._failure(error, stage)
        return Written(True, self._write(task, packer))

    def _user_collate(self, task: DecodeTask | CollateTask, samples: Samples, position: int) -> Any:
        """A call that is the first to import torch is repeated, now that torch can be seeded."""
        config, had_torch = self._config, "torch" in sys.modules
        assert config.collate_fn
        given = samples()
        seeding.seed_sample(task.seed, task.epoch, position, seeding.COLLATE)
        batch = without_torch(config.collate_fn)(given if config.batched else given[0])
        if had_torch or "torch" not in sys.modules:
            return batch
        return self._user_collate(task, samples, position)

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
                    failures[index] = self._failure(error, "pickling the sample")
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

    def _failure(self, error: BaseException, stage: str) -> Failure:
        if self._client.inline and isinstance(error, KeyboardInterrupt | SystemExit):
            raise error
        return Failure.of(error, stage=stage)

    def _report(
        self,
        task: DecodeTask | CollateTask,
        failures: dict[int, Failure],
        outcome: Written | Failure | None,
    ) -> None:
        self._client.post(protocol.TaskDone(task.id, failures, outcome, self._timing.take()))
        self._client.flush()
