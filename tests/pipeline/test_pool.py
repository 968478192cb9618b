"""The pool's deadlines, with the test playing the fork server and calling each check."""

import asyncio
import os
import socket

import pytest
import uvloop

from asyncload._ipc import arena, protocol
from asyncload._ipc.channel import Channel
from asyncload._pipeline import pool
from asyncload._pipeline.pool import Turns
from asyncload._pipeline.scheduler import Activity
from asyncload._pipeline.sizing import Sizing


class Scheduler:
    scouting = None

    def activity(self, slot):
        return Activity.IDLE

    def code_changed(self, producer):
        pass


def test_loading_is_timed_in_checks_so_a_suspension_costs_one(monkeypatch):
    async def main():
        ours, theirs = socket.socketpair()
        with open(arena.create()) as memory:
            shared = arena.Arena(memory.fileno())
        said = []
        workers = pool.WorkerPool(
            ours, shared, Scheduler(), Sizing(1, 1), 4, said.append, Turns(int)
        )
        workers.load(protocol.LoadCode(1, 0, [], []), os.open(os.devnull, os.O_RDONLY))
        await asyncio.sleep(0)
        monkeypatch.setattr(pool, "monotonic", lambda: 1e12)
        for _ in range(60):
            workers._check()
        assert not said
        workers._check()
        workers.close()
        Channel(theirs).close()
        return said

    [broken] = uvloop.run(main())
    assert broken.failure.summary.startswith("no progress for 60 s. If an import")


@pytest.mark.parametrize(("queued_each", "silence"), [(0, 10), (0.9, 1.9)])
def test_queueing_for_a_core_is_not_silence(monkeypatch, queued_each, silence):
    async def main():
        ours, theirs = socket.socketpair()
        with theirs, open(arena.create()) as memory:
            shared = arena.Arena(memory.fileno())
            workers = pool.WorkerPool(ours, shared, Scheduler(), Sizing(1, 1), 4, print, Turns(int))
            worker = pool.WorkerHandle(0)
            for check in range(11):
                queued = 1 + check * queued_each
                monkeypatch.setattr(pool._machine, "seconds_queued", lambda _, q=queued: q)
                workers._count_silence(worker)
            workers.close()
            return worker.silence

    assert uvloop.run(main()) == pytest.approx(silence)
