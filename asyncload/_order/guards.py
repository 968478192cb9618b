"""Fitting a dataset to the framework around it, and refusing what would repeat or drop data.

No framework says that it is there, so they are recognised on the call stack. A wrapper that is
renamed goes unnoticed rather than breaking anything; the framework tests would show it.

Each pass that Lightning's `fit` makes gets an epoch number of its own. Lightning names only its own
epoch, e. Within that it may cycle a short training set R times, or validate several times, and a
number used twice would repeat an order and its random draws. So the training passes are numbered
from e * R, and the validation passes by the steps trained. Both follow from Lightning's counters,
so every rank and every resumed run finds the same numbers.
"""

import math
import sys
import weakref
from typing import Any

from asyncload._errors import AsyncloadError
from asyncload._order import options, ranks
from asyncload._order.schedule import Schedule

_USE_CALLBACK = "Pass callbacks=[asyncload.integrations.LightningResume()] to the Trainer."

_PACKAGES = ("torch.utils.data.", "accelerate.", "lightning.pytorch.", "pytorch_lightning.")
_PREPARED = ("DataLoaderShard", "DataLoaderDispatcher")  # what Accelerate makes of a DataLoader
_FETCHERS = ("_PrefetchDataFetcher", "_DataLoaderIterDataFetcher")  # Lightning's
_LOOPS = ("_EvaluationLoop", "_PredictionLoop", "_FitLoop")  # its loops, the innermost first


def check_caller(schedule: Schedule, dataset: Any) -> None:
    """Refuse a wrapper that would repeat, drop or stack batches. For `__iter__` and `set_epoch`."""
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


def before_pass(schedule: Schedule, dataset: Any) -> "EndCheck | None":
    """Check the caller, and number Lightning's passes. For the first `next()`."""
    check_caller(schedule, dataset)
    callers = _callers()
    prepared = _first(callers, _PREPARED)
    schedule.prepared_loader = None if prepared is None else weakref.ref(prepared)
    if prepared is not None:
        _check_prepared_resume(schedule)
    fetcher, loop = _first(callers, _FETCHERS), _first(callers, _LOOPS)
    if fetcher is None or loop is None:
        return None
    if not any(found := [_leads_to(each, dataset) for each in fetcher.combined_loader.flattened]):
        return None
    if type(loop).__name__ == "_FitLoop":
        check_training(schedule)
        name_training_pass(schedule, loop.trainer, fetcher)
        return None
    if loop.max_batches[found.index(True)] == math.inf:
        check_evaluation(schedule)
    if "_FitLoop" in callers:
        name_validation_pass(schedule, loop.trainer, fetcher)
    together = loop.trainer.world_size > 1 and _ends_unevenly(schedule)
    return EndCheck(loop.trainer.strategy) if together else None


def check_training(schedule: Schedule) -> None:
    """Refuse a pass that would leave some ranks waiting for the gradients of others."""
    if _ends_unevenly(schedule):
        raise AsyncloadError(
            "without shuffle a stream ends at a different step on each rank, so training would "
            "hang. Pass shuffle=True, and steps= to give each epoch a length."
        )


def check_evaluation(schedule: Schedule) -> None:
    if _is_endless_stream(schedule):
        raise AsyncloadError(
            "a shuffled stream is endless, so its evaluation would never end. Pass shuffle=False "
            "and even_batches=False for one pass, or steps= for that many batches."
        )


def _is_endless_stream(schedule: Schedule) -> bool:
    return schedule.order.is_shuffled_stream and not schedule.options.steps


def _ends_unevenly(schedule: Schedule) -> bool:
    order = schedule.order
    return order.is_stream and not order.options.shuffle and order.rank_info().world > 1


class EndCheck:
    """Refuses, on all ranks together, an evaluation under Lightning that could hang at its end.

    The ranks compare at each batch until one has run out. The others may go on alone only if their
    latest step was seen to run no collective. Lightning asks for each batch a step early, and DDP
    sends its buffers in the first step, so a rank needs three batches to be sure of that.
    """

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._batches = 0
        self._collectives: int | None = None  # that had been run after the last comparison
        self._is_over = False

    def compare(self, *, has_batch: bool) -> None:
        if self._is_over:
            return
        strategy, counted = self._strategy, ranks.count_collectives()
        is_quiet = self._batches > 1 and counted is not None and counted == self._collectives
        own = sys.modules["torch"].tensor([has_batch, is_quiet], device=strategy.root_device)
        going, quiet = strategy.reduce(own.int(), reduce_op="sum").tolist()
        self._collectives, self._is_over = ranks.count_collectives(), going < strategy.world_size
        if self._is_over and going and quiet < strategy.world_size:
            why = "each step waits for all ranks, as with on_step=True and sync_dist=True, or FSDP"
            if self._batches < 3:
                why = "that is too few to be sure that the others will not wait for it"
            raise AsyncloadError(
                f"a rank has come to the end of this stream after {self._batches} batches and "
                f"others have not, and {why}. Pass shard=False, so that every rank evaluates all "
                "of it, or shuffle=True and steps= for the same number of batches on each."
            )
        self._batches += 1


