"""Streams under Lightning, HFTrainer and Accelerate, on one rank or two. A pass is 6 batches."""

import itertools
import json
import os

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from transformers import TrainingArguments

from asyncload.integrations import HFTrainer, LightningResume
from tests.frameworks.jobs.common import KEPT, blend, dataset, filtered, folder, refusal, report
from tests.frameworks.jobs.hugging_face import Model, labelled

RANKS = int(os.environ.get("WORLD_SIZE", 1))
BATCHES = 18
SAVING = {"{step}": {"every_n_train_steps": 1}, "{epoch}": {"save_on_train_epoch_end": True}}
OTHER_WEIGHTS = (1, 2, 1)


def training(decode=int, weights=(3, 1), **options):
    return dataset(blend(weights), decode, **{"num_workers": 0, "seed": 0} | options)


def evaluation(kept, decode=int, **options):
    options = {"shuffle": False, "even_batches": False, "num_workers": 0} | options
    return dataset(filtered(keep=KEPT[kept]), decode, **options)


def plain():
    """What every trainer should see: as it is, and with the weights changed after 8 or 12."""
    with training() as data:
        batches, states = [], {}
        for batch in itertools.islice(data, BATCHES):
            batches.append(batch.tolist())
            states[len(batches)] = data.state_dict()
    expected = {"whole": batches}
    for done in 8, 12:
        with training(weights=OTHER_WEIGHTS) as data:
            data.load_state_dict(states[done])
            expected[f"reweighted-{done}"] = [b.tolist() for b in itertools.islice(data, 18 - done)]
    with training(weights=(1,)) as data:
        data.load_state_dict(states[8], strict=False)
        expected["reduced-8"] = [batch.tolist() for batch in itertools.islice(data, 10)]
    report("expected", expected)


class Module(lightning.LightningModule):
    def __init__(self, logging=None):
        super().__init__()
        self.layer, self.mean = torch.nn.Linear(1, 1), MeanMetric()
        self.register_buffer("buffer", torch.zeros(1))
        self.logging, self.seen, self.validated = logging or {}, [], []

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return self.layer(batch[:, None].float()).mean()

    def on_validation_start(self):
        self.validated = []

    def validation_step(self, batch):
        self.validated += batch.tolist()
        self.mean.update(batch.float().mean(), weight=len(batch))
        self.log("mean", self.mean, batch_size=len(batch))
        self.log("sum", batch.sum().float(), reduce_fx="sum", sync_dist=True, **self.logging)

    def predict_step(self, batch):
        self.validated += batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def lightning_trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar")
    options = dict.fromkeys(quiet, False) | options
    strategy = "ddp" if RANKS > 1 else "auto"
    return lightning.Trainer(accelerator="cpu", devices=RANKS, strategy=strategy, **options)


def fit(name, resume=None, *, callback=True, wrapped=False, limit=None, each=2, **options):
    callbacks = [LightningResume()] if callback else []
    if resume is None:
        for label, when in SAVING.items():
            callbacks.append(ModelCheckpoint(folder() / name, label, save_top_k=-1, **when))
    trainer = lightning_trainer(
        max_steps=BATCHES // each,
        accumulate_grad_batches=each,
        limit_train_batches=limit,
        callbacks=callbacks,
        enable_checkpointing=resume is None,
    )
    model, path = Module(), resume and folder() / f"lightning-{resume}.ckpt"
    with training(**options) as data:
        if "reduced" in name:
            data.load_state_dict(torch.load(path)["asyncload"][0], strict=False)
        loader = DataLoader(data, batch_size=None) if wrapped else data
        report(name, refusal(lambda: trainer.fit(model, loader, ckpt_path=path)) or model.seen)


def validate(name, kept, logging=None, **options):
    """In a fit of two epochs, so that DDP sends its buffers and training has to go on."""
    trainer, model = lightning_trainer(max_epochs=2), Module(logging)
    with training(steps=2) as data, evaluation(kept, **options) as validation:
        message = refusal(lambda: trainer.fit(model, data, validation))
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    total = metrics.get("sum_epoch", metrics.get("sum"))
    report(f"lightning-{name}", message or [model.validated, metrics["mean"], total])


