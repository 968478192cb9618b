"""Checks the dataset's options, but for those about order, which the schedule checks."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, Literal

import torch

from asyncload._arguments import check_options, flag, parse_size
from asyncload._cache.store import cache_folders
from asyncload._ipc.arena import MAX_WORKERS
from asyncload._ipc.protocol import Settings
from asyncload._loader.cluster import Cluster
from asyncload._order.options import OrderOptions
from asyncload._order.ranks import local_ranks
from asyncload._storage.registered import with_registrations

_MAX_IO_PROCESSES = 32  # each needs a worker, and "auto" may stop at as many of those
_AUTO: Any = "auto"  # as an option is given; once checked, it is `None`


def split_options(options: dict[str, Any]) -> "tuple[LoaderOptions, dict[str, Any]]":
    """The checked options, and as they are, those that the schedule's `OrderOptions` checks."""
    order = {name: options[name] for name in _names(OrderOptions) if name in options}
    return LoaderOptions(**{k: v for k, v in options.items() if k not in order}), order


def _names(options: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(options)]


def check_function(name: str, value: Any) -> Callable[[Any], Any] | None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, got {value!r}")
    return value  # type: ignore[no-any-return]


def count(name: str, value: Any, least: int, most: float = math.inf, auto: str = "") -> int:
    bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
    advice = f"{name} must be {auto}a whole number, {bounds}, got {value!r}"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise (ValueError if auto and isinstance(value, str) else TypeError)(advice)
    if not least <= operator.index(value) <= most:
        raise ValueError(advice)
    return operator.index(value)


def _auto_count(name: str, value: Any, least: int, most: float = math.inf) -> int | None:
    return None if _is_auto(value) else count(name, value, least, most, '"auto" or ')


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _validation(value: Any) -> bool | Literal["run"]:
    if not isinstance(value, str):
        return flag("cache_validate", value)
    if value != "run":
        raise ValueError(f'cache_validate must be True, "run" or False, got {value!r:.80}')
    return "run"


def _device(value: Any) -> torch.device | None:
    try:
        return None if value is None else torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device must name a torch device, such as 'cuda', got {value!r}"
        ) from error


def _seconds(value: Any) -> float:
    advice = f"timeout must be a positive number of seconds, got {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(advice)
    if not float(value) > 0:
        raise ValueError(advice)
    return min(float(value), 1e8)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)  # `storage_options` may hold secrets
class LoaderOptions:
    """The options that are not about order. Making one checks them.

    It takes them as the user gives them. The types are those of the checked forms, in which `None`
    stands for "auto".
    """

    transform: Callable[[Any], Any] | None = None
    collate_fn: Callable[[Any], Any] | None = None
    worker_init_fn: Callable[[int], Any] | None = None
    io_concurrency: int | None = _AUTO
    io_processes: int | None = _AUTO
    num_workers: int | None = _AUTO
    decode_on: Cluster | None = None
    prefetch_bytes: int | None = _AUTO
    cache_dir: dataclasses.InitVar[Any] = None
    cache_folders: list[str] = dataclasses.field(init=False)
    cache_size: int | None = None
    cache_validate: bool | Literal["run"] = True
    cache_decoded: str | None = None
    storage_options: dict[str, Any] | None = None
    on_error: str = "raise"
    max_errors: float = 100  # infinite for no limit
    timeout: float = 300
    pin_memory: bool = False
    device: torch.device | None = None

    def __post_init__(self, cache_dir: Any) -> None:
        for name in ("transform", "collate_fn", "worker_init_fn"):
            check_function(name, getattr(self, name))
        self._check_resources()
        self._check_cache(cache_dir)
        self.storage_options = check_options(self.storage_options)
        if (on_error := self.on_error) not in ("raise", "replace", "skip"):
            raise ValueError(f"on_error must be 'raise', 'replace' or 'skip', got {on_error!r}")
        most = self.max_errors
        self.max_errors = math.inf if most is None else count("max_errors", most, 0)
        self.timeout = _seconds(self.timeout)
        self.pin_memory = flag("pin_memory", self.pin_memory)
        self.device = _device(self.device)

    def _check_resources(self) -> None:
        self.io_concurrency = _auto_count("io_concurrency", self.io_concurrency, 1)
        self.num_workers = _auto_count("num_workers", self.num_workers, 0, MAX_WORKERS // 4)
        self.io_processes = _auto_count("io_processes", self.io_processes, 1, _MAX_IO_PROCESSES)
        if not isinstance(cluster := self.decode_on, Cluster | None):
            raise TypeError(
                f"decode_on must be an asyncload.integrations.RayWorkers, got {cluster!r:.80}"
            )
        self.check_shares()
        size: Any = self.prefetch_bytes
        self.prefetch_bytes = None if _is_auto(size) else parse_size("prefetch_bytes", size)

    def _check_cache(self, cache_dir: Any) -> None:
        self.cache_folders = cache_folders(cache_dir)
        if self.cache_size is not None:
            self.cache_size = parse_size("cache_size", self.cache_size)
        self.cache_validate = _validation(self.cache_validate)
        label = self.cache_decoded
        if label is not None and not (isinstance(label, str) and label):
            raise TypeError(f"cache_decoded must be a label such as 'v1', got {label!r}")
        if label and not self.cache_folders:
            raise ValueError(
                f"cache_decoded={label!r} needs a cache: pass cache_dir, or set ASYNCLOAD_CACHE_DIR"
            )

    def check_shares(self) -> None:
        """Raise unless each pipeline can have a worker and a read of its own."""
        if self.decode_on and self.num_workers == 0:
            raise ValueError(
                "num_workers=0 decodes in this process, so it cannot go with decode_on. To decode "
                "on the cluster alone, leave num_workers out and give RayWorkers local=False."
            )
        for name in ("num_workers", "io_concurrency"):
            total = getattr(self, name)
            if self.io_processes and total is not None and self.io_processes > max(1, total):
                raise ValueError(
                    f"io_processes={self.io_processes} needs {name} to be at least that or "
                    f'"auto", as it is shared among them; got {total}'
                )

    def settings(self, reads_on_demand: bool, even_batches: bool) -> Settings:
        """What the helper processes need: the options that `Settings` names, and a few facts."""
        shared = {name: vars(self)[name] for name in _names(Settings) if name in vars(self)}
        shared["storage_options"] = with_registrations(self.storage_options)
        return Settings(
            **shared,
            omit_bad_batches=self.on_error == "skip" and not even_batches,
            local_ranks=local_ranks(),
            reads_on_demand=reads_on_demand,
        )

    def fixed(self) -> frozenset[str]:
        """The options that the user set, of those that a report may advise on."""
        names = ("io_concurrency", "io_processes", "num_workers", "prefetch_bytes", "cache_decoded")
        given = {name for name in names if getattr(self, name) is not None}
        if self.decode_on:
            given.add("decode_on")
        return frozenset(given | ({"cache_dir"} if self.cache_folders else set()))
