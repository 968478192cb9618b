"""Accelerate and Trainer on two ranks: the recipes, and the set-ups that would lose data."""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, DistributedSampler
from transformers import Trainer, TrainingArguments

from asyncload import LengthBatches
from asyncload.integrations import HFTrainer
from tests.frameworks.jobs.common import dataset, folder, records, refusal, report


def accelerate_loop(name, resume, **options):
    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1e-4))
    steps = []
    with dataset(**options) as data:
        accelerator.register_for_checkpointing(data)
        if resume:
            accelerator.load_state(folder() / "accelerate")
        for epoch in range(data.state_dict()["epoch"], 3):
            data.set_epoch(epoch)
            for batch in data:
                accelerator.backward(model(batch[:, None].float()).mean())
                optimizer.step()
                steps.append([epoch, batch.tolist()])
                if len(steps) == 8 and not resume:
                    accelerator.save_state(folder() / "accelerate")
    accelerator.wait_for_everyone()
    report(name, steps)


def prepared(name, *, dispatch, loader_batch, **options):
    config = DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    steps = []
    # As in a job that has not seeded its ranks alike.
    torch.manual_seed(accelerator.process_index)
    with dataset(num_workers=0, **options) as data:
        loader = accelerator.prepare(DataLoader(data, batch_size=loader_batch))
        report(name, refusal(lambda: steps.extend([0, b.tolist()] for b in loader)) or steps)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen = []

    def forward(self, labels):
        if self.training:
            self.seen.append(labels.tolist())
        logits = self.layer(labels[:, None].float())
        loss = logits.mean() if self.training else labels.float().mean()
        return {"loss": loss, "logits": labels}


def labelled(data):
    return {"labels": int(data)}


def fit(name, resume=None, *, kind=HFTrainer, **options):
    arguments = TrainingArguments(
        folder() / name,
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=3,
        gradient_accumulation_steps=2,
        save_steps=4,
        report_to=[],
        disable_tqdm=True,
    )
    model = Model()
    with dataset(decode=labelled, num_workers=0, **options) as data:
        trainer = kind(model, arguments, train_dataset=data)
        message = refusal(lambda: trainer.train(resume and str(folder() / resume)))
        steps = [[2 - n // len(data), ids] for n, ids in enumerate(model.seen[::-1])][::-1]
    report(name, message or steps)
    return trainer


def predict(trainer, name, source=None, **options):
    """Reports the predictions, the labels, what `compute_metrics` was given, and the loss."""
    trainer.compute_metrics = lambda given: {"given": given.predictions.tolist()}
    source = source or str(folder() / "samples/{00..10}.txt")
    with dataset(source, labelled, **{"num_workers": 0, "shuffle": False} | options) as data:
        output = []
        if message := refusal(lambda: output.extend(trainer.predict(data))):
            return report(f"predicted-{name}", message)
    predictions, labels, metrics = output
    lists = [predictions.tolist(), labels.tolist(), metrics["test_given"]]
    return report(f"predicted-{name}", [lists, metrics["test_loss"]])


if __name__ == "__main__":
    accelerate_loop("accelerate-whole", resume=False)
    accelerate_loop("accelerate", resume=True)
    accelerate_loop("accelerate-records-whole", resume=False, source=records(), num_workers=0)
    accelerate_loop("accelerate-records", resume=True, source=records(), num_workers=0)
    prepared("dispatched", dispatch=True, loader_batch=None)
    prepared("resharded", dispatch=False, loader_batch=4, batch_size=None)
    prepared("unsharded", dispatch=False, loader_batch=4, batch_size=None, shard=False)

    trainer = fit("trainer-whole")
    predict(trainer, "files", shuffle=True)
    predict(trainer, "records", records().subset(range(11)))
    predict(trainer, "repeated", batch_size=1)
    predict(trainer, "uneven", records().subset(range(11)), batch_size=1, even_batches=False)
    predict(trainer, "lengths", batch_size=1, batch_sampler=LengthBatches(range(1, 12), 20))
    predict(trainer, "distributed", sampler=DistributedSampler(range(11), shuffle=False))
    predict(trainer, "split", sampler=range(11), shard="sampler")
    predict(trainer, "whole", shard=False)
    predict(trainer, "none", [folder() / "samples/00.txt"], even_batches=False)
    fit("trainer-records-whole", source=records())
    fit("trainer-records", "trainer-records-whole/checkpoint-4", source=records())
    fit("trainer", "trainer-whole/checkpoint-4", seed=99)
    fit("trainer-smaller", "trainer-whole/checkpoint-4", batch_size=2)
    fit("trainer-plain", kind=Trainer)
    torch.distributed.destroy_process_group()