def check_saving(schedule: Schedule) -> None:
    """Refuse `state_dict` in mid-epoch behind a prepared loader, which holds untrained batches."""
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
    return bool(loop and loop.trainer.ckpt_path and epoch_is_over(loop.trainer))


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
    if schedule.order.rank_info().world > 1 or options.shards_itself(schedule.options.given):
        raise AsyncloadError(
            "this AsyncDataset gives each rank its own shard, and Accelerate would shard that "
            "again, dropping most of the data. Keep it out of DataLoader and "
            "accelerator.prepare() and iterate it directly, or pass shard=False. With Hugging "
            "Face's Trainer, use asyncload.integrations.HFTrainer."
        )
    schedule.split_outside = True


def _check_prepared_resume(schedule: Schedule) -> None:
    """Refuse an epoch before the loaded state's. A prepared loader counts from 0 in every run."""
    loaded, named = schedule.loaded, schedule.requested
    if loaded and named is not None and named < (wanted := loaded.epoch + loaded.finished):
        raise AsyncloadError(
            f"the loaded state goes on in epoch {wanted}, but the DataLoader that Accelerate "
            f"prepared asks for epoch {named}, so epochs would repeat. Call set_epoch({wanted}) on "
            "that loader, or keep the dataset out of DataLoader and accelerator.prepare()."
        )


# Numbering Lightning's passes.


def epoch_of(trainer: Any) -> int:
    """The number that Lightning gives to `set_epoch`."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


def epoch_is_over(trainer: Any) -> bool:
    """Whether the latest batch trained on was the last of its epoch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return bool(progress.is_last_batch and progress.current.processed == progress.current.ready)


def steps_of(schedule: Schedule) -> float:
    """The length of a pass, or infinity if the sampler has none."""
    try:
        return len(schedule)
    except (TypeError, NotImplementedError):
        return math.inf


def name_training_pass(schedule: Schedule, trainer: Any, fetcher: Any) -> None:
    """Number the pass that is about to begin, unless the user has. Refuse a lossy resume."""
    epoch, done, loaded = epoch_of(trainer), fetcher.fetched, schedule.resume_point
    over, sized = epoch_is_over(trainer), fetcher.length is not None
    if not sized and not done and not over:  # it reads a batch ahead, before it restores its count
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    if loaded and not sized and not over and not _has_callback(trainer):
        raise AsyncloadError(
            "Lightning reads one batch ahead of a dataset that has no length, so resuming from its "
            f"own record would lose that batch. {_USE_CALLBACK}"
        )
    is_unplaced = schedule.order.is_shuffled_stream and not (schedule.loaded or schedule.started)
    if is_unplaced and trainer.ckpt_path and trainer.global_step and not _has_callback(trainer):
        raise AsyncloadError(
            "Lightning is resuming, but has not given this stream its state, and an epoch's number "
            f"does not say where a stream stood. {_USE_CALLBACK}"
        )
    if schedule.cancel_request(epoch):
        if done and loaded:
            number = loaded.epoch
        elif (not done and not epoch and not over) or is_unplaced:
            number = 0
        else:
            last = loaded.epoch if loaded else schedule.last_round if schedule.started else -1
            number = max(epoch * _rounds(schedule, fetcher), last + 1)
        schedule.set_epoch(number)
        schedule.last_round = number
    if done and sized and schedule.batched and not schedule.started:
        _check_resume(schedule, done, fetcher.length)


def name_validation_pass(schedule: Schedule, trainer: Any, fetcher: Any) -> None:
    """Number the pass that is about to begin, if Lightning has just named it by its epoch."""
    turn = epoch_of(trainer)
    if schedule.requested != turn or not schedule.cancel_request(turn):
        return
    if schedule.order.is_shuffled_stream:  # no checkpoint says how far its validations have got
        turn = 0
    elif not trainer.sanity_checking:
        interval = trainer.val_check_batch or 1  # it has none when it validates by the clock
        if interval < trainer.num_training_batches or trainer.check_val_every_n_epoch is None:
            trained = trainer.fit_loop.epoch_loop.batch_progress.total.ready
            turn = max(0, trained // interval - 1) if interval < math.inf else turn
    schedule.set_epoch(turn * _rounds(schedule, fetcher))


def _rounds(schedule: Schedule, fetcher: Any) -> int:
    """How many passes Lightning begins in one run of its loop, or 1 if that is not known."""
    if fetcher.length is None or fetcher.combined_loader._mode != "max_size_cycle":
        return 1
    return max(1, math.ceil(fetcher.length / max(1, steps_of(schedule))))


def _has_callback(trainer: Any) -> bool:
    kinds = (kind for callback in trainer.callbacks for kind in type(callback).__mro__)
    return any(kind.__name__ == "LightningResume" for kind in kinds)


def _check_resume(schedule: Schedule, done: int, steps: int) -> None:
    """Refuse a resume at which Lightning's count of the batches done differs from ours."""
    length = steps_of(schedule)
    if done >= steps or (schedule.resume_point and not steps <= length < math.inf):
        return  # a set that is short or endless only has to be where it was, whatever the count
    left = length if length == math.inf else schedule.steps_left()
    if left is None or left == length - done < math.inf:
        return
    raise AsyncloadError(
        f"Lightning is resuming after {done} batches of this epoch, but the dataset has {left} of "
        f"its {length} left, so samples would be lost or repeated. Lightning drops the dataset's "
        "state behind a DataLoader or after estimated_stepping_batches, and miscounts at a new "
        f"world size, batch size or length. {_USE_CALLBACK}"
    )
