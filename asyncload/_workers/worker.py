"""Runs the tasks that the I/O process sends, and writes their results to shared memory."""

import contextlib
import functools
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from asyncload._ipc.arena import WHOLE_TASK
from asyncload._ipc.channel import wait
from asyncload._ipc.messages import Collate, Failure, Lookup, Place, Task, Traits, Written
from asyncload._ipc.serialization import Packer, unpack
from asyncload._workers import seeding
from asyncload._workers.collate import deferred_collate
from asyncload._workers.host import ChannelHost
from asyncload._workers.padding import without_torch
from asyncload._workers.recipe import Recipe
from asyncload._workers.seats import largest_row, take_seats, use_seats
from asyncload._workers.timing import Timing

# Gives a batch's samples, untouched by any earlier attempt to collate them.
Samples = Callable[[], list[Any]]

_TORCH_WORKER = "torch.utils.data._utils.worker"


def load(recipe: Recipe, host: ChannelHost) -> Traits:
    host.settings = recipe.settings
    program = recipe.program
    size = pickle.dumps(program.load(host))
    default = recipe.collate_fn is None
    return Traits(size, program.whole_batches, program.overlap, default, program.stall_advice)


class Worker:
    def __init__(self, recipe: Recipe, host: ChannelHost) -> None:
        self._recipe = recipe
        self._program = recipe.program
        self._host = host
        self._numbers = {id(value): number for number, value in enumerate(host.classes)}
        self._parked: dict[int, Task] = {}
        self._timing = Timing(host)

    def start(self, number: int, count: int, seed: int) -> None:
        key = seeding.seed_sample(seed, 0, number, seeding.START)
        if not self._host.inline and (module := sys.modules.get(_TORCH_WORKER)):
            module._worker_info = module.WorkerInfo(  # type: ignore[attr-defined]
                id=number, num_workers=count, seed=key >> 1, dataset=self._program.dataset
            )
        self._program.start(self._host)
        if self._recipe.worker_init_fn and not self._host.inline:
            self._recipe.worker_init_fn(number)
        self._host.unmark()
        self._host.channel.send(("ready",))

    def serve(self) -> None:
        """Work until the channel closes, which raises `Closed`."""
        while True:
            wait([self._host.channel], None)
            self.catch_up()

    def catch_up(self) -> None:
        """Handle all that has arrived."""
        host = self._host
        host.receive()
        if not host.inbox:
            return
        flushed, looked = 0.0, time.monotonic()
        self._timing.begin()
        while host.inbox:
            message = host.inbox.popleft()
            self._handle(*message)
            host.unmark()
            now = time.monotonic()
            # Each write wakes the I/O process, so it is made only for what is awaited.
            if host.awaited and now - flushed > 0.001:
                flushed = now
                host.flush()
            # Only after a reply, or tasks that never park could keep replies waiting for ever.
            if message[0] == "reply" and not host.inline and now - looked > 0.02:
                looked = now
                host.receive()
        self._timing.pause()
        host.flush()

    def _handle(self, kind: str, *args: Any) -> None:
        if kind == "task":
            task = self._parked[args[0].id] = args[0]
            self._program.run(task, functools.partial(self._finish, task.id))
        elif kind == "place" and args[0] in self._parked:
            self._parked[args[0]] = self._parked[args[0]]._replace(out=args[1])
        elif kind == "reply":
            self._host.deliver(*args)
        elif kind == "collate":
            self._collate(args[0])
        elif kind == "lookup":
            self._look_up(args[0])
        elif kind == "cancel" and (task := self._parked.pop(args[0], None)):
            self._program.cancel(task)
            self._report(task.id, {}, None)

    def _look_up(self, task: Lookup) -> None:
        found = self._program.look_up(task)  # type: ignore[attr-defined]
        self._host.post(("found", task.id, found))

    def _finish(self, number: int, samples: list[Any]) -> None:
        task = self._parked.pop(number)
        if self._recipe.transform and not self._program.transforms_itself:
            samples = [self._transform(task, slot, s) for slot, s in enumerate(samples)]
        failures = {slot: s for slot, s in enumerate(samples) if type(s) is Failure}
        self._host.mark(task, WHOLE_TASK)
        outcome = None
        with self._timing.writing():
            out = task.out or self._late_place(task)
            if task.whole and not failures:
                outcome = self._write_batch(task, out, lambda: samples, task.positions[0])
            if outcome is None or type(outcome) is Failure:  # the long way tells who is at fault
                outcome = self._write_part(task, out, samples, failures)
        self._report(task.id, failures, outcome)

    def _transform(self, task: Task, slot: int, sample: Any) -> Any:
        if type(sample) is Failure or not self._recipe.transform:
            return sample
        self._host.mark(task, slot)
        seeding.seed_sample(task.seed, task.epoch, task.positions[slot], seeding.TRANSFORM)
        try:
            return self._recipe.transform(sample)
        except BaseException as error:
            return self._failure(error, "transform")

    def _collate(self, task: Collate) -> None:
        self._host.mark(task, WHOLE_TASK)
        view = self._host.arena.view
        # The user's function might keep a sample, and the parts' memory is about to be reused.
        copy = (lambda *_: True) if self._recipe.collate_fn else None

        def samples() -> list[Any]:
            classes = self._host.classes
            parts = [unpack(view[at : at + n], classes, copy, view) for at, n in task.parts]
            return [parts[part][slot] for part, slot in task.picks]

        with self._timing.writing():
            outcome = self._write_batch(task, task.out, samples, task.position)
        self._report(task.id, {}, outcome)

    def _write_batch(
        self, task: Task | Collate, out: Place, samples: Samples, position: int
    ) -> Any:
        """Returns a `Written` or a `Failure`."""
        recipe, stage = self._recipe, "collate_fn"
        try:
            with _outside_torch_worker():
                if recipe.collate_fn:
                    batch = self._user_collate(task, samples, position)
                else:
                    batch = deferred_collate(samples()) if recipe.batched else samples()[0]
            stage = "pickling the batch"
            packer = self._pack(batch)
        except BaseException as error:
            return self._failure(error, stage)
        seated = task.seated if type(task) is Collate else 0
        if seated and use_seats(packer, self._host.arena.address + out.offset, out.room, seated):
            self._write(task, out, packer)
            return Written("batch", out.room + seated, seated)
        return Written("batch", self._write(task, out, packer), row=largest_row(packer))

    def _user_collate(self, task: Task | Collate, samples: Samples, position: int) -> Any:
        """A call that is the first to import torch is repeated, now that torch can be seeded."""
        recipe, had_torch = self._recipe, "torch" in sys.modules
        assert recipe.collate_fn
        given = samples()
        seeding.seed_sample(task.seed, task.epoch, position, seeding.COLLATE)
        batch = without_torch(recipe.collate_fn)(given if recipe.batched else given[0])
        if had_torch or "torch" not in sys.modules:
            return batch
        return self._user_collate(task, samples, position)

    def _write_part(
        self, task: Task, out: Place, samples: list[Any], failures: dict[int, Failure]
    ) -> Any:
        good = {slot: s for slot, s in enumerate(samples) if slot not in failures}
        try:
            packer = self._pack(good)
        except Exception:
            for slot, sample in list(good.items()):
                try:
                    self._pack(sample)
                except Exception as error:
                    failures[slot] = self._failure(error, "pickling the sample")
                    del good[slot]
            packer = self._pack(good)
        seats = [seat for slot, seat in enumerate(out.seats) if slot in good]
        seated = take_seats(packer, self._host.arena.view, out.row, seats)
        return Written("part", self._write(task, out, packer), seated)

    def _pack(self, value: Any) -> Packer:
        return Packer(self._numbers, self._host.classes if self._host.inline else None).pack(value)

    def _write(self, task: Task | Collate, out: Place, packer: Packer) -> int:
        fits = packer.size <= out.room
        offset = out.offset if fits else self._host.call("room", (packer.size,), task)
        packer.write(self._host.arena.view[offset : offset + packer.size])
        return packer.size

    def _late_place(self, task: Task) -> Place:
        """One that came while the task ran saves waiting for the answer to a request."""
        inbox = self._host.inbox
        inbox += self._host.channel.receive()  # unsorted, or new tasks could starve replies
        sent = next((m[2] for m in inbox if m[:2] == ("place", task.id)), None)
        place: Place = sent or self._host.call("place", (), task)
        return place

    def _failure(self, error: BaseException, stage: str) -> Failure:
        if self._host.inline and isinstance(error, KeyboardInterrupt | SystemExit):
            raise error
        return Failure.of(error, stage=stage)

    def _report(self, task: int, failures: dict[int, Failure], outcome: Any) -> None:
        self._host.post(("done", task, failures, outcome, self._timing.take()))
        self._host.flush()


@contextlib.contextmanager
def _outside_torch_worker() -> Iterator[None]:
    """In what it takes for its own worker, torch collates into `/dev/shm`, which may be tiny."""
    module: Any = sys.modules.get(_TORCH_WORKER)
    if module is None:
        yield
        return
    info, module._worker_info = module._worker_info, None
    try:
        yield
    finally:
        module._worker_info = info
