"""Hugging Face's Trainer over an `AsyncDataset`."""

import dataclasses
import inspect
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, default_data_collator

from asyncload._errors import AsyncloadError
from asyncload._loader.dataset import AsyncDataset, schedule_of
from asyncload.integrations._evaluation import Evaluation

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
        args, kwargs: Those of `Trainer`, or of the trainer that it is combined with.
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
        """SFTTrainer tokenizes and packs here. An `AsyncDataset` has `decode` for that."""
        if isinstance(dataset, AsyncDataset):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        """SFTTrainer asks for column names here, which an `AsyncDataset` does not have."""
        theirs = {name: x for name, x in datasets.items() if not isinstance(x, AsyncDataset)}
        super()._reject_skip_prepare_without_labels(theirs, *args)

    def get_train_dataloader(self) -> Any:
        self.pop_callback(_Resume)
        dataset, args = self.train_dataset, self.args
        if isinstance(dataset, AsyncDataset):
            seed = args.seed if args.data_seed is None else args.data_seed
            schedule_of(dataset).suggest_seed(seed)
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
        if _is_loader(dataloader):
            return schedule_of(dataloader).order.size
        return super().num_examples(dataloader)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_loader(dataloader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._name_ignored(dataloader, _REPLACED_IN_EVALUATION)
        evaluation = Evaluation(dataloader, self.accelerator, self._as_inputs)
        with evaluation.standing_in(self):
            output = super().evaluation_loop(evaluation, *args, **kwargs)
        return output._replace(
            predictions=evaluation.in_order(output.predictions),
            label_ids=evaluation.in_order(output.label_ids),
        )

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
    order, loader = schedule_of(dataset).options, dataset._epochs.options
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
        self._dataset.load_state_dict(saved["state"])
        if saved["steps"] != self._steps(args):
            raise AsyncloadError(
                f"the checkpoint was made with {saved['steps']} optimizer steps an epoch and there "
                f"are now {self._steps(args)}. Trainer finds its place by dividing the step count "
                "by that, so samples would be lost. Keep batch_size x ranks x "
                "gradient_accumulation_steps the same, or set ignore_data_skip=True to restart "
                "the epoch."
            )
        self.restored = True

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved = {"state": self._dataset.state_dict(), "steps": self._steps(args)}
        state.stateful_callbacks[_KEY] = saved

    def _steps(self, args: Any) -> int | None:
        try:
            return -(-len(self._dataset) // int(args.gradient_accumulation_steps))
        except TypeError:
            return None


def _is_loader(dataset: Any) -> bool:
    """A dataset that yields samples is left to Trainer's own DataLoader."""
    return isinstance(dataset, AsyncDataset) and schedule_of(dataset).batched
