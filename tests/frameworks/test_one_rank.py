"""Accelerate, HFTrainer and TRL's SFTTrainer, in this process."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
from torch.utils.data import DataLoader

import asyncload
from tests.frameworks.jobs.common import dataset, records
from tests.frameworks.launch import EVERY_ID

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
]


@pytest.fixture
def prepare(folder):
    """Gives an Accelerator, and a DataLoader around a new dataset that it has prepared."""
    from accelerate import Accelerator, DataLoaderConfiguration

    with contextlib.ExitStack() as stack:

        def make(*, stateful=False, dispatch=None):
            config = DataLoaderConfiguration(
                dispatch_batches=dispatch, use_stateful_dataloader=stateful
            )
            accelerator = Accelerator(cpu=True, dataloader_config=config)
            data = stack.enter_context(dataset(str(folder / "samples"), num_workers=0))
            if not stateful:
                accelerator.register_for_checkpointing(data)
            return accelerator, accelerator.prepare(DataLoader(data, batch_size=None))

        yield make


def take(loader, count=None):
    return [n for batch in itertools.islice(loader, count) for n in batch.tolist()]


@pytest.mark.parametrize("dispatch", [None, False])
@pytest.mark.parametrize("done", [1, 3, 11])
def test_a_state_that_a_prepared_loader_has_read_past_is_refused(prepare, tmp_path, dispatch, done):
    accelerator, loader = prepare(dispatch=dispatch)
    take(loader, done)
    with pytest.raises(asyncload.AsyncloadError, match="reads ahead"):
        accelerator.save_state(tmp_path)


@pytest.mark.parametrize("dispatch", [None, False])
def test_a_prepared_loader_resumes_between_epochs_once_told_which(prepare, tmp_path, dispatch):
    accelerator, loader = prepare(dispatch=dispatch)
    take(loader)
    accelerator.save_state(tmp_path)
    expected = take(loader), take(loader)
    accelerator, loader = prepare(dispatch=dispatch)
    accelerator.load_state(tmp_path)
    with pytest.raises(asyncload.AsyncloadError, match=r"set_epoch\(1\)"):
        take(loader)
    loader.set_epoch(1)
    assert (take(loader), take(loader)) == expected


@pytest.mark.parametrize("dispatch", [None, False])
def test_a_stateful_prepared_loader_loses_no_batch(prepare, tmp_path, dispatch):
    accelerator, loader = prepare(stateful=True, dispatch=dispatch)
    before = take(loader, 3)
    accelerator.save_state(tmp_path)
    accelerator, loader = prepare(stateful=True, dispatch=dispatch)
    accelerator.load_state(tmp_path)
    assert sorted(before + take(loader)) == EVERY_ID


def encode(line):
    return dict.fromkeys(["input_ids", "labels"], np.full(2 + int(line) % 16, 1 + int(line) % 7))


def as_lists(line):
    return {name: ids.tolist() for name, ids in encode(line).items()}


@pytest.fixture
def tokens(folder):
    with contextlib.ExitStack() as stack:

        def make(**options):
            usual = {"num_workers": 0, "batch_size": 1, "shuffle": False}
            data = dataset(records(folder / "shards"), **{"decode": encode} | usual | options)
            return stack.enter_context(data)

        yield make


@pytest.fixture
def model():
    """A tiny language model, whose `calls` are the inputs that it has had."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, n_positions=32)
    model = GPT2LMHeadModel(config)
    model.calls = []
    model.register_forward_pre_hook(
        lambda _, __, given: model.calls.append(given), with_kwargs=True
    )
    return model


@pytest.fixture
def usual(tmp_path):
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return {"output_dir": tmp_path / "out", "max_steps": 2, "use_cpu": True, **quiet}


@pytest.fixture
def trainer(model, usual):
    from transformers import TrainingArguments

    from asyncload.integrations import HFTrainer

    def make(train=None, arguments=None, **options):
        arguments = TrainingArguments(**usual | (arguments or {}))
        return HFTrainer(model, arguments, train_dataset=train, **options)

    return make


@pytest.mark.parametrize("value", [0, 7, {"labels": -100}])
def test_pad_collates_padding_is_neither_attended_to_nor_learnt(trainer, model, tokens, value):
    collate = functools.partial(asyncload.pad_collate, value=value)
    trainer(tokens(batch_size=4, collate_fn=collate)).train()
    first = model.calls[0]
    assert first["attention_mask"].tolist() == [[1] * n + [0] * (5 - n) for n in (2, 3, 4, 5)]
    assert first["labels"].tolist() == [[n - 1] * n + [-100] * (5 - n) for n in (2, 3, 4, 5)]


