"""One rank of a stream in this process: the real schedule, scheduler and tasks, with no sockets.

Its workers answer in a random order, find that reads have not arrived, and die, as `chance` says.
"""

import dataclasses
import itertools
import json
import os
import pickle
import random
from collections import deque

from asyncload._ipc import arena, protocol
from asyncload._ipc.protocol import Written
from asyncload._loader.options import LoaderOptions
from asyncload._order.lanes import Buckets
from asyncload._order.stream_schedule import StreamSchedule
from asyncload._pipeline import commands
from asyncload._pipeline.scheduler import Scheduler
from asyncload._pipeline.sizing import Budget, Sizing
from asyncload._report.meter import Meter
from asyncload._sources.streams import StreamTable
from asyncload._workers.io_client import FileData, IOClient
from asyncload._workers.source_producer import SourceProducer

_STATUS = commands.ReadStatus(64, 64, False)
_TIMES = protocol.TaskTimes(0.0, 0.0, 0.0)


class Client(IOClient):
    """Reads local files itself."""

    def __init__(self, rank, slot):
        super().__init__(None, rank.allocator.arena, None, inline=False)
        self.settings, self._rank, self._load, self.asked = rank.settings, rank, slot, {}

    def ask(self, call, task=None):
        self.asked[token := next(self._tokens)] = call, task
        if isinstance(call, protocol.ReadFile):
            self._rank.reads.append(call)
        return token

    def has_answer(self, token):
        return self._rank.chance.random() < 0.7

    def forget(self, token):
        del self.asked[token]

    def answer(self, token):
        call, task = self.asked.pop(token)
        if isinstance(call, protocol.GrowOutput):
            return self._rank.scheduler._workers[self._load].tasks[task].grow_output(call.size)
        with open(call.url, "rb") as file:
            file.seek(call.start)
            data = file.read(call.length)
        return FileData(data, len(data), call.if_match)

    def flush(self):
        pass


@dataclasses.dataclass
class Worker:
    client: Client
    producer: SourceProducer
    inbox: deque = dataclasses.field(default_factory=deque)

    def run(self, task):
        if isinstance(task, protocol.CallTask):
            return task.function(self.producer, self.client, task)
        view = self.client.arena.view
        if isinstance(task, protocol.CollateTask):
            parts = [pickle.loads(view[at : at + size]) for at, size in task.parts]
            made = [parts[p][n] for p, n in zip(task.part_of, task.index_in_part, strict=True)]
        else:
            loads = enumerate(task.packed_items)
            made = [load(self.client.payloads(task, at)[0], {}) for at, load in loads]
        data = pickle.dumps(made)
        offset, _ = self.client.call(protocol.GrowOutput(len(data)), task.id)
        view[offset : offset + len(data)] = data
        return Written(getattr(task, "collate", True), len(data))


class Rank:
    """Iterating it gives a pass, each batch as a list."""

    def __init__(self, stream, *, workers=2, chance=0, deaths=0.0, **order):
        buckets = order.get("batch_sampler")
        buckets = buckets if isinstance(buckets, Buckets) else None
        self.table = StreamTable(stream.parts, stream.lanes, buckets)
        self.schedule = StreamSchedule(self.table.sources(), **{"seed": 0} | order)
        self.settings = LoaderOptions(cache_validate=False).settings(False, True)
        self.chance, self.deaths, self.reads = random.Random(chance), deaths, []
        self.allocator = arena.Allocator(arena.Arena(fd := arena.create()))
        os.close(fd)
        tables = commands.Tables(self.table.span_table(), None)
        budget, sizing = Budget(20_000, 10**9), Sizing(workers, workers)
        self.scheduler = Scheduler(self.settings, tables, self.allocator, budget, sizing, Meter())
        self.scheduler.code_changed(protocol.ProducerInfo(True))
        self._workers, self._slots, self._arrived = {}, itertools.count(), {}
        for _ in range(workers):
            self._start_worker()

    def __iter__(self):
        begun, scheduler = self.schedule.begin(), self.scheduler
        run = begun.run
        scheduler.want(protocol.Want([pickle.loads(pickle.dumps(run.spec()))]))
        scheduler.begin(protocol.Begin(run.id))
        scheduler.deal(protocol.Deal(run.id, range(run.step, 2**62)))
        while not run.finished:
            while (run.id, run.step) not in self._arrived:
                self._turn()
            delivery = self._arrived.pop((run.id, run.step))
            assert not delivery.error, delivery.error
            scheduler.taken(protocol.Taken(run.id, run.step, False), 0.0)
            begun.note_delivery(delivery, 0.0)
            begun.advance()
            if delivery.batch:
                offset, size = delivery.batch
                batch = pickle.loads(self.allocator.arena.view[offset : offset + size])
                scheduler.release(protocol.Release([offset]))
                yield batch

    def take(self, steps):
        return list(itertools.islice(self, steps))

    def state(self):
        return json.loads(json.dumps(self.schedule.state_dict()))

    def leaked(self):
        """The shared memory that is still in use once nothing is wanted."""
        self.scheduler.want(protocol.Want([]))
        while self._turn(may_idle=True):
            pass
        offsets = [d.batch.offset for d in self._arrived.values() if d.batch]
        self.scheduler.release(protocol.Release(offsets))
        return self.allocator.used

    def _start_worker(self):
        slot = next(self._slots)
        table = pickle.loads(pickle.dumps(self.table))
        worker = self._workers[slot] = Worker(Client(self, slot), SourceProducer(table, None, None))
        worker.producer.load(worker.client)
        worker.producer.start(worker.client)
        self.scheduler.worker_forked(slot)
        self.scheduler.worker_ready(slot, 0.0)

    def _turn(self, may_idle=False):
        given = self.scheduler.advance(_STATUS, 0.0)
        for command in given:
            message = getattr(command, "message", None)
            if isinstance(message, protocol.Delivery):
                self._arrived[message.run, message.step] = message
            elif isinstance(command, commands.TellWorker) and type(message) is not protocol.Cancel:
                self._workers[command.slot].inbox.append(message)
        if not (busy := [slot for slot, worker in self._workers.items() if worker.inbox]):
            assert given or may_idle, "the pipeline hangs"
            return False
        worker = self._workers[slot := self.chance.choice(busy)]
        outcome = worker.run(task := worker.inbox.popleft())
        if self.chance.random() < self.deaths:
            del self._workers[slot]
            self.scheduler.worker_exited(slot, None, "died")
            self._start_worker()
        else:
            self.scheduler.from_worker(slot, protocol.TaskDone(task.id, {}, outcome, _TIMES), 0.0)
        return True


def run(stream, world, steps, state=None, strict=True, **options):
    """So many steps on all ranks: each step's batches by rank, and then each rank's state."""
    ranks = [Rank(stream, rank=n, world_size=world, shuffle=True, **options) for n in range(world)]
    for rank in ranks if state else ():
        rank.schedule.load_state_dict(state, strict)
    batches = list(zip(*(rank.take(steps) for rank in ranks), strict=True))
    return batches, [rank.state() for rank in ranks]
