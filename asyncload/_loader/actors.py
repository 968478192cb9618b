"""A dataset's pipelines on other machines: starting them, replacing them, and giving up."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from asyncload import _machine
from asyncload._errors import AsyncloadError
from asyncload._ipc import code_transfer
from asyncload._ipc.code_transfer import PackedCode
from asyncload._ipc.protocol import LoadCode, Settings, Share
from asyncload._loader.client import ClientState, PipelineClient
from asyncload._loader.cluster import Cluster
from asyncload._loader.pace import Pace
from asyncload._loader.remote import RemoteProcess, Uploads
from asyncload._loader.run import Run


def share_settings(settings: Settings, cluster: Cluster) -> tuple[Settings, Settings]:
    """This machine's settings and each actor's. Totals that the user gave are split evenly."""
    parts = cluster.actors + cluster.local
    totals = {name: getattr(settings, name) for name in ("io_concurrency", "prefetch_bytes")}
    shares: dict[str, Any] = {
        name: n and Share(parts - 1, parts).of(n) for name, n in totals.items()
    }
    memory = _machine.memory(settings.local_ranks) // parts
    local = dataclasses.replace(settings, **shares, trainer_memory=memory)
    return local, dataclasses.replace(
        local, num_workers=cluster.cpus_each, local_ranks=1, on_actor=True
    )


class Actors:
    """Keeps the cluster's number of actors asked for.

    An actor hears of no run until it has loaded the user's code and `admit` has let it join. So
    training never waits on one that the cluster may never place.
    """

    def __init__(self, cluster: Cluster, settings: Settings, warn: Callable[[str], None]) -> None:
        self.cluster = cluster
        self.starting: list[PipelineClient] = []
        self.joined: list[PipelineClient] = []
        self._settings = settings
        self._warn = warn
        self._processes: dict[PipelineClient, RemoteProcess] = {}
        self._unplaced_seconds = 0.0  # for which training has waited with none placed

    def start(self, tables: int) -> None:
        """`tables` is their packed file."""
        settings = code_transfer.pack(self._settings).fd
        try:
            self._uploads = Uploads(self.cluster, self._settings.timeout, [settings, tables])
        finally:
            os.close(settings)
        for _ in range(self.cluster.actors):
            self._launch()

    def load(self, message: LoadCode, code: PackedCode) -> None:
        """Send the code to those that lack it. Each keeps its own number of workers."""
        self._uploads.put_code(message.generation, code.fd)
        for client in self._processes:
            if client.generation != message.generation:
                client.load(message._replace(workers=0), code)

    def admit(self, runs: list[Run]) -> None:
        """Let those that have become ready join in these runs."""
        for client in [c for c in self.starting if c.state is ClientState.RUNNING]:
            self.starting.remove(client)
            self.joined.append(client)
            client.want(runs)

    def remove(self, lost: PipelineClient) -> str:
        """Forget one, ask for another, and say what happened. `load` must follow."""
        process = self._processes.pop(lost)
        (self.joined if lost in self.joined else self.starting).remove(lost)
        lost.close(0)
        self._launch()
        where = f"The actor on {process.machine}" if process.machine else "A new actor"
        return f"{where} was lost: {process.ending}"

    def placed(self) -> PipelineClient | None:
        """Any that has a machine, and so can say what it is waiting for."""
        return next((client for client, p in self._processes.items() if p.machine), None)

    def count_wait(self, seconds: float) -> None:
        """Training has waited this much longer, with no pipeline of its own. It may be too long."""
        self._unplaced_seconds = 0.0 if self.placed() else self._unplaced_seconds + seconds
        if self._unplaced_seconds >= (timeout := self._settings.timeout):
            raise AsyncloadError(
                f"no actor has started in timeout={timeout:g} s, and local=False leaves no other "
                f"way to make a batch. {self.cluster.describe_needs()}"
            )

    def _launch(self) -> None:
        process = RemoteProcess(self.cluster, self._uploads, self._settings.timeout)
        self.starting.append(client := PipelineClient(process, self._warn, Pace()))
        self._processes[client] = process
        client.send(Share(0, 1))


def join_figures(local: list[dict[str, Any]], remote: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Ready both kinds to be added up. The local ones' shares of time make up one machine's."""
    machines = bool(local) + len(remote)
    return [
        figures
        | {name: figures[name] / machines for name in ("worker_seconds", "io_seconds")}
        | {"_actors": number >= len(local)}
        for number, figures in enumerate(local + remote)
    ]
