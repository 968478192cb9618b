"""The scheduler, driven through any order of events, with no process, socket or clock.

The machine plays the trainer, the workers and the read service. They pass real values through the
real arena, so memory that is freed or handed out too early shows as a wrong batch. In the
"mixed" mode one batch has whole files, lazy files and records.
"""

import collections
import math
import os
import pickle
import random
import struct

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from asyncload._ipc import arena, protocol
from asyncload._ipc.arena import NO_TASK, WHOLE_TASK, Heartbeat
from asyncload._ipc.protocol import (
    ENTRY_GONE,
    PAGE_BYTES,
    DecodedEntry,
    Failure,
    TaskDone,
    TaskTimes,
    Written,
)
from asyncload._order.plan import BatchIndices
from asyncload._pipeline import commands, record_blocks, state, tasks
from asyncload._pipeline.scheduler import Scheduler
from asyncload._pipeline.sizing import Budget, Sizing
from asyncload._pipeline.tasks import replace_bad
from asyncload._report.meter import Meter
from asyncload._sources.records.index import BlockIndex, ShardIndex
from asyncload._storage.base import Info, StorageError

STEPS, BATCH = 4, 3
ITEMS = STEPS * BATCH
SCOUT = 9  # its slot
PICK = st.integers(0, 1000)


def indices_of(epoch, step):
    positions = list(range(step * BATCH, (step + 1) * BATCH))
    return BatchIndices(positions, [(position + 5 * epoch) % ITEMS for position in positions])


class Plan:
    stop, is_listed = STEPS, True

    def __init__(self, epoch):
        self.epoch = epoch

    def bind(self, shared):
        pass

    def batch(self, step):
        return indices_of(self.epoch, step)


def spans_of(index):
    """No file, one or two, and only some of known size."""
    return [(f"{index}/{n}", 0, None, 40 if n else None, None, None) for n in range(index % 3)]


class Spans:
    def spans(self, indices, epoch_key):
        return [spans_of(index) for index in indices]


def shard_of(index):
    """Odd items are records, two to a shard. Like any file, it is named for an item: its first."""
    return index // 4 * 4 + 1


