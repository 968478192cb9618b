"""The life of blocks, through any order of events, with no process, socket or clock.

As in `tests/pipeline/test_scheduler.py`, the machine plays the trainer, the workers and the read
service, through the real arena. A record is its own index, so a wrong one shows.
"""

import math
import os
import pickle
import random

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from asyncload._ipc import arena, protocol
from asyncload._ipc.arena import WHOLE_TASK, Heartbeat
from asyncload._ipc.protocol import Failure, Region, TaskDone, TaskTimes, Written
from asyncload._pipeline import commands, record_blocks
from asyncload._pipeline.scheduler import Scheduler
from asyncload._pipeline.sizing import Budget, Sizing
from asyncload._report.meter import Meter
from asyncload._sources.records.index import actual_row
from asyncload._sources.source import table_of
from asyncload._storage.base import StorageError
from tests.pipeline.test_scheduler import PICK, take
from tests.records.shards import imagined
from tests.records.test_order import make

TIMES = TaskTimes(0.005, 0, 0.005)
PRODUCER = protocol.ProducerInfo(True)


class Unplanned:
    """A plan that cannot say which blocks it needs, as with a sampler."""

    is_listed = True

    def __init__(self, plan):
        self.batch, self.stop, self.bind = plan.batch, plan.stop, plan.bind


