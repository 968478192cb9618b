"""Refusing wrappers that would silently duplicate, re-batch or drop data.

None of them says that it is there, so they are recognised on the call stack. A wrapper that is
renamed goes unnoticed rather than breaking anything; the framework tests would show it.
"""

import sys
from collections.abc import Iterator
from typing import Any

from asyncload._errors import AsyncloadError
from asyncload._order import samplers
from asyncload._order.schedule import Schedule

_PACKAGES = ("torch.utils.data.", "accelerate.", "lightning.pytorch.", "pytorch_lightning.")


def check_caller(schedule: Schedule, dataset: Any) -> None:
    """Call it from `__iter__`, `set_epoch` and the first `next()`."""
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() is not None:
        raise AsyncloadError(
            "an AsyncDataset cannot run in DataLoader workers: each would yield all of its "
            "batches, and the epoch would never advance. It has its own workers, so iterate it "
            "directly, or use DataLoader(dataset, batch_size=None, num_workers=0)."
        )
    callers = {type(caller).__name__: caller for caller in _callers()}
    for name in ("DataLoaderDispatcher", "IterableDatasetShard"):
        if name in callers:
            _check_accelerate(schedule, callers[name])
    if "_IterableDatasetFetcher" in callers:
        _check_batching(schedule, dataset, callers["_IterableDatasetFetcher"])
    if "_TrainingEpochLoop" in callers and "_PrefetchDataFetcher" in callers:
        loop, fetcher = callers["_TrainingEpochLoop"], callers["_PrefetchDataFetcher"]
        _check_lightning(schedule, dataset, loop, fetcher)


def _callers() -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame:
        # Reading f_locals keeps a frame's variables alive, so the user's frames are left alone.
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGES):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _leads_to(wrapper: Any, dataset: Any) -> bool:
    """Whether only DataLoaders and the like lie between `wrapper` and the dataset."""
    for _ in range(4):
        if wrapper is dataset:
            return True
        if not type(wrapper).__module__.startswith((*_PACKAGES, "torchdata.")):
            break
        wrapper = getattr(wrapper, "dataset", None)
    return False


def _check_batching(schedule: Schedule, dataset: Any, fetcher: Any) -> None:
    batching = getattr(fetcher, "auto_collation", False)
    if batching and schedule.batched and _leads_to(fetcher, dataset):
        raise AsyncloadError(
            "this AsyncDataset already yields batches, and a DataLoader would stack them into "
            "batches of batches. Iterate it directly, or use DataLoader(dataset, "
            "batch_size=None). With Hugging Face's Trainer, use asyncload.integrations.HFTrainer."
        )


def _check_accelerate(schedule: Schedule, wrapper: Any) -> None:
    if getattr(getattr(wrapper, "state", wrapper), "num_processes", 1) == 1:
        return
    if schedule.order.rank_info().world > 1 or samplers.shards_itself(schedule.options.given):
        raise AsyncloadError(
            "this AsyncDataset gives each rank its own shard, and Accelerate would shard that "
            "again, dropping most of the data. Keep it out of DataLoader and "
            "accelerator.prepare() and iterate it directly, or pass shard=False. With Hugging "
            "Face's Trainer, use asyncload.integrations.HFTrainer."
        )
    schedule.split_outside = True


def _check_lightning(schedule: Schedule, dataset: Any, loop: Any, fetcher: Any) -> None:
    """Lightning counts off the batches from before a checkpoint, whether or not we skip them."""
    done = getattr(fetcher, "fetched", 0)
    if not done or getattr(fetcher, "length", None) is None or schedule.started:
        return
    if not schedule.batched or not _leads_to(loop.trainer.train_dataloader, dataset):
        return
    length = len(schedule)
    if (left := schedule.steps_left()) is not None and left != max(0, length - done):
        raise AsyncloadError(
            f"Lightning is resuming with {length - done} batches left in this epoch, but the "
            f"dataset has {left} left, so samples would be lost or repeated. Lightning drops the "
            "dataset's state behind a DataLoader or after estimated_stepping_batches, and "
            "miscounts at a new world size or batch size. Pass "
            "callbacks=[asyncload.integrations.LightningResume()] to the Trainer."
        )
