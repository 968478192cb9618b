"""Which pipeline gets the next `stretch` steps. Each rule gives turns until none has room."""

from collections.abc import Iterator

from asyncload._loader.client import PipelineClient
from asyncload._loader.pace import seconds_a_step


def by_room(clients: list[PipelineClient], stretch: int) -> Iterator[PipelineClient]:
    """To the one with most room, which suits pipelines that are alike."""
    rooms = {client: client.room for client in clients}
    while rooms[client := max(rooms, key=rooms.__getitem__)] > 0:
        rooms[client] -= stretch
        yield client


def by_worker(
    clients: list[PipelineClient], step: int, workers: int, window: int
) -> Iterator[PipelineClient]:
    """To the one that has worker `step` mod `workers`, as `wrap` needs. Each may hold `window`."""
    rooms = {client: max(client.room, window - client.unfinished) for client in clients}
    while max(rooms.values()) > 0:
        rooms[client := clients[step % workers % len(clients)]] -= 1
        step += 1
        yield client


def by_finish(clients: list[PipelineClient], stretch: int) -> Iterator[PipelineClient]:
    """To the one that would finish it first, even if that one has no room.

    Batches leave in order. So a slow pipeline must be given steps far ahead, or the fast ones would
    fill their memory and stand idle behind it. A step that is dealt and not begun costs nothing.
    """
    rooms = {client: client.room for client in clients}
    seconds = dict(zip(clients, seconds_a_step([client.pace for client in clients]), strict=True))
    finishes = {client: (client.unfinished + stretch) * seconds[client] for client in clients}
    while max(rooms.values()) > 0:
        client = min(finishes, key=finishes.__getitem__)
        rooms[client] -= stretch
        finishes[client] += stretch * seconds[client]
        yield client
