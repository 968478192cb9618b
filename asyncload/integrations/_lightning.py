"""Exact resume under Lightning."""

import collections
import importlib
import importlib.util
import math
import sys
from collections.abc import Mapping
from typing import Any

from torch.torch_version import TorchVersion
from torch.utils.data import DataLoader

from asyncload._loader.dataset import AsyncDataset, deferred_state, schedule_of
from asyncload._order import guards

_KEY = "asyncload"


def _callback_base() -> Any:
    """Lightning has two names, and a Trainer takes only callbacks from its own."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    if not names:
        old = not importlib.util.find_spec("lightning")
        old = old and importlib.util.find_spec("pytorch_lightning") is not None
        names = ["pytorch_lightning" if old else "lightning.pytorch"]
    packages = [importlib.import_module(name) for name in names]
    for package in packages:
        if TorchVersion(package.__version__) < "2.5":  # older ones keep other counts at a resume
            raise ImportError(
                f"LightningResume needs Lightning 2.5 or later, but {package.__name__} is "
                f"{package.__version__}: pip install --upgrade lightning"
            )
    return type("Callback", tuple(package.Callback for package in packages), {})


_Callback: Any = _callback_base()


class LightningResume(_Callback):  # type: ignore[misc]
    """Keeps the training datasets' places in Lightning's checkpoints, and restores them.

    Lightning does so itself in the simplest case. It does not behind a DataLoader, after
    `estimated_stepping_batches`, or when the world size, batch size or data has changed.
    """

    def __init__(self) -> None:
        self._loaded: list[dict[str, Any]] = []
        # The states after the last two steps.
        self._recent: collections.deque[list[Mapping[str, Any]]] = collections.deque(maxlen=2)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        lightnings = [s for s in loop.get("combined_loader", []) if "source" in s and "cursor" in s]
        self._loaded = checkpoint.get(_KEY, lightnings)
        progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
        over = progress and progress["is_last_batch"]
        if over and len(lightnings) == len(loop.get("combined_loader", [None])):
            loop["combined_loader"] = []  # Lightning would refuse another number of datasets
        elif len(lightnings) == len(self._loaded):
            # Lightning loads its own copies, and may start reading, before training starts.
            for theirs, ours in zip(lightnings, self._loaded, strict=True):
                theirs.update(ours)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # What counts is the batches trained on. Lightning may hold one more: when it saves in the
        # middle of a step, and always if the dataset has no length.
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        if self._recent and _reads_ahead(trainer):
            states = self._recent[0]
        elif self._recent and progress.ready > progress.processed:
            states = self._recent[-1]
        else:
            states = _states(trainer) or [*self._loaded]
        if states:
            checkpoint[_KEY] = [dict(state) for state in states]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        datasets, loaded, self._loaded = _datasets(trainer), self._loaded, []
        over = guards.epoch_is_over(trainer)
        if loaded and len(loaded) != len(datasets) and not over:
            raise ValueError(
                f"the checkpoint has the states of {len(loaded)} AsyncDatasets, but training "
                f"uses {len(datasets)}"
            )
        pairs = list(zip(datasets, loaded, strict=False))
        if _reads_ahead(trainer) and all(schedule_of(d).began_at(state) for d, state in pairs):
            loaded, pairs = [], []
        for dataset, state in pairs:
            dataset.load_state_dict(state)
        if loaded and _reads_ahead(trainer):
            iter(trainer.fit_loop._data_fetcher)
        elif loaded:
            _recount(trainer, datasets)
        self._recent.clear()
        self._recent.append(_states(trainer))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if not _reads_ahead(trainer):
            return
        # No hook follows the read ahead of an epoch's first batch but the profiler's, which
        # Lightning sets anew right after it.
        fetcher = trainer.fit_loop._data_fetcher
        stop_profiler = fetcher._stop_profiler

        def note_states() -> None:
            stop_profiler()
            self._recent.append(_states(trainer))

        fetcher._stop_profiler = note_states

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        for dataset in _datasets(trainer):
            # When Lightning reads ahead, it names the first epoch after that has begun.
            schedule_of(dataset).cancel_request(guards.epoch_of(trainer))
        self._recent.append(_states(trainer))


def _loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def _datasets(trainer: Any) -> list[AsyncDataset]:
    inner = (x.dataset if isinstance(x, DataLoader) else x for x in _loaders(trainer))
    return [dataset for dataset in inner if isinstance(dataset, AsyncDataset)]


def _states(trainer: Any) -> list[Mapping[str, Any]]:
    return [deferred_state(dataset) for dataset in _datasets(trainer)]


def _reads_ahead(trainer: Any) -> bool:
    return bool(trainer.num_training_batches == float("inf"))


def _recount(trainer: Any, datasets: list[AsyncDataset]) -> None:
    """Restate Lightning's count of this epoch's batches in batches of today's size."""
    steps = trainer.num_training_batches
    counted = trainer.fit_loop.epoch_loop.batch_progress.current
    if not counted.processed:
        return
    if guards.epoch_is_over(trainer):
        counted.increment_by(steps - counted.processed)
        return
    for schedule in map(schedule_of, datasets):
        # Only a set that lasts the whole epoch shows how much of that is done.
        if schedule.batched and steps <= (length := guards.steps_of(schedule)) < math.inf:
            saved = schedule.resume_point
            left = 0 if saved and saved.finished else schedule.steps_left()
            if left is not None:
                counted.increment_by(min(int(length) - left, steps) - counted.processed)
                return
