"""Lightning DDP over a wrapped dataset with a weighted sampler that is split, from each root."""

import sys

import lightning
import torch
from torch.utils.data import WeightedRandomSampler

import asyncload
from tests.frameworks.jobs.common import SIZE, report
from tests.wrap.support import Calls, read


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(1, 1), []

    def training_step(self, batch, index):
        self.steps.append([self.current_epoch, batch.tolist()])
        return self.layer(batch.float()[:, None]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def fit(root, seed, **options):
    lightning.seed_everything(seed, verbose=False)
    dataset = Calls(lambda self, n: int(read(f"{root}/{n:02}.txt")), SIZE)
    sampler = WeightedRandomSampler(range(1, SIZE + 1), 32, replacement=False)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    with asyncload.wrap(dataset, 4, sampler=sampler, num_workers=1, **options) as train:
        trainer.fit(model := Recorder(), train)
    return model.steps


if __name__ == "__main__":
    for place, root in enumerate(sys.argv[1:]):
        report(f"sampler-{place}", fit(root, place, shard="sampler"))
    torch.distributed.destroy_process_group()  # or gloo's threads may abort the exit
