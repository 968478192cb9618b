"""Checks the dataset's options, but for those about order, which the schedule checks."""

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
from asyncload._order.ranks import local_ranks
from asyncload._storage.registered import with_registrations

_MAX_IO_PROCESSES = 32  # each needs a worker, and "auto" may stop at as many of those

ORDER_OPTIONS = (
    *("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler"),
    *("seed", "shard", "rank", "world_size", "even_batches", "any_key"),
)


def split_options(options: dict[str, Any]) -> "tuple[LoaderOptions, dict[str, Any]]":
    """The checked options, and those about order as they are."""
    order = {name: value for name, value in options.items() if name in ORDER_OPTIONS}
    return LoaderOptions(**{k: v for k, v in options.items() if k not in order}), order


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


class LoaderOptions:
    """The options in their checked forms, where `None` stands for "auto"."""

    decode_on: Cluster | None = None  # an older pickle has none

    def __init__(
        self,
        *,
        transform: Any = None,
        collate_fn: Any = None,
        worker_init_fn: Any = None,
        io_concurrency: Any = "auto",
        io_processes: Any = "auto",
        num_workers: Any = "auto",
        decode_on: Any = None,
        prefetch_bytes: Any = "auto",
        cache_dir: Any = None,
        cache_size: Any = None,
        cache_validate: Any = True,
        cache_decoded: Any = None,
        storage_options: Any = None,
        on_error: Any = "raise",
        max_errors: Any = 100,
        timeout: Any = 300,
        pin_memory: Any = False,
        device: Any = None,
    ) -> None:
        self.transform = check_function("transform", transform)
        self.collate_fn = check_function("collate_fn", collate_fn)
        self.worker_init_fn = check_function("worker_init_fn", worker_init_fn)
        self.io_concurrency = _auto_count("io_concurrency", io_concurrency, 1)
        self.num_workers = _auto_count("num_workers", num_workers, 0, MAX_WORKERS // 4)
        self.io_processes = _auto_count("io_processes", io_processes, 1, _MAX_IO_PROCESSES)
        if decode_on is not None and not isinstance(decode_on, Cluster):
            raise TypeError(
                f"decode_on must be an asyncload.integrations.RayWorkers, got {decode_on!r:.80}"
            )
        self.decode_on = decode_on
        self.check_shares()
        self.prefetch_bytes = (
            None if _is_auto(prefetch_bytes) else parse_size("prefetch_bytes", prefetch_bytes)
        )
        self.cache_folders = cache_folders(cache_dir)
        self.cache_size = None if cache_size is None else parse_size("cache_size", cache_size)
        self.cache_validate = _validation(cache_validate)
        if cache_decoded is not None and not (isinstance(cache_decoded, str) and cache_decoded):
            raise TypeError(f"cache_decoded must be a label such as 'v1', got {cache_decoded!r}")
        if cache_decoded and not self.cache_folders:
            raise ValueError(
                f"cache_decoded={cache_decoded!r} needs a cache: pass cache_dir, or set "
                "ASYNCLOAD_CACHE_DIR"
            )
        self.cache_decoded: str | None = cache_decoded
        self.storage_options = check_options(storage_options)
        if on_error not in ("raise", "replace", "skip"):
            raise ValueError(f"on_error must be 'raise', 'replace' or 'skip', got {on_error!r}")
        self.on_error: str = on_error
        self.max_errors = math.inf if max_errors is None else count("max_errors", max_errors, 0)
        advice = f"timeout must be a positive number of seconds, got {timeout!r}"
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
            raise TypeError(advice)
        if not float(timeout) > 0:
            raise ValueError(advice)
        self.timeout = min(float(timeout), 1e8)
        self.pin_memory = flag("pin_memory", pin_memory)
        self.device = _device(device)

    def check_shares(self) -> None:
        """Each pipeline needs a worker and a read of its own."""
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
        return Settings(
            io_concurrency=self.io_concurrency,
            num_workers=self.num_workers,
            prefetch_bytes=self.prefetch_bytes,
            cache_folders=self.cache_folders,
            cache_size=self.cache_size,
            cache_validate=self.cache_validate,
            cache_decoded=self.cache_decoded,
            storage_options=with_registrations(self.storage_options),
            on_error=self.on_error,
            max_errors=self.max_errors,
            omit_bad_batches=self.on_error == "skip" and not even_batches,
            timeout=self.timeout,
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
