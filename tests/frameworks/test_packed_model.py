"""A packed batch gives a transformers model the loss of its documents, run one by one."""

import itertools

import pytest
import torch

import asyncload
from tests.frameworks.jobs.common import dataset

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def encode(row):
    return [1 + (row["n"] * place) % 31 for place in range(1, 3 + row["n"] % 9)]


def as_lists(sample):
    return {name: ids.tolist() for name, ids in sample.items()}


@pytest.fixture
def packed(folder):
    def make(decode=None, split=True, **options):
        process = asyncload.pack(encode, 16, split=split)
        source = asyncload.stream(f"{folder}/corpus0/*.jsonl", process, chunk_bytes=300)
        return dataset(source, decode, **{"num_workers": 0, "seed": 0} | options)

    return make


def llama(attention="sdpa"):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=2, initializer_range=0.5, **sizes)
    config._attn_implementation = attention
    return LlamaForCausalLM(config)


@torch.no_grad()
def loss_one_by_one(batch):
    model, total, count = llama(), 0.0, 0
    for ids, positions, labels in zip(*(batch[name] for name in batch), strict=True):
        for start, end in itertools.pairwise([*(positions == 0).nonzero()[:, 0], len(ids)]):
            if targets := int((labels[start:end] != -100).sum()):  # or else it is padding
                piece = ids[None, start:end]
                total += model(piece, labels=piece).loss.item() * targets
                count += targets
    return pytest.approx(total / count, rel=1e-5)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("split", [True, False])
def test_a_bare_model_keeps_documents_apart_without_its_cache(packed, attention, split):
    with packed(split=split, batch_size=8) as data:
        batch = next(iter(data))
    model, expected = llama(attention), loss_one_by_one(batch)
    assert model(**batch, use_cache=False).loss.item() == expected
    assert model(**batch, use_cache=True).loss.item() != expected


def first_loss(model, data, tmp_path, arguments=None, **options):
    from transformers import TrainingArguments

    from asyncload.integrations import HFTrainer

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    arguments = TrainingArguments(
        tmp_path, max_steps=1, per_device_train_batch_size=4, **quiet, **arguments or {}
    )
    with data:
        return HFTrainer(model, arguments, train_dataset=data, **options).train().training_loss


@pytest.fixture
def expected(packed):
    with packed() as data:
        return loss_one_by_one(next(iter(data)))


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {}),
        ({}, {"use_cache": True}),
        ({"collate_fn": asyncload.pad_collate}, {}),
        ({"batch_size": 2}, {"gradient_accumulation_steps": 2}),
    ],
    ids=["defaults", "cache", "pad_collate", "accumulated"],
)
def test_hftrainer_keeps_documents_apart(packed, expected, tmp_path, options, arguments):
    model = llama()
    assert first_loss(model, packed(**options), tmp_path, arguments) == expected
    assert not torch.equal(model.lm_head.weight, llama().lm_head.weight)


def test_the_mask_that_a_tokenizer_adds_does_not_join_documents(packed, expected, tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"x": 0}, "x"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="x")
    samples = packed(as_lists, batch_size=None)
    assert first_loss(llama(), samples, tmp_path, processing_class=tokenizer) == expected


def test_flash_attention_is_told_where_documents_start(packed, expected, tmp_path, monkeypatch):
    """Its kernels need a GPU, so torch's attention stands in for them."""
    from transformers import modeling_flash_attention_utils as flash

    def whole_rows(*qkv, **_):
        heads_first = (part.transpose(1, 2) for part in qkv)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, is_causal=True).transpose(1, 2)

    def by_edges(*qkv, cu_seqlens_q, **_):
        edges = itertools.pairwise(cu_seqlens_q.tolist())
        return torch.cat([whole_rows(*(x[None, a:b] for x in qkv))[0] for a, b in edges])

    kernels = (whole_rows, by_edges, None, None, None), (dict, dict)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_: kernels)
    monkeypatch.setattr(flash, "fa_peft_integration_check", lambda q, k, v, _: (q, k, v))
    model = llama()
    model.config._attn_implementation = "flash_attention_2"
    with packed() as data:
        assert model(**next(iter(data)), use_cache=False).loss.item() != expected
    assert first_loss(model, packed(), tmp_path) == expected