class MixedSpans:
    def __init__(self):
        infos = [Info(f"{first}/shard", 40, None) for first in range(1, ITEMS, 4)]
        self.parts = [Spans(), BlockIndex.of(infos, [ShardIndex.single(40, 2)] * len(infos), 80)]

    def spans(self, indices, epoch_key):
        return [self.parts[n % 2].spans([n // (1 + n % 2)], epoch_key)[0] for n in indices]


class Run:
    def __init__(self, number, epoch, first, planned):
        self.id, self.epoch, self.step = number, epoch, first
        self.fed = STEPS if planned else 0
        self.dealt_to = first
        self.delivered = {}
        self.edition = None  # of the files when it began


class Worker:
    def __init__(self):
        self.ready = False
        self.tasks = {}
        self.cancelled = set()
        self.asked = {}  # the URL of each request
        self.asked_for = {}  # and its task
        self.lent = {}
        self.places = {}  # for the records of each task that unpacks
        self.awaited = {}  # the task of each request for pages; it blocks the whole worker
        self.lazy = {}  # by task, the URL and version of the lazy file that it has read


def take(collection, pick):
    return list(collection)[pick % len(collection)]


class Pipeline(RuleBasedStateMachine):
    @initialize(
        mode=st.sampled_from(
            ["listed", "looked up", "decoded cache", "on demand", "mixed", "mixed"]
        ),
        on_error=st.sampled_from(["raise", "replace", "skip", "omit"]),
        budget=st.sampled_from([1, 12_000, 10**9]),
        missing=st.sets(st.integers(0, ITEMS - 1), max_size=3),
        undecodable=st.sampled_from([(), (4,), (3, 4, 5, 6), tuple(range(ITEMS))]),
        seconds=st.sampled_from([1e-4, 0.005, 1]),
        default_collate=st.booleans(),
        planned=st.booleans(),
        changing=st.sets(st.integers(0, ITEMS - 1), max_size=4),
    )
    def build(
        self,
        mode,
        on_error,
        budget,
        missing,
        undecodable,
        seconds,
        default_collate,
        planned,
        changing=(),
    ):
        self.mode, self.on_error, self.seconds = mode, on_error, seconds
        self.missing = {n for n in missing if spans_of(n) and mode != "on demand"}
        self.records = set(range(1, ITEMS, 2)) if mode == "mixed" else set()
        if self.records:
            self.missing = self.missing - self.records | {
                n for n in self.records if shard_of(n) in missing
            }
        self.bad = self.missing | set(undecodable)
        options = protocol.Settings(
            *(None, 2, budget, [], None, True, "v1" if mode == "decoded cache" else None, None),
            on_error="skip" if on_error == "omit" else on_error,
            max_errors=math.inf,
            omit_bad_batches=on_error == "omit",
            timeout=1,
            local_ranks=1,
            reads_on_demand=mode == "on demand",
        )
        fd = arena.create()
        self.allocator = arena.Allocator(arena.Arena(fd))
        os.close(fd)
        self.view = self.allocator.arena.view
        self.budget = Budget(budget, 10**12)
        tables = commands.Tables({"listed": Spans(), "mixed": MixedSpans()}.get(mode), None)
        self.scheduler = Scheduler(
            options, tables, self.allocator, self.budget, Sizing(2, 2), Meter()
        )
        self.scheduler.code_changed(protocol.ProducerInfo(default_collate))
        self.now, self.ids = 1.0, iter(range(10**6, 10**9))  # as tokens, unlike any task's id
        self.runs, self.workers, self.held = {}, {}, {}
        self.reads, self.cancelled_reads, self.claims = {}, {}, set()
        self.crashes = {}  # by epoch and index, or by epoch and `None`
        self.shard_crashes = collections.Counter()
        self.queries, self.edition, self.changing = {}, 0, changing
        self.scout_tasks, self.checked_edition = [], 0
        self.horizon, self.hot, self.alone = math.inf, False, True
        self.want(1, 0, 0, planned)
        if not planned:
            self.feed()
        self.fork()
        self.start_worker(0)
        if mode == "on demand":
            self.scheduler.scouting.scout_ready(SCOUT)

    # The shell.

    def turn(self):
        again = True
        while again:
            self.now += 0.5
            find = self.find_local if self.hot else None
            again, status = False, commands.ReadStatus(8 - len(self.reads), 4, self.hot, find)
            for command in self.scheduler.advance(status, self.now):
                match command:
                    case commands.AdvanceAgain():
                        again = True
                    case commands.StartReads(requests):
                        assert not any(request.key in self.reads for request in requests)
                        self.reads |= {request.key: request for request in requests}
                    case commands.StartQuery(key, commands.FindVersions(files)):
                        self.queries[key] = files
                    case commands.StartQuery(key, query):
                        self.queries[key] = query
                    case commands.TellWorker(_, protocol.ScoutTask() as task):
                        self.scout_tasks.append(task)
                    case commands.ForgetVersions():
                        self.checked_edition = self.edition
                    case commands.CancelReads(keys):
                        running = [key for key in keys if key in self.reads]
                        self.cancelled_reads |= {key: self.reads.pop(key) for key in running}
                        again = True
                    case commands.PaceReads():
                        self.horizon = command.horizon
                    case commands.ReleaseClaims(claims):
                        for claim in claims:
                            self.claims.remove(claim)
                    case commands.TellWorker(slot, message):
                        self.worker_hears(self.workers[slot], message)
                    case commands.TellTrainer(protocol.Delivery() as delivery):
                        self.trainer_hears(delivery)
                    case commands.TellTrainer(protocol.NeedIndices(run, _, wanted)):
                        assert wanted >= self.runs[run].fed
                    case commands.TellTrainer(protocol.Recalled(run, step)):
                        self.runs[run].dealt_to = step
                    case _:
                        raise AssertionError(command)

    def write(self, offset, value):
        data = pickle.dumps(value)
        self.view[offset : offset + len(data)] = data
        return len(data)

    def read(self, offset, size):
        return pickle.loads(self.view[offset : offset + size])

    # The trainer.

    @rule(keep=st.integers(0, 3), epoch=st.integers(0, 2), first=PICK, planned=st.booleans())
    def want(self, keep, epoch, first, planned):
        kept = [run for bit, run in enumerate(self.runs.values()) if keep >> bit & 1]
        first = first % STEPS if planned else 0
        new = Run(next(self.ids), epoch, first, planned)
        spec = protocol.RunSpec(new.id, 0, epoch, Plan(epoch) if planned else None)
        self.replace_runs([*kept, new], [*(run.id for run in kept), spec])
        if self.alone:
            new.dealt_to = STEPS
            self.scheduler.deal(protocol.Deal(new.id, range(first, 10**9)))
            self.turn()

    def unbegun(self):
        run = next((run for run in self.runs.values() if run.step < STEPS), None)
        return run if run and run.edition is None else None

    @precondition(unbegun)
    @rule()
    def begin(self):
        """The trainer rewrites some files, and takes up the next run."""
        run = self.unbegun()
        run.edition = self.edition = self.edition + 1
        self.scheduler.begin(protocol.Begin(run.id))
        self.turn()

    @precondition(lambda self: self.alone)
    @rule()
    def recall(self):
        self.alone = False
        for run in self.runs:
            self.scheduler.recall(protocol.Recall(run))
        self.turn()

    def undealt(self):
        run = next((run for run in self.runs.values() if run.dealt_to < STEPS), None)
        return run if run and run.dealt_to < run.fed else None

    @precondition(undealt)
    @rule()
    def deal(self):
        run = self.undealt()
        run.dealt_to += 1
        self.scheduler.deal(protocol.Deal(run.id, [run.dealt_to - 1]))
        self.turn()

    def replace_runs(self, runs, specs):
        for run in self.runs.values():
            if run not in runs:
                for delivery in filter(None, run.delivered.values()):
                    self.give_back(delivery.batch)
        self.runs = {run.id: run for run in runs}
        self.scheduler.want(protocol.Want(specs))
        self.turn()

    def give_back(self, region):
        if region:
            self.scheduler.release(protocol.Release([region.offset]))

    def unfed(self):
        return [run for run in self.runs.values() if run.fed < STEPS]

    @precondition(unfed)
    @rule()
    def feed(self):
        run = self.unfed()[0]
        run.fed += 1
        batches = [indices_of(run.epoch, run.fed - 1)]
        self.scheduler.feed(protocol.Feed(run.id, run.fed - 1, batches, run.fed == STEPS))
        self.turn()

    def trainer_hears(self, delivery):
        run = self.runs[delivery.run]
        assert delivery.step >= run.step and delivery.step not in run.delivered
        run.delivered[delivery.step] = delivery

    def next_run(self):
        run = next((run for run in self.runs.values() if run.step < STEPS), None)
        return run if run and run.edition and run.step in run.delivered else None

    @precondition(next_run)
    @rule()
    def take_batch(self):
        run = self.next_run()
        delivery, run.delivered[run.step] = run.delivered[run.step], None
        batch = delivery.batch and self.read(*delivery.batch)
        if delivery.batch:
            self.held[delivery.batch] = batch
            assert all(v == self.version(url) for *_, files in batch for url, v in files)
        self.check(run.epoch, run.step, delivery, batch and [sample[:2] for sample in batch])
        self.scheduler.taken(protocol.Taken(run.id, run.step, False), self.now)
        run.step += 1
        self.turn()

    def check(self, epoch, step, delivery, batch):
        own = indices_of(epoch, step).indices
        killers = {index for (e, index), n in self.crashes.items() if e == epoch and n >= 2}
        killers |= {n for n in self.records if self.shard_crashes[shard_of(n)] >= 2}
        # The search for a substitute leaps over the neighbours of a record whose block is bad.
        leaps = bool(self.records & (self.missing | killers))
        if delivery.error and delivery.error.item_index is None:
            assert self.crashes[epoch, None] >= 3
            return
        if delivery.error:
            assert delivery.error.item_index in set(own) & (self.bad | killers)
            assert self.on_error == "raise" or len(self.bad | killers) >= ITEMS or leaps
            assert self.on_error != "omit"
            return
        failed = {entry.item_index for entry in delivery.passed_over}
        assert self.bad & set(own) <= failed <= (self.bad | killers) & set(own)
        assert self.on_error != "raise" or not failed
        good = [None if index in failed else (epoch, index) for index in own]
        if any(good):
            assert batch == (
                replace_bad(good) if self.on_error == "replace" else [*filter(None, good)]
            )
        elif self.on_error == "omit":
            assert batch is None
        else:
            later = [i for n in range(1, STEPS) for i in indices_of(epoch, (step + n) % STEPS)[1]]
            chosen = batch[0][1]
            assert batch == [(epoch, chosen)] * (BATCH if self.on_error == "replace" else 1)
            assert chosen not in self.bad
            assert set(later[: later.index(chosen)]) <= self.bad | killers or leaps

    @precondition(lambda self: self.held)
    @rule(pick=PICK)
    def let_go(self, pick):
        region = take(self.held, pick)
        assert self.read(*region) == self.held.pop(region)
        self.give_back(region)
        self.turn()

    # The read service.

    def version(self, url):
        return f"v{self.edition if int(url.split('/')[0]) in self.changing else 0}"

    @precondition(lambda self: self.queries)
    @rule(pick=PICK)
    def answer_query(self, pick):
        key = take(self.queries, pick)
        if isinstance(query := self.queries.pop(key), commands.CheckFile):
            answer = query.version == self.version(query.url)
        elif isinstance(query, commands.DescribeFile):
            answer = Info(query.url, PAGE_BYTES + 100, self.version(query.url))
        else:
            answer = {url: self.version(url) for url in query}
        self.scheduler.from_reads([commands.Answered(key, answer)], self.now)
        self.turn()

    def may_start(self):
        return [key for key, request in self.reads.items() if request.priority <= self.horizon]

    @precondition(may_start)
    @rule(pick=PICK, count=st.integers(1, 5), hit=st.booleans())
    def finish_reads(self, pick, count, hit):
        events = []
        while len(events) < count and self.may_start():
            events.append(self.result(self.reads.pop(take(self.may_start(), pick)), hit))
        self.scheduler.from_reads(events, self.now)
        self.turn()

    @precondition(lambda self: self.cancelled_reads)
    @rule(pick=PICK)
    def finish_cancelled_read(self, pick):
        request = self.cancelled_reads.pop(take(self.cancelled_reads, pick))
        self.scheduler.from_reads([self.result(request, False)], self.now)
        self.turn()

    @precondition(lambda self: self.reads)
    @rule(pick=PICK, size=st.sampled_from([10**3, 10**8]))
    def grow_read(self, pick, size):
        self.scheduler.from_reads([commands.ReadGrew(take(self.reads, pick), size)], self.now)
        self.turn()

    @rule(hot=st.booleans())
    def change_cache(self, hot):
        self.hot = hot
        self.turn()

    def find_local(self, span):
        """While the cache is hot, workers read two files in three themselves."""
        assert self.checked_edition == self.edition or not self.scheduler._settings.cache_validate
        return (span[0], 0, None, None, b"", 0) if int(span[0].split("/")[0]) % 3 else None

    def result(self, request, hit):
        entry = claim = None
        if request.spans and request.spans[0][0].endswith("/lazy"):
            return self.page(request)
        if any(int(url.split("/")[0]) in self.missing for url, *_ in request.spans):
            return commands.ReadFailed(request.key, StorageError("missing", "url", "no such file"))
        if request.packed_item:
            entry = DecodedEntry(b"key", None, hit and not request.refill)
            if not request.refill:
                self.claims.add(claim := b"%d" % next(self.ids))
        buffers = []
        for url, *_ in () if entry and entry.exists else request.spans:
            buffers.append(self.allocator.allocate(40))
            self.write(buffers[-1].offset, (url, self.version(url)))
        versions = [self.version(url) for url, *_ in request.spans]
        size = 40 * len(buffers)
        last = versions[-1] if versions else None
        return commands.ReadDone(request.key, buffers, size, last, entry, claim, versions)

    def page(self, request):
        [(url, start, length, _, _, wanted)] = request.spans
        if wanted != self.version(url):
            return commands.ReadFailed(request.key, StorageError("changed", url, "it has changed"))
        buffer = self.allocator.allocate(length)
        self.write(buffer.offset, (url, wanted, start))
        return commands.ReadDone(request.key, [buffer], length, wanted)

    # The workers.

    def vacancies(self):
        return set(range(2 if self.mode == "on demand" else 3)) - set(self.workers)

    @precondition(vacancies)
    @rule()
    def fork(self):
        slot = min(self.vacancies())
        self.workers[slot] = Worker()
        self.scheduler.worker_forked(slot, slot if self.mode == "on demand" else None)

    @precondition(lambda self: self.scout_tasks)
    @rule(pick=PICK, again=st.booleans())
    def scout(self, pick, again):
        """It names any files, which may be missing, or wanted by several batches."""
        named = [
            protocol.NamedCalls([protocol.ReadFile(f"{(pick + each.position) % ITEMS}/0")], again)
            for each in self.scout_tasks.pop(0).samples
        ]
        self.scheduler.scouting.scouted(SCOUT, protocol.Scouted(named, None), self.now)
        self.turn()

    def starting(self):
        return [slot for slot, worker in self.workers.items() if not worker.ready]

    @precondition(starting)
    @rule(pick=PICK)
    def start_worker(self, pick):
        slot = take(self.starting(), pick)
        self.workers[slot].ready = True
        self.scheduler.worker_ready(slot, self.now)
        self.turn()

    def worker_hears(self, worker, message):
        assert worker.ready
        if isinstance(message, protocol.Reply) and message.more:
            task = worker.tasks[worker.asked_for[message.token]]
            for (_, call), file in message.more.items():
                assert file.version == self.version(call.url)
            task.answers.update(message.more)
        match message:
            case protocol.Cancel(task):
                worker.cancelled.add(task)
            case protocol.Reply(token, value) if token in worker.awaited:
                url, task = worker.asked[token], worker.awaited.pop(token)
                if isinstance(value, StorageError):  # it changed twice, so ask again
                    assert value.kind == "changed"
                    return
                for start in 0, PAGE_BYTES:
                    assert self.read(value.offset + start, 100) == (url, value.version, start)
                worker.lent[token], worker.lazy[task] = value, (url, value.version)
            case protocol.Reply(token, place) if isinstance(
                worker.tasks.get(token), protocol.CallTask
            ):
                worker.places[token] = place
            case protocol.Reply(token, protocol.Region() as output):
                worker.tasks[token] = worker.tasks[token]._replace(output=output)
            case protocol.Reply(token, value):
                worker.lent[token] = value
            case _:
                worker.tasks[message.id] = message
                if self.mode == "on demand" and isinstance(message, protocol.DecodeTask):
                    assert self.runs[message.run].edition, "its pass has not begun"
                    for (_, call), file in message.answers.items():
                        assert file.version == self.version(call.url)

    def tasks(self):
        running = [(slot, worker) for slot, worker in self.workers.items() if not worker.awaited]
        return [(slot, task) for slot, worker in running for task in worker.tasks.values()]

    def says(self, slot, message):
        if isinstance(message, protocol.Request):
            self.workers[slot].asked_for[message.token] = message.task
        self.scheduler.from_worker(slot, message, self.now)
        self.turn()

    @precondition(tasks)
    @rule(pick=PICK, gone=st.booleans())
    def finish_task(self, pick, gone):
        slot, task = take(self.tasks(), pick)
        worker = self.workers[slot]
        if isinstance(task, protocol.CallTask):
            return self.unpack(slot, task)
        if (url := self.lazy_file_of(task)) and task.id not in {*worker.lazy, *worker.cancelled}:
            token, span = next(self.ids), (url, 0, None, None, None, None)
            worker.asked[token], worker.awaited[token] = url, task.id
            call = protocol.ReadPages(span, range(3))
            return self.says(slot, protocol.Request(token, task.id, call))
        del worker.tasks[task.id]
        if isinstance(task, protocol.LookupTask):
            items = [
                Failure("the source", "bad")
                if n in self.bad and n % 2
                else protocol.LookedUpItem(spans_of(n), b"i")
                for n in task.indices
            ]
            return self.says(slot, TaskDone(task.id, {}, items, TaskTimes(0, 0, 0)))
        failures, outcome = {}, None
        if isinstance(task, protocol.CollateTask):
            parts = [self.read(*part) for part in task.parts]
            batch = [parts[p][n] for p, n in zip(task.part_of, task.index_in_part, strict=True)]
            outcome = Written(True, self.write(task.output.offset, batch))
        elif task.id not in worker.cancelled:
            failures, outcome = self.decode(task, gone, worker.lazy.get(task.id))
        seconds = self.seconds * len(getattr(task, "indices", "1"))
        self.says(slot, TaskDone(task.id, failures, outcome, TaskTimes(seconds, 0, seconds)))

    def lazy_file_of(self, task):
        """Every third item has one. Several share each, so that workers share its pages."""
        if self.mode in ("mixed", "on demand") and isinstance(task, protocol.DecodeTask):
            return next((f"{n % 2}/lazy" for n in task.indices if not n % 3), None)

    def unpack(self, slot, task):
        """A record is the URL and version of its shard, and its own index."""
        worker, first = self.workers[slot], shard_of(task.arguments.item_index)
        url, version = self.read(*task.inputs[0])
        assert url == f"{first}/shard"
        made = [pickle.dumps((url, version, n)).ljust(64) for n in (first, first + 2)]
        data = struct.pack("3q", 24, 88, 152) + b"".join(made)
        if not (place := worker.places.pop(task.id, None)):
            return self.says(slot, protocol.Request(task.id, task.id, protocol.GrowOutput(152)))
        if isinstance(place, protocol.Region):
            self.view[place.offset : place.offset + place.size] = data
        else:
            with open(place, "r+b") as file:
                file.write(data)
        del worker.tasks[task.id]
        self.says(slot, TaskDone(task.id, {}, 2, TaskTimes(self.seconds, 0, self.seconds)))

    def decode(self, task, gone, lazy):
        failures, samples = {}, {}
        offsets, sizes, ends = task.inputs
        for (_, call), file in task.answers.items():
            assert self.read(file.offset, file.size)[:2] == (call.url, file.version)
        for at, (index, entry) in enumerate(zip(task.indices, task.entries, strict=True)):
            cached = entry and entry.exists
            files = [self.read(offsets[n], sizes[n]) for n in range(ends[at], ends[at + 1])]
            files += [(url, self.version(url)) for url, *_ in task.local[at]]
            wanted = [] if cached or self.mode == "on demand" else spans_of(index)
            if index in self.records:
                assert [file[2] for file in files] == [index]
                files = [files[0][:2]]
            else:
                assert [url for url, _ in files] == [url for url, *_ in wanted]
            files += [lazy] if lazy else []
            if (cached and gone) or (task.local[at] and (gone or index in self.missing)):
                failures[at] = ENTRY_GONE
            elif index in self.bad:
                failures[at] = Failure("decode", "bad")
            else:
                samples[at] = task.epoch, index, files
        whole = task.collate and not failures
        size = self.write(task.output.offset, list(samples.values()) if whole else samples)
        return failures, Written(whole, size)

    @precondition(tasks)
    @rule(pick=PICK, read=st.booleans())
    def ask(self, pick, read):
        slot, task = take(self.tasks(), pick)
        if read:
            token = next(self.ids)
            url = self.workers[slot].asked[token] = f"{ITEMS + token}/asked"
            self.says(slot, protocol.Request(token, task.id, protocol.ReadFile(url)))
        elif isinstance(task, protocol.DecodeTask | protocol.CollateTask):
            self.says(slot, protocol.Request(task.id, task.id, protocol.GrowOutput(9000)))

    def lent(self):
        return [(slot, token) for slot, worker in self.workers.items() for token in worker.lent]

    @precondition(lent)
    @rule(pick=PICK)
    def copy(self, pick):
        slot, token = take(self.lent(), pick)
        worker = self.workers[slot]
        file = worker.lent.pop(token)
        assert self.read(file.offset, file.size)[0] == worker.asked[token]
        self.says(slot, protocol.Copied([token]))

    @precondition(lambda self: self.workers)
    @rule(pick=PICK, where=st.sampled_from(["idle", "sample", "collate", "replaced"]))
    def crash(self, pick, where):
        slot = take(self.workers, pick)
        self.scheduler.worker_leaving(slot)
        self.turn()
        worker, last = self.workers.pop(slot), Heartbeat(NO_TASK, 0, 0)
        if where == "replaced":
            last = None
        elif worker.tasks:
            task = take(worker.tasks.values(), 0 if where == "idle" else pick)
            whole = where != "sample" or isinstance(task, protocol.CollateTask | protocol.CallTask)
            at = WHOLE_TASK if whole else pick % len(task.indices)
            last = last if where == "idle" else Heartbeat(task.id, at, 0)
            if isinstance(task, protocol.CallTask):
                self.shard_crashes[shard_of(task.arguments.item_index)] += 1
            else:
                key = task.epoch, None if whole else task.indices[at]
                self.crashes[key] = self.crashes.get(key, 0) + 1
        self.scheduler.worker_exited(slot, last, "was killed")
        self.turn()

    # What must hold.

    @rule(steps=st.integers(1, 25), seed=PICK, feeds=st.booleans())
    def work(self, steps, seed=0, feeds=True):
        """Something can always be done, until every wanted step has been handed over."""
        chance = random.Random(seed)
        for _ in range(steps):
            pick, coin = chance.randrange(1000), chance.random() < 0.5
            if self.next_run():
                self.take_batch()
            elif self.may_start() and (not self.tasks() or chance.random() < 0.5):
                self.finish_reads(pick, 2, coin)
            elif self.tasks():
                self.finish_task(pick, coin)
            elif self.queries:
                self.answer_query(pick)
            elif self.scout_tasks and coin:
                self.scout(pick, False)
            elif self.unbegun():
                self.begin()
            elif self.undealt():
                self.deal()
            elif self.unfed():
                if not feeds:
                    return
                self.feed()
            elif self.starting():
                self.start_worker(0)
            elif not self.workers or (self.mode == "on demand" and self.vacancies()):
                self.fork()
            else:
                assert all(run.step == STEPS for run in self.runs.values()), "it is stuck"
                return

    @invariant()
    def nothing_is_overdrawn(self):
        budget, ledger = self.budget, self.scheduler.ledger
        counts = [budget.raw, budget.decoded, budget.samples, *ledger.count]
        assert min(counts) >= 0 and budget.undecoded == sum(ledger.count)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        if self.now % 1:
            self.work(10_000)
            assert all(run.step == STEPS for run in self.runs.values())
        self.replace_runs([], [])
        self.work(10_000)
        while self.held:
            self.let_go(0)
        while self.lent():
            self.copy(0)
        budget, ledger = self.budget, self.scheduler.ledger
        assert (budget.raw, budget.undecoded, budget.decoded, budget.samples) == (0, 0, 0, 0)
        assert not any(ledger.count) and not ledger.dispatchable
        assert self.allocator.used == 0 and not self.claims and not self.reads


def noting(untried, name, method):
    def noted(task, *arguments):
        untried.discard((type(task), name))
        return method(task, *arguments)

    return noted


def test_any_order_of_events_delivers_each_batch_once_and_frees_everything(monkeypatch):
    untried = {
        (old.name, new.name)
        for table in (state.SAMPLE_TRANSITIONS, state.BATCH_TRANSITIONS)
        for old, targets in table.items()
        for new in targets
    }
    kinds = tasks.Lookup, tasks.Decoding, tasks.WrappedDecoding, tasks.Collation
    for kind in *kinds, record_blocks.Unpacking:
        for ending in "finish", "retry":
            untried.add((kind, ending))
            monkeypatch.setattr(kind, ending, noting(untried, ending, getattr(kind, ending)))
    untried.add((tasks.Decoding, "lazily"))
    asked = noting(untried, "lazily", tasks.Decoding.asked_for_pages)
    monkeypatch.setattr(tasks.Decoding, "asked_for_pages", asked)
    move_samples, move_batch = state.Ledger.move_samples, state.Ledger.move_batch

    def samples_moved(ledger, samples, new):
        untried.difference_update((sample.state.name, new.name) for sample in samples)
        return move_samples(ledger, samples, new)

    def batch_moved(ledger, batch, new):
        untried.discard((batch.state.name, new.name))
        return move_batch(ledger, batch, new)

    monkeypatch.setattr(state.Ledger, "move_samples", samples_moved)
    monkeypatch.setattr(state.Ledger, "move_batch", batch_moved)
    run_state_machine_as_test(Pipeline, settings=settings(max_examples=400, stateful_step_count=60))
    # Chance seldom drops a run at just the moment when a batch waits for the sampler.
    machine = Pipeline()
    machine.build("listed", "skip", 10**9, set(), range(ITEMS), 1, True, planned=False)
    machine.work(100, feeds=False)
    machine.want(0, 1, 0, True)
    machine.teardown()
    # Or waits for a worker to collate it.
    machine = Pipeline()
    machine.build("listed", "raise", 1, set(), (), 1, False, planned=True)
    while not any(isinstance(task, protocol.CollateTask) for _, task in machine.tasks()):
        machine.work(1)
    machine.crash(0, "replaced")
    machine.want(0, 1, 0, True)
    machine.teardown()
    assert not untried


def test_lazy_files_are_expected_only_while_tasks_go_on_reading_them(monkeypatch):
    monkeypatch.setattr(tasks, "_LAZY_TASKS", 2)
    machine = Pipeline()
    machine.build("mixed", "raise", 10**9, set(), (), 1, True, True)
    costs = machine.scheduler._dispatcher.costs
    for mode in "mixed", "listed", "mixed":  # the same items, but "listed" ones read no lazy file
        machine.mode, seen = mode, []
        machine.want(0, 0, 0, True)
        for _ in range(300):
            machine.work(1)
            seen.append(costs.lazy)
        assert any(seen) if mode == "mixed" else not seen[-1]
    machine.teardown()


@pytest.mark.parametrize("seed", range(20))
def test_an_overdrawn_budget_never_holds_back_a_page_that_a_worker_waits_for(monkeypatch, seed):
    monkeypatch.setattr(tasks, "_LAZY_TASKS", 0)  # as if other tasks had just made it forget
    machine = Pipeline()
    machine.build("mixed", "raise", 10**9, set(), (), 1e-4, True, True)
    machine.work(seed + 5, seed)
    machine.budget.raw += 10**10
    machine.work(10_000, seed)
    assert all(run.step == STEPS for run in machine.runs.values())
    machine.budget.raw -= 10**10
    machine.teardown()


def test_persistent_workers_hear_of_an_epoch_once_its_files_are_to_be_checked():
    machine = Pipeline()
    machine.build("on demand", "raise", 10**9, set(), (), 1, True, True)
    scheduler, status = machine.scheduler, commands.ReadStatus(8, 4, False)
    scheduler.set_epoch(protocol.SetEpoch(7))
    assert scheduler.advance(status, 1.0) == []
    scheduler.begin(protocol.Begin(machine.unbegun().id))
    forget, told, task, *_ = scheduler.advance(status, 1.0)
    assert type(forget) is commands.ForgetVersions and type(task.message) is protocol.DecodeTask
    assert type(told.message) is protocol.SetEpoch and told.message.epoch == 7
    scheduler.worker_forked(1, 1)
    scheduler.worker_ready(1, 1.0)
    assert scheduler.advance(status, 1.0)[0] == commands.TellWorker(1, protocol.SetEpoch(7))


def test_free_buffers_keep_their_pages_for_reads_that_are_on_their_way():
    machine, size = Pipeline(), 2**20
    machine.build("listed", "raise", 3 * size, set(), (), 1, True, True)
    allocator = machine.allocator
    for pick in range(3):
        machine.grow_read(pick, size)
    allocator.release([allocator.allocate(size) for _ in range(3)])
    machine.turn()
    assert allocator.idle == 3 * size
    allocator.allocate(3 * size)  # the replies turn out to need another size
    machine.turn()
    assert allocator.idle == size


def test_free_buffers_keep_their_pages_in_proportion_to_chunks_outside_the_budget():
    machine, size = Pipeline(), 2**20
    machine.build("listed", "raise", 2 * size, set(), (), 1, True, True)
    allocator = machine.allocator
    chunks = [allocator.allocate(size) for _ in range(40)]
    for released, idle in (chunks[:8], 8 * size), (chunks[8:20], 5 * size), (chunks[20:], 2 * size):
        allocator.release(released)
        machine.turn()
        assert allocator.idle == idle


def test_a_move_that_is_not_in_the_table_is_refused():
    run = state.RunQueue(protocol.RunSpec(0, 0, 0, Plan(0)))
    batch, ledger = state.Batch(0, run, 0, indices_of(0, 0), 0), state.Ledger(Budget(1, 1), None)
    with pytest.raises(AssertionError, match="from NEW to DECODED"):
        ledger.move_samples(batch.samples, state.DECODED)
    with pytest.raises(AssertionError, match="from LOADING to COLLATING"):
        ledger.move_batch(batch, state.COLLATING)


def test_an_unknown_message_raises():
    machine = Pipeline()
    machine.build("listed", "raise", 1, set(), (), 1, True, True)
    with pytest.raises(TypeError, match="unexpected message: Waiting"):
        machine.says(0, protocol.Waiting())