@pytest.mark.parametrize("joined", [True, False])
def test_batches_by_length_are_predicted_in_the_sources_order(trainer, tokens, joined):
    lengths = asyncload.LengthBatches([2 + n % 16 for n in EVERY_ID], 64)
    data = tokens(batch_sampler=lengths, collate_fn=asyncload.pad_collate)
    output = trainer(arguments={"eval_do_concat_batches": joined}).predict(data)
    labels, logits = (
        list(part if joined else itertools.chain(*part))
        for part in (output.label_ids, output.predictions)
    )
    assert [row[row >= 0].tolist() for row in labels] == [
        encode(n)["labels"].tolist() for n in EVERY_ID
    ]
    assert np.allclose(logits[0][:2], logits[7][:2], atol=1e-5)  # they open with the same tokens
    assert not np.allclose(logits[0][:2], logits[1][:2], atol=1e-5)


def test_a_shuffled_mix_is_predicted_with_all_its_repeats(trainer, folder):
    mixed = asyncload.mix([records(folder / "shards")[:3]], num_samples=10)
    with dataset(mixed, encode, num_workers=0, collate_fn=asyncload.pad_collate) as data:
        assert len(trainer().predict(data).label_ids) == 10


def test_metrics_by_batch_are_told_which_batch_is_the_last(trainer, tokens):
    sizes = []

    def count(prediction, compute_result):
        sizes.append(len(prediction.label_ids))
        return {"count": sum(sizes)} if compute_result else None

    made = trainer(arguments={"batch_eval_metrics": True}, compute_metrics=count)
    metrics = made.evaluate(tokens(batch_size=20, collate_fn=asyncload.pad_collate))
    assert metrics["eval_count"] == 48 and made.compute_metrics is count


@pytest.mark.parametrize(
    "ignored",
    [
        {"per_device_train_batch_size": 16},
        {"train_sampling_strategy": "group_by_length"},
        {"dataloader_drop_last": True},
        {"dataloader_num_workers": 2},
        {"data_seed": 2},
    ],
)
def test_an_argument_that_is_ignored_is_named(trainer, tokens, ignored, caplog):
    trainer(tokens(seed=1), ignored).train()
    [(name, value)] = ignored.items()
    assert caplog.text.count(f"HFTrainer ignores {name}={value!r} (") == 1


def test_a_collator_and_an_evaluation_batch_size_are_named(trainer, tokens, caplog):
    made = trainer(arguments={"per_device_eval_batch_size": 2}, data_collator=lambda rows: rows)
    made.evaluate(tokens())
    assert "per_device_eval_batch_size=2" in caplog.text and "data_collator" in caplog.text


def test_arguments_that_agree_with_the_dataset_draw_no_warning(trainer, tokens, caplog):
    agreed = {"per_device_train_batch_size": 1, "dataloader_drop_last": True, "data_seed": 3}
    trainer(tokens(drop_last=True), agreed | {"train_sampling_strategy": "sequential"}).train()
    assert "HFTrainer" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "seed", "used"), [({"seed": 5}, None, 5), ({"data_seed": 6}, None, 6), ({}, 7, 7)]
)
def test_the_trainers_seed_stands_in_for_a_default_one(trainer, tokens, arguments, seed, used):
    trainer(train := tokens(seed=seed), arguments).train()
    assert train.state_dict()["seed"] == used


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({}, {"dataset_kwargs": {"skip_prepare_dataset": True}}),
        ({"batch_size": 4, "collate_fn": asyncload.pad_collate}, {"max_length": 9}),
        ({"batch_size": None, "decode": as_lists}, {}),
    ],
    ids=["unprepared", "padded", "samples"],
)
def test_it_combines_with_sfttrainer(model, usual, tokens, caplog, options, config):
    import trl
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from asyncload.integrations import HFTrainer

    class Mine(HFTrainer, trl.SFTTrainer):
        pass

    words = Tokenizer(models.WordLevel({"x": 0}, "x"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="x", eos_token="x")
    saving = {"save_strategy": "steps", "save_steps": 1}

    def train(resume=None):
        model.calls.clear()
        arguments = trl.SFTConfig(**usual | saving, bf16=False, **config)
        data = {"train_dataset": tokens(shuffle=True, **options), "eval_dataset": tokens(**options)}
        made = Mine(model, arguments, processing_class=tokenizer, **data)
        made.train(resume)
        return made, [call["input_ids"].tolist() for call in model.calls]

    _, whole = train()
    made, resumed = train(str(usual["output_dir"] / "checkpoint-1"))
    assert len(whole) == 2 and resumed == whole[1:]
    assert made.evaluate()["eval_loss"] == pytest.approx(
        made.evaluate(tokens(**options))["eval_loss"]
    )
    assert ("max_length=9" in caplog.text) == ("max_length" in config)