class Blocks(RuleBasedStateMachine):
    @initialize(
        counts=st.lists(st.integers(1, 6), min_size=1, max_size=8),
        window=st.sampled_from([1, 100, 10**6]),
        budget=st.sampled_from([1, 12_000, 10**9]),
        shuffle=st.booleans(),
        on_error=st.sampled_from(["raise", "skip"]),
        bad=st.dictionaries(st.integers(0, 7), st.sampled_from(["missing", "corrupt"]), max_size=2),
    )
    def build(self, counts, window, budget, shuffle, on_error, bad, size=10, batch=3):
        source = imagined(counts, window, size)
        self.schedule = make(source, batch_size=batch, shuffle=shuffle)
        self.index, self.size = table_of(source).blocks, size
        self.on_error, self.bad, self.empty = on_error, bad, set()
        options = protocol.Settings(
            *(None, 2, budget, [], None, False, None, None),
            on_error=on_error,
            max_errors=math.inf,
            omit_bad_batches=False,
            timeout=1,
            local_ranks=1,
            reads_on_demand=False,
        )
        self.allocator = arena.Allocator(arena.Arena(fd := arena.create()))
        os.close(fd)
        self.view, self.budget = self.allocator.arena.view, Budget(budget, 10**12)
        tables = commands.Tables(self.index, self.schedule.shared)
        parts = self.allocator, self.budget, Sizing(2, 2), Meter()
        self.scheduler = Scheduler(options, tables, *parts)
        self.scheduler.code_changed(PRODUCER)
        self.runs, self.delivered, self.workers, self.places = {}, {}, {}, {}
        self.reads, self.cancelled, self.fetched, self.crashes = {}, {}, [], {}
        self.ids, self.code, self.peak = iter(range(10**9)), 0, 0
        self.fork(), self.fork()
        self.want(False, 0, 0, 1, True)

    def turn(self):
        again = True
        while again:
            again, status = False, commands.ReadStatus(8 - len(self.reads), 4, False)
            for command in self.scheduler.advance(status, 1.0):
                match command:
                    case commands.AdvanceAgain():
                        again = True
                    case commands.StartReads(requests):
                        self.reads |= {request.key: request for request in requests}
                        self.fetched += [request.key.block.number for request in requests]
                    case commands.CancelReads(keys):
                        self.cancelled |= {k: self.reads.pop(k) for k in keys if k in self.reads}
                        again = True
                    case commands.TellWorker(_, protocol.Reply(task, place)):
                        self.places[task] = place
                    case commands.TellWorker(_, protocol.Cancel()):
                        pass
                    case commands.TellWorker(slot, task):
                        self.workers[slot].append((task, self.code))
                    case commands.TellTrainer(delivery):
                        self.delivered[delivery.run, delivery.step] = delivery
                    case _:
                        assert isinstance(command, commands.PaceReads)
        self.peak = max(self.peak, self.allocator.used)

    def write(self, offset, data):
        self.view[offset : offset + len(data)] = data
        return len(data)

    def read(self, offset, size):
        return pickle.loads(self.view[offset : offset + size])

    def block_of(self, index):
        return self.index.spans([index], (0, 0))[0].block

    def served(self, index, epoch):
        """The record that fills a place. An estimated block that is empty has a stand-in."""
        [(_, block, row)] = self.index.spans([index], (0, 0))
        if block not in self.empty:
            return index
        counts, other = self.index.counts, self.index.stand_in(block)
        return self.index.starts[other] + actual_row(row, counts[block], counts[other], epoch)

    # The trainer.

    @rule(
        keep=st.booleans(), epoch=PICK, first=PICK, stride=st.integers(1, 2), planned=st.booleans()
    )
    def want(self, keep, epoch, first, stride, planned):
        """With a stride, the other steps go to another pipeline."""
        self.schedule.set_epoch(epoch, first % len(self.schedule))
        plan, number = self.schedule.upcoming(), next(self.ids)
        steps = range(plan.first, plan.stop, stride)
        self.runs = dict([*self.runs.items()][-1:] if keep else ())
        spec = protocol.RunSpec(number, 3, epoch, plan if planned else Unplanned(plan))
        self.scheduler.want(protocol.Want([*self.runs, spec]))
        self.runs[number] = plan, list(steps)
        self.scheduler.deal(protocol.Deal(number, steps))
        self.turn()

    def next_step(self):
        return next(((run, steps[0]) for run, (_, steps) in self.runs.items() if steps), None)

    def take_batch(self):
        run, step = key = self.next_step()
        delivery, (plan, steps) = self.delivered.pop(key), self.runs[run]
        own = plan.batch(steps.pop(0)).indices
        suspects = {*self.bad, *(block for block, count in self.crashes.items() if count >= 2)}
        if delivery.error:
            assert self.block_of(delivery.error.item_index) in suspects
            assert self.on_error == "raise" or all(self.block_of(n) in suspects for n in own)
        else:
            failed = {entry.item_index for entry in delivery.passed_over}
            assert {n for n in own if self.block_of(n) in self.bad} <= failed
            assert {self.block_of(n) for n in failed} <= suspects
            good, batch = (
                [(self.served(n, plan.epoch), self.code) for n in own if n not in failed],
                self.read(*delivery.batch),
            )
            assert batch == good if good else self.block_of(batch[0][0]) not in self.bad
            self.scheduler.release(protocol.Release([delivery.batch.offset]))
        self.scheduler.taken(protocol.Taken(run, step, False), 1.0)
        self.turn()

    @rule(late=st.booleans())
    def change_code(self, late):
        """The old workers may still answer before they end."""
        self.runs, old = {}, list(self.workers)
        if not late:
            self.scheduler.want(protocol.Want([]))
        self.scheduler.code_changed(None)
        for slot in old:
            self.scheduler.worker_leaving(slot)
        for slot in old:
            while late and self.workers[slot]:
                self.step_worker(slot)
            del self.workers[slot]
            self.scheduler.worker_exited(slot, None, "was replaced")
        self.code += 1
        self.scheduler.code_changed(PRODUCER)
        self.want(False, 0, 0, 1, True)

    # The read service.

    @precondition(lambda self: self.reads or self.cancelled)
    @rule(pick=PICK)
    def finish_read(self, pick):
        key = take([*self.reads, *self.cancelled], pick)
        [(url, start, length, *_)] = (self.reads.pop(key, None) or self.cancelled.pop(key)).spans
        if self.bad.get(key.block.number) == "missing":
            event = commands.ReadFailed(key, StorageError("missing", url, "no such file"))
        else:
            buffer = self.allocator.allocate(length)
            self.write(buffer.offset, (start // self.size).to_bytes(4))
            event = commands.ReadDone(key, [buffer], length)
        self.scheduler.from_reads([event], 1.0)
        self.turn()

    # The workers.

    @precondition(lambda self: len(self.workers) < 3)
    @rule()
    def fork(self):
        self.workers[slot := min({0, 1, 2} - set(self.workers))] = []
        self.scheduler.worker_forked(slot)
        self.scheduler.worker_ready(slot, 1.0)
        self.turn()

    def busy(self):
        return [slot for slot, tasks in self.workers.items() if tasks]

    @precondition(busy)
    @rule(pick=PICK)
    def step_any_worker(self, pick):
        self.step_worker(take(self.busy(), pick))

    def step_worker(self, slot):
        task, code = self.workers[slot][0]
        if isinstance(task, protocol.CallTask):
            message = self.unpack(task, code)
        else:
            if whole := isinstance(task, protocol.CollateTask):
                pairs = zip(task.part_of, task.index_in_part, strict=True)
                made = [self.read(*task.parts[part])[n] for part, n in pairs]
            else:
                made = [self.read(*pair) for pair in zip(*task.inputs[:2], strict=True)]
                assert [n for n, _ in made] == [self.served(n, task.epoch) for n in task.indices]
                whole = task.collate
            size = self.write(task.output.offset, pickle.dumps(made))
            message = TaskDone(task.id, {}, Written(whole, size), TIMES)
        if not isinstance(message, protocol.Request):
            del self.workers[slot][0]
        self.scheduler.from_worker(slot, message, 1.0)
        self.turn()

    def unpack(self, task, code):
        order = task.arguments
        block, start = self.block_of(order.item_index), task.inputs[0].offset
        block = self.index.stand_in(block) if order.stand_in else block
        if block in self.empty:
            return TaskDone(task.id, {}, 0, TIMES)
        if self.bad.get(block) == "corrupt":
            return TaskDone(task.id, {}, Failure("unpacking", "corrupt"), TIMES)
        first, count = int.from_bytes(self.view[start : start + 4]), self.index.counts[block]
        made = [pickle.dumps((n, code)).ljust(self.size) for n in range(first, first + count)]
        data = np.cumsum([8 * (count + 1), *map(len, made)]).tobytes() + b"".join(made)
        if not (place := self.places.pop(task.id, None)):
            return protocol.Request(task.id, task.id, protocol.GrowOutput(len(data)))
        if isinstance(place, Region):
            self.write(place.offset, data)
        else:
            with open(place, "r+b") as file:
                file.write(data)
        return TaskDone(task.id, {}, len(made), TIMES)

    @precondition(busy)
    @rule(pick=PICK)
    def crash(self, pick):
        """Only while unpacking: the other machine has the rest."""
        (task, _), *_ = self.workers[slot := take(self.busy(), pick)]
        if isinstance(task, protocol.CallTask):
            del self.workers[slot]
            block = self.block_of(task.arguments.item_index)
            self.crashes[block] = self.crashes.get(block, 0) + 1
            self.scheduler.worker_exited(slot, Heartbeat(task.id, WHOLE_TASK, 0), "was killed")
            self.turn()

    # What must hold.

    @rule(steps=st.integers(1, 20), seed=PICK)
    def work(self, steps, seed=0, eager=True):
        """Something can always be done. A trainer that is not `eager` lets all read-ahead fill."""
        chance = random.Random(seed)
        for _ in range(steps):
            pick, idle = chance.randrange(1000), not (self.reads or self.busy())
            if self.next_step() in self.delivered and (eager or idle):
                self.take_batch()
            elif self.reads and (not self.busy() or chance.random() < 0.5):
                self.finish_read(pick % len(self.reads))
            elif self.busy():
                self.step_any_worker(pick)
            elif not self.workers:
                self.fork()
            else:
                assert not self.next_step(), "it is stuck"
                return

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        self.work(10**6)
        self.runs = {}
        self.scheduler.want(protocol.Want([]))
        self.turn()
        self.work(10**6)
        while self.cancelled:
            self.finish_read(0)
        left = [delivery.batch.offset for delivery in self.delivered.values() if delivery.batch]
        self.scheduler.release(protocol.Release(left))
        assert self.allocator.used == self.budget.held == self.budget.samples == 0


def test_any_order_of_events_gives_the_right_records_and_frees_everything(monkeypatch, no_leaks):
    table = record_blocks.BLOCK_TRANSITIONS
    untried = {(old.name, new.name) for old, targets in table.items() for new in targets}
    move = record_blocks.RecordBlocks._move

    def moved(blocks, block, new):
        untried.discard((block.state.name, new.name))
        move(blocks, block, new)

    monkeypatch.setattr(record_blocks.RecordBlocks, "_move", moved)
    run_state_machine_as_test(Blocks, settings=settings(max_examples=80, stateful_step_count=30))
    # Chance seldom drops a run at just the moment when another holds a bad block.
    machine = Blocks()
    machine.build([4] * 3, 10**6, 1, True, "skip", {1: "corrupt"})
    machine.want(True, 1, 0, 1, True)
    machine.work(12, eager=False)
    machine.want(True, 2, 0, 1, True)
    machine.teardown()
    # Or changes the code while a block is open, and held for later steps.
    machine = Blocks()
    machine.build([4] * 3, 10**6, 1, True, "raise", {})
    machine.work(8, eager=False)
    machine.change_code(late=True)
    machine.teardown()
    machine = Blocks()
    machine.build([4] * 3, 10**6, 1, True, "skip", {1: "missing"})
    machine.teardown()
    for steps in range(0, 40, 4):  # the code changes at each stage of fetching a stand-in
        machine = Blocks()
        machine.build([4, 4, 5], 100, 10**9, True, "raise", {})
        machine.empty = {1}
        machine.work(steps)
        machine.change_code(late=True)
        machine.teardown()
    assert not untried


@pytest.mark.parametrize("planned", [True, False])
def test_memory_keeps_to_the_window_whatever_the_number_of_blocks(planned):
    window, prefetch, block = 800_000, 240_000, 80_000

    def peak(blocks):
        machine = Blocks()
        machine.build([4] * blocks, window, prefetch, True, "raise", {}, block // 4, 8)
        machine.want(False, 0, 0, 1, planned)
        machine.fetched.clear()
        machine.work(10**6, eager=False)
        assert not planned or len(machine.fetched) == len(set(machine.fetched))
        machine.teardown()
        return machine.peak

    few, many = peak(40), peak(400)
    # Blocks are fetched ahead by `prefetch_bytes` too. The arena rounds up by a quarter at most.
    assert window < many <= 1.25 * (window + 2 * prefetch + 2 * block)
    assert many <= 1.1 * few
