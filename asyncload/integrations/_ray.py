"""Runs pipelines in Ray actors. Ray places them and carries their messages and batches."""

import contextlib
from concurrent.futures import Future
from typing import Any

import ray
from ray import exceptions

from asyncload._arguments import flag, whole
from asyncload._errors import AsyncloadError
from asyncload._ipc.arena import MAX_WORKERS
from asyncload._loader.cluster import Actor, Cluster
from asyncload._loader.host import PipelineHost
from asyncload._wrap import spool

_MAX_CPUS = MAX_WORKERS // 4  # as for `num_workers`
_THREADS = 8  # of an actor: one receives, one sends, and the rest answer questions
_OWN_OPTIONS = {
    "num_cpus": "use cpus_each",
    "name": "there are several actors, and several ranks",
    "get_if_exists": "an actor serves one dataset",
    "lifetime": "actors end with their dataset",
    "max_concurrency": "an actor needs its own number of threads",
    "max_pending_calls": "asyncload limits its own calls",
    "max_restarts": "asyncload replaces a lost actor itself",
    "max_task_retries": "asyncload replaces a lost actor itself",
}
_RESOURCES = ("num_gpus", "memory", "resources", "accelerator_type", "label_selector")
_LOSSES = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
)


class AsyncloadPipeline(PipelineHost):
    """The actor's class, whose name Ray shows in its dashboard and in `ps`."""

    def machine(self) -> str:
        return f"Ray node {ray.util.get_node_ip_address()}"

    def close(self, seconds: float) -> None:
        super().close(seconds)
        spool.sweep()


_SHUT_DOWN = "Ray was shut down while the dataset was using it"
_ACTOR_CLASS: Any = ray.remote(AsyncloadPipeline)


class RayActor(Actor):
    def __init__(self, options: dict[str, Any]) -> None:
        self._session = _session()
        self._handle = _ACTOR_CLASS.options(**options).remote()

    def call(self, method: str, *arguments: Any) -> "Future[Any]":
        self._check_session()
        future: Future[Any] = getattr(self._handle, method).remote(*arguments).future()
        return future

    def kill(self) -> None:
        with contextlib.suppress(AsyncloadError, exceptions.RayError):
            self._check_session()
            ray.kill(self._handle)

    def _check_session(self) -> None:
        if not ray.is_initialized() or _session() != self._session:
            raise AsyncloadError(_SHUT_DOWN)


class RayWorkers(Cluster):
    """For `decode_on=`: read and decode in Ray actors, and get the same batches.

    It joins the cluster that this process has initialised. Each dataset on each rank has actors of
    its own, which start at its first use and end with it.

    Args:
        actors: How many actors to ask for. Each reads from storage for itself.
        cpus_each: The CPUs that each actor reserves, and its number of decoding processes.
        local: Whether this machine's own workers make batches too.
        **options: Ray's actor options, such as `resources` or `runtime_env`. Ray shows them to
            all who use the cluster, so put credentials in `storage_options` instead.
    """

    def __init__(
        self, actors: int, cpus_each: int = 1, *, local: bool = True, **options: Any
    ) -> None:
        self.actors = whole("actors", actors)
        self.cpus_each = whole("cpus_each", cpus_each)
        if self.cpus_each > _MAX_CPUS:
            raise ValueError(f"cpus_each must be at most {_MAX_CPUS}, got {cpus_each!r}")
        self.local = flag("local", local)
        for name in options.keys() & _OWN_OPTIONS.keys():
            raise ValueError(f"{name} cannot be given to RayWorkers: {_OWN_OPTIONS[name]}")
        # A strategy also keeps the actors out of a placement group that Ray Train made for itself.
        strategy = {} if "placement_group" in options else {"scheduling_strategy": "SPREAD"}
        self._options = strategy | options | {"num_cpus": self.cpus_each}
        self._options["max_concurrency"] = _THREADS
        _ACTOR_CLASS.options(**self._options)  # which checks them

    def __repr__(self) -> str:
        return f"RayWorkers(actors={self.actors}, cpus_each={self.cpus_each}, local={self.local})"

    def put(self, value: Any) -> Any:
        _session()
        return ray.put(value)

    def start_actor(self) -> Actor:
        if not ray.is_initialized():  # `put` came first; a shutdown may look like a lost actor
            raise AsyncloadError(_SHUT_DOWN)
        return RayActor(self._options)

    def is_loss(self, error: BaseException) -> bool:
        return isinstance(error, _LOSSES) and not getattr(error, "actor_init_failed", False)

    def describe_needs(self) -> str:
        _session()
        more = "".join(f", {n}={self._options[n]!r}" for n in _RESOURCES if n in self._options)
        return (
            f"Each of the {self.actors} needs {self.cpus_each} CPUs on one node{more}; the cluster "
            f"has {ray.cluster_resources().get('CPU', 0):g} CPUs in all. Every dataset on every "
            "rank has its own actors: add nodes, or lower actors or cpus_each."
        )


def _session() -> str:
    """Names our connection to Ray. Without one, any call to Ray would start a new cluster."""
    if not ray.is_initialized():
        raise AsyncloadError(
            "decode_on=RayWorkers(...) needs a Ray cluster: call ray.init() in this process first, "
            "as in ray.init(address='auto'). Under torchrun, every rank calls it."
        )
    return str(ray.get_runtime_context().get_worker_id())
