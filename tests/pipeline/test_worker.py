"""A worker in the training process, with the test playing the I/O process."""

import socket
import types

from asyncload._ipc import protocol
from asyncload._ipc.channel import Channel
from asyncload._workers.io_client import IOClient
from asyncload._workers.producer import SampleProducer, WorkerConfig
from asyncload._workers.seeding import borrowed_generators
from asyncload._workers.worker import Worker

PIPELINE = types.SimpleNamespace(channel=None)


def ask_for_room(producer, client, task):
    """Another task arrives together with the reply."""
    PIPELINE.channel.put(protocol.CallTask(1, echo, "second"))
    PIPELINE.channel.send(protocol.Reply(0, "first"))
    return client.call(protocol.GrowOutput(1), task.id)


def echo(producer, client, task):
    return task.arguments


def test_a_task_that_arrives_during_a_call_is_run_without_another_message():
    ours, theirs = socket.socketpair()
    with ours, theirs, borrowed_generators():
        pipeline = PIPELINE.channel = Channel(ours)
        client = IOClient(Channel(theirs), None, None, inline=True)
        worker = Worker(WorkerConfig(SampleProducer(), None, None, True, None), client)
        worker.start(0, 1, 0)
        pipeline.send(protocol.CallTask(0, ask_for_room, None))
        worker.catch_up()
        answers = [m.outcome for m in pipeline.receive() if type(m) is protocol.TaskDone]
    assert answers == ["first", "second"]
