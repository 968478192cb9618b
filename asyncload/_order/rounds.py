"""Giving each pass that Lightning's `fit` makes an epoch number of its own.

Lightning names only its own epoch, e. Within that it may cycle a short training set R times, or
validate several times, and a number used twice would repeat an order and its random draws. So the
training passes are numbered from e * R, and the validation passes by the steps trained. Both follow
from Lightning's counters, so every rank and every resumed run finds the same numbers.
"""

import math
from typing import Any

from asyncload._errors import AsyncloadError
from asyncload._order.schedule import Schedule

_USE_CALLBACK = "Pass callbacks=[asyncload.integrations.LightningResume()] to the Trainer."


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
    if schedule.cancel_request(epoch):
        if done and loaded:
            number = loaded.epoch
        elif not done and not epoch and not over:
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
    if not trainer.sanity_checking:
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
    """Lightning counts off the batches from before a checkpoint, whether or not we skip them."""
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
