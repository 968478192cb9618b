"""Lightning fits that save at every step, and fits resumed from those checkpoints."""

import itertools
import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from asyncload.integrations import LightningResume
from tests.frameworks.jobs.common import SIZE, dataset, folder, records, refusal, report


class Model(lightning.LightningModule):
    def __init__(self, estimate):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.estimate, self.steps, self.validated = estimate, [], []

    def training_step(self, batch):
        self.steps.append([self.current_epoch, batch.tolist()])
        return self.layer(batch[:, None].float()).mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append([self.current_epoch, batch.tolist()])

    def configure_optimizers(self):
        if self.estimate:
            assert self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def fit(name, resume=None, *, callback=True, wrapped=False, estimate=False, steps=-1, **options):
    callbacks = [LightningResume()] if callback else []
    if resume is None:
        for when in ({"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}):
            label = "{step}" if "every_n_train_steps" in when else "{epoch}"
            callbacks.append(ModelCheckpoint(folder() / name, label, save_top_k=-1, **when))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=3,
        max_steps=steps,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=resume is None,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    model = Model(estimate)
    options = {"seed": 0, "num_workers": int(name == "whole")} | options
    with dataset(**options) as data, dataset(shuffle=False, num_workers=0) as validation:
        loader = DataLoader(data, batch_size=None) if wrapped else data
        path = resume and folder() / f"{resume}.ckpt"
        message = refusal(lambda: trainer.fit(model, loader, validation, ckpt_path=path))
    report(name, message or model.steps)
    report(f"{name}-validated", model.validated)


class Validated(Model):
    """The manual's recipe for a mean over several ranks."""

    def __init__(self):
        super().__init__(estimate=False)
        self.mean = MeanMetric()

    def validation_step(self, batch):
        self.mean.update(batch.float().mean(), weight=len(batch))
        self.log("mean", self.mean, batch_size=len(batch))


def validate(batch_size):
    """Five samples on two ranks, in a fit, so that training has to go on after them."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    five = str(folder() / "samples" / "{00..04}.txt")
    options = {"batch_size": batch_size, "shuffle": False, "even_batches": False, "num_workers": 0}
    with dataset(num_workers=0) as data, dataset(five, **options) as validation:
        trainer.fit(Validated(), data, validation)
    return trainer.callback_metrics["mean"].item()


class Endless:
    def __iter__(self):
        return itertools.cycle(range(SIZE))


def endless(name, resume, sampler, **options):
    fit(name, resume, steps=9, shuffle=False, sampler=sampler, **options)


if __name__ == "__main__":
    if sys.argv[1] == "one":
        fit("whole")
        fit("middle", "whole/step=16")
        fit("last-batch", "whole/step=24")
        fit("epoch-end", "whole/epoch=1")
        fit("bare", "whole/step=16", callback=False)
        fit("estimated", "whole/step=16", estimate=True)
        fit("estimated-bare", "whole/step=16", estimate=True, callback=False)
        fit("wrapped-whole", wrapped=True)
        fit("wrapped", "wrapped-whole/step=16", wrapped=True)
        fit("wrapped-bare", "wrapped-whole/step=16", wrapped=True, callback=False)
        fit("smaller", "whole/step=16", batch_size=2)
        fit("smaller-last-batch", "whole/step=24", batch_size=2)
        endless("endless-whole", None, Endless())
        endless("endless", "endless-whole/step=5", iter(Endless()))
        endless("endless-wrapped-whole", None, Endless(), wrapped=True)
        endless("endless-wrapped", "endless-wrapped-whole/step=5", Endless(), wrapped=True)
    else:
        fit("pair-whole")
        fit("pair", "pair-whole/step=8")
        fit("records-whole", source=records(), seed=None)
        fit("records", "records-whole/step=8", source=records(), seed=None)
        report("mean", [validate(1), validate(2)])
        fit("grown", "whole/step=16")
        fit("grown-bare", "whole/step=16", callback=False)
        # The oldest torch can deadlock as it destroys a group: it joins gloo's threads with the
        # GIL held, while one of them waits for the GIL to free a tensor.
        torch.distributed.barrier()
        os._exit(0)
