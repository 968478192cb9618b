"""Noticing the frameworks around a dataset, and refusing those that would repeat or drop data.

None of them says that it is there, so they are recognised on the call stack. A wrapper that is
renamed goes unnoticed rather than breaking anything; the framework tests would show it.
"""

import sys
import weakref
from typing import Any

from asyncload._errors import AsyncloadError
from asyncload._order import rounds, samplers
from asyncload._order.schedule import Schedule

_PACKAGES = ("torch.utils.data.", "accelerate.", "lightning.pytorch.", "pytorch_lightning.")
_PREPARED = ("DataLoaderShard", "DataLoaderDispatcher")  # what Accelerate makes of a DataLoader
_FETCHERS = ("_PrefetchDataFetcher", "_DataLoaderIterDataFetcher")  # Lightning's


def check_caller(schedule: Schedule, dataset: Any) -> None:
    """Call it from `__iter__` and `set_epoch`."""
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() is not None:
        raise AsyncloadError(
            "an AsyncDataset cannot run in DataLoader workers: each would yield all of its "
            "batches, and the epoch would never advance. It has its own workers, so iterate it "
            "directly, or use DataLoader(dataset, batch_size=None, num_workers=0)."
        )
    callers = _callers()
    for name in ("DataLoaderDispatcher", "IterableDatasetShard"):
        if name in callers:
            _check_accelerate(schedule, callers[name])
    if "_IterableDatasetFetcher" in callers:
        _check_batching(schedule, dataset, callers["_IterableDatasetFetcher"])


def before_pass(schedule: Schedule, dataset: Any) -> None:
    """Call it from the first `next()`. It checks the caller, and numbers Lightning's passes."""
    check_caller(schedule, dataset)
    callers = _callers()
    prepared = _first(callers, _PREPARED)
    schedule.prepared_loader = None if prepared is None else weakref.ref(prepared)
    if prepared is not None:
        _check_prepared_resume(schedule)
    fetcher = _first(callers, _FETCHERS)
    if fetcher is None or "_FitLoop" not in callers:
        return
    if any(_leads_to(loader, dataset) for loader in fetcher.combined_loader.flattened):
        validating = "_EvaluationLoop" in callers
        name = rounds.name_validation_pass if validating else rounds.name_training_pass
        name(schedule, callers["_FitLoop"].trainer, fetcher)


def check_saving(schedule: Schedule) -> None:
    """Call it from `state_dict`. A prepared loader holds batches that count as handed over."""
    loader = schedule.prepared_loader() if schedule.prepared_loader else None
    if loader is None or loader.end_of_dataloader or not schedule.started:
        return
    # A stateful one takes our state before each read ahead, which is exact for a single process.
    alone = getattr(getattr(loader, "state", None), "num_processes", 1) == 1
    if not alone or _first(_callers(), _PREPARED) is None:
        raise AsyncloadError(
            "the DataLoader that Accelerate prepared reads ahead of training, so a state taken in "
            "mid-epoch would lose batches at a resume. Keep the dataset out of DataLoader and "
            "accelerator.prepare() and iterate it directly, or save between epochs."
        )


def lightning_resumes_between_epochs() -> bool:
    """Whether the caller is Lightning, going on from a checkpoint of an epoch that is over."""
    loop = _callers().get("_FitLoop")
    return bool(loop and loop.trainer.ckpt_path and rounds.epoch_is_over(loop.trainer))


def _callers() -> dict[str, Any]:
    """The frameworks' objects on the call stack, by the names of their classes."""
    found = {}
    frame: Any = sys._getframe(1)
    while frame:
        # Reading f_locals keeps a frame's variables alive, so the user's frames are left alone.
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGES):
            caller = frame.f_locals.get("self")
            found[type(caller).__name__] = caller
        frame = frame.f_back
    return found


def _first(callers: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((callers[name] for name in names if name in callers), None)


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


def _check_prepared_resume(schedule: Schedule) -> None:
    """A prepared loader names each epoch by a count of its own, which starts at 0 in every run."""
    loaded, named = schedule.loaded, schedule.requested
    if loaded and named is not None and named < (wanted := loaded.epoch + loaded.finished):
        raise AsyncloadError(
            f"the loaded state goes on in epoch {wanted}, but the DataLoader that Accelerate "
            f"prepared asks for epoch {named}, so epochs would repeat. Call set_epoch({wanted}) on "
            "that loader, or keep the dataset out of DataLoader and accelerator.prepare()."
        )
