"""Exact resume under Lightning."""

import collections
import importlib
import importlib.util
import sys
from typing import Any

from torch.utils.data import DataLoader

from asyncload._loader.dataset import AsyncDataset, schedule_of

_KEY = "asyncload"


def _callback_base() -> Any:
    """Lightning has two names, and a Trainer takes only callbacks from its own."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    if not names:
        old = not importlib.util.find_spec("lightning")
        old = old and importlib.util.find_spec("pytorch_lightning") is not None
        names = ["pytorch_lightning" if old else "lightning.pytorch"]
    return type("Callback", tuple(importlib.import_module(name).Callback for name in names), {})


_Callback: Any = _callback_base()


class LightningResume(_Callback):  # type: ignore[misc]
    """Keeps the training datasets' places in Lightning's checkpoints, and restores them.

    Lightning does so itself in the simplest case. It does not behind a DataLoader, after
    `estimated_stepping_batches`, or when the world size or batch size has changed.
    """

    def __init__(self) -> None:
        self._loaded: list[dict[str, Any]] = []
        # The states after the last two steps.
        self._recent: collections.deque[list[dict[str, Any]]] = collections.deque(maxlen=2)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        lightnings = [s for s in loop.get("combined_loader", []) if "source" in s and "cursor" in s]
        self._loaded = checkpoint.get(_KEY, lightnings)
        if len(lightnings) == len(self._loaded):
            # Lightning loads its own copies, and may start reading, before training starts.
            for theirs, ours in zip(lightnings, self._loaded, strict=True):
                theirs.update(ours)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # What counts is the batches trained on. Lightning may hold one more: when it saves in the
        # middle of a step, and always if the dataset has no length.
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        if self._recent and _reads_ahead(trainer):
            checkpoint[_KEY] = self._recent[0]
        elif self._recent and progress.ready > progress.processed:
            checkpoint[_KEY] = self._recent[-1]
        elif states := _states(trainer) or self._loaded:
            checkpoint[_KEY] = states

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        datasets, loaded, self._loaded = _datasets(trainer), self._loaded, []
        if loaded and len(loaded) != len(datasets):
            raise ValueError(
                f"the checkpoint has the states of {len(loaded)} AsyncDatasets, but training "
                f"uses {len(datasets)}"
            )
        pairs = list(zip(datasets, loaded, strict=False))
        if _reads_ahead(trainer) and all(schedule_of(d).began_at(state) for d, state in pairs):
            loaded, pairs = [], []
        for dataset, state in pairs:
            dataset.load_state_dict(state)
        self._name_epoch(trainer)
        if loaded and _reads_ahead(trainer):
            iter(trainer.fit_loop._data_fetcher)
        elif loaded and len(_loaders(trainer)) == 1:
            _recount(trainer, datasets[0], loaded[0])
        self._recent.clear()
        self._recent.append(_states(trainer))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._name_epoch(trainer)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._recent.append(_states(trainer))

    def _name_epoch(self, trainer: Any) -> None:
        """Lightning's own `set_epoch` does not reach through a DataLoader."""
        for dataset in _datasets(trainer):
            dataset.set_epoch(trainer.fit_loop.epoch_progress.current.processed)


def _loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def _datasets(trainer: Any) -> list[AsyncDataset]:
    inner = (x.dataset if isinstance(x, DataLoader) else x for x in _loaders(trainer))
    return [dataset for dataset in inner if isinstance(dataset, AsyncDataset)]


def _states(trainer: Any) -> list[dict[str, Any]]:
    return [dataset.state_dict() for dataset in _datasets(trainer)]


def _reads_ahead(trainer: Any) -> bool:
    return bool(trainer.num_training_batches == float("inf"))


def _recount(trainer: Any, dataset: AsyncDataset, state: dict[str, Any]) -> None:
    """Restate Lightning's count of this epoch's batches in batches of today's size."""
    schedule = schedule_of(dataset)
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if not schedule.batched or not progress.current.processed:
        return
    if state["finished"]:
        done = trainer.num_training_batches
    elif state["epoch"] == trainer.fit_loop.epoch_progress.current.processed:
        left = schedule.steps_left()
        if left is None:
            return
        done = min(len(dataset) - left, trainer.num_training_batches)
    else:
        return
    progress.current.increment_by(done - progress.current.processed)
