"""Gathering the results of `Trainer`'s evaluation loop: each sample once, in the source's order."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply
from transformers.trainer_pt_utils import find_batch_size

from asyncload._errors import AsyncloadError
from asyncload._loader.dataset import AsyncDataset, schedule_of

_Row = tuple[int, bool]  # where it belongs among all rows, and whether that identifies its sample
_END = object()


class Evaluation:
    """Stands between a dataset and one run of the loop, and keeps track of whose each row is.

    Ranks may hold distant parts of the source, batches of different sizes, repeated samples and
    different numbers of batches. The loop expects none of that, and gathers at every step.
    """

    def __init__(
        self, loader: AsyncDataset, accelerator: Any, as_inputs: Callable[[Any], Any]
    ) -> None:
        self.loader = loader
        self._schedule = schedule_of(loader)
        self._accelerator = accelerator
        self._as_inputs = as_inputs
        self._shared = accelerator.num_processes > 1 and self._schedule.options.shard is not False
        self._seen: set[int] = set()
        self._places: list[list[int]] = []  # of the rows that were kept, at each step
        self._kept: list[bool] = []  # for each row of this step, over all ranks
        self._taken = 0  # this rank's batches
        self._own_rows = 0
        self._is_last = False
        self._loss_comes_next = False  # the next thing to gather is one batch's mean loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        inputs, rows = self._take(batches)
        if not self._any(bool(rows)):
            return
        if self._any(not rows):
            raise AsyncloadError(
                "a rank has no batch to evaluate, and Trainer needs one from each. Leave "
                "even_batches=True: HFTrainer counts a repeated sample only once."
            )
        self._own_rows = len(rows)
        while not self._is_last:
            upcoming, upcoming_rows = self._take(batches)
            self._is_last = not self._any(bool(upcoming_rows))
            self._note(self._from_all(rows or [None] * self._own_rows))
            yield copy.copy(inputs)
            # A rank that has run out goes through its last batch again, and that is not kept.
            if rows := upcoming_rows:
                inputs, self._own_rows = upcoming, len(rows)

    @contextlib.contextmanager
    def standing_in(self, trainer: Any) -> Iterator[None]:
        """Take over the trainer's gathering, and what it gives to `compute_metrics`."""
        own = dict(vars(trainer))
        step, compute_metrics = trainer.prediction_step, trainer.compute_metrics

        def prediction_step(*args: Any, **kwargs: Any) -> Any:
            outputs = step(*args, **kwargs)
            self._loss_comes_next = outputs[0] is not None
            return outputs

        def ordered_metrics(prediction: Any, **options: Any) -> Any:
            if "compute_result" in options:  # Trainer learns that only from a prepared loader
                return compute_metrics(prediction, compute_result=self._is_last)
            parts = ("predictions", "label_ids", "inputs", "losses")
            ordered = {name: self.in_order(getattr(prediction, name)) for name in parts}
            return compute_metrics(type(prediction)(**ordered), **options)

        ours = {
            "prediction_step": prediction_step,
            "gather_function": self._gather,
            "compute_metrics": compute_metrics and ordered_metrics,
        }
        vars(trainer).update(ours)
        try:
            yield
        finally:
            for name in ours:
                del vars(trainer)[name]
            vars(trainer).update({name: own[name] for name in ours if name in own})

    def in_order(self, results: Any) -> Any:
        """Sort gathered rows. A list of batches, which may differ in shape, is cut into runs."""
        places = [place for step in self._places for place in step]
        order = np.argsort(places, kind="stable")
        if results is None or (order == np.arange(len(order))).all():
            return results
        sizes = [len(step) for step in self._places]
        if not isinstance(results, list) or list(map(find_batch_size, results)) != sizes:
            return _select(results, order, len(order))
        steps, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum([0, *sizes])
        runs = np.split(order, np.flatnonzero(np.diff(steps[order])) + 1)
        located = ((steps[run[0]], run) for run in runs)
        return [_select(results[step], run - starts[step], sizes[step]) for step, run in located]

    def _take(self, batches: Iterator[Any]) -> tuple[Any, list[_Row]]:
        """The next batch and its rows, of which there are none at the end."""
        if (batch := next(batches, _END)) is _END:
            return None, []
        self._taken += 1
        inputs, options = self._as_inputs(batch), self._schedule.options
        positions, indices = self._schedule.latest_batch()
        # A sampler's order is the user's. Torch's own give each sample once, but for padding.
        ours = options.given is None or (self._shared and self._schedule.order.planned)
        places = indices if ours else positions
        if options.splits_sampler and hasattr(options.given, "__len__"):
            places = self._without_padding(positions)
        parts = inputs.values() if isinstance(inputs, Mapping) else [inputs]
        sizes = [size for size in map(find_batch_size, parts) if size]
        if sizes and len(places) not in sizes:  # samples were skipped, joined or split
            return inputs, [(places[0], False)] * sizes[0]
        return inputs, [(place, True) for place in places]

    def _without_padding(self, positions: list[int]) -> list[int]:
        """Give the repeats that fill a split sampler's last step the place of its first sample."""
        options = self._schedule.options
        if options.batch_sampler is None:
            return [position if position < len(options.given) else 0 for position in positions]
        rank, world, _ = self._schedule.order.rank_info()
        is_repeat = (self._taken - 1) * world + rank >= len(options.given)
        return [0] * len(positions) if is_repeat else positions

    def _note(self, rows: list[_Row | None]) -> None:
        self._kept, places = [], []
        for row in rows:
            self._kept.append(row is not None and not (row[1] and row[0] in self._seen))
            if row is not None and self._kept[-1]:
                places.append(row[0])
                if row[1]:
                    self._seen.add(row[0])
        self._places.append(places)

    def _gather(self, data: Any) -> Any:
        """Join what all ranks made of this step, less the rows that are repeats."""
        if self._loss_comes_next:  # Trainer repeats it by its own batch size, not by the real one
            self._loss_comes_next, data = False, data[:1].repeat(self._own_rows)
        return recursively_apply(self._gather_tensor, data)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor if tensor.ndim else tensor[None]
        if self._shared:
            accelerator = self._accelerator
            counts = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device))
            parts = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(len(counts))
            tensor = torch.cat([part[:n] for part, n in zip(parts, counts.tolist(), strict=True)])
        if len(tensor) != len(self._kept) or all(self._kept):
            return tensor
        return tensor[torch.tensor(self._kept, device=tensor.device)]

    def _from_all(self, own: list[Any]) -> list[Any]:
        return list(gather_object(own)) if self._shared else own

    def _any(self, fact: bool) -> bool:
        return any(self._from_all([fact]))


def _select(results: Any, chosen: Any, rows: int) -> Any:
    """Take these rows of each array in a nest that has `rows` of them."""
    if isinstance(results, Mapping):
        return {key: _select(part, chosen, rows) for key, part in results.items()}
    if isinstance(results, tuple | list):
        return type(results)(_select(part, chosen, rows) for part in results)
    return results[chosen] if np.ndim(results) and len(results) == rows else results
