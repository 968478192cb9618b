"""Hugging Face's Trainer over an `AsyncDataset`."""

import contextlib
import copy
import dataclasses
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply, send_to_device
from transformers import Trainer, TrainerCallback, default_data_collator
from transformers.trainer_pt_utils import find_batch_size

from asyncload._errors import AsyncloadError
from asyncload._loader.dataset import AsyncDataset, deferred_state, options_of, schedule_of
from asyncload._order import guards

_END = object()

_KEY = "asyncload"
_IGNORED_LABEL = -100  # what the losses of transformers' models leave out

_log = logging.getLogger("asyncload")

_IN_DECODE = "do that in the dataset's decode or collate_fn"
# Arguments that act on a DataLoader or on a `datasets.Dataset`, and what takes each one's place.
_REPLACED = {
    "dataloader_drop_last": "use the dataset's drop_last",
    "dataloader_num_workers": "use the dataset's num_workers",
    "dataloader_pin_memory": "use the dataset's pin_memory",
    "dataloader_prefetch_factor": "use the dataset's prefetch_bytes",
    "dataloader_persistent_workers": "the dataset manages its workers",
    "dataloader_multiprocessing_context": "the dataset manages its workers",
    "dataloader_in_order": "batches always come in order",
    "length_column_name": "use batch_sampler=LengthBatches(...)",
}
_REPLACED_IN_TRAINING = {
    "per_device_train_batch_size": "use the dataset's batch_size",
    "auto_find_batch_size": "use the dataset's batch_size",
    "train_sampling_strategy": "use the dataset's shuffle, or batch_sampler=LengthBatches(...)",
    "data_seed": "the dataset's own seed applies",
    "shuffle_dataset": "use the dataset's shuffle",
}
_REPLACED_IN_EVALUATION = {
    "per_device_eval_batch_size": "use the dataset's batch_size",
    "eval_use_gather_object": "only tensors are gathered",
}
_SFT_PREPARATION = dict.fromkeys(
    (
        *("dataset_text_field", "dataset_num_proc", "max_length", "truncation_mode", "packing"),
        *("packing_strategy", "eval_packing", "completion_only_loss"),
    ),
    _IN_DECODE,
)
_SFT_COLLATION = dict.fromkeys(("padding_free", "pad_to_multiple_of"), _IN_DECODE)


class HFTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` that iterates an `AsyncDataset` as it is, and resumes it exactly.

    The dataset's batch size, collation and sharding apply, and a warning names each argument that
    they overrule. It combines with other trainers: `class Mine(HFTrainer, Seq2SeqTrainer)`.

    Args:
        *args: Those of `Trainer`, or of the trainer that it is combined with.
        **kwargs: The same, by keyword.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = inspect.signature(super().__init__).parameters
        given = dict(zip(names, args, strict=False)) | kwargs
        self._named: set[str] = set()
        self._given = {name: given.get(name) for name in ("data_collator", "formatting_func")}
        self._is_sft = any(kind.__name__ == "SFTTrainer" for kind in type(self).__mro__)
        train = given.get("train_dataset")
        if self._is_sft and isinstance(train, AsyncDataset):
            # SFTTrainer takes only the classes of `datasets`, and looks at the first row.
            row = sys.modules["datasets"].Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
            args, kwargs = (), given | {"train_dataset": row.to_iterable_dataset()}
        super().__init__(*args, **kwargs)
        if isinstance(train, AsyncDataset):
            self.train_dataset = train

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Skip SFTTrainer's tokenizing and packing for an `AsyncDataset`, which has `decode`."""
        if isinstance(dataset, AsyncDataset):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        """Skip SFTTrainer's check of column names for an `AsyncDataset`, which has none."""
        theirs = {name: x for name, x in datasets.items() if not isinstance(x, AsyncDataset)}
        super()._reject_skip_prepare_without_labels(theirs, *args)

    def get_train_dataloader(self) -> Any:
        self.pop_callback(_Resume)
        dataset, args = self.train_dataset, self.args
        if isinstance(dataset, AsyncDataset):
            seed = args.seed if args.data_seed is None else args.data_seed
            schedule_of(dataset).suggest_seed(seed)
            guards.check_training(schedule_of(dataset))
            self._name_ignored(dataset, _REPLACED_IN_TRAINING)
        if not _is_loader(dataset):
            return super().get_train_dataloader()
        self._resume = _Resume(dataset)
        self.add_callback(self._resume)
        return dataset

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if _is_loader(self.train_dataset):
            epoch_iterator = map(self._as_inputs, epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not _is_loader(dataloader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        if not self._resume.restored:
            dataloader.set_epoch(int(self.state.epoch), start_batch=num_batches)
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self.eval_dataset[chosen]
        return chosen if _is_loader(chosen) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if _is_loader(test_dataset):
            return test_dataset
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, Evaluation):
            dataloader = dataloader.loader
        if not _is_loader(dataloader):
            return super().num_examples(dataloader)
        order = schedule_of(dataloader).order
        if order.is_stream:  # with `Buckets`, all that is known is the number of batches
            return len(dataloader) * (order.options.batch_size or 1) * order.rank_info().world
        return order.size

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_loader(dataloader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._name_ignored(dataloader, _REPLACED_IN_EVALUATION)
        guards.check_evaluation(schedule_of(dataloader))
        evaluation = Evaluation(dataloader, self.accelerator, self._as_inputs)
        with evaluation.standing_in(self):
            output = super().evaluation_loop(evaluation, *args, **kwargs)
        is_stream = schedule_of(dataloader).order.is_stream
        return output._replace(
            num_samples=evaluation.samples if is_stream else output.num_samples,
            predictions=evaluation.in_order(output.predictions),
            label_ids=evaluation.in_order(output.label_ids),
        )

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Keep packed documents apart. A mask or a cache has a model ignore where they start."""
        if not _is_packed(inputs):
            return super()._prepare_inputs(inputs)
        inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        self._set_signature_columns_if_needed()
        config = getattr(self.model, "config", None)
        if "use_cache" in self._signature_columns:
            inputs["use_cache"] = False
        if "flash" in str(getattr(config, "_attn_implementation", "")):
            inputs = _document_edges(inputs["position_ids"]) | inputs
        return super()._prepare_inputs(inputs)

    def _as_inputs(self, batch: Any) -> Any:
        """Make a batch into the model's inputs, with an attention mask if the model needs one."""
        if _is_from_pad_collate(batch):
            lengths, batch = batch[1], _mask_padding(*batch)
            self._set_signature_columns_if_needed()  # the model's arguments, behind any adapter
            measured = lengths.get(getattr(self.model, "main_input_name", "input_ids"))
            takes_mask = self._is_sft or "attention_mask" in self._signature_columns
            if takes_mask and torch.is_tensor(measured):
                batch.setdefault("attention_mask", _is_real(measured).long())
        elif self._is_sft and "attention_mask" not in batch and "position_ids" not in batch:
            # SFTTrainer counts tokens by one of them.
            batch = {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}
        return batch

    def _name_ignored(self, dataset: AsyncDataset, for_this_use: dict[str, str]) -> None:
        """Warn once of each data argument that the user set, and that the dataset overrules."""
        args, batched = self.args, _is_loader(dataset)
        replaced = dict(_SFT_PREPARATION) if self._is_sft else {}
        if batched:
            replaced |= _REPLACED | for_this_use | (_SFT_COLLATION if self._is_sft else {})
        else:  # Trainer's DataLoader batches it, and only the order is the dataset's
            order = ("train_sampling_strategy", "data_seed", "shuffle_dataset")
            replaced |= {name: for_this_use[name] for name in order if name in for_this_use}
        unset = {field.name: field.default for field in dataclasses.fields(args)}
        actual = _settings_of(dataset, args)
        ignored = {
            name: f"{name}={value!r} ({advice})"
            for name, advice in replaced.items()
            if name in unset
            and (value := getattr(args, name)) != unset[name]
            and value not in actual.get(name, ())
        }
        if self._given["formatting_func"] is not None:
            ignored["formatting_func"] = f"formatting_func ({_IN_DECODE})"
        collator, config = self._given["data_collator"], args.accelerator_config
        if batched and collator not in (None, *actual["data_collator"]):
            ignored["data_collator"] = "data_collator (pass it as the dataset's collate_fn)"
        for name in ("split_batches", "dispatch_batches"):
            if batched and getattr(config, name):
                ignored[name] = f"{name}=True (the dataset shards itself)"
        if batched and not config.even_batches and schedule_of(dataset).options.even_batches:
            ignored["even_batches"] = "even_batches=False (use the dataset's even_batches)"
        if new := [text for name, text in ignored.items() if name not in self._named]:
            self._named.update(ignored)
            _log.warning("With an AsyncDataset, HFTrainer ignores %s.", "; ".join(new))


def _settings_of(dataset: AsyncDataset, args: Any) -> dict[str, tuple[Any, ...]]:
    """For Trainer's arguments, the values that ask for what the dataset does anyway."""
    order, loader = schedule_of(dataset).options, options_of(dataset)
    size = () if order.batch_sampler is not None else (order.batch_size,)
    in_sequence = not order.shuffle and order.sampler is None and order.batch_sampler is None
    return {
        "per_device_train_batch_size": size,
        "per_device_eval_batch_size": size,
        "dataloader_drop_last": (order.drop_last,),
        "dataloader_num_workers": (loader.num_workers,),
        "dataloader_pin_memory": (loader.pin_memory,),
        "train_sampling_strategy": ("sequential",) * in_sequence,
        "shuffle_dataset": (bool(order.shuffle),),
        "data_collator": (loader.collate_fn or default_data_collator,),
        "data_seed": (args.data_seed if order.seed is None else order.seed,),
    }


def _is_packed(inputs: Any) -> bool:
    """Whether positions restart within a row, and no mask hides anything."""
    positions = inputs.get("position_ids") if isinstance(inputs, Mapping) else None
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2:
        return False
    mask = inputs.get("attention_mask")
    if mask is not None and (mask.shape != positions.shape or not (mask == 1).all()):
        return False
    return bool((positions[:, 1:] == 0).any())


def _document_edges(positions: torch.Tensor) -> dict[str, Any]:
    """For FlashAttention, which finds them itself only in a batch of one row."""
    is_first = positions == 0
    is_first[:, 0] = True
    edges = torch.nn.functional.pad(is_first.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    longest = int(edges.diff().max())
    return {
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), edges),
        **dict.fromkeys(("max_length_q", "max_length_k"), longest),
    }


def _is_from_pad_collate(batch: Any) -> bool:
    """Whether this is `(batch, lengths)` for samples that are dicts."""
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        return False
    return all(isinstance(part, Mapping) for part in batch) and list(batch[0]) == list(batch[1])


def _mask_padding(batch: Mapping[str, Any], lengths: Mapping[str, Any]) -> dict[str, Any]:
    """Keep padding out of the loss and the samples' own masks, whatever value it was given."""
    inputs = dict(batch)
    for name, padded in batch.items():
        if not torch.is_tensor(padded) or padded.ndim != 2:
            continue
        if name in ("attention_mask", "decoder_attention_mask"):
            inputs[name] = padded.masked_fill(~_is_real(lengths[name]), 0)
        elif name == "labels" and not padded.is_floating_point():
            inputs[name] = padded.long().masked_fill(~_is_real(lengths[name]), _IGNORED_LABEL)
    return inputs


def _is_real(lengths: torch.Tensor) -> torch.Tensor:
    """A mask of the places that are not padding."""
    return torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]


class _Resume(TrainerCallback):  # type: ignore[misc]
    """Keeps the dataset's state in trainer_state.json, so that it is saved with the step count."""

    def __init__(self, dataset: AsyncDataset) -> None:
        self._dataset = dataset
        self.restored = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved = state.stateful_callbacks.get(_KEY)
        if saved is None or args.ignore_data_skip:
            return
        place, schedule = saved["state"], schedule_of(self._dataset)
        if schedule.order.is_shuffled_stream:  # it goes on where it stood, in Trainer's epoch
            epoch, steps = divmod(state.global_step, self._steps(args) or state.max_steps)
            cursor = steps * args.gradient_accumulation_steps
            place = {**place, "epoch": epoch, "cursor": cursor, "finished": False}
        self._dataset.load_state_dict(place)
        if saved["steps"] != self._steps(args) and not schedule.order.is_shuffled_stream:
            raise AsyncloadError(
                f"the checkpoint was made with {saved['steps']} optimizer steps an epoch and there "
                f"are now {self._steps(args)}. Trainer finds its place by dividing the step count "
                "by that, so samples would be lost. Keep batch_size x ranks x "
                "gradient_accumulation_steps the same, or set ignore_data_skip=True to restart "
                "the epoch."
            )
        self.restored = True

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Trainer copies its state to write it, which makes a dict of this.
        saved = {"state": deferred_state(self._dataset), "steps": self._steps(args)}
        state.stateful_callbacks[_KEY] = saved

    def _steps(self, args: Any) -> int | None:
        try:
            return -(-len(self._dataset) // int(args.gradient_accumulation_steps))
        except TypeError:
            return None


def _is_loader(dataset: Any) -> bool:
    """Whether it is an `AsyncDataset` of batches. Trainer batches one of samples itself."""
    return isinstance(dataset, AsyncDataset) and schedule_of(dataset).batched


# Evaluation.


class _ResultRow(NamedTuple):
    """A row of a batch of results."""

    place: int  # where it belongs among all rows
    is_sample: bool  # whether the place identifies one sample, so that a repeat can be dropped


class Evaluation:
    """Feeds one run of Trainer's evaluation loop, and gathers each sample once, in order.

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

    @property
    def samples(self) -> int:
        """How many have been evaluated, on all ranks."""
        return sum(map(len, self._places))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        inputs, rows = self._take(batches)
        if not self._any(bool(rows)):
            return
        self._own_rows = len(rows)
        if not all(have := self._from_all([bool(rows)])):  # one with none goes through another's
            lends = self._accelerator.process_index == have.index(True)
            [lent] = self._from_all([(send_to_device(inputs, "cpu"), len(rows))] if lends else [])
            inputs, self._own_rows = (inputs, len(rows)) if rows else lent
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
        # Or else each loss would be scaled by the tokens of other ranks' batches, repeats included.
        averages = getattr(trainer.args, "average_tokens_across_devices", False)
        trainer.args.average_tokens_across_devices = False
        try:
            yield
        finally:
            trainer.args.average_tokens_across_devices = averages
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

    def _take(self, batches: Iterator[Any]) -> tuple[Any, list[_ResultRow]]:
        """The next batch and its rows, of which there are none at the end."""
        if (batch := next(batches, _END)) is _END:
            return None, []
        self._taken += 1
        inputs, options = self._as_inputs(batch), self._schedule.options
        positions, indices = self._schedule.latest_batch()
        # A sampler's order is the user's. Torch's own give each sample once, but for padding.
        ours = options.given is None or (self._shared and self._schedule.order.planned)
        places = indices if ours else positions
        if (order := self._schedule.order).mix:  # which may rightly draw an index twice
            places = [position if position < order.size else 0 for position in positions]
        if options.splits_sampler and hasattr(options.given, "__len__"):
            places = self._without_padding(positions)
        parts = inputs.values() if isinstance(inputs, Mapping) else [inputs]
        sizes = [size for size in map(find_batch_size, parts) if size]
        if sizes and len(places) not in sizes:  # samples were skipped, joined or split
            return inputs, [_ResultRow(places[0], False)] * sizes[0]
        return inputs, [_ResultRow(place, True) for place in places]

    def _without_padding(self, positions: list[int]) -> list[int]:
        """Give the repeats that fill a split sampler's last step the place of its first sample."""
        options = self._schedule.options
        if options.batch_sampler is None:
            return [position if position < len(options.given) else 0 for position in positions]
        rank, world, _ = self._schedule.order.rank_info()
        is_repeat = (self._taken - 1) * world + rank >= len(options.given)
        return [0] * len(positions) if is_repeat else positions

    def _note(self, rows: list[_ResultRow | None]) -> None:
        self._kept, places = [], []
        for row in rows:
            self._kept.append(row is not None and not (row.is_sample and row.place in self._seen))
            if row is not None and self._kept[-1]:
                places.append(row.place)
                if row.is_sample:
                    self._seen.add(row.place)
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
