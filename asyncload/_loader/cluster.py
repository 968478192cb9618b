"""All that the loader needs of a cluster. `integrations` has the one for Ray."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any


class Actor(ABC):
    """A `PipelineHost` on some machine, or one that the cluster has yet to place."""

    @abstractmethod
    def call(self, method: str, *arguments: Any) -> "Future[Any]":
        """Call one of the host's methods, without waiting. Calls may overlap, in any order.

        An argument that came from `Cluster.put` arrives as its value.
        """

    @abstractmethod
    def kill(self) -> None:
        """End it, or withdraw the request for it. It neither waits nor raises."""


class Cluster(ABC):
    """Other machines to decode on. It is only a description, so it can be pickled and shared."""

    actors: int
    cpus_each: int
    local: bool  # the training machine's own workers make batches too

    @abstractmethod
    def put(self, value: Any) -> Any:
        """Store a value once, for any number of calls to take as an argument."""

    @abstractmethod
    def start_actor(self) -> Actor:
        """Ask for one more actor, without waiting for it."""

    @abstractmethod
    def is_loss(self, error: BaseException) -> bool:
        """Whether a call failed because its actor has gone, so that a new one would do."""

    @abstractmethod
    def describe_needs(self) -> str:
        """What an actor that cannot be placed is asking for, and what to do about it."""
