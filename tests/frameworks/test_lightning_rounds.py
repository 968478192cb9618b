"""Lightning fits in this process that cycle, limit or change their data, resumed at every step."""

import contextlib
import itertools
import random
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import asyncload

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]


class Unsized:
    """A sampler with no length."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


@pytest.fixture
def data(tmp_path):
    """Makes datasets whose batches are pairs of an id plus a random fraction."""
    with contextlib.ExitStack() as stack:

        def make(count, first=0, **options):
            folder = tmp_path / f"{first}-{count}"
            folder.mkdir(exist_ok=True)
            for n in range(count):
                (folder / f"{n:03}").write_text(str(first + n))
            usual = {"batch_size": 2, "shuffle": "sampler" not in options, "num_workers": 0}
            dataset = asyncload.AsyncDataset(
                folder, lambda text: int(text) + random.random(), **usual | options
            )
            return stack.enter_context(dataset)

        yield make


@pytest.fixture
def fit(tmp_path):
    """Fits, saving at each step and epoch unless it resumes. Gives the batches that it saw."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from asyncload.integrations import LightningResume

    def listed(batch):
        parts = batch if isinstance(batch, list) else [batch]
        return [[] if part is None else part.tolist() for part in parts]

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.trained, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

        def training_step(self, batch):
            self.trained.append(listed(batch))
            return self.weight.sum()

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                self.validated.append(listed(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run(train, validation=None, *, resume=None, callback=True, **options):
        callbacks = [LightningResume()] if callback else []
        if not resume:
            each = {"dirpath": tmp_path / "saved", "save_top_k": -1}
            callbacks.append(ModelCheckpoint(filename="{step}", every_n_train_steps=1, **each))
            callbacks.append(
                ModelCheckpoint(filename="{epoch}", save_on_train_epoch_end=True, **each)
            )
        trainer = lightning.Trainer(
            accelerator="cpu",
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=not resume,
            enable_progress_bar=False,
            enable_model_summary=False,
            **{"max_epochs": 3} | options,
        )
        path = resume and tmp_path / "saved" / f"{resume}.ckpt"
        trainer.fit(model := Model(), train, validation, ckpt_path=path)
        return model

    return run


def draws(steps):
    return [value for step in steps for part in step for value in part]


def ids(steps):
    return sorted(map(int, draws(steps)))


def combined(loaders, mode):
    from lightning.pytorch.utilities import CombinedLoader

    return CombinedLoader(loaders, mode)


# Each gives its loaders, the Trainer's options, and the steps in an epoch.
SET_UPS = {
    "cycled": (lambda data: [data(8), data(3, 100), data(2, 200)], {}, 4),
    "cycled, the last round cut": (lambda data: [data(4, 100), data(6)], {}, 3),
    "cycled and limited": (lambda data: [data(12), data(4, 100)], {"limit_train_batches": 3}, 3),
    "not cycled": (lambda data: combined([data(6), data(2, 100)], "max_size"), {}, 3),
    "cut to the shortest": (lambda data: combined([data(12), data(4, 100)], "min_size"), {}, 2),
    "one batch an epoch": (lambda data: data(12), {"limit_train_batches": 1}, 1),
    "a share of an epoch": (lambda data: data(12), {"limit_train_batches": 0.4}, 2),
    "behind DataLoaders": (
        lambda data: [DataLoader(data(*size), batch_size=None) for size in [(6,), (2, 100)]],
        {},
        3,
    ),
    "beside a set with no length": (
        lambda data: [data(6, sampler=Unsized(6)), data(4, 100)],
        {},
        3,
    ),
    "limited, with no length": (
        lambda data: data(6, sampler=Unsized(6)),
        {"limit_train_batches": 2},
        2,
    ),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_no_round_repeats_another_and_each_resumes_exactly(fit, data, name):
    build, options, steps = SET_UPS[name]
    whole = fit(build(data), **options).trained
    assert len(whole) == 3 * steps and len(set(draws(whole))) == len(draws(whole))
    places = {f"step={done}": done for done in range(steps, 2 * steps)} | {"epoch=0": steps}
    for resume, done in places.items():
        assert fit(build(data), resume=resume, **options).trained == whole[done:], resume


def test_rounds_are_fresh_and_resume_without_the_callback(fit, data):
    def build():
        return [data(8, seed=1), data(4, 100, seed=1)]

    whole = fit(build(), callback=False).trained
    assert len(set(draws(whole))) == 48
    for resume, done in ("step=6", 6), ("step=7", 7), ("step=8", 8), ("epoch=1", 8):
        assert fit(build(), resume=resume, callback=False).trained == whole[done:], resume


def test_a_resume_that_would_lose_what_lightning_read_ahead_is_refused(fit, data):
    fit(data(8, sampler=Unsized(8)), callback=False, max_epochs=1)
    with pytest.raises(asyncload.AsyncloadError, match="LightningResume"):
        fit(data(8, sampler=Unsized(8)), resume="step=2", callback=False)


def test_several_sets_resume_at_another_batch_size(fit, data):
    before = fit([data(16), data(8, 100)], max_epochs=1).trained[:2]
    after = fit([data(16, batch_size=4), data(8, 100, batch_size=4)], resume="step=2").trained
    long, short = ([step[n : n + 1] for step in before + after] for n in (0, 1))
    assert ids(long) == sorted([*range(16)] * 3) and ids(short) == sorted([*range(100, 108)] * 6)
    assert len(set(draws(before + after))) == 96


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({"val_check_interval": 2, "limit_val_batches": 2}, 6),
        ({"val_check_interval": 0.5, "limit_val_batches": 1}, 6),
        ({"val_check_interval": 3, "check_val_every_n_epoch": None, "limit_val_batches": 1}, 4),
        ({"limit_val_batches": 1}, 3),
    ],
)
def test_each_validation_draws_afresh_and_alike_after_a_resume(fit, data, options, runs):
    whole = fit(data(8), data(40, seed=1), **options).validated
    assert len(set(draws(whole))) == len(draws(whole)) == 2 * runs * options["limit_val_batches"]
    resumed = fit(data(8), data(40, seed=1), resume="step=5", **options).validated
    assert len(resumed) >= len(whole) / 2 and resumed == whole[-len(resumed) :]


@pytest.mark.parametrize("limit", [1.0, 3])
def test_training_goes_on_with_other_data_only_after_a_finished_epoch(fit, data, limit):
    steps = len(fit(data(12), max_epochs=1, limit_train_batches=limit).trained)
    for resume, count in itertools.product([f"step={steps}", "epoch=0"], [4, 16]):
        seen = fit(data(count, 100), resume=resume, max_epochs=2).trained
        assert ids(seen) == list(range(100, 100 + count)), resume
    seen = fit([data(4, 100), data(4, 200)], resume=f"step={steps}", max_epochs=2).trained
    assert ids(seen) == [*range(100, 104), *range(200, 204)]
    seen = fit(data(4, 100), resume=f"step={steps}", max_epochs=2, callback=False).trained
    assert ids(seen) == list(range(100, 104))
    with pytest.raises(ValueError, match="different source"):
        fit(data(16, 100), resume="step=2")


def test_a_set_that_stays_is_not_repeated_when_the_other_is_replaced(fit, data):
    before = fit([data(12), data(4, 100)], max_epochs=1).trained
    after = fit([data(4, 200), data(4, 100)], resume="step=6").trained
    assert len(after) == 4 and len(set(draws(before + after))) == 40


def test_a_fit_that_was_stopped_in_mid_epoch_goes_on_from_there(fit, data):
    before = fit(data(12), max_steps=4).trained
    after = fit(data(12), resume="epoch=0", max_steps=12).trained
    assert ids(before + after) == sorted([*range(12)] * 2) and len(set(draws(before + after))) == 24


def test_a_lightning_that_is_too_old_is_refused_by_name(monkeypatch):
    import lightning

    monkeypatch.setattr(lightning.pytorch, "__version__", "2.4.0")
    monkeypatch.delitem(sys.modules, "asyncload.integrations._lightning", raising=False)
    with pytest.raises(ImportError, match=r"2\.5 or later, but lightning\.pytorch is 2\.4\.0"):
        asyncload.integrations.LightningResume()