def under_lightning():
    def case(name, *arguments, **options):
        fit(f"lightning-{name}", *arguments, **options)

    case("passes", steps=6)
    case("passes-middle", "passes/step=4", steps=6)
    case("passes-last-batch", "passes/step=6", steps=6)
    case("passes-end", "passes/epoch=1", steps=6)
    case("passes-reweighted-middle", "passes/step=4", steps=6, weights=OTHER_WEIGHTS)
    case("passes-reweighted-end", "passes/epoch=1", steps=6, weights=OTHER_WEIGHTS)
    case("endless")
    case("endless-middle", "endless/step=4")
    case("endless-reweighted", "endless/step=4", weights=OTHER_WEIGHTS)
    if RANKS == 1:
        case("passes-reduced", "passes/step=4", steps=6, weights=(1,))
        case("passes-longer", "passes/step=4", steps=10)
        case("passes-endless", "passes/epoch=1")
        case("endless-reduced", "endless/step=4", weights=(1,))
        case("endless-passes", "endless/step=4", steps=12)
        case("passes-bare", "passes/step=4", steps=6, callback=False)
        case("passes-wrapped", steps=6, wrapped=True)
        case("passes-wrapped-bare", "passes-wrapped/epoch=1", steps=6, callback=False, wrapped=True)
        case("endless-bare", "endless/step=4", callback=False)
        case("wrapped", wrapped=True)
        case("wrapped-middle", "wrapped/step=4", wrapped=True)
        case("limited", limit=6, each=1)
        case("limited-but-one", "limited/step=11", limit=6, each=1)
        case("limited-end", "limited/epoch=1", limit=6, each=1)
        validate("unending", "even", shuffle=True)
        return
    for kept in KEPT:
        validate(f"validated-{kept}", kept)
    for kept in "even", "fewer":
        validate(f"synced-{kept}", kept, {"on_step": True, "on_epoch": True})
    validate("unsharded", "none", shard=False)
    case("unshuffled", shuffle=False, even_batches=False)
    model = Module()
    with evaluation("fewer") as data:
        lightning_trainer().predict(model, data, return_predictions=False)
    report("lightning-predicted", model.validated)


class ByTokens(Model):
    """Has a buffer, and divides by the count that Trainer gives it, as a language model does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("buffer", torch.zeros(1))

    def forward(self, labels, **counts):
        by_tokens = {} if self.training else {"loss": labels.sum() / counts["num_items_in_batch"]}
        return super().forward(labels) | by_tokens


def train(name, resume=None, *, each=2, **options):
    arguments = TrainingArguments(
        folder() / f"trainer-{name}",
        use_cpu=True,
        ddp_backend="gloo" if RANKS > 1 else None,
        max_steps=BATCHES // each,
        gradient_accumulation_steps=each,
        save_strategy="no" if resume else "steps",
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
    )
    model, path = ByTokens(), resume and folder() / f"trainer-{resume}"
    with training(labelled, **options) as data:
        if "reduced" in name:
            saved = json.loads((path / "trainer_state.json").read_text())["stateful_callbacks"]
            data.load_state_dict(saved["asyncload"]["state"], strict=False)
        trainer = HFTrainer(model, arguments, train_dataset=data)
        message = refusal(lambda: trainer.train(path and str(path)))
    report(f"trainer-{name}", message or model.seen)
    trainer.accelerator.wait_for_everyone()
    return trainer


def predict(trainer, name, kept, **options):
    with evaluation(kept, labelled, **options) as data:
        outputs = []
        if message := refusal(lambda: outputs.extend(trainer.predict(data))):
            return report(f"trainer-{name}", message)
        counted = trainer.evaluation_loop(data, "Evaluation").num_samples
    return report(f"trainer-{name}", [outputs[0].tolist(), outputs[2]["test_loss"], counted])


def under_hugging_face():
    trainer = train("passes", steps=6)
    train("passes-middle", "passes/checkpoint-4", steps=6)
    train("passes-end", "passes/checkpoint-6", steps=6)
    train("passes-reweighted-middle", "passes/checkpoint-4", steps=6, weights=OTHER_WEIGHTS)
    train("passes-reweighted-end", "passes/checkpoint-6", steps=6, weights=OTHER_WEIGHTS)
    train("endless")
    train("endless-middle", "endless/checkpoint-4")
    train("endless-reweighted", "endless/checkpoint-4", weights=OTHER_WEIGHTS)
    if RANKS == 1:
        train("passes-reduced", "passes/checkpoint-4", steps=6, weights=(1,))
        train("passes-longer", "passes/checkpoint-4", steps=10)
        train("passes-endless", "passes/checkpoint-6")
        train("endless-reduced", "endless/checkpoint-4", weights=(1,))
        train("endless-passes", "endless/checkpoint-4", steps=6)
        return
    predict(trainer, "unending", "even", shuffle=True)
    for kept in KEPT:
        predict(trainer, f"predicted-{kept}", kept)
    train("unshuffled", shuffle=False, even_batches=False)


def under_accelerate(name, resume=False, **options):
    accelerator, seen = Accelerator(cpu=True), []
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    with training(steps=6, **options) as data:
        accelerator.register_for_checkpointing(data)
        if resume:
            accelerator.load_state(folder() / "accelerate")
        for epoch in range(data.state_dict()["epoch"], 3):
            data.set_epoch(epoch)
            for batch in data:
                accelerator.backward(model(batch[:, None].float()).mean())
                seen.append(batch.tolist())
                if len(seen) == 8 and not resume:
                    accelerator.save_state(folder() / "accelerate")
    accelerator.wait_for_everyone()
    report(f"accelerate-{name}", seen)


if __name__ == "__main__":
    under_hugging_face()
    under_accelerate("passes")
    under_accelerate("passes-middle", resume=True)
    under_accelerate("passes-reweighted-middle", resume=True, weights=OTHER_WEIGHTS)
    plain()
    under_lightning()
    if RANKS > 1:
        torch.distributed.destroy_process_group()
