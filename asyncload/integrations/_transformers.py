"""Hugging Face's Trainer over an `AsyncDataset`."""

from typing import Any

import torch
from accelerate.utils import recursively_apply
from transformers import Trainer, TrainerCallback

from asyncload._errors import AsyncloadError
from asyncload._loader.dataset import AsyncDataset, schedule_of

_KEY = "asyncload"


class HFTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` that iterates an `AsyncDataset` as it is, and resumes it exactly.

    The dataset's batch size, collation and sharding apply, not those in `TrainingArguments`.
    It combines with other trainers: `class Mine(HFTrainer, Seq2SeqTrainer)`.
    """

    def get_train_dataloader(self) -> Any:
        self.pop_callback(_Resume)
        if not _is_loader(self.train_dataset):
            return super().get_train_dataloader()
        self._resume = _Resume(self.train_dataset)
        self.add_callback(self._resume)
        return self.train_dataset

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
        if _is_loader(dataloader):
            return schedule_of(dataloader).order.size
        return super().num_examples(dataloader)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_loader(dataloader) and self.accelerator.num_processes > 1:
            # Trainer puts its own back when the loop ends.
            whole = schedule_of(dataloader).options.shard is False
            self.gather_function = (lambda data: data) if whole else self._gather_uneven
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def _gather_uneven(self, data: Any) -> Any:
        """Ranks' last batches may differ in size, which Accelerate's gather cannot take."""
        accelerator = self.accelerator

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor if tensor.ndim else tensor[None]
            counts = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device))
            parts = accelerator.gather(accelerator.pad_across_processes(tensor)).chunk(len(counts))
            return torch.cat([part[:n] for part, n in zip(parts, counts.tolist(), strict=True)])

        return recursively_apply(gather, data)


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
